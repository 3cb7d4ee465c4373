"""Hamming search over stored codes."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.types import ArrayLike, Result
from streamhash.errors import share, whole_number
from streamhash.index import changes
from streamhash.index.codes import MAX_BITS, code_column, single_code
from streamhash.index.copying import copy_store
from streamhash.index.ids import allowed_ids
from streamhash.index.nearest import in_range, nearest_now, nearest_query, range_row_bytes
from streamhash.index.store import Store
from streamhash.index.upkeep import Upkeep
from streamhash.runtime import queries
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.transaction import Transaction


class HammingIndex(Upkeep):
    """Binary codes on disk or in memory, searched exactly or to a given recall. Make one with `create` or `open`."""

    def __init__(self) -> None:
        raise TypeError("Use HammingIndex.create(n_bits) or HammingIndex.open(store).")

    @classmethod
    def _over(cls, store: Store) -> Self:
        index = cls.__new__(cls)
        index._store = store
        return index

    @classmethod
    def create(
        cls,
        n_bits: int,
        store: Location | None = None,
        *,
        overwrite: bool = False,
        storage_options: Options = None,
    ) -> Self:
        """Make an empty index.

        Parameters
        ----------
        n_bits : int
            The length of the codes, from 1 to 4096.
        store : path or URL, optional
            Where to keep the index. Without it, the index lives in memory.
        overwrite : bool, default=False
            Whether to replace a store that is there.
        storage_options : dict, optional
            The configuration of an object store.
        """
        n_bits = whole_number("n_bits", n_bits, 1, MAX_BITS)
        transaction = Transaction.replacing(open_files(store, storage_options), overwrite)
        with transaction.writing():
            pass  # an empty index has no files but the fixed ones
        outcome = transaction.commit(lambda empty: replace(empty, n_bits=n_bits))
        return cls._over(Store(transaction.files, outcome.after))

    @classmethod
    def open(cls, store: Location, *, storage_options: Options = None) -> Self:
        """Open the newest commit of an index. The index of a model can be opened too, but only for reading.

        Parameters
        ----------
        store : path or URL
            Where the index is.
        storage_options : dict, optional
            The configuration of an object store.
        """
        opened = Store.open(store, storage_options)
        if not opened.snapshot.manifest.n_bits:
            raise ValueError(f"{opened.files.location} holds no index.")
        return cls._over(opened)

    def _writable(self) -> Store:
        if self._opened.snapshot.manifest.model:
            raise ValueError("This index belongs to a model and is read-only. Make the change through the model.")
        return self._opened

    @property
    def n_bits(self) -> int:
        """The length of the codes."""
        return self._opened.snapshot.manifest.n_bits

    def __len__(self) -> int:
        return self._opened.snapshot.size

    def __repr__(self) -> str:
        return f"<HammingIndex of {len(self)} {self.n_bits}-bit codes, {self._opened.files.location}>"

    def add(self, codes: ArrayLike, *, ids: ArrayLike = None, key: str | None = None, replace: bool = False) -> int:
        """Add codes in one commit.

        Parameters
        ----------
        codes : array of uint64 or of packed uint8
            One row for each code.
        ids : array of integers or strings, optional
            By default, ids count up from 0.
        key : str, optional
            A name for the change. Repeating it does nothing and returns 0.
        replace : bool, default=False
            Whether to drop the older rows that have these ids.

        Returns
        -------
        int
            The number of rows that were added.
        """
        store = self._writable()
        snapshot = store.snapshot
        columns = {"codes": code_column(codes, snapshot.manifest.n_bits)}
        return changes.add(store, snapshot, columns, np.asarray, ids, changes.keys_of(key), replace)

    def search(
        self, codes: ArrayLike, k: int, *, allowed: ArrayLike = None, recall: float = 1.0
    ) -> tuple[Result, Result]:
        """Find each code's k nearest rows: nearest first, and then in order of addition.

        Parameters
        ----------
        codes : array of uint64 or of packed uint8
            One row for each query. Lazy codes give Dask arrays.
        k : int
            How many rows to find. If fewer are stored, the results have fewer columns.
        allowed : array of ids, optional
            Only the rows with these ids count.
        recall : float, default=1.0
            At 1 the search is exact. Below 1 it is quicker, and this is the least mean share of the results that are
            no farther than the true k-th neighbour. That takes cells, which `compact` builds in a large index.

        Returns
        -------
        distances, ids : arrays of shape (n_queries, k)
        """
        snapshot = self._opened.snapshot
        manifest, k, recall = snapshot.manifest, whole_number("k", k, 1), share("recall", recall)
        if allowed is None and (code := single_code(codes, manifest.n_bits)) is not None:
            return nearest_now(snapshot, k, recall, code)
        column = code_column(codes, manifest.n_bits)
        query = nearest_query(snapshot, k, allowed_ids(allowed, manifest.id_kind), recall)
        distances, ids = queries.run(column, query, "Searching")
        return distances, ids

    def range_search(self, codes: ArrayLike, radius: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find all rows that are no farther than a radius from each code.

        Parameters
        ----------
        codes : array of uint64 or of packed uint8
            One row for each query.
        radius : int
            The greatest distance that counts.

        Returns
        -------
        offsets, distances, ids : NumPy arrays
            The rows of query i are at `offsets[i]:offsets[i + 1]`, in the order that `search` gives.
        """
        snapshot = self._opened.snapshot
        radius = min(whole_number("radius", radius, 0), snapshot.manifest.n_bits)
        column = code_column(codes, snapshot.manifest.n_bits)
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
            Whether to replace a store that is there.
        storage_options : dict, optional
            The configuration of an object store.
        """
        self._store = copy_store(self._writable(), store, overwrite, storage_options, None)


class FollowingIndex(HammingIndex):
    """A model's index. It reads whatever commit the model has now. Pickles made by 0.1.0 name this class."""

    def __init__(self, model: Upkeep) -> None:
        self._model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._model, "index_")

    @property
    def _opened(self) -> Store:
        return self._model._opened

    def refresh(self) -> None:
        self._model.refresh()
