"""The rows of a cross-validation fold, as a view that needs no list of all rows."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, Task

from streamhash.arrays.readers import Reader
from streamhash.arrays.runs import offsets_of
from streamhash.arrays.views import View

_RUN = 1 << 22  # each run of this many rows is shuffled on its own


class Fold(NamedTuple):
    """Up to one run of rows, these are the folds of scikit-learn's shuffled KFold."""

    n_rows: int
    n_folds: int
    seed: int
    number: int
    training: bool

    def run_sizes(self) -> list[int]:
        lengths = [min(_RUN, self.n_rows - start) for start in range(0, self.n_rows, _RUN)]
        held = [length // self.n_folds + (self.number < length % self.n_folds) for length in lengths]
        return [length - out if self.training else out for length, out in zip(lengths, held, strict=True)]


@lru_cache(maxsize=2)
def _members(fold: Fold, run: int) -> np.ndarray:
    length = min(_RUN, fold.n_rows - run * _RUN)
    order = np.random.RandomState((fold.seed + run) % 2**32).permutation(length)
    chosen = np.full(length, fold.training)
    chosen[np.array_split(order, fold.n_folds)[fold.number]] = not fold.training
    return np.flatnonzero(chosen).astype(np.int32)


class FoldReader(View):
    def __init__(self, reader: Reader, fold: Fold, offset: int = 0) -> None:
        """`offset` is the reader's number for row 0 of the data."""
        self._fold, self._offset, self._edges = fold, offset, offsets_of(fold.run_sizes())
        super().__init__(reader, (int(self._edges[-1]), *reader.shape[1:]))
        self.names, self.chunk_rows = reader.names, 1

    def _rows(self, start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(self._edges[1:-1], [start, max(start, stop - 1)], "right").tolist()
        return np.concatenate(
            [
                _members(self._fold, run)[max(0, start - self._edges[run]) : stop - self._edges[run]]
                + np.int64(run * _RUN)
                for run in range(first, last + 1)
            ]
        )

    def read(self, start: int, stop: int) -> Any:
        rows = self._rows(start, stop) + self._offset
        return self.array.read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]

    def window(self, start: int, stop: int, graph: dict, remote: bool) -> Any:
        low, high = (int(self._rows(row, row + 1)[0]) for row in (start, stop - 1))
        inner = self.array.window(low, high + 1, graph, remote)
        return Task(None, _reopen, inner, DataNode(None, self._fold), low, start)


def _reopen(window: tuple[Reader, int], fold: Fold, low: int, start: int) -> tuple[Reader, int]:
    return FoldReader(window[0], fold, window[1] - low), start
