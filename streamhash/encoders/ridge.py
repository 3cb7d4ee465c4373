"""Ridge hashing: regress the distributions, and cut the space of the predictions into codes.

A linear regression takes one pass. With a kernel, a pass that draws a sample comes first.

The cuts follow the principal axes of the predictions, and trials choose their settings. Stored rows are coded by a
regression that has seen their labels, and queries are not. On small or noisy data that makes neighbours look more alike
than they are. So each trial refits the regression without its held-out rows, and predicts them just as the model would.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator

from streamhash.arrays.blocks import Matrix
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.encoders.base import Encoder, Learned
from streamhash.encoders.diagnostics import nothing_learned
from streamhash.encoders.linear import KernelHash, LinearHash, composed, cut_along, orientation, orthogonal_directions
from streamhash.errors import warn
from streamhash.index.votes import mean_labels_among
from streamhash.learning.copies import count_distinct, distinct_rows, find_originals
from streamhash.learning.landmarks import COPIES_OF_POINTS, Landmarks, column_statistics
from streamhash.learning.regression import Product, Ridge, inverse_deviations, moments_of_batches, regression_bytes
from streamhash.learning.sampling import draw_sample, pick_rows, rows_at
from streamhash.metrics import PER_ROW
from streamhash.runtime.blocks import batches_of, read_batches
from streamhash.runtime.budget import COPIES_OF_BLOCK, current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.scratch import ScratchBlocks, Workspace
from streamhash.runtime.threads import in_threads

logger = logging.getLogger(__name__)

# These limits shape the model, so they must not follow the budget.
_SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 240_000_000
_TRIAL_ROWS, _TRIAL_LANDMARKS = 4000, 600  # on which the kernel's scale is chosen
_CENTRING_ROUNDS = 2

_MAX_BANDWIDTH_STEPS = 5  # each is a factor of √2
_MIN_BANDWIDTH_GAIN = 0.0005  # of the error, for a further step
_COLUMN_VECTORS = 11  # means, variances, scales and the like, each with a number for every feature

_MIN_DEVIATION = 1e-12  # predictions that vary less are all the same but for rounding
_MAJOR_SHARE = 0.05  # of the largest deviation. Whitening would blow up the noise along lesser axes.

_FOLDS, _MAX_HELD_OUT, _MIN_ROWS = 5, 6000, 10
_MAX_TRIAL_BITS = 512
_SHRINKAGES = [0.35, 1.0, 4.0]  # times the regression's own best strength; neighbours smooth too, so less often wins
_NEIGHBOURS = sorted({round(1.6**power) for power in range(2, 22)})
_USUAL_NEIGHBOURS = 300  # more are tried only while the most is the best
_PLAIN_GAIN = 10  # standard errors, beyond which a gain is taken at its face value
_SIGNIFICANT_GAIN = 3  # standard errors, which the best of all trials rarely reaches on pure noise
_MIN_LABELS_AT_ONCE = 8  # each set of labels costs a search


class Regression(NamedTuple):
    """A regression on all rows, and a sample of them on which to tune."""

    ridge: Ridge
    # The sampled rows. With a kernel, their inputs are their similarities to the `landmarks`.
    inputs: Reader
    labels: Reader
    originals: np.ndarray  # for each sampled row, the first one that it is a copy of
    standardized: bool  # whether the columns were standardised
    landmarks: Landmarks | None = None


class Design(NamedTuple):
    """How cuts are laid out. Many bits for each dimension want them spread wide, and few want them near the median."""

    whitening: float  # 0 keeps the predictions' shape, and 1 gives each of their principal axes the same weight
    spread: float  # the share of the quantiles that the cuts cover


_DESIGNS = [Design(0, 1), Design(0.5, 1), Design(0, 0.6), Design(0.5, 0.5), Design(0.25, 0.2), Design(0, 0.1)]


class Tuned(NamedTuple):
    """The chosen settings, and whether the held-out rows were predicted clearly better than by the mean."""

    strength: float
    design: Design
    n_neighbors: int
    beats_mean: bool
    held_out_loss: float | None = None  # the KL divergence


def learn_ridge(
    rows: Rows,
    n_bits: int,
    kernel: str,
    standardize: bool | Literal["auto"],
    n_landmarks: int,
    n_neighbors_is_given: bool,
    random: Generator,
    regressions: list[Regression] | None,
) -> Learned:
    """Regress, tune the cuts and the number of neighbours on held-out rows, and place the cuts.

    Fits that differ only in `n_bits` can pass the same `regressions`, where the first leaves its own for the others.
    """
    seed, n_labels = int(random.integers(2**32)), rows.columns["labels"].reader.shape[1]
    scalings = [False, True] if standardize == "auto" else [bool(standardize)]  # of two, the better is taken
    regressions = [] if regressions is None else regressions
    with Workspace() as workspace:
        workspace.require({"the bits' directions": 8 * n_bits * n_labels}, "Use fewer bits")
        if not regressions and kernel == "rbf":
            regressions.append(_regress_on_landmarks(rows, scalings, n_landmarks, random, workspace))
        elif not regressions:
            regressions.append(_regress_linearly(rows, scalings, random, workspace))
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


def _regress_linearly(rows: Rows, scalings: list[bool], random: Generator, workspace: Workspace) -> Regression:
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

    scales = [inverse_deviations(sums.scatter.diagonal()[:width]) if scaled else None for scaled in scalings]
    solve = partial(Ridge, sums, n_labels, n_distinct=count_distinct(originals, rows.n))
    fits = in_threads(solve, scales, current_budget().tasks_at_once(regression_bytes(width, n_labels)))
    best = _best_scaling(scalings, [fit.error for fit in fits])
    return Regression(fits[best], features, labels, originals, scalings[best])


def _regress_on_landmarks(
    rows: Rows, scalings: list[bool], n_landmarks: int, random: Generator, workspace: Workspace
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
    sums = rows.reduce(landmarks.moments, ["features", "labels"], result_bytes=8 * (len(landmarks) + n_labels) ** 2)
    ridge = landmarks.ridge(sums, count_distinct(originals, rows.n))
    inputs = workspace.compute("the sample's similarities", landmarks, features, len(landmarks))
    return Regression(ridge, inputs, labels, originals, scaled, landmarks)


def _place_landmarks(features: Reader, labels: Reader, size: int, scalings: list[bool]) -> tuple[Landmarks, bool]:
    """Return `size` landmarks for distinct rows in random order, and whether they standardise the columns."""
    mean, variances = column_statistics(features)
    _check_squares(variances)
    trial_rows = np.arange(min(features.shape[0], _TRIAL_ROWS))
    n_points = min(size, _TRIAL_LANDMARKS, features.shape[0])
    trial = rows_at(features, trial_rows), rows_at(labels, trial_rows), features.read(0, n_points), mean, variances
    task_bytes = regression_bytes(n_points, labels.shape[1], penalised=True)
    task_bytes += 8 * (n_points * int(features.values_per_row) + _COLUMN_VECTORS * features.shape[1])
    found = in_threads(partial(_best_scale, *trial), scalings, current_budget().tasks_at_once(task_bytes))
    best = _best_scaling(scalings, [error for error, _ in found])
    scale = found[best][1]
    del trial, found, variances

    landmarks = Landmarks(features.read(0, size), mean, scale)
    if size < features.shape[0]:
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


def _best_scaling(scalings: list[bool], errors: Sequence[float]) -> int:
    """Return the place of the lower of one or two errors. The first wins if only rounding tells them apart."""
    logger.info("The cross-validation errors for standardize=%s are %s", scalings, errors)
    return 1 if errors[-1] < (1 - 1e-9) * errors[0] else 0


class Components(NamedTuple):
    """The predictions for a sample, as their coordinates on the major principal axes."""

    scores: Reader  # those coordinates, for every row of the sample
    deviations: np.ndarray  # the standard deviation along each axis, largest first
    stored: np.ndarray  # the numbers of the rows that the axes and the cuts are fitted on

    def cuts(self, n_bits: int, design: Design, seed: int) -> LinearHash:
        """Return a hash of the scores."""
        random, origin = np.random.default_rng(seed), np.zeros(len(self.deviations))
        if not self.deviations.any():
            return LinearHash(origin, np.zeros((len(origin), n_bits)), np.zeros(n_bits))
        weights = (self.deviations / self.deviations[0]) ** -design.whitening
        directions = weights[:, None] * orthogonal_directions(len(weights), n_bits, random)
        return cut_along(rows_at(self.scores, self.stored), origin, directions, design.spread, random)


def principal_components(
    inputs: Reader, centre: np.ndarray, weights: Sequence[np.ndarray], stored: np.ndarray, in_memory: bool
) -> list[tuple[Components, np.ndarray]]:
    """Return the components of (inputs − centre) @ weights for each matrix of weights, with their axes as columns.

    Unless `in_memory`, the scores are computed from the inputs whenever they are read.
    """
    bases, factors = zip(*map(_factorised, weights), strict=True)
    predictions: list[Reader] = [Product(inputs, centre, factor) for factor in factors]
    if in_memory:  # one product serves all matrices
        product = Product(inputs, centre, np.hstack(factors))
        whole = np.empty(product.shape)
        for batch in batches_of(product):
            whole[batch] = product.read(batch.start, batch.stop)
        predictions = [ArrayReader(columns) for columns in np.hsplit(whole, len(factors))]

    found = []
    for basis, factor, rows in zip(bases, factors, predictions, strict=True):
        deviations, rotation = _major_axes(rows_at(rows, stored))
        axes = rotation if basis is None else basis @ rotation
        signs = orientation(axes)
        scores: Reader = Product(inputs, centre, factor @ rotation * signs)
        if in_memory:
            scores = ArrayReader(rows.read(0, rows.shape[0]) @ (rotation * signs))
        found.append((Components(scores, deviations, stored), axes * signs))
    return found


def _factorised(weights: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """With fewer inputs than labels, return a basis of the predictions' subspace and the weights that map into it."""
    if weights.shape[0] >= weights.shape[1]:
        return None, weights
    basis, triangle = np.linalg.qr(weights.T)
    return basis, np.ascontiguousarray(triangle.T)


def _major_axes(points: Reader) -> tuple[np.ndarray, np.ndarray]:
    """Return the deviations along the major principal axes, largest first, and those axes as columns."""
    sums = moments_of_batches([batch] for batch in read_batches(points))
    squares, axes = np.linalg.eigh(sums.scatter)
    deviations = np.sqrt(np.maximum(squares, 0) / sums.n)
    if deviations[-1] < _MIN_DEVIATION:
        return np.zeros(1), axes[:, -1:]
    major = np.flatnonzero(deviations > _MAJOR_SHARE * deviations[-1])[::-1]
    return deviations[major], axes[:, major]


def tune(regression: Regression, n_bits: int, seed: int) -> Tuned:
    """Choose the ridge strength, then the design of the cuts, and then the number of neighbours."""
    ridge = regression.ridge
    if len(distinct_rows(regression.originals)) < _MIN_ROWS:
        return Tuned(ridge.strength, _DESIGNS[0], ridge.n, beats_mean=False)
    with Workspace() as workspace:
        trials = _Trials(regression, n_bits, seed, workspace)
        every_k = [k for k in _NEIGHBOURS if k < trials.max_neighbours]
        ks = [k for k in every_k if k <= _USUAL_NEIGHBOURS]
        tried = {(number, _DESIGNS[0]): trials.losses(number, _DESIGNS[0], ks) for number in range(len(_SHRINKAGES))}

        def priced(setting: tuple[int, Design]) -> float:
            """The best of many noisy trials flatters itself, so each departure from the first setting has a price."""
            departures = sum(chosen != first for chosen, first in zip(setting, (0, _DESIGNS[0]), strict=True))
            return tried[setting].min().round(9) + departures * 0.25 / np.sqrt(trials.n_queries)

        shrinkage, _ = min(tried, key=priced)
        tried |= {(shrinkage, design): trials.losses(shrinkage, design, ks) for design in _DESIGNS[1:]}
        shrinkage, design = min(tried, key=priced)
        losses = tried[shrinkage, design]
        while losses.argmin() == len(losses) - 1 < len(every_k) - 1:
            losses = trials.losses(shrinkage, design, every_k[: len(losses) + 4])
    best = every_k[losses.round(9).argmin()] if losses.min() < 0 else trials.max_neighbours
    k = _for_all_rows(best, trials.max_neighbours, ridge)
    divergence = trials.divergences.get((shrinkage, design, best), trials.mean_divergence)
    return Tuned(ridge.strength * _SHRINKAGES[shrinkage], design, k, trials.beats_mean, float(f"{divergence:.4g}"))


def _for_all_rows(k: int, among: int, ridge: Ridge) -> int:
    """Scale a number of neighbours that was tuned `among` some rows to all rows.

    A k that is most of the sample stays that share of all rows. A small one gains little by growing.
    """
    scaled = round(k * (ridge.n / among) ** np.sqrt(k / among))
    return min(scaled, max(k, 1000)) if ridge.n > 200 * len(ridge.centre) else scaled


class _Fold(NamedTuple):
    """The numbers of the rows that are predicted, of those with their copies, and of all other rows."""

    queries: np.ndarray
    held_out: np.ndarray
    stored: np.ndarray


def _folds(originals: np.ndarray, seed: int) -> Iterator[_Fold]:
    order = np.random.default_rng(seed).permutation(len(originals))
    for queries in np.array_split(order[originals[order] == order][:_MAX_HELD_OUT], _FOLDS):
        is_held_out = np.isin(originals, queries)
        yield _Fold(queries, np.flatnonzero(is_held_out), np.flatnonzero(~is_held_out))


class _Trials:
    """Tries settings on the same folds."""

    def __init__(self, regression: Regression, n_bits: int, seed: int, workspace: Workspace) -> None:
        ridge, inputs, labels = regression.ridge, regression.inputs, regression.labels
        self._n_bits, self._seed = min(n_bits, _MAX_TRIAL_BITS), seed
        self._folds = list(_folds(regression.originals, seed))
        self.n_queries = sum(len(fold.queries) for fold in self._folds)
        self.max_neighbours = min(len(fold.stored) for fold in self._folds)
        self.beats_mean = False  # whether any trial so far was clearly better than predicting the mean
        # The held-out KL divergence of each shrinkage, design and k so far.
        self.divergences: dict[tuple[int, Design, int], float] = {}

        (n_rows, n_inputs), n_labels = inputs.shape, labels.shape[1]
        prediction_bytes = 8 * n_rows * min(n_inputs, n_labels) * len(_SHRINKAGES)
        in_memory = workspace.reserve("the trials' predictions", (_FOLDS + 1) * prediction_bytes)
        strengths = [ridge.strength * shrinkage for shrinkage in _SHRINKAGES]

        def refit(fold: _Fold) -> list[Components]:
            weights = ridge.without(rows_at(inputs, fold.held_out), rows_at(labels, fold.held_out), strengths)
            return [one for one, _ in principal_components(inputs, ridge.centre, weights, fold.stored, in_memory)]

        budget = current_budget()
        batch_bytes = COPIES_OF_BLOCK * budget.batch
        refit_bytes = batch_bytes + regression_bytes(n_inputs, n_labels) + (prediction_bytes if in_memory else 0)
        self._components = in_threads(refit, self._folds, budget.tasks_at_once(refit_bytes))

        # For each label a trial has the sample's column, the stored rows' copy, and the queries' means for each k.
        column_bytes = 8 * (2 * n_rows + (len(_NEIGHBOURS) + 4) * len(self._folds[0].queries))
        width = min(n_labels, max(_MIN_LABELS_AT_ONCE, budget.search_state // column_bytes))

        def read_columns(start: int) -> np.ndarray:
            return np.concatenate([batch[:, start : start + width].copy() for batch in read_batches(labels)])

        if width == n_labels:
            self._labels = ScratchBlocks(blocks=[labels.read(0, n_rows)], room=np.inf)
        else:  # a trial has room for only some of the columns at a time
            self._labels = ScratchBlocks(blocks=map(read_columns, range(0, n_labels, width)))
        code_bytes = 3 * n_rows * self._n_bits // 8
        self._threads = budget.tasks_at_once(batch_bytes + code_bytes + width * column_bytes)
        of_mean = (self._errors(fold, lambda labels: [labels.mean(0, keepdims=True)]) for fold in self._folds)
        self._baseline = np.concatenate([errors[0] for errors in of_mean], axis=1)
        self.mean_divergence = float(self._baseline[0].mean())

    def _errors(self, fold: _Fold, predict: Callable[[np.ndarray], Iterable[np.ndarray]]) -> np.ndarray:
        """Measure each prediction that a function makes from the stored rows' labels.

        The result has the shape (n_predictions, 2, n_queries), with the KL divergence and the Chebyshev distance.
        """
        divergence, chebyshev = np.zeros(1), np.zeros(1)
        for labels in self._labels:
            true, predictions = labels[fold.queries], predict(labels[fold.stored])
            divergence = divergence + [PER_ROW["kl_divergence"](true, predicted) for predicted in predictions]
            chebyshev = np.maximum(chebyshev, [PER_ROW["chebyshev"](true, predicted) for predicted in predictions])
            del labels, predictions
        return np.stack([divergence, chebyshev], axis=1)

    def losses(self, shrinkage: int, design: Design, ks: list[int]) -> np.ndarray:
        """Return the held-out loss for each k, relative to the mean's. It is negative where the mean is beaten."""

        def errors(number: int) -> np.ndarray:
            fold, components = self._folds[number], self._components[number][shrinkage]
            cuts = components.cuts(self._n_bits, design, self._seed)
            codes = np.concatenate([cuts.encode(batch) for batch in read_batches(components.scores)])
            stored, queries = codes[fold.stored], codes[fold.queries]
            return self._errors(fold, lambda labels: mean_labels_among(stored, labels, queries, ks))

        excess = np.concatenate(in_threads(errors, range(_FOLDS), self._threads), axis=2) - self._baseline
        for k, mean_excess in zip(ks, excess[:, 0].mean(axis=1), strict=True):
            self.divergences[shrinkage, design, k] = self.mean_divergence + float(mean_excess)
        excess /= np.maximum(self._baseline.mean(axis=1, keepdims=True), 1e-12)
        change, standard_error = excess.mean(axis=2), excess.std(axis=2) / np.sqrt(self.n_queries)
        self.beats_mean |= bool((change < -_SIGNIFICANT_GAIN * standard_error - 1e-3)[:, 0].any())

        # A gain that is not plain counts only beyond its uncertainty, and the fewer the rows, the less so.
        is_plain = change <= -_PLAIN_GAIN * standard_error
        caution = np.where(is_plain, 0, (0.5 + 15 / np.sqrt(self.n_queries)) * standard_error)
        divergence, chebyshev = (change + caution).T
        losses = np.where(divergence > 0, divergence, (divergence + chebyshev) / 2)
        tried = _SHRINKAGES[shrinkage], design, losses.min(), ks[losses.argmin()]
        logger.info("With %g times the strength and %s, the least loss is %.4f, at k = %d", *tried)
        return losses
