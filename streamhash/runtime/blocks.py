"""Where to cut rows into blocks, and how a task reads its blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from streamhash.arrays.dask_reader import DaskReader
from streamhash.arrays.readers import Reader
from streamhash.arrays.values import BadRow, float_type
from streamhash.runtime.resources import memory_budget

_MOST_BLOCK_BYTES = 32 << 20
_LEAST_BLOCK_BYTES = 2 << 20  # below this, a task costs more than its rows
_LEAST_BLOCKS = 8  # so that middling data keeps several threads busy
_LEAST_DASK_ROWS = 4096  # a Dask chunk's size in bytes is unknown if it is sparse, so don't cut it finer


@dataclass(frozen=True)
class Column:
    """An array, and the function that makes each of its blocks ready for use."""

    reader: Reader
    prepare: Callable[[Any], Any]

    @property
    def row_bytes(self) -> float:
        item = 100 if self.reader.dtype.kind in "OUT" else np.dtype(float_type(self.reader.dtype)).itemsize
        return self.reader.values_per_row * item


def block_bytes() -> int:
    return min(_MOST_BLOCK_BYTES, memory_budget() // 32)


def cut(columns: Sequence[Column], extra_row_bytes: float = 0, max_rows: int | None = None) -> list[int]:
    """The edges of the blocks. They follow the first column's chunks, and do not depend on the threads."""
    leader = columns[0].reader
    n, row_bytes = leader.shape[0], sum(column.row_bytes for column in columns) + extra_row_bytes
    wanted = min(block_bytes(), max(_LEAST_BLOCK_BYTES, n * row_bytes / _LEAST_BLOCKS))
    step = max(1, min(int(wanted / row_bytes), max_rows or n))
    # A piece of a stored chunk costs as much to read as all of it, so a chunk that fits is left whole.
    grain = leader.chunk_rows if leader.chunk_rows * row_bytes <= memory_budget() // 8 else 1
    if seams := leader.boundaries():
        longest = max(2 * step, grain, _LEAST_DASK_ROWS if isinstance(leader, DaskReader) else 1)
        return _follow_chunks(seams, step, longest)
    return leader.even_edges(step - step % grain or grain)


def _follow_chunks(chunk_edges: list[int], step: int, longest: int) -> list[int]:
    """Join small chunks up to `step` rows, and split those longer than `longest`."""
    edges = [0]
    for start, stop in pairwise(chunk_edges):
        if stop - edges[-1] > step and start > edges[-1]:
            edges.append(start)
        if stop - start > longest:
            pieces = -(-(stop - start) // longest)
            edges += [start + (stop - start) * piece // pieces for piece in range(1, pieces + 1)]
    return edges if len(edges) > 1 and edges[-1] == chunk_edges[-1] else [*edges, chunk_edges[-1]]


class Blocks:
    """Consecutive blocks of one column, each read when it is asked for."""

    def __init__(self, window: tuple[Reader, int], edges: list[int], prepare: Callable[[Any], Any]) -> None:
        (self._reader, self._first), self._edges, self._prepare = window, edges, prepare

    def __getitem__(self, block: int) -> Any:
        start, stop = (self._first + edge - self._edges[0] for edge in self._edges[block : block + 2])
        try:
            return self._prepare(self._reader.read(start, stop))
        except BadRow as fault:
            raise fault.placed(self._edges[block]) from None

    def __iter__(self) -> Iterator[Any]:
        return (self[block] for block in range(len(self._edges) - 1))
