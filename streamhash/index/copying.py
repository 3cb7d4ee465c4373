"""Save an opened commit somewhere else."""

from dataclasses import replace
from typing import Any

from streamhash.errors import ConflictError
from streamhash.index.store import Store
from streamhash.runtime import progress
from streamhash.storage.generation import NewGeneration
from streamhash.storage.groups import Group, read_group, write_group


def copy_store(store: Store, target: NewGeneration, model: dict[str, Any] | None) -> Store:
    """Publish the store's rows and keys as a new generation, with `model` as its description."""
    snapshot = store.snapshot
    manifest, replaced = snapshot.manifest, target.replaced
    ours = replaced and (replaced.generation == manifest.generation or target.files.location == store.files.location)
    if replaced and ours and (replaced.generation, replaced.changes) != (manifest.generation, manifest.changes):
        raise ConflictError(f"{target.files.location} has changed since it was opened. Refresh before saving over it.")
    with target.writing() as stamp, progress.progress("Saving", len(manifest.groups())):

        def copy(group: Group | None) -> Any:
            if group is None:
                return None
            progress.advance(1)
            return write_group(target.files, group.path.split("/")[0], stamp, read_group(snapshot.files, group))

        segments = tuple(old._replace(group=copy(old.group), deleted=copy(old.deleted)) for old in manifest.segments)
        weights = copy(manifest.weights)
    return Store(target.files, target.publish(replace(manifest, model=model, weights=weights, segments=segments)))
