"""Compares greedy replies on the provider under test with the same model's replies on the processor."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from client import CHAT, Server, serving
from steps import Step, require

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string, and explain how it works.",
    "Name three rivers.",
    "Summarize this: " + "The ferry leaves at nine, and the crossing takes an hour in calm weather. " * 20,
]
NEW_TOKENS = 48
# In nats. The processor's kernels round activations to 8 bits, which moves a logit by less than this.
NEAR_TIE_MARGIN = 0.5


def start_server(step: Step, *command: object) -> AbstractContextManager[Server]:
    """The server is killed at the step's deadline, which ends the requests that wait for it."""
    return serving(*command, timeout=step.get_remaining_seconds())


def request_reply(server: Server, prompt: str, **fields: Any) -> Any:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": NEW_TOKENS, **fields}
    status, response = server.call("POST", CHAT, json.dumps(body))
    require(status == 200, f"HTTP {status}: {response[:200]!r}")
    return json.loads(response)["choices"][0]


def diverges_at_near_tie(text: str, reference: Any) -> bool:
    """Whether `text` follows the `reference` reply until it takes a token that was nearly as likely."""
    prefix = b""
    for token in reference["logprobs"]["content"]:
        for other in token["top_logprobs"]:
            is_near_tie = other["bytes"] != token["bytes"] and token["logprob"] - other["logprob"] < NEAR_TIE_MARGIN
            continuation = (prefix + bytes(other["bytes"] or [])).decode(errors="replace")
            if is_near_tie and text.startswith(continuation):
                return True
        prefix += bytes(token["bytes"] or [])
    return False


@dataclass
class ReplyCheck:
    ortq: Path
    model: Path
    provider: str
    references: list[Any] = field(default_factory=list)

    def record_references(self, step: Step) -> str:
        with start_server(step, self.ortq, "serve", self.model) as server:
            self.references = [request_reply(server, prompt, logprobs=True, top_logprobs=5) for prompt in PROMPTS]
        return f"{len(PROMPTS)} prompts, up to {NEW_TOKENS} tokens each"

    def check_generated(self, step: Step, *flags: str) -> str:
        prompts = [f"--prompt={prompt}" for prompt in PROMPTS]
        settings = [f"--provider={self.provider}", "--greedy", f"--max-new-tokens={NEW_TOKENS}", "--json"]
        result = step.run(self.ortq, "generate", self.model, *prompts, *settings, *flags)
        for line in result.stderr.splitlines():
            require("more slowly" not in line, line)
        return self.compare_texts([reply["text"] for reply in json.loads(result.stdout)])

    def check_served(self, step: Step) -> str:
        """Sends more requests than the server has slots, so that rows join and leave a batch."""
        with start_server(step, self.ortq, "serve", self.model, f"--provider={self.provider}") as server:
            with ThreadPoolExecutor(3 * len(PROMPTS)) as executor:
                choices = list(executor.map(lambda prompt: request_reply(server, prompt), 3 * PROMPTS))
        return self.compare_texts([choice["message"]["content"] for choice in choices])

    def compare_texts(self, texts: list[str]) -> str:
        require(bool(self.references), "the processor's replies are missing")
        identical_count = 0
        for index, text in enumerate(texts):
            reference = self.references[index % len(PROMPTS)]
            expected = reference["message"]["content"]
            identical_count += text == expected
            require(text == expected or diverges_at_near_tie(text, reference), f"{text!r}; expected {expected!r}")
        rest = "; the rest diverge at a near-tie" if identical_count < len(texts) else ""
        return f"{identical_count} of {len(texts)} replies are the processor's{rest}"
