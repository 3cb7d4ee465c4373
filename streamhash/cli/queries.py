"""The commands that print or write results."""

import json
import re
import sys
from functools import partial
from typing import Annotated, Any

from typer import Option

import streamhash as sh
from streamhash.cli.options import (
    Commit,
    Data,
    ModelPath,
    Overwrite,
    Reading,
    Recall,
    load_indexed,
    load_model,
    with_recall,
)
from streamhash.cli.text import printable

_MAX_COLUMNS = 10_000  # sets of more labels are written as tags

OutputPath = Annotated[str | None, Option(metavar="FILE", help="A .csv, .parquet, .zarr or .npy file, or else stdout.")]


class _Terminal:
    """Standard output as a binary file that shows control characters as escapes."""

    def write(self, data: bytes) -> None:
        sys.stdout.write(printable(data.decode()))


def _is_npy(path: str | None) -> bool:
    """Say whether the output is a .npy file, which holds one array and no ids."""
    return path is not None and path.lower().endswith(".npy")


def output(result: Any, names: list[str] | None, path: str | None, overwrite: bool, **of_rows: Any) -> None:
    """Write a result to its file, or else to standard output. `of_rows` say whose the rows are: `ids`, and `bags`."""
    if path is None:
        sh.write(_Terminal() if sys.stdout.isatty() else sys.stdout.buffer, result, names=names, **of_rows)
    else:
        sh.write(path, result, names=names, overwrite=overwrite, **({} if _is_npy(path) else of_rows))


def label_names(model: Any, result: Any) -> list[str]:
    """Return a name for each column of a result, also if the model's labels had none."""
    return (model.label_names_ or [f"label_{label}" for label in range(result.shape[1])])[: result.shape[1]]


def _as_cells(names: list[str], sets: Any = None) -> Any:
    """Return a column with the tags of each row, as `read` takes them: joined by ";" unless that would be unclear."""
    import numpy as np

    sets = np.empty((0, 0)) if sets is None else sets
    rows: list[list[str]] = [[] for _ in range(sets.shape[0])]
    for row, label in zip(*sets.nonzero(), strict=True):
        rows[row].append(names[label])
    are_unclear = re.compile(r"[;|,[{]").search
    cells = [json.dumps(tags, ensure_ascii=False) if are_unclear("".join(tags)) else ";".join(tags) for tags in rows]
    return np.array(cells, object)[:, None]


def predict(
    model: ModelPath,
    data: Data,
    reading: Reading,
    recall: Recall = None,
    commit: Commit = None,
    to: OutputPath = None,
    overwrite: Overwrite = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Write a classifier's probabilities.")] = False,
    instances: Annotated[bool, Option("--instances", help="Write the scores of each instance of the bags.")] = False,
    coverage: Annotated[float | None, Option(metavar="P", help="Mark labels that cover the truth so often.")] = None,
    top: Annotated[int | None, Option(metavar="K", help="Write a row for each of the K best labels.")] = None,
) -> None:
    """Predict a distribution, a class or labels for each row, or labels for each bag."""
    loaded: Any = with_recall(load_model(model, commit), recall)
    if probabilities + instances + (coverage is not None) + (top is not None) > 1:
        raise ValueError("Choose one of --probabilities, --instances, --coverage and --top.")
    if (coverage, top) != (None, None) and not hasattr(loaded, "predict_set"):
        raise ValueError(f"--coverage and --top are for the networks, but {model} is a {type(loaded).__name__}.")
    if probabilities and not hasattr(loaded, "predict_proba"):
        raise ValueError(f"--probabilities is for classifiers, but {model} is a {type(loaded).__name__}.")
    if instances and not loaded.takes_bags:
        raise ValueError(f"--instances is for models of bags, but {model} is a {type(loaded).__name__}.")
    queries = sh.read(data, like=loaded, **reading.arguments())
    if instances:
        scores = loaded.instance_scores(queries.features)
        output(scores, label_names(loaded, scores), to, overwrite, ids=queries.ids, bags=queries.features)
        return
    if top is not None:
        output(loaded.predict_top(queries.features, top), None, to, overwrite, ids=queries.ids)
        return
    if coverage is not None:
        predicted = loaded.predict_set(queries.features, coverage).astype("int8")
    else:
        predicted = (loaded.predict_proba if probabilities else loaded.predict)(queries.features)
    are_tags = "tag_name" in sh.StoreHandle(model).info() or predicted.shape[1:] > (_MAX_COLUMNS,)
    if are_tags and not probabilities and coverage is None:
        spell, chunks = partial(_as_cells, label_names(loaded, predicted)), (predicted.chunks[0], (1,))
        output(predicted.map_blocks(spell, chunks=chunks, meta=spell()), ["tags"], to, overwrite, ids=queries.ids)
    elif predicted.ndim == 1:
        output(predicted[:, None], ["class"], to, overwrite, ids=queries.ids)
    else:
        output(predicted, label_names(loaded, predicted), to, overwrite, ids=queries.ids)


def search(
    model: ModelPath,
    data: Data,
    reading: Reading,
    neighbors: Annotated[int | None, Option(help="How many. By default, as many as a prediction uses.")] = None,
    recall: Recall = None,
    commit: Commit = None,
    to: OutputPath = None,
    overwrite: Overwrite = False,
) -> None:
    """List the nearest stored rows of each row."""
    loaded = with_recall(load_indexed(model, commit), recall)
    queries = sh.read(data, like=loaded, **reading.arguments())
    distances, ids = loaded.kneighbors(queries.features, neighbors)
    output(ids if _is_npy(to) else (distances, ids), None, to, overwrite, ids=queries.ids)
