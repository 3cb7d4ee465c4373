"""What an index and an estimator alike can do with their stored rows."""

from streamhash.arrays.types import ArrayLike
from streamhash.index import changes, compaction
from streamhash.index.store import HasStore, Store
from streamhash.runtime import progress
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_threads
from streamhash.storage import log
from streamhash.storage.groups import Group, verify_group
from streamhash.storage.vacuum import Age, microseconds, vacuum


class Upkeep(HasStore):
    """Deletion, and the care of a store."""

    def _writable(self) -> Store:
        return self._opened

    def delete(self, ids: ArrayLike, *, key: str | None = None) -> int:
        """Delete every row that has one of the ids, in one commit.

        Parameters
        ----------
        ids : array of integers or strings
            Ids that no row has are ignored.
        key : str, optional
            A name for the change. Repeating it does nothing and returns 0.

        Returns
        -------
        int
            The number of rows that were deleted.
        """
        return changes.delete(self._writable(), ids, changes.keys_of(key))

    def refresh(self) -> None:
        """Move to the newest commit. Queries under way finish on the commit that they began with."""
        store = self._opened
        store.move_to(store.newest())

    def compact(self) -> None:
        """Merge small segments, drop deleted rows, and build the cells that speed up the search of a large store.

        This keeps to the memory budget, and changes no exact answer.
        """
        compaction.compact(self._writable())

    def vacuum(self, older_than: Age = "7d") -> int:
        """Remove the files that no recent commit needs.

        Parameters
        ----------
        older_than : str, number of seconds or timedelta, default="7d"
            Files that were needed this recently are spared. Choose a time longer than any writer runs, and than any
            reader goes without `refresh`.

        Returns
        -------
        int
            The bytes that were freed.
        """
        store, age = self._writable(), microseconds(older_than)
        if store.files.in_memory:
            return 0
        freed, newest = vacuum(store.files, age), store.newest()
        if newest.manifest.generation == store.snapshot.manifest.generation:
            store.move_to(newest)
        return freed

    def verify(self) -> None:
        """Read every file of the opened commit, and raise `StoreError` naming one that is missing or damaged."""
        snapshot = self._opened.snapshot
        if not snapshot.files.in_memory:
            log.verify_layout(snapshot.files, snapshot.manifest)
        groups = snapshot.manifest.groups()
        largest = max((array.nbytes for group in groups for array in group.arrays.values()), default=0)

        def check(group: Group) -> None:
            verify_group(snapshot.files, group)
            progress.advance(1)

        with progress.progress("Verifying", len(groups)):
            in_threads(check, groups, current_budget().tasks_at_once(largest))
