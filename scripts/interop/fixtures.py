"""Rewrites the fixtures that `cargo test` reads: tiny checkpoints with transformers' logits, and legacy exports."""

import gzip
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import environments
import forms
import tiny
from logit_fixtures import FOLDER, write_cases, write_expected

LEGACY = Path(__file__).parents[2] / "tests/fixtures"
# The vocabulary of the tokenizer in the `testing` crate.
LEGACY_SIZE = tiny.Size(hidden=32, heads=2, head_size=16, mlp=64, vocabulary=259)
SPIKING_CHANNELS = [3, 17, 42]
PACKED = ["awq", "gptq-8bit-act-order", "gptqmodel-v1", "gptqmodel-v2"]
# The packing libraries need every width to be a multiple of 32.
PACKED_SIZE = tiny.Size(hidden=32, heads=2, head_size=32, mlp=32, vocabulary=32)


def write_torch(case: str, name: str, zipped: bool) -> None:
    """As early checkpoints are: the bare model, and matrices stored as transposed views."""
    model = tiny.build(case, tiny.FIXTURE)
    model.config.save_pretrained(FOLDER / name)
    state = model.base_model.state_dict()
    for key, value in state.items():
        state[key] = value.half().T.contiguous().T if value.ndim == 2 else value
    torch.save(state, FOLDER / name / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    write_expected(model, FOLDER / name)


def write_legacy(model: Any, name: str, graph: str, opset: int) -> None:
    (LEGACY / name).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        forms.legacy(Path(scratch), Path(scratch, "onnx"), keep=(graph,), opset=opset)
        for file in ("config.json", f"{graph}.onnx"):
            contents = Path(scratch, "onnx", file).read_bytes()
            (LEGACY / name / f"{file}.gz").write_bytes(gzip.compress(contents, mtime=0))


@torch.no_grad()
def gemma_with_spikes() -> Any:
    """A few inputs of the last projection are a thousand times the rest; the function is unchanged."""
    model = tiny.build("gemma", LEGACY_SIZE)
    mlp = model.model.layers[-1].mlp
    mlp.up_proj.weight[SPIKING_CHANNELS] *= 1024
    mlp.down_proj.weight[:, SPIKING_CHANNELS] /= 1024
    # Gemma scales the table up on the way in, where it would drown what the layers add.
    model.model.embed_tokens.weight /= 4
    model.model.norm.weight += 7
    return model


def main() -> None:
    shutil.rmtree(LEGACY, ignore_errors=True)
    write_legacy(gemma_with_spikes(), "gemma-no-cache-opset14", "decoder_model", 14)
    write_legacy(tiny.build("opt", tiny.FIXTURE), "opt-merged-opset13", "decoder_model_merged", 13)
    shutil.rmtree(FOLDER, ignore_errors=True)
    write_cases(tiny.cases(tiny.FIXTURE))
    environments.run("latest", Path(__file__).with_name("logit_fixtures.py"))
    write_torch("opt", "torch-zip", zipped=True)
    write_torch("gpt2", "torch-plain", zipped=False)
    with tempfile.TemporaryDirectory() as scratch:
        forms.write_packed(PACKED, Path(scratch), PACKED_SIZE)
        for form in PACKED:
            (FOLDER / form).mkdir()
            for file in ("config.json", "model.safetensors"):
                shutil.copy(Path(scratch, form, file), FOLDER / form)
            write_expected(AutoModelForCausalLM.from_pretrained(Path(scratch, form, "float")), FOLDER / form)


if __name__ == "__main__":
    main()
