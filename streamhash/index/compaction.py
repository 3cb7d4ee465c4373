"""Which segments to merge, and how a merge joins a commit that may have moved on since it began."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import pack
from streamhash.index.segments import read_live, read_serials, with_live
from streamhash.index.snapshot import Snapshot
from streamhash.index.store import Store
from streamhash.index.writing import segment_rows, write_merged
from streamhash.runtime import progress
from streamhash.runtime.executors import Executor, current_executor
from streamhash.storage.groups import GroupWriter
from streamhash.storage.manifest import Manifest, Segment

_GROWTH = 4  # a merge on `add` makes its first segment at least this many times as large
_MAX_TAIL_ROWS = 1 << 18  # bounds the work that one `add` can inherit


class Merge(NamedTuple):
    """Consecutive segments, and the one that has been written to take their place."""

    inputs: Sequence[Segment]
    output: Segment


def _merge(executor: Executor, start: Snapshot, writer: GroupWriter, plan: list[Sequence[Segment]]) -> list[Merge]:
    return list(map(Merge, plan, write_merged(executor, start.files, writer, start.schema, plan)))


def merge_tail(executor: Executor, start: Snapshot, writer: GroupWriter) -> list[Merge]:
    """Merge the newest small segments, so that n small additions leave about log n of them."""
    segments, max_rows = start.manifest.segments, min(segment_rows(start.schema, executor), _MAX_TAIL_ROWS)
    plan: list[Sequence[Segment]] = []
    total = 0
    for first in reversed(range(len(segments))):
        total += segments[first].live
        if total > max_rows:
            break
        if total >= _GROWTH * segments[first].live and len(segments) - first >= _GROWTH:
            plan = [segments[first:]]
    return _merge(executor, start, writer, plan)


def compact(store: Store) -> None:
    """Fill segments as far as the budget allows, and rewrite those that have deleted rows."""
    transaction, start = store.begin()
    with (
        current_executor(store.files.in_memory) as executor,
        transaction.writing() as writer,
        progress.progress("Compacting", 1),
    ):
        segments = start.manifest.segments
        groups = pack([segment.live for segment in segments], segment_rows(start.schema, executor))
        plan: list[Sequence[Segment]] = [segments[group] for group in groups]
        merges = _merge(executor, start, writer, [inputs for inputs in plan if len(inputs) > 1 or inputs[0].deleted])

    def change(newest: Snapshot) -> Manifest | None:
        merged = tuple(apply_merges(writer, newest.manifest.segments, merges))
        return None if merged == newest.manifest.segments else replace(newest.manifest, segments=merged)

    store.commit(transaction, change)


def apply_merges(writer: GroupWriter, segments: Sequence[Segment], merges: Sequence[Merge]) -> list[Segment]:
    """Put each merged segment in its inputs' place, less the rows deleted since. It is skipped if an input is gone."""
    files, current = writer.files, {segment.group.path: segment for segment in segments}
    for inputs, output in merges:
        if not all(segment.group.path in current for segment in inputs):
            continue
        now = [current.pop(segment.group.path) for segment in inputs]
        result: Segment | None = output
        if changed := [new for new, old in zip(now, inputs, strict=True) if new.deleted != old.deleted]:
            gone = np.concatenate([read_serials(files, segment)[~read_live(files, segment)] for segment in changed])
            result = with_live(writer, output, ~np.isin(read_serials(files, output), gone))
        if result:
            current[result.group.path] = result
    return sorted(current.values(), key=lambda segment: segment.first)
