"""Take rows out of a store: out of their segments and a model's sample, and into a data set's log."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from streamhash.arrays.offsets import ceil_div
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_threads
from streamhash.storage.files import Files
from streamhash.storage.groups import Group, GroupWriter, read_group
from streamhash.storage.manifest import DATASET, Manifest, Segment
from streamhash.storage.segments import Segmenting, has_column, read_deleted, read_live, read_serials, write_segment
from streamhash.storage.snapshot import NO_SUCCESSOR, Removed, Snapshot, split_serials

_STRETCH = 1 << 16
_LOG_GROUP_ENTRIES = 1 << 16  # the log's last group is written again until it has this many

# Segments that may have rows to remove, each with a function that gives their positions. Threads call those.
Candidates = list[tuple[Segment, Callable[[], np.ndarray]]]
Finder = Callable[[Snapshot, Sequence[Segment]], Candidates]


def by_serials(serials: np.ndarray, snapshot: Snapshot, segments: Sequence[Segment]) -> Candidates:
    """Find rows by their rising serial numbers. No id is read, so the time hardly depends on the size of the store."""
    found = split_serials(segments, serials)
    return [(segment, partial(snapshot.positions_among, segment, offsets)) for segment, offsets in found]


def from_serial(first: int, snapshot: Snapshot, segments: Sequence[Segment]) -> Candidates:
    """Find all rows from a serial number on."""

    def positions_in(segment: Segment) -> np.ndarray:
        return np.flatnonzero(read_serials(snapshot.files, segment) >= first)

    reaching = [segment for segment in segments if segment.first + segment.extent > first]
    return [(segment, partial(positions_in, segment)) for segment in reaching]


class Marks:
    """Rows to remove, gathered as one bit for each serial number, in the stretches of those that have any."""

    def __init__(self) -> None:
        self._bits: dict[int, np.ndarray] = {}

    def add(self, serials: np.ndarray) -> None:
        """Mark more rows."""
        stretches, places = np.divmod(np.sort(serials), _STRETCH)
        numbers, starts = np.unique(stretches, return_index=True)
        for number, own in zip(numbers.tolist(), np.split(places, starts[1:]), strict=False):
            bits = self._bits.setdefault(number, np.zeros(_STRETCH // 8, np.uint8))
            np.bitwise_or.at(bits, own >> 3, (1 << (own & 7)).astype(np.uint8))

    def find(self, snapshot: Snapshot, segments: Sequence[Segment]) -> Candidates:
        """Find the marked rows."""

        def positions_in(segment: Segment, stretches: list[int], stop: int) -> np.ndarray:
            bits = {one: np.unpackbits(self._bits[one], bitorder="little") for one in stretches}
            serials = np.concatenate([one * _STRETCH + np.flatnonzero(own) for one, own in bits.items()])
            own = serials[(serials >= segment.first) & (serials < stop)]
            return snapshot.positions_among(segment, own - segment.first)

        candidates: Candidates = []
        stops = [*(one.first for one in segments[1:]), snapshot.manifest.next_serial]
        for segment, stop in zip(segments, stops, strict=False):
            spanned = range(segment.first // _STRETCH, stop // _STRETCH + 1)
            if stretches := [one for one in spanned if one in self._bits]:
                candidates.append((segment, partial(positions_in, segment, stretches, stop)))
        return candidates


class Removal:
    """Removes rows from whichever segments a commit has. After a lost race, it looks only at those that are new."""

    def __init__(self, writer: GroupWriter, find: Finder) -> None:
        self._writer, self._find = writer, find
        self._seen: set[tuple[str, int]] = set()
        self._deletions: dict[tuple[str, int], Group | None] = {}  # None where no row is left

    def left_of(self, snapshot: Snapshot, segments: Sequence[Segment]) -> tuple[Segment, ...]:
        """Return the segments less those rows."""
        unseen = [segment for segment in segments if _state(segment) not in self._seen]
        candidates = self._find(snapshot, unseen) if unseen else []
        largest = max((one.group.nbytes for one, _ in candidates), default=1)
        in_threads(self._write, candidates, current_budget().tasks_at_once(largest))
        self._seen.update(map(_state, unseen))
        left = []
        for segment in segments:
            if _state(segment) not in self._deletions:
                left.append(segment)
            elif deleted := self._deletions[_state(segment)]:
                left.append(segment._replace(deleted=deleted))
        return tuple(left)

    def _write(self, candidate: tuple[Segment, Callable[[], np.ndarray]]) -> None:
        segment, find = candidate
        positions = find()
        if not len(positions := positions[positions >= 0].astype(np.int32)):
            return
        positions = np.union1d(read_deleted(self._writer.files, segment), positions)
        if len(positions) == segment.size:
            self._deletions[_state(segment)] = None
        elif len(positions) > segment.size - segment.live:
            self._deletions[_state(segment)] = self._writer.write("deletions", {"positions": positions})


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


def with_segments_left(
    before: Snapshot, left: tuple[Segment, ...], writer: GroupWriter, replaced: Removed | None = None
) -> Manifest:
    """Return the manifest with what a removal has left. `replaced` has the rising serials of rows with a successor."""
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
