"""Measures a quantized model's KL from float on this machine and on emulated ARM64, on one short text.

Usage: python scripts/arm64/fidelity.py FLOAT_FOLDER QUANTIZED_FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

MOST_RATIO = 1.25
TEXT = (
    "The harbour freezes in late December, and until March the island is reached by a road marked on the ice with "
    "young spruce trees. Drivers keep their windows open and their speed low, because a fast car pushes a wave ahead "
    "of it under the surface. In 1987 the road stayed open for 94 days."
)


def log_probabilities(program: list[str], folder: Path, vocabulary: int) -> np.ndarray:
    """Shaped [uncached and cached, tokens, vocabulary]."""
    command = [*program, str(folder), TEXT]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    logits = np.frombuffer(output, "<f4").reshape(2, -1, vocabulary).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reference", type=Path)
    parser.add_argument("quantized", type=Path)
    options = parser.parse_args()
    vocabulary = json.loads((options.reference / "config.json").read_text())["vocab_size"]
    # As the tests build it, so that nothing is compiled twice.
    subprocess.run(["cargo", "build", "--quiet", "--workspace", "--example", "logits"], check=True)
    native = [str(Path(os.environ.get("CARGO_TARGET_DIR", "target"), "debug/examples/logits"))]
    reference = log_probabilities(native, options.reference, vocabulary)

    def divergence(program: list[str]) -> np.ndarray:
        found = log_probabilities(program, options.quantized, vocabulary)
        return (np.exp(reference) * (reference - found)).sum(-1).mean(-1)

    own = divergence(native)
    print(f"| Processor, {reference.shape[1]} tokens | KL, one pass | KL, cached steps |\n|---|---|---|")
    print(f"| This machine | {own[0]:.5f} | {own[1]:.5f} |", flush=True)
    passed = True
    for processor in ["cortex-a53", "cortex-a76"]:
        run = ["run", "--quiet", "--package", "ortq-runtime", "--example", "logits", "--"]
        kl = divergence([str(Path(__file__).with_name("cargo")), processor, *run])
        print(f"| {processor} | {kl[0]:.5f} | {kl[1]:.5f} |", flush=True)
        passed &= bool((kl <= MOST_RATIO * own).all())
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
