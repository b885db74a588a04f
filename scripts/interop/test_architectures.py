"""Our exports against transformers."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    PreTrainedTokenizerFast,
)

import environments
import tiny
from environments import export
from stock import Decoder, distance

LIMIT = 1e-4
CASES = list(tiny.cases(tiny.SMALL))
IDS = tiny.tokens(24, tiny.SMALL.vocabulary)


def assert_matches(folder: Path, model: Any) -> None:
    decoder = Decoder(folder)
    for prompt in (len(IDS), 3):
        assert distance(decoder.logits(IDS, prompt), tiny.logits(model, IDS, prompt)) < LIMIT


@pytest.mark.parametrize("size", [tiny.SMALL, tiny.WIDE], ids=["small", "wide"])
@pytest.mark.parametrize("case", CASES)
def test_prompt_and_cached_steps(case: str, size: tiny.Size, tmp_path: Path) -> None:
    model = tiny.build(case, size)
    assert_matches(export(tiny.save(model, tmp_path / "in"), tmp_path / "out"), model)


@pytest.mark.parametrize("case", ["llama", "mistral", "gemma2", "gemma3", "gpt2", "opt"])
@torch.no_grad()
def test_padding_on_either_side_and_uneven_positions(case: str, tmp_path: Path) -> None:
    model = tiny.build(case)
    decoder = Decoder(export(tiny.save(model, tmp_path / "in"), tmp_path / "out"))
    ids = np.array([tiny.tokens(12, tiny.SMALL.vocabulary, seed) for seed in range(3)])
    mask = np.ones_like(ids)
    mask[0, :4] = mask[1, 7:9] = 0
    positions = np.maximum(mask.cumsum(-1) - 1, 0) * np.array([[1], [1], [3]])
    reference = model(torch.tensor(ids), attention_mask=torch.tensor(mask), position_ids=torch.tensor(positions))
    spans = [(0, 9), (9, 10), (10, 11), (11, 12)]
    ours = np.concatenate([decoder.feed(ids[:, a:b], mask[:, :b], positions[:, a:b]) for a, b in spans], 1)
    assert np.isfinite(ours).all()
    assert distance(ours[mask == 1], reference.logits.numpy()[mask == 1]) < LIMIT


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("safetensors", [True, False])
def test_sharded_checkpoints(dtype: torch.dtype, safetensors: bool, tmp_path: Path) -> None:
    options = {"max_shard_size": "40KB", "safe_serialization": safetensors}
    folder = tiny.save(tiny.build("llama").to(dtype), tmp_path / "in", **options)
    assert len(list(folder.glob("*-of-*"))) > 2
    assert_matches(export(folder, tmp_path / "out"), tiny.build("llama"))


def test_every_way_of_saving_under_the_latest_transformers() -> None:
    environments.run("latest", Path(__file__).with_name("check.py"), os.environ["ORTQ"], "--tiny")


def test_the_text_model_of_a_multimodal_gemma3(tmp_path: Path) -> None:
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = Gemma3Config(text_config=tiny.cases(tiny.SMALL)["gemma3"], vision_config=vision)
    model = Gemma3ForConditionalGeneration(config).eval()
    tiny.randomize(model)
    folder = export(tiny.save(model, tmp_path / "in"), tmp_path / "out")
    assert_matches(folder, model)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "gemma3_text"


@pytest.mark.parametrize("add_bos_token", [False, True])
def test_a_tokenizer_rebuilt_from_vocab_and_merges(add_bos_token: bool, tmp_path: Path) -> None:
    tiny.build("gpt2").save_pretrained(tmp_path / "in")
    slow = AutoTokenizer.from_pretrained("openai-community/gpt2", use_fast=False, add_bos_token=add_bos_token)
    slow.save_pretrained(tmp_path / "in")
    assert not (tmp_path / "in/tokenizer.json").exists()
    ours = PreTrainedTokenizerFast(tokenizer_file=str(export(tmp_path / "in", tmp_path / "out") / "tokenizer.json"))
    text = "It's 12,345 naïve  #tokens\n\t日本語<|endoftext|> after"
    assert ours(text).input_ids == slow(text).input_ids


@pytest.mark.real
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "openai-community/gpt2",
        *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    ],
)
def test_real_weights(name: str, tmp_path: Path) -> None:
    ids = AutoTokenizer.from_pretrained(name)(
        "The lighthouse keeper counted the ships, then wrote: 17 in all."
    ).input_ids
    prompt = len(ids) - 4
    reference = tiny.logits(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids, prompt)
    ours = torch.tensor(Decoder(export(name, tmp_path / "out")).logits(ids, prompt))
    # Real logits reach into the hundreds, where float32 itself steps by 1e-5.
    assert distance(ours, reference) < LIMIT * float(reference.abs().max())
    p, q = reference.double().log_softmax(-1), ours.double().log_softmax(-1)
    divergence = float((p.exp() * (p - q)).sum(-1).max())
    print(f" [largest logit {reference.abs().max():.0f}, KL {divergence:.1e}]", end="")
    assert divergence < 1e-8
