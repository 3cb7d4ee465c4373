"""Hamming search over stored codes."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from streamhash.arrays.blocks import ArrayLike, BadRow, Result
from streamhash.arrays.ids import ID_CHECKS, id_reader
from streamhash.arrays.inputs import as_reader, require_same_rows
from streamhash.arrays.offsets import ceil_div, offsets_of
from streamhash.errors import share, whole_number
from streamhash.index.rows import MAX_BITS, index_columns
from streamhash.index.search import in_range, nearest_now, nearest_query, range_row_bytes
from streamhash.index.upkeep import StoredRows, keys_of
from streamhash.index.writing import append_rows, rows_to_index
from streamhash.kernels.jit import frozen
from streamhash.runtime import queries
from streamhash.runtime.blocks import Column
from streamhash.schema import DEFAULT, Schema
from streamhash.storage.change import Admission
from streamhash.storage.ids import allowed_ids
from streamhash.storage.manifest import INDEX, Note
from streamhash.storage.paths import Location, Options, open_files
from streamhash.storage.store import Store, store_of

_PLAIN_TYPES = (np.dtype(np.uint64), np.dtype(np.uint8))
_PACKING = "Pack bits with np.packbits(bits, axis=1, bitorder='little')."
_ADVICE = {
    "bool": f" {_PACKING}",
    "int8": " Signed bytes come in two forms. If they are the packed bits themselves, pass codes.view(np.uint8). If "
    "128 was taken off them, pass codes.view(np.uint8) ^ 128.",
    "int64": " If these are the packed bits, pass codes.view(np.uint64).",
}


class HammingIndex(StoredRows):
    """An index of binary codes, on disk or in memory, that is searched by Hamming distance.

    The Hamming distance of two codes is the number of bits in which they differ. Searches are exact unless you ask for
    a lower recall. Make an index with `HammingIndex.create` or `HammingIndex.open`, and count its rows with `len`.

    Examples
    --------
    >>> import numpy as np
    >>> import streamhash as sh
    >>> index = sh.HammingIndex.create(n_bits=8)
    >>> index.add(np.array([[0b0000], [0b0011], [0b1111]], np.uint8))
    3
    >>> distances, ids = index.search(np.array([[0b0111]], np.uint8), k=2)
    >>> distances.tolist(), ids.tolist()
    ([[1, 1]], [[1, 2]])
    >>> offsets, distances, ids = index.range_search(np.array([[0b0001], [0b1111]], np.uint8), radius=1)
    >>> offsets.tolist(), distances.tolist(), ids.tolist()
    ([0, 2, 3], [1, 1, 0], [0, 1, 2])
    """

    __module__ = "streamhash"

    def __init__(self) -> None:
        raise TypeError("Use HammingIndex.create(n_bits) or HammingIndex.open(store).")

    @classmethod
    def _over(cls, store: Store) -> Self:
        index = cls.__new__(cls)
        index._store = store
        return index

    @classmethod
    def create(
        cls, n_bits: int, store: Location | None = None, *, overwrite: bool = False, storage_options: Options = None
    ) -> Self:
        """Make an empty index.

        Parameters
        ----------
        n_bits : int
            The length of the codes, from 1 to 4096.
        store : path or URL, optional
            Where to keep the index. Without it, the index lives in memory.
        overwrite : bool, default=False
            Whether to replace a store that is already there. If not, that is a `FileExistsError`.
        storage_options : dict, optional
            The settings of an object store, such as its `endpoint`. By default they come from the environment.

        Returns
        -------
        HammingIndex
            The new index, which has no rows.
        """
        n_bits = whole_number("n_bits", n_bits, 1, MAX_BITS)
        created = Store.create(open_files(store, storage_options), overwrite)
        with created.change("create") as change:
            change.update(n_bits=n_bits, columns=index_columns(n_bits, Schema()))
            change.commit()
        return cls._over(created)

    @classmethod
    def open(cls, store: Location, *, commit: int | None = None, storage_options: Options = None) -> Self:
        """Open an index. The index of a model can be opened too, but only for reading.

        Parameters
        ----------
        store : path or URL
            Where the index is.
        commit : int, optional
            The number of an earlier commit to open, as `history` shows it. By default it is the newest.
        storage_options : dict, optional
            The settings of an object store, such as its `endpoint`. By default they come from the environment.

        Returns
        -------
        HammingIndex
            The index. It stays on this commit until you call `refresh` or change it.

        Raises
        ------
        FileNotFoundError
            If there is no store at that place.
        ValueError
            If the store holds no index.
        StoreError
            If the store is damaged, or needs a newer release.
        """
        opened = Store.open(store, storage_options, commit)
        if not opened.snapshot.manifest.n_bits:
            raise ValueError(f"{opened.files.location} holds no index.")
        return cls._over(opened)

    def _writable(self) -> Store:
        if self._opened.snapshot.manifest.kind != INDEX:
            raise ValueError("This index belongs to a model and is read-only. Make the change through the model.")
        return self._opened

    @property
    def n_bits(self) -> int:
        """The number of bits in each code."""
        return self._opened.snapshot.manifest.n_bits

    def __len__(self) -> int:
        return self._opened.snapshot.size

    def __repr__(self) -> str:
        return f"<HammingIndex of {len(self)} {self.n_bits}-bit codes, {self._opened.files.location}>"

    def add(self, codes: ArrayLike, *, ids: ArrayLike = None, key: str | None = None, replace: bool = False) -> int:
        """Add codes in one commit.

        Parameters
        ----------
        codes : array of shape (n_rows, n_words)
            The codes, as ⌈n_bits / 64⌉ words of uint64 or ⌈n_bits / 8⌉ bytes of uint8. Spare bits must be 0.
            `np.packbits(bits, axis=1, bitorder="little")` packs an array of bits in this way.
        ids : array of shape (n_rows,), optional
            An integer or a string for each row. By default, ids count up from 0. All rows of an index have the same
            kind of id.
        key : str, optional
            A name for this change, which makes a job safe to rerun. A second call with the same key does nothing and
            returns 0.
        replace : bool, default=False
            Whether to drop the older rows that have these ids. By default, a repeated id is a second row.

        Returns
        -------
        int
            The number of rows that were added.
        """
        require_same_rows(codes=codes, ids=ids)
        store, keys = self._writable(), keys_of(key)
        opened = store.snapshot
        columns, id_kind = {"codes": _code_column(codes, opened.manifest.n_bits)}, DEFAULT
        if ids is not None:
            reader, id_kind = id_reader(ids)
            columns["ids"] = Column(reader, ID_CHECKS[id_kind])
        with store.change("add", opened) as change, rows_to_index(columns, change.start.manifest) as rows:
            if rows.n and change.claim(keys, Note("add", rows.n)):
                append_rows(change, rows, dict, id_kind, Admission("the addition", replace) if replace else None)
            return rows.n if change.commit().committed else 0

    def search(
        self, codes: ArrayLike, k: int, *, allowed: ArrayLike = None, recall: float = 1.0
    ) -> tuple[Result, Result]:
        """Find each code's k nearest rows: nearest first, and then in order of addition.

        Parameters
        ----------
        codes : array of shape (n_queries, n_words)
            The queries, as ⌈n_bits / 64⌉ words of uint64 or ⌈n_bits / 8⌉ bytes of uint8. Lazy codes give Dask arrays,
            and others give NumPy arrays.
        k : int
            How many rows to find. If fewer are stored, the results have fewer columns.
        allowed : array of shape (n_allowed,), optional
            The ids of the only rows that may be found. By default, all rows may.
        recall : float, default=1.0
            At 1 the search is exact. Below 1 it is quicker, and this is the least mean share of the results that are
            no farther than the true k-th neighbour. That takes cells, which `compact` builds in a large index.

        Returns
        -------
        distances : array of shape (n_queries, k)
            The number of bits in which each row that was found differs from the query.
        ids : array of shape (n_queries, k)
            The ids of those rows.
        """
        snapshot = self._opened.snapshot
        manifest, k, recall = snapshot.manifest, whole_number("k", k, 1), share("recall", recall)
        if allowed is None and (code := _single_code(codes, manifest.n_bits)) is not None:
            return nearest_now(snapshot, k, recall, code)
        column = _code_column(codes, manifest.n_bits)
        query = nearest_query(snapshot, k, allowed_ids(allowed, manifest.id_kind), recall)
        distances, ids = queries.run(column, query, "Searching")
        return distances, ids

    def range_search(self, codes: ArrayLike, radius: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find all rows that are no farther than a radius from each code.

        The results are always NumPy arrays, so they must fit in memory.

        Parameters
        ----------
        codes : array of shape (n_queries, n_words)
            The queries, as ⌈n_bits / 64⌉ words of uint64 or ⌈n_bits / 8⌉ bytes of uint8.
        radius : int
            The greatest distance that counts.

        Returns
        -------
        offsets : array of shape (n_queries + 1,)
            The rows of query i are at `offsets[i]:offsets[i + 1]` in the other two arrays.
        distances : array of shape (n_found,)
            The Hamming distances. The rows of a query come nearest first, and then in order of addition.
        ids : array of shape (n_found,)
            The ids of those rows.
        """
        snapshot = self._opened.snapshot
        radius = min(whole_number("radius", radius, 0), snapshot.manifest.n_bits)
        column = _code_column(codes, snapshot.manifest.n_bits)
        column = replace(column, extra_row_bytes=range_row_bytes(snapshot, radius))
        blocks = queries.each_block(column, partial(in_range, snapshot, radius), "Searching")
        counts, distances, ids = map(np.concatenate, zip(*blocks, strict=True))
        return offsets_of(counts), distances, ids

    def save(self, store: Location, *, overwrite: bool = False, storage_options: Options = None) -> None:
        """Write a copy of the index, which it uses from then on.

        Parameters
        ----------
        store : path or URL
            Where to write the copy.
        overwrite : bool, default=False
            Whether to replace a store that is already there. If not, that is a `FileExistsError`.
        storage_options : dict, optional
            The settings of an object store, such as its `endpoint`. By default they come from the environment.
        """
        self._store = self._writable().copy(store, overwrite, storage_options)


class FollowingIndex(HammingIndex):
    """A model's index. It reads whatever commit the model has now."""

    def __init__(self, model: StoredRows) -> None:
        self._model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._model, "index_")

    @property
    def _opened(self) -> Store:
        return store_of(self._model)

    def refresh(self) -> None:
        self._model.refresh()


def _code_column(codes: ArrayLike, n_bits: int) -> Column:
    """Return a column of uint64 codes, from those or from packed uint8."""
    reader = as_reader(codes, "codes")
    dtype = reader.dtype
    if dtype.kind != "u" or dtype.itemsize not in (1, 8) or reader.sparse:
        advice = _ADVICE.get(str(dtype), "")
        raise TypeError(f"codes must be a dense array of uint64, or of packed uint8, not {dtype}.{advice}")
    width = ceil_div(n_bits, 8 * dtype.itemsize)
    if reader.shape[1:] != (width,):
        advice = f" {_PACKING}" if reader.shape[1:] == (n_bits,) else ""
        needed = f"{n_bits}-bit codes of {dtype} have shape (n, {width})"
        raise ValueError(f"{needed}, but these have {reader.shape}.{advice}")
    return Column(reader, partial(_as_words, n_bits))


def _single_code(codes: ArrayLike, n_bits: int) -> np.ndarray | None:
    """Return one sound code in a plain NumPy array as words, and None for anything else. A service gives such codes."""
    if type(codes) is not np.ndarray or codes.dtype not in _PLAIN_TYPES:
        return None
    if codes.shape != (1, ceil_div(n_bits, 8 * codes.itemsize)):
        return None
    try:
        return _as_words(n_bits, codes)
    except BadRow as fault:
        raise fault.placed(0) from None


def _as_words(n_bits: int, block: np.ndarray) -> np.ndarray:
    is_packed = block.itemsize == 1
    if is_packed:
        padded = np.pad(block, ((0, 0), (0, -block.shape[1] % 8))) if block.shape[1] % 8 else block
        block = np.ascontiguousarray(padded).view(np.uint64)
    words = np.ascontiguousarray(block, np.uint64) if block.flags.aligned else block.astype(np.uint64, "C")
    if n_bits % 64 and (spare := words[:, -1] >> np.uint64(n_bits % 64)).any():
        advice = f" {_PACKING}" if is_packed else ""
        raise BadRow("codes", int(spare.nonzero()[0][0]), f"has a bit set beyond the index's {n_bits} bits.{advice}")
    return frozen(words)
