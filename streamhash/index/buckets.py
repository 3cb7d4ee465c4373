"""Match ids that need not fit in memory.

Both sides are dealt into buckets in a scratch file by their hash, and each bucket is matched on its own. So the time
grows with the rows, and not with their square.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import ceil_div, offsets_of
from streamhash.index.ids import IdSet, hashed
from streamhash.index.lookup import segment_ids
from streamhash.index.snapshot import Snapshot
from streamhash.runtime.budget import current_budget
from streamhash.runtime.scratch import Place, ScratchFile
from streamhash.storage.manifest import Segment

logger = logging.getLogger(__name__)

_ID_BYTES = 200  # a generous size for an id in a set, with its copies
_FAN_OUT = 32  # the buckets that ids are dealt into at a time; a bucket that is still too large is dealt again


class Ids(NamedTuple):
    """Some ids, and for each the number of its row, or a record that says more about that row."""

    ids: np.ndarray
    rows: np.ndarray


class Bucket(NamedTuple):
    """Ids that can be gone through a block at a time, any number of times."""

    size: int
    blocks: Callable[[], Iterator[Ids]]

    @classmethod
    def of(cls, snapshot: Snapshot, segments: Sequence[Segment]) -> "Bucket":
        """Number the rows of some segments straight through, the deleted ones too."""
        offsets = offsets_of([segment.size for segment in segments]).tolist()

        def blocks() -> Iterator[Ids]:
            for segment, first in zip(segments, offsets, strict=False):
                yield Ids(segment_ids(snapshot, segment), np.arange(first, first + segment.size))

        return cls(offsets[-1], blocks)

    def joined_blocks(self) -> Iterator[Ids]:
        """Join small blocks up to what fits the budget, so that each is worth a pass or a write."""
        waiting: list[Ids] = []
        size = 0
        for block in self.blocks():
            if waiting and size + len(block.ids) > max_ids():
                yield joined(waiting)
                waiting, size = [], 0
            waiting.append(Ids(block.ids.copy(), block.rows.copy()))  # a copy holds no mapping of the file open
            size += len(block.ids)
        if waiting:
            yield joined(waiting)

    def id_set(self) -> IdSet:
        """Return the ids of a bucket that fits the budget, or that has only one id, so that its first block has all."""
        return IdSet(next(self.joined_blocks()).ids)

    def dealt(self, count: int, level: int) -> list["Bucket"]:
        """Deal the ids into buckets by a hash that differs at each level. Equal ids stay together and in order."""
        file, sizes = ScratchFile(), np.zeros(count, np.int64)
        places: list[list[Place]] = [[] for _ in range(count)]
        for block in self.joined_blocks():
            buckets = hashed(block.ids, level) % count
            sizes += np.bincount(buckets, minlength=count)
            for bucket in np.unique(buckets):
                places[bucket].append(file.write(Ids(*(array[buckets == bucket] for array in block))))
        return [Bucket(size, partial(map, file.read, own)) for size, own in zip(sizes.tolist(), places, strict=True)]


def max_ids() -> int:
    """Return how many ids are held at once."""
    return max(1, current_budget().search_state // _ID_BYTES)


def joined(blocks: Sequence[Ids]) -> Ids:
    """Join one or more blocks."""
    return Ids(*map(np.concatenate, zip(*blocks, strict=True)))


def small_buckets(first: Bucket, others: Sequence[Bucket], level: int = 0) -> Iterator[tuple[Bucket, ...]]:
    """Deal all buckets alike, until the distinct ids of the first fit in memory."""
    if first.size <= max_ids():
        if first.size:
            yield first, *others
        return
    count = min(_FAN_OUT, 2 * ceil_div(first.size, max_ids()))
    logger.info("Dealing %d ids into %d buckets on disk", first.size, count)
    for own, *theirs in zip(*(bucket.dealt(count, level) for bucket in (first, *others)), strict=True):
        if own.size == first.size and _has_one_id(own):  # no hash can split these
            yield own, *theirs
        else:
            yield from small_buckets(own, theirs, level + 1)


def _has_one_id(bucket: Bucket) -> bool:
    first = next(bucket.blocks()).ids[0]
    return all((block.ids == first).all() for block in bucket.blocks())
