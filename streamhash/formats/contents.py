"""What a data source holds, as readers, and how the contents of several sources are joined."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.inputs import in_order
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import Reader
from streamhash.arrays.types import Block
from streamhash.arrays.views import concatenated
from streamhash.formats.request import Expected
from streamhash.settings import option


class Contents(NamedTuple):
    """A reader for each role, all with the same rows. If `features` is a `BagReader`, the rows are bags."""

    features: Reader
    labels: Reader | None = None
    ids: Reader | None = None
    weights: Reader | None = None

    @property
    def label_names(self) -> list[str] | None:
        return self.labels.names if self.labels else None

    def expected(self) -> Expected:
        """Return the columns that later files must match."""
        text_ids = self.ids is not None and self.ids.dtype == object
        treatment = self.features.treatment
        return Expected(
            treatment.n_numbers if treatment else self.features.shape[1],
            treatment.numbers if treatment else self.features.names,
            self.label_names,
            text_ids,
            self.ids.name if self.ids else None,
            treatment=treatment,
            class_name=self.labels.class_name if self.labels else None,
            weight_name=self.weights.name if self.weights else None,
            bag_name=self.features.bag_name,
        )

    def named(self, columns: Expected) -> "Contents":
        """Note on these readers, which must be new ones, what their columns are."""
        features, labels, ids, weights = self
        for reader in [features, features.inner] if isinstance(features, BagReader) else [features]:
            reader.names = None if columns.treatment else columns.feature_names
            reader.treatment, reader.bag_name = columns.treatment, columns.bag_name
        if labels:
            labels.names, labels.class_name = columns.label_names, columns.class_name
        if ids:
            ids.names = [columns.id_name] if columns.id_name else None
        if weights:
            weights.names = [columns.weight_name] if columns.weight_name else None
        return self

    def with_features(self, change: Callable[[Reader], Reader]) -> "Contents":
        """Return the same rows with another reader of their features, or of their bags' instances."""
        features = self.features
        if not isinstance(features, BagReader):
            return self._replace(features=change(features))
        bags = BagReader(change(features.inner), features.offsets)
        bags.file_keys, bags.bag_name = features.file_keys, features.bag_name
        return self._replace(features=bags)

    def outline(self) -> list[str]:
        """Return what all files of a data set must agree on."""
        return outline(isinstance(self.features, BagReader), self.features, self.labels, self.ids)

    def in_order(self, expected: Expected | None, where: str) -> "Contents":
        """Return the expected columns, in the expected order."""
        if expected is None:
            return self
        expected.check_new_columns(self.features.names, self.label_names, where)
        return self.select(expected.feature_names, expected.label_names, where)

    def select(self, feature_names: list[str] | None, label_names: list[str] | None, where: str) -> "Contents":
        """Return the named columns, or all of a role for None."""
        labels = in_order(self.labels, label_names, where) if self.labels else None
        return self.with_features(lambda features: in_order(features, feature_names, where))._replace(labels=labels)


def outline(bags: bool, features: Block, labels: Block | None, ids: Block | None) -> list[str]:
    """Describe readers or blocks in four phrases. Ingested data sets store them, so the wording is fixed."""
    if ids is None:
        id_kind = "no ids"
    elif ids.dtype == object:
        id_kind = "text ids"
    else:
        id_kind = "integer ids"
    return [
        "bags" if bags else "single rows",
        f"{features.shape[1]} features",
        "no labels" if labels is None else f"{labels.shape[1]} labels",
        id_kind,
    ]


def require_outline(found: Sequence[str], where: str, expected: Sequence[str], other: str) -> None:
    """Raise if the outline found in `where` differs from that of the `other` data."""
    for phrase, wanted in zip(found, expected, strict=True):
        if phrase != wanted:
            message = f"{where} has {phrase}, but {other} has {wanted}."
            if {phrase, wanted} == {"text ids", "integer ids"}:
                message += f" Pass {option('text_ids', True)} to read all ids as text."
            raise ValueError(message)


def require_weights_alike(found: bool, where: str, expected: bool, other: str) -> None:
    """Raise if only one of `where` and the `other` data has weights."""
    if expected and not found:
        raise ValueError(f"{where} has no weights, but {other} has. Name them with {option('weights')}.")
    if found and not expected:
        raise ValueError(f"{where} has weights, but {other} has none. Read it without {option('weights')}.")


def join_contents(contents: Sequence[Contents]) -> Contents:
    """Return the rows of several sources with one outline, one source after another."""
    features, *others = zip(*contents, strict=True)
    joined: Reader
    if isinstance(features[0], BagReader):
        sizes = np.concatenate([np.diff(bags.offsets) for bags in features])
        joined = BagReader(concatenated([bags.inner for bags in features]), offsets_of(sizes))
    else:
        joined = concatenated(features)
    columns = reduce(Expected.with_names_of, (one.expected() for one in contents))
    return Contents(joined, *(concatenated(readers) if readers[0] else None for readers in others)).named(columns)
