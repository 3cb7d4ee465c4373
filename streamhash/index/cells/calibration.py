"""Measure how far a search of the cells must go, with some stored rows as queries that leave themselves out.

An exact search finds in which cells their nearest rows lie. That tells the recall of a search that stops after any
number of cells, for every k at once.
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import sorted_by
from streamhash.index.cells.centres import Centres
from streamhash.index.cells.directory import Directory
from streamhash.index.cells.search import NONE_HIDDEN, Effort, Search, run
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.hits import N_ROWS
from streamhash.kernels.pages import Pages
from streamhash.kernels.recalls import count_found
from streamhash.kernels.visits import DISTANCE, PAGE, QUERY
from streamhash.runtime.budget import current_budget
from streamhash.runtime.executors import Executor
from streamhash.storage.groups import read_array
from streamhash.storage.manifest import Cells

N_QUERIES = 2048
_KS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512])
_PROBES_STEP = 1.04  # each number of cells that is tried is this many times the one before
_MARGIN = 3  # standard errors, which are taken off a measured recall
_N_PAIRED = 512  # the queries that are paired with each other to estimate what an exact search compares
_HIT_BYTES = 200  # for each neighbour, a query holds several hits in a few copies
_MIN_BATCH = 16
_MAX_TASKS = 8  # on a cluster, each task reads most of the pages


class Calibration(NamedTuple):
    """What was measured. A store keeps each field as an array.

    Attributes
    ----------
    ks, probes
        The numbers of neighbours and of cells that were tried.
    recalls
        For each of both, a lower bound on the mean recall.
    median_limits, max_limits
        For each k, the median and the greatest distance of a query's k-th neighbour.
    shares
        For each limit, the share of the rows that an exact search compares.
    """

    ks: np.ndarray
    probes: np.ndarray
    recalls: np.ndarray
    median_limits: np.ndarray
    max_limits: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, snapshot: Snapshot, cells: Cells) -> "Calibration":
        """Read the calibration, once for each commit."""
        read = partial(read_array, snapshot.files, cells.directory)
        return snapshot.for_commit("calibration", lambda: cls(*snapshot.each_read(read, cls._fields, 0)))

    def exact_share(self, k: int) -> float:
        """Return the share of the rows that an exact search for k compares. Beyond the ks, it is that of the last."""
        return float(self.shares[self.median_limits[np.searchsorted(self.ks[:-1], k)]])

    def enough_for(self, recall: float, least_k: int, greatest_k: int) -> tuple[int, int] | None:
        """Return the number of cells that give a recall for a range of k, and the usual limit, if that is known."""
        first, last = np.searchsorted(self.ks, least_k, "right") - 1, np.searchsorted(self.ks, greatest_k)
        enough = (self.recalls[first : last + 1] >= recall).all(axis=0)
        if last == len(self.ks) or not enough.any():
            return None
        return int(self.probes[enough.argmax()]), int(self.max_limits[last])


def calibrate(executor: Executor, snapshot: Snapshot, centres: Centres, queries: np.ndarray) -> Calibration:
    """Calibrate the cells of a snapshot on the codes of some of its rows, which the centres were not learned from."""
    n_cells = len(centres.codes)
    probes = np.unique(np.geomspace(1, n_cells, int(np.log(n_cells) / np.log(_PROBES_STEP))).round().astype(np.int64))
    measure = partial(_measure, snapshot, probes)
    if executor.remote:
        measured = executor.map("calibrate", measure, np.array_split(queries, min(executor.slots, _MAX_TASKS)), 0)
    else:
        measured = [measure(queries)]
    limits = np.concatenate([limits for limits, _ in measured])
    means, mean_squares = np.sum([sums for _, sums in measured], axis=0) / len(queries)
    errors = np.sqrt(np.maximum(mean_squares - means**2, 0) / len(queries))
    # Where no query missed a row the error is 0, but one more query could have.
    recalls = means - _MARGIN * np.maximum(errors, 1 / len(queries))
    shares = _compared_shares(centres, queries[:_N_PAIRED], snapshot.manifest.n_bits)
    return Calibration(_KS, probes, recalls, np.median(limits, axis=0).astype(np.int64), limits.max(axis=0), shares)


class _Recalls(Search):
    """Keeps the hits, and then counts in which cells they lie."""

    def __init__(self, directory: Directory, effort: Effort, probes: np.ndarray, codes: np.ndarray, own: slice) -> None:
        super().__init__(directory, effort, NONE_HIDDEN, codes[own])
        self._steps = probes.searchsorted(np.arange(directory.n_cells), "right")
        self._taken: list[np.ndarray] = []
        self.limits: list[np.ndarray] = []
        self.sums = np.zeros((2, len(_KS), len(probes)), np.int64)

    def take(self, pages: Pages, hits: np.ndarray) -> None:
        # A code that very many rows share is hit many times in one page. Those hits become one.
        differs = [hits[1:, column] != hits[:-1, column] for column in (PAGE, QUERY, DISTANCE)]
        firsts = np.flatnonzero(np.r_[True, np.logical_or.reduce(differs)])
        joined = hits.take(firsts, axis=0)
        joined[:, N_ROWS] = np.add.reduceat(hits[:, N_ROWS], firsts)
        self._taken.append(joined)

    def finish(self) -> None:
        queries, hits = self.state.queries, np.concatenate(self._taken)
        hits = hits.compress(hits[:, DISTANCE] <= self.state.limits[hits[:, QUERY]], axis=0)
        order, starts = sorted_by(hits[:, QUERY], len(queries))
        for number, (start, stop) in enumerate(pairwise(starts)):
            query, own = queries[number : number + 1], hits.take(order[start:stop], axis=0)
            self.limits.append(count_found(self.directory.map, query, own, self._steps, _KS, self.sums))


def _measure(snapshot: Snapshot, probes: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's limit for each k, and the sums of their recalls and of the squares of those."""
    assert snapshot.manifest.cells
    directory, n_bits = Directory.of(snapshot, snapshot.manifest.cells), snapshot.manifest.n_bits
    effort = Effort.exact(int(_KS[-1]) + 1, n_bits)
    step = max(_MIN_BATCH, current_budget().search_state // (effort.row_bytes(n_bits) + _HIT_BYTES * effort.k))
    limits, sums = [], np.zeros((2, len(_KS), len(probes)), np.int64)
    for batch in np.split(queries, range(step, len(queries), step)):
        for search in run(snapshot, directory, len(batch), partial(_Recalls, directory, effort, probes, batch)):
            limits += search.limits
            sums += search.sums
    return np.array(limits), sums / np.array([_KS, _KS**2])[:, :, None]


def _compared_shares(centres: Centres, codes: np.ndarray, n_bits: int) -> np.ndarray:
    """A query is compared with a row if their distances from the row's centre differ by no more than the limit."""
    cells = centres.cells_of(codes)
    radii, pairs = centres.radii_of(codes, cells).astype(np.int64), np.zeros(n_bits + 1, np.int64)
    for shift in range(1, len(codes)):
        gaps = np.abs(centres.radii_of(np.roll(codes, shift, axis=0), cells) - radii)
        pairs += np.bincount(gaps, minlength=n_bits + 1)
    return pairs.cumsum() / pairs.sum()
