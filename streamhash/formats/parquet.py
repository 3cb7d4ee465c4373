"""Parquet files, local or remote: read in place, where a read takes up an earlier one, or as a stream of batches."""

import logging
import math
import os
import uuid
from bisect import bisect_right
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamhash.arrays.blocks import stack
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import Reader
from streamhash.formats.sources import PositionedFile, Source, parsing, partition_columns
from streamhash.runtime.budget import current_budget
from streamhash.runtime.scratch import ScratchBlocks
from streamhash.runtime.threads import ProcessLock
from streamhash.tables.arrow import CONVERTED_ROLES, SAMPLED_VECTORS, ArrowRows, is_vector, usual_length, without_views
from streamhash.tables.bad_rows import BadRowLog, CheckedBatch
from streamhash.tables.examples import ROLES, Examples, Stream
from streamhash.tables.options import ReadState
from streamhash.tables.roles import MAX_ROWS, choose_columns

logger = logging.getLogger(__name__)

_LOCAL_BUFFER = 1 << 18  # Arrow reads this much of each column at a time, instead of its whole chunk
_REMOTE_BUFFER = 1 << 16  # smaller, as the bytes mostly come from memory
_CHECKED = {"page_checksum_verification": True}  # Arrow compares the checksums that pages have only if asked
_MAX_GAP = 1 << 20  # fetching this much unwanted data takes about as long as one more request
_MAX_PAUSED = 8  # features, labels, ids and weights, for two tasks
_CELL_BYTES = 64  # beyond its share of the file, since a string that repeats is stored once


def _requests_for(wanted: Iterable[range], max_size: int) -> list[range]:
    """Join byte ranges that lie close together, and cut the result into requests of a bounded size."""
    joined: list[range] = []
    for span in sorted(wanted, key=lambda span: span.start):
        if joined and span.start - joined[-1].stop <= _MAX_GAP:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return [range(start, min(start + max_size, span.stop)) for span in joined for start in span[::max_size]]


class _RemoteFile(PositionedFile):
    """An object as the file that Arrow expects. It answers Arrow's many small reads from a few large requests.

    The answers are kept in memory if they fit into a block, and otherwise in a scratch file.
    """

    def __init__(self, source: Source) -> None:
        self._files, self._key = source.remote()
        description = self._files.describe(self._key)
        self._etag = description["e_tag"]
        super().__init__(description["size"])
        self.expect([])

    def expect(self, wanted: Iterable[range]) -> None:
        """Say which bytes the next reads will want, and forget the last ones. Each request waits for its first read."""
        budget = current_budget()
        inside = (range(max(0, span.start), min(span.stop, self.size)) for span in wanted)  # the footer may be damaged
        self._requests = _requests_for(inside, budget.batch)
        if (total := sum(map(len, self._requests))) > budget.block:
            logger.debug("Passing %d bytes of %s through a scratch file", total, self._files.name_of(self._key))
        self._answers = ScratchBlocks(room=0 if total > budget.block else math.inf)
        self._answered: dict[range, int] = {}  # the place of each request among the answers

    def close(self) -> None:
        self._answers = ScratchBlocks()  # which frees the memory or the scratch file
        super().close()

    def read(self, size: int = -1) -> bytes:
        stop = self.size if size < 0 else min(self.size, self.position + size)
        found = []
        while self.position < stop and (data := self._read_some(self.position, stop)):
            found.append(data)
            self.position += len(data)
        return b"".join(found)

    def _read_some(self, start: int, stop: int) -> memoryview:
        """Return the bytes from `start`, up to `stop` or to the end of the request that holds them."""
        index = bisect_right(self._requests, start, key=lambda request: request.start) - 1
        if index < 0 or start not in self._requests[index]:
            return self._files.read_range(self._key, start, stop, self._etag).data
        request = self._requests[index]
        if request not in self._answered:
            self._answers.append(self._files.read_range(self._key, request.start, request.stop, self._etag))
            self._answered[request] = len(self._answers) - 1
        return self._answers[self._answered[request]][start - request.start : stop - request.start].data


class _RemoteParquetFile(pq.ParquetFile):
    """A Parquet file that takes a few requests for each row group, however many columns it has.

    Arrow's own `pre_buffer` would hold a whole row group in memory, whatever the budget: over `obstore.fsspec` it took
    160 to 192 MB for one of 128 MB under a budget of 64 MB, where this takes 13 MB.
    """

    def __init__(self, file: _RemoteFile) -> None:
        super().__init__(file, pre_buffer=False, buffer_size=_REMOTE_BUFFER, **_CHECKED)
        self._file = file

    def iter_batches(self, size: int, row_groups: Sequence[int] | None = None, columns: Sequence[str] = ()) -> Iterator:
        for row_group in range(self.num_row_groups) if row_groups is None else row_groups:
            self._file.expect(self._column_chunks(row_group, columns))
            yield from super().iter_batches(size, [row_group], columns)

    def _column_chunks(self, row_group: int, columns: Sequence[str]) -> Iterator[range]:
        """Yield the byte ranges of some columns in a row group. A list's values have a path such as `a.list.item`."""
        metadata, wanted = self.metadata.row_group(row_group), set(columns)
        for chunk in map(metadata.column, range(metadata.num_columns)):
            names = chunk.path_in_schema.split(".")
            if any(".".join(names[: depth + 1]) in wanted for depth in range(len(names))):
                start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
                yield range(start, start + chunk.total_compressed_size)


@contextmanager
def opened(source: Source) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file, to be read in batches."""
    if source.is_remote:
        with _RemoteFile(source) as remote, _RemoteParquetFile(remote) as file:
            yield file
    else:
        with pq.ParquetFile(source.location, pre_buffer=False, buffer_size=_LOCAL_BUFFER, **_CHECKED) as file:
            yield file


@dataclass(eq=False)
class _PausedRead:
    """A read that stopped inside a row group. One decodes only from its start, so the next block takes the read up."""

    key: Hashable
    row: int  # the first of `batch`
    batch: pa.RecordBatch
    rest: Iterator


_paused: deque[_PausedRead] = deque(maxlen=_MAX_PAUSED)
_paused_lock = ProcessLock()


def _take_paused(key: Hashable, low: int, high: int) -> _PausedRead | None:
    """Remove and return the read that has come farthest between two rows."""
    with _paused_lock:
        fitting = [read for read in reversed(_paused) if read.key == key and low <= read.row <= high]
        if farthest := max(fitting, key=lambda read: read.row, default=None):
            _paused.remove(farthest)
        return farthest


def open_parquet(source: Source, reading: ReadState, stream: bool) -> Examples | Stream:
    """Open a file of single rows of plain numbers as a reader for each role, and any other as a stream of batches."""
    file = _ParquetSource(source, reading)
    rows, layout = file.rows, file.rows.layout
    must_be_parsed = layout.bag or layout.cells or reading.fills or reading.treated or not layout.features
    if stream or must_be_parsed or reading.bad_rows.skip:
        return reading.bad_rows.stream(file.batches(CONVERTED_ROLES, 0, file.n_rows), rows.schema, str(source), "row")
    others = (_RoleReader(file, role) if role in rows.dtypes else None for role in ROLES[1:])
    return Examples(rows.schema, _RoleReader(file, "features"), *others)


def _usual_length(file: pq.ParquetFile, field: pa.Field) -> int:
    """Return the commonest length among the first vectors of a column."""
    if pa.types.is_fixed_size_list(field.type):
        return field.type.list_size
    for batch in file.iter_batches(SAMPLED_VECTORS, columns=[field.name]):
        if (length := usual_length(batch[0])) is not None:
            return length
    return 0


class _ParquetSource:
    """The layout of one file, from which any range of its rows can be read."""

    def __init__(self, source: Source, reading: ReadState) -> None:
        self.source = source
        self._token = uuid.uuid4().hex  # tells this file's paused reads from those of an earlier version
        with parsing(source), opened(source) as file:
            schema, metadata = file.schema_arrow, file.metadata
            sizes = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
            if min(sizes, default=0) < 0 or sum(sizes) != metadata.num_rows or metadata.num_rows > MAX_ROWS:
                raise ValueError(f"it declares {metadata.num_rows} rows, and row groups that have {sum(sizes)}")
            widths = {field.name: _usual_length(file, field) for field in schema if is_vector(field.type)}
            index_columns = (schema.pandas_metadata or {}).get("index_columns", ())
            index = [name for name in index_columns if isinstance(name, str)]  # a RangeIndex is a dictionary
        self.boundaries, self.n_rows = offsets_of(sizes), sum(sizes)  # row groups meet at the boundaries
        partitions = partition_columns(source.location, reading.spelt_out, schema.names)
        layout = choose_columns([*schema.names, *partitions], reading, str(source), widths, index)
        types = dict(zip(schema.names, schema.types, strict=True))
        self.rows = ArrowRows(str(source), layout, reading, types, partitions)  # converts the columns of each role

    def batches(self, roles: tuple[str, ...], start: int, stop: int) -> Iterator[CheckedBatch]:
        """Yield some rows, with the columns of some roles. A read that ends inside a row group is paused."""
        if start >= stop:
            return
        row_group = int(np.searchsorted(self.boundaries, start, "right")) - 1
        key = (self._token, os.getpid(), roles)
        paused = _take_paused(key, int(self.boundaries[row_group]), start)
        current, later = ([(paused.row, paused.batch)], paused.rest) if paused else ([], self._decode(roles, row_group))
        for row, batch in chain(current, later):
            low, high = max(start, row), min(stop, row + len(batch))
            if low < high:
                with parsing(self.source):
                    table = without_views(pa.Table.from_batches([batch.slice(low - row, high - low)]))
                    checked = self.rows.to_batch(table, np.arange(low, high), roles)
                yield checked
            if high == stop:
                if stop not in self.boundaries:
                    with _paused_lock:
                        _paused.append(_PausedRead(key, row, batch, later))
                return

    def _decode(self, roles: tuple[str, ...], first_row_group: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        layout = self.rows.layout
        names = [name for role in roles for name in getattr(layout, role)] + layout.cells  # cells are always read
        columns = [name for name in dict.fromkeys(names) if name not in self.rows.constants]
        number_bytes = 8 * max(1, sum(map(layout.width, roles)))
        row = int(self.boundaries[first_row_group])
        with parsing(self.source), opened(self.source) as file:
            for row_group in range(first_row_group, len(self.boundaries) - 1):
                stored = file.metadata.row_group(row_group)
                cell_bytes = len(layout.cells) * _CELL_BYTES + stored.total_byte_size // max(1, stored.num_rows)
                row_bytes = number_bytes + cell_bytes if layout.cells else number_bytes
                for batch in file.iter_batches(max(1, current_budget().block // row_bytes), [row_group], columns):
                    yield row, batch
                    row += len(batch)
                if row != self.boundaries[row_group + 1]:
                    raise ValueError(f"row group {row_group} does not have the rows that the file declared when opened")


class _RoleReader(Reader):
    """The columns of one role."""

    def __init__(self, file: _ParquetSource, role: str) -> None:
        self._file, self._role = file, role
        self.shape = (file.n_rows, file.rows.layout.width(role)) if role in ("features", "labels") else (file.n_rows,)
        self.dtype = file.rows.dtypes[role]
        self.chunk_rows = int(np.diff(file.boundaries).max(initial=1))

    def boundaries(self) -> list[int]:
        return [0, *self._file.boundaries[1:-1].tolist(), self.shape[0]]

    def read(self, start: int, stop: int) -> np.ndarray:
        batches = BadRowLog().good_rows(self._file.batches((self._role,), start, stop), str(self._file.source), "row")
        arrays = [getattr(batch, self._role) for batch in batches]
        return stack(arrays) if arrays else np.empty((0, *self.shape[1:]), self.dtype)
