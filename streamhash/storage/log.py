"""The numbered commits of a store. Each is written last, with create-if-absent, so one writer wins it.

Vacuum removes the files that no recent commit needs. A group's name holds the time at which its change began. Vacuum
first commits a fence, and removes only unreferenced groups from before it. A writer cannot commit a group from before
the fence, so it fails rather than publish missing files, whatever the clocks say.
"""

import logging
import random
import re
import time
import uuid
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from dask.utils import parse_timedelta

from streamhash.errors import ConflictError, StoreError
from streamhash.storage.files import Files, not_exclusive
from streamhash.storage.groups import GROUP_METADATA, GroupWriter, checksum, now, read_required, stamp_of, verify_file
from streamhash.storage.manifest import VACUUMED, Manifest, seal, unseal

logger = logging.getLogger(__name__)

Age = str | float | timedelta

CELLS, IDS, KEYS = "cells", "ids", "keys"  # folders that are made only when they are needed
_FIXED_FOLDERS = ("segments", "deletions", "weights")
FOLDERS = (*_FIXED_FOLDERS, CELLS, IDS, KEYS)
_ROOT = b'{"zarr_format": 3, "node_type": "group", "attributes": {"streamhash": "store"}}'
_METADATA = {"zarr.json": _ROOT} | {f"{folder}/zarr.json": GROUP_METADATA for folder in _FIXED_FOLDERS}
# Beside the newest commit lies an empty file with its number, so that its loss shows as damage.
_COMMIT_NAME = re.compile(r"(\d{12})\.(json|done)")
_AMBIGUOUS_MONTHS = re.compile(r"[\d.\s]*M")


def commit_path(number: int) -> str:
    return f"commits/{number:012d}.json"


def commit_numbers(files: Files, start: int = 0) -> list[int]:
    """List the numbers of the commits from `start` on."""
    names = files.names("commits", after=f"{start:012d}")
    return list(dict.fromkeys(int(match[1]) for name in names if (match := _COMMIT_NAME.fullmatch(name))))


def read_commit(files: Files, number: int) -> Manifest | None:
    """Return a commit's manifest, or None if it has been vacuumed."""
    path = commit_path(number)
    manifest = unseal(read_required(files, path).tobytes(), files.name_of(path))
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


def require_latest(files: Files, known: int = 0) -> Manifest:
    """Return the newest commit, or raise FileNotFoundError."""
    if manifest := latest(files, known):
        return manifest
    raise FileNotFoundError(f"There is no store at {files.location}: it has no commit.")


def is_store(files: Files) -> bool:
    """Say whether a Zarr hierarchy is one of ours, with or without a commit."""
    has_commits = bool(commit_numbers(files))
    return has_commits or ("zarr.json" in files.names("") and files.read("zarr.json").tobytes() == _ROOT)


def lay_out(files: Files) -> None:
    """Write the store's fixed metadata, the root's first since it marks the folder as ours."""
    for path, content in _METADATA.items():
        _put(files, path, content)


def lay_out_folder(files: Files, folder: str) -> None:
    """Write the metadata of a folder that not every store has."""
    if not files.in_memory:
        _put(files, f"{folder}/zarr.json", GROUP_METADATA)


def _put(files: Files, path: str, content: bytes) -> None:
    if not files.create(path, content) and files.read(path).tobytes() != content:
        files.replace(path, content)


def require_exclusive_create(files: Files) -> None:
    """Refuse a service that would let two writers take one commit. The probe rewrites a file unchanged."""
    if not files.exclusive and files.create("zarr.json", _ROOT) and files.create("zarr.json", _ROOT):
        raise not_exclusive(files)
    files.exclusive = True


def verify_layout(files: Files, manifest: Manifest) -> None:
    """Check the store's fixed metadata, and the file of one commit."""
    in_use = {f"{path.partition('/')[0]}/zarr.json": GROUP_METADATA for path in manifest.paths()}
    for path, content in (_METADATA | in_use).items():
        verify_file(files, path, checksum(content))
    read_commit(files, manifest.number)


def commit(
    files: Files, known: int, change: Callable[[Manifest | None], Manifest | None], spared: Set[str] = frozenset()
) -> tuple[Manifest | None, Manifest | None]:
    """Publish what `change` makes of the newest commit, asking it again after each lost race.

    Returns that commit and the new one, which is None if `change` found nothing to do. `known` is as for `latest`.
    `spared` are old groups that the caller knows no vacuum to have removed.
    """
    attempt = 0
    while True:
        base = latest(files, known)
        new = change(base)
        if new is None:
            return base, None
        if base and any(stamp_of(path) < base.fence for path in new.paths() - base.paths() - spared):
            raise outlived(files)
        new = successor(base, new)
        if _create(files, commit_path(new.number), seal(new)):
            with suppress(OSError):  # the commit has been made, whatever happens here
                files.write({f"commits/{new.number:012d}.done": []})
                files.delete(f"commits/{new.number - 1:012d}.done")
            return base, new
        attempt, known = attempt + 1, new.number  # so each try starts from a later commit, or fails
        logger.info("Another writer took commit %d of %s. Trying again.", new.number, files.location)
        time.sleep(random.uniform(0, 0.002 * min(attempt, 50)))


def successor(base: Manifest | None, new: Manifest) -> Manifest:
    """Make a manifest the commit after `base`."""
    number, fence, earlier = (base.number, base.fence, base.time) if base else (0, 0, 0)
    new = replace(new.in_newest_format(), uuid=uuid.uuid4().hex)
    return replace(new, number=number + 1, fence=max(new.fence, fence), time=max(now(), earlier))


def discard(files: Files, writers: Iterable[GroupWriter]) -> None:
    """Remove all groups that some writers wrote, which no commit may list."""
    stamps = tuple(writer.stamp for writer in writers)
    with suppress(OSError):  # whatever stays is left to vacuum
        for folder in FOLDERS:
            for name in files.names(folder):
                if name.startswith(stamps):
                    files.remove(f"{folder}/{name}")


def outlived(files: Files) -> ConflictError:
    """Return the error for a change that began before a vacuum's fence."""
    problem = f"A vacuum of {files.location} outlived this change and may have removed its files."
    return ConflictError(f"{problem} Nothing was published. Run the change again.")


def _create(files: Files, path: str, content: bytes) -> bool:
    """Create a file, and say whether it is ours. A request that was retried can collide with its own success."""
    if files.create(path, content):
        return True
    found = read_required(files, path).tobytes()
    if unseal(found, files.name_of(path)) is None:
        raise outlived(files)
    return found == content


def microseconds(age: Age) -> int:
    """Parse a duration such as "7d". A number counts seconds."""
    if isinstance(age, str) and _AMBIGUOUS_MONTHS.fullmatch(age.strip()):
        raise ValueError(f"older_than is {age!r}, which could mean months or minutes. Write it as '90d' or '3m'.")
    with suppress(ValueError, KeyError, IndexError, TypeError, AttributeError, OverflowError):
        if (seconds := parse_timedelta(age)) >= 0:
            return int(seconds * 1e6)
    raise ValueError(f"older_than must be a duration such as '7d', '12h' or '0s', but is {age!r}.")


def _recent(files: Files, newest: Manifest, cutoff: int) -> tuple[set[str], int]:
    """Return the groups of every commit that has been current since the cutoff, and the first such commit."""
    needed, oldest = newest.paths(), newest
    present = set(commit_numbers(files))
    while oldest.time >= cutoff and oldest.number - 1 in present and (earlier := read_commit(files, oldest.number - 1)):
        needed |= earlier.paths()
        oldest = earlier
    return needed, oldest.number


def vacuum(files: Files, age: int) -> int:
    """Spare what was needed in the last `age` microseconds. Returns the bytes freed."""
    require_exclusive_create(files)
    cutoff = now() - age
    old = set()  # the groups whose change began before the cutoff
    for folder in FOLDERS:
        for name in files.names(folder):
            with suppress(ValueError):  # it is not ours
                if stamp_of(name) < cutoff:
                    old.add(f"{folder}/{name}")
    newest = require_latest(files)
    needed, first_kept = _recent(files, newest, cutoff)
    if old - needed:
        _, fenced = commit(files, newest.number, lambda base: base and replace(base, fence=cutoff, operation="vacuum"))
        assert fenced
        needed, first_kept = _recent(files, fenced, cutoff)
    expired = []
    for number in reversed([number for number in commit_numbers(files) if number < first_kept]):
        content = files.read(commit_path(number)).tobytes()
        if content == VACUUMED:
            break
        expired.append((number, len(content) - len(VACUUMED)))
    for number, _ in reversed(expired):  # oldest first, so that a rerun after a crash finds the rest
        files.replace(commit_path(number), VACUUMED)
    unfinished = files.remove_unfinished("commits", cutoff / 1e6)  # they may name ids that have been erased since
    return unfinished + sum(size for _, size in expired) + sum(files.remove(path) for path in sorted(old - needed))
