"""The mean labels of every possible short code."""

import numpy as np

from streamhash.index.queries import mean_labels_among, require_rows
from streamhash.index.snapshot import Snapshot


def label_table(snapshot: Snapshot) -> np.ndarray:
    """Row i is the mean labels of the rows whose code is nearest to i."""
    require_rows(snapshot)
    n_bits, n_labels = snapshot.manifest.n_bits, snapshot.manifest.n_labels
    counts, sums = np.zeros(1 << n_bits), np.zeros((1 << n_bits, n_labels))
    for segment in snapshot.manifest.segments:
        shard = snapshot.shard(segment, votes=True)
        low, high = (shard.tiles[:, byte].reshape(-1)[: shard.size].astype(np.intp) for byte in (0, 1))
        codes = low + 256 * high
        counts += np.bincount(codes, np.diff(shard.starts) if len(shard.starts) else None, len(counts))
        for label in range(n_labels):
            sums[:, label] += np.bincount(codes, shard.label_sums[:, label], len(counts))
    table = sums / np.maximum(counts, 1)[:, None]

    # Codes that no row has: vote among those that rows do have, with each one's count as one more label.
    held, empty = np.flatnonzero(counts), np.flatnonzero(counts == 0)
    every = np.arange(len(counts), dtype=np.uint64)[:, None]
    (means,) = mean_labels_among(every[held], np.column_stack([counts, sums])[held], every[empty], [1])
    table[empty] = means[:, 1:] / means[:, :1]
    return table
