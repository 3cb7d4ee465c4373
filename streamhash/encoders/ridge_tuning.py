"""Ridge hashing's cuts along the principal axes of its predictions, and the trials that choose their settings.

Stored rows are coded by a regression that has seen their labels, and queries are not. On small or noisy data
that makes neighbours look more alike than they are. So each trial refits the regression without its held-out
rows, and then predicts them just as the model would.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.encoders.linear import LinearHash, cut_along, orientation, orthogonal_directions
from streamhash.index.votes import mean_labels_among
from streamhash.learning.copies import distinct_rows
from streamhash.learning.landmarks import Landmarks
from streamhash.learning.regression import Product, Ridge, moments_of_batches, regression_bytes
from streamhash.learning.sampling import rows_at
from streamhash.metrics import PER_ROW
from streamhash.runtime.blocks import batches_of, read_batches
from streamhash.runtime.budget import COPIES_OF_BLOCK, current_budget
from streamhash.runtime.scratch import ScratchBlocks, Workspace
from streamhash.runtime.threads import in_threads

logger = logging.getLogger(__name__)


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


_DESIGNS = [Design(0, 1), Design(0.5, 1), Design(0, 0.6), Design(0.5, 0.5), Design(0.25, 0.2), Design(0, 0.1)]


class Tuned(NamedTuple):
    """The chosen settings, and whether the held-out rows were predicted clearly better than by the mean."""

    strength: float
    design: Design
    n_neighbors: int
    beats_mean: bool
    held_out_loss: float | None = None  # the KL divergence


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


def _folds(originals: np.ndarray, seed: int) -> list[_Fold]:
    order = np.random.default_rng(seed).permutation(len(originals))
    order = order[originals[order] == order][:_MAX_HELD_OUT]
    folds = []
    for queries in np.array_split(order, _FOLDS):
        is_held_out = np.isin(originals, queries)
        folds.append(_Fold(queries, np.flatnonzero(is_held_out), np.flatnonzero(~is_held_out)))
    return folds


class _Trials:
    """Tries settings on the same folds."""

    def __init__(self, regression: Regression, n_bits: int, seed: int, workspace: Workspace) -> None:
        ridge, inputs, labels = regression.ridge, regression.inputs, regression.labels
        self._n_bits, self._seed = min(n_bits, _MAX_TRIAL_BITS), seed
        self._folds = _folds(regression.originals, seed)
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
