"""Add and delete rows. Each change does its work first, and then fits it to whichever commit is newest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from streamhash.arrays.types import ArrayLike
from streamhash.errors import ConflictError
from streamhash.index import compaction, removal, sample
from streamhash.index.ids import IdSet, known_ids, require_kind, with_ids
from streamhash.index.snapshot import Snapshot
from streamhash.index.store import Store
from streamhash.index.writing import Encode, rows_to_store, write_rows
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.executors import Executor
from streamhash.runtime.passes import Rows
from streamhash.settings import option
from streamhash.storage.groups import GroupWriter
from streamhash.storage.manifest import Keys, Manifest, Segment

_MAX_KEY_LENGTH = 8192
SYNCED = ["sync", 0]  # what is noted of a file whose rows came in from a data set, together with those of others


def keys_of(key: str | None) -> list[str]:
    """Return a user's optional key as a list. Rows that come from several files have a key for each."""
    return [] if key is None else [key]


class _ChangeKeys(NamedTuple):
    """The keys of a change, and what they stand for: "add" or "delete", and a number of rows."""

    keys: Sequence[str]
    kind: str
    size: int

    def is_repeat(self, manifest: Manifest) -> bool:
        """Say whether the change has been made. A key that another change has used is an error."""
        for key in self.keys:
            if not isinstance(key, str):
                raise TypeError(f"key must be a string, not {type(key).__name__}.")
            if not 0 < len(key) <= _MAX_KEY_LENGTH:
                raise ValueError(f"key must have 1 to {_MAX_KEY_LENGTH} characters, but has {len(key)}.")
            if (earlier := manifest.keys.get(key)) and earlier not in ([self.kind, self.size], SYNCED):
                raise ValueError(
                    f"The key {key!r} was used to {earlier[0]} {earlier[1]} rows, and is now given to {self.kind} "
                    f"{self.size}. Give each change its own key."
                )
        n_known = sum(key in manifest.keys for key in self.keys)
        if 0 < n_known < len(self.keys):
            raise ConflictError("Another writer has just added some of these files, so none was added. Run it again.")
        return n_known > 0

    def recorded(self, manifest: Manifest) -> Manifest:
        """Return the manifest with this change counted and its keys noted."""
        keys = manifest.keys | {key: [self.kind, self.size] for key in self.keys}
        return replace(manifest, keys=keys, changes=manifest.changes + 1)


class Amendment:
    """What an addition changes in its commit besides the rows, which by default is nothing."""

    def prepare(self, rows: Rows, written: Sequence[Segment], start: Snapshot) -> None:
        """Look at the new rows, which have just been written as these segments."""

    def apply(self, manifest: Manifest, writer: GroupWriter) -> Manifest:
        """Return the manifest to commit, given the one with the new rows. This is asked again after a lost race."""
        return manifest


class Amendments(Amendment):
    """Several amendments, one after another."""

    def __init__(self, *amendments: Amendment) -> None:
        self._amendments = amendments

    def prepare(self, rows: Rows, written: Sequence[Segment], start: Snapshot) -> None:
        for amendment in self._amendments:
            amendment.prepare(rows, written, start)

    def apply(self, manifest: Manifest, writer: GroupWriter) -> Manifest:
        for amendment in self._amendments:
            manifest = amendment.apply(manifest, writer)
        return manifest


def add(
    store: Store,
    opened: Snapshot,
    columns: dict[str, Column],
    encode: Encode,
    ids: ArrayLike,
    keys: Sequence[str],
    replacing: bool,
    amendment: Amendment | None = None,
) -> int:
    """Add rows in one commit, and return how many. `opened` is the commit that `encode` belongs to."""
    if replacing and ids is None:
        raise ValueError(f"{option('replace', True)} needs the ids of the rows to replace.")
    amendment = amendment or Amendment()
    columns, id_kind = with_ids(columns, ids)
    transaction, start = store.begin(opened)
    # The new segments are read back, to find the rows that they replace, before any commit lists them.
    pending = Snapshot(store.files, replace(start.manifest, id_kind=id_kind), start.owner)
    pending.schema.require(list(columns)[1:], store.files.location)
    with rows_to_store(columns, pending.schema) as rows, progress.progress("Adding rows", 1):
        change_keys = _ChangeKeys(keys, "add", rows.n)
        if change_keys.is_repeat(start.manifest) or not rows.n:
            store.move_to(start)
            return 0
        require_kind(start.manifest.id_kind, id_kind, store.files.location)
        with transaction.writing() as writer:
            new = write_rows(rows, encode, writer, pending.schema)
            amendment.prepare(rows, new, start)
            merges = compaction.merge_tail(Executor() if store.files.in_memory else rows.executor, start, writer)
            replaced = None
            if replacing:
                replaced = removal.Removal.of_ids_in(pending, writer, new)
                new = removal.keep_last(pending, writer, new)

    def change(newest: Snapshot) -> Manifest | None:
        if change_keys.is_repeat(newest.manifest):
            return None
        require_kind(newest.manifest.id_kind, id_kind, store.files.location)
        kept = compaction.apply_merges(writer, newest.manifest.segments, merges)
        if replaced:
            kept = replaced.apply(pending, kept)
        manifest = replace(newest.manifest, segments=tuple(kept), id_kind=id_kind).appended(new)
        if replaced:
            manifest = sample.without_deleted(newest.manifest, manifest, writer)
        return change_keys.recorded(amendment.apply(manifest, writer))

    return rows.n if store.commit(transaction, change).committed else 0


def delete(store: Store, ids: ArrayLike, keys: Sequence[str]) -> int:
    """Delete the rows with these ids in one commit, and return how many there were."""
    transaction, start = store.begin()
    given = known_ids(ids, start.manifest.id_kind)
    change_keys = _ChangeKeys(keys, "delete", given.size)
    with transaction.writing() as writer:
        doomed = removal.Removal.of_ids(IdSet(given), writer)

    def change(newest: Snapshot) -> Manifest | None:
        if change_keys.is_repeat(newest.manifest):
            return None
        kept = tuple(doomed.apply(newest, newest.manifest.segments))
        if kept == newest.manifest.segments and not keys:
            return None
        manifest = replace(newest.manifest, segments=kept)
        return change_keys.recorded(sample.without_deleted(newest.manifest, manifest, writer))

    before, after = store.commit(transaction, change)
    return before.size - after.size


def amend(store: Store, opened: Snapshot, amendment: Amendment) -> None:
    """Commit an amendment that comes with no new rows. `opened` is a commit of the generation that it is for."""
    transaction, _ = store.begin(opened)
    writer = transaction.new_writer()

    def change(newest: Snapshot) -> Manifest | None:
        manifest = amendment.apply(newest.manifest, writer)
        return None if manifest == newest.manifest else replace(manifest, changes=manifest.changes + 1)

    store.commit(transaction, change)


def note(store: Store, keys: Keys) -> None:
    """Record keys that come with no rows."""
    transaction, _ = store.begin()
    store.commit(transaction, lambda newest: replace(newest.manifest, keys=newest.manifest.keys | keys))
