"""The reader, which gives any range of an array's rows on request, and the readers of arrays in memory."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from streamhash.arrays.types import ArrayLike, Block, is_sparse

if TYPE_CHECKING:
    import pandas as pd

    from streamhash.arrays.treatment import Treatment


class Reader:
    """Rows that can be read a block at a time. A reader only reads: it knows nothing of tasks or budgets.

    Attributes
    ----------
    shape, dtype, sparse
        As for an array.
    names
        The names of the columns, or the one name of a 1-D array.
    left_out
        The names of the input's other columns, which were not asked for.
    in_memory
        Whether the rows are in this process. Other readers pickle as a location, never as data.
    mapped
        Whether the rows lie in a local file just as they would in memory, so that a copy is no quicker to read.
    on_dask
        Whether the rows come out of a task graph. Only the planner can get them then.
    lazy
        Whether the results of queries on these rows are Dask arrays.
    chunk_rows
        Reads are cheapest from one multiple of this many rows to another.
    chunk_bytes
        What even the smallest read decodes at once, or 0 if a read costs only its own rows.
    file_keys
        The keys of the files that the rows came from, if they are a whole ingested data set, and its position.
    treatment
        How the columns of a raw table became these features, if they had to be treated.
    class_name
        The name of the column of classes that these labels were made from, if they were.
    bag_name
        The name of the column that gathered these instances into bags, if one did.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    sparse = False
    names: list[str] | None = None
    left_out: Sequence[str] = ()
    in_memory = False
    mapped = False
    on_dask = False
    lazy = False
    chunk_rows = 1
    chunk_bytes = 0
    file_keys: Sequence[str] = ()
    treatment: "Treatment | None" = None
    class_name: str | None = None
    bag_name: str | None = None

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
        """Return the boundaries of blocks of `step` rows."""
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

    def __init__(self, array: ArrayLike, names: list[str] | None = None) -> None:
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
        if self.dtype.kind != "f" or not self.shape[0]:
            return None
        for name, column in self._frame.items():
            if column.dtype.kind in "iu" and ((column > 2**53) | (column < -(2**53))).any():
                return str(name)
        return None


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


class ColumnView(View):
    """Another reader's rows with other columns. It follows that reader's chunks, and can stand over a Dask array."""

    def __init__(self, inner: Reader, n_columns: int) -> None:
        super().__init__(inner, (inner.shape[0], n_columns))

    def _of(self, inner: Reader) -> Reader:
        """Return the same view of other rows."""
        raise NotImplementedError

    def slice(self, start: int, stop: int) -> Reader:
        return self._of(self.inner.slice(start, stop))

    def boundaries(self) -> list[int] | None:
        return self.inner.boundaries()

    def with_sizes(self) -> Reader:
        return self._of(self.inner.with_sizes()) if np.isnan(self.shape[0]) else self

    def over(self, source: Reader) -> Reader:
        return self._of(self.inner.over(source))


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
