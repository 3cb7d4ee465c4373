"""Choose for each label how far to trust the instances' pooled scores, and how far those of the bag as a whole."""

import numpy as np

from streamhash.kernels.layers import sigmoid

_EVEN = np.array([0.5, 0.5])
_SHARED_PRECISION, _OWN_PRECISION = 25.0, 25.0  # of the priors: that all labels differ from even, and one from all
_NEWTON_STEPS = 8


def learn_mix(scores: np.ndarray, baseline: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return two factors for each label, from two networks' scores for held-out bags, of shape (bags, labels, 2).

    The mixed score is the `baseline` plus each network's difference from it, times its factor. That is a logistic
    regression. It is fitted to all labels together, and then to each with those factors as its prior.
    """
    differences, n_labels = scores - baseline[:, None], len(baseline)
    weights = weights / weights.mean() if len(weights) else weights

    def derivatives(factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chances = sigmoid(baseline + np.einsum("blk,lk->bl", differences, factors))
        slopes = np.einsum("b,bl,blk->lk", weights, chances - labels, differences)
        return slopes, np.einsum("b,bl,blj,blk->ljk", weights, chances * (1 - chances), differences, differences)

    shared = _EVEN
    for _ in range(_NEWTON_STEPS):
        slopes, curvatures = (part.sum(axis=0) for part in derivatives(np.tile(shared, (n_labels, 1))))
        shared = _step(shared, _EVEN, _SHARED_PRECISION, slopes, curvatures)
    factors = np.tile(shared, (n_labels, 1))
    for _ in range(_NEWTON_STEPS):
        factors = _step(factors, shared, _OWN_PRECISION, *derivatives(factors))
    return factors


def _step(
    factors: np.ndarray, prior: np.ndarray, precision: float, slopes: np.ndarray, curvatures: np.ndarray
) -> np.ndarray:
    """Take a short step of Newton's method. No factor becomes negative, so a higher score never lowers a bag's."""
    gradients = slopes + precision * (factors - prior)
    steps = np.linalg.solve(curvatures + precision * np.eye(2), gradients[..., None])[..., 0]
    return np.maximum(factors - np.clip(steps, -0.25, 0.25), 0)


def mixed(scores: np.ndarray, baseline: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the probabilities for scores of the shape (bags, labels, 2)."""
    differences = scores - baseline[:, None]
    return sigmoid(baseline + differences[..., 0] * factors[:, 0] + differences[..., 1] * factors[:, 1])
