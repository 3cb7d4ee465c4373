"""Let a row that was added after the fit decide a query that has its very code.

The network has not learned such a row, and may be sure of another answer. Where rows with one code often differ in
their labels, as with a few categories, one of them should not speak for all. So only the newest rows decide, and no
more of them than leaves few queries to be decided wrongly by chance.
"""

from functools import partial

import numpy as np

from streamhash.kernels.digests import GOLDEN, mixed_words
from streamhash.runtime import cache
from streamhash.storage.segments import read_live, read_serials
from streamhash.storage.snapshot import Snapshot

SHARE = 0.95  # of the answer that such a row gives
_MAX_DECIDING = 100_000
_MAX_CHANCE = 0.003  # that a query meets a deciding row with other labels than its own


def n_deciding(n_disagreeing: float, n_stored: int) -> int:
    """Return how many rows may decide, if a query has the code of so many stored rows with other labels, on average."""
    return int(min(_MAX_DECIDING, _MAX_CHANCE * n_stored / n_disagreeing if n_disagreeing else np.inf))


def first_deciding(snapshot: Snapshot) -> int | None:
    """Return the serial number from which rows decide, or None if no row does."""
    blend, stop = snapshot.manifest.blend, snapshot.manifest.next_serial
    start = max(blend.first_added, stop - blend.n_deciding) if blend else stop
    return start if start < stop else None


def corrections_of(snapshot: Snapshot, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of the codes that a row decides, and the serial numbers of those rows."""
    if (start := first_deciding(snapshot)) is None:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    key = snapshot.owner.name, snapshot.manifest.uuid, "corrections"
    (known, serials), wanted = cache.fetch(key, partial(_table, snapshot, start)), _fingerprints(codes)
    places = known.searchsorted(wanted, "right")
    found = np.flatnonzero(places > known.searchsorted(wanted))
    return found, serials[places[found] - 1]


def corrected(snapshot: Snapshot | None, codes: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Change in place the answers that the rows of a snapshot decide, if one is given."""
    if snapshot:
        decided, serials = corrections_of(snapshot, codes)
        if len(decided):
            answers[decided] += SHARE * (snapshot.take("labels", serials) - answers[decided])
    return answers


def _table(snapshot: Snapshot, start: int) -> np.ndarray:
    """Return the sorted fingerprints of the deciding rows' codes, above their serial numbers."""
    parts = [np.empty((2, 0), np.int64)]
    for segment in snapshot.manifest.segments_from(start):
        serials = read_serials(snapshot.files, segment)
        first = int(serials.searchsorted(start))
        read = partial(snapshot.read_range, segment.group, start=first, stop=segment.size)
        counts = read_live(snapshot.files, segment)[first:] & (read("weights") > 0)
        parts.append(np.stack([_fingerprints(read("codes")), serials[first:]])[:, counts])
    table = np.concatenate(parts, axis=1)
    return np.ascontiguousarray(table[:, table[0].argsort(kind="stable")])


def _fingerprints(codes: np.ndarray) -> np.ndarray:
    words = mixed_words((codes + GOLDEN * np.arange(codes.shape[1], dtype=np.uint64)).reshape(-1))
    return words.reshape(codes.shape).sum(axis=1).view(np.int64)
