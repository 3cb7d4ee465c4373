"""Measures of predictions. Each takes any kind of array, lazy ones included, and gives one number.

If both arrays have column names, their labels are matched by name. The measures of distributions and of label sets are
means over the rows. So are the ranking measures, which rank the labels of each row; with only one label, they rank the
rows instead.

With `per_row=True` they give an array with a value for each row, which is lazy if either input is.
"""

from typing import TypeAlias as _TypeAlias

from streamhash.arrays.inputs import as_matrix as _as_matrix
from streamhash.arrays.types import ArrayLike as _ArrayLike
from streamhash.arrays.types import Result as _Result
from streamhash.errors import warn as _warn
from streamhash.measures import mean_of as _mean
from streamhash.measures import row_values as _row_values

__all__ = [
    "accuracy", "average_precision", "canberra", "chebyshev", "clark", "cosine", "coverage", "hamming_loss",
    "intersection", "kl_divergence", "one_error", "ranking_loss", "roc_auc",
]  # fmt: skip

_Value: _TypeAlias = "float | _Result"  # the mean, or with `per_row` an array


def chebyshev(y_true: _ArrayLike, y_pred: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean Chebyshev distance, max |d − p|. Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,) in place of the mean. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    >>> import streamhash as sh
    >>> round(sh.metrics.chebyshev([[0.5, 0.5]], [[0.75, 0.25]]), 3)
    0.25
    """
    return _measure("chebyshev", y_true, y_pred, per_row)


def clark(y_true: _ArrayLike, y_pred: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean Clark distance, √Σ (d − p)² / (d + p)². Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,) in place of the mean. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    >>> import streamhash as sh
    >>> round(sh.metrics.clark([[0.5, 0.5]], [[0.75, 0.25]]), 3)
    0.389
    """
    return _measure("clark", y_true, y_pred, per_row)


def canberra(y_true: _ArrayLike, y_pred: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean Canberra distance, Σ |d − p| / (d + p). Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,) in place of the mean. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    >>> import streamhash as sh
    >>> round(sh.metrics.canberra([[0.5, 0.5]], [[0.75, 0.25]]), 3)
    0.533
    """
    return _measure("canberra", y_true, y_pred, per_row)


def kl_divergence(y_true: _ArrayLike, y_pred: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean Kullback–Leibler divergence, Σ d ln(d / p). Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,) in place of the mean. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    >>> import streamhash as sh
    >>> round(sh.metrics.kl_divergence([[0.5, 0.5]], [[0.75, 0.25]]), 3)
    0.144
    """
    return _measure("kl_divergence", y_true, y_pred, per_row)


def cosine(y_true: _ArrayLike, y_pred: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean cosine of the angle between d and p. Higher is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,) in place of the mean. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    >>> import streamhash as sh
    >>> round(sh.metrics.cosine([[0.5, 0.5]], [[0.75, 0.25]]), 3)
    0.894
    """
    return _measure("cosine", y_true, y_pred, per_row)


def intersection(y_true: _ArrayLike, y_pred: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean intersection, Σ min(d, p). Higher is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,) in place of the mean. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    >>> import streamhash as sh
    >>> round(sh.metrics.intersection([[0.5, 0.5]], [[0.75, 0.25]]), 3)
    0.75
    """
    return _measure("intersection", y_true, y_pred, per_row)


def hamming_loss(y_true: _ArrayLike, y_pred: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the share of labels that are predicted wrongly. Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true and the predicted label sets, as 0/1 or −1/+1.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,) in place of the mean. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    >>> import streamhash as sh
    >>> sh.metrics.hamming_loss([[1, 0], [1, 1]], [[1, 0], [0, 1]])
    0.25
    """
    return _measure("hamming_loss", y_true, y_pred, per_row)


def accuracy(y_true: _ArrayLike, y_pred: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the share of rows whose labels are all predicted rightly. Higher is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true and the predicted label sets, as 0/1 or −1/+1.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,) in place of the mean. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    >>> import streamhash as sh
    >>> sh.metrics.accuracy([[1, 0], [1, 1]], [[1, 0], [0, 1]])
    0.5
    """
    return _measure("accuracy", y_true, y_pred, per_row)


def one_error(y_true: _ArrayLike, y_score: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return how often the top label, the first on a tie, is not a true one. Lower is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, n_labels)
        The true label sets, as 0/1 or −1/+1. Rows with no true label are left out.
    y_score : array of shape (n_rows, n_labels)
        The scores. Tied ones all take the worst of their ranks.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,), with NaN for rows left out. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    The one true label has the second of three scores.

    >>> import streamhash as sh
    >>> sh.metrics.one_error([[0, 1, 0]], [[0.9, 0.5, 0.1]])
    1.0
    """
    return _within_rows("one_error", y_true, y_score, per_row)


def coverage(y_true: _ArrayLike, y_score: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean of the worst rank of a true label, minus 1. Lower is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, n_labels)
        The true label sets, as 0/1 or −1/+1. Rows with no true label are left out.
    y_score : array of shape (n_rows, n_labels)
        The scores. Tied ones all take the worst of their ranks.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,), with NaN for rows left out. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    The one true label has the second of three scores.

    >>> import streamhash as sh
    >>> sh.metrics.coverage([[0, 1, 0]], [[0.9, 0.5, 0.1]])
    1.0
    """
    return _within_rows("coverage", y_true, y_score, per_row)


def ranking_loss(y_true: _ArrayLike, y_score: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the share of (true, false) pairs in which the true one does not score higher. Lower is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, n_labels)
        The true label sets, as 0/1 or −1/+1. Rows with no true label are left out.
    y_score : array of shape (n_rows, n_labels)
        The scores. Tied ones all take the worst of their ranks.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,), with NaN for rows left out. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    The one true label has the second of three scores.

    >>> import streamhash as sh
    >>> sh.metrics.ranking_loss([[0, 1, 0]], [[0.9, 0.5, 0.1]])
    0.5
    """
    return _measure("ranking_loss", y_true, y_score, per_row)


def average_precision(y_true: _ArrayLike, y_score: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the mean share of true labels among those ranked at or above a true one. Higher is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, n_labels)
        The true label sets, as 0/1 or −1/+1. Rows with no true label are left out.
    y_score : array of shape (n_rows, n_labels)
        The scores. Tied ones all take the worst of their ranks.
    per_row : bool, default=False
        Whether to return an array of shape (n_rows,), with NaN for rows left out. It is lazy if an input is.

    Returns
    -------
    float or array of shape (n_rows,)
        The mean over the rows, or with `per_row` the value of each.

    Examples
    --------
    The one true label has the second of three scores.

    >>> import streamhash as sh
    >>> sh.metrics.average_precision([[0, 1, 0]], [[0.9, 0.5, 0.1]])
    0.5
    """
    return _measure("average_precision", y_true, y_score, per_row)


def roc_auc(y_true: _ArrayLike, y_score: _ArrayLike, *, per_row: bool = False) -> _Value:
    """Return the area under the ROC curve of one label. Higher is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, 1)
        The true label, as 0/1 or −1/+1.
    y_score : array of shape (n_rows, 1)
        The scores.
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
    true = _as_matrix(y_true, "y_true")
    if true.shape[1] != 1:
        raise ValueError(f"roc_auc takes one label, but y_true has {true.shape[1]}. Pass one column of each array.")
    return _measure("roc_auc", true, y_score, per_row)


def _measure(name: str, y_true: _ArrayLike, other: _ArrayLike, per_row: bool) -> _Value:
    return _row_values(name, y_true, other) if per_row else _mean(name, y_true, other)


def _within_rows(name: str, y_true: _ArrayLike, y_score: _ArrayLike, per_row: bool) -> _Value:
    """These two measures have no meaning across rows, and are 0 for any scores of one label."""
    true = _as_matrix(y_true, "y_true")
    if per_row or true.shape[1] > 1:
        return _measure(name, true, y_score, per_row)
    _mean("average_precision", true, y_score)  # checks both arrays
    _warn(f"With one label, {name} is 0 whatever the scores. Use roc_auc or average_precision.")
    return 0.0
