"""Runs the programs that `run` installs: ortq, and Python among packages of another age."""

import json
import os
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ["ORTQ_INTEROP"])


def run(packages: str, *arguments: str | Path) -> None:
    """Runs Python with `requirements-<packages>.txt` in front of the usual packages."""
    environment = {**os.environ, "PYTHONPATH": str(HOME / packages)}
    subprocess.run([sys.executable, *map(str, arguments)], env=environment, check=True)


def ortq(*arguments: str | Path, status: int = 0) -> str:
    """Runs ortq, checks its exit status, and returns its stdout, or its stderr if it failed."""
    command = [os.environ["ORTQ"], "--threads=1", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status == 1 else done.stdout


def export(source: str | Path, folder: Path) -> Path:
    ortq("export", source, "-o", folder)
    return folder


def quantize(source: str | Path, folder: Path, *options: str) -> Path:
    """A short job. It must pass the gate."""
    settings = [
        "calibration={samples: 16, max_tokens: 128}",
        "gate={tokens: 512, long_window: 0}",
        "compare={speed: false, max_new_tokens: 4}",
    ]
    ortq("quantize", source, "-o", folder, *(f"--set={setting}" for setting in settings), *options)
    return folder


def generate(folder: Path, prompt: str, count: int) -> list[int]:
    """Greedy tokens after a raw prompt."""
    reply = ortq("generate", folder, "-p", prompt, "--raw", "--greedy", f"--max-new-tokens={count}", "--json")
    return list(json.loads(reply)["token_ids"])
