"""Tell the user when a fit has learned nothing.

Every method words the warning in the same way. BC-LDL holds out no rows, so it is judged from a survey that its
second pass takes at almost no cost.
"""

import logging
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import Block, Matrix, as_dense, is_sparse
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.encoders.linear import LinearHash
from streamhash.errors import warn
from streamhash.index.votes import mean_labels_among
from streamhash.learning.landmarks import column_statistics
from streamhash.learning.sampling import Extremes, joined, pick_rows, squared_distances
from streamhash.runtime.passes import Rows

logger = logging.getLogger(__name__)

_FEW_ROWS = 50

# The rows that a survey keeps.
_MAX_ROWS, _USUAL_BYTES = 1000, 400_000  # copying more would show in the time of a small fit
_MIN_ROWS, _MAX_BYTES = 32, 4_000_000
_MIN_SPARSE_ROWS = 200  # the size of a sparse row may be unknown, and is then far overrated
_MIN_SENT_ROWS, _SENT_ONE_IN = 100, 200  # few rows pass from a cluster's workers to the client
_SUSPECT_SQUARES = 50  # times the mean square. Extreme rows exceed it even if they are 1% of all.

# The tests of whether the features go with the labels.
_PLAIN_RATIO = 12  # noise gives a χ² variable with mean 1, which even at one degree of freedom stays below this
_SIGNIFICANT = 2.5  # standard errors
_MIN_TESTED_ROWS = 20  # fewer give no estimate of a standard error
_PAIRED_ROWS = 200  # whose pairs show how much chance correlation varies
_NEIGHBOURS = 10


def nothing_learned(finding: str, features: Reader, labels: Reader, n_rows: int) -> str:
    """Return a finding with its likely cause, as a sample of the features and the labels shows it."""
    if n_rows < _FEW_ROWS:
        cause = f"With only {n_rows} to learn from, it may need more examples."
    elif not (column_statistics(labels)[1] > 1e-24).any():
        cause = "The labels seem to be the same throughout. Check that the right columns were taken as labels."
    elif not column_statistics(features)[1].any():
        cause = "The features seem to be the same throughout. Check that the right columns were taken as features."
    else:
        cause = "The features may say nothing about the labels, be in another order than they are, or be drowned by"
        cause += " a column of far larger values."
    return f"The fit seems to have learned nothing: {finding}. {cause}"


def survey_picks(rows: Rows) -> np.ndarray:
    """Return the rows that a survey keeps. The user's random generator is left alone."""
    features, labels = rows.columns["features"], rows.columns["labels"]
    row_bytes = features.row_bytes + 8 * min(labels.reader.shape[1], labels.row_bytes)
    least = _MIN_SPARSE_ROWS if features.reader.sparse else min(_MIN_ROWS, int(_MAX_BYTES / row_bytes))
    size = min(_MAX_ROWS, max(1, least, int(_USUAL_BYTES / row_bytes)))
    if rows.executor.remote:
        size = min(size, max(_MIN_SENT_ROWS, rows.n // _SENT_ONE_IN))
    return pick_rows(rows.n, size, np.random.default_rng(0))


class RowSurvey(NamedTuple):
    """What BC-LDL's second pass finds in some rows. Those of consecutive blocks add up."""

    correlation: np.ndarray  # of the targets with the centred features and a column of ones
    # The sums of the squares of the centred features, and of the targets.
    feature_squares: float
    target_squares: float
    extremes: Extremes  # the rows that are farthest apart
    shares: list[list[Block]]  # the features and targets of the picked rows


def check_fit(hasher: LinearHash, survey: RowSurvey, source: Reader, n_rows: int) -> None:
    """Refuse BC-LDL's hash if one of its `n_rows` of `source` is extreme, and warn if it is of no use."""
    features, targets = joined(survey.shares)
    apart = squared_distances(survey.extremes.rows)[1]
    if apart >= min(_SUSPECT_SQUARES, n_rows / 2) * survey.feature_squares / n_rows:  # they deserve a closer look
        survey.extremes.refuse(ArrayReader(features), n_rows, source)
    if targets.shape[1] > 1 and (finding := _find_fault(hasher, survey, features, targets, n_rows)):
        warn(nothing_learned(finding, ArrayReader(features), ArrayReader(targets), n_rows))


def _find_fault(
    hasher: LinearHash, survey: RowSurvey, features: Matrix, targets: np.ndarray, n_rows: int
) -> str | None:
    """Return what shows that a hash is of no use, if anything does. The features and targets are the survey's."""
    code = hasher.encode(features[:1])
    if all((hasher.encode(rows) == code).all() for rows in (features[:16], survey.extremes.rows, features)):
        return "all rows have the same code"
    if len(targets) < _MIN_TESTED_ROWS:
        return None

    # If the rows were shuffled against their labels, the squared correlation would have the mean `by_chance`.
    correlation, target_sums = survey.correlation[:, :-1], survey.correlation[:, -1]
    target_variance = (survey.target_squares - target_sums @ target_sums / n_rows) / (n_rows - 1)
    by_chance = survey.feature_squares * float(target_variance)
    if not 1e-200 < by_chance < 1e200:  # the squares have vanished or overflowed
        return None
    ratio = np.einsum("ij,ij->", correlation, correlation) / by_chance
    logger.info("The squared correlation of features and labels is %.3g times what chance would give", ratio)
    if ratio > _PLAIN_RATIO:
        return None
    feature_overlap = _overlap(features, hasher.centre, survey.feature_squares / n_rows)
    target_overlap = _overlap(targets, target_sums / n_rows, target_variance)
    if ratio > 1 + _SIGNIFICANT * np.sqrt(2 * feature_overlap * target_overlap):
        return None

    # Codes that were placed by chance still divide a few dimensions finely enough for a pattern that is not linear.
    flattery = 2 / (1 + n_rows * feature_overlap)
    if _neighbours_agree(hasher.encode(features), targets, flattery):
        return None
    return "the features go with the labels no more than by chance"


def _overlap(rows: Matrix, centre: np.ndarray, variance: float) -> float:
    """Return the mean squared product of two centred rows, over the squared variance.

    That is one over the number of dimensions in which the rows effectively vary.
    """
    rows = rows[:: 1 + rows.shape[0] // _PAIRED_ROWS]
    if is_sparse(rows):
        rows = rows.astype(np.float64)
        shifts = rows @ centre
        products = as_dense(rows @ rows.T) - shifts - shifts[:, None] + centre @ centre
    else:
        centred = rows - centre
        products = centred @ centred.T
    return float(np.mean((products[np.triu_indices(len(products), 1)] / variance) ** 2))


def _neighbours_agree(codes: np.ndarray, targets: np.ndarray, flattery: float) -> bool:
    """Say whether rows with near codes have like targets, by more than the share that fitting to them explains."""
    targets = targets - targets.mean(axis=0)
    halves = [(codes[start::2].copy(), targets[start::2].copy()) for start in (0, 1)]
    pairs = halves, halves[::-1]
    votes = [(own, mean_labels_among(*stored, queries, [_NEIGHBOURS])[0]) for (queries, own), stored in pairs]
    agreement = np.concatenate([np.einsum("ij,ij->i", *pair) for pair in votes])
    standard_error = np.sqrt(2 * agreement.var() / len(agreement))  # each pair of neighbours counts twice
    return bool(agreement.mean() > flattery * targets.var(axis=0).sum() + _SIGNIFICANT * standard_error)
