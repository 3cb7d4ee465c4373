"""Give items the labels from tables of votes, in which each vote counts once."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.arrays.bags import BagReader
from streamhash.arrays.blocks import Block
from streamhash.arrays.ids import WHOLE_FLOAT
from streamhash.arrays.labels import require_within_limit
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import ArrayReader, Reader, Reordered
from streamhash.data.ledger import Ledger
from streamhash.data.opening import KeysOf, find_classes, gather, open_raw, open_stream, require_ids, require_unsettled
from streamhash.data.spool import Spool
from streamhash.data.vote_join import NO_LABEL, FoundIds, VoteBlock, VoteJoin, count_of, entries_in, open_database
from streamhash.data.vote_repeats import FORM_MASK
from streamhash.formats import Unit, Units
from streamhash.kernels.digests import mixed_words
from streamhash.runtime.scratch import ScratchFile, ScratchReader
from streamhash.schema import MAX_DENSE_LABELS, STRING, Labels, Origin, Schema, advise_text_ids, folded
from streamhash.settings import option
from streamhash.storage.digests import entries_of
from streamhash.storage.identity import all_erased
from streamhash.storage.manifest import DATASET
from streamhash.storage.snapshot import Snapshot
from streamhash.tables.arrow import as_marks, distinct
from streamhash.tables.classes import KnownClasses, sorted_classes
from streamhash.tables.examples import ROLES, Batch, EmptyFileError, Examples, Stream, no_features
from streamhash.tables.features import usual_spelling
from streamhash.tables.options import ITEMS, VOTES, Names, ReadState
from streamhash.tables.roles import is_key_column

LATE_VOTES = "A model keeps no counts to add votes to. Ingest them into a data set, and sync the model with that."

# What formats spell in their own ways, so that it says nothing about a vote: parts of a time, and zeros at the end.
_SPELLINGS = {r"(\d)t(\d\d:)": r"\1 \2", r"(z|\+00:?00)$": "", r"(\.\d*[1-9])0+$|\.0+$": r"\1", " 00:00:00$": ""}


class VoteReader:
    """Reads tables with a class in each row, or with a column for each label."""

    def __init__(self, reading: ReadState, ids: Names, salt: str) -> None:
        if reading.options.classes is not None and not reading.class_names:
            require_unsettled(reading)
        self._raters, self._salt = reading.raters, salt
        reading = reading.without_features().with_options(weights=None)
        schema = reading.schema and replace(reading.schema, weights=None)
        reading = reading.with_options(ids=ids, groups=self._raters)
        self._reading = replace(reading, roles=("labels", "ids", "groups"), schema=schema, side=VOTES)
        self._fixed = reading.class_names
        self._found: dict[str, int] = {}  # the classes by their usual spelling, numbered as they first appear
        self._cells: dict[str, None] = {}  # the ways in which they were written
        self._n_columns = 0
        self._first: tuple[np.dtype, str] | None = None  # the type of the first ids, and their file
        self._class_column: str | None = None

    def blocks(self, unit: Unit) -> Iterator[VoteBlock]:
        """Yield the votes of a file."""
        try:
            stream = open_raw(unit, self._reading, stream=True)
            if isinstance(stream, Examples):  # an array of classes is read as one-hot labels
                stream = open_stream(unit, find_classes([unit], self._reading))
        except EmptyFileError:
            return
        schema, where, n_rows = stream.schema, stream.where, 0
        others = schema.ids and schema.ids.name, schema.labels and schema.labels.column
        if schema.groups and schema.groups.name and schema.groups.name in others:
            raise ValueError(f"{option('raters', self._raters)} must be a column of its own in {where}.")
        for batch in filter(lambda batch: batch.n_rows, stream.batches):
            if (ids := batch.ids) is None:
                raise ValueError(f"Found no ids in {where}, so its labels cannot be joined. Pass {option('ids')}.")
            dtype, first_file = self._first = self._first or (ids.dtype, where)
            if ids.dtype != dtype:
                raise ValueError(f"Only one of {first_file} and {where} has integer ids. {advise_text_ids()}")
            rows, labels, amounts = self._entries(batch, stream)
            yield VoteBlock(ids[rows], labels, amounts, self._voters(batch)[rows], n_rows + rows)
            n_rows += batch.n_rows
        if schema.labels and schema.labels.column:
            self._class_column = self._class_column or schema.labels.column
        else:
            self._reading = self._reading.after(schema.without_kinds())

    def _entries(self, batch: Batch, stream: Stream) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row, the label's number and the amount of each entry."""
        where = stream.where
        for cells in batch.cells.of_role("classes").values() if batch.cells else ():
            return np.arange(batch.n_rows), self._numbers(cells, where), np.ones(batch.n_rows)
        if batch.labels is None:
            raise ValueError(
                f"Found no labels in {where}. Pass {option('classes')} if each row is one vote, or name a column for "
                f"each label with {option('labels')}."
            )
        if stream.schema.labels and stream.schema.labels.column:
            numbers = self._numbers(pa.array(stream.schema.label_names), where)
        else:
            n_columns = batch.labels.shape[1]
            self._n_columns = self._n_columns or len(self._fixed or ()) or n_columns
            if n_columns != self._n_columns:
                raise ValueError(f"{where} has {n_columns} labels, but {self._n_columns} are needed.")
            numbers = np.arange(n_columns)
        rows, columns, amounts = entries_in(batch.labels)
        return rows, np.append(numbers, NO_LABEL).astype(np.int32)[columns], amounts

    def _voters(self, batch: Batch) -> np.ndarray:
        """Return the digest of each row's rater, or else of its other columns."""
        if batch.groups is not None:
            raters = pa.array(batch.groups, pa.large_string())
            return self._digests(pc.replace_substring_regex(raters, WHOLE_FLOAT, r"\1"))
        marks = batch.cells.of_role("marks") if batch.cells and self._salt else {}
        names, voters = sorted(marks, key=folded), np.zeros(batch.n_rows, np.uint64)
        for name in names:
            cells = pc.utf8_lower(as_marks(marks[name]))
            if pc.any(pc.match_substring_regex(cells, "[.:]")).as_py():
                for pattern, usual in _SPELLINGS.items():
                    cells = pc.replace_substring_regex(cells, pattern, usual)
            voters = mixed_words(voters + self._digests(cells).view(np.uint64))
        form = 1 + zlib.crc32(repr(list(map(folded, names))).encode()) % FORM_MASK if names else 0
        return voters.view(np.int64) & ~FORM_MASK | form

    def _digests(self, cells: pa.Array) -> np.ndarray:
        names, places = distinct(cells)
        return entries_of(np.array(names, object), 0, self._salt)[places, 0].view(np.int64)

    def _numbers(self, cells: pa.Array, where: str) -> np.ndarray:
        names, places = distinct(cells)
        if self._fixed:
            return np.array(list(map(KnownClasses(self._fixed, where).number_of, names)), np.int32)[places]
        numbers = [self._found.setdefault(usual_spelling(name), len(self._found)) for name in names]
        self._cells |= dict.fromkeys(names)
        require_within_limit(len(self._found), where, MAX_DENSE_LABELS)
        return np.array(numbers, np.int32)[places]

    def labels(self) -> tuple[Labels, np.ndarray]:
        """Return the labels, and the column of each label's number, once all votes have been read.

        `NO_LABEL` has a column of its own, after the others.
        """
        names = self._reading.class_names
        columns = np.arange(1 + (self._n_columns or len(self._fixed or ())))
        if self._found:
            names = sorted_classes(self._cells)
            places = {usual_spelling(name): place for place, name in enumerate(names)}
            columns = np.array([*map(places.__getitem__, self._found), len(places)])
        named = tuple(names) if names else None
        return Labels(len(columns) - 1, named, column=self._class_column, raters=self._raters), columns


class Joined(NamedTuple):
    """What a join has made."""

    # The items, and the ids of the other stored rows whose votes have changed. Each has all its labels and, if it is
    # for a data set, its votes. Either may be None.
    items: Examples | None
    late: Examples | None
    where: str  # what messages call the files of votes
    # How many rows of items and of votes were left out as erased, and how many items the store has already.
    n_erased: int
    n_replaced: int

    def only_items(self) -> Examples:
        """Return the items for a model, which can take no votes for its stored rows."""
        if self.late and self.late.ids:
            ids = FoundIds(0, self.late.n_rows, self.late.ids.read(0, 1).tolist()[0]).in_words()
            raise ValueError(f"Found votes in {self.where} for {ids}, that the store has already. {LATE_VOTES}")
        if self.items is None:
            raise ValueError(f"No item is left that has a vote in {self.where}.")
        return self.items


def join_votes(
    units: Units,
    reading: ReadState,
    store: Snapshot | None,
    new: Sequence[Unit],
    replaces: bool = False,
    salt: str | None = None,
    keys_of: KeysOf | None = None,
) -> Joined:
    """Count the votes for some items, and for the rows of a store, whose place an item takes if it `replaces`.

    The store has not taken in the `new` files of votes. The others count only for items that it has no counts of.
    A data set, which is to keep the votes, gives its `salt`.
    """
    options, files = reading.options, _distinct([*(unit for unit in units.votes if unit not in new), *new], reading)
    items = _open_items(units, reading, keys_of)
    of_items = _name_of(units.rows) if units.rows else "the data set"
    of_votes = _name_of(new or files)
    require_ids(items, of_items)
    assert items.ids
    bag = items.schema.bag or (store.schema.bag if store else None)
    has_bags, has_counts = bool(bag), bool(store and store.manifest.kind == DATASET)
    bag_column = (bag.name if bag.name and not is_key_column(bag.name) else "bag*") if bag else None
    ids = options.ids or items.ids.name or options.bag or bag_column
    reader = VoteReader(reading, ids, salt or ("0" * 64 if reading.raters or len(files) > 1 else ""))
    with open_database() as database:
        join = VoteJoin(database, items.ids.dtype, of_items, of_votes, reading.bad_rows)
        if units.rows:
            join.add_items(items, units.are_long)
        join.add_files(map(reader.blocks, files), first_new=sum(unit not in new for unit in files))
        labels, columns = reader.labels()
        n_erased = join.look_up(store, units.are_long) if store else 0
        join.leave_out_counted(recounting=replaces and not has_counts)
        if store and has_counts:
            store.schema.require_alike(Schema(labels=labels, ids=items.schema.ids), of_votes, store.files.location)
            join.add_stored(store)
        n_replaced = join.settle_stored_items(replaces, units.are_long, has_counts)
        join.count_once(bool(labels.raters), has_bags and bool(labels.column), files, bool(store and store.size))
        join.drop_unmatched(has_bags)
        is_kept, late_ids = join.kept_items(), _spooled(join.late_ids())
        n_items = int(np.count_nonzero(is_kept))
        if not (n_rows := n_items + (late_ids.shape[0] if late_ids else 0)):
            if n_erased and not join.found("stored").n_ids:
                raise all_erased(of_items if units.rows else of_votes)
            return Joined(None, None, of_votes, n_erased, 0)
        blocks = (block[:, :-1] for block in join.sums(n_rows, columns))
        sums = _spooled((block > 0).astype(np.int8) if has_bags else block for block in blocks)
        votes = _spooled(join.votes(n_rows, columns)) if salt else None

    def labelled(rows: Examples, start: int, stop: int) -> Examples:
        own = [one and (one if stop - start == n_rows else one.slice(start, stop)) for one in (sums, votes)]
        return replace(rows.with_schema(labels=labels), labels=own[0], votes=own[1])

    found = late = None
    if n_items:
        kept = items if is_kept.all() else _only(items, is_kept)
        found = replace(labelled(kept, 0, n_items).only(reading.roles), origin=Origin(items.origin.files))
    if late_ids:
        stored = Examples(Schema(ids=items.schema.ids), no_features(n_rows - n_items), ids=late_ids)
        late = labelled(stored, n_items, n_rows)
    return Joined(found, late, of_votes, n_erased, n_replaced)


def _distinct(files: list[Unit], reading: ReadState) -> list[Unit]:
    """Leave out the files that have the bytes of an earlier one. With raters, those do no harm."""
    if len(files) == 1 or reading.raters:
        return files
    firsts: dict[object, Unit] = {}
    for unit, versions in zip(files, Ledger([]).versions_of(files), strict=True):
        firsts.setdefault(tuple(version.content for version in versions) or unit[0].location, unit)
    return list(firsts.values())


def _open_items(units: Units, reading: ReadState, keys_of: KeysOf | None) -> Examples:
    if not units.rows:
        assert reading.schema
        ids = np.empty(0, object if reading.schema.id_kind == STRING else np.int64)
        return Examples(Schema(ids=reading.schema.ids), no_features(0), ids=ArrayReader(ids))
    roles = (*(role for role in reading.roles if role != "labels"), "ids")
    reading = reading if units.are_long else reading.with_options(labels=None, classes=None)
    items = gather(units.rows, replace(reading, roles=roles, side=ITEMS), keys_of)
    if units.are_long and items.schema.bag:
        raise ValueError(
            f"A row of {units.first} cannot be both an instance of a bag and a vote. Put the votes in a table of their "
            f"own, and pass it as {option('labels_from')}."
        )
    return items


def _spooled(blocks: Iterator[Block]) -> Reader | None:
    reader = None
    for block in blocks:
        reader = reader or ScratchReader(ScratchFile(), block[:0])
        reader.append(block)
    return reader


def _name_of(units: Sequence[Unit]) -> str:
    return str(units[0][0]) if len(units) == 1 else f"{units[0][0]} and {count_of(len(units) - 1, 'more file')}"


def _only(items: Examples, is_kept: np.ndarray) -> Examples:
    if not isinstance(bags := items.features, BagReader):
        batches = (batch.take(np.flatnonzero(is_kept[rows.start : rows.stop])) for rows, batch in items.batches())
        return Spool().rows(Stream(items.schema, "the items", batches))
    sizes = np.diff(bags.offsets)
    instances = Reordered(bags.inner, ArrayReader(np.flatnonzero(is_kept.repeat(sizes))))
    others = (getattr(items, role) for role in ROLES[1:])
    readers = (reader and ArrayReader(reader.read(0, len(sizes))[is_kept]) for reader in others)
    return Examples(items.schema, BagReader(instances, offsets_of(sizes[is_kept])), *readers)
