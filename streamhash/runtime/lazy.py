"""Show a reader to users as a Dask array, and recognise that array when it comes back."""

import uuid
import weakref
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task

from streamhash.arrays.dask_reader import DaskReader
from streamhash.arrays.readers import Reader
from streamhash.runtime.blocks import Column, cut

_readers: dict[str, Reader] = {}
_names: dict[str, list[str]] = {}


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
    graph[name, "names"] = DataNode((name, "names"), reader.names if len(reader.shape) == 2 else None)
    array = da.Array(graph, name, chunks, meta=meta)
    reader.lazy, _readers[name] = True, reader
    weakref.finalize(array, _readers.pop, name)
    return array


def with_names(result: Any, names: list[str] | None) -> Any:
    """Note the names of a result's columns, if it is lazy. They last for as long as it is untouched."""
    if names and not isinstance(result, np.ndarray):
        _names[result.name] = names
        weakref.finalize(result, _names.pop, result.name)
    return result


def reader_of(array: Any) -> Reader:
    """An untouched array from `to_dask` gives its own reader, which knows the columns' names and needs no graph."""
    if reader := _readers.get(array.name):
        return reader
    reader = DaskReader(array)
    reader.names = _names.get(array.name)
    return reader


def names_behind(array: Any) -> list[list[str]]:
    """The column names of each matrix from `to_dask` that a Dask array was made from."""
    nodes = (layer.get((name, "names")) for name, layer in array.dask.layers.items() if name.startswith("read-"))
    return [node.value for node in nodes if node and node.value]
