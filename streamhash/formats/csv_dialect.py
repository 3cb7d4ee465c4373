"""Find how delimited text is written: its separator, its header, its decimal mark and its quotes.

Python's `csv` splits it into cells. That and Arrow know only standard quotes, where one inside a quoted cell is
doubled. Text that is written in another way is rewritten before they see it.
"""

import csv
import io
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.formats.sources import Source
from streamhash.formats.text import TextBlock, text_blocks
from streamhash.schema import folded
from streamhash.settings import option
from streamhash.tables.arrow import CURRENCY, as_cells, distinct, parse_number, to_number
from streamhash.tables.examples import EmptyFileError
from streamhash.tables.options import ReadOptions, ReadState
from streamhash.tables.roles import MAX_COLUMNS, Layout, has_default_role, is_key_column

_SEPARATORS = "\t;|,"  # the first wins a tie; a comma comes last, since numbers may hold one
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 11, 200, 100_000

# What may stand in a column of numbers: a number in any country's style, a truth value, or a mark for a gap.
_NUMBER_LIKE = re.compile(
    rf"[-+−(]?({CURRENCY} ?)?-?[\d.,][\d.,'\u2019\s]*(e[-+]?\d+)?({CURRENCY}|%)?[-)]?"
    r"|[-+]?inf(inity)?|true|false|nan?|n/a|null|none|\?|-|",
    re.I,
)
# What a spreadsheet calls a row that sums up others. In small letters, it could be an entry of a list of words.
SUMMARY = r"(?:Sub-?|SUB-?)?(?:Total|TOTAL)[sSe]?:?|Sub-?total|.+ Total|Grand total|Sum|Summe|Gesamt|Average|Mean"
_CURRENCY_SIGN = re.compile(CURRENCY)
_MARKED_NUMBER = r"^-?\d[\d.]*,[\d.,]*\d$|^-?\d+(\.\d\d\d)+$"  # whose value depends on the decimal mark
NULL = r"\N"  # as databases write it in columns of any type

_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)'*[=+\-@\t\r]")  # or what looks like one that has been marked

_MAX_REPEATS = 1000  # in a pattern for Arrow
_STANDARD_CELL, _ESCAPED_CELL = r'"(?:[^"]|"")*"', r'"(?:[^"\\]|\\.)*"'
_PLAIN_CELL_WITH_QUOTE = re.compile(rb'(?<![^\t\n])[^\t\r\n"]*+"[^\t\r\n]*+')

_limit_lock = threading.RLock()


def as_text_cell(text: str) -> str:
    """Give text that a spreadsheet would run as a formula the apostrophe that marks it as text."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_text_cell(cell: str) -> str:
    """Undo `as_text_cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


class CSVRecord(NamedTuple):
    """One row as it was written. It has several lines if a quoted cell does. Lines are numbered from 0."""

    first_line: int
    last_line: int
    cells: list[str]  # with no spaces around them
    text: str

    @property
    def n_filled(self) -> int:
        return sum(map(bool, self.cells))


@contextmanager
def records_of(text: str, separator: str, keep_empty: bool = False) -> Iterator[Iterator[CSVRecord]]:
    """Give the records that are not empty, to be read inside the `with` block. `keep_empty` drops only blank lines.

    The module's limit on a cell's length is one for the whole process, so it is lifted only for that long.
    """
    with _limit_lock:
        limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        try:
            yield _records(text, separator, keep_empty)
        finally:
            csv.field_size_limit(limit)


def _records(text: str, separator: str, keep_empty: bool) -> Iterator[CSVRecord]:
    lines, start = io.StringIO(text, newline="").readlines(), 0
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = ["" if cell == NULL else cell for cell in map(str.strip, cells)]
        if any(cells) or (keep_empty and cells):
            yield CSVRecord(start, reader.line_num - 1, cells, "".join(lines[start : reader.line_num]))
        start = reader.line_num


class Dialect(NamedTuple):
    """How a file is laid out."""

    separator: str
    columns: list[str]  # a name for each cell of a row, or "" where the header has none
    first_line: int  # the line on which the rows start
    titles: list[list[str]]  # the cells of the records above the header
    # The cells of the header that are not empty, in folded letters. There are none if it could pass for a row.
    header: list[str]
    # The cells of the first rows, leaving out those that have too few, and repeated headers and notes.
    sample: list[list[str]]

    def is_header(self, cells: list[str], place: str) -> bool:
        """Recognise the header of a second file that was joined to the first."""
        filled = _folded_cells(cells) if folded(next(filter(None, cells), "")) in self.header else None
        if filled and filled != self.header and sorted(filled) == sorted(self.header):
            raise ValueError(f"{place} is a second header, with the columns in another order. Read the files apart.")
        return filled == self.header


def sniff(text: str, reading: ReadState, where: str) -> Dialect:
    """Find the separator and the header in the start of a file."""
    samples = {separator: _sample(text, separator, where) for separator in reading.options.separator or _SEPARATORS}
    if not all(samples.values()):
        raise EmptyFileError(f"{where} has no rows.")
    separator = _find_separator(samples, reading)
    records = samples[separator]
    width = _usual_width(records)
    if reading.options.header is False:
        return Dialect(separator, list(map(str, range(width))), 1, [], [], _whole_rows(records, width))

    top = _find_header(records)
    header = records[top]
    words = [] if header.cells[0] and all(map(_NUMBER_LIKE.fullmatch, header.cells)) else _folded_cells(header.cells)
    rows = [row for row in records[top + 1 :] if _folded_cells(row.cells) != words]
    for record in records[: top + 1]:
        require_closed_quotes(record.text, separator, f"{where} line {record.first_line + 1}")
    place = f"{where} line {header.first_line + 1}"
    if not reading.options.header and not _is_header(header, rows):
        raise ValueError(
            f"{place} looks like data, not column names: {separator.join(header.cells)[:60]!r}. Pass "
            f"{option('header', False)} to read it as a row, with columns named 0, 1, 2…, or "
            f"{option('header', True)} to take it as names."
        )
    names = _without_comment_mark(list(map(from_text_cell, header.cells)), separator, width, reading)
    if _has_row_names(header, rows):
        names = ["", *names]
    if sum(map(bool, names)) > width:
        width = len(names)
    columns = (names + [""] * width)[:width]
    _require_names(columns, rows, place)
    titles = [record.cells for record in records[:top]]
    return Dialect(separator, columns, header.last_line + 2, titles, words, _whole_rows(rows, width))


def _folded_cells(cells: list[str]) -> list[str]:
    return [folded(cell) for cell in cells if cell]


def is_note(cells: list[str]) -> bool:
    """Say whether a record looks like no example: it is one cell of text, or a word such as "Total" and numbers."""
    first, *others = list(filter(None, cells)) or [""]
    is_summary = re.fullmatch(SUMMARY, first) and all(map(_NUMBER_LIKE.fullmatch, others))
    return bool(is_summary) or (len(cells) > 1 and not others and not _NUMBER_LIKE.fullmatch(first))


def _find_separator(samples: dict[str, list[CSVRecord]], reading: ReadState) -> str:
    """Return the separator that splits the lines most alike. Below a lone name that is asked for, that is none."""
    agreements = {candidate: _agreement(records) for candidate, records in samples.items()}
    separator = max(samples, key=agreements.__getitem__)
    first, *rows = samples[separator]
    name = folded(first.cells[0])
    is_alone = len(first.cells) == 1 and name in reading.spelt_out and not _has_row_names(first, rows)
    is_title = any(row.cells[1:] and name in _folded_cells(row.cells) for row in rows)
    return min(samples, key=agreements.__getitem__) if is_alone and not is_title else separator


def _sample(text: str, separator: str, where: str) -> list[CSVRecord]:
    sample: list[CSVRecord] = []
    n_cells = 0
    with records_of(text, separator) as records:
        for record in records:
            if len(record.cells) > MAX_COLUMNS:
                raise ValueError(f"{where} has {len(record.cells):,} columns, and the limit is {MAX_COLUMNS:,}.")
            sample.append(record)
            n_cells += len(record.cells)
            if len(sample) == _MAX_SAMPLE_ROWS or (n_cells > _MAX_SAMPLE_CELLS and len(sample) >= _MIN_SAMPLE_ROWS):
                break
    return sample


def _whole_rows(records: list[CSVRecord], width: int) -> list[list[str]]:
    rows = [record.cells for record in records if len(record.cells) >= width]
    return [row for row in rows if not is_note(row)] or rows


def _usual_width(records: list[CSVRecord]) -> int:
    """Return the commonest number of cells above one, or 1 if only a title is split. A tie goes to the later rows."""
    if len(records[-1].cells) == len(records[len(records) // 2].cells) == 1:
        return 1
    widths = Counter(len(record.cells) for record in reversed(records) if len(record.cells) > 1)
    return widths.most_common(1)[0][0]


def _agreement(records: list[CSVRecord]) -> float:
    """Return the share of records that a separator splits alike, give or take an empty cell at the end."""
    width = _usual_width(records)
    if width == 1:
        return 0
    return sum(len(record.cells) >= width and record.cells[width:] in ([], [""]) for record in records) / len(records)


def _find_header(records: list[CSVRecord]) -> int:
    """Return the first record that is at least half as full as the usual one. Those above it are titles."""
    usual = sorted(record.n_filled for record in records)[len(records) // 2]
    top = next(number for number, record in enumerate(records) if record.n_filled > usual / 2)
    if top and records[top - 1].n_filled > 1 and not _is_header(records[top], records[top + 1 :]):
        return top - 1  # not a title, but a header with too few names
    return top


def _is_header(record: CSVRecord, rows: list[CSVRecord]) -> bool:
    """Say whether a record holds names: it has no number at all, or has text above a column of numbers."""
    ends_in_separator = rows and not any(line.cells[-1] for line in (record, *rows))
    cells = record.cells[:-1] if ends_in_separator else record.cells
    if any(map(is_key_column, cells)):
        return True
    counts_from_zero = all(row.cells[0] == str(number) for number, row in enumerate(rows))
    if not cells[0] and all(cells[1:]) and rows and counts_from_zero:  # above the index that pandas writes
        return True
    text_columns = [column for column, cell in enumerate(cells) if not _NUMBER_LIKE.fullmatch(cell)]
    return len(text_columns) == len(cells) or any(_is_mostly_numbers(column, rows) for column in text_columns)


def _is_mostly_numbers(column: int, rows: list[CSVRecord]) -> bool:
    cells = [row.cells[column] for row in rows if column < len(row.cells)]
    return sum(bool(_NUMBER_LIKE.fullmatch(cell)) for cell in cells) > len(rows) / 2


def _without_comment_mark(names: list[str], separator: str, width: int, reading: ReadState) -> list[str]:
    """Take off the "# " that `np.savetxt` puts before a header. A name such as "# of votes" keeps it."""
    first, others = names[0], names[1:]
    if not first.startswith("#") or any(name.startswith("#") for name in (*others, *reading.spelt_out)):
        return names
    if first == "#" and separator == " " and len(names) > width:
        return others
    bare = first[1:].strip()
    return [bare, *others] if has_default_role(bare) or re.fullmatch(r"# \S+", first) else names


def _has_row_names(header: CSVRecord, rows: list[CSVRecord]) -> bool:
    """Recognise R's `write.table`, which starts each row with a quoted name that has no cell in the header."""
    if not header.text.startswith('"') or not all(header.cells) or not any(row.cells[-1] for row in rows):
        return False
    width = len(header.cells) + 1
    return all(len(row.cells) == width and row.text.startswith('"') and row.text.count('"') < 2 * width for row in rows)


def _require_names(columns: list[str], rows: list[CSVRecord], place: str) -> None:
    """Raise if a column has values but no name. Only those before the first name may, as an index does."""
    if not any(columns):
        raise ValueError(f"{place} names none of the {len(columns)} columns that the rows have.")
    first_named = next(column for column, name in enumerate(columns) if name)
    for column in range(first_named, len(columns)):
        if not columns[column] and any(row.cells[column] for row in rows if column < len(row.cells)):
            raise ValueError(
                f"{place} names no column {column + 1}, but the rows have {len(columns)} cells. Name every column, "
                "also one of row names. If numbers hold decimal commas, save the file with semicolons between cells."
            )


class Notation:
    """How one file writes the numbers in some `columns`.

    Its `decimal` mark is the one with which more of the first cells are numbers, and the other may group thousands.
    Where they read as well with either, it is None until a row depends on it.
    """

    def __init__(self, source: Source, dialect: Dialect, columns: list[int], options: ReadOptions) -> None:
        self._source, self._dialect, self._columns, self._options = source, dialect, columns, options
        groupers = ",.' " if len(dialect.columns) > 1 else ",.'"  # in a lone column, spaces could separate cells
        self._thousands = {mark: options.thousands or groupers.replace(mark, "") for mark in ".,"}
        self._currencies: dict[str, str] = {}
        given = options.decimal_mark if options.thousands in (",", ".") else options.decimal
        self.decimal = given or self._mark_of(self._marked_cells(dialect.sample))

    def _marked_cells(self, rows: Iterable[list[str]]) -> list[str]:
        cells = (row[column] for row in rows for column in self._columns if column < len(row))
        return [cell for cell in cells if "." in cell or "," in cell]

    def _mark_of(self, cells: list[str]) -> str | None:
        readings = ([to_number(cell, mark, self._thousands[mark]) for cell in cells] for mark in ".,")
        n_points, n_commas = (len(cells) - numbers.count(None) for numbers in readings)
        if n_points != n_commas:
            return "." if n_points > n_commas else ","
        # A program that puts commas or spaces between cells writes decimal points.
        return "." if self._dialect.separator in ", " and any("." in cell for cell in cells) else None

    @cached_property
    def _late_mark(self) -> str | None:
        """The decimal mark of the first row in the whole file that shows it."""
        for text in standard_blocks(self._source, self._options.encoding):
            with records_of(text.data.decode(errors="replace"), self._dialect.separator) as records:
                for record in records:
                    is_row = text.first_line + record.first_line >= self._dialect.first_line
                    if is_row and (mark := self._mark_of(self._marked_cells([record.cells]))):
                        return mark
        return None

    def settle(self, row: list[str], place: str) -> None:
        """Find the decimal mark if a row depends on it, and refuse the file if it could be either."""
        for cell in () if self.decimal else self._marked_cells([row]):
            self.decimal = self._late_mark
            if not self.decimal and to_number(cell, ".", ",") is not None:
                raise ValueError(
                    f"{place}: the mark in {cell!r} could stand for thousands or for decimals, and no other number "
                    f"says which. Pass {option('decimal', '.')} or {option('decimal', ',')}."
                )

    def parse(self, cell: str, name: str, layout: Layout) -> float:
        """Return the number in a cell of the named column, or raise a `ValueError` that says why there is none."""
        number = parse_number(cell, mark := self.decimal or ".", self._thousands[mark], name, layout)
        if (sign := _CURRENCY_SIGN.search(cell)) and self._currencies.setdefault(name, sign[0]) != sign[0]:
            raise ValueError(f"{cell!r} is not in {self._currencies[name]}, as the amounts above it are.")
        return number

    def with_points(self, cells: pa.Array, kept: list[str]) -> pa.Array:
        """Return strings in which each number has a decimal point and no other mark, unless it is to be `kept`."""
        if not pc.any(pc.match_substring_regex(cells, _MARKED_NUMBER)).as_py():
            return cells
        values, places = distinct(cells)
        return as_cells([cell if cell in kept else self._with_point(cell) for cell in values]).take(places)

    def _with_point(self, cell: str) -> str:
        mark = self.decimal or self._late_mark or (self._mark_of([cell]) if self._dialect.separator != "," else None)
        thousands = "." if mark == "," else ","
        is_number = mark and re.match(_MARKED_NUMBER, cell) and to_number(cell, mark, thousands) is not None
        return cell.replace(thousands, "").replace(",", ".") if is_number else cell


def standard_blocks(source: Source, encoding: str) -> Iterator[TextBlock]:
    """Yield a file's lines in blocks, with standard quotes. Their style is looked for once a block depends on it."""
    style = n_tabs = None
    for block in text_blocks(source, encoding):
        data = block.data
        if n_tabs is None:
            n_tabs = data.lstrip(b"\r\n").partition(b"\n")[0].count(b"\t")
        if style is None and b'"' in data and (n_tabs or b'\\"' in data):
            style = _quoting_style(text_blocks(source, encoding), n_tabs)
        if style == "escaped":
            data = re.sub(rb'(\\\\)|\\"', lambda found: found[1] or b'""', data)
        elif style == "plain":
            data = _PLAIN_CELL_WITH_QUOTE.sub(rb'"\g<0>"', data.replace(b'"', b'""'))
        yield block._replace(data=data)


def _quoting_style(blocks: Iterator[TextBlock], n_tabs: int) -> str:
    """Return the first style in which every line with a quote is a whole row, or else "standard".

    Quotes are "escaped" with a backslash by Spark and R, and are "plain" text in much tab-separated data.
    """
    marks, styles = "\t" if n_tabs else ",;|", {"standard": _STANDARD_CELL, "escaped": _ESCAPED_CELL}
    cells = {style: rf'(?: *{quoted} *|[^"{marks}][^{marks}]*|)' for style, quoted in styles.items()}
    rows = {style: rf"\A{cell}(?:[{marks}]{cell})*\r*\z" for style, cell in cells.items()}
    if 0 < n_tabs <= _MAX_REPEATS:
        rows["plain"] = rf"\A[^\t]*(?:\t[^\t]*){{{n_tabs}}}\z"
    for block in blocks:
        lines = pc.split_pattern(pa.scalar(block.data, pa.large_binary()), "\n").values
        lines = lines.filter(pc.match_substring(lines, '"'))
        rows = {style: row for style, row in rows.items() if not pc.match_substring_regex(lines, row).false_count}
        if rows.keys() <= {"standard"}:
            return "standard"
    return next(iter(rows))


def require_closed_quotes(record: str, separator: str, place: str) -> None:
    """Raise if a stray quote has swallowed the lines after it, which Python's `csv` lets pass."""
    if '"' not in record:
        return
    mark = re.escape(separator)
    # After a line break or a backslash, a quote that text follows was not meant to close the cell.
    after = rf"(?:(?!{mark})[ \t])*+" if "\n" in record.rstrip() or '\\"' in record else f"[^{mark}]*+"
    cell = rf'(?: *+"(?:[^"]|"")*+"{after}|(?! *+")[^{mark}\r\n]*+)'
    if not re.fullmatch(rf"{cell}(?:{mark}{cell})*+[\r\n]*", record):
        raise ValueError(
            f"{place} opens a quote that is not properly closed. Quotes inside a quoted cell must be doubled, or if no "
            "cell has several lines, may all follow a backslash."
        )


def has_strict_quotes(data: bytes, separator: str) -> bool:
    """Say whether quotes only ever enclose whole cells, so that one of several lines is no accident."""
    mark = f"\\x{ord(separator):02x}"
    cell = rf'(?:{_STANDARD_CELL}|[^"{mark}\r\n]*)'
    pattern = rf"\A(?:{cell}(?:{mark}{cell})*\r?\n)*\z"
    return pc.match_substring_regex(pa.scalar(data, pa.large_binary()), pattern).as_py()


def records_of_several_lines(text: TextBlock, separator: str, n_cells: int) -> Iterator[tuple[int, str]]:
    """Yield those whose first line has cells enough for a row, each after its number. The quotes must be strict."""
    data = np.frombuffer(text.data, np.uint8)
    ends = np.append(0, np.flatnonzero(data == ord("\n")) + 1)
    n_quotes, n_separators = (np.flatnonzero(data == ord(mark)).searchsorted(ends) for mark in ('"', separator))
    spans = np.flatnonzero(np.diff(n_quotes % 2)).reshape(-1, 2)
    for first, last in spans[np.diff(n_separators)[spans[:, 0]] >= n_cells - 1].tolist():
        yield text.first_line + first, text.data[ends[first] : ends[last + 1]].decode(errors="replace")
