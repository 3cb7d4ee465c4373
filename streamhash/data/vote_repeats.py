"""Find the votes that one file repeats from another, where no column says who cast them.

Two rows with one item and one answer are mostly two votes. They are one if their other columns name a single vote, as
a vote's id or its time does. Short of that, a file is suspect if it has what chance would not give: rows whose other
columns are the same although those tell an item's votes apart, the end of another file as its start or the reverse, or
all rows of an earlier file.
"""

from typing import Any

import duckdb

FORM_MASK = 0xFF  # the bits of a voter that stand for the names of its file's other columns

_MIN_SHARED = 4  # fewer distinct rows are the same by chance
_MIN_SHARED_PAIRS = 20  # the same for files with unlike columns, of which only items and answers can be compared
_MAX_CHANCE = 4  # an item's votes may share their other columns so many times as often between files as within one
_GROWTH = 8  # most pairs of files differ within a few rows, so ever more are compared of those that are left

# The later file may continue or restart the earlier one. `shift` leads from its rows to those of the earlier.
_OVERLAPS = """
    SELECT earlier, later, shift, size, count(DISTINCT b.key) FILTER (NOT b.is_gone) AS n_shared
    FROM suspects CROSS JOIN range($n_rows) AS steps(step)
    JOIN keyed b ON b.file = later AND b.row = greatest(0, -shift) + step
    LEFT JOIN keyed a ON a.file = earlier AND a.row = b.row + shift
    WHERE b.row + shift < size GROUP BY ALL HAVING bool_and(b.is_gone OR a.key IS NOT DISTINCT FROM b.key)"""
# The later file may have all rows of the earlier one in any order. Only those that it has no more often are evidence,
# since a large file has any few votes by chance.
_INCLUSIONS = """
    SELECT earlier, later, size, n_gone,
        CASE WHEN count(*) + n_gone >= size THEN count(*) FILTER (a.nth = b.n AND NOT b.is_gone) ELSE 0 END AS n_shared
    FROM (SELECT DISTINCT earlier, later, size, n_gone FROM suspects) CROSS JOIN range($n_rows) AS steps(step)
    JOIN keyed a ON a.file = earlier AND a.row = step
    LEFT JOIN keyed b ON b.file = later AND b.key = a.key AND b.nth = a.nth
    GROUP BY earlier, later, size, n_gone HAVING bool_and(a.is_gone OR b.key IS NOT NULL)"""


def settle_repeats(database: duckdb.DuckDBPyConnection, first_new: int) -> list[int]:
    """Delete from the tables of a `VoteJoin` the votes that are sure to be copies, and find a new file that is suspect.

    Returns the numbers of an earlier file and of the one that repeats it, or none. A row is gone if it counts for
    nothing, so that an earlier file need not have kept it.
    """
    database.execute("""
        CREATE TABLE lines AS SELECT file, row, id, voter, bit_xor(hash(hash(label, amount))) AS answer,
            id NOT IN (SELECT id FROM items UNION SELECT id FROM stored) AS is_gone
        FROM votes SEMI JOIN files USING (file) GROUP BY file, row, id, voter""")
    repeat = _by_other_columns(database, first_new) or _by_sequence(database, first_new, has_same_form=True)
    if not repeat and one_row(database, "SELECT count(DISTINCT form) > 1 FROM files")[0]:
        return _by_sequence(database, first_new, has_same_form=False)
    return repeat


def one_row(database: duckdb.DuckDBPyConnection, query: str) -> list[Any]:
    """Return the first row of a query, if it has any."""
    table = database.sql(query).to_arrow_table()  # `fetchall` cannot be interrupted
    return [column[0].as_py() for column in table.columns] if len(table) else []


def _by_other_columns(database: duckdb.DuckDBPyConnection, first_new: int) -> list[int]:
    database.execute("""
        CREATE VIEW marked AS FROM lines WHERE voter <> 0 AND NOT is_gone;
        CREATE TABLE copies AS SELECT id, voter, min(file) AS earlier, max(file) AS later
        FROM marked GROUP BY id, voter, answer HAVING later > earlier AND later >= 0""")
    if not one_row(database, "SELECT 1 FROM copies LIMIT 1"):
        return []
    name_votes = f"""SELECT count(DISTINCT (file, voter)) = count(*) AND count(DISTINCT voter) >= {_MIN_SHARED}
        AND count(DISTINCT voter) = count(DISTINCT (voter, id, answer))
        AND count(DISTINCT voter) > count(DISTINCT (id, voter & {FORM_MASK})) FROM marked"""
    if one_row(database, name_votes)[0]:  # by the last test, the columns are not just those of the items
        is_copy = "WHERE t.id = copies.id AND t.voter = copies.voter AND t.file > earlier AND t.file >= 0"
        database.execute(f"DELETE FROM votes t USING copies {is_copy}")
        database.execute(f"UPDATE lines t SET is_gone = true FROM copies {is_copy}")
        return []
    n_pairs = "SELECT sum(n::DOUBLE * (n - 1)) FROM (SELECT count(*) AS n FROM marked GROUP BY id{})"
    groupings = "", ", file", ", voter", ", voter, file"
    pairs, pairs_within, alike, alike_within = (one_row(database, n_pairs.format(more))[0] for more in groupings)
    if (alike - alike_within) * pairs_within <= _MAX_CHANCE * alike_within * (pairs - pairs_within):
        return []
    return one_row(database, f"SELECT earlier, later FROM copies WHERE later >= {first_new} ORDER BY 2, 1 LIMIT 1")


def _by_sequence(database: duckdb.DuckDBPyConnection, first_new: int, has_same_form: bool) -> list[int]:
    """Compare the files that have the first row of another."""
    key, min_shared = ("id, answer, voter", _MIN_SHARED) if has_same_form else ("id, answer", _MIN_SHARED_PAIRS)
    database.execute(f"""
        CREATE OR REPLACE TABLE keyed AS SELECT file, row, is_gone, hash({key}) AS key,
            row_number() OVER (PARTITION BY file, key ORDER BY row) AS nth, count(*) OVER (PARTITION BY file, key) AS n
        FROM lines;
        CREATE OR REPLACE TABLE firsts AS SELECT file, min(row) FILTER (NOT is_gone) AS row,
            arg_min(key, row) FILTER (NOT is_gone) AS key, count(*) FILTER (is_gone) AS n_gone FROM keyed GROUP BY file;
        CREATE OR REPLACE TABLE meetings AS SELECT earlier, later, shift, x.size, n_gone FROM (
            SELECT a.file AS earlier, b.file AS later, a.row - b.row AS shift FROM firsts a JOIN keyed b USING (key)
            UNION SELECT a.file, b.file, a.row - b.row FROM keyed a JOIN firsts b USING (key)
        ) JOIN files x ON x.file = earlier JOIN files y ON y.file = later JOIN firsts ON firsts.file = later
        WHERE earlier < later AND later >= {first_new} AND (x.form = y.form) = {has_same_form}""")
    (longest,) = one_row(database, "SELECT coalesce(max(size), 0) FROM meetings")
    for comparison in (_OVERLAPS, _INCLUSIONS) if longest else ():
        database.execute("CREATE OR REPLACE TABLE suspects AS FROM meetings")
        n_rows = 1
        while n_rows == 1 or (n_rows < longest and one_row(database, "SELECT 1 FROM suspects LIMIT 1")):
            n_rows = min(_GROWTH * n_rows, longest + 1)
            database.execute(f"CREATE OR REPLACE TABLE suspects AS {comparison}", {"n_rows": n_rows})
        query = f"SELECT earlier, later FROM suspects WHERE n_shared >= {min_shared} ORDER BY later, earlier LIMIT 1"
        if found := one_row(database, query):
            return found
    return []
