"""Delimited text as a stream of batches.

Arrow parses a block at a time. What it refuses is read cell by cell, which gives every bad row its line.
"""

import logging
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamhash.arrays.ids import WHOLE_FLOAT, is_integer_id, without_point
from streamhash.formats import csv_dialect
from streamhash.formats.csv_dialect import NULL, SUMMARY, Dialect, Notation, from_text_cell, is_note, records_of, sniff
from streamhash.formats.sources import Source, partition_columns
from streamhash.formats.text import TextBlock, parse_in_halves, record_end, text_block
from streamhash.settings import option
from streamhash.tables.arrow import GAPS, TRUTH_VALUES, ArrowColumn, RawCells, as_cells, is_gap, to_matrix
from streamhash.tables.bad_rows import CheckedBatch, Problems, find_problems, split_off, without_totals
from streamhash.tables.examples import Batch, Stream
from streamhash.tables.options import ReadState
from streamhash.tables.roles import choose_columns, is_key_column

logger = logging.getLogger(__name__)

# The dialect is found in the first 256 kB, or in more if that is needed for some titles, a header and some rows.
_SNIFFED_BYTES, _MIN_SNIFFED_LINES, _MAX_SNIFFED_BYTES = 1 << 18, 12, 32 << 20

_ROUNDED_ID = r"-?\d([.,]\d+)?[eE]\+\d+"
_MAX_SOUGHT_NAMES = 100  # of a header, in a column of text
_NO_MARK = "\x01"  # as Arrow's decimal mark, it lets only whole numbers pass

# Prose holds these separators, so lines of a quoted cell pass for rows only if so many numbers are in their places.
_PROSE_SEPARATORS, _MIN_PLACED_NUMBERS = ",; ", 3


class _CSVParser:
    """Turns the text below a header into batches. Columns go by their positions in a row.

    The values of partition folders are further cells at the end of each row.
    """

    def __init__(self, source: Source, dialect: Dialect, reading: ReadState) -> None:
        self._source, self._reading = source, reading
        self._width = len(dialect.columns)
        self._n_named = max(position for position, name in enumerate(dialect.columns) if name) + 1
        self._unnamed = range(self._n_named, self._width)  # what separators at the end of a line leave
        partitions = partition_columns(source.location, reading.spelt_out, dialect.columns)
        self._partitions = list(partitions.values())
        sample = list(map(self._with_partitions, dialect.sample))
        self._dialect = dialect = dialect._replace(columns=[*dialect.columns, *partitions], sample=sample)
        self.layout = layout = choose_columns(dialect.columns, reading, str(source))
        positions = {name: position for position, name in enumerate(dialect.columns)}
        self._by_role = [[positions[name] for name in own] for own in (layout.features, layout.labels, layout.weights)]
        self._numbers = [column for columns in self._by_role for column in columns]
        self._cells = [positions[name] for name in layout.cells]
        # The ids, the bags and the groups, where there are any, are also read as text.
        self._keys = {role: positions[name] for role in ("ids", "bag", "groups") for name in getattr(layout, role)}
        self._integer_keys = {role for role, column in self._keys.items() if self._holds_integers(role, column)}
        self.schema = layout.schema(reading, self._integer_keys)
        self._rules = reading.row_rules(self.schema)
        # Where nothing has to be filled in, a row of empty cells is a row, and dropping it would shift the others.
        only_features = not (layout.labels or layout.classes or layout.weights or self._keys)
        self._keeps_empty = only_features and (self._rules.allows_gaps or not (layout.features or layout.categories))
        self._notation = Notation(source, dialect, [at for at in self._numbers if at < self._width], reading.options)
        # A repeated header shows in the first column whose name is no number.
        self._telling = next((at for at in range(self._width) if not dialect.columns[at].isdigit()), 0)
        self._read_options, self._convert_options = self._make_arrow_options()

    def _with_partitions(self, cells: list[str]) -> list[str]:
        return (cells + [""] * self._width)[: self._width] + self._partitions if self._partitions else cells

    def _holds_integers(self, role: str, column: int) -> bool:
        cells = (row[column] for row in self._dialect.sample if row[column])
        return not self._reading.wants_text(role) and all(is_integer_id(without_point(cell)) for cell in cells)

    def _make_arrow_options(self) -> tuple[pyarrow.csv.ReadOptions, pyarrow.csv.ConvertOptions]:
        types = {}
        for column in self._numbers:
            first = next((row[column] for row in self._dialect.sample if row[column]), "")
            types[column] = pa.bool_() if first.lower() in TRUTH_VALUES else pa.float64()
        types |= dict.fromkeys([*self._keys.values(), *self._cells, *self._unnamed], pa.string())
        types = {self._telling: pa.binary()} | {column: kind for column, kind in types.items() if column < self._width}
        gaps = {spelling for gap in GAPS for spelling in (gap, gap.upper(), gap.title())}
        names = list(map(str, range(self._width)))
        reading = pyarrow.csv.ReadOptions(column_names=names, block_size=max(1 << 20, 512 * self._width))  # whole rows
        named, nulls = {str(at): kind for at, kind in types.items()}, list(gaps) if self._rules.allows_gaps else []
        return reading, pyarrow.csv.ConvertOptions(column_types=named, include_columns=list(named), null_values=nulls)

    def with_arrow(self, text: TextBlock) -> CheckedBatch | None:
        """Return the rows, if all of them are plain and good."""
        try:
            table = self._read_with_arrow(text)
            if table is None or self._may_have_header(table):
                return None
            keys = {role: self._keys_with_arrow(table, role) for role in self._keys}
            has_unnamed = any(pc.any(pc.not_equal(_trimmed(table, column), "")).as_py() for column in self._unnamed)
            if has_unnamed or any(values is None for values in keys.values()):
                return None
            numbers = [to_matrix(table.select(list(map(str, some))), np.dtype(float)) for some in self._by_role]
        except pa.ArrowInvalid:
            return None
        batch = self._to_batch(numbers, keys, [table[str(column)] for column in self._cells])
        return None if find_problems(batch, self._rules) else (batch, {})

    def _may_have_header(self, table: pa.Table) -> bool:
        """Say whether a row has a name where a header would. Arrow itself refuses one in a column of numbers."""
        cells = table[str(self._telling)]
        names = self._dialect.header[:_MAX_SOUGHT_NAMES] if self._dialect.columns[self._telling] else []
        pattern = rf"(?i)^\s*({'|'.join(map(re.escape, names))})\s*$"
        return cells.type in (pa.binary(), pa.string()) and pc.any(pc.match_substring_regex(cells, pattern)).as_py()

    def _read_with_arrow(self, text: TextBlock) -> pa.Table | None:
        """Return the cells, unless the quotes are such that Arrow might misread them."""
        separator, has_quotes = self._dialect.separator, b'"' in text.data
        self._convert_options.decimal_point = mark = self._notation.decimal or _NO_MARK
        is_strict = has_quotes and bool(self._cells) and csv_dialect.has_strict_quotes(text.data, separator)
        if has_quotes and not is_strict and f'{separator} "'.encode() in text.data:  # Arrow takes these for text
            return None
        options = pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=is_strict)
        table = pyarrow.csv.read_csv(text.for_arrow(), self._read_options, options, self._convert_options)
        if has_quotes and len(table) != text.n_lines:
            if not is_strict:  # perhaps a quote was never closed
                return None
            for line, record in csv_dialect.records_of_several_lines(text, separator, self._n_named):
                self._require_one_row(record, line)
        for column, value in enumerate(self._partitions, self._width):
            table = table.append_column(str(column), pa.repeat(value, len(table)))
        # Numbers that are also keys or cells come as text, which Arrow would cast with a decimal point.
        as_text = (column for at in self._numbers if (column := table[str(at)]).type == pa.string())
        return None if mark != "." and any(pc.any(pc.match_substring(one, ".")).as_py() for one in as_text) else table

    def _require_one_row(self, record: str, line: int) -> None:
        """Refuse a record of several lines that are mostly rows themselves, as in a file written with no quoting."""
        separator = self._dialect.separator
        lines = [one for one in record.split("\n") if one.strip()]
        are_rows = [self._is_row([cell.strip() for cell in one.split(separator)]) for one in lines]
        n_numbers = sum(are_rows) * (len(self._numbers) + len(self._integer_keys))
        is_telling = separator not in _PROSE_SEPARATORS or n_numbers >= _MIN_PLACED_NUMBERS
        if are_rows[0] and sum(are_rows) > max(1, len(lines) / 2) and is_telling and self._n_named > 1:
            raise ValueError(
                f"{self._source} line {line} opens a quote that would make one cell of {len(lines)} lines, which look "
                "like rows. If quotes are plain text in this file, read it with pandas.read_csv(…, quoting=3), and "
                "if not, without that option. Then save it as Parquet."
            )

    def _is_row(self, cells: list[str]) -> bool:
        try:
            self._parse_row(cells)
        except ValueError:
            return False
        row = self._with_partitions(cells)
        return all(is_integer_id(without_point(row[self._keys[role]])) for role in self._integer_keys)

    def _to_batch(self, numbers: list[np.ndarray], keys: dict[str, Any], cells: list[ArrowColumn | list[str]]) -> Batch:
        features, labels, weights = numbers
        cells = [self._plain_cells(name, as_cells(one)) for name, one in zip(self.layout.cells, cells, strict=True)]
        labelled, weighted = labels if self.layout.labels else None, weights[:, 0] if self.layout.weights else None
        return Batch(features, labelled, weights=weighted, cells=RawCells.of(self.layout, cells), **keys)

    def _plain_cells(self, name: str, cells: pa.Array) -> pa.Array:
        """Take out of some strings what only this file would write: its nulls, apostrophes and marks in numbers."""
        if pc.any(is_null := pc.equal(cells, NULL)).as_py():
            cells = pc.if_else(is_null, "", cells)
        if name in self.layout.classes:  # a model may have learned them with their marks
            kept = self._reading.known("labels")
            return _unmarked(cells if self._reading.has_tags else self._notation.with_points(cells, kept))
        keeps_marks = self._reading.treated and self._reading.treated.spelling == 1
        return self._notation.with_points(cells, []) if name in self.layout.categories and not keeps_marks else cells

    def _keys_with_arrow(self, table: pa.Table, role: str) -> np.ndarray | None:
        cells = _unmarked(_trimmed(table, self._keys[role]))
        if role in self._integer_keys and pc.any(pc.match_substring(cells, ".")).as_py():
            cells = pc.replace_substring_regex(cells, WHOLE_FLOAT, r"\1")
        if role != "bag" and role in self._integer_keys:
            integers = cells.cast(pa.int64())
            return integers.to_numpy() if integers.cast(pa.string()).equals(cells) else None
        is_doubtful = pc.match_substring_regex(cells, rf"^(|{re.escape(NULL)}|{_ROUNDED_ID}|{SUMMARY})$")
        return None if pc.any(is_doubtful).as_py() else cells.to_numpy()

    def by_cell(self, text: TextBlock) -> CheckedBatch:
        numbers: list[list[float]] = []
        rows: dict[int, list[str]] = {}  # by their lines
        unparsed: Problems = {}
        with records_of(text.decode(self._source), self._dialect.separator, self._keeps_empty) as records:
            for record in records:
                line = text.first_line + record.first_line
                place = f"{self._source} line {line}"
                csv_dialect.require_closed_quotes(record.text, self._dialect.separator, place)
                if record.first_line < record.last_line:
                    self._require_one_row(record.text, line)
                if not record.n_filled and len(record.cells) < self._n_named:
                    continue
                # In a lone column of text, a cell may well repeat the name.
                if (self._n_named > 1 or not self._cells) and self._dialect.is_header(record.cells, place):
                    continue
                self._notation.settle(record.cells, place)
                try:
                    numbers.append(self._parse_row(record.cells))
                    rows[line] = self._with_partitions(record.cells)
                except ValueError as problem:
                    unparsed[line] = str(problem)
        matrix = np.array(numbers, float).reshape(len(rows), len(self._numbers))
        by_role = np.hsplit(matrix, np.cumsum([len(self.layout.features), len(self.layout.labels)]))
        keys = {role: self._keys_by_cell(role, rows) for role in self._keys}
        batch = self._to_batch(by_role, keys, [[row[column] for row in rows.values()] for column in self._cells])
        return split_off(batch, find_problems(batch, self._rules), list(rows), unparsed)

    def _parse_row(self, cells: list[str]) -> list[float]:
        """Return a row's features, labels and weight, or raise a `ValueError` that holds its problem."""
        if len(cells) < self._n_named or any(cells[self._n_named :]):
            usual = "the other rows have" if self._reading.options.header is False else "the header has"
            found = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
            problem = f" has {found}, but {usual} {self._n_named}."
            advice = f" {'Cells' if self._cells else 'Numbers'} that hold commas need quotes, or another separator."
            raise ValueError(problem + advice if len(cells) > self._n_named else problem)
        cells = self._with_partitions(cells)
        self._require_keys(cells, ("ids", "bag"))
        numbers = []
        for place, column in enumerate(self._numbers):
            is_missing_feature = place < len(self.layout.features) and is_gap(cells[column])
            if is_missing_feature and self._rules.allows_gaps:
                numbers.append(np.nan)
                continue
            name = self._dialect.columns[column]
            try:
                numbers.append(self._notation.parse(cells[column], name, self.layout))
            except ValueError as reason:
                advice = self._rules.advice_for_gaps if is_missing_feature else ""
                raise ValueError(f", column {name!r}: {reason}{advice}") from None
        self._require_keys(cells, ("groups",))  # last, so that a missing group is told only if nothing else is missing
        return numbers

    def _require_keys(self, cells: list[str], roles: tuple[str, ...]) -> None:
        for role in filter(roles.__contains__, self._keys):
            if not (cell := cells[self._keys[role]]):
                raise ValueError(f", column {self._dialect.columns[self._keys[role]]!r}: the cell is empty.")
            is_odd = not cell.isdigit() if role in self._integer_keys else re.fullmatch(SUMMARY, cell)
            if is_odd and is_note(cells) and not self._reading.options.text_ids:
                advice = f"If {cell[:60]!r} is an id, pass {option('text_ids', True)}."
                raise ValueError(f" holds totals or a note. {advice}")

    def _keys_by_cell(self, role: str, rows: dict[int, list[str]]) -> np.ndarray:
        is_integer = role in self._integer_keys
        cells = [from_text_cell(row[self._keys[role]]) for row in rows.values()]
        cells = list(map(without_point, cells)) if is_integer else cells
        are_integers = is_integer and role != "bag"  # whether all bags are is known only once they are grouped
        for cell, line in zip(cells, rows, strict=True):
            if re.fullmatch(_ROUNDED_ID, cell) and not self._reading.options.text_ids:
                problem = "is an id that a spreadsheet has rounded. Export the ids again as text, or pass"
            elif are_integers and not is_integer_id(cell):
                problem = "is not a plain integer like the ids before it. Pass"
            else:
                continue
            raise ValueError(
                f"{self._source} line {line}, column {self._dialect.columns[self._keys[role]]!r}: {cell[:60]!r} "
                f"{problem} {option('text_ids', True)} to read all ids as text."
            )
        return np.array(list(map(int, cells)), np.int64) if are_integers else np.array(cells, object)


def _unmarked(cells: ArrowColumn) -> ArrowColumn:
    """Take off the apostrophes that keep ids and classes from being run as formulas."""
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    return pa.chunked_array([list(map(from_text_cell, cells.to_pylist()))], cells.type)


def _trimmed(table: pa.Table, column: int) -> pa.ChunkedArray:
    return pc.utf8_trim_whitespace(table[str(column)])


def csv_stream(source: Source, reading: ReadState) -> Stream:
    """Read a file's header now, and its rows as the batches are asked for."""
    texts = csv_dialect.standard_blocks(source, reading.options.encoding)
    dialect, first_rows = _read_head(texts, source, reading)
    logger.debug("%s has the separator %r, and rows from line %d", source, dialect.separator, dialect.first_line)
    parser = _CSVParser(source, dialect, _with_label_count(dialect, reading))
    checked = parse_in_halves(chain([first_rows], texts), parser.with_arrow, parser.by_cell)
    stream = reading.bad_rows.stream(checked, parser.schema, str(source), "line")
    if stream.schema.features and not stream.schema.bag:
        stream = stream._replace(batches=without_totals(stream.batches, reading.bad_rows, str(source)))
    return stream.without_names() if reading.options.header is False else stream


def _read_head(texts: Iterator[TextBlock], source: Source, reading: ReadState) -> tuple[Dialect, TextBlock]:
    """Return the dialect, and the rows that were read to find it."""
    head, n_lines = b"", 0
    for text in texts:
        head += text.data
        n_lines += text.n_lines
        if (n_lines > _MIN_SNIFFED_LINES and len(head) >= _SNIFFED_BYTES) or len(head) > _MAX_SNIFFED_BYTES:
            break
    size = max(_SNIFFED_BYTES, len(head) - len(head.split(b"\n", _MIN_SNIFFED_LINES + 1)[-1]))
    sniffed = head[: (len(head) > size and record_end(head, size)) or None]
    dialect = sniff(sniffed.decode(errors="surrogateescape"), reading, str(source))
    above = b"".join(sniffed.splitlines(keepends=True)[: dialect.first_line - 1])  # a bare CR ends a line too
    text_block(1, above).decode(source)  # raises if the names are in another encoding
    return dialect, text_block(dialect.first_line, head[len(above) :])


def _with_label_count(dialect: Dialect, reading: ReadState) -> ReadState:
    """Recognise a common layout for bags: the number of labels on line 1, the bag first and the labels last."""
    title = [cell for cells in dialect.titles for cell in cells if cell]
    if len(title) != 1 or not re.fullmatch("[0-9]{1,6}", title[0]):
        return reading
    n_labels, columns = int(title[0]), [name for name in dialect.columns if name]
    if not 0 < n_labels < len(columns) - 1 or not is_key_column(columns[0]):
        return reading
    if dialect.sample and not set(dialect.sample[0][: len(columns)][-n_labels:]) <= {"0", "1", "-1"}:
        return reading
    options = reading.options
    return reading.with_options(labels=options.labels or columns[-n_labels:], bag=options.bag or columns[0])
