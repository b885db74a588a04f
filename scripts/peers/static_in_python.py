"""Runs ONNX Runtime's `quantize_static` on an export's linear layers, with the samples of a statistics file."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from safetensors import safe_open

from time_in_python import token_feeds


class Samples(CalibrationDataReader):
    def __init__(self, statistics: Path, graph: onnx.GraphProto) -> None:
        with safe_open(statistics, "numpy") as file:
            lengths = json.loads(file.metadata()["ortq_statistics"])["sample_lengths"]
            self.samples = iter(np.split(file.get_tensor("tokens"), np.cumsum(lengths)[:-1]))
        sizes = {one.name: one.type.tensor_type.shape.dim for one in graph.input if one.name.startswith("past")}
        self.past = {name: np.zeros((1, d[1].dim_value, 0, d[3].dim_value), np.float32) for name, d in sizes.items()}

    def get_next(self) -> dict[str, np.ndarray] | None:
        ids = next(self.samples, None)
        return None if ids is None else token_feeds(ids, 0) | self.past


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["export", "statistics", "output"]:
        parser.add_argument(name, type=Path)
    parser.add_argument("--exclude", nargs="*", default=[], metavar="NODE")
    options = parser.parse_args()
    source = options.export / "model.onnx"
    graph = onnx.load(source, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    products = [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    samples = Samples(options.statistics, graph)
    del graph
    shutil.copytree(options.export, options.output, ignore=shutil.ignore_patterns("*.onnx*"), dirs_exist_ok=True)
    quantize_static(
        source,
        options.output / "model.onnx",
        samples,
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QUInt8,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=products,
        nodes_to_exclude=options.exclude,
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )


if __name__ == "__main__":
    main()
