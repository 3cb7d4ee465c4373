"""Projections of a row's features, whose signs say what the row is about."""

from functools import cached_property
from typing import Self

import numpy as np

from streamhash.arrays.types import Arrays
from streamhash.hashing.cuts import orthogonal_directions
from streamhash.kernels.chance import add_random_projections
from streamhash.kernels.jit import frozen
from streamhash.kernels.layers import multiply, to_panels
from streamhash.kernels.scaling import weigh_entries
from streamhash.learning.network.fitting import Fit
from streamhash.learning.network.inputs import Prepared

_WINDOWS = 4096  # on the pool. A column has two, so few columns share both, and the pool fits the first cache.
_POWER_ROUNDS, _ROTATION_ROUNDS = 3, 10
_MAX_ROTATED_BITS = 512  # a rotation takes the cube of its bits, and gains little with more
_COLUMNS_LIKE_TEXT = 64  # this many numeric columns say as much of a row as all of its sparse ones


class ContentProjection:
    """Adds the products of a row's numeric columns with `directions` to random projections of its sparse columns.

    The latter come from a `pool` of Gaussian numbers, which is empty if there are no such columns. Each column counts
    by the weight in `rarities` for its slot, and the last weight is for columns that have none.
    """

    def __init__(self, directions: np.ndarray, pool: np.ndarray, rarities: np.ndarray) -> None:
        self._directions, self._pool, self._rarities = (
            frozen(np.asarray(array, np.float32)) for array in (directions, pool, rarities)
        )

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, ...]]:
        return ContentProjection, tuple(self.arrays().values())

    def arrays(self) -> Arrays:
        """Return what is stored."""
        return {"content_directions": self._directions, "content_pool": self._pool, "rarities": self._rarities}

    @classmethod
    def rebuild(cls, arrays: Arrays) -> Self:
        """Make the projection again from what was stored."""
        return cls(arrays["content_directions"], arrays["content_pool"], arrays["rarities"])

    @cached_property
    def _panels(self) -> np.ndarray:
        return to_panels(self._directions)

    def project(self, rows: Prepared) -> np.ndarray:
        """Return a float32 for each row and bit."""
        n_numeric, n_bits = self._directions.shape
        projections = multiply(rows.dense, n_numeric, self._panels, n_bits)
        if len(self._pool):
            values = frozen(weigh_entries(rows.values, rows.slots, rows.starts, self._rarities))
            add_random_projections(values, rows.columns, rows.starts, self._pool, projections)
        return projections


def spread_for(n_dimensions: int) -> float:
    """Return the share of the quantiles that cuts should cover. In many dimensions, the median tells the most."""
    return min(0.9, 4 / np.sqrt(max(1, n_dimensions)))


def learn_projection(
    fit: Fit, rows: Prepared, n_bits: int, random: np.random.Generator
) -> tuple[ContentProjection, float]:
    """Return a projection for the first rows of a fit, and the share of the quantiles for its cuts to cover."""
    n_columns = len(fit.predictor.inputs.numeric)
    numbers = rows.dense[:, :n_columns]
    directions, spread = np.zeros((n_columns, n_bits)), 0.0
    if n_columns and n_bits:
        if n_bits <= min(*numbers.shape, _MAX_ROTATED_BITS):
            directions = _rotated_components(numbers - numbers.mean(axis=0), n_bits, random)
        else:
            directions, spread = orthogonal_directions(n_columns, n_bits, random), spread_for(n_columns)
    if not len(fit.predictor.inputs.slot_of):
        return ContentProjection(directions, np.empty(0), np.empty(0)), spread

    # The pool gives the projections of the sparse columns a variance of 1, and those of the others get their share.
    pool = random.standard_normal(_WINDOWS + n_bits, np.float32) / np.float32(np.sqrt(2))
    if directions.size and (deviation := np.sqrt((numbers @ directions.astype(np.float32)).var(axis=0).mean())):
        directions *= np.sqrt(min(1, n_columns / _COLUMNS_LIKE_TEXT)) / deviation
    # The root of the inverse document frequency finds neighbours that predict better, and are still near by cosine.
    shares = np.append(fit.slot_shares, 1 / fit.problem.folds.pages.n_rows)
    return ContentProjection(directions, pool, np.sqrt(1 - np.log(np.minimum(shares, 1)))), 0.0


def _rotated_components(rows: np.ndarray, n_bits: int, random: np.random.Generator) -> np.ndarray:
    """Return the leading principal axes of centred rows, turned so that their signs lose the least.

    This is iterative quantisation (Gong and Lazebnik, 2011). The axes come from a few rounds of subspace iteration.
    """
    axes = random.standard_normal((rows.shape[1], n_bits), np.float32)
    for _ in range(_POWER_ROUNDS):
        axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
    scores, rotation = rows @ axes, orthogonal_directions(n_bits, n_bits, random).astype(np.float32)
    for _ in range(_ROTATION_ROUNDS):
        left, _, right = np.linalg.svd(scores.T @ np.sign(scores @ rotation))
        rotation = left @ right
    return axes @ rotation
