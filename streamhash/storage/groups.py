"""Immutable Zarr 3 groups whose arrays are one checksummed chunk each.

The chunks are written and read directly. That is about three times as fast as going through the zarr library, can be
synced to disk, and makes a missing chunk an error where Zarr would read zeros. In an object store, where each
file is a request, a small group is packed into one: its `zarr.json`, whose attributes are the chunks in Base64.

A large array can be read in pieces, for which its group lists the running checksum at the end of each. Consecutive
pieces are checked by carrying on from the checksum before them, and the last is that of the whole array.
"""

import base64
import json
import math
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from streamhash.errors import StoreError
from streamhash.runtime import cache
from streamhash.runtime.threads import ProcessLock, in_flight
from streamhash.storage.files import Content, Files

GROUP_METADATA = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'
TEXT = "string"  # Zarr's name for the dtype of Python strings

# A large array of a segment can be read in pieces of this size. For that, the segment has one more array, with the
# running checksum at the end of each piece of each large array.
PIECE_BYTES = 1 << 16
PIECE_CHECKSUMS = "piece_checksums"
_MIN_BYTES_FOR_PIECES = 1 << 20
_PIECES_AT_ONCE = 64  # 4 MiB, when a whole file has to be gone through
_MAX_PACKED_BYTES = 3 << 20  # in Base64, this is still one request
_READ_IN_RANGES = ("cells", "ids")  # the groups in these folders are never packed
_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
_REMEDY = "Restore the file from a backup, or rebuild the store."
_CHECKSUM_BYTES = 40  # a generous size for the checksum of a piece
_TEXT_BYTES = 80  # about what a short Python string takes, with its place in an array


class Array(NamedTuple):
    """What a commit records of an array: its dtype, its shape, and the checksums of its chunk and any metadata."""

    dtype: str
    shape: list[int]
    checksum: int
    metadata_checksum: int | None

    @property
    def nbytes(self) -> int:
        """The array's size in memory, which for text is an estimate."""
        return math.prod(self.shape) * (_TEXT_BYTES if self.dtype == TEXT else np.dtype(self.dtype).itemsize)

    @property
    def n_pieces(self) -> int:
        """The number of pieces that the array can be read in, or 0 if it is always read whole."""
        if self.dtype == TEXT or self.nbytes < _MIN_BYTES_FOR_PIECES:
            return 0
        return math.ceil(self.nbytes / PIECE_BYTES)


class Group(NamedTuple):
    """What a commit records of a group. It is enough to read the group and to check each byte."""

    path: str
    arrays: dict[str, Array]

    @property
    def n_rows(self) -> int:
        """The length of the first array."""
        return next(iter(self.arrays.values())).shape[0]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def is_packed(self) -> bool:
        """Whether the group is a single file."""
        return any(array.metadata_checksum is None for array in self.arrays.values())

    def chunk_path(self, name: str) -> str:
        """Return the file that holds an array's values."""
        if self.is_packed:
            return f"{self.path}/zarr.json"
        return f"{self.path}/{name}/c" + ".0" * len(self.arrays[name].shape)


def checksum(data: Any, before: int = 0) -> int:
    """Return the CRC-32C of a buffer. `before` is that of the bytes that precede it."""
    return google_crc32c.extend(before, np.frombuffer(data, np.uint8))


def running_checksums(data: np.ndarray, before: int = 0, piece_bytes: int = PIECE_BYTES) -> list[int]:
    """Return the checksum of all bytes up to the end of each piece."""
    pieces = (data[start : start + piece_bytes] for start in range(0, len(data), piece_bytes))
    return list(accumulate(pieces, lambda so_far, piece: checksum(piece, so_far), initial=before))[1:]


def now() -> int:
    """Return the microseconds since 1970."""
    return time.time_ns() // 1000


def new_stamp(not_before: int = 0) -> str:
    """Return what the names of one change's groups start with: the time at which it began, and a random part."""
    return f"{max(now(), not_before)}-{uuid.uuid4().hex[:12]}"


def stamp_of(path: str) -> int:
    """Return when the change that wrote a group began. Raises ValueError for a name that is not a group's."""
    stamp, _, _ = path.rsplit("/", 1)[-1].split("-")
    return int(stamp)


def _metadata(name: str, dtype: str, shape: list[int], n_rows: int | None) -> bytes:
    """xarray needs names for the axes. In a segment of `n_rows`, the arrays of that length share "row"."""
    axes = ["row" if (axis, size) == (0, n_rows) else f"{name}_dim_{axis}" for axis, size in enumerate(shape)]
    codec = {"name": "vlen-utf8", "configuration": {}} if dtype == TEXT else _BYTES_CODEC
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [max(1, size) for size in shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": {TEXT: "", "bool": False}.get(dtype, 0),
        "codecs": [codec, {"name": "crc32c"}],
        "dimension_names": axes,
    }
    return json.dumps(metadata).encode()


def encode_chunk(values: np.ndarray) -> tuple[str, np.ndarray]:
    """Return an array's Zarr dtype and the bytes of its chunk. An object array holds strings."""
    if values.dtype == object:
        from numcodecs import VLenUTF8

        return TEXT, np.frombuffer(VLenUTF8().encode(values.copy()), np.uint8)
    native = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    return values.dtype.name, native.reshape(-1).view(np.uint8)


def _decoded(data: np.ndarray, dtype: str, shape: list[int]) -> np.ndarray:
    """Return the read-only array that some bytes of a chunk hold."""
    if dtype == TEXT:
        from numcodecs import VLenUTF8

        values = VLenUTF8().decode(data.tobytes()).reshape(shape)
    else:
        values = np.require(data.view(np.dtype(dtype)), requirements="A").reshape(shape)
    values.flags.writeable = False
    return values


class GroupWriter(NamedTuple):
    """Writes the groups of one change. It can be sent to a worker."""

    files: Files
    stamp: str

    @property
    def began(self) -> int:
        """When the change began, in microseconds since 1970."""
        return int(self.stamp.split("-")[0])

    def checked(self) -> "GroupWriter":
        """Return this writer, once it is clear that the worker that has it sees the same files as the client."""
        is_known = self.files.in_memory or (self.files.remote and self.files.exclusive)  # a pickle forgets the latter
        if not is_known and "zarr.json" not in self.files.names(""):
            advice = "Use a URL, or a folder that all machines share."
            raise OSError(f"A worker cannot see the store {self.files.location}. {advice}")
        return self

    def discard(self, groups: Iterable[Group]) -> None:
        """Remove groups that no commit will list."""
        with suppress(OSError):  # a writer need not have the right to delete; whatever stays is left to vacuum
            for group in groups:
                self.files.remove(group.path)

    def write(
        self, folder: str, arrays: Mapping[str, np.ndarray], in_pieces: bool = False, packs: bool = True
    ) -> Group:
        """Write arrays as a group whose name no other attempt has. With `in_pieces`, `PieceReader` gets its table.

        Unless the writer `packs`, the group is plain Zarr wherever it lies.
        """
        group = Group(f"{folder}/{self.stamp}-{uuid.uuid4().hex[:12]}", {})
        contents: dict[str, Content] = {f"{group.path}/zarr.json": [GROUP_METADATA]}
        table: list[int] = []
        n_rows = len(next(iter(arrays.values()))) if folder == "segments" else None

        def add(name: str, values: np.ndarray) -> None:
            dtype, data = encode_chunk(values)
            shape = list(values.shape)
            metadata = _metadata(name, dtype, shape, n_rows)
            running = running_checksums(data)
            array = Array(dtype, shape, running[-1] if running else 0, checksum(metadata))
            group.arrays[name] = array
            contents[f"{group.path}/{name}/zarr.json"] = [metadata]
            if values.size:
                contents[group.chunk_path(name)] = [data.data, array.checksum.to_bytes(4, "little")]
            if array.n_pieces:
                table.extend(running)

        for name, values in arrays.items():
            add(name, values)
        if in_pieces and table:
            add(PIECE_CHECKSUMS, np.array(table, np.uint32))
        chunks = {name: contents.get(group.chunk_path(name), ()) for name in arrays}
        size = sum(len(part) for chunk in chunks.values() for part in chunk)
        if packs and self.files.owner and size < _MAX_PACKED_BYTES and not table and folder not in _READ_IN_RANGES:
            group.arrays.update({name: one._replace(metadata_checksum=None) for name, one in group.arrays.items()})
            joined = [memoryview(b"".join(chunk)) for chunk in chunks.values()]
            contents = {f"{group.path}/zarr.json": [_packed(group, joined)]}
            cache.put((self.files.owner.name, group.path), joined)
        self.files.write(contents)
        return group


def _packed(group: Group, chunks: Iterable[memoryview]) -> bytes:
    attributes = {name: base64.b64encode(chunk).decode() for name, chunk in zip(group.arrays, chunks, strict=True)}
    return json.dumps(json.loads(GROUP_METADATA) | {"attributes": attributes}).encode()


def damaged(files: Files, path: str) -> StoreError:
    """Return the error for a file whose checksum is wrong."""
    return StoreError(f"{files.name_of(path)} is damaged: its checksum does not match. {_REMEDY}")


def missing(files: Files, path: str) -> StoreError:
    """Return the error for a missing file that a commit needs."""
    advice = f"If vacuum has run since this commit was opened, refresh. Otherwise {_REMEDY.lower()}"
    return StoreError(f"{files.name_of(path)} is missing. {advice}")


def read_required(files: Files, path: str) -> np.ndarray:
    """Return the bytes of a file that a commit needs."""
    try:
        return files.read(path)
    except FileNotFoundError:
        raise missing(files, path) from None


def _fill(files: Files, path: str, start: int, buffer: np.ndarray) -> int:
    """Do as `Files.read_into` does, for a file that a commit needs."""
    try:
        return files.read_into(path, start, buffer)
    except FileNotFoundError:
        raise missing(files, path) from None


def read_packed(files: Files, group: Group) -> list[memoryview]:
    """Return the chunks of a packed group, from an object store through the cache."""
    path = f"{group.path}/zarr.json"

    def read() -> list[memoryview]:
        with suppress(ValueError, KeyError, TypeError):
            attributes = json.loads(read_required(files, path).tobytes())["attributes"]
            chunks = [memoryview(base64.b64decode(attributes[name])) for name in group.arrays]
            if [checksum(chunk[:-4]) for chunk in chunks] == [array.checksum for array in group.arrays.values()]:
                return chunks
        raise damaged(files, path)

    return cache.fetch((files.owner.name, group.path), read) if files.owner else read()


def _read_chunk(files: Files, group: Group, name: str) -> np.ndarray:
    path, array = group.chunk_path(name), group.arrays[name]
    if group.is_packed:
        return np.frombuffer(read_packed(files, group)[list(group.arrays).index(name)], np.uint8)
    if not (files.remote and array.n_pieces):
        return read_required(files, path)
    content = np.empty(array.nbytes + 5, np.uint8)  # with the size known, all ranges go at once; a byte more is damage
    return content[: _fill(files, path, 0, content)]


def read_array(files: Files, group: Group, name: str) -> np.ndarray:
    """Return a whole array, read-only, checked against the commit's checksum."""
    array = group.arrays[name]
    if 0 in array.shape:
        empty = np.empty(array.shape, object if array.dtype == TEXT else array.dtype)
        empty.flags.writeable = False
        return empty
    content = _read_chunk(files, group, name)
    data = content[:-4]
    if content[-4:].tobytes() != array.checksum.to_bytes(4, "little") or checksum(data) != array.checksum:
        raise damaged(files, group.chunk_path(name))
    return _decoded(data, array.dtype, array.shape)


def read_group(files: Files, group: Group) -> dict[str, np.ndarray]:
    names, at_once = list(group.arrays), len(group.arrays) if files.remote and not group.is_packed else 1
    return dict(zip(names, in_flight(partial(read_array, files, group), names, at_once), strict=True))


def verify_file(files: Files, path: str, expected: int) -> None:
    """Raise `StoreError` unless a file has the expected checksum."""
    if checksum(read_required(files, path)) != expected:
        raise damaged(files, path)


def verify_group(files: Files, group: Group) -> None:
    """Raise `StoreError` for the first file of a group that is missing or damaged."""
    metadata = _packed(group, read_packed(files, group)) if group.is_packed else GROUP_METADATA
    verify_file(files, f"{group.path}/zarr.json", checksum(metadata))
    for name, array in group.arrays.items():
        if array.metadata_checksum is not None:
            verify_file(files, f"{group.path}/{name}/zarr.json", array.metadata_checksum)
        read_array(files, group, name)


def read_checked(files: Files, path: str, start: int, buffer: np.ndarray, before: int, after: int) -> None:
    """Fill a buffer of bytes from a file, given the running checksums before and after those bytes."""
    if _fill(files, path, start, buffer) != len(buffer) or checksum(buffer, before) != after:
        raise damaged(files, path)


class PieceReader:
    """The rows of one stored array. An array that is small, or holds text, is read whole each time."""

    def __init__(self, files: Files, group: Group, name: str) -> None:
        self._files, self._group, self._name, self._array = files, group, name, group.arrays[name]
        self._lock, self._checksums = ProcessLock(), np.empty(0, np.uint32)
        self.nbytes = _CHECKSUM_BYTES * self._array.n_pieces  # what the cache counts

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
        path = self._group.chunk_path(self._name)
        count = _fill(self._files, path, first * PIECE_BYTES, data)
        before, after = self.checksums()[[first, last]].tolist()  # another thread may have fetched them meanwhile
        if count != len(data) or checksum(data, before) != after:
            raise damaged(self._files, path)
        rows = data[start * row_bytes - first * PIECE_BYTES :][: (stop - start) * row_bytes]
        return _decoded(rows, array.dtype, [-1, *array.shape[1:]])

    def runs(self, positions: np.ndarray, max_bytes: int) -> list[slice]:
        """Cut rising positions into runs that are read at once. Each has no large gap, and spans few bytes."""
        array = self._array
        if not array.n_pieces:
            return [slice(0, len(positions))]
        starts = positions * (array.nbytes // array.shape[0])
        gaps = (np.diff(starts // PIECE_BYTES) - 1) * PIECE_BYTES
        breaks = (gaps > self._files.max_gap) | (np.diff(starts // max_bytes) > 0)
        return [slice(*ends) for ends in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(positions)])]

    def find(self, value: int) -> int:
        """Return the position of a value in a rising 1-D array that has it, by a binary search over the pieces."""
        step, low, high = PIECE_BYTES // np.dtype(self._array.dtype).itemsize, 0, self._array.n_pieces - 1
        while True:
            middle = (low + high) // 2
            values = self.read(middle * step, (middle + 1) * step)
            if low >= high or values[0] <= value <= values[-1]:
                return middle * step + int(values.searchsorted(value))
            low, high = (low, middle - 1) if value < values[0] else (middle + 1, high)

    def checksums(self) -> np.ndarray:
        """Return the checksum of all pieces before each piece, and last that of all. They are read once."""
        with self._lock:
            if self._array.n_pieces and not len(self._checksums):
                self._checksums = self._read_checksums()
            return self._checksums

    def _read_checksums(self) -> np.ndarray:
        n_pieces, names = self._array.n_pieces, list(self._group.arrays)
        if PIECE_CHECKSUMS in names:
            skipped = sum(self._group.arrays[name].n_pieces for name in names[: names.index(self._name)])
            table = read_array(self._files, self._group, PIECE_CHECKSUMS)
            return np.insert(table[skipped : skipped + n_pieces], 0, 0)
        found = [0]  # the group has no table, so go through the file once
        path, step = self._group.chunk_path(self._name), _PIECES_AT_ONCE * PIECE_BYTES
        for start in range(0, self._array.nbytes, step):
            data = np.empty(min(step, self._array.nbytes - start), np.uint8)
            found += running_checksums(data[: _fill(self._files, path, start, data)], found[-1])
        if len(found) != n_pieces + 1 or found[-1] != self._array.checksum:
            raise damaged(self._files, path)
        return np.array(found, np.uint32)
