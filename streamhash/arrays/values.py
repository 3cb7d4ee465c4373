"""Bring a block of raw values into the form that the kernels take, or name the row that is wrong."""

from typing import Any

import numpy as np

from streamhash.arrays.types import is_sparse
from streamhash.kernels.jit import frozen

CSR_PARTS = ("data", "indices", "indptr")


class BadRow(ValueError):
    """A fault in a block, with the arguments (array name, row, problem). `placed` makes it a user's error."""

    def placed(self, first_row: int, chunk: int | None = None) -> ValueError:
        name, row, problem = self.args
        place = f"{first_row + row}" + ("" if chunk is None else f" of chunk {chunk}")
        return ValueError(f"{name if name == 'bag' else f'{name} row'} {place} {problem}")


def float_type(dtype: np.dtype) -> type:
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def as_features(block: Any) -> Any:
    """A read-only C array, or a CSR array, of float32 or float64. Finiteness is left to the caller's pass."""
    if isinstance(block, np.ma.MaskedArray):
        block = np.ma.filled(block.astype(float_type(block.dtype)), np.nan)
    if not is_sparse(block):
        return frozen(np.ascontiguousarray(block, float_type(block.dtype)))
    from scipy import sparse

    return sparse.csr_array(block, dtype=float_type(block.dtype))


def csr_parts(block: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return frozen(block.data), frozen(block.indices), frozen(block.indptr)


def as_dense(block: Any) -> np.ndarray:
    return block.toarray() if is_sparse(block) else np.ma.filled(block, np.nan)


def require_finite(block: Any, name: str = "features") -> None:
    if hasattr(block, "offsets"):  # bags were checked as they were prepared
        return
    values = block.data if is_sparse(block) else block.reshape(-1)
    finite = np.isfinite(values)
    if finite.all():
        return
    entry = int(finite.argmin())
    if is_sparse(block):
        row, column = int(np.searchsorted(block.indptr, entry, "right")) - 1, block.indices[entry]
    else:
        row, column = divmod(entry, block.shape[1])
    value = "NaN" if np.isnan(values[entry]) else "an infinite value"
    raise BadRow(name, row, f"has {value} in column {column}. Fill it in or drop the row.")


def as_distributions(block: Any, name: str = "labels") -> np.ndarray:
    """Shares, percentages or counts as float64 rows that sum to 1."""
    degrees = np.ascontiguousarray(as_dense(block), np.float64)
    sums = np.einsum("ij->i", degrees)
    if len(degrees) and not (degrees.min() >= 0 and sums.min() > 0 and sums.max() < np.inf):
        require_finite(degrees, name)
        row = int(((degrees < 0).any(axis=1) | (sums == 0) | (sums == np.inf)).argmax())
        if degrees[row].min() < 0:
            problem = f"has the negative degree {degrees[row].min():g} in column {degrees[row].argmin()}."
        else:
            problem = f"sums to {sums[row]:g}: every row needs a positive, finite sum."
        raise BadRow(name, row, f"{problem} Correct the row or drop it.")
    return degrees / sums[:, None]


def as_label_sets(block: Any, name: str = "labels") -> np.ndarray:
    """0/1 or −1/+1 as booleans. Rows with both 0 and −1 are refused: there, 0 often means unknown."""
    values = as_dense(block)
    present = values == 1
    known = present | (values == (-1 if (values == -1).any() else 0))
    if not known.all():
        row, column = np.argwhere(~known)[0]
        raise BadRow(name, int(row), f"has {values[row, column]} in column {column}: labels are all 0/1, or all −1/+1.")
    return present


def stack(pieces: list[Any], axis: int = 0) -> Any:
    """Join dense or sparse pieces. The result is sparse if any piece is."""
    if len(pieces) == 1:
        return pieces[0]
    if hasattr(pieces[0], "stacked"):  # bags
        return pieces[0].stacked(pieces)
    if any(map(is_sparse, pieces)):
        from scipy import sparse

        return (sparse.hstack if axis else sparse.vstack)(list(map(sparse.csr_array, pieces)), format="csr")
    return np.concatenate(pieces, axis)
