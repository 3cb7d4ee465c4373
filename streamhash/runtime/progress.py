"""One progress bar, for work on threads and on a cluster."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import dask

_QUIET_SECONDS = 1.0  # quick work shows nothing
_current: ContextVar["_Bar | None"] = ContextVar("progress", default=None)
_nested: ContextVar[bool] = ContextVar("inside_progress", default=False)


class _Bar:
    def __init__(self, title: str, steps: float, delay: float) -> None:
        self._title, self._steps, self._done = title, steps, 0.0
        self._due = time.monotonic() + delay
        self._display: Any = None
        self._lock = threading.Lock()

    def advance(self, steps: float) -> None:
        with self._lock:
            self._advance(steps)

    def _advance(self, steps: float) -> None:
        self._done += steps
        if self._display is None and time.monotonic() >= self._due:
            from rich.console import Console
            from rich.progress import Progress

            self._display = Progress(console=Console(stderr=True), redirect_stdout=False)
            self._task = self._display.add_task(self._title, total=self._steps)
            self._display.start()
        if self._display is not None:
            self._display.update(self._task, completed=self._done)

    def close(self, finished: bool) -> None:
        if self._display is not None:
            self._display.update(self._task, completed=self._steps if finished else self._done)
            self._display.stop()


@contextmanager
def progress(title: str, steps: float) -> Iterator[None]:
    """Show a bar that `advance` moves. Work inside another bar's work shows none of its own."""
    setting = dask.config.get("streamhash.progress", None)
    watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    shown = (watched if setting is None else setting) and not _nested.get()
    bar = _Bar(title, steps, 0 if setting else _QUIET_SECONDS) if shown else None
    token, nesting, finished = _current.set(bar), _nested.set(True), False
    try:
        yield
        finished = True
    finally:
        _current.reset(token)
        _nested.reset(nesting)
        if bar:
            bar.close(finished)


def advance(steps: float) -> None:
    if bar := _current.get():
        bar.advance(steps)


def is_shown() -> bool:
    return _current.get() is not None
