import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

import ortq
from conftest import BRIEF, COMMAND, command, weights

TEXTS = [f"Parcel {number} left dock {number % 7} and weighs {number * 37 % 101} kg. " * 4 for number in range(60)]


def test_rows_in_any_form_give_the_bytes_that_the_command_gives_from_a_file(models):
    Path("rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    keys = [f"--set={group}.{key}={json.dumps(value)}" for group, own in BRIEF.items() for key, value in own.items()]
    command("quantize", models / "decoder", "--data", "rows.jsonl", "-o", "expected", *keys)
    for data in [Path("rows.jsonl"), ["rows.jsonl"], TEXTS, ({"text": text, "id": object()} for text in TEXTS)]:
        outcome = ortq.quantize(models / "decoder", "out", data=data, fresh=True, **BRIEF)
        assert outcome.passed and weights(outcome.folder) == weights("expected")
    assert outcome.report == json.loads(Path("out/report.json").read_text())
    assert "Passed the quality gate" in str(outcome)
    stored, private = outcome.report, json.loads(outcome.excerpts_file.read_text())
    assert [bool(report["gate"]["worst_tokens"][0]["float_next"]) for report in (stored, private)] == [False, True]
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    assert weights(ortq.quantize(models / "decoder", "out", data=chats, **BRIEF).folder) != weights("expected")


def test_a_missed_gate_is_a_warning_and_never_in_the_folder_asked_for(models):
    with pytest.warns(ortq.GateWarning, match="missed its quality gate"):
        outcome = ortq.quantize(models / "decoder", "out", max_kl=1e-12, **BRIEF)
    assert not outcome and outcome.folder.name == "out.failed" and not Path("out").exists()
    with pytest.raises(ortq.Error, match="missed its quality gate.*allow_missed_gate=True"):
        ortq.Generator(outcome.folder)
    assert ortq.Generator(outcome.folder, allow_missed_gate=True).generate("Hi", max_new_tokens=2).token_ids


@pytest.mark.parametrize(
    "arguments, kind, words",
    [
        ({"preset": "w9"}, ValueError, "preset"),
        ({"presett": "w8"}, ortq.UsageError, "did you mean `preset`"),
        ({"data": []}, ortq.UsageError, "no rows"),
        ({"data": {"train": TEXTS}}, ortq.UsageError, "train"),
        ({"data": ["absent.jsonl"]}, ortq.Error, "absent.jsonl"),
        ({"task": [{"prompt": "a"}]}, ortq.UsageError, "line 1: it needs one of"),
        ({"model": "./absent"}, ortq.ModelError, "no such folder"),
    ],
)
def test_a_mistake_raises_an_error_that_names_it(models, arguments, kind, words):
    with pytest.raises(kind, match=words):
        ortq.quantize(**{"model": models / "decoder", "output": "out", **arguments})


def test_ctrl_c_stops_a_job_and_leaves_the_earlier_result(models):
    before = weights(ortq.quantize(models / "decoder", "out", preset="w8", **BRIEF).folder)
    # A shell's background job starts with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    started = threading.Event()
    # This thread could not run if the job held the GIL.
    presser = threading.Thread(target=lambda: started.wait() and os.kill(os.getpid(), signal.SIGINT))
    presser.start()
    with pytest.raises(KeyboardInterrupt):
        ortq.quantize(models / "decoder", "out", progress=lambda *_: started.set(), calibration={"samples": 2000})
    presser.join()
    assert weights("out") == before and os.listdir() == ["out"]
    assert ortq.quantize(models / "decoder", "out", **BRIEF).passed


def test_a_job_file_gives_its_outcomes_and_the_variant_to_ship(models):
    jobs = [{"name": "good", "preset": "w8"}, {"name": "bad", "exclude": ["absent"]}]
    Path("jobs.yaml").write_text(
        json.dumps({"ship": {"max_kl": 0.01}, "defaults": {"model": str(models / "decoder"), **BRIEF}, "jobs": jobs})
    )
    ran = ortq.run("jobs.yaml")
    assert (ran.passed, ran.recommended, list(ran.outcomes)) == (False, "good", ["good"])
    assert "absent" in ran.report["jobs"][1]["error"]


def test_compare_and_doctor_judge_a_model(models, quantized):
    task = [{"prompt": "a", "choices": ["b", "c"], "answer": index} for index in (0, 1)]
    result = ortq.compare(models / "decoder", quantized, task=task, windows=1, max_new_tokens=4, max_kl=1e-12)
    (own,) = result.report["candidates"]
    assert not result.passed and own["task"]["float"] == 0.5
    # Only the wheel's own program, in a process of its own, can tell this.
    assert own["peak_memory_bytes"] > 0
    assert (
        ortq.doctor(quantized).report["findings"]
        == json.loads(subprocess.run([COMMAND, "doctor", quantized, "--json"], stdout=subprocess.PIPE).stdout)[
            "findings"
        ]
    )


def test_a_bundle_and_the_model_cards_snippet_run(quantized, monkeypatch, capsys):
    command("bundle", quantized, "-o", "bundle")
    flags = ["generate", "model", "-p", "Why is the sky blue?", "--greedy", "--max-new-tokens", "64"]
    expected = subprocess.run(["./ortq", *flags], cwd="bundle", env={}, stdout=subprocess.PIPE, check=True).stdout
    assert Path("bundle/lib/LICENSE").exists()
    monkeypatch.chdir(quantized)
    exec(Path("README.md").read_text().split("```python")[1].split("```")[0])
    assert capsys.readouterr().out == expected.decode()
