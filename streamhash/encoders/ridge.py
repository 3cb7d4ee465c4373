"""Ridge hashing: regress the distributions, and cut the space of the predictions into codes.

A linear regression takes one pass. With a kernel, a pass that draws a sample comes first.
"""

import logging
from collections.abc import Sequence
from functools import cache, partial
from typing import Literal

import numpy as np

from streamhash.arrays.blocks import Matrix
from streamhash.arrays.readers import Reader
from streamhash.encoders.base import Encoder, Learned
from streamhash.encoders.diagnostics import nothing_learned
from streamhash.encoders.linear import KernelHash, LinearHash, composed
from streamhash.encoders.ridge_tuning import Regression, Tuned, principal_components, tune
from streamhash.errors import warn
from streamhash.learning.copies import count_distinct, distinct_rows, find_originals
from streamhash.learning.landmarks import COPIES_OF_POINTS, Landmarks, column_statistics
from streamhash.learning.regression import Ridge, inverse_deviations, moments_of_batches, regression_bytes
from streamhash.learning.sampling import draw_sample, pick_rows, rows_at
from streamhash.runtime.blocks import batches_of
from streamhash.runtime.budget import current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.scratch import Workspace
from streamhash.runtime.threads import in_threads

logger = logging.getLogger(__name__)


# These limits shape the model, so they must not follow the budget.
_SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 240_000_000
_TRIAL_ROWS, _TRIAL_LANDMARKS = 4000, 600  # on which the kernel's scale is chosen
_CENTRING_ROUNDS = 2

_MAX_BANDWIDTH_STEPS = 5  # each is a factor of √2
_MIN_BANDWIDTH_GAIN = 0.0005  # of the error, for a further step
_COLUMN_VECTORS = 11  # means, variances, scales and the like, each with a number for every feature


def learn_ridge(
    rows: Rows,
    n_bits: int,
    kernel: str,
    standardize: bool | Literal["auto"],
    n_landmarks: int,
    n_neighbors_is_given: bool,
    random: np.random.Generator,
    regressions: list[Regression] | None = None,
) -> Learned:
    """Regress, tune the cuts and the number of neighbours on held-out rows, and place the cuts.

    Fits that differ only in `n_bits` can pass the same list as `regressions`. The first leaves its regression there
    for the others.
    """
    seed, n_labels = int(random.integers(2**32)), rows.columns["labels"].reader.shape[1]
    scalings = [False, True] if standardize == "auto" else [bool(standardize)]
    regressions = [] if regressions is None else regressions
    with Workspace() as workspace:
        workspace.require({"the bits' directions": 8 * n_bits * n_labels}, "Use fewer bits")
        if not regressions and kernel == "linear":
            regressions.append(_regress_linearly(rows, scalings, random, workspace))
        elif not regressions:
            regressions.append(_regress_on_landmarks(rows, scalings, n_landmarks, random, workspace))
        regression = regressions[0]
        tuned = tune(regression, n_bits, seed)
        logger.info("Chose %s, with standardize=%s", tuned, regression.standardized)
        if n_labels > 1 and not (tuned.beats_mean or regression.ridge.beats_mean):
            finding = "it predicts held-out rows no better than the mean does"
            warn(nothing_learned(finding, regression.inputs, regression.labels, rows.n))
        encoder = _build_encoder(regression, tuned, n_bits, seed, workspace)
    chosen: dict[str, object] = {"n_neighbors": tuned.n_neighbors, "standardize": regression.standardized}
    if tuned.held_out_loss is not None and not n_neighbors_is_given:  # it is that of the tuned number
        chosen["held_out_loss"] = tuned.held_out_loss
    return Learned(encoder, chosen)


def _build_encoder(regression: Regression, tuned: Tuned, n_bits: int, seed: int, workspace: Workspace) -> Encoder:
    """Place the cuts on the whole sample, and join them to the regression."""
    ridge, inputs = regression.ridge, regression.inputs
    weights = ridge.weights(tuned.strength)
    in_memory = workspace.reserve("the sample's predictions", 2 * 8 * inputs.shape[0] * min(weights.shape))
    ((components, axes),) = principal_components(inputs, ridge.centre, [weights], np.arange(inputs.shape[0]), in_memory)
    cuts = components.cuts(n_bits, tuned.design, seed)
    linear = composed(ridge.centre, weights, LinearHash(np.zeros(len(axes)), axes @ cuts.directions, cuts.thresholds))
    return linear if regression.landmarks is None else KernelHash(regression.landmarks, linear)


def _regress_linearly(
    rows: Rows, scalings: Sequence[bool], random: np.random.Generator, workspace: Workspace
) -> Regression:
    """Regress the labels on the features. `scalings` says whether to standardise; of two, the better is taken."""
    source, n_labels = rows.columns["features"].reader, rows.columns["labels"].reader.shape[1]
    width = source.shape[1]
    advice = 'For this many features use RidgeHashLDL(kernel="rbf"), BCLDL or BCTable'
    workspace.require(_matrices(width, n_labels), advice if width > n_labels else "For this many labels use BCLDL")

    picks = pick_rows(rows.n, _sample_size(width + n_labels), random)
    sample = draw_sample(rows, picks, workspace, with_moments=True)
    sample.refuse_extreme_row(picks, source, any(scalings))
    features, labels, sums = sample.features, sample.labels, sample.moments
    _check_squares(sums.scatter)
    originals = find_originals(features, labels)

    variances = sums.scatter.diagonal()[:width]
    scales = [inverse_deviations(variances) if scaled else None for scaled in scalings]
    solve = partial(Ridge, sums, n_labels, n_distinct=count_distinct(originals, rows.n))
    fits = in_threads(solve, scales, current_budget().tasks_at_once(regression_bytes(width, n_labels)))
    best = _best_scaling(scalings, [fit.error for fit in fits])
    return Regression(fits[best], features, labels, originals, scalings[best])


def _regress_on_landmarks(
    rows: Rows, scalings: Sequence[bool], n_landmarks: int, random: np.random.Generator, workspace: Workspace
) -> Regression:
    """Regress the labels on each row's similarities to landmarks, which are chosen from a sample."""
    source, n_labels = rows.columns["features"].reader, rows.columns["labels"].reader.shape[1]
    n_landmarks = min(n_landmarks, rows.n)
    width = n_landmarks if source.sparse else max(source.shape[1], n_landmarks)
    size = min(rows.n, max(n_landmarks, _sample_size(width)))
    needs = _matrices(n_landmarks, n_labels) | {"column statistics": _COLUMN_VECTORS * 8 * source.shape[1]}
    size_is_known = not (source.sparse and source.on_dask)
    if size_is_known:
        needs |= _landmark_needs(source, n_landmarks, size)
    workspace.require(needs, "Lower n_landmarks")

    picks = pick_rows(rows.n, size, random)
    sample = draw_sample(rows, picks, workspace)
    if not size_is_known:
        workspace.require(_landmark_needs(sample.features, n_landmarks, size), "Lower n_landmarks")
    sample.refuse_extreme_row(picks, source, any(scalings))
    order = random.permutation(len(picks))
    features, labels = rows_at(sample.features, order), rows_at(sample.labels, order)
    originals = find_originals(features, labels)

    distinct = distinct_rows(originals)
    landmarks, scaled = _place_landmarks(rows_at(features, distinct), rows_at(labels, distinct), n_landmarks, scalings)
    result_bytes = 8 * (len(landmarks) + n_labels) ** 2
    sums = rows.reduce(landmarks.moments, ["features", "labels"], result_bytes=result_bytes)
    ridge = landmarks.ridge(sums, count_distinct(originals, rows.n))
    inputs = workspace.compute("the sample's similarities", landmarks, features, len(landmarks))
    return Regression(ridge, inputs, labels, originals, scaled, landmarks)


def _place_landmarks(
    features: Reader, labels: Reader, n_landmarks: int, scalings: Sequence[bool]
) -> tuple[Landmarks, bool]:
    """Return landmarks for distinct rows in random order, and whether they standardise the columns."""
    mean, variances = column_statistics(features)
    _check_squares(variances)
    trial_rows = np.arange(min(features.shape[0], _TRIAL_ROWS))
    n_points = min(n_landmarks, _TRIAL_LANDMARKS, features.shape[0])
    trial = rows_at(features, trial_rows), rows_at(labels, trial_rows), features.read(0, n_points), mean, variances
    task_bytes = regression_bytes(n_points, labels.shape[1], penalised=True)
    task_bytes += 8 * (n_points * int(features.values_per_row) + _COLUMN_VECTORS * features.shape[1])
    found = in_threads(partial(_best_scale, *trial), scalings, current_budget().tasks_at_once(task_bytes))
    best = _best_scaling(scalings, [error for error, _ in found])
    scale = found[best][1]
    del trial, found, variances

    landmarks = Landmarks(features.read(0, n_landmarks), mean, scale)
    if n_landmarks < features.shape[0]:
        for _ in range(_CENTRING_ROUNDS):
            landmarks = landmarks.centred_on(features)
    return landmarks, scalings[best]


def _best_scale(
    features: Reader, labels: Reader, points: Matrix, mean: np.ndarray, variances: np.ndarray, scaled: bool
) -> tuple[float, np.ndarray]:
    """Return the lowest error that a search over bandwidths finds, and the columns' scale with that bandwidth."""
    scale = inverse_deviations(variances) if scaled else np.ones(len(variances))
    scale /= np.sqrt(2 * (variances * scale**2).sum() or 1)  # the mean squared distance is now 1

    @cache
    def error(step: int) -> float:
        landmarks = Landmarks(points, mean, scale * 2 ** (step / 2))
        sums = moments_of_batches(
            (landmarks(features.read(batch.start, batch.stop)), labels.read(batch.start, batch.stop))
            for batch in batches_of(features, max(len(landmarks), labels.shape[1]))
        )
        found = landmarks.ridge(sums).error
        logger.debug("With standardize=%s and the scale times %.3g, the error is %g", scaled, 2 ** (step / 2), found)
        return found

    step = 0
    for direction in (1, -1):
        while abs(step + direction) <= _MAX_BANDWIDTH_STEPS:
            if not error(step + direction) < (1 - _MIN_BANDWIDTH_GAIN) * error(step):
                break
            step += direction
    return error(step), scale * 2 ** (step / 2)


def _sample_size(width: int) -> int:
    return max(1, min(_SAMPLE_ROWS, _SAMPLE_BYTES // (8 * width)))


def _matrices(n_inputs: int, n_labels: int) -> dict[str, float]:
    """Return the memory for the square matrices of the pass, of the solver and of tuning, which take turns."""
    width = n_inputs + n_labels
    return {f"the regression's {width} × {width} matrices": 8 * (6 * width**2 + 2 * n_inputs**2)}


def _landmark_needs(features: Reader, n_landmarks: int, sample_size: int) -> dict[str, float]:
    """Return the memory for the landmarks. Sparse ones are means of the sample, and can fill in to all its entries."""
    size = 8 * n_landmarks * features.shape[1]
    if features.sparse:
        size = min(2 * size, int(6 * sample_size * features.values_per_row))  # a value and its column take 12 bytes
    return {"the landmarks": COPIES_OF_POINTS * size}


def _check_squares(squares: np.ndarray) -> None:
    if not np.isfinite(squares).all():
        raise ValueError("The squares of the features overflow. Scale them down.")


def _best_scaling(scalings: Sequence[bool], errors: Sequence[float]) -> int:
    """Return the place of the lower of one or two errors. The first wins if only rounding tells them apart."""
    logger.info("The cross-validation errors for standardize=%s are %s", scalings, errors)
    return 1 if errors[-1] < (1 - 1e-9) * errors[0] else 0
