"""Quantizing, running job files, comparing and diagnosing."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import _native
from ._data import Data, PathLike, as_list, sources, task_file, to_json
from ._errors import GateWarning, UsageError
from ._host import Host, Progress


@dataclass(frozen=True)
class Result:
    """What a check found. Printing it gives the text that the command shows."""

    passed: bool
    """Whether all is well."""
    report: dict[str, Any] = field(repr=False)
    """Every figure, under the keys of the command's JSON."""
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text.strip("\n")

    def __bool__(self) -> bool:
        return self.passed

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True)
class Outcome(Result):
    """What came of one job. `report` is its `report.json`."""

    folder: Path
    """Where the model is: the folder asked for, or `FOLDER.failed` if it missed its gate."""
    up_to_date: bool
    """Whether it was there already, so that nothing was done."""
    excerpts_file: Path | None = None
    """A private copy of `report` with the excerpts of your rows that it omits, if there are any."""


@dataclass(frozen=True)
class BatchOutcome(Result):
    """What came of a job file. `report` is its `summary.json`, which also has each failed job's error."""

    outcomes: dict[str, Outcome]
    """By name, the jobs that gave a model."""

    @property
    def recommended(self) -> str | None:
        """The name of the job to ship, by the limits under the file's `ship`.

        `None` also if the jobs form several groups, whose choices are in `report["ship"]["groups"]`.
        """
        return self.report.get("ship", {}).get("job")


def quantize(
    model: PathLike,
    output: PathLike,
    *,
    data: Data | None = None,
    preset: str | None = None,
    task: Data | None = None,
    max_kl: float | None = None,
    fresh: bool = False,
    threads: int | None = None,
    progress: Progress = True,
    **keys: Any,
) -> Outcome:
    """Quantizes a model into the folder `output`, and checks it against the float model.

    A model that misses its quality gate goes to `OUTPUT.failed`, with a `GateWarning`. Ctrl-C leaves
    `output` as it was, and the same call then resumes.

    Args:
        model: A Hub id, a folder (safetensors or ONNX) or an `.onnx` file.
        data: Calibration text: a path or a Hub data set's id, a list of paths, or rows. Rows are texts,
            chats (lists of messages) or dicts, in a list, a `datasets` data set or a pandas frame.
        preset: `w8a8` (the default), `w8`, `w4` or `minmax`.
        task: A file or rows with their answers, on which the gate scores both models.
        max_kl: The most KL that passes; by default the preset's.
        fresh: Redo every stage, whatever is cached.
        threads: By default one a core.
        progress: Whether to show it, or a function of the stage's name, the steps done and the steps in all.
        **keys: Any other key of a job file, such as `target="arm64"` or `calibration={"samples": 64}`.
    """
    with TemporaryDirectory(prefix="ortq_") as scratch, Host(threads, progress) as host:
        job = {"model": model, "preset": preset, **keys}
        _fill(job, "calibration", data=sources(data, Path(scratch)))
        _fill(job, "gate", task=task_file(task, Path(scratch)), max_kl=max_kl)
        result = _native.quantize(host, to_json(job), Path(output), fresh)
    return _outcome(json.loads(result))


def run(
    file: PathLike,
    output: PathLike | None = None,
    *,
    only: str | Iterable[str] | None = None,
    fresh: bool = False,
    threads: int | None = None,
    progress: Progress = True,
) -> BatchOutcome:
    """Runs the jobs of a YAML file. Where it has several, one that fails does not stop the others.

    Args:
        output: By default the file's own `output`, else `out/FILE_NAME`.
        only: Globs of the names of the jobs to run.
    """
    with Host(threads, progress) as host:
        ran = json.loads(_native.run(host, Path(file), None if output is None else Path(output), as_list(only), fresh))
    return BatchOutcome(**{**ran, "outcomes": {name: _outcome(one) for name, one in ran["outcomes"].items()}})


def compare(
    float_model: PathLike,
    quantized: PathLike | Iterable[PathLike],
    *,
    output: PathLike = "comparison",
    data: Data | None = None,
    column: str | None = None,
    task: Data | None = None,
    max_task_drop: float | None = None,
    max_kl: float | None = None,
    windows: int = 8,
    window_tokens: int = 512,
    prompts: str | Iterable[str] | None = None,
    max_new_tokens: int = 64,
    speed: bool = True,
    provider: str = "cpu",
    threads: int | None = None,
    progress: Progress = True,
) -> Result:
    """Measures quantized models from any tool against their float model, and writes `OUTPUT/report.html`.

    The arguments are the flags of `ortq compare`. `data` and `task` are as for `quantize`.
    """
    with TemporaryDirectory(prefix="ortq_") as scratch, Host(threads, progress) as host:
        request = {
            "float": float_model,
            "quantized": as_list(quantized),
            "data": sources(data, Path(scratch)),
            "column": column,
            "task": task_file(task, Path(scratch)),
            "max_task_drop": max_task_drop,
            "max_kl": max_kl,
            "windows": windows,
            "window_tokens": window_tokens,
            "prompts": as_list(prompts),
            "max_new_tokens": max_new_tokens,
            "speed": speed,
            "provider": provider,
        }
        if not request["quantized"]:
            raise UsageError("give at least one quantized model")
        return Result(**json.loads(_native.compare(host, to_json(request), Path(output))))


def doctor(
    model: PathLike,
    *,
    reference: PathLike | None = None,
    prompts: str | Iterable[str] | None = None,
    raw: bool = False,
    max_kl: float | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    progress: Progress = True,
) -> Result:
    """Finds what is wrong with a model from any tool, why, and what to do. It `passed` if it is healthy.

    The arguments are the flags of `ortq doctor`. With the float model as `reference`, the quality gate is run.
    """
    request = {"model": model, "reference": reference, "prompts": as_list(prompts)}
    with Host(threads, progress) as host:
        result = _native.doctor(host, to_json({**request, "raw": raw, "max_kl": max_kl, "provider": provider}))
    return Result(**json.loads(result))


def _fill(job: dict[str, Any], group: str, **values: object) -> None:
    own = job.get(group) or {}
    if isinstance(own, dict):
        job[group] = {**own, **{key: value for key, value in values.items() if value is not None}}


def _outcome(fields: dict[str, Any]) -> Outcome:
    paths = {key: Path(fields[key]) for key in ("folder", "excerpts_file") if fields[key] is not None}
    outcome = Outcome(**{**fields, **paths})
    if not outcome.passed:
        reasons = "; ".join(outcome.report["gate"]["failures"])
        warnings.warn(f"{outcome.folder} missed its quality gate: {reasons}", GateWarning, stacklevel=3)
    return outcome
