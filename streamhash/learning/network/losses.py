"""What a network's scores mean, and how its predictions are judged.

For both losses, the gradient with respect to the scores is the prediction less the labels.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamhash.kernels.layers import sigmoid, softmax

_LEAST = 1e-12  # a probability counts as at least this, so that one row cannot make a loss infinite


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, _LEAST))


def _kl_divergence(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", labels, _log(labels) - _log(predictions))


def _cross_entropy(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return -_log(np.where(labels > 0.5, predictions, 1 - predictions)).mean(axis=1)


def _log_odds(chances: np.ndarray) -> np.ndarray:
    return _log(chances) - _log(1 - chances)


class Loss(NamedTuple):
    """A loss, with the output layer that belongs to it.

    Attributes
    ----------
    name
        What a store calls it.
    predict
        Turns scores into predictions.
    scores_of
        Turns a prediction back into scores.
    per_row
        Takes the labels and the predictions, and returns the loss of each row.
    """

    name: str
    predict: Callable[[np.ndarray], np.ndarray]
    scores_of: Callable[[np.ndarray], np.ndarray]
    per_row: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def __reduce__(self) -> tuple[Callable[[str], "Loss"], tuple[str]]:
        return loss_named, (self.name,)  # a pickled kernel would be compiled again

    def mean(self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> float:
        """Return the weighted mean of the rows' losses."""
        return float((self.per_row(labels, predictions) * weights).sum() / weights.sum())


KL_DIVERGENCE = Loss("kl_divergence", softmax, _log, _kl_divergence)  # for distributions and classes
CROSS_ENTROPY = Loss("cross_entropy", sigmoid, _log_odds, _cross_entropy)  # for label sets, as a mean over labels


def loss_named(name: str) -> Loss:
    """Return the loss that a store names."""
    return {loss.name: loss for loss in (KL_DIVERGENCE, CROSS_ENTROPY)}[name]
