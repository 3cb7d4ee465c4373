"""The commands that write to a store."""

from typing import Annotated, Any

from typer import Argument, Option

import streamhash as sh
from streamhash.cli.options import Data, Force, Learning, ModelPath, Overwrite, Reading, load_indexed, new_estimator
from streamhash.cli.session import summarise
from streamhash.cli.text import check_in_words, described, erased_in_words, kinds_in_words, summary_of

WithIds = Annotated[str, Argument(metavar="STORE", help="Path or URL of a model or an ingested data set.")]
Target = Annotated[str, Option(metavar="DATA.zarr", help="The data set to add to.")]
NewModel = Annotated[str, Option(metavar="MODEL", help="Where to store the model.")]
Replace = Annotated[bool, Option("--replace", help="Update rows by their ids, or in a data set only their labels.")]
Ingested = Annotated[str, Argument(metavar="DATA", help="Path or URL of an ingested data set.")]


def ingest(data: Data, to: Target, reading: Reading, overwrite: Overwrite = False, replace: Replace = False) -> None:
    """Copy files into one data set. A rerun adds only the new files."""
    dataset = sh.ingest(data, to, overwrite=overwrite, replace=replace, **reading.arguments())
    assert dataset.added
    unit = "bags" if isinstance(dataset.features, sh.Bags) else "rows"
    replaced = f" {dataset.added.replaced} of those {unit} replaced stored ones." if dataset.added.replaced else ""
    _report_kinds(to)
    summarise(f"{summary_of(dataset.added, unit)}{replaced} {to} holds {described(dataset)}.")


def _report_kinds(store: str) -> None:
    for line in kinds_in_words(sh.StoreHandle(store).info().get("columns", {})):
        summarise(line)


def fit(data: Data, to: NewModel, learning: Learning, reading: Reading, overwrite: Overwrite = False) -> None:
    """Learn a model and store it."""
    description, n_rows = "", 0

    def choose(dataset: "sh.Dataset") -> Any:
        nonlocal description, n_rows
        description, n_rows = described(dataset), 0 if dataset.ids is None else dataset.ids.shape[0]
        return new_estimator(learning, reading, dataset)

    model: Any = sh.fit_files(choose, data, store=to, overwrite=overwrite, **reading.arguments(learning.method))
    n_erased = n_rows - len(model.index_) if hasattr(model, "index_") else 0
    _report_kinds(to)
    summarise(f"Fitted {type(model).__name__} on {description}.{erased_in_words(n_erased)}")


def add(model: ModelPath, data: Data, reading: Reading, replace: Replace = False, force: Force = False) -> None:
    """Add rows with no refit. Files that the model has are skipped."""
    loaded = load_indexed(model)
    before = loaded.commit_
    added = loaded.add_files(data, replace=replace, force=force, **reading.arguments())
    _report_checks(loaded, before)
    summarise(f"{summary_of(added, 'rows')} {model} holds {len(loaded.index_)} rows.")


def _report_checks(model: Any, before: int) -> None:
    """Say how a model did on the rows that it has been given since a commit."""
    if model.commit_ > before:
        for check in model.checks_.query(f"commit > {before}").to_dict("records"):
            summarise(f"Before {check_in_words(check)}.")


def sync(model: ModelPath, data: Ingested, force: Force = False) -> None:
    """Take in whatever the model's data set has gained, corrected or lost."""
    loaded = load_indexed(model)
    before = loaded.commit_
    synced = loaded.sync(data, force=force)
    _report_checks(loaded, before)
    counts = f"Added {synced.added}, replaced {synced.replaced} and deleted {synced.deleted} rows."
    summarise(f"{counts} {model} holds {len(loaded.index_)} rows.")


def refit(model: ModelPath, data: Ingested, force: Force = False) -> None:
    """Learn again from the model's data set, with the same parameters and options."""
    loaded: Any = sh.load(model).refit(data, force=force)
    size = f" {model} holds {len(loaded.index_)} rows." if hasattr(loaded, "index_") else ""
    summarise(f"Fitted {type(loaded).__name__} again.{size}")


def _with_ids(store: str, data: list[str], reading: Reading) -> tuple[Any, Any]:
    """Open a model or a data set, and read the ids in some files."""
    target = sh.read(store) if sh.StoreHandle(store).info()["kind"] == "Dataset" else load_indexed(store)
    ids = sh.read(data, like=target, only="ids", **reading.arguments()).ids
    return target, ids.compute(scheduler="synchronous")  # a cluster may not see the files


def delete(store: WithIds, data: Data, reading: Reading) -> None:
    """Delete the rows whose ids are in DATA, and keep them out."""
    target, ids = _with_ids(store, data, reading)
    summarise(f"Deleted {target.delete(ids)} rows. {store} holds {sh.StoreHandle(store).info()['rows']} rows.")


def restore(store: WithIds, data: Data, reading: Reading) -> None:
    """Allow the deleted ids in DATA to come in again."""
    target, ids = _with_ids(store, data, reading)
    summarise(f"Allowed {target.restore(ids)} deleted ids again. Later files may bring their rows.")
