"""Aligned columns, cut into blocks, with reductions over them.

A task takes a part: a run of blocks that it reads one at a time. Partial results are always combined in the
same binary tree over the blocks, so the size of the parts, which follows the threads, changes no digit.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef

from streamhash.arrays.values import BadRow
from streamhash.runtime import cache
from streamhash.runtime.blocks import Blocks, Column, cut
from streamhash.runtime.process import single_blas
from streamhash.runtime.resources import as_task, configured_memory
from streamhash.runtime.scheduler import current_scheduler
from streamhash.runtime.spill import NoRoom, SpillFile

_FAN_IN = 4  # a power of two, like the blocks in a part
_MOST_BLOCKS_IN_PART = 32


def add(first: Any, second: Any) -> Any:
    """The sum of two arrays, or of two tuples of them."""
    return tuple(map(add, first, second)) if isinstance(first, tuple) else first + second


def _tree(item: Callable[[int], Any], start: int, stop: int, combine: Callable[[Any, Any], Any]) -> Any:
    if stop - start == 1:
        return item(start)
    middle = start + (1 << (stop - start - 1).bit_length() - 1)
    return combine(_tree(item, start, middle, combine), _tree(item, middle, stop, combine))


def _combine(results: list[Any], combine: Callable[[Any, Any], Any]) -> Any:
    return _tree(results.__getitem__, 0, len(results), combine)


def _fold(job: tuple[Callable[..., Any], Callable[[Any, Any], Any], bool], edges: list[int], *columns: Any) -> Any:
    function, combine, numbered = job

    def apply(block: int) -> Any:
        try:
            return function(*(column[block] for column in columns), *([edges[block]] if numbered else []))
        except BadRow as fault:
            raise fault.placed(edges[block]) from None

    with single_blas():
        return _tree(apply, 0, len(edges) - 1, combine)


def _listed(*blocks: Any) -> list[Sequence[Any]]:
    return [blocks]


def unique_name(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


class Rows:
    """The rows of one job. Use it in a `with` block, which frees what was kept between passes."""

    def __init__(self, columns: dict[str, Column], max_part_rows: int | None = None) -> None:
        self.columns = {name: replace(column, reader=column.reader.with_sizes()) for name, column in columns.items()}
        readers = {name: column.reader for name, column in self.columns.items()}
        (first, leader), *others = readers.items()
        self.n = leader.shape[0]
        for name, reader in others:
            if reader.shape[0] != self.n:
                raise ValueError(f"{first} have {self.n} rows, but {name} have {reader.shape[0]}.")
        on_dask = any(reader.on_dask for reader in readers.values())
        self.scheduler = current_scheduler(in_memory=leader.in_memory and not on_dask)
        self._cleanup = ExitStack()
        self._cleanup.callback(self.scheduler.close)
        edges = cut(list(self.columns.values()), max_rows=max_part_rows)
        longest = max(1, int(np.diff(edges).max()))
        self.block_bytes = max(1, int(longest * sum(column.row_bytes for column in self.columns.values())))
        most = min(
            1 if leader.on_dask else _MOST_BLOCKS_IN_PART,
            len(edges) // (4 * self.scheduler.slots),
            self.scheduler.memory // 8 // self.block_bytes,
            (max_part_rows or self.n) // longest,
        )
        size = 1 << max(1, most).bit_length() - 1
        self.parts = [edges[start : start + size + 1] for start in range(0, len(edges) - 1, size)]
        self._graph: dict[Any, Any] = {}
        self._nodes = {
            name: [self._blocks(column, part) for part in self.parts] for name, column in self.columns.items()
        }

    def _blocks(self, column: Column, edges: list[int]) -> Any:
        window = column.reader.window(edges[0], edges[-1], self._graph, self.scheduler.remote)
        return Task(None, Blocks, window, DataNode(None, edges), column.prepare)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()
        self._nodes.clear()

    def keep(self, name: str) -> None:
        """Hold a column for many passes: in memory within the budget, then on local disk. The rest is reread."""
        column, room = self.columns[name], self.scheduler.room
        if column.reader.in_memory and self.n and _is_view(column):
            return
        if not self.scheduler.remote:
            cache.make_room(min(room, int(self.n * column.row_bytes)))
        held = self._hold(self._nodes[name], 0, list, room)
        if held < len(self.parts) and not (self.scheduler.remote or column.reader.in_memory or column.reader.mapped):
            with suppress(NoRoom):
                file = self._cleanup.enter_context(closing(SpillFile()))
                self._hold(self._nodes[name], held, file.hold, file.room)

    def _hold(self, nodes: list[Any], first: int, holder: Callable[[Blocks], Any], room: int) -> int:
        """Put held parts in place of those from `first` on, until `room` is used. Returns the first that is not held.

        The size of a sparse part is known only once it has been read, so the waves of parts start small.
        """
        done, used, part_bytes = first, 0, self.block_bytes * (len(self.parts[0]) - 1)
        wave = min(room, self.scheduler.slots, max(1, room // part_bytes))
        while wave := min(wave, len(nodes) - done):
            prefix = unique_name("keep")
            keys = [(prefix, part) for part in range(done, done + wave)]
            tasks = {key: Task(key, as_task, configured_memory(), holder, nodes[key[1]]) for key in keys}
            kept, size = self.scheduler.keep(self._graph | tasks, keys, 2 * self.block_bytes)
            nodes[done : done + wave] = kept
            done, used = done + wave, used + size
            wave = max(0, min(4 * wave, (room - used) * (done - first) // max(1, used)))
        return done

    def fold_parts(
        self,
        function: Callable[..., Any],
        names: Sequence[str],
        combine: Callable[[Any, Any], Any] = add,
        numbered: bool = False,
    ) -> tuple[dict, list[Any]]:
        """A graph that maps `function` over blocks and combines within each part, and the parts' keys.

        The function gets one block of each named column and, if `numbered`, the number of its first row.
        """
        prefix, job = unique_name("fold"), unique_name("job")
        graph = self._graph | {job: DataNode(job, (function, combine, numbered))}
        memory = configured_memory()
        for part, edges in enumerate(self.parts):
            columns = (self._nodes[name][part] for name in names)
            graph[prefix, part] = Task(
                (prefix, part), as_task, memory, _fold, TaskRef(job), DataNode(None, edges), *columns
            )
        return graph, [(prefix, part) for part in range(len(self.parts))]

    def stream(self, names: Sequence[str]) -> Iterator[Sequence[Any]]:
        """The blocks of the named columns in order, computed a few parts at a time."""
        graph, keys = self.fold_parts(_listed, names)
        wave = max(
            1, min(2 * self.scheduler.slots, self.scheduler.memory // 4 // (self.block_bytes * len(self.parts[0])))
        )
        for start in range(0, len(keys), wave):
            some = keys[start : start + wave]
            for part in self.scheduler.run(graph, some, 3 * self.block_bytes, len(some) / len(keys)):
                yield from part

    def reduce(
        self,
        function: Callable[..., Any],
        names: Sequence[str],
        combine: Callable[[Any, Any], Any] = add,
        numbered: bool = False,
        result_bytes: int = 0,
    ) -> Any:
        """One pass: the blocks' results, combined in row order. It moves the progress bar one step."""
        graph, keys = self.fold_parts(function, names, combine, numbered)
        while len(keys) > 1:
            prefix, level = unique_name("combine"), keys
            keys = [(prefix, start) for start in range(0, len(level), _FAN_IN)]
            for key in keys:
                inputs = List(*map(TaskRef, level[key[1] : key[1] + _FAN_IN]))
                graph[key] = Task(key, _combine, inputs, combine)
        return self.scheduler.run(graph, keys, 3 * self.block_bytes + 4 * result_bytes)[0]


def _is_view(column: Column) -> bool:
    """Whether the column's blocks come at no cost, as views of an array in memory."""
    whole = getattr(column.reader, "array", None)
    return isinstance(whole, np.ndarray) and np.may_share_memory(column.prepare(whole[:2]), whole)
