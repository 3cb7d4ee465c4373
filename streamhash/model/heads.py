"""The head, which turns the votes of a row's neighbours into an answer.

Without a blend, the answer is the mean labels of the k nearest rows. With one, it is (p + Σ wᵢyᵢ) / (1 + Σ wᵢ) for a
network's prediction p. A row at the Hamming distance d has w = exp(a − b·d) times its own weight. So far from every
row the answer is the network's, and near many it is theirs. At the distance 0, a has a value of its own.

Sparse labels and margins need the neighbours listed, so that their labels are added up only after the search.

A label that has come since the fit is unknown to the network. So the rows that have one get the share of the answer
that they would have among the neighbours alone, calibrated on the held-out sample. The blend of the network and the
other rows gets the rest.

Weighing neighbours by the query's own margins makes up for those that a quick search misses. A bit whose projection
lies near its cut could as well have come out the other way, so a row that differs in it is hardly farther for that. The
distance by margins is the sum of the query's margins over the bits that differ. Margins are small whole numbers, kept
as one code for each of their binary digits, so the sum is a few counts of bits.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import Matrix, csr_of
from streamhash.arrays.labels import best_labels, sets_of
from streamhash.encoders.base import Encoded
from streamhash.encoders.neural import MARGIN_DIGITS, MEAN_MARGIN
from streamhash.index.rows import MAX_BITS
from streamhash.kernels.jit import frozen
from streamhash.kernels.votes import blended, share_places
from streamhash.learning.network.layers import KL_DIVERGENCE, Loss
from streamhash.runtime.threads import in_threads
from streamhash.schema import Labels
from streamhash.storage.manifest import Blend
from streamhash.storage.snapshot import Snapshot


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

    def sparse_sets(self, best: np.ndarray) -> Matrix:
        """Turn the numbers and the scores of the best labels into sets."""
        numbers, scores = np.hsplit(best, 2)
        is_in = self.sets(scores) > 0
        return sets_of(numbers[is_in].astype(np.int64), is_in.sum(axis=1), self.labels.count)

    def best(self, k: int, answers: np.ndarray) -> np.ndarray:
        """Return the numbers of each row's k best labels, and after them their scores."""
        numbers = best_labels(answers, k)
        return np.hstack([numbers, np.take_along_axis(answers, numbers, axis=1)])


@lru_cache(maxsize=16)
def _curve(blend: Blend, k: int) -> np.ndarray:
    """Return the factor at each distance that turns a row's share of k places into its weight."""
    return k * np.exp([blend.equal_log_weight, *(blend.log_weight - blend.decay * np.arange(1, MAX_BITS + 1))])


class ListedRows(NamedTuple):
    """The k nearest rows of some queries. `labels` has a row for each, and the others a row for each query."""

    distances: np.ndarray
    weights: np.ndarray
    labels: Matrix

    @classmethod
    def of(cls, snapshot: Snapshot, distances: np.ndarray, serials: np.ndarray) -> "ListedRows":
        """Read the rows that a search has found."""
        return cls(distances, snapshot.take("weights", serials), snapshot.take_sets(serials))

    def shares(self, blend: Blend, n_learned: int) -> np.ndarray:
        """Return each row's share in its query's answer. The network, which knows `n_learned` labels, has the rest."""
        log_weights = np.where(self.distances, blend.log_weight - blend.decay * self.distances, blend.equal_log_weight)
        votes = self.weights * np.exp(log_weights)
        if blend.alone is None or n_learned >= self.labels.shape[1]:
            return _shares_of(votes)
        is_new, (log_weight, decay, slope, intercept) = self.have_new(n_learned), blend.alone
        alone = is_new * self.shares_alone(log_weight, decay)
        whole = alone.sum(axis=1, keepdims=True).clip(1e-30, 1 - 1e-12)
        odds = (whole / (1 - whole)) ** slope * np.exp(intercept)
        return (odds * alone / whole + _shares_of(votes * ~is_new)) / (1 + odds)

    def have_new(self, n_learned: int) -> np.ndarray:
        """Mark the rows that have a label beyond the first `n_learned`."""
        return (self.labels[:, n_learned:].sum(axis=1) > 0).reshape(self.distances.shape)

    def shares_alone(self, log_weight: float, decay: float) -> np.ndarray:
        """Return each row's share if its weight is as a blend's two numbers say."""
        return _shares_of(self.weights * np.exp(log_weight - decay * self.distances))

    def sums(self, shares: np.ndarray) -> Matrix:
        """Return for each query the sum of its rows' labels, each by its share."""
        starts = np.arange(len(shares) + 1) * shares.shape[1]
        return csr_of(shares.ravel(), np.arange(shares.size), starts, shares.size) @ self.labels


def _shares_of(votes: np.ndarray) -> np.ndarray:
    return votes / (1 + votes.sum(axis=1, keepdims=True))


def distances_by_margins(codes: np.ndarray, margins: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the distance from each query's code to each of its `others`, on the scale of Hamming distances."""
    digits, sums = margins.reshape(len(codes), MARGIN_DIGITS, codes.shape[1]), np.zeros(others.shape[:2], np.int32)
    for word in range(codes.shape[1]):
        differences = others[:, :, word] ^ codes[:, word, None]
        for digit in range(MARGIN_DIGITS):
            sums += np.bitwise_count(differences & digits[:, digit, word, None]).astype(np.int32) << digit
    return sums / MEAN_MARGIN


def listed_vote(
    snapshot: Snapshot, head: Head, rows: Encoded, distances: np.ndarray, serials: np.ndarray
) -> tuple[ListedRows, np.ndarray]:
    """Read the rows that a search has found, and return them with their shares, by margins if the queries have any."""
    blend = head.blend
    assert blend
    if rows.margins is None or not blend.by_margins:
        listing = ListedRows.of(snapshot, distances, serials)
    else:
        labels, codes, weights = in_threads(partial(snapshot.take, serials=serials), ["labels", "codes", "weights"])
        distances = distances_by_margins(rows.codes, rows.margins, codes)
        log_weight, decay, equal_log_weight = blend.by_margins
        blend = blend._replace(log_weight=log_weight, decay=decay, equal_log_weight=equal_log_weight)
        listing = ListedRows(distances, weights, labels.reshape(serials.size, snapshot.schema.n_labels))
    return listing, listing.shares(blend, head.n_learned)
