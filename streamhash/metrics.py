"""Measures of predictions. Each is a mean over rows, and takes any kind of array, lazy ones included."""

from typing import Any

from streamhash.measures import mean_of as _mean

__all__ = [
    "average_precision", "canberra", "chebyshev", "clark", "cosine", "coverage", "hamming_loss", "intersection",
    "kl_divergence", "one_error", "ranking_loss",
]  # fmt: skip


def chebyshev(y_true: Any, y_pred: Any) -> float:
    """The largest difference in a row. Lower is better."""
    return _mean("chebyshev", y_true, y_pred)


def clark(y_true: Any, y_pred: Any) -> float:
    """√Σ (d − p)² / (d + p)². Lower is better."""
    return _mean("clark", y_true, y_pred)


def canberra(y_true: Any, y_pred: Any) -> float:
    """Σ |d − p| / (d + p). Lower is better."""
    return _mean("canberra", y_true, y_pred)


def kl_divergence(y_true: Any, y_pred: Any) -> float:
    """Σ d ln(d / p). Lower is better."""
    return _mean("kl_divergence", y_true, y_pred)


def cosine(y_true: Any, y_pred: Any) -> float:
    """The cosine of the angle between the rows. Higher is better."""
    return _mean("cosine", y_true, y_pred)


def intersection(y_true: Any, y_pred: Any) -> float:
    """Σ min(d, p). Higher is better."""
    return _mean("intersection", y_true, y_pred)


def hamming_loss(y_true: Any, y_pred: Any) -> float:
    """The share of labels predicted wrongly. Lower is better."""
    return _mean("hamming_loss", y_true, y_pred)


def one_error(y_true: Any, y_score: Any) -> float:
    """How often the top label, the first on a tie, is not a true one. Lower is better."""
    return _mean("one_error", y_true, y_score)


def coverage(y_true: Any, y_score: Any) -> float:
    """The worst rank of a true label, minus 1. Tied scores take the worst of their ranks. Lower is better."""
    return _mean("coverage", y_true, y_score)


def ranking_loss(y_true: Any, y_score: Any) -> float:
    """The share of (true, false) pairs of labels in which the true one does not score higher. Lower is better."""
    return _mean("ranking_loss", y_true, y_score)


def average_precision(y_true: Any, y_score: Any) -> float:
    """For each true label, the share of true ones among those ranked at or above it. Higher is better."""
    return _mean("average_precision", y_true, y_score)
