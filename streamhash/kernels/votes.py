"""Weigh the totals at each distance."""

import numpy as np

from streamhash.kernels.hits import ROW
from streamhash.kernels.jit import kernel
from streamhash.kernels.pages import DISTANCE, QUERY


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
def add_counts(totals: np.ndarray, counts: np.ndarray, limits: np.ndarray) -> int:
    """Add each query's counts of rows to its totals, as far as its limit. Returns the greatest limit."""
    reach = 0
    for query in range(len(totals)):
        reach = max(reach, limits[query])
        for distance in range(limits[query] + 1):
            totals[query, distance, 0] += counts[query, distance]
    return reach


@kernel
def add_to_totals(totals: np.ndarray, listed: np.ndarray, votes: np.ndarray) -> None:
    """For each listed (row, query, distance), add that row of votes to those totals. Their counts stay as they are."""
    for entry in range(len(listed)):
        row, query, distance = listed[entry, ROW], listed[entry, QUERY], listed[entry, DISTANCE]
        for column in range(votes.shape[1]):
            totals[query, distance, 1 + column] += votes[row, column]


@kernel
def add_to_sums(sums: np.ndarray, weights: np.ndarray, listed: np.ndarray, votes: np.ndarray) -> None:
    """Add each listed row of votes to its query's sums, by the weight of its distance. Beyond those, that is 0."""
    for entry in range(len(listed)):
        row, query, distance = listed[entry, ROW], listed[entry, QUERY], listed[entry, DISTANCE]
        if distance < weights.shape[1]:
            for column in range(votes.shape[1]):
                sums[query, 1 + column] += votes[row, column] * weights[query, distance]


@kernel
def blended(predictions: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Return (p + Σ wᵢyᵢ) / (1 + Σ wᵢ) for each prediction p. A row of `votes` has those sums, in that order."""
    answers = np.empty(predictions.shape)
    for row in range(len(answers)):
        for label in range(predictions.shape[1]):
            answers[row, label] = (predictions[row, label] + votes[row, label]) / (1 + votes[row, -1])
    return answers
