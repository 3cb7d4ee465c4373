"""A table: rows that are parsed as a stream of blocks, as text files, Parquet files and frames give them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamhash.arrays.names import positions
from streamhash.arrays.treatment import Treatment
from streamhash.arrays.types import Block
from streamhash.formats.bad_rows import RowRules
from streamhash.formats.column_roles import Layout
from streamhash.formats.request import Expected, Request

if TYPE_CHECKING:
    from streamhash.formats.cells import Cells


class EmptyFileError(ValueError):
    """A file has nothing in it. Among other files, it is passed over."""


class TableBlock(NamedTuple):
    """Consecutive rows of a table. With `bag`, they are instances, and each repeats its bag's labels and id.

    Until the block has been treated, `features` has only the numbers, and `cells` the text, categories and classes.
    """

    features: Block
    labels: np.ndarray | None = None
    ids: np.ndarray | None = None
    bag: np.ndarray | None = None
    weights: np.ndarray | None = None
    cells: "Cells | None" = None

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
    treatment: Treatment | None = None
    class_name: str | None = None
    weight_name: str | None = None
    bag_name: str | None = None

    def expected(self) -> Expected:
        """Return the columns that later files must match, as far as they are known before any row has been read."""
        treatment = self.treatment
        return Expected(
            treatment.n_numbers if treatment else len(self.feature_names or ()),
            treatment.numbers if treatment else self.feature_names,
            self.label_names,
            False,
            self.id_name,
            treatment=treatment,
            class_name=self.class_name,
            weight_name=self.weight_name,
            bag_name=self.bag_name,
        )

    def without_names(self) -> "Table":
        """Return the table with its numbers and labels known by position, as when the file has no header."""
        treatment = self.treatment
        if treatment and treatment.numbers is self.feature_names:  # and not those of an earlier file
            treatment = treatment._replace(numbers=None)
        return self._replace(feature_names=None, label_names=None, treatment=treatment)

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


def new_table(
    where: str,
    layout: Layout,
    request: Request,
    blocks: Iterator[TableBlock],
    feature_names: list[str] | None,
    label_names: list[str] | None,
    n_numbers: int,
) -> Table:
    """Return the table of a parser's blocks, which have not been treated yet."""
    return Table(
        where,
        feature_names,
        label_names,
        bool(layout.bag),
        blocks,
        layout.name_of("ids"),
        request.new_treatment(n_numbers, feature_names, layout.text, layout.categories),
        layout.name_of("classes"),
        layout.name_of("weights"),
        layout.name_of("bag"),
    )


def row_rules(
    layout: Layout, request: Request, feature_names: list[str] | None, label_names: list[str] | None
) -> RowRules:
    """Return the rules for the rows of a table."""
    labels_are = "sets" if layout.bag else request.labels_are
    weight_name = layout.name_of("weights")
    return RowRules(feature_names, label_names, labels_are, request.fills, request.advice_for_gaps, weight_name)
