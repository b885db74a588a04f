"""Compares ortq's merge of tiny LoRA adapters with PEFT's forward pass, in each way of saving them.

    python check_adapters.py ORTQ [GLOB]    GLOB selects CASE/WAY, such as 'experts*' or '*/bfloat16'

Exits with 1 if any logits differ. With transformers 4, it checks PEFT 0.18's layout of fused experts.
Needs: pip install transformers peft torch onnx onnxruntime
"""

import argparse
import fnmatch
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

import adapter_cases
import tiny
from adapter_cases import Case
from stock import Decoder

TOLERANCE = 1e-4
WEIGHTS_FILE = "adapter_model.safetensors"
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
# The first stack is square, so only `peft_version` determines its layout.
TRANSFORMERS_4_FIELDS: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 32}
TRANSFORMERS_4_CASES = {
    "experts-granite": Case(
        "granite-moe", {"target_modules": [], "target_parameters": ["input_linear.weight", "output_linear.weight"]}
    ),
}


def save_safetensors(model: Any, directory: Path) -> None:
    model.save_pretrained(directory)


def save_pickle(model: Any, directory: Path) -> None:
    model.save_pretrained(directory, safe_serialization=False)


def save_with_embeddings(model: Any, directory: Path) -> None:
    model.save_pretrained(directory, save_embedding_layers=True)


def save_bfloat16(model: Any, directory: Path) -> None:
    for parameter in model.parameters():
        parameter.data.copy_(parameter.data.bfloat16())
    model.save_pretrained(directory)
    tensors = load_file(directory / WEIGHTS_FILE)
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, directory / WEIGHTS_FILE)


SAVE_FUNCTIONS: dict[str, Callable[[Any, Path], None]] = {
    "safetensors": save_safetensors,
    "pickle": save_pickle,
    "embeddings": save_with_embeddings,
    "bfloat16": save_bfloat16,
    # The base is saved with transformers 5's tensor names, and not the original ones.
    "fused-base": save_safetensors,
    # transformers' own `add_adapter` and `save_pretrained`, without a `PeftModel`.
    "add-adapter": save_safetensors,
}

# transformers 5.27 raises when it saves these adapters' shared tensors.
UNSAVEABLE = {"saved-table-grown/add-adapter", "trained-tokens/add-adapter", "tied-both/add-adapter"}


@torch.no_grad()
def measure_difference(binary: str, case: Case, way: str, directory: Path) -> float:
    """Returns the largest difference of a logit. Raises if `ortq export` fails."""
    model = tiny.build(case.base, **(TRANSFORMERS_4_FIELDS if IS_TRANSFORMERS_4 else {}))
    base = tiny.save(model, directory / "base", **({"save_original_format": False} if way == "fused-base" else {}))
    model = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    if way == "add-adapter":
        adapter_cases.resize_vocabulary(model, case).add_adapter(adapter_cases.build_config(case))
        adapted_model = adapter_cases.perturb_trainable_parameters(model)
    else:
        adapted_model = adapter_cases.build_adapter(model, case)
    SAVE_FUNCTIONS[way](adapted_model, directory / "adapter")

    command = [binary, "export", str(directory / "adapter"), "-o", str(directory / "export"), "--threads=1"]
    subprocess.run(command, capture_output=True, text=True, check=True)
    token_ids = [4, 9, 33, 7, 2, model.config.vocab_size - 1]
    expected = adapted_model(torch.tensor([token_ids]), use_cache=False).logits[0]
    return float((torch.tensor(Decoder(directory / "export").logits(token_ids, 3)) - expected).abs().max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ortq", help="the ortq program")
    parser.add_argument("glob", nargs="?", default="*")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)

    cases = TRANSFORMERS_4_CASES if IS_TRANSFORMERS_4 else adapter_cases.list_cases()
    ways = ["safetensors"] if IS_TRANSFORMERS_4 else list(SAVE_FUNCTIONS)
    names = fnmatch.filter([f"{case}/{way}" for case in cases for way in ways], arguments.glob)
    names = [name for name in names if name not in UNSAVEABLE]
    pass_count = 0
    for name in names:
        case, way = name.split("/")
        with tempfile.TemporaryDirectory() as directory:
            try:
                difference = measure_difference(arguments.ortq, cases[case], way, Path(directory))
            except subprocess.CalledProcessError as error:
                print(f"REFUSED  {name}: {error.stderr.strip()}", flush=True)
                continue
        pass_count += difference < TOLERANCE
        print(f"{difference:.1e}  {name}{'' if difference < TOLERANCE else '  DIFFERS'}", flush=True)
    print(f"{pass_count} of {len(names)} agree with PEFT {peft.__version__}")
    return 0 if names and pass_count == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
