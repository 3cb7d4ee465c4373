"""Work out how a delimited file was saved, from its first lines, or say what would settle it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from streamhash.arrays.names import folded
from streamhash.formats.limits import MAX_COLUMNS, MAX_LINE_BYTES
from streamhash.formats.names import DEFAULT_NAMES
from streamhash.formats.request import Request
from streamhash.formats.tables import EmptyFileError

_SEPARATORS = "\t;|,"  # a comma comes last, since numbers may hold one
_SAMPLE_ROWS, _SAMPLE_CELLS = 200, 100_000
_NUMBER_LIKE = re.compile(
    r"[-+−(]?[\d.,][\d.,' \xa0\u202f]*(e[-+]?\d+)?[%)]?|[-+]?inf(inity)?|true|false|nan?|n/a|null|none|\?|-|", re.I
)
_DOTTED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


class Dialect(NamedTuple):
    separator: str
    columns: list[str]  # one for each cell of a row; "" where the header has no name
    first_line: int  # of the rows
    titles: list[list[str]]
    sample: list[list[str]]  # the first rows


def records(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, the last line and the trimmed cells of each record that is not empty. Lines count from 0."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)
    start = 0
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield start, reader.line_num - 1, cells
        start = reader.line_num


def _sample(text: str, separator: str, where: str) -> list[tuple[int, int, list[str]]]:
    rows, cells = [], 0
    for row in islice(records(text, separator), _SAMPLE_ROWS):
        if len(row[2]) > MAX_COLUMNS:
            raise ValueError(f"{where} has {len(row[2]):,} columns, and the limit is {MAX_COLUMNS:,}.")
        rows.append(row)
        if (cells := cells + len(row[2])) > _SAMPLE_CELLS and len(rows) > 10:
            break
    return rows


def _width(rows: list[tuple[int, int, list[str]]]) -> tuple[int, int]:
    """The usual number of cells, the later one on a tie, and how many rows have it give or take a last empty cell."""
    lengths = Counter(len(cells) for _, _, cells in reversed(rows))
    width = max((length for length in lengths if length > 1), key=lengths.__getitem__, default=1)
    agreeing = sum(len(cells) == width or (len(cells) == width + 1 and not cells[-1]) for _, _, cells in rows)
    return (width, agreeing) if width > 1 and len(rows[-1][2]) + len(rows[len(rows) // 2][2]) > 2 else (1, 0)


def _is_header(cells: list[str], later: list[list[str]]) -> bool:
    if any(folded(cell) in DEFAULT_NAMES["ids"] + DEFAULT_NAMES["bag"] for cell in cells):
        return True
    if not cells[0] and all(cells[1:]) and later and [row[0] for row in later] == list(map(str, range(len(later)))):
        return True  # above the index that pandas writes
    numbers = [bool(_NUMBER_LIKE.fullmatch(cell)) for cell in cells]
    return not any(numbers) or any(
        not number
        and 2 * sum(bool(_NUMBER_LIKE.fullmatch(row[column])) for row in later if column < len(row)) > len(later)
        for column, number in enumerate(numbers)
    )


def sniff(text: str, request: Request, where: str) -> Dialect:
    samples = {separator: _sample(text, separator, where) for separator in request.separator or _SEPARATORS}
    if not all(samples.values()):
        raise EmptyFileError(f"{where} has no rows.")
    separator = max(samples, key=lambda one: _width(samples[one])[1] / len(samples[one]))
    rows, (width, _) = samples[separator], _width(samples[separator])
    if request.header is False:
        return Dialect(separator, list(map(str, range(width))), 1, [], [cells for _, _, cells in rows])
    filled = sorted(sum(map(bool, cells)) for _, _, cells in rows)[len(rows) // 2]
    top = next(row for row, (_, _, cells) in enumerate(rows) if sum(map(bool, cells)) > filled / 2)
    if (
        top
        and sum(map(bool, rows[top - 1][2])) > 1
        and not _is_header(rows[top][2], [row[2] for row in rows[top + 1 :]])
    ):
        top -= 1  # not a title, but a header with too few names
    (start, end, header), later = rows[top], [cells for _, _, cells in rows[top + 1 :]]
    titles = [cells for _, _, cells in rows[:top]]
    if not request.header and not _is_header(header, later):
        raise ValueError(
            f"{where} line {start + 1} looks like data, not column names: {separator.join(header)[:60]!r}. Pass "
            "header=False to read it as a row, with columns named 0, 1, 2…, or header=True to take it as names."
        )
    if sum(map(bool, header)) > width:
        width = len(header)
    columns = (header + [""] * width)[:width]
    first_named = next(column for column, name in enumerate(columns) if name)
    for column in range(first_named, width):
        if not columns[column] and any(row[column] for row in later if column < len(row)):
            raise ValueError(
                f"{where} line {start + 1} names no column {column + 1}, but the rows have {width} cells. Name every "
                "column. If numbers hold decimal commas, save the file with semicolons between the cells."
            )
    return Dialect(separator, columns, end + 2, titles, [row for row in later if len(row) >= width])


def require_clear_points(dialect: Dialect, columns: list[int], request: Request, where: str) -> None:
    """Refuse a column such as 950, 1.200, 66.715, in which the point may well mark thousands."""
    for column in columns if dialect.separator != "," and not (request.decimal or request.thousands) else ():
        dotted = [row[column] for row in dialect.sample if "." in row[column]]
        if 1 < len(dotted) < len(dialect.sample) and all(map(_DOTTED_THOUSANDS.fullmatch, dotted)):
            raise ValueError(
                f"{where}, column {dialect.columns[column]!r}: the point in {dotted[0]!r} could mark thousands or "
                "decimals. Pass thousands='.' or decimal='.'."
            )
