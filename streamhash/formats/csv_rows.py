"""Parse the rows of a delimited file.

Arrow parses a block at a time. A block that it refuses is halved until the half at fault is small, and that
half is read cell by cell, which gives every bad row its line.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamhash.formats.arrow import to_matrix
from streamhash.formats.bad_rows import CheckedBlock, Problems, find_problems, split_off
from streamhash.formats.column_roles import choose_columns
from streamhash.formats.csv_dialect import Dialect, require_clear_points
from streamhash.formats.csv_numbers import TRUTH_VALUES, parse_number
from streamhash.formats.csv_records import open_quote_error, records_of
from streamhash.formats.ids import WHOLE_FLOAT, is_integer_id, without_point
from streamhash.formats.request import Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import TableBlock
from streamhash.formats.text import TextBlock, record_end
from streamhash.settings import option

_SMALL_BLOCK = 1 << 15  # bytes, which take a few milliseconds cell by cell


class RowParser:
    """Turns the text below a header into blocks of numbers. Columns go by their positions in a row."""

    def __init__(self, source: Source, dialect: Dialect, request: Request) -> None:
        self._source, self._dialect, self._request = source, dialect, request
        self.layout = choose_columns(dialect.columns, request, str(source))
        positions = {name: position for position, name in enumerate(dialect.columns)}
        self._features = [positions[name] for name in self.layout.features]
        self._labels = [positions[name] for name in self.layout.labels]
        # The columns that are read as text: the ids and the bags, where there are any.
        self._keys = {role: positions[name] for role in ("ids", "bag") for name in getattr(self.layout, role)}
        self._integer_keys = {role for role, column in self._keys.items() if self._holds_integers(column)}
        self._n_named = max(position for position, name in enumerate(dialect.columns) if name) + 1
        self._unnamed = range(self._n_named, len(dialect.columns))  # what separators at the end of a line leave
        require_clear_points(dialect, self._features + self._labels, request, str(source))
        self._arrow_options = self._make_arrow_options()

    def _holds_integers(self, column: int) -> bool:
        cells = (row[column] for row in self._dialect.sample if row[column])
        return not self._request.wants_text_ids and all(is_integer_id(without_point(cell)) for cell in cells)

    def _make_arrow_options(self) -> tuple[object, ...]:
        width, sample = len(self._dialect.columns), self._dialect.sample
        types = dict.fromkeys([*self._keys.values(), *self._unnamed], pa.string())
        for column in self._features + self._labels:
            types[column] = pa.bool_() if sample and sample[0][column].lower() in TRUTH_VALUES else pa.float64()
        return (
            # Arrow's own blocks must each hold some whole rows.
            pyarrow.csv.ReadOptions(column_names=list(map(str, range(width))), block_size=max(1 << 20, 512 * width)),
            pyarrow.csv.ParseOptions(delimiter=self._dialect.separator),
            pyarrow.csv.ConvertOptions(
                column_types={str(column): kind for column, kind in types.items()},
                include_columns=list(map(str, types)),
                null_values=[],
                decimal_point=self._request.decimal_mark,
            ),
        )

    def parse(self, text: TextBlock) -> Iterator[CheckedBlock]:
        """Yield the rows of some lines, in one block or in several."""
        if self._request.thousands:  # which Arrow cannot read
            yield self._parse_by_cell(text)
        elif block := self._parse_with_arrow(text):
            yield CheckedBlock(block, {})
        elif len(text.data) > _SMALL_BLOCK and (middle := record_end(text.data, len(text.data) // 2)):
            for half in text.split(middle):
                yield from self.parse(half)
        else:
            yield self._parse_by_cell(text)

    def _problems(self, block: TableBlock) -> Problems:
        return find_problems(block, self.layout.features, self.layout.labels, distributions=not self.layout.bag)

    def _parse_with_arrow(self, text: TextBlock) -> TableBlock | None:
        """Return the rows, if all of them are plain and good."""
        has_quotes = b'"' in text.data
        if has_quotes and f'{self._dialect.separator} "'.encode() in text.data:  # Arrow takes such quotes for text
            return None
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(text.data), *self._arrow_options)
            keys = {role: self._keys_with_arrow(table, role) for role in self._keys}
        except pa.ArrowInvalid:
            return None
        if has_quotes and len(table) != text.n_lines:  # a cell of several lines, or a quote that was never closed
            return None
        if any(pc.any(pc.not_equal(_trimmed(table, column), "")).as_py() for column in self._unnamed):
            return None
        if any(values is None for values in keys.values()):
            return None
        features = to_matrix(table.select(list(map(str, self._features))), np.dtype(float))
        labels = to_matrix(table.select(list(map(str, self._labels))), np.dtype(float)) if self._labels else None
        block = TableBlock(features, labels, **keys)
        return None if self._problems(block) else block

    def _keys_with_arrow(self, table: pa.Table, role: str) -> np.ndarray | None:
        cells = _trimmed(table, self._keys[role])
        if pc.any(pc.equal(cells, "")).as_py():
            return None
        if role in self._integer_keys and pc.any(pc.match_substring(cells, ".")).as_py():
            cells = pc.replace_substring_regex(cells, WHOLE_FLOAT, r"\1")
        if role == "ids" and role in self._integer_keys:
            integers = cells.cast(pa.int64())
            return integers.to_numpy() if integers.cast(pa.string()).equals(cells) else None
        return cells.to_numpy()

    def _parse_by_cell(self, text: TextBlock) -> CheckedBlock:
        numbers: list[list[float]] = []
        keys: dict[str, list[str]] = {role: [] for role in self._keys}
        lines: list[int] = []
        unparsed: Problems = {}
        with records_of(text.decode(self._source), self._dialect.separator) as records:
            for record in records:
                line = text.first_line + record.first_line
                if record.has_open_quote(self._dialect.separator):
                    raise open_quote_error(str(self._source), line)
                try:
                    numbers.append(self._parse_row(record.cells))
                except ValueError as problem:
                    unparsed[line] = str(problem)
                    continue
                lines.append(line)
                for role, column in self._keys.items():
                    keys[role].append(record.cells[column])
        n_features = len(self._features)
        matrix = np.array(numbers, float).reshape(len(lines), n_features + len(self._labels))
        block = TableBlock(
            matrix[:, :n_features],
            matrix[:, n_features:] if self._labels else None,
            **{role: self._keys_by_cell(role, cells, lines) for role, cells in keys.items()},
        )
        good, problems = split_off(block, self._problems(block), lines)
        return CheckedBlock(good, problems | unparsed)

    def _parse_row(self, cells: list[str]) -> list[float]:
        """Return a row's features and then its labels, or raise a `ValueError` that holds its problem."""
        if len(cells) < self._n_named or any(cells[self._n_named :]):
            usual = "the other rows have" if self._request.header is False else "the header has"
            problem = f" has {len(cells)} cell{'s' * (len(cells) != 1)}, but {usual} {self._n_named}."
            if len(cells) > self._n_named:
                problem += " Numbers that hold commas need quotes, or another separator."
            raise ValueError(problem)
        for column in self._keys.values():
            if not cells[column]:
                raise ValueError(f", column {self._dialect.columns[column]!r}: the cell is empty.")
        numbers = []
        for column in self._features + self._labels:
            try:
                numbers.append(parse_number(cells[column], self._request.decimal_mark, self._request.thousands))
            except ValueError as reason:
                raise ValueError(f", column {self._dialect.columns[column]!r}: {reason}") from None
        return numbers

    def _keys_by_cell(self, role: str, cells: list[str], lines: list[int]) -> np.ndarray:
        if role not in self._integer_keys:
            return np.array(cells, object)
        cells = list(map(without_point, cells))
        if role == "bag":  # whether all bags are integers is known only once they are grouped
            return np.array(cells, object)
        for cell, line in zip(cells, lines, strict=True):
            if not is_integer_id(cell):
                raise ValueError(
                    f"{self._source} line {line}, column {self.layout.id_name!r}: {cell[:60]!r} is not a plain integer "
                    f"like the ids before it. Pass {option('text_ids', True)} to read all ids as text."
                )
        return np.array(list(map(int, cells)), np.int64)


def _trimmed(table: pa.Table, column: int) -> pa.ChunkedArray:
    return pc.utf8_trim_whitespace(table[str(column)])
