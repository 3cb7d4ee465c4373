"""Measures of predictions. Each is a mean over rows, and takes any kind of array, lazy ones included."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamhash.chunks.blocks import Column
from streamhash.chunks.inputs import as_matrix
from streamhash.chunks.rows import Rows
from streamhash.chunks.values import as_distributions

__all__ = ["canberra", "chebyshev", "clark", "cosine", "intersection", "kl_divergence"]

_PerRow = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _clipped(measure: _PerRow) -> _PerRow:
    """Keep zeros out of ratios as PyLDL does, so that figures compare with published ones."""
    return lambda true, predicted: measure(np.clip(true, 2.0**-52, 1), np.clip(predicted, 2.0**-52, 1))


_OF_DISTRIBUTIONS: dict[str, _PerRow] = {
    "chebyshev": lambda d, p: np.abs(d - p).max(axis=1),
    "clark": _clipped(lambda d, p: np.linalg.norm((d - p) / (d + p), axis=1)),
    "canberra": _clipped(lambda d, p: (np.abs(d - p) / (d + p)).sum(axis=1)),
    "kl_divergence": _clipped(lambda d, p: (d * np.log(d / p)).sum(axis=1)),
    "cosine": lambda d, p: (d * p).sum(axis=1) / (np.linalg.norm(d, axis=1) * np.linalg.norm(p, axis=1)),
    "intersection": lambda d, p: np.minimum(d, p).sum(axis=1),
}


def _totals(names: Sequence[str], true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    values = [_OF_DISTRIBUTIONS[name](true, predicted) for name in names]
    return np.array([[per_row.sum(), len(per_row)] for per_row in values])


def _means(names: Sequence[str], y_true: Any, y_pred: Any) -> list[float]:
    arrays = {"y_true": y_true, "y_pred": y_pred}
    columns = {
        name: Column(as_matrix(array, name), partial(as_distributions, name=name)) for name, array in arrays.items()
    }
    widths = [column.reader.shape[1] for column in columns.values()]
    if widths[0] != widths[1]:
        raise ValueError(f"y_true has {widths[0]} labels, but y_pred has {widths[1]}.")
    with Rows(dict(reversed(columns.items()))) as rows:  # lazy predictions are best read in their own chunks
        if not rows.n:
            raise ValueError("y_true has no rows to measure.")
        return [float(total / count) for total, count in rows.reduce(partial(_totals, names), list(columns))]


def chebyshev(y_true: Any, y_pred: Any) -> float:
    """The largest difference in a row. Lower is better."""
    return _means(["chebyshev"], y_true, y_pred)[0]


def clark(y_true: Any, y_pred: Any) -> float:
    """√Σ (d − p)² / (d + p)². Lower is better."""
    return _means(["clark"], y_true, y_pred)[0]


def canberra(y_true: Any, y_pred: Any) -> float:
    """Σ |d − p| / (d + p). Lower is better."""
    return _means(["canberra"], y_true, y_pred)[0]


def kl_divergence(y_true: Any, y_pred: Any) -> float:
    """Σ d ln(d / p). Lower is better."""
    return _means(["kl_divergence"], y_true, y_pred)[0]


def cosine(y_true: Any, y_pred: Any) -> float:
    """The cosine of the angle between the rows. Higher is better."""
    return _means(["cosine"], y_true, y_pred)[0]


def intersection(y_true: Any, y_pred: Any) -> float:
    """Σ min(d, p). Higher is better."""
    return _means(["intersection"], y_true, y_pred)[0]
