"""Write rows as segments, read them back, and merge segments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamhash.index.ids import STRING
from streamhash.index.layout import build_layout
from streamhash.storage.files import Files
from streamhash.storage.groups import read_array, write_group
from streamhash.storage.manifest import Manifest, Segment

_MOST_ROWS, _MOST_BYTES = 1 << 21, 128 << 20


class Batch(NamedTuple):
    codes: np.ndarray
    labels: np.ndarray | None = None
    ids: np.ndarray | None = None


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    codes, labels, ids = (
        None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*batches, strict=True)
    )
    assert codes is not None
    return Batch(codes, labels, ids)


def row_bytes(manifest: Manifest) -> int:
    """About what one row takes in memory, its share of the search layout included."""
    return 16 * -(-manifest.n_bits // 64) + 8 * manifest.n_labels + (100 if manifest.id_kind == STRING else 16)


def most_rows(manifest: Manifest, memory: int) -> int:
    """The rows in a full segment. Writing one takes about three times its size, in each thread."""
    return max(1, min(_MOST_ROWS, min(_MOST_BYTES, memory // 16) // row_bytes(manifest)))


def write_segment(files: Files, stamp: str, n_bits: int, batch: Batch, serials: np.ndarray | None = None) -> Segment:
    """Without `serials` the rows are new, and get their numbers at commit."""
    arrays = {name: array for name, array in batch._asdict().items() if array is not None}
    first, id_range = 0, None
    if serials is not None:
        first = int(serials[0])
        if serials[-1] - first >= len(serials):  # there are gaps
            arrays["serials"] = serials - first
            id_range = [first, int(serials[-1])]
    if batch.ids is not None:
        id_range = None if batch.ids.dtype == object else [int(batch.ids.min()), int(batch.ids.max())]
    arrays |= build_layout(batch.codes, batch.labels, n_bits)
    return Segment(write_group(files, "segments", stamp, arrays), first, id_range, None)


def read_serials(files: Files, segment: Segment) -> np.ndarray:
    gaps = "serials" in segment.group.arrays
    return segment.first + (read_array(files, segment.group, "serials") if gaps else np.arange(segment.size))


def read_live(files: Files, segment: Segment) -> np.ndarray:
    """Which of the segment's rows have not been deleted."""
    live = np.ones(segment.size, bool)
    if segment.deleted:
        live[read_array(files, segment.deleted, "positions")] = False
    return live


def with_live(files: Files, stamp: str, segment: Segment, live: np.ndarray) -> Segment | None:
    """The segment with only the rows marked in `live`, or None if that leaves none."""
    if (count := np.count_nonzero(live)) in (0, segment.live):
        return segment if count else None
    positions = np.flatnonzero(~live).astype(np.int32)
    return segment._replace(deleted=write_group(files, "deletions", stamp, {"positions": positions}))


def merge(files: Files, target: Files, stamp: str, n_bits: int, run: Sequence[Segment]) -> Segment:
    """Write the live rows of consecutive segments as one."""
    batches, serials = [], []
    for segment in run:
        live = read_live(files, segment) if segment.deleted else slice(None)
        names = [name for name in Batch._fields if name in segment.group.arrays]
        batches.append(Batch(**{name: read_array(files, segment.group, name)[live] for name in names}))
        serials.append(read_serials(files, segment)[live])
    batch = join(batches)
    del batches
    return write_segment(target, stamp, n_bits, batch, np.concatenate(serials))
