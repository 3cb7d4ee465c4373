"""An opened store: the commit that it reads, and how it begins and commits a change."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from streamhash.errors import ConflictError, StoreError
from streamhash.index.snapshot import CacheOwner, Snapshot
from streamhash.storage import log
from streamhash.storage.codec import encode
from streamhash.storage.files import Files, MemoryFiles
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.manifest import Manifest


class Store:
    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files = files
        self.snapshot = Snapshot(files.pin(manifest.paths(), ()), manifest, CacheOwner())
        self._moving = threading.Lock()
        self._committing = threading.RLock()  # in memory a commit frees dead files at once, so none may overlap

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
            commit = {log.commit_path(manifest.number): encode(manifest)}
            return Store, (MemoryFiles(files.contents | commit), manifest)
        return Store.open, (*files.address(), manifest.number, manifest.uuid)

    def newest(self) -> Snapshot:
        """The newest commit, which `move_to` makes this store's."""
        if self.files.in_memory:
            return self.snapshot
        manifest = log.latest(self.files, self.snapshot.manifest.number)
        assert manifest
        return self._view(manifest)

    def _view(self, manifest: Manifest, dead: Iterable[str] = ()) -> Snapshot:
        if manifest.uuid == self.snapshot.manifest.uuid:
            return self.snapshot
        return self.snapshot.followed_by(self.files.pin(manifest.paths(), dead), manifest)

    def move_to(self, snapshot: Snapshot) -> None:
        with self._moving:
            if snapshot.manifest.number >= self.snapshot.manifest.number:
                self.snapshot = snapshot

    def begin(self, source: Snapshot | None = None) -> Snapshot:
        """The commit that a change starts from. It must be of the generation of `source`, or of the opened one."""
        source, start = source or self.snapshot, self.newest()
        self._require_generation(start.manifest, source)
        log.require_exclusive_create(self.files)
        return start

    def _require_generation(self, manifest: Manifest | None, source: Snapshot) -> Manifest:
        if manifest is None or manifest.generation != source.manifest.generation:
            raise ConflictError(
                f"{self.files.location} has been replaced since it was opened, so nothing was changed. "
                "Refresh, and make the change again."
            )
        return manifest

    def commit(
        self, start: Snapshot, change: Callable[[Snapshot], Manifest | None]
    ) -> tuple[Manifest, Manifest | None]:
        """Publish what `change` makes of the newest commit, and move on. Returns what `log.commit` does."""
        with self._committing:
            base, new = log.commit(
                self.files, start.manifest, lambda base: change(self._view(self._require_generation(base, start)))
            )
            assert base
            dead = {log.commit_path(base.number), *base.paths()} - new.paths() if new else ()
            self.move_to(self._view(new or base, dead))
        return base, new
