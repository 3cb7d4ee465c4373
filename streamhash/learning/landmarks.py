"""Describe a row by its Gaussian-kernel similarity to a few landmark rows (the Nyström method)."""

from functools import cached_property
from typing import Any

import numpy as np

from streamhash.arrays.types import is_sparse
from streamhash.arrays.values import CSR_PARTS, as_dense
from streamhash.runtime.budget import batches
from streamhash.runtime.threads import in_threads


def column_statistics(rows: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and variance."""
    if not is_sparse(rows):
        return rows.mean(axis=0, dtype=np.float64), (rows - rows[0]).var(axis=0, dtype=np.float64)
    rows = rows.astype(np.float64)
    squares = rows.multiply(rows).mean(axis=0)
    mean = rows.mean(axis=0)
    variances = squares - mean**2
    return mean, np.where(variances > 1e-12 * squares, variances, 0)


def _squared_lengths(rows: Any) -> np.ndarray:
    return rows.multiply(rows).sum(axis=1) if is_sparse(rows) else np.einsum("ij,ij->i", rows, rows)


class Landmarks:
    """The kernel is exp(−d²), where d is the distance between rows whose columns are multiplied by `scale`."""

    def __init__(self, points: Any, origin: np.ndarray, scale: np.ndarray) -> None:
        self.points, self.scale = points, scale
        self.origin = np.zeros(len(origin)) if is_sparse(points) else origin  # near the rows, for precision

    def __reduce__(self) -> tuple[Any, ...]:
        return Landmarks, (self.points, self.origin, self.scale)

    def __len__(self) -> int:
        return self.points.shape[0]

    def _placed(self, rows: Any) -> Any:
        return rows.multiply(self.scale).tocsr() if is_sparse(rows) else (rows - self.origin) * self.scale

    @cached_property
    def _targets(self) -> tuple[Any, np.ndarray]:
        placed = self._placed(self.points)
        return placed.T.tocsr() if is_sparse(placed) else np.ascontiguousarray(placed.T), _squared_lengths(placed)

    def squared_distances(self, rows: Any) -> np.ndarray:
        (columns, lengths), placed = self._targets, self._placed(rows)
        distances, own = as_dense(placed @ columns), _squared_lengths(placed)
        if is_sparse(placed) and self.origin.any():  # the rows stay sparse, so the origin comes off afterwards
            shift = self.origin * self.scale
            distances -= shift @ columns
            own += shift @ shift - 2 * (placed @ shift)
        distances *= -2
        distances += own[:, None]
        distances += lengths
        return np.maximum(distances, 0, out=distances)

    def __call__(self, rows: Any) -> np.ndarray:
        distances = self.squared_distances(rows)
        return np.exp(np.negative(distances, out=distances), out=distances)

    def centred_on(self, rows: Any) -> "Landmarks":
        """A round of k-means: each landmark moves to the mean of the rows nearest to it, and so stands for more."""
        from scipy import sparse

        def nearest(run: slice) -> np.ndarray:
            distances = self.squared_distances(rows[run])  # below, rounding breaks no tie
            return (distances <= distances.min(axis=1, keepdims=True) + 1e-9).argmax(axis=1)

        found = np.concatenate(in_threads(nearest, list(batches(rows.shape[0], len(self)))))
        _, owners, sizes = np.unique(found, return_inverse=True, return_counts=True)
        members = sparse.csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))))
        return Landmarks(sparse.diags_array(1 / sizes).tocsr() @ (members @ rows), self.origin, self.scale)

    def arrays(self) -> dict[str, np.ndarray]:
        sparse = is_sparse(self.points)
        points = (
            {f"landmark_{part}": getattr(self.points, part) for part in CSR_PARTS}
            if sparse
            else {"landmarks": self.points}
        )
        return points | {"origin": self.origin, "scale": self.scale}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Landmarks":
        points = arrays.get("landmarks")
        if points is None:
            from scipy import sparse

            data, indices, indptr = (arrays[f"landmark_{part}"].copy() for part in CSR_PARTS)
            points = sparse.csr_array((data, indices, indptr), (len(indptr) - 1, len(arrays["scale"])))
        return cls(points, arrays["origin"], arrays["scale"])
