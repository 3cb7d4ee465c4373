"""Arrays that give any run of their rows on request. Those on disk pickle as a path, never as data."""

import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.task_spec import DataNode

from streamhash.arrays.types import is_sparse


class Reader:
    """Rows in this process's memory. Subclasses read them from elsewhere."""

    in_memory = True
    lazy = False  # whether results for these rows are Dask arrays
    on_dask = False  # whether they come out of a task graph, and so only through `window`
    mapped = False  # whether they lie in a local file just as they would in memory
    sparse = False
    chunk_rows = 1  # reads are cheapest from one multiple of this many rows to another
    names: list[str] | None = None  # of the columns
    file_keys: Sequence[str] = ()  # if the rows are all of an ingested data set, the keys of its files
    shape: tuple[int, ...]
    dtype: np.dtype

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape, self.dtype, self.sparse = array.shape, array.dtype, is_sparse(array)

    @property
    def name(self) -> str | None:
        """That of a 1-D array."""
        return self.names[0] if self.names else None

    @property
    def values_per_row(self) -> float:
        if self.sparse and self.in_memory:
            return 1 + 2 * self.array.nnz / max(1, self.shape[0])  # each value comes with its column
        return max(1, int(np.prod(self.shape[1:])))

    def read(self, start: int, stop: int) -> Any:
        return self.take(slice(start, stop))

    def take(self, index: Any) -> Any:
        return self.array[index]

    def with_sizes(self) -> "Reader":
        """The same rows, counted if their number is not known yet."""
        return self

    def boundaries(self) -> list[int] | None:
        """The edges of the pieces that the rows are stored in, where those are uneven."""
        return None

    def even_edges(self, step: int) -> list[int]:
        """The edges of blocks of `step` rows."""
        return [*range(0, max(1, self.shape[0]), step), self.shape[0]]

    def window(self, start: int, stop: int, graph: dict, remote: bool) -> Any:
        """A graph node that gives a reader of these rows, and the number that it has for the first of them."""
        if remote and self.in_memory:
            return DataNode(None, (Reader(self.read(start, stop)), 0))
        return DataNode(None, (self, start))


class FrameReader(Reader):
    """A pandas frame of numbers, converted a block at a time."""

    def __init__(self, frame: Any, dtype: np.dtype) -> None:
        self.array, self.shape, self.dtype = frame, frame.shape, dtype

    def read(self, start: int, stop: int) -> Any:
        return self.array.iloc[start:stop].to_numpy(self.dtype, na_value=np.nan if self.dtype.kind == "f" else 0)


class MappedReader(Reader):
    """An array in a flat file. Each read maps the file afresh, so pages do not pile up in the process."""

    in_memory, mapped = False, True

    def __init__(self, view: np.memmap, whole: np.memmap) -> None:
        self.shape, self.dtype, self._strides = view.shape, view.dtype, view.strides
        self._path = os.path.abspath(str(whole.filename))
        self._offset = whole.offset + view.ctypes.data - whole.ctypes.data

    def take(self, index: Any) -> Any:
        with open(self._path, "rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self.dtype, memory, self._offset, self._strides)[index]


def map_by_path(view: np.memmap) -> Reader:
    """A reader that reopens a memmap's file, if that file still holds what the memmap shows."""
    whole = view
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    if isinstance(whole.base, mmap.mmap) and whole.mode != "c" and whole.filename and view.size:
        reader = MappedReader(view, whole)
        try:
            if all(reader.read(row, row + 1).tobytes() == view[row].tobytes() for row in (0, len(view) - 1)):
                return reader
        except (OSError, TypeError, ValueError):  # the file has been removed or replaced
            pass
    return Reader(np.asarray(view))


class ChunkedReader(Reader):
    """A Zarr array, which pickles as its location."""

    in_memory, lazy = False, True

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self.chunk_rows = array.chunks[0] if array.chunks else 1


class HDF5Reader(ChunkedReader):
    """An h5py dataset. In another process, or once its file is closed, it is reopened by path."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._path, self._name = os.path.abspath(dataset.file.filename), dataset.name
        self.in_memory = dataset.file.driver in ("core", "fileobj")
        if dataset.file.mode != "r":
            dataset.file.flush()
        if self.dtype.kind in "OS":
            self.dtype = np.dtype(object)

    def __getstate__(self) -> dict:
        return {**self.__dict__, "array": None}

    def take(self, index: Any) -> Any:
        import h5py

        if self.array:  # false once closed
            return self._rows(self.array, index)
        try:
            file = h5py.File(self._path, "r")
        except BlockingIOError:  # the process that sent this reader has the file open for writing
            file = h5py.File(self._path, "r", locking=False)
        with file:
            return self._rows(file[self._name], index)

    def _rows(self, dataset: Any, index: Any) -> Any:
        return (dataset.asstr("utf-8") if self.dtype == object else dataset)[index]


ArrayReader = Reader
