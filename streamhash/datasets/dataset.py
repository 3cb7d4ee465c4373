"""What a data source holds."""

from dataclasses import dataclass
from typing import Any

from streamhash.arrays.bags import BagReader
from streamhash.datasets.bags import Bags
from streamhash.formats.contents import Contents
from streamhash.runtime.planner import to_dask


@dataclass(frozen=True)
class Dataset:
    """Lazy Dask arrays with one row for each example; `features` may be `Bags`. What is absent is None."""

    features: Any
    labels: Any = None
    ids: Any = None
    feature_names: list[str] | None = None
    label_names: list[str] | None = None


def to_dataset(contents: Contents) -> Dataset:
    features, labels, ids = contents
    lazy = Bags(to_dask(features.inner), features.offsets) if isinstance(features, BagReader) else to_dask(features)
    return Dataset(
        lazy, labels and to_dask(labels), ids and to_dask(ids), features.names, labels.names if labels else None
    )
