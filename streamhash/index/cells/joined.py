"""All votes behind the cells as one array, so that a prediction from memory need not ask each segment for its own."""

from functools import partial

import numpy as np

from streamhash.index.cells.coverage import Coverage
from streamhash.index.cells.directory import Directory
from streamhash.index.snapshot import Snapshot, worth_reading_whole
from streamhash.kernels.jit import frozen
from streamhash.runtime import cache
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import ProcessLock
from streamhash.storage.groups import Group, read_array


class JoinedVotes:
    """The votes of the covered rows and then the label sums of the groups, each at its number in the cells."""

    def __init__(self, snapshot: Snapshot, directory: Directory, coverage: Coverage) -> None:
        assert snapshot.manifest.cells
        self._offsets, self._shape = directory.offsets, (int(directory.offsets[-1]), snapshot.schema.n_votes)
        self._holders = [
            (number, group, "labels" if number < len(coverage.segments) else "label_sums")
            for number, group in coverage.holders.items()
            if self._offsets[number] < self._offsets[number + 1]
        ]
        arrays = [group.arrays[name] for _, group, name in self._holders]
        self._n_pieces, self._largest = sum(one.n_pieces for one in arrays), max(one.nbytes for one in arrays)
        self._nbytes = 8 * self._shape[0] * self._shape[1]
        self._with_cells = self._nbytes + cache.ENTRY_OVERHEAD + directory.loaded_bytes
        # Within one set of cells, segments only ever go. So their number says which are there.
        self._key = (snapshot.owner.name, snapshot.manifest.cells.directory.path, "votes", len(self._holders))
        self._asked, self._loading = 0, ProcessLock()

    @classmethod
    def of(cls, snapshot: Snapshot, directory: Directory, coverage: Coverage) -> "JoinedVotes":
        """Return the one for this commit."""
        return snapshot.for_commit("joined votes", cls, snapshot, directory, coverage)

    def if_worth_loading(self, snapshot: Snapshot, n_rows: int) -> np.ndarray | None:
        """Return the array to a query that wants about this many rows, or None if it had better read their pieces."""
        if (votes := cache.peek(self._key)) is not None:
            return votes
        budget = current_budget()
        fits = self._with_cells <= budget.cache and self._largest <= budget.shard
        if not fits or not worth_reading_whole(self._n_pieces, n_rows, self._asked):
            self._asked += n_rows
            return None
        with self._loading:  # tasks that start together would each load a copy
            return cache.fetch(self._key, partial(self._load, snapshot))

    def _load(self, snapshot: Snapshot) -> np.ndarray:
        cache.make_room(self._nbytes)
        votes, self._asked = np.zeros(self._shape), 0

        def read(holder: tuple[int, Group, str]) -> None:
            number, group, name = holder
            own = snapshot.schema.voting(partial(read_array, snapshot.files, group))(name)
            votes[self._offsets[number] : self._offsets[number + 1]] = own

        snapshot.each_read(read, self._holders, self._largest)
        return frozen(votes)
