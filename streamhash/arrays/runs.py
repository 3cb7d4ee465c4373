"""Runs of consecutive rows, from their sizes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_RUN_VALUES = 1 << 21


def offsets_of(sizes: Any) -> np.ndarray:
    """Where each run starts, and then where the last one stops."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def small_runs(n: int, width: int) -> Iterator[slice]:
    """`n` rows in runs that are small when `width` floats wide."""
    step = max(1, _RUN_VALUES // width)
    return (slice(start, start + step) for start in range(0, max(1, n), step))


def pack(sizes: Sequence[int], most: int) -> list[slice]:
    """Runs of items whose sizes add up to no more than `most`, but for single items that exceed it."""
    runs, start, total = [], 0, 0
    for index, size in enumerate(sizes):
        if total and total + size > most:
            runs.append(slice(start, index))
            start, total = index, 0
        total += size
    return [*runs, slice(start, len(sizes))] if sizes else []


def ceil_div(size: int, unit: int) -> int:
    """Return how many units it takes to hold `size`."""
    return (size + unit - 1) // unit
