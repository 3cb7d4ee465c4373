"""What surrounds every command: its settings, its messages, and how it ends."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import streamhash as sh
from streamhash.cli.text import printable


def tell(message: str) -> None:
    """Print a message on standard error."""
    print(printable(message), file=sys.stderr)


def summarise(summary: str) -> None:
    """Print what a command has done, unless it is to be quiet."""
    import dask

    if not dask.config.get("streamhash.quiet", False):
        tell(summary)


@contextmanager
def session(memory: str | None, scheduler: str | None, quiet: bool) -> Iterator[None]:
    """Run a command under these options. A user's mistake ends in one message."""
    import dask.utils

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings: dict[str, object] = {"streamhash.messages": "shell"}  # so that messages name options, not arguments
    if quiet:
        settings |= {"streamhash.quiet": True, "streamhash.progress": False}
    try:
        if memory:
            try:
                dask.utils.parse_bytes(memory)
            except ValueError:
                raise ValueError(f"--memory must be a size such as '2GB', but is {memory!r}.") from None
            settings["streamhash.memory"] = memory
        with warnings.catch_warnings(), dask.config.set(settings), ExitStack() as cluster:
            warnings.showwarning = lambda message, *details, **more: tell(f"Warning: {message}")
            if scheduler:
                from distributed import Client

                cluster.enter_context(Client(scheduler, timeout=10))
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
