"""What an index and an estimator alike can do with their stored rows."""

from typing import Any

from streamhash.index import changes, compaction
from streamhash.index.store import Store
from streamhash.runtime import progress
from streamhash.runtime.resources import in_threads
from streamhash.storage import log
from streamhash.storage.groups import Group, verify_group
from streamhash.storage.vacuum import Age, microseconds, vacuum


class Upkeep:
    @property
    def _opened(self) -> Store:
        raise NotImplementedError

    def _writable(self) -> Store:
        return self._opened

    def delete(self, ids: Any, *, key: str | None = None) -> int:
        """Delete every row that has one of `ids`, in one commit, and return how many there were.

        Unknown ids are ignored. A `key` names the change: repeating it does nothing and returns 0.
        """
        return changes.delete(self._writable(), ids, [] if key is None else [key])

    def refresh(self) -> None:
        """Move to the newest commit. Queries under way finish on the commit that they began with."""
        store = self._opened
        store.move_to(store.newest())

    def compact(self) -> None:
        """Merge small segments and drop deleted rows, within the memory budget. Answers do not change."""
        compaction.compact(self._writable())

    def vacuum(self, older_than: Age = "7d") -> int:
        """Remove files that no commit has needed for `older_than`, and return the bytes freed.

        Choose a time longer than any writer runs, and than any reader goes without `refresh`.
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

        def check(group: Group) -> None:
            verify_group(snapshot.files, group)
            progress.advance(1)

        with progress.progress("Verifying", len(groups)):
            in_threads(check, groups, threads=4)
