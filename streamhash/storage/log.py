"""The numbered commits of a store. Each is written last, with create-if-absent, so one writer wins it."""

import random
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from streamhash.errors import ConflictError, StoreError
from streamhash.storage.codec import decode, encode
from streamhash.storage.files import Files
from streamhash.storage.groups import (
    GROUP_METADATA,
    checksum,
    new_stamp,
    now,
    read_required,
    stamp_of,
    verify_file,
)
from streamhash.storage.manifest import DATASET, Manifest

FOLDERS = ("segments", "deletions", "weights")
_ROOT = b'{"zarr_format": 3, "node_type": "group", "attributes": {"streamhash": "store"}}'
_METADATA = {"zarr.json": _ROOT} | {f"{folder}/zarr.json": GROUP_METADATA for folder in FOLDERS}
_COMMIT_NAME = re.compile(r"(\d{12})\.json")


def commit_path(number: int) -> str:
    return f"commits/{number:012d}.json"


def commit_numbers(files: Files, start: int = 0) -> list[int]:
    """The numbers of the commits from `start` on."""
    names = files.names("commits", after=f"{start:012d}")
    return [int(match[1]) for name in names if (match := _COMMIT_NAME.fullmatch(name))]


def read_commit(files: Files, number: int) -> Manifest | None:
    path = commit_path(number)
    manifest = decode(read_required(files, path).tobytes(), files.name_of(path))
    if manifest and manifest.number != number:
        raise StoreError(f"{files.name_of(path)} is damaged: it holds commit {manifest.number}.")
    return manifest


def latest(files: Files, known: int = 0) -> Manifest | None:
    """The newest commit, or None if there is none. `known` is the number of one that has been seen."""
    while numbers := commit_numbers(files, known):
        if manifest := read_commit(files, numbers[-1]):
            return manifest
        known = numbers[-1] + 1  # vacuumed since the listing, so there must be a later one
    if known:
        raise StoreError(f"{files.name_of(commit_path(known))} is missing: the store was removed or is damaged.")
    return None


def require_latest(files: Files) -> Manifest:
    manifest = latest(files)
    if manifest is None:
        raise FileNotFoundError(f"There is no store at {files.location}: it has no commit.")
    return manifest


def is_store(files: Files) -> bool:
    """Whether a Zarr hierarchy is one of ours, with or without a commit."""
    return bool(commit_numbers(files)) or (
        "zarr.json" in files.names("") and files.read("zarr.json").tobytes() == _ROOT
    )


def check_target(files: Files, overwrite: bool, for_data: bool = False) -> Manifest | None:
    """Make sure that a new generation may be written here. Returns the commit that it would replace."""
    if files.names(""):
        if current := latest(files):
            if not overwrite:
                raise FileExistsError(f"{files.location} already holds a store. Pass overwrite=True to replace it.")
            if (current.kind == DATASET) != for_data:
                held, wanted = ("a model or an index", "data") if for_data else ("ingested data", "a model or an index")
                raise FileExistsError(
                    f"{files.location} holds {held}, which {wanted} never replaces. Use another path."
                )
            return current
        if not is_store(files):
            raise FileExistsError(f"{files.location} exists and is not a store, so it is left alone. Use another path.")
    return None


def lay_out(files: Files) -> None:
    """Write the store's fixed metadata, the root's first since it marks the folder as ours."""
    for path, content in _METADATA.items():
        if not files.create(path, content) and files.read(path).tobytes() != content:
            files.replace(path, content)


def require_exclusive_create(files: Files) -> None:
    """Refuse a service that would let two writers take one commit. The probe rewrites a file unchanged."""
    if not files.exclusive and files.create("zarr.json", _ROOT) and files.create("zarr.json", _ROOT):
        raise OSError(
            f"The service behind {files.location} ignores create-if-absent (If-None-Match), so concurrent "
            "writers could lose rows. Use a service that supports conditional writes."
        )
    files.exclusive = True


@contextmanager
def writing(files: Files, base: Manifest | None) -> Iterator[str]:
    """Give a change its stamp, and remove the groups that it wrote if it fails. Commit after the block."""
    stamp = new_stamp(base.fence if base else 0)
    try:
        yield stamp
    except BaseException:
        with suppress(OSError):  # whatever stays is left to vacuum
            for folder in FOLDERS:
                for name in files.names(folder):
                    if name.startswith(stamp):
                        files.remove(f"{folder}/{name}")
        raise


def verify_layout(files: Files, manifest: Manifest) -> None:
    for path, content in _METADATA.items():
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
        time.sleep(random.uniform(0, 0.002 * min(attempt, 50)))


def outlived(files: Files) -> ConflictError:
    return ConflictError(
        f"A vacuum of {files.location} outlived this change and may have removed its files. "
        "Nothing was published. Run the change again."
    )


def _create(files: Files, path: str, content: bytes) -> bool:
    """Whether the file is ours. A request that was retried can collide with its own success."""
    return files.create(path, content) or _holds(files, path, content)


def _holds(files: Files, path: str, content: bytes) -> bool:
    try:
        found = files.read(path).tobytes()
    except FileNotFoundError:  # the rival's request was still under way, and has failed
        return False
    if decode(found, files.name_of(path)) is None and not files.in_memory:
        raise outlived(files)
    return found == content
