"""Answer a query for each row: at once for rows in memory, and as Dask arrays for lazy rows."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.names import Lineage
from streamhash.arrays.offsets import ceil_div, pack
from streamhash.arrays.readers import Reader
from streamhash.arrays.types import Block, Result
from streamhash.arrays.values import stack
from streamhash.runtime import progress
from streamhash.runtime.blocks import Blocks, Column, Preparer, cut, read_bytes
from streamhash.runtime.budget import COPIES_OF_BLOCK, Budget, current_budget
from streamhash.runtime.executors import Executor, current_executor
from streamhash.runtime.passes import Rows
from streamhash.runtime.planner import LazyJob, Output, lazy_results
from streamhash.runtime.threads import TaskContext, in_threads, single_blas, thread_count

logger = logging.getLogger(__name__)
T = TypeVar("T")
Partial = Any  # whatever a query's `chunk` returns
Answers = Sequence[np.ndarray]  # an array for each output

ALL = slice(None)


def _unchanged(block: Block, share: slice) -> Partial:
    return block


def _only(partials: list[Partial]) -> Partial:
    (partial_answer,) = partials
    return partial_answer


def _alone(partial_answer: Partial) -> Answers:
    return [partial_answer]


class Query(NamedTuple):
    """A question about each row, as three plain functions. By default the prepared rows are the answer.

    Attributes
    ----------
    outputs
        The width and dtype of each result.
    chunk
        Takes a batch of prepared rows and a slice that picks a share of the segments, and returns a partial answer.
    combine
        Joins the partial answers for one batch from all shares.
    finalise
        Turns the whole answer into an array for each output.
    row_bytes
        The memory that a row of a batch takes in those three.
    max_shares
        How many tasks can share the work on one batch.
    reads_store
        Whether each batch reads the store again, as it does not fit the cache. Batches are then as large as can be.
    """

    outputs: Sequence[Output]
    chunk: Callable[[Block, slice], Partial] = _unchanged
    combine: Callable[[list[Partial]], Partial] = _only
    finalise: Callable[[Partial], Answers] = _alone
    row_bytes: int = 0
    max_shares: int = 1
    reads_store: bool = False


def map_rows(
    column: Column,
    function: Callable[[Block], np.ndarray],
    output: Output,
    title: str,
    row_bytes: float = 0,
    names: list[str] | None = None,
) -> Result:
    """Apply a function to each block. It takes `row_bytes` for each row beyond its input and its output."""
    return run(column.then(function, row_bytes), Query([output]), title, names)[0]


def run(column: Column, query: Query, title: str, names: list[str] | None = None) -> list[Result]:
    """Answer a query for all rows. `title` goes on the progress bar, and `names` on the columns of lazy results."""
    if column.reader.lazy:
        return _plan_lazily(column, query, names)
    if column.reader.shape[0] <= 1:  # a service asks for one row at a time, so spare it the planning
        blocks = Blocks(column.reader, [0, column.reader.shape[0]], column.preparer())
        return list(query.finalise(query.chunk(blocks[0], ALL)))
    return list(_answer_now(column, column.preparer(), query, title))


def each_block(column: Column, function: Callable[[Block], T], title: str) -> list[T]:
    """Return a function's result for each block, computed now. The results may have any shape."""
    if not column.reader.lazy:
        return [function(block) for block in Blocks(column.reader, cut([column]), column.preparer())]
    with Rows({"rows": column}) as rows, progress.progress(title, 1):
        return rows.reduce(lambda block: [function(block)], ["rows"])


class _Plan(NamedTuple):
    """How the rows of a query are divided."""

    parts: list[list[int]]  # for each task, the boundaries of its blocks
    batch_rows: int
    task_bytes: float


def _plan(column: Column, query: Query, state_bytes: int, max_rows: int | None = None) -> _Plan:
    """Cut the rows into blocks, and join those into parts if a batch is to be larger than a block."""
    output_bytes = sum(output.width * np.dtype(output.dtype).itemsize for output in query.outputs)
    column = Column(column.reader, column.prepare, column.extra_row_bytes + output_bytes)
    boundaries = cut([column], max_rows)
    sizes = np.diff(boundaries).tolist()
    batch_rows = max(1, state_bytes // query.row_bytes if query.row_bytes else max(sizes))
    groups = pack(sizes, min(batch_rows, max_rows or batch_rows) if query.reads_store else 0)
    task_bytes = COPIES_OF_BLOCK * max(sizes) * column.row_bytes + read_bytes([column], boundaries)
    task_bytes += min(batch_rows, boundaries[-1]) * query.row_bytes
    return _Plan([boundaries[group.start : group.stop + 1] for group in groups], batch_rows, task_bytes)


def _state_bytes(query: Query, budget: Budget, tasks: int = 1) -> int:
    """Return the memory for the state of one batch, if this many tasks run in a process at once."""
    return budget.search_state // tasks if query.reads_store else min(budget.block, budget.search_state // tasks)


def _prepared(blocks: Blocks) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    with single_blas():
        return stack(in_threads(blocks.__getitem__, range(len(blocks)), current_budget().blocks_at_once))


def _answer_part(query: Query, batch_rows: int, blocks: Blocks) -> Answers:
    rows = _prepared(blocks)
    if rows.shape[0] <= batch_rows:
        return query.finalise(query.chunk(rows, ALL))
    starts = range(0, rows.shape[0], batch_rows)
    answers = [query.finalise(query.chunk(rows[start : start + batch_rows], ALL)) for start in starts]
    return [np.concatenate(batches) for batches in zip(*answers, strict=True)]


def _answer_now(column: Column, preparer: Preparer, query: Query, title: str) -> Answers:
    budget, reader = current_budget(), column.reader
    plan = _plan(column, query, _state_bytes(query, budget))
    if len(plan.parts) == 1:
        return _answer_part(query, plan.batch_rows, Blocks(reader, plan.parts[0], preparer))
    results = [np.empty((reader.shape[0], output.width), output.dtype) for output in query.outputs]

    def fill(part: list[int]) -> None:
        blocks = Blocks(reader.slice(part[0], part[-1]), part, preparer)
        for result, answer in zip(results, _answer_part(query, plan.batch_rows, blocks), strict=True):
            result[part[0] : part[-1]] = answer
        progress.advance(1)

    # A search can use the threads inside each part. That is better if parts are few, or would each read the store.
    is_search = query.row_bytes > 0
    threads_inside = is_search and (query.reads_store or len(plan.parts) < 2 * thread_count())
    logger.debug("%s %d rows in %d parts, in batches of %d", title, reader.shape[0], len(plan.parts), plan.batch_rows)
    with progress.progress(title, len(plan.parts)), single_blas():
        in_threads(fill, plan.parts, 1 if threads_inside else budget.tasks_at_once(plan.task_bytes))
    return results


def _plan_lazily(column: Column, query: Query, names: list[str] | None) -> list[Result]:
    from streamhash.arrays.named import named

    if np.isnan(column.reader.shape[0]):
        answer = partial(_answer_chunk, query, column.preparer(), column.extra_row_bytes)
        job = LazyJob(answer, _only, TaskContext.here())
        results = lazy_results(job, column.reader, None, 1, query.outputs)
    else:
        with current_executor() as executor:
            plan, n_shares, threads = _spread(column, query, executor)
        logger.info("Planned %d lazy rows as %d × %d tasks", column.reader.shape[0], len(plan.parts), n_shares)
        answer = partial(_answer_share, query, column.preparer(), plan.batch_rows, n_shares)
        job = LazyJob(answer, _only if n_shares == 1 else partial(_merge, query), TaskContext.here(threads))
        results = lazy_results(job, column.reader, plan.parts, n_shares, query.outputs)
    return [named(result, Lineage(names)) for result in results]


def _spread(column: Column, query: Query, executor: Executor) -> tuple[_Plan, int, int]:
    """Plan lazy rows so that every slot has work. Returns the plan, the shares of a part, and the threads of a task."""
    budget, slots = executor.budget, executor.slots
    if not executor.remote:
        alone = _plan(column, query, _state_bytes(query, budget))
        if len(alone.parts) == 1:
            return alone, 1, slots
    state_bytes = _state_bytes(query, budget, executor.slots_per_process)
    plan = _plan(column, query, state_bytes)
    if not query.row_bytes or len(plan.parts) >= slots:
        return plan, 1, 1
    if not executor.remote:
        return plan, 1, slots // len(plan.parts)
    # Workers share the segments, so that each reads only some. One task then holds all partial answers of a part.
    shared = _plan(column, query, state_bytes, max(1, budget.block // query.row_bytes))
    partial_bytes = max(part[-1] - part[0] for part in shared.parts) * query.row_bytes
    n_shares = min(query.max_shares, ceil_div(slots, len(shared.parts)), budget.work // max(1, partial_bytes))
    if n_shares > 1:
        return shared, n_shares, 1
    return _plan(column, query, state_bytes, ceil_div(column.reader.shape[0], slots)), 1, 1


def _answer_share(
    query: Query, preparer: Preparer, batch_rows: int, n_shares: int, reader: Reader, part: list[int], share: int
) -> Answers | Partial:
    blocks = Blocks(reader, part, preparer)
    with single_blas():
        if n_shares == 1:
            return _answer_part(query, batch_rows, blocks)
        return query.chunk(_prepared(blocks), slice(share, None, n_shares))


def _merge(query: Query, partials: list[Partial]) -> Answers:
    return query.finalise(query.combine(partials))


def _answer_chunk(
    query: Query, preparer: Preparer, extra_row_bytes: float, reader: Reader, chunk: int, share: int
) -> Answers:
    """Answer a Dask chunk whose size was not known when the query was planned."""
    column = Column(reader, preparer.prepare, extra_row_bytes)
    with progress.hidden(), single_blas():
        return _answer_now(column, preparer._replace(chunk=chunk), query, "")
