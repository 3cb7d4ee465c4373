"""What a network is shown of a row's features.

Numeric columns are centred, scaled and bounded, each on its own, and meet a dense first layer. In a narrow table each
also gets ramps between its quantiles, which let a network bend as sharply as a tree. A time gets narrow bumps besides,
by which it can tell what was peculiar to a week. The other columns of wide sparse rows, such as hashed words, each
have a slot in a table of weights, of which a row touches only its own.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from streamhash.arrays import blocks
from streamhash.arrays.blocks import Arrays, BagBlock, Block, Matrix, as_dense, as_sparse, is_sparse, sparse_columns
from streamhash.kernels.jit import frozen
from streamhash.kernels.scaling import UNKNOWN, fill_ramps, scale_columns, scale_entries, split_rows
from streamhash.schema import NUMBERS_PER_DATE, Features

_MAX_NUMERIC = 2048  # sparse rows that have no more columns than this are taken as dense
_DENSE_SHARE = 0.1  # and so are those in which this share of the values is not zero
MANY_LABELS = 100  # with more, each has so few rows that rare columns must not be blown up, however few they are
_FILLED_SHARE = 0.9  # a column of sparse rows is numeric if this share of the rows has it,
_ODD_SIZE = 30  # or if its values are this many times larger or smaller than those of most columns
_MIN_COUNT = 2  # a column that the sample has only once teaches nothing about other rows
_MAX_LENGTH = 2.0  # of the sparse part of a row, in lengths of the median row
_SCALE_QUANTILE = 0.8  # of a column's deviations. It is near 1.3 standard deviations for Gaussian values.
_CODE_DEVIATIONS = 50  # a value that lies so many usual deviations from the distinct others is a code, such as -999
MAX_RAMPS, _MIN_BINS, _MAX_BINS, _ROWS_PER_BIN = 384, 4, 16, 1000
_MAX_BUMPS, _DAYS_PER_BUMP, _BUMP_HEIGHT = 64, 4, 4.0
_MIN_DAYS = 40  # rows from fewer days cannot spare whole days to be judged on

_NO_VALUES, _NO_SLOTS = frozen(np.empty(0, np.float32)), frozen(np.empty(0, np.int32))


class Prepared(NamedTuple):
    """Rows, or the instances of bags, as a network takes them."""

    dense: np.ndarray  # the scaled numeric columns, the marks of their gaps, and then the ramps
    # The other columns as CSR rows over the table's slots. An entry with a negative slot has no weights.
    values: np.ndarray
    slots: np.ndarray
    starts: np.ndarray
    columns: np.ndarray  # the column that each of those entries came from
    offsets: Any = None  # the instances at which bags start

    @property
    def size(self) -> int:
        return len(self.dense) if self.offsets is None else len(self.offsets) - 1

    def rows(self, start: int, stop: int) -> "Prepared":
        """Return some consecutive rows or bags, with no copy."""
        dense, values, slots, starts, columns, offsets = self
        if offsets is not None:
            start, stop, offsets = offsets[start], offsets[stop], offsets[start : stop + 1] - offsets[start]
        return Prepared(dense[start:stop], values, slots, starts[start : stop + 1], columns, offsets)


Prepare = Callable[[Block], Prepared]


@dataclass(frozen=True)
class Inputs:
    """How rows are prepared."""

    numeric: np.ndarray  # the numbers of the numeric columns
    # For each of those, what is subtracted, and what the rest is multiplied by before it is bounded.
    centres: np.ndarray
    factors: np.ndarray
    gains: np.ndarray  # a factor for all numeric columns after that, and one for all other columns
    # For each ramp, the numeric column that it follows, and where and how steeply it rises.
    ramp_columns: np.ndarray
    ramp_middles: np.ndarray
    ramp_slopes: np.ndarray
    slot_of: np.ndarray  # The slot of each column, as `split_rows` takes them. It is empty if all columns are numeric.
    # The numeric columns whose gaps are marked. Any gap counts as its column's centre. If this is None, a gap is an
    # error.
    marked: np.ndarray | None = None
    # If the rows have a date, the column of its time, and how many of the last ramps become its bumps.
    timing: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name, array in self.arrays().items():
            object.__setattr__(self, name, frozen(array))

    def __reduce__(self) -> tuple[Any, ...]:
        return Inputs.rebuild, (self.arrays(),)

    def arrays(self) -> Arrays:
        return {field.name: array for field in fields(self) if (array := getattr(self, field.name)) is not None}

    @classmethod
    def rebuild(cls, arrays: Arrays) -> Self:
        return cls(**{field.name: arrays[field.name] for field in fields(cls) if field.name in arrays})

    @cached_property
    def n_dense(self) -> int:
        """The width of the dense part of a prepared row."""
        return len(self.numeric) + (0 if self.marked is None else len(self.marked)) + len(self.ramp_columns)

    @property
    def n_slots(self) -> int:
        """The number of rows in the table."""
        return int(self.slot_of.max(initial=UNKNOWN)) + 1

    def require_valid(self, block: Block) -> None:
        """Raise `BadRow` for a row that cannot be prepared."""
        blocks.require_finite(block, allows_gaps=self.marked is not None)

    def days(self, block: Matrix) -> np.ndarray | None:
        """Return the day of each row, which is NaN for a gap, or None if the rows have no date."""
        return None if self.timing is None else np.floor(_columns_of(block, self.timing[:1])[:, 0], dtype=np.float64)

    def prepare(self, block: Matrix) -> Prepared:
        """Return rows as the network takes them. This may raise `BadRow`."""
        if len(self.slot_of):
            self.require_valid(block)
            values, columns, starts = _entries(block)
            numbers, slots = split_rows(values, columns, starts, self.slot_of, self.numeric)
            values, slots = frozen(scale_entries(values, slots, starts, self.gains[1], _MAX_LENGTH)), frozen(slots)
        else:
            numbers, starts = as_dense(block), np.zeros(block.shape[0] + 1, np.int64)
            values, slots, columns = _NO_VALUES, _NO_SLOTS, _NO_SLOTS
        dense, n_numeric = np.empty((block.shape[0], self.n_dense), np.float32), len(self.numeric)
        if not scale_columns(frozen(numbers), self.centres, self.factors, self.gains[0], dense):
            self.require_valid(block)
        if self.marked is not None and len(self.marked):
            dense[:, n_numeric : n_numeric + len(self.marked)] = np.isnan(numbers.take(self.marked, axis=1))
        if len(self.ramp_columns):
            fill_ramps(self.ramp_columns, self.ramp_middles, self.ramp_slopes, dense)
        if self.timing is not None and (n_bumps := self.timing[1]):
            dense[:, -n_bumps:] = _BUMP_HEIGHT / 2 * (dense[:, -n_bumps - 1 : -1] - dense[:, -n_bumps:])
        return Prepared(dense, values, slots, starts, columns)

    def prepare_bags(self, bags: BagBlock) -> Prepared:
        """Prepare each instance as a row."""
        return self.prepare(bags.instances)._replace(offsets=np.array(bags.offsets))


def _columns_of(block: Matrix, columns: np.ndarray) -> np.ndarray:
    return as_dense(sparse_columns(block, columns) if is_sparse(block) else block[:, columns])


def _entries(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the parts of a block as CSR rows."""
    block = as_sparse(block)
    if block.shape[0] == 1:  # a service asks for one row at a time, which mostly needs no more than sorting
        order = block.indices.argsort()
        values, columns = block.data.take(order), block.indices.take(order)
        if len(values) == np.count_nonzero(values) == 1 + np.count_nonzero(columns[1:] - columns[:-1]):
            return frozen(values), frozen(columns), block.indptr.astype(np.int64)
    values, columns, starts = blocks.csr_parts(blocks.canonical(block))
    return values, columns, starts.astype(np.int64)


class TrainingRows(NamedTuple):
    """What is known of the rows, or of the instances, that a network learns from."""

    features: Features  # what their columns are
    # A few thousand of them, and all of them.
    first: Block
    blocks: Iterable[Matrix]
    n_rows: int  # how many there are
    column_counts: np.ndarray | None  # For sparse rows, how many entries each column has. Its length is a power of two.
    n_labels: int = 1  # how many labels they have


def learn_inputs(training: TrainingRows, max_slots: int, max_ramps: int = MAX_RAMPS) -> Inputs:
    """Work out how to prepare rows."""
    features, rows, all_rows, n_rows, column_counts, n_labels = training
    n_features, sparse_gain = rows.shape[1], 1.0
    is_narrow = n_features <= _MAX_NUMERIC and n_labels <= MANY_LABELS
    if column_counts is None or is_narrow or column_counts.sum() >= _DENSE_SHARE * n_rows * n_features:
        numeric, slot_of = np.arange(n_features), np.empty(0, np.int32)
    else:
        rows, n_measured = as_sparse(rows), features.n_numbers + NUMBERS_PER_DATE * len(features.dates)
        is_known = features.hashes and not features.fills and n_measured <= _MAX_NUMERIC
        numeric = np.arange(n_measured) if is_known else np.union1d(_numeric_columns(rows), features.time_columns)
        numeric = numeric.astype(np.int64)
        slot_of = _slots(column_counts, numeric, max_slots)
        sparse_gain, rows = 1 / _usual_length(rows, numeric), sparse_columns(rows, numeric)

    by_column = rows.T.tocsr() if is_sparse(rows) else rows.T
    n_bins = min(_MAX_BINS, max_ramps // max(1, len(numeric)), n_rows // _ROWS_PER_BIN)
    (centres, factors, variances), marked = np.zeros((3, len(numeric))), list[int]()
    knots, times = [], {}
    for column in range(len(numeric)):
        values = as_dense(by_column[column : column + 1])[0].astype(np.float64)
        if np.isnan(values).any():
            values, marked = values[~np.isnan(values)], [*marked, column]
        centres[column], factors[column] = _centre_and_factor(values) if len(values) else (0, 0)
        scaled = np.empty((len(values), 1), np.float32)
        scale_columns(frozen(values[:, None]), frozen(centres[column:]), frozen(factors[column:]), 1.0, scaled)
        variances[column] = scaled.var(dtype=np.float64) if len(values) else 0
        knots.append((column, _knots(scaled[:, 0], n_bins)))
        if numeric[column] in features.time_columns and (n_days := len(np.unique(np.floor(values)))) >= _MIN_DAYS:
            times[n_days] = column, scaled[:, 0]
    if len(constant := np.flatnonzero(factors == 0)):
        factors[constant] = _factors_of_rare(all_rows, numeric[constant], centres[constant])

    timing = None
    if times:  # of several dates, the one that the most rows share is the likeliest to say when they were recorded
        column, time = times[min(times)]
        own = _knots(time, min(_MAX_BUMPS, min(times) // _DAYS_PER_BUMP, n_rows // _ROWS_PER_BIN))
        knots, timing = [*knots, (column, own)], np.array([numeric[column], max(0, len(own) - 2)])
    gain = 1 / np.sqrt(variances.mean()) if variances.any() else 1.0
    ramps = _ramps([(column, gain * own) for column, own in knots])
    gaps = np.array(marked, np.int64) if features.allows_gaps else None
    return Inputs(numeric, centres, factors, np.array([gain, sparse_gain]), *ramps, slot_of, gaps, timing)


def _factors_of_rare(all_rows: Iterable[Matrix], columns: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Scale the columns that are constant in the first rows by their greatest deviation in any row."""
    halves = np.zeros(len(columns))
    for block in all_rows:
        halves = np.fmax(halves, np.fmax.reduce(np.abs(_columns_of(block, columns) / 2 - centres / 2)))
    return np.where(halves > 0, 0.5 / np.maximum(halves, 1e-300), 0)


def _numeric_columns(rows: Block) -> np.ndarray:
    """Find the columns of wide sparse rows that hold measurements, and not the presence of a word or a category."""
    columns, which, counts = np.unique(rows.indices, return_inverse=True, return_counts=True)
    if not len(columns):
        return np.empty(0, np.int64)
    sizes = np.bincount(which, np.nan_to_num(np.log(np.abs(rows.data, dtype=np.float64)))) / counts
    is_odd = np.abs(sizes - np.median(sizes)) > np.log(_ODD_SIZE)
    found = np.flatnonzero((counts >= _FILLED_SHARE * rows.shape[0]) | (is_odd & (counts >= _MIN_COUNT)))
    most_filled = found[np.argsort(-counts[found], kind="stable")[:_MAX_NUMERIC]]
    return np.sort(columns[most_filled]).astype(np.int64)


def _usual_length(rows: Block, numeric: np.ndarray) -> float:
    """Return the median length of sparse rows without their numeric columns."""
    values = np.where(np.isin(rows.indices, numeric) | np.isnan(rows.data), 0, rows.data).astype(np.float64)
    with np.errstate(over="ignore"):
        squares = np.bincount(np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr)), values**2)
    return float(np.sqrt(min(np.median(squares[squares > 0]), 1e300))) if squares.any() else 1.0


def _slots(column_counts: np.ndarray, numeric: np.ndarray, max_slots: int) -> np.ndarray:
    """Give the most frequent columns a slot each, the most frequent first so that they share the processor's cache."""
    wrapped = numeric & (len(column_counts) - 1)
    seen = np.setdiff1d(np.flatnonzero(column_counts >= _MIN_COUNT), wrapped, assume_unique=True)
    kept = seen[np.argsort(-column_counts[seen], kind="stable")[:max_slots]]
    slot_of = np.full(len(column_counts), UNKNOWN, np.int32)
    slot_of[kept] = np.arange(len(kept))
    slot_of[wrapped] = -2 - np.arange(len(numeric))
    return slot_of


def _centre_and_factor(values: np.ndarray) -> tuple[float, float]:
    """Return a column's median, and one over a usual deviation from it.

    Neither is moved by an extreme row, nor by a code for "missing" that many rows have. Among the distinct values,
    such a code is just one extreme.
    """
    centre, half = _median_and_half_deviation(np.unique(values))
    centre, half = _median_and_half_deviation(values[np.abs(values / 2 - centre / 2) / _CODE_DEVIATIONS <= half])
    return centre, 0.5 / max(half, 1e-300) if half else 0.0


def _median_and_half_deviation(values: np.ndarray) -> tuple[float, float]:
    """Half of a difference cannot overflow."""
    centre = float(np.quantile(values, 0.5, method="lower"))
    halves = np.abs(values[values != centre] / 2 - centre / 2)
    return centre, float(np.quantile(halves, _SCALE_QUANTILE, method="lower")) if len(halves) else 0.0


def _knots(scaled: np.ndarray, n_bins: int) -> np.ndarray:
    """Return the ends of a column's ramps. Its median, which in a sparse column is most rows, counts only once."""
    if n_bins < _MIN_BINS or not scaled.any():
        return np.empty(0, np.float32)
    knots = np.union1d(np.quantile(scaled[scaled != 0], np.linspace(0, 1, n_bins + 1), method="nearest"), [0])
    knots = knots[np.diff(knots, prepend=-np.inf) > 1e-4]
    return knots if len(knots) > 2 else knots[:0]


def _ramps(knots: list[tuple[int, np.ndarray]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the column, the middle and the slope of a ramp between each two knots of each column."""
    columns = np.array([column for column, own in knots for _ in own[1:]], np.int64)
    lows, highs = (np.concatenate([[], *(own[part] for _, own in knots)]) for part in (slice(-1), slice(1, None)))
    return columns, ((lows + highs) / 2).astype(np.float32), (2 / (highs - lows)).astype(np.float32)
