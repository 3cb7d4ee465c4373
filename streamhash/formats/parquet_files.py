"""Open a Parquet file, local or remote, and take up a read where an earlier one stopped."""

import io
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from streamhash.formats.sources import Source


class _RemoteFile(io.RawIOBase):
    """Range requests, as the file that Arrow expects."""

    def __init__(self, source: Source) -> None:
        self._files, self._name = source.remote()
        with self._files.errors(self._name):
            self._size, self._at = self._files.client.head(self._name)["size"], 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, self._at = self._at, self._size if size < 0 else min(self._size, self._at + size)
        with self._files.errors(self._name):
            return (
                bytes(self._files.client.get_range(self._name, start=start, end=self._at)) if self._at > start else b""
            )


@contextmanager
def opened(source: Source) -> Iterator[pq.ParquetFile]:
    remote = source.is_remote
    try:
        with pq.ParquetFile(
            _RemoteFile(source) if remote else source.location, pre_buffer=False, buffer_size=0 if remote else 1 << 18
        ) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, FileNotFoundError) or (remote and not isinstance(error, pa.ArrowException)):
            raise
        raise ValueError(f"{source} is not a whole Parquet file: {error}") from None


class _Paused:
    """Reads that stopped inside a row group. A group decodes only from its start, so the next block takes one up."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reads: deque[tuple[object, int, pa.RecordBatch, Iterator]] = deque(maxlen=6)

    def put(self, key: object, row: int, batch: pa.RecordBatch, rest: Iterator) -> None:
        with self._lock:
            self._reads.append((key, row, batch, rest))

    def take(self, key: object, low: int, high: int) -> tuple[list[tuple[int, pa.RecordBatch]], Iterator] | None:
        """The read that has come farthest between two rows: its current batch, and the rest."""
        with self._lock:
            fitting = [
                (row, at) for at, (found, row, _, _) in enumerate(self._reads) if found == key and low <= row <= high
            ]
            if not fitting:
                return None
            _, row, batch, rest = self._reads[at := max(fitting)[1]]
            del self._reads[at]
            return [(row, batch)], rest


paused = _Paused()
