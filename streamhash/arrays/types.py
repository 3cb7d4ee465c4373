"""The names that annotations use for arrays."""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import dask.array as da
    from scipy import sparse

# Whatever a user may pass as an array: NumPy, SciPy sparse, a frame, a list, h5py, Zarr or Dask.
ArrayLike: TypeAlias = Any

# A block of rows in memory, dense or sparse.
Matrix: TypeAlias = "np.ndarray | sparse.csr_array"

# A block of any kind: a matrix, a 1-D array, or an object such as `BagBlock` that slices and stacks by rows.
Block: TypeAlias = Any

# What a query returns: a NumPy array for rows in memory, and a Dask array for lazy rows.
Result: TypeAlias = "np.ndarray | da.Array"

# Arrays by their names, as a group stores them.
Arrays: TypeAlias = dict[str, np.ndarray]


def is_instance(value: object, module: str, name: str) -> bool:
    """Do `isinstance` without an import. Until a module has been imported, no value can be of its classes."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_sparse(value: object) -> bool:
    """Say whether a value is a SciPy sparse array or matrix."""
    if isinstance(value, np.ndarray):
        return False
    return is_instance(value, "scipy.sparse", "sparray") or is_instance(value, "scipy.sparse", "spmatrix")
