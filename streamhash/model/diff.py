"""Compare a model and a data set by id, where serial numbers cannot tell how they differ.

That is when rows have been changed in the model alone, or when it has no cursor yet.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain

import numpy as np
import pandas as pd

from streamhash.arrays.blocks import Matrix, fingerprints, is_sparse
from streamhash.arrays.labels import vote_totals
from streamhash.data.history import examples_in, fresh_rows
from streamhash.model.cursor import advise_afresh, heirs, is_ahead_of_rollback, model_serials, untaken, within
from streamhash.model.model import Model
from streamhash.schema import DEFAULT
from streamhash.settings import option
from streamhash.storage.identity import NEVER_ERASED, erasures
from streamhash.storage.ids import Bucket, IdBlock, IdSet, join_id_blocks, max_ids, small_buckets
from streamhash.storage.manifest import Cursor, Segment
from streamhash.storage.segments import read_live, read_serials
from streamhash.storage.snapshot import NO_SUCCESSOR, Snapshot

# `code` is a fingerprint of a row's code, and `content` one of its code, its labels and its weight.
_ROW = np.dtype(
    [("in_model", bool), ("is_live", bool), ("serial", np.int64), ("code", np.uint64), ("content", np.uint64)]
)


class _Pairs:
    """All rows with some ids, on both sides. Rows that are deleted but still on disk are among them."""

    def __init__(self, block: IdBlock) -> None:
        self.ids, rows = block
        self.serials, self.codes, self.contents = rows["serial"], rows["code"], rows["content"]  # see `_ROW`
        # Masks of each side's live rows, and of its deleted ones.
        self.model, self.left_model = rows["in_model"] & rows["is_live"], rows["in_model"] & ~rows["is_live"]
        self.data, self.left_data = ~rows["in_model"] & rows["is_live"], ~rows["in_model"] & ~rows["is_live"]
        self._keys = pd.factorize(self.ids)[0]

    def count(self, mask: np.ndarray) -> np.ndarray:
        """Count for each row those in a mask that have its id."""
        return np.bincount(self._keys[mask], minlength=len(mask))[self._keys]

    def has(self, mask: np.ndarray) -> np.ndarray:
        """Say for each row whether one in a mask has its id."""
        return self.count(mask) > 0

    def has_twin(self, mask: np.ndarray, *values: np.ndarray) -> np.ndarray:
        """Say for each row whether one in a mask has its id and these values of it."""
        together = pd.Series(_mixed(self._keys, *values))
        return together.isin(together[mask]).to_numpy()


def _mixed(*columns: np.ndarray) -> np.ndarray:
    return reduce(lambda words, more: pd.util.hash_array(words + more.astype(np.uint64)), columns, np.zeros(1, "u8"))


def _prints(codes: np.ndarray, labels: Matrix, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels are rounded, since shares and percentages normalise with other rounding."""
    code, labels = _mixed(*codes.T), labels.astype(np.float64)
    of_labels = fingerprints(labels if is_sparse(labels) else labels.round(6))
    return code, _mixed(code, of_labels, fingerprints(weights.round(6)[:, None]))


def _rows_of(side: Snapshot, segment: Segment, in_model: bool) -> IdBlock:
    rows = np.zeros(segment.size, _ROW)
    rows["in_model"] = in_model
    rows["is_live"], rows["serial"] = read_live(side.files, segment), read_serials(side.files, segment)
    return IdBlock(side.ids_in(segment), rows)


def _model_rows(model: Model) -> Iterator[IdBlock]:
    snapshot = model.snapshot
    for segment in snapshot.manifest.segments:
        block = _rows_of(snapshot, segment, True)
        readers = snapshot.with_segments([segment._replace(deleted=None)]).readers()
        rows = {name: reader.read(0, segment.size) for name, reader in readers.items() if name != "ids"}
        weights = rows.pop("weights", np.ones(segment.size))
        if not (snapshot.manifest.cursor or snapshot.schema.weights or np.allclose(weights, model.encoder.weigh(rows))):
            raise ValueError(f"The model's rows have weights that came from no column of a data set. {advise_afresh()}")
        block.rows["code"], block.rows["content"] = _prints(rows["codes"], rows["labels"], weights)
        yield block


def _data_rows(model: Model, data: Snapshot, compared: IdSet | None) -> Iterator[IdBlock]:
    for segment in data.manifest.segments:
        block = _rows_of(data, segment, False)
        live = np.flatnonzero(block.rows["is_live"])
        wanted = np.arange(len(live)) if compared is None else np.flatnonzero(compared.contains(block.ids)[live])
        examples = model.conform(examples_in(data.with_segments([segment])), data.files.location)
        columns, start = examples.columns(model.manifest.has_sparse_labels), 0
        for _, batch in examples.batches(wanted):
            rows = live[wanted[start : start + batch.n_rows]]
            codes = model.encoder.encode(columns["features"].prepare(batch.features))
            given = {"labels": columns["labels"].prepare(batch.labels)}
            given |= {"totals": vote_totals(batch.labels)} if "totals" in model.manifest.columns else {}
            weights = model.encoder.weigh(given if batch.weights is None else given | {"weights": batch.weights})
            block.rows["code"][rows], block.rows["content"][rows] = _prints(codes, given["labels"], weights)
            start += batch.n_rows
        yield block


def _pairings(model: Model, data: Snapshot, compared: IdSet | None) -> Iterator[_Pairs]:
    """Go through all rows of both sides. Of the data set's, those with the ids in `compared`, or all, are encoded."""
    size = sum(segment.size for segment in (*model.manifest.segments, *data.manifest.segments))
    both = Bucket(size, lambda: chain(_model_rows(model), _data_rows(model, data, compared)))
    for bucket in small_buckets(both):
        yield _Pairs(join_id_blocks(list(bucket.blocks())))


class RowCount:
    """A count of some rows, and the id of one of them."""

    def __init__(self) -> None:
        self.count = 0
        self._example: object = None

    def note(self, pairing: _Pairs, mask: np.ndarray) -> None:
        if not self.count and mask.any():
            (self._example,) = pairing.ids[mask][:1].tolist()
        self.count += int(np.count_nonzero(mask))

    def __str__(self) -> str:
        return f"{self.count:,} row(s), such as {self._example!r:.80}"


class OwnChanges:
    """The rows that have been added, deleted and replaced in a model, and not in its data set."""

    def __init__(self) -> None:
        self.added, self.deleted, self.replaced = RowCount(), RowCount(), RowCount()

    def __bool__(self) -> bool:
        return any(found.count for found in (self.added, self.deleted, self.replaced))

    def explained(self, data: Snapshot) -> str:
        """Say what the changes are, and how to make the data set agree."""
        kinds = [
            (self.deleted, "deleted", "delete those from it"),
            (self.replaced, "replaced", f"ingest the replacements with {option('replace', True)}"),
            (self.added, "added", "ingest the added rows, or delete them from the model"),
        ]
        changes = "; ".join(f"{verb}: {found}" for found, verb, _ in kinds if found.count)
        advice = "; ".join(advice for found, _, advice in kinds if found.count)
        advice = advise_afresh() if data.schema.id_kind == DEFAULT else f"To make the data set agree, {advice}."
        return f"Rows were changed in the model alone, and not in {data.files.location} ({changes}). {advice}"


class Divergence:
    """How a model that was changed alone stands to its data set, by their ids. Only its own rows are fully compared."""

    def __init__(self, model: Model, data: Snapshot, cursor: Cursor) -> None:
        self.changes = OwnChanges()  # what a refit would discard
        self.lasting = OwnChanges()  # those of them that a sync does not settle
        self.n_own = 0  # how many of the model's own rows are left after a sync
        snapshot, pending = model.snapshot, data.removed_since(cursor.position.n_removed)
        held = model_serials(cursor, data, pending.serials)
        tracked = [range(span.first, span.first + span.n_rows) for span in cursor.spans]
        lacked, given = untaken(cursor, data), fresh_rows(data, snapshot)  # the latter came to the model in files
        was_deleted = (held >= 0) & ~snapshot.is_live(held)
        was_given = within(given, pending.serials) & within(lacked, pending.serials)
        heirs_of_held = heirs(pending)[was_deleted | was_given]
        found = [[np.empty(0, np.int64)] * 3]
        for rows in _pairings(model, data, _own_ids(snapshot, tracked)):
            own, is_new = rows.model & ~within(tracked, rows.serials), rows.data & within(lacked, rows.serials)
            in_data, lacking = rows.has(rows.data), rows.data & ~rows.has(rows.model)
            replaced = own & rows.has(is_new)
            deleted = own & ~in_data & rows.has(rows.left_data & np.isin(rows.serials, pending.serials))
            lacking &= erasures(snapshot, rows.ids) == NEVER_ERASED  # a fit or a sync leaves out the erased by itself
            kept_out = lacking & is_new & (within(given, rows.serials) | np.isin(rows.serials, heirs_of_held))
            differing = own & in_data & ~rows.has_twin(rows.data, rows.contents)
            for kind, settled in ((self.changes, deleted), (self.lasting, deleted | replaced)):
                kind.added.note(rows, own & ~in_data & ~settled)
                kind.deleted.note(rows, (lacking & ~is_new) | kept_out)
                kind.replaced.note(rows, differing & ~settled)
            found.append([rows.serials[mask] for mask in (replaced, deleted, kept_out)])
            self.n_own += int(np.count_nonzero(own & ~replaced & ~deleted))
        # The serial numbers of the model's own rows for whose ids the data set has gained a row, or has lost it. Then
        # the data set's, of new rows that were deleted from the model, or that only correct such a row.
        self.replaced, self.deleted, self.kept_out = map(np.concatenate, zip(*found, strict=True))


def _own_ids(snapshot: Snapshot, tracked: Sequence[range]) -> IdSet | None:
    """Return the ids of the rows that came from elsewhere, or None if they are too many to hold."""
    if snapshot.manifest.next_serial - sum(map(len, tracked)) > max_ids():
        return None
    found = [np.empty(0, snapshot.id_dtype)]
    for segment in snapshot.manifest.segments:
        own = read_live(snapshot.files, segment) & ~within(tracked, read_serials(snapshot.files, segment))
        if own.any():
            found.append(snapshot.ids_in(segment)[own])
    return IdSet(np.concatenate(found))


class Comparison:
    """How a model with no cursor stands to a data set. Making it refuses a data set that is not the model's."""

    def __init__(self, model: Model, data: Snapshot) -> None:
        # The rows that only the data set has, those that only the model has, and those with another code or label.
        self.missing, self.extra, self.differing = RowCount(), RowCount(), RowCount()
        self.repeated = RowCount()  # the rows whose id another row on the same side has too
        self.untraced = RowCount()  # the extra rows that are not among the deleted ones still on the data set's disk
        self.changes = OwnChanges()  # the differences that may have been made in the model alone
        manifest, removed = model.manifest, data.removed_since(0)
        # Each live row of the data set with a lower serial number than this is in the model, under the same number.
        self.n_alike = min(manifest.next_serial, data.manifest.next_serial)
        deleted = removed.serials[removed.successors == NO_SUCCESSOR]
        # How many rows have been deleted from the data set and are no longer on disk, so that their ids are unknown.
        self.n_forgotten = len(deleted)
        fresh, once_held = fresh_rows(data), []
        if manifest.next_serial != sum(segment.size for segment in manifest.segments):  # it lost rows without a trace
            once_held = fresh_rows(data, model.snapshot) or [range(data.manifest.next_serial)]
        corrected = heirs(removed)[within(once_held, removed.serials)]
        n_shared = n_same_code = 0
        for rows in _pairings(model, data, None):
            shared = rows.data & rows.has(rows.model)
            missing, differing = rows.data & ~shared, shared & ~rows.has_twin(rows.model, rows.contents)
            self.missing.note(rows, missing)
            self.differing.note(rows, differing)
            extra, traces = rows.model & ~rows.has(rows.data), rows.left_data & np.isin(rows.serials, deleted)
            self.extra.note(rows, extra)
            self.untraced.note(rows, extra & ~rows.has(traces))
            self.n_forgotten -= int(np.count_nonzero(traces))
            repeated = (rows.model & (rows.count(rows.model) > 1)) | (rows.data & (rows.count(rows.data) > 1))
            self.repeated.note(rows, repeated)
            was_held = rows.has(rows.left_model) | within(once_held, rows.serials) | np.isin(rows.serials, corrected)
            self.changes.deleted.note(rows, missing & was_held & (erasures(model.snapshot, rows.ids) == NEVER_ERASED))
            self.changes.replaced.note(rows, differing & was_held & within(fresh, rows.serials))
            unlike = rows.data & ~rows.has_twin(rows.model, rows.contents, rows.serials)
            self.n_alike = int(rows.serials[unlike].min(initial=self.n_alike))
            n_shared += int(np.count_nonzero(shared))
            n_same_code += int(np.count_nonzero(shared & rows.has_twin(rows.model, rows.codes)))
        if manifest.size and 2 * n_same_code <= n_shared and not is_ahead_of_rollback(manifest, data):
            shown = f"only {n_same_code:,} of the {n_shared:,} with the same ids have the same features"
            raise ValueError(
                f"{data.files.location} is another data set than the model's: of their rows, "
                f"{shown if n_shared else 'none have the same id'}. Nothing was changed. {advise_afresh()}"
            )
        has_changed = manifest.changes or manifest.next_serial > manifest.size
        are_too_many = self.untraced.count > self.n_forgotten
        added = {key for key, note in model.snapshot.keys.items() if note.kind == "add"}
        took_only_files = added <= data.keys.keys() and len(added) >= manifest.changes  # which account for every change
        if (has_changed and are_too_many) or not took_only_files:
            self.changes.added = self.untraced
        if data.schema.id_kind == DEFAULT:  # such a data set can only have grown
            self.changes.added, self.changes.replaced = self.extra, self.differing
