"""Work out and write what a file changes in a data set: rows that replace others, and new labels for stored rows."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import BagBlock
from streamhash.arrays.labels import dense_if_few
from streamhash.arrays.readers import Reader
from streamhash.data.history import batches_at, examples_in
from streamhash.data.ledger import MOVED
from streamhash.data.workers import write_batches
from streamhash.runtime.blocks import Column, cut
from streamhash.runtime.budget import current_budget
from streamhash.storage.change import Change
from streamhash.storage.digests import numbers_of
from streamhash.storage.identity import RepeatCount, all_erased, ids_to_match, match_ids
from streamhash.storage.ids import Bucket, IdBlock
from streamhash.storage.manifest import Note, Segment
from streamhash.storage.snapshot import Snapshot
from streamhash.tables.bad_rows import BadRowLog
from streamhash.tables.examples import Batch, Examples

# A later row of the file has the same id; the id has been erased; no stored row has it; or one has.
_SUPERSEDED, _ERASED, _FRESH, _MATCHED = range(4)
_MATCH_BYTES = 48  # two numbers for each stored row that is replaced, and their copies while they are sorted


class NewLabels(NamedTuple):
    """New labels for stored rows."""

    rows: Examples  # the ids, the labels, and perhaps the weights and the votes
    where: str  # what messages call them
    bad_rows: BadRowLog  # decides on the ids that no row has


class _Revision(NamedTuple):
    """New rows, the rising serial numbers of the stored rows that they replace, and the new row for each of those.

    It also counts the rows that were left out, as their ids have been erased.
    """

    segments: list[Segment]
    serials: np.ndarray
    successors: np.ndarray
    n_erased: int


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


def _sorted_out(
    change: Change, written: Sequence[Segment], where: str, replacing: bool
) -> tuple[Sequence[Segment], _Revision]:
    """Sort the rows of a file, which have been written as they came, into new ones and replacements."""
    data = change.draft
    rows = examples_in(data.with_segments(written), with_votes=True)
    assert rows.ids
    states, serials, replacements = _match(data, rows.ids, where, replacing)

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
    data, ids = change.draft, labels.rows.ids
    assert ids
    states, serials, rows = _match(data, ids, labels.where)
    if len(unknown := np.flatnonzero(states == _FRESH)):
        (example,) = ids.read_rows(unknown[:1]).tolist()
        what = f"{len(unknown):,} id(s) in {labels.where} that {data.files.location} lacks, such as {example!r:.80}"
        labels.bad_rows.drop_all(what, "Labels alone cannot make a row, so the file was not taken in. ")

    def batches() -> Iterator[Batch]:
        start = 0
        for batch in batches_at(data, serials):
            yield _relabelled(batch, labels.rows, rows[start : start + batch.n_rows])
            start += batch.n_rows

    segments = write_batches(batches(), data.schema, change.writer)
    return _Revision(segments, serials, np.arange(len(serials)), int(np.count_nonzero(states == _ERASED)))


def _relabelled(block: Batch, given: Examples, rows: np.ndarray) -> Batch:
    assert given.labels
    labels = dense_if_few(given.labels.read_rows(rows))
    return block._replace(
        labels=(labels > 0).astype(np.int8) if isinstance(block.features, BagBlock) else labels,
        weights=given.weights.read_rows(rows) if given.weights else block.weights,
        votes=given.votes.read_rows(rows) if given.votes else block.votes,
    )


def are_all_new(data: Snapshot, written: Sequence[Segment]) -> bool:
    """Say whether written rows can go in as they are, since no id is repeated, stored or erased."""
    given = ids_to_match(data, written)
    return not given.size or not any(len(found) for match in match_ids(data, given) for found in match)


def revise(
    change: Change, written: Sequence[Segment], where: str, replacing: bool, labels: NewLabels | None
) -> tuple[Note, int]:
    """Add written rows and then new labels, or refuse them and leave the change as it is.

    Returns what to note of it, and how many rows were left out as erased.
    """
    fresh, revisions = written, []
    if written and change.draft.schema.ids:
        fresh, revision = _sorted_out(change, written, where, replacing)
        revisions.append(revision)
    if labels:
        revisions.append(_relabelling(change, labels))
    start = change.draft.manifest.next_serial
    change.append(fresh)
    middle = change.draft.manifest.next_serial
    for segments, serials, successors, _ in revisions:
        change.remove(serials, change.draft.manifest.next_serial + successors)
        change.append(segments)
    stop, n_erased = change.draft.manifest.next_serial, sum(revision.n_erased for revision in revisions)
    return Note("ingest" if stop > start else MOVED, stop - start, stop - middle), n_erased
