"""Squared distances from one point to many rows. Each kernel reads a row once, and works in float64."""

import numpy as np

from streamhash.kernels.jit import summing_kernel


@summing_kernel
def distances_dense(features: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Return each row's squared distance from the point."""
    distances = np.empty(len(features))
    for row in range(len(features)):
        total = 0.0
        for column in range(len(point)):
            difference = features[row, column] - point[column]
            total += difference * difference
        distances[row] = total
    return distances


@summing_kernel
def distances_sparse(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Return the same for CSR rows."""
    length = 0.0
    for column in range(len(point)):
        length += point[column] * point[column]
    distances = np.empty(len(starts) - 1)
    for row in range(len(distances)):
        total = length
        for entry in range(starts[row], starts[row + 1]):
            total += values[entry] * (values[entry] - 2 * point[columns[entry]])
        distances[row] = max(total, 0.0)
    return distances
