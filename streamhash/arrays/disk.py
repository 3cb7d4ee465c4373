"""Readers of arrays on disk: memory maps, Zarr and HDF5. Each pickles as its location."""

import asyncio
import base64
import itertools
import math
import mmap
import os
import re
import struct
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamhash.arrays.blocks import ArrayLike, is_instance
from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.readers import ArrayReader, Reader, View

if TYPE_CHECKING:
    import h5py
    import zarr

_ZARR_CONCURRENCY = 10  # the chunks that Zarr decodes at once by default


class MappedReader(Reader):
    """An array in a flat file. Each read maps the file afresh, so pages do not pile up in the process."""

    mapped = True

    def __init__(self, view: np.memmap, whole: np.memmap) -> None:
        self.shape, self.dtype, self._strides = view.shape, view.dtype, view.strides
        self._path = os.path.abspath(str(whole.filename))
        self._offset = whole.offset + view.ctypes.data - whole.ctypes.data

    def take(self, index: Any) -> np.ndarray:
        with open(self._path, "rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self.dtype, memory, self._offset, self._strides)[index]


def map_by_path(view: np.memmap) -> Reader:
    """Return a reader that reopens a memmap's file, if that file still holds what the memmap shows."""
    whole = view
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    if isinstance(whole.base, mmap.mmap) and whole.mode != "c" and whole.filename and view.size:
        reader = MappedReader(view, whole)
        with suppress(OSError, TypeError, ValueError):  # the file has been removed or replaced
            if all(reader.read(row, row + 1).tobytes() == view[row].tobytes() for row in (0, len(view) - 1)):
                return reader
    return ArrayReader(np.asarray(view))


class ChunkedReader(Reader):
    """A Zarr array."""

    lazy = True

    def __init__(self, array: ArrayLike, max_chunks_at_once: int = _ZARR_CONCURRENCY) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        if array.chunks:
            self.chunk_rows = array.chunks[0]
            across = math.prod(map(ceil_div, array.shape[1:], array.chunks[1:]))  # the chunks that one row lies in
            self.chunk_bytes = min(across, max_chunks_at_once) * math.prod(array.chunks) * array.dtype.itemsize

    def take(self, index: Any) -> np.ndarray:
        return self.array[index]


class HDF5Reader(ChunkedReader):
    """An h5py dataset. In another process, or once its file is closed, it is reopened by its path."""

    def __init__(self, dataset: "h5py.Dataset") -> None:
        # HDF5 decodes one chunk at a time, and reads straight out of a chunk that has no filter.
        super().__init__(dataset, 1 if dataset.id.get_create_plist().get_nfilters() else 0)
        self._path, self._name = os.path.abspath(dataset.file.filename), dataset.name
        self.in_memory = dataset.file.driver in ("core", "fileobj")
        if dataset.file.mode != "r":
            dataset.file.flush()
        if self.dtype.kind in "OS":
            self.dtype = np.dtype(object)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "array": None}

    def take(self, index: Any) -> np.ndarray:
        import h5py

        with ExitStack() as opened:
            if not (dataset := self.array):  # a dataset is false once its file is closed
                try:
                    file = h5py.File(self._path, "r")
                except BlockingIOError:  # the process that sent this reader has the file open for writing
                    file = h5py.File(self._path, "r", locking=False)
                dataset = opened.enter_context(file)[self._name]
            return (dataset.asstr("utf-8") if self.dtype == object else dataset)[index]


class Packing(NamedTuple):
    """A value is `stored * scale + offset`, or is missing if what is stored is among `missing`."""

    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()
    unsigned: bool = False  # netCDF 3 has only signed integers, and marks those that stand for unsigned ones

    def unpacked_dtype(self, stored: np.dtype) -> np.dtype:
        return np.result_type(stored, np.float32) if (self.scale, self.offset) == (1, 0) else np.dtype(np.float64)

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """Return the values as floats, with NaN for those that are missing."""
        numbers = stored.view(stored.dtype.str.replace("i", "u")) if self.unsigned else stored
        values = numbers.astype(self.unpacked_dtype(stored.dtype))
        values *= self.scale
        values += self.offset
        for marker in self.missing:
            values[stored == (stored.dtype.type(marker) if stored.dtype.kind == "f" else marker)] = np.nan
        return values


def packing_of(array: ArrayLike, where: str) -> Packing | None:
    """Return the packing of a Zarr array or an h5py dataset, or None if its numbers mean what they say."""
    if array.dtype.kind not in "iuf":
        return None
    attributes = array.attrs
    scale = _one_number(attributes, "scale_factor", 1.0, where)
    offset = _one_number(attributes, "add_offset", 0.0, where)
    markers = [marker for name in ("_FillValue", "missing_value") for marker in _numbers(attributes.get(name))]
    # In Zarr 2, xarray stores _FillValue as the array's fill value. A plain 0 there is only Zarr's default.
    by_xarray = is_instance(array, "zarr", "Array") and array.metadata.zarr_format == 2
    if by_xarray and "_ARRAY_DIMENSIONS" in attributes and (array.fill_value != 0 or (scale, offset) != (1, 0)):
        markers += _numbers(array.fill_value)
    missing = tuple(marker for marker in markers if not np.isnan(marker))
    unsigned = array.dtype.kind == "i" and np.ravel(attributes.get("_Unsigned")).astype(str).tolist() == ["true"]
    packing = Packing(scale, offset, missing, unsigned)
    return None if packing == Packing() else packing


def _numbers(attribute: Any) -> list[float]:
    """Return the numbers in an attribute. JSON has no NaN, so xarray writes floats to Zarr 3 in base 64."""
    numbers = []
    for item in np.ravel(attribute).tolist():
        if isinstance(item, int | float):
            numbers.append(item)
        elif isinstance(item, str | bytes):
            with suppress(ValueError, struct.error):  # a marker such as "NA" equals no stored number
                is_base64 = len(item) == 12 and item[-1:] == "="
                numbers += struct.unpack("<d", base64.b64decode(item)) if is_base64 else [float(item)]
    return numbers


def _one_number(attributes: Mapping[str, Any], name: str, default: float, where: str) -> float:
    if name not in attributes:
        return default
    numbers = _numbers(attributes[name])
    if len(numbers) != 1 or not np.isfinite(numbers[0]):
        raise ValueError(f"The {name} of {where} must be one finite number, but is {str(attributes[name])[:60]}.")
    return float(numbers[0])


class Unpacked(View):
    """The values that a packed array stands for."""

    def __init__(self, reader: Reader, packing: Packing) -> None:
        super().__init__(reader, reader.shape)
        self._packing = packing
        self.dtype, self.names, self.mapped = packing.unpacked_dtype(reader.dtype), reader.names, False

    def take(self, index: Any) -> np.ndarray:
        return self._packing.unpack(self.inner.take(index))


def stored_reader(array: ArrayLike, name: str) -> Reader:
    """Return a reader of a user's Zarr array or h5py dataset, which is checked and unpacked as `read` would do it."""
    is_zarr = is_instance(array, "zarr", "Array")
    if is_zarr:
        absent = absent_from_zarr(array, f"The Zarr array of the {name}")
    else:
        absent = absent_from_hdf5(array, f"{array.name} in {array.file.filename}")
    refuse_absent(absent, ", or pass dask.array.from_array(array), which takes the array as it reads")
    reader = ChunkedReader(array) if is_zarr else HDF5Reader(array)
    packing = None if name in ("codes", "ids") else packing_of(array, f"the {name}")
    return reader if packing is None else Unpacked(reader, packing)


_LOOK_UPS_AT_ONCE = 64  # of chunks, each with a request
_CHUNK_KEY = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")
_MAX_VIRTUAL_DEPTH = 16  # HDF5's own limit on a chain of links


def refuse_absent(absent: str | None, way_through: str) -> None:
    """Refuse the rows that `absent_from_zarr` or `absent_from_hdf5` has found, which would read as the fill value."""
    if absent:
        raise ValueError(
            f"{absent} Copy or write the array again. If they are meant to hold the fill value, store them too, as "
            f"Zarr does only with write_empty_chunks{way_through}."
        )


def absent_from_zarr(array: "zarr.Array", where: str, axis: int = 0) -> str | None:
    """Describe the first rows, along an axis, for which no chunk at all is stored.

    Other absent chunks are ordinary, since Zarr leaves out those that hold nothing but the fill value.
    """
    from zarr.core.sync import sync

    band = sync(_first_absent_band(array, axis)) if array.shape and array.size else None
    if band is None:
        return None
    number = band * array.chunks[axis] // (array.shards or array.chunks)[axis]
    key = array.metadata.encode_chunk_key(tuple(number if at == axis else 0 for at in range(array.ndim)))
    return f"{where} has no chunk, such as {key}, for {_rows_of(band, array.chunks[axis], array.shape[axis])}."


async def _first_absent_band(array: "zarr.Array", axis: int) -> int | None:
    """Return the first band of which no chunk is stored. A band is the chunks, or the shards, that share their rows."""
    from zarr.storage import LocalStore

    store, prefix, outer = array.store, f"{array.path}/".lstrip("/"), array.shards or array.chunks
    grid, n_inner = list(map(ceil_div, array.shape, outer)), outer[axis] // array.chunks[axis]
    if store.supports_listing and not array.shards and not isinstance(store, LocalStore):
        keys = (_CHUNK_KEY.fullmatch(key.removeprefix(prefix)) async for key in store.list_prefix(prefix))
        places = (re.split("[./]", key[1]) async for key in keys if key)
        stored = {int(place[axis]) async for place in places if len(place) == len(grid)}
        return next((band for band in range(grid[axis]) if band not in stored), None)

    async def absent_within(band: int) -> set[int]:
        absent = set(range(band * n_inner, min((band + 1) * n_inner, ceil_div(array.shape[axis], array.chunks[axis]))))
        for position in itertools.product(*([band] if at == axis else range(size) for at, size in enumerate(grid))):
            inner = await _stored_bands(array, prefix + array.metadata.encode_chunk_key(position), axis)
            if not (absent := absent - {band * n_inner + one for one in inner}):
                break
        return absent

    for start in range(0, grid[axis], _LOOK_UPS_AT_ONCE):
        found = await asyncio.gather(*map(absent_within, range(start, min(start + _LOOK_UPS_AT_ONCE, grid[axis]))))
        if any(found):
            return min(itertools.chain(*found))
    return None


async def _stored_bands(array: "zarr.Array", key: str, axis: int) -> list[int]:
    """List the bands of chunks in one file. A shard's index has two numbers for each chunk, all ones if absent."""
    from zarr.abc.store import RangeByteRequest
    from zarr.core.buffer import default_buffer_prototype

    try:
        size = await array.store.getsize(key)
    except (FileNotFoundError, KeyError):
        return []
    if not array.shards:
        return [0] if size else []
    grid = list(map(ceil_div, array.shards, array.chunks))
    metadata: Any = array.metadata.to_dict()
    codec = metadata["codecs"][0]["configuration"]
    n_bytes = 16 * math.prod(grid)
    start = size - n_bytes - 4 * any(one["name"] == "crc32c" for one in codec["index_codecs"])
    if start < 0:
        return []
    start = 0 if codec["index_location"] == "start" else start
    index: Any = await array.store.get(key, default_buffer_prototype(), RangeByteRequest(start, start + n_bytes))
    offsets = np.frombuffer(index.to_bytes(), np.int64)[::2].reshape(grid)
    return np.unique(np.nonzero(offsets != -1)[axis]).tolist()


def _rows_of(band: int, chunk_rows: int, n_rows: int) -> str:
    return f"rows {band * chunk_rows} to {min((band + 1) * chunk_rows, n_rows) - 1}"


def absent_from_hdf5(
    dataset: "h5py.Dataset", where: str, axis: int = 0, rows: range | None = None, depth: int = 0
) -> str | None:
    """Describe the first of some `rows` that were never written. Raise if a file that should hold values lacks them."""
    if dataset.is_virtual:
        return _absent_from_sources(dataset, where, depth)
    if not dataset.shape or not dataset.size:
        return None
    if dataset.external:
        _check_external_files(dataset, where)
        return None
    if not dataset.chunks:
        return None if dataset.id.get_storage_size() else f"The rows of {where} were never written."
    if dataset.id.get_num_chunks() >= math.prod(map(ceil_div, dataset.shape, dataset.chunks)):
        return None
    size, rows, written = dataset.chunks[axis], rows or range(dataset.shape[axis]), set()
    dataset.id.chunk_iter(lambda chunk: written.add(chunk.chunk_offset[axis] // size))
    for band in range(rows.start // size, ceil_div(rows.stop, size)):
        if band not in written:
            return f"No chunk of {where} was written for {_rows_of(band, size, dataset.shape[axis])}."
    return None


def _require_on_disk(dataset: "h5py.Dataset", other_file: str, where: str) -> None:
    if dataset.file.driver == "fileobj":
        raise ValueError(f"{where} takes its values from {other_file}. Copy the files to one local folder.")


def _check_external_files(dataset: "h5py.Dataset", where: str) -> None:
    folder = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    remaining = dataset.nbytes
    for name, offset, size in dataset.external:
        _require_on_disk(dataset, name, where)
        path, needed = os.path.join(folder, name), min(size, remaining)
        if needed and not (os.path.isfile(path) and os.path.getsize(path) >= offset + needed):
            raise ValueError(f"{where} takes its values from {os.path.abspath(path)}, which is absent or cut short.")
        remaining -= needed


def _absent_from_sources(dataset: "h5py.Dataset", where: str, depth: int) -> str | None:
    if depth > _MAX_VIRTUAL_DEPTH:
        raise ValueError(f"{where} is a virtual dataset that takes its values from itself.")
    mappings, absent = dataset.virtual_sources(), None
    for mapping in mappings:
        if "%b" in (mapping.file_name + mapping.dset_name).replace("%%", ""):
            continue  # a pattern, which stands for as many numbered sources as exist
        file_name, name = (text.replace("%%", "%") for text in (mapping.file_name, mapping.dset_name))
        with nullcontext(dataset.file) if file_name == "." else _open_source_file(dataset, file_name, where) as file:
            absent = _absent_from_source(file, name, mapping.src_space, where, depth) or absent
    if any(_is_unlimited(mapping.vspace) for mapping in mappings):  # the shape follows from the sources
        return absent
    n_unmapped = dataset.size - sum(mapping.vspace.get_select_npoints() for mapping in mappings)
    return f"{n_unmapped:,} values of the virtual dataset {where} have no source." if n_unmapped > 0 else absent


def _is_unlimited(selection: "h5py.h5s.SpaceID") -> bool:
    from h5py import h5s

    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        return False
    _, _, count, block = selection.get_regular_hyperslab()
    return h5s.UNLIMITED in (*count, *block)


def _open_source_file(dataset: "h5py.Dataset", name: str, where: str) -> "h5py.File":
    """Look where HDF5 does: at an absolute path, under the set prefixes, beside the dataset's file, and here."""
    import h5py

    _require_on_disk(dataset, name, where)
    own_path = dataset.file.filename
    folders = [
        *filter(None, os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)),
        os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()) or os.path.dirname(own_path),
        os.path.dirname(own_path),
        "",
        os.path.dirname(os.path.realpath(own_path)),
    ]
    places = [os.path.join(folder, name) for folder in folders]
    if os.path.isabs(name):
        places = [name, *(os.path.join(folder, os.path.basename(name)) for folder in folders)]
    if path := next(filter(os.path.isfile, places), None):
        return h5py.File(path, "r")
    raise ValueError(f"{where} takes its values from {name}, which is absent. Put that file beside it.")


def _absent_from_source(file: "h5py.File", name: str, space: "h5py.h5s.SpaceID", where: str, depth: int) -> str | None:
    import h5py

    source, title, rows = file.get(name), f"{name} in {file.filename}", None
    if not isinstance(source, h5py.Dataset):
        raise ValueError(f"{where} takes its values from {title}, but that file has no such dataset.")
    if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and not _is_unlimited(space):
        first, last = space.get_select_bounds()
        rows = range(first[0], last[0] + 1)
        if any(index >= size for index, size in zip(last, source.shape, strict=False)):
            raise ValueError(f"{where} takes more values from {title} than its shape {source.shape} holds.")
    return absent_from_hdf5(source, title, 0, rows, depth + 1)
