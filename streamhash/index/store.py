"""An opened store: the commit that it reads, and the changes that it can make."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from streamhash.chunks import progress
from streamhash.chunks.blocks import Column
from streamhash.chunks.resources import in_threads, memory_budget
from streamhash.chunks.scheduler import Threads, current_scheduler
from streamhash.errors import ConflictError, StoreError
from streamhash.index import compaction, removal
from streamhash.index.ids import DEFAULT, IdSet, id_column, known_ids, require_kind
from streamhash.index.queries import Encode
from streamhash.index.segments import most_rows
from streamhash.index.snapshot import CacheOwner, Snapshot
from streamhash.index.writing import rows_to_store, write_merged, write_rows
from streamhash.storage import log
from streamhash.storage.files import Files, MemoryFiles
from streamhash.storage.generation import NewGeneration
from streamhash.storage.groups import Group, new_stamp, read_group, verify_group, write_group
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.manifest import Manifest, Segment, seal
from streamhash.storage.vacuum import Age, microseconds, vacuum

_MOST_KEY_LENGTH = 8192


def with_ids(columns: dict[str, Column], ids: Any) -> tuple[dict[str, Column], str]:
    """The columns with their ids, if there are any, and the kind of ids."""
    if ids is None:
        return columns, DEFAULT
    column, kind = id_column(ids)
    return columns | {"ids": column}, kind


def appended(manifest: Manifest, kept: Sequence[Segment], new: Sequence[Segment]) -> Manifest:
    """The manifest with new segments, which get their serial numbers here, after those kept."""
    segments, serial = list(kept), manifest.next_serial
    for segment in new:
        segments.append(segment._replace(first=serial))
        serial += segment.size
    return replace(manifest, segments=tuple(segments), next_serial=serial)


class Store:
    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files = files
        self.snapshot = Snapshot(files.pin(manifest.paths(), ()), manifest, CacheOwner())
        self._lock = threading.Lock()
        self._checked = False

    @classmethod
    def open(cls, location: Location, options: Options = None, number: int | None = None, uuid: str = "") -> "Store":
        """Open the newest commit, or the one with a given number and UUID."""
        if location is None:
            raise TypeError("Expected the path or URL of a store, not None.")
        files = open_files(location, options)
        manifest = log.require_latest(files) if number is None else log.read_commit(files, number)
        if manifest is None or uuid not in ("", manifest.uuid):
            raise StoreError(
                f"Commit {number} of {files.location} has been vacuumed or replaced. Load the store afresh."
            )
        return cls(files, manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        manifest, files = self.snapshot.manifest, self.snapshot.files
        if isinstance(files, MemoryFiles):
            commit = {log.commit_path(manifest.number): seal(vars(manifest))}
            return Store, (MemoryFiles(files.contents | commit), manifest)
        return Store.open, (*files.address(), manifest.number, manifest.uuid)

    def newest(self) -> Snapshot:
        """The newest commit, which `move_to` makes this store's."""
        if self.files.in_memory:
            return self.snapshot
        manifest = log.latest(self.files, self.snapshot.manifest.number)
        assert manifest
        return self._view(manifest)

    def _view(self, manifest: Manifest, dropped: Manifest | None = None) -> Snapshot:
        if manifest.uuid == self.snapshot.manifest.uuid:
            return self.snapshot
        paths = manifest.paths()
        return self.snapshot.followed_by(self.files.pin(paths, dropped.paths() - paths if dropped else ()), manifest)

    def move_to(self, snapshot: Snapshot) -> None:
        with self._lock:
            if snapshot.manifest.number >= self.snapshot.manifest.number:
                self.snapshot = snapshot

    def _begin(self, generation: str) -> Snapshot:
        base = self.newest()
        self._require_generation(base.manifest, generation)
        if not self._checked:
            log.require_exclusive_create(self.files)
            self._checked = True
        return base

    def _require_generation(self, manifest: Manifest | None, generation: str) -> None:
        if manifest is None or manifest.generation != generation:
            raise ConflictError(
                f"{self.files.location} has been replaced since it was opened, so nothing was changed. "
                "Refresh, and make the change again."
            )

    def _commit(
        self, start: Snapshot, change: Callable[[Snapshot], Manifest | None]
    ) -> tuple[Manifest, Manifest | None]:
        def checked(base: Manifest | None) -> Manifest | None:
            self._require_generation(base, start.manifest.generation)
            assert base
            return change(self._view(base))

        # In memory a commit frees dead files at once, so nobody may be half way through another.
        with self._lock if self.files.in_memory else threading.Lock():
            base, new = log.commit(self.files, start.manifest, checked)
            assert base
            result = self._view(new or base, base)
            if self.files.in_memory:
                self.snapshot = result
                self.files.remove(log.commit_path(result.manifest.number - 1))
        self.move_to(result)
        return base, new

    def _is_repeat(self, manifest: Manifest, key: str | None, kind: str, size: int) -> bool:
        if key is None:
            return False
        if not isinstance(key, str):
            raise TypeError(f"key must be a string, not {type(key).__name__}.")
        if not 0 < len(key) <= _MOST_KEY_LENGTH:
            raise ValueError(f"key must have 1 to {_MOST_KEY_LENGTH} characters, but has {len(key)}.")
        earlier = manifest.keys.get(key)
        if earlier and earlier != [kind, size]:
            raise ValueError(
                f"The key {key!r} was used to {earlier[0]} {earlier[1]} rows, and is now given to {kind} {size}. "
                "Give each change its own key."
            )
        return earlier is not None

    def add(
        self,
        source: Snapshot,
        columns: dict[str, Column],
        encode: Encode | None,
        ids: Any,
        key: str | None,
        replacing: bool,
    ) -> int:
        """Add rows. `source` is the commit that `encode` belongs to."""
        if replacing and ids is None:
            raise ValueError("replace=True needs the ids of the rows to replace.")
        columns, kind = with_ids(columns, ids)
        start = self._begin(source.manifest.generation)
        manifest = replace(start.manifest, id_kind=kind)
        with rows_to_store(columns, manifest) as rows, progress.progress("Adding rows", 1):
            if self._is_repeat(manifest, key, "add", rows.n) or not rows.n:
                self.move_to(start)
                return 0
            require_kind(start.manifest.id_kind, kind, self.files.location)
            with log.writing(self.files, manifest) as stamp:
                new = write_rows(rows, encode, self.files, stamp, manifest)
                plan = compaction.tail_plan(manifest.segments, most_rows(manifest, memory_budget()))
                merges = self._merge(Threads() if self.files.in_memory else rows.scheduler, start, stamp, plan)
                unpublished = Snapshot(self.files, manifest, start.owner)
                older = removal.Removal(self.files, stamp, partial(removal.id_sets, unpublished, new))
                if replacing:
                    new = removal.keep_last(unpublished, stamp, new)

        def change(base: Snapshot) -> Manifest | None:
            if self._is_repeat(base.manifest, key, "add", rows.n):
                return None
            require_kind(base.manifest.id_kind, kind, self.files.location)
            kept = compaction.apply_merges(self.files, stamp, base.manifest.segments, merges)
            if replacing:
                kept = older.apply(unpublished, kept)
            return _counted(replace(appended(base.manifest, kept, new), id_kind=kind), key, "add", rows.n)

        return rows.n if self._commit(start, change)[1] else 0

    def delete(self, ids: Any, key: str | None) -> int:
        start = self._begin(self.snapshot.manifest.generation)
        given = known_ids(ids, start.manifest.id_kind)
        wanted = IdSet(given)
        doomed = removal.Removal(self.files, new_stamp(start.manifest.fence), lambda: [wanted])

        def change(base: Snapshot) -> Manifest | None:
            if self._is_repeat(base.manifest, key, "delete", given.size):
                return None
            kept = tuple(doomed.apply(base, base.manifest.segments))
            if kept == base.manifest.segments and key is None:
                return None
            return _counted(replace(base.manifest, segments=kept), key, "delete", given.size)

        before, after = self._commit(start, change)
        return before.size - after.size if after else 0

    def _merge(
        self, scheduler: Threads, start: Snapshot, stamp: str, plan: list[compaction.Run]
    ) -> list[tuple[compaction.Run, Segment]]:
        return list(
            zip(
                plan,
                write_merged(scheduler, start.files, self.files, stamp, start.manifest, plan),
                strict=True,
            )
        )

    def note(self, keys: dict[str, list[Any]]) -> None:
        """Record keys that come with no rows."""
        start = self._begin(self.snapshot.manifest.generation)
        self._commit(start, lambda base: replace(base.manifest, keys=base.manifest.keys | keys))

    def compact(self) -> None:
        start = self._begin(self.snapshot.manifest.generation)
        with (
            closing(current_scheduler(self.files.in_memory)) as scheduler,
            log.writing(self.files, start.manifest) as stamp,
            progress.progress("Compacting", 1),
        ):
            most = most_rows(start.manifest, min(memory_budget(), scheduler.memory))
            merges = self._merge(scheduler, start, stamp, compaction.full_plan(start.manifest.segments, most))

        def change(base: Snapshot) -> Manifest | None:
            segments = tuple(compaction.apply_merges(self.files, stamp, base.manifest.segments, merges))
            return None if segments == base.manifest.segments else replace(base.manifest, segments=segments)

        self._commit(start, change)

    def vacuum(self, older_than: Age) -> int:
        age = microseconds(older_than)
        if self.files.in_memory:
            return 0
        log.require_exclusive_create(self.files)
        freed, newest = vacuum(self.files, age), self.newest()
        if newest.manifest.generation == self.snapshot.manifest.generation:
            self.move_to(newest)
        return freed

    def verify(self) -> None:
        snapshot = self.snapshot
        if not self.files.in_memory:
            log.verify_layout(self.files, snapshot.manifest)
        groups = snapshot.manifest.groups()

        def check(group: Group) -> None:
            verify_group(snapshot.files, group)
            progress.advance(1)

        with progress.progress("Verifying", len(groups)):
            in_threads(check, groups, threads=4)

    def copy(self, target: NewGeneration, model: dict[str, Any] | None) -> "Store":
        """Publish this commit's rows and keys as a new generation, with `model` as its description."""
        snapshot = self.snapshot
        manifest, replaced = snapshot.manifest, target.replaced
        ours = replaced and (replaced.generation == manifest.generation or target.files.location == self.files.location)
        if replaced and ours and (replaced.generation, replaced.changes) != (manifest.generation, manifest.changes):
            raise ConflictError(
                f"{target.files.location} has changed since it was opened. Refresh before saving over it."
            )
        with target.writing() as stamp, progress.progress("Saving", len(manifest.groups())):

            def copy(group: Group | None) -> Any:
                if group is None:
                    return None
                progress.advance(1)
                return write_group(target.files, group.path.split("/")[0], stamp, read_group(snapshot.files, group))

            segments = tuple(
                old._replace(group=copy(old.group), deleted=copy(old.deleted)) for old in manifest.segments
            )
            weights = copy(manifest.weights)
        return Store(target.files, target.publish(replace(manifest, model=model, weights=weights, segments=segments)))


def _counted(manifest: Manifest, key: str | None, kind: str, size: int) -> Manifest:
    keys = manifest.keys if key is None else manifest.keys | {key: [kind, size]}
    return replace(manifest, keys=keys, changes=manifest.changes + 1)
