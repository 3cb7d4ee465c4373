"""A table of the mean labels for every possible short code."""

import numpy as np

from streamhash.index.shards import Shards
from streamhash.index.snapshot import Snapshot
from streamhash.index.votes import mean_labels_among, require_rows
from streamhash.runtime import cache
from streamhash.runtime.budget import current_budget
from streamhash.runtime.queries import ALL

_COPIES = 3  # making the table takes the table itself, the rows of the codes that occur, and the votes for the others


def label_table(snapshot: Snapshot) -> np.ndarray | None:
    """Return the table whose row i is the mean labels of the rows nearest to code i, or None if it would not fit."""
    require_rows(snapshot)
    key, manifest = (snapshot.owner.name, snapshot.manifest.uuid, "table"), snapshot.manifest
    table = cache.peek(key)
    if table is None and _COPIES * 8 * (manifest.n_labels + 1) * 2**manifest.n_bits <= current_budget().search_state:
        table = cache.fetch(key, lambda: _make_table(snapshot))
    return table


def _make_table(snapshot: Snapshot) -> np.ndarray:
    n_codes, n_labels = 2**snapshot.manifest.n_bits, snapshot.manifest.n_labels
    totals = np.zeros((n_codes, 1 + n_labels))  # a count of rows, and then their label sums
    for wave in Shards.of(snapshot, True, current_budget()).waves(snapshot, ALL):
        for shard in wave:
            low, high = (shard.tiles[:, byte].reshape(-1)[: shard.size].astype(np.intp) for byte in (0, 1))
            codes = low + 256 * high
            totals[:, 0] += np.bincount(codes, np.diff(shard.starts) if len(shard.starts) else None, n_codes)
            for label in range(n_labels):
                totals[:, 1 + label] += np.bincount(codes, shard.label_sums[:, label], n_codes)

    # A code that no row has takes a vote among those that rows do have, with each one's count as one more label.
    occurs, every_code = totals[:, 0] > 0, np.arange(n_codes, dtype=np.uint64)[:, None]
    (totals[~occurs],) = mean_labels_among(every_code[occurs], totals[occurs], every_code[~occurs], [1])
    return totals[:, 1:] / totals[:, :1]
