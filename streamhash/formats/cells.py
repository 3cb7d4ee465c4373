"""The columns of a table that are read as text: its text, its categories and its classes.

Whatever type a file gives such a column, it is spelled here as a CSV file would have it.
"""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.formats.column_roles import Layout

ArrowColumn: TypeAlias = pa.Array | pa.ChunkedArray


def spelled(value: object) -> str:
    """Return a value as text. A whole number has no point, and a missing value is empty."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # half of a surrogate pair, as in a text that was cut short
    if isinstance(value, bytes):
        return value.decode()
    if value is None or value != value:
        return ""
    if isinstance(value, float | np.floating | Decimal) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def is_text(kind: pa.DataType) -> bool:
    """Say whether a type is one of Arrow's strings."""
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def as_cells(values: ArrowColumn | Sequence[str]) -> pa.Array:
    """Return a column of single values as strings, with no nulls and no spaces around them."""
    column: ArrowColumn = values if isinstance(values, ArrowColumn) else pa.array(values, pa.large_string())
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        return as_cells(column.dictionary).take(column.indices).fill_null("")
    if is_text(column.type) or pa.types.is_integer(column.type) or pa.types.is_null(column.type):
        return pc.utf8_trim_whitespace(column.cast(pa.large_string())).fill_null("")
    # NumPy prints a float32 with the digits that it has, and Python with those of a float64.
    values = column.to_numpy(zero_copy_only=False) if pa.types.is_floating(column.type) else column.to_pylist()
    return as_cells(list(map(spelled, values)))


def distinct(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """Return the distinct strings, and the place of each cell among them."""
    encoded = cells.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


class Cells:
    """The strings of some rows, by the names of their columns. It is sliced as an array of rows is."""

    def __init__(self, layout: Layout, columns: dict[str, pa.Array]) -> None:
        self._layout, self._columns = layout, columns

    @classmethod
    def of(cls, layout: Layout, columns: Sequence[ArrowColumn | Sequence[str]]) -> "Cells | None":
        """Take the values of the columns in `layout.cells`, or return None if there are no such columns."""
        return cls(layout, dict(zip(layout.cells, map(as_cells, columns), strict=True))) if columns else None

    def __getitem__(self, rows: slice | np.ndarray) -> "Cells":
        if isinstance(rows, slice):
            return Cells(self._layout, {name: cells[rows] for name, cells in self._columns.items()})
        return Cells(self._layout, {name: cells.take(rows) for name, cells in self._columns.items()})

    def of_role(self, role: str) -> dict[str, pa.Array]:
        """Return the columns of "text", "categories" or "classes"."""
        return {name: self._columns[name] for name in getattr(self._layout, role)}

    def empty_rows(self, role: str) -> dict[int, str]:
        """Return the rows that have an empty cell in a role's columns, each with the name of the column."""
        return {
            row: name
            for name, cells in self.of_role(role).items()
            for row in np.flatnonzero(pc.binary_length(cells).to_numpy() == 0).tolist()
        }
