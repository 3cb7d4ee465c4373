"""Hyperplanes in random directions, placed at quantiles of some rows."""

import numpy as np

from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.readers import Reader
from streamhash.learning.regression import centred_product
from streamhash.learning.sampling import rows_at
from streamhash.learning.workspace import read_batches
from streamhash.runtime.budget import batches

_CUT_ROWS = 3000  # enough to place a quantile
COPIES_OF_DIRECTIONS = 6  # the random matrix, and what NumPy's QR decomposition makes of it


def orthogonal_directions(size: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Return `count` random unit columns. They come in orthogonal sets, so that no two in a set ask the same."""
    sets = np.linalg.qr(random.standard_normal((ceil_div(count, size), size, min(size, count))))[0]
    return sets[0] if len(sets) == 1 else np.hstack(list(sets))[:, :count]


def spread_quantiles(count: int, spread: float, random: np.random.Generator) -> np.ndarray:
    """Return evenly spaced quantiles that cover `spread` around the median, in random order."""
    return 0.5 + spread * ((random.permutation(count) + 0.5) / count - 0.5)


def cut_between(projections: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return a threshold near each column's quantile. It lies between two rows, so that rounding decides no bit."""
    thresholds = np.empty(len(quantiles))
    for bit, quantile in enumerate(quantiles):
        values = np.sort(projections[:, bit])
        gaps = np.flatnonzero(values[1:] - values[:-1] > 1e-9 * (values[-1] - values[0]))
        if len(gaps):
            gap = gaps[np.abs(gaps + 1 - quantile * len(values)).argmin()]
            thresholds[bit] = (values[gap] + values[gap + 1]) / 2
        else:
            thresholds[bit] = np.inf
    return thresholds


def place_thresholds(rows: Reader, centre: np.ndarray, directions: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return such a threshold for the centred rows' projections on each direction. A few thousand rows are used."""
    rows = rows_at(rows, np.arange(0, rows.shape[0], 1 + rows.shape[0] // _CUT_ROWS))
    thresholds = []
    for bits in batches(len(quantiles), rows.shape[0]):
        some = np.ascontiguousarray(directions[:, bits])
        projections = [centred_product(batch, centre, some) for batch in read_batches(rows)]
        thresholds.append(cut_between(np.concatenate(projections), quantiles[bits]))
    return np.concatenate(thresholds)
