"""What a pass can note about the rows at almost no cost, to tell afterwards whether a fit has found anything."""

from dataclasses import dataclass

import numpy as np

from streamhash.arrays.types import Block, Matrix
from streamhash.learning.extremes import Extremes, distances_from
from streamhash.learning.sampling import pick_rows, picked
from streamhash.runtime.passes import Rows

_MAX_ROWS, _MAX_BYTES = 1000, 2_000_000
_MIN_SPARSE_ROWS = 200  # the size of a sparse row may be unknown, and is then far overrated
_MIN_SENT_ROWS, _SENT_ONE_IN = 100, 200  # few rows pass from a cluster's workers to the client


def survey_picks(rows: Rows) -> np.ndarray:
    """Return the rows that a survey keeps. The user's random generator is left alone."""
    features, labels = rows.columns["features"], rows.columns["labels"]
    size = int(_MAX_BYTES / (features.row_bytes + 8 * labels.reader.shape[1]))
    least = _MIN_SPARSE_ROWS if features.reader.sparse else 1
    size = min(_MAX_ROWS, max(least, size))
    if rows.executor.remote:
        size = min(size, max(_MIN_SENT_ROWS, rows.n // _SENT_ONE_IN))
    return pick_rows(rows.n, size, np.random.default_rng(0))


@dataclass(frozen=True)
class Survey:
    """Notes on some rows. Those of consecutive blocks add up.

    Attributes
    ----------
    feature_squares, target_squares
        The sums of the squares of the centred features, and of the targets.
    extremes
        The rows that are farthest apart.
    shares
        The features and targets of the picked rows.
    """

    feature_squares: float
    target_squares: float
    extremes: Extremes
    shares: list[list[Block]]

    @classmethod
    def of(
        cls, features: Matrix, targets: np.ndarray, centre: np.ndarray, picks: np.ndarray, first_row: int
    ) -> "Survey":
        """Take notes on a block."""
        distances = distances_from(centre, features)
        extremes, shares = Extremes.of(features, first_row, distances), picked(picks, first_row, features, targets)
        with np.errstate(over="ignore"):
            return cls(float(distances.sum()), float(np.vdot(targets, targets)), extremes, shares)

    def __add__(self, later: "Survey") -> "Survey":
        return Survey(
            self.feature_squares + later.feature_squares,
            self.target_squares + later.target_squares,
            self.extremes + later.extremes,
            self.shares + later.shares,
        )
