"""Makes the models that are checked and timed: ortq's, onnxruntime-genai's, and a large random checkpoint."""

import importlib.util
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steps import Step, StepSkipped

# The dimensions of SmolLM2-1.7B.
LARGE_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "dtype": "float16",
}
# These choose the weights' values and not the graph, so a model that is only timed does without them.
TIMING_ONLY_SETTINGS = [
    "weights.rounding=nearest",
    "calibration.samples=2",
    "calibration.max_tokens=64",
    "calibration.top_up=false",
    "activations.rare_inputs=false",
    "sensitivity_samples=1",
    "max_growth=0",
    "gate.tokens=64",
    "gate.decode_steps=8",
    "gate.long_window=0",
]


@dataclass
class Toolchain:
    ortq: Path
    provider: str
    work_directory: Path

    def export_model(self, step: Step, checkpoint: object, name: str) -> None:
        step.run(self.ortq, "export", checkpoint, "-o", self.work_directory / name)

    def quantize_model(self, step: Step, checkpoint: object, name: str, target: str, settings: list[str]) -> Any:
        """Returns the job's report. A model that misses its quality gate fails the step."""
        flags = [f"--set={setting}" for setting in ["compare.run_float=false", "compare.speed=false", *settings]]
        flags += [f"--target={target}", f"--provider={self.provider}", "--fresh", "--json"]
        return step.read_json(self.ortq, "quantize", checkpoint, "-o", self.work_directory / name, *flags)

    def build_genai_model(self, step: Step, checkpoint: object, name: str, precision: str) -> None:
        require_genai()
        source = ["-i" if Path(str(checkpoint)).is_dir() else "-m", checkpoint]
        paths = ["-o", self.work_directory / name, "-c", self.work_directory / f"{name}-cache"]
        options = ["--extra_options", "hf_token=false", f"enable_cuda_graph={int(self.provider == 'cuda')}"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        step.run(*builder, *source, *paths, "-e", self.provider, "-p", precision, *options)


def require_genai() -> None:
    if importlib.util.find_spec("onnxruntime_genai") is None:
        raise StepSkipped("onnxruntime-genai is not installed")


def write_random_checkpoint(directory: Path, tokenizer_directory: Path) -> int:
    """Writes a checkpoint of `LARGE_CONFIG` with another model's tokenizer, and returns its parameter count."""
    directory.mkdir(exist_ok=True)
    for path in tokenizer_directory.glob("token*.json"):
        shutil.copyfile(path, directory / path.name)
    source_config = json.loads((tokenizer_directory / "config.json").read_text())
    token_keys = ["vocab_size", "bos_token_id", "eos_token_id"]
    config: dict[str, Any] = LARGE_CONFIG | {key: source_config[key] for key in token_keys if key in source_config}
    (directory / "config.json").write_text(json.dumps(config))

    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    layer_shapes = {f"self_attn.{part}_proj": [hidden, hidden] for part in "qkvo"}
    layer_shapes |= {f"mlp.{part}_proj": [intermediate, hidden] for part in ["gate", "up"]}
    layer_shapes |= {"mlp.down_proj": [hidden, intermediate]}
    layer_shapes |= {f"{part}_layernorm": [hidden] for part in ["input", "post_attention"]}
    shapes = {"embed_tokens": [config["vocab_size"], hidden], "norm": [hidden]}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in layer_shapes.items()}

    # Every matrix is a slice of one array, which is much faster than drawing each.
    generator = np.random.default_rng(0)
    max_size = max(int(np.prod(shape)) for shape in shapes.values())
    values = (0.02 * generator.standard_normal(max_size + hidden, np.float32)).astype(np.float16)
    header, tensors, offset = {}, [], 0
    for name, shape in shapes.items():
        start = generator.integers(hidden)
        tensor = values[start : start + np.prod(shape)] if len(shape) == 2 else np.ones(shape, np.float16)
        header[f"model.{name}.weight"] = {
            "dtype": "F16",
            "shape": shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        tensors.append(tensor)
        offset += tensor.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with (directory / "model.safetensors").open("wb") as file:
        file.writelines([len(encoded).to_bytes(8, "little"), encoded, *(tensor.data for tensor in tensors)])
    return offset // 2
