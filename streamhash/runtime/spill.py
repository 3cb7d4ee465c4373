"""Decoded blocks that do not fit the budget, kept on local disk so that later passes need not decode them again."""

import mmap
import os
import pickle
import shutil
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import dask
import psutil

from streamhash.runtime.resources import configured_size

_ALIGNMENT = 64  # a cache line


class NoRoom(Exception):
    """The disk has refused a block. Its rows can still be read from where they came."""


def _is_in_memory(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _Place(NamedTuple):
    outline: bytes  # the block's pickle without its arrays; it never leaves this process's memory
    offset: int
    size: int
    arrays: list[slice]  # counted from `offset`


class SpillFile:
    """It has no name, so it goes with the process even if that is killed."""

    def __init__(self) -> None:
        setting = configured_size("streamhash.spill")
        self._end, self._lock = 0, threading.Lock()
        try:
            folder = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir()).resolve()
            default = 0 if _is_in_memory(folder) else shutil.disk_usage(folder).free // 4
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (`close` closes it)
        except OSError as error:
            raise NoRoom from error
        self.room = default if setting is None else setting

    def close(self) -> None:
        self._file.close()

    def hold(self, blocks: Iterable[Any]) -> "Spilled":
        return Spilled(self, [self._write(block) for block in blocks])

    def _write(self, block: Any) -> _Place:
        buffers: list[pickle.PickleBuffer] = []
        outline, arrays, size = pickle.dumps(block, 5, buffer_callback=buffers.append), [], 0
        for buffer in buffers:
            arrays.append(slice(size, size + len(buffer.raw())))
            size = _rounded(arrays[-1].stop, _ALIGNMENT)
        with self._lock:
            offset, self._end = self._end, _rounded(self._end + size, mmap.ALLOCATIONGRANULARITY)
        try:
            for buffer, array in zip(buffers, arrays, strict=True):
                done = 0
                while rest := buffer.raw()[done:]:
                    done += os.pwrite(self._file.fileno(), rest, offset + array.start + done)
        except OSError as error:
            raise NoRoom from error
        return _Place(outline, offset, max(array.stop for array in arrays if array.stop > array.start), arrays)

    def read(self, place: _Place) -> Any:
        """Each read maps the file afresh, so pages do not pile up in the process."""
        memory = memoryview(mmap.mmap(self._file.fileno(), place.size, access=mmap.ACCESS_READ, offset=place.offset))
        return pickle.loads(place.outline, buffers=[memory[array] for array in place.arrays])


class Spilled:
    """Consecutive blocks, each mapped when it is asked for."""

    def __init__(self, file: SpillFile, places: list[_Place]) -> None:
        self._file, self._places = file, places
        self.nbytes = sum(place.size for place in places)

    def __getitem__(self, block: int) -> Any:
        return self._file.read(self._places[block])
