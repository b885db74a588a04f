"""Our output directories give our greedy tokens in other programs, exactly where docs/models.md says so."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import pytest
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

import environments
import tiny
from environments import export, generate, quantize
from stock import Decoder

PROMPTS = ["The lighthouse keeper counted", "Tides"]
NEW_TOKENS = 12
# Another kernel can round an activation the other way, which may move a quantized logit this far.
NEAR_TIE = 0.1

CLIENTS = ["optimum", "genai", "transformers_js"]
# The case of `tiny.py` for each row of the documented table.
ROW_CASES = {
    "llama": "llama",
    "mistral": "mistral",
    "ministral3": "ministral3",
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoe": "granite-moe",
    "granitemoeshared": "granite-moe-shared",
    "granitemoehybrid": "granite4",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3-moe",
    "qwen3_5_text": "qwen3.5",
    "lfm2": "lfm2",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "phi3": "phi3-longrope",
    "gpt2": "gpt2",
    "opt": "opt",
}
RECENT_CASES = [case for case in ROW_CASES.values() if case in tiny.recent_cases(tiny.SMALL)]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [
    *(pytest.param((row, form), id=f"{row}-{form}") for row in ROW_CASES for form in ("float", "w8a8")),
    pytest.param(("llama", "w4"), id="llama-w4"),
    pytest.param(("llama", "real"), marks=pytest.mark.real, id="smollm2"),
]


def read_support_table() -> dict[str, dict[str, bool]]:
    """Returns, by `model_type` and client, whether the docs say that it works."""
    text = (Path(__file__).parents[2] / "docs/models.md").read_text()
    section = text.split("## Opening the output elsewhere")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?`) \| (yes|no) \| (yes|no) \| (yes|no) \|$", section, re.MULTILINE)
    return {
        model_type: {client: cell == "yes" for client, cell in zip(CLIENTS, cells, strict=True)}
        for names, *cells in rows
        for model_type in re.findall("`(.*?)`", names)
    }


@pytest.fixture(scope="module")
def recent_checkpoints(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Builds the models that need transformers 5, with the usual ratio of hidden size to head size."""
    directory = tmp_path_factory.mktemp("recent")
    script = (
        "import sys, tiny\n"
        "for case in sys.argv[2:]:\n"
        "    tiny.build(case, hidden_size=tiny.SMALL.hidden).save_pretrained(f'{sys.argv[1]}/{case}')"
    )
    environments.run("latest", "-c", script, directory, *RECENT_CASES)
    # IBM's checkpoints say `attention`, which transformers 5 renames when it saves them.
    config_path = directory / "granite4/config.json"
    config_path.write_text(config_path.read_text().replace("full_attention", "attention"))
    return directory


@pytest.fixture(scope="module", params=MODELS)
def folder(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """An output directory, named for its row of the table."""
    (row, form), parent = request.param, tmp_path_factory.mktemp("clients")
    if form == "real":
        return export(REAL_MODEL, parent / row)
    if (case := ROW_CASES[row]) in RECENT_CASES:
        checkpoint = tiny.save_tokenizer(request.getfixturevalue("recent_checkpoints") / case)
    else:
        checkpoint = tiny.save(tiny.build(case), parent / "checkpoint")
    if form == "float":
        return export(checkpoint, parent / row)
    return quantize(checkpoint, parent / row, f"--preset={form}")


def expect_documented_result(client: str, folder: Path, request: pytest.FixtureRequest) -> None:
    """A client that the table marks `no` must fail, so that the table is corrected when it starts to work."""
    if not read_support_table()[folder.name][client]:
        request.applymarker(pytest.mark.xfail(strict=True, reason="docs/models.md says that it does not work"))


def test_table_has_a_row_for_each_architecture() -> None:
    assert set(read_support_table()) == set(ROW_CASES)
    assert set(ROW_CASES) == {config["model_type"] for config in tiny.all_cases(tiny.SMALL).values()}


def assert_ours(folder: Path, prompt: str, theirs: list[int]) -> None:
    """The tokens must be ours, up to a step at which the two choices were nearly tied."""
    ours = generate(folder, prompt, NEW_TOKENS)
    step = next((step for step, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
    if step is None:
        # Clients differ in whether they return the stop token.
        assert ours and len(theirs) >= len(ours) - 1
        return
    ids = AutoTokenizer.from_pretrained(folder)(prompt).input_ids + ours[:step]
    logits = Decoder(folder).logits(ids, len(ids))[-1]
    print(f" [near-tie at step {step}]", end="")
    assert abs(logits[ours[step]] - logits[theirs[step]]) < NEAR_TIE


def test_optimum_with_a_left_padded_batch(folder: Path, request: pytest.FixtureRequest) -> None:
    expect_documented_result("optimum", folder, request)
    batch = AutoTokenizer.from_pretrained(folder, padding_side="left")(PROMPTS, padding=True, return_tensors="pt")
    output = ORTModelForCausalLM.from_pretrained(folder).generate(**batch, do_sample=False, max_new_tokens=NEW_TOKENS)
    for prompt, row in zip(PROMPTS, output[:, batch.input_ids.shape[1] :].tolist(), strict=True):
        assert_ours(folder, prompt, row)


def test_genai(folder: Path, request: pytest.FixtureRequest) -> None:
    expect_documented_result("genai", folder, request)
    model = genai.Model(str(folder))
    ids = genai.Tokenizer(model).encode(PROMPTS[0])
    settings = genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, max_length=len(ids) + NEW_TOKENS)
    generator = genai.Generator(model, settings)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    assert_ours(folder, PROMPTS[0], np.array(generator.get_sequence(0))[len(ids) :].tolist())


def test_transformers_js(folder: Path, request: pytest.FixtureRequest) -> None:
    expect_documented_result("transformers_js", folder, request)
    script = Path(__file__).with_name("transformers_js.mjs")
    command = ["node", str(script), str(folder), PROMPTS[0], str(NEW_TOKENS)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert_ours(folder, PROMPTS[0], json.loads(output.splitlines()[-1]))
