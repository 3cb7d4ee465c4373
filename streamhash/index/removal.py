"""Take rows with certain ids out of segments."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from streamhash.arrays.runs import pack
from streamhash.index.ids import IdSet, repeated_later
from streamhash.index.segments import read_live, with_live
from streamhash.index.snapshot import Snapshot
from streamhash.runtime.resources import in_threads, memory_budget
from streamhash.storage.files import Files
from streamhash.storage.manifest import Segment

_ID_BYTES = 800  # a generous size for an id in a set, times the share of the budget that sets may take


class Removal:
    """Remembers its work, so that after a lost race it only looks at the segments that are new."""

    def __init__(self, files: Files, stamp: str, id_sets: Callable[[], Iterable[IdSet]]) -> None:
        self._files, self._stamp, self._id_sets = files, stamp, id_sets
        self._done: dict[tuple[str, int], Segment | None] = {}

    def apply(self, snapshot: Snapshot, segments: Sequence[Segment]) -> list[Segment]:
        fresh = [segment for segment in segments if (segment.group.path, segment.live) not in self._done]
        hits = _Hits(snapshot)
        for wanted in self._id_sets() if fresh else ():
            in_threads(partial(hits.find, wanted), fresh)
        results = in_threads(partial(hits.remove, self._files, self._stamp), fresh)
        self._done |= {(old.group.path, old.live): new for old, new in zip(fresh, results, strict=True)}
        return [new for old in segments if (new := self._done[old.group.path, old.live])]


class _Hits:
    """The rows to remove, as one bit for each row of the segments that have any."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._bits: dict[str, np.ndarray] = {}

    def find(self, wanted: IdSet, segment: Segment) -> None:
        self.mark(segment, self._snapshot.locate(segment, wanted))

    def mark(self, segment: Segment, positions: np.ndarray) -> None:
        if len(positions):
            marked = np.zeros(segment.size, bool)
            marked[positions] = True
            self._bits[segment.group.path] = np.packbits(marked) | self._bits.get(segment.group.path, 0)

    def remove(self, files: Files, stamp: str, segment: Segment) -> Segment | None:
        if segment.group.path not in self._bits:
            return segment
        marked = np.unpackbits(self._bits[segment.group.path], count=segment.size).view(bool)
        return with_live(files, stamp, segment, read_live(self._snapshot.files, segment) & ~marked)


def _id_runs(snapshot: Snapshot, segments: Sequence[Segment]) -> Iterator[tuple[slice, np.ndarray]]:
    for run in pack([segment.size for segment in segments], memory_budget() // _ID_BYTES):
        yield run, np.concatenate([snapshot.ids(segment) for segment in segments[run]])


def id_sets(snapshot: Snapshot, segments: Sequence[Segment]) -> Iterator[IdSet]:
    """The ids of new segments, as many at a time as fit the budget."""
    return (IdSet(ids) for _, ids in _id_runs(snapshot, segments))


def keep_last(snapshot: Snapshot, stamp: str, segments: Sequence[Segment]) -> list[Segment]:
    """New segments, less each row whose id comes again later in them."""
    hits = _Hits(snapshot)
    for run, ids in _id_runs(snapshot, segments):
        edges = np.cumsum([segment.size for segment in segments[run]])[:-1]
        for segment, repeated in zip(segments[run], np.split(repeated_later(ids), edges), strict=True):
            hits.mark(segment, np.flatnonzero(repeated))
        if run.start:
            in_threads(partial(hits.find, IdSet(ids)), segments[: run.start])
    return [new for segment in segments if (new := hits.remove(snapshot.files, stamp, segment))]
