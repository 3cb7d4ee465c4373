"""Add and delete rows. Each change does its work first, and then fits it to whichever commit is newest."""

from dataclasses import replace
from functools import partial
from typing import Any

from streamhash.index import compaction, removal
from streamhash.index.ids import IdSet, known_ids, require_kind, with_ids
from streamhash.index.queries import Encode
from streamhash.index.segments import most_rows
from streamhash.index.snapshot import Snapshot
from streamhash.index.store import Store
from streamhash.index.writing import rows_to_store, write_rows
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.resources import memory_budget
from streamhash.runtime.scheduler import Threads
from streamhash.storage import log
from streamhash.storage.groups import new_stamp
from streamhash.storage.manifest import Manifest

_MOST_KEY_LENGTH = 8192


def _is_repeat(manifest: Manifest, keys: list[str], kind: str, size: int) -> bool:
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"key must be a string, not {type(key).__name__}.")
        if not 0 < len(key) <= _MOST_KEY_LENGTH:
            raise ValueError(f"key must have 1 to {_MOST_KEY_LENGTH} characters, but has {len(key)}.")
        if (earlier := manifest.keys.get(key)) and earlier != [kind, size]:
            raise ValueError(
                f"The key {key!r} was used to {earlier[0]} {earlier[1]} rows, and is now given to {kind} {size}. "
                "Give each change its own key."
            )
    return any(key in manifest.keys for key in keys)


def _counted(manifest: Manifest, keys: list[str], kind: str, size: int) -> Manifest:
    return replace(manifest, keys=manifest.keys | {key: [kind, size] for key in keys}, changes=manifest.changes + 1)


def add(
    store: Store,
    source: Snapshot,
    columns: dict[str, Column],
    encode: Encode | None,
    ids: Any,
    keys: list[str],
    replacing: bool,
) -> int:
    """`source` is the commit that `encode` belongs to. Rows that come from several files have a key for each."""
    if replacing and ids is None:
        raise ValueError("replace=True needs the ids of the rows to replace.")
    columns, kind = with_ids(columns, ids)
    files, start = store.files, store.begin(source)
    manifest = replace(start.manifest, id_kind=kind)
    with rows_to_store(columns, manifest) as rows, progress.progress("Adding rows", 1):
        if _is_repeat(manifest, keys, "add", rows.n) or not rows.n:
            store.move_to(start)
            return 0
        require_kind(start.manifest.id_kind, kind, files.location)
        with log.writing(files, manifest) as stamp:
            new = write_rows(rows, encode, files, stamp, manifest)
            plan = compaction.tail_plan(manifest.segments, most_rows(manifest, memory_budget()))
            merges = compaction.merge(Threads() if files.in_memory else rows.scheduler, start, files, stamp, plan)
            unpublished = Snapshot(files, manifest, start.owner)
            older = removal.Removal(files, stamp, partial(removal.id_sets, unpublished, new))
            if replacing:
                new = removal.keep_last(unpublished, stamp, new)

    def change(base: Snapshot) -> Manifest | None:
        if _is_repeat(base.manifest, keys, "add", rows.n):
            return None
        require_kind(base.manifest.id_kind, kind, files.location)
        kept = compaction.apply_merges(files, stamp, base.manifest.segments, merges)
        if replacing:
            kept = older.apply(unpublished, kept)
        return _counted(replace(base.manifest, segments=tuple(kept), id_kind=kind).appended(new), keys, "add", rows.n)

    return rows.n if store.commit(start, change)[1] else 0


def delete(store: Store, ids: Any, keys: list[str]) -> int:
    start = store.begin()
    given = known_ids(ids, start.manifest.id_kind)
    wanted = IdSet(given)
    doomed = removal.Removal(store.files, new_stamp(start.manifest.fence), lambda: [wanted])

    def change(base: Snapshot) -> Manifest | None:
        if _is_repeat(base.manifest, keys, "delete", given.size):
            return None
        kept = tuple(doomed.apply(base, base.manifest.segments))
        if kept == base.manifest.segments and not keys:
            return None
        return _counted(replace(base.manifest, segments=kept), keys, "delete", given.size)

    before, after = store.commit(start, change)
    return before.size - after.size if after else 0


def note(store: Store, keys: dict[str, list[Any]]) -> None:
    """Record keys that come with no rows."""
    store.commit(store.begin(), lambda base: replace(base.manifest, keys=base.manifest.keys | keys))
