"""A uniform sample of rows, drawn in one pass. It depends neither on the rows' chunks nor on the budget."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.arrays.types import Block, Matrix
from streamhash.arrays.values import stack
from streamhash.arrays.views import Reordered
from streamhash.learning.extremes import Extremes, instances_of, warn_of_extreme_row
from streamhash.learning.regression import Moments
from streamhash.learning.workspace import Spill, Workspace
from streamhash.runtime.passes import Rows

_COLUMNS = ["features", "labels"]
_COPIES_OF_SAMPLE = 2  # the blocks' shares of it, and the array that joins them

Summarise = Callable[[Matrix, np.ndarray], Moments]


def pick_rows(n: int, size: int, random: np.random.Generator) -> np.ndarray:
    """Return `size` distinct row numbers in rising order, or all of them."""
    return np.arange(n) if size >= n else np.sort(random.choice(n, size, replace=False, shuffle=False))


def picked(picks: np.ndarray, first_row: int, *blocks: Block) -> list[list[Block]]:
    """Return the share of a sample that aligned blocks hold. It is in a list, so that shares can be added."""
    low, high = np.searchsorted(picks, [first_row, first_row + blocks[0].shape[0]])
    return [[block[picks[low:high] - first_row] for block in blocks]] if low < high else []


def joined(shares: list[list[Block]]) -> list[Block]:
    """Join the shares of a sample into one block for each column."""
    return [stack(blocks) for blocks in zip(*shares, strict=True)]


def rows_at(rows: Reader, numbers: np.ndarray) -> Reader:
    """Return a view of the rows with these numbers."""
    return Reordered(rows, ArrayReader(numbers))


class Sample(NamedTuple):
    """The picked rows, and what the pass that drew them found in all rows.

    Attributes
    ----------
    features, labels
        The picked rows in their order. For bags, the features are their instances.
    extremes
        The rows that are farthest apart.
    moments
        The moments of all rows, if they were asked for.
    """

    features: Reader
    labels: Reader
    extremes: Extremes
    moments: Moments | None

    def warn_of_extreme_row(self, picks: np.ndarray, source: Reader) -> None:
        """Warn of a row that outweighs all of the `source` or, if it is among the picks, all of the sample."""
        is_picked = np.isin(self.extremes.numbers, picks)
        n_rows = self.features.shape[0] * np.where(is_picked, 1, source.shape[0] / len(picks))
        warn_of_extreme_row(self.extremes, self.features, n_rows, source)


class _Found(NamedTuple):
    """What a pass has found in some consecutive rows."""

    shares: list[list[Block]]
    extremes: Extremes
    moments: Moments | None

    def merged(self, other: "_Found") -> "_Found":
        moments = self.moments.merged(other.moments) if self.moments and other.moments else None
        return _Found(self.shares + other.shares, self.extremes + other.extremes, moments)


def _find(
    picks: np.ndarray, summarise: Summarise | None, features: Block, labels: np.ndarray, first_row: int
) -> _Found:
    extremes = Extremes.of(features, first_row)
    shares = [[instances_of(some), theirs] for some, theirs in picked(picks, first_row, features, labels)]
    return _Found(shares, extremes, summarise(features, labels) if summarise else None)


def draw_sample(rows: Rows, picks: np.ndarray, workspace: Workspace, summarise: Summarise | None = None) -> Sample:
    """Make one pass that checks every row and keeps the picked ones, in memory if they fit and else on disk."""
    features, labels = (rows.columns[name] for name in _COLUMNS)
    sample_bytes = len(picks) * (features.row_bytes + 8 * labels.reader.shape[1])
    result_bytes = 8 * features.reader.shape[1]
    if summarise:
        result_bytes = 8 * (features.reader.shape[1] + labels.reader.shape[1]) ** 2
    find = partial(_find, picks, summarise)

    if workspace.reserve("the sample", _COPIES_OF_SAMPLE * sample_bytes):
        found = rows.reduce(find, _COLUMNS, _Found.merged, numbered=True, result_bytes=result_bytes)
        kept_features, kept_labels = joined(found.shares)
        return Sample(ArrayReader(kept_features), ArrayReader(kept_labels), found.extremes, found.moments)

    spills, total = [Spill(), Spill()], None
    for found in rows.stream(find, _COLUMNS, numbered=True, result_bytes=result_bytes):
        while found.shares:
            for spill, block in zip(spills, found.shares.pop(), strict=True):
                spill.append(block)
        total = found if total is None else total.merged(found)
        del found  # its moments would stay alive while the next block's are made
    assert total
    return Sample(spills[0].reader(), spills[1].reader(), total.extremes, total.moments)
