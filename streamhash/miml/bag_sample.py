"""A sample of bags whose instances may lie in a scratch file, and batches of bags that stay small."""

from typing import NamedTuple

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.arrays.offsets import offsets_of, pack, rows_in
from streamhash.arrays.readers import Reader, View
from streamhash.arrays.types import Matrix, is_sparse
from streamhash.arrays.values import as_features, stack
from streamhash.learning.copies import row_hashes
from streamhash.learning.sampling import rows_at
from streamhash.runtime.budget import current_budget

_MAX_CODE_WORDS = 64


class BagSample(NamedTuple):
    """Bag i has `sizes[i]` of the `rows`, from `starts[i]` on. Choosing some of the bags reads nothing."""

    rows: Reader
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def consecutive(cls, rows: Reader, sizes: np.ndarray) -> "BagSample":
        """Return bags that follow one another."""
        return cls(rows, offsets_of(sizes)[:-1], sizes)

    @property
    def n(self) -> int:
        """The number of bags."""
        return len(self.sizes)

    def select(self, bags: slice | np.ndarray) -> "BagSample":
        """Return some of the bags."""
        return BagSample(self.rows, self.starts[bags], self.sizes[bags])

    def instances(self) -> Reader:
        """Return a reader of the bags' instances, in the bags' order."""
        return rows_at(self.rows, rows_in(self.starts, self.sizes))

    def load(self) -> BagBlock:
        """Read the bags into memory."""
        instances = self.instances()
        return BagBlock(instances.read(0, instances.shape[0]), offsets_of(self.sizes))

    def with_columns(self, values: np.ndarray) -> "BagSample":
        """Append row i of `values` to each instance of bag i, as it is read. No bag of the rows may be left out."""
        order = np.argsort(self.starts)
        return BagSample(_WithColumns(self.rows, np.repeat(order, self.sizes[order]), values), self.starts, self.sizes)

    def hashes(self) -> np.ndarray:
        """Return a number for each bag, which is the same for bags with the same instances in any order."""
        return np.add.reduceat(row_hashes(self.instances()), offsets_of(self.sizes)[:-1])


class _WithColumns(View):
    """Each row, followed by the values of its owner."""

    def __init__(self, inner: Reader, owners: np.ndarray, values: np.ndarray) -> None:
        super().__init__(inner, (inner.shape[0], inner.shape[1] + values.shape[1]))
        self._owners, self._values = owners, values

    @property
    def values_per_row(self) -> float:
        return self.inner.values_per_row + self._values.shape[1]

    def read_rows(self, rows: np.ndarray) -> Matrix:
        block = self.inner.read_rows(rows)
        return as_features(stack([block, self._values[self._owners[rows]].astype(block.dtype)], axis=1))


def bag_batches(bags: BagBlock, bag_width: int, added_columns: int = 0) -> list[slice]:
    """Cut bags into batches that stay small with `bag_width` numbers for each, and their instances' codes.

    `added_columns` are appended to each instance. No bags give one empty batch.
    """
    instances = bags.instances
    values = 2 * instances.nnz // max(1, instances.shape[0]) if is_sparse(instances) else instances.shape[1]
    numbers = np.diff(bags.offsets) * (values + added_columns + _MAX_CODE_WORDS) + bag_width
    return pack(numbers.tolist(), current_budget().batch // 8) or [slice(0, 0)]
