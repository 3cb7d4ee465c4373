"""What a data source holds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from streamhash.chunks.lazy import to_dask
from streamhash.chunks.readers import Reader


@dataclass(frozen=True)
class Dataset:
    """Lazy Dask arrays with one row for each example. What the source does not have is None."""

    features: Any
    labels: Any = None
    ids: Any = None
    feature_names: list[str] | None = None
    label_names: list[str] | None = None


class Contents(NamedTuple):
    """The same, as readers."""

    features: Reader
    labels: Reader | None = None
    ids: Reader | None = None

    def to_dataset(self) -> Dataset:
        features, labels, ids = (reader and to_dask(reader) for reader in self)
        return Dataset(features, labels, ids, self.features.names, self.labels.names if self.labels else None)
