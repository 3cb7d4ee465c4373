"""Answer a query for each row: at once for rows in memory, and as Dask arrays for lazy rows."""

import logging
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.blocks import Block, Convert, Result, stack
from streamhash.arrays.inputs import DaskReader, Lineage, PendingRows
from streamhash.arrays.offsets import ceil_div, pack
from streamhash.runtime import planner, progress
from streamhash.runtime.blocks import Blocks, Column, Preparer, cut, read_bytes
from streamhash.runtime.budget import COPIES_OF_BLOCK, Budget, current_budget
from streamhash.runtime.executors import Executor, current_executor
from streamhash.runtime.passes import Rows
from streamhash.runtime.planner import AS_THEY_ARE, JobBox, Output, one_per_chunk
from streamhash.runtime.threads import TaskContext, in_threads, single_blas, thread_count

logger = logging.getLogger(__name__)
T = TypeVar("T")
Partial = Any  # whatever a query's `chunk` returns
_Answers = Sequence[np.ndarray]  # an array for each output

ALL = slice(None)


class Query(NamedTuple):
    """A question about each row, as three plain functions. By default the prepared rows are the answer."""

    outputs: Sequence[Output]  # the width and dtype of each result
    # Takes a batch of prepared rows and a slice that picks a share of the segments, and returns a partial answer.
    chunk: Callable[[Block, slice], Partial] = lambda block, share: block
    combine: Callable[[list[Partial]], Partial] = operator.itemgetter(0)  # joins the partial answers from all shares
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
    column: Column, function: Convert, output: Output, title: str, row_bytes: float = 0, names: list[str] | None = None
) -> Result:
    """Apply a function to each block. It takes `row_bytes` for each row beyond its input and its output."""
    return run(column.then(function, row_bytes), Query([output]), title, names)[0]


def run(column: Column, query: Query, title: str, names: list[str] | None = None) -> list[Result]:
    """Answer a query for all rows. `title` goes on the progress bar, and `names` on the columns of lazy results."""
    if column.reader.lazy:
        return _answer_lazily(column, query, names)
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

    parts: list[list[int]]  # for each task, the boundaries of its blocks; none if the rows have not been counted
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
    budget = current_budget()
    at_once = budget.tasks_at_once(2 * COPIES_OF_BLOCK * budget.block)
    with single_blas():
        return stack(in_threads(blocks.__getitem__, range(len(blocks)), at_once))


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


def _plan_lazily(column: Column, query: Query) -> _QueryPlan:
    with current_executor() as executor:
        if np.isnan(column.reader.shape[0]):
            state_bytes = _state_bytes(query, executor.budget, executor.slots_per_process)
            return _QueryPlan([], max(1, state_bytes // max(1, query.row_bytes)), 0)
        plan = (_plan_for_workers if executor.remote else _plan_for_threads)(column, query, executor)
    logger.info("Planned %d lazy rows as %d × %d tasks", column.reader.shape[0], len(plan.parts), plan.n_shares)
    return plan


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


class _LazyJob(NamedTuple):
    """The three steps behind lazy results. Only prepared rows, which are small, pass from one task to the next."""

    query: Query
    plan: _QueryPlan
    preparer: Preparer
    extra_row_bytes: float
    context: TaskContext

    def prepare(self, placed: np.ndarray, chunks: list[Block] | None = None) -> np.ndarray:
        """Prepare a block, which comes with its first row, or else a Dask chunk of any size, with its number."""
        place, reader = placed[0]
        if chunks is not None:
            reader = planner.with_chunks(reader, chunks)
        if self.plan.parts:
            blocks = Blocks(reader, [place, place + reader.shape[0]], self.preparer)
        else:
            boundaries = cut([Column(reader, extra_row_bytes=self.extra_row_bytes)])
            blocks = Blocks(reader, boundaries, self.preparer._replace(chunk=place))
        with single_blas():
            return planner.object_array([_prepared(blocks)])

    def answer(self, blocks: np.ndarray, share: np.ndarray) -> _Answers | Partial:
        if self.plan.n_shares == 1:
            return _answer_in_batches(self.query, self.plan.batch_rows, stack(list(blocks)))
        return self.query.chunk(stack(list(blocks)), slice(share[0], None, self.plan.n_shares))

    def finish(self, answers: list[Any]) -> _Answers:
        return answers[0] if self.plan.n_shares == 1 else self.query.finalise(self.query.combine(answers))


def _run_step(name: str, boxed_job: list[np.ndarray], *inputs: Any) -> Any:
    ((box,),) = boxed_job
    return box.value.context.run(getattr(box.value, name), *inputs)


def _answer_lazily(column: Column, query: Query, names: list[str] | None) -> list[Result]:
    """Return a Dask array for each output, with a chunk for each part, or for each chunk of uncounted rows.

    The axes are i for the blocks or parts, s for the shares, j for an output's columns, k for the columns of a
    user's Dask array, and q for the job, which all tasks share.
    """
    import dask.array as da

    from streamhash.runtime.lazy import named

    reader, plan = column.reader, _plan_lazily(column, query)
    job = _LazyJob(query, plan, column.preparer(), column.extra_row_bytes, TaskContext.here(plan.threads))
    boxed_job = one_per_chunk([JobBox(job)], "job")

    def step(name: str, axes: str, *inputs: Any) -> da.Array:
        """Add a step whose chunks hold any objects. The `inputs` are arrays, each followed by its axes."""
        function, meta = partial(_run_step, name), np.empty((0,) * len(axes), object)
        return da.blockwise(function, axes, boxed_job, "q", *inputs, meta=meta, token=name, **AS_THEY_ARE)

    if plan.parts:
        sizes = tuple(part[-1] - part[0] for part in plan.parts)
        boundaries = [0, *(stop for part in plan.parts for stop in part[1:])]
        slices, source = planner.split_rows(reader, boundaries)
        placed = list(zip(boundaries, slices, strict=False))
    else:
        assert isinstance(reader.source, DaskReader)
        source, sizes = reader.source.array, reader.source.array.chunks[0]
        placed = list(enumerate(reader.over(PendingRows(reader.source, size)) for size in sizes))
    chunks = () if source is None else (source, "ik")
    blocks = step("prepare", "i", one_per_chunk(placed, "slices"), "i", *chunks)
    if plan.parts:
        blocks = blocks.rechunk((tuple(len(part) - 1 for part in plan.parts),), method="tasks")
    answers = step("answer", "is", blocks, "i", one_per_chunk(range(plan.n_shares), "shares"), "s")
    finished = step("finish", "i", answers, "is")
    pick = partial(da.blockwise, operator.getitem, "ij", finished, "i", adjust_chunks={"i": sizes}, token="result")
    return [
        named(pick(number, None, new_axes={"j": width}, meta=np.empty((0, 0), dtype)), Lineage(names, names))
        for number, (width, dtype) in enumerate(query.outputs)
    ]
