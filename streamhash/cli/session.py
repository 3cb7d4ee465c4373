"""What surrounds every command: its settings, its messages, and how it ends."""

import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from streamhash.cli.options import Running
from streamhash.errors import ConflictError, StoreError

# Messages name Python's arguments. These turn them into options, and leave quoted text, which is the user's.
_ARGUMENTS = re.compile(
    r"""(?<![\w=])(?:'[^']*'|"[^"]*")|(?<= )(overwrite|replace|header|text_ids|skip_bad_rows)=(True|False)"""
    r"|(?<= )(features|labels|ids|bag|separator|decimal|thousands|encoding)=('[^']*')?|streamhash\.memory"
)


def _as_option(match: re.Match[str]) -> str:
    if match[1]:
        return f"--{'no-' * (match[2] == 'False')}{match[1].replace('_', '-')}"
    if match[3]:
        return f"--{match[3]} {match[4] or ''}".strip()
    return "--memory" if match[0] == "streamhash.memory" else match[0]


def printable(text: str) -> str:
    """Control characters as escapes, so that a name cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _tell(message: object) -> None:
    print(printable(_ARGUMENTS.sub(_as_option, str(message))), file=sys.stderr)


@contextmanager
def _settings(running: Running) -> Iterator[None]:
    import dask

    from streamhash.runtime.budget import current_budget

    settings = {"streamhash.memory": running.memory} if running.memory else {}
    settings["streamhash.messages"] = "shell"
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(settings | ({"streamhash.progress": False} if running.quiet else {})))
        current_budget()  # refuses a bad size at once
        if running.scheduler:
            from distributed import Client

            stack.enter_context(Client(running.scheduler, timeout=10))
        yield


@contextmanager
def session(running: Running) -> Iterator[Callable[[str], None]]:
    """Gives a function that prints a summary. A user's mistake ends in one message and status 1."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(), _settings(running):
            warnings.showwarning = lambda message, *_, **__: _tell(f"Warning: {message}")
            yield (lambda summary: None) if running.quiet else _tell
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        _tell("Interrupted. Nothing was left half-written.")
        sys.exit(130)
    except (ValueError, TypeError, OSError, ImportError, StoreError, ConflictError) as error:
        _tell(f"Error: {error}")
        sys.exit(1)
