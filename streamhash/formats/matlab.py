"""The arrays in a MATLAB file. Fields of structs go by dotted names, and a cell array of matrices is bags."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack
from typing import IO, Any, TypeAlias

import numpy as np
import psutil

from streamhash.arrays.bags import bags_from_list
from streamhash.arrays.blocks import Matrix, Sparse, checked_csr, is_sparse
from streamhash.arrays.readers import ArrayReader, Reader, transposed
from streamhash.formats.array_files import StoredArray, StoredArrays, require_fits, unreadable
from streamhash.formats.hierarchies import HDF5Hierarchy, Node, hdf5_arrays, require_depth
from streamhash.formats.sources import Source, parsing

_NUMERIC_CLASSES = {"double", "single", "logical", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}
_HEADER_BYTES = 512  # in version 7.3, HDF5 follows this

# The program of the child process, whose input is the file. It loads nothing if the file declares more bytes than its
# argument, and answers with the declared bytes, and the variables or the error. SciPy only warns of a variable that is
# unreadable or is there twice. It calls each of MATLAB's objects None, and those are passed over anyway.
_SCIPY_READER = """
import math, pickle, resource, sys, warnings
from scipy.io import matlab

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
file, n_bytes = sys.stdin.buffer, 0
with warnings.catch_warnings(action="ignore"):
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("error", "Unreadable variable")
    warnings.filterwarnings("ignore", 'Duplicate variable name "None"')
    try:
        declared = matlab.whosmat(file)
        n_bytes = 8 * sum(sum(shape) if kind == "sparse" else math.prod(shape) for _, shape, kind in declared)
        variables = matlab.loadmat(file, spmatrix=False) if n_bytes <= int(sys.argv[1]) else {}
        result = {name: variables.get(name) for name, _, _ in declared}
    except Exception as error:
        result = error
with open(1, "wb") as answer:
    pickle.dump((n_bytes, result), answer, protocol=5)
"""

CellItem: TypeAlias = "Matrix | str | None"


def mat_arrays(source: Source, open_files: ExitStack) -> StoredArrays:
    """List the arrays of a MATLAB file of any version."""
    import h5py

    with source.open() as file, parsing(source):
        # This goes by the content, since some HDF5 files claim an older version in their header, or have none.
        file.seek(_HEADER_BYTES)
        is_hdf5 = file.read(4) == b"\x89HDF" or (not source.is_remote and h5py.is_hdf5(source.location))
        if not is_hdf5:
            return _loaded_arrays(_load_with_scipy(file, source), "", source)
    return hdf5_arrays(source, open_files, _Version73)


def _already_read(reader: Reader) -> StoredArray:
    return StoredArray(reader.shape, reader.dtype, lambda: reader)


def _cell_array(items: list[CellItem], name: str, source: Source) -> StoredArrays:
    """List a cell array of strings as one array, and one of matrices as bags. Any other is passed over."""
    if all(isinstance(item, str) for item in items):
        return {name: _already_read(ArrayReader(np.array(items, object)))}
    if any(item is None or isinstance(item, str) or item.ndim != 2 or item.dtype.kind not in "biuf" for item in items):
        return {}
    try:
        return {name: _already_read(bags_from_list(items))}
    except ValueError as error:
        return {name: unreadable((len(items),), f"{name} in {source}: {error}")}


def _load_with_scipy(file: IO[bytes], source: Source) -> dict[str, Any]:
    """Read a file of a version before 7.3 whole, in a child process, since a damaged file can crash SciPy's reader.

    The child is no process of `multiprocessing`, which a Dask worker cannot start and which imports the user's script.
    """
    command = [sys.executable, "-P", "-c", _SCIPY_READER, str(psutil.virtual_memory().total)]
    search_path = os.pathsep.join(str(folder) for folder in sys.path if folder)
    env = os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, env=env) as child:
        assert child.stdout
        try:
            n_bytes, result = pickle.load(child.stdout)
        except (EOFError, pickle.UnpicklingError):
            child.communicate()
            status = child.returncode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ValueError(f"SciPy's reader crashed on it ({cause})") from None
        finally:
            child.kill()
    if isinstance(result, Warning):
        raise ValueError(f"{source} cannot be read whole: {str(result).splitlines()[0]}. Save it again.")
    if isinstance(result, Exception):
        raise result
    require_fits(n_bytes, str(source))
    return result


def _loaded_arrays(value: Any, name: str, source: Source) -> StoredArrays:
    require_depth(name, str(source))
    if isinstance(value, dict):  # the variables of a file, or the fields of a struct
        fields = (_loaded_arrays(one, f"{name}.{field}".lstrip("."), source) for field, one in value.items())
        return {path: array for own in fields for path, array in own.items()}
    if is_sparse(value):
        return {name: _already_read(ArrayReader(checked_csr(value)))}
    if not isinstance(value, np.ndarray):
        return {}
    if value.dtype.names:
        if value.size != 1:  # an array of structs
            return {}
        return _loaded_arrays({field: value.flat[0][field] for field in value.dtype.names}, name, source)
    if value.dtype == object:
        return _cell_array(list(map(_loaded_item, value.flatten("F"))), name, source)
    if value.dtype.kind == "U":  # the rows of a character matrix are padded with spaces
        value = np.char.rstrip(value)
    return {name: _already_read(ArrayReader(value))}


def _loaded_item(item: "Matrix | None") -> CellItem:
    if is_sparse(item):
        return checked_csr(item)
    if not isinstance(item, np.ndarray):
        return None
    return "".join(item) if item.dtype.kind == "U" else item


class _Version73(HDF5Hierarchy):
    """MATLAB's layout in HDF5, where each node has a class and each array has its axes reversed."""

    def arrays(self, node: Node, path: str = "") -> StoredArrays:
        require_depth(path, str(self.source))
        where = f"{path} in {self.source}"
        if not path or _class_of(node) == "struct":
            # An empty struct is saved as a dataset. Groups that start with # hold what cells and objects refer to.
            fields = [] if hasattr(node, "dtype") else [field for field in node if not field.startswith("#")]
            listed = (self.arrays(node[field], f"{path}.{field}".lstrip(".")) for field in fields)
            return {name: array for own in listed for name, array in own.items()}
        if node.attrs.get("MATLAB_empty"):
            return {}
        if _class_of(node) == "cell":
            require_fits(node.nbytes, where)
            return _cell_array([_read_item(node.file[link], where) for link in node[:].flat], path, self.source)
        if "MATLAB_sparse" in node.attrs:
            matrix = _read_sparse(node, where)
            return {} if matrix is None else {path: _already_read(ArrayReader(matrix))}
        if _class_of(node) not in _NUMERIC_CLASSES:
            return {}
        stored = self.dense(node, path)
        shape = stored.shape[::-1]
        upright = StoredArray(shape, stored.dtype, lambda: transposed(stored.open()))
        return {path: upright._replace(absent=lambda axis: stored.absent(len(shape) - 1 - axis))}


def _class_of(node: Node) -> str:
    return np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()


def _read_sparse(group: Node, where: str) -> "Sparse | None":
    """Read a sparse matrix, or return None if it is complex. One that is all zeros has no `data` and no `ir`."""
    from scipy import sparse

    shape = int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1
    require_fits(8 * sum(shape) + 32 * len(group.get("ir", ())), where)
    values, rows = (group[part][:] if part in group else np.empty(0) for part in ("data", "ir"))
    if values.dtype.names:
        return None
    return checked_csr(sparse.csc_array((values, rows.astype(np.int64), group["jc"][:].astype(np.int64)), shape))


def _read_item(node: Node, where: str) -> CellItem:
    """Read a matrix or a string in a cell, or return None for anything else."""
    if "MATLAB_sparse" in node.attrs:
        return _read_sparse(node, where)
    kind = _class_of(node)
    if kind not in {*_NUMERIC_CLASSES, "char", "canonical empty"}:
        return None
    if node.attrs.get("MATLAB_empty"):
        return "" if kind == "char" else np.empty((0, 0))
    require_fits(node.nbytes, where)
    return node[:].astype("<u2").tobytes().decode("utf-16-le") if kind == "char" else node[:].T
