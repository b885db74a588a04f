"""An ortq output folder in stock Python ONNX Runtime."""

import re
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Decoder:
    """Checks the graph against the specification, then feeds it, keeping the cache between passes."""

    def __init__(self, folder: Path) -> None:
        path = folder / "onnx/model.onnx"
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = 1
        # By default ONNX Runtime rounds the activations of a weight-only product to 8 bits.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        self.session = onnxruntime.InferenceSession(path, options)
        self.inputs = {spec.name: spec.shape for spec in self.session.get_inputs()}
        self.past: dict[str, Array] = {}

    @property
    def has_cache(self) -> bool:
        return "past_key_values.0.key" in self.inputs

    def feed(self, ids: Array, mask: Array, positions: Array) -> Array:
        if mask.shape == ids.shape:
            caches = {name: shape for name, shape in self.inputs.items() if name.startswith("past")}
            self.past = {name: self.empty(len(ids), shape) for name, shape in caches.items()}
        known = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **self.past}
        names = [spec.name for spec in self.session.get_outputs()]
        feeds = {name: known[name] for name in self.inputs}
        outputs = dict(zip(names, self.session.run(None, feeds), strict=True))
        self.past = {name: outputs[re.sub("^past(_key_values)?", "present", name)] for name in self.past}
        return np.asarray(outputs["logits"])

    @staticmethod
    def empty(batch: int, shape: list[int | str]) -> Array:
        if all(isinstance(size, int) for size in shape[1:]):
            return np.zeros((batch, *map(int, shape[1:])), np.float32)
        # genai's builder leaves the head size symbolic; every tiny model that it is given has 16.
        head_size = shape[3] if isinstance(shape[3], int) else 16
        return np.zeros((batch, int(shape[1]), 0, head_size), np.float32)

    def logits(self, ids: list[int], prompt: int) -> Array:
        """Every position's logits: `prompt` tokens in one pass, then the rest as cached steps."""
        rows, start = [], 0
        for end in range(prompt, len(ids) + 1):
            mask, positions = np.ones((1, end), np.int64), np.arange(start, end)[None]
            rows.append(self.feed(np.array([ids[start:end]]), mask, positions)[0])
            start = end
        return np.concatenate(rows)


def distance(ours: Any, reference: Any) -> float:
    """The largest difference, which is also printed, for `run -s` to show."""
    largest = float(np.abs(np.asarray(ours) - np.asarray(reference)).max())
    print(f" [{largest:.1e}]", end="")
    return largest
