"""Tables that cannot be read in place, parsed once into temporary files that can."""

import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.disk import map_by_path
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import ArrayReader, Reader, View
from streamhash.arrays.types import is_sparse
from streamhash.arrays.views import CSRReader
from streamhash.formats.contents import Contents
from streamhash.formats.ids import is_integer_id
from streamhash.formats.tables import Table, TableBlock


def _remove(path: str, process: int) -> None:
    if process == os.getpid():  # not a fork
        with suppress(FileNotFoundError):
            os.unlink(path)


class _Spool:
    """Rows appended to a file, which lasts as long as something can read it."""

    def __init__(self) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="streamhash-")
        os.close(descriptor)
        weakref.finalize(self, _remove, self._path, os.getpid())
        self.size, self._like = 0, np.empty(0)

    def append(self, rows: np.ndarray) -> None:
        with open(self._path, "ab") as file:
            file.write(np.ascontiguousarray(rows).data)
        self.size, self._like = self.size + len(rows), rows[:0].copy()

    def reader(self) -> Reader:
        if not self.size or not np.prod(self._like.shape[1:]):
            return ArrayReader(np.empty((self.size, *self._like.shape[1:]), self._like.dtype))
        reader = map_by_path(np.memmap(self._path, self._like.dtype, "r", shape=(self.size, *self._like.shape[1:])))
        vars(reader)["spool"] = self
        return reader


class _TextReader(View):
    def __init__(self, text: Reader, ends: Reader) -> None:
        super().__init__(ends, (ends.shape[0] - 1,))
        self._text, self.dtype = text, np.dtype(object)

    def read(self, start: int, stop: int) -> np.ndarray:
        edges = self.inner.read(start, stop + 1)
        data = self._text.read(int(edges[0]), int(edges[-1])).tobytes()
        edges = (edges - edges[0]).tolist()
        return np.array([data[low:high].decode() for low, high in pairwise(edges)], object)


class _Column:
    """Spools dense rows, sparse rows or strings, whichever comes first."""

    def __init__(self) -> None:
        self._values, self._columns, self._ends = _Spool(), _Spool(), _Spool()
        self._ends.append(np.zeros(1, np.int64))
        self._first: Any = None

    def append(self, rows: Any) -> None:
        self._first = first = rows[:0].copy() if self._first is None else self._first
        if is_sparse(first):
            from scipy import sparse

            rows = sparse.csr_array(rows)
            self._ends.append(self._values.size + rows.indptr[1:].astype(np.int64))
            self._values.append(rows.data.astype(first.dtype))
            self._columns.append(rows.indices.astype(np.int32))
        elif first.dtype == object:
            encoded = [str(one).encode() for one in rows]
            self._ends.append(self._values.size + np.cumsum([len(one) for one in encoded], dtype=np.int64))
            self._values.append(np.frombuffer(b"".join(encoded), np.uint8))
        else:
            self._values.append(rows)

    def reader(self) -> Any:
        if is_sparse(self._first):
            shape = (self._ends.size - 1, self._first.shape[1])
            return CSRReader(self._values.reader(), self._columns.reader(), self._ends.reader(), shape)
        if self._first is not None and self._first.dtype == object:
            return _TextReader(self._values.reader(), self._ends.reader())
        return None if self._first is None else self._values.reader()


def _named(contents: Contents, table: Table) -> Contents:
    contents.features.names = table.feature_names
    if contents.labels:
        contents.labels.names = table.label_names
    if contents.ids and table.id_name:
        contents.ids.names = [table.id_name]
    return contents


def spool_rows(table: Table) -> Contents:
    columns = [_Column() for _ in Contents._fields]
    for block in table.blocks:
        for column, rows in zip(columns, block, strict=False):
            if rows is not None:
                column.append(rows)
    contents = Contents._make(column.reader() for column in columns)
    if contents.features is None:
        raise ValueError(f"{table.where} has no rows.")
    return _named(contents, table)


class _Regrouped(View):
    """The rows of a spooled reader in another order."""

    def __init__(self, reader: Reader, order: Reader) -> None:
        super().__init__(reader, reader.shape)
        self._order = order

    def read(self, start: int, stop: int) -> Any:
        rows = self._order.read(start, stop)
        return self.inner.read(0, self.shape[0])[rows] if len(rows) else self.inner.read(0, 0)


class _Grouping:
    """Numbers bags as they first appear, and keeps each one's labels and id."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.ids: list[Any] = []
        self.members: list[np.ndarray] = []
        self._labels: list[bytes] = []

    def add(self, block: TableBlock, where: str) -> None:
        assert block.bag is not None
        ids = block.bag if block.ids is None else block.ids
        labels = np.zeros((len(ids), 0), bool) if block.labels is None else block.labels == 1
        members = np.empty(len(ids), np.int32)
        for row, (key, present) in enumerate(zip(block.bag.tolist(), map(bytes, labels.view(np.uint8)), strict=True)):
            members[row] = number = self.numbers.setdefault(key, len(self.numbers))
            if number == len(self.ids):
                self.ids.append(str(ids[row]))
                self._labels.append(present)
            elif self._labels[number] != present:
                raise ValueError(
                    f"The rows of bag {key!r} in {where} have different labels. Each must repeat its bag's."
                )
        self.members.append(members)

    def labels(self) -> Reader | None:
        present = np.frombuffer(b"".join(self._labels), np.int8).reshape(len(self.ids), -1)
        return ArrayReader(present) if present.size else None


def spool_bags(tables: Sequence[Table], text_ids: bool) -> Contents:
    """Bags in the order of their first rows. Their other rows may be anywhere in the tables."""
    column, grouping = _Column(), _Grouping()
    for table in tables:
        for block in table.blocks:
            column.append(block.features.astype(np.float64))
            grouping.add(block, table.where)
    if not grouping.ids:
        raise ValueError(f"{tables[0].where} has no rows.")
    members, instances = np.concatenate(grouping.members), column.reader()
    if (np.diff(members) < 0).any():
        order = _Spool()
        order.append(np.argsort(members, kind="stable"))
        instances = _Regrouped(instances, order.reader())
    instances.names = tables[0].feature_names
    integers = not text_ids and all(map(is_integer_id, grouping.ids))
    ids = np.array(list(map(int, grouping.ids)), np.int64) if integers else np.array(grouping.ids, object)
    bags = BagReader(instances, offsets_of(np.bincount(members)))
    return _named(Contents(bags, grouping.labels(), ArrayReader(ids)), tables[0])
