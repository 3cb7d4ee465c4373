"""A delimited file as a table: what stands above its rows, the rows, and a closing row of totals."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from streamhash.formats.bad_rows import BadRowLog
from streamhash.formats.csv_dialect import Dialect, sniff
from streamhash.formats.csv_rows import RowParser
from streamhash.formats.names import is_key_column
from streamhash.formats.request import Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import Table, TableBlock, new_table
from streamhash.formats.text import TextBlock, record_end, text_block, text_blocks

logger = logging.getLogger(__name__)

# The dialect is found in the first 256 kB, or in more if that is needed for some titles, a header and some rows.
_SNIFFED_BYTES, _MIN_SNIFFED_LINES, _MAX_SNIFFED_BYTES = 1 << 18, 12, 32 << 20

# A row of totals is looked for in the first columns of the features and of the labels. Only those with a few
# values other than 0 count, since in a truth table or in three rows the last is often the sum by chance.
_SUMMED_COLUMNS, _MIN_SUMMED_VALUES = 4, 4


def csv_table(source: Source, request: Request) -> Table:
    """Read a file's header now, and its rows as the table's blocks are asked for."""
    texts = text_blocks(source, request.encoding)
    dialect, first_rows = _read_head(texts, source, request)
    logger.debug("%s has the separator %r, and rows from line %d", source, dialect.separator, dialect.first_line)
    parser = RowParser(source, dialect, _with_label_count(dialect, request))
    layout = parser.layout
    checked = chain.from_iterable(map(parser.parse, chain([first_rows], texts)))
    blocks = request.bad_rows.good_rows(checked, str(source), "line")
    if "features" in request.roles and not layout.bag:
        blocks = _without_totals(blocks, request.bad_rows, str(source))
    names = layout.features or None, layout.labels or None
    table = new_table(str(source), layout, request, blocks, *names, len(layout.features))
    return table.without_names() if request.header is False else table


def _read_head(texts: Iterator[TextBlock], source: Source, request: Request) -> tuple[Dialect, TextBlock]:
    """Return the dialect, and the rows that were read to find it."""
    head, n_lines = b"", 0
    for text in texts:
        head += text.data
        n_lines += text.n_lines
        if n_lines >= _MIN_SNIFFED_LINES or len(head) > _MAX_SNIFFED_BYTES:
            break
    sniffed = head[: record_end(head, _SNIFFED_BYTES)]
    if sniffed.count(b"\n") <= _MIN_SNIFFED_LINES:
        sniffed = head
    dialect = sniff(sniffed.decode(errors="surrogateescape"), request, str(source))
    above = b"".join(sniffed.splitlines(keepends=True)[: dialect.first_line - 1])  # a bare CR ends a line too
    text_block(1, above).decode(source)  # raises if the names are in another encoding
    return dialect, text_block(dialect.first_line, head[len(above) :])


def _with_label_count(dialect: Dialect, request: Request) -> Request:
    """Recognise a common layout for bags: the number of labels on line 1, the bag first and the labels last."""
    title = [cell for cells in dialect.titles for cell in cells if cell]
    if len(title) != 1 or not re.fullmatch("[0-9]{1,6}", title[0]):
        return request
    n_labels, columns = int(title[0]), [name for name in dialect.columns if name]
    if not 0 < n_labels < len(columns) - 1 or not is_key_column(columns[0]):
        return request
    if dialect.sample and not set(dialect.sample[0][: len(columns)][-n_labels:]) <= {"0", "1", "-1"}:
        return request
    return replace(request, labels=request.labels or columns[-n_labels:], bag=request.bag or columns[0])


def _without_totals(blocks: Iterator[TableBlock], bad_rows: BadRowLog, where: str) -> Iterator[TableBlock]:
    """Treat a last row that is the sum of the others as a bad row. Spreadsheets often end in one."""
    last = next(blocks)
    sums, n_values, n_rows = _summed(last).sum(axis=0), np.count_nonzero(_summed(last), axis=0), last.n_rows
    for block in blocks:
        if block.n_rows:
            yield last
            last, values = block, _summed(block)
            sums += values.sum(axis=0)
            n_values += np.count_nonzero(values, axis=0)
            n_rows += block.n_rows
    has_evidence = np.count_nonzero(n_values >= _MIN_SUMMED_VALUES) > 1
    if has_evidence and np.allclose(2 * _summed(last)[-1], sums, rtol=1e-6, atol=0):
        bad_rows.drop(f"{where} data row", n_rows, ", the last, holds the totals of the rows above it.")
        last = last.take(slice(-1))
    yield last


def _summed(block: TableBlock) -> np.ndarray:
    columns = [values[:, :_SUMMED_COLUMNS] for values in (block.features, block.labels) if values is not None]
    return np.nan_to_num(np.hstack(columns), copy=False)
