"""Describe a row by its Gaussian-kernel similarity to a few landmark rows (the Nyström method)."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from streamhash.arrays.blocks import CSR_PARTS, Arrays, Matrix, as_dense, csr_of, is_sparse
from streamhash.arrays.readers import Reader
from streamhash.learning.regression import Moments, Ridge, moments_of_batches
from streamhash.runtime.blocks import batches_of, for_batches, read_batches
from streamhash.runtime.budget import batches

_JITTER = 1e-6  # lets landmarks repeat
COPIES_OF_POINTS = 3  # the points, their scaled transpose, and the points that take their place


def column_statistics(rows: Reader) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and variance."""
    n, sums, squares = rows.shape[0], np.zeros(rows.shape[1]), np.zeros(rows.shape[1])
    if rows.sparse:
        for batch in read_batches(rows):
            values = batch.astype(np.float64)
            sums += values.sum(axis=0)
            squares += (values * values).sum(axis=0)
        sums /= n
        squares /= n
        variances = squares - sums**2
        variances[variances <= 1e-12 * squares] = 0
        return sums, variances

    first, shifted_sums = rows.read(0, 1), np.zeros(rows.shape[1])
    for batch in read_batches(rows):
        sums += batch.sum(axis=0, dtype=np.float64)
        shifted = (batch - first).astype(np.float64, copy=False)  # a constant column gives exact zeros
        shifted_sums += shifted.sum(axis=0)
        squares += np.einsum("ij,ij->j", shifted, shifted)
    return sums / n, np.maximum(squares / n - (shifted_sums / n) ** 2, 0)


def _squared_lengths(rows: Matrix) -> np.ndarray:
    return (rows * rows).sum(axis=1) if is_sparse(rows) else np.einsum("ij,ij->i", rows, rows)


class Landmarks:
    """The kernel exp(−d²) against some points, where d is the distance after the columns are multiplied by `scale`.

    Distances are worked out from an `origin` near the rows, which keeps their precision. Sparse points have none.
    """

    def __init__(self, points: Matrix, origin: np.ndarray, scale: np.ndarray) -> None:
        self.points, self.scale = points, scale
        self.origin = np.zeros(len(origin)) if is_sparse(points) else origin

    def __reduce__(self) -> tuple[type, tuple[Matrix, np.ndarray, np.ndarray]]:
        return Landmarks, (self.points, self.origin, self.scale)

    def __len__(self) -> int:
        return self.points.shape[0]

    def _placed(self, rows: Matrix) -> Matrix:
        if not isinstance(rows, np.ndarray):
            return type(rows)((rows.data * self.scale[rows.indices], rows.indices, rows.indptr), rows.shape)
        placed = rows - self.origin
        placed *= self.scale
        return placed

    @cached_property
    def _targets(self) -> tuple[Matrix, np.ndarray]:
        """The placed points as columns, and their squared lengths."""
        if not isinstance(self.points, np.ndarray):
            placed = self._placed(self.points)
            lengths = _squared_lengths(placed)
            return type(self.points)(placed.T), lengths
        columns = np.subtract(self.points.T, self.origin[:, None], order="C")
        columns *= self.scale[:, None]
        return columns, np.einsum("ij,ij->j", columns, columns)

    def batches(self, rows: Matrix) -> Iterator[slice]:
        """Cut rows into batches whose distances to the points stay small."""
        return batches(rows.shape[0], len(self) if is_sparse(rows) else max(len(self), rows.shape[1]))

    def squared_distances(self, rows: Matrix) -> np.ndarray:
        """Return d² for each row and point."""
        (columns, lengths), placed = self._targets, self._placed(rows)
        distances, own = as_dense(placed @ columns), _squared_lengths(placed)
        if is_sparse(placed) and not is_sparse(columns):  # the rows stay sparse, so the origin comes off afterwards
            shift = self.origin * self.scale
            distances -= shift @ columns
            own += shift @ shift - 2 * (placed @ shift)
        distances *= -2
        distances += own[:, None]
        distances += lengths
        return np.maximum(distances, 0, out=distances)

    def __call__(self, rows: Matrix) -> np.ndarray:
        """Return the similarity of each row to each point."""
        distances = self.squared_distances(rows)
        return np.exp(np.negative(distances, out=distances), out=distances)

    def moments(self, rows: Matrix, targets: np.ndarray) -> Moments:
        """Return the moments of the rows' similarities and their targets."""
        return moments_of_batches((self(rows[batch]), targets[batch]) for batch in self.batches(rows))

    def ridge(self, sums: Moments, n_distinct: float | None = None) -> Ridge:
        """Return the kernel ridge regression that such moments give."""
        penalty = np.empty((len(self), len(self)))
        for batch in self.batches(self.points):
            penalty[batch] = self(self.points[batch])
        np.fill_diagonal(penalty, penalty.diagonal() + _JITTER)
        return Ridge(sums, len(sums.mean) - len(self), penalty=penalty, n_distinct=n_distinct)

    def centred_on(self, rows: Reader) -> "Landmarks":
        """Make a round of k-means: each point moves to the mean of the rows nearest to it, and so stands for more."""

        def nearest(batch: slice) -> np.ndarray:
            distances = self.squared_distances(rows.read(batch.start, batch.stop))
            return (distances <= distances.min(axis=1, keepdims=True) + 1e-9).argmax(axis=1)  # rounding breaks no tie

        found = np.concatenate(for_batches(nearest, batches_of(rows, len(self))))
        return Landmarks(_cluster_means(rows, np.unique(found, return_inverse=True)[1]), self.origin, self.scale)

    def arrays(self) -> Arrays:
        if is_sparse(self.points):
            points = {f"landmark_{part}": getattr(self.points, part) for part in CSR_PARTS}
        else:
            points = {"landmarks": self.points}
        return points | {"origin": self.origin, "scale": self.scale}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Landmarks":
        points = arrays.get("landmarks")
        if points is None:
            data, indices, indptr = (arrays[f"landmark_{part}"].copy() for part in CSR_PARTS)
            points = csr_of(data, indices, indptr, len(arrays["scale"]))
        return cls(points, arrays["origin"], arrays["scale"])


def _cluster_means(rows: Reader, clusters: np.ndarray) -> Matrix:
    """Return the mean of the rows of each cluster. The clusters are numbered from 0, with no gaps."""
    from scipy import sparse

    sizes = np.bincount(clusters)
    shape = len(sizes), rows.shape[1]
    means = sparse.csr_array(shape) if rows.sparse else np.zeros(shape)
    for batch in batches_of(rows):
        block, owners = rows.read(batch.start, batch.stop), clusters[batch]
        shares, places = 1 / sizes[owners], np.arange(len(owners))
        if rows.sparse:
            means += sparse.csr_array((shares, (owners, places)), (len(sizes), len(owners))) @ sparse.csr_array(block)
        else:
            present, among_present = np.unique(owners, return_inverse=True)
            means[present] += sparse.csr_array((shares, (among_present, places))) @ block
    return means
