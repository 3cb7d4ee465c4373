"""Check the sparse matrices in files. SciPy's loops trust the indices, and crash the interpreter on wrong ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from streamhash.arrays.readers import Reader
from streamhash.arrays.views import CSRReader

if TYPE_CHECKING:
    from scipy import sparse


def checked_csr(matrix: "sparse.sparray") -> "sparse.csr_array":
    """Check a matrix in any of SciPy's layouts, and then convert it."""
    if hasattr(matrix, "indptr"):  # the other layouts are checked as they are made
        _require_ascending(matrix.indptr)
        matrix.check_format(full_check=True)
    return matrix.tocsr()


def _require_ascending(indptr: np.ndarray) -> None:
    """Do the part of the check that SciPy leaves out for a matrix that claims to have no values."""
    if (indptr[1:] < indptr[:-1]).any():
        raise ValueError("the row offsets of its sparse matrix do not ascend")


class StoredCSRReader(CSRReader):
    """A sparse matrix that is read in place from three arrays, which must agree with each other."""

    def __init__(self, data: Reader, indices: Reader, indptr: Reader, shape: Sequence[int]) -> None:
        super().__init__(data, indices, indptr, shape)
        if len(self.shape) != 2 or min(self.shape) < 0 or indptr.shape != (self.shape[0] + 1,):
            raise ValueError(f"its sparse matrix has the shape {self.shape}, but an indptr of shape {indptr.shape}")
        if len(data.shape) != 1 or indices.shape != data.shape or {indices.dtype.kind, indptr.dtype.kind} - set("iu"):
            raise ValueError("its sparse matrix does not have an integer index for each value")
        if indptr.read(0, 1)[0] != 0 or indptr.read(self.shape[0], self.shape[0] + 1)[0] > data.shape[0]:
            raise ValueError(f"the row offsets of its sparse matrix do not run from 0 to its {data.shape[0]} values")

    def read(self, start: int, stop: int) -> "sparse.csr_array":
        block = super().read(start, stop)
        _require_ascending(block.indptr)
        return block
