"""Parse tables that cannot be read in place into a scratch file that can."""

import logging
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.arrays.types import Block
from streamhash.arrays.values import as_dense
from streamhash.arrays.views import Reordered
from streamhash.formats.contents import Contents, outline, require_outline
from streamhash.formats.ids import is_integer_id
from streamhash.formats.tables import Table, TableBlock
from streamhash.runtime.scratch import ScratchFile, ScratchReader

logger = logging.getLogger(__name__)


class Spool:
    """The one scratch file for the tables of a data set. It lasts as long as something can read it."""

    @cached_property
    def _file(self) -> ScratchFile:
        return ScratchFile()

    def _extended(self, reader: ScratchReader | None, block: Block) -> ScratchReader:
        """Start a reader with a block, or append the block in the form that the first had."""
        if reader is None:
            return ScratchReader(self._file, block)
        if reader.sparse:
            from scipy import sparse

            block = sparse.csr_array(block)
        else:
            block = as_dense(block)
        reader.append(block.astype(reader.dtype, casting="safe", copy=False))
        return reader

    def rows(self, table: Table) -> Contents:
        """Parse a table of single rows."""
        features = labels = ids = None
        for block in table.blocks:
            features = self._extended(features, block.features)
            if block.labels is not None:
                labels = self._extended(labels, block.labels)
            if block.ids is not None:
                ids = self._extended(ids, block.ids)
        if features is None:
            raise ValueError(f"{table.where} has no rows.")
        logger.debug("Parsed %d rows of %s into a scratch file", features.shape[0], table.where)
        return _named(Contents(features, labels, ids), [table])

    def bags(self, tables: Sequence[Table], text_ids: bool) -> Contents:
        """Parse tables of instances. Bags come in the order of their first rows, and the others may be anywhere."""
        parsed, grouping = None, _Grouping()
        for table in tables:
            for block in table.blocks:
                grouping.add(block, table.where)
                parsed = self._extended(parsed, block.features.astype(np.float64, copy=False))
        if parsed is None or not grouping.ids:
            raise ValueError(f"{tables[0].where} has no rows.")
        instances: Reader = parsed
        members = np.concatenate(grouping.members)
        if (np.diff(members) < 0).any():
            logger.info("The rows of some bags in %s lie apart, and are gathered on each read", tables[0].where)
            instances = Reordered(parsed, ScratchReader(self._file, np.argsort(members, kind="stable")))
        bags = BagReader(instances, offsets_of(np.bincount(members)))
        contents = _named(Contents(bags, grouping.label_reader(), grouping.id_reader(text_ids)), tables)
        instances.names = bags.names
        return contents


def _named(contents: Contents, tables: Sequence[Table]) -> Contents:
    """Name the columns of each role as the first table that has names for them does."""
    for table in tables:
        id_names = [table.id_name] if table.id_name else None
        for reader, names in zip(contents, (table.feature_names, table.label_names, id_names), strict=True):
            if reader and not reader.names:
                reader.names = names
    return contents


class _Grouping:
    """Numbers the bags as they first appear, and keeps the labels and the id of each.

    Attributes
    ----------
    ids
        The id of each bag, as text.
    members
        For each block, the number of each row's bag.
    """

    def __init__(self) -> None:
        self.ids: list[str] = []
        self.members: list[np.ndarray] = []
        self._numbers: dict[str, int] = {}
        self._labels: list[bytes] = []
        self._first: tuple[list[str], str] | None = None  # the outline of the first table, and its place

    def add(self, block: TableBlock, where: str) -> None:
        """Find the bag of each row of a block."""
        assert block.bag is not None
        found = outline(True, block.features, block.labels, None)
        self._first = self._first or (found, where)
        require_outline(found, where, *self._first)
        ids = block.bag if block.ids is None else block.ids
        labels = np.zeros((len(ids), 0), bool) if block.labels is None else block.labels == 1
        members = np.empty(len(ids), np.int32)
        for row, (bag, present) in enumerate(zip(block.bag.tolist(), map(bytes, labels.view(np.uint8)), strict=True)):
            members[row] = number = self._numbers.setdefault(bag, len(self._numbers))
            if number == len(self.ids):
                self.ids.append(str(ids[row]))
                self._labels.append(present)
            elif self._labels[number] != present:
                raise ValueError(
                    f"The rows of bag {bag!r} in {where} have different labels. Each must repeat its bag's."
                )
        self.members.append(members)

    def label_reader(self) -> Reader | None:
        """Return the bags' labels as 0/1, if they have any."""
        present = np.frombuffer(b"".join(self._labels), np.int8).reshape(len(self.ids), -1)
        return ArrayReader(present) if present.size else None

    def id_reader(self, as_text: bool) -> Reader:
        """Return the bags' ids, which are integers only if all of them are."""
        if as_text or not all(map(is_integer_id, self.ids)):
            return ArrayReader(np.array(self.ids, object))
        return ArrayReader(np.array(list(map(int, self.ids)), np.int64))
