"""What a data source holds, as readers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.inputs import in_order
from streamhash.arrays.readers import Reader
from streamhash.arrays.runs import offsets_of
from streamhash.arrays.views import concatenated
from streamhash.formats.request import Expected


class Contents(NamedTuple):
    """The same, as readers."""

    features: Reader
    labels: Reader | None = None
    ids: Reader | None = None

    def expected(self) -> Expected:
        text_ids = self.ids is not None and self.ids.dtype == object
        names = self.features.names, self.labels.names if self.labels else None
        return Expected(self.features.shape[1], *names, text_ids, self.ids.name if self.ids else None)

    def outline(self) -> list[str]:
        """What all parts of a data set must agree on."""
        return outline(isinstance(self.features, BagReader), self.features, self.labels, self.ids)

    def in_order(self, expected: Expected | None, where: str) -> "Contents":
        if expected is None:
            return self
        labels = self.labels and in_order(self.labels, expected.label_names, where)
        return Contents(_in_order(self.features, expected.feature_names, where), labels, self.ids)


def outline(bags: bool, features: Any, labels: Any, ids: Any) -> list[str]:
    return [
        "bags" if bags else "single rows",
        f"{features.shape[1]} features",
        f"{'no' if labels is None else labels.shape[1]} labels",
        "no ids" if ids is None else "text ids" if ids.dtype == object else "integer ids",
    ]


def require_outline(found: Sequence[str], where: str, expected: Sequence[str], other: str) -> None:
    for one, wanted in zip(found, expected, strict=True):
        if one != wanted:
            advice = " Pass text_ids=True to read all ids as text." * ({one, wanted} == {"text ids", "integer ids"})
            raise ValueError(f"{where} has {one}, but {other} has {wanted}.{advice}")


def _in_order(reader: Reader, wanted: list[str] | None, where: str) -> Reader:
    if isinstance(reader, BagReader):
        return BagReader(in_order(reader.array, wanted, where), reader.offsets)
    return in_order(reader, wanted, where)


def joined(parts: Sequence[Contents]) -> Contents:
    features, labels, ids = zip(*parts, strict=True)
    if isinstance(features[0], BagReader):
        sizes = np.concatenate([np.diff(bags.offsets) for bags in features])
        features = (BagReader(concatenated([bags.array for bags in features]), offsets_of(sizes)),)
    return Contents(concatenated(features), labels[0] and concatenated(labels), ids[0] and concatenated(ids))
