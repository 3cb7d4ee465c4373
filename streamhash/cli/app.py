"""The `streamhash` command, and what surrounds each subcommand: its options, its settings, and how it ends.

The package imports a public name on first use, so no module here uses one before a command runs. Help stays quick.
"""

import functools
import inspect
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

from typer import Exit, Option, Typer, echo

import streamhash as sh
from streamhash.cli import commands
from streamhash.cli.options import Learning, Reading
from streamhash.cli.text import tell


@contextmanager
def _session(
    memory: Annotated[str | None, Option(metavar="SIZE", help="Memory budget of each process, such as 2GB.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Dask scheduler: tcp://HOST:PORT.")] = None,
    quiet: Annotated[bool, Option("--quiet", help="Show no progress and no summary.")] = False,
) -> Iterator[None]:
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


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of a session, and those of each parameter that is a group of them."""
    parameters = inspect.signature(command).parameters
    groups = {name: one.annotation for name, one in parameters.items() if one.annotation in (Reading, Learning)}

    @functools.wraps(command)
    def spread(**options: Any) -> None:
        def take(group: Any) -> dict[str, Any]:
            return {name: options.pop(name) for name in inspect.signature(group).parameters}

        with _session(**take(_session)):
            gathered = {name: group(**take(group)) for name, group in groups.items()}
            command(**options, **gathered)

    own = [one for name, one in parameters.items() if name not in groups]
    shared = [one for group in (*groups.values(), _session) for one in inspect.signature(group).parameters.values()]
    flat = [one.replace(kind=inspect.Parameter.KEYWORD_ONLY) for one in own + shared]
    vars(spread)["__signature__"] = inspect.Signature(flat)  # Typer reads the options from these two
    spread.__annotations__ = {one.name: one.annotation for one in flat}
    return spread


app = Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

# Each command in the order that help lists them, with the example at the end of its own help.
_COMMANDS: dict[Callable[..., None], str] = {
    commands.ingest: "ingest 'exports/*.csv' --labels 'stars_*' --ids film --to data.zarr",
    commands.fit: "fit data.zarr --to model.zarr --bits 128 --set epochs=20",
    commands.add: "add model.zarr data.zarr",
    commands.sync: "sync model.zarr data.zarr",
    commands.refit: "refit model.zarr data.zarr",
    commands.delete: "delete model.zarr withdrawn.csv --ids film",
    commands.restore: "restore model.zarr readmitted.csv --ids film",
    commands.predict: "predict model.zarr new.csv --to predictions.parquet",
    commands.search: "search model.zarr new.csv --neighbors 5",
    commands.score: "score model.zarr checked.csv --max-kl 0.2",
    commands.evaluate: "evaluate data.zarr --folds 5 --plot measures.png",
    commands.info: "info model.zarr --json",
    commands.history: "history model.zarr",
    commands.rollback: "rollback model.zarr --to 7",
    commands.verify: "verify model.zarr",
    commands.compact: "compact model.zarr",
    commands.vacuum: "vacuum model.zarr --older-than 2d",
    commands.warm_up: "warm-up",
}
for command, example in _COMMANDS.items():
    app.command(epilog=f"\b\nExample:\n  streamhash {example}")(_with_shared_options(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        echo(f"streamhash {sh.__version__}")
        raise Exit


@app.callback(
    epilog="\b\nExample:\n  streamhash ingest exports/ --labels 'stars_*' --to data.zarr\n"
    "  streamhash fit data.zarr --to model.zarr\n  streamhash predict model.zarr new.csv"
)
def main(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Learn from data too big for memory by turning rows into short binary codes."""
