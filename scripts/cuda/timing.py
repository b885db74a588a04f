"""Times ortq's models and onnxruntime-genai's in turns, each round in a new process."""

import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from models import Toolchain, require_genai
from steps import Step, StepSkipped, require

PROMPT_TOKENS = 256
NEW_TOKENS = 240
GENAI_TIMER = Path(__file__).parent.parent / "peers" / "time_in_python.py"

# Returns tokens a second for the prompt and for decoding.
Timer = Callable[[Step], tuple[float, float]]


def create_ortq_timer(toolchain: Toolchain, name: str, *flags: str) -> Timer:
    def measure_rates(step: Step) -> tuple[float, float]:
        sizes = [f"--prompt-tokens={PROMPT_TOKENS}", f"--new-tokens={NEW_TOKENS}", "--uncached-tokens=0"]
        command = [toolchain.ortq, "bench", toolchain.work_directory / name, f"--provider={toolchain.provider}"]
        model = step.read_json(*command, *sizes, *flags, "--rounds=1", "--json")["models"][0]
        return model["prompt_tokens_per_second"]["median"], model["decode_tokens_per_second"]["median"]

    return measure_rates


def create_genai_timer(toolchain: Toolchain, name: str, *flags: str) -> Timer:
    def measure_rates(step: Step) -> tuple[float, float]:
        require_genai()
        arguments = ["genai", toolchain.work_directory / name, os.cpu_count(), PROMPT_TOKENS, NEW_TOKENS, *flags]
        rates = step.read_json(sys.executable, GENAI_TIMER, *arguments)
        return rates["prompt"], rates["decode"]

    return measure_rates


@dataclass
class Timings:
    timers: dict[str, Timer]
    rates: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)

    def run_rounds(self, step: Step, round_count: int) -> str:
        """A model that fails is left out of later rounds, and its own row gives the reason."""
        for _ in range(round_count):
            for name, timer in self.timers.items():
                step.get_remaining_seconds()
                try:
                    if name not in self.errors:
                        rates = timer(step)
                        self.rates.setdefault(name, []).append(rates)
                except Exception as error:
                    self.errors[name] = error
        return f"medians of {round_count}; a prompt of {PROMPT_TOKENS} tokens, then {NEW_TOKENS} new ones"

    def get_median_rates(self, name: str) -> tuple[float, float]:
        if name in self.errors:
            raise self.errors[name]
        require(name in self.rates, f"{name} was not timed")
        prompt, decode = zip(*self.rates[name], strict=True)
        return statistics.median(prompt), statistics.median(decode)

    def describe_rates(self, _: Step, name: str) -> str:
        prompt, decode = self.get_median_rates(name)
        decode_rates = [rate for _, rate in self.rates[name]]
        return f"decode {decode:.0f} tokens/s ({min(decode_rates):.0f} to {max(decode_rates):.0f}), prompt {prompt:.0f}"

    def check_ratio(self, _: Step, name: str, baselines: list[str], minimum: float | None) -> str:
        """Compares the decoding rate of `name` with the fastest of `baselines`."""
        ratio = self.get_median_rates(name)[1] / max(self.get_median_rates(other)[1] for other in baselines)
        if minimum is None:
            raise StepSkipped(f"{ratio:.2f} times; a minimum applies only on a GPU")
        return require(ratio >= minimum, f"{ratio:.2f} times (minimum {minimum})")
