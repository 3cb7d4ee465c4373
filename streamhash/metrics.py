"""Measures of predictions. Each takes any kind of array, lazy ones included, and gives one number.

If both arrays have column names, their labels are matched by name. The measures of distributions and of label sets are
means over the rows. So are the ranking measures, which rank the labels of each row; with only one label, they rank the
rows instead.
"""

from streamhash.arrays.inputs import as_matrix as _as_matrix
from streamhash.arrays.types import ArrayLike as _ArrayLike
from streamhash.errors import warn as _warn
from streamhash.measures import mean_of as _mean

__all__ = [
    "accuracy", "average_precision", "canberra", "chebyshev", "clark", "cosine", "coverage", "hamming_loss",
    "intersection", "kl_divergence", "one_error", "ranking_loss", "roc_auc",
]  # fmt: skip


def chebyshev(y_true: _ArrayLike, y_pred: _ArrayLike) -> float:
    """Return the mean Chebyshev distance, max |d − p|. Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    """
    return _mean("chebyshev", y_true, y_pred)


def clark(y_true: _ArrayLike, y_pred: _ArrayLike) -> float:
    """Return the mean Clark distance, √Σ (d − p)² / (d + p)². Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    """
    return _mean("clark", y_true, y_pred)


def canberra(y_true: _ArrayLike, y_pred: _ArrayLike) -> float:
    """Return the mean Canberra distance, Σ |d − p| / (d + p). Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    """
    return _mean("canberra", y_true, y_pred)


def kl_divergence(y_true: _ArrayLike, y_pred: _ArrayLike) -> float:
    """Return the mean Kullback–Leibler divergence, Σ d ln(d / p). Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    """
    return _mean("kl_divergence", y_true, y_pred)


def cosine(y_true: _ArrayLike, y_pred: _ArrayLike) -> float:
    """Return the mean cosine of the angle between d and p. Higher is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    """
    return _mean("cosine", y_true, y_pred)


def intersection(y_true: _ArrayLike, y_pred: _ArrayLike) -> float:
    """Return the mean intersection, Σ min(d, p). Higher is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true distributions d and the predicted ones p, as shares, percentages or counts.
    """
    return _mean("intersection", y_true, y_pred)


def hamming_loss(y_true: _ArrayLike, y_pred: _ArrayLike) -> float:
    """Return the share of labels that are predicted wrongly. Lower is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true and the predicted label sets, as 0/1 or −1/+1.
    """
    return _mean("hamming_loss", y_true, y_pred)


def accuracy(y_true: _ArrayLike, y_pred: _ArrayLike) -> float:
    """Return the share of rows whose labels are all predicted rightly. Higher is better.

    Parameters
    ----------
    y_true, y_pred : arrays of shape (n_rows, n_labels)
        The true and the predicted label sets, as 0/1 or −1/+1.
    """
    return _mean("accuracy", y_true, y_pred)


def one_error(y_true: _ArrayLike, y_score: _ArrayLike) -> float:
    """Return how often the top label, the first on a tie, is not a true one. Lower is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, n_labels)
        The true label sets, as 0/1 or −1/+1. Rows with no true label are left out.
    y_score : array of shape (n_rows, n_labels)
        The scores. Tied ones all take the worst of their ranks.
    """
    return _mean_within_rows("one_error", y_true, y_score)


def coverage(y_true: _ArrayLike, y_score: _ArrayLike) -> float:
    """Return the mean of the worst rank of a true label, minus 1. Lower is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, n_labels)
        The true label sets, as 0/1 or −1/+1. Rows with no true label are left out.
    y_score : array of shape (n_rows, n_labels)
        The scores. Tied ones all take the worst of their ranks.
    """
    return _mean_within_rows("coverage", y_true, y_score)


def ranking_loss(y_true: _ArrayLike, y_score: _ArrayLike) -> float:
    """Return the share of (true, false) pairs in which the true one does not score higher. Lower is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, n_labels)
        The true label sets, as 0/1 or −1/+1. Rows with no true label are left out.
    y_score : array of shape (n_rows, n_labels)
        The scores. Tied ones all take the worst of their ranks.
    """
    return _mean("ranking_loss", y_true, y_score)


def average_precision(y_true: _ArrayLike, y_score: _ArrayLike) -> float:
    """Return the mean share of true labels among those ranked at or above a true one. Higher is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, n_labels)
        The true label sets, as 0/1 or −1/+1. Rows with no true label are left out.
    y_score : array of shape (n_rows, n_labels)
        The scores. Tied ones all take the worst of their ranks.
    """
    return _mean("average_precision", y_true, y_score)


def roc_auc(y_true: _ArrayLike, y_score: _ArrayLike) -> float:
    """Return the area under the ROC curve of one label. Higher is better.

    Parameters
    ----------
    y_true : array of shape (n_rows, 1)
        The true label, as 0/1 or −1/+1.
    y_score : array of shape (n_rows, 1)
        The scores.
    """
    true = _as_matrix(y_true, "y_true")
    if true.shape[1] != 1:
        raise ValueError(f"roc_auc takes one label, but y_true has {true.shape[1]}. Pass one column of each array.")
    return _mean("roc_auc", true, y_score)


def _mean_within_rows(name: str, y_true: _ArrayLike, y_score: _ArrayLike) -> float:
    """These two measures have no meaning across rows, and are 0 for any scores of one label."""
    true = _as_matrix(y_true, "y_true")
    if true.shape[1] > 1:
        return _mean(name, true, y_score)
    _mean("average_precision", true, y_score)  # checks both arrays
    _warn(f"With one label, {name} is 0 whatever the scores. Use roc_auc or average_precision.")
    return 0.0
