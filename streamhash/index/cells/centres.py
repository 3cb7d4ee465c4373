"""Learn centres by k-majority, which is k-means with a vote on each bit for a mean, and find a code's centre."""

import math
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import ceil_div, sorted_by
from streamhash.kernels.centres import nearest_centres, rank_centres, take_majorities
from streamhash.kernels.jit import frozen
from streamhash.kernels.tiles import LANES, to_tiles
from streamhash.kernels.tree import find_groups
from streamhash.runtime.threads import in_threads, thread_count

# More cells have fewer rows to compare, but take longer to rank and to build.
_CELLS_PER_ROOT = 4  # times the square root of the number of distinct codes
_ROUNDS = 5
_CODES_PER_CENTRE, _MIN_CODES_PER_CENTRE = 24, 8
_MAX_SAMPLE_BYTES = 16 << 20

# Multiples of the square root of the number of cells. Trying every centre would spare a search under 2% of its rows.
_HUBS_PER_ROOT, _SHORTLIST_PER_ROOT = 2, 8


def _whole_tiles(count: float) -> int:
    return LANES * max(1, round(count / LANES))


def _n_cells(n_codes: float) -> int:
    return _whole_tiles(_CELLS_PER_ROOT * math.sqrt(n_codes))


def sample_size(n_rows: int, n_words: int) -> int:
    """Return how many codes the centres for this many rows are learned from."""
    return min(n_rows, _CODES_PER_CENTRE * _n_cells(n_rows), _MAX_SAMPLE_BYTES // (8 * n_words))


class Centres(NamedTuple):
    """The centres of the cells, and a quick way to a near one.

    A code finds the nearest of a few hubs, and then the nearest centre on that hub's shortlist. Now and then that is
    not the nearest of all, which can cost a search some time but no row. Searches rely on equal codes getting one cell.
    """

    codes: np.ndarray
    hubs: np.ndarray
    shortlists: np.ndarray

    @classmethod
    def around(cls, codes: np.ndarray, hubs: np.ndarray) -> "Centres":
        """Give each hub a shortlist of the centres nearest to it."""
        length = min(len(codes), _whole_tiles(_SHORTLIST_PER_ROOT * math.sqrt(len(codes))))
        ranked = rank_centres(frozen(to_tiles(codes)), frozen(hubs), length)
        return cls(codes, hubs, ranked[:, :, 0].copy())

    def cells_of(self, codes: np.ndarray) -> np.ndarray:
        """Return the cell of each code."""
        order, starts = sorted_by(_nearest(self.hubs, codes), len(self.hubs))
        cells = np.empty(len(codes), np.int64)
        in_order = frozen(codes.take(order, axis=0))
        cells[order] = nearest_centres(in_order, starts, frozen(self.shortlists), frozen(self.codes))
        return cells

    def radii_of(self, codes: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the distance of each code from the centre of its cell."""
        differences = np.bitwise_count(codes ^ self.codes.take(cells, axis=0))
        return np.einsum("ij->i", differences, dtype=np.uint16)  # `sum` is slow along a short axis

    def mean_radius(self, codes: np.ndarray) -> float:
        """Return the mean of those distances, which tells how well the centres fit some codes."""
        return float(self.radii_of(codes, self.cells_of(codes)).mean())


def learn_centres(sample: np.ndarray, n_rows: int) -> Centres:
    """Learn the centres for `n_rows` rows from a shuffled sample of their codes."""
    distinct = sample[find_groups(frozen(sample))[1]]
    # Where codes repeat, the store has far fewer of them than rows. The sample shows only some of those repeats.
    n_codes = n_rows * (len(distinct) / len(sample)) ** 2
    count = min(_n_cells(n_codes), _whole_tiles(len(distinct) / _MIN_CODES_PER_CENTRE))
    hubs = np.resize(distinct, (_whole_tiles(_HUBS_PER_ROOT * math.sqrt(count)), sample.shape[1]))
    for_hubs = distinct[: 2 * _CODES_PER_CENTRE * len(hubs)]
    for _ in range(_ROUNDS):
        _move(hubs, for_hubs, _nearest(hubs, for_hubs))
    centres = np.resize(distinct, (count, sample.shape[1]))
    step = ceil_div(len(distinct), thread_count())
    shares = [distinct[start : start + step] for start in range(0, len(distinct), step)]
    for _ in range(_ROUNDS):
        cells_of = Centres.around(centres, hubs).cells_of
        _move(centres, distinct, np.concatenate(in_threads(cells_of, shares)))
    # A query's cells then tend to lie side by side, and can be read together.
    return Centres.around(centres[sorted_by(_nearest(hubs, centres), len(hubs))[0]], hubs)


def _nearest(centres: np.ndarray, codes: np.ndarray) -> np.ndarray:
    every_centre = frozen(np.arange(len(centres), dtype=np.int32)[None])
    return nearest_centres(frozen(codes), np.array([0, len(codes)], np.int64), every_centre, frozen(centres))


def _move(centres: np.ndarray, codes: np.ndarray, owners: np.ndarray) -> None:
    take_majorities(frozen(codes), *sorted_by(owners, len(centres)), centres)
