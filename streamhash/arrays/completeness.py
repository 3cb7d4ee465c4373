"""Checks that a Zarr or HDF5 array has all of its values. Both libraries read what is absent as the fill value."""

import asyncio
import itertools
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from streamhash.arrays.offsets import ceil_div
from streamhash.errors import warn

if TYPE_CHECKING:
    import h5py
    import zarr

_MAX_LISTED = 20_000  # chunks; an object store lists 1000 in each request
_MAX_PROBED = 128  # chunks that are looked up with a request each
_MAX_VIRTUAL_DEPTH = 16  # HDF5's own limit on a chain of links

Position = tuple[int, ...]  # of a chunk, in the grid of chunks


def check_zarr_array(array: "zarr.Array", where: str) -> None:
    """Warn if a chunk is absent, or a shard is absent or empty. A very large array gets a spot check.

    This is no error, since Zarr also leaves out the chunks that hold nothing but the fill value.
    """
    from zarr.core.sync import sync

    chunk_shape = array.shards or array.chunks
    grid = _grid(array.shape, chunk_shape)
    absent, n_checked = sync(_absent_from_store(array, grid))
    if absent:
        warn(
            f"{where} lacks {len(absent):,} of the {n_checked:,} chunks checked, first "
            f"{array.metadata.encode_chunk_key(absent[0])} ({_rows_of(absent[0], chunk_shape, array.shape)}). They "
            f"read as {array.fill_value or 0}, which is right only if they held nothing else."
        )


async def _absent_from_store(array: "zarr.Array", grid: Sequence[int]) -> tuple[list[Position], int]:
    """Return the positions of the absent chunks, and how many were checked."""
    from zarr.storage import LocalStore

    store, prefix = array.store, f"{array.path}/".lstrip("/")

    def key_of(position: Position) -> str:
        return prefix + array.metadata.encode_chunk_key(position)

    async def is_absent(position: Position) -> bool:
        try:
            return await store.getsize(key_of(position)) == 0
        except (FileNotFoundError, KeyError):
            return True

    n_chunks = math.prod(grid)
    if n_chunks <= _MAX_LISTED and isinstance(store, LocalStore):
        checked = _spread(grid, n_chunks)
        return [position for position in checked if await is_absent(position)], n_chunks
    absent: set[Position] = set()
    listable = n_chunks <= _MAX_LISTED and store.supports_listing
    if listable:
        stored = {key async for key in store.list_prefix(prefix)}
        absent.update(position for position in _spread(grid, n_chunks) if key_of(position) not in stored)
    probed = _spread(grid, _MAX_PROBED) if array.shards or not listable else []  # a listing shows no sizes
    absent.update(itertools.compress(probed, await asyncio.gather(*map(is_absent, probed))))
    return sorted(absent), n_chunks if listable else len(probed)


def _grid(shape: Sequence[int], chunk_shape: Sequence[int]) -> list[int]:
    return [ceil_div(size, max(1, chunk)) for size, chunk in zip(shape, chunk_shape, strict=True)]


def _spread(grid: Sequence[int], count: int) -> list[Position]:
    """Return up to `count` positions, evenly spaced from the first chunk to the last."""
    n_chunks = math.prod(grid)
    count = min(count, n_chunks)
    return [_position(step * (n_chunks - 1) // max(1, count - 1), grid) for step in range(count)]


def _position(number: int, grid: Sequence[int]) -> Position:
    """Do `np.unravel_index` for a grid of any size."""
    position: Position = ()
    for size in reversed(grid):
        number, index = divmod(number, size)
        position = (index, *position)
    return position


def _rows_of(position: Position, chunk_shape: Sequence[int], shape: Sequence[int]) -> str:
    first = position[0] * chunk_shape[0]
    return f"rows {first} to {min(first + chunk_shape[0], shape[0]) - 1}"


def check_hdf5_dataset(dataset: "h5py.Dataset", where: str, _depth: int = 0) -> None:
    """Raise if a dataset takes values from a file that lacks them, and warn if some were never written."""
    if dataset.is_virtual:
        _check_virtual_sources(dataset, where, _depth)
    elif dataset.external:
        _check_external_files(dataset, where)
    elif dataset.chunks:
        _check_written_chunks(dataset, where)
    elif dataset.size and not dataset.id.get_storage_size():
        warn(f"{where} was never written, and reads as {dataset.fillvalue}.")


def _check_written_chunks(dataset: "h5py.Dataset", where: str) -> None:
    grid = _grid(dataset.shape, dataset.chunks)
    n_chunks = math.prod(grid)
    n_absent = n_chunks - dataset.id.get_num_chunks()
    if n_absent <= 0:
        return
    written: set[Position] = set()
    dataset.id.chunk_iter(
        lambda chunk: written.add(
            tuple(at // size for at, size in zip(chunk.chunk_offset, dataset.chunks, strict=True))
        )
    )
    positions = (_position(number, grid) for number in range(n_chunks))
    first = next(position for position in positions if position not in written)
    warn(
        f"{n_absent:,} of the {n_chunks:,} chunks of {where} were never written, first in "
        f"{_rows_of(first, dataset.chunks, dataset.shape)}. They read as {dataset.fillvalue}."
    )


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


def _check_virtual_sources(dataset: "h5py.Dataset", where: str, depth: int) -> None:
    import h5py

    if depth > _MAX_VIRTUAL_DEPTH:
        raise ValueError(f"{where} is a virtual dataset that takes its values from itself.")
    mappings = dataset.virtual_sources()
    for mapping in mappings:
        if "%b" in (mapping.file_name + mapping.dset_name).replace("%%", ""):
            continue  # a pattern, which stands for as many numbered sources as exist
        file_name, name = (text.replace("%%", "%") for text in (mapping.file_name, mapping.dset_name))
        if file_name == ".":
            _check_source(dataset.file, name, mapping.src_space, where, depth)
            continue
        _require_on_disk(dataset, file_name, where)
        path = _find_source_file(dataset, file_name)
        if path is None:
            raise ValueError(f"{where} takes its values from {file_name}, which is absent. Put that file beside it.")
        with h5py.File(path, "r") as file:
            _check_source(file, name, mapping.src_space, where, depth)
    if any(_is_unlimited(mapping.vspace) for mapping in mappings):  # the shape follows from the sources
        return
    n_unmapped = dataset.size - sum(mapping.vspace.get_select_npoints() for mapping in mappings)
    if n_unmapped > 0:
        warn(f"{n_unmapped:,} values of the virtual dataset {where} have no source, and read as {dataset.fillvalue}.")


def _is_unlimited(selection: "h5py.h5s.SpaceID") -> bool:
    from h5py import h5s

    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        return False
    _, _, count, block = selection.get_regular_hyperslab()
    return h5s.UNLIMITED in (*count, *block)


def _find_source_file(dataset: "h5py.Dataset", name: str) -> str | None:
    """Look where HDF5 does: at an absolute path, under the set prefixes, beside the dataset's file, and here."""
    places = []
    if os.path.isabs(name):
        places.append(name)
        name = os.path.basename(name)
    own_path = dataset.file.filename
    folders = [
        *filter(None, os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)),
        os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()) or os.path.dirname(own_path),
        os.path.dirname(own_path),
        "",
        os.path.dirname(os.path.realpath(own_path)),
    ]
    places += [os.path.join(folder, name) for folder in folders]
    return next(filter(os.path.isfile, places), None)


def _check_source(file: "h5py.File", name: str, selection: "h5py.h5s.SpaceID", where: str, depth: int) -> None:
    import h5py

    source, title = file.get(name), f"{name} in {file.filename}"
    if not isinstance(source, h5py.Dataset):
        raise ValueError(f"{where} takes its values from {title}, but that file has no such dataset.")
    if selection.get_select_type() == h5py.h5s.SEL_HYPERSLABS and not _is_unlimited(selection):
        _, last = selection.get_select_bounds()
        if any(index >= size for index, size in zip(last, source.shape, strict=False)):
            raise ValueError(f"{where} takes more values from {title} than its shape {source.shape} holds.")
    check_hdf5_dataset(source, title, depth + 1)
