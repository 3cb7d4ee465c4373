"""k-medoids on the distances within a bounded sample."""

import numpy as np

_MOST_ROUNDS = 20


def k_medoids(distances: np.ndarray, k: int, random: np.random.Generator) -> np.ndarray:
    """A k-means++ start, then alternating updates. Gives fewer than k if fewer bags differ."""
    distances = np.round(distances / (distances.max() or 1), 6)  # so that rounding breaks no tie
    chosen = [int(random.integers(len(distances)))]
    nearest = distances[chosen[0]] ** 2
    while len(chosen) < k and nearest.any():
        totals = np.cumsum(nearest)
        chosen.append(int(np.searchsorted(totals, random.random() * totals[-1], "right")))
        nearest = np.minimum(nearest, distances[chosen[-1]] ** 2)
        nearest[chosen[-1]] = 0
    medoids = np.array(chosen)
    for _ in range(_MOST_ROUNDS):
        clusters = distances[medoids].argmin(axis=0)
        clusters[medoids] = np.arange(len(medoids))
        costs = np.einsum("ij,ij->i", distances, clusters[:, None] == clusters).round(9)
        order = np.lexsort((costs, clusters))
        updated = order[np.searchsorted(clusters[order], np.arange(len(medoids)))]
        if (updated == medoids).all():
            break
        medoids = updated
    return medoids
