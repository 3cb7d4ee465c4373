"""The three questions that an index answers: the nearest rows, their mean labels, and the rows in range."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from streamhash.arrays.runs import offsets_of
from streamhash.index.ids import IdSet
from streamhash.index.layout import load_shard
from streamhash.index.scan import scan
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.collect import NEAREST, RANGE, SERIAL_BITS, VOTES, Found, Shard, share_votes
from streamhash.kernels.jit import frozen
from streamhash.kernels.search import search
from streamhash.runtime.blocks import block_bytes
from streamhash.runtime.results import RowJob
from streamhash.storage.manifest import Segment

Encode = Callable[[Any], np.ndarray]
_NO_KEYS, _NO_TOTALS = np.empty((0, 0), np.int64), np.empty((0, 0, 0))


class Gathering:
    """The state of a search for some queries."""

    def __init__(self, mode: int, k: int, limit: int, n_labels: int, queries: np.ndarray) -> None:
        n, self._queries, self.votes = len(queries), queries, mode == VOTES
        keys = np.full((n, k), np.iinfo(np.int64).max) if mode == NEAREST else _NO_KEYS
        totals = np.zeros((n, limit + 1, 1 + n_labels)) if mode == VOTES else _NO_TOTALS
        self.found = Found(mode, k, np.full(n, limit, np.int64), np.zeros(n, np.int64), keys, totals)

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        search(shard, self._queries, self.found, start, stop)


class _Listing(Gathering):
    """Lists rows in range. A run that overflows the list is searched again, with room for what it counted."""

    def __init__(self, radius: int, queries: np.ndarray) -> None:
        super().__init__(RANGE, 0, radius, 0, queries)
        self.pairs = [np.empty((0, 2), np.int64)]

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        counts = self.found.counts
        room = max(len(self.found.keys), 256 * len(counts))
        while True:
            if room > len(self.found.keys):
                self.found = self.found._replace(keys=np.empty((room, 2), np.int64))
            counts[0] = 0
            super().collect(shard, start, stop)
            if counts[0] <= room:
                self.pairs.append(self.found.keys[: counts[0]].copy())
                return
            room = int(counts[0])


def _split_keys(snapshot: Snapshot, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (keys >> SERIAL_BITS).astype(np.int32), snapshot.ids_of(keys & ((1 << SERIAL_BITS) - 1))


class _Query(RowJob):
    """Answers a block of rows in batches whose state fits the budget, or shares its segments among tasks."""

    def __init__(self, snapshot: Snapshot, encode: Encode | None, k: int, state_bytes: int) -> None:
        self.snapshot, self._encode, self.k = snapshot, encode, k
        self.pieces, self.piece_row_bytes = len(snapshot.manifest.segments), max(1, state_bytes)

    def gather(self, codes: np.ndarray, segments: Sequence[Segment]) -> list[np.ndarray]:
        """The partial answers for consecutive slices of the codes."""
        raise NotImplementedError

    def combine(self, partials: list[np.ndarray]) -> np.ndarray:
        raise NotImplementedError

    def finish(self, partial: np.ndarray) -> np.ndarray:
        return partial

    def present(self, answers: np.ndarray) -> Sequence[np.ndarray]:
        return [answers]

    def __call__(self, block: Any) -> Sequence[np.ndarray]:
        codes = self._encode(block) if self._encode else block
        step, segments = max(1, block_bytes() // self.piece_row_bytes), self.snapshot.manifest.segments
        batches = (codes[start : start + step] for start in range(0, max(1, len(codes)), step))
        return self.present(
            np.concatenate([self.finish(part) for batch in batches for part in self.gather(batch, segments)])
        )

    def piece(self, block: Any, piece: int, pieces: int) -> np.ndarray:
        codes = self._encode(block) if self._encode else block
        return np.concatenate(self.gather(codes, self.snapshot.manifest.segments[piece::pieces]))

    def merge(self, results: list[np.ndarray]) -> Sequence[np.ndarray]:
        return self.present(self.finish(self.combine(results)))


class Nearest(_Query):
    def __init__(self, snapshot: Snapshot, encode: Encode | None, k: int, allowed: IdSet | None = None) -> None:
        segments, self._allowed = snapshot.manifest.segments, allowed
        k = min(
            k,
            sum(len(snapshot.locate(segment, allowed)) for segment in segments) if allowed else snapshot.size,
        )
        super().__init__(snapshot, encode, k, 32 * k)
        self.outputs = [(k, np.int32), (k, snapshot.id_dtype)]

    def gather(self, codes: np.ndarray, segments: Sequence[Segment]) -> list[np.ndarray]:
        start = partial(Gathering, NEAREST, self.k, self.snapshot.manifest.n_bits, 0)
        teams = scan(self.snapshot, segments, codes, start, self._allowed)
        return [self.combine([member.found.keys for member in team]) for team in teams]

    def combine(self, partials: list[np.ndarray]) -> np.ndarray:
        return np.sort(np.concatenate(partials, axis=1))[:, : self.k]

    def present(self, answers: np.ndarray) -> Sequence[np.ndarray]:
        return _split_keys(self.snapshot, answers)


class MeanLabels(_Query):
    def __init__(self, snapshot: Snapshot, encode: Encode | None, k: int) -> None:
        manifest = snapshot.manifest
        require_rows(snapshot)
        super().__init__(snapshot, encode, min(k, snapshot.size), 8 * (manifest.n_bits + 1) * (manifest.n_labels + 1))
        self.outputs = [(manifest.n_labels, np.float64)]

    def gather(self, codes: np.ndarray, segments: Sequence[Segment]) -> list[np.ndarray]:
        manifest = self.snapshot.manifest
        teams = scan(
            self.snapshot,
            segments,
            codes,
            partial(Gathering, VOTES, self.k, manifest.n_bits, manifest.n_labels),
        )
        return [self.combine([member.found.totals for member in team]) for team in teams]

    def combine(self, partials: list[np.ndarray]) -> np.ndarray:
        # A partial count beyond its own limit is too low, but the true k-th distance is never beyond a limit.
        return reduce(np.add, partials)

    def finish(self, partial: np.ndarray) -> np.ndarray:
        return share_votes(partial, self.k)


def mean_labels_among(codes: np.ndarray, labels: np.ndarray, queries: np.ndarray, ks: Sequence[int]) -> np.ndarray:
    """For a few rows in memory: the mean labels of each query's nearest, for each of the rising `ks`."""
    arrays, n_bits = {"codes": codes, "labels": labels}, 64 * codes.shape[1]
    shard = load_shard(arrays.__getitem__, arrays, 0, None, votes=True)
    means, step = [], max(1, block_bytes() // (8 * (n_bits + 1) * (labels.shape[1] + 1)))
    for start in range(0, max(1, len(queries)), step):
        votes = Gathering(VOTES, ks[-1], n_bits, labels.shape[1], frozen(queries[start : start + step]))
        votes.collect(shard, 0, shard.size)
        means.append([share_votes(votes.found.totals, k) for k in ks])
    return np.concatenate(means, axis=1)


def require_rows(snapshot: Snapshot) -> None:
    if not snapshot.size:
        raise ValueError(f"Every row of {snapshot.files.location} has been deleted. Add rows before predicting.")


def in_range(snapshot: Snapshot, radius: int, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The number of rows within the radius of each code, then their distances and ids, nearest first."""
    start = partial(_Listing, min(radius, snapshot.manifest.n_bits))
    counts, keys = [], []
    for team in scan(snapshot, snapshot.manifest.segments, codes, start):
        queries, found = np.concatenate([pairs for member in team for pairs in member.pairs]).T
        counts.append(np.bincount(queries, minlength=len(team[0].found.limits)))
        keys.append(found[np.argsort(queries, kind="stable")])
        for low, high in pairwise(offsets_of(counts[-1])):
            keys[-1][low:high].sort()
    return np.concatenate(counts), *_split_keys(snapshot, np.concatenate(keys))
