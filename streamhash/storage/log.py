"""The numbered commits of a store. Each is written last, with create-if-absent, so one writer wins it."""

import logging
import random
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import replace

from streamhash.errors import ConflictError, StoreError
from streamhash.storage.codec import decode, encode
from streamhash.storage.files import Files, not_exclusive
from streamhash.storage.groups import GROUP_METADATA, checksum, now, read_required, stamp_of, verify_file
from streamhash.storage.manifest import Manifest

logger = logging.getLogger(__name__)

CELLS = "cells"  # a folder that is made only when it is needed
_FIXED_FOLDERS = ("segments", "deletions", "weights")
FOLDERS = (*_FIXED_FOLDERS, CELLS)
_ROOT = b'{"zarr_format": 3, "node_type": "group", "attributes": {"streamhash": "store"}}'
_METADATA = {"zarr.json": _ROOT} | {f"{folder}/zarr.json": GROUP_METADATA for folder in _FIXED_FOLDERS}
_METADATA_WITH_CELLS = _METADATA | {f"{CELLS}/zarr.json": GROUP_METADATA}
_COMMIT_NAME = re.compile(r"(\d{12})\.json")


def commit_path(number: int) -> str:
    """Return the file of a commit."""
    return f"commits/{number:012d}.json"


def commit_numbers(files: Files, start: int = 0) -> list[int]:
    """List the numbers of the commits from `start` on."""
    names = files.names("commits", after=f"{start:012d}")
    return [int(match[1]) for name in names if (match := _COMMIT_NAME.fullmatch(name))]


def read_commit(files: Files, number: int) -> Manifest | None:
    """Return a commit's manifest, or None if it has been vacuumed."""
    path = commit_path(number)
    manifest = decode(read_required(files, path).tobytes(), files.name_of(path))
    if manifest and manifest.number != number:
        raise StoreError(f"{files.name_of(path)} is damaged: it holds commit {manifest.number}.")
    return manifest


def latest(files: Files, known: int = 0) -> Manifest | None:
    """Return the newest commit, or None if there is none. `known` is the number of one that has been seen."""
    while numbers := commit_numbers(files, known):
        if manifest := read_commit(files, numbers[-1]):
            return manifest
        known = numbers[-1] + 1  # vacuumed since the listing, so there must be a later one
    if known:
        raise StoreError(f"{files.name_of(commit_path(known))} is missing: the store was removed or is damaged.")
    return None


def require_latest(files: Files) -> Manifest:
    """Return the newest commit, or raise FileNotFoundError."""
    manifest = latest(files)
    if manifest is None:
        raise FileNotFoundError(f"There is no store at {files.location}: it has no commit.")
    return manifest


def is_store(files: Files) -> bool:
    """Say whether a Zarr hierarchy is one of ours, with or without a commit."""
    return bool(commit_numbers(files)) or (
        "zarr.json" in files.names("") and files.read("zarr.json").tobytes() == _ROOT
    )


def lay_out(files: Files, with_cells: bool = False) -> None:
    """Write the store's fixed metadata, the root's first since it marks the folder as ours."""
    for path, content in (_METADATA_WITH_CELLS if with_cells else _METADATA).items():
        if not files.create(path, content) and files.read(path).tobytes() != content:
            files.replace(path, content)


def require_exclusive_create(files: Files) -> None:
    """Refuse a service that would let two writers take one commit. The probe rewrites a file unchanged."""
    if not files.exclusive and files.create("zarr.json", _ROOT) and files.create("zarr.json", _ROOT):
        raise not_exclusive(files)
    files.exclusive = True


def verify_layout(files: Files, manifest: Manifest) -> None:
    """Check the store's fixed metadata, and the file of one commit."""
    for path, content in (_METADATA_WITH_CELLS if manifest.cells else _METADATA).items():
        verify_file(files, path, checksum(content))
    read_commit(files, manifest.number)


def commit(
    files: Files, base: Manifest | None, change: Callable[[Manifest | None], Manifest | None]
) -> tuple[Manifest | None, Manifest | None]:
    """Publish what `change` makes of the newest commit, asking it again after each lost race.

    Returns that commit and the new one, which is None if `change` found nothing to do.
    """
    attempt = 0
    while True:
        base = latest(files, base.number if base else 0)
        new = change(base)
        if new is None:
            return base, None
        if base:
            if any(stamp_of(path) < base.fence for path in new.paths() - base.paths()):
                raise outlived(files)
            new = replace(new, fence=max(new.fence, base.fence))
        new = replace(new, number=base.number + 1 if base else 1, time=now(), uuid=uuid.uuid4().hex)
        if _create(files, commit_path(new.number), encode(new)):
            return base, new
        attempt += 1
        logger.info("Another writer took commit %d of %s. Trying again.", new.number, files.location)
        time.sleep(random.uniform(0, 0.002 * min(attempt, 50)))


def outlived(files: Files) -> ConflictError:
    """Return the error for a change that began before a vacuum's fence."""
    return ConflictError(
        f"A vacuum of {files.location} outlived this change and may have removed its files. "
        "Nothing was published. Run the change again."
    )


def _create(files: Files, path: str, content: bytes) -> bool:
    """Create a file, and say whether it is ours. A request that was retried can collide with its own success."""
    return files.create(path, content) or _holds(files, path, content)


def _holds(files: Files, path: str, content: bytes) -> bool:
    try:
        found = files.read(path).tobytes()
    except FileNotFoundError:  # the rival's request was still under way, and has failed
        return False
    if decode(found, files.name_of(path)) is None and not files.in_memory:
        raise outlived(files)
    return found == content
