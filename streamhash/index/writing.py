"""Put rows into an index: encode them, write them with their trees, and keep the segments few and covered."""

from dataclasses import replace
from functools import partial

import numpy as np

from streamhash.index.cells.build import cover_with_cells, lasting_base, may_have_cells
from streamhash.index.rows import index_columns, n_votes, n_words
from streamhash.index.shards import COLLAPSE, tree_arrays
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.budget import current_budget
from streamhash.runtime.executors import Executor, current_executor
from streamhash.runtime.passes import Rows
from streamhash.schema import DEFAULT, STRING, Field, Schema
from streamhash.settings import option
from streamhash.storage.change import Admission, Change
from streamhash.storage.compaction import merge_all, merge_tail
from streamhash.storage.ids import require_kind
from streamhash.storage.manifest import Manifest
from streamhash.storage.segments import Segmenting, ToStore, write_rows
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import Store

_MAX_SEGMENT_ROWS = 1 << 21  # positions within a segment are int32, and a tree over more is slow to build
_SPARSE_LABEL_BYTES = 64  # of a row with about ten


def _segmenting(manifest: Manifest, executor: Executor | None = None, before_cells: bool = False) -> Segmenting:
    """Size segments for this process and those of the executor. Before cells, few segments are worth a tree."""
    schema, segment_bytes = manifest.schema, current_budget().segment
    row_bytes = 16 * n_words(manifest.n_bits) + 8 * n_votes(manifest) + (100 if schema.id_kind == STRING else 16)
    row_bytes += _SPARSE_LABEL_BYTES * manifest.has_sparse_labels
    if executor:
        segment_bytes = min(segment_bytes, executor.budget.segment)
    described = Manifest(schema=schema, columns=manifest.columns, n_bits=manifest.n_bits)  # all that a task needs
    tree = partial(tree_arrays, described, COLLAPSE if before_cells else 1)
    max_rows = max(1, min(_MAX_SEGMENT_ROWS, segment_bytes // row_bytes))
    return Segmenting(max_rows, row_bytes=row_bytes, search_arrays=tree)


def rows_to_index(columns: dict[str, Column], manifest: Manifest) -> Rows:
    """Cut rows so that a task can write a segment."""
    return Rows(columns, max_part_rows=_segmenting(manifest).max_rows)


def index_first_rows(change: Change, rows: Rows, to_store: ToStore, erased: np.ndarray) -> None:
    """Write all rows of a fit but those with the `erased` numbers, and cover them with cells if they are many."""
    manifest = change.draft.manifest
    segmenting = _segmenting(manifest, rows.executor, may_have_cells(manifest.n_bits, rows.n))
    change.append(write_rows(rows, to_store, change.writer, segmenting))
    change.leave_out(erased)
    change.index_ids()
    cover_with_cells(change, rows.executor, segmenting)


def append_rows(change: Change, rows: Rows, to_store: ToStore, id_kind: str, admission: Admission | None) -> None:
    """Write more rows. Without an `admission`, their ids may repeat."""
    if admission and admission.replacing and id_kind == DEFAULT:
        raise ValueError(f"{option('replace', True)} needs the ids of the rows to replace.")
    change.apply(partial(_with_ids, id_kind))
    segmenting = _segmenting(change.draft.manifest, rows.executor)
    with progress.progress("Adding rows", 1):
        segments = write_rows(rows, to_store, change.writer, segmenting)
        merge_tail(change, Executor() if change.writer.files.in_memory else rows.executor, segmenting)
        if admission:
            change.admit(segments, admission)
            change.index_ids()
        else:
            change.append(segments)


def _with_ids(kind: str, draft: Snapshot) -> Manifest:
    """Let the first rows of an index settle the kind of its ids, and hold later ones to that."""
    manifest = draft.manifest
    require_kind(manifest.id_kind, kind, draft.files.location)
    if kind == draft.schema.id_kind:
        return manifest
    schema = Schema(ids=Field(kind=kind))
    return replace(manifest, schema=schema, columns=index_columns(manifest.n_bits, schema))


def compact_index(store: Store) -> None:
    """Fill segments as far as the budget allows, drop the deleted rows, and cover the others with cells."""
    with store.change("compact") as change, current_executor(store.files.in_memory) as executor:
        manifest = change.start.manifest
        segmenting = _segmenting(manifest, executor, may_have_cells(manifest.n_bits, manifest.size))
        base = lasting_base(change.start)  # its segments are not merged, so that their pages can stay
        merge_all(change, executor, segmenting, base.n_segments if base else 0)
        if manifest.id_runs or manifest.fitted:
            change.index_ids(afresh=True)
        cover_with_cells(change, executor, segmenting)
        change.commit()
