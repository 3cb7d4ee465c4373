"""Which segments to merge, and how a merge joins a commit that may have moved on since it began."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from streamhash.arrays.runs import pack
from streamhash.index.segments import most_rows, read_live, read_serials, with_live
from streamhash.index.snapshot import Snapshot
from streamhash.index.store import Store
from streamhash.index.writing import write_merged
from streamhash.runtime import progress
from streamhash.runtime.resources import memory_budget
from streamhash.runtime.scheduler import Threads, current_scheduler
from streamhash.storage import log
from streamhash.storage.files import Files
from streamhash.storage.manifest import Manifest, Segment

Run = Sequence[Segment]
_GROWTH = 4  # a merge on `add` makes its first segment at least this many times as large
_MOST_TAIL_ROWS = 1 << 18  # bounds the work that one `add` can inherit


def _full_plan(segments: Run, most: int) -> list[Run]:
    """Fill segments as far as the budget allows, and rewrite those with deleted rows."""
    runs = [segments[run] for run in pack([segment.live for segment in segments], most)]
    return [run for run in runs if len(run) > 1 or run[0].deleted]


def tail_plan(segments: Run, most: int) -> list[Run]:
    """Merge the newest small segments, so that n small additions leave about log n of them."""
    plan: list[Run] = []
    total = 0
    for start in reversed(range(len(segments))):
        total += segments[start].live
        if total > min(most, _MOST_TAIL_ROWS):
            break
        if total >= _GROWTH * segments[start].live and len(segments) - start >= _GROWTH:
            plan = [segments[start:]]
    return plan


def merge(scheduler: Threads, start: Snapshot, files: Files, stamp: str, plan: list[Run]) -> list[tuple[Run, Segment]]:
    """Each run of the plan, and the segment that has been written to take its place."""
    return list(zip(plan, write_merged(scheduler, start.files, files, stamp, start.manifest, plan), strict=True))


def apply_merges(files: Files, stamp: str, segments: Run, merges: Sequence[tuple[Run, Segment]]) -> list[Segment]:
    """Put each merged segment in its inputs' place, less the rows deleted since. Skip it if an input is gone."""
    current = {segment.group.path: segment for segment in segments}
    for run, merged in merges:
        if not all(segment.group.path in current for segment in run):
            continue
        now = [current.pop(segment.group.path) for segment in run]
        result: Segment | None = merged
        if changed := [new for new, old in zip(now, run, strict=True) if new.deleted != old.deleted]:
            gone = np.concatenate([read_serials(files, segment)[~read_live(files, segment)] for segment in changed])
            result = with_live(files, stamp, merged, ~np.isin(read_serials(files, merged), gone))
        if result:
            current[result.group.path] = result
    return sorted(current.values(), key=lambda segment: segment.first)


def compact(store: Store) -> None:
    files, start = store.files, store.begin()
    with (
        closing(current_scheduler(files.in_memory)) as scheduler,
        log.writing(files, start.manifest) as stamp,
        progress.progress("Compacting", 1),
    ):
        most = most_rows(start.manifest, min(memory_budget(), scheduler.memory))
        merges = merge(scheduler, start, files, stamp, _full_plan(start.manifest.segments, most))

    def change(base: Snapshot) -> Manifest | None:
        segments = tuple(apply_merges(files, stamp, base.manifest.segments, merges))
        return None if segments == base.manifest.segments else replace(base.manifest, segments=segments)

    store.commit(start, change)
