"""An opened store: the commit that it reads, and how it moves on to later ones or goes back to an earlier one."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np

from streamhash.arrays.blocks import ArrayLike
from streamhash.errors import ConflictError, RejectedChangeError, StoreError, whole_number
from streamhash.runtime import cache, progress
from streamhash.runtime.budget import current_budget
from streamhash.runtime.executors import Executor
from streamhash.runtime.threads import ProcessLock, in_threads
from streamhash.settings import option
from streamhash.storage import log
from streamhash.storage.change import Change, Outcome
from streamhash.storage.compaction import merge_all
from streamhash.storage.digests import Entries, entries_of, last_of_id, numbers_of, sorted_parts
from streamhash.storage.files import Files, MemoryFiles
from streamhash.storage.groups import Group, GroupWriter, new_stamp, read_group, stamp_of, verify_group
from streamhash.storage.identity import ERASED, RESTORED, erasures, states_of, with_erasures, with_salt
from streamhash.storage.ids import known_ids
from streamhash.storage.manifest import DATASET, FORMAT, Manifest, Note, seal
from streamhash.storage.paths import Location, Options, open_files
from streamhash.storage.segments import Segmenting, read_live
from streamhash.storage.snapshot import Snapshot


class Store:
    """The commits of a model, an index or a data set. Its `snapshot` is the one that queries use now."""

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files, self.snapshot = files, Snapshot(files, manifest, cache.Owner())
        if files.in_memory:  # each snapshot has its own view of such files, so that dead ones go with its last reader
            self.files = MemoryFiles()
        # Until a new generation has committed: the commit that it will replace, and the check of its place.
        self.replaced: Manifest | None = None
        self._check_place: Callable[[], object] | None = None
        self._moving, self._committing = ProcessLock(), ProcessLock()

    @classmethod
    def open(cls, location: Location, options: Options = None, number: int | None = None, uuid: str = "") -> "Store":
        """Open the newest commit, or the one with a given number and UUID."""
        if location is None:
            raise TypeError("Expected the path or URL of a store, not None.")
        files = open_files(location, options)
        if number is None:
            return cls(files, log.require_latest(files))
        if not uuid:
            whole_number("commit", number, 1, log.require_latest(files).number)
        manifest = log.read_commit(files, number)
        if manifest is None or uuid not in ("", manifest.uuid):
            raise StoreError(f"Commit {number} of {files.location} was vacuumed or replaced. Load the store afresh.")
        return cls(files, manifest)

    @classmethod
    def create(cls, files: Files, overwrite: bool, for_data: bool = False, replaced: Snapshot | None = None) -> "Store":
        """Begin a new store, or with `overwrite` a new generation of one. It is empty, and unseen until it commits.

        Call this before the work starts, so that a place that will not do is refused at once. The first commit is
        refused if the rows there have changed since now, or since the commit that is given as `replaced`. Ids that
        have been erased stay so.
        """
        current = _replaceable(files, overwrite, for_data)
        files.require_writable()
        old = replaced.manifest if replaced else current or Manifest()
        if replaced:
            _show(replaced, files)
        empty = Manifest(generation=uuid.uuid4().hex, salt=old.salt, erased=old.erased, n_deleted=old.n_deleted)
        store = cls(files, empty)
        if not files.in_memory:
            store.replaced = old if old.number else None
            store._check_place = partial(_replaceable, files, overwrite, for_data)
        return store

    def to_state(self) -> dict[str, Any]:
        """Describe the opened commit in built-in types: by its place, or for a store in memory by its files."""
        snapshot = self.snapshot  # another thread may move on meanwhile
        manifest, files = snapshot.manifest, snapshot.files
        if isinstance(files, MemoryFiles):
            commit = {log.commit_path(manifest.number): seal(manifest.in_newest_format())}
            return {"files": files.only(manifest.paths()).contents | commit}
        location, options = files.address()
        return {"location": location, "options": options, "commit": manifest.number, "uuid": manifest.uuid}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Store":
        """Open what `to_state` described."""
        if "files" in state:
            files = MemoryFiles(dict(state["files"]))
            return cls(files, log.require_latest(files))
        return cls.open(state["location"], state["options"], state["commit"], state["uuid"])

    def newest(self) -> Snapshot:
        """Return the newest commit, without moving to it."""
        if self.files.in_memory or self._check_place:
            return self.snapshot
        return self._snapshot_of(log.require_latest(self.files, self.snapshot.manifest.number))

    def _snapshot_of(self, manifest: Manifest) -> Snapshot:
        current = self.snapshot
        return current if manifest.uuid == current.manifest.uuid else current.followed_by(self.files, manifest)

    def move_to(self, snapshot: Snapshot) -> None:
        """Use a snapshot from now on, unless another thread has moved to a later one."""
        with self._moving:
            if snapshot.manifest.number >= self.snapshot.manifest.number:
                self.snapshot = snapshot

    def catch_up(self) -> Snapshot:
        """Move to the newest commit, which must be of the same generation."""
        opened, newest = self.snapshot, self.newest()
        self._require_generation(newest.manifest, opened.manifest)
        self.move_to(newest)
        return newest

    def _require_generation(self, newest: Manifest | None, opened: Manifest) -> Manifest:
        if newest is None or newest.generation != opened.generation:
            problem = f"{self.files.location} has been replaced since it was opened, so nothing was changed."
            raise ConflictError(f"{problem} Refresh, and make the change again.")
        return newest

    def new_writer(self, start: Snapshot | None = None) -> GroupWriter:
        """Return a writer of groups for a change that begins here, or at `start`. Discard what is not committed."""
        newest: Manifest | None = (start or self.snapshot).manifest
        if (files := self.files).in_memory:
            return GroupWriter(MemoryFiles(), new_stamp())
        if self._check_place:
            log.lay_out(files)
            newest = log.latest(files)
        log.require_exclusive_create(files)
        return GroupWriter(files, new_stamp(newest.fence if newest else 0))

    def change(self, operation: str, opened: Snapshot | None = None) -> Change:
        """Begin a change at the newest commit, which must be of the generation of the current one or of `opened`."""
        opened, start = opened or self.snapshot, self.newest()
        self._require_generation(start.manifest, opened.manifest)
        writer = self.new_writer(start)
        _show(start, writer.files)
        return Change(operation, start, writer, self._publish)

    def _publish(self, change: Change) -> Outcome:
        with self._committing:
            if isinstance(change.writer.files, MemoryFiles):
                return self._publish_in_memory(change, change.writer.files)
            known = (self.replaced or change.start.manifest).number
            newest, new = log.commit(self.files, known, partial(self._next_manifest, change), change.spared)
            before = change.start.manifest if self._check_place or newest is None else newest
            if new is not None:
                self.replaced = self._check_place = None
            self.move_to(self._snapshot_of(new or before))
            return Outcome(before, new or before)

    def _next_manifest(self, change: Change, newest: Manifest | None) -> Manifest | None:
        if not self._check_place:
            return change.applied_to(self._snapshot_of(self._require_generation(newest, change.start.manifest)))
        if _rows_version(newest) != _rows_version(self.replaced):
            self._check_place()
            raise ConflictError(
                f"Rows were added to or deleted from {self.files.location} while it was being replaced, so "
                "it is left as it is. Run the job again, on data that includes those changes."
            )
        return change.applied_to(change.start)

    def _publish_in_memory(self, change: Change, files: MemoryFiles) -> Outcome:
        newest = self.snapshot
        _show(newest, files)
        if new := change.applied_to(newest):
            new = log.successor(newest.manifest, new)
            self.move_to(newest.followed_by(files.only(new.paths()), new))
        return Outcome(newest.manifest, new or newest.manifest)

    def delete(self, ids: ArrayLike, keys: Sequence[str] = (), then: Callable[[Change], None] | None = None) -> int:
        """Delete the rows with these ids in one commit, and return how many there were. `then` adds further steps."""
        with self.change("delete") as change:
            given = known_ids(ids, change.start.manifest.id_kind)
            if change.claim(keys, Note("delete", given.size)):
                change.erase(given)
                if then:
                    then(change)
            before, after = change.commit()
        return before.size - after.size

    def restore(self, ids: ArrayLike) -> int:
        """Allow erased ids again in one commit, and return how many of them had been erased."""
        n_restored = 0

        def restored(draft: Snapshot) -> Manifest:
            nonlocal n_restored
            given = np.unique(known_ids(ids, draft.manifest.id_kind))
            given = given[erasures(draft, given) == ERASED]
            if not (n_restored := len(given)):
                return draft.manifest
            return with_erasures(change.writer, draft, entries_of(given, 0, draft.manifest.salt), RESTORED)

        with self.change("restore") as change:
            change.apply(restored)
            change.commit()
        return n_restored

    def commits(self) -> list[tuple[int, int, str, int]]:
        """Return the number, the time, the operation and the rows of each commit that vacuum has left, in order."""
        files, snapshot = self.files, self.snapshot

        def summary(number: int) -> tuple[int, int, str, int] | None:
            one = snapshot.manifest if files.in_memory else log.read_commit(files, number)
            return (one.number, one.time, one.operation, one.size) if one else None

        numbers = [0] if files.in_memory else log.commit_numbers(files)
        return list(filter(None, snapshot.each_read(summary, numbers, 0)))

    def roll_back(self, number: int, force: bool, kind: str | None) -> None:
        """Make a new commit that equals an earlier one, which must hold this `kind` if one is given.

        Erased ids stay erased, apart from those of any rows that `force` brings back.
        """
        files, newest = self.files, self.newest()
        if files.in_memory:
            raise ValueError("A store in memory keeps no earlier commits. Give the model or the index a store.")
        target = log.read_commit(files, whole_number("commit", number, 1, newest.manifest.number))
        vacuumed = f"A vacuum has removed the files of commit {number} of {files.location}. Choose a later one."
        if target is None:
            raise ValueError(vacuumed)
        where = f"Commit {number} of {files.location}"
        if kind and target.kind != kind:
            raise ValueError(f"{where} holds a {target.kind}. Go back to it with StoreHandle.")
        if number == newest.manifest.number:
            self.move_to(newest)
            return
        with self.change("rollback", newest) as change:

            def rolled_back(draft: Snapshot) -> Manifest:
                current = draft.manifest
                if current.changes != change.start.manifest.changes:
                    raise ConflictError(f"The rows of {files.location} changed during the rollback, so none was made.")
                if not _is_spared(files, target, current):
                    raise ValueError(vacuumed)
                n_revived, entries = _revived(Snapshot(files, target, cache.Owner()), draft)
                if n_revived and not force:
                    problem = f"{where} has {n_revived:,} row(s) that have been deleted since, so nothing was changed."
                    raise RejectedChangeError(f"{problem} To bring them back, pass {option('force', True)}.")
                erased = with_erasures(change.writer, draft, entries, RESTORED).erased
                lasting = replace(target, salt=current.salt, erased=erased, n_deleted=current.n_deleted)
                id_runs = target.id_runs if target.salt == current.salt else ()
                return replace(lasting, id_runs=id_runs, rolled_back=current.number + 1)

            change.spared |= target.paths()
            change.apply(rolled_back)
            change.commit()

    def compact(self) -> None:
        """Merge small segments by their bytes, and drop the deleted rows. An index has its own way: see `index`."""
        with self.change("compact") as change:
            merge_all(change, Executor(), Segmenting.of_data(change.start.schema))
            change.index_ids(afresh=True)
            change.commit()

    def vacuum(self, older_than: log.Age) -> int:
        """Remove the files that no recent commit needs, and return the bytes that were freed."""
        age = log.microseconds(older_than)
        if self.files.in_memory:
            return 0
        freed, newest = log.vacuum(self.files, age), self.newest()
        if newest.manifest.generation == self.snapshot.manifest.generation:
            self.move_to(newest)
        return freed

    def verify(self) -> None:
        """Read every file of the commit in use, and raise `StoreError` for one that is missing or damaged."""
        snapshot = self.snapshot
        if not snapshot.files.in_memory:
            log.verify_layout(snapshot.files, snapshot.manifest)
        groups = snapshot.manifest.groups()
        largest = max((array.nbytes for group in groups for array in group.arrays.values()), default=0)

        def check(group: Group) -> None:
            verify_group(snapshot.files, group)
            progress.advance(1)

        with progress.progress("Verifying", len(groups)):
            in_threads(check, groups, current_budget().tasks_at_once(largest))

    def copy(self, location: Location, overwrite: bool, options: Options, **fields: Any) -> "Store":
        """Commit the opened commit as a new generation at a location, with other values for some of its fields."""
        if location is None:
            raise TypeError("save needs a path or a URL.")
        snapshot, target = self.snapshot, Store.create(open_files(location, options), overwrite)
        manifest, replaced = replace(snapshot.manifest, **fields), target.replaced
        is_here = target.files.location == self.files.location
        is_own = replaced and (is_here or replaced.generation == manifest.generation)
        if is_own and _rows_version(replaced) != _rows_version(manifest):
            raise ConflictError(
                f"{target.files.location} has changed since it was opened. Refresh before saving over it."
            )
        if target.snapshot.manifest.erased and not is_own:
            _require_erasures_kept(snapshot, target.snapshot)
        with target.change("save") as change, progress.progress("Saving", len(manifest.groups())):
            for folder in {path.partition("/")[0] for path in manifest.paths()}:
                log.lay_out_folder(target.files, folder)
            copies = {}
            for group in manifest.groups():
                copies[group.path] = change.writer.write(group.path.split("/")[0], read_group(snapshot.files, group))
                progress.advance(1)
            change.apply(partial(_as_copy, manifest.with_copies(copies)))
            change.commit()
        return target


def _is_spared(files: Files, target: Manifest, current: Manifest) -> bool:
    """A vacuum, even one that is still running, spares every commit that was the newest at its fence or later."""
    if all(stamp_of(path) >= current.fence for path in target.paths() - current.paths()):
        return True
    following = log.read_commit(files, target.number + 1)
    return following is not None and following.time >= current.fence


def _revived(target: Snapshot, current: Snapshot) -> tuple[int, Entries]:
    """Count the rows of an earlier commit that have been deleted since, and return the entries of the erased ones.

    If the store has been made afresh from other data, a row that it merely lacks has not been deleted.
    """
    then, now, erased = target.manifest, current.manifest, [np.empty((0, 2), np.uint64)]
    n_deleted = now.n_deleted - then.n_deleted
    if not n_deleted and then.format == FORMAT:
        return 0, erased[0]
    followed = {one.cursor.position.generation if one.cursor else one.generation for one in (then, now)}
    is_continued = then.generation == now.generation or len(followed) == 1
    if not is_continued and not target.schema.ids:
        return n_deleted, erased[0]
    salt, n_lacking = with_salt(current).salt, 0

    def entries(side: Snapshot, number: int) -> Iterator[Entries]:
        for segment in side.manifest.segments:
            yield entries_of(side.ids_in(segment)[read_live(side.files, segment)], number, salt)

    for part in sorted_parts(chain(entries(target, 0), entries(current, 1)), target.size + current.size):
        lacking = part[numbers_of(part)[last_of_id(part)] == 0]
        erased.append(lacking[states_of(current, lacking) == ERASED])
        n_lacking += len(lacking if is_continued else erased[-1])
    return n_lacking, np.concatenate(erased)


def _require_erasures_kept(copied: Snapshot, replaced: Snapshot) -> None:
    """The digests of two stores have different salts, so only one of them can bring its erased ids."""
    blocks = copied.live_ids() if copied.schema.ids else ()
    if copied.manifest.erased or any((erasures(replaced, block.ids) == ERASED).any() for block in blocks):
        problem = f"Ids have been deleted from {replaced.files.location}, and this copy could bring them back."
        raise ValueError(f"{problem} Save it at another path, or fit there with the data.")


def _as_copy(copy: Manifest, empty: Snapshot) -> Manifest:
    new = empty.manifest
    n_deleted = max(copy.n_deleted, new.n_deleted)
    copy = replace(copy, generation=new.generation, fence=0, rolled_back=0, n_deleted=n_deleted)
    return replace(copy, salt=new.salt, erased=new.erased, id_runs=()) if new.erased and new.salt != copy.salt else copy


def _show(snapshot: Snapshot, files: Files) -> None:
    """Let other files have a snapshot's groups too. In memory, each snapshot and each writer has its own."""
    if isinstance(snapshot.files, MemoryFiles) and isinstance(files, MemoryFiles):
        files.contents |= snapshot.files.contents


def _rows_version(manifest: Manifest | None) -> tuple[str, int] | None:
    """Return something that differs between two commits if they may have different rows."""
    return (manifest.generation, manifest.changes) if manifest else None


def _replaceable(files: Files, overwrite: bool, for_data: bool) -> Manifest | None:
    """Make sure that a new generation may be written here. Returns the commit that it would replace."""
    if not files.names(""):
        return None
    current = log.latest(files)
    if current is None:
        if not log.is_store(files):
            raise FileExistsError(f"{files.location} exists and is not a store, so it is left alone. Use another path.")
        return None
    if not overwrite:
        advice = f"Pass {option('overwrite', True)} to replace it."
        raise FileExistsError(f"{files.location} already holds a store. {advice}")
    if (current.kind == DATASET) != for_data:
        model = "a model or an index"
        held, wanted = (model, "data") if for_data else ("ingested data", model)
        raise FileExistsError(f"{files.location} holds {held}, which {wanted} never replaces. Use another path.")
    return current


class HasStore:
    """A public object whose state lies in a store. Its pickle describes that store in built-in types alone."""

    _store: Store

    @property
    def _opened(self) -> Store:
        return self._store

    def __getstate__(self) -> dict[str, Any]:
        return {name: value.to_state() if name == "_store" else value for name, value in vars(self).copy().items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_store" in state:
            self._store = Store.from_state(state["_store"])
        vars(self).update((name, value) for name, value in state.items() if name != "_store")

    def __copy__(self) -> Self:
        """Share the opened store, with its credentials, as a shallow copy should."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied


def store_of(holder: HasStore) -> Store:
    """Return the store behind an estimator or an index."""
    return holder._opened
