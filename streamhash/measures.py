"""What each measure is for one row, and the pass that averages several at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamhash.arrays.inputs import as_matrix, in_order
from streamhash.arrays.names import folded
from streamhash.arrays.values import as_dense, as_distributions, as_label_sets, require_finite
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows

_PerRow = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _clipped(measure: _PerRow) -> _PerRow:
    """Keep zeros out of ratios as PyLDL does, so that figures compare with published ones."""
    return lambda true, predicted: measure(np.clip(true, 2.0**-52, 1), np.clip(predicted, 2.0**-52, 1))


def _ranked(measure: Callable[..., np.ndarray], needs_false: bool = False) -> _PerRow:
    """Give a measure the rows that count, with each label's rank among all labels and among the true ones."""

    def of_rows(true: np.ndarray, scores: np.ndarray) -> np.ndarray:
        from scipy.stats import rankdata

        counted = true.any(axis=1) & ~(needs_false & true.all(axis=1))
        true, scores = true[counted], scores[counted]
        ranks = (rankdata(values, "max", axis=1) for values in (-scores, np.where(true, -scores, np.inf)))
        return measure(true, scores, *ranks)

    return of_rows


PER_ROW: dict[str, _PerRow] = {
    "chebyshev": lambda d, p: np.abs(d - p).max(axis=1),
    "clark": _clipped(lambda d, p: np.linalg.norm((d - p) / (d + p), axis=1)),
    "canberra": _clipped(lambda d, p: (np.abs(d - p) / (d + p)).sum(axis=1)),
    "kl_divergence": _clipped(lambda d, p: (d * np.log(d / p)).sum(axis=1)),
    "cosine": lambda d, p: (d * p).sum(axis=1) / (np.linalg.norm(d, axis=1) * np.linalg.norm(p, axis=1)),
    "intersection": lambda d, p: np.minimum(d, p).sum(axis=1),
    "hamming_loss": lambda true, predicted: (true != predicted).mean(axis=1),
    "one_error": _ranked(lambda true, scores, *_: ~true[np.arange(len(true)), scores.argmax(axis=1)]),
    "coverage": _ranked(lambda true, _, ranks, __: (ranks * true).max(axis=1) - 1),
    "ranking_loss": _ranked(
        lambda true, _, ranks, among: ((ranks - among) * true).sum(axis=1) / true.sum(axis=1) / (~true).sum(axis=1),
        needs_false=True,
    ),
    "average_precision": _ranked(lambda true, _, ranks, among: (among / ranks * true).sum(axis=1) / true.sum(axis=1)),
}
DISTRIBUTION_MEASURES = tuple(PER_ROW)[:6]
RANKING_MEASURES = tuple(PER_ROW)[7:]


def _as_scores(block: Any, name: str) -> np.ndarray:
    scores = np.ascontiguousarray(as_dense(block), np.float64)
    require_finite(scores, name)
    return scores


def _totals(names: Sequence[str], decide: Any, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    values = [
        PER_ROW[name](true, decide(predicted) if decide and name == "hamming_loss" else predicted) for name in names
    ]
    return np.array([[per_row.sum(), len(per_row)] for per_row in values])


def means(names: Sequence[str], y_true: Any, other: Any, decide: Any = None) -> list[float]:
    """Several measures in one pass; NaN for one that counts no row. `decide` turns scores into label sets."""
    prepare: Any = as_distributions if names[0] in DISTRIBUTION_MEASURES else as_label_sets
    second, prepare_second = ("y_score", _as_scores) if names[-1] in RANKING_MEASURES else ("y_pred", prepare)
    true, predicted = as_matrix(y_true, "y_true"), as_matrix(other, second)
    if true.names and predicted.names and set(map(folded, true.names)) == set(map(folded, predicted.names)):
        true = in_order(true, predicted.names, "the y_true")
    if true.shape[1] != predicted.shape[1]:
        raise ValueError(f"y_true has {true.shape[1]} labels, but {second} has {predicted.shape[1]}.")
    columns = {  # lazy predictions come first, so that they are read in their own chunks
        second: Column(predicted, partial(prepare_second, name=second)),
        "y_true": Column(true, partial(prepare, name="y_true")),
    }
    with Rows(columns) as rows:
        if not rows.n:
            raise ValueError("y_true has no rows to measure.")
        totals = rows.reduce(partial(_totals, names, decide), ["y_true", second])
    return [float(total / count) if count else np.nan for total, count in totals]


def mean_of(name: str, y_true: Any, other: Any) -> float:
    (mean,) = means([name], y_true, other)
    if np.isnan(mean):
        raise ValueError(
            f"{name} needs a row of y_true with a true label{' and a false one' * (name == 'ranking_loss')}."
        )
    return mean
