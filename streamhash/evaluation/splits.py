"""Divide rows into training and test sides: at random, by groups, or as one of scikit-learn's splitters says."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from streamhash.arrays.inputs import as_reader
from streamhash.arrays.readers import Reader
from streamhash.arrays.types import ArrayLike, Block
from streamhash.arrays.values import as_dense
from streamhash.errors import warn, whole_number
from streamhash.evaluation.copies import folds_with_copies_together
from streamhash.evaluation.folds import MarkedFold, Members, SeededFold, Split
from streamhash.runtime.blocks import Column
from streamhash.runtime.budget import current_budget
from streamhash.runtime.passes import Rows

Folds = Any  # a number, an object with scikit-learn's `split`, or pairs of training rows and test rows

_SPLITTER_BYTES = 64  # that scikit-learn's splitters take for each row, in row numbers, labels, groups and masks


class Division(NamedTuple):
    """The members of one fold's two sides."""

    train: Members
    test: Members


def random_folds(prints: Reader, n_folds: int, seed: int) -> tuple[int, Iterator[Division]]:
    """Return the number of shuffled folds, and the folds. `prints` are the rows' fingerprints, which find copies."""
    n_rows = prints.shape[0]
    split = Split(n_rows, whole_number("folds", n_folds, 2, n_rows), whole_number("random_state", seed, 0))
    row_folds = folds_with_copies_together(prints, split)

    def side(number: int, training: bool) -> Members:
        return SeededFold(split, number, training) if row_folds is None else MarkedFold(row_folds, number, training)

    return split.n_folds, (Division(side(number, True), side(number, False)) for number in range(split.n_folds))


def is_number(folds: Folds) -> bool:
    """Say whether the folds are neither a splitter nor a list, and so have to be a number."""
    return isinstance(folds, str) or not (hasattr(folds, "split") or isinstance(folds, Iterable))


def given_folds(folds: Folds, X: ArrayLike, labels: Reader, groups: ArrayLike) -> tuple[int, Iterator[Division]]:
    """Return the number of folds that a splitter, a list, or a number and groups stand for, and the folds.

    A splitter is given each row's top label as `y`. It is given X if that is not None, and else rows with no columns.
    """
    n_rows = labels.shape[0]
    current_budget().require({"the splitter's row numbers": n_rows * _SPLITTER_BYTES}, "Use random folds or a test set")
    if groups is not None:
        groups = _loaded_groups(groups, labels)
    if is_number(folds):
        n_folds, n_groups = whole_number("folds", folds, 2), len(pd.unique(groups))
        if n_folds > n_groups:
            raise ValueError(f"There are {n_groups} group(s), which is too few for {n_folds} folds.")
        folds = GroupKFold(n_folds)
    if hasattr(folds, "split"):
        arguments = np.empty((n_rows, 0)) if X is None else X, _top_labels(labels), groups
        n_folds, pairs = folds.get_n_splits(*arguments), folds.split(*arguments)
    elif groups is not None:
        raise ValueError("groups has no use beside a list of folds. Leave it out, or give a number or a splitter.")
    else:
        pairs = list(folds)
        n_folds = len(pairs)
    if not n_folds:
        raise ValueError("folds has no fold.")
    return n_folds, (_division(pair, number, n_rows) for number, pair in enumerate(pairs))


def _division(pair: ArrayLike, number: int, n_rows: int) -> Division:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"Fold {number} must be a pair of training rows and test rows, but is {pair!r:.80}.")
    train, test = (
        _mask(rows, f"The {side} rows of fold {number}", n_rows)
        for rows, side in zip(pair, ("training", "test"), strict=True)
    )
    if n_both := np.count_nonzero(train & test):
        warn(f"Fold {number} tests the model on {n_both:,} row(s) that it has learned, which flatters it.")
    return Division(MarkedFold(train, True, training=False), MarkedFold(test, True, training=False))


def _mask(rows: ArrayLike, name: str, n_rows: int) -> np.ndarray:
    rows, mask = np.asarray(rows), np.zeros(n_rows, bool)
    if rows.dtype == bool and rows.shape == mask.shape:
        rows = np.flatnonzero(rows)
    if not rows.size:
        raise ValueError(f"{name} are none, but each side needs at least 1.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n_rows:
        raise ValueError(f"{name} must be numbers from 0 to {n_rows - 1}, or a mask of all rows.")
    mask[rows] = True
    if np.count_nonzero(mask) < len(rows):
        raise ValueError(f"{name} have a row more than once. To make a row count for more, use sample_weight.")
    return mask


def _loaded_groups(groups: ArrayLike, labels: Reader) -> np.ndarray:
    reader = as_reader(groups, "groups")
    if len(reader.shape) != 1:
        raise ValueError(f"groups must be a 1-D array, but has shape {reader.shape}.")
    with Rows({"labels": Column(labels, np.asarray), "groups": Column(reader, np.asarray)}) as rows:
        values = np.concatenate(list(rows.stream(np.array, ["groups"])))
    if (missing := pd.isna(values)).any():
        raise ValueError(f"groups row {missing.argmax()} is missing. Give every row a group.")
    return values


def _top_labels(labels: Reader) -> np.ndarray:
    with Rows({"labels": Column.dense(labels, as_dense)}) as rows:
        return np.concatenate(list(rows.stream(_top_label, ["labels"])))


def _top_label(labels: Block) -> np.ndarray:
    return labels.argmax(axis=1) if labels.shape[1] > 1 else (labels[:, 0] > 0).astype(np.intp)
