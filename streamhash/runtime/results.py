"""Map a function over rows, giving NumPy arrays for rows in memory and Dask arrays for lazy rows."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import getitem
from typing import Any

import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef

from streamhash.arrays.dask_reader import DaskReader
from streamhash.arrays.readers import Reader
from streamhash.arrays.values import BadRow
from streamhash.runtime import progress
from streamhash.runtime.blocks import Blocks, Column, block_bytes, cut
from streamhash.runtime.process import single_blas
from streamhash.runtime.resources import as_task, configured_memory, in_threads, memory_budget, thread_count
from streamhash.runtime.rows import Rows, unique_name
from streamhash.runtime.scheduler import current_scheduler

Output = tuple[int, Any]  # the columns and the dtype of a result


class RowJob:
    """What to compute for each block of rows. Whatever it needs travels with it, once, to each worker."""

    outputs: Sequence[Output]
    working_bytes = 0  # that a row takes while it is being computed
    pieces = 1  # how many tasks can share the work on one block
    piece_row_bytes = 0  # the size of such a task's result

    def __call__(self, block: Any) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def piece(self, block: Any, piece: int, pieces: int) -> Any:
        raise NotImplementedError

    def merge(self, results: list[Any]) -> Sequence[np.ndarray]:
        raise NotImplementedError


class Mapped(RowJob):
    """A job that is one function with one result."""

    def __init__(self, function: Callable[[Any], np.ndarray], columns: int, dtype: Any, working_bytes: int = 0) -> None:
        self._function, self.outputs, self.working_bytes = function, [(columns, dtype)], working_bytes

    def __call__(self, block: Any) -> Sequence[np.ndarray]:
        return [self._function(block)]


def map_rows(column: Column, job: RowJob, title: str) -> list[Any]:
    return _lazily(column, job) if column.reader.lazy else _now(column, job, title)


def each_block(column: Column, function: Callable[[Any], Any], title: str) -> list[Any]:
    """The function's results for all blocks, computed now. They may have any shape."""
    if not column.reader.lazy:
        blocks = Blocks((column.reader, 0), cut([column]), column.prepare)
        return [function(block) for block in blocks]
    with Rows({"rows": column}) as rows, progress.progress(title, 1):
        return rows.reduce(lambda block: [function(block)], ["rows"])


def _output_bytes(job: RowJob) -> int:
    return job.working_bytes + sum(columns * np.dtype(dtype).itemsize for columns, dtype in job.outputs)


def _now(column: Column, job: RowJob, title: str) -> list[np.ndarray]:
    n = column.reader.shape[0]

    def compute(start: int, stop: int) -> Sequence[np.ndarray]:
        try:
            return job(column.prepare(column.reader.read(start, stop)))
        except BadRow as fault:
            raise fault.placed(start) from None

    runs = list(pairwise(cut([column], _output_bytes(job)))) if n > 1 else [(0, n)]
    if len(runs) == 1:
        return list(compute(0, n))
    results = [np.empty((n, columns), dtype) for columns, dtype in job.outputs]

    def fill(run: tuple[int, int]) -> None:
        for result, values in zip(results, compute(*run), strict=True):
            result[run[0] : run[1]] = values
        progress.advance(1)

    # With too few blocks to go round, a search does better to use the threads inside each.
    inside = job.piece_row_bytes and len(runs) < 2 * thread_count()
    threads = 1 if inside else max(1, memory_budget() // 8 // block_bytes())
    with progress.progress(title, len(runs)), single_blas():
        in_threads(fill, runs, threads)
    return results


def _on_window(
    job: RowJob,
    window: tuple[Reader, int],
    place: tuple[Any, ...],
    prepare: Callable[[Any], Any],
    *piece: int,
) -> Any:
    (reader, first), (start, size, chunk) = window, place
    try:
        block = prepare(reader.read(first, first + (reader.shape[0] if size is None else size)))
        with single_blas():
            return job.piece(block, *piece) if piece else job(block)
    except BadRow as fault:
        raise fault.placed(start, chunk) from None


def _merge(job: RowJob, results: list[Any]) -> Sequence[np.ndarray]:
    return job.merge(results)


def _lazily(column: Column, job: RowJob) -> list[Any]:
    import dask.array as da

    reader, name, memory = column.reader, unique_name("rows"), configured_memory()
    graph: dict[Any, Any] = {f"job-{name}": DataNode(f"job-{name}", job)}
    shared, pieces = TaskRef(f"job-{name}"), 1
    places: list[tuple[Any, ...]]
    if isinstance(reader, DaskReader) and not reader.sized:
        places = [(0, None, chunk) for chunk in range(reader.array.numblocks[0])]
        windows = [reader.whole_chunk(chunk, graph) for _, _, chunk in places]
    else:
        scheduler = current_scheduler()
        scheduler.close()
        edges = cut([column], _output_bytes(job))
        if len(edges) <= scheduler.slots and job.pieces > 1:  # too few blocks to keep every thread busy
            edges = cut([column], job.piece_row_bytes)
            pieces = min(job.pieces, -(-scheduler.slots // (len(edges) - 1)))
        places = [(start, stop - start, None) for start, stop in pairwise(edges)]
        windows = [reader.window(start, stop, graph, scheduler.remote) for start, stop in pairwise(edges)]
    for block, (window, place) in enumerate(zip(windows, places, strict=True)):
        call = (as_task, memory, _on_window, shared, window, DataNode(None, place), column.prepare)
        if pieces == 1:
            graph[name, block] = Task((name, block), *call)
            continue
        keys = [(f"piece-{name}", block, piece) for piece in range(pieces)]
        graph.update({key: Task(key, *call, key[2], pieces) for key in keys})
        graph[name, block] = Task((name, block), as_task, memory, _merge, shared, List(*map(TaskRef, keys)))
    sizes = tuple(np.nan if size is None else size for _, size, _ in places)
    arrays = []
    for output, (columns, dtype) in enumerate(job.outputs):
        result = f"result{output}-{name}"
        picks = {
            (result, block, 0): Task((result, block, 0), getitem, TaskRef((name, block)), output)
            for block in range(len(places))
        }
        arrays.append(da.Array(graph | picks, result, (sizes, (columns,)), meta=np.empty((0, 0), dtype)))
    return arrays
