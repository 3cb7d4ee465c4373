"""The regression behind ridge hashing: one pass if it is linear, and a sampling pass first for a kernel."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.values import require_finite
from streamhash.learning.landmarks import Landmarks, column_statistics
from streamhash.learning.regression import Moments, Ridge, inverse_deviations, mapped_moments, moments
from streamhash.learning.sampling import joined, pick_rows, picked, take_sample
from streamhash.runtime.budget import batches, current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.threads import in_threads

_SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 240_000_000
_MATRICES = 8  # square matrices alive at once in a solve
_TRIAL_ROWS, _TRIAL_LANDMARKS = 4000, 600  # on which a kernel is chosen
_CENTRING_ROUNDS = 2
_JITTER = 1e-6  # lets landmarks repeat


class Regression(NamedTuple):
    ridge: Ridge
    inputs: Any  # of the sampled rows
    labels: np.ndarray
    standardized: bool
    landmarks: Landmarks | None = None


def _require_room(width: int, advice: str) -> None:
    if (needed := _MATRICES * 8 * width**2) > current_budget().total:
        raise ValueError(
            f"The regression's {width} × {width} matrices need {needed / 1e6:,.0f} MB, but the budget is "
            f"{current_budget().total / 1e6:,.0f} MB. {advice}, or raise streamhash.memory."
        )


def _sample_size(width: int) -> int:
    return max(1, min(_SAMPLE_ROWS, min(_SAMPLE_BYTES, current_budget().total // 4) // (8 * width)))


def _moments_and_sample(picks: np.ndarray, features: Any, labels: np.ndarray, first_row: int) -> tuple[Moments, list]:
    require_finite(features)
    return moments(features, labels), picked(picks, first_row, features, labels)


def _merged(first: tuple[Moments, list], second: tuple[Moments, list]) -> tuple[Moments, list]:
    return first[0].merged(second[0]), first[1] + second[1]


def linear_regression(rows: Rows, scalings: list[bool], random: np.random.Generator) -> Regression:
    """`scalings` says whether to standardise; of two answers, the one with the lower error is taken."""
    width, n_labels = (rows.columns[name].reader.shape[1] for name in ("features", "labels"))
    _require_room(width + n_labels, 'For this many features use RidgeHashLDL(kernel="rbf"), BCLDL or BCTable')
    work = partial(_moments_and_sample, pick_rows(rows.n, _sample_size(width + n_labels), random))
    sums, shares = rows.reduce(work, ["features", "labels"], _merged, numbered=True, result_bytes=8 * width**2)
    if not np.isfinite(sums.scatter).all():
        raise ValueError("The squares of the features overflow. Scale them down.")
    variances = sums.scatter.diagonal()[:width]
    scales = [inverse_deviations(variances) if scaled else None for scaled in scalings]
    at_once = 1 + (2 * _MATRICES * 8 * width**2 < current_budget().total)
    fits = in_threads(partial(Ridge, sums, n_labels), scales, at_once)
    best = int(fits[-1].error < (1 - 1e-9) * fits[0].error)
    features, labels = joined(shares)
    return Regression(fits[best], features, labels, scalings[best])


def kernel_ridge(sums: Moments, landmarks: Landmarks) -> Ridge:
    penalty = landmarks(landmarks.points) + _JITTER * np.eye(len(landmarks))
    return Ridge(sums, len(sums.mean) - len(landmarks), penalty=penalty)


def _choose_scale(features: Any, labels: np.ndarray, n_landmarks: int, scalings: list[bool]) -> tuple[np.ndarray, bool]:
    """The column scale, bandwidth included, whose regression on some rows has the lowest error."""
    mean, variances = column_statistics(features)
    features, labels, points = (
        features[:_TRIAL_ROWS],
        labels[:_TRIAL_ROWS],
        features[: min(n_landmarks, _TRIAL_LANDMARKS)],
    )

    def best_bandwidth(scaled: bool) -> tuple[float, np.ndarray]:
        scale = inverse_deviations(variances) if scaled else np.ones(len(variances))
        scale = scale / np.sqrt(2 * (variances * scale**2).sum() or 1)  # the mean squared distance is now 1
        errors: dict[int, float] = {}

        def error(step: int) -> float:
            if step not in errors:
                landmarks = Landmarks(points, mean, scale * 2 ** (step / 2))
                sums = mapped_moments(landmarks, len(landmarks), features, labels)
                errors[step] = kernel_ridge(sums, landmarks).error
            return errors[step]

        step = 0
        for direction in (1, -1):
            while abs(step + direction) <= 5 and error(step + direction) < 0.9995 * error(step):
                step += direction
        return error(step), scale * 2 ** (step / 2)

    found = in_threads(best_bandwidth, scalings)
    best = int(found[-1][0] < (1 - 1e-9) * found[0][0])
    return found[best][1], scalings[best]


def kernel_regression(rows: Rows, scalings: list[bool], n_landmarks: int, random: np.random.Generator) -> Regression:
    column, n_landmarks = rows.columns["features"], min(n_landmarks, rows.n)
    width = 0 if column.reader.sparse else column.reader.shape[1]
    _require_room(n_landmarks, "Lower n_landmarks")
    if 3 * 8 * n_landmarks * width > current_budget().total:
        raise ValueError(f"{n_landmarks} landmarks of {width} dense features do not fit the budget. Lower n_landmarks.")
    size = max(n_landmarks, _sample_size(max(width, n_landmarks)))
    features, labels = take_sample(rows, pick_rows(rows.n, size, random))
    order = random.permutation(len(labels))
    features, labels = features[order], labels[order]
    scale, scaled = _choose_scale(features, labels, n_landmarks, scalings)
    landmarks = Landmarks(features[:n_landmarks].copy(), column_statistics(features)[0], scale)
    for _ in range(_CENTRING_ROUNDS * (n_landmarks < len(labels))):
        landmarks = landmarks.centred_on(features)
    work = partial(mapped_moments, landmarks, len(landmarks))
    sums = rows.reduce(work, ["features", "labels"], Moments.merged, result_bytes=8 * n_landmarks**2)
    inputs = np.empty((len(labels), len(landmarks)))
    in_threads(lambda run: np.copyto(inputs[run], landmarks(features[run])), list(batches(*inputs.shape)))
    return Regression(kernel_ridge(sums, landmarks), inputs, labels, scaled, landmarks)
