"""Prints the tables of docs/speed.md. Start it with scripts/peers/run."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from contenders import HERE, LONG_TOKENS, Contender, Field, Timing, make
from ratios import Figures, over, ratios

SAMPLES = ["--samples=32", "--max-tokens=256"]
# A job cannot skip its gate, so it gets the least that one can have.
LEAST_GATE = [
    "--set=gate={tokens: 16, decode_steps: 0, long_window: 0, max_kl: 1000}",
    "--set=compare={speed: false, max_new_tokens: 0}",
    "--set=sensitivity_samples=0",
]


def spread(figures: list[float]) -> str:
    decimals = 0 if min(figures) >= 100 else 1 if min(figures) >= 10 else 2
    return f"{statistics.median(figures):.{decimals}f} ({min(figures):.{decimals}f} to {max(figures):.{decimals}f})"


def in_turns(contenders: list[Contender], rounds: int) -> dict[Contender, list[Timing]]:
    turns = [{contender: contender.time() for contender in contenders} for _ in range(rounds)]
    return {contender: [turn[contender] for turn in turns] for contender in contenders}


def print_generation(rounds: dict[Contender, list[Timing]]) -> None:
    print("| Model | MB | Prompt tokens/s | Decode tokens/s | Peak MB |\n|---|---|---|---|---|")
    for contender, timings in rounds.items():
        peaks = [timing.peak_bytes / 1e6 for timing in timings if timing.peak_bytes]
        rates = [spread([timing.prompt for timing in timings]), spread([timing.decode for timing in timings])]
        cells = [contender.name, f"{contender.size() / 1e6:.0f}", *rates, f"{max(peaks):.0f}" if peaks else ""]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_long(ours: Contender, rounds: dict[Contender, list[Timing]]) -> Figures:
    """Gives the ratio of ours to llama.cpp at its best."""
    rates = {contender.name: [timing.decode for timing in timings] for contender, timings in rounds.items()}
    print(f"\n| Model | Decode tokens/s after {LONG_TOKENS:,} |\n|---|---|")
    for name, figures in rates.items():
        print(f"| {name} | {spread(figures)} |", flush=True)
    return over(rates[ours.name], *(figures for name, figures in rates.items() if name.startswith("llama.cpp")))


def cost(*command: object) -> str:
    started = time.perf_counter()
    child = subprocess.Popen([str(word) for word in command], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return f"{time.perf_counter() - started:.0f} | {usage.ru_maxrss * 1024 / 1e6:.0f}"


def print_quantizers(field: Field) -> None:
    export, samples = field.optimum_export(), field.work / "samples.safetensors"
    make(samples, field.ortq, "calibrate", export, "-o", samples, *SAMPLES)
    minmax = ["quantize", export, "-o", field.work / "minmax", "--preset=minmax", "--fresh", *SAMPLES, *LEAST_GATE]
    ours = cost("env", "ORTQ_STAGE_CACHE_GB=0", field.ortq, *minmax)
    theirs = cost(sys.executable, HERE / "static_in_python.py", export, samples, field.work / "static")
    stages = json.loads((field.work / "minmax/report.json").read_text())["seconds"]
    print("| Quantizer | Seconds | Peak MB |\n|---|---|---|")
    print(f"| ortq `minmax`, until the model is written | {stages['read'] + stages['quantize']:.0f} | |")
    print(f"| ortq `minmax`, with the least gate | {ours} |\n| `quantize_static` | {theirs} |\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["ortq", "checkpoint", "work"]:
        parser.add_argument(name, type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="0 times no generation")
    parser.add_argument("--quantizers", action="store_true", help="also run `minmax` beside `quantize_static`")
    parser.add_argument("--stock-kernels", action="store_true", help="also time ortq's files on ONNX Runtime's kernels")
    parser.add_argument("--kernel", action="append", default=[], help="also time `w8a8` on this one of ortq's kernels")
    parser.add_argument("--long", action="store_true", help=f"also time decoding after {LONG_TOKENS} tokens")
    parser.add_argument("--speculate", action="store_true", help="also time speculative decoding")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    field = Field(options.ortq.resolve(), options.checkpoint, options.work, options.threads)

    contenders = [field.ours(preset) for preset in ["w8a8", "w8", "w4", "float"]]
    contenders += [field.ours(preset, stock_kernels=True) for preset in ["w8a8", "w8", "w4"] if options.stock_kernels]
    if options.stock_kernels:
        contenders += [field.ours_signed(few_nodes) for few_nodes in [False, True]]
    contenders += [field.ours("w8a8", kernel=kernel) for kernel in options.kernel]
    contenders += [field.llama_cpp(kind) for kind in ["Q8_0", "Q4_0"]]
    if "avx2" in options.kernel:
        contenders.append(field.llama_cpp("Q8_0", avx2_alone=True))
    contenders += [field.genai(precision) for precision in ["int8", "int4"]]
    contenders.append(field.in_python("optimum's float export", "stock", field.optimum_export()))
    if options.quantizers:
        print_quantizers(field)
    if (field.work / "static/model.onnx").exists():
        contenders.append(field.in_python("`quantize_static`", "stock", field.work / "static"))
    long: list[Contender] = []
    if options.long:
        long += [field.ours_at_length(int8_cache) for int8_cache in [True, False]]
        long += [field.llama_cpp_at_length(*form) for form in [("f16", "off"), ("f16", "on"), ("q8_0", "on")]]
    if not options.rounds:
        return

    rounds = in_turns(contenders, options.rounds)
    print_generation(rounds)
    rows = [(name, spread(figures)) for name, figures in ratios(rounds)]
    if long:
        ratio = print_long(long[0], in_turns(long, options.rounds))
        rows.append((f"Decode after {LONG_TOKENS:,} tokens, int8 cache, against Q8_0 at its best", spread(ratio)))
    if options.speculate:
        for reply in field.bench(field.model("w8a8"), "--speculate", f"--rounds={options.rounds}")["speculation"]:
            rows.append((f"Speculative decode, {reply['reply']} reply", spread(list(reply["speedup"].values()))))
    print("\n| Ratio | Times |\n|---|---|")
    for name, figure in rows:
        print(f"| {name} | {figure} |")


if __name__ == "__main__":
    main()
