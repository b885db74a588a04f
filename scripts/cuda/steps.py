"""Runs named steps under timeouts, goes on after a failure, and prints their results as one table."""

import json
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Takes a `Step` first, and returns the detail of its row.
Action = Callable[..., str | None]


class StepFailure(Exception):
    pass


class StepSkipped(Exception):
    pass


def require(condition: bool, detail: str) -> str:
    """Returns `detail`, or fails the step with it."""
    if not condition:
        raise StepFailure(detail)
    return detail


@dataclass
class Step:
    """What a step runs its commands through, so that they share its deadline and its log."""

    deadline: float
    log_path: Path

    def get_remaining_seconds(self) -> float:
        remaining = self.deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError
        return remaining

    def run(self, *command: object, directory: Path | None = None) -> subprocess.CompletedProcess[str]:
        arguments = [str(argument) for argument in command]
        timeout = self.get_remaining_seconds()
        result = subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, cwd=directory)
        with self.log_path.open("a") as log:
            log.write(f"$ {shlex.join(arguments)}\n{result.stderr}{result.stdout}\n")
        last_lines = (result.stderr.strip() or result.stdout.strip()).splitlines()[-1:]
        require(result.returncode == 0, " ".join([f"exit code {result.returncode}:", *last_lines]))
        return result

    def read_json(self, *command: object) -> Any:
        return json.loads(self.run(*command).stdout)


@dataclass
class Row:
    name: str
    status: str = "not run"
    seconds: float = 0.0
    detail: str = ""


@dataclass
class Runner:
    deadline: float
    log_directory: Path
    rows: list[Row] = field(default_factory=list)

    def start_step(self, name: str, timeout: float, action: Action, *arguments: object) -> threading.Thread:
        """Runs `action(step, *arguments)` on a new thread, within `timeout` seconds and the deadline."""
        row = Row(name)
        self.rows.append(row)
        log_path = self.log_directory / f"{len(self.rows):02}.log"
        log_path.write_text(f"{name}\n")
        step = Step(min(time.monotonic() + timeout, self.deadline), log_path)
        thread = threading.Thread(target=record_result, args=(row, lambda: action(step, *arguments)))
        thread.start()
        return thread

    def run_step(self, name: str, timeout: float, action: Action, *arguments: object) -> None:
        self.start_step(name, timeout, action, *arguments).join()

    def has_passed(self) -> bool:
        return all(row.status in ("passed", "skipped") for row in self.rows)

    def format_table(self) -> str:
        width = max(len(row.name) for row in self.rows)
        lines = [f"{'#':>2}  {'Step':{width}}  {'Result':9}  Seconds  Detail"]
        for number, row in enumerate(self.rows, 1):
            lines.append(f"{number:2}  {row.name:{width}}  {row.status:9}  {row.seconds:7.0f}  {row.detail}")
        return "\n".join(lines)


def record_result(row: Row, action: Callable[[], str | None]) -> None:
    started = time.monotonic()
    try:
        row.status, row.detail = "passed", action() or ""
    except StepSkipped as reason:
        row.status, row.detail = "skipped", str(reason)
    except (TimeoutError, subprocess.TimeoutExpired):
        row.status = "TIMED OUT"
    except StepFailure as reason:
        row.status, row.detail = "FAILED", str(reason)
    except Exception as error:
        row.status, row.detail = "FAILED", repr(error)
    row.seconds = time.monotonic() - started
    print(f"{row.name}: {row.status}. {row.detail}", file=sys.stderr, flush=True)
