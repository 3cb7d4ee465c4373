"""Make a network's predictions as sure as its held-out rows bear out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamhash.kernels.layers import affine
from streamhash.learning.network.losses import Loss

_SHARPNESSES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.2, 1.35, 1.5, 2.0)
_SHRINKAGES = (1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1)  # never 0, so that no label is ever ruled out


class Calibration(NamedTuple):
    """How scores become predictions.

    Attributes
    ----------
    sharpness
        The factor on the scores' differences from those of the mean labels: one over the temperature.
    shrinkage
        The share of the mean labels in the prediction.
    """

    sharpness: float = 1.0
    shrinkage: float = _SHRINKAGES[0]

    def predictor(self, loss: Loss, mean_labels: np.ndarray, n_networks: int = 1) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function from the summed scores of some networks to predictions."""
        factor = self.sharpness / n_networks
        offsets, least = (1 - self.sharpness) * loss.scores_of(mean_labels), self.shrinkage * mean_labels
        return lambda scores: affine(loss.predict(affine(scores, factor, offsets)), 1 - self.shrinkage, least)


def calibrate(
    loss: Loss, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, mean_labels: np.ndarray
) -> tuple[Calibration, float]:
    """Return the calibration with the least loss on held-out rows, and that loss."""

    def loss_of(calibration: Calibration) -> float:
        return loss.mean(labels, calibration.predictor(loss, mean_labels)(scores), weights)

    best = min((Calibration(sharpness) for sharpness in _SHARPNESSES), key=loss_of)
    best = min((best._replace(shrinkage=shrinkage) for shrinkage in _SHRINKAGES), key=loss_of)
    return best, loss_of(best)
