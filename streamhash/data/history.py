"""An ingested data set: its rows, and what has happened to it, told in serial numbers, which no compaction changes.

Each row that comes in gets the next serial number. A corrected row is removed, and comes in again under a new one. The
keys say which numbers came from which files, and a log lists the numbers that have been removed, in order. Neither
holds an id or a value, so both can outlast an erasure.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streamhash.data.ledger import MOVED, NEW, TAKEN, FileVersion, Ledger, files_in
from streamhash.runtime import cache
from streamhash.schema import Origin, Position
from streamhash.settings import option
from streamhash.storage.files import Files
from streamhash.storage.groups import checksum
from streamhash.storage.log import require_latest
from streamhash.storage.manifest import DATASET, Cursor
from streamhash.storage.segments import read_live, read_serials
from streamhash.storage.snapshot import Snapshot, split_serials
from streamhash.storage.store import Store
from streamhash.tables.examples import Batch, Examples

_DIGESTED_REMOVALS = 1 << 16  # the latest entries of the log that a position's digest covers


def open_data_set(files: Files) -> Store:
    """Open the newest commit of an ingested data set."""
    manifest = require_latest(files)
    if manifest.kind != DATASET:
        raise ValueError(f"{files.location} holds a model or an index, not data.")
    return Store(files, manifest)


def require_stored_ids(data: Snapshot, verb: str) -> None:
    """Refuse to find rows that have no ids."""
    if not data.schema.ids:
        raise ValueError(
            f"{data.files.location} has no ids, so there is no telling which rows to {verb}. Ingest its files "
            f"again with {option('ids')} and {option('overwrite', True)}."
        )


def examples_in(data: Snapshot, ranges: Sequence[range] | None = None, with_votes: bool = False) -> Examples:
    """Return the live rows, or those with serial numbers in some rising ranges."""
    columns = {name: column for name, column in data.manifest.columns.items() if with_votes or name != "votes"}
    readers: dict[str, Any] = Snapshot(data.files, replace(data.manifest, columns=columns), data.owner).readers(ranges)
    return Examples(data.schema, **readers)


def batches_at(data: Snapshot, serials: np.ndarray) -> Iterator[Batch]:
    """Yield all that is kept of the live rows with some rising serial numbers."""
    for segment, offsets in split_serials(data.manifest.segments, serials):
        live = read_serials(data.files, segment)[read_live(data.files, segment)] - segment.first
        rows = examples_in(data.with_segments([segment]), with_votes=True)
        yield from (batch for _, batch in rows.batches(live.searchsorted(offsets)))


def all_examples_in(data: Snapshot) -> Examples:
    """Return all live rows. They know which files they came from, and that they are the whole of this commit."""
    return replace(examples_in(data), origin=Origin(tuple(data.keys), position_of(data)))


def position_of(data: Snapshot, earlier: Position | None = None) -> Position:
    """Return how far a data set has come, or what the position was when it had come as far as an `earlier` one."""
    manifest = data.manifest
    next_serial, n_removed, n_keys = manifest.next_serial, manifest.n_removed, len(data.keys)
    if earlier:
        n_keys, n_removed = min(n_keys, earlier.n_keys), min(n_removed, earlier.n_removed)
        next_serial = min(next_serial, earlier.next_serial)
    digest = checksum(json.dumps(list(data.keys)[:n_keys]).encode())
    for block in data.log_blocks(max(0, n_removed - _DIGESTED_REMOVALS), n_removed):
        digest = checksum(block.serials, digest)
    return Position(manifest.generation, next_serial, n_removed, n_keys, digest, int(bool(data.schema.ids)))


def is_followed(cursor: Cursor, data: Snapshot) -> bool:
    """Say whether a data set is the cursor's, and has all of the history that the model has seen."""
    has_all_rows = cursor.spans[-1].stop <= data.manifest.next_serial
    return has_all_rows and position_of(data, cursor.position) == cursor.position


class Receipt(NamedTuple):
    """Files that came in together, with the serial numbers of their new rows and of those that replaced others."""

    files: list[FileVersion]
    fresh: range
    revised: range


def receipts_in(data: Snapshot) -> list[Receipt]:
    """Return what has brought rows to a data set, in order."""
    receipts: list[Receipt] = []
    start = 0
    for version in files_in(data.keys):
        kind, n_rows, n_revised = data.keys[version.key]
        if n_rows:
            middle, stop = start + n_rows - n_revised, start + n_rows
            receipts.append(Receipt([], range(start, middle), range(middle, stop)))
            start = stop
        if kind != MOVED:
            receipts[-1].files.append(version)
    return receipts


def require_deletions_kept(store: Store, files: Iterable[FileVersion], has_ids: bool) -> None:
    """Refuse to make a store afresh from one of its own files, if no ids could keep the deleted rows out."""
    old = store.replaced
    if not old or not old.n_deleted or old.next_serial == old.size or (has_ids and old.schema.ids and not old.cursor):
        return
    ledger = Ledger(Snapshot(store.files, old, cache.Owner()).keys)
    if again := [version.location for version in files if ledger.status_of([version]) != NEW]:
        advice = "Use refit" if old.cursor else "Give the rows ids when they first go in and in each file"
        raise ValueError(
            f"Rows have been deleted from {store.files.location}, and {again[0]} could bring them back, so nothing was "
            f"changed. {advice}, or write to another path."
        )


def fresh_rows(data: Snapshot, noted_by: Snapshot | None = None) -> list[range]:
    """Return the serial numbers of the rows that are no corrections: all, or those of the files that a model has."""
    ledger = noted_by and Ledger(noted_by.keys)
    return [one.fresh for one in receipts_in(data) if not ledger or ledger.status_of(one.files) in (TAKEN, MOVED)]
