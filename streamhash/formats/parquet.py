"""A Parquet file, read in place a few row groups at a time."""

import os
import uuid
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import Reader
from streamhash.arrays.values import stack
from streamhash.formats.arrow import is_vector, item_type, to_matrix, vector_lengths
from streamhash.formats.bad_rows import BadRowLog, CheckedBlock, Problems, find_problems, split_off
from streamhash.formats.column_roles import choose_columns
from streamhash.formats.contents import Contents
from streamhash.formats.damage import parsing
from streamhash.formats.ids import integers_from
from streamhash.formats.limits import MAX_ARRAY_COLUMNS, MAX_ROWS
from streamhash.formats.parquet_files import opened, paused
from streamhash.formats.request import ROLES, Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import Table, TableBlock
from streamhash.runtime.budget import current_budget
from streamhash.settings import option

_KIND = "Parquet"
_SAMPLED_VECTORS = 101  # an odd number, so that two lengths cannot tie


def _usual_length(file: pq.ParquetFile, field: pa.Field) -> int:
    """Return the commonest length among the first vectors of a column."""
    if pa.types.is_fixed_size_list(field.type):
        return field.type.list_size
    for batch in file.iter_batches(_SAMPLED_VECTORS, columns=[field.name]):
        if len(lengths := vector_lengths(batch[0]).drop_null()):
            return pc.mode(lengths)[0]["mode"].as_py()
    return 0


def _is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(test(kind) for test in tests)


def _is_whole_number(kind: pa.DataType) -> bool:
    """Floats count, as pandas makes them of integers that once had a gap. Their values are checked when read."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale == 0)


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.uuid())


class ParquetSource:
    """The layout of one file, from which any range of its rows can be read.

    Attributes
    ----------
    layout
        The columns of each role.
    boundaries
        The rows at which the row groups meet, from 0 to the end.
    dtypes
        The dtype of each role that has columns.
    """

    def __init__(self, source: Source, request: Request) -> None:
        self.source = source
        self._token = uuid.uuid4().hex  # tells this file's paused reads from those of an earlier version
        with parsing(source.location, _KIND), opened(source) as file:
            schema, metadata = file.schema_arrow, file.metadata
            sizes = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
            if min(sizes, default=0) < 0 or sum(sizes) != metadata.num_rows or metadata.num_rows > MAX_ROWS:
                raise ValueError(f"it declares {metadata.num_rows} rows, and row groups that have {sum(sizes)}")
            self._widths = {field.name: _usual_length(file, field) for field in schema if is_vector(field.type)}
            index_columns = (schema.pandas_metadata or {}).get("index_columns", ())
            index = [name for name in index_columns if isinstance(name, str)]  # a RangeIndex is a dictionary
        self.boundaries = offsets_of(sizes)
        self.layout = choose_columns(schema.names, request, str(source), self._widths, index)
        self.dtypes: dict[str, np.dtype] = {}
        for role in filter(self._columns, ROLES):
            fields = [schema.field(name) for name in self._columns(role)]
            if role in ("ids", "bag"):
                self.dtypes[role] = self._key_dtype(fields[0], role, request.wants_text_ids or role == "bag")
            else:
                self.dtypes[role] = self._number_dtype(fields)

    @property
    def n_rows(self) -> int:
        return int(self.boundaries[-1])

    def _columns(self, role: str) -> list[str]:
        return getattr(self.layout, role)

    def _key_dtype(self, field: pa.Field, role: str, as_text: bool) -> np.dtype:
        kind = item_type(field.type)
        if is_vector(field.type) or not (_is_whole_number(kind) or _is_text(kind)):
            raise ValueError(
                f"{self.source} column {field.name!r} holds {field.type}. Save {role} as integers or text."
            )
        return np.dtype(object if as_text or _is_text(kind) else np.int64)

    def _number_dtype(self, fields: list[pa.Field]) -> np.dtype:
        """Return float32 if that holds every value exactly, and otherwise float64."""
        kinds = [item_type(field.type) for field in fields]
        for field, kind in zip(fields, kinds, strict=True):
            if not _is_number(kind):
                raise ValueError(
                    f"{self.source} column {field.name!r} holds {kind}, not numbers. Name the columns to use with "
                    f"{option('features')}, {option('labels')} and {option('ids')}."
                )
            if not 0 <= (width := self._widths.get(field.name, 1)) <= MAX_ARRAY_COLUMNS:
                raise ValueError(f"{self.source} column {field.name!r} declares vectors of {width:,} values.")
        is_small = all(kind == pa.float32() or kind.bit_width <= 16 for kind in kinds)
        return np.dtype(np.float32 if is_small else np.float64)

    def width(self, role: str) -> int:
        """Return how many values a role has in each row."""
        return sum(self._widths.get(name, 1) for name in self._columns(role))

    def names(self, role: str) -> list[str] | None:
        """Return a name for each of a role's values. The items of a lone column of vectors have none."""
        columns = self._columns(role)
        if not columns or (len(columns) == 1 and columns[0] in self._widths):
            return None
        names = []
        for name in columns:
            if name in self._widths:
                names += [f"{name}[{item}]" for item in range(self._widths[name])]
            else:
                names.append(name)
        return names

    def table(self, bad_rows: BadRowLog) -> Table:
        """Return the file as a stream of blocks."""
        blocks = self.blocks(tuple(self.dtypes), 0, self.n_rows, bad_rows)
        names = self.names("features"), self.names("labels")
        return Table(str(self.source), *names, bool(self.layout.bag), blocks, self.layout.id_name)

    def in_place(self) -> Contents:
        """Return the file as a reader for each role."""
        return Contents(**{role: _RoleReader(self, role) for role in self.dtypes})

    def blocks(self, roles: tuple[str, ...], start: int, stop: int, bad_rows: BadRowLog) -> Iterator[TableBlock]:
        """Yield the good rows from `start` to `stop`, with the columns of some roles."""
        checked = (self._to_block(table, roles, row) for row, table in self._read(roles, start, stop))
        return bad_rows.good_rows(checked, str(self.source), "row")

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
        columns = list(dict.fromkeys(name for role in roles for name in self._columns(role)))
        row_bytes = 8 * max(1, sum(map(self.width, roles)))
        block_rows = max(1, current_budget().block // row_bytes)
        row = int(self.boundaries[first_row_group])
        with parsing(self.source.location, _KIND), opened(self.source) as file:
            for row_group in range(first_row_group, len(self.boundaries) - 1):
                for batch in file.iter_batches(block_rows, [row_group], columns):
                    yield row, batch
                    row += len(batch)
                if row != self.boundaries[row_group + 1]:
                    raise ValueError(f"row group {row_group} does not have the rows that the file declared when opened")

    def _to_block(self, table: pa.Table, roles: tuple[str, ...], first_row: int) -> CheckedBlock:
        with parsing(self.source.location, _KIND):
            incomplete = self._incomplete_rows(table)
            rows = np.delete(np.arange(len(table)), list(incomplete))
            if incomplete:
                table = table.take(rows)
            arrays = {role: self._to_array(table, role, first_row + rows) for role in roles}
        arrays.setdefault("features", np.empty((len(table), 0)))
        block = TableBlock(**arrays)
        found = find_problems(block, self.names("features"), self.names("labels"), distributions=not self.layout.bag)
        good, problems = split_off(block, found, first_row + rows)
        return CheckedBlock(good, problems | {first_row + row: problem for row, problem in incomplete.items()})

    def _incomplete_rows(self, table: pa.Table) -> Problems:
        problems = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name in self._widths:
                lengths = vector_lengths(column.chunk(0)).fill_null(0).to_numpy()
                for row in np.flatnonzero(lengths != self._widths[name]).tolist():
                    problems[row] = f", column {name!r}: the list has {lengths[row]} values, not {self._widths[name]}."
            elif column.null_count:
                for row in np.flatnonzero(column.is_null()).tolist():
                    problems[row] = f", column {name!r}: the value is null."
        return problems

    def _to_array(self, table: pa.Table, role: str, rows: np.ndarray) -> np.ndarray:
        columns, dtype = table.select(self._columns(role)), self.dtypes[role]
        if role in ("features", "labels"):
            return to_matrix(columns, dtype).reshape(len(table), self.width(role))
        keys = columns[0]
        if keys.type == pa.uuid():
            return np.array(list(map(str, keys.to_pylist())), object)
        if pa.types.is_floating(item_type(keys.type)):
            where = f"{self.source} column {columns.column_names[0]!r}"
            keys = pa.chunked_array([integers_from(keys.to_numpy(), rows, where)])
        if dtype.kind == "O":
            return keys.cast(pa.large_string()).to_numpy()
        try:
            return keys.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"{self.source} has ids beyond int64 ({error}). Pass {option('text_ids', True)}."
            ) from None


class _RoleReader(Reader):
    """The columns of one role."""

    def __init__(self, file: ParquetSource, role: str) -> None:
        self._file, self._role = file, role
        self.shape = (file.n_rows,) if role == "ids" else (file.n_rows, file.width(role))
        self.dtype, self.names = file.dtypes[role], file.names(role)
        self.chunk_rows = int(np.diff(file.boundaries).max(initial=1))

    def boundaries(self) -> list[int]:
        return [0, *self._file.boundaries[1:-1].tolist(), self.shape[0]]

    def read(self, start: int, stop: int) -> np.ndarray:
        arrays = [getattr(block, self._role) for block in self._file.blocks((self._role,), start, stop, BadRowLog())]
        if not arrays:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return stack(arrays)
