"""The one way to change a store: check the place, write groups, and then commit."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple, Self

from streamhash.errors import ConflictError
from streamhash.settings import option
from streamhash.storage import log
from streamhash.storage.files import Files
from streamhash.storage.groups import GroupWriter, new_stamp
from streamhash.storage.manifest import DATASET, Manifest

# Makes the next manifest from the newest, or returns None if there is nothing to do.
Change = Callable[[Manifest], Manifest | None]


class Outcome(NamedTuple):
    """The manifest that a change was applied to, and the one that the store has after it."""

    before: Manifest
    after: Manifest

    @property
    def committed(self) -> bool:
        """Whether the change had anything to do."""
        return self.after is not self.before


class _Replacement(NamedTuple):
    overwrite: bool
    for_data: bool


class Transaction:
    """A change to a store. Begin it before the work starts, so that a place that will not do is refused at once.

    Groups are written inside `writing`, and readers see them only after `commit`. A transaction can then go on
    from its own commit.

    Attributes
    ----------
    files
        The store's files.
    base
        The newest commit that the transaction knows, or None if the store has none yet.
    """

    def __init__(self, files: Files, base: Manifest | None, replacement: _Replacement | None) -> None:
        self.files, self.base, self._replacement = files, base, replacement

    @classmethod
    def updating(cls, files: Files, base: Manifest) -> Self:
        """Begin a change to the generation that `base` belongs to."""
        log.require_exclusive_create(files)
        return cls(files, base, None)

    @classmethod
    def replacing(cls, files: Files, overwrite: bool, for_data: bool = False) -> Self:
        """Begin a new generation: a new store, or with `overwrite` all new content for one. It may be a data set's."""
        replacement = _Replacement(overwrite, for_data)
        base = _replaceable(files, replacement)
        files.require_writable()
        return cls(files, base, replacement)

    def new_writer(self) -> GroupWriter:
        """Return a writer of groups. Whoever does not commit those should `discard` them."""
        newest = self.base
        if self._replacement:
            log.lay_out(self.files)
            log.require_exclusive_create(self.files)
            newest = log.latest(self.files)
        return GroupWriter(self.files, new_stamp(newest.fence if newest else 0))

    def discard(self, *writers: GroupWriter) -> None:
        """Remove the groups that some writers wrote."""
        with suppress(OSError):  # whatever stays is left to vacuum
            for folder in log.FOLDERS:
                for name in self.files.names(folder):
                    if name.startswith(tuple(writer.stamp for writer in writers)):
                        self.files.remove(f"{folder}/{name}")

    @contextmanager
    def writing(self) -> Iterator[GroupWriter]:
        """Give a writer of groups. If the block fails, the groups that it wrote are removed."""
        writer = self.new_writer()
        try:
            yield writer
        except BaseException:
            self.discard(writer)
            raise

    def commit(self, change: Change) -> Outcome:
        """Publish what `change` makes of the newest commit, or of an empty manifest for a new generation.

        The change is asked again after each lost race. Call this after `writing`, not inside it: if the commit's
        fate is unknown, its groups must stay.
        """
        empty = Manifest(generation=uuid.uuid4().hex)

        def checked_change(newest: Manifest | None) -> Manifest | None:
            if self._replacement is None:
                assert self.base
                return change(require_generation(self.files, newest, self.base))
            self._require_same_rows(newest, self._replacement)
            new = change(empty)
            return new and replace(new, generation=empty.generation, changes=0, fence=0)

        newest, new = log.commit(self.files, self.base, checked_change)
        before = empty if self._replacement or newest is None else newest
        if new is not None:
            self.base, self._replacement = new, None
        return Outcome(before, new or before)

    def _require_same_rows(self, newest: Manifest | None, replacement: _Replacement) -> None:
        """Refuse a new generation that would discard a change that was made while it was being prepared."""
        if rows_version(newest) != rows_version(self.base):
            _replaceable(self.files, replacement)
            raise ConflictError(
                f"Rows were added to or deleted from {self.files.location} while it was being replaced, so "
                "it is left as it is. Run the job again, on data that includes those changes."
            )


def rows_version(manifest: Manifest | None) -> tuple[str, int] | None:
    """Return something that differs between two commits if they may have different rows."""
    return (manifest.generation, manifest.changes) if manifest else None


def require_generation(files: Files, newest: Manifest | None, opened: Manifest) -> Manifest:
    """Return the newest manifest, unless the store has been replaced since the other was opened."""
    if newest is None or newest.generation != opened.generation:
        raise ConflictError(
            f"{files.location} has been replaced since it was opened, so nothing was changed. "
            "Refresh, and make the change again."
        )
    return newest


def _replaceable(files: Files, replacement: _Replacement) -> Manifest | None:
    """Make sure that a new generation may be written here. Returns the commit that it would replace."""
    if not files.names(""):
        return None
    current = log.latest(files)
    if current is None:
        if not log.is_store(files):
            raise FileExistsError(f"{files.location} exists and is not a store, so it is left alone. Use another path.")
        return None
    if not replacement.overwrite:
        raise FileExistsError(
            f"{files.location} already holds a store. Pass {option('overwrite', True)} to replace it."
        )
    if (current.kind == DATASET) != replacement.for_data:
        model = "a model or an index"
        held, wanted = (model, "data") if replacement.for_data else ("ingested data", model)
        raise FileExistsError(f"{files.location} holds {held}, which {wanted} never replaces. Use another path.")
    return current
