"""Learn the hash function of BC-LDL (Wang and Geng, IJCAI 2018)."""

from dataclasses import replace
from functools import partial

import numpy as np

from streamhash.arrays.blocks import Matrix, as_features, csr_parts, is_sparse, require_finite
from streamhash.encoders.base import Learned
from streamhash.encoders.diagnostics import RowSurvey, check_fit, survey_picks
from streamhash.encoders.linear import LinearHash, orientation
from streamhash.kernels.jit import frozen
from streamhash.kernels.sums import signed_sum_dense, signed_sum_sparse, weighted_sums
from streamhash.learning.sampling import Extremes, draw_sample, pick_rows, picked, squared_distances
from streamhash.runtime.blocks import Column
from streamhash.runtime.budget import current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.scratch import Workspace
from streamhash.runtime.threads import single_blas
from streamhash.settings import option

_ROUNDING = 1e-12  # a share of a length that is put down to rounding
_SPARE_VECTORS = 6  # the centre, a direction, a signed sum, and temporaries
_COPIES_OF_MATRIX = 3  # itself, the eigensolver's copy and an update
_COPIES_OF_SUM = 5  # the sum so far, a block's before and after its last column, their sum, and one just freed


def learn_bcldl(rows: Rows, n_bits: int, max_samples: int | None, random: np.random.Generator) -> Learned:
    """Learn the bits from all rows, or from `max_samples` of them. Only that sample is random."""
    features, labels = rows.columns["features"].reader, rows.columns["labels"].reader
    size, n_blocks = min(rows.n, max_samples or rows.n), sum(len(part) - 1 for part in rows.parts)
    needed, room = size * sum(rows.columns[name].row_bytes for name in ("features", "labels")), current_budget().cache
    if size < rows.n and needed > room and not features.sparse:  # a sample is there to stay in memory
        raise ValueError(
            f"A sample of {size} rows takes {needed / 1e6:,.1f} MB, but the budget has {room / 1e6:,.1f} MB for it. "
            f"Lower max_samples, or raise {option('memory')}."
        )
    with Workspace() as workspace:
        needs = _needs(size, features.shape[1], labels.shape[1], n_bits, n_blocks)
        workspace.require(needs, "Use fewer features, labels or bits")
        if size == rows.n:
            rows.keep("features")
            hasher, survey = _learn_bits(rows, n_bits)
        else:
            picks = pick_rows(rows.n, size, random)
            sample = draw_sample(rows, picks, workspace)
            columns = {"features": Column(sample.features, as_features), "labels": Column(sample.labels, np.asarray)}
            with Rows(columns) as sampled:
                hasher, survey = _learn_bits(sampled, n_bits)
            survey = survey._replace(extremes=replace(survey.extremes, numbers=picks[survey.extremes.numbers]))
        check_fit(hasher, survey, features, size)
    return Learned(hasher, {})


def _learn_bits(rows: Rows, n_bits: int) -> tuple[LinearHash, RowSurvey]:
    """Learn each bit as the direction that best explains what the earlier bits left of the label similarity.

    In the paper's symbols the targets are D̄, `correlation` is M = X̄ᵀD̄, `residual` is G, `direction` is w, and the
    signed sum is v = X̄ᵀA. X̄ is the centred features with a column of ones. The similarity S = D̄D̄ᵀ is never formed.
    """
    both, vector_bytes = ["features", "labels"], 8 * rows.columns["features"].reader.shape[1]
    centre, mean_labels = (total / rows.n for total in rows.reduce(_totals, both, result_bytes=vector_bytes))
    work = partial(_survey, centre, mean_labels, survey_picks(rows))
    survey = RowSurvey(*rows.reduce(work, both, numbered=True, result_bytes=vector_bytes * len(mean_labels)))
    correlation, directions = survey.correlation, np.zeros((len(centre) + 1, n_bits))
    if correlation.any():
        residual = _LowRank(len(directions), len(correlation) + n_bits, unit=max(correlation.max(), -correlation.min()))
        for column in correlation:
            residual.add_outer(column, n_bits)
        for bit in range(n_bits):
            directions[:, bit] = direction = residual.top_eigenvector()
            if bit + 1 < n_bits:
                signed_sum = partial(_signed_sum, centre, direction)
                residual.add_outer(rows.reduce(signed_sum, ["features"], result_bytes=vector_bytes), -1)
    return LinearHash(centre, directions[:-1], -directions[-1]), survey


def _weighted_sums(features: Matrix, centre: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if is_sparse(features):
        sums = (features.T @ weights).T
        for row, total in zip(sums, weights.sum(axis=0), strict=True):
            row -= total * centre
        return sums
    return weighted_sums(frozen(features), frozen(centre), weights)


def _totals(features: Matrix, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (total,) = _weighted_sums(features, np.zeros(features.shape[1]), np.ones((len(labels), 1)))
    if not np.isfinite(total).all():
        require_finite(features)
        raise ValueError(f"The sum of features column {np.isfinite(total).argmin()} overflows. Scale it down.")
    return total, np.ascontiguousarray(labels.T).sum(axis=1)  # this way round, NumPy sums pairwise


def _survey(
    centre: np.ndarray, mean_labels: np.ndarray, picks: np.ndarray, features: Matrix, labels: np.ndarray, first_row: int
) -> RowSurvey:
    targets = labels - mean_labels
    lengths = np.sqrt(np.einsum("ij,ij->i", targets, targets))
    targets /= np.where(lengths > _ROUNDING, lengths, np.inf)[:, None]
    correlation = np.column_stack([_weighted_sums(features, centre, targets), targets.sum(axis=0)])
    distances, shares = squared_distances(features, centre), picked(picks, first_row, features, targets)
    with np.errstate(over="ignore"):
        squares = float(distances.sum())
    # A row can drag the centre so far that every distance from it overflows.
    extremes = Extremes.of(features, first_row, distances if np.isfinite(squares) else None)
    return RowSurvey(correlation, squares, float(np.vdot(targets, targets)), extremes, shares)


def _signed_sum(centre: np.ndarray, direction: np.ndarray, features: Matrix) -> np.ndarray:
    if is_sparse(features):
        return signed_sum_sparse(*csr_parts(features), frozen(centre), frozen(direction))
    return signed_sum_dense(frozen(features), frozen(centre), frozen(direction))


class _LowRank:
    """A sum of weighted outer products, held in an orthonormal basis of their vectors."""

    def __init__(self, size: int, max_vectors: int, unit: float) -> None:
        max_rank = min(size, max_vectors)
        self._basis, self._matrix = np.zeros((max_rank, size)), np.zeros((max_rank, max_rank))
        self._rank, self._unit = 0, unit

    def add_outer(self, vector: np.ndarray, weight: float) -> None:
        rest = vector = vector / self._unit  # so that squares neither overflow nor vanish
        basis = self._basis[: self._rank]
        for _ in range(2):  # the second round removes what rounding left of the first
            rest = rest - (basis @ rest) @ basis
        length = np.linalg.norm(rest)
        if self._rank < len(self._basis) and length > 100 * _ROUNDING * np.maximum(1, np.linalg.norm(vector)):
            self._basis[self._rank] = rest / length
            self._rank += 1
        coordinates = self._basis[: self._rank] @ vector
        self._matrix[: self._rank, : self._rank] += weight * np.outer(coordinates, coordinates)

    def top_eigenvector(self) -> np.ndarray:
        """Return the unit eigenvector of the largest eigenvalue."""
        from scipy.linalg import eigh

        rank = self._rank
        with single_blas():
            _, top = eigh(self._matrix[:rank, :rank], subset_by_index=[rank - 1] * 2, driver="evx", check_finite=False)
        vector = top[:, 0] @ self._basis[:rank]
        return vector * orientation(vector[:, None])


def _needs(n_rows: int, n_features: int, n_labels: int, n_bits: int, n_blocks: int) -> dict[str, float]:
    """Return the memory that learning takes beside its blocks."""
    vector, rank = 8 * (n_features + 1), min(n_features + 1, n_labels + n_bits, n_rows + 1)
    learning: dict[str, float] = {
        "the bits' directions": vector * (n_bits + _SPARE_VECTORS),
        "the correlation of features and labels": vector * n_labels,
        "the eigenproblem": vector * rank + _COPIES_OF_MATRIX * 8 * rank**2,
    }
    copies = _COPIES_OF_SUM if n_blocks > 1 else 2
    correlating: dict[str, float] = {"the correlation of features and labels": copies * vector * n_labels}
    return max(learning, correlating, key=lambda sizes: sum(sizes.values()))
