"""Write rows as segments. That is done where the work runs, so that on a cluster no row passes through the client.

A dense column is one array of a segment. A sparse one is three, as in CSR but with the size of each row, and a ragged
one has the size of each bag besides.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.blocks import Arrays, BagBlock, Block, is_sparse, size_of, stack
from streamhash.arrays.offsets import ceil_div, in_groups
from streamhash.runtime.budget import current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.threads import in_turn
from streamhash.schema import STRING, Schema
from streamhash.storage.files import Files, MemoryFiles
from streamhash.storage.groups import TEXT, Group, GroupWriter, read_array
from streamhash.storage.manifest import Segment, StoredColumn

Columns = Mapping[str, Block]  # the same rows of several columns, by their names

_MAX_TEXT_IDS = 1 << 17  # a segment's text ids are decoded whole, and so many take the 10 MB that any budget allows


class Segmenting(NamedTuple):
    """How a store's rows are put into segments."""

    # The size of a full segment. An index counts rows, and a data set bytes.
    max_rows: int
    max_bytes: int | None = None
    row_bytes: int = 0  # what a row takes in memory, if that is known beforehand
    # Gives the arrays that a segment has for searching, from its rows.
    search_arrays: Callable[[Columns], Arrays] | None = None

    @classmethod
    def of_data(cls, schema: Schema) -> "Segmenting":
        """Return the segmenting of a data set."""
        return cls(_MAX_TEXT_IDS if schema.id_kind == STRING else np.iinfo(np.int32).max, current_budget().block)

    def fill(self, segment: Segment) -> int:
        """Return the number of rows that a segment's live ones count as, when a full segment has `max_rows`."""
        if self.max_bytes is None:
            return segment.live
        n_bytes = segment.group.nbytes * segment.live // segment.size
        return max(segment.live, n_bytes * self.max_rows // self.max_bytes)

    def task_bytes(self, n_rows: int) -> int:
        """Return the memory that writing a segment takes: its rows as they come, joined, and indexed."""
        return 3 * (self.max_bytes or n_rows * self.row_bytes)


def part_name(column: str, part: str) -> str:
    """Name one of the arrays of a sparse or a ragged column."""
    return part if column == "features" else f"{column}_{part}"


def has_column(group: Group, name: str) -> bool:
    """Say whether a segment has a column, dense or sparse."""
    return name in group.arrays or part_name(name, "values") in group.arrays


def column_of(block: Block) -> StoredColumn:
    """Describe the column that a block belongs to."""
    if isinstance(block, BagBlock):
        return column_of(block.instances)._replace(ragged=True)
    dtype = TEXT if block.dtype == object else block.dtype.name
    return StoredColumn(dtype, block.shape[1] if len(block.shape) > 1 else None, is_sparse(block))


def _arrays_of(name: str, block: Block) -> Arrays:
    """The first array has one entry for each row."""
    if isinstance(block, BagBlock):
        return {part_name(name, "bag_sizes"): np.diff(block.offsets)} | _arrays_of(name, block.instances)
    if not is_sparse(block):
        return {name: np.asarray(block)}
    parts = {"row_sizes": np.diff(block.indptr), "values": block.data, "columns": block.indices}
    return {part_name(name, part): array for part, array in parts.items()}


def write_segment(
    writer: GroupWriter, segmenting: Segmenting, rows: Columns, serials: np.ndarray | None = None
) -> Segment:
    """Write some rows. Without `serials` they are new, and get their numbers when they are appended."""
    arrays: Arrays = {}
    for name, block in rows.items():
        arrays |= _arrays_of(name, block)
    first, id_range, rising, n_gaps = 0, None, False, 0
    if serials is not None:
        first, n_gaps = int(serials[0]), int(serials[-1] - serials[0]) + 1 - len(serials)
        if n_gaps:
            arrays["serials"] = serials - first
            id_range = [first, int(serials[-1])]
    if (ids := rows.get("ids")) is not None:
        id_range = None if ids.dtype == object else [int(ids.min()), int(ids.max())]
        rising = ids.dtype != object and bool((ids[1:] > ids[:-1]).all())
    if segmenting.search_arrays:
        arrays |= segmenting.search_arrays(rows)
    group = writer.write("segments", arrays, in_pieces=True, packs="codes" in rows)  # users open data sets with Zarr
    return Segment(group, first, id_range, None, rising, n_gaps)


def read_serials(files: Files, segment: Segment) -> np.ndarray:
    """Return the serial number of each of a segment's rows."""
    if "serials" in segment.group.arrays:
        return segment.first + read_array(files, segment.group, "serials")
    return segment.first + np.arange(segment.size)


def read_deleted(files: Files, segment: Segment) -> np.ndarray:
    """Return the rising positions of the segment's rows that have been deleted."""
    return read_array(files, segment.deleted, "positions") if segment.deleted else np.empty(0, np.int32)


def read_live(files: Files, segment: Segment) -> np.ndarray:
    """Return a mask of the others."""
    live = np.ones(segment.size, bool)
    live[read_deleted(files, segment)] = False
    return live


def _n_rows(rows: Columns) -> int:
    return next(iter(rows.values())).shape[0]


def _join(batches: Sequence[Columns]) -> Columns:
    return {name: stack([batch[name] for batch in batches]) for name in batches[0]}


def _split(rows: Columns, step: int, evenly: bool = False) -> Iterator[Columns]:
    n_rows = _n_rows(rows)
    step = ceil_div(n_rows, ceil_div(n_rows, step)) if evenly else step
    for start in range(0, max(1, n_rows), step):
        yield rows if n_rows <= step else {name: block[start : start + step] for name, block in rows.items()}


def write_stream(
    batches: Iterable[Columns], writer: GroupWriter, segmenting: Segmenting, n_writers: int
) -> list[Segment]:
    """Write a stream of rows in this process, while the next ones are being parsed."""

    def size(batch: Columns) -> int:
        return size_of([block for name, block in batch.items() if name != "ids"])

    # Parsers yield batches somewhat under the size of a block, and those pass with no copy.
    joined = map(_join, in_groups(filter(_n_rows, batches), size, current_budget().block // 4 + 1))
    parts = (rows for some in joined for rows in _split(some, segmenting.max_rows, evenly=True))
    with ThreadPoolExecutor(n_writers) as pool:
        return list(in_turn((pool.submit(write_segment, writer, segmenting, rows) for rows in parts), n_writers))


def write_rows(
    rows: Rows, to_store: Callable[..., Columns], writer: GroupWriter, segmenting: Segmenting
) -> list[Segment]:
    """Write what a function makes of the blocks of a pass, in its tasks."""
    write = WritingTask(writer, partial(_write_joined, segmenting))
    task_bytes = segmenting.task_bytes(min(segmenting.max_rows, rows.n))
    return receive(writer, rows.gather(to_store, write, segmenting.max_rows, task_bytes))


def _write_joined(segmenting: Segmenting, writer: GroupWriter, batches: list[Columns]) -> list[Segment]:
    return [write_segment(writer, segmenting, rows) for rows in _split(_join(batches), segmenting.max_rows)]


class Written(NamedTuple):
    """What a task sends back: its segments and, for a store in memory, their files."""

    segments: list[Segment]
    contents: dict[str, bytes]


class WritingTask:
    """A function that writes segments, as a task. A store in memory does not travel with it."""

    def __init__(self, writer: GroupWriter, write: Callable[[GroupWriter, Any], list[Segment]]) -> None:
        self._files, self._stamp, self._write = None if writer.files.in_memory else writer.files, writer.stamp, write

    def __call__(self, item: Any) -> Written:
        in_memory = MemoryFiles()
        segments = self._write(GroupWriter(self._files or in_memory, self._stamp).checked(), item)
        return Written(segments, in_memory.contents)


def receive(writer: GroupWriter, results: Iterable[Written]) -> list[Segment]:
    """Return the segments that some tasks have written, and take in the files that they have sent."""
    segments = []
    for result in results:
        segments += result.segments
        writer.files.write({path: [content] for path, content in result.contents.items()})
    return segments
