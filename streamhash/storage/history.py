"""A store's earlier commits, and going back to one of them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from streamhash.errors import ConflictError, RejectedChangeError, whole_number
from streamhash.runtime import cache
from streamhash.settings import option
from streamhash.storage import log
from streamhash.storage.digests import Entries, entries_of, last_of_id, numbers_of, sorted_parts
from streamhash.storage.files import Files
from streamhash.storage.groups import stamp_of
from streamhash.storage.identity import ERASED, RESTORED, states_of, with_erasures, with_salt
from streamhash.storage.manifest import FORMAT, Manifest
from streamhash.storage.segments import read_live
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import Store


def commits_of(store: Store) -> list[tuple[int, int, str, int]]:
    """Return the number, the time, the operation and the rows of each commit that vacuum has left, the oldest first."""

    def summary(number: int) -> tuple[int, int, str, int] | None:
        one = snapshot.manifest if files.in_memory else log.read_commit(files, number)
        return (one.number, one.time, one.operation, one.size) if one else None

    files, snapshot = store.files, store.snapshot
    return list(filter(None, snapshot.each_read(summary, [0] if files.in_memory else log.commit_numbers(files), 0)))


def roll_back(store: Store, number: int, force: bool, kind: str | None = None) -> None:
    """Make a new commit that equals an earlier one, which must hold this `kind` if one is given.

    Erased ids stay erased, apart from those of any rows that `force` brings back.
    """
    files, newest = store.files, store.newest()
    if files.in_memory:
        raise ValueError("A store in memory keeps no earlier commits. Give the model or the index a store.")
    target = log.read_commit(files, whole_number("commit", number, 1, newest.manifest.number))
    vacuumed = f"A vacuum has removed the files of commit {number} of {files.location}. Choose a later one."
    if target is None:
        raise ValueError(vacuumed)
    if kind and target.kind != kind:
        raise ValueError(f"Commit {number} of {files.location} holds a {target.kind}. Go back to it with StoreHandle.")
    if number == newest.manifest.number:
        store.move_to(newest)
        return
    with store.change("rollback", newest) as change:
        start = change.start.manifest

        def rolled_back(draft: Snapshot) -> Manifest:
            current = draft.manifest
            if current.changes != start.changes:
                raise ConflictError(f"The rows of {files.location} changed during the rollback, so none was made.")
            if not _is_spared(files, target, current):
                raise ValueError(vacuumed)
            n_revived, entries = _revived(Snapshot(files, target, cache.Owner()), draft)
            if n_revived and not force:
                raise RejectedChangeError(
                    f"Commit {number} of {files.location} has {n_revived:,} row(s) that have been deleted since, so "
                    f"nothing was changed. To bring them back, pass {option('force', True)}."
                )
            erased = with_erasures(change.writer, draft, entries, RESTORED).erased
            lasting = replace(target, salt=current.salt, erased=erased, n_deleted=current.n_deleted)
            id_runs = target.id_runs if target.salt == current.salt else ()
            return replace(lasting, id_runs=id_runs, rolled_back=current.number + 1)

        change.spared |= target.paths()
        change.apply(rolled_back)
        change.commit()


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
