"""What surrounds every command: its settings, its messages, and how it ends."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module

import streamhash as sh
from streamhash.cli.text import printable
from streamhash.settings import current


def tell(message: str) -> None:
    """Print a message on standard error."""
    print(printable(message), file=sys.stderr)


def summarise(summary: str) -> None:
    """Print what a command has done, unless it is to be quiet."""
    if not current().get("quiet"):
        tell(summary)


def _settings(memory: str | None, quiet: bool) -> dict[str, object]:
    from dask.utils import parse_bytes

    settings: dict[str, object] = {"messages": "shell"}  # so that messages name options, not arguments
    if memory:
        try:
            parse_bytes(memory)
        except ValueError:
            raise ValueError(f"--memory must be a size such as '2GB', but is {memory!r}.") from None
        settings["memory"] = memory
    return settings | {"quiet": True, "progress": False} if quiet else settings


@contextmanager
def session(memory: str | None, scheduler: str | None, quiet: bool) -> Iterator[None]:
    """Run a command under these options. A user's mistake ends in one message."""
    import dask

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        settings = {f"streamhash.{name}": value for name, value in _settings(memory, quiet).items()}
        with warnings.catch_warnings(), dask.config.set(settings):
            warnings.showwarning = lambda message, *details, **more: tell(f"Warning: {message}")
            with import_module("distributed").Client(scheduler, timeout=10) if scheduler else nullcontext():
                yield
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        tell("Interrupted. Nothing was left half-written.")
        sys.exit(130)
    except (ValueError, TypeError, OSError, ImportError, sh.StoreError, sh.ConflictError) as error:
        tell(f"Error: {error}")
        sys.exit(3 if isinstance(error, sh.RejectedChangeError) else 1)
