"""Ridge regression from sums that one pass gathers, with its strength chosen from those sums alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamhash.arrays.blocks import Matrix, is_sparse
from streamhash.arrays.readers import Reader, View
from streamhash.runtime.budget import batches
from streamhash.runtime.threads import single_blas

_STRENGTHS = np.logspace(-10, 2, 49)  # as shares of the largest eigenvalue
_MIN_FREEDOM = 0.1  # nearer to a perfect fit, the cross-validation error is 0 / 0 and worthless
_MIN_GAIN = 2  # in rows' worth of the mean's error. On pure noise, about 1 fit in 30 gains more.


@dataclass(frozen=True)
class Moments:
    """The count, the mean and the scatter matrix of rows whose columns are the inputs and then the targets.

    The scatter matrix is the sum of the centred rows' outer products. The moments of two sets of rows add up.
    """

    n: int
    mean: np.ndarray
    scatter: np.ndarray

    def __add__(self, other: "Moments") -> "Moments":
        n, shift = self.n + other.n, other.mean - self.mean
        scatter = np.outer(shift, shift * (self.n * other.n / n))
        scatter += self.scatter
        scatter += other.scatter
        return Moments(n, self.mean + shift * (other.n / n), scatter)


def moments_of_batches(columns: Iterable[Sequence[np.ndarray]]) -> Moments:
    """Return the moments of dense rows that come a batch at a time, each as arrays that stand side by side."""
    each = map(_dense_moments, columns)
    n, mean, scatter = next(each)
    for count, own_mean, own_scatter in each:  # as `Moments` add up, but in place
        shift, share = own_mean - mean, count / (n + count)
        scatter += own_scatter
        scatter += np.outer(shift, shift * (n * share), out=own_scatter)
        n, mean = n + count, mean + shift * share
        del own_scatter  # or it would stay alive while the next is made
    return Moments(n, mean, scatter)


def _dense_moments(columns: Sequence[np.ndarray]) -> tuple[int, np.ndarray, np.ndarray]:
    rows = np.concatenate(columns, axis=1, dtype=np.float64)
    origin = rows[0].copy()  # so that a constant column gives exact zeros
    rows -= origin
    mean = np.ones(len(rows)) @ rows / len(rows)
    rows -= mean
    return len(rows), origin + mean, rows.T @ rows


def moments(inputs: Matrix, targets: np.ndarray) -> Moments:
    """Return the moments of a block of inputs and targets."""
    if isinstance(inputs, np.ndarray):
        slices = batches(len(inputs), inputs.shape[1] + targets.shape[1])
        return moments_of_batches((inputs[batch], targets[batch]) for batch in slices)
    rows, n = inputs.astype(np.float64), len(targets)
    mean, centred = rows.sum(axis=0) / n, targets - targets.mean(axis=0)
    square, cross = (rows.T @ rows).toarray(), rows.T @ centred
    varying = square.diagonal() - n * mean**2 > 1e-12 * square.diagonal()
    square -= np.outer(n * mean, mean)
    square[~varying] = square[:, ~varying] = cross[~varying] = 0
    scatter = np.block([[square, cross], [cross.T, centred.T @ centred]])
    return Moments(n, np.concatenate([mean, targets.mean(axis=0)]), scatter)


def inverse_deviations(variances: np.ndarray) -> np.ndarray:
    """Return the factor that standardises each column. A constant column gets 0."""
    return 1 / np.sqrt(np.where(variances > 0, variances, np.inf))


def regression_bytes(n_inputs: int, n_targets: int, penalised: bool = False) -> int:
    """Return the memory that merging moments and then solving takes, with or without a matrix as the penalty."""
    return 8 * (3 * (n_inputs + n_targets) ** 2 + (5 if penalised else 2) * n_inputs**2)


class Ridge:
    """The solutions for every strength, from one eigendecomposition of the moments of inputs and `n_targets` targets.

    The penalty is on the squared weights times `scale`, or is the quadratic form of `penalty`, which is overwritten.
    Cross-validation leaves a row out together with its copies, for which it needs the number of rows that are none.
    """

    def __init__(
        self, sums: Moments, n_targets: int, scale: Any = None, penalty: Any = None, n_distinct: float | None = None
    ) -> None:
        width = len(sums.mean) - n_targets
        self.n, self.centre, self.intercept = sums.n, sums.mean[:width], sums.mean[width:]
        self._values, self._basis = _eigenbasis(sums.scatter[:width, :width], scale, penalty)
        self._cross = self._basis.T @ sums.scatter[:width, width:]

        total, n_distinct = np.trace(sums.scatter[width:, width:]), n_distinct or self.n
        strengths = _STRENGTHS * self._values.max(initial=1e-300)
        shares = self._values / (self._values + strengths[:, None])
        residuals = total - (shares * (2 - shares)) @ ((self._cross**2).sum(axis=1) / self._values)
        freedom = 1 - (1 + shares.sum(axis=1)) / n_distinct
        errors = np.maximum(residuals, 0) / np.maximum(freedom, _MIN_FREEDOM) ** 2
        errors[freedom <= _MIN_FREEDOM] = np.inf
        best = len(errors) - 1 - int(errors[::-1].argmin())  # the strongest wins a tie

        # The strength with the least generalised cross-validation error, and that error.
        self.strength, self.error = float(strengths[best]), float(errors[best] / self.n)
        gain = total - self.n * self.error * (1 - 1 / n_distinct) ** 2 if np.isfinite(self.error) else 0
        # Whether that error is clearly less than the error of predicting the mean.
        self.beats_mean = bool(total > 1e-24 * self.n and gain * n_distinct > _MIN_GAIN * total)

    def weights(self, strength: float) -> np.ndarray:
        """Return the weights for a strength. A prediction is (inputs − centre) @ weights + intercept."""
        return self._basis @ (self._cross / (self._values + strength)[:, None])

    def without(self, inputs: Reader, targets: Reader, strengths: Sequence[float]) -> list[np.ndarray]:
        """Return the weights for each strength, had these rows been left out."""
        from scipy.linalg import cho_solve

        square, cross = np.diag(self._values), self._cross.copy()
        input_sums, target_sums = np.zeros(len(square)), np.zeros(len(self.intercept))
        for batch in batches(targets.shape[0], max(len(self.centre), len(self.intercept))):
            rotated = centred_product(inputs.read(batch.start, batch.stop), self.centre, self._basis)
            deviations = targets.read(batch.start, batch.stop) - self.intercept
            square -= rotated.T @ rotated
            cross -= rotated.T @ deviations
            input_sums += rotated.sum(axis=0)
            target_sums += deviations.sum(axis=0)
        shift = input_sums / (self.n - targets.shape[0])  # the mean moves as well
        square -= np.outer(shift, input_sums)
        cross -= np.outer(shift, target_sums)
        diagonal = square.diagonal().copy()

        def solve(strength: float) -> np.ndarray:
            np.fill_diagonal(square, diagonal + strength)
            try:
                return self._basis @ cho_solve((np.linalg.cholesky(square).T, False), cross, check_finite=False)
            except np.linalg.LinAlgError:  # these rows had all of a direction's variance, and rounding left less than 0
                values, vectors = np.linalg.eigh(square)
                return self._basis @ (vectors @ (vectors.T @ cross / np.maximum(values, strength)[:, None]))

        return [solve(strength) for strength in strengths]


def _eigenbasis(
    scatter: np.ndarray, scale: np.ndarray | None, penalty: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues that are not lost in rounding, and the map from the inputs to their eigenvectors."""
    from scipy.linalg import eigh

    scale = np.ones(len(scatter)) if scale is None else scale
    scaled = np.multiply(scatter, scale, order="F")  # LAPACK works in place on this order
    scaled *= scale[:, None]
    with single_blas():
        values, vectors = eigh(scaled, None if penalty is None else penalty.T, overwrite_a=True, overwrite_b=True)
    first_kept = np.searchsorted(values, 1e-13 * values[-1], "right") if values[-1] > 0 else len(values)
    return values[first_kept:], np.multiply(vectors[:, first_kept:], scale[:, None], order="C")


def centred_product(rows: Matrix, centre: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (rows − centre) @ weights, with no dense or centred copy of all rows."""
    if is_sparse(rows):
        products = rows @ weights
        products -= centre @ weights
        return products
    products = np.empty((len(rows), weights.shape[1]))
    for batch in batches(*rows.shape):
        np.matmul(rows[batch] - centre, weights, out=products[batch])
    return products


class Product(View):
    """(rows − centre) @ weights, which is computed as it is read."""

    def __init__(self, rows: Reader, centre: np.ndarray, weights: np.ndarray) -> None:
        super().__init__(rows, (rows.shape[0], weights.shape[1]))
        self.dtype, self.sparse = np.dtype(np.float64), False
        self._centre, self._weights = centre, weights

    @property
    def values_per_row(self) -> float:
        return max(self.inner.values_per_row, self.shape[1])

    def read(self, start: int, stop: int) -> np.ndarray:
        return centred_product(self.inner.read(start, stop), self._centre, self._weights)

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        return centred_product(self.inner.read_rows(rows), self._centre, self._weights)
