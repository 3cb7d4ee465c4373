"""The arrays in HDF5 files and Zarr hierarchies, local or remote, read in place."""

import importlib
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from streamhash.arrays.blocks import CSR_PARTS
from streamhash.arrays.disk import ChunkedReader, HDF5Reader, absent_from_hdf5, absent_from_zarr, packing_of
from streamhash.arrays.readers import Reader, transposed
from streamhash.formats.array_files import Guarded, StoredArray, StoredArrays, open_csr, require_fits, unreadable
from streamhash.formats.sources import Source, parsing
from streamhash.runtime.threads import in_flight
from streamhash.storage.files import LocalFiles
from streamhash.storage.remote import RemoteFiles
from streamhash.tables.roles import has_default_role

if TYPE_CHECKING:
    import h5py
    import zarr

MAX_DEPTH = 32  # of groups or structs
_BUILT_IN_FILTERS = (1, 2, 3, 4, 5, 6, 32000)  # HDF5's own six, and h5py's LZF
_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")

Node = Any  # a group or an array, of h5py or of Zarr


def require_depth(name: str, where: str) -> None:
    """Refuse an array's name that has too many levels, as links that form a loop would give it."""
    if name.count("/") + name.count(".") > MAX_DEPTH:
        raise ValueError(f"{where} nests its arrays more than {MAX_DEPTH} deep.")


class Hierarchy(ABC):
    """Walks the groups of one source. A subclass supplies what differs between the libraries."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @abstractmethod
    def members(self, group: Node) -> Mapping[str, Node]:
        """Return the groups and arrays in a group."""

    @abstractmethod
    def reader(self, array: Node, where: str) -> Reader:
        """Return an array's reader."""

    @abstractmethod
    def absent(self, array: Node, where: str, axis: int) -> str | None:
        """Describe the first rows of an array that were never stored."""

    def arrays(self, node: Node, path: str = "") -> StoredArrays:
        """List every array under a node. A group of `data`, `indices` and `indptr` with a shape is a sparse one."""
        require_depth(path, str(self.source))
        name = path or self.source.stem
        if hasattr(node, "dtype"):
            return {name: self.dense(node, name)} if getattr(node, "shape", None) else {}
        members = self.members(node)
        if set(CSR_PARTS) <= set(members) and "shape" in node.attrs:
            shape = tuple(map(int, node.attrs["shape"]))
            open_sparse, absent = partial(self._open_sparse, node, name, shape), partial(self._absent_parts, node, name)
            return {name: StoredArray(shape, members["data"].dtype, open_sparse, absent=absent)}
        arrays: StoredArrays = {}
        for key in sorted(members):
            arrays |= self.arrays(members[key], f"{path}/{key}".lstrip("/"))
        return arrays

    def dense(self, array: Node, name: str) -> StoredArray:
        """List one array of the library's own."""
        where = f"{name} in {self.source}"
        packing, absent = partial(packing_of, array, where), partial(self.absent, array, where)
        shape, kind = array.shape, np.dtype(array.dtype)
        return StoredArray(shape, kind, lambda: Guarded(self.reader(array, where), self.source), packing, absent=absent)

    def _absent_parts(self, group: Node, name: str, axis: int) -> str | None:
        found = (self.absent(group[part], f"{name}/{part} in {self.source}", 0) for part in CSR_PARTS)
        return next(filter(None, found), None)

    def _open_sparse(self, group: Node, name: str, shape: tuple[int, ...]) -> Reader:
        data, indices, indptr = (self.reader(group[part], f"{name}/{part} in {self.source}") for part in CSR_PARTS)
        if packing_of(group["data"], f"{name}/data in {self.source}"):
            raise ValueError(f"{name} in {self.source} is sparse and also packed. Save its values unpacked.")
        if "csc" in str(group.attrs.get("encoding-type", group.attrs.get("format"))):
            require_fits(32 * data.shape[0] + 8 * sum(shape), f"{name} in {self.source}")
            return transposed(open_csr(data, indices, indptr, shape[::-1], self.source))
        return open_csr(data, indices, indptr, shape, self.source)


class HDF5Hierarchy(Hierarchy):
    """The groups of an HDF5 file."""

    def members(self, group: "h5py.Group") -> Mapping[str, Node]:
        return {key: self._member(group, key) for key in group}

    def _member(self, group: "h5py.Group", key: str) -> Node:
        """Return a group or an array, or for a broken link the name of its target."""
        import h5py

        link = group.get(key, getlink=True)
        is_external = isinstance(link, h5py.ExternalLink)
        member = None if is_external and self.source.is_remote else group.get(key)
        target = f"{link.path} in {link.filename}" if is_external else getattr(link, "path", key)
        return target if member is None else member

    def arrays(self, node: Node, path: str = "") -> StoredArrays:
        if isinstance(node, str):
            return {path: unreadable((), f"{path} in {self.source} links to {node}, which cannot be opened.")}
        arrays = super().arrays(node, path)
        if "pandas_type" not in node.attrs or _is_plain_frame(node):
            return arrays
        caveat = (
            f"{self.source} is in pandas' own layout, which keeps columns apart from their names. Convert it with "
            "pd.read_hdf(…).to_parquet(…)."
        )
        return {name: array._replace(caveat=caveat) for name, array in arrays.items()}

    def absent(self, array: "h5py.Dataset", where: str, axis: int) -> str | None:
        return absent_from_hdf5(array, where, axis)

    def reader(self, array: "h5py.Dataset", where: str) -> Reader:
        reader = _PluginReader(array) if _needs_plugin(array, where) else HDF5Reader(array)
        if not self.source.is_remote:
            reader.array = None  # so that the file is open only while it is being read
        if array.name.endswith("/block0_values") and _is_plain_frame(array.parent):
            reader.names = _frame_columns(array.parent)
        return reader


def hdf5_arrays(source: Source, open_files: ExitStack, layout: type[Hierarchy] = HDF5Hierarchy) -> StoredArrays:
    """List the arrays of an HDF5 file. The copy of a remote one stays open, since no reader could find it again."""
    import h5py

    copy = source.open() if source.is_remote else None
    with parsing(source):
        file = h5py.File(copy, "r") if copy else open_files.enter_context(h5py.File(source.location, "r"))
        return layout(source).arrays(file)


def _frame_columns(group: "h5py.Group") -> list[str] | None:
    items = group["block0_items"]
    return items.asstr("utf-8")[:].tolist() if items.dtype.kind == "S" else None


def _is_plain_frame(group: "h5py.Group") -> bool:
    """Say whether pandas saved a frame as one matrix, all of whose columns are features."""
    is_one_matrix = group.attrs.get("nblocks") == 1 and "block0_items" in group
    return is_one_matrix and not any(map(has_default_role, _frame_columns(group) or ()))


def _needs_plugin(dataset: "h5py.Dataset", where: str) -> bool:
    """Say whether a dataset has a filter that h5py lacks, and raise if hdf5plugin does not supply it."""
    from h5py import h5z

    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
    if not (others := [code for code in filters if code not in _BUILT_IN_FILTERS]):
        return False
    _register_plugins()
    if absent := [code for code in others if not h5z.filter_avail(code)]:
        raise ValueError(
            f"{where} is compressed with the HDF5 filter {absent[0]}, which is not installed. Blosc, Zstandard, LZ4 "
            "and others come with `pip install hdf5plugin`."
        )
    return True


def _register_plugins() -> None:
    with suppress(ImportError):  # HDF5 may also find filters through HDF5_PLUGIN_PATH
        importlib.import_module("hdf5plugin")


class _PluginReader(HDF5Reader):
    """A dataset whose filter must be registered in each process that reads it."""

    def take(self, index: Any) -> np.ndarray:
        _register_plugins()
        return super().take(index)


def zarr_arrays(source: Source, open_files: ExitStack) -> StoredArrays:
    """List the arrays of a Zarr group, or the one array that the source is. No file stays open."""
    import zarr

    remote = RemoteFiles(source.location, source.options) if source.is_remote else None
    with parsing(source):
        # Zarr would parse a string as a URL, and cut it at #.
        root = _open_remote(remote, "") if remote else zarr.open(Path(source.location), mode="r")
        return _ZarrHierarchy(source, remote).arrays(root)


class _ZarrHierarchy(Hierarchy):
    def __init__(self, source: Source, remote: RemoteFiles | None) -> None:
        super().__init__(source)
        self._remote = remote

    def members(self, group: "zarr.Group") -> Mapping[str, Node]:
        # Zarr's own listing takes the marker of a folder for a member, and passes over an array without metadata.
        files = self._remote or LocalFiles(self.source.location)
        names = self._remote.listing(group.path)[0] if self._remote else files.names(group.path)
        listed = group.metadata.consolidated_metadata
        names = sorted({*names, *(listed.metadata if listed else ())})
        with self._remote.errors(group.path) if self._remote else nullcontext():
            nodes = dict(zip(names, in_flight(group.get, names, len(names) if self._remote else 1), strict=True))
        for path in (posixpath.join(group.path, name) for name, node in nodes.items() if node is None):
            is_folder = self._remote or Path(self.source.location, path).is_dir()
            if is_folder and any(map(_CHUNK_NAME.fullmatch, files.names(path))):
                raise ValueError(
                    f"{path} in {self.source} has chunks, but the hierarchy has no metadata for it. Copy the "
                    "hierarchy again, consolidate its metadata again if it is consolidated, or remove that folder."
                )
        return {name: node for name, node in nodes.items() if node is not None}

    def reader(self, array: "zarr.Array", where: str) -> Reader:
        reader = _RemoteZarrReader(array, self._remote) if self._remote else ChunkedReader(array)
        names = array.attrs.get("names")  # as `write` leaves them, which numbers the columns that have none
        if isinstance(names, list) and (len(names),) == array.shape[1:] and names != list(map(str, range(len(names)))):
            reader.names = list(map(str, names))
        return reader

    def absent(self, array: "zarr.Array", where: str, axis: int) -> str | None:
        with self._remote.errors(array.path) if self._remote else nullcontext():
            return absent_from_zarr(array, where, axis)


def _open_remote(files: RemoteFiles, path: str) -> Node:
    import zarr

    store = zarr.storage.ObjectStore(files.client, read_only=True)
    with files.errors(path):
        return zarr.open(store, mode="r", path=path)


class _RemoteZarrReader(ChunkedReader):
    """A remote array that pickles as its URL, where Zarr's own would take the credentials along."""

    def __init__(self, array: "zarr.Array", files: RemoteFiles) -> None:
        super().__init__(array)
        self._files, self._path = files, array.path

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "array"}

    @cached_property
    def array(self) -> "zarr.Array":
        return _open_remote(self._files, self._path)

    def take(self, index: Any) -> np.ndarray:
        with self._files.errors(self._path):
            return np.asarray(self.array[index])
