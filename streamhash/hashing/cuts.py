"""Hyperplanes in random directions, placed at quantiles of some rows."""

from typing import Any

import numpy as np

from streamhash.hashing.linear import oriented

_CUT_ROWS = 3000


def thinned(rows: Any) -> Any:
    """Enough of the rows to place a quantile."""
    return rows[:: 1 + rows.shape[0] // _CUT_ROWS]


def orthogonal_directions(size: int, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` random unit columns, in sets that are orthogonal, so that no two in a set ask the same."""
    sets = [np.linalg.qr(random.standard_normal((size, min(size, count))))[0] for _ in range(-(-count // size))]
    return np.hstack(sets)[:, :count]


def spread_quantiles(count: int, spread: float, random: np.random.Generator) -> np.ndarray:
    """Evenly spaced quantiles that cover `spread` around the median, in random order."""
    return 0.5 + spread * ((random.permutation(count) + 0.5) / count - 0.5)


def cut_between(projections: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """For each column, a threshold near its quantile. It lies between two rows, so rounding decides no bit."""
    thresholds = np.empty(len(quantiles))
    for bit, (values, quantile) in enumerate(zip(np.sort(projections.T), quantiles, strict=True)):
        gaps = np.flatnonzero(np.diff(values) > 1e-9 * (values[-1] - values[0]))
        if len(gaps):
            gap = gaps[np.abs(gaps + 1 - quantile * len(values)).argmin()]
            thresholds[bit] = (values[gap] + values[gap + 1]) / 2
        else:
            thresholds[bit] = np.inf
    return thresholds


def principal_axes(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The deviations along the axes that the points vary on, largest first, and those axes as columns."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(points.T, bias=True)))
    kept = np.flatnonzero(variances > 1e-9 * variances[-1])[::-1]
    return np.sqrt(variances[kept]), oriented(axes[:, kept])
