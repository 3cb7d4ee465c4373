"""Which segments to merge, and how a merge joins a commit that may have moved on since it began."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import pack
from streamhash.index.cells.building import build_cells, deserves_cells, schema_before_cells, segments_to_cover
from streamhash.index.schema import RowSchema
from streamhash.index.segments import read_live, read_serials, with_live
from streamhash.index.snapshot import Snapshot
from streamhash.index.store import Store
from streamhash.index.writing import segment_rows, write_merged
from streamhash.runtime import progress
from streamhash.runtime.executors import Executor, current_executor
from streamhash.storage.files import Files, MemoryFiles
from streamhash.storage.groups import GroupWriter
from streamhash.storage.manifest import Cells, Manifest, Segment

_GROWTH = 4  # a merge on `add` makes its first segment at least this many times as large
_MAX_TAIL_ROWS = 1 << 18  # bounds the work that one `add` can inherit
_MAX_UNCOVERED = 0.02  # scanning this share of the rows takes about as long as an exact search of good cells
_MAX_DELETED = 0.2  # beyond this share, passing over deleted rows slows a search of cells by half


class Merge(NamedTuple):
    """Consecutive segments, and the one that has been written to take their place."""

    inputs: Sequence[Segment]
    output: Segment


def _merge(
    executor: Executor, start: Snapshot, writer: GroupWriter, schema: RowSchema, plan: Sequence[Sequence[Segment]]
) -> list[Merge]:
    return list(map(Merge, plan, write_merged(executor, start.files, writer, schema, plan)))


def merge_tail(executor: Executor, start: Snapshot, writer: GroupWriter) -> list[Merge]:
    """Merge the newest small segments, so that n small additions leave about log n of them."""
    segments, max_rows = start.manifest.segments, min(segment_rows(start.schema, executor), _MAX_TAIL_ROWS)
    covered = start.manifest.cells.segments if start.manifest.cells else {}
    plan: list[Sequence[Segment]] = []
    total = 0
    for first in reversed(range(len(segments))):
        total += segments[first].live
        if total > max_rows or segments[first].group.path in covered:
            break
        if total >= _GROWTH * segments[first].live and len(segments) - first >= _GROWTH:
            plan = [segments[first:]]
    return _merge(executor, start, writer, start.schema, plan)


def needs_compacting(manifest: Manifest) -> bool:
    """Say whether searches would gain much from new cells, as many rows have been added or deleted since the last."""
    if not deserves_cells(manifest):
        return False
    if manifest.cells is None:
        return True
    covered, in_cells = _fit_of(manifest, manifest.cells)[0], sum(manifest.cells.segments.values())
    return manifest.size - covered > _MAX_UNCOVERED * manifest.size or covered < (1 - _MAX_DELETED) * in_cells


def compact(store: Store) -> None:
    """Fill segments as far as the budget allows, rewrite those that have deleted rows, and cover them with cells."""
    transaction, start = store.begin()
    with current_executor(store.files.in_memory) as executor, transaction.writing() as writer:
        segments, schema = start.manifest.segments, schema_before_cells(start.manifest, start.size)
        groups = pack([segment.live for segment in segments], segment_rows(schema, executor))
        plan = [segments[group] for group in groups if len(segments[group]) > 1 or segments[group.start].deleted]
        with progress.progress("Compacting", 1):
            merges = _merge(executor, start, writer, schema, plan)
        compacted = replace(start.manifest, segments=tuple(apply_merges(writer, segments, merges)))
        cells = compacted.cells
        if cells is None or cells.segments != segments_to_cover(compacted):
            cells = build_cells(executor, _with_written(start.files, writer), writer, compacted)

    def change(newest: Snapshot) -> Manifest | None:
        merged = replace(newest.manifest, segments=tuple(apply_merges(writer, newest.manifest.segments, merges)))
        # Another compaction may have come first, and its cells may be the more recent.
        rivals = [one for one in (merged.cells, cells) if one and deserves_cells(merged)]
        merged = merged.with_cells(max(rivals, key=partial(_fit_of, merged), default=None))
        return None if merged == newest.manifest else merged

    store.commit(transaction, change)


def _with_written(files: Files, writer: GroupWriter) -> Files:
    """Return files that have a snapshot's groups and the writer's. In memory, each snapshot has a view of its own."""
    if isinstance(files, MemoryFiles) and isinstance(writer.files, MemoryFiles):
        return MemoryFiles(files.contents | writer.files.contents)
    return files


def _fit_of(manifest: Manifest, cells: Cells) -> tuple[int, int]:
    """Rank cells by the rows that they cover, and then by how few others they hold."""
    covered = sum(segment.live for segment in manifest.segments if segment.group.path in cells.segments)
    return covered, -sum(cells.segments.values())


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
