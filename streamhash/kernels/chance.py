"""Chance that follows from a number alone, so that it is the same in whichever block or process a row is met."""

import numpy as np

from streamhash.kernels.jit import inline_kernel, kernel

_ROUNDS = 6  # of the Feistel network; four leave patterns when there are only a few rows


@inline_kernel
def scrambled(word: np.uint64) -> np.uint64:
    """Mix the bits of a word, with the constants of SplitMix64. Stored models rely on the result."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def shuffled_positions(start: int, stop: int, n: int, seed: int) -> np.ndarray:
    """Return where the rows from `start` to `stop` lie once all n have been shuffled, with no list of all rows.

    A Feistel network permutes the numbers below a power of four. It is applied again until the result is below n.
    """
    half = np.uint64(1)
    while 1 << 2 * np.int64(half) < n:
        half += np.uint64(1)
    mask = (np.uint64(1) << half) - np.uint64(1)
    positions = np.empty(stop - start, np.int64)
    for row in range(start, stop):
        position = np.uint64(row)
        while True:
            left, right = position >> half, position & mask
            for turn in range(_ROUNDS):
                key = scrambled(np.uint64(seed * _ROUNDS + turn + 1))
                left, right = right, left ^ (scrambled(right + key) & mask)
            position = (left << half) | right
            if position < np.uint64(n):
                break
        positions[row - start] = position
    return positions


@kernel
def add_random_projections(
    values: np.ndarray, columns: np.ndarray, starts: np.ndarray, pool: np.ndarray, out: np.ndarray
) -> None:
    """Add the products of CSR rows with a Gaussian matrix that is never formed.

    A column's row of that matrix is the sum of two windows on a pool of Gaussian numbers, which its hash picks.
    """
    width = out.shape[1]
    n_windows = np.uint64(len(pool) - width + 1)
    for row in range(len(out)):
        sums = out[row]
        for entry in range(starts[row], starts[row + 1]):
            word = scrambled(np.uint64(columns[entry] + 1))
            first = pool[((word >> np.uint64(32)) * n_windows) >> np.uint64(32) :]
            second = pool[((word & np.uint64(0xFFFFFFFF)) * n_windows) >> np.uint64(32) :]
            value = values[entry]
            for bit in range(width):
                sums[bit] += value * (first[bit] + second[bit])
