"""Choose ridge hashing's settings by trying them on held-out rows of a bounded sample.

Stored rows are coded by a regression that has seen their labels, and queries are not. On small or noisy data
that makes neighbours look more alike than they are. So each trial refits the regression without its held-out
rows, and then predicts them just as the model would.
"""

from typing import Any, NamedTuple

import numpy as np

from streamhash.hashing.cuts import cut_between, orthogonal_directions, principal_axes, spread_quantiles, thinned
from streamhash.hashing.linear import LinearHash
from streamhash.index.votes import mean_labels_among
from streamhash.learning.regression import Ridge, centred_product
from streamhash.measures import PER_ROW
from streamhash.runtime.threads import in_threads

_FOLDS, _MOST_HELD_OUT, _LEAST_ROWS = 5, 6000, 10
_MOST_TRIAL_BITS = 512
_PLAIN_GAIN = 10  # standard errors
_SHRINKAGES = [0.35, 1.0, 4.0]  # times the regression's own best; neighbours smooth too, so less often wins
_NEIGHBOURS = sorted({round(1.6**power) for power in range(2, 22)})
_USUAL_NEIGHBOURS = 300  # more are tried only while the most is the best


class Design(NamedTuple):
    """Many bits for each dimension want cuts spread wide. Few want them near the median, and evened out."""

    whitening: float  # 0 keeps the predictions' shape; 1 gives each of their principal axes the same weight
    spread: float  # the share of the quantiles that cuts cover


_DESIGNS = [Design(0, 1), Design(0.5, 1), Design(0, 0.6), Design(0.5, 0.5), Design(0.25, 0.2), Design(0, 0.1)]


def place_cuts(predictions: np.ndarray, n_bits: int, design: Design, seed: int) -> LinearHash:
    """A hash of centred predictions."""
    random, origin = np.random.default_rng(seed), np.zeros(predictions.shape[1])
    deviations, axes = principal_axes(predictions)
    if not len(deviations) or deviations[0] < 1e-12:
        return LinearHash(origin, np.zeros((len(origin), n_bits)), np.zeros(n_bits))
    major = deviations > 0.05 * deviations[0]
    weighted = axes[:, major] * (deviations[major] / deviations[0]) ** -design.whitening
    directions = weighted @ orthogonal_directions(weighted.shape[1], n_bits, random)
    quantiles = spread_quantiles(n_bits, design.spread, random)
    return LinearHash(origin, directions, cut_between(thinned(predictions) @ directions, quantiles))


class _Trials:
    def __init__(self, ridge: Ridge, inputs: Any, labels: np.ndarray, n_bits: int, seed: int) -> None:
        self._labels, self._n_bits, self._seed = labels, min(n_bits, _MOST_TRIAL_BITS), seed
        order = np.random.default_rng(seed).permutation(len(labels))[:_MOST_HELD_OUT]
        self.n_held_out = len(order)
        self._folds = np.array_split(order, _FOLDS)
        self.most_neighbours = len(labels) - len(self._folds[0])

        def predict(held: np.ndarray) -> list[np.ndarray]:
            weights = ridge.without(inputs[held], labels[held], [ridge.strength * times for times in _SHRINKAGES])
            return np.hsplit(centred_product(inputs, ridge.centre, np.hstack(weights)), len(weights))

        self._predictions = in_threads(predict, self._folds, threads=2)
        means = [np.delete(labels, held, axis=0).mean(axis=0, keepdims=True) for held in self._folds]
        self._baseline = np.hstack([self._errors(held, mean) for held, mean in zip(self._folds, means, strict=True)])

    def _errors(self, held: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.array([PER_ROW[name](self._labels[held], predicted) for name in ("kl_divergence", "chebyshev")])

    def losses(self, shrinkage: int, design: Design, ks: list[int]) -> np.ndarray:
        """For each k, a cautious estimate of the error less the mean's, as a share of the mean's."""

        def errors(fold: int) -> np.ndarray:
            held, predictions = self._folds[fold], self._predictions[fold][shrinkage]
            codes = place_cuts(np.delete(predictions, held, axis=0), self._n_bits, design, self._seed).encode(
                predictions
            )
            stored = np.delete(codes, held, axis=0), np.delete(self._labels, held, axis=0)
            return np.array([self._errors(held, means) for means in mean_labels_among(*stored, codes[held], ks)])

        excess = np.concatenate(in_threads(errors, range(_FOLDS)), axis=2) - self._baseline
        excess /= np.maximum(self._baseline.mean(axis=1, keepdims=True), 1e-12)
        change, doubt = excess.mean(axis=2), excess.std(axis=2) / np.sqrt(self.n_held_out)
        # A gain that is not plain counts only beyond its uncertainty, and the fewer the rows, the less so.
        caution = (0.5 + 15 / np.sqrt(self.n_held_out)) * doubt * (change > -_PLAIN_GAIN * doubt)
        divergence, chebyshev = (change + caution).T
        return np.where(divergence > 0, divergence, (divergence + chebyshev) / 2)


def _clearly_best(tried: dict[tuple[int, Design], np.ndarray], n: int) -> tuple[int, Design]:
    """The best of many noisy trials flatters itself, so each departure from the first setting has a price."""

    def priced(setting: tuple[int, Design]) -> float:
        departures = (setting[0] != 0) + (setting[1] != _DESIGNS[0])
        return tried[setting].min().round(9) + departures * 0.25 / np.sqrt(n)

    return min(tried, key=priced)


def tune(ridge: Ridge, inputs: Any, labels: np.ndarray, n_bits: int, seed: int) -> tuple[float, Design, int]:
    """The ridge strength, the design of the cuts, and the number of neighbours for all of the rows."""
    if len(labels) < _LEAST_ROWS:
        return ridge.strength, _DESIGNS[0], ridge.n
    trials = _Trials(ridge, inputs, labels, n_bits, seed)
    every_k = [k for k in _NEIGHBOURS if k < trials.most_neighbours]
    ks = [k for k in every_k if k <= _USUAL_NEIGHBOURS]
    tried = {
        (shrinkage, _DESIGNS[0]): trials.losses(shrinkage, _DESIGNS[0], ks) for shrinkage in range(len(_SHRINKAGES))
    }
    shrinkage, _ = _clearly_best(tried, trials.n_held_out)
    tried |= {(shrinkage, design): trials.losses(shrinkage, design, ks) for design in _DESIGNS[1:]}
    shrinkage, design = _clearly_best(tried, trials.n_held_out)
    losses = tried[shrinkage, design]
    while losses.argmin() == len(losses) - 1 < len(every_k) - 1:
        losses = trials.losses(shrinkage, design, every_k[: len(losses) + 4])
    best = every_k[losses.round(9).argmin()] if losses.min() < 0 else trials.most_neighbours
    return ridge.strength * _SHRINKAGES[shrinkage], design, _for_all_rows(best, trials.most_neighbours, ridge)


def _for_all_rows(k: int, among: int, ridge: Ridge) -> int:
    """A k that is most of the sample stays that share of all rows. A small one gains little by growing."""
    scaled = round(k * (ridge.n / among) ** np.sqrt(k / among))
    return min(scaled, max(k, 1000)) if ridge.n > 200 * len(ridge.centre) else scaled
