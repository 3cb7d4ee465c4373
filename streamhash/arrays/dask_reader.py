"""A Dask array with any chunking, as runs of rows."""

from functools import cached_property
from typing import Any

import numpy as np
from dask.task_spec import List, Task, TaskRef

from streamhash.arrays.readers import Reader
from streamhash.arrays.runs import offsets_of
from streamhash.arrays.types import is_sparse
from streamhash.arrays.values import stack


def _stitch(chunk_rows: list[list[Any]], sizes: list[int] | None, skip: int) -> tuple[Reader, int]:
    array = stack([stack(chunks, axis=1) for chunks in chunk_rows])
    if sizes is not None and array.shape[0] != sum(sizes):
        raise ValueError(f"The Dask array declares {sum(sizes)} rows for chunks that hold {array.shape[0]}.")
    return Reader(array.tocsr() if is_sparse(array) else array), skip


class DaskReader(Reader):
    """It has no rows to give by itself. Its windows are tasks that depend on the array's own."""

    in_memory, lazy, on_dask = False, True, True

    def __init__(self, array: Any) -> None:
        if np.isnan(array.shape[1:]).any():
            array = array.copy().compute_chunk_sizes()
        super().__init__(array)
        self.sparse = is_sparse(array._meta)
        self.sized = not np.isnan(array.shape[0])

    def with_sizes(self) -> "DaskReader":
        """Counting computes the array once."""
        if self.sized:
            return self
        counted = DaskReader(self.array.copy().compute_chunk_sizes())
        counted.names = self.names
        return counted

    def boundaries(self) -> list[int]:
        return self.edges.tolist()

    @cached_property
    def edges(self) -> np.ndarray:
        return offsets_of(self.array.chunks[0])

    @cached_property
    def _tasks(self) -> tuple[dict, list[list[TaskRef]]]:
        keys = self.array.__dask_keys__()
        rows = [[TaskRef(key) for key in (row if isinstance(row, list) else [row])] for row in keys]
        return dict(self.array.__dask_graph__()), rows

    def _join(self, chunks: list[int], sizes: list[int] | None, skip: int, graph: dict) -> Task:
        tasks, keys = self._tasks
        if keys[0][0].key not in graph:
            graph.update(tasks)
        return Task(None, _stitch, List(*(List(*keys[chunk]) for chunk in chunks)), sizes, skip)

    def window(self, start: int, stop: int, graph: dict, remote: bool) -> Task:
        first = min(int(np.searchsorted(self.edges, start, "right")) - 1, len(self.edges) - 2)
        last = max(int(np.searchsorted(self.edges, stop, "left")), first + 1)
        sizes = self.array.chunks[0]
        chunks = [chunk for chunk in range(first, last) if sizes[chunk] or chunk == first]
        return self._join(chunks, [sizes[chunk] for chunk in chunks], start - int(self.edges[first]), graph)

    def whole_chunk(self, chunk: int, graph: dict) -> Task:
        """The window of one chunk, which needs no sizes."""
        return self._join([chunk], None, 0, graph)
