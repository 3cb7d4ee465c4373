"""k-medoids on the distances within a bounded sample."""

from collections.abc import Iterator

import numpy as np

from streamhash.runtime.budget import batches
from streamhash.runtime.scratch import Place, ScratchFile

_MAX_ROUNDS = 20
_STEPS = 1e6  # distances are rounded to this many steps of the largest, so that their last digits break no tie


class DistanceMatrix:
    """A symmetric matrix of n × n distances. Each tile is kept once, in memory or in a scratch file."""

    def __init__(self, n: int, in_memory: bool) -> None:
        self.n, self._file = n, None if in_memory else ScratchFile()
        self._tiles: list[tuple[slice, slice, np.ndarray | Place]] = []

    def add(self, rows: slice, columns: slice, tile: np.ndarray) -> None:
        """Set a tile and its mirror image. Several threads may do so at once."""
        self._tiles.append((rows, columns, tile if self._file is None else self._file.write(tile)))

    def _each_tile(self) -> Iterator[tuple[slice, slice, np.ndarray]]:
        for rows, columns, kept in self._tiles:
            tile = self._file.read(kept) if self._file and isinstance(kept, Place) else np.asarray(kept)
            yield rows, columns, tile
            if rows != columns:
                yield columns, rows, tile.T

    def rounded(self) -> np.ndarray:
        """Return the whole matrix as whole numbers of steps, which take half the memory."""
        largest = max(tile.max() for _, _, tile in self._each_tile()) or 1
        steps = np.empty((self.n, self.n), np.int32)
        for rows, columns, tile in self._each_tile():
            steps[rows, columns] = np.rint(tile / largest * _STEPS)
        return steps

    def columns(self, numbers: np.ndarray) -> np.ndarray:
        """Return some of the columns."""
        found = np.empty((self.n, len(numbers)))
        for rows, columns, tile in self._each_tile():
            inside = (columns.start <= numbers) & (numbers < columns.stop)
            found[rows, inside] = tile[:, numbers[inside] - columns.start]
        return found


def k_medoids(distances: DistanceMatrix, k: int, random: np.random.Generator) -> np.ndarray:
    """Return the medoids' numbers, from a k-means++ start and alternating updates. Copies of a bag share one."""
    steps = distances.rounded()
    medoids, slices = _spread_out(steps, k, random), list(batches(*steps.shape))
    for _ in range(_MAX_ROUNDS):
        clusters = np.concatenate([steps[medoids, batch].argmin(axis=0) for batch in slices])
        clusters[medoids] = np.arange(len(medoids))
        costs = [steps[batch].sum(axis=1, dtype=np.int64, where=clusters[batch, None] == clusters) for batch in slices]
        order = np.lexsort((np.concatenate(costs), clusters))
        updated = order[np.searchsorted(clusters[order], np.arange(len(medoids)))]
        if (updated == medoids).all():
            break
        medoids = updated
    return medoids


def _spread_out(steps: np.ndarray, k: int, random: np.random.Generator) -> np.ndarray:
    """Draw each medoid with a chance that grows as the squared distance from the nearest one so far."""
    chosen = [int(random.integers(len(steps)))]
    nearest = (steps[chosen[0]] / _STEPS) ** 2
    while len(chosen) < k and nearest.any():
        totals = np.cumsum(nearest)
        chosen.append(int(np.searchsorted(totals, random.random() * totals[-1], "right")))
        nearest = np.minimum(nearest, (steps[chosen[-1]] / _STEPS) ** 2)
        nearest[chosen[-1]] = 0
    return np.array(chosen)
