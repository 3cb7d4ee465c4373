"""The mean labels of every possible short code."""

import numpy as np

from streamhash.index.layout import load_shard
from streamhash.index.queries import Gathering, require_rows
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.collect import VOTES, share_votes
from streamhash.kernels.jit import frozen

_BATCH = 1024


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
    arrays = {"codes": held.astype(np.uint64)[:, None], "labels": np.column_stack([counts, sums])[held]}
    shard = load_shard(arrays.__getitem__, arrays, 0, None, votes=True)
    for start in range(0, len(empty), _BATCH):
        codes = empty[start : start + _BATCH]
        votes = Gathering(VOTES, 1, n_bits, 1 + n_labels, frozen(codes.astype(np.uint64)[:, None]))
        votes.collect(shard, 0, shard.size)
        means = share_votes(votes.found.totals, 1)
        table[codes] = means[:, 1:] / means[:, :1]
    return table
