"""One progress bar, for work on threads and on a cluster."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING

from streamhash import settings

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 1.0  # quick work shows nothing


class _Bar:
    """A bar that appears on standard error once the work has lasted for `delay` seconds."""

    def __init__(self, title: str, steps: float, delay: float) -> None:
        self._title, self._steps, self._done = title, steps, 0.0
        self._due = time.monotonic() + delay
        self._display: Progress | None = None
        self._lock = threading.Lock()

    def advance(self, steps: float, note: str = "") -> None:
        with self._lock:
            self._done += steps
            if self._display is None and time.monotonic() >= self._due:
                from rich import console, progress

                self._display = progress.Progress(console=console.Console(stderr=True), redirect_stdout=False)
                self._task = self._display.add_task(self._title, total=self._steps)
                self._display.start()
            if self._display is not None:
                title = f"{self._title}: {note}" if note else self._title
                self._display.update(self._task, completed=self._done, description=title)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the work inside, and end full if that succeeds."""
        try:
            with relayed(self.advance):
                yield
            self._done = self._steps
        finally:
            if self._display is not None:
                self._display.update(self._task, completed=self._done)
                self._display.stop()


# What moves the current bar, if there is one. It takes the arguments of `advance`.
_Move = Callable[[float, str], None]

_current: ContextVar[_Move | None] = ContextVar("streamhash_progress")  # it is unset outside of `relayed`


@contextmanager
def relayed(move: _Move | None) -> Iterator[None]:
    """Let the work inside move a bar, which may be in another process, through this function."""
    token = _current.set(move)
    try:
        yield
    finally:
        _current.reset(token)


def hidden() -> AbstractContextManager[None]:
    """Keep the work inside from showing a bar, and from moving the one around it."""
    return relayed(None)


def progress(title: str, steps: float) -> AbstractContextManager[None]:
    """Show a bar that `advance` moves. Work inside another bar's work shows none of its own."""
    setting = settings.current().get("progress")
    watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    wanted = watched if setting is None else setting
    if not wanted or _current in copy_context():
        return hidden()
    return _Bar(title, steps, 0 if setting else _QUIET_SECONDS).following()


def advance(steps: float, note: str = "") -> None:
    """Move the current bar, if there is one. A note stands beside its title until it moves again."""
    if move := _current.get(None):
        move(steps, note)


def is_shown() -> bool:
    return _current.get(None) is not None
