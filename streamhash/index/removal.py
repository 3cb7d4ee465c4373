"""Take the rows that have certain ids out of segments.

The ids of a large replacement need not fit in memory. They are then dealt into buckets in a scratch file by their
hash, as are the stored ids, and each bucket is matched on its own. So the time grows with the rows, and not with
their square.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import ceil_div, offsets_of
from streamhash.index.ids import IdSet, hashed, repeated_later
from streamhash.index.lookup import locate, require_room_for_ids, segment_ids
from streamhash.index.segments import read_live, with_live
from streamhash.index.snapshot import Snapshot
from streamhash.runtime.budget import current_budget
from streamhash.runtime.scratch import Place, ScratchFile
from streamhash.runtime.threads import in_threads
from streamhash.storage.groups import GroupWriter
from streamhash.storage.manifest import Segment

logger = logging.getLogger(__name__)

_ID_BYTES = 200  # a generous size for an id in a set, with its copies
_FAN_OUT = 32  # the buckets that ids are dealt into at a time; a bucket that is still too large is dealt again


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
        numbers = np.searchsorted(self._offsets, rows, "right") - 1
        for some in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(numbers)) + 1) if len(rows) else ():
            number = int(numbers[some[0]])
            self.mark_in(number, rows[some] - self._offsets[number])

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


class _Ids(NamedTuple):
    """Some ids, and the rising numbers of their rows among the rows of a sequence of segments."""

    ids: np.ndarray
    rows: np.ndarray


class _Bucket(NamedTuple):
    """Ids that can be gone through a block at a time, any number of times."""

    size: int
    blocks: Callable[[], Iterator[_Ids]]

    @classmethod
    def of(cls, snapshot: Snapshot, segments: Sequence[Segment]) -> "_Bucket":
        offsets = offsets_of([segment.size for segment in segments]).tolist()

        def blocks() -> Iterator[_Ids]:
            for segment, first in zip(segments, offsets, strict=False):
                yield _Ids(segment_ids(snapshot, segment), np.arange(first, first + segment.size))

        return cls(offsets[-1], blocks)

    def joined_blocks(self) -> Iterator[_Ids]:
        """Join small blocks up to what fits the budget, so that each is worth a pass or a write."""
        waiting: list[_Ids] = []
        size = 0
        for block in self.blocks():
            if waiting and size + len(block.ids) > _max_ids():
                yield _joined(waiting)
                waiting, size = [], 0
            waiting.append(_Ids(block.ids.copy(), block.rows.copy()))  # a copy holds no mapping of the file open
            size += len(block.ids)
        if waiting:
            yield _joined(waiting)

    def id_set(self) -> IdSet:
        """Return the ids of a bucket that fits the budget, or that has only one id, so that its first block has all."""
        return IdSet(next(self.joined_blocks()).ids)

    def dealt(self, count: int, level: int) -> list["_Bucket"]:
        """Deal the ids into buckets by a hash that differs at each level. Equal ids stay together and in order."""
        file, sizes = ScratchFile(), np.zeros(count, np.int64)
        places: list[list[Place]] = [[] for _ in range(count)]
        for block in self.joined_blocks():
            buckets = hashed(block.ids, level) % count
            sizes += np.bincount(buckets, minlength=count)
            for bucket in np.unique(buckets):
                places[bucket].append(file.write(_Ids(*(array[buckets == bucket] for array in block))))
        return [_Bucket(size, partial(map, file.read, own)) for size, own in zip(sizes.tolist(), places, strict=True)]


def _max_ids() -> int:
    return max(1, current_budget().search_state // _ID_BYTES)


def _joined(blocks: Sequence[_Ids]) -> _Ids:
    return _Ids(*map(np.concatenate, zip(*blocks, strict=True)))


def _small_buckets(first: _Bucket, others: Sequence[_Bucket], level: int = 0) -> Iterator[tuple[_Bucket, ...]]:
    """Deal all buckets alike, until the distinct ids of the first fit in memory."""
    if first.size <= _max_ids():
        if first.size:
            yield first, *others
        return
    count = min(_FAN_OUT, 2 * ceil_div(first.size, _max_ids()))
    logger.info("Dealing %d ids into %d buckets on disk", first.size, count)
    for own, *theirs in zip(*(bucket.dealt(count, level) for bucket in (first, *others)), strict=True):
        if own.size == first.size and _has_one_id(own):  # no hash can split these
            yield own, *theirs
        else:
            yield from _small_buckets(own, theirs, level + 1)


def _has_one_id(bucket: _Bucket) -> bool:
    first = next(bucket.blocks()).ids[0]
    return all((block.ids == first).all() for block in bucket.blocks())


def keep_last(snapshot: Snapshot, writer: GroupWriter, segments: Sequence[Segment]) -> list[Segment]:
    """Return new segments less each row whose id comes again later in them."""
    marks = _Marks(snapshot, segments)
    for (bucket,) in _small_buckets(_Bucket.of(snapshot, segments), []):
        latest: list[_Ids] = []
        for block in bucket.joined_blocks():
            ids, rows = _joined([*latest, block])
            repeated = repeated_later(ids)
            marks.mark(rows[repeated])
            latest = [_Ids(ids[~repeated], rows[~repeated])]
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
        return cls(writer, partial(_mark_shared_ids, _Bucket.of(source, new)))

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


def _mark_shared_ids(new: _Bucket, snapshot: Snapshot, segments: Sequence[Segment], marks: _Marks) -> None:
    if new.size <= _max_ids():
        marks.mark_ids(new.id_set())
        return
    for own, stored in _small_buckets(new, [_Bucket.of(snapshot, segments)]):
        wanted = own.id_set()
        for block in stored.joined_blocks():
            marks.mark(block.rows[wanted.contains(block.ids)])
