"""Times ortq's int8 encoders beside optimum's, in turns, and prints the speed table of docs/encoders.md.

    python scripts/peers/encoders.py ORTQ WORK_FOLDER MODEL... [--threads N] [--rounds N]

Models that are already in the work folder are reused, so only the timing needs an idle machine.
Needs the packages of scripts/interop/requirements.txt, which scripts/peers/run installs.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
from onnx import TensorProto
from onnxruntime.quantization import quantize_dynamic

BATCH = (32, 128)
QUERY = (1, 16)
# As `ortq bench` takes them.
PASSES = {BATCH: 3, QUERY: 31}
PEERS = {
    "optimum, optimized float": "optimized/model_optimized.onnx",
    "optimum, dynamic int8": "dynamic/model_quantized.onnx",
    "optimum, optimized and dynamic int8": "both/model_optimized_quantized.onnx",
}
# Texts a second, and a query's seconds.
Speed = tuple[float, float]


def make_peers(model: str, folder: Path) -> None:
    from optimum.onnxruntime import (
        AutoOptimizationConfig,
        AutoQuantizationConfig,
        ORTModelForFeatureExtraction,
        ORTOptimizer,
        ORTQuantizer,
    )

    exported = ORTModelForFeatureExtraction.from_pretrained(model, export=True)
    ORTOptimizer.from_pretrained(exported).optimize(AutoOptimizationConfig.O2(), folder / "optimized")
    dynamic = AutoQuantizationConfig.avx512_vnni(is_static=False, per_channel=True)
    ORTQuantizer.from_pretrained(exported).quantize(dynamic, folder / "dynamic")
    # optimum's quantizer cannot type the fused nodes' outputs, so ONNX Runtime's is called directly.
    optimized, _, both = (folder / file for file in PEERS.values())
    both.parent.mkdir(exist_ok=True)
    quantize_dynamic(optimized, both, per_channel=True, extra_options={"DefaultTensorType": TensorProto.FLOAT})


def time_peer(path: Path, threads: int) -> Speed:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def median_seconds(shape: tuple[int, int]) -> float:
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        feeds = {spec.name: known[spec.name] for spec in session.get_inputs()}
        seconds = []
        for _ in range(PASSES[shape]):
            started = time.perf_counter()
            session.run(None, feeds)
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds)

    return BATCH[0] / median_seconds(BATCH), median_seconds(QUERY)


def time_ortq(command: list[str]) -> Speed:
    timed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["models"][0]
    return timed["texts_per_second"]["median"], timed["query_seconds"]["median"]


def print_table(model: str, rounds: dict[str, list[Speed]]) -> None:
    medians = {name: np.median(speeds, axis=0) for name, speeds in rounds.items()}
    best_rate = max(medians[name][0] for name in PEERS)
    best_latency = min(medians[name][1] for name in PEERS)
    print(f"\n| {model} | Texts/s | Against the best peer | One query, ms | Against the best peer |")
    print("|---|---|---|---|---|")
    for name, (rate, latency) in medians.items():
        print(f"| {name} | {rate:.1f} | {rate / best_rate:.2f} | {1e3 * latency:.2f} | {best_latency / latency:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ortq")
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="+", help="Hub ids or checkpoint folders of embedders")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    folders = {model: args.work / Path(model).name for model in args.models}
    for model, folder in folders.items():
        if not all((folder / file).exists() for file in PEERS.values()):
            make_peers(model, folder)
        if not (folder / "ortq").exists():
            subprocess.run([args.ortq, "quantize", model, "-o", folder / "ortq"], check=True, stdout=subprocess.DEVNULL)
    for model, folder in folders.items():
        bench = [args.ortq, "bench", str(folder / "ortq"), "--json", "--rounds=1", f"--threads={args.threads}"]
        rounds: dict[str, list[Speed]] = {}
        for _ in range(args.rounds):
            rounds.setdefault("ortq", []).append(time_ortq(bench))
            rounds.setdefault("ortq, on stock kernels", []).append(time_ortq([*bench, "--stock-kernels"]))
            for name, file in PEERS.items():
                rounds.setdefault(name, []).append(time_peer(folder / file, args.threads))
        if rounds:
            print_table(Path(model).name, rounds)


if __name__ == "__main__":
    main()
