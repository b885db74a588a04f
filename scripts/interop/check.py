"""Compares ortq with transformers 5: token ids, rendered chats, float logits and greedy tokens.

    python check.py ORTQ MODEL...       checkpoint folders or Hub ids
    python check.py ORTQ --tiny [GLOB]  tiny checkpoints of every architecture, in each way of saving them

Exits with 0 if everything agrees, and with 1 if anything differs or cannot be read.
Needs: pip install "transformers>=5" torch onnx onnxruntime jinja2
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import jinja2
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import saving
from stock import Decoder

PROMPT = "The harbour opened in 1874, and"
PASSAGE = f"{PROMPT} the keeper of its lighthouse counted every ship that passed, then wrote: 17 in all."
NEW_TOKENS = 24
# As a share of the largest logit. Real logits reach into the hundreds, where float32 itself steps by 1e-5.
TOLERANCE = 1e-4

TEXTS = [
    PASSAGE,
    " a leading space, two  inside, and one after ",
    "\ttabs\r\nand line breaks\n\n\n    indented",
    "It's 1234567.89, isn't it? I'LL pay $1,500!!!",
    "na\u00efve nai\u0308ve \ufb01ne \u212b \u00a0\u200b\u2581",
    "日本語 한국어 العربية 👩‍🔬🇳🇿",
    "def f(x):\n    return {'a': x[0]}  # <b>",
]
CHATS = [
    [("user", "Why is the sky blue?")],
    [("system", "Be brief."), ("user", " Two lines,\nwith 'quotes' & <tags> in 日本語 ")],
    [("user", "Hello"), ("assistant", "Hello.\n"), ("user", "And again?")],
]


class Differs(Exception):
    """ortq does not give what transformers gives."""


def assert_equal(what: str, ours: Any, theirs: Any) -> None:
    if ours != theirs:
        raise Differs(f"{what}\n      ortq:         {ours!r}\n      transformers: {theirs!r}")


@dataclass
class Comparison:
    """Each check returns a few words for the table, or raises."""

    binary: str
    model: str
    # What transformers loads. It is `model`, unless that is saved in a way that only ortq reads.
    reference: str
    scratch: Path

    def ortq(self, *words: str | Path) -> Any:
        command = [self.binary, *map(str, words), "--json"]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL, check=False)
        if done.returncode != 0:
            raise Differs(f"`ortq {words[0]}` failed: {done.stderr.strip()}")
        return json.loads(done.stdout)

    def tokenize(self, prompts: list[dict[str, Any]], *flags: str) -> list[dict[str, Any]]:
        file = self.scratch / "prompts.jsonl"
        file.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
        return list(self.ortq("tokenize", self.model, "--prompts", file, *flags))

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.reference, trust_remote_code=False)

    @cached_property
    def network(self) -> Any:
        # Only eager attention applies Gemma 2's soft cap.
        options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        network, loading = AutoModelForCausalLM.from_pretrained(self.reference, output_loading_info=True, **options)
        if missing := loading["missing_keys"]:
            raise ValueError(f"transformers finds no {min(missing)} and draws it at random, so it is no reference")
        return network

    @cached_property
    def exported(self) -> Path:
        self.ortq("export", self.model, "-o", self.scratch / "exported")
        return self.scratch / "exported"

    @torch.no_grad()
    def forward(self, ids: list[int]) -> torch.Tensor:
        return self.network(torch.tensor([ids]), use_cache=False).logits[0]

    @cached_property
    def steps(self) -> list[torch.Tensor]:
        """The logits of each greedy step. Without the cache, which LongRoPE would need filled again."""
        ids, steps = self.tokenizer.encode(PROMPT), []
        for _ in range(NEW_TOKENS):
            steps.append(self.forward(ids)[-1])
            ids.append(int(steps[-1].argmax()))
        return steps

    def token_ids(self) -> str:
        added = list(self.tokenizer.get_added_vocab())
        texts = TEXTS + [f"{token}a{token} b {token} c" for token in dict.fromkeys(added[:4] + added[-4:])]
        for text, ours in zip(texts, self.tokenize([{"prompt": text} for text in texts], "--raw"), strict=True):
            assert_equal(f"the ids of {text!r}", ours["token_ids"], self.tokenizer.encode(text))
        return f"{len(texts)} equal"

    def chats(self) -> str:
        if not self.tokenizer.chat_template:
            return "no template"
        prompts, texts = [], []
        for turns in CHATS:
            chat = [{"role": role, "content": content} for role, content in turns]
            try:
                texts.append(self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
            except jinja2.TemplateError:
                # Some templates take no system prompt.
                continue
            prompts.append({"messages": chat})
        for text, ours in zip(texts, self.tokenize(prompts), strict=True):
            assert_equal("a rendered chat", ours["text"], text)
            ids = self.tokenizer.encode(text, add_special_tokens=False)
            assert_equal(f"the ids of {text!r}", ours["token_ids"], ids)
        return f"{len(texts)} equal"

    def logits(self) -> str:
        decoder, passage, gaps = Decoder(self.exported), self.tokenizer.encode(PASSAGE), []
        for ids in (passage[:4], passage):
            theirs = self.forward(ids)
            gaps.append(float((torch.tensor(decoder.logits(ids, len(ids))) - theirs).abs().max()))
            if not gaps[-1] <= tolerance(theirs):
                raise Differs(f"off by {gaps[-1]:.1e} over {len(ids)} tokens; the limit is {tolerance(theirs):.1e}")
        return f"{max(gaps):.1e}"

    def greedy(self, *flags: str) -> str:
        plain = ["--raw", "--greedy", "--ignore-eos", "--beams=1", "--repetition-penalty=1", "--no-repeat-ngram-size=0"]
        reply = self.ortq("generate", self.exported, "-p", PROMPT, f"--max-new-tokens={NEW_TOKENS}", *plain, *flags)
        ours, theirs = reply["token_ids"], [int(logits.argmax()) for logits in self.steps]
        for step, (token, best, logits) in enumerate(zip(ours, theirs, self.steps, strict=False)):
            if token != best:
                if logits[best] - logits[token] <= tolerance(logits):
                    return f"{step}, then tie"
                break
        assert_equal(f"the greedy tokens after {PROMPT!r}", ours, theirs)
        return f"{len(ours)} equal"


CHECKS: dict[str, Callable[[Comparison], str]] = {
    "token ids": Comparison.token_ids,
    "chats": Comparison.chats,
    "logits": Comparison.logits,
    "cached": Comparison.greedy,
    "uncached": lambda comparison: comparison.greedy("--no-cache"),
}


def tolerance(logits: torch.Tensor) -> float:
    return TOLERANCE * max(float(logits.abs().max()), 1.0)


def print_row(cells: Iterable[str], name: str) -> None:
    print("".join(f"{cell:<14}" for cell in cells) + name, flush=True)


def agrees(binary: str, name: str, model: str, reference: str) -> bool:
    """Prints the model's row, and under it what differs."""
    cells, faults = [], dict[str, str]()
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(binary, model, reference, Path(scratch))
        for title, check in CHECKS.items():
            try:
                cells.append(check(comparison))
            except Differs as fault:
                cells.append("DIFFERS")
                faults.setdefault(str(fault), title)
            except Exception as fault:
                # transformers and ONNX Runtime raise many kinds, and the other rows are still of use.
                cells.append("ERROR")
                faults.setdefault(f"{type(fault).__name__}: {fault}", title)
    print_row(cells, name)
    for message, title in faults.items():
        print(f"    {title}: {message}")
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ortq", help="the ortq program")
    parser.add_argument("models", nargs="*", metavar="MODEL", help="a checkpoint folder or a Hub id")
    parser.add_argument("--tiny", nargs="?", const="*", metavar="GLOB", help="such as 'gemma*' or '*/torch'")
    args = parser.parse_args()
    if int(transformers.__version__.split(".")[0]) < 5:
        parser.error(f"this needs transformers 5, not {transformers.__version__}")
    names = saving.names(args.tiny) if args.tiny else []
    if not args.models and not names:
        parser.error("name a model, or give --tiny with a pattern that matches")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print_row(CHECKS, "model")
    results = [agrees(args.ortq, model, model, model) for model in args.models]
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            model, reference = saving.write(name, Path(scratch))
            results.append(agrees(args.ortq, name, str(model), str(reference)))
    print(f"{sum(results)} of {len(results)} agree with transformers {transformers.__version__}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
