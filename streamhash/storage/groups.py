"""Immutable Zarr 3 groups whose arrays are one checksummed chunk each.

The chunks are written and read directly. That is about three times as fast as going through the zarr
library, can be synced to disk, and makes a missing chunk an error where Zarr would read zeros.
"""

import json
import time
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from streamhash.errors import StoreError
from streamhash.storage.files import Content, Files

GROUP_METADATA = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'
_TEXT = "string"


class Array(NamedTuple):
    dtype: str
    shape: list[int]
    checksum: int  # of the chunk
    metadata_checksum: int


class Group(NamedTuple):
    """All that a commit records of a group. It is enough to read the group and to check each byte."""

    path: str
    arrays: dict[str, Array]


def checksum(data: Any) -> int:
    return google_crc32c.value(np.frombuffer(data, np.uint8))


def now() -> int:
    """Microseconds since 1970."""
    return time.time_ns() // 1000


def new_stamp(not_before: int = 0) -> str:
    """What the names of one change's groups start with: the time at which it began, and a random part."""
    return f"{max(now(), not_before)}-{uuid.uuid4().hex[:12]}"


def stamp_of(path: str) -> int:
    """When the change that wrote a group began. Raises ValueError for a name that is not a group's."""
    stamp, _, _ = path.rsplit("/", 1)[-1].split("-")
    return int(stamp)


def _metadata(dtype: str, shape: list[int]) -> bytes:
    codec = (
        {"name": "vlen-utf8", "configuration": {}}
        if dtype == _TEXT
        else {"name": "bytes", "configuration": {"endian": "little"}}
    )
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [max(1, size) for size in shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": "" if dtype == _TEXT else False if dtype == "bool" else 0,
        "codecs": [codec, {"name": "crc32c"}],
    }
    return json.dumps(metadata).encode()


def _chunk_path(path: str, name: str, shape: list[int]) -> str:
    return f"{path}/{name}/c" + ".0" * len(shape)


def write_group(files: Files, folder: str, stamp: str, arrays: Mapping[str, np.ndarray]) -> Group:
    """Write arrays under a name that no other attempt has. Object arrays hold strings."""
    path = f"{folder}/{stamp}-{uuid.uuid4().hex[:12]}"
    contents: dict[str, Content] = {f"{path}/zarr.json": [GROUP_METADATA]}
    described = {}
    for name, values in arrays.items():
        if values.dtype == object:
            from numcodecs import VLenUTF8

            dtype, data = _TEXT, VLenUTF8().encode(values.copy())
        else:
            dtype = values.dtype.name
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        shape = list(values.shape)
        metadata = _metadata(dtype, shape)
        described[name] = Array(dtype, shape, checksum(data), checksum(metadata))
        contents[f"{path}/{name}/zarr.json"] = [metadata]
        if values.size:
            contents[_chunk_path(path, name, shape)] = [data, described[name].checksum.to_bytes(4, "little")]
    files.write(contents)
    return Group(path, described)


def damaged(files: Files, path: str, problem: str = "is damaged: its checksum does not match") -> StoreError:
    return StoreError(f"{files.name_of(path)} {problem}. Restore the file from a backup, or rebuild the store.")


def read_required(files: Files, path: str) -> np.ndarray:
    try:
        return files.read(path)
    except FileNotFoundError:
        raise StoreError(
            f"{files.name_of(path)} is missing. If vacuum has run since this commit was opened, refresh. "
            "Otherwise restore the file from a backup, or rebuild the store."
        ) from None


def read_array(files: Files, group: Group, name: str) -> np.ndarray:
    """A read-only array, checked against the commit's checksum."""
    array = group.arrays[name]
    if 0 in array.shape:
        values = np.empty(array.shape, object if array.dtype == _TEXT else array.dtype)
    else:
        path = _chunk_path(group.path, name, array.shape)
        content = read_required(files, path)
        data = content[:-4]
        if content[-4:].tobytes() != array.checksum.to_bytes(4, "little") or checksum(data) != array.checksum:
            raise damaged(files, path)
        if array.dtype == _TEXT:
            from numcodecs import VLenUTF8

            values = VLenUTF8().decode(data.tobytes()).reshape(array.shape)
        else:
            values = np.require(data.view(np.dtype(array.dtype)), requirements="A").reshape(array.shape)
    values.flags.writeable = False
    return values


def read_group(files: Files, group: Group) -> dict[str, np.ndarray]:
    return {name: read_array(files, group, name) for name in group.arrays}


def verify_file(files: Files, path: str, expected: int) -> None:
    if checksum(read_required(files, path)) != expected:
        raise damaged(files, path)


def verify_group(files: Files, group: Group) -> None:
    verify_file(files, f"{group.path}/zarr.json", checksum(GROUP_METADATA))
    for name, array in group.arrays.items():
        verify_file(files, f"{group.path}/{name}/zarr.json", array.metadata_checksum)
        read_array(files, group, name)
