"""The commands that write to a store."""

from typing import Annotated, Any

from typer import Option

import streamhash as sh
from streamhash.cli.models import load_indexed, new_estimator
from streamhash.cli.options import Data, Learning, Model, Overwrite, Reading, Running
from streamhash.cli.session import session
from streamhash.cli.text import described, summary_of


def ingest(
    data: Data,
    to: Annotated[str, Option(metavar="DATA.zarr", help="The data set to add to.")],
    reading: Reading,
    running: Running,
    overwrite: Overwrite = False,
) -> None:
    """Copy files into one data set. A rerun adds only the new files."""
    with session(running) as summarise:
        dataset = sh.ingest(data, to, overwrite=overwrite, **reading.arguments())
        assert dataset.added
        unit = "bags" if isinstance(dataset.features, sh.Bags) else "rows"
        summarise(f"{summary_of(dataset.added, unit)} {to} holds {described(dataset)}.")


def fit(
    data: Data,
    to: Annotated[str, Option(metavar="MODEL", help="Where to store the model.")],
    learning: Learning,
    reading: Reading,
    running: Running,
    overwrite: Overwrite = False,
) -> None:
    """Learn a model and store it."""
    description = ""

    def choose(dataset: "sh.Dataset") -> Any:
        nonlocal description
        description = described(dataset)
        return new_estimator(learning, dataset)

    with session(running) as summarise:
        model: Any = sh.fit_files(choose, data, store=to, overwrite=overwrite, **reading.arguments())
        summarise(f"Fitted {type(model).__name__} on {description}.")


def add(
    model: Model,
    data: Data,
    reading: Reading,
    running: Running,
    replace: Annotated[bool, Option("--replace", help="Drop older rows with the same ids.")] = False,
) -> None:
    """Add rows with no refit. Files that the model has are skipped."""
    with session(running) as summarise:
        loaded = load_indexed(model)
        added = loaded.add_files(data, replace=replace, **reading.arguments())
        summarise(f"{summary_of(added, 'rows')} {model} holds {len(loaded.index_)} rows.")


def delete(model: Model, data: Data, reading: Reading, running: Running) -> None:
    """Delete the rows whose ids are in DATA."""
    with session(running) as summarise:
        loaded = load_indexed(model)
        ids = sh.read(data, like=loaded, only="ids", **reading.arguments()).ids
        deleted = loaded.delete(ids.compute(scheduler="synchronous"))  # a cluster may not see the files
        summarise(f"Deleted {deleted} rows. {model} holds {len(loaded.index_)} rows.")
