"""The `streamhash` command and its subcommands.

The package imports a public name on first use, so no module here uses one before a command runs. Help stays quick.
"""

from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer, echo

import streamhash as sh
from streamhash.cli import commands
from streamhash.cli.options import with_shared_options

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
    app.command(epilog=f"\b\nExample:\n  streamhash {example}")(with_shared_options(command))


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
