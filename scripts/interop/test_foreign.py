"""Other tools' exports go through generate, export and quantize."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM

import forms
import tiny
from environments import export, generate, ortq, quantize
from stock import Decoder, distance

PROMPT = "The tide"
NEW_TOKENS = 8


@pytest.fixture(scope="module", params=forms.FORMS)
def folder(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The export, in a folder named after its form."""
    parent = tmp_path_factory.mktemp("foreign")
    checkpoint = tiny.save(tiny.build(forms.FORMS[request.param][0]), parent / "checkpoint")
    return forms.write(request.param, checkpoint, parent / request.param)


def limit(folder: Path) -> float:
    # A half-precision graph also holds constants, such as its rotary table, that were rounded.
    return 2e-2 if "fp16" in folder.name else 1e-4


def test_normalizing_keeps_the_logits(folder: Path, tmp_path: Path) -> None:
    model, ids = tiny.build(forms.FORMS[folder.name][0]), tiny.tokens(12, tiny.SMALL.vocabulary)
    decoder = Decoder(export(folder, tmp_path / "out"))
    assert decoder.has_cache == ("no-cache" not in folder.name)
    prompt = 6 if decoder.has_cache else len(ids)
    assert distance(decoder.logits(ids, prompt), tiny.logits(model, ids, prompt)) < limit(folder)


def test_generate_gives_transformers_tokens(folder: Path) -> None:
    prompt = AutoTokenizer.from_pretrained(folder.parent / "checkpoint")(PROMPT).input_ids
    reply = generate(folder, PROMPT, NEW_TOKENS)
    logits = tiny.logits(tiny.build(forms.FORMS[folder.name][0]), prompt + reply, len(prompt))[len(prompt) - 1 : -1]
    behind_best = logits.max(-1).values - logits[torch.arange(len(reply)), reply]
    assert reply and behind_best.max() < limit(folder)


def test_quantize_passes_on_integer_kernels_and_compares(folder: Path, tmp_path: Path) -> None:
    output = quantize(folder, tmp_path / "out")
    report = json.loads((output / "report.json").read_text())
    assert report["static_share"] >= 0.75
    assert report["kernels"]["integer"] == report["kernels"]["static_written"]
    Decoder(output)
    brief = ["--windows=1", "--window-tokens=128", "--max-new-tokens=4", "--no-speed"]
    ortq("compare", folder, output, *brief, "--max-kl=0.03", "-o", tmp_path / "comparison")


def test_the_graph_of_a_masked_language_model_is_refused(tmp_path: Path) -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = BertForMaskedLM(BertConfig(vocab_size=tiny.SMALL.vocabulary, **sizes)).eval()
    model.config.return_dict = False
    folder = tiny.save(model, tmp_path / "bert")
    ids, names = torch.ones(1, 4, dtype=torch.long), ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(
        model,
        (ids, ids),
        folder / "model.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_axes=axes,
        dynamo=False,
    )
    # The folder's checkpoint would be taken, as an embedder.
    assert "decoder" in ortq("quantize", folder / "model.onnx", "-o", tmp_path / "out", status=1)
    assert "decoder" in ortq("generate", folder, "-p", PROMPT, status=1)
