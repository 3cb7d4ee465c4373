"""Ridge regression from sums that one pass gathers, with its strength chosen from those sums alone."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.types import is_sparse
from streamhash.runtime.budget import batches

_STRENGTHS = np.logspace(-10, 2, 49)  # as shares of the largest eigenvalue


class Moments(NamedTuple):
    """Of rows that hold the inputs and then the targets."""

    n: int
    mean: np.ndarray
    scatter: np.ndarray  # the sum of the centred rows' outer products

    def merged(self, other: "Moments") -> "Moments":
        n, shift = self.n + other.n, other.mean - self.mean
        scatter = np.outer(shift, shift * (self.n * other.n / n))
        scatter += self.scatter
        scatter += other.scatter
        return Moments(n, self.mean + shift * (other.n / n), scatter)


def _dense_moments(inputs: np.ndarray, targets: np.ndarray) -> Moments:
    rows = np.concatenate([inputs, targets], axis=1, dtype=np.float64)
    origin = rows[0].copy()  # so that a constant column gives exact zeros
    rows -= origin
    mean = rows.mean(axis=0)
    rows -= mean
    return Moments(len(rows), origin + mean, rows.T @ rows)


def moments(inputs: Any, targets: np.ndarray) -> Moments:
    if not is_sparse(inputs):
        runs = batches(len(inputs), inputs.shape[1] + targets.shape[1])
        return reduce(Moments.merged, (_dense_moments(inputs[run], targets[run]) for run in runs))
    inputs, n = inputs.astype(np.float64), len(targets)
    mean, centred = inputs.sum(axis=0) / n, targets - targets.mean(axis=0)
    square, cross = (inputs.T @ inputs).toarray(), inputs.T @ centred
    varying = square.diagonal() - n * mean**2 > 1e-12 * square.diagonal()
    square -= np.outer(n * mean, mean)
    square[~varying] = square[:, ~varying] = cross[~varying] = 0
    scatter = np.block([[square, cross], [cross.T, centred.T @ centred]])
    return Moments(n, np.concatenate([mean, targets.mean(axis=0)]), scatter)


def mapped_moments(function: Callable[[Any], np.ndarray], width: int, rows: Any, targets: np.ndarray) -> Moments:
    """The moments of `function(rows)`, which is never held whole."""
    runs = batches(len(targets), width)
    return reduce(Moments.merged, (moments(function(rows[run]), targets[run]) for run in runs))


def inverse_deviations(variances: np.ndarray) -> np.ndarray:
    """What standardises each column. A constant one gets 0."""
    return 1 / np.sqrt(np.where(variances > 0, variances, np.inf))


class Ridge:
    """Solutions for every strength, from one eigendecomposition.

    The penalty is on the squared weights of the inputs times `scale`, or else is the quadratic form `penalty`.
    """

    def __init__(
        self, sums: Moments, n_targets: int, scale: np.ndarray | None = None, penalty: np.ndarray | None = None
    ) -> None:
        from scipy.linalg import eigh

        width = len(sums.mean) - n_targets
        scale = np.ones(width) if scale is None else scale
        values, vectors = eigh(sums.scatter[:width, :width] * scale * scale[:, None], penalty, overwrite_a=True)
        kept = values > 1e-13 * values[-1]
        self.n, self.centre, self.intercept = sums.n, sums.mean[:width], sums.mean[width:]
        self._values, self._basis = values[kept], vectors[:, kept] * scale[:, None]
        self._cross = self._basis.T @ sums.scatter[:width, width:]
        self.strength, self.error = self._cross_validate(np.trace(sums.scatter[width:, width:]))

    def _cross_validate(self, total: float) -> tuple[float, float]:
        """The strength with the least generalised cross-validation error, and that error."""
        strengths = _STRENGTHS * self._values.max(initial=1e-300)
        shares = self._values / (self._values + strengths[:, None])
        residuals = total - (shares * (2 - shares)) @ ((self._cross**2).sum(axis=1) / self._values)
        freedom = 1 - (1 + shares.sum(axis=1)) / self.n
        # Near a perfect fit the estimate is 0 / 0, and worthless.
        errors = np.where(freedom > 0.1, np.maximum(residuals, 0) / np.maximum(freedom, 0.1) ** 2, np.inf)
        best = len(errors) - 1 - int(errors[::-1].argmin())
        return float(strengths[best]), float(errors[best] / self.n)

    def weights(self, strength: float) -> np.ndarray:
        """A prediction is (inputs − centre) @ weights + intercept."""
        return self._basis @ (self._cross / (self._values + strength)[:, None])

    def without(self, inputs: Any, targets: np.ndarray, strengths: list[float]) -> list[np.ndarray]:
        """The weights for each strength, had these rows been left out."""
        from scipy.linalg import cho_solve

        rotated = centred_product(inputs, self.centre, self._basis)
        deviations = targets - self.intercept
        total, rest = rotated.sum(axis=0), self.n - len(targets)
        square = np.diag(self._values) - rotated.T @ rotated - np.outer(total / rest, total)
        cross = self._cross - rotated.T @ deviations - np.outer(total / rest, deviations.sum(axis=0))
        factors = (np.linalg.cholesky(square + strength * np.eye(len(square))) for strength in strengths)
        return [self._basis @ cho_solve((factor.T, False), cross, check_finite=False) for factor in factors]


def centred_product(rows: Any, centre: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if is_sparse(rows):
        return rows @ weights - centre @ weights
    return np.concatenate([(rows[run] - centre) @ weights for run in batches(*rows.shape)])
