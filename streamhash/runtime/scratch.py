"""Scratch files, for what has no room in the budget, and the workspace that decides what goes into them.

A scratch file lies in Dask's `temporary-directory` with no name, so it goes with its process.
"""

import copy
import fcntl
import glob
import logging
import mmap
import os
import pickle
import shutil
import socket
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import dask
import numpy as np
import psutil

from streamhash import settings
from streamhash.arrays.blocks import Block, Matrix, is_sparse, size_of, stack
from streamhash.arrays.offsets import ceil_div, overlaps, split_among
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.runtime.blocks import batches_of, for_batches
from streamhash.runtime.budget import current_budget
from streamhash.runtime.cache import hold
from streamhash.runtime.threads import ProcessLock

logger = logging.getLogger(__name__)

_CACHE_LINE = 64
_LOCK = "in-use.lock"
_SPILL_SHARE = 4  # by default, blocks that could be read again take at most a quarter of the free disk
_MIN_MAPPED_BYTES = 1 << 20  # each mapping holds a descriptor, so fewer bytes are copied out of it


class ScratchError(OSError):
    """The scratch folder is missing or full, or a scratch file is out of this process's reach."""


def scratch_folder() -> Path:
    return Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir()).resolve()


def _failed(error: OSError) -> ScratchError:
    return ScratchError(
        f"Cannot write a scratch file in {scratch_folder()}: {error.strerror}. Set Dask's temporary-directory to a "
        "folder with room."
    )


def open_scratch() -> IO[bytes]:
    """Open a new scratch file. Where there is no /proc to reach it by, it has a name until it is closed."""
    opener: Any = tempfile.TemporaryFile if os.path.isdir("/proc/self/fd") else tempfile.NamedTemporaryFile
    try:
        return opener(dir=scratch_folder(), prefix="streamhash-")
    except OSError as error:
        raise _failed(error) from error


def path_of(file: IO[bytes]) -> str:
    """Return a path by which libraries, and other processes on this machine, can open a scratch file."""
    return file.name if isinstance(file.name, str) else f"/proc/{os.getpid()}/fd/{file.fileno()}"


@contextmanager
def scratch_subfolder() -> Iterator[str]:
    """Give a folder, for a library that needs one. Those that killed processes have left on this machine go first."""
    prefix = f"streamhash-{socket.gethostname()}-"  # a lock may not reach other machines that share the folder
    for lock in scratch_folder().glob(f"{glob.escape(prefix)}*/{_LOCK}"):
        with suppress(OSError), open(lock, "r+b") as held:  # it may be in use, or another user's
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(dir=scratch_folder(), prefix=prefix, ignore_cleanup_errors=True) as folder,
        open(Path(folder, "new"), "wb") as own,
    ):
        fcntl.flock(own, fcntl.LOCK_EX)
        os.rename(own.name, Path(folder, _LOCK))  # so that nobody finds it before it is locked
        yield folder


def spill_room() -> int:
    """Return the disk space for blocks that could also be read again. By default there is none on a RAM disk."""
    setting = settings.size("spill")
    if setting is not None:
        return setting
    folder = scratch_folder()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if not folder.is_dir() or (innermost and innermost.fstype in ("tmpfs", "ramfs")):
        return 0
    return shutil.disk_usage(folder).free // _SPILL_SHARE


class Place(NamedTuple):
    """Where a block lies in a scratch file: its pickle, and then each of its arrays, counted from `offset`."""

    offset: int
    extents: list[slice]

    @property
    def size(self) -> int:
        return max(extent.stop for extent in self.extents)


# Unpickling gives the one open file in each process, however many tasks name it.
_open_files: "weakref.WeakValueDictionary[bytes, ScratchFile]" = weakref.WeakValueDictionary()


class ScratchFile:
    """Blocks that are written once and mapped back. The disk space is freed with the last reference to the file.

    It pickles as its path, so workers on this machine can read it for as long as this process has it open.
    """

    def __init__(self) -> None:
        file, token = open_scratch(), uuid.uuid4().bytes
        self._attach(file, path_of(file), token)
        self._end, self._lock = mmap.ALLOCATIONGRANULARITY, ProcessLock()
        self._write_at(0, memoryview(token))  # tells this file from a later one at the same path

    def _attach(self, file: IO[bytes] | None, path: str, token: bytes) -> None:
        self._file, self._path, self._token = file, path, token
        _open_files[token] = self
        if file is not None:
            weakref.finalize(self, file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return ScratchFile._reopen, (self._path, self._token)

    @staticmethod  # cloudpickle would send a class method's code and globals, not its name
    def _reopen(path: str, token: bytes) -> "ScratchFile":
        """Open the file that a pickle names.

        Being out of reach is an error only on reading, since a scheduler elsewhere unpickles tasks too.
        """
        if known := _open_files.get(token):
            return known
        file = open(path, "rb") if os.path.isfile(path) and os.access(path, os.R_OK) else None  # noqa: SIM115
        if file is not None and file.read(len(token)) != token:
            file.close()
            file = None
        reopened = ScratchFile.__new__(ScratchFile)
        reopened._attach(file, path, token)
        return reopened

    def close(self) -> None:
        """Free the disk space now."""
        if self._file is not None:
            self._file.close()

    def _descriptor(self) -> int:
        if self._file is None:
            raise ScratchError(
                "These rows were parsed into a scratch file that is gone, or is on another machine. Read the files "
                "again, or ingest them into a store that every process can reach."
            )
        return self._file.fileno()

    def write(self, block: Block) -> Place:
        """Append a block. Several threads may do so at once."""
        arrays: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(block, 5, buffer_callback=arrays.append)
        buffers, extents, size = [memoryview(outline), *(array.raw() for array in arrays)], [], 0
        for buffer in buffers:
            start = ceil_div(size, _CACHE_LINE) * _CACHE_LINE if len(buffer) else size
            size = start + len(buffer)
            extents.append(slice(start, size))
        with self._lock:
            offset = self._end
            self._end += ceil_div(size, mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        for buffer, extent in zip(buffers, extents, strict=True):
            self._write_at(offset + extent.start, buffer)
        return Place(offset, extents)

    def _write_at(self, offset: int, data: memoryview) -> None:
        try:
            while len(data):
                written = os.pwrite(self._descriptor(), data, offset)
                offset, data = offset + written, data[written:]
        except OSError as error:
            raise _failed(error) from error

    def read(self, place: Place) -> Block:
        """Map a block, read-only. Each read maps afresh, so pages do not pile up in the process."""
        memory = memoryview(mmap.mmap(self._descriptor(), place.size, access=mmap.ACCESS_READ, offset=place.offset))
        outline, *arrays = (memory[extent] for extent in place.extents)
        return pickle.loads(outline, buffers=arrays)  # only `write` has ever had access to the file


class ScratchBlocks:
    """A list of blocks. They stay in memory until they fill `room` bytes, and the others go to a scratch file.

    Unless a `file` is given, one is made when it is first needed. With one, several threads may append at once.
    """

    def __init__(self, file: ScratchFile | None = None, blocks: Iterable[Block] = (), room: float = 0) -> None:
        self._file, self._room = file, room
        self._kept: list[Block | Place] = []
        for block in blocks:
            self.append(block)

    def append(self, block: Block) -> None:
        self._room -= size_of(block)
        if self._room > 0:
            self._kept.append(block)
        else:
            self._file = self._file or ScratchFile()
            self._kept.append(self._file.write(block))

    def between(self, start: int, stop: int) -> "ScratchBlocks":
        """Return a list of some consecutive blocks, which shares their file."""
        some = ScratchBlocks(self._file)
        some._kept = self._kept[start:stop]
        return some

    @property
    def nbytes(self) -> int:
        """The space that the blocks take, in memory and on disk."""
        return sum(kept.size if isinstance(kept, Place) else size_of(kept) for kept in self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, number: int) -> Block:
        kept = self._kept[number]
        return self._file.read(kept) if self._file and isinstance(kept, Place) else kept

    def __iter__(self) -> Iterator[Block]:
        return (self[number] for number in range(len(self)))


class ScratchReader(Reader):
    """Rows of any kind, appended to a scratch file a block at a time. Several readers may share one file."""

    mapped = True

    def __init__(self, file: ScratchFile, first: Block) -> None:
        """Start with a first block, which may be empty. It settles the width and the dtype."""
        self._blocks, self._offsets, self._bytes = ScratchBlocks(file), np.zeros(1, np.int64), 0
        values: Block = getattr(first, "instances", first)
        self.shape, self.dtype, self.sparse = (0, *first.shape[1:]), values.dtype, is_sparse(values)
        self.append(first)

    def append(self, block: Block) -> None:
        if block.shape[0] or not self._blocks:
            # Only a contiguous array is mapped back with no copy.
            contiguous = np.ascontiguousarray(block) if isinstance(block, np.ndarray) else block
            self._blocks.append(contiguous)
            self.shape = (self.shape[0] + block.shape[0], *self.shape[1:])
            self._offsets = np.append(self._offsets, self.shape[0])
            self._bytes += size_of(block)

    @property
    def values_per_row(self) -> float:
        if self.dtype == object:
            return 1
        return max(1, self._bytes / self.dtype.itemsize / max(1, self.shape[0]))

    def read(self, start: int, stop: int) -> Block:
        return stack([self._rows_of(*overlap) for overlap in overlaps(self._offsets, start, stop)])

    def _rows_of(self, number: int, start: int, stop: int) -> Block:
        rows = self._blocks[number][start:stop]
        is_small_matrix = size_of(rows) < _MIN_MAPPED_BYTES and (isinstance(rows, np.ndarray) or is_sparse(rows))
        return rows.copy() if is_small_matrix else rows

    def read_rows(self, rows: np.ndarray) -> Block:
        if not len(rows):
            return self.read(0, 0)
        order = np.argsort(rows, kind="stable")
        found = [self._blocks[number][own] for number, own in split_among(rows[order], self._offsets)]
        return stack(found)[np.argsort(order)]

    def slice(self, start: int, stop: int) -> Reader:
        """Leave out the places of the blocks that these rows do not need."""
        numbers = [number for number, _, _ in overlaps(self._offsets, start, stop)]
        first, last = numbers[0], numbers[-1] + 1
        needed = copy.copy(self)
        needed._blocks, needed._offsets = self._blocks.between(first, last), self._offsets[first : last + 1]
        return Reader.slice(needed, start, stop)


class Spill:
    """Writes rows to a new scratch file. A few rows at a time are joined first, so that its blocks are not tiny."""

    def __init__(self) -> None:
        self._reader: ScratchReader | None = None
        self._pending: list[Matrix] = []
        self._pending_bytes = 0

    def append(self, rows: Matrix) -> None:
        if self._pending_bytes >= current_budget().batch:
            self._flush()
        self._pending.append(rows)
        self._pending_bytes += size_of(rows)

    def reader(self) -> Reader:
        """End the writing, and return all rows."""
        reader = self._flush()
        reader.in_memory = True  # so that passes over these rows stay in this process
        return reader

    def _flush(self) -> ScratchReader:
        block, self._pending, self._pending_bytes = stack(self._pending), [], 0
        self._reader = self._reader or ScratchReader(ScratchFile(), block[:0])
        self._reader.append(block)
        return self._reader


class Workspace(ExitStack):
    """The memory of one fit, which is set aside step by step and given back at the end of a `with` block."""

    def require(self, needs: Mapping[str, float], advice: str) -> None:
        """Set aside what has to be in memory, or refuse the fit."""
        self.enter_context(hold(needs, advice))

    def reserve(self, name: str, size: float) -> bool:
        """Set aside memory that only saves time, if that takes none from the tasks. Returns whether it did."""
        budget = current_budget()
        if size <= budget.batch:
            return True
        if size > budget.cache:
            logger.info("There is no room for %s (%d bytes) under %s", name, size, budget)
            return False
        self.require({name: size}, "Use fewer rows")
        return True

    def compute(self, name: str, function: Callable[[Matrix], np.ndarray], rows: Reader, width: int) -> Reader:
        """Apply a function that gives `width` floats for each row, and keep its results."""
        slices = batches_of(rows, width)
        if self.reserve(name, 8 * rows.shape[0] * width):
            results = np.empty((rows.shape[0], width))
            for_batches(lambda batch: np.copyto(results[batch], function(rows.read(batch.start, batch.stop))), slices)
            return ArrayReader(results)
        spill = Spill()
        for batch in slices:
            spill.append(function(rows.read(batch.start, batch.stop)))
        return spill.reader()
