"""Tiny checkpoints with transformers' logits. Run by itself, it writes those that need transformers 5."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import tiny

FOLDER = Path(__file__).parents[2] / "export/tests/fixtures"
IDS = tiny.tokens(16, tiny.FIXTURE.vocabulary)
PROMPT = 7


def write_expected(model: Any, folder: Path) -> None:
    expected = {
        "ids": torch.tensor(IDS, dtype=torch.float32),
        "prompt": tiny.logits(model, IDS, len(IDS)),
        # Without the cache, which under LongRoPE must be filled again at the switch.
        "steps": torch.stack([tiny.logits(model, IDS[:end], end)[-1] for end in range(PROMPT + 1, len(IDS) + 1)]),
    }
    save_file(expected, folder / "expected.tensors")
    # One line, since nobody edits these.
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    (folder / "generation_config.json").unlink(missing_ok=True)


def write_cases(cases: Iterable[str]) -> None:
    for index, case in enumerate(cases):
        dtype = [torch.bfloat16, torch.float16][index % 2]
        shard = "8KB" if case == "mistral" else "1GB"
        tiny.build(case, tiny.FIXTURE).to(dtype).save_pretrained(FOLDER / case, max_shard_size=shard)
        write_expected(tiny.build(case, tiny.FIXTURE), FOLDER / case)


if __name__ == "__main__":
    write_cases(tiny.recent_cases(tiny.FIXTURE))
