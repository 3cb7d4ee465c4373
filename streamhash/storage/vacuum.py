"""Remove the files that no recent commit needs.

A group's name holds the time at which its change began. Vacuum first commits a fence, and removes only
unreferenced groups from before it. A writer cannot commit a group from before the fence, so it fails rather
than publish missing files, whatever the clocks say.
"""

from dataclasses import replace
from datetime import timedelta

from dask.utils import parse_timedelta

from streamhash.storage import log
from streamhash.storage.codec import VACUUMED
from streamhash.storage.files import Files
from streamhash.storage.groups import now, stamp_of
from streamhash.storage.manifest import Manifest

Age = str | float | timedelta


def microseconds(age: Age) -> int:
    """Parse a duration such as "7d". A number counts seconds."""
    try:
        seconds = parse_timedelta(age)
        if seconds >= 0:
            return int(seconds * 1e6)
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, OverflowError):
        pass
    raise ValueError(f"older_than must be a duration such as '7d', '12h' or '0s', but is {age!r}.")


def _groups_before(files: Files, cutoff: int) -> set[str]:
    """Return the groups on disk whose change began before the cutoff."""
    paths = set()
    for folder in log.FOLDERS:
        for name in files.names(folder):
            try:
                if stamp_of(name) < cutoff:
                    paths.add(f"{folder}/{name}")
            except ValueError:  # not ours
                continue
    return paths


def _recent(files: Files, newest: Manifest, cutoff: int) -> tuple[set[str], int]:
    """Return the groups of every commit that has been current since the cutoff, and the first such commit."""
    needed, oldest = newest.paths(), newest
    present = set(log.commit_numbers(files))
    while oldest.time >= cutoff and oldest.number - 1 in present:
        earlier = log.read_commit(files, oldest.number - 1)
        if earlier is None:
            break
        needed |= earlier.paths()
        oldest = earlier
    return needed, oldest.number


def vacuum(files: Files, age: int) -> int:
    """Spare what was needed in the last `age` microseconds. Returns the bytes freed."""
    log.require_exclusive_create(files)
    cutoff = now() - age
    old = _groups_before(files, cutoff)
    newest = log.require_latest(files)
    needed, first_kept = _recent(files, newest, cutoff)
    if old - needed:
        _, fenced = log.commit(files, newest, lambda base: base and replace(base, fence=cutoff))
        assert fenced
        needed, first_kept = _recent(files, fenced, cutoff)
    expired = []
    for number in reversed([number for number in log.commit_numbers(files) if number < first_kept]):
        content = files.read(log.commit_path(number)).tobytes()
        if content == VACUUMED:
            break
        expired.append((number, len(content) - len(VACUUMED)))
    for number, _ in reversed(expired):  # oldest first, so that a rerun after a crash finds the rest
        files.replace(log.commit_path(number), VACUUMED)
    unfinished = files.remove_unfinished("commits", cutoff / 1e6)  # they may name ids that have been erased since
    return unfinished + sum(size for _, size in expired) + sum(files.remove(path) for path in sorted(old - needed))
