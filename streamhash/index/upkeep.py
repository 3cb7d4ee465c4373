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

        No later query finds those rows. They stay on disk until `compact` and then `vacuum`.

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

        Examples
        --------
        >>> import streamhash as sh
        >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
        >>> model = sh.BCLDL(n_bits=8).fit(X, y)
        >>> model.delete([0, 1, 999])
        2
        >>> len(model.index_)
        38
        """
        return changes.delete(self._writable(), ids, changes.keys_of(key))

    def refresh(self) -> None:
        """Move to the newest commit, and so see what other writers have changed.

        Queries under way finish on the commit that they began with.

        Examples
        --------
        >>> import tempfile
        >>> import numpy as np
        >>> import streamhash as sh
        >>> store = f"{tempfile.mkdtemp()}/index.zarr"
        >>> reader = sh.HammingIndex.create(8, store)
        >>> sh.HammingIndex.open(store).add(np.array([[1], [2]], np.uint8))
        2
        >>> len(reader)
        0
        >>> reader.refresh()
        >>> len(reader)
        2
        """
        store = self._opened
        store.move_to(store.newest())

    def compact(self) -> None:
        """Rewrite the store, so that searches are quicker and deleted rows take no room.

        It merges small segments of rows, and drops the deleted rows. In a large store it also sorts the codes into
        cells, of which a search reads only the near ones. This keeps to the memory budget, and changes no exact answer.
        The old files stay until `vacuum`.

        Examples
        --------
        >>> import tempfile
        >>> import streamhash as sh
        >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
        >>> store = f"{tempfile.mkdtemp()}/model.zarr"
        >>> model = sh.BCLDL(n_bits=8).fit(X, y, store=store)
        >>> model.delete(range(10))
        10
        >>> model.compact()
        >>> sh.StoreHandle(store).info()["deleted_rows"]
        0
        """
        compaction.compact(self._writable())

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

        Examples
        --------
        >>> import tempfile
        >>> import streamhash as sh
        >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
        >>> store = f"{tempfile.mkdtemp()}/model.zarr"
        >>> model = sh.BCLDL(n_bits=8).fit(X, y, store=store)
        >>> model.delete(range(10))
        10
        >>> model.compact()
        >>> model.vacuum()  # the old files are not a week old yet
        0
        >>> model.vacuum(older_than="0s") > 0
        True
        """
        store, age = self._writable(), microseconds(older_than)
        if store.files.in_memory:
            return 0
        freed, newest = vacuum(store.files, age), store.newest()
        if newest.manifest.generation == store.snapshot.manifest.generation:
            store.move_to(newest)
        return freed

    def verify(self) -> None:
        """Read every file of the commit in use, and compare it with its checksum.

        Raises
        ------
        StoreError
            If a file is missing or damaged. The message names it.

        Examples
        --------
        >>> import tempfile
        >>> import streamhash as sh
        >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
        >>> store = f"{tempfile.mkdtemp()}/model.zarr"
        >>> model = sh.BCLDL(n_bits=8).fit(X, y, store=store)
        >>> model.verify()  # a sound store raises nothing
        """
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
