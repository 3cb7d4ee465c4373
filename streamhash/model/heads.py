"""The head, which turns the votes of a row's neighbours into an answer.

Without a blend, the answer is the mean labels of the k nearest rows. With one, it is (p + Σ wᵢyᵢ) / (1 + Σ wᵢ) for a
network's prediction p. A row at the Hamming distance d has w = exp(a − b·d) times its own weight. So far from every
row the answer is the network's, and near many it is theirs. At the distance 0, a has a value of its own.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from streamhash.arrays.labels import best_labels
from streamhash.index.rows import MAX_BITS
from streamhash.kernels.jit import frozen
from streamhash.kernels.votes import blended, share_places
from streamhash.learning.network.layers import KL_DIVERGENCE, Loss
from streamhash.schema import Labels
from streamhash.storage.manifest import Blend


@dataclass(frozen=True)
class Head:
    """A kind of labels, and perhaps a blend."""

    labels: Labels
    blend: Blend | None = None
    loss: Loss = KL_DIVERGENCE  # What the answers are judged by. A network has the one that it learned by.
    always_labelled: bool = False  # whether every row of the fit had a label, so that a predicted set has one too
    threshold: float = 0.5  # the probability above which a label is in a set
    n_learned: int = 0  # how many of the labels a network knows

    def weights(self, counts: np.ndarray, k: int) -> np.ndarray:
        """Return the weight of one row at each distance. Rows tied at the k-th distance share the places left.

        `counts` has each query's number of rows at each distance. They are complete only up to the distance of the
        k-th nearest row, so the weights beyond it are 0.
        """
        shares = share_places(frozen(counts), k)
        return shares * _curve(self.blend, k)[: counts.shape[1]] if self.blend else shares

    def answer(self, sums: np.ndarray, prediction: np.ndarray | None) -> np.ndarray:
        """Return the answers from the weighted sums of the votes, and from the encoder's prediction."""
        if self.blend is None or prediction is None:
            return np.ascontiguousarray(sums)
        return blended(frozen(prediction), frozen(sums))

    @cached_property
    def names(self) -> np.ndarray:
        """What the labels are called: classes or tags with their own type, else their names, or else their numbers."""
        names = self.labels.classes or self.labels.names or range(self.labels.count)
        return np.array(names, object if isinstance(names[0], str) else None)

    def sets(self, answers: np.ndarray) -> np.ndarray:
        """Return a 1 for each label above the threshold, and for the most probable if every row has one."""
        sets = (answers > self.threshold).astype(np.int64)
        sets[np.arange(len(sets)), answers.argmax(axis=1)] |= self.always_labelled
        return sets

    def best(self, k: int, answers: np.ndarray) -> np.ndarray:
        """Return the numbers of each row's k best labels, and after them their scores."""
        numbers = best_labels(answers, k)
        return np.hstack([numbers, np.take_along_axis(answers, numbers, axis=1)])


@lru_cache(maxsize=16)
def _curve(blend: Blend, k: int) -> np.ndarray:
    """Return the factor at each distance that turns a row's share of k places into its weight."""
    return k * np.exp([blend.equal_log_weight, *(blend.log_weight - blend.decay * np.arange(1, MAX_BITS + 1))])
