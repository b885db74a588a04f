"""Vectors, scores, labels and answers from an embedder, a reranker, a classifier or a question-answering model."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from . import _native
from ._data import PathLike, to_json
from ._host import Host, Progress

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")
Texts = list[tuple[str, str | None]]

# Ctrl-C is heard between chunks.
CHUNK = 64


@dataclass(frozen=True)
class Label:
    """What a classifier says of a text or a token."""

    name: str
    probability: float
    probabilities: dict[str, float]
    """That of every label."""
    text: str | None
    """The token, from a token classifier."""


@dataclass(frozen=True)
class Entity:
    """Consecutive tokens of one entity type. `start` and `end` index the classified text."""

    text: str
    label: str
    score: float
    start: int
    end: int


@dataclass(frozen=True)
class Answer:
    """The part of a context that answers a question. `start` and `end` index the context."""

    text: str
    score: float
    start: int
    end: int
    no_answer_score: float
    """The probability that the context holds no answer, from a model trained for that."""


class Encoder:
    """An embedder, a reranker, a classifier or a question-answering model, from a folder, an `.onnx` file or a Hub id.

    A text that is too long for the model, or for `max_tokens`, is cut, with a warning.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        threads: int | None = None,
        provider: str = "cpu",
        stock_kernels: bool = False,
        allow_missed_gate: bool = False,
        progress: Progress = True,
    ) -> None:
        with Host(threads, progress, allow_missed_gate) as host:
            self._model = _native.Encoder(host, os.fspath(model), provider, stock_kernels)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        normalize: bool = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        max_tokens: int | None = None,
    ) -> NDArray[np.float32]:
        """A row for each text, or one vector for a single text.

        Args:
            normalize: Scale each vector to a length of 1, whether or not the model does.
            dimensions: Keep only the first channels, for a model trained for that.
            prompt_name: Put the model's prompt of this name, such as `query`, before each text.
        """
        # Here, so that the command starts without it.
        import numpy as np

        options = dict(normalize=normalize, dimensions=dimensions, prompt_name=prompt_name, max_tokens=max_tokens)
        chunks = _in_chunks(self._model.embed, [(text, None) for text in _many(texts)], options)
        vectors = np.frombuffer(bytearray().join(data for data, _ in chunks), np.float32)
        return vectors if isinstance(texts, str) else vectors.reshape(-1, chunks[0][1] or 1)

    def rerank(self, query: str, passages: Iterable[str], *, max_tokens: int | None = None) -> list[float]:
        """How well each passage answers `query`, in the order given. Higher is better."""
        pairs: Texts = [(query, passage) for passage in _many(passages)]
        return [score for chunk in _in_chunks(self._model.score, pairs, {"max_tokens": max_tokens}) for score in chunk]

    def classify(self, texts: Iterable[str | tuple[str, str]], *, max_tokens: int | None = None) -> list[Any]:
        """A `Label` for each text or pair; from a token classifier, a list of them.

        A regression head gives a dict of its values, by label.
        """
        pairs: Texts = [(text, None) if isinstance(text, str) else (text[0], text[1]) for text in _many(texts)]
        chunks = _in_chunks(self._model.classify, pairs, {"max_tokens": max_tokens})
        found = [one for chunk in chunks for one in json.loads(chunk)]
        return [_parse_classification(result) for result in found]

    def find_entities(
        self,
        texts: Iterable[str],
        *,
        aggregation: Literal["simple", "first", "average", "max"] = "simple",
        max_tokens: int | None = None,
    ) -> list[list[Entity]]:
        """A token classifier's entities in each text. `aggregation` is transformers' `aggregation_strategy`."""
        options = {"aggregation": aggregation, "max_tokens": max_tokens}
        chunks = _in_chunks(self._model.find_entities, [(text, None) for text in _many(texts)], options)
        return [[Entity(**fields) for fields in entities] for chunk in chunks for entities in json.loads(chunk)]

    def answer(
        self, question: str | Iterable[str], context: str | Iterable[str], *, max_tokens: int | None = None
    ) -> list[Answer]:
        """An `Answer` for each question and its context. A single text on one side goes with every text on the other.

        Args:
            max_tokens: The size of the overlapping windows in which a long context is read.
        """
        questions, contexts = list(_many(question)), list(_many(context))
        if isinstance(question, str):
            questions *= len(contexts)
        elif isinstance(context, str):
            contexts *= len(questions)
        pairs: Texts = list(zip(questions, contexts, strict=True))
        chunks = _in_chunks(self._model.answer, pairs, {"max_tokens": max_tokens})
        return [Answer(**fields) for chunk in chunks for fields in json.loads(chunk)]


def _parse_classification(result: Any) -> Any:
    if isinstance(result, list):
        return [Label(**token) for token in result]
    return result["values"] if "values" in result else Label(**result)


def _many(texts: Iterable[Any]) -> Iterable[Any]:
    return [texts] if isinstance(texts, str) else texts


def _in_chunks(call: Callable[[Texts, str], tuple[T, int]], texts: Texts, options: dict[str, Any]) -> list[T]:
    chunks = [call(texts[start : start + CHUNK], to_json(options)) for start in range(0, len(texts) or 1, CHUNK)]
    if cut := sum(count for _, count in chunks):
        warnings.warn(f"{cut} of {len(texts)} texts were too long, and were cut", stacklevel=3)
    return [result for result, _ in chunks]
