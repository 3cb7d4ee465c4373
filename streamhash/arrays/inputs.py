"""Turn whatever array a user passes into a reader, with its columns in the order that a model wants."""

from numbers import Real

import numpy as np

from streamhash.arrays.completeness import check_hdf5_dataset, check_zarr_array
from streamhash.arrays.dask_arrays import DaskReader, source_names
from streamhash.arrays.disk import ChunkedReader, HDF5Reader, map_by_path
from streamhash.arrays.frames import frame_reader, is_frame, names_of
from streamhash.arrays.names import Lineage, folded, positions
from streamhash.arrays.packing import Unpacked, packing_of
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.arrays.types import ArrayLike, is_instance, is_sparse
from streamhash.arrays.views import Selection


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
    if is_instance(array, "h5py", "Dataset"):
        check_hdf5_dataset(array, f"{array.name} in {array.file.filename}")
        return _unpacked(HDF5Reader(array), array, name)
    if is_instance(array, "zarr", "Array"):
        check_zarr_array(array, f"The Zarr array of the {name}")
        return _unpacked(ChunkedReader(array), array, name)
    if is_instance(array, "dask.array", "Array"):
        return _dask_reader(array)
    if is_instance(array, "dask.dataframe", "Series"):
        return DaskReader(array.to_dask_array())
    if is_instance(array, "xarray", "DataArray"):
        return _xarray_reader(array, name)
    if is_frame(array):
        return frame_reader(array, name)
    try:
        values = np.asarray(array)
    except ValueError:
        raise ValueError(f"The rows of {name} differ in length.") from None
    if not values.ndim:
        raise TypeError(f"{name} must be an array, not {type(array).__name__}.")
    return ArrayReader(values)


def _unpacked(reader: Reader, array: ArrayLike, name: str) -> Reader:
    """Honour the attributes that say what an array's stored numbers mean, as `read` does."""
    packing = None if name in ("codes", "ids") else packing_of(array, f"the {name}")
    return reader if packing is None else Unpacked(reader, packing)


def _dask_reader(array: ArrayLike) -> Reader:
    if not hasattr(array, "lineage"):
        return DaskReader(array)
    if array.direct_reader is not None:
        return array.direct_reader
    reader = DaskReader(array, array.lineage.names)
    reader.file_keys = array.lineage.file_keys
    return reader


def _xarray_reader(array: ArrayLike, name: str) -> Reader:
    """The coordinate of an xarray's second dimension names its columns. One over Dask stays lazy."""
    names = None
    if array.ndim == 2 and array.dims[1] in array.coords:
        names = names_of(array.coords[array.dims[1]].values.tolist())
    if array.chunks is None:
        reader = as_reader(array.data, name)
        reader.names = names
        return reader
    return DaskReader(array.data, names) if names else _dask_reader(array.data)


def as_matrix(array: ArrayLike, name: str, wanted: list[str] | None = None) -> Reader:
    """Return a reader of a 2-D array of real numbers. If its columns have names, it gives those `wanted`."""
    if wanted and hasattr(type(array), "lineage"):
        lineage: Lineage = array.lineage
        if lineage.sliced and lineage.names and lineage.source_names:
            _require_same_order([lineage.names], wanted, name)
    if is_frame(array):
        reader = frame_reader(array, name, wanted)
    else:
        reader = in_order(as_reader(array, name), wanted, f"the {name}")
    if wanted and not reader.names and isinstance(reader, DaskReader):
        _require_same_order(source_names(reader.array), wanted, name)
    if isinstance(reader, ArrayReader) and reader.dtype == object and all(map(_is_real, reader.array.flat)):
        reader = ArrayReader(reader.array.astype(np.float64), reader.names)  # as from a frame of several dtypes
    if reader.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, but have dtype {reader.dtype}.")
    if len(reader.shape) != 2:
        advice = _advice_for_1d(name) if len(reader.shape) == 1 else ""
        raise ValueError(f"{name} must be a 2-D array of rows, but have shape {reader.shape}.{advice}")
    if not reader.shape[1]:
        raise ValueError(f"{name} have no columns.")
    return reader


def _is_real(value: object) -> bool:
    return isinstance(value, Real | np.bool_)


def _advice_for_1d(name: str) -> str:
    if name == "labels" or name.startswith("y_"):
        return " Each label needs a column: one-hot encode classes, as with pandas.get_dummies."
    return " Reshape your data: with .reshape(1, -1) for a single row, or .reshape(-1, 1) for a single column."


def in_order(reader: Reader, wanted: list[str] | None, where: str) -> Reader:
    """Return the `wanted` columns of a reader, if its own have names."""
    if not wanted or not reader.names or reader.names == wanted or len(reader.shape) != 2:
        return reader
    return Selection(reader, positions(reader.names, wanted, where))


def _require_same_order(sources: list[list[str]], wanted: list[str], name: str) -> None:
    """Refuse an array that was made from some of the wanted columns in another order."""
    order = list(map(folded, wanted))
    for names in sources:
        found = list(map(folded, names))
        if len(found) == len(order) and found != order and set(found) & set(order):
            advice = "labels=model.label_names_" if name == "labels" else "features=list(model.feature_names_in_)"
            raise ValueError(
                f"The {name} come from a file whose columns are not the model's, in its order, and a sliced or "
                f"changed array is not reordered. Read the file with {advice}."
            )
