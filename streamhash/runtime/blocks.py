"""Where to cut rows into blocks, and how a task reads its blocks and their batches."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.blocks import BadRow, Block, Convert, Matrix, chained, float_type
from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.readers import Reader
from streamhash.errors import warn
from streamhash.runtime.budget import COPIES_OF_BLOCK, batches, current_budget
from streamhash.runtime.threads import in_threads
from streamhash.settings import option

_MIN_BLOCK_BYTES = 2 << 20  # below this, a task costs more than its rows
_MIN_BLOCKS = 8  # so that middling data keeps several threads busy
_MIN_DASK_ROWS = 4096  # a Dask chunk is in memory already, so cutting it finer than this only adds tasks
_TEXT_BYTES = 100  # a generous size for a Python string
_MAX_QUIET_READS = 3  # chunks that do not line up with blocks are read up to twice, which is no cause for a warning

T = TypeVar("T")


def unchanged(block: Block) -> Block:
    return block


@dataclass(frozen=True)
class Column:
    """An array of a job, and how each of its blocks is made ready for use."""

    reader: Reader  # the rows
    prepare: Convert = unchanged  # converts and checks a block, and may raise `BadRow`
    extra_row_bytes: float = 0  # the memory that `prepare` takes for each row, beyond the row itself

    @classmethod
    def dense(cls, reader: Reader, prepare: Convert) -> "Column":
        """Describe an array that `prepare` makes dense, as it does labels."""
        return cls(reader, prepare, 8 * reader.shape[1] if reader.sparse else 0)

    @property
    def stored_row_bytes(self) -> float:
        """The size of a row as it is read."""
        is_text = self.reader.dtype.kind in "OUT"
        item = _TEXT_BYTES if is_text else np.dtype(float_type(self.reader.dtype)).itemsize
        return self.reader.values_per_row * item

    @property
    def row_bytes(self) -> float:
        """The memory that a row takes while it is prepared."""
        return self.stored_row_bytes + self.extra_row_bytes

    def then(self, function: Convert, row_bytes: float) -> "Column":
        """Add a step to `prepare` that takes `row_bytes` more for each row."""
        return Column(self.reader, partial(chained, self.prepare, function), self.extra_row_bytes + row_bytes)

    def preparer(self) -> "Preparer":
        """Return all that a task needs of this column besides its rows."""
        return Preparer(self.prepare, self.reader.names)


class Preparer(NamedTuple):
    """Prepares the blocks of one column, and says where a bad row is.

    If the rows have not been counted, they are placed within their Dask `chunk`.
    """

    prepare: Convert
    names: list[str] | None
    chunk: int | None = None


class Blocks:
    """The consecutive blocks of a reader, each read and prepared when it is asked for.

    The `boundaries` count all rows of the job, and the reader starts at the first of them.
    """

    def __init__(self, reader: Reader, boundaries: list[int], preparer: Preparer) -> None:
        self._reader, self._boundaries, self._preparer = reader, boundaries, preparer

    def __len__(self) -> int:
        return len(self._boundaries) - 1

    def __getitem__(self, number: int) -> Block:
        first, start, stop = self._boundaries[0], self._boundaries[number], self._boundaries[number + 1]
        try:
            return self._preparer.prepare(self._reader.read(start - first, stop - first))
        except BadRow as fault:
            raise fault.placed(start, self._preparer.names, self._preparer.chunk) from None

    def __iter__(self) -> Iterator[Block]:
        return (self[number] for number in range(len(self)))


def cut(columns: Sequence[Column], max_rows: int | None = None) -> list[int]:
    """Return the boundaries of the blocks. They follow the first column's chunks, whatever the threads.

    A stored chunk that fits the budget is left whole, so a block can have more than `max_rows`.
    """
    leader, budget = columns[0].reader, current_budget()
    n_rows, row_bytes = leader.shape[0], sum(column.row_bytes for column in columns)
    block_bytes = min(budget.block, max(_MIN_BLOCK_BYTES, n_rows * row_bytes / _MIN_BLOCKS))
    step = max(1, min(int(block_bytes / row_bytes), max_rows or n_rows))
    chunk_rows = leader.chunk_rows if leader.chunk_rows * row_bytes <= budget.part else 1
    stored, longest = leader.boundaries(), max(2 * step, chunk_rows)
    if not stored:
        return leader.even_boundaries(max(chunk_rows, step - step % chunk_rows))
    if leader.on_dask:
        if leader.sparse:  # its size is unknown, and the dense size that stands in for it is far too large
            row_bytes -= columns[0].stored_row_bytes
        rows_that_fit = int(2 * budget.block / max(1, row_bytes))
        longest = max(longest, min(_MIN_DASK_ROWS, max_rows or _MIN_DASK_ROWS, rows_that_fit))
    return _follow_chunks(stored, step, longest)


def _follow_chunks(stored: list[int], step: int, longest: int) -> list[int]:
    """Join small chunks up to `step` rows, and split those that have more than `longest`."""
    boundaries = [0]
    for start, stop in pairwise(stored):
        if stop - boundaries[-1] > step and start > boundaries[-1]:
            boundaries.append(start)
        if stop - start > longest:
            count = ceil_div(stop - start, longest)
            boundaries += [start + (stop - start) * number // count for number in range(1, count + 1)]
    if len(boundaries) == 1 or boundaries[-1] != stored[-1]:
        boundaries.append(stored[-1])
    return boundaries


def read_bytes(columns: Sequence[Column], boundaries: list[int]) -> int:
    """Return the memory that reading one block takes beyond its rows, for the stored chunks that it decodes.

    Chunks that do not fit the budget are refused. Those that would be decoded many times get a warning.
    """
    readers = [column.reader for column in columns]
    largest = max(reader.chunk_bytes for reader in readers)
    if not largest:
        return 0
    budget, n_rows = current_budget(), boundaries[-1]
    block_rows = max(1, n_rows // (len(boundaries) - 1))
    advice = f"Store the rows again in chunks of at most {block_rows:,} whole rows"
    budget.require({"one stored chunk of the input": largest}, advice)
    sizes = [n_rows * column.stored_row_bytes for column in columns]
    reads = [max(1, min(reader.chunk_rows, n_rows) / block_rows) if reader.chunk_bytes else 1 for reader in readers]
    if sum(sizes) > _MIN_BLOCKS * _MIN_BLOCK_BYTES and (times := np.average(reads, weights=sizes)) > _MAX_QUIET_READS:
        warn(
            f"The input's chunks span more rows than a block, so each pass reads it about {times:.0f} times. "
            f"{advice}, as with dask.array.rechunk, or raise {option('memory')}."
        )
    return 2 * largest  # a chunk is in memory both encoded and decoded


def as_lazy(reader: Reader) -> Reader:
    """Return a copy of a reader, on which the results of queries are Dask arrays."""
    reader = copy.copy(reader)
    reader.lazy = True
    return reader


def batches_of(rows: Reader, width: int = 0) -> list[slice]:
    """Cut a reader's rows into batches, which stay small also in a temporary array of this width."""
    return list(batches(rows.shape[0], max(width, int(rows.values_per_row))))


def read_batches(rows: Reader) -> Iterator[Matrix]:
    return (rows.read(batch.start, batch.stop) for batch in batches_of(rows))


def for_batches(function: Callable[[slice], T], slices: Sequence[slice]) -> list[T]:
    """Map a function over batches, on as many threads as the budget has room for."""
    budget = current_budget()
    return in_threads(function, slices, budget.tasks_at_once(COPIES_OF_BLOCK * budget.batch))
