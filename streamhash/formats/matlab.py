"""The arrays in a MATLAB file. Fields of structs go by dotted names, and a cell array of matrices is bags."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from streamhash.arrays.bags import as_bag_reader
from streamhash.arrays.readers import ArrayReader, HDF5Reader, Reader
from streamhash.arrays.types import is_sparse
from streamhash.arrays.views import transposed
from streamhash.formats.hierarchies import NamedReaders, by_path, require_depth
from streamhash.formats.limits import require_fits
from streamhash.formats.numpy_files import Unusable
from streamhash.formats.sources import Source

_NUMERIC = {"double", "single", "logical", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def mat_arrays(source: Source) -> NamedReaders:
    import h5py

    with source.open() as file:
        file.seek(512)  # version 7.3 is HDF5 behind a header, whatever version the header claims
        if file.read(4) != b"\x89HDF" and (source.is_remote or not h5py.is_hdf5(source.location)):
            file.seek(0)
            return _classic_file(file, source)
    if source.is_remote:
        return _modern(h5py.File(source.open(), "r"), "", source, HDF5Reader)
    with h5py.File(source.location, "r") as file:
        return _modern(file, "", source, by_path)


def _classic_file(file: Any, source: Source) -> NamedReaders:
    from scipy.io import matlab

    def guarded(read: Callable[[Any], Any]) -> Any:
        file.seek(0)
        try:
            return read(file)
        except (matlab.MatReadError, ValueError, OSError, TypeError, IndexError, MemoryError, zlib.error) as error:
            raise ValueError(f"{source} is not a whole MATLAB file: {error}") from None

    listed = guarded(matlab.whosmat)
    require_fits(
        sum(8 * (sum(shape) if kind == "sparse" else math.prod(shape)) for _, shape, kind in listed), str(source)
    )
    variables = guarded(matlab.loadmat)
    return {key: reader for name, _, _ in listed for key, reader in _classic(variables.get(name), name, source).items()}


def _cell(items: list[Any], name: str, source: Source) -> NamedReaders:
    if all(isinstance(item, str) for item in items):
        return {name: ArrayReader(np.array(items, object))}
    if not all(getattr(item, "ndim", 0) == 2 and item.dtype.kind in "biuf" for item in items):
        return {}
    try:
        return {name: as_bag_reader(items)}
    except ValueError as error:
        return {name: Unusable((len(items),), f"{name} in {source}: {error}")}


def _classic(value: Any, name: str, source: Source) -> NamedReaders:
    require_depth(name, source)
    if is_sparse(value):
        return {name: ArrayReader(value.tocsr())}
    if not isinstance(value, np.ndarray):
        return {}
    if value.dtype.names:
        fields = value.dtype.names if value.size == 1 else ()
        return {
            key: reader
            for field in fields
            for key, reader in _classic(value.flat[0][field], f"{name}.{field}", source).items()
        }
    if value.dtype == object:
        return _cell(["".join(item) if item.dtype.kind == "U" else item for item in value.flatten("F")], name, source)
    return {name: ArrayReader(np.char.rstrip(value) if value.dtype.kind == "U" else value)}


def _class_of(node: Any) -> str:
    return np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()


def _in_memory(node: Any, where: str) -> Any:
    """A matrix or a string of version 7.3, or None for anything else."""
    from scipy import sparse

    kind = _class_of(node)
    if "MATLAB_sparse" in node.attrs:
        shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
        require_fits(8 * sum(shape) + 32 * len(node.get("ir", ())), where)
        data, rows = (node[part][:] if part in node else np.empty(0) for part in ("data", "ir"))
        if data.dtype.names:  # complex
            return None
        matrix = sparse.csc_array((data, rows.astype(np.int64), node["jc"][:].astype(np.int64)), shape)
        matrix.check_format()
        return matrix.tocsr()
    if kind not in {*_NUMERIC, "char", "canonical empty"}:
        return None
    if node.attrs.get("MATLAB_empty"):
        return "" if kind == "char" else np.empty((0, 0))
    require_fits(node.nbytes, where)
    return node[:].astype("<u2").tobytes().decode("utf-16-le") if kind == "char" else node[:].T


def _modern(node: Any, name: str, source: Source, in_place: Callable[[Any], Reader]) -> NamedReaders:
    """HDF5 holds MATLAB's arrays with their axes reversed."""
    require_depth(name, source)
    kind, where = _class_of(node), f"{name} in {source}"
    if kind == "struct" or not name:
        fields = {
            f"{name}.{field}".lstrip("."): value for field, value in getattr(node, "items", list)() if field[0] != "#"
        }
        return {
            key: reader
            for path, value in fields.items()
            for key, reader in _modern(value, path, source, in_place).items()
        }
    if node.attrs.get("MATLAB_empty"):
        return {}
    if kind == "cell":
        require_fits(node.nbytes, where)
        return _cell([_in_memory(node.file[reference], where) for reference in node[:].flat], name, source)
    if "MATLAB_sparse" in node.attrs:
        return {} if (matrix := _in_memory(node, where)) is None else {name: ArrayReader(matrix)}
    return {name: transposed(in_place(node))} if kind in _NUMERIC else {}
