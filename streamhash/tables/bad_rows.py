"""Rows that no estimator could take: finding them, and then stopping at them or dropping them.

A problem is the end of a sentence that starts with the row's place, such as ", column 'a': the cell is empty."
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import Matrix, is_sparse
from streamhash.errors import warn
from streamhash.schema import Schema
from streamhash.settings import option
from streamhash.tables.examples import Batch, Examples, Stream

Problems = dict[int, str]
CheckedBatch = tuple[Batch, Problems]  # the good rows, and the problems of the others by their line or row in the file

_FEW_ROWS = 5  # so many bad rows are taken for accidents in a file of any length
_FEW_SHARE = 0.1  # and so is this share of a longer file
_MAX_EXPLAINED, _MAX_PLACED = 3, 10  # in the warning, which should fit on a screen

# Totals are looked for in the first columns of the features and of the labels. Two of those must add up a few positive
# values and no negative one, since otherwise a row is often the sum of the others by chance.
_SUMMED_COLUMNS, _MIN_SUMMED_VALUES, _SUMMED_ROWS = 4, 3, 4096


class RowRules(NamedTuple):
    """What the rows of one source must be like."""

    schema: Schema  # Names the columns. The rows have only the features' numbers.
    # "distributions", the "sets" of bags, or "votes", which may all be 0 in a row because rows are summed.
    labels_are: str
    # Whether a feature may be missing, and what follows the news of one if not.
    allows_gaps: bool
    advice_for_gaps: str


def find_problems(batch: Batch, rules: RowRules) -> Problems:
    """Return what is wrong with each bad row."""
    schema, problems = rules.schema, {}
    if batch.weights is not None:
        name = schema.weights and schema.weights.name
        for row in np.flatnonzero(~(np.isfinite(batch.weights) & (batch.weights >= 0))).tolist():
            problems[row] = f", column {name!r}: the weight {batch.weights[row]:g} is not 0 or more."
    if is_sparse(batch.labels):  # then all that it has are ones
        problems |= _bad_distributions(batch.labels.sum(axis=1)[:, None], None, rules.labels_are != "distributions")
    elif batch.labels is not None:
        labels, names = batch.labels, schema.label_names
        if rules.labels_are == "sets":
            for row, column in np.argwhere(~np.isin(labels, (-1, 0, 1))).tolist():
                problems[row] = f"{_column(names, 'labels', column)}: {labels[row, column]:g} is not 0/1 or −1/+1."
        else:
            problems |= _bad_distributions(labels, names, rules.labels_are == "votes")
        problems |= _not_finite(labels, names, "labels")
    if batch.cells is not None:
        problems |= batch.cells.problems(rules)
    numbers = schema.features.numbers if schema.features else None
    return problems | _not_finite(batch.features, numbers, "features", rules.allows_gaps, rules.advice_for_gaps)


def split_off(batch: Batch, problems: Problems, numbers: Sequence[int] | np.ndarray, others: Problems) -> CheckedBatch:
    """Take out the rows with problems, whose places in the file are in `numbers`. The `others` never made a row."""
    good = batch.take(np.delete(np.arange(batch.n_rows), list(problems))) if problems else batch
    return good, {int(numbers[row]): problem for row, problem in problems.items()} | others


def checked_batches(examples: Examples, rules: RowRules) -> Iterator[CheckedBatch]:
    """Check rows that are arrays already. A bag is bad if one of its instances is."""
    for rows, batch in examples.batches():
        if examples.schema.bag:
            bags = batch.features
            wrong = find_problems(Batch(bags.instances), rules)
            problems = {int(bags.offsets.searchsorted(row, "right")) - 1: problem for row, problem in wrong.items()}
        else:
            problems = find_problems(batch, rules)
        yield split_off(batch, problems, rows, {})


def _column(names: Sequence[str] | None, role: str, column: int) -> str:
    return f", column {names[column]!r}" if names else f", {role} column {column}"


def _bad_distributions(labels: np.ndarray, names: Sequence[str] | None, may_be_zero: bool) -> Problems:
    if not labels.size or labels.min() > 0:
        return {}
    empty = [] if may_be_zero else np.flatnonzero(~labels.any(axis=1)).tolist()
    problems = dict.fromkeys(empty, ": the labels sum to 0.")
    for row, column in np.argwhere(labels < 0).tolist():
        problems[row] = f"{_column(names, 'labels', column)}: {labels[row, column]:g} is negative."
    return problems


def _not_finite(
    values: Matrix, names: Sequence[str] | None, role: str, fills: bool = False, advice: str = ""
) -> Problems:
    if isinstance(values, np.ndarray):
        bad = np.isinf(values) if fills else ~np.isfinite(values)
        if not np.count_nonzero(bad):  # for a few values, this is much quicker than `any`
            return {}
        rows = np.flatnonzero(bad.any(axis=1))
        columns = bad[rows].argmax(axis=1)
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
        self._examples: list[tuple[str, int, str]] = []  # the place, the number and the problem
        self._causes: Counter[str] = Counter()  # the dropped rows, by the start of their problems

    def good_rows(self, batches: Iterable[CheckedBatch], where: str, unit: str) -> Iterator[Batch]:
        """Yield the good rows of one file. `unit` is what its problems are numbered by: "line", "row" or "bag"."""
        n_good = n_bad = 0
        first = ""
        for good, problems in batches:
            n_good += good.n_rows
            n_bad += len(problems)
            for number, problem in sorted(problems.items()):
                first = first or f"{where} {unit} {number}{problem}"
                if not self.skip:
                    raise ValueError(first + _advice(n_bad, n_good + n_bad))
                self.drop(f"{where} {unit}", number, problem)
            self._n_kept += good.n_rows
            yield good
        if n_bad > _FEW_ROWS and not n_good:
            raise ValueError(f"{first} All {n_bad:,} rows of the file are bad, so skipping them would leave nothing.")

    def stream(self, batches: Iterable[CheckedBatch], schema: Schema, where: str, unit: str) -> Stream:
        """Return the `good_rows` of a table. If it has bags, its rows are their instances."""
        return Stream(schema, where, self.good_rows(batches, where, unit), of_instances=bool(schema.bag))

    def drop(self, place: str, number: int, problem: str) -> None:
        """Count one row as dropped, or raise if rows may not be skipped."""
        if not self.skip:
            raise ValueError(f"{place} {number}{problem} To drop it, pass {option('skip_bad_rows', True)}.")
        self._causes[problem.partition(": ")[0]] += 1
        if len(self._examples) < _MAX_PLACED:
            self._examples.append((place, number, problem))

    def drop_all(self, what: str, advice: str = "") -> None:
        """Warn that some rows are dropped together, or raise if rows may not be skipped."""
        if not self.skip:
            raise ValueError(f"Found {what}. {advice}To drop such rows, pass {option('skip_bad_rows', True)}.")
        warn(f"Dropped {what}.")

    def take_over(self, other: "BadRowLog") -> None:
        """Count the rows of another log, as if they came after this one's."""
        self._n_kept += other._n_kept
        self._examples = (self._examples + other._examples)[:_MAX_PLACED]
        self._causes.update(other._causes)

    def n_dropped_for(self, column: str) -> int:
        """Count the rows that were dropped for what they have in a column."""
        return self._causes[f", column {column!r}".partition(": ")[0]]

    def report(self) -> None:
        """Warn of the rows that were dropped. If no row was left, that is an error."""
        if not (n_dropped := self._causes.total()):
            return
        lines = [f"{place} {number}{problem}" for place, number, problem in self._examples[:_MAX_EXPLAINED]]
        if not self._n_kept:
            raise ValueError(f"{lines[0]} Every row is bad, so skipping them would leave nothing.")
        others: dict[str, list[str]] = {}
        for place, number, _ in self._examples[_MAX_EXPLAINED:]:
            others.setdefault(place, []).append(str(number))
        lines += [f"{place} {', '.join(numbers)}" for place, numbers in others.items()]
        if n_dropped > len(self._examples):
            lines.append(f"and {n_dropped - len(self._examples):,} more, which leaves {self._n_kept:,} rows")
        rows = "row" if n_dropped == 1 else "rows"
        warn("\n  ".join([f"Dropped {n_dropped} bad {rows}:", *lines]))


def without_totals(batches: Iterable[Batch], log: BadRowLog, where: str) -> Iterator[Batch]:
    """Treat as bad each row that is the sum of all rows above it, or of those since the last such row."""
    n_rows, sums, tallies, closed = 0, 0, 0, 0  # `closed` is what the sums were at the last row of totals
    for batch in batches:
        values = np.hstack([part[:, :_SUMMED_COLUMNS] for part in (batch.features, batch.labels) if part is not None])
        start, totals = 0, []
        while len(rows := values[start : start + _SUMMED_ROWS]):
            rows = np.asfortranarray(rows)  # NumPy is slow along short rows
            above = _running(sums, np.where(np.isnan(rows), 0, rows))
            counts = _running(tallies, np.where(rows < 0, -np.inf, rows > 0))
            is_large = (counts[:-1] >= _MIN_SUMMED_VALUES) & (2 * rows > above[:-1] - closed)
            large = np.flatnonzero(is_large.sum(axis=1) > 1)
            found = (row for row in large.tolist() if _is_sum(rows[row], above[row] - closed, above[row]))
            n_good = next(found, len(rows))
            sums, tallies, start = above[n_good], counts[n_good], start + n_good
            if n_good < len(rows):
                totals.append(start)
                closed, start = sums, start + 1
                log.drop(f"{where} data row", n_rows + start, " holds the totals of rows above it.")
        n_rows += batch.n_rows
        yield batch.take(np.delete(np.arange(batch.n_rows), totals)) if totals else batch


def _is_sum(row: np.ndarray, *all_sums: np.ndarray) -> bool:
    return any((np.isclose(row, sums, rtol=1e-4, atol=0) | np.isnan(row)).all() for sums in all_sums)


def _running(start: np.ndarray | int, rows: np.ndarray) -> np.ndarray:
    """Return the sums of each column before each row and after the last."""
    return np.insert(rows, 0, start, axis=0).cumsum(axis=0)


def _advice(n_bad: int, n_rows: int) -> str:
    """Offer to skip a few bad rows. Many of them point to a wrong column or option, which skipping would hide."""
    if n_bad <= min(n_rows / 2, max(_FEW_ROWS, _FEW_SHARE * n_rows)):
        return f" To drop such rows, pass {option('skip_bad_rows', True)}."
    return f" Of the {n_rows:,} rows read, {n_bad:,} are bad." if n_bad > 1 else ""
