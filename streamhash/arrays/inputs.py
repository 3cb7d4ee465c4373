"""Turn whatever array or frame a user passes into a reader, with its columns in the order that a model wants."""

from itertools import combinations
from numbers import Number, Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamhash.arrays.blocks import ArrayLike, Block, is_instance, is_sparse
from streamhash.arrays.disk import map_by_path, stored_reader
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import ArrayReader, FrameReader, Reader, select_columns
from streamhash.schema import NO_COLUMNS, NO_ORIGIN, Origin, Schema, folded, positions

if TYPE_CHECKING:
    import dask.array as da
    import pandas as pd


class Lineage(NamedTuple):
    """What a lazy array knows of where it came from."""

    names: list[str] | None = None  # the names of its columns, if they are still known
    source_names: list[str] | None = None  # the last names that its columns are known to have had
    # Its own part of the schema that it was read with, while each column still has those values.
    schema: Schema = NO_COLUMNS
    origin: Origin = NO_ORIGIN  # where its rows came from, while it has them all
    # Whether it has been sliced, assigned to or computed with. Such a change may have gone by position.
    changed: bool = False

    def with_new_values(self) -> "Lineage":
        """Return the lineage of the same columns after they have been assigned to or computed with."""
        return Lineage(self.names, self.source_names, origin=Origin(self.origin.files), changed=True)


_NO_LINEAGE = Lineage()


def has_lineage(array: ArrayLike) -> bool:
    """Say whether a value is one of our lazy arrays, with no import of `dask.array`."""
    return hasattr(type(array), "lineage")


def lineage_of(array: ArrayLike) -> Lineage:
    """Return what any array knows of where it came from, which is nothing unless it is one of our lazy arrays."""
    if is_instance(array, "xarray", "DataArray") and array.chunks is not None and not _xarray_names(array):
        array = array.data
    return array.lineage if has_lineage(array) else _NO_LINEAGE


class ColumnMark(NamedTuple):
    """Column names that lie in a lazy array's graph, where they outlast any operation but `persist`."""

    names: list[str] | None  # the names of the columns at that point of the graph
    picked_from: list[str] | None = None  # the names of an earlier mark, if these columns were picked out of those


class DaskReader(Reader):
    """The rows of a Dask array with any chunking. Their number may be unknown, in which case it is NaN."""

    lazy = True
    on_dask = True

    def __init__(self, array: "da.Array", names: list[str] | None = None) -> None:
        if np.isnan(array.shape[1:]).any():
            array = array.copy().compute_chunk_sizes()
        self.array, self.names = array, names
        self.shape, self.dtype, self.sparse = array.shape, array.dtype, is_sparse(array._meta)

    def read(self, start: int, stop: int) -> Block:
        """Compute a few rows now. Passes and queries never do this: the planner joins the array's graph."""
        return self.array[start:stop].compute()

    def slice(self, start: int, stop: int) -> Reader:
        return PendingRows(self, stop - start)

    def boundaries(self) -> list[int]:
        return offsets_of(self.array.chunks[0]).tolist()

    def with_sizes(self) -> "DaskReader":
        """Count the rows if need be, which computes the array once."""
        return DaskReader(self.array.copy().compute_chunk_sizes(), self.names) if np.isnan(self.shape[0]) else self


class PendingRows(Reader):
    """Stands for some rows of a Dask array until a task receives them, and puts them in place with `over`."""

    on_dask = True

    def __init__(self, like: Reader, n_rows: Any) -> None:
        self.shape, self.dtype, self.sparse = (n_rows, *like.shape[1:]), like.dtype, like.sparse


def source_names(array: "da.Array") -> list[list[str]]:
    """List the last known column names of each named array that a Dask array was made from."""
    if known := lineage_of(array).source_names:
        return [known]
    marks = []
    for node in array.__dask_graph__().values():
        value = getattr(node, "value", node)
        if isinstance(value, np.ndarray) and value.shape == (1,) and isinstance(value[0], ColumnMark):
            marks.append(value[0])
    outdated = [mark.picked_from for mark in marks]
    return [mark.names for mark in marks if mark.names and mark.names not in outdated]


def is_frame(value: ArrayLike) -> bool:
    """Say whether a value is a table with columns, such as one of pandas, Dask, Polars, Arrow or DuckDB."""
    if isinstance(value, np.ndarray) or is_instance(value, "dask.dataframe", "Series"):
        return False
    if isinstance(value, list | tuple):  # each row of a pandas frame is a series, with the columns' names
        return len(value) > 0 and all(is_instance(row, "pandas", "Series") for row in value)
    return hasattr(type(value), "columns") or is_instance(value, "pandas", "DataFrame")


def _frame_reader(table: ArrayLike, name: str, wanted: list[str] | None = None) -> Reader:
    """Return a reader of a frame's `wanted` columns, or of all if it has no names. The others may hold anything."""
    frame = as_pandas(table, name)
    if len(frame.columns) == 1 and str(frame.dtypes.iloc[0]).startswith("fixed_size_list"):  # such as an embedding
        column = frame.iloc[:, 0]
        if column.hasnans:
            raise ValueError(f"{name} row {column.isna().argmax()} is missing. Fill it in or drop it.")
        width = column.dtype.pyarrow_dtype.list_size
        return ArrayReader(column.list.flatten().to_numpy().reshape(len(column), width))
    names = names_of(frame.columns)
    if wanted and names and names != wanted:
        frame, names = frame.iloc[:, positions(names, wanted, f"the {name}")], wanted
    dtype = _common_dtype(frame, name)
    reader: Reader
    if is_instance(frame, "dask.dataframe", "DataFrame"):
        reader = DaskReader(frame.astype(dtype).to_dask_array())
    elif len(frame.columns) and all(getattr(kind, "fill_value", None) == 0 for kind in frame.dtypes):
        reader = ArrayReader(frame.sparse.to_coo().tocsr())
    else:
        reader = FrameReader(frame, dtype)
    reader.names = names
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


def as_reader(array: ArrayLike, name: str) -> Reader:
    """Return a reader of any kind of array. `name` is what errors call it."""
    if isinstance(array, Reader):
        return array
    if type(array) is np.ndarray and array.ndim:  # first, since a service asks for one row at a time
        return ArrayReader(array)
    if isinstance(array, np.memmap) and array.ndim:
        return map_by_path(array)
    if isinstance(array, np.ma.MaskedArray) and array.mask.any():
        raise ValueError(f"{name} row {np.argwhere(array.mask)[0][0]} is masked. Fill it in or drop it.")
    if is_sparse(array):
        return ArrayReader(array.tocsr())
    if is_instance(array, "h5py", "Dataset") or is_instance(array, "zarr", "Array"):
        return stored_reader(array, name)
    if is_instance(array, "dask.array", "Array"):
        return getattr(array, "direct_reader", None) or DaskReader(array, lineage_of(array).names)
    if is_instance(array, "dask.dataframe", "Series"):
        return DaskReader((array.astype(array.dtype.type) if array.dtype.kind in "iu" else array).to_dask_array())
    if is_instance(array, "xarray", "DataArray"):
        names = _xarray_names(array)
        reader = DaskReader(array.data) if names and array.chunks is not None else as_reader(array.data, name)
        reader.names = names or reader.names
        return reader
    if is_frame(array):
        return _frame_reader(array, name)
    try:
        values = np.asarray(array)
    except ValueError:
        raise ValueError(f"The rows of {name} differ in length.") from None
    if not values.ndim:
        raise TypeError(f"{name} must be an array, not {type(array).__name__}.")
    return ArrayReader(values)


def _xarray_names(array: ArrayLike) -> list[str] | None:
    """The coordinate of the second dimension names the columns."""
    if array.ndim == 2 and array.dims[1] in array.coords:
        return names_of(array.coords[array.dims[1]].values.tolist())
    return None


def column_names(array: ArrayLike) -> list[str] | None:
    """Return the names of all columns of any array or frame, if it has any."""
    if is_frame(array):
        return names_of(as_pandas(array, "the frame").columns)
    if is_instance(array, "xarray", "DataArray") and (names := _xarray_names(array)):
        return names
    return array.names if isinstance(array, Reader) else lineage_of(array).names


def as_matrix(array: ArrayLike, name: str, wanted: list[str] | None = None) -> Reader:
    """Return a reader of a 2-D array of real numbers.

    The `wanted` columns are matched by name, or by position if there are none, or refused if neither can be trusted.
    """
    reader = _frame_reader(array, name, wanted) if is_frame(array) else as_reader(array, name)
    if wanted and reader.names:
        if len(reader.names) == len(wanted) and has_lineage(array) and array.lineage.changed:
            _require_order(reader.names, wanted, name)
        reader = in_order(reader, wanted, f"the {name}")
    elif wanted:
        require_same_order(reader, wanted, name)
    elif isinstance(reader, DaskReader) and not reader.names:
        _require_one_order(source_names(reader.array), name)
    if isinstance(reader, ArrayReader) and reader.dtype == object:  # as from a frame of several dtypes
        are_real = all(isinstance(value, Real | np.bool_) for value in reader.array.flat)
        if are_real:
            reader = ArrayReader(reader.array.astype(np.float64), reader.names)
    if reader.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, but have dtype {reader.dtype}.")
    if len(reader.shape) != 2:
        advice = " Reshape your data: with .reshape(1, -1) for a single row, or .reshape(-1, 1) for a single column."
        if name == "labels" or name.startswith("y_"):
            advice = " Each label needs a column: one-hot encode classes, as with pandas.get_dummies."
        problem = f"{name} must be a 2-D array of rows, but have shape {reader.shape}."
        raise ValueError(problem + advice if len(reader.shape) == 1 else problem)
    if not reader.shape[1]:
        raise ValueError(f"{name} have no columns.")
    return reader


def in_order(reader: Reader, wanted: list[str] | None, where: str) -> Reader:
    """Return the `wanted` columns of a reader, if its own have names."""
    if not wanted or not reader.names or reader.names == wanted or len(reader.shape) != 2:
        return reader
    return select_columns(reader, positions(reader.names, wanted, where))


def require_same_order(reader: Reader, wanted: list[str], name: str) -> None:
    """Refuse a lazy array that has lost its names, if it was made from the wanted columns in another order."""
    for names in source_names(reader.array) if isinstance(reader, DaskReader) else ():
        _require_order(names, wanted, name)


def _require_order(names: list[str], wanted: list[str], name: str) -> None:
    found, order = list(map(folded, names)), list(map(folded, wanted))
    shared = set(found) & set(order)
    if len(found) != len(order):  # some columns must have been dropped or added since
        found, order = ([one for one in side if one in shared] for side in (found, order))
    if shared and found != order:
        advice = "features=list(model.feature_names_in_)" if name == "features" else "labels=model.label_names_"
        raise ValueError(
            f"The {name} come from a file whose columns are not the model's, in its order, and a sliced or changed "
            f"array is not reordered. Read the file with {advice}."
        )


def _require_one_order(sources: list[list[str]], name: str) -> None:
    """Refuse a lazy array that was put together, by position, from arrays that have a column in different places."""
    places: dict[tuple[int, str], int] = {}
    for names in sources:
        for column, place in {column: place for place, column in enumerate(names)}.items():
            if places.setdefault((len(names), column), place) != place:
                raise ValueError(
                    f"The {name} join arrays that have the column {column!r} in different places. Pass all files to "
                    "one call of streamhash.read, which matches their columns by name."
                )


def require_same_rows(**arrays: ArrayLike) -> None:
    """Refuse arguments that describe the same rows, if their indexes say otherwise. Plain arrays go by position."""
    indexes = [(name, index) for name, array in arrays.items() if (index := _index_of(array)) is not None]
    for (name, index), (other_name, other) in combinations(indexes, 2):
        if len(index) == len(other) and _disagree(index, other):
            raise ValueError(
                f"The indexes of {name} and {other_name} differ, so their rows would be paired wrongly. Put one in "
                f"the other's order, as with {other_name}.loc[{name}.index], or to go by position, reset both indexes."
            )


def _index_of(array: ArrayLike) -> "pd.Index | None":
    if is_instance(array, "pandas", "DataFrame") or is_instance(array, "pandas", "Series"):
        return array.index
    return array.indexes.get(array.dims[0]) if is_instance(array, "xarray", "DataArray") and array.ndim else None


def _disagree(first: "pd.Index", second: "pd.Index") -> bool:
    """Say whether two indexes of one length name some of the same rows, but are not the same.

    One that only counts the rows is what any new frame gets, so it disagrees only with its own numbers out of order.
    """
    if first.equals(second):
        return False
    import pandas as pd

    first, second, count = first.to_flat_index(), second.to_flat_index(), pd.RangeIndex(len(first))
    if first.equals(count) or second.equals(count):
        is_related = first.isin(second).all() and second.isin(first).all()
    else:
        is_related = first.isin(second).any()
    return is_related and not first.astype(object).equals(second.astype(object))  # their dtypes do not count


def weight_reader(weights: ArrayLike) -> Reader:
    """Return a reader of the weights that a user passes."""
    reader = as_reader(weights, "sample_weight")
    if len(reader.shape) != 1:
        raise ValueError(f"sample_weight must have one number for each row, but has the shape {reader.shape}.")
    return reader
