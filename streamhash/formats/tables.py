"""A table: rows that are parsed as a stream of blocks, as CSV, ARFF and Parquet files give them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamhash.arrays.names import positions
from streamhash.arrays.types import Block
from streamhash.formats.request import Expected


class EmptyFileError(ValueError):
    """A file has nothing in it. Among other files, it is passed over."""


class TableBlock(NamedTuple):
    """Consecutive rows of a table. With `bag`, they are instances, and each repeats its bag's labels and id."""

    features: Block
    labels: np.ndarray | None = None
    ids: np.ndarray | None = None
    bag: np.ndarray | None = None

    @property
    def n_rows(self) -> int:
        return self.features.shape[0]

    def take(self, rows: slice | np.ndarray) -> "TableBlock":
        """Return some of the rows."""
        return TableBlock._make(None if array is None else array[rows] for array in self)


class Table(NamedTuple):
    """The names of a table's columns, and its blocks, which can be read once. `where` names it in messages."""

    where: str
    feature_names: list[str] | None
    label_names: list[str] | None
    has_bags: bool
    blocks: Iterator[TableBlock]
    id_name: str | None = None

    def in_order(self, expected: Expected | None) -> "Table":
        """Return the table with the expected columns, in the expected order."""
        if expected is None:
            return self
        expected.check_new_columns(self.feature_names, self.label_names, self.where)
        blocks, feature_names = self._select(self.blocks, "features", self.feature_names, expected.feature_names)
        blocks, label_names = self._select(blocks, "labels", self.label_names, expected.label_names)
        return self._replace(blocks=blocks, feature_names=feature_names, label_names=label_names)

    def _select(
        self, blocks: Iterator[TableBlock], role: str, names: list[str] | None, wanted: list[str] | None
    ) -> tuple[Iterator[TableBlock], list[str] | None]:
        if not names or not wanted or names == wanted:
            return blocks, names
        columns = positions(names, wanted, self.where)
        return (block._replace(**{role: getattr(block, role)[:, columns]}) for block in blocks), wanted
