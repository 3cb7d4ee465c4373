"""Learn the hash function of BC-LDL (Wang and Geng, IJCAI 2018)."""

from functools import partial
from typing import Any

import numpy as np

from streamhash.arrays.types import is_sparse
from streamhash.arrays.values import csr_parts, require_finite
from streamhash.hashing.linear import LinearHash, oriented
from streamhash.kernels.jit import frozen
from streamhash.kernels.sums import signed_sum_dense, signed_sum_sparse, weighted_sums
from streamhash.runtime.passes import Rows

_ROUNDING = 1e-12  # a share of a length that is put down to rounding


def passes(n_bits: int) -> int:
    return n_bits + 1


def learn(rows: Rows, n_bits: int) -> LinearHash:
    """Each bit is the direction that best explains what the earlier bits left of the label similarity.

    In the paper's symbols `correlation` is M = X̄ᵀD̄, `residual` is G, `direction` is w, and the signed sum
    is v = X̄ᵀA. X̄ is the centred features with a column of ones. The similarity S = D̄D̄ᵀ is never formed.
    """
    centre, mean_labels = (total / rows.n for total in rows.reduce(_totals, ["features", "labels"]))
    correlation = rows.reduce(partial(_correlation, centre, mean_labels), ["features", "labels"])
    directions = np.zeros((len(centre) + 1, n_bits))
    if correlation.any():
        residual = _LowRank(len(directions), len(correlation) + n_bits, unit=np.abs(correlation).max())
        for column in correlation:
            residual.add_outer(column, n_bits)
        for bit in range(n_bits):
            directions[:, bit] = direction = residual.top_eigenvector()
            if bit + 1 < n_bits:
                residual.add_outer(rows.reduce(partial(_signed_sum, centre, direction), ["features"]), -1)
    return LinearHash(centre, directions[:-1], -directions[-1])


def _weighted_sums(features: Any, centre: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if is_sparse(features):
        return (features.T @ weights).T - np.outer(weights.sum(axis=0), centre)
    return weighted_sums(frozen(features), frozen(centre), weights)


def _totals(features: Any, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (total,) = _weighted_sums(features, np.zeros(features.shape[1]), np.ones((len(labels), 1)))
    if not np.isfinite(total).all():
        require_finite(features)
        raise ValueError(f"The sum of features column {np.isfinite(total).argmin()} overflows. Scale it down.")
    return total, np.ascontiguousarray(labels.T).sum(axis=1)  # this way round, NumPy sums pairwise


def _correlation(centre: np.ndarray, mean_labels: np.ndarray, features: Any, labels: np.ndarray) -> np.ndarray:
    deviations = labels - mean_labels
    lengths = np.sqrt(np.einsum("ij,ij->i", deviations, deviations))
    deviations /= np.where(lengths > _ROUNDING, lengths, np.inf)[:, None]
    return np.column_stack([_weighted_sums(features, centre, deviations), deviations.sum(axis=0)])


def _signed_sum(centre: np.ndarray, direction: np.ndarray, features: Any) -> np.ndarray:
    if is_sparse(features):
        return signed_sum_sparse(*csr_parts(features), frozen(centre), frozen(direction))
    return signed_sum_dense(frozen(features), frozen(centre), frozen(direction))


class _LowRank:
    """A sum of weighted outer products, held in an orthonormal basis of their vectors."""

    def __init__(self, size: int, most_vectors: int, unit: float) -> None:
        most = min(size, most_vectors)
        self._basis, self._matrix = np.zeros((most, size)), np.zeros((most, most))
        self._rank, self._unit = 0, unit

    def add_outer(self, vector: np.ndarray, weight: float) -> None:
        rest = vector = vector / self._unit  # so that squares neither overflow nor vanish
        basis = self._basis[: self._rank]
        for _ in range(2):  # the second round removes what rounding left of the first
            rest = rest - (basis @ rest) @ basis
        length = np.linalg.norm(rest)
        if self._rank < len(self._basis) and length > 100 * _ROUNDING * np.maximum(1, np.linalg.norm(vector)):
            self._basis[self._rank] = rest / length
            self._rank += 1
        coordinates = self._basis[: self._rank] @ vector
        self._matrix[: self._rank, : self._rank] += weight * np.outer(coordinates, coordinates)

    def top_eigenvector(self) -> np.ndarray:
        """The unit eigenvector of the largest eigenvalue."""
        from scipy.linalg import eigh

        rank = self._rank
        _, top = eigh(self._matrix[:rank, :rank], subset_by_index=[rank - 1] * 2, driver="evx", check_finite=False)
        return oriented((top[:, 0] @ self._basis[:rank])[:, None])[:, 0]
