"""Go between the ids of stored rows, their serial numbers, and their positions in segments."""

from collections.abc import Sequence

import numpy as np

from streamhash.arrays.offsets import split_among
from streamhash.index.codes import n_words
from streamhash.index.ids import DEFAULT, IdSet
from streamhash.index.segments import read_live, read_serials
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.collect import LAST_RANK
from streamhash.runtime.budget import current_budget
from streamhash.storage.groups import TEXT
from streamhash.storage.manifest import Segment


def segment_ids(snapshot: Snapshot, segment: Segment) -> np.ndarray:
    """Return the id of each of a segment's rows."""
    if snapshot.manifest.id_kind == DEFAULT:
        return read_serials(snapshot.files, segment)
    return snapshot.array(segment.group, "ids")


def require_room_for_ids(snapshot: Snapshot) -> None:
    """Refuse to look ids up if those of one segment, which may have to be read whole, exceed the budget."""
    if size := snapshot.for_commit("largest ids", _largest_ids, snapshot):
        current_budget().require({"the ids of one segment": size}, "Write the store again under this budget")


def _largest_ids(snapshot: Snapshot) -> int:
    stored = (segment.group.arrays.get("ids") for segment in snapshot.manifest.segments)
    return max((array.nbytes for array in stored if array), default=0)


def _counts_up(snapshot: Snapshot, segment: Segment) -> bool:
    """Say whether each row's id is its position plus `segment.first`."""
    return segment.id_range is None and snapshot.manifest.id_kind == DEFAULT


def locate(snapshot: Snapshot, segment: Segment, wanted: IdSet) -> np.ndarray:
    """Return the rising positions of the segment's live rows whose ids are wanted."""
    if _counts_up(snapshot, segment):
        positions = np.unique(wanted.between(segment.first, segment.first + segment.size - 1)) - segment.first
    elif segment.id_range and not len(wanted.between(*segment.id_range)):
        positions = np.empty(0, np.int64)
    else:
        positions = np.flatnonzero(wanted.contains(segment_ids(snapshot, segment)))
    if segment.deleted and len(positions):
        return positions[read_live(snapshot.files, segment)[positions]]
    return positions


def ids_of(snapshot: Snapshot, serials: np.ndarray) -> np.ndarray:
    """Return the ids of the rows with these serial numbers, in the same shape."""
    if snapshot.manifest.id_kind == DEFAULT:
        return serials
    return values_of(snapshot, serials, "ids")


def values_of(snapshot: Snapshot, serials: np.ndarray, name: str) -> np.ndarray:
    """Return an array's entries for the rows with these serial numbers. The first axes are those of `serials`."""
    segments = snapshot.manifest.segments
    order = np.argsort(serials, axis=None)
    rising, values = serials.reshape(-1)[order], _allocate(snapshot, name, serials.size)
    offsets = np.array([*(segment.first for segment in segments), LAST_RANK])
    wanted = [
        (segments[number].group, snapshot.positions_of(segments[number], own))
        for number, own in split_among(rising, offsets)
    ]
    if wanted:
        values[order] = snapshot.values_in(name, wanted)
    return values.reshape(serials.shape + values.shape[1:])


def get(snapshot: Snapshot, ids: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
    """Return the named arrays' entries for the newest row with each id. Their first axes are those of `ids`."""
    require_room_for_ids(snapshot)
    distinct, inverse = np.unique(ids, return_inverse=True)
    found = [_allocate(snapshot, name, len(distinct)) for name in names]
    wanted, missing = IdSet(distinct), np.ones(len(distinct), bool)
    for segment in snapshot.manifest.segments:
        positions = locate(snapshot, segment, wanted)[::-1]
        if not len(positions):
            continue
        held = segment.first + positions if _counts_up(snapshot, segment) else segment_ids(snapshot, segment)[positions]
        places, newest = np.unique(np.searchsorted(distinct, held), return_index=True)
        for name, values in zip(names, found, strict=True):
            values[places] = snapshot.values_in(name, [(segment.group, positions[newest])])
        missing[places] = False
    if missing.any():
        raise ValueError(f"No row of {snapshot.files.location} has the id {distinct[missing].tolist()[0]!r}.")
    return [values[inverse.reshape(ids.shape)] for values in found]


def _allocate(snapshot: Snapshot, name: str, n_rows: int) -> np.ndarray:
    manifest = snapshot.manifest
    if manifest.segments:
        array = manifest.segments[0].group.arrays[name]
        return np.empty((n_rows, *array.shape[1:]), object if array.dtype == TEXT else array.dtype)
    if name == "codes":
        return np.empty((n_rows, n_words(manifest.n_bits)), np.uint64)
    if name == "ids":
        return np.empty(n_rows, snapshot.id_dtype)
    return np.empty((n_rows, manifest.n_labels) if name == "labels" else n_rows)
