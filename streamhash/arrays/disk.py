"""Readers of arrays on disk: memory maps, Zarr and HDF5. Each pickles as its location."""

import math
import mmap
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.arrays.types import ArrayLike

if TYPE_CHECKING:
    import h5py

_ZARR_CONCURRENCY = 10  # the chunks that Zarr decodes at once by default


class MappedReader(Reader):
    """An array in a flat file. Each read maps the file afresh, so pages do not pile up in the process."""

    mapped = True

    def __init__(self, view: np.memmap, whole: np.memmap) -> None:
        self.shape, self.dtype, self._strides = view.shape, view.dtype, view.strides
        self._path = os.path.abspath(str(whole.filename))
        self._offset = whole.offset + view.ctypes.data - whole.ctypes.data

    def take(self, index: Any) -> np.ndarray:
        with open(self._path, "rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self.dtype, memory, self._offset, self._strides)[index]


def map_by_path(view: np.memmap) -> Reader:
    """Return a reader that reopens a memmap's file, if that file still holds what the memmap shows."""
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
    return ArrayReader(np.asarray(view))


class ChunkedReader(Reader):
    """A Zarr array."""

    lazy = True

    def __init__(self, array: ArrayLike) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        if array.chunks:
            self.chunk_rows = array.chunks[0]
            self.chunk_bytes = self._chunks_at_once(array) * math.prod(array.chunks) * array.dtype.itemsize

    def _chunks_at_once(self, array: ArrayLike) -> int:
        """Return how many chunks a read of one row holds in memory together."""
        across = math.prod(map(ceil_div, array.shape[1:], array.chunks[1:]))
        return min(across, _ZARR_CONCURRENCY)

    def take(self, index: Any) -> np.ndarray:
        return self.array[index]


class HDF5Reader(ChunkedReader):
    """An h5py dataset. In another process, or once its file is closed, it is reopened by its path."""

    def __init__(self, dataset: "h5py.Dataset") -> None:
        super().__init__(dataset)
        self._path, self._name = os.path.abspath(dataset.file.filename), dataset.name
        self.in_memory = dataset.file.driver in ("core", "fileobj")
        if dataset.file.mode != "r":
            dataset.file.flush()
        if self.dtype.kind in "OS":
            self.dtype = np.dtype(object)

    def _chunks_at_once(self, array: "h5py.Dataset") -> int:
        """Return how many chunks a read holds in memory together.

        HDF5 decodes one chunk at a time, and reads straight out of a chunk that has no filter.
        """
        return 1 if array.id.get_create_plist().get_nfilters() else 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "array": None}

    def take(self, index: Any) -> np.ndarray:
        import h5py

        if self.array:  # a dataset is false once its file is closed
            return self._take_from(self.array, index)
        try:
            file = h5py.File(self._path, "r")
        except BlockingIOError:  # the process that sent this reader has the file open for writing
            file = h5py.File(self._path, "r", locking=False)
        with file:
            return self._take_from(file[self._name], index)

    def _take_from(self, dataset: "h5py.Dataset", index: Any) -> np.ndarray:
        return (dataset.asstr("utf-8") if self.dtype == object else dataset)[index]
