"""Text from a language model."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from . import _native
from ._data import PathLike, to_json
from ._errors import UsageError
from ._host import Host, Progress

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prompt = str | Sequence[Mapping[str, Any]]


class Settings(TypedDict, total=False):
    """How to decode. What is left out is as in the model's `generation_config.json`."""

    max_new_tokens: int
    min_new_tokens: int
    greedy: bool
    """Never sample."""
    do_sample: bool
    """Giving any of the next four implies it."""
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    """By default a new one, which the reply holds."""
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    no_repeat_ngram_size: int
    stop: str | Sequence[str]
    """Texts that end the reply, and are left out of it."""
    stop_on_loop: bool
    ignore_eos: bool
    use_cache: bool
    json_schema: Any
    """A JSON Schema, or a Pydantic model, that the reply is held to."""
    regex: str
    """A regular expression that matches the whole reply."""
    raw: bool
    """Continue a text as it is, without the chat template."""
    tools: Sequence[Mapping[str, Any]]
    """For the chat template."""
    template_variables: Mapping[str, Any]
    """More for it, such as `enable_thinking`."""


@dataclass(frozen=True)
class Reply:
    """A finished generation."""

    text: str
    token_ids: list[int]
    stop_reason: str
    """`stop_token`, `stop_string`, `complete`, `max_new_tokens`, `context_length` or `loop`."""
    loops: bool
    """Whether it began to repeat itself."""
    prompt_tokens: int
    cached_tokens: int
    """How many of those an earlier call had read."""
    seed: int

    def __str__(self) -> str:
        return self.text


class Generator:
    """A language model, from a folder, an `.onnx` file or a Hub id.

    Threads may share one: their replies are then decoded together. A chat's next turn reuses its cache.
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
            self._model = _native.Generator(host, os.fspath(model), provider, stock_kernels)

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Reply:
        """The reply to a text, or to a list of messages with `role` and `content`."""
        return self.generate_batch([prompt], **settings)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **settings: Unpack[Settings]) -> list[Reply]:
        """The reply to each prompt. Up to eight are decoded together."""
        if isinstance(prompts, str):
            raise UsageError("expected a list of prompts; `generate` takes one")
        with ExitStack() as running:
            submitted = [self._submit(running, prompt, settings) for prompt in prompts]
            return [self._finish(number, seed) for number, seed in submitted]

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Iterator[str]:
        """The reply's text as it comes. Leaving the loop ends the reply."""
        with ExitStack() as running:
            number, _ = self._submit(running, prompt, settings)
            reply = None
            while reply is None:
                text, reply = self._model.advance(number)
                if text:
                    yield text

    def _submit(self, running: ExitStack, prompt: Prompt, settings: Settings) -> tuple[int, int]:
        request: dict[str, Any] = {key: value for key, value in settings.items() if value is not None}
        request["text" if isinstance(prompt, str) else "messages"] = prompt
        if "stop" in request:
            request["stop_strings"] = request.pop("stop")
        seed = request.setdefault("seed", secrets.randbits(32))
        number = self._model.submit(to_json(request))
        running.callback(self._model.forget, number)
        return number, seed

    def _finish(self, number: int, seed: int) -> Reply:
        while (finished := self._model.advance(number)[1]) is None:
            pass
        reply = json.loads(finished)
        names = ["text", "token_ids", "stop_reason", "prompt_tokens", "cached_tokens"]
        return Reply(loops=reply["loop"] is not None, seed=seed, **{name: reply[name] for name in names})
