"""A frame in memory as a table. Only the columns that have a role are converted, so the others may hold anything."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from streamhash.arrays.frames import as_pandas, is_frame, names_of
from streamhash.arrays.names import not_among, positions
from streamhash.arrays.types import ArrayLike, is_instance
from streamhash.formats.arrow import is_vector
from streamhash.formats.arrow_rows import ArrowRows, usual_length
from streamhash.formats.bad_rows import CheckedBlock
from streamhash.formats.cells import ArrowColumn, as_cells, spelled
from streamhash.formats.column_roles import Layout, advice_for_text, choose_columns
from streamhash.formats.request import Request
from streamhash.formats.tables import Table
from streamhash.runtime.budget import current_budget

if TYPE_CHECKING:
    import pandas as pd


def frame_table(frame: ArrayLike, request: Request, where: str) -> Table:
    """Choose a frame's columns now, and convert its rows as the table's blocks are asked for."""
    if is_instance(frame, "dask.dataframe", "DataFrame"):
        raise TypeError("A Dask frame is not in memory. Save it as Parquet, and read those files.")
    if is_instance(frame, "pandas", "DataFrame") or not hasattr(frame, "__arrow_c_stream__"):
        frame = as_pandas(frame, where)
        layout, columns, widths = _from_pandas(frame, request, where)
        has_names = names_of(frame.columns) is not None
    else:
        layout, columns, widths = _from_arrow(pa.table(frame), request, where)
        has_names = True
    # A column with no value has whatever type its library falls back on.
    for name in layout.features:
        if name not in widths and columns[name].null_count == len(columns[name]):
            columns[name] = pa.nulls(len(columns[name]))
    rows = ArrowRows(where, layout, request, {name: column.type for name, column in columns.items()}, widths, {})
    table = rows.table(_blocks(pa.table(columns), rows), "row", request)
    return table if has_names else table.without_names()


def has_vectors(frame: ArrayLike) -> bool:
    """Say whether a frame has a column of lists, such as an embedding."""
    return any(_width(column) is not None for _, column in as_pandas(frame, "the frame").items())


def column_of_classes(labels: ArrayLike, name: str) -> ArrayLike:
    """Return a 1-D array, or a frame's column of this name, as strings. A frame without it is returned as it is."""
    if is_instance(labels, "dask.array", "Array"):
        return labels.map_blocks(_as_strings, dtype=object)
    if not is_frame(labels):
        return _as_strings(labels)
    frame = as_pandas(labels, "labels")
    names = list(map(str, frame.columns))
    return labels if not_among([name], names) else _as_strings(frame.iloc[:, positions(names, [name], "the labels")[0]])


def _as_strings(values: ArrayLike) -> np.ndarray:
    import pandas as pd

    return as_cells(_spelled(pd.Series(np.asarray(values, object)))).to_numpy(zero_copy_only=False)


def _blocks(table: pa.Table, rows: ArrowRows) -> Iterator[CheckedBlock]:
    row_bytes = table.nbytes // max(1, len(table)) + 8 * (1 + rows.width("features") + rows.width("labels"))
    step = max(1, current_budget().block // row_bytes)
    for start in range(0, max(1, len(table)), step):
        some = table.slice(start, step)
        yield rows.to_block(some, np.arange(start, start + len(some)))


_Converted = tuple[Layout, dict[str, ArrowColumn], dict[str, int]]  # with the widths of the vectors


def _from_arrow(table: pa.Table, request: Request, where: str) -> _Converted:
    widths = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if is_vector(column.type):
            widths[name] = next(filter(None, map(usual_length, column.chunks)), 0)
    layout = choose_columns(table.column_names, request, where, widths)
    columns = {name: table[name] for name in layout.columns}
    for name, column in columns.items():
        if column.type == pa.string_view():  # as Polars has its text, and few of Arrow's functions take it
            columns[name] = column.cast(pa.large_string())
        elif pa.types.is_dictionary(column.type) and column.type.value_type == pa.string_view():
            columns[name] = column.cast(pa.dictionary(column.type.index_type, pa.large_string()))
    return layout, columns, widths


def _from_pandas(frame: "pd.DataFrame", request: Request, where: str) -> _Converted:
    """Choose and convert the columns of a pandas frame. The named levels of its index can be asked for too."""
    names = list(map(str, frame.columns))
    series = dict(zip(names, (column for _, column in frame.items()), strict=True))
    index = [name for name in frame.index.names if isinstance(name, str) and name not in series]
    series |= {name: frame.index.get_level_values(name).to_series() for name in index}
    widths = {name: width for name, column in series.items() if (width := _width(column)) is not None}
    layout = choose_columns(names + index, request, where, widths, index)
    return layout, {name: _to_arrow(series[name], name, layout, where) for name in layout.columns}, widths


def _width(column: "pd.Series") -> int | None:
    """Return the length of a column's first list, or None if it holds no lists."""
    if column.dtype != object and not is_vector(getattr(column.dtype, "pyarrow_dtype", pa.null())):
        return None
    first = next(iter(column.dropna()), None)
    return len(first) if isinstance(first, list | tuple | np.ndarray) else None


def _to_arrow(column: "pd.Series", name: str, layout: Layout, where: str) -> ArrowColumn:
    if is_instance(column.dtype, "pandas", "SparseDtype"):
        column = column.sparse.to_dense()
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):  # the values are of several types
        if name in layout.numeric:
            advice = advice_for_text(name, layout)
            raise ValueError(f"{where} column {name!r} holds other things than numbers. {advice}") from None
    return _spelled(column)


def _spelled(column: "pd.Series") -> pa.Array:
    values = zip(column.tolist(), column.isna(), strict=True)
    return pa.array([None if is_missing else spelled(value) for value, is_missing in values], pa.large_string())
