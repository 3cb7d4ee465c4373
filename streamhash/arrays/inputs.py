"""Turn whatever array a user passes into a reader."""

from typing import Any

import numpy as np

from streamhash.arrays.dask_reader import DaskReader
from streamhash.arrays.names import folded, positions
from streamhash.arrays.readers import ChunkedReader, FrameReader, HDF5Reader, Reader, map_by_path
from streamhash.arrays.types import is_instance, is_sparse
from streamhash.arrays.views import Selection
from streamhash.runtime.lazy import names_behind, reader_of


def as_reader(array: Any, name: str) -> Reader:
    if isinstance(array, Reader):
        return array
    if isinstance(array, np.memmap) and array.ndim:
        return map_by_path(array)
    if isinstance(array, np.ma.MaskedArray) and array.mask.any():
        raise ValueError(f"{name} row {np.argwhere(array.mask)[0][0]} is masked. Fill it in or drop it.")
    if is_sparse(array):
        return Reader(array.tocsr())
    if is_instance(array, "h5py", "Dataset"):
        return HDF5Reader(array)
    if is_instance(array, "zarr", "Array"):
        return ChunkedReader(array)
    if is_instance(array, "dask.array", "Array"):
        return reader_of(array)
    if is_instance(array, "dask.dataframe", "Series"):
        return DaskReader(array.to_dask_array())
    if _is_frame(array):
        return _frame_reader(array, name)
    try:
        values = np.asarray(array)
    except ValueError:
        raise ValueError(f"The rows of {name} differ in length.") from None
    if not values.ndim:
        raise TypeError(f"{name} must be an array, not {type(array).__name__}.")
    return Reader(values)


def _frame_reader(frame: Any, name: str) -> Reader:
    for column, dtype in frame.dtypes.items():
        if dtype.kind not in "biuf":
            raise TypeError(
                f"{name} column {column!r} holds {dtype}, not real numbers. Drop it, or "
                "convert it, as with np.stack for a column of lists."
            )
    dtypes = list(frame.dtypes)
    plain = dtypes and all(isinstance(dtype, np.dtype) for dtype in dtypes)
    dtype = np.result_type(*set(dtypes)) if plain else np.dtype(np.float64)
    reader: Reader
    if hasattr(frame, "to_dask_array"):
        reader = DaskReader(frame.astype(dtype).to_dask_array())
    elif dtypes and all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes):
        reader = Reader(frame.sparse.to_coo().tocsr())
    else:
        reader = FrameReader(frame, dtype)
    reader.names = _names_of(frame)
    return reader


def _is_frame(array: Any) -> bool:
    return is_instance(array, "pandas", "DataFrame") or is_instance(array, "dask.dataframe", "DataFrame")


def _names_of(frame: Any) -> list[str] | None:
    return list(frame.columns) if all(isinstance(column, str) for column in frame.columns) else None


def _require_order(sources: list[list[str]], wanted: list[str], name: str) -> None:
    order = list(map(folded, wanted))
    related = (list(map(folded, names)) for names in sources if len(names) == len(wanted))
    if any(names != order and set(names) & set(order) for names in related):
        option = "labels=model.label_names_" if name == "labels" else "features=list(model.feature_names_in_)"
        raise ValueError(
            f"The {name} come from a file whose columns are not the model's, in its order, and a sliced or changed "
            f"array has no names to match. Read the file with {option}."
        )


def in_order(reader: Reader, wanted: list[str] | None, where: str) -> Reader:
    """The `wanted` columns of a reader, if its own have names."""
    if not wanted or not reader.names or reader.names == wanted:
        return reader
    columns = positions(reader.names, wanted, where)
    selected = DaskReader(reader.array[:, columns]) if isinstance(reader, DaskReader) else Selection(reader, columns)
    selected.names = [reader.names[column] for column in columns]
    return selected


def as_matrix(array: Any, name: str, wanted: list[str] | None = None) -> Reader:
    """A reader of a 2-D array of real numbers. If its columns have names, it gives those `wanted`, in order."""
    if wanted and _is_frame(array) and (names := _names_of(array)) and names != wanted:
        array = array.iloc[:, positions(names, wanted, f"the {name}")]
        array.columns = wanted
    reader = in_order(as_reader(array, name), wanted, f"the {name}")
    if wanted and not reader.names and isinstance(reader, DaskReader):
        _require_order(names_behind(reader.array), wanted, name)
    if reader.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, but have dtype {reader.dtype}.")
    if len(reader.shape) != 2:
        hint = " For a single row, pass [row]." if len(reader.shape) == 1 else ""
        raise ValueError(f"{name} must be a 2-D array of rows, but have shape {reader.shape}.{hint}")
    if not reader.shape[1]:
        raise ValueError(f"{name} have no columns.")
    return reader
