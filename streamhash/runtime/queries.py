"""Answer a query for each row: at once for rows in memory, and as Dask arrays for lazy rows."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.blocks import Block, Result, stack
from streamhash.arrays.inputs import Lineage
from streamhash.arrays.offsets import ceil_div, pack
from streamhash.arrays.readers import Reader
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
_Answers = Sequence[np.ndarray]  # an array for each output

ALL = slice(None)


def _only(partials: list[Partial]) -> Partial:
    (partial_answer,) = partials
    return partial_answer


class Query(NamedTuple):
    """A question about each row, as three plain functions. By default the prepared rows are the answer."""

    outputs: Sequence[Output]  # the width and dtype of each result
    # Takes a batch of prepared rows and a slice that picks a share of the segments, and returns a partial answer.
    chunk: Callable[[Block, slice], Partial] = lambda block, share: block
    combine: Callable[[list[Partial]], Partial] = _only  # joins the partial answers for one batch from all shares
    finalise: Callable[[Partial], _Answers] = lambda whole: [whole]  # gives an array for each output
    row_bytes: int = 0  # the memory that a row of a batch takes in those three
    max_shares: int = 1  # how many tasks can share the work on one batch
    # Whether each batch reads the store again, as it does not fit the cache. Batches are then as large as can be.
    reads_store: bool = False
    best_batch: int = 0  # batches gain from having up to this many rows in any case

    def answer(self, rows: Block) -> _Answers:
        """Answer for a few prepared rows, in this thread."""
        return self.finalise(self.chunk(rows, ALL))

    def then(self, function: Callable[[np.ndarray], np.ndarray], output: Output) -> "Query":
        """Return the query whose one result is a function of this one's first, which is applied to each batch."""
        return self._replace(outputs=[output], finalise=lambda whole: [function(self.finalise(whole)[0])])

    def of_codes(self, finish: Callable[..., np.ndarray], output: Output, row_bytes: int = 0) -> "Query":
        """Return the query for rows that have `codes` for this one. Its result is `finish(rows, *answers)`.

        That takes `row_bytes` more for each row of a batch.
        """
        return self._replace(
            outputs=[output],
            chunk=lambda rows, share: (rows, self.chunk(rows.codes, share)),
            combine=lambda pairs: (pairs[0][0], self.combine([answer for _, answer in pairs])),
            finalise=lambda pair: [finish(pair[0], *self.finalise(pair[1]))],
            row_bytes=self.row_bytes + row_bytes,
        )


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
        return list(query.answer(blocks[0]))
    return list(_answer_now(column, query, title))


def each_block(column: Column, function: Callable[[Block], T], title: str) -> list[T]:
    """Return a function's result for each block, computed now. The results may have any shape."""
    if not column.reader.lazy:
        return [function(block) for block in Blocks(column.reader, cut([column]), column.preparer())]
    with Rows({"rows": column}) as rows, progress.progress(title, 1):
        return rows.collect(function, ["rows"])


class _QueryPlan(NamedTuple):
    """How the work of a query is divided."""

    parts: list[list[int]]  # for each task, the boundaries of its blocks
    batch_rows: int  # the most rows that are searched at once
    task_bytes: float  # the memory that a task takes
    n_shares: int = 1  # how many tasks share the segments for each part
    threads: int = 1  # how many threads a lazy task may use


def _plan(column: Column, query: Query, state_bytes: int, max_rows: int | None = None) -> _QueryPlan:
    """Cut the rows into blocks, and join those into parts if a batch is to be larger than a block."""
    output_bytes = sum(output.width * np.dtype(output.dtype).itemsize for output in query.outputs)
    column = Column(column.reader, column.prepare, column.extra_row_bytes + output_bytes)
    boundaries = cut([column], max_rows)
    sizes = np.diff(boundaries).tolist()
    batch_rows = max(1, state_bytes // query.row_bytes if query.row_bytes else max(sizes))
    part_rows = min(batch_rows, max_rows or batch_rows)
    groups = pack(sizes, part_rows if query.reads_store else min(part_rows, query.best_batch))
    task_bytes = COPIES_OF_BLOCK * max(sizes) * column.row_bytes + read_bytes([column], boundaries)
    task_bytes += min(batch_rows, boundaries[-1]) * query.row_bytes
    return _QueryPlan([boundaries[group.start : group.stop + 1] for group in groups], batch_rows, task_bytes)


def _state_bytes(query: Query, budget: Budget, tasks: int = 1) -> int:
    """Return the memory for the state of one batch, if this many tasks run in a process at once."""
    most = budget.search_state // tasks
    return most if query.reads_store else min(most, max(budget.block, query.best_batch * query.row_bytes))


def _prepared(blocks: Blocks) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    with single_blas():
        return stack(in_threads(blocks.__getitem__, range(len(blocks)), current_budget().blocks_at_once))


def _answer_in_batches(query: Query, batch_rows: int, rows: Block) -> _Answers:
    if rows.shape[0] <= batch_rows:
        return query.answer(rows)
    starts = range(0, rows.shape[0], batch_rows)
    answers = [query.answer(rows[start : start + batch_rows]) for start in starts]
    return [np.concatenate(batches) for batches in zip(*answers, strict=True)]


def _answer_now(column: Column, query: Query, title: str) -> _Answers:
    budget, reader, preparer = current_budget(), column.reader, column.preparer()
    plan = _plan(column, query, _state_bytes(query, budget))
    if len(plan.parts) == 1:
        return _answer_in_batches(query, plan.batch_rows, _prepared(Blocks(reader, plan.parts[0], preparer)))
    results = [np.empty((reader.shape[0], output.width), output.dtype) for output in query.outputs]

    def fill(part: list[int]) -> None:
        rows = _prepared(Blocks(reader.slice(part[0], part[-1]), part, preparer))
        for result, answer in zip(results, _answer_in_batches(query, plan.batch_rows, rows), strict=True):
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
    from streamhash.runtime.lazy import named

    prepare: Callable[[Reader, int], Block]
    with current_executor() as executor:
        if np.isnan(column.reader.shape[0]):
            state_bytes = _state_bytes(query, executor.budget, executor.slots_per_process)
            parts, plan = None, _QueryPlan([], max(1, state_bytes // max(1, query.row_bytes)), 0)
            prepare = partial(_prepare_chunk, column.preparer(), column.extra_row_bytes)
        else:
            plan = (_plan_for_workers if executor.remote else _plan_for_threads)(column, query, executor)
            parts = plan.parts
            prepare = partial(_prepare_block, column.preparer(), [start for part in parts for start in part[:-1]])
            logger.info("Planned %d lazy rows as %d × %d tasks", column.reader.shape[0], len(parts), plan.n_shares)
    answer = partial(_answer_share, query, plan.batch_rows, plan.n_shares)
    finish = _only if plan.n_shares == 1 else partial(_merge, query)
    job = LazyJob(prepare, answer, finish, TaskContext.here(plan.threads))
    results = lazy_results(job, column.reader, parts, plan.n_shares, query.outputs)
    return [named(result, Lineage(names, names)) for result in results]


def _plan_for_threads(column: Column, query: Query, executor: Executor) -> _QueryPlan:
    """Plan a lazy query in this process. If there are fewer parts than threads, each task searches on several."""
    plan = _plan(column, query, _state_bytes(query, executor.budget))
    if len(plan.parts) > 1:  # then they run side by side, and share the budget
        plan = _plan(column, query, _state_bytes(query, executor.budget, executor.slots))
    return plan._replace(threads=max(1, executor.slots // len(plan.parts)))


def _plan_for_workers(column: Column, query: Query, executor: Executor) -> _QueryPlan:
    """Plan a lazy query on other processes.

    If there are fewer parts than slots, tasks share the segments so that each reads only some, or else the rows.
    """
    budget, slots = executor.budget, executor.slots
    state_bytes = _state_bytes(query, budget, executor.slots_per_process)
    plan = _plan(column, query, state_bytes)
    if not query.row_bytes or len(plan.parts) >= slots:
        return plan
    plan = _plan(column, query, state_bytes, max_rows=max(1, budget.block // query.row_bytes))
    partial_bytes = max(part[-1] - part[0] for part in plan.parts) * query.row_bytes
    partials_that_fit = budget.work // max(1, partial_bytes)  # one task holds all partial answers of a part
    n_shares = min(query.max_shares, ceil_div(slots, len(plan.parts)), partials_that_fit)
    if n_shares > 1:
        return plan._replace(n_shares=n_shares)
    return _plan(column, query, state_bytes, max_rows=ceil_div(column.reader.shape[0], slots))


def _prepare_block(preparer: Preparer, starts: list[int], reader: Reader, number: int) -> Block:
    with single_blas():
        return Blocks(reader, [starts[number], starts[number] + reader.shape[0]], preparer)[0]


def _prepare_chunk(preparer: Preparer, extra_row_bytes: float, reader: Reader, number: int) -> Block:
    """Prepare a Dask chunk whose size was not known when the query was planned."""
    boundaries = cut([Column(reader, preparer.prepare, extra_row_bytes)])
    with single_blas():
        return _prepared(Blocks(reader, boundaries, preparer._replace(chunk=number)))


def _answer_share(query: Query, batch_rows: int, n_shares: int, blocks: list[Block], share: int) -> _Answers | Partial:
    if n_shares == 1:
        return _answer_in_batches(query, batch_rows, stack(blocks))
    return query.chunk(stack(blocks), slice(share, None, n_shares))


def _merge(query: Query, partials: list[Partial]) -> _Answers:
    return query.finalise(query.combine(partials))
