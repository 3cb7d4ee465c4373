"""Parse tables that cannot be read in place into a scratch file that can."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.blocks import Block, as_dense
from streamhash.arrays.ids import id_kind_of, is_integer_id
from streamhash.arrays.labels import as_sparse_sets, dense_if_few, sets_of
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import ArrayReader, Reader, Reordered
from streamhash.runtime.scratch import ScratchFile, ScratchReader
from streamhash.schema import Field, Schema
from streamhash.storage.snapshot import Snapshot
from streamhash.tables.examples import ROLES, Batch, EmptyFileError, Examples, Stream
from streamhash.tables.options import ReadState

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

    def rows(self, stream: Stream) -> Examples:
        """Parse a stream of single rows."""
        readers: dict[str, ScratchReader] = {}
        for batch in stream.batches:
            for role in ROLES:
                if (block := getattr(batch, role)) is not None:
                    readers[role] = self._extended(readers.get(role), block)
        if not readers:
            raise EmptyFileError(f"{stream.where} has no rows.")
        logger.debug("Parsed %d rows of %s into a scratch file", readers["features"].shape[0], stream.where)
        return Examples(stream.schema, readers["features"], *map(readers.get, ROLES[1:]))

    def bags(self, streams: Sequence[Stream], reading: ReadState) -> Examples:
        """Parse streams of instances. Bags come in the order of their first rows, and the others may be anywhere."""
        parsed, grouping, where = None, _Grouping(), streams[0].where
        schemas = [stream.schema.without_kinds() for stream in streams]
        for stream, schema in zip(streams, schemas, strict=True):
            schemas[0].require_alike(schema, stream.where, where)
            for batch in stream.batches:
                grouping.add(batch, stream.where)
                parsed = self._extended(parsed, batch.features.astype(np.float64, copy=False))
        if parsed is None or not grouping.ids:
            raise ValueError(f"{where} has no rows.")
        instances: Reader = parsed
        members = np.concatenate(grouping.members)
        if (np.diff(members) < 0).any():
            logger.info("The rows of some bags in %s lie apart, and are gathered on each read", where)
            instances = Reordered(parsed, ScratchReader(self._file, np.argsort(members, kind="stable")))
        schema, keys = reduce(Schema.with_names_of, schemas), {}
        for role, texts in {"ids": grouping.ids, "groups": grouping.groups}.items():
            if texts:
                keys[role] = _key_reader(texts, reading.wants_text(role))
                column = replace(getattr(schema, role) or Field(), kind=id_kind_of(keys[role].dtype))
                schema = replace(schema, ids=column) if role == "ids" else replace(schema, groups=column)
        bags = BagReader(instances, offsets_of(np.bincount(members)))
        numbers, sizes = np.frombuffer(b"".join(grouping.labels), np.int32), [len(one) // 4 for one in grouping.labels]
        sets = sets_of(numbers, np.array(sizes), schema.n_labels)
        labels = ArrayReader(dense_if_few(sets)) if schema.labels else None
        weights = ArrayReader(np.array(grouping.weights)) if grouping.weights else None
        return Examples(schema, bags, labels, keys["ids"], weights, keys.get("groups"))


def require_new_bags(bags: Examples, store: Snapshot, advice: str) -> None:
    """Refuse a table that has further rows of a stored bag. Only a table has a column that names the bags."""
    if bags.schema.bag and bags.schema.bag.name and bags.ids and bags.schema.id_kind == store.schema.id_kind:
        ids = bags.ids.read(0, bags.n_rows)
        if stored := ids[store.find(ids) >= 0][:1].tolist():
            raise ValueError(f"{store.files.location} already has the bag {stored[0]!r}. {advice}")


def _key_reader(texts: list[str], as_text: bool) -> Reader:
    """Return the ids or the groups of bags, which are integers only if all of them are."""
    if as_text or not all(map(is_integer_id, texts)):
        return ArrayReader(np.array(texts, object))
    return ArrayReader(np.array(list(map(int, texts)), np.int64))


class _Grouping:
    """Numbers the bags as they first appear, and keeps the labels, the id, the weight and the group of each."""

    def __init__(self) -> None:
        # Those of each bag's first row, as text.
        self.ids: list[str] = []
        self.groups: list[str] = []
        self.labels: list[bytes] = []  # for each bag, the numbers of its labels, as the bytes of int32
        self.weights: list[float] = []
        self.members: list[np.ndarray] = []  # for each batch, the number of each row's bag
        self._numbers: dict[str, int] = {}

    def add(self, batch: Batch, where: str) -> None:
        """Find the bag of each row of a batch."""
        assert batch.bag is not None
        ids = batch.bag if batch.ids is None else batch.ids
        labels = as_sparse_sets(np.zeros((len(ids), 0)) if batch.labels is None else batch.labels > 0)
        members, numbers, starts = np.empty(len(ids), np.int32), labels.indices.tobytes(), (4 * labels.indptr).tolist()
        for row, bag in enumerate(batch.bag.tolist()):
            present = numbers[starts[row] : starts[row + 1]]
            members[row] = number = self._numbers.setdefault(bag, len(self._numbers))
            if number == len(self.ids):
                self.ids.append(str(ids[row]))
                self.labels.append(present)
                if batch.groups is not None:
                    self.groups.append(str(batch.groups[row]))
                if batch.weights is not None:
                    self.weights.append(float(batch.weights[row]))
            elif self.labels[number] != present:
                raise _disagreement(bag, where, "labels")
            elif batch.weights is not None and self.weights[number] != float(batch.weights[row]):
                raise _disagreement(self.ids[number], where, "weights")
        self.members.append(members)


def _disagreement(bag: str, where: str, role: str) -> ValueError:
    return ValueError(f"The rows of bag {bag!r} in {where} have different {role}. Each must repeat its bag's.")
