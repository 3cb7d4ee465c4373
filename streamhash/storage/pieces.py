"""Read some rows of a stored array, and check just the pieces that hold them.

A group lists the running checksum at the end of each piece. Any consecutive pieces are then checked by carrying
on from the checksum before them, and the last running checksum is the one that the commit has for the whole array.
"""

import math
from functools import cached_property
from itertools import pairwise

import numpy as np

from streamhash.storage.files import Files
from streamhash.storage.groups import (
    PIECE_BYTES,
    PIECE_CHECKSUMS,
    Group,
    checksum,
    damaged,
    missing,
    read_array,
    required,
    running_checksums,
)

_PIECES_AT_ONCE = 64  # 4 MiB, when a whole file has to be gone through


def read_checked(files: Files, path: str, start: int, buffer: np.ndarray, before: int, after: int) -> None:
    """Fill a buffer of bytes from a file, given the running checksums before and after those bytes."""
    try:
        count = files.read_into(path, start, buffer)
    except FileNotFoundError:
        raise missing(files, path) from None
    if count != len(buffer) or checksum(buffer, before) != after:
        raise damaged(files, path)


class PieceReader:
    """The rows of one stored array. An array that is small, or holds text, is read whole each time."""

    def __init__(self, files: Files, group: Group, name: str) -> None:
        self._files, self._group, self._name, self._array = files, group, name, group.arrays[name]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the rows from `start` to `stop`, read-only."""
        array = self._array
        stop = min(stop, array.shape[0])
        if not array.n_pieces or (start, stop) == (0, array.shape[0]):
            return read_array(self._files, self._group, self._name)[start:stop]
        if start >= stop:
            return np.empty((0, *array.shape[1:]), array.dtype)
        row_bytes = array.nbytes // array.shape[0]
        first, last = start * row_bytes // PIECE_BYTES, math.ceil(stop * row_bytes / PIECE_BYTES)
        data = np.empty(min(last * PIECE_BYTES, array.nbytes) - first * PIECE_BYTES, np.uint8)
        before, after = self._checksums[[first, last]].tolist()
        read_checked(self._files, self._group.chunk_path(self._name), first * PIECE_BYTES, data, before, after)
        rows = data[start * row_bytes - first * PIECE_BYTES :][: (stop - start) * row_bytes]
        values = np.require(rows.view(np.dtype(array.dtype)), requirements="A").reshape(-1, *array.shape[1:])
        values.flags.writeable = False
        return values

    def runs(self, positions: np.ndarray, max_bytes: int) -> list[slice]:
        """Cut rising positions into runs that are read at once. Each leaves out no piece, and spans few bytes."""
        array = self._array
        if not array.n_pieces:
            return [slice(0, len(positions))]
        starts = positions * (array.nbytes // array.shape[0])
        breaks = (np.diff(starts // PIECE_BYTES) > 1) | (np.diff(starts // max_bytes) > 0)
        return [slice(*ends) for ends in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(positions)])]

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Return the rows of one such run."""
        first = int(positions[0])
        return self.read(first, int(positions[-1]) + 1).take(positions - first, axis=0)

    def find(self, value: int) -> int:
        """Return the position of a value in a rising 1-D array that has it, by a binary search over the pieces."""
        step, low, high = PIECE_BYTES // np.dtype(self._array.dtype).itemsize, 0, self._array.n_pieces - 1
        while True:
            middle = (low + high) // 2
            values = self.read(middle * step, (middle + 1) * step)
            if low >= high or values[0] <= value <= values[-1]:
                return middle * step + int(values.searchsorted(value))
            low, high = (low, middle - 1) if value < values[0] else (middle + 1, high)

    def _read_pieces(self, first: int, last: int) -> np.ndarray:
        path, start, stop = self._group.chunk_path(self._name), first * PIECE_BYTES, last * PIECE_BYTES
        with required(self._files, path):
            return self._files.read_range(path, start, min(stop, self._array.nbytes))

    @cached_property
    def _checksums(self) -> np.ndarray:
        """Item i is the checksum of all pieces before piece i."""
        n_pieces, names = self._array.n_pieces, list(self._group.arrays)
        if PIECE_CHECKSUMS in names:
            skipped = sum(self._group.arrays[name].n_pieces for name in names[: names.index(self._name)])
            table = read_array(self._files, self._group, PIECE_CHECKSUMS)
            return np.insert(table[skipped : skipped + n_pieces], 0, 0)
        found = [0]  # 0.1.0 wrote no table, so go through the file once
        for first in range(0, n_pieces, _PIECES_AT_ONCE):
            found += running_checksums(self._read_pieces(first, first + _PIECES_AT_ONCE), found[-1])
        if len(found) != n_pieces + 1 or found[-1] != self._array.checksum:
            raise damaged(self._files, self._group.chunk_path(self._name))
        return np.array(found, np.uint32)
