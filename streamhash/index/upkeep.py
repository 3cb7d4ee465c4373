"""What an index and an estimator alike can do with their stored rows."""

from typing import Any

from streamhash.index.store import Store
from streamhash.storage.vacuum import Age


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
        return self._writable().delete(ids, key)

    def refresh(self) -> None:
        """Move to the newest commit. Queries under way finish on the commit that they began with."""
        store = self._opened
        store.move_to(store.newest())

    def compact(self) -> None:
        """Merge small segments and drop deleted rows, within the memory budget. Answers do not change."""
        self._writable().compact()

    def vacuum(self, older_than: Age = "7d") -> int:
        """Remove files that no commit has needed for `older_than`, and return the bytes freed.

        Choose a time longer than any writer runs, and than any reader goes without `refresh`.
        """
        return self._writable().vacuum(older_than)

    def verify(self) -> None:
        """Read every file of the opened commit, and raise `StoreError` naming one that is missing or damaged."""
        self._opened.verify()
