"""Take the rows that have certain ids, or certain serial numbers, out of segments."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from streamhash.arrays.offsets import ceil_div, offsets_of, split_among
from streamhash.index.buckets import Bucket, Ids, joined, max_ids, small_buckets
from streamhash.index.ids import IdSet, repeated_later
from streamhash.index.lookup import locate, require_room_for_ids
from streamhash.index.segments import read_live, with_live
from streamhash.index.snapshot import Snapshot
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_threads
from streamhash.storage.files import Files
from streamhash.storage.groups import GroupWriter, read_array
from streamhash.storage.manifest import Segment


class _Marks:
    """The rows to remove, as one bit for each row of the segments that have any."""

    def __init__(self, snapshot: Snapshot, segments: Sequence[Segment]) -> None:
        self._snapshot, self._segments = snapshot, segments
        self._offsets = offsets_of([segment.size for segment in segments])
        self._bits: dict[int, np.ndarray] = {}

    def mark_in(self, number: int, positions: np.ndarray) -> None:
        """Mark rows of one segment."""
        if len(positions):
            if number not in self._bits:
                self._bits[number] = np.zeros(ceil_div(self._segments[number].size, 8), np.uint8)
            np.bitwise_or.at(self._bits[number], positions >> 3, (1 << (positions & 7)).astype(np.uint8))

    def mark(self, rows: np.ndarray) -> None:
        """Mark rows by their rising numbers among the rows of all segments."""
        for number, positions in split_among(rows, self._offsets):
            self.mark_in(number, positions)

    def mark_ids(self, wanted: IdSet) -> None:
        """Mark the rows that have these ids."""

        def find(number: int) -> None:
            self.mark_in(number, locate(self._snapshot, self._segments[number], wanted))

        self._for_each(find)

    def removed(self, writer: GroupWriter) -> list[Segment | None]:
        """Write the deletions. Returns what is left of each segment, which is None if that is no row."""

        def remove(number: int) -> Segment | None:
            segment = self._segments[number]
            if number not in self._bits:
                return segment
            marked = np.unpackbits(self._bits[number], count=segment.size, bitorder="little").view(bool)
            return with_live(writer, segment, read_live(self._snapshot.files, segment) & ~marked)

        return self._for_each(remove)

    def _for_each(self, function: Callable[[int], Segment | None]) -> list[Segment | None]:
        largest = max((segment.size for segment in self._segments), default=0)
        threads = current_budget().tasks_at_once(largest * self._snapshot.schema.row_bytes)
        return in_threads(function, range(len(self._segments)), threads)


def keep_last(snapshot: Snapshot, writer: GroupWriter, segments: Sequence[Segment]) -> list[Segment]:
    """Return new segments less each row whose id comes again later in them."""
    marks = _Marks(snapshot, segments)
    for (bucket,) in small_buckets(Bucket.of(snapshot, segments), []):
        latest: list[Ids] = []
        for block in bucket.joined_blocks():
            ids, rows = joined([*latest, block])
            repeated = repeated_later(ids)
            marks.mark(rows[repeated])
            latest = [Ids(ids[~repeated], rows[~repeated])]
    return [segment for segment in marks.removed(writer) if segment]


class Removal:
    """Removes rows from whichever segments a commit has. After a lost race, it looks only at those that are new."""

    def __init__(self, writer: GroupWriter, mark: Callable[[Snapshot, Sequence[Segment], _Marks], None]) -> None:
        self._writer, self._mark = writer, mark
        self._done: dict[tuple[str, int], Segment | None] = {}

    @classmethod
    def of_ids(cls, wanted: IdSet, writer: GroupWriter) -> "Removal":
        """Remove the rows that have these ids."""
        return cls(writer, lambda snapshot, segments, marks: marks.mark_ids(wanted))

    @classmethod
    def of_ids_in(cls, source: Snapshot, writer: GroupWriter, new: Sequence[Segment]) -> "Removal":
        """Remove the rows that have the ids of some new segments."""
        return cls(writer, partial(_mark_shared_ids, Bucket.of(source, new)))

    def apply(self, snapshot: Snapshot, segments: Sequence[Segment]) -> list[Segment]:
        """Return the segments less those rows."""
        require_room_for_ids(snapshot)
        unseen = [segment for segment in segments if (segment.group.path, segment.live) not in self._done]
        if unseen:
            marks = _Marks(snapshot, unseen)
            self._mark(snapshot, unseen, marks)
            for old, new in zip(unseen, marks.removed(self._writer), strict=True):
                self._done[old.group.path, old.live] = new
        return [new for old in segments if (new := self._done[old.group.path, old.live])]


def _mark_shared_ids(new: Bucket, snapshot: Snapshot, segments: Sequence[Segment], marks: _Marks) -> None:
    if new.size <= max_ids():
        marks.mark_ids(new.id_set())
        return
    for own, stored in small_buckets(new, [Bucket.of(snapshot, segments)]):
        wanted = own.id_set()
        for block in stored.joined_blocks():
            marks.mark(block.rows[wanted.contains(block.ids)])


def find_serials(files: Files, segment: Segment, offsets: np.ndarray) -> np.ndarray:
    """Return where a segment has the rows with these serial numbers less its first, or −1 for one that it lacks."""
    if "serials" not in segment.group.arrays:
        return np.where(offsets < segment.size, offsets, -1)
    stored = read_array(files, segment.group, "serials")
    positions = np.minimum(stored.searchsorted(offsets), len(stored) - 1)
    return np.where(stored[positions] == offsets, positions, -1)


def without_serials(
    files: Files, writer: GroupWriter, segments: Sequence[Segment], serials: np.ndarray
) -> list[Segment]:
    """Return the segments less the rows with these serial numbers, of which some may be gone already.

    No id is read, so the time hardly depends on the size of the store.
    """
    starts = np.array([*(segment.first for segment in segments), np.iinfo(np.int64).max])

    def remove(found: tuple[int, np.ndarray]) -> Segment:
        segment = segments[found[0]]
        positions = find_serials(files, segment, found[1])
        positions = positions[positions >= 0].astype(np.int32)
        if segment.deleted:
            positions = np.union1d(read_array(files, segment.deleted, "positions"), positions)
        if len(positions) == segment.size - segment.live:
            return segment
        return segment._replace(deleted=writer.write("deletions", {"positions": positions}))

    wanted, left = split_among(np.unique(serials), starts), list(segments)
    threads = current_budget().tasks_at_once(8 * max((segment.size for segment in segments), default=1))
    for (number, _), segment in zip(wanted, in_threads(remove, wanted, threads), strict=True):
        left[number] = segment
    return [segment for segment in left if segment.live]
