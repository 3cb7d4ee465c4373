"""An ingested data set: a store whose segments hold rows, and whose keys name the files that they came from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamhash.arrays.bags import BagBlock, BagReader
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import Reader
from streamhash.arrays.treatment import column_entries
from streamhash.arrays.types import Arrays, is_sparse
from streamhash.arrays.views import concatenated
from streamhash.datasets.ledger import MOVED, Origin, origins_in
from streamhash.datasets.segment_readers import SegmentReaders
from streamhash.formats.contents import Contents, outline, require_outline, require_weights_alike
from streamhash.formats.request import Expected
from streamhash.formats.tables import Table, TableBlock
from streamhash.runtime import cache
from streamhash.storage.files import Files
from streamhash.storage.groups import read_array
from streamhash.storage.manifest import DATASET, Description, Keys, Manifest, Segment


class Delivery(NamedTuple):
    """Files that came in together, and the segments with their rows. Files that have only moved have no segments."""

    origins: list[Origin]
    segments: Sequence[Segment]

    @property
    def n_rows(self) -> int:
        return sum(segment.size for segment in self.segments)

    def to_keys(self) -> Keys:
        """Return a key for each file. The first counts the rows of all."""
        keys: Keys = {origin.key: ["ingest" if self.segments else MOVED, 0] for origin in self.origins}
        keys[self.origins[0].key][1] = self.n_rows
        return keys


def deliveries_in(files: Files, manifest: Manifest) -> list[Delivery]:
    """Return what has brought rows to a data set, in order."""
    _require_data(files, manifest)
    deliveries: list[Delivery] = []
    remaining = iter(manifest.segments)
    for origin in origins_in(manifest.keys):
        kind, n_rows = manifest.keys[origin.key]
        segments = []
        while n_rows > 0:
            segments.append(next(remaining))
            n_rows -= segments[-1].size
        if segments:
            deliveries.append(Delivery([], segments))
        if kind != MOVED:
            deliveries[-1].origins.append(origin)
    return deliveries


def to_arrays(block: TableBlock) -> Arrays:
    """Return the arrays of a segment. The first has one entry for each row, which is a bag if there are bags."""
    features, arrays = block.features, {}
    if isinstance(features, BagBlock):
        arrays["bag_sizes"] = np.diff(features.offsets)
        features = features.instances
    if is_sparse(features):
        arrays |= {"row_sizes": np.diff(features.indptr), "values": features.data, "columns": features.indices}
    else:
        arrays["features"] = np.asarray(features)
    if block.labels is not None:
        arrays["labels"] = block.labels
    if block.ids is not None:
        arrays["ids"] = block.ids
    if block.weights is not None:
        arrays["weights"] = block.weights.astype(np.float64, copy=False)
    return arrays


def contents_of(files: Files, manifest: Manifest) -> Contents:
    """Return all rows of a data set. The features know which files they came from."""
    _require_data(files, manifest)
    contents = contents_of_segments(files, manifest, manifest.segments)
    contents.features.file_keys = list(manifest.keys)
    return contents


def contents_of_segments(files: Files, manifest: Manifest, segments: Sequence[Segment]) -> Contents:
    """Return the rows of one or more segments of a data set."""
    description, groups = manifest.description, [segment.group for segment in segments]
    readers = SegmentReaders(files, description["n_features"], cache.Owner())

    stored = groups[0].arrays

    def column(name: str) -> Reader:
        return concatenated([readers.reader(group, name) for group in groups])

    features = column("features")
    if "bag_sizes" in stored:
        sizes = np.concatenate([read_array(files, group, "bag_sizes") for group in groups])
        features = BagReader(features, offsets_of(sizes))
    others = (column(name) if name in stored else None for name in ("labels", "ids", "weights"))
    return Contents(features, *others).named(expected_of(description))


def expected_of(description: Description) -> Expected:
    """Return the columns that a data set has."""
    return Expected.from_description(description, "text ids" in description["outline"])


def describe(table: Table, block: TableBlock) -> Description:
    """Return the description of a data set that has only this table, from its first block."""
    return {
        "class": DATASET,
        "n_features": block.features.shape[1],
        "outline": outline(isinstance(block.features, BagBlock), block.features, block.labels, block.ids),
        "feature_names": table.feature_names,
        "label_names": table.label_names,
        "id_name": table.id_name,
    } | column_entries(table.treatment, table.class_name, table.weight_name)


def require_alike(found: Description, where: str, settled: Description, location: str) -> None:
    """Refuse a file whose rows are of another kind than those of the data set."""
    require_outline(found["outline"], where, settled["outline"], location)
    require_weights_alike("weight_name" in found, where, "weight_name" in settled, location)


def _require_data(files: Files, manifest: Manifest) -> None:
    if manifest.kind != DATASET:
        raise ValueError(f"{files.location} holds a model or an index, not data.")
    if not manifest.segments:
        raise ValueError(f"{files.location} has no rows yet.")
