"""Python's values as the JSON and the files that the extension reads."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._errors import UsageError

PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[Any]

# Calibration draws a few dozen rows, and a stream need not end.
MOST_STREAMED_ROWS = 10_000


def to_json(value: object) -> str:
    try:
        return json.dumps(value, default=_plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"cannot use a {type(value).__name__} here")


def as_list(value: PathLike | Iterable[PathLike] | None) -> list[str]:
    items = [value] if isinstance(value, str | os.PathLike) else value or []
    return [os.fspath(item) for item in items]


def sources(data: Data | None, scratch: Path) -> list[str] | None:
    """Names of files and data sets stay as they are. Rows are written to a file in `scratch`."""
    if data is None:
        return None
    if isinstance(data, str | os.PathLike):
        return as_list(data)
    if isinstance(data, list | tuple) and data:
        named = [_is_source(item) for item in data]
        if all(named):
            return as_list(data)
        if any(isinstance(item, os.PathLike) for item in data) or sum(named) > len(data) / 2:
            odd = data[named.index(False)]
            raise UsageError(f"data mixes files with something else: {str(odd)[:80]!r} is no file")
    return [os.fspath(write_rows(data, scratch / "data.jsonl", MOST_STREAMED_ROWS))]


def task_file(task: Data | None, scratch: Path) -> PathLike | None:
    if task is None or isinstance(task, str | os.PathLike):
        return task
    return write_rows(task, scratch / "task.jsonl", None)


def _is_source(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if item == "builtin" or item.startswith("hf:") or (item.strip(". ") and os.path.exists(item)):
        return True
    # A mistyped file, or a glob, must not pass for a text.
    endings = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet", ".gz")
    return item.lower().endswith(endings) and len(item.split()) == 1


def write_rows(rows: Any, file: Path, most_streamed: int | None) -> Path:
    if isinstance(rows, Mapping):
        raise UsageError(f"expected rows, and found a mapping; choose one of its keys: {list(rows)[:8]}")
    if hasattr(rows, "to_dict") and hasattr(rows, "columns"):
        rows = json.loads(rows.to_json(orient="records"))
    if not isinstance(rows, Iterable):
        raise UsageError(f"expected a path or rows, and found a {type(rows).__name__}")
    is_endless = most_streamed is not None and not hasattr(rows, "__len__")
    count = 0
    with file.open("w", encoding="utf-8") as out:
        for count, row in enumerate(rows, 1):
            key = "text" if isinstance(row, str) else "messages"
            out.write(json.dumps(row if isinstance(row, Mapping) else {key: row}, default=_cell) + "\n")
            if is_endless and count == most_streamed:
                break
    if count == 0:
        raise UsageError(f"there are no rows in the {file.stem}")
    return file


def _cell(value: object) -> Any:
    """A data set may have other columns, such as dates, which are not read."""
    try:
        return _plain(value)
    except TypeError:
        return None
