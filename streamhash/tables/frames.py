"""A frame in memory as a stream. Only the columns that have a role are converted, so the others may hold anything."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from streamhash.arrays.blocks import ArrayLike, is_instance
from streamhash.arrays.inputs import as_pandas, is_frame, names_of
from streamhash.runtime.budget import current_budget
from streamhash.schema import Labels, Schema, not_among, positions
from streamhash.tables.arrow import ArrowRows, as_cells, distinct, is_vector, spelled, usual_length, without_views
from streamhash.tables.bad_rows import CheckedBatch
from streamhash.tables.classes import KnownClasses
from streamhash.tables.examples import Stream
from streamhash.tables.options import ReadState, Roles
from streamhash.tables.roles import Layout, advice_for_text, choose_columns

if TYPE_CHECKING:
    import pandas as pd


def frame_stream(frame: ArrayLike, reading: ReadState, where: str) -> Stream:
    """Choose a frame's columns now, and convert its rows as the batches are asked for."""
    if is_instance(frame, "dask.dataframe", "DataFrame"):
        raise TypeError("A Dask frame is not in memory. Save it as Parquet, and read those files.")
    if is_instance(frame, "pandas", "DataFrame") or not hasattr(frame, "__arrow_c_stream__"):
        layout, columns, has_names = _from_pandas(as_pandas(frame, where), reading, where)
    else:
        layout, columns, has_names = _from_arrow(pa.table(frame), reading, where)
    # A column with no value has whatever type its library falls back on.
    for name in layout.features:
        if name not in layout.widths and columns[name].null_count == len(columns[name]):
            columns[name] = pa.nulls(len(columns[name]))
    table = pa.Table.from_arrays(list(columns.values()), list(columns))
    if reading.is_of_queries:
        rows = _rows_of_queries(where, layout, reading.schema, reading.roles, *table.schema.types)
    else:
        rows = ArrowRows(where, layout, reading, dict(zip(columns, table.schema.types, strict=True)), {})
    stream = reading.bad_rows.stream(_batches(table, rows), rows.schema, where, "row")
    return stream if has_names else stream.without_names()


@lru_cache(maxsize=16)
def _rows_of_queries(where: str, layout: Layout, schema: Schema, roles: Roles, *types: pa.DataType) -> ArrowRows:
    """A service sends the same types again and again."""
    reading = ReadState.start(schema=schema, roles=roles)
    return ArrowRows(where, layout, reading, dict(zip(layout.columns, types, strict=True)), {})


def has_vectors(frame: ArrayLike) -> bool:
    """Say whether a frame has a column of lists, such as an embedding."""
    return any(_width(_values_of(column)) is not None for _, column in as_pandas(frame, "the frame").items())


def column_of_classes(y: ArrayLike, labels: Labels) -> ArrayLike:
    """Return a 1-D array, or a frame's column, as names of classes or as lists of tags. Other frames pass."""
    if is_instance(y, "dask.array", "Array"):
        return y.map_blocks(partial(_as_names, labels), dtype=object)
    if is_frame(y):
        frame = as_pandas(y, "labels")
        names = list(map(str, frame.columns))
        if not_among([str(labels.column)], names):
            return y
        y = frame.iloc[:, positions(names, [str(labels.column)], "the labels")[0]]
    return _as_names(labels, y)


def _as_names(labels: Labels, values: ArrayLike) -> np.ndarray:
    import pandas as pd

    known, values = KnownClasses(labels.names or (), "the labels"), np.fromiter(values, object)
    if labels.are_tags and _width(values) is not None:
        lists = [list(map(spelled, tags)) if isinstance(tags, Iterable) else [] for tags in values]
        return known.tags_of(pa.array(lists, pa.list_(pa.large_string())))
    cells = as_cells(_spelled(pd.Series(values)))
    if labels.are_tags:
        return known.tags_of(cells)
    found, which = distinct(cells)
    return np.array(list(map(known.respelled, found)), object)[which]


def _batches(table: pa.Table, rows: ArrowRows) -> Iterator[CheckedBatch]:
    if len(table) == 1:
        yield rows.to_batch(table, np.arange(1))
        return
    n_numbers = 1 + rows.layout.width("features") + rows.layout.width("labels")
    row_bytes = table.nbytes // max(1, len(table)) + 8 * n_numbers
    step = max(1, current_budget().block // row_bytes)
    for start in range(0, max(1, len(table)), step):
        some = table.slice(start, step)
        yield rows.to_batch(some, np.arange(start, start + len(some)))


_Converted = tuple[Layout, dict[str, pa.Array | pa.ChunkedArray], bool]  # the last says whether the columns have names


def _from_arrow(table: pa.Table, reading: ReadState, where: str) -> _Converted:
    vectors = {field.name: table[place] for place, field in enumerate(table.schema) if is_vector(field.type)}
    widths = {name: next(filter(None, map(usual_length, column.chunks)), 0) for name, column in vectors.items()}
    layout = choose_columns(table.column_names, reading, where, widths)
    return layout, dict(zip(layout.columns, without_views(table.select(layout.columns)).columns, strict=True)), True


def _from_pandas(frame: "pd.DataFrame", reading: ReadState, where: str) -> _Converted:
    """Choose and convert the columns of a pandas frame. The named levels of its index can be asked for too."""
    items = list(frame.items())  # pandas is slow to list the labels, so it is asked only once
    labels = [label for label, _ in items]
    names, values = list(map(str, labels)), {str(label): _values_of(column) for label, column in items}
    index = [name for name in frame.index.names if isinstance(name, str) and name not in values]
    values |= {name: _values_of(frame.index.get_level_values(name).to_series()) for name in index}
    widths = {name: width for name, column in values.items() if (width := _width(column)) is not None}
    layout = choose_columns(names + index, reading, where, widths, index)
    columns = {name: _to_arrow(values[name], name, layout, where) for name in layout.columns}
    return layout, columns, names_of(labels) is not None


def _values_of(column: "pd.Series") -> ArrayLike:
    """Return the array behind a column. Arrow takes longer to look a series over than to convert one row of it."""
    return column.values if isinstance(column.dtype, np.dtype) else column.array


def _width(values: ArrayLike) -> int | None:
    """Return the length of a column's first list, or None if it holds no lists."""
    dtype = values.dtype
    holds_objects = isinstance(dtype, np.dtype) and dtype.hasobject
    if not holds_objects and not (hasattr(dtype, "pyarrow_dtype") and is_vector(dtype.pyarrow_dtype)):
        return None
    import pandas as pd

    first = next(iter(values), None)
    if not isinstance(first, str):
        first = next(iter(values[~pd.isna(values)]), None)
    return len(first) if isinstance(first, list | tuple | set | np.ndarray) else None


def _to_arrow(values: ArrayLike, name: str, layout: Layout, where: str) -> pa.Array | pa.ChunkedArray:
    if is_instance(values.dtype, "pandas", "SparseDtype"):
        values = values.to_dense()
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):  # the values are of several types
        if name in layout.numeric and (name in layout.widths or name not in layout.features):
            advice = advice_for_text(name, layout)
            raise ValueError(f"{where} column {name!r} holds other things than numbers. {advice}") from None
    return _spelled(values)


def _spelled(values: ArrayLike) -> pa.Array:
    import pandas as pd

    cells = zip(values.tolist(), pd.isna(values), strict=True)
    return pa.array([None if is_missing else spelled(value) for value, is_missing in cells], pa.large_string())
