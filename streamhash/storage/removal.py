"""Take rows out of a store: out of their segments and a model's sample, and into a data set's log."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from streamhash.arrays.offsets import ceil_div
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_threads
from streamhash.storage.files import Files
from streamhash.storage.groups import Group, GroupWriter, read_group
from streamhash.storage.manifest import DATASET, Manifest, Segment
from streamhash.storage.segments import Segmenting, has_column, read_deleted, read_live, read_serials, write_segment
from streamhash.storage.snapshot import NO_SUCCESSOR, Removed, Snapshot

_STRETCH = 1 << 16
_LOG_GROUP_ENTRIES = 1 << 16  # the log's last group is written again until it has this many


class Removal:
    """Removes the marked rows from whichever segments a commit has. After a lost race, it looks only at new ones.

    The marks are one bit for each serial number, in the stretches of those that have any. No id is read, so the time
    hardly depends on the size of the store.
    """

    def __init__(self, writer: GroupWriter, serials: np.ndarray | None = None) -> None:
        self._writer = writer
        self._bits: dict[int, np.ndarray] = {}
        self._seen: set[tuple[str, int]] = set()
        self._deletions: dict[tuple[str, int], Group | None] = {}  # None where no row is left
        if serials is not None:
            self.mark(serials)

    def mark(self, serials: np.ndarray) -> None:
        """Mark more rows, of which some may be gone already."""
        stretches, places = np.divmod(np.sort(serials), _STRETCH)
        numbers, starts = np.unique(stretches, return_index=True)
        for number, own in zip(numbers.tolist(), np.split(places, starts[1:]), strict=False):
            is_marked = np.zeros(_STRETCH, bool)
            is_marked[own] = True
            self._bits[number] = np.packbits(is_marked) | self._bits.get(number, 0)

    def left_of(self, snapshot: Snapshot, segments: Sequence[Segment]) -> tuple[Segment, ...]:
        """Return the segments less those rows."""
        candidates = []
        stops = [*(one.first for one in segments[1:]), snapshot.manifest.next_serial]
        for segment, stop in zip(segments, stops, strict=False):
            spanned = range(segment.first // _STRETCH, stop // _STRETCH + 1)
            if _state(segment) not in self._seen and (stretches := [one for one in spanned if one in self._bits]):
                candidates.append((segment, stretches, stop))
        largest = max((segment.group.nbytes for segment, _, _ in candidates), default=1)
        in_threads(lambda one: self._write(snapshot, *one), candidates, current_budget().tasks_at_once(largest))
        self._seen.update(map(_state, segments))
        left = []
        for segment in segments:
            if _state(segment) not in self._deletions:
                left.append(segment)
            elif deleted := self._deletions[_state(segment)]:
                left.append(segment._replace(deleted=deleted))
        return tuple(left)

    def _write(self, snapshot: Snapshot, segment: Segment, stretches: list[int], stop: int) -> None:
        marked = [one * _STRETCH + np.flatnonzero(np.unpackbits(self._bits[one]).view(bool)) for one in stretches]
        serials = np.concatenate(marked)
        offsets = serials[(serials >= segment.first) & (serials < stop)] - segment.first
        positions = snapshot.positions_among(segment, offsets) if len(offsets) else offsets
        if not len(positions := positions[positions >= 0].astype(np.int32)):
            return
        positions = np.union1d(read_deleted(self._writer.files, segment), positions)
        if len(positions) == segment.size:
            self._deletions[_state(segment)] = None
        elif len(positions) > segment.size - segment.live:
            self._deletions[_state(segment)] = self._writer.write("deletions", {"positions": positions})

    def applied_to(self, before: Snapshot, replaced: Removed | None = None) -> Manifest:
        """Return the manifest without those rows. `replaced` has the rising serials of rows with a successor."""
        writer, left = self._writer, self.left_of(before, before.manifest.segments)
        manifest = replace(before.manifest, segments=left)
        if manifest.size == before.size:
            return before.manifest
        if manifest.sample:
            manifest = replace(manifest, sample=_sample_left(before, manifest.sample, left, writer))
        if manifest.kind == DATASET:
            serials = lost_rows(writer.files, before.manifest.segments, left)
            successors = np.full(len(serials), NO_SUCCESSOR)
            if replaced:
                successors = replaced.successors[replaced.serials.searchsorted(serials)]
            manifest = replace(manifest, removals=_logged(manifest.removals, Removed(serials, successors), writer))
        return manifest


def _state(segment: Segment) -> tuple[str, int]:
    """Rows only ever leave a segment, so their number says which it has."""
    return segment.group.path, segment.live


def lost_rows(files: Files, before: Sequence[Segment], after: Sequence[Segment]) -> np.ndarray:
    """Return the rising serial numbers of the rows that some segments have lost, or that have gone with one."""
    left, lost = {segment.group.path: segment for segment in after}, [np.empty(0, np.int64)]
    for old in before:
        new = left.get(old.group.path)
        if new is None or new.live < old.live:
            is_lost = read_live(files, old) & ~read_live(files, new) if new else read_live(files, old)
            lost.append(read_serials(files, old)[is_lost])
    return np.concatenate(lost)


def _sample_left(before: Snapshot, sample: Group, left: Sequence[Segment], writer: GroupWriter) -> Group:
    segments, serials = before.manifest.segments, before.read_whole(sample, "serials")
    unchanged = set(map(_state, left))
    is_changed = np.array([_state(segment) not in unchanged for segment in segments], bool)
    in_doubt = is_changed[np.searchsorted([segment.first for segment in segments], serials, "right") - 1]
    live = np.ones(len(serials), bool)
    live[in_doubt] = before.with_segments(left).is_live(serials[in_doubt])
    if live.all():
        return sample
    return writer.write("weights", {name: array[live] for name, array in read_group(writer.files, sample).items()})


def _logged(log: tuple[Group, ...], removed: Removed, writer: GroupWriter) -> tuple[Group, ...]:
    entries = removed._asdict()
    if log and log[-1].n_rows < _LOG_GROUP_ENTRIES:
        earlier, log = read_group(writer.files, log[-1]), log[:-1]
        entries = {name: np.concatenate([earlier[name], values]) for name, values in entries.items()}
    return *log, writer.write("deletions", entries)


def rewrite(snapshot: Snapshot, segmenting: Segmenting, writer: GroupWriter, run: Sequence[Segment]) -> list[Segment]:
    """Write the live rows again. That gives one segment, unless they were written under a larger budget."""
    serials = np.concatenate([read_serials(snapshot.files, one)[read_live(snapshot.files, one)] for one in run])
    readers = snapshot.with_segments(run).readers()
    stored = {name: reader for name, reader in readers.items() if any(has_column(one.group, name) for one in run)}
    step = ceil_div(len(serials), ceil_div(sum(map(segmenting.fill, run)), segmenting.max_rows))
    ranges = pairwise([*range(0, len(serials), step), len(serials)])
    parts = (({name: one.read(*ends) for name, one in stored.items()}, serials[slice(*ends)]) for ends in ranges)
    return [write_segment(writer, segmenting, *part) for part in parts]
