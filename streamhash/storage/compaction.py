"""Which segments to merge, and how a merge joins a commit that may have moved on since it began."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from streamhash.arrays.offsets import pack
from streamhash.runtime import progress
from streamhash.runtime.executors import Executor
from streamhash.storage.change import Change, Removal, lost_rows, rewrite
from streamhash.storage.manifest import Manifest, Segment
from streamhash.storage.segments import Segmenting, receive, writing_task
from streamhash.storage.snapshot import Snapshot

_GROWTH = 4  # a merge on `add` makes its first segment at least this many times as large
_MAX_TAIL_ROWS = 1 << 18  # bounds the work that one `add` can inherit

Run = Sequence[Segment]  # consecutive segments that are to become one


def merge_tail(change: Change, executor: Executor, segmenting: Segmenting) -> None:
    """Merge the newest small segments, so that n small additions leave about log n of them."""
    manifest = change.draft.manifest
    segments, covered = manifest.segments, manifest.cells.segments if manifest.cells else {}
    runs: list[Run] = []
    total = filled = 0
    for first in reversed(range(len(segments))):
        total, filled = total + segments[first].live, filled + segmenting.fill(segments[first])
        if total > _MAX_TAIL_ROWS or filled > segmenting.max_rows or segments[first].group.path in covered:
            break
        if total >= _GROWTH * segments[first].live and len(segments) - first >= _GROWTH:
            runs = [segments[first:]]
    _merge(change, executor, segmenting, runs)


def merge_all(change: Change, executor: Executor, segmenting: Segmenting, first: int = 0) -> None:
    """Fill the segments from `first` on as far as they may be, and write those that have deleted rows again."""
    segments = change.draft.manifest.segments[first:]
    runs = [segments[some] for some in pack(list(map(segmenting.fill, segments)), segmenting.max_rows)]
    with progress.progress("Compacting", 1):
        _merge(change, executor, segmenting, [run for run in runs if len(run) > 1 or run[0].deleted])


def _merge(change: Change, executor: Executor, segmenting: Segmenting, runs: Sequence[Run]) -> None:
    if not runs:
        return
    largest = max(sum(segment.size for segment in run) for run in runs)
    write = writing_task(change.writer, partial(rewrite, change.draft.with_segments(()), segmenting))
    written = executor.map("merge", write, runs, segmenting.task_bytes(largest))
    outputs = [receive(change.writer, [one]) for one in written]

    def merged(draft: Snapshot) -> Manifest:
        """Put merged segments in the place of their inputs, less the rows deleted since, unless an input is gone."""
        current = {segment.group.path: segment for segment in draft.manifest.segments}
        for run, output in zip(runs, outputs, strict=True):
            if all(segment.group.path in current for segment in run):
                lost = lost_rows(draft.files, run, [current.pop(segment.group.path) for segment in run])
                current |= {one.group.path: one for one in Removal(change.writer, lost).left_of(draft, output)}
        return replace(draft.manifest, segments=tuple(sorted(current.values(), key=lambda segment: segment.first)))

    change.apply(merged)
