"""The rows of a delimited file.

Arrow parses a block at a time. A block that it refuses is halved until the part at fault is small, and that
part is read cell by cell, which gives every fault its line.
"""

import csv
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamhash.formats import text
from streamhash.formats.arrow import to_matrix
from streamhash.formats.bad_rows import CheckedBlock, find_problems, split_off
from streamhash.formats.column_roles import choose_columns
from streamhash.formats.csv_dialect import Dialect, records, require_clear_points
from streamhash.formats.csv_numbers import TRUTHS, parse_number
from streamhash.formats.request import Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import TableBlock, is_integer_id

_SMALL_BLOCK = 1 << 15


class RowParser:
    def __init__(self, source: Source, dialect: Dialect, request: Request) -> None:
        self._source, self._dialect, self._request = source, dialect, request
        self.layout = choose_columns(dialect.columns, request, str(source))
        places = {name: place for place, name in enumerate(dialect.columns)}
        self._features, self._labels, self._ids, self._bag = ([places[name] for name in role] for role in self.layout)
        self._numbers, self._width = self._features + self._labels, len(dialect.columns)
        self._named = max(place for place, name in enumerate(dialect.columns) if name) + 1
        require_clear_points(dialect, self._numbers, request, str(source))
        cells = [row[place] for row in dialect.sample for place in self._ids if row[place]]
        self._integer_ids = not request.wants_text_ids and all(map(is_integer_id, cells))
        types = dict.fromkeys([*self._ids, *self._bag, *range(self._named, self._width)], pa.string())
        for place in self._numbers:
            truths = dialect.sample and dialect.sample[0][place].lower() in TRUTHS
            types[place] = pa.bool_() if truths else pa.float64()
        self._options = (
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(self._width))), block_size=max(1 << 20, 512 * self._width)
            ),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator),
            pyarrow.csv.ConvertOptions(
                column_types={str(place): kind for place, kind in types.items()},
                include_columns=list(map(str, types)),
                null_values=[],
                decimal_point=request.decimal_mark,
            ),
        )

    def parse(self, line: int, lines: int, data: bytes) -> Iterator[CheckedBlock]:
        if piece := self._by_arrow(lines, data):
            yield CheckedBlock(piece, {})
        elif (
            len(data) > _SMALL_BLOCK
            and not self._request.thousands
            and (middle := text.record_end(data, len(data) // 2))
        ):
            above = text.count(data[:middle], "\n")
            yield from self.parse(line, above, data[:middle])
            yield from self.parse(line + above, lines - above, data[middle:])
        else:
            yield self._by_cell(line, data)

    def _problems(self, piece: TableBlock) -> dict[int, str]:
        return find_problems(piece, self.layout.features, self.layout.labels, distributions=not self._bag)

    def _by_arrow(self, lines: int, data: bytes) -> TableBlock | None:
        """The block's rows, if all of them are plain and good."""
        quoted = b'"' in data
        if self._request.thousands or (quoted and f'{self._dialect.separator} "'.encode() in data):
            return None
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(data), *self._options)
            ids, bag = (
                pc.utf8_trim_whitespace(table[str(role[0])]) if role else None for role in (self._ids, self._bag)
            )
            spare = [pc.utf8_trim_whitespace(table[str(place)]) for place in range(self._named, self._width)]
            if (
                (quoted and len(table) != lines)  # a cell of several lines, or a quote that was never closed
                or any(pc.any(pc.not_equal(cells, "")).as_py() for cells in spare)
                or any(cells is not None and pc.any(pc.equal(cells, "")).as_py() for cells in (ids, bag))
            ):
                return None
            if ids is not None and self._integer_ids:
                ids, written = ids.cast(pa.int64()), ids
                if not ids.cast(pa.string()).equals(written):
                    return None
        except pa.ArrowInvalid:
            return None
        features, labels = (
            to_matrix(table.select(list(map(str, role))), np.dtype(float)) for role in (self._features, self._labels)
        )
        piece = TableBlock(
            features,
            labels if self._labels else None,
            *(None if cells is None else cells.to_numpy() for cells in (ids, bag)),
        )
        return None if self._problems(piece) else piece

    def _by_cell(self, line: int, data: bytes) -> CheckedBlock:
        content, where = text.decoded(data, self._source, line), f"{self._source} line"
        rows, starts, bad, end = [], [], {}, -1
        try:
            for start, end, cells in records(content, self._dialect.separator, strict=data.count(b'"') % 2 == 1):  # noqa: B007
                try:
                    rows.append(self._row(cells))
                    starts.append(line + start)
                except ValueError as fault:
                    bad[line + start] = str(fault)
        except csv.Error:
            raise ValueError(f"{where} {line + end + 1} opens a quote that is not properly closed.") from None
        numbers = np.array([row[0] for row in rows], float).reshape(len(rows), len(self._numbers))
        ids, bag = (
            np.array([row[part] for row in rows], object) if role else None
            for part, role in ((1, self._ids), (2, self._bag))
        )
        if ids is not None and self._integer_ids:
            ids = self._as_integers(ids, starts)
        piece = TableBlock(
            numbers[:, : len(self._features)], numbers[:, len(self._features) :] if self._labels else None, ids, bag
        )
        good, problems = split_off(piece, self._problems(piece), starts)
        return CheckedBlock(good, problems | bad)

    def _as_integers(self, ids: np.ndarray, lines: list[int]) -> np.ndarray:
        for one, line in zip(ids, lines, strict=True):
            if not is_integer_id(one):
                raise ValueError(
                    f"{self._source} line {line}, column {self.layout.ids[0]!r}: {one!r} is not a plain integer like "
                    "the ids before it. Pass text_ids=True to read all ids as text."
                )
        return np.array(list(map(int, ids)), np.int64)

    def _row(self, cells: list[str]) -> tuple[Any, ...]:
        if len(cells) < self._named or any(cells[self._named :]):
            hint = " Numbers that hold commas need quotes, or another separator." * (len(cells) > self._named)
            raise ValueError(f" has {len(cells)} cells, but the header has {self._named}.{hint}")
        for place in self._ids + self._bag:
            if not cells[place]:
                raise ValueError(f", column {self._dialect.columns[place]!r}: the cell is empty.")
        keys = (cells[role[0]] if role else None for role in (self._ids, self._bag))
        return [self._number(cells[place], place) for place in self._numbers], *keys

    def _number(self, cell: str, place: int) -> float:
        try:
            return parse_number(cell, self._request.decimal_mark, self._request.thousands)
        except ValueError as fault:
            raise ValueError(f", column {self._dialect.columns[place]!r}: {fault}") from None
