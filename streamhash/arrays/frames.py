"""Data frames as readers. Those of other libraries come through the Arrow interface, which copies nothing."""

from numbers import Number
from typing import TYPE_CHECKING

import numpy as np

from streamhash.arrays.dask_arrays import DaskReader
from streamhash.arrays.names import not_among, positions
from streamhash.arrays.readers import ArrayReader, FrameReader, Reader
from streamhash.arrays.types import ArrayLike, is_instance

if TYPE_CHECKING:
    import pandas as pd


def is_frame(value: ArrayLike) -> bool:
    """Say whether a value is a table with columns, such as one of pandas, Dask, Polars, Arrow or DuckDB."""
    if isinstance(value, np.ndarray) or is_instance(value, "dask.dataframe", "Series"):
        return False
    if isinstance(value, list | tuple):  # each row of a pandas frame is a series, with the columns' names
        return len(value) > 0 and all(is_instance(row, "pandas", "Series") for row in value)
    return hasattr(type(value), "columns") or is_instance(value, "pandas", "DataFrame")


def frame_reader(table: ArrayLike, name: str, wanted: list[str] | None = None) -> Reader:
    """Return a reader of a frame's `wanted` columns, or of all if it has no names. The others may hold anything."""
    frame = as_pandas(table, name)
    if len(frame.columns) == 1 and str(frame.dtypes.iloc[0]).startswith("fixed_size_list"):  # such as an embedding
        column = frame.iloc[:, 0]
        if column.hasnans:
            raise ValueError(f"{name} row {column.isna().argmax()} is missing. Fill it in or drop it.")
        width = column.dtype.pyarrow_dtype.list_size
        return ArrayReader(column.list.flatten().to_numpy().reshape(len(column), width))
    names = names_of(frame.columns)
    left_out: list[str] = []
    if wanted and names and names != wanted:
        left_out = not_among(names, wanted)
        frame, names = frame.iloc[:, positions(names, wanted, f"the {name}")], wanted
    dtype = _common_dtype(frame, name)
    reader: Reader
    if is_instance(frame, "dask.dataframe", "DataFrame"):
        reader = DaskReader(frame.astype(dtype).to_dask_array())
    elif len(frame.columns) and all(getattr(kind, "fill_value", None) == 0 for kind in frame.dtypes):
        reader = ArrayReader(frame.sparse.to_coo().tocsr())
    else:
        reader = FrameReader(frame, dtype)
    reader.names, reader.left_out = names, left_out
    return reader


def names_of(columns: ArrayLike) -> list[str] | None:
    """Return the columns' labels as names, unless all are numbers, which are taken for positions."""
    labels = list(columns)
    return None if all(isinstance(label, Number) for label in labels) else list(map(str, labels))


def as_pandas(table: ArrayLike, name: str) -> "pd.DataFrame":
    """Return any frame as one of pandas, or of Dask if it is one."""
    if is_instance(table, "pandas", "DataFrame") or is_instance(table, "dask.dataframe", "DataFrame"):
        return table
    import pandas as pd

    if isinstance(table, list | tuple):
        named = names_of(table[0].index) is not None
        return pd.DataFrame(list(table) if named else [row.to_numpy() for row in table]).infer_objects()
    if hasattr(table, "__arrow_c_stream__"):
        import pyarrow as pa

        return pa.table(table).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    if hasattr(table, "__array__"):
        return pd.DataFrame(np.asarray(table), columns=list(table.columns)).infer_objects()
    raise TypeError(f"{name} must be an array or a frame in memory, not {type(table).__name__}. Collect it first.")


def _common_dtype(frame: "pd.DataFrame", name: str) -> np.dtype:
    """Return the NumPy dtype that holds all columns. It is float64 if a column could have missing values."""
    for column, kind in frame.dtypes.items():
        if kind.kind not in "biuf" and not str(kind).startswith("decimal"):
            raise TypeError(
                f"{name} column {column!r} holds {kind}, not real numbers. Drop it, or pass the frame through "
                "streamhash.read, which takes lists of numbers, and text=, categories= and classes=."
            )
    kinds = set(frame.dtypes)
    if kinds and all(isinstance(kind, np.dtype) for kind in kinds):
        return np.result_type(*kinds)
    if len(kinds) == 1 and not is_instance(frame, "dask.dataframe", "DataFrame"):
        plain = getattr(kinds.pop(), "numpy_dtype", np.dtype(object))
        if plain.kind == "f" or (plain.kind in "biu" and not frame.isna().any(axis=None)):
            return plain
    return np.dtype(np.float64)
