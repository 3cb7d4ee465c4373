"""Weigh the totals at each distance."""

import numpy as np

from streamhash.kernels.jit import kernel


@kernel
def share_places(counts: np.ndarray, k: int) -> np.ndarray:
    """The weight of a row at each distance: 1 / k, but for rows tied at the k-th distance, which share what is left."""
    weights = np.zeros(counts.shape)
    for query in range(len(counts)):
        places = float(k)
        for distance in range(counts.shape[1]):
            count = counts[query, distance]
            if count:
                taken = min(count, places)
                weights[query, distance] = taken / count / k
                places -= taken
                if places == 0:
                    break
    return weights


@kernel
def add_weighted(weights: np.ndarray, totals: np.ndarray, sums: np.ndarray) -> None:
    """Add each query's totals to its sums, each distance's by its weight."""
    for query in range(len(totals)):
        for distance in range(min(weights.shape[1], totals.shape[1])):
            weight = weights[query, distance]
            if weight and totals[query, distance, 0]:
                for column in range(totals.shape[2]):
                    sums[query, column] += totals[query, distance, column] * weight


@kernel
def add_rows(votes: np.ndarray, targets: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Add each row of votes, times its weight, to the row of sums that is its target. Their first column is left."""
    for row in range(len(votes)):
        for column in range(votes.shape[1]):
            sums[targets[row], 1 + column] += votes[row, column] * weights[row]


@kernel
def blended(predictions: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Return (p + Σ wᵢyᵢ) / (1 + Σ wᵢ) for each prediction p. A row of `votes` has those sums, in that order."""
    answers = np.empty(predictions.shape)
    for row in range(len(answers)):
        for label in range(predictions.shape[1]):
            answers[row, label] = (predictions[row, label] + votes[row, label]) / (1 + votes[row, -1])
    return answers
