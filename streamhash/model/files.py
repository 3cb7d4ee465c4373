"""Open the files of a fit, and give a model the files that it does not have yet."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import ArrayLike
from streamhash.data.dataset import Added
from streamhash.data.history import examples_in, is_followed, open_data_set, receipts_in, require_deletions_kept
from streamhash.data.ledger import MOVED, FilePlan, FileVersion, Ledger, files_in, named_files, rows_key_of
from streamhash.data.opening import select_stored
from streamhash.data.read import open_units, require_labels, with_own_votes
from streamhash.data.spool import require_new_bags
from streamhash.formats import Unit, Units, find_units, require_files
from streamhash.formats.sources import Paths
from streamhash.model.cursor import advance, heirs, model_serials, within
from streamhash.model.model import Model, Voters
from streamhash.settings import option
from streamhash.storage.change import Admission
from streamhash.storage.identity import all_erased
from streamhash.storage.manifest import Cursor, Manifest, Note
from streamhash.storage.paths import Options, open_files
from streamhash.storage.snapshot import NO_SUCCESSOR, Snapshot
from streamhash.storage.store import Store
from streamhash.tables.examples import EmptyFileError, Examples
from streamhash.tables.options import ReadOptions, ReadState, with_companions

logger = logging.getLogger(__name__)


def open_to_fit(store: Store, paths: Paths | ArrayLike, options: ReadOptions, storage_options: Options) -> Examples:
    """Open rows with labels, and each file's once. Their origin names the files, so that `add_files` skips those."""
    units, ledger = with_own_votes(find_units(paths, options, storage_options), ReadState.start(options)), Ledger([])
    versions = ledger.versions_of([*units.rows, *units.votes])
    files = {tuple(unit): own for unit, own in zip([*units.rows, *units.votes], versions, strict=True)}
    own_files = [unit for unit in units.rows if unit[0].is_file]
    plan = ledger.plan(own_files, [files[tuple(unit)] for unit in own_files])
    if not units.are_long:
        plan.require_unchanged("Leave one of the two out.")
    new, rows_keys = {tuple(unit) for unit, _ in plan.new}, set[str]()

    def keys_of(unit: Unit, examples: Examples | None) -> list[str] | None:
        keys = [version.key for version in files[tuple(unit)]]
        if examples is None and unit in units.votes:
            return keys + [version.votes_key for version in files[tuple(unit)]]
        if not keys or examples is None or units.votes:
            return keys
        if (key := rows_key_of(examples)) in rows_keys:
            return None
        rows_keys.add(key)
        return [*keys, key]

    distinct = [unit for unit in units.rows if tuple(unit) in new or not unit[0].is_file]
    kept = units if units.are_long else units._replace(rows=distinct)
    examples = open_units(kept, ReadState.start(options), keys_of, store.snapshot)
    require_labels(examples, units.first)
    if not examples.origin.position:
        require_deletions_kept(store, files_in(examples.origin.files), bool(examples.ids))
    return examples


class _Addition(NamedTuple):
    """Files that go into a model in one commit."""

    unit: Unit  # the first of them, or the data set that has their rows
    files: list[FileVersion]
    open: Callable[[], Examples]
    # If the model follows that data set, notes in a draft that so many of its rows have just been appended.
    advance: Callable[[int, Snapshot], Manifest] | None = None
    votes: Sequence[FileVersion] = ()  # those of the files that hold votes


def add_files(
    store: Store, paths: Paths, options: ReadOptions, storage: Options, voters: Voters, replacing: bool, force: bool
) -> Added:
    """Append the rows of the files that a model lacks, each file in a commit of its own."""
    model = Model(store, store.catch_up())  # others may have added some of the files
    reading = ReadState.start(options, model.schema)
    require_files("add_files", paths, reading.options.labels_from)
    if not model.schema.ids and reading.options.ids is None:  # the model numbers its rows itself
        reading = replace(reading, roles=with_companions(["features", "labels"]))
    found = with_own_votes(find_units(paths, reading.options, storage), reading)
    units, vote_units = [] if found.are_long else found.rows, found.votes
    ledger, named, additions = Ledger(model.snapshot.keys, store.files.location), named_files(paths), []
    for unit, versions in zip(units, ledger.versions_of(units), strict=True):
        if unit[0].is_file:
            additions.append(_of_files([unit], versions, reading))
        else:
            additions += _receipts(unit, reading, model.snapshot, replacing)
            named |= {version.location for one in additions if one.unit is unit for version in one.files}
    files = ledger.plan(additions, [addition.files for addition in additions], replacing, named)
    votes = ledger.plan_votes(vote_units, bool(reading.raters), replacing)
    new, n_erased = [addition for addition, _ in files.new], 0
    if vote_units:
        if replacing and votes.new:  # any item's labels may have changed
            new, files.n_skipped = additions, 0
        new, n_erased = _with_votes(new, found, reading, votes, model.snapshot, replacing)
    elif model.schema.bag:
        new = _bags_together(new, reading)

    n_rows = n_files = 0
    copies: list[FileVersion] = []
    for addition in new:
        try:
            examples = addition.open()
        except EmptyFileError:  # it is not noted, so that it may still be filled
            if len(additions) == 1:
                raise
            continue
        may_be_copy = addition.unit[0].is_file and not vote_units and files.insisted.isdisjoint(addition.files)
        key = rows_key_of(examples) if may_be_copy else None
        if key in store.snapshot.keys:
            copies += addition.files
            continue
        n_added, n_left_out = _append(model, addition, examples, key, voters, replacing, force)
        n_rows, n_erased = n_rows + n_added, n_erased + n_left_out
        n_files += len(addition.files) if n_added else 0
    if moved := files.moved + votes.moved + copies:
        with model.change("add") as change:
            change.note({version.key: Note(MOVED) for version in moved})
            change.commit()
    advice = f"Put new rows in a file of their own, or pass {option('replace', True)} to update rows by their ids."
    files.require_unchanged(advice)
    return Added(rows=n_rows, files=n_files, skipped=files.n_skipped + votes.n_skipped + len(copies), erased=n_erased)


def _append(
    model: Model, addition: _Addition, examples: Examples, key: str | None, voters: Voters, replacing: bool, force: bool
) -> tuple[int, int]:
    """Return how many rows went in, and how many were left out as erased. `key` is that of the rows."""
    source, where = addition.unit[0], addition.files[0].location
    require_labels(examples, source)
    examples.schema.require_suitable(model.manifest.kind, bool(model.schema.bag))
    if source.is_file and not replacing:
        advice = f"Add all rows of a bag in one run, or pass {option('replace', True)} to replace the bag whole."
        require_new_bags(examples, model.snapshot, advice)
    keys = [version.key for version in addition.files if version.key not in model.snapshot.keys]
    with model.change("add") as change:
        examples = examples.conform(model.schema, str(source), model.name)
        if not (n_rows := model.append(change, examples, voters, Admission(where, replacing), keys)):
            return 0, 0
        if change.n_erased == n_rows and source.is_file:
            raise all_erased(where)
        if key:
            change.claim([key], Note(MOVED))
        change.note({version.votes_key: Note(MOVED) for version in addition.votes})
        if addition.advance:
            change.apply(partial(addition.advance, n_rows))
        if not model.commit(change, voters, force, bool(examples.weights)):
            return 0, 0
    logger.info("Added %d rows from %s", n_rows - change.n_erased, where)
    return n_rows - change.n_erased, change.n_erased


def _of_files(units: Sequence[Unit], files: list[FileVersion], reading: ReadState) -> _Addition:
    """These are a commit of their own, and so report their own bad rows."""
    return _Addition(units[0], files, partial(open_units, Units(units), reading.with_new_log()))


def _receipts(unit: Unit, reading: ReadState, model: Snapshot, replacing: bool) -> Iterator[_Addition]:
    """An ingested data set stands for the live rows of the files that it came from."""
    data = open_data_set(open_files(unit[0].location, unit[0].options)).snapshot
    cursor = model.manifest.cursor
    cursor = cursor if cursor and is_followed(cursor, data) else None
    receipts, held = receipts_in(data), []

    def open_rows(serials: range) -> Examples:
        return select_stored(examples_in(data, [serials]), reading, data.files.location)

    for files, fresh, revised in receipts:
        serials = range(fresh.start, revised.stop) if replacing else fresh
        if is_known := all(version.key in model.keys for version in files):
            held.append(range(fresh.start, revised.stop))
        if is_known or data.n_live(serials):
            step = partial(_with_span, serials, data.manifest.n_removed) if cursor else None
            yield _Addition(unit, files, partial(open_rows, serials), step)
    if data.manifest.removals:
        _require_no_other_changes(data, cursor, held, [] if replacing else [receipt.revised for receipt in receipts])


def _with_span(serials: range, n_removed: int, n_rows: int, draft: Snapshot) -> Manifest:
    """Note in the cursor which of the data set's rows have been appended, so that a sync can find them."""
    manifest, cursor = draft.manifest, draft.manifest.cursor
    if cursor is None or any(span.start < serials.stop and serials.start < span.stop for span in cursor.spans):
        return manifest
    first = manifest.next_serial - n_rows
    agreed = manifest.tally if cursor.agreed == (first, manifest.size - n_rows) else None
    return replace(manifest, cursor=advance(cursor, [(serials, n_rows)], first, n_removed)._replace(agreed=agreed))


def _require_no_other_changes(data: Snapshot, cursor: Cursor | None, held: list[range], revised: list[range]) -> None:
    """With no cursor, a model is taken to have the rows of the files that it has noted, which are `held`."""
    removed = data.removed_since(cursor.position.n_removed if cursor else 0)
    if cursor:
        held = [range(span.start, span.stop) for span in cursor.spans]
    is_held = model_serials(cursor, data, removed.serials) >= 0 if cursor else within(held, removed.serials)
    n_deletions = np.count_nonzero(is_held & (heirs(removed) == NO_SUCCESSOR))
    are_taken = within(held, np.array([serials.start for serials in revised], np.int64))
    n_corrections = sum(data.n_live(serials) for serials, taken in zip(revised, are_taken, strict=True) if not taken)
    if n_corrections or n_deletions:
        raise ValueError(
            f"{data.files.location} has {n_corrections:,} correction(s) and {n_deletions:,} deletion(s) that add would "
            "leave out, as it takes only the rows of new files. Nothing was changed. Use sync, which takes them all."
        )


def _bags_together(additions: list[_Addition], reading: ReadState) -> list[_Addition]:
    """Return one addition for all new files, since the rows of a bag may lie in any of them."""
    tables = [addition for addition in additions if addition.unit[0].is_file]
    if len(tables) < 2:
        return additions
    files, units = [version for one in tables for version in one.files], [one.unit for one in tables]
    others = [addition for addition in additions if not addition.unit[0].is_file]
    return [*others, _of_files(units, files, reading)]


def _with_votes(
    items: list[_Addition], found: Units, reading: ReadState, votes: FilePlan[Unit], model: Snapshot, replacing: bool
) -> tuple[list[_Addition], int]:
    """Return one addition for all new files, since any vote may be for an item in any of them, and the rows erased.

    To replace rows, the votes are counted afresh, so all files of them that the model has noted must be there.
    """
    from streamhash.data.votes import LATE_VOTES, join_votes  # DuckDB is slow to import

    if stores := [addition.unit[0] for addition in items if not addition.unit[0].is_file]:
        raise ValueError(f"{stores[0]} is a data set. Give {option('labels_from')} when its files are ingested.")
    if not items and not votes.new:
        return [], 0
    if found.are_long:
        tables = found.votes if replacing else [unit for unit, _ in votes.new]
        units = Units(tables, tables)
    elif items:
        units = Units([addition.unit for addition in items], found.votes)
    else:
        raise ValueError(f"{votes.new_files[0].location} is new, but none of the items are. {LATE_VOTES}")
    joined = join_votes(units, reading, model, [unit for unit, _ in votes.new], replacing)
    if replacing and joined.n_replaced:
        Ledger(model.keys, model.files.location).require_all_votes(found.votes)
    reading.bad_rows.report()
    files = dict.fromkeys([*(version for addition in items for version in addition.files), *votes.new_files])
    return [_Addition(units.rows[0], list(files), joined.only_items, votes=votes.new_files)], joined.n_erased
