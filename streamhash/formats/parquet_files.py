"""Open a Parquet file, local or remote, and take up a read where an earlier one stopped."""

import io
import logging
import os
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from streamhash.formats.downloads import PositionedFile
from streamhash.formats.sources import Source
from streamhash.runtime.budget import current_budget
from streamhash.runtime.scratch import open_scratch

logger = logging.getLogger(__name__)

_LOCAL_BUFFER = 1 << 18  # Arrow reads this much of each column at a time, instead of its whole chunk
_REMOTE_BUFFER = 1 << 16  # smaller, as the bytes mostly come from memory
_MAX_GAP = 1 << 20  # fetching this much unwanted data takes about as long as one more request
_MAX_PAUSED = 8  # features, labels, ids and weights, for two tasks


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
        self._requests: list[range] = []
        self._answers: dict[range, memoryview | int] = {}  # the bytes, or their offset in the scratch file
        self._scratch: IO[bytes] | None = None
        self._files, self._key = source.remote()
        description = self._files.describe(self._key)
        self._etag = description["e_tag"]
        super().__init__(description["size"])

    def expect(self, wanted: Iterable[range]) -> None:
        """Say which bytes the next reads will want, and forget the last ones. Each request waits for its first read."""
        self._forget()
        budget = current_budget()
        inside = (range(max(0, span.start), min(span.stop, self.size)) for span in wanted)  # the footer may be damaged
        self._requests = _requests_for(inside, budget.batch)
        if (total := sum(map(len, self._requests))) > budget.block:
            logger.debug("Passing %d bytes of %s through a scratch file", total, self._files.name_of(self._key))
            self._scratch = open_scratch()

    def _forget(self) -> None:
        if self._scratch:
            self._scratch.close()
        self._requests, self._answers, self._scratch = [], {}, None

    def close(self) -> None:
        self._forget()
        super().close()

    def read(self, size: int = -1) -> bytes:
        stop = self.size if size < 0 else min(self.size, self.position + size)
        found = []
        while self.position < stop and (data := self._read_some(self.position, stop)):
            found.append(data)
            self.position += len(data)
        return b"".join(found)

    def _fetch(self, start: int, stop: int) -> memoryview:
        return self._files.read_range(self._key, start, stop, self._etag).data

    def _read_some(self, start: int, stop: int) -> bytes | memoryview:
        """Return the bytes from `start`, up to `stop` or to the end of the request that holds them."""
        index = bisect_right(self._requests, start, key=lambda request: request.start) - 1
        if index < 0 or start not in self._requests[index]:
            return self._fetch(start, stop)
        request = self._requests[index]
        if request not in self._answers:
            self._answers[request] = self._keep(self._fetch(request.start, request.stop))
        answer, skip, size = self._answers[request], start - request.start, min(stop, request.stop) - start
        if isinstance(answer, memoryview):
            return answer[skip : skip + size]
        assert self._scratch
        return os.pread(self._scratch.fileno(), size, answer + skip)

    def _keep(self, data: memoryview) -> memoryview | int:
        if not self._scratch:
            return data
        offset = self._scratch.seek(0, io.SEEK_END)
        self._scratch.write(data)
        self._scratch.flush()
        return offset


class _RemoteParquetFile(pq.ParquetFile):
    """A Parquet file that takes a few requests for each row group, however many columns it has.

    Arrow's own `pre_buffer` would hold a whole row group in memory, whatever the budget.
    """

    def __init__(self, file: _RemoteFile) -> None:
        super().__init__(file, pre_buffer=False, buffer_size=_REMOTE_BUFFER)
        self._file = file

    def iter_batches(
        self,
        batch_size: int = 65536,
        row_groups: Sequence[int] | None = None,
        columns: Sequence[str] | None = None,
        **options: bool,
    ) -> Iterator[pa.RecordBatch]:
        for row_group in range(self.num_row_groups) if row_groups is None else row_groups:
            self._file.expect(self._column_chunks(row_group, columns))
            yield from super().iter_batches(batch_size, [row_group], columns, **options)

    def _column_chunks(self, row_group: int, columns: Sequence[str] | None) -> Iterator[range]:
        """Yield the byte ranges of some columns in a row group. A list's values have a path such as `a.list.item`."""
        metadata, wanted = self.metadata.row_group(row_group), set(columns or ())
        for chunk in map(metadata.column, range(metadata.num_columns)):
            names = chunk.path_in_schema.split(".")
            if columns is None or any(".".join(names[: depth + 1]) in wanted for depth in range(len(names))):
                start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
                yield range(start, start + chunk.total_compressed_size)


@contextmanager
def opened(source: Source) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file, to be read in batches."""
    if source.is_remote:
        with _RemoteFile(source) as remote, _RemoteParquetFile(remote) as file:
            yield file
    else:
        with pq.ParquetFile(source.location, pre_buffer=False, buffer_size=_LOCAL_BUFFER) as file:
            yield file


class _PausedRead(NamedTuple):
    key: Hashable
    row: int  # the first of `batch`
    batch: pa.RecordBatch
    rest: Iterator


class _PausedReads:
    """Reads that stopped inside a row group. One decodes only from its start, so the next block takes a read up."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start afresh, as a forked child must: the lock may be held by a thread that it does not have."""
        self._lock = threading.Lock()
        self._reads: deque[_PausedRead] = deque(maxlen=_MAX_PAUSED)

    def put(self, key: Hashable, row: int, batch: pa.RecordBatch, rest: Iterator) -> None:
        with self._lock:
            self._reads.append(_PausedRead(key, row, batch, rest))

    def take(self, key: Hashable, low: int, high: int) -> tuple[list[tuple[int, pa.RecordBatch]], Iterator] | None:
        """Remove the read that has come farthest between two rows, and return its current batch and the rest."""
        with self._lock:
            fitting = [
                (read.row, index)
                for index, read in enumerate(self._reads)
                if read.key == key and low <= read.row <= high
            ]
            if not fitting:
                return None
            _, index = max(fitting)
            read = self._reads[index]
            del self._reads[index]
        return [(read.row, read.batch)], read.rest


paused = _PausedReads()
os.register_at_fork(after_in_child=paused.reset)
