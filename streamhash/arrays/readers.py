"""The reader, which gives any range of an array's rows on request, and the views that rearrange other readers."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from streamhash.arrays.blocks import ArrayLike, Block, Convert, checked_csr, fill_gaps, float_type, is_sparse, stack
from streamhash.arrays.offsets import offsets_of, overlaps

if TYPE_CHECKING:
    import pandas as pd

_Names = list[str] | None


class Reader:
    """Rows that can be read a block at a time. A reader only reads: it knows nothing of tasks or budgets."""

    # As for an array.
    shape: tuple[int, ...]
    dtype: np.dtype
    sparse = False
    names: _Names = None  # the names of the columns, or the one name of a 1-D array
    in_memory = False  # Whether the rows are in this process. Other readers pickle as a location, never as data.
    # Whether the rows lie in a local file just as they would in memory, so that a copy is no quicker to read.
    mapped = False
    on_dask = False  # Whether the rows come out of a task graph. Only the planner can get them then.
    lazy = False  # whether the results of queries on these rows are Dask arrays
    chunk_rows = 1  # reads are cheapest from one multiple of this many rows to another
    chunk_bytes = 0  # what even the smallest read decodes at once, or 0 if a read costs only its own rows

    @property
    def name(self) -> str | None:
        """The name of a 1-D array, such as a column of ids."""
        return self.names[0] if self.names else None

    @property
    def values_per_row(self) -> float:
        """How many numbers a row holds on average. In a sparse row, each column number counts as one."""
        return max(1, math.prod(self.shape[1:]))

    def read(self, start: int, stop: int) -> Block:
        """Return the rows from `start` to `stop`."""
        return self.take(slice(start, stop))

    def take(self, index: Any) -> Block:
        """Index the underlying array as NumPy would. A reader defines either this or `read`."""
        raise NotImplementedError

    def read_rows(self, rows: np.ndarray) -> Block:
        """Return the rows with these numbers, in that order."""
        if not len(rows):
            return self.read(0, 0)
        first = int(rows.min())
        return self.read(first, int(rows.max()) + 1)[rows - first]

    def slice(self, start: int, stop: int) -> "Reader":
        """Return a reader of just these rows, which is small enough to send with a task."""
        return RowRange(self, start, stop)

    def boundaries(self) -> list[int] | None:
        """Return the rows at which the stored chunks meet, from 0 to the end, if those chunks are uneven."""
        return None

    def even_boundaries(self, step: int) -> list[int]:
        return [*range(0, max(1, self.shape[0]), step), self.shape[0]]

    def with_sizes(self) -> "Reader":
        """Return the same rows, counted if their number is not known yet."""
        return self

    @property
    def source(self) -> "Reader":
        """The reader at the bottom of any views."""
        return self

    def over(self, source: "Reader") -> "Reader":
        """Return the same views over another source. Only the views that can stand over Dask arrays define it."""
        return source


class ArrayReader(Reader):
    """A NumPy array or a CSR array in this process."""

    in_memory = True

    def __init__(self, array: ArrayLike, names: _Names = None) -> None:
        self.array, self.names = array, names
        self.shape, self.dtype, self.sparse = array.shape, array.dtype, is_sparse(array)

    @property
    def values_per_row(self) -> float:
        if self.sparse:
            return 1 + 2 * self.array.nnz / max(1, self.shape[0])
        return super().values_per_row

    def take(self, index: Any) -> Block:
        return self.array[index]

    def read_rows(self, rows: np.ndarray) -> Block:
        return self.array[rows]


class ParsedRows(ArrayReader):
    """Rows that nobody else holds, so that a read of them all needs no copy, which SciPy makes of any slice."""

    def read(self, start: int, stop: int) -> Block:
        return self.array if start == 0 and stop >= self.shape[0] else self.array[start:stop]


class FrameReader(Reader):
    """A pandas frame of numbers, converted a block at a time. Missing values become NaN."""

    in_memory = True

    def __init__(self, frame: "pd.DataFrame", dtype: np.dtype) -> None:
        self._frame, self.shape, self.dtype = frame, frame.shape, dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        missing = np.nan if self.dtype.kind == "f" else 0  # only a float frame can have missing values
        return self._frame.iloc[start:stop].to_numpy(self.dtype, na_value=missing)

    def rounded_column(self) -> str | None:
        """Return the name of a column of integers that the common dtype cannot hold exactly, if there is one."""
        integers = ((name, column) for name, column in self._frame.items() if column.dtype.kind in "iu")
        rounded = (str(name) for name, column in integers if ((column > 2**53) | (column < -(2**53))).any())
        return next(rounded, None) if self.dtype.kind == "f" else None


class Ones(Reader):
    """A 1 for each row of another reader."""

    dtype = np.dtype(np.float64)

    def __init__(self, like: Reader) -> None:
        self.shape = like.shape[:1]
        self._uncounted = like if np.isnan(like.shape[0]) else None

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.ones(min(stop, self.shape[0]) - start)

    def with_sizes(self) -> Reader:
        return self if self._uncounted is None else Ones(self._uncounted.with_sizes())


class View(Reader):
    """Another reader's rows, rearranged. It is like that reader but for its shape and what a subclass changes."""

    def __init__(self, inner: Reader, shape: tuple[int, ...]) -> None:
        self.inner, self.shape, self.dtype, self.sparse = inner, shape, inner.dtype, inner.sparse
        self.in_memory, self.mapped, self.on_dask, self.lazy = inner.in_memory, inner.mapped, inner.on_dask, inner.lazy
        self.chunk_rows, self.chunk_bytes = inner.chunk_rows, inner.chunk_bytes

    @property
    def values_per_row(self) -> float:
        """Reading one row of the view takes its share of all inner rows."""
        return max(1, self.inner.values_per_row * self.inner.shape[0] / max(1, self.shape[0]))

    @property
    def source(self) -> Reader:
        return self.inner.source


class Converted(View):
    """Another reader's rows with other columns, which `convert` makes of each block.

    It follows that reader's chunks, and can stand over a Dask array. `mapped=False` says that the conversion takes so
    long that a copy of its result is quicker to read.
    """

    def __init__(
        self, inner: Reader, convert: Convert, width: int, dtype: DTypeLike, names: _Names = None, mapped: bool = True
    ) -> None:
        super().__init__(inner, (inner.shape[0], width))
        self._convert, self.dtype, self.names, self.mapped = convert, np.dtype(dtype), names, mapped and inner.mapped

    @property
    def values_per_row(self) -> float:
        """Fewer columns still take whole inner rows, and more dense columns take more in proportion."""
        if self.sparse:
            return self.inner.values_per_row + 2
        return self.inner.values_per_row * max(1, self.shape[1] / max(1, math.prod(self.inner.shape[1:])))

    def read(self, start: int, stop: int) -> Block:
        return self._convert(self.inner.read(start, stop))

    def read_rows(self, rows: np.ndarray) -> Block:
        return self._convert(self.inner.read_rows(rows))

    def _of(self, inner: Reader) -> Reader:
        view = Converted(inner, self._convert, self.shape[1], self.dtype, self.names, self.mapped)
        view.sparse = self.sparse
        return view

    def slice(self, start: int, stop: int) -> Reader:
        return self._of(self.inner.slice(start, stop))

    def boundaries(self) -> list[int] | None:
        return self.inner.boundaries()

    def with_sizes(self) -> Reader:
        return self._of(self.inner.with_sizes()) if np.isnan(self.shape[0]) else self

    def over(self, source: Reader) -> Reader:
        return self._of(self.inner.over(source))


def select_columns(reader: Reader, columns: list[int]) -> Reader:
    """Return some of the columns, in a given order."""
    names = [reader.names[column] for column in columns] if reader.names else None
    return Converted(reader, itemgetter((slice(None), columns)), len(columns), reader.dtype, names)


def with_gaps_filled(reader: Reader) -> Reader:
    """Return numbers with 0 in each gap, and then the marks of their gaps."""
    return Converted(reader, fill_gaps, 2 * reader.shape[1], float_type(reader.dtype), mapped=False)


class RowRange(View):
    """The rows from `start` to `stop`. If they are in memory, a pickle holds them alone."""

    def __init__(self, inner: Reader, start: int, stop: int) -> None:
        super().__init__(inner, (stop - start, *inner.shape[1:]))
        self._start, self.names = start, inner.names

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.in_memory:
            return ArrayReader, (self.read(0, self.shape[0]), self.names)
        return super().__reduce_ex__(protocol)

    @property
    def values_per_row(self) -> float:
        return self.inner.values_per_row

    def read(self, start: int, stop: int) -> Block:
        return self.inner.read(self._start + start, self._start + min(stop, self.shape[0]))


class Flattened(View):
    """One value for each row, which may be stored as a column."""

    def __init__(self, inner: Reader) -> None:
        super().__init__(inner, inner.shape[:1])

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.inner.read(start, stop).reshape(-1)


class Reordered(View):
    """The rows in another order, which is itself a reader of row numbers."""

    def __init__(self, inner: Reader, order: Reader) -> None:
        super().__init__(inner, (order.shape[0], *inner.shape[1:]))
        self._order, self.names = order, inner.names

    @property
    def values_per_row(self) -> float:
        return self.inner.values_per_row

    def read(self, start: int, stop: int) -> Block:
        return self.inner.read_rows(self._order.read(start, stop))

    def read_rows(self, rows: np.ndarray) -> Block:
        return self.inner.read_rows(self._order.read_rows(rows))


class _Transposed(View):
    def __init__(self, inner: Reader) -> None:
        super().__init__(inner, inner.shape[::-1])
        self.chunk_rows = 1

    def read(self, start: int, stop: int) -> Block:
        return self.inner.take((..., slice(start, stop))).T


def transposed(reader: Reader) -> Reader:
    """Swap rows and columns. A sparse matrix is read whole for that."""
    if reader.sparse:
        return ArrayReader(reader.read(0, reader.shape[0]).T.tocsr())
    return reader.inner if isinstance(reader, _Transposed) else _Transposed(reader)


class Concatenation(View):
    """The rows of several readers, one after another."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = readers
        self._offsets = offsets_of([reader.shape[0] for reader in readers])
        super().__init__(readers[0], (int(self._offsets[-1]), *readers[0].shape[1:]))
        self.dtype, self.names = np.result_type(*{reader.dtype for reader in readers}), readers[0].names
        self.in_memory = all(reader.in_memory for reader in readers)
        self.mapped = all(reader.mapped for reader in readers)
        self.sparse = any(reader.sparse for reader in readers)
        self.chunk_bytes = max(reader.chunk_bytes for reader in readers)

    @property
    def values_per_row(self) -> float:
        return max(1, sum(reader.values_per_row * reader.shape[0] for reader in self._readers) / max(1, self.shape[0]))

    def read(self, start: int, stop: int) -> Block:
        blocks = [self._readers[number].read(low, high) for number, low, high in overlaps(self._offsets, start, stop)]
        return stack(blocks).astype(self.dtype, copy=False)

    def slice(self, start: int, stop: int) -> Reader:
        """Leave out the readers that these rows do not need."""
        needed = overlaps(self._offsets, start, stop)
        sliced = Concatenation([self._readers[number].slice(low, high) for number, low, high in needed])
        sliced.dtype = self.dtype
        return sliced

    def boundaries(self) -> list[int]:
        found = []
        for offset, reader in zip(self._offsets.tolist(), self._readers, strict=False):
            own = reader.boundaries() or [0, reader.shape[0]]
            found += [offset + boundary for boundary in own[:-1]]
        return [*found, self.shape[0]]


class CSRReader(Reader):
    """A sparse matrix that is stored as its three arrays."""

    sparse = True

    def __init__(self, data: Reader, indices: Reader, indptr: Reader, shape: Sequence[int]) -> None:
        self._data, self._indices, self._indptr = data, indices, indptr
        self.shape, self.dtype = tuple(map(int, shape)), data.dtype
        self.in_memory, self.mapped, self.lazy = data.in_memory, data.mapped, data.lazy
        self.chunk_bytes = data.chunk_bytes

    @property
    def values_per_row(self) -> float:
        return 1 + 2 * self._data.shape[0] / max(1, self.shape[0])

    def read(self, start: int, stop: int) -> Block:
        from scipy import sparse

        indptr = self._indptr.read(start, stop + 1).astype(np.int64)
        first, last = int(indptr[0]), int(indptr[-1])
        data, indices = self._data.read(first, last), self._indices.read(first, last)
        return checked_csr(sparse.csr_array((data, indices, indptr - first), shape=(len(indptr) - 1, self.shape[1])))


class WithoutRows(View):
    """All rows but those at some rising positions."""

    def __init__(self, inner: Reader, gone: np.ndarray) -> None:
        super().__init__(inner, (inner.shape[0] - len(gone), *inner.shape[1:]))
        self._gone, self._kept_before, self.names = gone, gone - np.arange(len(gone)), inner.names

    def _inner_row(self, row: int) -> int:
        return row + int(self._kept_before.searchsorted(row, "right"))

    def _gone_between(self, low: int, high: int) -> np.ndarray:
        return self._gone[self._gone.searchsorted(low) : self._gone.searchsorted(high)] - low

    def read(self, start: int, stop: int) -> Block:
        stop = min(stop, self.shape[0])
        if start >= stop:
            return self.inner.read(0, 0)
        low, high = self._inner_row(start), self._inner_row(stop - 1) + 1
        return self.inner.read(low, high)[np.delete(np.arange(high - low), self._gone_between(low, high))]

    def slice(self, start: int, stop: int) -> Reader:
        """Consecutive slices take all inner rows between them, as the planner needs for a Dask array."""
        low, high = self._inner_row(start) if start else 0, min(self._inner_row(stop), self.inner.shape[0])
        return WithoutRows(self.inner.slice(low, high), self._gone_between(low, high))

    def over(self, source: Reader) -> Reader:
        return WithoutRows(self.inner.over(source), self._gone)
