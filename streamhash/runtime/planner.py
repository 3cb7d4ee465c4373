"""The Dask graphs of jobs: task graphs for passes, and the pieces that lazy arrays are made of.

It uses only what Dask documents, so it works with both of Dask's array classes.
"""

import copy
import uuid
from collections import ChainMap
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key

from streamhash.arrays.blocks import Block, is_sparse, stack
from streamhash.arrays.inputs import DaskReader
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.runtime.threads import TaskContext

if TYPE_CHECKING:
    import dask.array as da

Node = Task | DataNode | TaskRef  # something that gives a value inside a graph

# With these options, `blockwise` leaves its inputs' chunks alone, and passes a list of them for an axis that it drops.
AS_THEY_ARE: dict[str, Any] = {"align_arrays": False, "concatenate": False}


def _unique(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


def split_rows(reader: Reader, boundaries: list[int]) -> tuple[list[Reader], "da.Array | None"]:
    """Slice a reader. If its rows come from Dask, also return that array with a row of chunks for each slice."""
    slices = [reader.slice(start, stop) for start, stop in pairwise(boundaries)]
    if not isinstance(reader.source, DaskReader):
        return slices, None
    array = reader.source.array
    sizes = tuple(one.source.shape[0] for one in slices)
    if sizes != array.chunks[0]:
        only_joins = np.isin(offsets_of(sizes), offsets_of(array.chunks[0])).all()
        array = array if only_joins and not reader.sparse else _checked(array)
        array = array.rechunk((sizes, *array.chunks[1:]), method="tasks")
    return slices, array


def _checked(array: "da.Array") -> "da.Array":
    """Check the size of each chunk, since cutting one that has other rows than it declares would lose some."""
    import dask.array as da

    axes, sizes = "ij"[: array.ndim], one_per_chunk(array.chunks[0], "sizes")
    meta = _check_chunk(array._meta, [np.nan])
    return da.blockwise(_check_chunk, axes, array, axes, sizes, "i", align_arrays=False, meta=meta, token="check")


def _check_chunk(chunk: Block, declared: Sequence[float]) -> Block:
    from scipy import sparse

    _require_rows(chunk, declared[0])
    return sparse.csr_matrix(chunk) if is_sparse(chunk) else chunk  # every release of Dask can slice and join that


def _require_rows(chunk: Block, declared: float) -> None:
    if chunk.shape[0] != declared and not np.isnan(declared):
        raise ValueError(f"The Dask array declares {declared} rows for chunks that hold {chunk.shape[0]}.")


def with_chunks(pending: Reader, chunks: list[Block] | Block) -> Reader:
    """Put a row of chunks in the place of a slice's pending rows."""
    rows = stack(chunks, axis=1) if isinstance(chunks, list) else chunks
    _require_rows(rows, pending.source.shape[0])
    return pending.over(ArrayReader(rows.tocsr() if is_sparse(rows) else rows))


class Graph:
    """The tasks of one job. Each runs in the context of the call that made the graph."""

    def __init__(self) -> None:
        self._context = TaskContext.here()
        self._tasks: dict[Key, Node] = {}
        self._arrays: list[Any] = []  # the user's arrays that tasks depend on
        self._array_tasks: dict[Key, Any] = {}

    def branch(self) -> "Graph":
        """Return an empty graph in which the nodes from this one's `slices` can be used."""
        branch = copy.copy(self)
        branch._context, branch._tasks = TaskContext.here(), {}
        return branch

    def slices(self, reader: Reader, boundaries: list[int]) -> list[Node]:
        """Return a node for each slice of a reader, which gives a task a reader of those rows."""
        slices, array = split_rows(reader, boundaries)
        if array is None:
            return [DataNode(None, one) for one in slices]
        self._arrays.append(array)
        self._array_tasks.update(array.__dask_graph__())
        nodes: list[Node] = []
        chunk_keys: list[Any] = array.__dask_keys__()
        for pending, keys in zip(slices, chunk_keys, strict=True):
            chunks = results_of(keys) if isinstance(keys, list) else TaskRef(keys)
            nodes.append(Task(None, with_chunks, DataNode(None, pending), chunks))
        return nodes

    def shared(self, value: object) -> Node:
        """Add a value that many tasks need. It travels once to each worker."""
        key = _unique("job")
        self._tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def add(self, name: str, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> list[Key]:
        """Add a task for each sequence of arguments, and return their keys. An argument is a node or a value."""
        prefix = _unique(name)
        keys: list[Key] = [(prefix, number) for number in range(len(calls))]
        for key, args in zip(keys, calls, strict=True):
            self._tasks[key] = Task(key, self._context.run, *map(as_node, (function, *args)))
        return keys

    def needed_for(self, keys: Sequence[Key]) -> dict[Key, Any]:
        return cull(ChainMap(self._tasks, self._array_tasks), list(keys))[0]

    def for_cluster(self, keys: Sequence[Key]) -> dict[Key, Any] | HighLevelGraph:
        """Return the same with the layers of the user's arrays, which hold their annotations."""
        needed = self.needed_for(keys)
        own = {key: task for key, task in needed.items() if key in self._tasks}
        if len(own) == len(needed):
            return needed
        return HighLevelGraph.from_collections(_unique("streamhash"), own, self._arrays).cull(set(keys))


def as_node(value: object) -> Node:
    """Wrap a plain value, so that Dask does not look for tasks inside it."""
    return value if isinstance(value, Task | DataNode | TaskRef) else DataNode(None, value)


def results_of(keys: Sequence[Key]) -> Node:
    """Return a node that gives the list of these tasks' results."""
    return List(*map(TaskRef, keys))


class Box:
    """Holds a value in a lazy array's graph. Its random token keeps Dask from taking two arrays for the same one."""

    def __init__(self, value: Any) -> None:
        self.value, self._token = value, uuid.uuid4().hex


class JobBox(Box):
    """A box whose value may hold closures. Pools of processes, and graphs over h5py, are sent by plain `pickle`."""

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


def object_array(values: Sequence[Any]) -> np.ndarray:
    """Return a 1-D array of the values themselves, which NumPy would unpack if they are sequences."""
    return np.fromiter(values, object, len(values))


def one_per_chunk(values: Sequence[Any], name: str) -> "da.Array":
    """Return a 1-D Dask array with one of the values in each chunk."""
    import dask.array as da

    return da.from_array(object_array(values), chunks=1, name=_unique(name))


class Output(NamedTuple):
    """One 2-D result of a query."""

    width: int
    dtype: Any
