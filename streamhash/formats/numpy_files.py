"""The arrays in .npy and .npz files. They are mapped in place unless compressed, and never unpickled."""

import math
import os
import struct
import zipfile
from typing import IO, Any

import numpy as np

from streamhash.arrays.readers import ArrayReader, Reader, map_by_path
from streamhash.arrays.views import CSRReader
from streamhash.formats.hierarchies import NamedReaders
from streamhash.formats.limits import require_fits
from streamhash.formats.sources import Source


def _header(stream: IO[bytes], size: int, name: str) -> tuple[tuple[int, ...], Any, np.dtype]:
    """The shape, order and dtype of the .npy data in a stream of `size` bytes."""
    try:
        major, _ = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(stream)
    except ValueError as error:
        raise ValueError(f"{name} is not a NumPy array file: {error}") from None
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > size - stream.tell():
        raise ValueError(f"{name} declares the shape {shape}, but has only {size} bytes. It is cut short or damaged.")
    return shape, "F" if fortran else "C", dtype


class Unusable(Reader):
    """Stands for an array that cannot be read, so that the file's other arrays still can."""

    def __init__(self, shape: tuple[int, ...], refusal: str) -> None:
        self.shape, self.dtype, self.refusal = shape, np.dtype(object), refusal

    def take(self, index: Any) -> Any:
        raise ValueError(self.refusal)


def _pickled(shape: tuple[int, ...], name: str) -> Reader:
    return Unusable(shape, f"{name} holds pickled objects, which could run code. Save it as numbers or strings.")


def _mapped(file: IO[bytes], offset: int, shape: tuple[int, ...], order: Any, dtype: np.dtype) -> Reader:
    if 0 in shape or not shape:
        file.seek(offset)
        return ArrayReader(np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape))
    return map_by_path(np.memmap(file, dtype, "r", offset, shape, order))


def npy_arrays(source: Source) -> NamedReaders:
    with source.open() as file:
        shape, order, dtype = _header(file, os.fstat(file.fileno()).st_size, str(source))
        return {
            source.stem: _pickled(shape, str(source))
            if dtype.hasobject
            else _mapped(file, file.tell(), shape, order, dtype)
        }


def _member(file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Reader:
    with archive.open(member) as stream:
        shape, order, dtype = _header(stream, member.file_size, name)
        if dtype.hasobject:
            return _pickled(shape, name)
        if member.compress_type != zipfile.ZIP_STORED:
            require_fits(member.file_size, name)
            stream.seek(0)
            return ArrayReader(np.lib.format.read_array(stream, allow_pickle=False))
        skip = stream.tell()
    file.seek(member.header_offset + 26)  # the lengths of the two fields between the header and the data
    return _mapped(
        file, member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))) + skip, shape, order, dtype
    )


def npz_arrays(source: Source) -> NamedReaders:
    with source.open() as file:
        try:
            archive = zipfile.ZipFile(file)
            members = {item.filename[:-4]: item for item in archive.infolist() if item.filename.endswith(".npy")}
            arrays = {key: _member(file, archive, item, f"{key} in {source}") for key, item in members.items()}
        except zipfile.BadZipFile as error:
            raise ValueError(f"{source} is not a whole .npz file: {error}") from None
        if not {"format", "shape", "data"} <= set(arrays):
            return {key: reader for key, reader in arrays.items() if reader.shape}
        shape = arrays["shape"].read(0, 2)  # it is one matrix, from scipy.sparse.save_npz
        if arrays["format"].take(()) in (b"csr", "csr"):
            return {source.stem: CSRReader(arrays["data"], arrays["indices"], arrays["indptr"], shape)}
        from scipy import sparse

        require_fits(2 * arrays["data"].shape[0] * 16 + 8 * int(shape[0]), str(source))
        file.seek(0)
        return {source.stem: ArrayReader(sparse.load_npz(file).tocsr())}
