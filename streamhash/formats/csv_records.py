"""Split delimited text into records and cells, with Python's `csv` module."""

import csv
import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_limit_lock = threading.Lock()


class Record(NamedTuple):
    """One row as it was written. It has several lines if a quoted cell does. Lines are numbered from 0."""

    first_line: int
    last_line: int
    cells: list[str]  # with no spaces around them
    text: str

    @property
    def n_filled(self) -> int:
        return sum(map(bool, self.cells))

    def has_open_quote(self, separator: str) -> bool:
        """Say whether a stray quote has swallowed the lines after it, which `csv` lets pass."""
        if '"' not in self.text:
            return False
        mark = re.escape(separator)
        if self.first_line == self.last_line:
            quoted = rf'"(?:[^"]|"")*+"[^{mark}]*+'
        else:  # text after the closing quote shows that it was meant to open another cell
            quoted = rf'"(?:[^"]|"")*+"(?:(?!{mark})[ \t])*+'
        cell = rf'(?: *+{quoted}|(?! *+")[^{mark}\r\n]*+)'
        return not re.fullmatch(rf"{cell}(?:{mark}{cell})*+[\r\n]*", self.text)


def open_quote_error(where: str, line: int) -> ValueError:
    return ValueError(f"{where} line {line} opens a quote that is not properly closed.")


@contextmanager
def records_of(text: str, separator: str, keep_empty: bool = False) -> Iterator[Iterator[Record]]:
    """Give the records that are not empty, to be read inside the `with` block. `keep_empty` drops only blank lines.

    The module's limit on a cell's length is one for the whole process, so it is lifted only for that long.
    """
    with _limit_lock:
        limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        try:
            yield _records(text, separator, keep_empty)
        finally:
            csv.field_size_limit(limit)


def _records(text: str, separator: str, keep_empty: bool) -> Iterator[Record]:
    lines: list[str] = []  # those of the record that is being read

    def remembered() -> Iterator[str]:
        for line in io.StringIO(text, newline=""):
            lines.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells) or (keep_empty and cells):
            yield Record(reader.line_num - len(lines), reader.line_num - 1, cells, "".join(lines))
        lines.clear()
