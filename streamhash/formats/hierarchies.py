"""The arrays in a Zarr hierarchy or an HDF5 file, read in place."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from streamhash.arrays.readers import ChunkedReader, HDF5Reader, Reader
from streamhash.arrays.values import CSR_PARTS
from streamhash.arrays.views import CSRReader, transposed
from streamhash.formats.limits import MAX_DEPTH
from streamhash.formats.sources import Source
from streamhash.storage.remote import RemoteFiles

NamedReaders = dict[str, Reader]


def require_depth(name: str, source: Source) -> None:
    if name.count("/") + name.count(".") > MAX_DEPTH:
        raise ValueError(f"{source} nests its arrays more than {MAX_DEPTH} deep.")


def _collect(node: Any, name: str, source: Source, reader: Callable[[Any], Reader]) -> NamedReaders:
    """Every array under a node. A group of `data`, `indices` and `indptr` with a shape is one sparse array."""
    require_depth(name, source)
    if hasattr(node, "dtype"):
        return {name or source.stem: reader(node)} if getattr(node, "shape", None) else {}
    members = dict(node.members() if hasattr(node, "members") else node.items())
    if set(CSR_PARTS) <= set(members) and "shape" in node.attrs:
        data, indices, indptr = (reader(members[part]) for part in CSR_PARTS)
        shape = list(node.attrs["shape"])
        by_columns = "csc" in str(node.attrs.get("encoding-type", node.attrs.get("format")))
        matrix = CSRReader(data, indices, indptr, shape[::-1] if by_columns else shape)
        return {name or source.stem: transposed(matrix) if by_columns else matrix}
    arrays: NamedReaders = {}
    for key, member in sorted(members.items()):
        if member is not None:  # a broken link
            arrays |= _collect(member, f"{name}/{key}".lstrip("/"), source, reader)
    return arrays


class _RemoteZarrReader(ChunkedReader):
    """It pickles as a URL, where a Zarr array would take the credentials along."""

    def __init__(self, array: Any, files: RemoteFiles) -> None:
        super().__init__(array)
        self._files, self._path = files, array.path

    def __getstate__(self) -> dict:
        return {name: value for name, value in self.__dict__.items() if name != "array"}

    @cached_property
    def array(self) -> Any:
        return _open_remote(self._files, self._path)

    def take(self, index: Any) -> Any:
        with self._files.errors(self._path):
            return self.array[index]


def _open_remote(files: RemoteFiles, path: str = "") -> Any:
    import zarr

    store = zarr.storage.ObjectStore(files.client, read_only=True)
    with files.errors(path):
        return zarr.open(store, mode="r", path=path)


def zarr_arrays(source: Source) -> NamedReaders:
    import zarr

    if not source.is_remote:
        return _collect(zarr.open(source.location, mode="r"), "", source, ChunkedReader)
    files = RemoteFiles(source.location, source.options)
    return _collect(_open_remote(files), "", source, lambda array: _RemoteZarrReader(array, files))


def by_path(dataset: Any) -> Reader:
    reader = HDF5Reader(dataset)
    reader.array = None  # so that the file is open only while it is being read
    return reader


def hdf5_arrays(source: Source) -> NamedReaders:
    import h5py

    if source.is_remote:
        return _collect(h5py.File(source.open(), "r"), "", source, HDF5Reader)
    if not h5py.is_hdf5(source.location):
        raise ValueError(f"{source} is not an HDF5 file.")
    with h5py.File(source.location, "r") as file:
        return _collect(file, "", source, by_path)
