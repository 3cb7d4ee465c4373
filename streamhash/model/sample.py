"""The stored rows that a network has not seen, and what their neighbours say of them.

They stand for new queries wherever a model is judged or calibrated. They are in the index, so none may count itself.
Where labels are sparse, a row keeps a column for each of its own, and lumps all others together. Its loss is the same.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from streamhash.arrays.blocks import Arrays, Block, Matrix, stack
from streamhash.arrays.labels import as_sparse_sets
from streamhash.arrays.readers import ArrayReader
from streamhash.encoders.base import Encoded
from streamhash.encoders.neural import HeldOutSample, NeuralHash, join_samples, max_rows, sample_of
from streamhash.index.rows import weighted_labels
from streamhash.index.search import serials_query
from streamhash.index.votes import totals_query
from streamhash.learning.sampling import pick_rows, picked
from streamhash.model.heads import Head, ListedRows, distances_by_margins
from streamhash.runtime import progress, queries
from streamhash.runtime.blocks import Column
from streamhash.runtime.budget import batches, release_freed_memory
from streamhash.runtime.executors import current_executor
from streamhash.runtime.passes import Rows
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import Query
from streamhash.schema import FEW_LABELS, SETS
from streamhash.storage.change import Change
from streamhash.storage.groups import read_group
from streamhash.storage.manifest import Blend, Manifest
from streamhash.storage.snapshot import Snapshot

# Makes a row of numbers for each of some rows of a sample, from those rows and from their totals.
Summarise = Callable[[HeldOutSample, np.ndarray], np.ndarray]

_OWN_COLUMNS = FEW_LABELS - 1  # any further labels of a row count among its others
_CURVES = 16  # a summary takes about so many numbers for each row and distance
_ROUNDING = 1e-6  # of labels that have been float32


def stored_sample(snapshot: Snapshot) -> HeldOutSample:
    assert snapshot.manifest.sample
    arrays = read_group(snapshot.files, snapshot.manifest.sample)
    none = np.empty((len(arrays["serials"]), 0), np.int32)
    empty: Arrays = {"columns": none, "margins": none.astype(np.uint64)}  # which format 2 lacks
    return HeldOutSample(**empty | arrays)


def lumped(sample: HeldOutSample, network: NeuralHash) -> HeldOutSample:
    """Give each row of a sample with the network's own predictions its own columns, unless it has them."""
    if sample.is_lumped:
        return sample
    labels, columns = as_sparse_sets(sample.labels), np.full((sample.size, _OWN_COLUMNS), -1, np.int32)
    rows = np.arange(sample.size).repeat(np.diff(labels.indptr))
    places = np.arange(labels.nnz) - labels.indptr[rows]
    columns[rows[places < _OWN_COLUMNS], places[places < _OWN_COLUMNS]] = labels.indices[places < _OWN_COLUMNS]
    predictions = lumped_predictions(network, sample.predictions, columns)
    return sample._replace(labels=lump(labels, columns), predictions=predictions, columns=columns)


def lump(values: Matrix, columns: np.ndarray) -> np.ndarray:
    """Return each row's values in its own columns, which it may be too narrow for, and then the sum of its others."""
    rows, places = np.nonzero((columns >= 0) & (columns < values.shape[1]))
    own = np.zeros((len(columns), columns.shape[1] + 1))
    if len(rows):
        own[rows, places] = values[rows, columns[rows, places]]
    own[:, -1] = np.maximum(0, values.sum(axis=1) - own.sum(axis=1))
    return own


def lumped_predictions(network: NeuralHash, predictions: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Do that for the probabilities that a network's predictions stand for."""
    some = batches(len(columns), network.n_labels)
    return stack([lump(network.probabilities(predictions[rows], network.n_labels), columns[rows]) for rows in some])


def flat_predictions(sample: HeldOutSample, n_labels: int) -> np.ndarray:
    """Return the lumped predictions that know only how many labels a row has on average."""
    whole = max(1e-3, np.average(sample.labels.sum(axis=1), weights=sample.shares))
    own = (sample.columns >= 0) * whole / n_labels
    return np.column_stack([own, np.maximum(0, whole - own.sum(axis=1))])


def extend_sample(change: Change, rows: Rows, network: NeuralHash) -> None:
    """Let rows that have just been appended into the sample, in proportion."""
    with progress.hidden():
        drawn = _sample_of_addition(rows, network, change.start)

    def extended(draft: Snapshot) -> Manifest:
        manifest = draft.manifest
        if drawn is None and draft.schema.n_labels == change.start.schema.n_labels:
            return manifest
        # Rows are dropped at random, so that each that stays stands for as many as it should in a store of this size.
        old, random = stored_sample(draft), np.random.default_rng([manifest.next_serial, 1])
        share = max(1.0, draft.size / max_rows(old.labels.shape[1]))
        kept = old.take(random.random(old.size) * share < old.shares)
        parts = [kept._replace(shares=np.maximum(kept.shares, share))]
        if drawn:
            serials = drawn.serials + manifest.next_serial - rows.n
            placed = drawn._replace(serials=serials, margins=drawn.margins[:, : old.margins.shape[1]])
            parts.append(placed.take(draft.is_live(serials)))  # some were replaced at once
        sample = join_samples([lumped(part, network) for part in parts] if manifest.has_sparse_labels else parts)
        return replace(manifest, sample=change.writer.write("weights", sample._asdict()))

    change.apply(extended)


def _sample_of_addition(rows: Rows, network: NeuralHash, start: Snapshot) -> HeldOutSample | None:
    """Draw the share of the sample that falls to new rows, which may be none. Its serials count those rows from 0."""
    random = np.random.default_rng(start.manifest.next_serial)
    n_columns = FEW_LABELS if start.manifest.has_sparse_labels else start.schema.n_labels
    share = max(1.0, (start.size + rows.n) / max_rows(n_columns))
    if not len(picks := pick_rows(rows.n, int(rows.n / share + random.random()), random)):
        return None
    names = [name for name in rows.columns if name != "ids"]

    def draw(*blocks_and_first_row: Block) -> list[HeldOutSample]:
        *blocks, first_row = blocks_and_first_row
        drawn = []
        for serials, *own in picked(picks, first_row, first_row + np.arange(blocks[0].shape[0]), *blocks):
            columns = dict(zip(names, own, strict=True))
            encoded = network.encode_with_margins(columns["features"])
            drawn.append(sample_of(serials, encoded, columns["labels"], network.weigh(columns)))
        return drawn

    sample = join_samples(rows.reduce(draw, names, numbered=True))
    return sample._replace(shares=sample.shares * share)


def search_for(
    snapshot: Snapshot, sample: HeldOutSample, k: int, summarise: Summarise, width: int, recall: float = 1.0
) -> np.ndarray:
    """Search a store for the rows of a sample, on a cluster if there is one.

    The totals reach far enough to leave k rows once a row and its equals are gone. Where whole days were held out,
    they lack the other rows of its day.
    """
    if sample.is_lumped or "days" in snapshot.manifest.columns:
        return _list_for(snapshot, sample, k, lambda found: summarise(found.sample, found.totals()), width, recall)
    query, row_bytes = totals_query(snapshot.apart(), 2 * k, recall), 8 * _CURVES * (snapshot.manifest.n_bits + 1)
    return _run(snapshot, sample, query, summarise, width, row_bytes)


def _run(
    snapshot: Snapshot, sample: HeldOutSample, query: Query, finish: Callable, width: int, row_bytes: int
) -> np.ndarray:
    """Return `finish(rows, *answers)` for the rows of a sample. Their numbers travel in the place of predictions."""
    reader, output = ArrayReader(np.arange(sample.size)[:, None]), Output(width, float)
    query = query.of_codes(lambda rows, *answers: finish(sample.take(rows.prediction), *answers), output, row_bytes)
    column = Column(reader, lambda numbers: Encoded(sample.codes[numbers[:, 0]], numbers[:, 0]), 8 * width)
    with current_executor(snapshot.files.in_memory) as executor:
        reader.lazy = executor.remote
    release_freed_memory()
    with progress.hidden():
        return np.asarray(queries.run(column, query, "Judging")[0])


class _ListedSample:
    """Some rows of a sample, and the stored rows that a search has listed for each."""

    def __init__(self, snapshot: Snapshot, sample: HeldOutSample, distances: np.ndarray, serials: np.ndarray) -> None:
        self.snapshot, self.sample, self.distances, self.serials = snapshot, sample, distances, serials
        own = sample.serials[:, None]
        self.is_equal = distances == sample.own_distances[:, None]  # see `Equals`
        self.is_own, self.counts = serials == own, serials != own  # the mask of the other rows that count
        if "days" in snapshot.manifest.columns:
            self.counts &= snapshot.take("days", serials) != snapshot.take("days", own)
        if sample.is_lumped:
            labels = lump(snapshot.take_sets(serials), sample.columns.repeat(serials.shape[1], axis=0))
            self.labels = labels.reshape(*serials.shape, labels.shape[1])
        else:
            self.labels = snapshot.take("labels", serials)

    def totals(self) -> np.ndarray:
        """Return the count and the sums of the votes at each distance, with each row's own among them."""
        counts = self.counts | self.is_own
        votes = weighted_labels(self.labels[counts], self.snapshot.take("weights", self.serials[counts]))
        totals = np.zeros((len(counts), self.snapshot.manifest.n_bits + 1, 1 + votes.shape[1]))
        np.add.at(totals, (counts.nonzero()[0], self.distances[counts]), np.column_stack([np.ones(len(votes)), votes]))
        return totals

    def voters(self, k: int, meeting_equals: bool) -> ListedRows:
        """Return the listed rows, of which k have a weight."""
        differs = (self.labels != self.sample.labels[:, None]).any(axis=2)
        are_met = meeting_equals & (self.is_equal & differs).any(axis=1) & (self.sample.own_distances == 0)
        counts = self.counts & (~self.is_equal | are_met[:, None])
        listed = ListedRows.of(self.snapshot, self.distances, self.serials)
        return listed._replace(weights=listed.weights * counts * (counts.cumsum(axis=1) <= k))


def _list_for(
    draft: Snapshot, sample: HeldOutSample, k: int, finish: Callable, width: int, recall: float = 1.0
) -> np.ndarray:
    """Return what a function makes of each `_ListedSample`, which is `width` numbers for each row."""
    snapshot, k = draft.apart(), k * (4 if "days" in draft.manifest.columns else 2)
    row_bytes = 8 * (3 * k + snapshot.manifest.n_bits + 1) * (sample.labels.shape[1] + _CURVES)
    query = serials_query(snapshot, k, recall=recall)
    return _run(snapshot, sample, query, lambda *found: finish(_ListedSample(snapshot, *found)), width, row_bytes)


class Equals:
    """Takes each row of a sample out of its totals, together with the others that lie as far away as it does."""

    def __init__(self, sample: HeldOutSample, totals: np.ndarray) -> None:
        own = np.column_stack([np.ones(sample.size), weighted_labels(sample.labels, sample.weights)])
        places = np.arange(sample.size), sample.own_distances
        # The count and the sums of those others, which mostly have its features.
        self.totals = np.maximum(0, totals[places] - own[:, : totals.shape[2]])
        self.totals[self.totals[:, 0] == 0] = totals[places] = 0
        weights, n_labels = self.totals[:, -1 if totals.shape[2] == own.shape[1] else 0], sample.labels.shape[1]
        differences = np.abs(self.totals[:, 1 : 1 + n_labels] - weights[:, None] * sample.labels).max(axis=1)
        # How far their mean labels are from the row's own, from 0 to 1.
        self.disagreement = np.divide(differences, weights, out=np.zeros(sample.size), where=weights > 0).clip(0, 1)
        self._are_met = (sample.own_distances == 0) & (self.disagreement > _ROUNDING)

    def put_back(self, totals: np.ndarray) -> None:
        """Count those again that a query would meet too. They have the row's very code, but are no copies of it."""
        totals[self._are_met, 0] = self.totals[self._are_met]


def answers_for(
    snapshot: Snapshot, head: Head, k: int, sample: HeldOutSample, meeting_equals: bool, recall: float = 1.0
) -> np.ndarray:
    """Predict each row of a sample from the other stored rows, with or without those that have its features."""

    def of_listed(found: _ListedSample) -> np.ndarray:
        assert head.blend
        shares = found.voters(k, meeting_equals).shares(head.blend, head.n_learned)
        of_network = (1 - shares.sum(axis=1, keepdims=True)) * found.sample.predictions
        return of_network + np.einsum("qk,qkl->ql", shares, found.labels)

    def of_totals(rows: HeldOutSample, totals: np.ndarray) -> np.ndarray:
        equals = Equals(rows, totals)
        if not head.blend:  # its codes follow the labels, so equal ones say nothing of the features
            totals[:, 0] = equals.totals
        elif meeting_equals:
            equals.put_back(totals)
        sums = np.einsum("qd,qdv->qv", head.weights(totals[:, :, 0], k), totals)
        return head.answer(sums[:, 1:], rows.predictions) if head.blend else sums[:, 1:] / sums[:, :1]

    if not (k and recall):
        return sample.predictions
    if sample.is_lumped:
        return _list_for(snapshot, sample, k, of_listed, sample.labels.shape[1], recall)
    return search_for(snapshot, sample, k, of_totals, sample.labels.shape[1], recall)


def votes_by_margins(draft: Snapshot, sample: HeldOutSample, k: int, recall: float, decays: np.ndarray) -> np.ndarray:
    """Return for each decay and row the sums of its neighbours' votes by margins, and last those of its equals."""

    def sums_of(found: _ListedSample) -> np.ndarray:
        rows, serials, counts, is_equal = found.sample, found.serials, found.counts, found.is_equal
        others, equals = (mask & (mask.cumsum(axis=1) <= k) for mask in (counts & ~is_equal, counts & is_equal))
        by_margins = distances_by_margins(rows.codes, rows.margins, found.snapshot.take("codes", serials))
        weights = np.stack([*(others * np.exp(-decay * by_margins) for decay in decays), equals], axis=1)
        votes = np.concatenate([found.labels, np.ones((*serials.shape, 1))], axis=2)
        return ((weights * found.snapshot.take("weights", serials)[:, None]) @ votes).reshape(rows.size, -1)

    width = sample.labels.shape[1] + 1
    sums = _list_for(draft, sample, k, sums_of, (len(decays) + 1) * width, recall)
    return sums.reshape(sample.size, -1, width).swapaxes(0, 1)


def shares_of_new(draft: Snapshot, sample: HeldOutSample, k: int, blend: Blend, n_learned: int) -> np.ndarray:
    """Return for each row of a lumped sample the share, by a blend's weights, of its neighbours with new labels."""

    def share(found: _ListedSample) -> np.ndarray:
        listed = found.voters(k, meeting_equals=True)
        return (listed.have_new(n_learned) * listed.shares_alone(blend.log_weight, blend.decay)).sum(1, keepdims=True)

    return _list_for(draft, sample, k, share, 1)[:, 0]


def threshold_for(snapshot: Snapshot, head: Head, k: int, recall: float, coverage: float) -> float:
    """Return the least probability in a set that covers the truth, by split conformal prediction, or 0 if unknown.

    The sample is covered more often than is asked for, by one standard error, so that new rows are likely to be too.
    """
    sample = stored_sample(snapshot)
    sample = sample.take(sample.weights > 0)
    if not sample.size:
        return 0.0
    answers = answers_for(snapshot, head, k, sample, meeting_equals=False, recall=recall)
    if head.labels.kind == SETS:  # a row is covered if its least probable label is
        chances, masses = np.where(sample.labels > 0, answers, 1).min(axis=1), sample.shares
    else:
        chances, masses = answers.ravel(), (sample.labels * sample.shares[:, None]).ravel()
    level = coverage + max(coverage / sample.size, np.sqrt(coverage * (1 - coverage) / sample.size))
    order = np.argsort(-chances)
    place = np.searchsorted(masses[order].cumsum(), level * masses.sum())
    return float(chances[order[place]]) if place < len(order) else 0.0
