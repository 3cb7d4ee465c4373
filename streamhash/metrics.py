"""Measures of predictions. Each takes any kind of array, lazy ones included, and gives one number.

If both arrays have column names, their labels are matched by name. The measures of distributions and of label sets are
means over the rows. So are the ranking measures, which rank the labels of each row; with only one label, they rank the
rows instead.

With `per_row=True` they give an array with a value for each row, which is lazy if either input is.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.linalg import norm

from streamhash.arrays.blocks import ArrayLike, Block, Result, as_dense, as_weights, require_finite
from streamhash.arrays.inputs import as_matrix, in_order, require_same_order, require_same_rows, weight_reader
from streamhash.arrays.labels import as_distributions, as_label_sets, best_labels
from streamhash.arrays.readers import Converted, Reader
from streamhash.errors import warn, whole_number
from streamhash.runtime.blocks import Column, as_lazy
from streamhash.runtime.passes import Rows
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import map_rows
from streamhash.schema import folded

__all__ = [
    "accuracy", "average_precision", "canberra", "chebyshev", "clark", "cosine", "coverage", "hamming_loss",
    "intersection", "kl_divergence", "ndcg", "one_error", "precision_at_k", "ranking_loss", "roc_auc",
]  # fmt: skip

# Takes blocks of true and of predicted rows. It gives NaN for a row that the measure leaves out.
PerRow = Callable[[np.ndarray, np.ndarray], np.ndarray]
Measure = TypeVar("Measure", bound=Callable)
Decide = Callable[[np.ndarray], np.ndarray]  # turns scores into label sets

DISTRIBUTION_MEASURES = ("chebyshev", "clark", "canberra", "kl_divergence", "cosine", "intersection")
_SET_MEASURES = ("hamming_loss", "accuracy")
_RANKING_MEASURES = ("one_error", "coverage", "ranking_loss", "average_precision", "roc_auc")
TOP_MEASURES = ("precision_at_1", "precision_at_3", "precision_at_5", "ndcg_at_3", "ndcg_at_5")
HIGHER_IS_BETTER = ("cosine", "intersection", "accuracy", "average_precision", "roc_auc", *TOP_MEASURES)

_Value: TypeAlias = "float | Result"  # the mean, or with `per_row` an array


# The parameters that the help of several measures shares.
_DISTRIBUTIONS = """y_true, y_pred : arrays of shape (n_rows, n_labels)
    The true distributions d and the predicted ones p, as shares, percentages or counts."""
_SETS = """y_true, y_pred : arrays of shape (n_rows, n_labels)
    The true and the predicted label sets, as 0/1 or −1/+1."""
_SCORES = """y_true, y_score : arrays of shape (n_rows, n_labels)
    The true label sets, as 0/1 or −1/+1, and the scores. Rows with no true label are left out."""
_RANKS = f"{_SCORES}\n    Tied scores all take the worst of their ranks."
_BEST = f"""{_SCORES}
k : int, default=5
    How many of the best labels count. Of tied ones, the earlier label comes first."""
_DOCSTRING = """{}

Parameters
----------
{}
per_row : bool, default=False
    Whether to return a value for each row in place of the mean. That array is lazy if an input is.

Returns
-------
float or array of shape (n_rows,)
    The mean over the rows, or with `per_row` the value of each, which is NaN for a row that is left out.

Examples
--------
>>> import streamhash as sh
>>> {}
{}"""


def _documented(parameters: str, example: str, gives: float) -> Callable[[Measure], Measure]:
    """Complete a measure's docstring. The `example` has a gap for its name, and `gives` that value."""

    def document(measure: Measure) -> Measure:
        measure.__doc__ = _DOCSTRING.format(measure.__doc__, parameters, example.format(measure.__name__), gives)
        return measure

    return document


_of_distributions = partial(_documented, _DISTRIBUTIONS, "round(sh.metrics.{}([[0.5, 0.5]], [[0.75, 0.25]]), 3)")
_of_sets = partial(_documented, _SETS, "sh.metrics.{}([[1, 0], [1, 1]], [[1, 0], [0, 1]])")
_of_ranks = partial(_documented, _RANKS, "sh.metrics.{}([[0, 1, 0]], [[0.9, 0.5, 0.1]])")
_of_best = partial(_documented, _BEST, "round(sh.metrics.{}([[0, 1, 0]], [[0.9, 0.5, 0.1]], k=2), 3)")


def __dir__() -> list[str]:
    return __all__


@_of_distributions(gives=0.25)
def chebyshev(y_true: ArrayLike, y_pred: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean Chebyshev distance, max |d − p|. Lower is better."""
    return _measure("chebyshev", y_true, y_pred, per_row)


@_of_distributions(gives=0.389)
def clark(y_true: ArrayLike, y_pred: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean Clark distance, √Σ (d − p)² / (d + p)². Lower is better."""
    return _measure("clark", y_true, y_pred, per_row)


@_of_distributions(gives=0.533)
def canberra(y_true: ArrayLike, y_pred: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean Canberra distance, Σ |d − p| / (d + p). Lower is better."""
    return _measure("canberra", y_true, y_pred, per_row)


@_of_distributions(gives=0.144)
def kl_divergence(y_true: ArrayLike, y_pred: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean Kullback–Leibler divergence, Σ d ln(d / p). Lower is better."""
    return _measure("kl_divergence", y_true, y_pred, per_row)


@_of_distributions(gives=0.894)
def cosine(y_true: ArrayLike, y_pred: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean cosine of the angle between d and p. Higher is better."""
    return _measure("cosine", y_true, y_pred, per_row)


@_of_distributions(gives=0.75)
def intersection(y_true: ArrayLike, y_pred: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean intersection, Σ min(d, p). Higher is better."""
    return _measure("intersection", y_true, y_pred, per_row)


@_of_sets(gives=0.25)
def hamming_loss(y_true: ArrayLike, y_pred: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the share of labels that are predicted wrongly. Lower is better."""
    return _measure("hamming_loss", y_true, y_pred, per_row)


@_of_sets(gives=0.5)
def accuracy(y_true: ArrayLike, y_pred: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the share of rows whose labels are all predicted rightly. Higher is better."""
    return _measure("accuracy", y_true, y_pred, per_row)


@_of_ranks(gives=1.0)
def one_error(y_true: ArrayLike, y_score: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return how often the top label, the first on a tie, is not a true one. Lower is better."""
    return _measure("one_error", y_true, y_score, per_row)


@_of_ranks(gives=1.0)
def coverage(y_true: ArrayLike, y_score: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean of the worst rank of a true label, minus 1. Lower is better."""
    return _measure("coverage", y_true, y_score, per_row)


@_of_ranks(gives=0.5)
def ranking_loss(y_true: ArrayLike, y_score: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the share of (true, false) pairs in which the true one does not score higher. Lower is better."""
    return _measure("ranking_loss", y_true, y_score, per_row)


@_of_ranks(gives=0.5)
def average_precision(y_true: ArrayLike, y_score: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean share of true labels among those ranked at or above a true one. Higher is better."""
    return _measure("average_precision", y_true, y_score, per_row)


@_of_best(gives=0.5)
def precision_at_k(y_true: ArrayLike, y_score: ArrayLike, k: int = 5, *, per_row: bool = False) -> _Value:
    """Return the share of true labels among the k best. Higher is better."""
    return _measure(f"precision_at_{whole_number('k', k, 1)}", y_true, y_score, per_row)


@_of_best(gives=0.631)
def ndcg(y_true: ArrayLike, y_score: ArrayLike, k: int = 5, *, per_row: bool = False) -> _Value:
    """Return the normalised discounted cumulative gain of the k best labels. Higher is better."""
    return _measure(f"ndcg_at_{whole_number('k', k, 1)}", y_true, y_score, per_row)


def roc_auc(y_true: ArrayLike, y_score: ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the area under the ROC curve of one label. Higher is better.

    Parameters
    ----------
    y_true, y_score : arrays of shape (n_rows, 1)
        The true label, as 0/1 or −1/+1, and the scores.
    per_row : bool, default=False
        True is a `ValueError`, as this measure ranks the rows.

    Returns
    -------
    float
        The chance that a row with the label scores higher than one without it.

    Examples
    --------
    >>> import streamhash as sh
    >>> sh.metrics.roc_auc([[0], [0], [1], [1]], [[0.1], [0.6], [0.4], [0.9]])
    0.75
    """
    true = as_matrix(y_true, "y_true")
    if true.shape[1] != 1:
        raise ValueError(f"roc_auc takes one label, but y_true has {true.shape[1]}. Pass one column of each array.")
    return _measure("roc_auc", y_true, y_score, per_row)


def _clipped(degrees: np.ndarray) -> np.ndarray:
    """Keep zeros out of ratios as PyLDL does, so that figures compare with published ones."""
    return np.clip(degrees, 2.0**-52, 1)


def _relative_differences(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    true, predicted = _clipped(true), _clipped(predicted)
    return np.abs(true - predicted) / (true + predicted)


def _kl_divergence(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    true = _clipped(true)
    return (true * np.log(true / _clipped(predicted))).sum(axis=1)


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Rank the labels of each row from 1, best score first. Tied scores all take the worst of their ranks."""
    from scipy.stats import rankdata

    return rankdata(-scores, "max", axis=1)


def _ratio(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


def _ranking_loss(true: np.ndarray, scores: np.ndarray) -> np.ndarray:
    false_above = _ranks(scores) - _ranks(np.where(true, scores, -np.inf))
    return _ratio((false_above * true).sum(axis=1), true.sum(axis=1) * (~true).sum(axis=1))


def _average_precision(true: np.ndarray, scores: np.ndarray) -> np.ndarray:
    precisions = _ranks(np.where(true, scores, -np.inf)) / _ranks(scores)
    return _ratio((precisions * true).sum(axis=1), true.sum(axis=1))


PER_ROW: dict[str, PerRow] = {
    "chebyshev": lambda true, predicted: np.abs(true - predicted).max(axis=1),
    "clark": lambda true, predicted: norm(_relative_differences(true, predicted), axis=1),
    "canberra": lambda true, predicted: _relative_differences(true, predicted).sum(axis=1),
    "kl_divergence": _kl_divergence,
    "cosine": lambda true, predicted: (true * predicted).sum(axis=1) / (norm(true, axis=1) * norm(predicted, axis=1)),
    "intersection": lambda true, predicted: np.minimum(true, predicted).sum(axis=1),
    "hamming_loss": lambda true, predicted: (true != predicted).mean(axis=1),
    "accuracy": lambda true, predicted: (true == predicted).all(axis=1),
    "one_error": lambda true, scores: _ratio(~true[np.arange(len(true)), scores.argmax(axis=1)], true.max(axis=1)),
    "coverage": lambda true, scores: np.where(true.any(axis=1), (_ranks(scores) * true).max(axis=1) - 1, np.nan),
    "ranking_loss": _ranking_loss,
    "average_precision": _average_precision,
}


def of_hits(name: str, hits: np.ndarray, n_true: np.ndarray) -> np.ndarray:
    """Work out a measure such as "ndcg_at_5" from whether each row's best labels are true, and how many it has."""
    kind, k = name.split("_at_")
    hits, discounts = hits[:, : int(k)], 1 / np.log2(2 + np.arange(min(int(k), hits.shape[1])))
    if kind == "precision":
        return np.where(n_true > 0, hits.sum(axis=1) / int(k), np.nan)
    return _ratio(hits @ discounts, np.append(0, discounts.cumsum())[np.minimum(n_true, len(discounts))])


def _per_row(name: str, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    if name in PER_ROW:
        return PER_ROW[name](true, predicted)
    best = best_labels(predicted, min(int(name.split("_at_")[1]), true.shape[1]))
    return of_hits(name, np.take_along_axis(true, best, axis=1), true.sum(axis=1))


def _is_ranking(name: str) -> bool:
    return name in _RANKING_MEASURES or "_at_" in name


def _across_rows(name: str, true: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Measure how one label's scores rank the rows. Measures that need several labels are NaN."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    if name == "average_precision" and true.any():
        return float(average_precision_score(true, scores, sample_weight=weights))
    if name == "roc_auc" and true.any() and not true.all():
        return float(roc_auc_score(true, scores, sample_weight=weights))
    if name != "ranking_loss":
        return np.nan
    # That is the weighted share of the pairs of a true and a false row in which the false one scores no lower.
    order = np.argsort(scores[~true])
    weight_below = np.concatenate([[0.0], np.cumsum(weights[~true][order])])
    at_or_above = weight_below[-1] - weight_below[np.searchsorted(scores[~true][order], scores[true])]
    all_pairs = weights[true].sum() * weight_below[-1]
    return float(weights[true] @ at_or_above / all_pairs) if all_pairs else np.nan


def _as_scores(block: Block, name: str) -> np.ndarray:
    scores = np.ascontiguousarray(as_dense(block), np.float64)
    require_finite(scores, name)
    return scores


def _aligned(y_true: ArrayLike, other: ArrayLike, other_name: str) -> tuple[Reader, Reader]:
    """Match the labels by name if any names agree. Wholly different names, such as p_1 for y_1, go by position."""
    require_same_rows(y_true=y_true, **{other_name: other})
    true, predicted = as_matrix(y_true, "y_true"), as_matrix(other, other_name)
    if true.shape[1] != predicted.shape[1]:
        raise ValueError(f"y_true has {true.shape[1]} labels, but {other_name} has {predicted.shape[1]}.")
    if bool(true.names) != bool(predicted.names):
        require_same_order(predicted if true.names else true, true.names or predicted.names or [], "labels")
    if true.names and predicted.names:
        ours, theirs = list(map(folded, true.names)), list(map(folded, predicted.names))
        if any(name in theirs and name != across for name, across in zip(ours, theirs, strict=True)):
            true = in_order(true, predicted.names, "the y_true")
    return true, predicted


def _columns(names: Sequence[str], y_true: ArrayLike, other: ArrayLike) -> dict[str, Column]:
    """Return the predictions and then the truth. Lazy predictions lead, so that they are read in their own chunks."""
    has_scores = any(map(_is_ranking, names))
    other_name = "y_score" if has_scores else "y_pred"
    true, predicted = _aligned(y_true, other, other_name)
    if names[0] in DISTRIBUTION_MEASURES and true.shape[1] == 1:
        raise ValueError(
            "The labels have one column, which is no distribution: any prediction would be perfect. Give a 0/1 column "
            "for each class or, for a share p, the columns p and 1 − p."
        )
    prepare: Callable[..., np.ndarray] = as_distributions if names[0] in DISTRIBUTION_MEASURES else as_label_sets
    of_other = Column.dense(predicted, partial(_as_scores if has_scores else prepare, name=other_name))
    return {other_name: of_other, "y_true": Column.dense(true, partial(prepare, name="y_true"))}


def _ranks_rows(columns: dict[str, Column]) -> bool:
    return "y_score" in columns and columns["y_true"].reader.shape[1] == 1


def means(
    names: Sequence[str], y_true: ArrayLike, other: ArrayLike, decide: Decide | None = None, weights: ArrayLike = None
) -> list[float]:
    """Return several measures from one pass. A measure that no row counts for is NaN.

    `other` holds scores if a ranking measure is among the names, and `decide` then gives the label sets. With one
    label there is nothing to rank within a row, so the rows are ranked, which holds 24 bytes for each in memory.
    """
    columns = _columns(names, y_true, other)
    other_name, _ = columns
    if weights is not None:
        columns["sample_weight"] = Column(weight_reader(weights), as_weights)
    across_rows = _ranks_rows(columns)
    per_row = [name for name in names if not (across_rows and name in _RANKING_MEASURES)]

    def of_block(true: np.ndarray, predicted: np.ndarray, weights: ArrayLike = None) -> tuple[np.ndarray, list[Block]]:
        weights = np.ones(len(true)) if weights is None else weights
        totals = np.empty((len(per_row), 2))
        for number, name in enumerate(per_row):
            values = _per_row(name, true, decide(predicted) if decide and name in _SET_MEASURES else predicted)
            counted = ~np.isnan(values)
            totals[number] = (values[counted] * weights[counted]).sum(), weights[counted].sum()
        return totals, [np.column_stack([true, predicted, weights])] if across_rows else []

    with Rows(columns) as rows:
        if not rows.n:
            raise ValueError("y_true has no rows to measure.")
        totals, blocks = rows.reduce(of_block, ["y_true", other_name, *list(columns)[2:]])
    found = {name: total / count if count else np.nan for name, (total, count) in zip(per_row, totals, strict=True)}
    if across_rows:
        labels, scores, weights = np.concatenate(blocks).T
        found |= {name: _across_rows(name, labels == 1, scores, weights) for name in names if name not in per_row}
    return [float(found[name]) for name in names]


def padded(scores: ArrayLike, n_labels: int, least: float) -> ArrayLike:
    """Give the least score to the last of `n_labels`, if a model lacks those."""
    if n_labels <= scores.shape[1]:
        return scores
    pad = partial(np.pad, pad_width=((0, 0), (0, n_labels - scores.shape[1])), constant_values=least)
    return Converted(as_matrix(scores, "y_score"), pad, n_labels, np.float64)


def mean_of(name: str, y_true: ArrayLike, other: ArrayLike, sample_weight: ArrayLike = None) -> float:
    """Return one measure, or say why no row counts for it."""
    (mean,) = means([name], y_true, other, weights=sample_weight)
    if np.isnan(mean):
        wanted = "a row of y_true with a true label" if _is_ranking(name) else "a row with a positive weight"
        if name in ("ranking_loss", "roc_auc"):
            wanted += " and a false one"
        raise ValueError(f"{name} needs {wanted}.")
    return mean


def _measure(name: str, y_true: ArrayLike, other: ArrayLike, per_row: bool) -> _Value:
    """Return the mean of one measure, or its value for each row. Those are lazy if either array is."""
    if name in ("one_error", "coverage") and not per_row and as_matrix(y_true, "y_true").shape[1] <= 1:
        mean_of("average_precision", y_true, other)  # checks both arrays
        warn(f"With one label, {name} is 0 whatever the scores. Use roc_auc or average_precision.")
        return 0.0
    if not per_row:
        return mean_of(name, y_true, other)
    columns = _columns([name], y_true, other)
    if _ranks_rows(columns):
        raise ValueError(f"With one label, {name} ranks the rows against each other, so no row has a value of its own.")
    with Rows(columns) as rows:  # this also counts the rows of both, and compares the counts
        if not any(column.reader.lazy for column in rows.columns.values()):
            return np.concatenate(rows.collect(partial(_values, name), list(columns)))
    import dask.array as da

    indexed = [part for column in rows.columns.values() for part in (_lazily(column), "ij")]
    return da.blockwise(partial(_values, name), "i", *indexed, concatenate=True, meta=np.empty(0), token="values")


def _values(name: str, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    return _per_row(name, true, predicted).astype(np.float64) if len(true) else np.empty(0)


def _lazily(column: Column) -> ArrayLike:
    """Return the checked rows as a Dask array, wherever they lie."""
    reader = as_lazy(column.reader)
    dtype = column.prepare(np.ones((1, reader.shape[1]))).dtype
    return map_rows(replace(column, reader=reader), np.asarray, Output(reader.shape[1], dtype), "Measuring")
