"""Passes over the aligned columns of a job.

A task takes a part, which is some consecutive blocks that it reads one at a time. Partial results are combined in one
binary tree over the blocks. So the size of the parts, which follows the number of threads, changes no digit.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from dask.typing import Key

from streamhash.arrays.bags import BagReader
from streamhash.arrays.blocks import BadRow, Block
from streamhash.arrays.offsets import pack
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.runtime import cache, progress
from streamhash.runtime.blocks import Blocks, Column, Preparer, cut, read_bytes
from streamhash.runtime.budget import COPIES_OF_BLOCK, current_budget
from streamhash.runtime.executors import Executor, current_executor
from streamhash.runtime.planner import Box, Graph, JobBox, results_of
from streamhash.runtime.scratch import ScratchBlocks, ScratchError, ScratchFile, spill_room
from streamhash.runtime.threads import single_blas

logger = logging.getLogger(__name__)
T = TypeVar("T")
_Combine = Callable[[T, T], T]

# Both are powers of two, so that parts and their combinations are branches of the one tree.
_FAN_IN = 4
_MAX_BLOCKS_IN_PART = 32
_PARTS_PER_SLOT = 4  # evens out the threads' loads
_SMALL_RESULTS = 1 << 20  # up to this size, the results of all parts may be combined in the client
_COPIES_OF_RESULT = 4  # combining two results takes both, their sum and a temporary


def add(first: Any, second: Any) -> Any:
    """Add two arrays, two lists, or two tuples of them."""
    return tuple(map(add, first, second)) if isinstance(first, tuple) else first + second


def _tree(leaf: Callable[[int], T], start: int, stop: int, combine: _Combine[T]) -> T:
    if stop - start == 1:
        return leaf(start)
    middle = start + _power_of_two(stop - start - 1)
    return combine(_tree(leaf, start, middle, combine), _tree(leaf, middle, stop, combine))


def _power_of_two(limit: int) -> int:
    """Return the largest power of two that does not exceed the limit, and at least 1."""
    return 1 << (max(1, limit).bit_length() - 1)


def _combine_all(results: list[T], combine: _Combine[T]) -> T:
    return _tree(results.__getitem__, 0, len(results), combine)


class _Pass(NamedTuple):
    """What the tasks of one pass share."""

    function: Callable[..., Any]
    preparers: dict[str, Preparer]
    numbered: bool = False
    combine: _Combine[Any] = add


def _apply(boxed: Box, boundaries: list[int], numbers: range, *inputs: Reader | Sequence[Block]) -> Any:
    """Apply the job to some blocks of a part. Each column comes as a reader, or as blocks that have been kept."""
    job: _Pass = boxed.value
    columns = [
        Blocks(rows, boundaries, preparer) if isinstance(rows, Reader) else rows
        for rows, preparer in zip(inputs, job.preparers.values(), strict=True)
    ]

    def apply(number: int) -> Any:
        blocks = [column[number] for column in columns]
        try:
            return job.function(*blocks, boundaries[number]) if job.numbered else job.function(*blocks)
        except BadRow as fault:
            preparer = job.preparers.get(fault.array)
            raise fault.placed(boundaries[number], preparer.names if preparer else None) from None

    with single_blas():
        return _tree(apply, numbers.start, numbers.stop, job.combine)


def _keep_part(holder: Callable[[Blocks], T], preparer: Preparer, boundaries: list[int], reader: Reader) -> T:
    return holder(Blocks(reader, boundaries, preparer))


def _joined_lists(finish: Callable[[list[Any]], T], parts: list[list[Any]]) -> T:
    return finish([result for part in parts for result in part])


class Rows(ExitStack[None]):
    """The rows of one job, cut into blocks. Use it in a `with` block, which frees what was kept between passes.

    The named `columns` have equally many rows, and the blocks follow the first. Only a stored chunk that is left whole
    exceeds `max_part_rows` in a task. Without an `executor`, the passes run where Dask's settings say.
    """

    def __init__(
        self, columns: dict[str, Column], max_part_rows: int | None = None, executor: Executor | None = None
    ) -> None:
        super().__init__()
        self.columns = {name: replace(column, reader=column.reader.with_sizes()) for name, column in columns.items()}
        readers = {name: column.reader for name, column in self.columns.items()}
        (first, leader), *others = readers.items()
        self.n = leader.shape[0]  # the number of rows
        for name, reader in others:
            if reader.shape[0] != self.n:
                are_bags = isinstance(leader, BagReader)
                count = f"There are {self.n} bags" if are_bags else f"{first} have {self.n} rows"
                raise ValueError(f"{count}, but {name} have {reader.shape[0]}.")

        boundaries = cut(list(self.columns.values()), max_part_rows)
        block_rows = max(1, int(np.diff(boundaries).max()))
        # The size of the largest block, over all columns.
        self.block_bytes = max(1, int(block_rows * sum(column.row_bytes for column in self.columns.values())))
        self._task_bytes = COPIES_OF_BLOCK * self.block_bytes + read_bytes(list(self.columns.values()), boundaries)

        on_dask = any(reader.on_dask for reader in readers.values())
        in_memory = leader.in_memory and not on_dask
        self.executor = executor or self.enter_context(current_executor(in_memory))
        max_blocks = min(
            1 if leader.on_dask else _MAX_BLOCKS_IN_PART,
            len(boundaries) // (_PARTS_PER_SLOT * self.executor.slots),
            self.executor.budget.part // self.block_bytes,
            (max_part_rows or self.n) // block_rows,
        )
        size = _power_of_two(max_blocks)
        # For each task of a pass, the boundaries of its blocks.
        self.parts = [boundaries[start : start + size + 1] for start in range(0, len(boundaries) - 1, size)]

        self._inputs = Graph()
        part_boundaries = [0, *(part[-1] for part in self.parts)]
        self._nodes = {name: self._inputs.slices(reader, part_boundaries) for name, reader in readers.items()}
        self.callback(self._nodes.clear)
        sizes = self.n, len(boundaries) - 1, self.block_bytes, len(self.parts), self.executor.budget
        logger.info("Planned %d rows as %d blocks of up to %d bytes, in %d tasks, under %s", *sizes)

    def reduce(
        self,
        function: Callable[..., T],
        names: Sequence[str],
        combine: _Combine[T] = add,
        numbered: bool = False,
        result_bytes: float = 0,
    ) -> T:
        """Make one pass, and move the progress bar one step.

        `function` takes a block of each named column and, if `numbered`, the number of its first row. `combine` joins
        the results of earlier and later rows. If the tree's pending results of `result_bytes` each would not fit the
        budget, they are combined one after another instead, which changes only the rounding.
        """
        levels = sum(len(part) - 1 for part in self.parts).bit_length()
        task_bytes = self._task_bytes + (_COPIES_OF_RESULT + 2 * levels) * result_bytes
        if result_bytes and task_bytes > current_budget().work and not self.executor.remote:
            results = self.stream(function, names, numbered, result_bytes)
            total = next(results)
            for result in results:  # functools.reduce would keep two more results alive
                total = combine(total, result)
                del result
            return total
        graph, job = self._inputs.branch(), _Pass(function, self._preparers(names), numbered, combine)
        if len(names) == 1 and 0 < result_bytes * len(self.parts) <= _SMALL_RESULTS:
            of_parts = [partial(_apply, Box(job), part, range(len(part) - 1)) for part in self.parts]
            if small := self.executor.call_on_kept(of_parts, self._nodes[names[0]]):
                progress.advance(1)
                return _combine_all(small, combine)
        keys = parts = self._add_tasks(graph, job)
        while len(keys) > 1:
            calls = [(results_of(keys[start : start + _FAN_IN]), combine) for start in range(0, len(keys), _FAN_IN)]
            keys = graph.add("combine", _combine_all, calls)
        return self.executor.run(graph, keys, task_bytes, watched=parts)[0]

    def collect(self, function: Callable[..., T], names: Sequence[str]) -> list[T]:
        """Make one pass, and return each block's result in order."""
        return self.reduce(lambda *blocks: [function(*blocks)], names)

    def stream(
        self, function: Callable[..., T], names: Sequence[str], numbered: bool = False, result_bytes: float = 0
    ) -> Iterator[T]:
        """Make one pass as `reduce` does, but yield each block's result in order. A few are computed at a time."""
        graph = self._inputs.branch()
        keys = self._add_tasks(graph, _Pass(function, self._preparers(names), numbered), for_each_block=True)
        task_bytes = self._task_bytes + _COPIES_OF_RESULT * result_bytes
        # Where the tasks run in other processes, only their results take room in this one.
        wave_bytes = 2 * max(result_bytes, self.block_bytes) if self.executor.remote else task_bytes
        wave = min(2 * self.executor.slots, current_budget().tasks_at_once(wave_bytes))
        for start in range(0, len(keys), wave):
            some = keys[start : start + wave]
            yield from self.executor.run(graph, some, task_bytes, steps=len(some) / len(keys))

    def gather(
        self, function: Callable[..., Any], finish: Callable[[list[Any]], T], max_rows: int, task_bytes: float
    ) -> list[T]:
        """Make one pass over all columns, and finish the results of about `max_rows` rows together, where they are."""
        graph = self._inputs.branch()
        parts = self._add_tasks(graph, _Pass(lambda *blocks: [function(*blocks)], self._preparers(self.columns)))
        groups = pack([part[-1] - part[0] for part in self.parts], max_rows)
        keys = graph.add("finish", _joined_lists, [(finish, results_of(parts[group])) for group in groups])
        return self.executor.run(graph, keys, max(task_bytes, self._task_bytes), watched=[*parts, *keys])

    def _preparers(self, names: Iterable[str]) -> dict[str, Preparer]:
        return {name: self.columns[name].preparer() for name in names}

    def _add_tasks(self, graph: Graph, job: _Pass, for_each_block: bool = False) -> list[Key]:
        """Add a task for each part, or for each of its blocks."""
        shared, calls = graph.shared(JobBox(job)), []
        for part, *inputs in zip(self.parts, *(self._nodes[name] for name in job.preparers), strict=True):
            size = 1 if for_each_block else len(part) - 1
            calls += [(shared, part, range(first, first + size), *inputs) for first in range(0, len(part) - 1, size)]
        return graph.add("map" if for_each_block else "part", _apply, calls)

    def keep(self, name: str) -> None:
        """Hold a column for many passes: in memory within the budget, then in a scratch file. The rest is reread."""
        column = self.columns[name]
        reader = column.reader
        is_array = self.n and isinstance(reader, ArrayReader) and not reader.sparse
        if is_array and np.may_share_memory(column.prepare(reader.read(0, 2)), reader.read(0, self.n)):
            return  # its blocks are mere views of an array in memory
        room = self.executor.room
        if not self.executor.remote:
            cache.make_room(min(room, int(self.n * column.row_bytes)))
        in_memory = kept = self._keep_parts(name, 0, list, room)
        can_spill = not (self.executor.remote or reader.in_memory or reader.mapped)
        if kept < len(self.parts) and can_spill and (room := spill_room()):
            try:
                file = self.enter_context(closing(ScratchFile()))
                kept = self._keep_parts(name, kept, partial(ScratchBlocks, file), room)
            except ScratchError as error:
                logger.info("Spilling has stopped, so the other %s are read again in each pass. %s", name, error)
        logger.info("Of %d parts, %d stay in memory and %d spill", len(self.parts), in_memory, kept - in_memory)

    def _keep_parts(self, name: str, first: int, holder: Callable[[Blocks], Any], room: int) -> int:
        """Put held blocks in place of the parts from `first` on, until `room` is used. Returns the next part.

        The size of a sparse part is known only once it has been read, so the waves of parts start small.
        """
        nodes, done, used = self._nodes[name], first, 0
        part_bytes = self.block_bytes * (len(self.parts[0]) - 1)
        wave = min(self.executor.slots, max(1, room // part_bytes)) if room else 0
        while wave := min(wave, len(nodes) - done):
            graph = self._inputs.branch()
            preparer = self.columns[name].preparer()
            calls = [(holder, preparer, self.parts[index], nodes[index]) for index in range(done, done + wave)]
            kept, size = self.executor.keep(graph, graph.add("keep", _keep_part, calls), self._task_bytes)
            nodes[done : done + wave] = kept
            done, used = done + wave, used + size
            parts_that_fit = (room - used) * (done - first) // max(1, used)
            wave = max(0, min(4 * wave, parts_that_fit))
        return done
