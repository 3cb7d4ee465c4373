"""Commit the files of an ingestion: their new rows, those that replace others, and new labels for stored rows."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import BagBlock
from streamhash.arrays.labels import dense_if_few
from streamhash.arrays.readers import Reader
from streamhash.data.history import batches_at, examples_in
from streamhash.data.ledger import MOVED, FileVersion, files_in
from streamhash.data.workers import write_batches
from streamhash.errors import ConflictError
from streamhash.runtime.blocks import Column, cut
from streamhash.runtime.budget import current_budget
from streamhash.runtime.executors import Executor
from streamhash.storage.change import Change, OvertakenError
from streamhash.storage.compaction import merge_tail
from streamhash.storage.digests import numbers_of
from streamhash.storage.files import Files
from streamhash.storage.identity import RepeatCount, all_erased, ids_to_match, match_ids, with_salt
from streamhash.storage.ids import Bucket, IdBlock
from streamhash.storage.manifest import DATASET, Note, Segment, StoredColumn
from streamhash.storage.segments import Segmenting
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import Store
from streamhash.tables.bad_rows import BadRowLog
from streamhash.tables.examples import Batch, Examples

logger = logging.getLogger(__name__)

_WAIT_AFTER_COMMIT = 20  # in multiples of the time that it took, so commits take a twentieth of a run
# A later row of the file has the same id; the id has been erased; no stored row has it; or one has.
_SUPERSEDED, _ERASED, _FRESH, _MATCHED = range(4)
_MATCH_BYTES = 48  # two numbers for each stored row that is replaced, and their copies while they are sorted


class NewLabels(NamedTuple):
    """New labels for stored rows."""

    rows: Examples  # the ids, the labels, and perhaps the weights and the votes
    where: str  # what messages call them
    bad_rows: BadRowLog  # decides on the ids that no row has


class StaleVotesError(ValueError):
    """Another run has changed the data set since the votes were counted, so they have to be counted again."""


class Delivery(NamedTuple):
    """Files that came in together. Files that have only moved bring nothing."""

    files: list[FileVersion]
    # Their rows, and the key by which those are skipped if they have come before.
    segments: Sequence[Segment] = ()
    rows_key: str | None = None
    labels: NewLabels | None = None  # what they say of the labels of stored rows
    # Those of the files that hold votes, if the rows come from a join. They were counted on the run's first commit.
    votes: Sequence[FileVersion] | None = None


class Publisher:
    """Commits the files of one ingestion, beside those of other runs. A commit lists every file, so many share one."""

    def __init__(self, files: Files, overwrite: bool, replaces_rows: bool) -> None:
        # The data set. It is empty if it is new or is being replaced.
        self.store = Store.create(files, overwrite=True, for_data=True)
        if self.store.replaced and not overwrite:
            self.store = Store(files, self.store.replaced)
        self._start, manifest = self.store.snapshot, self.store.snapshot.manifest
        self.schema, self.columns = manifest.schema if manifest.number else None, manifest.columns  # once settled
        self.added = Counter(rows=0, files=0)  # what the commits of this run have brought, by the fields of `Added`
        self.salt = with_salt(self._start).salt
        self.more_columns: dict[str, StoredColumn] = {}  # which the earlier rows lack
        self._replaces_rows, self._pending, self._next_commit = replaces_rows, list[Delivery](), 0.0

    @property
    def witness(self) -> str | None:
        """A group that has been written, by which a worker can tell that it sees the same store."""
        segments = [*self.store.snapshot.manifest.segments, *(one for some in self._pending for one in some.segments)]
        return segments[0].group.path if segments else None

    def add(self, delivery: Delivery) -> None:
        """Put files whose segments have been written into the next commit."""
        self._pending.append(delivery)
        if (delivery.segments or delivery.labels) and time.monotonic() >= self._next_commit:
            self.commit_unless_overwriting()

    def commit_unless_overwriting(self) -> None:
        """Commit, unless there are old rows, which must stay until all new ones are in."""
        if not self.store.replaced:
            self.commit()

    def commit(self) -> None:
        """Publish the pending files, but none that another run has added. If one is refused, those before it go in."""
        pending, self._pending, start = self._pending, [], time.monotonic()
        while pending:
            notes, added, refusal = dict[str, Note](), Counter[str](), None
            with suppress(OvertakenError), self.store.change("ingest") as change:
                change.supersede(segment.group for delivery in pending for segment in delivery.segments)
                deliveries = self._prepare(change, pending)
                try:
                    self._deliver(change, deliveries, notes, added)
                except ValueError as error:
                    refusal = error
                if notes and not (refusal and self.store.replaced):
                    change.note(notes)
                    change.commit()
                    self.added.update(added)
                    for note in notes.values():
                        self.added.update(rows=note.n_rows, files=int(note.kind != MOVED), replaced=note.n_revised)
                    logger.info("%s has %d rows", self.store.files.location, self.store.snapshot.size)
                else:
                    change.abandon()
                pending, self._next_commit = [], time.monotonic() + _WAIT_AFTER_COMMIT * (time.monotonic() - start)
            if refusal and not pending:
                raise refusal

    def _prepare(self, change: Change, pending: list[Delivery]) -> list[Delivery]:
        start, location = change.start, self.store.files.location
        schema, deliveries = self.schema or start.schema, self._not_in(start, pending)
        if schema.n_labels < start.schema.n_labels:  # another run has brought new ones
            schema = schema.with_names_of(start.schema)

        def require_as_planned(newest: Snapshot) -> None:
            """The files are sorted out again if the rows or the keys have changed, so that none comes twice."""
            if newest.manifest.number and newest.schema.with_names_of(schema) != schema:
                raise ConflictError(f"Another run gave {location} other columns than this one read. Run again.")
            if _state_of(newest) != _state_of(start):
                raise OvertakenError

        columns = self.columns | start.manifest.columns | self.more_columns
        change.apply(require_as_planned)
        change.update(kind=DATASET, schema=schema, columns=columns, salt=start.manifest.salt or self.salt)
        if schema.labels and schema.labels.count > (columns["labels"].width or 0):
            change.widen(schema.labels)
        merge_tail(change, Executor(), Segmenting.of_data(schema))
        return deliveries

    def _deliver(self, change: Change, deliveries: list[Delivery], notes: dict[str, Note], added: Counter[str]) -> None:
        """Check the ids of all files at once. Only where that finds something are they taken apart."""
        written = [segment for delivery in deliveries for segment in delivery.segments]
        are_new = not any(delivery.labels for delivery in deliveries)
        if are_new and (given := ids_to_match(change.draft, written)).size:  # is any repeated, stored or erased?
            are_new = not any(len(found) for match in match_ids(change.draft, given) for found in match)
        if not are_new and len(deliveries) > 1:
            for half in (deliveries[: len(deliveries) // 2], deliveries[len(deliveries) // 2 :]):
                self._deliver(change, half, notes, added)
            return
        known = change.start.keys
        for delivery in deliveries:
            files, segments, key, _, votes = delivery
            if votes is not None and _state_of(change.start) != _state_of(self._start):
                raise StaleVotesError
            if key in known or key in notes:
                note = Note(MOVED)
                added["skipped"] += len(files)
            elif are_new:
                change.append(segments)
                note = Note("ingest", sum(segment.size for segment in segments)) if segments else Note(MOVED)
            else:
                note, n_erased = _revise(change, delivery, self._replaces_rows)
                added["erased"] += n_erased
            keys = [version.key for version in files if version.key not in known and version.key not in notes]
            notes |= dict.fromkeys(keys, Note(note.kind)) | dict.fromkeys(keys[:1], note)  # the first counts all rows
            notes |= {key: Note(MOVED)} if key else {}
            notes |= {version.votes_key: Note(MOVED) for version in votes or ()}
        change.index_ids()

    def _not_in(self, newest: Snapshot, pending: list[Delivery]) -> list[Delivery]:
        known = {version.location for version in files_in(newest.keys.keys() - self._start.keys.keys())}
        taken = [[version.location in known for version in delivery.files] for delivery in pending]
        if any(any(own) and not all(own) for own in taken):
            raise ConflictError(f"Another run added some of these files to {self.store.files.location}. Run again.")
        return [delivery for delivery, own in zip(pending, taken, strict=True) if not any(own)]


def _state_of(data: Snapshot) -> tuple[object, ...]:
    """Return what changes whenever the rows, the files or the salt of a data set do."""
    return data.manifest.changes, len(data.keys), data.manifest.salt


class _Revision(NamedTuple):
    """New rows, the rising serial numbers of the stored rows that they replace, and the new row for each of those."""

    segments: list[Segment]
    serials: np.ndarray
    successors: np.ndarray
    n_erased: int  # how many rows were left out, as their ids have been erased


def _match(data: Snapshot, ids: Reader, where: str, replacing: bool = True) -> tuple[np.ndarray, ...]:
    """Return each id's state, the rising serial numbers of the rows that have any, and the place of each one's id.

    Where an id comes several times, the last counts if `replacing`.
    """
    states, pairs, n_pairs = np.full(ids.shape[0], _FRESH, np.int8), [np.empty((2, 0), np.int64)], 0
    ranges = list(pairwise(cut([Column(ids)])))
    given = Bucket(ids.shape[0], lambda: (IdBlock.counted(ids.read(start, stop), start) for start, stop in ranges))
    repeats = RepeatCount()
    for match in match_ids(data, given):
        repeats.note(match)
        states[numbers_of(match.erased)] = _ERASED
        states[match.superseded], states[match.given] = _SUPERSEDED, _MATCHED
        if replacing:
            pairs.append(np.stack([match.stored, match.given]))
            n_pairs += len(match.stored)
            current_budget().require({"the rows to replace": _MATCH_BYTES * n_pairs}, "Split the file")
    if not replacing:
        repeats.require_none(given, where, "ingest them")
    if (states == _ERASED).all():
        raise all_erased(where)
    serials, rows = np.concatenate(pairs, axis=1)
    order = np.argsort(serials)
    return states, serials[order], rows[order]


def _sorted_out(change: Change, delivery: Delivery, replacing: bool) -> tuple[Sequence[Segment], _Revision]:
    """Sort the rows of a file, which have been written as they came, into new ones and replacements."""
    data, written = change.draft, delivery.segments
    rows = examples_in(data.with_segments(written), with_votes=True)
    assert rows.ids
    states, serials, replacements = _match(data, rows.ids, delivery.files[0].location, replacing)

    def segments_with(state: int) -> list[Segment]:
        if (states == state).all():
            return list(written)
        batches = (batch for _, batch in rows.batches(np.flatnonzero(states == state)))
        return write_batches(batches, data.schema, change.writer)

    successors = np.flatnonzero(states == _MATCHED).searchsorted(replacements)
    fresh, revised = segments_with(_FRESH), segments_with(_MATCHED)
    return fresh, _Revision(revised, serials, successors, int(np.count_nonzero(states == _ERASED)))


def _relabelling(change: Change, labels: NewLabels) -> _Revision:
    """Write the stored rows that have these ids again, with their new labels."""
    data, given, ids = change.draft, labels.rows, labels.rows.ids
    assert ids
    states, serials, rows = _match(data, ids, labels.where)
    if len(unknown := np.flatnonzero(states == _FRESH)):
        (example,) = ids.read_rows(unknown[:1]).tolist()
        what = f"{len(unknown):,} id(s) in {labels.where} that {data.files.location} lacks, such as {example!r:.80}"
        labels.bad_rows.drop_all(what, "Labels alone cannot make a row, so the file was not taken in. ")

    def batches() -> Iterator[Batch]:
        assert given.labels
        start = 0
        for batch in batches_at(data, serials):
            own = rows[start : start + batch.n_rows]
            new = dense_if_few(given.labels.read_rows(own))
            yield batch._replace(
                labels=(new > 0).astype(np.int8) if isinstance(batch.features, BagBlock) else new,
                weights=given.weights.read_rows(own) if given.weights else batch.weights,
                votes=given.votes.read_rows(own) if given.votes else batch.votes,
            )
            start += batch.n_rows

    segments = write_batches(batches(), data.schema, change.writer)
    return _Revision(segments, serials, np.arange(len(serials)), int(np.count_nonzero(states == _ERASED)))


def _revise(change: Change, delivery: Delivery, replacing: bool) -> tuple[Note, int]:
    """Add written rows and then new labels, or refuse them and leave the change as it is.

    Returns what to note of it, and how many rows were left out as erased.
    """
    fresh, revisions = delivery.segments, []
    if fresh and change.draft.schema.ids:
        fresh, revision = _sorted_out(change, delivery, replacing)
        revisions.append(revision)
    if delivery.labels:
        revisions.append(_relabelling(change, delivery.labels))
    start = change.draft.manifest.next_serial
    change.append(fresh)
    middle = change.draft.manifest.next_serial
    for segments, serials, successors, _ in revisions:
        change.remove(serials, change.draft.manifest.next_serial + successors)
        change.append(segments)
    stop, n_erased = change.draft.manifest.next_serial, sum(revision.n_erased for revision in revisions)
    return Note("ingest" if stop > start else MOVED, stop - start, stop - middle), n_erased
