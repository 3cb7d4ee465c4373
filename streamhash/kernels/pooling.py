"""Pool the instances of each bag.

Sums are taken in whole numbers of a small unit. Unlike floats, those add up alike in any order of the instances.
"""

import numpy as np

from streamhash.kernels.jit import kernel

_UNITS = float(1 << 30)  # in 1. That leaves room for bags of a hundred million instances.


@kernel
def soft_maxima(scores: np.ndarray, offsets: np.ndarray, sharpness: np.ndarray) -> np.ndarray:
    """Return ln(mean(exp(s·z))) / s over each bag's scores z, with each label's sharpness s.

    It is near the mean for a small s, and near the maximum for a large one.
    """
    pooled = np.empty((len(offsets) - 1, len(sharpness)), scores.dtype)
    for bag in range(len(pooled)):
        start, stop = offsets[bag], offsets[bag + 1]
        for label in range(len(sharpness)):
            largest, total = scores[start, label], np.int64(0)
            for instance in range(start, stop):
                largest = max(largest, scores[instance, label])
            for instance in range(start, stop):
                total += np.int64(np.exp(sharpness[label] * (scores[instance, label] - largest)) * _UNITS + 0.5)
            pooled[bag, label] = largest + np.log(total / _UNITS / (stop - start)) / sharpness[label]
    return pooled


@kernel
def unpool(
    errors: np.ndarray, scores: np.ndarray, pooled: np.ndarray, offsets: np.ndarray, sharpness: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From the gradients of `soft_maxima`, return those of the scores and of the logarithm of each sharpness."""
    of_scores, of_sharpness = np.empty_like(scores), np.zeros(len(sharpness))
    for bag in range(len(pooled)):
        size = offsets[bag + 1] - offsets[bag]
        for instance in range(offsets[bag], offsets[bag + 1]):
            for label in range(len(sharpness)):
                above = scores[instance, label] - pooled[bag, label]
                gradient = errors[bag, label] * np.exp(sharpness[label] * above) / size
                of_scores[instance, label] = gradient
                of_sharpness[label] += gradient * above
    return of_scores, of_sharpness


@kernel
def summarise(values: np.ndarray, n_columns: int, offsets: np.ndarray) -> np.ndarray:
    """Return for each bag the means of the first columns, their maxima, their minima, and its size's logarithm."""
    summaries, totals = np.empty((len(offsets) - 1, 3 * n_columns + 1), np.float32), np.empty(n_columns, np.int64)
    for bag in range(len(summaries)):
        means, highs, lows = summaries[bag], summaries[bag, n_columns:], summaries[bag, 2 * n_columns :]
        size = offsets[bag + 1] - offsets[bag]
        for column in range(n_columns):
            totals[column], highs[column], lows[column] = 0, -np.inf, np.inf
        for instance in range(offsets[bag], offsets[bag + 1]):
            for column in range(n_columns):
                value = values[instance, column]
                totals[column] += np.int64(value * _UNITS)
                highs[column], lows[column] = max(highs[column], value), min(lows[column], value)
        for column in range(n_columns):
            means[column] = totals[column] / _UNITS / size
        summaries[bag, -1] = np.log(size)
    return summaries


@kernel
def add_up_entries(values: np.ndarray, columns: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Add up the entries of each column in sorted CSR rows, and scale each row to length 1.

    Returns the sums that are not 0, the position of an entry of each, and where the rows now start.
    """
    sums, kept = np.empty(len(values), np.float32), np.empty(len(values), np.int64)
    new_starts, size = np.zeros(len(starts), np.int64), 0
    for row in range(len(starts) - 1):
        total, squares = np.int64(0), 0.0
        for entry in range(starts[row], starts[row + 1]):
            total += np.int64(values[entry] * _UNITS)
            if total and (entry + 1 == starts[row + 1] or columns[entry + 1] != columns[entry]):
                sums[size], kept[size] = total / _UNITS, entry
                squares, total, size = squares + np.float64(sums[size]) * sums[size], np.int64(0), size + 1
        for entry in range(new_starts[row], size):
            sums[entry] /= np.float32(np.sqrt(squares))
        new_starts[row + 1] = size
    return sums[:size], kept[:size], new_starts
