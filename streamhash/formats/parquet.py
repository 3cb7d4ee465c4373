"""A Parquet file, read in place a few row groups at a time."""

import os
import uuid
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import Reader
from streamhash.arrays.values import stack
from streamhash.formats.arrow import is_vector
from streamhash.formats.arrow_rows import SAMPLED_VECTORS, ArrowRows, partition_values, usual_length
from streamhash.formats.bad_rows import BadRowLog, CheckedBlock
from streamhash.formats.column_roles import Layout, choose_columns
from streamhash.formats.contents import Contents
from streamhash.formats.damage import parsing
from streamhash.formats.limits import MAX_ROWS
from streamhash.formats.parquet_files import opened, paused
from streamhash.formats.partitions import partition_columns
from streamhash.formats.request import Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import Table
from streamhash.runtime.budget import current_budget

_KIND = "Parquet"
_CELL_BYTES = 64  # beyond its share of the file, since a string that repeats is stored once


def _usual_length(file: pq.ParquetFile, field: pa.Field) -> int:
    """Return the commonest length among the first vectors of a column."""
    if pa.types.is_fixed_size_list(field.type):
        return field.type.list_size
    for batch in file.iter_batches(SAMPLED_VECTORS, columns=[field.name]):
        if (length := usual_length(batch[0])) is not None:
            return length
    return 0


class ParquetSource:
    """The layout of one file, from which any range of its rows can be read.

    Attributes
    ----------
    rows
        Knows the columns of each role, and converts them.
    boundaries
        The rows at which the row groups meet, from 0 to the end.
    """

    def __init__(self, source: Source, request: Request) -> None:
        self.source = source
        self._token = uuid.uuid4().hex  # tells this file's paused reads from those of an earlier version
        with parsing(source.location, _KIND), opened(source) as file:
            schema, metadata = file.schema_arrow, file.metadata
            sizes = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
            if min(sizes, default=0) < 0 or sum(sizes) != metadata.num_rows or metadata.num_rows > MAX_ROWS:
                raise ValueError(f"it declares {metadata.num_rows} rows, and row groups that have {sum(sizes)}")
            widths = {field.name: _usual_length(file, field) for field in schema if is_vector(field.type)}
            index_columns = (schema.pandas_metadata or {}).get("index_columns", ())
            index = [name for name in index_columns if isinstance(name, str)]  # a RangeIndex is a dictionary
        self.boundaries = offsets_of(sizes)
        partitions = partition_columns(source.location, request.spelt_out, schema.names)
        layout = choose_columns([*schema.names, *partitions], request, str(source), widths, index)
        types = dict(zip(schema.names, schema.types, strict=True))
        constants = partition_values(partitions, layout, str(source))
        self.rows = ArrowRows(str(source), layout, request, types, widths, constants)

    @property
    def n_rows(self) -> int:
        return int(self.boundaries[-1])

    def table(self, request: Request) -> Table:
        """Return the file as a stream of blocks."""
        return self.rows.table(self.blocks(Layout._fields, 0, self.n_rows), "row", request)

    def in_place(self) -> Contents:
        """Return the file as a reader for each role."""
        return Contents(**{role: _RoleReader(self, role) for role in self.rows.dtypes})

    def blocks(self, roles: tuple[str, ...], start: int, stop: int) -> Iterator[CheckedBlock]:
        """Yield the rows from `start` to `stop`, with the columns of some roles."""
        for row, table in self._read(roles, start, stop):
            with parsing(self.source.location, _KIND):
                block = self.rows.to_block(table, np.arange(row, row + len(table)), roles)
            yield block

    def _read(self, roles: tuple[str, ...], start: int, stop: int) -> Iterator[tuple[int, pa.Table]]:
        """Yield consecutive tables, each after its first row. A read that ends inside a row group is paused."""
        if start >= stop:
            return
        row_group = int(np.searchsorted(self.boundaries, start, "right")) - 1
        key = (self._token, os.getpid(), roles)
        resumed = paused.take(key, int(self.boundaries[row_group]), start)
        current, later = resumed or ([], self._decode(roles, row_group))
        for row, batch in chain(current, later):
            low, high = max(start, row), min(stop, row + len(batch))
            if low < high:
                yield low, pa.Table.from_batches([batch.slice(low - row, high - low)])
            if high == stop:
                if stop not in self.boundaries:
                    paused.put(key, row, batch, later)
                return

    def _decode(self, roles: tuple[str, ...], first_row_group: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        columns, n_cells = self.rows.stored_columns(roles), len(self.rows.layout.cells)
        number_bytes = 8 * max(1, sum(map(self.rows.width, roles)))
        row = int(self.boundaries[first_row_group])
        with parsing(self.source.location, _KIND), opened(self.source) as file:
            for row_group in range(first_row_group, len(self.boundaries) - 1):
                row_bytes = number_bytes
                if n_cells:
                    stored = file.metadata.row_group(row_group)
                    row_bytes += n_cells * _CELL_BYTES + stored.total_byte_size // max(1, stored.num_rows)
                for batch in file.iter_batches(max(1, current_budget().block // row_bytes), [row_group], columns):
                    yield row, batch
                    row += len(batch)
                if row != self.boundaries[row_group + 1]:
                    raise ValueError(f"row group {row_group} does not have the rows that the file declared when opened")


class _RoleReader(Reader):
    """The columns of one role."""

    def __init__(self, file: ParquetSource, role: str) -> None:
        self._file, self._role = file, role
        self.shape = (file.n_rows,) if role in ("ids", "weights") else (file.n_rows, file.rows.width(role))
        self.dtype, self.names = file.rows.dtypes[role], file.rows.names(role)
        self.chunk_rows = int(np.diff(file.boundaries).max(initial=1))

    def boundaries(self) -> list[int]:
        return [0, *self._file.boundaries[1:-1].tolist(), self.shape[0]]

    def read(self, start: int, stop: int) -> np.ndarray:
        blocks = BadRowLog().good_rows(self._file.blocks((self._role,), start, stop), str(self._file.source), "row")
        arrays = [getattr(block, self._role) for block in blocks]
        if not arrays:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return stack(arrays)
