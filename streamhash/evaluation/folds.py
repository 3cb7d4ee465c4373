"""The rows of a cross-validation fold, as a view that needs no list of all rows."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import offsets_of, overlaps
from streamhash.arrays.readers import Reader, View
from streamhash.arrays.types import Block

_SHUFFLED_ROWS = 1 << 22  # each stretch of this many rows is shuffled on its own


class Fold(NamedTuple):
    """The training rows or the test rows of one fold. Up to one stretch, they are those of a shuffled `KFold`."""

    n_rows: int
    n_folds: int
    seed: int
    number: int
    training: bool

    def offsets(self) -> np.ndarray:
        """Return where the rows from each stretch start among the rows of this fold."""
        sizes = []
        for start in range(0, self.n_rows, _SHUFFLED_ROWS):
            length = min(_SHUFFLED_ROWS, self.n_rows - start)
            held_out = len(range(self.number, length, self.n_folds))
            sizes.append(length - held_out if self.training else held_out)
        return offsets_of(sizes)

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Return the numbers that some consecutive rows of this fold have among all rows."""
        return np.concatenate(
            [
                _members(self, stretch)[low:high] + np.int64(stretch * _SHUFFLED_ROWS)
                for stretch, low, high in overlaps(self.offsets(), start, stop)
            ]
        )


@lru_cache(maxsize=2)
def _members(fold: Fold, stretch: int) -> np.ndarray:
    length = min(_SHUFFLED_ROWS, fold.n_rows - stretch * _SHUFFLED_ROWS)
    order = np.random.RandomState((fold.seed + stretch) % 2**32).permutation(length)
    chosen = np.full(length, fold.training)
    chosen[np.array_split(order, fold.n_folds)[fold.number]] = not fold.training
    return np.flatnonzero(chosen).astype(np.int32)


class FoldReader(View):
    """The rows of a fold, or those of them in `span`. The inner reader starts at the data's row `first_inner`."""

    def __init__(self, inner: Reader, fold: Fold, span: range | None = None, first_inner: int = 0) -> None:
        self._span = range(int(fold.offsets()[-1])) if span is None else span
        super().__init__(inner, (len(self._span), *inner.shape[1:]))
        self._fold, self._first_inner, self.names, self.chunk_rows = fold, first_inner, inner.names, 1

    def _inner_rows(self, start: int, stop: int) -> np.ndarray:
        span = self._span[start:stop]
        return self._fold.rows(span.start, span.stop) - self._first_inner

    def read(self, start: int, stop: int) -> Block:
        return self.inner.read_rows(self._inner_rows(start, stop))

    def slice(self, start: int, stop: int) -> Reader:
        """Consecutive slices take all inner rows between them, as the planner needs for a Dask array."""
        low = int(self._inner_rows(start, start + 1)[0]) if start else 0
        high = int(self._inner_rows(stop, stop + 1)[0]) if stop < self.shape[0] else self.inner.shape[0]
        return FoldReader(self.inner.slice(low, high), self._fold, self._span[start:stop], self._first_inner + low)

    def over(self, source: Reader) -> Reader:
        return FoldReader(self.inner.over(source), self._fold, self._span, self._first_inner)
