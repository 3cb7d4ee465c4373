"""What CSV, Parquet and ARFF share: rows that come in pieces, and what can be wrong with them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.types import is_sparse
from streamhash.arrays.values import as_dense
from streamhash.formats.request import Faults

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


class EmptyFile(ValueError):
    """Among other files, it is passed over."""


class Piece(NamedTuple):
    """Some rows. With `bag`, they are instances, and each repeats its bag's labels and id."""

    features: Any
    labels: Any = None
    ids: Any = None
    bag: Any = None

    def rows(self, which: Any) -> "Piece":
        return Piece._make(None if array is None else array[which] for array in self)


class Table(NamedTuple):
    where: str
    feature_names: list[str] | None
    label_names: list[str] | None
    has_bags: bool
    pieces: Iterator[Piece]
    id_name: str | None = None


def is_integer_id(text: str) -> bool:
    """Whether int64 holds the text without loss, which it would not for "007"."""
    return bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63


def _not_finite(values: Any) -> Iterator[tuple[int, int, float]]:
    if is_sparse(values):
        entries = values.tocoo()
        bad = ~np.isfinite(entries.data)
        yield from zip(entries.row[bad].tolist(), entries.col[bad].tolist(), entries.data[bad].tolist(), strict=True)
    elif not (finite := np.isfinite(values)).all():
        for row in np.flatnonzero(~finite.all(axis=1)).tolist():
            yield row, int(finite[row].argmin()), values[row, finite[row].argmin()]


def problems(piece: Piece, feature_names: Any, label_names: Any, distributions: bool) -> dict[int, str]:
    """What is wrong with each row whose numbers no estimator could take."""
    found = {}

    def column(names: Any, role: str, index: int) -> str:
        return f", column {names[index]!r}" if names else f", {role} column {index}"

    if piece.labels is not None:
        labels = as_dense(piece.labels)
        if distributions and labels.size and not labels.min() > 0:
            for row in np.flatnonzero(~labels.any(axis=1) | (labels < 0).any(axis=1)).tolist():
                least = int(labels[row].argmin())
                problem = "is negative" if labels[row].any() else "is all that the row's labels sum to"
                found[row] = f"{column(label_names, 'labels', least)}: {labels[row, least]:g} {problem}."
        elif not distributions and piece.bag is not None:
            for row, index in np.argwhere(~np.isin(labels, (-1, 0, 1))).tolist():
                found[row] = f"{column(label_names, 'labels', index)}: {labels[row, index]:g} is not 0/1 or −1/+1."
    for role, values, names in (("labels", piece.labels, label_names), ("features", piece.features, feature_names)):
        for row, index, value in _not_finite(values) if values is not None else ():
            found[row] = f"{column(names, role, index)}: {value} is missing, or is not a finite number."
    return found


def without(piece: Piece, bad: Mapping[int, str], faults: Faults, where: str, number: Callable[[int], int]) -> Piece:
    """Report the bad rows in order and, if that lets the run go on, drop them."""
    for row in sorted(bad):
        faults.add(where, number(row), bad[row])
    return piece.rows(np.delete(np.arange(piece.features.shape[0]), list(bad))) if bad else piece
