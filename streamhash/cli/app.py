"""The commands and their help. The work is imported only once a command runs, so that help is quick."""

from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer, echo

import streamhash
from streamhash.cli.options import Learning, Reading, Running, with_shared_options
from streamhash.cli.session import session

app = Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

Data = Annotated[list[str], Argument(metavar="DATA...", help="Files, folders, globs or URLs.")]
Model = Annotated[str, Argument(metavar="MODEL", help="Path or URL of a model.")]
Store = Annotated[str, Argument(metavar="STORE", help="Path or URL of a model, an index or an ingested data set.")]
Output = Annotated[
    str | None, Option(metavar="FILE", help="A .csv, .parquet, .zarr or .npy file. By default, CSV on stdout.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Discard what --to already holds.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]


def _command(example: str) -> Callable[[Callable[..., None]], Any]:
    return lambda command: app.command(epilog=f"\b\nExample:\n  streamhash {example}")(with_shared_options(command))


def _run(job: str, running: Running, *args: Any) -> None:
    module, name = job.split(".")
    with session(running) as say:
        if summary := getattr(import_module(f"streamhash.cli.{module}"), name)(*args):
            say(summary)


def _show_version(wanted: bool) -> None:
    if wanted:
        echo(f"streamhash {streamhash.__version__}")
        raise Exit


@app.callback(
    epilog="\b\nExample:\n  streamhash ingest exports/ --labels 'stars_*' --to data.zarr\n"
    "  streamhash fit data.zarr --to model.zarr\n  streamhash predict model.zarr new.csv"
)
def main(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Learn from data too big for memory by turning rows into short binary codes."""


@_command("ingest 'exports/*.csv' --labels 'stars_*' --ids film --to data.zarr")
def ingest(
    data: Data,
    to: Annotated[str, Option(metavar="DATA.zarr", help="The data set to add to.")],
    reading: Reading,
    running: Running,
    overwrite: Overwrite = False,
) -> None:
    """Copy files into one data set. A rerun adds only the new files."""
    _run("changes.ingest", running, data, to, reading, overwrite)


@_command("fit data.zarr --to model.zarr --bits 128 --set kernel=rbf")
def fit(
    data: Data,
    to: Annotated[str, Option(metavar="MODEL", help="Where to store the model.")],
    learning: Learning,
    reading: Reading,
    running: Running,
    overwrite: Overwrite = False,
) -> None:
    """Learn a model and store it."""
    _run("changes.fit", running, data, to, learning, reading, overwrite)


@_command("add model.zarr data.zarr")
def add(
    model: Model,
    data: Data,
    reading: Reading,
    running: Running,
    replace: Annotated[bool, Option("--replace", help="Drop older rows with the same ids.")] = False,
) -> None:
    """Add rows with no refit. Files that the model has are skipped."""
    _run("changes.add", running, model, data, reading, replace)


@_command("delete model.zarr withdrawn.csv --ids film")
def delete(model: Model, data: Data, reading: Reading, running: Running) -> None:
    """Delete the rows whose ids are in DATA."""
    _run("changes.delete", running, model, data, reading)


@_command("predict model.zarr new.csv --to predictions.parquet")
def predict(
    model: Model, data: Data, reading: Reading, running: Running, to: Output = None, overwrite: Overwrite = False
) -> None:
    """Predict a distribution for each row, or labels for each bag."""
    _run("queries.predict", running, model, data, reading, to, overwrite)


@_command("search model.zarr new.csv --neighbors 5")
def search(
    model: Model,
    data: Data,
    reading: Reading,
    running: Running,
    neighbors: Annotated[int | None, Option(help="How many. By default, as many as a prediction uses.")] = None,
    to: Output = None,
    overwrite: Overwrite = False,
) -> None:
    """List the nearest stored rows of each row."""
    _run("queries.search", running, model, data, reading, neighbors, to, overwrite)


@_command("evaluate data.zarr --folds 5 --plot measures.png")
def evaluate(
    data: Data,
    learning: Learning,
    reading: Reading,
    running: Running,
    folds: Annotated[int, Option(help="Number of folds.")] = 10,
    plot: Annotated[str | None, Option(metavar="FILE", help="Draw the measures to a .png, .svg or .pdf file.")] = None,
    json: Json = False,
) -> None:
    """Cross-validate, beside the baseline of predicting the mean."""
    _run("queries.evaluate", running, data, learning, reading, folds, plot, json)


@_command("info model.zarr --json")
def info(store: Store, running: Running, json: Json = False) -> None:
    """Describe a store."""
    _run("upkeep.info", running, store, json)


@_command("verify model.zarr")
def verify(store: Store, running: Running, json: Json = False) -> None:
    """Check every file of the newest commit."""
    _run("upkeep.verify", running, store, json)


@_command("compact model.zarr")
def compact(store: Store, running: Running, json: Json = False) -> None:
    """Merge small segments and drop deleted rows."""
    _run("upkeep.compact", running, store, json)


@_command("vacuum model.zarr --older-than 2d")
def vacuum(
    store: Store,
    running: Running,
    older_than: Annotated[str, Option(help="Spare what was needed this recently.")] = "7d",
    json: Json = False,
) -> None:
    """Remove files that no recent commit needs."""
    _run("upkeep.vacuum", running, store, older_than, json)
