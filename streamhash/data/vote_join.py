"""Join votes to their items in DuckDB, which spills to the scratch folder what does not fit the budget.

Every query is fixed text and our own numbers. Users' ids reach DuckDB only as data, and their names not at all.

A data set keeps each row's votes in a ragged column, so that a later file can be compared with them when their own
files are gone, and so that they go with their row. It has a salted digest in the place of a rater's name.
"""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from streamhash.arrays.blocks import BagBlock
from streamhash.arrays.offsets import offsets_of
from streamhash.data.vote_repeats import FORM_MASK, Repeat, one_row, settle_repeats
from streamhash.runtime.budget import current_budget
from streamhash.runtime.scratch import ScratchError, scratch_folder, scratch_subfolder
from streamhash.runtime.threads import thread_count
from streamhash.settings import option
from streamhash.storage.manifest import StoredColumn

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

_Entries = tuple[np.ndarray, ...]  # the rows of the items, the labels and the amounts


class FoundIds(NamedTuple):
    """Some ids that a query has found: in how many rows, how many distinct ones, and one of them."""

    n_rows: int
    n_ids: int
    example: int | str | None


class VoteBlock(NamedTuple):
    """A block of votes, with an entry for each label of a row that is not 0."""

    id: np.ndarray
    label: np.ndarray
    amount: np.ndarray
    voter: np.ndarray  # the digest of the rater or else of the row's other columns, or 0 if it has none
    row: np.ndarray  # the number of the row in its file


class VoteJoin:
    """Tables of the items, of the votes, and of what a store knows of their ids. Call the methods in their order.

    Files of votes are numbered from 0, the oldest first.
    """

    def __init__(self, database: duckdb.DuckDBPyConnection, text_ids: bool) -> None:
        self._database, self.n_items = database, 0
        self.first_new = 0  # the files before this one are in the store, and count only for items that it lacks
        self._files: dict[int, tuple[int, int]] = {}  # the number of rows of each, and the form of its voters
        self._all_ones, self._is_summed = True, "true"
        key = "id VARCHAR" if text_ids else "id BIGINT"
        database.execute(f"""
            CREATE TABLE items ({key}, place BIGINT, print UBIGINT);
            CREATE TABLE votes ({key}, label INTEGER, amount DOUBLE, voter BIGINT, row BIGINT, file BIGINT);
            CREATE TABLE stored ({key}, serial BIGINT);
            CREATE TABLE stored_prints ({key}, print UBIGINT);
            CREATE TABLE erased ({key});
            CREATE TABLE files (file BIGINT, size BIGINT, form INTEGER)""")

    def _insert(self, table: str, *columns: np.ndarray) -> None:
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
        return self.found(f"(SELECT DISTINCT id, file, row FROM votes {joins} WHERE file >= {self.first_new})")

    def add_items(self, ids: np.ndarray, prints: np.ndarray) -> None:
        """Add rows of items, each with a fingerprint of its columns."""
        self._insert("items", ids, np.arange(self.n_items, self.n_items + len(ids)), prints)
        self.n_items += len(ids)

    def all_items(self) -> FoundIds:
        # Among text ids, one that is no plain integer is likely to be the cause of any trouble.
        return self.found("items", first="(TRY_CAST(id AS BIGINT)::VARCHAR IS NOT DISTINCT FROM id::VARCHAR, id)")

    def merge_items(self) -> tuple[FoundIds, list[int]]:
        """Keep the first row of each item. Returns the items whose rows differ, and two such rows of the example."""
        differing, ends = "HAVING min(print) <> max(print)", "arg_min(place, print), arg_max(place, print)"
        query = f"SELECT {ends} FROM items GROUP BY id {differing} ORDER BY id LIMIT 1"
        found, rows = self.found("items", differing), one_row(self._database, query)
        self._database.execute("""
            CREATE OR REPLACE TABLE items AS
            SELECT id, min(place) AS place, min(print) AS print FROM items GROUP BY id""")
        return found, rows

    def add_votes(self, file: int, votes: VoteBlock) -> None:
        """Add the next rows of a file."""
        self._files[file] = int(votes.row[-1]) + 1, int(votes.voter[0]) & FORM_MASK
        self._add_votes(votes, np.full(len(votes.id), file))

    def _add_votes(self, votes: VoteBlock, files: np.ndarray) -> None:
        self._insert("votes", *votes, files)
        self._all_ones &= bool((votes.amount == 1).all())

    def wanted_ids(self) -> Iterator[np.ndarray]:
        """Yield the rising ids of the items and of the new votes, to be looked up in the store."""
        query = f"SELECT id FROM items UNION SELECT id FROM votes WHERE file >= {self.first_new} ORDER BY id"
        return (ids for (ids,) in self._fetch(query))

    def add_known(self, ids: np.ndarray, serials: np.ndarray, is_erased: np.ndarray) -> None:
        """Add what the store knows of some ids. Those that it lacks have a negative serial number."""
        self._insert("stored", ids[serials >= 0], serials[serials >= 0])
        self._insert("erased", ids[is_erased & (serials < 0)])

    def leave_out_erased(self) -> tuple[int, int]:
        """Leave out the items whose ids have been erased. Returns their number, and that of their new votes."""
        n_items = self.found("items SEMI JOIN erased USING (id)").n_rows
        self._database.execute("DELETE FROM items WHERE id IN (FROM erased)")
        return n_items, self._new_votes("SEMI JOIN erased USING (id)").n_rows

    def leave_out_counted(self, recounting: bool) -> None:
        """Leave out the votes of earlier files, but for items that are new or whose votes are all counted again."""
        items = "items" if recounting else "items ANTI JOIN stored USING (id)"
        if self.first_new:
            counted = f"file < {self.first_new} AND id NOT IN (SELECT id FROM {items})"
            self._database.execute(f"DELETE FROM votes WHERE {counted}")

    def stored_serials(self) -> Iterator[np.ndarray]:
        """Yield the rising serial numbers of the stored rows that the items or the new votes name."""
        return (serials for (serials,) in self._fetch("SELECT serial FROM stored ORDER BY serial"))

    def add_stored(
        self, ids: np.ndarray, prints: np.ndarray, counts: np.ndarray | None, votes: BagBlock | None
    ) -> None:
        """Add such rows. If they have `counts`, new votes are added to those, and the old ones are only compared."""
        self._insert("stored_prints", ids, prints)
        if counts is not None:
            rows, labels = np.nonzero(counts)
            self._add_votes(VoteBlock(ids[rows], labels, counts[rows, labels], 0 * rows, rows), 0 * rows + _COUNTS)
            self._is_summed = f"file >= 0 OR file = {_COUNTS}"
        if votes is not None and votes.offsets[-1]:
            old = np.ascontiguousarray(votes.instances).view(_STORED_VOTE)[:, 0]
            fields = (np.ascontiguousarray(old[name]) for name in VoteBlock._fields[1:])
            self._add_votes(VoteBlock(ids.repeat(np.diff(votes.offsets)), *fields), old["file"].copy())
            for vote in old[np.unique(old["file"], return_index=True)[1]]:
                self._files[int(vote["file"])] = int(vote["size"]), int(vote["voter"]) & FORM_MASK

    def leave_out_unchanged(self, has_prints: bool) -> None:
        """Leave out the items that the store has. If it can tell, those whose columns have changed stay."""
        same = "stored_prints USING (id, print)" if has_prints else "stored USING (id)"
        self._database.execute(f"CREATE OR REPLACE TABLE items AS FROM items ANTI JOIN {same}")

    def stored_items(self) -> FoundIds:
        """Find the items whose ids the store has already."""
        return self.found("items SEMI JOIN stored USING (id)")

    def votes_for_unknown(self) -> FoundIds:
        """Find the new votes that have no item."""
        return self._new_votes("ANTI JOIN items USING (id) ANTI JOIN stored USING (id) ANTI JOIN erased USING (id)")

    def count_once(self, has_raters: bool, has_tags: bool) -> Repeat | None:
        """Keep each rater's newest vote, or with `has_tags` that for each label. With no raters, look for repeats.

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
        elif len(self._files) > 1 and (repeat := settle_repeats(self._database, self.first_new)):
            return repeat
        self._database.execute(f"""
            CREATE TABLE wanted AS SELECT id, place FROM items UNION ALL SELECT id, {self.n_items} + serial
            FROM stored ANTI JOIN items USING (id) SEMI JOIN ({changed}) USING (id)""")
        return None

    def leave_out_unlabelled(self, may_be_empty: bool) -> FoundIds:
        """Leave out the rows that have no vote, and find them. A vote for no label counts if labels may be empty."""
        voted = f"(SELECT id FROM votes WHERE ({self._is_summed}) AND (label <> {NO_LABEL} OR {may_be_empty}))"
        if (found := self.found(f"wanted ANTI JOIN {voted} USING (id)", first="min(place)")).n_ids:
            self._database.execute(f"CREATE OR REPLACE TABLE wanted AS FROM wanted SEMI JOIN {voted} USING (id)")
        return found

    def kept_items(self) -> np.ndarray:
        """Number the rows that are left, and return a mask of those among the rows of the items."""
        self._database.execute("""
            CREATE TABLE results AS
            SELECT id, place AS source, row_number() OVER (ORDER BY place) - 1 AS place FROM wanted""")
        is_kept = np.zeros(self.n_items, bool)
        for (rows,) in self._fetch(f"SELECT source FROM results WHERE source < {self.n_items}"):
            is_kept[rows] = True
        return is_kept

    def late_ids(self) -> Iterator[np.ndarray]:
        """Yield the ids of the stored rows that follow those items."""
        return (ids for (ids,) in self._fetch(f"SELECT id FROM results WHERE source >= {self.n_items} ORDER BY place"))

    def sums(self, n_rows: int, columns: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the summed votes of all rows, a block at a time. Label i goes to `columns[i]`.

        The amounts are added in sorted order, so that rounding depends neither on the threads nor on the files.
        """
        wanted = "place, label" if self._all_ones else "place, label, amount"  # there is then less to sort
        rows = f"votes JOIN results USING (id) WHERE {self._is_summed}"
        batches = self._fetch(f"SELECT {wanted} FROM {rows} ORDER BY ALL")
        return _summed(((*some, np.ones(len(some[0])))[:3] for some in batches), n_rows, columns)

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


def _summed(batches: Iterator[_Entries], n_items: int, columns: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, current_budget().block // (8 * len(columns)))
    places, labels, amounts = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
    for start in range(0, n_items, step):
        block = np.zeros((min(step, n_items - start), len(columns)))
        while True:
            end = np.searchsorted(places, start + len(block))
            np.add.at(block.reshape(-1), (places[:end] - start) * len(columns) + columns[labels[:end]], amounts[:end])
            places, labels, amounts = places[end:], labels[end:], amounts[end:]
            if len(places) or (batch := next(batches, None)) is None:
                break
            places, labels, amounts = batch
        yield block


@contextmanager
def vote_join(text_ids: bool = False) -> Iterator[VoteJoin]:
    """Give an empty join, whose files are removed at the end of the `with` block."""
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
                    yield VoteJoin(database, text_ids)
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
