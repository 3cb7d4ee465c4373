"""Which segments to merge, and how a merge joins a commit that may have moved on since it began."""

from collections.abc import Sequence

import numpy as np

from streamhash.index.segments import read_live, read_serials, with_live
from streamhash.index.writing import pack
from streamhash.storage.files import Files
from streamhash.storage.manifest import Segment

Run = Sequence[Segment]
_GROWTH = 4  # a merge on `add` makes its first segment at least this many times as large
_MOST_TAIL_ROWS = 1 << 18  # bounds the work that one `add` can inherit


def full_plan(segments: Run, most: int) -> list[Run]:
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
