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
def add_to_totals(totals: np.ndarray, queries: np.ndarray, distances: np.ndarray, votes: np.ndarray) -> None:
    """Add each row of votes to its query's totals at its distance. The counts of rows are left as they are."""
    for row in range(len(votes)):
        own = totals[queries[row], distances[row]]
        for column in range(votes.shape[1]):
            own[1 + column] += votes[row, column]


@kernel
def add_to_sums(
    sums: np.ndarray, weights: np.ndarray, queries: np.ndarray, distances: np.ndarray, votes: np.ndarray
) -> None:
    """Add each row of votes to its query's sums, by the weight of its distance. Beyond the weights, that is 0."""
    for row in range(len(votes)):
        if distances[row] < weights.shape[1]:
            for column in range(votes.shape[1]):
                sums[queries[row], 1 + column] += votes[row, column] * weights[queries[row], distances[row]]


@kernel
def blended(predictions: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Return (p + Σ wᵢyᵢ) / (1 + Σ wᵢ) for each prediction p. A row of `votes` has those sums, in that order."""
    answers = np.empty(predictions.shape)
    for row in range(len(answers)):
        for label in range(predictions.shape[1]):
            answers[row, label] = (predictions[row, label] + votes[row, label]) / (1 + votes[row, -1])
    return answers
