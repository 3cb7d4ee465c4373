"""The care of a store of any kind, and what an index and an estimator alike can do with their stored rows."""

from typing import TYPE_CHECKING, ClassVar

from streamhash.arrays.blocks import ArrayLike
from streamhash.index.writing import compact_index
from streamhash.storage.log import Age
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import HasStore, Store

if TYPE_CHECKING:
    import pandas as pd


def keys_of(key: str | None) -> list[str]:
    """Return a user's optional key as a list. Rows that come from several files have a key for each."""
    return [] if key is None else [key]


class History(HasStore):
    """The commits of a store of any kind, and the way back to one of them."""

    _opens_any_kind: ClassVar[bool] = False

    def _writable(self) -> Store:
        return self._opened

    def _moved_on(self, earlier: Snapshot) -> None:
        """Take note that the store is at a later commit than this one."""

    def history(self) -> "pd.DataFrame":
        """List the store's commits, apart from those that `vacuum` has removed.

        Returns
        -------
        pandas.DataFrame
            A row for each commit, the oldest first: its `number`, its `time`, its `operation`, such as "add", and the
            `rows` that the store had after it. A store in memory has only its present commit.
        """
        import pandas as pd

        frame = pd.DataFrame(self._opened.commits(), columns=["number", "time", "operation", "rows"])
        return frame.assign(time=pd.to_datetime(frame["time"], unit="us", utc=True))

    def rollback(self, commit: int, *, force: bool = False) -> None:
        """Undo all changes since a commit, by a new commit that equals it. That one can be undone too.

        Parameters
        ----------
        commit : int
            The commit's number, as `history` shows it.
        force : bool, default=False
            Whether to go ahead even if that brings back rows that have been deleted since.

        Raises
        ------
        RejectedChangeError
            If it would bring such rows back. The message has their number.
        ValueError
            If there is no such commit, or `vacuum` has removed its files.

        Examples
        --------
        >>> import tempfile
        >>> import streamhash as sh
        >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
        >>> model = sh.BCLDL(n_bits=8).fit(X, y, store=f"{tempfile.mkdtemp()}/model.zarr")
        >>> model.add([[1, 0]], [[8, 2]])
        1
        >>> model.rollback(1)
        >>> model.history()[["number", "operation", "rows"]].values.tolist()
        [[1, 'fit', 40], [2, 'add', 41], [3, 'rollback', 40]]
        """
        store = self._writable()
        earlier = store.snapshot
        store.roll_back(commit, force, None if self._opens_any_kind else earlier.manifest.kind)
        self._moved_on(earlier)


class Upkeep(History):
    """Compaction, vacuum and verification, which models, indexes and ingested data sets share."""

    def restore(self, ids: ArrayLike) -> int:
        """Allow deleted ids again, so that later files and fits may bring their rows. No row comes back by itself.

        Parameters
        ----------
        ids : array of shape (n_ids,)
            The integers or strings. Those that have not been deleted are ignored, and an index keeps none out.

        Returns
        -------
        int
            The number of ids that had been kept out.
        """
        earlier, n_restored = self._opened.snapshot, self._writable().restore(ids)
        self._moved_on(earlier)
        return n_restored

    def compact(self) -> None:
        """Rewrite the store, so that searches are quicker and deleted rows take no room.

        It merges small segments of rows, and drops the rows that have been deleted or replaced. The others keep their
        order. In a large model or index it also sorts the codes into cells, of which a search reads only the near
        ones. This keeps to the memory budget, and changes no exact answer. The old files stay until `vacuum`.
        """
        store = self._writable()
        earlier = store.snapshot
        (compact_index if earlier.manifest.n_bits else Store.compact)(store)
        self._moved_on(earlier)

    def vacuum(self, older_than: Age = "7d") -> int:
        """Remove the files that no recent commit needs.

        Parameters
        ----------
        older_than : str, float or timedelta, default="7d"
            Files that a commit needed this recently are spared. It is a duration such as "12h", or a number of seconds.
            Choose a time longer than any writer runs, and than any reader stays on one commit.

        Returns
        -------
        int
            The number of bytes that were freed, which is 0 without a store.
        """
        earlier, freed = self._opened.snapshot, self._writable().vacuum(older_than)
        self._moved_on(earlier)
        return freed

    def verify(self) -> None:
        """Read every file of the commit in use, and compare it with its checksum.

        Raises
        ------
        StoreError
            If a file is missing or damaged. The message names it.
        """
        self._opened.verify()


class StoredRows(Upkeep):
    """The rows of an index or an estimator, which other writers may change too."""

    def delete(self, ids: ArrayLike, *, key: str | None = None) -> int:
        """Delete every row that has one of the ids, in one commit.

        No later query finds those rows. They stay on disk until `compact` and then `vacuum`. A model leaves their
        ids out of later files and fits, until `restore`.

        Parameters
        ----------
        ids : array of shape (n_ids,)
            The integers or strings that name the rows. Ids that no row has are ignored.
        key : str, optional
            A name for this change, which makes a job safe to rerun. A second call with the same key does nothing and
            returns 0.

        Returns
        -------
        int
            The number of rows that were deleted.

        Raises
        ------
        ConflictError
            If the store has been refitted or replaced since it was opened. Call `refresh`, and delete the rows again.
        """
        return self._delete(ids, keys_of(key))

    def _delete(self, ids: ArrayLike, keys: list[str]) -> int:
        return self._writable().delete(ids, keys)

    def refresh(self) -> None:
        """Move to the newest commit, and so see what other writers have changed.

        Queries under way finish on the commit that they began with.
        """
        store = self._opened
        store.move_to(store.newest())
