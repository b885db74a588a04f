"""Checks ortq's multiple-choice scores against lm-evaluation-harness's, on the same rows.

    python scripts/task_agreement.py ORTQ CHECKPOINT QUANTIZED TASK.jsonl

Each row has `prompt`, `choices` and the index of its `answer`. The harness runs the float model in transformers, and
the quantized one both in ONNX Runtime and through `ortq serve`. Needs `lm-eval[api]`, transformers and onnxruntime.
"""

import json
import subprocess
import sys
import tempfile
from typing import Any

import lm_eval

# Of the log-likelihoods of the best two choices. Quantized passes of different shapes round differently.
NEAR_TIE = {"float": 0.01, "quantized": 0.5}


def harness(task_file: str, backend: str, **arguments: Any) -> list[tuple[bool, float]]:
    """For each row, whether it is right, and by how much the best choice leads."""
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": task_file}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    samples = lm_eval.simple_evaluate(backend, arguments, [task], device="cpu", bootstrap_iters=0)["samples"]["own"]
    rows = []
    for sample in sorted(samples, key=lambda one: one["doc_id"]):
        best, second, *_ = sorted((score for score, _ in sample["filtered_resps"]), reverse=True)
        rows.append((sample["acc"] == 1, best - second))
    return rows


def main(ortq: str, checkpoint: str, quantized: str, task_file: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags = [
            "--task",
            task_file,
            "--windows=1",
            "--max-new-tokens=0",
            "--no-speed",
            "--json",
            "-o",
            f"{scratch}/out",
        ]
        compared = subprocess.run([ortq, "compare", checkpoint, quantized, *flags], stdout=subprocess.PIPE)
    own = json.loads(compared.stdout)["candidates"][0]["task"]
    runs = [
        ("float", "transformers", harness(task_file, "hf", pretrained=checkpoint, dtype="float32")),
        ("quantized", "ONNX Runtime", harness(task_file, "onnxruntime", pretrained=quantized)),
    ]
    with subprocess.Popen([ortq, "serve", quantized, "--port=0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(iter(server.stdout or [])).split()[-1] + "/completions"
            runs.append(
                ("quantized", "ortq serve", harness(task_file, "local-completions", base_url=url, model=quantized))
            )
        finally:
            server.terminate()
    agrees = True
    for side, engine, rows in runs:
        theirs, ours = sum(is_right for is_right, _ in rows), round(own[side] * own["rows"])
        ties = sum(lead < NEAR_TIE[side] for _, lead in rows)
        print(f"{side}: ortq {ours} of {len(rows)}, the harness on {engine} {theirs}; {ties} near-ties")
        agrees &= abs(theirs - ours) <= ties
    sys.exit(not agrees)


if __name__ == "__main__":
    main(*sys.argv[1:])
