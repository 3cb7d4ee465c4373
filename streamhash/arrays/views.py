"""Readers that rearrange other readers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.task_spec import List, Task

from streamhash.arrays.readers import Reader
from streamhash.arrays.runs import offsets_of
from streamhash.arrays.values import stack


class View(Reader):
    """Like the reader behind it, but for its shape and what a subclass changes."""

    def __init__(self, reader: Reader, shape: tuple[int, ...]) -> None:
        self.array, self.shape, self.dtype, self.sparse = reader, shape, reader.dtype, reader.sparse
        self.in_memory, self.mapped, self.chunk_rows = reader.in_memory, reader.mapped, reader.chunk_rows
        self.lazy, self.on_dask = reader.lazy, reader.on_dask

    @property
    def values_per_row(self) -> float:
        return self.array.values_per_row * self.array.shape[0] / max(1, self.shape[0]) or 1


class Selection(View):
    def __init__(self, reader: Reader, columns: list[int]) -> None:
        super().__init__(reader, (reader.shape[0], len(columns)))
        self._columns = columns

    def boundaries(self) -> list[int] | None:
        return self.array.boundaries()

    def read(self, start: int, stop: int) -> Any:
        return self.array.read(start, stop)[:, self._columns]


class _Transposed(View):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader, reader.shape[::-1])
        self.chunk_rows = 1

    def read(self, start: int, stop: int) -> Any:
        return self.array.take((..., slice(start, stop))).T


def transposed(reader: Reader) -> Reader:
    if reader.sparse:
        return Reader(reader.read(0, reader.shape[0]).T.tocsr())
    return reader.array if isinstance(reader, _Transposed) else _Transposed(reader)


def _join_windows(windows: list[tuple[Reader, int]], sizes: list[int]) -> tuple[Reader, int]:
    return Concatenation([Run(*window, size) for window, size in zip(windows, sizes, strict=True)]), 0


class Run(View):
    """`size` rows, from `first` on."""

    def __init__(self, reader: Reader, first: int, size: int) -> None:
        super().__init__(reader, (size, *reader.shape[1:]))
        self._first = first

    def read(self, start: int, stop: int) -> Any:
        return self.array.read(self._first + start, self._first + min(stop, self.shape[0]))


class Concatenation(View):
    """The rows of several readers, one after another. A task is sent only the readers that it needs."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = readers
        self._edges = offsets_of([reader.shape[0] for reader in readers])
        super().__init__(readers[0], (int(self._edges[-1]), *readers[0].shape[1:]))
        self.dtype, self.names = np.result_type(*{reader.dtype for reader in readers}), readers[0].names
        self.in_memory = all(reader.in_memory for reader in readers)
        self.mapped = all(reader.mapped for reader in readers)
        self.sparse = any(reader.sparse for reader in readers)

    @property
    def values_per_row(self) -> float:
        return sum(reader.values_per_row * reader.shape[0] for reader in self._readers) / max(1, self.shape[0]) or 1

    def boundaries(self) -> list[int]:
        pairs = zip(self._edges.tolist(), self._readers, strict=False)
        return [
            *(edge + seam for edge, reader in pairs for seam in (reader.boundaries() or [0, 0])[:-1]),
            self.shape[0],
        ]

    def _runs(self, start: int, stop: int) -> list[tuple[Reader, int, int]]:
        first = min(int(np.searchsorted(self._edges, start, "right")), len(self._readers)) - 1
        last = min(max(int(np.searchsorted(self._edges, stop)), first + 1), len(self._readers))
        pairs = zip(self._edges[first:last].tolist(), self._readers[first:last], strict=True)
        return [(reader, max(0, start - edge), min(reader.shape[0], stop - edge)) for edge, reader in pairs]

    def read(self, start: int, stop: int) -> Any:
        pieces = [reader.read(low, high) for reader, low, high in self._runs(start, stop)]
        return stack(pieces).astype(self.dtype, copy=False)

    def window(self, start: int, stop: int, graph: dict, remote: bool) -> Any:
        runs = self._runs(start, stop)
        windows = List(*(reader.window(low, high, graph, remote) for reader, low, high in runs))
        return Task(None, _join_windows, windows, [high - low for _, low, high in runs])


def concatenated(readers: Sequence[Reader]) -> Reader:
    return readers[0] if len(readers) == 1 else Concatenation(readers)


class CSRReader(Reader):
    """A sparse matrix stored as three arrays."""

    sparse = True

    def __init__(self, data: Reader, indices: Reader, indptr: Reader, shape: Sequence[int]) -> None:
        self._parts = (data, indices, indptr)
        self.shape = tuple(map(int, shape))
        self.dtype = data.dtype
        self.in_memory, self.mapped, self.lazy = data.in_memory, data.mapped, data.lazy

    @property
    def values_per_row(self) -> float:
        return 1 + 2 * self._parts[0].shape[0] / max(1, self.shape[0])

    def read(self, start: int, stop: int) -> Any:
        from scipy import sparse

        starts = self._parts[2].read(start, stop + 1).astype(np.int64)
        data, indices = (part.read(int(starts[0]), int(starts[-1])) for part in self._parts[:2])
        block = sparse.csr_array((data, indices, starts - starts[0]), shape=(len(starts) - 1, self.shape[1]))
        block.check_format()  # the kernels trust the indices
        return block
