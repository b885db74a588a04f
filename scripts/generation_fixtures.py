"""Record what transformers generates and filters, for the runtime's tests.

generation_fixtures.py models           real models' token ids (minutes)
generation_fixtures.py search filters   the small fixtures (seconds)
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.generation import logits_process
from transformers.modeling_outputs import CausalLMOutput

FIXTURES = Path(__file__).resolve().parent.parent / "runtime/tests/fixtures"

Record = dict[str, Any]

PROMPTS = [
    "What is the capital of Australia?",
    "Say hello.",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):\n    ",
    "12 * 12 =",
    "Translate into French: good morning",
    "Warum ist der Himmel blau?",
    "¿Cuál es el río más largo?",
    "今日はいい天気ですね。",
    "Привет, как дела?",
    "List three fruits:\n1.",
    "Is 7 prime? Answer yes or no.",
    "SELECT name FROM users WHERE",
    '{"city": "Oslo", "population":',
    "Write a haiku about rain 🌧️",
    "the the the the the the",
    "Dear Sir or Madam,\n\nI am writing to",
    "  Why do cats purr?  ",
    "A",
    "Summarize: The committee met on Tuesday, argued about the budget for three hours, and agreed only to meet again.",
]


def new_tokens(model: Any, prompt: list[int], settings: Record) -> list[int]:
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **settings)
    return list(output[0, len(prompt) :].tolist())


def real_models() -> list[Record]:
    modes: list[Record] = [{}, {"num_beams": 4}, {"repetition_penalty": 1.3}]
    records = []
    for name in ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.generation_config.pad_token_id = tokenizer.eos_token_id
        for index, text in enumerate(PROMPTS):
            chat = tokenizer.chat_template is not None and index % 2 == 1
            if chat:
                messages = [{"role": "user", "content": text}]
                prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            else:
                prompt = tokenizer(text).input_ids
            runs = []
            for mode in modes:
                settings = {"max_new_tokens": 12, **mode}
                runs.append({"settings": settings, "tokens": new_tokens(model, prompt, settings)})
            records.append({"model": name, "text": text, "chat": chat, "prompt": prompt, "runs": runs})
    return records


# transformers declares `generation_config` differently in the two bases.
class TableModel(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc, unused-ignore]
    """Logits are a row for the last token plus a row for each token so far."""

    def __init__(self, last: torch.Tensor, seen: torch.Tensor) -> None:
        sizes: Record = {"vocab_size": len(last), "num_hidden_layers": 1}
        super().__init__(transformers.PretrainedConfig(**sizes))
        self.last = torch.nn.Parameter(last)
        self.seen = torch.nn.Parameter(seen)

    def forward(self, input_ids: Any, attention_mask: Any = None, **_: Any) -> CausalLMOutput:
        logits: Any = self.last[input_ids] + self.seen[input_ids].cumsum(1)
        return CausalLMOutput(logits=logits)


def search() -> list[Record]:
    torch.manual_seed(1)
    last = (torch.randn(12, 12) * 1.5).double().round(decimals=3)
    seen = (torch.randn(12, 12) * 0.3 - torch.eye(12) * 0.5).double().round(decimals=3)
    model = TableModel(last.float(), seen.float())
    modes: list[Record] = [
        {},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 2},
        {"min_new_tokens": 6},
        {"suppress_tokens": [3, 7]},
        {"num_beams": 2, "repetition_penalty": 1.4},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
        {"num_beams": 4, "eos_token_id": [0, 5, 9]},
    ]
    for length_penalty in [-0.5, 0.0, 1.0, 2.0]:
        for early_stopping in [False, True, "never"]:
            modes.append({"num_beams": 4, "length_penalty": length_penalty, "early_stopping": early_stopping})
    prompts = [[1], [4, 2], [7, 7, 3], [11, 6, 8, 2, 10], [9, 1, 5], [10, 3]]
    records: list[Record] = [{"last": last.tolist(), "seen": seen.tolist(), "prompts": prompts}]
    for mode in modes:
        settings = {"max_new_tokens": 10, "eos_token_id": [0], **mode}
        fixed = {"use_cache": False, "pad_token_id": 0, **settings}
        records.append({"settings": settings, "tokens": [new_tokens(model, prompt, fixed) for prompt in prompts]})
    return records


def filters() -> list[Record]:
    steps: dict[str, Callable[[Any], Any]] = {
        "repetition_penalty": logits_process.RepetitionPenaltyLogitsProcessor,
        "no_repeat_ngram_size": logits_process.NoRepeatNGramLogitsProcessor,
        "temperature": logits_process.TemperatureLogitsWarper,
        "top_k": logits_process.TopKLogitsWarper,
        "top_p": logits_process.TopPLogitsWarper,
        "min_p": logits_process.MinPLogitsWarper,
    }
    modes: list[Record] = [
        *({"temperature": value} for value in [0.3, 1.8]),
        *({"top_k": value} for value in [1, 5, 100]),
        *({"top_p": value} for value in [0.0, 0.5, 0.9, 0.99]),
        *({"min_p": value} for value in [0.02, 0.3, 1.0]),
        *({"repetition_penalty": value} for value in [0.8, 1.5]),
        *({"no_repeat_ngram_size": value} for value in [1, 2, 3]),
        {"repetition_penalty": 1.2, "temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.05},
        {"no_repeat_ngram_size": 2, "temperature": 1.5, "top_k": 8, "top_p": 0.8},
    ]
    torch.manual_seed(2)
    history = [3, 9, 4, 3, 9, 17, 9, 20, 3, 9]
    rows = [torch.randn(24) * 3, torch.randn(24) * 0.5]
    cases = [(row, mode) for row in rows for mode in modes]
    # Ties at top-k's edge are all kept.
    cases.append((torch.arange(24.0) // 4, {"top_k": 6}))
    records = []
    for row, mode in cases:
        logits = row.double().round(decimals=2)
        scores = logits.float()[None]
        for name, step in steps.items():
            if name in mode:
                scores = step(mode[name])(torch.tensor([history]), scores)
        kept = [round(score, 5) if score > -1e30 else None for score in scores[0].tolist()]
        records.append({"settings": mode, "history": history, "logits": logits.tolist(), "scores": kept})
    return records


def main() -> None:
    makers = {"models": real_models, "search": search, "filters": filters}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fixtures", nargs="+", choices=makers)
    parser.add_argument("--output", type=Path, default=FIXTURES)
    arguments = parser.parse_args()
    for name in arguments.fixtures:
        lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in makers[name]()]
        (arguments.output / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
