"""A Parquet file, read in place a few row groups at a time."""

import os
import uuid
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamhash.arrays.readers import Reader
from streamhash.arrays.runs import offsets_of
from streamhash.formats.arrow import is_list, to_matrix
from streamhash.formats.bad_rows import BadRowLog, CheckedBlock, find_problems, split_off
from streamhash.formats.column_roles import choose_columns
from streamhash.formats.contents import Contents
from streamhash.formats.parquet_files import opened, paused
from streamhash.formats.request import Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import Table, TableBlock
from streamhash.runtime.budget import current_budget


def _value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if is_list(kind) or pa.types.is_dictionary(kind) else kind


def _list_width(file: pq.ParquetFile, name: str) -> int:
    """The usual length among the first lists."""
    for batch in file.iter_batches(101, columns=[name]):
        if len(lengths := pc.list_value_length(batch[0]).drop_null()):
            return pc.mode(lengths)[0]["mode"].as_py()
    return 0


class ParquetSource:
    def __init__(self, source: Source, request: Request) -> None:
        self.source, self._text_ids, self._token = source, request.wants_text_ids, uuid.uuid4().hex
        with opened(source) as file:
            schema, metadata = file.schema_arrow, file.metadata
            self.edges = offsets_of([metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)])
            self._widths = {field.name: _list_width(file, field.name) for field in schema if is_list(field.type)}
        index = [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)]
        self.layout = choose_columns(schema.names, request, str(source), self._widths, index)
        self.dtypes = {role: self._dtype(schema, role) for role in self.layout._fields if getattr(self.layout, role)}

    def _dtype(self, schema: pa.Schema, role: str) -> np.dtype:
        kinds = {name: _value_type(schema.field(name).type) for name in getattr(self.layout, role)}
        for name, kind in kinds.items():
            if role in ("ids", "bag"):
                if name in self._widths or not (pa.types.is_integer(kind) or "string" in str(kind)):
                    raise ValueError(f"{self.source} column {name!r} holds {kind}. Save {role} as integers or as text.")
                return np.dtype(
                    np.int64 if pa.types.is_integer(kind) and role == "ids" and not self._text_ids else object
                )
            if not (
                pa.types.is_integer(kind)
                or pa.types.is_floating(kind)
                or pa.types.is_boolean(kind)
                or pa.types.is_decimal(kind)
            ):
                raise ValueError(
                    f"{self.source} column {name!r} holds {kind}, not numbers. "
                    "Name the columns to use with features=, labels= and ids=."
                )
        small = all(kind == pa.float32() or kind.bit_width <= 16 for kind in kinds.values())
        return np.dtype(np.float32 if small else np.float64)

    def width(self, role: str) -> int:
        return sum(self._widths.get(name, 1) for name in getattr(self.layout, role))

    def names(self, role: str) -> list[str] | None:
        """The items of a lone list column have none."""
        columns = getattr(self.layout, role)
        if not columns or (len(columns) == 1 and columns[0] in self._widths):
            return None
        lists = self._widths
        return [
            one
            for name in columns
            for one in ([f"{name}[{item}]" for item in range(lists[name])] if name in lists else [name])
        ]

    def _batches(self, roles: tuple[str, ...], first_group: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        columns = list(dict.fromkeys(name for role in roles for name in getattr(self.layout, role)))
        size = max(1, current_budget().block // (8 * max(1, sum(map(self.width, roles)))))
        row = int(self.edges[first_group])
        with opened(self.source) as file:
            for group in range(first_group, len(self.edges) - 1):
                for batch in file.iter_batches(size, [group], columns):
                    yield row, batch
                    row += len(batch)

    def pieces(self, roles: tuple[str, ...], start: int, stop: int, bad_rows: BadRowLog) -> Iterator[TableBlock]:
        return bad_rows.good_rows(self._checked(roles, start, stop), str(self.source), "row")

    def _checked(self, roles: tuple[str, ...], start: int, stop: int) -> Iterator[CheckedBlock]:
        if start >= stop:
            return
        group = int(np.searchsorted(self.edges, start, "right")) - 1
        key = (self._token, os.getpid(), roles)
        resumed, batches = paused.take(key, int(self.edges[group]), start) or ([], self._batches(roles, group))
        for row, batch in chain(resumed, batches):
            low, high = max(start, row), min(stop, row + len(batch))
            if low < high:
                yield self._piece(pa.Table.from_batches([batch.slice(low - row, high - low)]), roles, low)
            if high == stop:
                if stop not in self.edges:
                    paused.put(key, row, batch, batches)
                return

    def _piece(self, table: pa.Table, roles: tuple[str, ...], first: int) -> CheckedBlock:
        bad = {}
        for name in table.column_names:
            if name in self._widths:
                lengths = pc.list_value_length(table[name]).fill_null(0).to_numpy()
                for row in np.flatnonzero(lengths != self._widths[name]).tolist():
                    bad[row] = f", column {name!r}: the list has {lengths[row]} values, not {self._widths[name]}."
            elif table[name].null_count:
                bad |= dict.fromkeys(
                    np.flatnonzero(table[name].is_null()).tolist(), f", column {name!r}: the value is null."
                )
        rows = np.delete(np.arange(len(table)), list(bad))
        table = table.take(rows) if bad else table
        arrays = {role: self._array(table, role) for role in roles if role in self.dtypes}
        piece = TableBlock(**{"features": np.empty((len(table), 0))} | arrays)
        wrong = find_problems(piece, self.names("features"), self.names("labels"), distributions=not self.layout.bag)
        good, problems = split_off(piece, wrong, first + rows)
        return CheckedBlock(good, problems | {first + row: problem for row, problem in bad.items()})

    def _array(self, table: pa.Table, role: str) -> np.ndarray:
        columns, dtype = table.select(getattr(self.layout, role)), self.dtypes[role]
        if role in ("features", "labels"):
            return to_matrix(columns, dtype).reshape(len(table), self.width(role))
        try:
            return columns[0].cast(pa.large_string() if dtype.kind == "O" else pa.int64()).to_numpy()
        except pa.ArrowInvalid as error:
            raise ValueError(f"{self.source} has ids beyond int64 ({error}). Pass text_ids=True.") from None

    def table(self, bad_rows: BadRowLog) -> Table:
        pieces = self.pieces(tuple(self.dtypes), 0, int(self.edges[-1]), bad_rows)
        names = self.names("features"), self.names("labels")
        return Table(str(self.source), *names, bool(self.layout.bag), pieces, self.layout.id_name)

    def in_place(self) -> Contents:
        return Contents(**{role: _ColumnReader(self, role) for role in self.dtypes})


class _ColumnReader(Reader):
    in_memory = False

    def __init__(self, file: ParquetSource, role: str) -> None:
        self._file, self._role, self.dtype = file, role, file.dtypes[role]
        self.shape = (int(file.edges[-1]), *([] if role == "ids" else [file.width(role)]))
        self.names, self.chunk_rows = file.names(role), int(np.diff(file.edges).max(initial=1))

    def boundaries(self) -> list[int]:
        return [0, *self._file.edges[1:-1].tolist(), self.shape[0]]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = [getattr(piece, self._role) for piece in self._file.pieces((self._role,), start, stop, BadRowLog())]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *parts])
