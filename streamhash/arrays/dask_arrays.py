"""A user's Dask array as a reader."""

from typing import TYPE_CHECKING, Any

import numpy as np

from streamhash.arrays.names import ColumnMark, Lineage
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import Reader
from streamhash.arrays.types import Block, is_sparse

if TYPE_CHECKING:
    import dask.array as da


class DaskReader(Reader):
    """The rows of a Dask array with any chunking. Their number may be unknown, in which case it is NaN."""

    lazy = True
    on_dask = True

    def __init__(self, array: "da.Array", names: list[str] | None = None) -> None:
        if np.isnan(array.shape[1:]).any():
            array = array.copy().compute_chunk_sizes()
        self.array, self.names = array, names
        self.shape, self.dtype, self.sparse = array.shape, array.dtype, is_sparse(array._meta)

    def read(self, start: int, stop: int) -> Block:
        """Compute a few rows now. Passes and queries never do this: the planner joins the array's graph."""
        return self.array[start:stop].compute()

    def slice(self, start: int, stop: int) -> Reader:
        return PendingRows(self, stop - start)

    def boundaries(self) -> list[int]:
        return offsets_of(self.array.chunks[0]).tolist()

    def with_sizes(self) -> "DaskReader":
        """Count the rows if need be, which computes the array once."""
        if not np.isnan(self.shape[0]):
            return self
        counted = DaskReader(self.array.copy().compute_chunk_sizes(), self.names)
        counted.treatment, counted.class_name = self.treatment, self.class_name
        return counted


class PendingRows(Reader):
    """Stands for some rows of a Dask array until a task receives them, and puts them in place with `over`."""

    on_dask = True

    def __init__(self, like: Reader, n_rows: Any) -> None:
        self.shape, self.dtype, self.sparse = (n_rows, *like.shape[1:]), like.dtype, like.sparse


def source_names(array: "da.Array") -> list[list[str]]:
    """List the last known column names of each named array that a Dask array was made from."""
    if known := getattr(array, "lineage", Lineage()).source_names:
        return [known]
    marks = []
    for node in array.__dask_graph__().values():
        value = getattr(node, "value", node)
        if isinstance(value, np.ndarray) and value.shape == (1,) and isinstance(value[0], ColumnMark):
            marks.append(value[0])
    outdated = [mark.picked_from for mark in marks]
    return [mark.names for mark in marks if mark.names and mark.names not in outdated]
