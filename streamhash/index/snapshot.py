"""One commit of a store, for reading. It never changes, so threads and workers can share it."""

import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from streamhash.index.ids import DEFAULT, STRING, IdSet
from streamhash.index.layout import load_shard
from streamhash.index.segments import read_live, read_serials
from streamhash.kernels.collect import Shard
from streamhash.runtime import cache
from streamhash.storage.files import Files
from streamhash.storage.groups import read_array
from streamhash.storage.manifest import Manifest, Segment

T = TypeVar("T")


class CacheOwner:
    """Names the cache entries of one opened store, and frees them when the last of its snapshots has gone."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        weakref.finalize(self, cache.release, self.name)


class Snapshot:
    def __init__(self, files: Files, manifest: Manifest, owner: CacheOwner) -> None:
        self.files, self.manifest, self.owner = files, manifest, owner
        self.size = manifest.size
        self.id_dtype = np.dtype(object if manifest.id_kind == STRING else np.int64)
        self._derived: dict[str, Any] = {}
        self._of_generation: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.files, self.manifest, self.owner)

    def followed_by(self, files: Files, manifest: Manifest) -> "Snapshot":
        later = Snapshot(files, manifest, self.owner)
        if manifest.generation == self.manifest.generation:
            later._of_generation = self._of_generation
        return later

    def for_generation(self, compute: Callable[[], T]) -> T:
        """The one thing that all commits of a generation share: its model. It is computed on first use."""
        if not self._of_generation:
            self._of_generation.append(compute())
        return self._of_generation[0]

    def derive(self, name: str, compute: Callable[["Snapshot"], T]) -> T:
        """Something that follows from this commit, computed on first use."""
        if name not in self._derived:
            self._derived[name] = compute(self)
        return self._derived[name]

    def array(self, segment: Segment, name: str) -> np.ndarray:
        key = (self.owner.name, segment.group.path, name)
        return cache.fetch(key, partial(read_array, self.files, segment.group, name))

    def _shard_key(self, segment: Segment, votes: bool) -> cache.Key:
        return self.owner.name, segment.group.path, segment.deleted and segment.deleted.path, votes

    def hot_shard(self, segment: Segment, votes: bool) -> Shard | None:
        return cache.peek(self._shard_key(segment, votes))

    def shard(self, segment: Segment, votes: bool) -> Shard:
        def load() -> Shard:
            keep = read_live(self.files, segment) if segment.deleted else None
            read = partial(read_array, self.files, segment.group)
            return load_shard(read, segment.group.arrays, segment.first, keep, votes)

        return cache.fetch(self._shard_key(segment, votes), load)

    def allowed_shard(self, segment: Segment, allowed: IdSet) -> Shard | None:
        """A shard of the rows with the allowed ids, or None if the segment has none."""
        positions = self.locate(segment, allowed)
        if not len(positions):
            return None
        keep = np.zeros(segment.size, bool)
        keep[positions] = True
        names = set(segment.group.arrays)
        if len(positions) < segment.size // 16:  # quicker to scan these few than to trim the tree
            names.discard("nodes")
        return load_shard(partial(self.array, segment), names, segment.first, keep, votes=False)

    def ids(self, segment: Segment) -> np.ndarray:
        return read_serials(self.files, segment) if self.manifest.id_kind == DEFAULT else self.array(segment, "ids")

    def _counts_up(self, segment: Segment) -> bool:
        """Whether each row's id is its position plus `segment.first`."""
        return segment.id_range is None and self.manifest.id_kind == DEFAULT

    def locate(self, segment: Segment, wanted: IdSet) -> np.ndarray:
        """The rising positions of the segment's live rows whose ids are wanted."""
        if self._counts_up(segment):
            positions = np.unique(wanted.between(segment.first, segment.first + segment.size - 1)) - segment.first
        elif segment.id_range and not len(wanted.between(*segment.id_range)):
            positions = np.empty(0, np.int64)
        else:
            positions = np.flatnonzero(wanted.contains(self.ids(segment)))
        if segment.deleted and len(positions):
            return positions[read_live(self.files, segment)[positions]]
        return positions

    def ids_of(self, serials: np.ndarray) -> np.ndarray:
        if self.manifest.id_kind == DEFAULT:
            return serials
        order = np.argsort(serials, axis=None)
        rising, ids = serials.reshape(-1)[order], np.empty(serials.size, self.id_dtype)
        edges = [*np.searchsorted(rising, [segment.first for segment in self.manifest.segments]), len(rising)]
        for segment, start, stop in zip(self.manifest.segments, edges, edges[1:], strict=False):
            if start < stop:
                positions = rising[start:stop] - segment.first
                if "serials" in segment.group.arrays:
                    positions = np.searchsorted(self.array(segment, "serials"), positions)
                ids[order[start:stop]] = self.array(segment, "ids")[positions]
        return ids.reshape(serials.shape)

    def get(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The code and the labels of the newest row with each id."""
        distinct, inverse = np.unique(ids, return_inverse=True)
        codes = np.empty((len(distinct), -(-self.manifest.n_bits // 64)), np.uint64)
        labels = np.empty((len(distinct), self.manifest.n_labels))
        wanted, missing = IdSet(distinct), np.ones(len(distinct), bool)
        for segment in self.manifest.segments:
            if len(positions := self.locate(segment, wanted)[::-1]):
                held = segment.first + positions if self._counts_up(segment) else self.ids(segment)[positions]
                places, newest = np.unique(np.searchsorted(distinct, held), return_index=True)
                codes[places] = self.array(segment, "codes")[positions[newest]]
                labels[places] = self.array(segment, "labels")[positions[newest]]
                missing[places] = False
        if missing.any():
            raise ValueError(f"No row of {self.files.location} has the id {distinct[missing].tolist()[0]!r}.")
        return codes[inverse.reshape(ids.shape)], labels[inverse.reshape(ids.shape)]
