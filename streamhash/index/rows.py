"""What an index keeps of each row: its code, its id, and the labels and the weight that make up its vote."""

from collections.abc import Callable

import numpy as np

from streamhash.arrays.offsets import ceil_div
from streamhash.kernels.jit import frozen
from streamhash.schema import DISTRIBUTIONS, FEW_LABELS, Schema
from streamhash.storage.manifest import Manifest, StoredColumn

MAX_BITS = 4096

Read = Callable[[str], np.ndarray]  # gives one array of some rows by its name


def n_words(n_bits: int) -> int:
    return ceil_div(n_bits, 64)


def index_columns(n_bits: int, schema: Schema, weighted: bool = False) -> dict[str, StoredColumn]:
    """Return the columns of an index.

    Where votes are `weighted`, a row that was given no weight counts as 1, and a distribution keeps its total of votes.
    Many classes or tags are then sparse.
    """
    columns = {"codes": StoredColumn("uint64", n_words(n_bits))}
    if schema.labels:
        columns["labels"] = StoredColumn("float64", schema.n_labels)
    if schema.ids:
        columns["ids"] = StoredColumn(schema.id_kind)
    if weighted:
        columns["weights"] = StoredColumn("float64", default=1.0)
        if schema.labels and schema.labels.kind == DISTRIBUTIONS:
            columns["totals"] = StoredColumn("float64", default=0.0)
        elif schema.n_labels > FEW_LABELS:
            columns["labels"] = StoredColumn("int8", schema.n_labels, sparse=True)
    return columns


def n_votes(manifest: Manifest) -> int:
    """Return how many numbers a row brings to a vote. Sparse labels are added up only after the search."""
    return 0 if manifest.has_sparse_labels else manifest.schema.n_labels + ("weights" in manifest.columns)


def read_votes(manifest: Manifest, read: Read) -> np.ndarray:
    """Return what a search adds up for some rows: their labels, or the weighted labels and then the weight."""
    if "weights" not in manifest.columns:
        return read("labels")
    return frozen(weighted_labels(read("labels"), read("weights")))


def weighted_labels(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's labels times its weight, followed by that weight."""
    votes = np.empty((len(labels), labels.shape[1] + 1))
    np.multiply(labels, weights[:, None], out=votes[:, :-1])
    votes[:, -1] = weights
    return votes
