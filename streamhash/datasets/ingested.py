"""An ingested data set: a store whose segments hold rows, and whose keys name the files that they came from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamhash.arrays.bags import BagBlock, BagReader
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import Reader
from streamhash.arrays.types import Arrays, is_sparse
from streamhash.arrays.views import concatenated
from streamhash.datasets.ledger import MOVED, Origin, origins_in
from streamhash.datasets.segment_readers import SegmentReaders
from streamhash.formats.contents import Contents
from streamhash.formats.tables import TableBlock
from streamhash.runtime import cache
from streamhash.storage.files import Files
from streamhash.storage.groups import read_array
from streamhash.storage.manifest import DATASET, Keys, Manifest, Segment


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

    def column(name: str, names: list[str] | None) -> Reader:
        reader = concatenated([readers.reader(group, name) for group in groups])
        reader.names = names
        return reader

    stored, id_name = groups[0].arrays, description.get("id_name")
    features = column("features", description["feature_names"])
    if "bag_sizes" in stored:
        sizes = np.concatenate([read_array(files, group, "bag_sizes") for group in groups])
        features = BagReader(features, offsets_of(sizes))
    labels = column("labels", description["label_names"]) if "labels" in stored else None
    ids = column("ids", [id_name] if id_name else None) if "ids" in stored else None
    return Contents(features, labels, ids)


def _require_data(files: Files, manifest: Manifest) -> None:
    if manifest.kind != DATASET:
        raise ValueError(f"{files.location} holds a model or an index, not data.")
    if not manifest.segments:
        raise ValueError(f"{files.location} has no rows yet.")
