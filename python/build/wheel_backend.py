"""maturin's build backend, with the edge binary as one more file of the wheel.

The package times models with that binary, and `ortq bundle` takes it from the wheel.
`ORTQ_EDGE_BINARY` names one that is already built.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

BINARY_DIRECTORY = Path("python/ortq/bin")


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    has_editable_install = BINARY_DIRECTORY.exists()
    try:
        copy_edge_binary()
        return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    finally:
        if not has_editable_install:
            shutil.rmtree(BINARY_DIRECTORY, ignore_errors=True)


def build_editable(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    """For `pip install -e .`. The binary stays in the source tree, beside the extension module."""
    copy_edge_binary()
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)


def copy_edge_binary() -> None:
    binary = os.environ.get("ORTQ_EDGE_BINARY") or build_edge_binary()
    BINARY_DIRECTORY.mkdir(exist_ok=True)
    shutil.copy(binary, BINARY_DIRECTORY)


def build_edge_binary() -> str:
    if shutil.which("cargo") is None:
        raise SystemExit("building ortq from its source needs Rust (https://rustup.rs); its wheels do not")
    command = "cargo build --release --locked --no-default-features --message-format json-render-diagnostics"
    messages = subprocess.run(command.split(), stdout=subprocess.PIPE, text=True, check=True).stdout
    return next(filter(None, (json.loads(line).get("executable") for line in messages.splitlines())))
