"""A uniform sample in one pass, which also finds the extreme rows.

A row is extreme if it lies so far from the others that it outweighs them all, as a code for "missing" often does.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.blocks import BagBlock, Block, Matrix, as_dense, csr_parts, is_sparse, require_finite, stack
from streamhash.arrays.readers import ArrayReader, Reader, Reordered
from streamhash.kernels.jit import frozen
from streamhash.kernels.sums import distances_dense, distances_sparse
from streamhash.learning.regression import moments
from streamhash.runtime.blocks import read_batches
from streamhash.runtime.passes import Rows, add
from streamhash.runtime.scratch import Spill, Workspace

_MIN_ROWS, _MAX_ROWS = 10, 1000  # from which the usual distance is estimated
_USUAL_QUANTILE = 0.99  # high enough to count a long tail as usual, while 1% of the rows may still be extreme
_MIN_WEIGHT = 4  # an extreme row adds this many times as much to the variance as all rows would at the usual distance

_COPIES_OF_SAMPLE = 2  # the blocks' shares of it, and the array that joins them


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
    return Reordered(rows, ArrayReader(numbers))


def instances_of(block: Block) -> Matrix:
    """Return the instances of a block of bags, and any other block as it is."""
    return block.instances if isinstance(block, BagBlock) else block


def squared_distances(rows: Matrix, point: np.ndarray | None = None) -> np.ndarray:
    """Return each row's squared distance from a point, or else from the first row."""
    point = _row_as_point(rows, 0) if point is None else point
    if is_sparse(rows):
        return distances_sparse(*csr_parts(rows), frozen(point))
    return distances_dense(frozen(rows), frozen(point))


def _row_as_point(rows: Matrix, number: int) -> np.ndarray:
    return as_dense(rows[number : number + 1])[0].astype(np.float64)


@dataclass(frozen=True)
class Extremes:
    """The row that is nearest to one point, and the farthest from it. If any row is extreme, one of these two is."""

    numbers: np.ndarray  # their row numbers or, for instances, the numbers of their bags
    rows: Matrix  # their values

    @classmethod
    def of(cls, block: Block, first_row: int, distances: np.ndarray | None = None) -> "Extremes":
        """Look through a block. Unless its `distances` from a point are given, this also checks that it is finite."""
        rows = instances_of(block)
        if distances is None:
            distances = squared_distances(rows)
            if is_sparse(rows) or not np.isfinite(distances).all():
                require_finite(block)
        pair = np.array([distances.argmin(), distances.argmax()])
        numbers = np.searchsorted(block.offsets, pair, "right") - 1 if isinstance(block, BagBlock) else pair
        return cls(first_row + numbers, rows[pair])

    def __add__(self, later: "Extremes") -> "Extremes":
        rows = stack([self.rows, later.rows])
        pair = np.array([0, squared_distances(rows).argmax()])
        return Extremes(np.concatenate([self.numbers, later.numbers])[pair], rows[pair])

    @np.errstate(over="ignore")
    def refuse(self, sample: Reader, n_rows: float | np.ndarray, source: Reader, rescales: bool = False) -> None:
        """Refuse one of the two if it outweighs its `n_rows` of rows like the sample's. They all come from `source`.

        A fit that `rescales` its columns can bear one that is only seldom large, but loses one that a far value
        outweighs.
        """
        if sample.shape[0] < _MIN_ROWS:
            return
        sample = rows_at(sample, np.linspace(0, sample.shape[0] - 1, min(sample.shape[0], _MAX_ROWS)).astype(np.intp))
        point, distances = _usual_row(sample)
        weights = squared_distances(self.rows, point) / n_rows
        farthest = int(weights.argmax())
        number, row = int(self.numbers[farthest]), _row_as_point(self.rows, farthest)
        column = int(np.abs(row - point).argmax())
        spoils, square = _outweighs(weights[farthest], distances, not rescales), (row[column] - point[column]) ** 2
        if rescales and not spoils and square > _MIN_WEIGHT * _usual(distances):
            values = np.concatenate([as_dense(rows[:, [column]])[:, 0] for rows in read_batches(sample)])
            squares = (values - np.median(values).astype(np.float64)) ** 2
            spoils = bool(np.median(squares)) and _outweighs(square / np.broadcast_to(n_rows, 2)[farthest], squares)
        if not spoils:
            return
        place, method = ("bag", "NeuralHashMIML") if hasattr(source, "offsets") else ("features row", "NeuralHashLDL")
        name = repr(source.names[column]) if source.names else column
        problem = f"has {row[column]:g} in column {name}, so far from the other rows that it would spoil the fit."
        advice = f"Or use the method 'neural' ({method}), which bounds such values."
        raise ExtremeRowError(place, number, f"{problem} Correct the value, drop the row or clip the column. {advice}")


class ExtremeRowError(ValueError):
    """A row would spoil a fit. The arguments are what rows are called, this one's number, and what it has."""

    def __str__(self) -> str:
        return " ".join(map(str, self.args))


def _usual_row(sample: Reader) -> tuple[np.ndarray, np.ndarray]:
    """Return a row that is not extreme, and the squared distance of each row from it."""

    def distances_to(place: int) -> tuple[np.ndarray, np.ndarray]:
        point = _row_as_point(sample.read(place, place + 1), 0)
        return point, np.concatenate([squared_distances(rows, point) for rows in read_batches(sample)])

    # Even if the first row is extreme, the one at the median distance from it is not.
    return distances_to(int(distances_to(0)[1].argsort()[sample.shape[0] // 2]))


def _usual(squares: np.ndarray) -> float:
    """Return the squared distance within which nearly all rows lie."""
    return float(np.quantile(squares, _USUAL_QUANTILE, method="lower"))


def _outweighs(weight: float, squares: np.ndarray, together: bool = True) -> bool:
    """Say whether a row's share of the variance, or that of some far rows `together`, drowns all usual rows."""
    of_several = (np.sort(squares)[:-1] / len(squares)).sum() if together else 0
    return bool(0 < _MIN_WEIGHT * _usual(squares) < max(weight, of_several))


class DrawnSample(NamedTuple):
    """The picked rows, and what the pass that drew them found in all rows."""

    # The picked rows in their order. For bags, the features are their instances.
    features: Reader
    labels: Reader
    extremes: Extremes  # the rows that are farthest apart
    moments: Any  # the `Moments` of all rows if they were asked for, and else 0

    def refuse_extreme_row(self, picks: np.ndarray, source: Reader, rescales: bool) -> None:
        """Refuse a row that outweighs all of the `source` or, if it is among the picks, all of the sample."""
        is_picked = np.isin(self.extremes.numbers, picks)
        n_rows = self.features.shape[0] * np.where(is_picked, 1, source.shape[0] / len(picks))
        self.extremes.refuse(self.features, n_rows, source, rescales)


def _find(picks: np.ndarray, with_moments: bool, features: Block, labels: np.ndarray, first_row: int) -> tuple:
    """Return a block's share of the sample, its extremes and its moments. Those of consecutive blocks add up."""
    extremes = Extremes.of(features, first_row)
    shares = [[instances_of(some), theirs] for some, theirs in picked(picks, first_row, features, labels)]
    return shares, extremes, moments(features, labels) if with_moments else 0


def draw_sample(rows: Rows, picks: np.ndarray, workspace: Workspace, with_moments: bool = False) -> DrawnSample:
    """Make one pass that checks every row and keeps the picked ones, in memory if they fit and else on disk."""
    both, find = ["features", "labels"], partial(_find, picks, with_moments)
    width, n_labels = (rows.columns[name].reader.shape[1] for name in both)
    sample_bytes = len(picks) * (rows.columns["features"].row_bytes + 8 * n_labels)
    result_bytes = 8 * (width + n_labels) ** 2 if with_moments else 8 * width
    if workspace.reserve("the sample", _COPIES_OF_SAMPLE * sample_bytes):
        shares, extremes, sums = rows.reduce(find, both, numbered=True, result_bytes=result_bytes)
        features, labels = joined(shares)
        return DrawnSample(ArrayReader(features), ArrayReader(labels), extremes, sums)

    spills = [Spill(), Spill()]
    total: tuple = ()
    for shares, *found in rows.stream(find, both, numbered=True, result_bytes=result_bytes):
        while shares:
            for spill, block in zip(spills, shares.pop(), strict=True):
                spill.append(block)
        total = add(total, found) if total else tuple(found)
        del found  # its moments would stay alive while the next block's are made
    return DrawnSample(spills[0].reader(), spills[1].reader(), *total)
