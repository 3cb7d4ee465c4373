"""Arithmetic on consecutive ranges of rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def offsets_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where each range starts, and then where the last one stops."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def rows_in(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the numbers of the rows in some ranges, one range after another."""
    offsets = offsets_of(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])


def sorted_by(keys: np.ndarray, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the stable order of small whole numbers, and where each number starts in it."""
    narrow = keys.astype(np.min_scalar_type(n_keys))  # NumPy sorts up to 16 bits by radix
    return np.argsort(narrow, kind="stable"), offsets_of(np.bincount(keys, minlength=n_keys))


def filled(shape: int | tuple[int, ...], value: int) -> np.ndarray:
    """Return an int64 array of one value. For a small one, this takes a third of the time of `np.full`."""
    array = np.empty(shape, np.int64)
    array.fill(value)
    return array


def ceil_div(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


def pack(sizes: Sequence[int], limit: int) -> list[slice]:
    """Group consecutive items so that their sizes add up to `limit` at most. A larger item stands alone."""
    slices, start, total = [], 0, 0
    for index, size in enumerate(sizes):
        if total and total + size > limit:
            slices.append(slice(start, index))
            start, total = index, 0
        total += size
    if sizes:
        slices.append(slice(start, len(sizes)))
    return slices


def overlaps(offsets: np.ndarray, start: int, stop: int) -> list[tuple[int, int, int]]:
    """Find the ranges that hold the rows from `start` to `stop`. There is at least one, even for no rows.

    Each is given as its number, and as the first and last of those rows counted from its own start.
    """
    n_ranges = len(offsets) - 1
    first = min(int(np.searchsorted(offsets, start, "right")), n_ranges) - 1
    last = min(max(int(np.searchsorted(offsets, stop)), first + 1), n_ranges)
    ranges = enumerate(pairwise(offsets[first : last + 1].tolist()), first)
    return [(number, max(0, start - low), min(high, stop) - low) for number, (low, high) in ranges]


def split_among(numbers: np.ndarray, offsets: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each range that has any of some rising numbers, with those counted from its own start."""
    edges = numbers.searchsorted(offsets)
    owners = (edges[1:] != edges[:-1]).nonzero()[0].tolist()
    return [(owner, numbers[edges[owner] : edges[owner + 1]] - offsets[owner]) for owner in owners]


def in_groups(items: Iterable[T], size_of: Callable[[T], int], min_size: int) -> Iterator[list[T]]:
    """Yield consecutive items in lists, each as soon as their sizes add up to `min_size`, and then the rest."""
    waiting, size = [], 0
    for item in items:
        waiting.append(item)
        if (size := size + size_of(item)) >= min_size:
            yield waiting
            waiting, size = [], 0
    if waiting:
        yield waiting
