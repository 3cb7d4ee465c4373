"""An ingested data set: a store whose segments hold rows, and whose keys name the files that they came from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamhash.arrays.bags import BagBlock, BagReader
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import Reader
from streamhash.arrays.types import is_sparse
from streamhash.arrays.views import concatenated
from streamhash.datasets.ledger import MOVED, Origin, origins_in
from streamhash.formats.contents import Contents
from streamhash.formats.tables import TableBlock
from streamhash.storage.files import Files
from streamhash.storage.groups import Group, read_array
from streamhash.storage.manifest import DATASET, Manifest, Segment


def to_arrays(block: TableBlock) -> dict[str, np.ndarray]:
    """The arrays of a segment. The first has one entry for each row, which is a bag if there are bags."""
    features, arrays = block.features, {}
    if isinstance(features, BagBlock):
        arrays["bag_sizes"], features = np.diff(features.offsets), features.instances
    if is_sparse(features):
        arrays |= {"row_sizes": np.diff(features.indptr), "values": features.data, "columns": features.indices}
    else:
        arrays["features"] = features
    return arrays | {name: array for name, array in (("labels", block.labels), ("ids", block.ids)) if array is not None}


class _SegmentReader(Reader):
    in_memory = False

    def __init__(self, files: Files, group: Group, name: str, width: int) -> None:
        self._files, self._group, self._name = files, group, name
        self.sparse = name not in group.arrays
        array = group.arrays["values" if self.sparse else name]
        self.shape = (group.arrays["row_sizes"].shape[0], width) if self.sparse else tuple(array.shape)
        self.dtype = np.dtype(object if array.dtype == "string" else array.dtype)
        self.chunk_rows = self.shape[0]

    @property
    def values_per_row(self) -> float:
        return 1 + 2 * self._group.arrays["values"].shape[0] / self.shape[0] if self.sparse else super().values_per_row

    def take(self, index: Any) -> Any:
        if not self.sparse:
            return read_array(self._files, self._group, self._name)[index]
        from scipy import sparse

        values, columns, sizes = (
            read_array(self._files, self._group, name) for name in ("values", "columns", "row_sizes")
        )
        return sparse.csr_array((values, columns, offsets_of(sizes)), self.shape)[index]


def contents_of(files: Files, manifest: Manifest, segments: Sequence[Segment] | None = None) -> Contents:
    description = manifest.description
    groups = [segment.group for segment in segments or manifest.segments]
    if manifest.kind != DATASET:
        raise ValueError(f"{files.location} holds a model or an index, not data.")
    if not groups:
        raise ValueError(f"{files.location} has no rows yet.")

    def column(name: str, names: list[str] | None = None) -> Any:
        if name != "features" and name not in groups[0].arrays:
            return None
        reader = concatenated([_SegmentReader(files, group, name, description["n_features"]) for group in groups])
        reader.names = names
        return reader

    features = column("features", description["feature_names"])
    if "bag_sizes" in groups[0].arrays:
        sizes = np.concatenate([read_array(files, group, "bag_sizes") for group in groups])
        features = BagReader(features, offsets_of(sizes))
    if not segments:
        features.file_keys = list(manifest.keys)
    id_name = description.get("id_name")
    return Contents(features, column("labels", description["label_names"]), column("ids", id_name and [id_name]))


def keys_for(origins: Sequence[Origin], segments: Sequence[Segment]) -> dict[str, list[Any]]:
    """Files that came in together. The first counts their rows; with none, they have only moved."""
    keys = {origin.key: ["ingest" if segments else MOVED, 0] for origin in origins}
    keys[origins[0].key][1] = sum(segment.size for segment in segments)
    return keys


def parts_of(files: Files, manifest: Manifest) -> list[tuple[list[Origin], Contents]]:
    """The files that came in together, and their rows."""
    parts: list[tuple[list[Origin], Contents]] = []
    segments = list(reversed(manifest.segments))
    for origin in origins_in(manifest.keys):
        taken, (kind, rows) = [], manifest.keys[origin.key]
        while rows > 0:
            taken.append(segments.pop())
            rows -= taken[-1].size
        if taken:
            parts.append(([], contents_of(files, manifest, taken)))
        if kind != MOVED:
            parts[-1][0].append(origin)
    return parts
