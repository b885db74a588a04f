"""What the extension needs from Python: ONNX Runtime's library, the edge binary, and a display of progress."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ._errors import UsageError

Progress = bool | Callable[[str, int, int], object]


def library() -> Path | None:
    """The `onnxruntime` package's, found without importing it."""
    package = find_spec("onnxruntime")
    folders = [Path(folder) / "capi" for folder in (package and package.submodule_search_locations) or []]
    patterns = ["libonnxruntime.so*", "libonnxruntime.*dylib", "onnxruntime.dll"]
    return next((file for folder in folders for pattern in patterns for file in folder.glob(pattern)), None)


def program() -> Path | None:
    return next((Path(__file__).parent / "bin").glob("ortq*"), None)


class Host:
    """Lasts for one call."""

    def __init__(self, threads: int | None, progress: Progress, allow_missed_gate: bool = False) -> None:
        if threads is not None and not 1 <= threads <= 1024:
            raise UsageError("threads must be from 1 to 1024")
        self.library, self.program, self.threads = library(), program(), threads
        self.allow_missed_gate = allow_missed_gate
        self._progress = progress
        self._stage: tuple[str, int] = ("", 0)
        self._bar: Any = None

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def observe(self, kind: str, text: str, done: int, total: int) -> None:
        if kind == "warning" or (kind == "note" and self._progress is True):
            say = print if self._bar is None else self._bar.write
            say(f"warning: {text}" if kind == "warning" else text, file=sys.stderr)
        elif kind == "progress" and callable(self._progress):
            self._progress(text, done, total)
        elif kind == "progress" and self._progress:
            self._show(text, done, total)

    def _show(self, stage: str, done: int, total: int) -> None:
        previous, self._stage = self._stage, (stage, total)
        if not ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
            if stage != previous[0]:
                print(f"{stage} ...", file=sys.stderr)
            return
        if self._stage != previous:
            # Here, so that the command starts without it.
            from tqdm.auto import tqdm

            self.__exit__()
            layout = "{l_bar}{bar}| {elapsed}<{remaining}" if total else "{desc} ..."
            self._bar = tqdm(desc=stage, total=total or None, leave=False, bar_format=layout)
        self._bar.update(done - self._bar.n)
