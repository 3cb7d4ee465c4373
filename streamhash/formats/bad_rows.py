"""Rows that no estimator could take: finding them, and then stopping at them or dropping them.

A problem is the end of a sentence that starts with the row's place, such as ", column 'a': the cell is empty."
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamhash.arrays.types import Matrix
from streamhash.errors import warn
from streamhash.settings import option

if TYPE_CHECKING:
    from streamhash.formats.tables import TableBlock

Problems = dict[int, str]

_FEW_ROWS = 5  # so many bad rows are taken for accidents in a file of any length
_FEW_SHARE = 0.1  # and so is this share of a longer file
_MAX_EXPLAINED, _MAX_PLACED = 3, 10  # in the warning, which should fit on a screen


class CheckedBlock(NamedTuple):
    """The good rows of a block, and the problems of the others by their line or row in the file."""

    good: "TableBlock"
    problems: Problems


class RowRules(NamedTuple):
    """What the rows of one source must be like, and how messages name their columns.

    Attributes
    ----------
    labels_are
        "distributions", the "sets" of bags, or "votes", which may all be 0 in a row because rows are summed.
    fills
        Whether a feature may be missing.
    advice_for_gaps
        What follows the news of a missing feature.
    """

    feature_names: list[str] | None
    label_names: list[str] | None = None
    labels_are: str = "distributions"
    fills: bool = False
    advice_for_gaps: str = ""
    weight_name: str | None = None


def find_problems(block: "TableBlock", rules: RowRules) -> Problems:
    """Return what is wrong with each bad row."""
    problems: Problems = {}
    if block.weights is not None:
        for row in np.flatnonzero(~(np.isfinite(block.weights) & (block.weights >= 0))).tolist():
            problems[row] = f", column {rules.weight_name!r}: the weight {block.weights[row]:g} is not 0 or more."
    if block.labels is not None:
        if rules.labels_are == "sets":
            problems |= _bad_label_sets(block.labels, rules.label_names)
        else:
            problems |= _bad_distributions(block.labels, rules.label_names, rules.labels_are == "votes")
        problems |= _not_finite(block.labels, rules.label_names, "labels")
    if block.cells is not None:
        for row, name in block.cells.empty_rows("classes").items():
            problems[row] = f", column {name!r}: the class is missing."
        if not rules.fills:
            for row, name in block.cells.empty_rows("categories").items():
                problems[row] = f", column {name!r}: the category is missing.{rules.advice_for_gaps}"
    return problems | _not_finite(block.features, rules.feature_names, "features", rules.fills, rules.advice_for_gaps)


def split_off(block: "TableBlock", problems: Problems, numbers: Sequence[int] | np.ndarray) -> CheckedBlock:
    """Take the rows with problems out of a block. `numbers` has each row's line or row in the file."""
    if not problems:
        return CheckedBlock(block, {})
    good = block.take(np.delete(np.arange(block.n_rows), list(problems)))
    return CheckedBlock(good, {int(numbers[row]): problem for row, problem in problems.items()})


def _column(names: list[str] | None, role: str, column: int) -> str:
    return f", column {names[column]!r}" if names else f", {role} column {column}"


def _bad_distributions(labels: np.ndarray, names: list[str] | None, may_be_zero: bool) -> Problems:
    if not labels.size or labels.min() > 0:
        return {}
    problems: Problems = {}
    if not may_be_zero:
        problems = dict.fromkeys(np.flatnonzero(~labels.any(axis=1)).tolist(), ": the labels sum to 0.")
    for row, column in np.argwhere(labels < 0).tolist():
        problems[row] = f"{_column(names, 'labels', column)}: {labels[row, column]:g} is negative."
    return problems


def _bad_label_sets(labels: np.ndarray, names: list[str] | None) -> Problems:
    return {
        row: f"{_column(names, 'labels', column)}: {labels[row, column]:g} is not 0/1 or −1/+1."
        for row, column in np.argwhere(~np.isin(labels, (-1, 0, 1))).tolist()
    }


def _not_finite(values: Matrix, names: list[str] | None, role: str, fills: bool = False, advice: str = "") -> Problems:
    if isinstance(values, np.ndarray):
        finite = ~np.isinf(values) if fills else np.isfinite(values)
        if finite.all():
            return {}
        rows = np.flatnonzero(~finite.all(axis=1))
        columns = finite[rows].argmin(axis=1)
        found = values[rows, columns]
    else:
        entries = values.tocoo()
        bad = np.isinf(entries.data) if fills else ~np.isfinite(entries.data)
        rows, columns, found = entries.row[bad], entries.col[bad], entries.data[bad]
    return {
        row: f"{_column(names, role, column)}: {value} is missing, or is not a finite number."
        + (advice if np.isnan(value) else "")
        for row, column, value in zip(rows.tolist(), columns.tolist(), found.tolist(), strict=True)
    }


class BadRowLog:
    """Stops at the first bad row or, with `skip`, drops the bad rows and keeps count for one warning."""

    def __init__(self, skip: bool = False) -> None:
        self.skip = skip
        self._n_kept = 0
        self._n_dropped = 0
        self._examples: list[tuple[str, int, str]] = []  # the place, the number and the problem
        self._prints: Counter[str] = Counter()  # for each place, a sum that stands for the numbers of its dropped rows

    def good_rows(self, blocks: Iterable[CheckedBlock], where: str, unit: str) -> Iterator["TableBlock"]:
        """Yield the good rows of one file. `unit` is what its problems are numbered by: "line", "row" or "bag"."""
        n_good = n_bad = 0
        first = ""
        for good, problems in blocks:
            n_good += good.n_rows
            n_bad += len(problems)
            for number, problem in sorted(problems.items()):
                first = first or f"{where} {unit} {number}{problem}"
                if not self.skip:
                    raise ValueError(first + _advice(n_bad, n_good + n_bad, _has_gaps(good)))
                self.drop(f"{where} {unit}", number, problem)
            self._n_kept += good.n_rows
            yield good
        if n_bad > _FEW_ROWS and not n_good:
            raise ValueError(f"{first} All {n_bad:,} rows of the file are bad, so skipping them would leave nothing.")

    def drop(self, place: str, number: int, problem: str) -> None:
        """Count one row as dropped, or raise if rows may not be skipped."""
        if not self.skip:
            raise ValueError(f"{place} {number}{problem} To drop it, pass {option('skip_bad_rows', True)}.")
        self._n_dropped += 1
        self._prints[place] += hash((number, 0))
        if len(self._examples) < _MAX_PLACED:
            self._examples.append((place, number, problem))

    def take_over(self, other: "BadRowLog") -> None:
        """Count the rows of another log, as if they came after this one's."""
        self._n_kept += other._n_kept
        self._n_dropped += other._n_dropped
        self._examples = (self._examples + other._examples)[:_MAX_PLACED]
        self._prints.update(other._prints)

    def agrees_with(self, other: "BadRowLog") -> bool:
        """Say whether another log has dropped the same rows from each file that this one has dropped any from."""
        return all(other._prints[place] == own for place, own in self._prints.items())

    def report(self) -> None:
        """Warn of the rows that were dropped. If no row was left, that is an error."""
        if not self._n_dropped:
            return
        lines = [f"{place} {number}{problem}" for place, number, problem in self._examples[:_MAX_EXPLAINED]]
        if not self._n_kept:
            raise ValueError(f"{lines[0]} Every row is bad, so skipping them would leave nothing.")
        others: dict[str, list[str]] = {}
        for place, number, _ in self._examples[_MAX_EXPLAINED:]:
            others.setdefault(place, []).append(str(number))
        lines += [f"{place} {', '.join(numbers)}" for place, numbers in others.items()]
        if self._n_dropped > len(self._examples):
            lines.append(f"and {self._n_dropped - len(self._examples):,} more, which leaves {self._n_kept:,} rows")
        rows = "row" if self._n_dropped == 1 else "rows"
        warn("\n  ".join([f"Dropped {self._n_dropped} bad {rows}:", *lines]))


def _has_gaps(block: "TableBlock") -> bool:
    return isinstance(block.features, np.ndarray) and bool(np.isnan(block.features).any())


def _advice(n_bad: int, n_rows: int, has_gaps: bool) -> str:
    """Offer to skip a few bad rows. Many of them point to a wrong column or option, which skipping would hide.

    Where there are gaps, a small share of the rows may be all that a column of text fills.
    """
    if n_bad <= min(n_rows / 2, _FEW_ROWS if has_gaps else max(_FEW_ROWS, _FEW_SHARE * n_rows)):
        return f" To drop such rows, pass {option('skip_bad_rows', True)}."
    return f" Of the {n_rows:,} rows read, {n_bad:,} are bad." if n_bad > 1 else ""
