"""Record tiny PEFT adapters with the logits of PEFT's own merge, for the tests of ortq-export.

Needs transformers 5 and peft. The base models are the exporter's fixtures.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from adapter_cases import GPT2, TIED, UNTIED, Case, build_adapter, list_cases

TESTS = Path(__file__).resolve().parents[2] / "export/tests"
FOLDER = TESTS / "adapters"
COPIED_BASES = (TIED, UNTIED, GPT2)
VOCABULARY = 32


@torch.no_grad()
def write(name: str, case: Case) -> None:
    base = f"bases/{case.base}" if case.base in COPIED_BASES else f"../fixtures/{case.base}"
    tuned = build_adapter(AutoModelForCausalLM.from_pretrained(FOLDER / base, dtype=torch.float32), case)

    folder = FOLDER / name
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        tuned.save_pretrained(scratch, safe_serialization=case.safetensors)
        shutil.copy(next(Path(scratch).glob("adapter_model.*")), folder)
        config = json.loads(Path(scratch, "adapter_config.json").read_text())
    config["base_model_name_or_path"] = base
    (folder / "adapter_config.json").write_text(json.dumps(config) + "\n")

    last = VOCABULARY + case.added_tokens - 1
    ids = torch.tensor([[4, last, 9, last - 1, 2, 17]])
    trained = tuned(ids).logits[0]
    merged = tuned.merge_and_unload()(ids).logits[0]
    assert torch.allclose(trained, merged, atol=1e-4) == case.merges_as_trained, name
    logits = merged if case.merges_as_trained else trained
    save_file({"ids": ids[0].float(), "logits": logits}, folder / "expected.tensors")


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    for base in COPIED_BASES:
        shutil.copytree(TESTS / "fixtures" / base, FOLDER / "bases" / base, ignore=shutil.ignore_patterns("expected.*"))
    for name, case in list_cases().items():
        write(name, case)


if __name__ == "__main__":
    main()
