"""What a data source holds, as readers, and how the contents of several sources are joined."""

from collections.abc import Sequence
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

    @property
    def label_names(self) -> list[str] | None:
        return self.labels.names if self.labels else None

    def expected(self) -> Expected:
        """Return the columns that later files must match."""
        text_ids = self.ids is not None and self.ids.dtype == object
        id_name = self.ids.name if self.ids else None
        return Expected(self.features.shape[1], self.features.names, self.label_names, text_ids, id_name)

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
        features: Reader
        if isinstance(self.features, BagReader):
            features = BagReader(in_order(self.features.inner, feature_names, where), self.features.offsets)
        else:
            features = in_order(self.features, feature_names, where)
        labels = in_order(self.labels, label_names, where) if self.labels else None
        return Contents(features, labels, self.ids)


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


def join_contents(contents: Sequence[Contents]) -> Contents:
    """Return the rows of several sources with one outline, one source after another."""
    features, labels, ids = zip(*contents, strict=True)
    joined: Reader
    if isinstance(features[0], BagReader):
        sizes = np.concatenate([np.diff(bags.offsets) for bags in features])
        joined = BagReader(concatenated([bags.inner for bags in features]), offsets_of(sizes))
    else:
        joined = concatenated(features)
    return Contents(joined, concatenated(labels) if labels[0] else None, concatenated(ids) if ids[0] else None)
