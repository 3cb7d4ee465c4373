"""Exact Hamming search over stored codes."""

from functools import partial
from typing import Any, Self

import numpy as np

from streamhash.arrays.runs import offsets_of
from streamhash.errors import whole_number
from streamhash.index import changes
from streamhash.index.codes import MAX_BITS, code_column
from streamhash.index.copying import copy_store
from streamhash.index.ids import IdSet, known_ids
from streamhash.index.queries import Nearest, in_range
from streamhash.index.store import Store
from streamhash.index.upkeep import Upkeep
from streamhash.runtime.results import each_block, map_rows
from streamhash.storage.generation import NewGeneration
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.manifest import Manifest


class HammingIndex(Upkeep):
    """Binary codes on disk or in memory, searched exactly. Make one with `create` or `open`."""

    _store: Store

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
        """An empty index for codes of 1 to 4096 bits, at a path or URL, or else in memory."""
        manifest = Manifest(n_bits=whole_number("n_bits", n_bits, 1, MAX_BITS))
        target = NewGeneration(open_files(store, storage_options), overwrite)
        with target.writing():
            pass  # an empty index has no files but the fixed ones
        return cls._over(Store(target.files, target.publish(manifest)))

    @classmethod
    def open(cls, store: Location, *, storage_options: Options = None) -> Self:
        """Open the newest commit of an index, or, read-only, of a model's index."""
        opened = Store.open(store, storage_options)
        if not opened.snapshot.manifest.n_bits:
            raise ValueError(f"{opened.files.location} holds no index.")
        return cls._over(opened)

    @property
    def _opened(self) -> Store:
        return self._store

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

    def add(self, codes: Any, *, ids: Any = None, key: str | None = None, replace: bool = False) -> int:
        """Add uint64 or packed uint8 codes in one commit, and return how many.

        `ids` are integers or strings. `replace` drops the older rows with those ids. A `key` names the change:
        repeating it does nothing and returns 0.
        """
        store = self._writable()
        snapshot = store.snapshot
        columns = {"codes": code_column(codes, snapshot.manifest.n_bits)}
        return changes.add(store, snapshot, columns, None, ids, [] if key is None else [key], replace)

    def search(self, codes: Any, k: int, *, allowed: Any = None) -> tuple[Any, Any]:
        """The `(distances, ids)` of each code's k nearest rows: nearest first, then in order of addition.

        Only rows whose ids are in `allowed` count, if it is given. With fewer than k rows, there are fewer
        columns. Lazy codes give Dask arrays.
        """
        snapshot = self._opened.snapshot
        column = code_column(codes, snapshot.manifest.n_bits)
        wanted = None if allowed is None else IdSet(known_ids(allowed, snapshot.manifest.id_kind))
        distances, ids = map_rows(column, Nearest(snapshot, None, whole_number("k", k, 1), wanted), "Searching")
        return distances, ids

    def range_search(self, codes: Any, radius: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All rows no farther than `radius`, as NumPy `(offsets, distances, ids)`.

        Query i's rows are at `offsets[i]:offsets[i + 1]`, in the order that `search` gives.
        """
        snapshot = self._opened.snapshot
        column = code_column(codes, snapshot.manifest.n_bits)
        blocks = each_block(column, partial(in_range, snapshot, whole_number("radius", radius, 0)), "Searching")
        counts, distances, ids = map(np.concatenate, zip(*blocks, strict=True))
        return offsets_of(counts), distances, ids

    def save(self, store: Location, *, overwrite: bool = False, storage_options: Options = None) -> None:
        """Write a copy of the index, which it uses from then on."""
        self._store = copy_store(self._writable(), NewGeneration(open_files(store, storage_options), overwrite), None)


class FollowingIndex(HammingIndex):
    """A model's index. It reads whatever commit the model has now."""

    def __init__(self, model: Upkeep) -> None:
        self._model = model

    @property
    def _opened(self) -> Store:
        return self._model._opened

    def refresh(self) -> None:
        self._model.refresh()
