"""The vote of listed neighbours, whose labels are added up only after the search. Sparse labels and margins need that.

A label that has come since the fit is unknown to the network. So the rows that have one get the share of the answer
that they would have among the neighbours alone, calibrated on the held-out sample. The blend of the network and the
other rows gets the rest.

Weighing neighbours by the query's own margins makes up for those that a quick search misses. A bit whose projection
lies near its cut could as well have come out the other way, so a row that differs in it is hardly farther for that. The
distance by margins is the sum of the query's margins over the bits that differ. Margins are small whole numbers, kept
as one code for each of their binary digits, so the sum is a few counts of bits.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import Matrix, csr_of
from streamhash.encoders.base import Encoded
from streamhash.encoders.neural import MARGIN_DIGITS, MEAN_MARGIN
from streamhash.model.heads import Head
from streamhash.runtime.threads import in_threads
from streamhash.storage.manifest import Blend
from streamhash.storage.snapshot import Snapshot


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
        blend = Blend._make(blend.by_margins + blend[len(blend.by_margins) :])
        listing = ListedRows(distances, weights, labels.reshape(serials.size, snapshot.schema.n_labels))
    return listing, listing.shares(blend, head.n_learned)
