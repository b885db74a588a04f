"""Real embedders give sentence-transformers' vectors, and their folders open in other people's programs."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from optimum.onnxruntime import ORTModelForFeatureExtraction
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, pipeline

from environments import export, ortq, quantize

pytestmark = pytest.mark.real

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["The lighthouse keeper counted every ship that passed.", "Tides", "Ünïcode, 日本語 & 1,500 more!"]
PAST_THE_LIMIT = "The harbour opened in 1874. " * 120
FLOAT_TOLERANCE = 1e-5
# The default gate's limit on 1 - cosine.
QUANTIZED_TOLERANCE = 0.002


def results(command: str, model: str | Path, texts: list[str], *flags: str) -> dict[str, list[float]]:
    return json.loads(ortq(command, model, "--json", *(f"-p={text}" for text in texts), *flags))


@pytest.mark.parametrize("model", EMBEDDERS)
def test_a_float_embedder(model: str, tmp_path: Path) -> None:
    texts = [*TEXTS, PAST_THE_LIMIT]
    ours = results("embed", export(model, tmp_path / "float"), texts)["embeddings"]
    assert np.abs(SentenceTransformer(model).encode(texts) - ours).max() < FLOAT_TOLERANCE


def test_a_float_reranker() -> None:
    query = "Who counted ships?"
    ours = results("rerank", RERANKER, TEXTS, "--query", query)["scores"]
    theirs = CrossEncoder(RERANKER).predict([(query, text) for text in TEXTS])
    assert np.abs(theirs - ours).max() < FLOAT_TOLERANCE


def test_a_float_classifier() -> None:
    ours = np.max(results("classify", CLASSIFIER, TEXTS)["probabilities"], axis=1)
    theirs = [label["score"] for label in pipeline("text-classification", CLASSIFIER)(TEXTS)]
    assert np.abs(ours - theirs).max() < FLOAT_TOLERANCE


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return quantize(EMBEDDERS[0], tmp_path_factory.mktemp("encoders") / "quantized")


def assert_near_float(vectors: np.ndarray) -> None:
    cosines = (SentenceTransformer(EMBEDDERS[0]).encode(TEXTS) * vectors).sum(1) / np.linalg.norm(vectors, axis=1)
    assert 1 - cosines.mean() < QUANTIZED_TOLERANCE


def test_sentence_transformers(folder: Path) -> None:
    assert_near_float(SentenceTransformer(str(folder), backend="onnx").encode(TEXTS))


def test_optimum(folder: Path) -> None:
    batch = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="np")
    hidden = ORTModelForFeatureExtraction.from_pretrained(folder)(**batch).last_hidden_state
    assert_near_float((hidden * batch.attention_mask[..., None]).sum(1))


def test_transformers_js(folder: Path) -> None:
    command = ["node", str(Path(__file__).with_name("transformers_js_embed.mjs")), str(folder), *TEXTS]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert_near_float(np.array(json.loads(output.splitlines()[-1])))
