"""One commit of a store, for reading. It never changes, so threads and workers can share it."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from streamhash.index.ids import STRING
from streamhash.index.schema import RowSchema
from streamhash.runtime import cache
from streamhash.runtime.budget import current_budget
from streamhash.storage.files import Files
from streamhash.storage.groups import read_array
from streamhash.storage.manifest import Manifest, Segment
from streamhash.storage.pieces import PieceReader

T = TypeVar("T")


class Snapshot:
    """A manifest, the files that it refers to, and whatever has been worked out from them so far."""

    def __init__(self, files: Files, manifest: Manifest, owner: cache.Owner) -> None:
        self.files, self.manifest, self.owner = files, manifest, owner
        self.size = manifest.size
        self.id_dtype = np.dtype(object if manifest.id_kind == STRING else np.int64)
        self._of_commit: dict[Hashable, Any] = {}
        self._of_generation: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.files, self.manifest, self.owner)

    @cached_property
    def schema(self) -> RowSchema:
        """What each segment holds."""
        return RowSchema.of(self.manifest)

    def followed_by(self, files: Files, manifest: Manifest) -> "Snapshot":
        """Return the snapshot of a later commit of the same store."""
        later = Snapshot(files, manifest, self.owner)
        if manifest.generation == self.manifest.generation:
            later._of_generation = self._of_generation
        return later

    def for_commit(self, name: Hashable, compute: Callable[[], T]) -> T:
        """Return something small that follows from this commit. It is computed on first use."""
        if name not in self._of_commit:
            self._of_commit[name] = compute()
        return self._of_commit[name]

    def for_generation(self, name: Hashable, compute: Callable[[], T]) -> T:
        """Return something that all commits of a generation share, such as its encoder."""
        if name not in self._of_generation:
            self._of_generation[name] = compute()
        return self._of_generation[name]

    def array(self, segment: Segment, name: str) -> np.ndarray:
        """Return one of a segment's arrays whole, through the cache."""
        key = (self.owner.name, segment.group.path, name)
        return cache.fetch(key, partial(read_array, self.files, segment.group, name))

    def pieces(self, segment: Segment, name: str) -> PieceReader:
        """Return a reader of some rows of one of a segment's arrays."""
        return self.for_commit((segment.group.path, name), partial(PieceReader, self.files, segment.group, name))

    def values_at(self, segment: Segment, name: str, positions: np.ndarray) -> np.ndarray:
        """Return an array's entries for some rows. An array that is too large to read whole is read in blocks."""
        array, budget = segment.group.arrays[name], current_budget()
        if array.nbytes <= budget.shard or not array.n_pieces:
            return self.array(segment, name)[positions]
        values = np.empty((len(positions), *array.shape[1:]), array.dtype)
        step = max(1, budget.block * segment.size // array.nbytes)
        order = np.argsort(positions)
        for wanted in np.split(order, np.flatnonzero(np.diff(positions[order] // step)) + 1):
            first, last = int(positions[wanted[0]]), int(positions[wanted[-1]])
            values[wanted] = self.pieces(segment, name).read(first, last + 1)[positions[wanted] - first]
        return values
