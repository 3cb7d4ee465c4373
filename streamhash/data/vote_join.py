"""Join votes to their items in DuckDB, which spills to the scratch folder what does not fit the budget.

Every query is fixed text and our own numbers. Users' ids reach DuckDB only as data, and their names not at all.

A data set keeps each row's votes in a ragged column, so that a later file can be compared with them when their own
files are gone, and so that they go with their row. It has a salted digest in the place of a rater's name.
"""

import logging
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from streamhash.arrays.blocks import BagBlock, Block, as_dense
from streamhash.arrays.ids import is_integer_id
from streamhash.arrays.offsets import offsets_of
from streamhash.data.history import batches_at
from streamhash.data.ledger import row_prints
from streamhash.data.vote_repeats import FORM_MASK, one_row, settle_repeats
from streamhash.formats import Unit
from streamhash.runtime.blocks import Column, cut
from streamhash.runtime.budget import current_budget
from streamhash.runtime.scratch import ScratchError, scratch_folder, scratch_subfolder
from streamhash.runtime.threads import thread_count
from streamhash.schema import advise_text_ids
from streamhash.settings import option
from streamhash.storage.identity import ERASED, erasures
from streamhash.storage.manifest import StoredColumn
from streamhash.storage.snapshot import Snapshot
from streamhash.tables.bad_rows import BadRowLog
from streamhash.tables.examples import Batch, Examples

logger = logging.getLogger(__name__)

_BYTES_PER_THREAD = 200_000_000  # with less, DuckDB's joins and sorts may fail where they should spill
_FETCHED_VOTES = 1 << 18

NO_LABEL = -1  # stands for a row whose labels are all 0

# A stored vote has the fields of a `VoteBlock`, and the number of rows of its file. That file's own number is negative.
_STORED_VOTE = np.dtype(
    [("voter", "<i8"), ("amount", "<f8"), ("label", "<i4"), ("file", "<i4"), ("row", "<u4"), ("size", "<u4")]
)
VOTES_COLUMN = StoredColumn("int64", _STORED_VOTE.itemsize // 8, ragged=True, default=0)
_COUNTS = -(1 << 31)  # the file that the stored labels are entered under


class FoundIds(NamedTuple):
    """Some ids that a query has found: in how many rows, how many distinct ones, and one of them."""

    n_rows: int
    n_ids: int
    example: int | str | None

    def in_words(self, noun: str = "id") -> str:
        return f"{count_of(self.n_ids, noun)}, such as {self.example!r:.80}"


def count_of(number: int, noun: str) -> str:
    """Return a phrase such as "1 vote" or "1,200 votes"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


class VoteBlock(NamedTuple):
    """A block of votes, with an entry for each label of a row that is not 0."""

    id: np.ndarray
    label: np.ndarray
    amount: np.ndarray
    voter: np.ndarray  # the digest of the rater or else of the row's other columns, or 0 if it has none
    row: np.ndarray  # the number of the row in its file


class VoteJoin:
    """Tables of the items, of the votes, and of what a store knows of their ids. Call the methods in their order.

    Each step refuses what does not fit together, and calls the two sides `of_items` and `of_votes`. Files of votes are
    numbered from 0, the oldest first.
    """

    def __init__(
        self, database: duckdb.DuckDBPyConnection, id_dtype: np.dtype, of_items: str, of_votes: str, bad_rows: BadRowLog
    ) -> None:
        self._database, self._id_dtype, self._bad_rows = database, id_dtype, bad_rows
        self._of_items, self._of_votes, self._n_items = of_items, of_votes, 0
        self._first_new = 0  # the files before this one are in the store, and count only for items that it lacks
        self._files: dict[int, tuple[int, int]] = {}  # the number of rows of each, and the form of its voters
        self._all_ones, self._is_summed = True, "true"
        key = "id VARCHAR" if id_dtype == np.dtype(object) else "id BIGINT"
        database.execute(f"""
            CREATE TABLE items ({key}, place BIGINT, print UBIGINT);
            CREATE TABLE votes ({key}, label INTEGER, amount DOUBLE, voter BIGINT, row BIGINT, file BIGINT);
            CREATE TABLE stored ({key}, serial BIGINT);
            CREATE TABLE stored_prints ({key}, print UBIGINT);
            CREATE TABLE erased ({key});
            CREATE TABLE files (file BIGINT, size BIGINT, form INTEGER)""")

    def _insert(self, table: str, *columns: Block) -> None:
        arrays = [pa.array(values, pa.large_string() if values.dtype == object else None) for values in columns]
        self._database.from_arrow(pa.table(arrays, list(map(str, range(len(arrays)))))).insert_into(table)

    def _fetch(self, query: str) -> Iterator[list[np.ndarray]]:
        with self._database.cursor() as cursor:  # so that rows can be inserted meanwhile
            try:
                for batch in filter(len, cursor.sql(query).to_arrow_reader(_FETCHED_VOTES)):
                    yield [column.to_numpy(zero_copy_only=False) for column in batch.columns]
            finally:
                cursor.interrupt()

    def found(self, rows: str, having: str = "", first: str = "id") -> FoundIds:
        """Find the ids of some rows. The example is the one that comes `first`."""
        counts = f"SELECT id, count(*) AS n, {first} AS first FROM {rows} GROUP BY id {having}"
        query = f"SELECT sum(n), count(*), arg_min(id, first) FROM ({counts})"
        n_rows, n_ids, example = one_row(self._database, query)
        return FoundIds(int(n_rows or 0), n_ids, example)

    def _new_votes(self, joins: str) -> FoundIds:
        return self.found(f"(SELECT DISTINCT id, file, row FROM votes {joins} WHERE file >= {self._first_new})")

    def add_items(self, items: Examples, are_long: bool) -> None:
        """Add the items, which have one row each unless their tables are long."""
        assert items.ids
        self._n_items = items.n_rows
        if not items.n_rows:
            raise ValueError(f"There are no rows in {self._of_items}.")
        if are_long:
            return self._add_long_items(items)
        for start, stop in pairwise(cut([Column(items.ids, np.asarray)])):
            places = np.arange(start, stop)
            self._insert("items", items.ids.read(start, stop), places, np.zeros(len(places), np.uint64))
        if (repeated := self.found("items", "HAVING n > 1")).n_ids:
            raise ValueError(
                f"There is more than one row for {repeated.in_words()}, in {self._of_items}. Each item needs an id of "
                "its own, so that its votes can find it."
            )

    def _add_long_items(self, items: Examples) -> None:
        """These have a row for each vote, of which the first is kept."""
        for rows, batch in items.batches():
            self._insert("items", batch.ids, np.arange(rows.start, rows.stop), _prints(batch))
        differ, ends = "HAVING min(print) <> max(print)", "arg_min(place, print), arg_max(place, print)"
        if (differing := self.found("items", differ)).n_ids:
            places = one_row(self._database, f"SELECT {ends} FROM items GROUP BY id {differ} ORDER BY id LIMIT 1")
            first, second = (as_dense(items.features.read(row, row + 1))[0] for row in places)
            unequal, features = np.flatnonzero(~np.isclose(first, second, 0, 0, equal_nan=True)), items.schema.features
            names = features.columns_behind(unequal[0]) if features and len(unequal) else ()
            column = f" in the column {' or '.join(map(repr, names))}" if names else ""
            raise ValueError(
                f"The rows of {differing.in_words()}, differ{column} in {self._of_items}, but each vote must repeat "
                "its item's columns. Mend them, or if some columns describe the votes, name those in "
                f"{option('exclude')}."
            )
        self._database.execute("""
            CREATE OR REPLACE TABLE items AS
            SELECT id, min(place) AS place, min(print) AS print FROM items GROUP BY id""")

    def add_files(self, files: Iterable[Iterator[VoteBlock]], first_new: int) -> None:
        self._first_new = first_new
        for file, blocks in enumerate(files):
            for votes in blocks:
                if votes.id.dtype != self._id_dtype:
                    raise self._unlike_ids(votes.id)
                self._files[file] = int(votes.row[-1]) + 1, int(votes.voter[0]) & FORM_MASK
                self._add_votes(votes, np.full(len(votes.id), file))
        if not self._files:
            raise ValueError(f"There are no votes in {self._of_votes}.")

    def _unlike_ids(self, ids: np.ndarray) -> ValueError:
        # Among text ids, one that is no plain integer is likely to be the cause of any trouble.
        items = self.found("items", first="(TRY_CAST(id AS BIGINT)::VARCHAR IS NOT DISTINCT FROM id::VARCHAR, id)")
        kinds = ("integer id", "text id") if ids.dtype == object else ("text id", "integer id")
        voted = np.unique(ids).tolist()
        votes = FoundIds(0, len(voted), min(voted, key=lambda one: is_integer_id(str(one))))
        held = items.in_words(kinds[0]) + "," if items.n_ids else f"{kinds[0]}s"
        problem = f"There are {held} in {self._of_items}, but {votes.in_words(kinds[1])}, in {self._of_votes}."
        return ValueError(f"{problem} {advise_text_ids()}")

    def _add_votes(self, votes: VoteBlock, files: np.ndarray) -> None:
        self._insert("votes", *votes, files)
        self._all_ones &= bool((votes.amount == 1).all())

    def look_up(self, store: Snapshot, are_long: bool) -> int:
        """Find which ids the store has or has erased. Returns how many rows are left out for the latter."""
        if not store.size and not store.manifest.erased:
            return 0
        wanted = f"SELECT id FROM items UNION SELECT id FROM votes WHERE file >= {self._first_new} ORDER BY id"
        for (ids,) in self._fetch(wanted):
            has_such = store.size and store.schema.ids and ids.dtype == store.id_dtype
            serials = store.find(ids) if has_such else np.full(len(ids), -1)
            self._insert("stored", ids[serials >= 0], serials[serials >= 0])
            self._insert("erased", ids[(erasures(store, ids) == ERASED) & (serials < 0)])
        n_items = 0 if are_long else self.found("items SEMI JOIN erased USING (id)").n_rows
        self._database.execute("DELETE FROM items WHERE id IN (FROM erased)")
        return n_items + self._new_votes("SEMI JOIN erased USING (id)").n_rows

    def leave_out_counted(self, recounting: bool) -> None:
        """Leave out the votes of earlier files, but for items that are new or whose votes are all counted again."""
        items = "items" if recounting else "items ANTI JOIN stored USING (id)"
        if self._first_new:
            counted = f"file < {self._first_new} AND id NOT IN (SELECT id FROM {items})"
            self._database.execute(f"DELETE FROM votes WHERE {counted}")

    def add_stored(self, data: Snapshot) -> None:
        """Add the rows of a data set that the items or the new votes name.

        With raters, the labels follow from the votes that are kept. Without, they may have come in other ways too, so
        new votes are added to the stored counts, and the old ones are only compared.
        """
        found = self._fetch("SELECT serial FROM stored ORDER BY serial")
        for batch in chain.from_iterable(batches_at(data, serials) for (serials,) in found):
            ids, votes = batch.ids, batch.votes
            assert ids is not None
            self._insert("stored_prints", ids, _prints(batch))
            if not data.schema.raters:
                rows, labels, counts = entries_in(batch.labels.clip(0))
                self._add_votes(VoteBlock(ids[rows], labels, counts, 0 * rows, rows), 0 * rows + _COUNTS)
                self._is_summed = f"file >= 0 OR file = {_COUNTS}"
            if votes is not None and votes.offsets[-1]:
                old = np.ascontiguousarray(votes.instances).view(_STORED_VOTE)[:, 0]
                fields = (np.ascontiguousarray(old[name]) for name in VoteBlock._fields[1:])
                self._add_votes(VoteBlock(ids.repeat(np.diff(votes.offsets)), *fields), old["file"].copy())
                for vote in old[np.unique(old["file"], return_index=True)[1]]:
                    self._files[int(vote["file"])] = int(vote["size"]), int(vote["voter"]) & FORM_MASK

    def settle_stored_items(self, replaces: bool, are_long: bool, has_prints: bool) -> int:
        """Count the items that take the places of stored rows.

        Long tables repeat the stored items, so those are left out, unless the store can tell that they have changed.
        """
        if are_long and (has_prints or not replaces):
            same = "stored_prints USING (id, print)" if has_prints else "stored USING (id)"
            self._database.execute(f"CREATE OR REPLACE TABLE items AS FROM items ANTI JOIN {same}")
        if (stored := self.found("items SEMI JOIN stored USING (id)")).n_ids and not replaces:
            how = "with other columns than in" if are_long else "of"
            raise ValueError(
                f"The store already has {stored.in_words()}, {how} {self._of_items}. To correct an item and keep its "
                f"votes, pass {option('replace', True)}."
            )
        return stored.n_ids

    def count_once(self, has_raters: bool, has_tags: bool, files: Sequence[Unit], is_later: bool) -> None:
        """Keep each rater's newest vote, or with `has_tags` that for each label. With no raters, refuse repeats.

        Then list the rows to be written: the items in their order, and the stored rows whose votes have changed.
        """
        self._insert("files", *np.array([(file, *more) for file, more in self._files.items()]).T)
        changed = "SELECT id FROM votes WHERE file >= 0"
        if has_raters:
            self._database.execute(f"""
                CREATE TABLE old AS FROM votes WHERE file < 0;
                CREATE OR REPLACE TABLE votes AS FROM votes
                QUALIFY rank() OVER (PARTITION BY id, voter{", label" * has_tags} ORDER BY file DESC, row DESC) = 1""")
            changed = """SELECT id FROM (SELECT *, 1 AS sign FROM votes UNION ALL SELECT *, -1 FROM old)
                GROUP BY id HAVING sum(sign * hash(hash(voter, label, amount))::HUGEINT) <> 0"""
        elif len(self._files) > 1 and (repeat := settle_repeats(self._database, self._first_new)):
            earlier, later = (files[file][0] if file >= 0 else "an earlier file" for file in repeat)
            how = f", and start afresh with all files and {option('overwrite', True)}" if is_later else ""
            raise ValueError(
                f"{later} repeats votes of {earlier}, which would count twice. Leave those out, or name the column "
                f"that says who cast each vote with {option('raters')}{how}."
            )
        self._database.execute(f"""
            CREATE TABLE wanted AS SELECT id, place FROM items UNION ALL SELECT id, {self._n_items} + serial
            FROM stored ANTI JOIN items USING (id) SEMI JOIN ({changed}) USING (id)""")

    def drop_unmatched(self, may_be_empty: bool) -> None:
        """Drop the rows with no vote, and the new votes with no item. One for no label counts if those may be empty."""
        voted = f"(SELECT id FROM votes WHERE ({self._is_summed}) AND (label <> {NO_LABEL} OR {may_be_empty}))"
        if (found := self.found(f"wanted ANTI JOIN {voted} USING (id)", first="min(place)")).n_ids:
            items = f"{count_of(found.n_ids, 'item')} in {self._of_items}, such as {found.example!r:.80}"
            what = f"{items}, with no vote in {self._of_votes}"
            if found.n_ids == self._n_items:
                advice = f"That is all of them, so check that {option('ids')} is the right column."
                raise ValueError(f"Found {what}. {advice}")
            self._bad_rows.drop_all(what)
            self._database.execute(f"CREATE OR REPLACE TABLE wanted AS FROM wanted SEMI JOIN {voted} USING (id)")
        found = self._new_votes("ANTI JOIN items USING (id) ANTI JOIN stored USING (id) ANTI JOIN erased USING (id)")
        if found.n_ids:
            votes = f"{count_of(found.n_rows, 'vote')} in {self._of_votes}"
            self._bad_rows.drop_all(f"{votes} for {found.in_words()}, with no item in {self._of_items}")

    def kept_items(self) -> np.ndarray:
        """Number the rows that are left, and return a mask of those among the rows of the items."""
        self._database.execute("""
            CREATE TABLE results AS
            SELECT id, place AS source, row_number() OVER (ORDER BY place) - 1 AS place FROM wanted""")
        is_kept = np.zeros(self._n_items, bool)
        for (rows,) in self._fetch(f"SELECT source FROM results WHERE source < {self._n_items}"):
            is_kept[rows] = True
        return is_kept

    def late_ids(self) -> Iterator[np.ndarray]:
        """Yield the ids of the stored rows that follow those items."""
        return (ids for (ids,) in self._fetch(f"SELECT id FROM results WHERE source >= {self._n_items} ORDER BY place"))

    def sums(self, n_rows: int, columns: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the summed votes of all rows, a block at a time. Label i goes to `columns[i]`.

        The amounts are added in sorted order, so that rounding depends neither on the threads nor on the files.
        """
        wanted = "place, label" if self._all_ones else "place, label, amount"  # there is then less to sort
        rows = f"votes JOIN results USING (id) WHERE {self._is_summed}"
        batches = self._fetch(f"SELECT {wanted} FROM {rows} ORDER BY ALL")
        step = max(1, current_budget().block // (8 * len(columns)))
        places, labels, amounts = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
        for start in range(0, n_rows, step):
            block = np.zeros((min(step, n_rows - start), len(columns)))
            while True:
                end = np.searchsorted(places, start + len(block))
                np.add.at(block.ravel(), (places[:end] - start) * len(columns) + columns[labels[:end]], amounts[:end])
                places, labels, amounts = places[end:], labels[end:], amounts[end:]
                if len(places) or (batch := next(batches, None)) is None:
                    break
                places, labels, amounts = (*batch, np.ones(len(batch[0]))) if self._all_ones else batch
            yield block

    def votes(self, n_rows: int, columns: np.ndarray) -> Iterator[BagBlock]:
        """Yield the votes of the same rows as a data set keeps them. Their files get random numbers."""
        query = f"""SELECT place, {", ".join(_STORED_VOTE.names or ())}
            FROM votes JOIN results USING (id) JOIN files USING (file) ORDER BY place, file, row, label"""
        start, places, held = 0, np.empty(0, np.int64), np.empty((0, _STORED_VOTE.itemsize // 8), np.int64)
        first_file = -(1 << 30) - secrets.randbelow(1 << 29)
        for more, *fields in self._fetch(query):
            new = np.asarray(np.rec.fromarrays(fields, dtype=_STORED_VOTE))
            new["label"] = np.where(new["label"] == NO_LABEL, NO_LABEL, columns[new["label"]])
            new["file"][new["file"] >= 0] += first_file
            places, held = np.append(places, more), np.vstack([held, new.view(np.int64).reshape(len(new), -1)])
            stop, end = int(places[-1]), places.searchsorted(places[-1])  # the last row may have more votes
            yield BagBlock(held[:end], offsets_of(np.bincount(places[:end] - start, minlength=stop - start)))
            start, places, held = stop, places[end:], held[end:]
        yield BagBlock(held, offsets_of(np.bincount(places - start, minlength=n_rows - start)))


def entries_in(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row, the column and the amount of each label that is not 0. A row with none has a 1 after the last."""
    amounts = np.column_stack([labels.astype(np.float64), ~labels.any(axis=1)])
    rows, columns = np.nonzero(amounts)
    return rows, columns, amounts[rows, columns]


def _prints(batch: Batch) -> np.ndarray:
    """Return a fingerprint of the columns that an item has besides its id and its labels."""
    return row_prints(batch._replace(labels=None, ids=batch.groups))


@contextmanager
def open_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """Give an empty database, whose files are removed at the end of the `with` block."""
    memory = max(_BYTES_PER_THREAD, current_budget().work)
    with scratch_subfolder() as folder:
        config = {
            "memory_limit": f"{memory}B",
            "threads": str(min(thread_count(), memory // _BYTES_PER_THREAD)),
            "temp_directory": folder,
            "preserve_insertion_order": "false",
            "autoinstall_known_extensions": "false",
            "autoload_known_extensions": "false",
        }
        logger.debug("Joining votes with %s", config)
        try:
            with duckdb.connect(config=dict(config)) as database:
                database.execute("SET enable_progress_bar = false")
                try:
                    yield database
                finally:
                    database.interrupt()  # or closing would wait for a query that Ctrl-C has left running
        except duckdb.OutOfMemoryException as error:
            problem = f"Joining the votes needs more memory, or more room in {scratch_folder()}."
            raise ValueError(f"{problem} Raise {option('memory')}, or set Dask's temporary-directory.") from error
        except duckdb.IOException as error:
            raise ScratchError(f"Cannot join the votes in {scratch_folder()}: {error}") from error
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # what DuckDB makes of Ctrl-C
                raise KeyboardInterrupt from None
            raise
