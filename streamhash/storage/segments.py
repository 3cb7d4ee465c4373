"""Write rows as segments, and read any of them again, whatever the budget that they were written under.

A dense column is one array of a segment. A sparse one is three, as in CSR but with the size of each row, and a ragged
one has the size of each bag besides. Segments are written where the work runs, so no row passes through a client.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.bags import BagReader, without_rows
from streamhash.arrays.blocks import Arrays, BagBlock, Block, csr_of, is_sparse, size_of, stack
from streamhash.arrays.offsets import ceil_div, in_groups, offsets_of
from streamhash.arrays.readers import ArrayReader, Converted, CSRReader, Reader
from streamhash.kernels.jit import frozen
from streamhash.runtime import cache
from streamhash.runtime.budget import current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.threads import ProcessLock, in_turn, thread_count
from streamhash.schema import STRING, Schema
from streamhash.storage.files import Files, MemoryFiles
from streamhash.storage.groups import TEXT, Group, GroupWriter, PieceReader, read_array
from streamhash.storage.manifest import Segment, StoredColumn

T = TypeVar("T")
Columns = Mapping[str, Block]  # the same rows of several columns, by their names
ToStore = Callable[[Columns], Columns]  # turns a block of each of a job's columns into the store's columns
Written = tuple[list[Segment], dict[str, bytes]]  # a task sends back its segments and, in memory, their files

_ROWS_PER_MARK = 4096  # where a sparse row starts is remembered for one row in so many, which is under a piece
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
    arrays = {part: array for name, block in rows.items() for part, array in _arrays_of(name, block).items()}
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


def write_rows(rows: Rows, to_store: ToStore, writer: GroupWriter, segmenting: Segmenting) -> list[Segment]:
    """Write what a function makes of the blocks of a pass, in its tasks."""
    names, write = list(rows.columns), writing_task(writer, partial(_write_joined, segmenting))
    task_bytes = segmenting.task_bytes(min(segmenting.max_rows, rows.n))
    written = rows.gather(
        lambda *own: to_store(dict(zip(names, own, strict=True))), write, segmenting.max_rows, task_bytes
    )
    return receive(writer, written)


def _write_joined(segmenting: Segmenting, writer: GroupWriter, batches: list[Columns]) -> list[Segment]:
    return [write_segment(writer, segmenting, part) for part in _split(_join(batches), segmenting.max_rows)]


def writing_task(writer: GroupWriter, write: Callable[[GroupWriter, Any], list[Segment]]) -> Callable[[Any], Written]:
    """Make a task of a function that writes segments. A store in memory does not travel with it."""
    return partial(_write_in_task, None if writer.files.in_memory else writer.files, writer.stamp, write)


def _write_in_task(files: Files | None, stamp: str, write: Callable[..., list[Segment]], item: Any) -> Written:
    in_memory = MemoryFiles()
    return write(GroupWriter(files or in_memory, stamp).checked(), item), in_memory.contents


def receive(writer: GroupWriter, results: Iterable[Written]) -> list[Segment]:
    """Return the segments that some tasks have written, and take in the files that they have sent."""
    segments = []
    for own, contents in results:
        segments += own
        writer.files.write({path: [content] for path, content in contents.items()})
    return segments


def default_rows(column: StoredColumn, n_rows: int) -> np.ndarray:
    """Return the values of rows whose segment lacks a column."""
    shape = (n_rows,) if column.width is None else (n_rows, column.width)
    return np.full(shape, column.default or 0, object if column.dtype == TEXT else column.dtype)


def widened(values: np.ndarray, width: int | None) -> np.ndarray:
    """Return rows with a zero for each value that their column has gained since they were written."""
    if width is None or values.shape[1] == width:
        return values
    return frozen(np.pad(values, ((0, 0), (0, width - values.shape[1]))))


def _as_sparse(column: StoredColumn, rows: np.ndarray) -> Block:
    """Return dense rows as a sparse column has them, at its present width."""
    owners, numbers = rows.nonzero()
    starts = offsets_of(np.count_nonzero(rows, axis=1))
    return csr_of(rows[owners, numbers].astype(column.dtype), numbers, starts, column.width or 0)


def no_rows(column: StoredColumn) -> Reader:
    empty = default_rows(column, 0)
    reader = ArrayReader(_as_sparse(column, empty) if column.sparse else empty)
    reader.in_memory = False  # like any other reader of a store, so that results are lazy
    return BagReader(reader, np.zeros(1, np.int64)) if column.ragged else reader


class SegmentReaders:
    """Makes the readers of some segments, and remembers for them what is costly to read again.

    A pickle takes nothing of that along. Its copies in one process share what they have put in the cache.
    """

    def __init__(self, files: Files, owner: cache.Owner) -> None:
        self._files, self._owner = files, owner
        self._locks: dict[str, ProcessLock] = {}  # both by the name of an array
        self._recent: dict[str, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[Files, cache.Owner]]:
        return SegmentReaders, (self._files, self._owner)

    def live_rows(self, segment: Segment, positions: range, columns: dict[str, StoredColumn]) -> dict[str, Reader]:
        """Return a reader for each column, of a segment's live rows among those at some positions."""
        start, stop, deleted = positions.start, positions.stop, read_deleted(self._files, segment)
        deleted = deleted[(deleted >= start) & (deleted < stop)].astype(np.int64) - start
        readers = {}
        for name, column in columns.items():
            reader = self._values(segment.group, name, column)
            if column.ragged:
                sizes = np.zeros(segment.size, np.int64)
                if has_column(segment.group, name):
                    sizes = read_array(self._files, segment.group, part_name(name, "bag_sizes"))
                reader = BagReader(reader, offsets_of(sizes))
            readers[name] = without_rows(reader.slice(start, stop) if stop - start < segment.size else reader, deleted)
        return readers

    def _values(self, group: Group, name: str, column: StoredColumn) -> Reader:
        if name in group.arrays and name == "labels" and column.sparse:  # they were few when it was written
            dense = _SegmentArray(self, group, name, group.arrays[name].shape[1])
            reader: Reader = Converted(dense, partial(_as_sparse, column), column.width or 0, column.dtype)
            reader.sparse = True
            return reader
        if name in group.arrays:
            return _SegmentArray(self, group, name, column.width)
        if not has_column(group, name):
            return _Defaults(column, group.n_rows)
        assert column.width is not None
        values, places = (_SegmentArray(self, group, part_name(name, part)) for part in ("values", "columns"))
        offsets = _RowOffsets(self, group, part_name(name, "row_sizes"))
        reader = CSRReader(values, places, offsets, (offsets.shape[0] - 1, column.width))
        reader.chunk_rows = max(1, reader.shape[0])
        return reader

    def rows(self, group: Group, name: str, start: int, stop: int) -> np.ndarray:
        """Return some rows of a stored array."""
        array = group.arrays[name]
        if start == 0 and stop >= array.shape[0]:
            return read_array(self._files, group, name)
        if start >= stop:
            return np.empty((0, *array.shape[1:]), object if array.dtype == TEXT else array.dtype)
        if array.n_pieces:
            return self.once(group, name, partial(PieceReader, self._files, group, name)).read(start, stop)
        # This array is read whole. It stays out of the cache, whose share a fit may have filled with its features.
        fitting = current_budget().part // array.nbytes
        whole = self._recently(group, name, partial(read_array, self._files, group, name), min(fitting, thread_count()))
        return whole[start:stop].copy()

    def once(self, group: Group, name: str, compute: Callable[[], T]) -> T:
        """Return something small that takes a pass over an array to work out."""
        cached = partial(cache.fetch, (self._owner.name, group.path, name), compute)
        return self._recently(group, name, cached, thread_count())

    def _recently(self, group: Group, name: str, load: Callable[[], T], n_kept: int) -> T:
        """Keep what was loaded for the last few segments, since each thread's next block is likely to need it."""
        with self._locks.setdefault(name, ProcessLock()):
            recent = self._recent.setdefault(name, {})  # the least recently used comes first
            while group.path not in recent and len(recent) >= max(1, n_kept):
                del recent[next(iter(recent))]
            recent[group.path] = recent.pop(group.path) if group.path in recent else load()
            return recent[group.path]


class _SegmentArray(Reader):
    """One array of a segment. Numbers are read in pieces, and text has to be decoded whole."""

    def __init__(self, readers: SegmentReaders, group: Group, name: str, width: int | None = None) -> None:
        self._rows, self._width = partial(readers.rows, group, name), width
        array = group.arrays[name]
        self.shape = (array.shape[0],) if width is None else (array.shape[0], width)
        if array.dtype == TEXT:  # consecutive blocks share one decoding, so they need not follow the segments
            self.dtype, self.chunk_bytes = np.dtype(object), array.nbytes
        else:
            self.dtype, self.chunk_rows = np.dtype(array.dtype), max(1, self.shape[0])

    def read(self, start: int, stop: int) -> np.ndarray:
        return widened(self._rows(start, stop), self._width)


class _Defaults(Reader):
    """A column that a segment lacks."""

    def __init__(self, column: StoredColumn, n_rows: int) -> None:
        self._column, empty = column, default_rows(column, 0)
        self.shape, self.dtype = (n_rows, *empty.shape[1:]), empty.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return default_rows(self._column, max(0, min(stop, self.shape[0]) - start))


class _RowOffsets(Reader):
    """Where each row of a sparse segment starts among its values, worked out from the stored sizes of the rows."""

    def __init__(self, readers: SegmentReaders, group: Group, name: str) -> None:
        self._sizes = partial(readers.rows, group, name)
        self._once = partial(readers.once, group, f"marks of {name}")
        self.shape, self.dtype = (group.arrays[name].shape[0] + 1,), np.dtype(np.int64)

    def read(self, start: int, stop: int) -> np.ndarray:
        mark, skipped = divmod(start, _ROWS_PER_MARK)
        first = self._once(self._marks)[mark] if mark else 0
        return first + offsets_of(self._sizes(start - skipped, stop - 1))[skipped:]

    def _marks(self) -> np.ndarray:
        step = 16 * _ROWS_PER_MARK
        blocks = (self._sizes(start, start + step) for start in range(0, self.shape[0] - 1, step))
        totals = [np.add.reduceat(sizes, range(0, len(sizes), _ROWS_PER_MARK), dtype=np.int64) for sizes in blocks]
        return offsets_of(np.concatenate(totals))
