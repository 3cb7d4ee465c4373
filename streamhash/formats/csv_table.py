"""A delimited file as a table: what stands above its rows, the rows, and a closing row of totals."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from streamhash.arrays.names import folded
from streamhash.formats import text
from streamhash.formats.bad_rows import BadRowLog
from streamhash.formats.csv_dialect import Dialect, sniff
from streamhash.formats.csv_rows import RowParser
from streamhash.formats.names import DEFAULT_NAMES
from streamhash.formats.request import Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import Table, TableBlock
from streamhash.runtime.budget import current_budget

_LEAST_READ, _SNIFFED = 1 << 20, 1 << 18


def csv_table(source: Source, request: Request) -> Table:
    blocks = text.blocks(source, request.encoding, max(_LEAST_READ, current_budget().block // 2))
    head: list[tuple[int, int, bytes]] = []
    while sum(lines for _, lines, _ in head) < 12 and len(head) < 32 and (block := next(blocks, None)):
        head.append(block)
    start = b"".join(data for _, _, data in head)
    end = text.record_end(start, _SNIFFED)
    sniffed = start[:end] if start.count(b"\n", 0, end) > 12 else start
    dialect = sniff(sniffed.decode(errors="surrogateescape"), request, str(source))
    above = b"".join(sniffed.splitlines(keepends=True)[: dialect.first_line - 1])  # a bare CR ends a line too
    text.decoded(above, source, 1)
    rest = start[len(above) :]
    parser = RowParser(source, dialect, _with_label_count(dialect, request))
    first = (dialect.first_line, text.count(rest, "\n"), rest)
    checked = (piece for block in chain([first], blocks) for piece in parser.parse(*block))
    pieces = request.bad_rows.good_rows(checked, str(source), "line")
    if parser.layout.features and not parser.layout.bag:
        pieces = _without_totals(pieces, request.bad_rows, str(source))
    names = [None if request.header is False else found or None for found in parser.layout[:2]]
    return Table(str(source), names[0], names[1], bool(parser.layout.bag), pieces, parser.layout.id_name)


def _without_totals(pieces: Iterator[TableBlock], bad_rows: BadRowLog, where: str) -> Iterator[TableBlock]:
    """A spreadsheet often ends in a row of sums, which would pass for data."""
    last, sums, filled, n = None, np.zeros(1), np.zeros(1), 0
    for piece in pieces:
        if last is not None and len(piece.features):
            yield last
        if last is None or len(piece.features):
            last, numbers = piece, _some_numbers(piece)
            sums = sums + numbers.sum(axis=0)
            filled = filled + np.count_nonzero(numbers, axis=0)
            n = n + len(numbers)
    assert last is not None
    if np.count_nonzero(filled > 3) > 1 and np.allclose(2 * _some_numbers(last)[-1], sums, rtol=1e-6, atol=0):
        bad_rows.drop(f"{where} data row", n, ", the last, holds the totals of the rows above it.")
        last = last.take(slice(-1))
    yield last


def _some_numbers(piece: TableBlock) -> np.ndarray:
    return np.hstack([values[:, :4] for values in piece[:2] if values is not None])


def _with_label_count(dialect: Dialect, request: Request) -> Request:
    """A common layout for bags has the number of labels on line 1, the bag first and the labels last."""
    title = [cell for cells in dialect.titles for cell in cells if cell]
    columns = [name for name in dialect.columns if name]
    count = int(title[0]) if len(title) == 1 and re.fullmatch("[0-9]{1,6}", title[0]) else 0
    if not 0 < count < len(columns) - 1 or folded(columns[0]) not in DEFAULT_NAMES["ids"] + DEFAULT_NAMES["bag"]:
        return request
    if any(cell not in ("0", "1", "-1") for row in dialect.sample[:1] for cell in row[: len(columns)][-count:]):
        return request
    return replace(request, labels=request.labels or columns[-count:], bag=request.bag or columns[0])
