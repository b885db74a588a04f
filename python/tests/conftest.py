"""Tests of the installed wheel. ORTQ_TINY_MODELS names what `testing/examples/tiny_models.rs` wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ortq

COMMAND = Path(sys.executable).with_name("ortq")
BRIEF = {
    "calibration": {"samples": 8, "max_tokens": 128},
    "gate": {"tokens": 256, "decode_steps": 8, "long_window": 0},
    "compare": {"max_new_tokens": 0, "speed": False},
}


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    # With an empty cache and no downloads, only the onnxruntime package's library can serve.
    os.environ.update(ORTQ_CACHE=str(tmp_path_factory.mktemp("cache")), HF_HUB_OFFLINE="1", ORT_DISABLE_TELEMETRY="1")
    os.environ.pop("ORT_DYLIB_PATH", None)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def models():
    return Path(os.environ["ORTQ_TINY_MODELS"])


@pytest.fixture(scope="session")
def quantized(models, environment, tmp_path_factory):
    return ortq.quantize(models / "decoder", tmp_path_factory.mktemp("made") / "tiny", **BRIEF).folder


def command(*arguments):
    done = subprocess.run([COMMAND, *map(str, arguments), "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def weights(folder):
    return Path(folder, "onnx/model.onnx_data").read_bytes()
