"""The one place that builds Dask graphs: task graphs for passes, and lazy arrays for users.

It uses only what Dask documents, so it works with both of Dask's array classes.
"""

import copy
import uuid
from collections import ChainMap
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key

from streamhash.arrays.dask_arrays import DaskReader, PendingRows
from streamhash.arrays.names import Lineage
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.arrays.types import Block, is_sparse
from streamhash.arrays.values import stack
from streamhash.runtime.blocks import Column, cut
from streamhash.runtime.threads import TaskContext

if TYPE_CHECKING:
    import dask.array as da

Node = Task | DataNode | TaskRef  # something that gives a value inside a graph


def _unique(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


def _split(reader: Reader, boundaries: list[int]) -> tuple[list[Reader], "da.Array | None"]:
    """Slice a reader. If its rows come from Dask, also return that array with a row of chunks for each slice."""
    slices = [reader.slice(start, stop) for start, stop in pairwise(boundaries)]
    if not isinstance(reader.source, DaskReader):
        return slices, None
    array = _checked(reader.source.array)
    sizes = tuple(one.source.shape[0] for one in slices)
    if sizes != array.chunks[0]:
        array = array.rechunk((sizes, *array.chunks[1:]), method="tasks")
    return slices, array


def _checked(array: "da.Array") -> "da.Array":
    """Check the size of each chunk, since cutting one that has other rows than it declares would lose some."""
    import dask.array as da

    axes, sizes = "ij"[: array.ndim], _boxed(array.chunks[0], "sizes")
    meta = _check_chunk(array._meta, None)
    return da.blockwise(_check_chunk, axes, array, axes, sizes, "i", align_arrays=False, meta=meta, token="check")


def _check_chunk(chunk: Block, declared: np.ndarray | None) -> Block:
    if declared is not None and chunk.shape[0] != declared[0]:
        raise ValueError(f"The Dask array declares {declared[0]} rows for a chunk that holds {chunk.shape[0]}.")
    if not is_sparse(chunk):
        return chunk
    from scipy import sparse

    return sparse.csr_matrix(chunk)  # every release of Dask can slice and join this class


def _filled(pending: Reader, chunks: list[Block] | Block) -> Reader:
    """Put a row of chunks in the place of a slice's pending rows."""
    rows = stack(chunks, axis=1) if isinstance(chunks, list) else chunks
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
        slices, array = _split(reader, boundaries)
        if array is None:
            return [DataNode(None, one) for one in slices]
        self._arrays.append(array)
        self._array_tasks.update(array.__dask_graph__())
        nodes: list[Node] = []
        chunk_keys: list[Any] = array.__dask_keys__()
        for pending, keys in zip(slices, chunk_keys, strict=True):
            chunks = List(*map(TaskRef, keys)) if isinstance(keys, list) else TaskRef(keys)
            nodes.append(Task(None, _filled, DataNode(None, pending), chunks))
        return nodes

    def shared(self, value: object) -> Node:
        """Add a value that many tasks need. It travels once to each worker."""
        key = _unique("job")
        self._tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def add(self, name: str, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> list[Key]:
        """Add a task for each sequence of arguments, and return their keys. An argument is a node or a value."""
        prefix, keys = _unique(name), []
        for number, args in enumerate(calls):
            keys.append((prefix, number))
            self._tasks[keys[-1]] = Task(keys[-1], self._context.run, *map(as_node, (function, *args)))
        return list(keys)

    def needed_for(self, keys: Sequence[Key]) -> dict[Key, Any]:
        """Return just the tasks that the keys need."""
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


class _Box:
    """Holds a value in a lazy array's graph. Its random token keeps Dask from taking two arrays for the same one."""

    def __init__(self, value: Any) -> None:
        self.value, self._token = value, uuid.uuid4().hex


def _boxed(values: Sequence[Any], name: str) -> "da.Array":
    """Return a 1-D Dask array with one of the values in each chunk."""
    import dask.array as da

    objects = np.empty(len(values), object)
    for number, value in enumerate(values):
        objects[number] = value
    return da.from_array(objects, chunks=1, name=_unique(name))


def to_dask(reader: Reader) -> "da.Array":
    """Show a reader to users as a Dask array that knows the names of its columns."""
    import dask.array as da

    from streamhash.arrays.named import named

    reader = copy.copy(reader)
    reader.lazy = True
    boundaries = cut([Column(reader, np.asarray)])
    slices, _ = _split(reader, boundaries)
    context = TaskContext.here()
    lineage = Lineage(reader.names, reader.names if len(reader.shape) == 2 else None, reader.file_keys)
    meta: Any = np.empty((0,) * len(reader.shape), reader.dtype)
    if reader.sparse:
        from scipy import sparse

        meta = sparse.csr_array(meta)
    array = da.blockwise(
        _read_slice,
        "ij"[: len(reader.shape)],
        *(_boxed([_Box((one, context)) for one in slices], "slices"), "i"),
        *(_boxed([lineage], "columns"), "c"),  # only so that `source_names` finds it in the graph
        new_axes=dict(zip("j", reader.shape[1:], strict=False)),
        adjust_chunks={"i": tuple(np.diff(boundaries).tolist())},
        concatenate=False,
        meta=meta,
        token="read",
    )
    return named(array, lineage, reader)


def _read_slice(boxed: np.ndarray, lineage: object) -> Block:
    reader, context = boxed[0].value
    return context.run(reader.read, 0, reader.shape[0]).astype(reader.dtype, copy=False)


class Output(NamedTuple):
    """One 2-D result of a query."""

    width: int
    dtype: Any


class LazyJob(NamedTuple):
    """What the tasks behind lazy results do.

    Attributes
    ----------
    answer
        Takes a reader of one part, that part's description, and the number of a share. It returns what `finish` needs.
    finish
        Takes the list of a part's answers from all shares, and returns an array for each output.
    """

    answer: Callable[[Reader, Any, int], Any]
    finish: Callable[[list[Any]], Sequence[np.ndarray]]
    context: TaskContext


def lazy_results(
    job: LazyJob, reader: Reader, parts: list[list[int]] | None, n_shares: int, outputs: Sequence[Output]
) -> "list[da.Array]":
    """Return a Dask array for each output, with a chunk for each part of the reader.

    A part is described by the boundaries of its blocks. If the rows have not been counted, `parts` is None:
    each chunk of the Dask array is then a part, and is described by its number.
    """
    import dask.array as da

    descriptions: Sequence[Any]
    if parts is None:
        assert isinstance(reader.source, DaskReader)
        source: da.Array | None = reader.source.array
        sizes = reader.source.array.chunks[0]
        slices, descriptions = [reader.over(PendingRows(reader.source, 0))] * len(sizes), range(len(sizes))
    else:
        slices, source = _split(reader, [0, *(part[-1] for part in parts)])
        sizes, descriptions = tuple(part[-1] - part[0] for part in parts), parts
    shared = (_boxed([_Box(job)], "job"), "q")
    inputs = [*shared, _boxed(list(zip(slices, descriptions, strict=True)), "parts"), "i"]
    inputs += [_boxed(range(n_shares), "shares"), "s"]
    if source is not None:
        inputs += [source, "ik"]
    common: dict[str, Any] = {"concatenate": False, "align_arrays": False}
    answers = da.blockwise(_answer, "is", *inputs, meta=np.empty((0, 0), object), token="answer", **common)
    inputs = [*shared, answers, "is"]
    finished = da.blockwise(_finish, "i", *inputs, meta=np.empty(0, object), token="finish", **common)
    return [
        da.blockwise(
            _pick,
            "ij",
            *(finished, "i", number, None),
            new_axes={"j": output.width},
            adjust_chunks={"i": sizes},
            meta=np.empty((0, 0), output.dtype),
            token="result",
        )
        for number, output in enumerate(outputs)
    ]


def _answer(shared: list[np.ndarray], part: np.ndarray, share: np.ndarray, chunks: list[Block] | None = None) -> Any:
    job, (reader, description) = shared[0][0].value, part[0]
    if chunks is not None:
        reader = _filled(reader, chunks)
    return job.context.run(job.answer, reader, description, share[0])


def _finish(shared: list[np.ndarray], answers: list[Any]) -> Sequence[np.ndarray]:
    job = shared[0][0].value
    return job.context.run(job.finish, answers)


def _pick(results: Sequence[np.ndarray], number: int) -> np.ndarray:
    return results[number]
