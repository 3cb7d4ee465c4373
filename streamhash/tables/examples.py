"""Rows with their schema: as readers, as a batch in memory, and as a stream of batches."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from streamhash.arrays.bags import BagReader, as_instances, join_readers
from streamhash.arrays.blocks import ArrayLike, Block, as_dense, as_features, as_weights
from streamhash.arrays.ids import ID_CHECKS, id_reader
from streamhash.arrays.inputs import as_matrix, lineage_of, weight_reader
from streamhash.arrays.labels import LABEL_CHECKS, SPARSE_CHECKS, as_float_sets, dense_if_few, extended, moved_labels
from streamhash.arrays.readers import ArrayReader, Reader, select_columns, with_gaps_filled
from streamhash.runtime.blocks import Column, cut
from streamhash.schema import NO_COLUMNS, SETS, Class, Features, Field, Labels, Order, Origin, Schema, folded, order_of

ROLES = ("features", "labels", "ids", "weights", "groups")  # each is a field of `Schema`, `Examples` and `Batch`


class EmptyFileError(ValueError):
    """A file has nothing in it. Among other files, it is passed over."""


class Batch(NamedTuple):
    """Consecutive rows in memory. Where there are no features, those have no columns."""

    features: Block
    labels: Block = None
    ids: np.ndarray | None = None
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    # In a table of instances, the bag of each row, which repeats that bag's labels and id.
    bag: np.ndarray | None = None
    # In a raw table, the `RawCells` of the text, the categories and the classes. `features` has just the numbers.
    cells: Block = None
    votes: Block = None  # In a data set of votes, a bag of them for each row. See `data/vote_join.py`.

    @property
    def n_rows(self) -> int:
        return self.features.shape[0]

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return Batch._make(None if array is None else array[rows] for array in self)


class Stream(NamedTuple):
    """Rows that can be read once, a batch at a time."""

    schema: Schema
    where: str  # what messages call them
    batches: Iterator[Batch]
    of_instances: bool = False  # whether the rows are instances that have yet to be gathered into their bags

    def without_names(self) -> "Stream":
        """Return a raw table with its numbers and labels known by position, as when the file has no header."""
        features, labels = self.schema.features, self.schema.labels
        if labels and not labels.column:
            labels = replace(labels, names=None)
        features = features and replace(features, numbers=None)
        return self._replace(schema=replace(self.schema, features=features, labels=labels))

    def conform(self, schema: Schema) -> "Stream":
        """Return a raw table with the numbers and the labels of a schema, in its order.

        Its text and its categories were chosen by that schema, and are yet to be hashed.
        """
        found, features, labels = self.schema, self.schema.features, self.schema.labels
        if features == schema.features and labels is None:
            is_spelled_alike = not features or not schema.features or features.spelling == schema.features.spelling
            return self if is_spelled_alike else self._replace(schema=replace(found, features=schema.features))
        of_numbers, of_labels = _numbers_alone(schema).match(_numbers_alone(found), self.where)
        if features and schema.features and (of_numbers or not schema.features.are_plain):
            features = schema.features
        if labels and of_labels:
            labels = replace(labels, count=len(of_labels), names=tuple(schema.label_names or ()))
        picked = [(role, order) for role, order in (("features", of_numbers), ("labels", of_labels)) if order]
        batches = (one._replace(**{role: getattr(one, role)[:, own] for role, own in picked}) for one in self.batches)
        return self._replace(schema=replace(found, features=features, labels=labels), batches=batches)


def _numbers_alone(schema: Schema) -> Schema:
    return replace(schema, features=schema.features and Features(schema.features.n_numbers, schema.features.numbers))


def no_features(n_rows: int) -> Reader:
    """Return what stands for the features of rows that have none."""
    return ArrayReader(np.empty((n_rows, 0)))


@dataclass(frozen=True)
class Examples:
    """A schema, a reader for each of its roles, and where the rows came from.

    The readers get the names that the schema has. If the rows are bags, `features` is a `BagReader`. If the schema
    has no features, that reader has no columns.
    """

    schema: Schema
    features: Reader
    labels: Reader | None = None
    ids: Reader | None = None
    weights: Reader | None = None
    groups: Reader | None = None
    votes: Reader | None = field(default=None, kw_only=True)
    origin: Origin = field(default_factory=Origin, kw_only=True)

    def __post_init__(self) -> None:
        schema = self.schema
        names = {"features": schema.features.names if schema.features else None, "labels": schema.label_names}
        for role in ("ids", "weights", "groups"):
            column = getattr(schema, role)
            names[role] = [column.name] if column and column.name else None
        for role, reader in self.readers().items():
            object.__setattr__(self, role, _named(reader, names.get(role)))

    @classmethod
    def from_arrays(cls, X: ArrayLike, y: ArrayLike = None, ids: ArrayLike = None, weights: ArrayLike = None) -> Self:
        """Take single rows as a user passes them. Our own lazy arrays bring their schema and their origin along."""
        reader, lineage = as_matrix(X, "features"), lineage_of(X)
        origin = Origin(lineage.origin.files) if reader.on_dask else lineage.origin
        return cls(Schema(features_in(reader, lineage.schema)), reader, origin=origin).with_arrays(y, ids, weights)

    def with_arrays(self, y: ArrayLike = None, ids: ArrayLike = None, weights: ArrayLike = None) -> Self:
        """Give the rows the labels, the ids and the weights that a user passes."""
        schema, readers = self.schema, self.readers()
        if y is not None:
            readers["labels"] = as_matrix(y, "labels")
            schema = replace(schema, labels=labels_in(readers["labels"], lineage_of(y).schema))
        if weights is not None:
            readers["weights"] = weight_reader(weights)
            schema = replace(schema, weights=Field(readers["weights"].name))
        if ids is not None:
            readers["ids"], kind = id_reader(ids)
            schema = replace(schema, ids=Field(readers["ids"].name, kind))
        is_untouched = all(
            lineage_of(array).origin.position == self.origin.position and not readers[role].on_dask
            for role, array in (("labels", y), ("ids", ids), ("weights", weights))
            if array is not None
        )
        return type(self)(schema, **readers, origin=self.origin if is_untouched else Origin(self.origin.files))

    @classmethod
    def concat(cls, parts: Sequence["Examples"]) -> "Examples":
        """Return the rows of one or more parts whose columns are alike, one part after another."""
        if len(parts) == 1:
            return parts[0]
        readers = {role: join_readers([getattr(part, role) for part in parts]) for role in parts[0].readers()}
        schema = reduce(Schema.with_names_of, (part.schema for part in parts))
        return cls(schema, **readers, origin=Origin(tuple(key for part in parts for key in part.origin.files)))

    @property
    def n_rows(self) -> int:
        """The number of rows or bags. It is NaN for a Dask array that has not been counted."""
        return self.features.shape[0]

    def readers(self) -> dict[str, Reader]:
        """Return the reader of each role that the rows have, the features first."""
        return {role: reader for role in (*ROLES, "votes") if (reader := getattr(self, role))}

    def only(self, roles: Collection[str]) -> "Examples":
        """Drop the other roles. Without their features, bags are single rows."""
        dropped: dict[str, Any] = {role: None for role in ROLES if role not in roles}
        schema = replace(self.schema, **dropped)
        if "features" in dropped:
            schema, dropped["features"] = replace(schema, bag=None), no_features(self.ids.shape[0] if self.ids else 0)
        return replace(self, schema=schema, **dropped)

    def select(self, features: Sequence[str] | None, labels: Sequence[str] | None, where: str) -> "Examples":
        """Return the features and the labels of these names. For None, or where they have no names, all stay."""
        numbers = order_of(self.features.names, features, where)
        return self._picked(numbers, order_of(self.schema.label_names, labels, where))

    def conform(self, schema: Schema, where: str, owner: str | None = None) -> "Examples":
        """Return the rows with the columns of a schema, in its order and filled as it says. See `Schema.match`.

        Their new classes or tags come after those of the schema.
        """
        examples = self.with_labels_after(schema.labels, where)
        if examples is not self:
            schema = replace(schema, labels=examples.schema.labels)
        examples = examples._picked(*schema.match(examples.schema, where, owner))
        if schema.features and self.schema.features and not schema.features.are_plain:
            examples = examples.made_as(schema.features)
        return examples.with_kind(schema.labels.kind, schema.labels.classes) if schema.labels else examples

    def with_labels_after(self, known: Labels | None, where: str) -> "Examples":
        """Put classes or tags in the order of known ones that can grow, and the new ones last. Other labels stay."""
        own = self.schema.labels
        if not (known and known.can_grow and own and (own.column or own.classes) and self.labels):
            return self
        if len(self.labels.shape) == 1 or (own.names == known.names and own.count == known.count):
            return self
        places = {folded(name): place for place, name in enumerate(known.names or ())}
        places |= {name: place for place, name in enumerate(known.names or ())}
        new = [name for name in own.names or () if name not in places and folded(name) not in places]
        labels, places = extended(known, new, where), places | {name: known.count + n for n, name in enumerate(new)}
        numbers = np.array([places.get(name, places.get(folded(name))) for name in own.names or ()], np.int64)
        moved = moved_labels(self.labels, numbers, labels.count)
        return replace(self, schema=replace(self.schema, labels=labels), labels=moved)

    def with_schema(self, **parts: Any) -> "Examples":
        return replace(self, schema=replace(self.schema, **parts))

    def made_as(self, features: Features) -> "Examples":
        """Return the rows with features that differ from their own only in spelling, or in having gaps filled."""
        assert self.schema.features
        needs_filling = features.fills and self.schema.features.are_plain
        reader = _of_instances(self.features, with_gaps_filled) if needs_filling else self.features
        return replace(self, schema=replace(self.schema, features=features), features=reader)

    def with_gaps(self, allowed: bool) -> "Examples":
        return self.with_schema(features=self.schema.features and replace(self.schema.features, allows_gaps=allowed))

    def with_kind(self, kind: str | None, classes: tuple[Class, ...] | None = None) -> "Examples":
        """Settle what kind the labels are of, if there are any."""
        return self.with_schema(labels=self.schema.labels and replace(self.schema.labels, kind=kind, classes=classes))

    def _picked(self, numbers: Order, of_labels: Order) -> "Examples":
        """Return the rows with some of their numbers and labels. The marks of those numbers, and all hashes, stay."""
        schema, features, labels = self.schema, self.features, self.labels
        if numbers:
            own = schema.features
            assert own and own.numbers  # noqa: PT018
            picked = replace(own, n_numbers=len(numbers), numbers=tuple(own.numbers[number] for number in numbers))
            columns = [*numbers, *(own.n_numbers + number for number in numbers if own.fills)]
            columns += range(own.width - picked.width + len(columns), own.width)
            features = _of_instances(features, lambda rows: select_columns(rows, columns))
            schema = replace(schema, features=picked)
        if of_labels:
            assert schema.labels and labels  # noqa: PT018
            labels = select_columns(labels, of_labels)
            schema = replace(schema, labels=replace(schema.labels, count=labels.shape[1], names=_names(labels)))
        return replace(self, schema=schema, features=features, labels=labels)

    def columns(self, sparse_labels: bool = False) -> dict[str, Column]:
        """Return for a pass the checked columns "features", "labels", "weights" and "ids", where present.

        The kind of the labels must have been settled.
        """
        schema = self.schema
        columns = {"features": Column(self.features, as_instances if schema.bag else as_features)}
        if self.labels:
            kind = str(schema.labels and schema.labels.kind)
            check = as_float_sets if schema.bag and kind == SETS else LABEL_CHECKS[kind]
            sparse = Column(self.labels, SPARSE_CHECKS[kind]) if sparse_labels else None
            columns["labels"] = sparse or Column.dense(self.labels, check)
        if self.weights:
            columns["weights"] = Column(self.weights, as_weights)
        if self.ids:
            columns["ids"] = Column(self.ids, ID_CHECKS[schema.id_kind])
        return columns

    def batches(self, only: np.ndarray | None = None) -> Iterator[tuple[range, Batch]]:
        """Read the rows a batch at a time, each with the range that it spans. Bags come whole.

        Given `only` some rising row numbers, the other rows are left out of the batches.
        """
        for start, stop in pairwise(cut([Column(reader, as_features) for reader in self.readers().values()])):
            if only is not None:
                wanted = only[only.searchsorted(start) : only.searchsorted(stop)]
                if not len(wanted):
                    continue
                start, stop = int(wanted[0]), int(wanted[-1]) + 1
            blocks = {role: reader.read(start, stop) for role, reader in self.readers().items()}
            if self.labels:
                blocks["labels"] = dense_if_few(blocks["labels"])
            if self.weights:
                blocks["weights"] = as_dense(blocks["weights"]).astype(np.float64)
            yield range(start, stop), Batch(**blocks) if only is None else Batch(**blocks).take(wanted - start)


def features_in(reader: Reader, carried: Schema = NO_COLUMNS) -> Features:
    """Describe the columns of a reader, which are plain numbers unless the schema of its lazy array says otherwise."""
    if carried.features and not carried.features.are_plain:
        return carried.features
    return replace(carried.features or Features(0), n_numbers=reader.shape[1], numbers=_names(reader))


def labels_in(reader: Reader, carried: Schema = NO_COLUMNS) -> Labels:
    """Describe the labels of a reader. The schema of its lazy array knows whether a column named them."""
    known = carried.labels if carried.labels and carried.labels.column else Labels(0)
    return replace(known, count=reader.shape[-1], names=_names(reader), raters=carried.raters)


def with_text_classes(labels: Labels | None) -> Labels | None:
    """Note that a column of classes is declared as text, so that a fit does not take "1" for a number."""
    return labels and replace(labels, classes=labels.names)


def _names(reader: Reader) -> tuple[str, ...] | None:
    return tuple(reader.names) if reader.names else None


def _named(reader: Reader, names: list[str] | None) -> Reader:
    """Others may hold the reader, so new names go on a copy."""
    if isinstance(reader, BagReader):
        is_named = reader.names == names == reader.inner.names
        return reader if is_named else BagReader(_named(reader.inner, names), reader.offsets)
    if reader.names != names:
        reader = copy.copy(reader)
        reader.names = names
    return reader


def _of_instances(features: Reader, view: Callable[[Reader], Reader]) -> Reader:
    """Put a view over single rows, or over the instances of bags."""
    return BagReader(view(features.inner), features.offsets) if isinstance(features, BagReader) else view(features)
