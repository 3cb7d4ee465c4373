"""The arrays in .npy and .npz files. They are mapped in place unless compressed, and never unpickled."""

import math
import os
import struct
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import IO, Literal, NamedTuple
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np

from streamhash.arrays.blocks import CSR_PARTS, checked_csr
from streamhash.arrays.disk import map_by_path
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.formats.array_files import StoredArray, StoredArrays, open_csr, require_fits, unreadable
from streamhash.formats.sources import Source, parsing

# The fixed part of the header before each member of a ZIP file. It ends in the lengths of two fields that follow.
_ZIP_HEADER = struct.Struct("<26xHH")
_CHECKED_BYTES = 1 << 18  # at a time, which stay in the processor's cache


class _NpyHeader(NamedTuple):
    """What .npy data says of itself. `length` is the header's own, and `n_bytes` that of the array."""

    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype
    length: int
    n_bytes: int


def _read_header(stream: IO[bytes], size: int, where: str) -> _NpyHeader:
    """Read the header of .npy data, and check it against the data's `size` in bytes."""
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    length, n_bytes = stream.tell(), math.prod(shape) * dtype.itemsize
    extra = 0 if dtype.hasobject else size - length - n_bytes
    if min(shape, default=0) < 0 or extra < 0:
        raise ValueError(f"{where} declares the shape {shape}, but has only {size} bytes. It is cut short or damaged.")
    if extra:
        raise ValueError(
            f"{where} has {extra:,} bytes after its array of shape {shape}. If np.save was called on it more than "
            "once, call np.load as often on the open file, and save each array to a file of its own."
        )
    return _NpyHeader(shape, "F" if fortran_order else "C", dtype, length, n_bytes)


def _listed(header: _NpyHeader, open_array: Callable[[], Reader], where: str) -> StoredArray:
    if header.dtype.hasobject:
        reason = f"{where} holds pickled objects, which could run code. Save it as numbers or strings."
        return unreadable(header.shape, reason)
    return StoredArray(header.shape, header.dtype, open_array)


def _map(file: IO[bytes], start: int, header: _NpyHeader) -> Reader:
    """Map the .npy data that starts at a place in a file."""
    offset = start + header.length
    if header.shape and header.n_bytes:
        return map_by_path(np.memmap(file, header.dtype, "r", offset, header.shape, header.order))
    file.seek(offset)
    return ArrayReader(np.ndarray(header.shape, header.dtype, file.read(header.n_bytes)))


def npy_arrays(source: Source, open_files: ExitStack) -> StoredArrays:
    """List the one array of a .npy file, under the file's name."""
    file = open_files.enter_context(source.open())
    with parsing(source):
        header = _read_header(file, os.fstat(file.fileno()).st_size, str(source))
    return {source.stem: _listed(header, partial(_map, file, 0, header), str(source))}


def npz_arrays(source: Source, open_files: ExitStack) -> StoredArrays:
    """List the arrays of a .npz file, or the one sparse matrix that SciPy has saved in it."""
    file = open_files.enter_context(source.open())
    with parsing(source):
        archive, arrays = ZipFile(file), {}
        for member in archive.infolist():
            with archive.open(member) as stream:  # this checks the member's name against its own header
                if not member.filename.endswith(".npy"):
                    continue
                name = member.filename.removesuffix(".npy")
                where = f"{name} in {source}"
                if name in arrays:
                    raise ValueError(f"{source} has two arrays named {name}. Save each to a file of its own.")
                header = _read_header(stream, member.file_size, where)
            arrays[name] = _listed(header, partial(_open_member, file, archive, member, header, where), where)
        if {"format", "shape", "data"} <= set(arrays):
            shape = tuple(map(int, arrays["shape"].open().take(...)))
            open_matrix = partial(_open_sparse, file, arrays, shape, source)
            return {source.stem: StoredArray(shape, arrays["data"].dtype, open_matrix)}
    return {name: array for name, array in arrays.items() if array.shape}


def _open_member(file: IO[bytes], archive: ZipFile, member: ZipInfo, header: _NpyHeader, where: str) -> Reader:
    with archive.open(member) as stream:  # the checksum is compared at the member's end, where its array ends too
        if member.compress_type != ZIP_STORED:
            require_fits(member.file_size, where)
            return ArrayReader(np.lib.format.read_array(stream, allow_pickle=False))
        while stream.read(_CHECKED_BYTES):
            pass
    file.seek(member.header_offset)
    field_lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
    return _map(file, member.header_offset + _ZIP_HEADER.size + sum(field_lengths), header)


def _open_sparse(file: IO[bytes], arrays: StoredArrays, shape: tuple[int, ...], source: Source) -> Reader:
    from scipy import sparse

    if arrays["format"].open().take(()) in (b"csr", "csr"):
        data, indices, indptr = (arrays[part].open() for part in CSR_PARTS)
        return open_csr(data, indices, indptr, shape, source)
    # Two layouts are in memory together, each with up to 16 bytes for a value and its index.
    require_fits(32 * math.prod(arrays["data"].shape) + 8 * shape[0], str(source))
    file.seek(0)
    return ArrayReader(checked_csr(sparse.load_npz(file)))
