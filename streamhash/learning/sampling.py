"""A uniform sample of rows, drawn in one pass. It does not depend on how the rows are chunked."""

from functools import partial
from typing import Any

import numpy as np

from streamhash.arrays.values import require_finite, stack
from streamhash.runtime.passes import Rows


def pick_rows(n: int, size: int, random: np.random.Generator) -> np.ndarray:
    """`size` distinct row numbers, rising, or all of them."""
    return np.arange(n) if size >= n else np.sort(random.choice(n, size, replace=False, shuffle=False))


def picked(picks: np.ndarray, first_row: int, *blocks: Any) -> list[list[Any]]:
    """A block's share of a sample, in a list so that shares add up."""
    low, high = np.searchsorted(picks, [first_row, first_row + blocks[0].shape[0]])
    return [[block[picks[low:high] - first_row] for block in blocks]]


def joined(shares: list[list[Any]]) -> list[Any]:
    return [stack(list(pieces)) for pieces in zip(*shares, strict=True)]


def _take(picks: np.ndarray, features: Any, labels: np.ndarray, first_row: int) -> list[list[Any]]:
    require_finite(features)
    return picked(picks, first_row, features, labels)


def take_sample(rows: Rows, picks: np.ndarray) -> list[Any]:
    """The features and labels of the picked rows. The pass checks every row."""
    return joined(rows.reduce(partial(_take, picks), ["features", "labels"], numbered=True))
