"""Blocks of rows in memory: their types, their checks and their fingerprints.

A check brings a block of raw values into the form that the kernels take, or names the row that is wrong.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from streamhash.arrays.offsets import offsets_of, rows_in
from streamhash.kernels.digests import GOLDEN, dense_fingerprints, mixed_words, sparse_fingerprints
from streamhash.kernels.jit import frozen

if TYPE_CHECKING:
    import dask.array as da
    from scipy import sparse

# Whatever a user may pass as an array: NumPy, SciPy sparse, a frame, a list, h5py, Zarr or Dask.
ArrayLike: TypeAlias = Any

# A block of rows in memory, dense or sparse.
Matrix: TypeAlias = "np.ndarray | sparse.csr_array"
Sparse: TypeAlias = "sparse.csr_array"

# A block of any kind: a matrix, a 1-D array, or an object such as `BagBlock` that slices and stacks by rows.
Block: TypeAlias = Any
Convert: TypeAlias = Callable[[Block], Block]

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


CSR_PARTS = ("data", "indices", "indptr")


class BadRow(ValueError):
    """A fault in one row of a block. Whoever knows where the block lies turns it into an error with `placed`.

    `array` is what the user calls the array, such as "features", or "bag" for a bag. `row` counts within the block.
    `problem` is the rest of the sentence, and holds "{column}" if the `column` of that number is at fault.
    """

    def __init__(self, array: str, row: int, problem: str, column: int | None = None) -> None:
        super().__init__(array, row, problem, column)
        self.array, self.row, self.problem, self.column = array, row, problem, column

    def __str__(self) -> str:
        return str(self.placed(0))

    def placed(self, first_row: int, names: Sequence[str] | None = None, chunk: int | None = None) -> ValueError:
        """Return the error for a block that starts at `first_row`, of all rows or else of a Dask `chunk`."""
        place = f"bag {first_row + self.row}" if self.array == "bag" else f"{self.array} row {first_row + self.row}"
        if chunk is not None:
            place += f" of chunk {chunk}"
        problem = self.problem
        if self.column is not None:
            column = repr(names[self.column]) if names and self.column < len(names) else str(self.column)
            problem = problem.replace("{column}", column)
        return ValueError(f"{place} {problem}")


@cache
def float_type(dtype: np.dtype) -> type:
    """Return the smaller of float32 and float64 that holds a dtype's values."""
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def as_features(block: Block) -> Matrix:
    """Return a read-only C array, or a CSR array, of float32 or float64. The caller's pass checks finiteness."""
    if isinstance(block, np.ma.MaskedArray):
        block = np.ma.filled(block.astype(float_type(block.dtype)), np.nan)
    if not is_sparse(block):
        return frozen(np.ascontiguousarray(block, float_type(block.dtype)))
    dtype = float_type(block.dtype)
    if is_instance(block, "scipy.sparse", "csr_array") and block.dtype == dtype:
        return block
    from scipy import sparse

    return sparse.csr_array(block, dtype=dtype)


def csr_of(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> "sparse.csr_array":
    """Make a sparse block of three arrays that are known to be valid. For a few rows, SciPy's checks cost the most."""
    empty = _empty_csr(len(starts) - 1, width)
    block = object.__new__(type(empty))
    vars(block).update(vars(empty))  # as `copy.copy` does, but several times quicker
    index_type = np.int32 if max(len(values), width) < 2**31 else np.int64
    block.data = values
    block.indices, block.indptr = columns.astype(index_type, copy=False), starts.astype(index_type, copy=False)
    return block


@lru_cache(maxsize=8)
def _empty_csr(n_rows: int, width: int) -> "sparse.csr_array":
    from scipy import sparse  # it is slow to import

    empty = sparse.csr_array((n_rows, width))
    del empty.indptr  # each copy gets its own, and the cache should hold nothing that grows with the rows
    return empty


def checked_csr(matrix: "sparse.sparray") -> "sparse.csr_array":
    """Check a matrix in any of SciPy's layouts, and convert it. Wrong indices crash SciPy's loops and the kernels."""
    if hasattr(matrix, "indptr"):  # the other layouts are checked as they are made
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():  # SciPy skips this if the matrix claims to have no values
            raise ValueError("the row offsets of its sparse matrix do not ascend")
        matrix.check_format(full_check=True)
    return matrix.tocsr()


def canonical(block: Block) -> Block:
    """Return a sparse block with rising columns in each row, no column twice and no stored zero. Others pass."""
    if is_sparse(block) and not (block.has_canonical_format and block.data.all()):
        block = csr_of(block.data.copy(), block.indices.copy(), block.indptr.copy(), block.shape[1])
        block.sum_duplicates()
        block.eliminate_zeros()
    return block


def sparse_columns(block: "sparse.csr_array", columns: np.ndarray) -> "sparse.csr_array":
    """Select some rising columns. SciPy would allocate an entry for each of all columns, which may be billions."""
    kept = np.isin(block.indices, columns)
    parts = block.data[kept], np.searchsorted(columns, block.indices[kept]), offsets_of(kept)[block.indptr]
    return type(block)(parts, shape=(block.shape[0], len(columns)))


def csr_parts(block: "sparse.csr_array") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the three arrays of a sparse block, as the kernels take them."""
    return frozen(block.data), frozen(block.indices), frozen(block.indptr)


def as_dense(block: Block) -> np.ndarray:
    """Return a block as a plain NumPy array, with NaN for masked values."""
    if is_sparse(block):
        return block.toarray()
    if np.ma.is_masked(block):
        block = block.astype(float_type(block.dtype))
    return np.ma.filled(block, np.nan) if block.dtype.kind == "f" else np.asarray(block)


def as_sparse(block: Block) -> "sparse.csr_array":
    if is_sparse(block):
        return block
    from scipy import sparse

    return sparse.csr_array(block)


def require_finite(block: Block, name: str = "features", allows_gaps: bool = False) -> None:
    """Raise `BadRow` for the first infinite value, or NaN unless that stands for a gap."""
    if isinstance(block, BagBlock):  # bags were checked as they were prepared
        return
    values = block.data if is_sparse(block) else block.reshape(-1)
    finite = ~np.isinf(values) if allows_gaps else np.isfinite(values)
    if np.count_nonzero(finite) == len(finite):  # for a few values, this is much quicker than `all`
        return
    entry = int(finite.argmin())
    if is_sparse(block):
        row, column = int(np.searchsorted(block.indptr, entry, "right")) - 1, int(block.indices[entry])
    else:
        row, column = divmod(entry, block.shape[1])
    value = "NaN" if np.isnan(values[entry]) else "an infinite value"
    raise BadRow(name, row, f"has {value} in column {{column}}. Fill it in or drop the row.", column)


def fill_gaps(numbers: Block) -> Matrix:
    """Put 0 in each gap, and append for each column a second one that is 1 where it had a gap."""
    numbers = as_features(numbers)
    if is_sparse(numbers):
        numbers, gaps = numbers.copy(), numbers.copy()
        gaps.data = np.isnan(numbers.data).astype(numbers.dtype)
        numbers.data[gaps.data == 1] = 0
        gaps.eliminate_zeros()
        return stack([numbers, gaps], axis=1)
    is_gap = np.isnan(numbers)
    filled = np.concatenate([numbers, is_gap], axis=1, dtype=numbers.dtype)
    filled[:, : numbers.shape[1]][is_gap] = 0
    return filled


def as_weights(block: Block) -> np.ndarray:
    """Turn the weights of rows into float64, and refuse any that is negative or not finite."""
    weights = np.ascontiguousarray(as_dense(block), np.float64)
    valid = np.isfinite(weights) & (weights >= 0)
    if not valid.all():
        row = int(valid.argmin())
        raise BadRow("sample_weight", row, f"is {weights[row]:g}: a weight must be finite and not negative.")
    return weights


def stack(blocks: Sequence[Block], axis: int = 0) -> Block:
    """Join blocks. The result is sparse if any block is. A class of blocks joins its own with `stacked`."""
    if len(blocks) == 1:
        return blocks[0]
    if hasattr(blocks[0], "stacked"):
        return blocks[0].stacked(blocks)
    if any(map(is_sparse, blocks)):
        from scipy import sparse

        join = sparse.hstack if axis else sparse.vstack
        return join([sparse.csr_array(block) for block in blocks], format="csr")
    if any(map(np.ma.isMaskedArray, blocks)):
        return np.ma.concatenate(blocks, axis)
    return np.concatenate(blocks, axis)


def chained(first: Convert, second: Convert, block: Block) -> Block:
    """Apply two conversions in turn. Unlike a closure, a `partial` of this pickles."""
    return second(first(block))


def size_of(value: object) -> int:
    """Return the bytes in a block, or in a sequence of blocks."""
    if isinstance(value, tuple | list) and not hasattr(value, "nbytes"):
        return sum(map(size_of, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.nbytes + sum(map(len, value.flat)) + 56 * value.size  # 56 is the overhead of a Python string
    if is_sparse(value):
        return size_of([getattr(value, part) for part in CSR_PARTS])
    return getattr(value, "nbytes", 0)


class BagBlock:
    """Some bags in memory. It has as much of an array's interface as a block of rows needs."""

    def __init__(self, instances: Block, offsets: np.ndarray) -> None:
        self.instances = instances
        self.offsets = offsets
        self.shape = (len(offsets) - 1, instances.shape[1])

    def __getitem__(self, bags: slice | np.ndarray) -> "BagBlock":
        starts = self.offsets[:-1][bags]
        sizes = self.offsets[1:][bags] - starts
        return BagBlock(self.instances[rows_in(starts, sizes)], offsets_of(sizes))

    @property
    def nbytes(self) -> int:
        return size_of([self.instances, self.offsets])

    @staticmethod
    def stacked(blocks: Sequence["BagBlock"]) -> "BagBlock":
        sizes = np.concatenate([np.diff(block.offsets) for block in blocks])
        return BagBlock(stack([block.instances for block in blocks]), offsets_of(sizes))

    def sums(self) -> Block:
        """Return the sum of each bag's instances."""
        rows = self.instances
        if not is_sparse(rows):
            return np.add.reduceat(rows, self.offsets[:-1])
        sums = type(rows)((rows.data, rows.indices, rows.indptr[self.offsets]), shape=self.shape, copy=True)
        sums.sum_duplicates()
        return sums

    def with_columns(self, values: np.ndarray) -> "BagBlock":
        """Append row i of `values` to each instance of bag i."""
        repeated = np.repeat(values, np.diff(self.offsets), axis=0).astype(self.instances.dtype)
        return BagBlock(as_features(stack([self.instances, repeated], axis=1)), self.offsets)


def bag_fingerprints(of_instances: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Join the fingerprints of instances into those of their bags."""
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(mixed_words(of_instances + GOLDEN))])
    return np.diff(running[offsets])


def fingerprints(block: Block) -> np.ndarray:
    """Return a fingerprint of each row or bag. It depends on the values alone, and not on the order of instances."""
    if isinstance(block, BagBlock):
        return bag_fingerprints(fingerprints(block.instances), block.offsets)
    if not is_sparse(block):
        return dense_fingerprints(as_features(block))
    values, columns, starts = csr_parts(canonical(block))
    return sparse_fingerprints(values.astype(np.float64), columns.astype(np.int64), starts.astype(np.int64))
