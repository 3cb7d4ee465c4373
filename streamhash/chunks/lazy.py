"""Show a reader to users as a Dask array, and recognise that array when it comes back."""

import uuid
import weakref
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task

from streamhash.chunks.blocks import Column, cut
from streamhash.chunks.readers import Reader

_readers: dict[str, Reader] = {}


def _read(window: tuple[Reader, int], size: int, dtype: np.dtype) -> Any:
    reader, first = window
    return reader.read(first, first + size).astype(dtype, copy=False)


def to_dask(reader: Reader) -> Any:
    import dask.array as da

    name, runs = f"read-{uuid.uuid4().hex}", list(pairwise(cut([Column(reader, np.asarray)])))
    graph: dict[Any, Any] = {}
    for block, (start, stop) in enumerate(runs):
        key = (name, block, *[0] * (len(reader.shape) - 1))
        graph[key] = Task(key, _read, reader.window(start, stop, graph, remote=False), stop - start, reader.dtype)
    chunks = (tuple(stop - start for start, stop in runs), *((size,) for size in reader.shape[1:]))
    meta: Any = np.empty((0,) * len(reader.shape), reader.dtype)
    if reader.sparse:
        from scipy import sparse

        meta = sparse.csr_array(meta)
    graph[name, "names"] = DataNode((name, "names"), reader.names)
    array = da.Array(graph, name, chunks, meta=meta)
    reader.lazy, _readers[name] = True, reader
    weakref.finalize(array, _readers.pop, name)
    return array


def reader_behind(array: Any) -> Reader | None:
    """The reader of an untouched array from `to_dask`. It knows its columns' names, and needs no graph."""
    return _readers.get(array.name)


def names_behind(array: Any) -> list[list[str]]:
    """The column names of each array from `to_dask` that a Dask array was made from."""
    nodes = (layer.get((name, "names")) for name, layer in array.dask.layers.items() if name.startswith("read-"))
    return [node.value for node in nodes if node and node.value]
