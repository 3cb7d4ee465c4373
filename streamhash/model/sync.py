"""Keep a model up to date with its data set: take in what has changed, or learn from it again."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from streamhash.arrays.blocks import stack
from streamhash.data.history import all_examples_in, examples_in, fresh_rows, is_followed, open_data_set, position_of
from streamhash.encoders.base import Encoded
from streamhash.errors import ConflictError, RejectedChangeError, warn
from streamhash.model.checks import require_learning, require_no_worse
from streamhash.model.cursor import advance, advise_afresh, heirs, is_ahead_of_rollback, model_serials, untaken, within
from streamhash.model.model import Method, Model, Voters
from streamhash.model.sample import lump, lumped, lumped_predictions
from streamhash.schema import KINDS_IN_WORDS
from streamhash.settings import option
from streamhash.storage.change import SYNCED, Admission, OvertakenError
from streamhash.storage.files import Files
from streamhash.storage.manifest import Cursor, Manifest, Span
from streamhash.storage.paths import open_files
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import Store

logger = logging.getLogger(__name__)

_ATTEMPTS = 20


@dataclass(frozen=True, kw_only=True)
class Synced:
    """What one call of `sync` changed in a model.

    Attributes
    ----------
    added, replaced, deleted : int
        The numbers of rows, or of bags, that are new, that have been corrected, and that are gone.

    Examples
    --------
    >>> import tempfile
    >>> import pandas as pd
    >>> import streamhash as sh
    >>> folder = tempfile.mkdtemp()
    >>> table = pd.DataFrame({"id": range(40), "x": [0, 1] * 20, "label_a": [9, 2] * 20, "label_b": [1, 8] * 20})
    >>> table.to_csv(f"{folder}/monday.csv", index=False)
    >>> data = sh.ingest(f"{folder}/monday.csv", f"{folder}/data.zarr", ids="id")
    >>> model = sh.fit_files(sh.BCLDL(n_bits=8), f"{folder}/data.zarr")
    >>> data.delete([7])
    1
    >>> model.sync(data).deleted
    1
    """

    __module__ = "streamhash"

    added: int
    replaced: int
    deleted: int


@dataclass(frozen=True)
class _SyncPlan:
    """What a sync does besides taking the rows that its cursor lacks."""

    cursor: Cursor  # what the model has taken so far
    counts: Synced  # what the user is told, where `added` is left at 0 if it follows from the new rows
    # The model's serial numbers of the rows that go, and the number from which all of its present rows go.
    dropped: np.ndarray
    drop_from: int | None = None
    # The data set's serial numbers of new rows that the model does not get.
    kept_out: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    agrees: bool = True  # whether all of the model's rows will be the data set's
    warning: str | None = None  # what the user should know once it is done


def _open_both(store: Store, files: Files) -> tuple[Model, Snapshot]:
    """Open the newest commit of a model and of its data set. The model comes first, so that it cannot be ahead.

    A data set that is not the model's is refused, and so is one that has no labels, or other ids or columns.
    """
    model = Model(store, store.catch_up())
    data, cursor, where = open_data_set(files).snapshot, model.manifest.cursor, files.location
    if cursor and not is_followed(cursor, data) and not is_ahead_of_rollback(model.manifest, data):
        cause = "is another data set than the one that the model follows, or has been ingested afresh since"
        if cursor.position.generation == data.manifest.generation:
            cause = "lacks changes that the model has taken from it, so it must be an older or a separate copy"
        raise ValueError(f"{where} {cause}. Nothing was changed. {advise_afresh()}")
    if model.manifest.n_bits and model.manifest.schema.id_kind != data.schema.id_kind:
        own, other = (KINDS_IN_WORDS[one.schema.id_kind] for one in (model.manifest, data))
        problem = f"The model has {own} ids, but {where} has {other} ids, so their rows cannot be matched."
        raise ValueError(f"{problem} {advise_afresh()}")
    if data.schema.labels is None:
        raise ValueError(f"{where} has no labels. Ingest its files again with {option('labels')}.")
    model.conform(examples_in(data, []), where)  # which refuses other columns
    return model, data


def sync(store: Store, files: Files, voters: Voters, force: bool) -> Synced:
    """Give a model, in one commit, whatever the data set in these files has gained, corrected or lost."""
    for _ in range(_ATTEMPTS):
        try:
            return _sync(*_open_both(store, files), voters, force)
        except OvertakenError:
            logger.info("Another writer changed %s during a sync. Starting again.", store.files.location)
    raise ConflictError(f"Other writers kept changing {store.files.location}, so nothing was synced. Run it again.")


def _sync(model: Model, data: Snapshot, voters: Voters, force: bool) -> Synced:
    start, cursor = model.manifest, model.manifest.cursor
    if cursor is None or is_ahead_of_rollback(start, data) or _has_files_by_other_ways(model.snapshot, data, cursor):
        plan = _plan_by_ids(model, data, force)
    else:
        plan = _plan_by_serials(model, data, cursor)
    taken, checked = _new_rows(data, untaken(plan.cursor, data))
    n_new, counts = sum(n_rows for _, n_rows in taken), plan.counts
    if plan.drop_from is not None and counts.added < n_new:  # the model has had some of them all along
        checked = []

    def advanced(draft: Snapshot) -> Manifest:
        first = draft.manifest.next_serial - n_new
        spans = advance(plan.cursor, taken, first, data.manifest.n_removed).spans
        agreed = draft.manifest.tally if plan.agrees and first == start.next_serial else None
        n_deleted = draft.manifest.n_deleted + plan.counts.deleted
        return replace(draft.manifest, cursor=Cursor(position_of(data), spans, agreed), n_deleted=n_deleted)

    with model.change("sync") as change:
        change.apply(partial(_require_as_planned, start, plan))
        change.remove(plan.dropped)
        if plan.drop_from is not None:
            change.remove_from(plan.drop_from)
        if n_new:
            rows = model.conform(examples_in(data, [serials for serials, _ in taken]), data.files.location)
            with_new = advance(plan.cursor, taken, start.next_serial, data.manifest.n_removed)
            without = model_serials(with_new, data, plan.kept_out)
            model.append(change, rows, voters, Admission(data.files.location), checked=checked, without=without)
        n_added = n_new - counts.replaced - len(plan.kept_out) if plan.drop_from is None else counts.added
        counts = replace(counts, added=n_added - change.n_erased)
        change.note(dict.fromkeys(data.keys, SYNCED))
        change.apply(advanced)
        try:
            model.commit(change, voters, force, bool(model.schema.weights))
        except RejectedChangeError as error:
            raise RejectedChangeError(
                f"{error} If not, they are still in {data.files.location}: correct them there with "
                f"{option('replace', True)}, or find the commit before them in its history and roll it back."
            ) from None
    if plan.warning:
        warn(plan.warning)
    return counts


def _require_as_planned(start: Manifest, plan: _SyncPlan, store: Snapshot) -> None:
    """Rows that others have added do no harm, unless the plan names rows by numbers that those have taken."""
    newest = store.manifest
    has_lost = newest.next_serial - newest.size != start.next_serial - start.size
    has_grown = newest.next_serial != start.next_serial
    if newest.cursor != start.cursor or has_lost or (has_grown and (plan.drop_from is not None or len(plan.kept_out))):
        raise OvertakenError


def _new_rows(data: Snapshot, ranges: Sequence[range]) -> tuple[list[tuple[range, int]], list[range]]:
    """Count the live rows in each range, and find where those that are no corrections lie among them all."""
    fresh, taken, checked, n_rows = fresh_rows(data), [], [], 0
    for serials in ranges:
        ends = {end for one in fresh for end in (one.start, one.stop) if end in serials} | {serials.start, serials.stop}
        first = n_rows
        for part in map(range, sorted(ends), sorted(ends)[1:]):
            n_live = data.n_live(part)
            if within(fresh, np.array([part.start]))[0]:
                checked.append(range(n_rows, n_rows + n_live))
            n_rows += n_live
        taken.append((serials, n_rows - first))
    return taken, checked


def _has_files_by_other_ways(model: Snapshot, data: Snapshot, cursor: Cursor) -> bool:
    """Say whether a model with no ids was given files of the data set directly. Only a comparison finds their rows."""
    if data.schema.ids or model.manifest.next_serial == sum(span.n_rows for span in cursor.spans):
        return False
    starts = np.array([serials.start for serials in fresh_rows(data, model)], np.int64)
    return bool(within(untaken(cursor, data), starts).any())


def _plan_by_serials(model: Model, data: Snapshot, cursor: Cursor) -> _SyncPlan:
    """Plan from the data set's log. Only a model that has been changed alone needs its ids looked at."""
    pending = data.removed_since(cursor.position.n_removed)
    held, successors = model_serials(cursor, data, pending.serials), heirs(pending)
    is_live = model.snapshot.is_live(held)
    n_replaced = len(np.unique(successors[is_live & within(untaken(cursor, data), successors)]))
    counts = Synced(added=0, replaced=n_replaced, deleted=int(is_live.sum()) - n_replaced)
    plan = _SyncPlan(cursor, counts, held[is_live])
    if cursor.agreed == model.manifest.tally:
        return plan
    if not data.schema.ids:
        stay = f"Rows were added or deleted in the model alone, and not in {data.files.location}. They stay so."
        return replace(plan, agrees=False, warning=stay)
    from streamhash.model.diff import Divergence  # pandas is slow to import

    found = Divergence(model, data, cursor)
    counts = replace(counts, replaced=n_replaced + len(found.replaced), deleted=counts.deleted + len(found.deleted))
    dropped = np.concatenate([plan.dropped, found.replaced, found.deleted])
    agrees = not found.lasting and not found.n_own
    warning = f"{found.lasting.explained(data)} Until then, a refit is refused." if found.lasting else None
    return _SyncPlan(cursor, counts, dropped, kept_out=found.kept_out, agrees=agrees, warning=warning)


def _plan_by_ids(model: Model, data: Snapshot, force: bool) -> _SyncPlan:
    """Plan from a full comparison. The model keeps its rows as far as they are the data set's, in the same order."""
    from streamhash.model.diff import Comparison

    found, where = Comparison(model, data), data.files.location
    ambiguous = f"The model has no record of following {where}, and comparing them by id is ambiguous."
    if found.repeated.count:
        raise ValueError(f"{ambiguous} There are {found.repeated}, whose id is not theirs alone. {advise_afresh()}")
    is_undoing = is_ahead_of_rollback(model.manifest, data)
    if found.changes and not is_undoing:
        raise ValueError(f"{ambiguous} {found.changes.explained(data)}")
    if found.untraced.count > found.n_forgotten and not (is_undoing or force):
        raise RejectedChangeError(
            f"The model has {found.untraced}, that {where} lacks and has never deleted, so nothing was changed. Ingest "
            f"those rows, or pass {option('force', True)} to delete them from the model."
        )
    n_alike, removed = found.n_alike, data.removed_since(0).serials
    cursor = Cursor(position_of(data)._replace(next_serial=0, n_removed=0), (Span(0, n_alike, 0, n_alike, 0, 0),), None)
    counts = Synced(added=found.missing.count, replaced=found.differing.count, deleted=found.extra.count)
    return _SyncPlan(cursor, counts, removed[removed < n_alike], drop_from=n_alike)


def refit(store: Store, files: Files, method: Method, voters_of: Callable[[Model], Voters] | None) -> Model:
    """Learn a model again from its data set, unless that would discard changes that were made in the model alone.

    Given a function for each one's voters, the new model is judged against the old.
    """
    model, data = _open_both(store, files)
    old, cursor = model.manifest, model.manifest.cursor
    # Its commit fails if any row has changed since the ones that are compared here.
    created = Store.create(open_files(None) if store.files.in_memory else store.files, True, replaced=model.snapshot)
    if old.n_bits and not (cursor and cursor.agreed == old.tally):
        from streamhash.model.diff import Comparison, Divergence

        found = Divergence(model, data, cursor) if cursor and data.schema.ids else Comparison(model, data)
        if found.changes:
            raise ValueError(f"A refit would discard changes, so nothing was done. {found.changes.explained(data)}")
    judge = voters_of and partial(_judge_refit, model, data, voters_of)
    return Model.fit(created, model.conform(all_examples_in(data), files.location), method, old, judge)


def _judge_refit(old: Model, data: Snapshot, voters_of: Callable[[Model], Voters], new: Model) -> None:
    """Compare the two on rows of the old model that the data set still has with the same labels."""
    before, after = (model.contender(voters_of(model)) for model in (old, new))
    require_learning(before, after)
    sample = before.sample()
    serials = data.find(old.snapshot.ids_of(sample.serials))
    order = np.argsort(serials)[np.sort(serials) >= 0]
    order = order[np.unique(serials[order], return_index=True)[1]]  # an old store may have several rows with an id
    if not len(order):
        return
    rows = examples_in(data, [range(serial, serial + 1) for serial in serials[order].tolist()])
    examples = new.conform(rows, data.files.location)
    is_lumped = sample.is_lumped or new.manifest.has_sparse_labels or new.schema.n_labels > old.schema.n_labels
    columns, encoded, labels = examples.columns(is_lumped), [], []
    for _, batch in examples.only(["features", "labels"]).batches():
        encoded.append(Encoded(*new.encoder.encode_and_predict(columns["features"].prepare(batch.features))))
        labels.append(columns["labels"].prepare(batch.labels))
    sample, again = sample.take(order), Encoded.stacked(encoded)
    predictions, true = sample.predictions if again.prediction is None else again.prediction, stack(labels)
    if is_lumped:
        sample = lumped(sample, old.network)
        predictions, true = lumped_predictions(new.network, predictions, sample.columns), lump(true, sample.columns)
    same_rows = sample._replace(codes=again.codes, predictions=predictions, own_distances=0 * sample.own_distances)
    is_untouched = (np.abs(true - sample.labels) < 1e-5).all(axis=1)
    require_no_worse(before, sample.take(is_untouched), after, same_rows.take(is_untouched))
