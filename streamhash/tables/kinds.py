"""Tell what each column of a table holds, from its type and its first values.

Values are judged as a CSV file would spell them, and the sample has a fixed size. So the kinds depend neither on the
format nor on the budget.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.arrays.labels import are_label_sets
from streamhash.schema import not_among
from streamhash.settings import option
from streamhash.tables.arrow import GAPS, as_marks, is_date_type, seconds_of
from streamhash.tables.examples import Batch
from streamhash.tables.options import ASIDE, CATEGORY, DATE, NUMBER, ROW_NUMBER, TEXT, ReadOptions, Survey

_MIN_VALUES, _MAX_VALUES, _MAX_CELLS = 100, 10_000, 250_000  # of each column, and of all
_ROWS_PER_VALUE = 10  # how far a column with gaps is followed
_MAX_LENGTH = 200  # the rest of a cell says nothing more about its kind
_FEW_STRAYS, _STRAY_SHARE = 2, 0.05  # so many odd cells are mistakes, and do not change a column's kind
_FEW_KINDS, _MANY_KINDS = 20, 200  # distinct values: that are learned one by one, and that are better taken apart
_MIN_REPEATS = 20  # integers are ids if they have no repeat where chance would give so many
_MIN_SERIALS = 200  # fewer that start far from 0 may be years or ages, with a row for each
_MIN_SUMS = 5  # in fewer distinct rows, one label is often the sum of the others by chance

_GAPS = pa.array(GAPS, pa.large_string())
_DIGITS = r"(\d+|\d{1,3}([,.'\x{2019}\pZ]\d{2,3})+)"
_DECIMAL = rf"({_DIGITS}([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?"
_NUMBER = (  # in any country's or spreadsheet's style. Several in a cell are for the parser of numbers to explain.
    rf"[-+−(]?(\p{{Sc}}\pZ?)?{_DECIMAL}(\pZ?[%\p{{Sc}}])?[-)]?|[-+]?inf(inity)?|true|false"
    r"|[-+.\d][-+.\de]*( +[-+.\d][-+.\de]*)+|\[ *[-+.\d].*\]"
)
_AMOUNT = rf"{_NUMBER}|[-+<>~]? ?{_DECIMAL} ?[\pL°/]{{0,4}}"  # such as 12 kg or <0.5
_DOTTED_DATE = r"^\d\d?\.\d\d\.\d+$"  # which only looks like a number with marks between its thousands
_PADDED = r"0\d\d+"  # 007 is a code
_CODE = r"[!-~]*\d[!-~]*|\pL+ \d+"
_ID_NAME = re.compile(r"(?i:(^|[\W_])ids?|^index|^level_0)$|[a-z]I[Dd]$")
_WEIGHT_NAME = re.compile(r"weight|(^|[\W_])(w|wt|wgt)$", re.IGNORECASE)
_VOTES_NAME = re.compile(r"votes|raters|ratings|(^|[\W_])count", re.IGNORECASE)
_TOTAL_NAME = re.compile(r"(^|[\W_])(total|sum|count|mean|avg|average)($|[\W_])", re.IGNORECASE)


class _UnclearKindError(ValueError):
    """A column could be of several kinds. The message follows its name, and has the remedy."""


class ColumnSample:
    """The first values of the columns whose kinds are open."""

    def __init__(self) -> None:
        self.roles: dict[str, str] = {}  # for each column, "features", "labels", "weights" or "dates"
        self._values: dict[str, list[pa.Array]] = {}
        self._types: dict[str, pa.DataType] = {}
        self._with_gaps: set[str] = set()
        self._n_rows, self.is_full = 0, False

    def take(self, batches: Iterable[Batch]) -> None:
        """Take values from the batches of one more file, until there are enough."""
        for batch in batches:
            self.roles = self.roles or (batch.cells.layout.marks if batch.cells else {})
            size = min(_MAX_VALUES, max(_MIN_VALUES, _MAX_CELLS // max(1, len(self.roles))))
            n_left, is_full = _ROWS_PER_VALUE * size - self._n_rows, True
            columns = batch.cells.of_role("marks") if batch.cells else {}
            for name in self.roles:
                values = self._values.setdefault(name, [])
                if (n_wanted := size - sum(map(len, values))) and name in columns:
                    values.append(self._first_values(name, columns[name][:n_left], n_wanted))
                is_full &= sum(map(len, values)) == size
            self._n_rows += batch.n_rows
            self.is_full = is_full or batch.n_rows >= n_left
            if self.is_full:
                return

    def _first_values(self, name: str, column: pa.Array, count: int) -> pa.Array:
        if column.null_count < len(column):
            self._types.setdefault(name, column.type)
        cells = _without_gaps(column[:count])
        if len(cells) < min(count, len(column)):
            self._with_gaps.add(name)
            cells = _without_gaps(column)[:count]
        return pc.utf8_slice_codeunits(cells, 0, _MAX_LENGTH)

    def _cells(self, name: str) -> pa.Array:
        return pa.chunked_array(self._values[name], _GAPS.type).combine_chunks()

    def judge(self, options: ReadOptions) -> tuple[Survey, dict[str, str]]:
        """Return what the sample settles, and the problem of each column that it does not."""
        kinds, unclear, labels = {}, {}, np.empty((0, 0))
        label_names = [name for name, role in self.roles.items() if role == "labels"]
        with suppress(ValueError):  # labels with words or gaps make bad rows
            labels = np.column_stack([_as_numbers(self._cells(name)) for name in label_names])
        for name in (name for name, role in self.roles.items() if role != "labels"):
            try:
                kinds[name] = self._kind_of(name, options)
            except _UnclearKindError as problem:
                kinds[name], unclear[name] = ASIDE, str(problem)
        for name in _totals_among(label_names, labels, options):
            unclear[name] = (
                f"is among the labels, but seems to sum up the others. Pass {option('exclude', name)}, or if it is a "
                f"label, give its whole name in {option('labels')}."
            )
        return Survey(kinds, are_sets=are_label_sets(labels)), unclear

    def dates_in_either_order(self, survey: Survey) -> dict[str, str]:
        """Return the columns of dates that need an order of day and month, each with its problem if none is found."""
        columns = {}
        for name in (name for name in self.roles if survey.kinds.get(name) == DATE):
            cells = _matching(self._cells(name), r"\d\d?[-/ ].*").to_pylist()
            if cell := next((cell for cell in cells if len(set(seconds_of(cell))) > 1), None):
                columns[name] = (
                    f"has dates such as {cell!r}, and none shows whether the day or the month comes first. Write them "
                    f"as 2020-12-31, or pass {option('exclude', name)}."
                )
        return columns

    def _kind_of(self, name: str, options: ReadOptions) -> str:
        if self.roles[name] == "weights":  # a feature too if the queries can have them, which only their name can tell
            if _WEIGHT_NAME.search(name):
                return ASIDE
            if _VOTES_NAME.search(name):
                return NUMBER
            raise _UnclearKindError(
                f"holds the weights. If queries will have it too, list it with the others in {option('features')}, "
                f"and if not, pass {option('exclude', name)}."
            )
        kind = self._types.get(name, pa.null())
        if self.roles[name] == "dates" or is_date_type(kind):
            return DATE
        if any(test(kind) for test in (pa.types.is_nested, pa.types.is_duration, pa.types.is_binary)):
            raise _UnclearKindError(f"holds {kind}. Convert it to numbers or text, or pass {option('exclude', name)}.")
        is_wanted = options.features is not None or name.isdigit()  # columns with no names go by position
        found = _kind_of_cells(self._cells(name), name, is_wanted, pa.types.is_dictionary(kind))
        return NUMBER if found == ROW_NUMBER and name in self._with_gaps else found


def _without_gaps(column: pa.Array) -> pa.Array:
    cells = as_marks(column.drop_null())
    return cells.filter(pc.invert(pc.is_in(pc.utf8_lower(cells), _GAPS)))


def _as_numbers(cells: pa.Array) -> np.ndarray:
    for word, digit in {"true": "1", "false": "0"}.items():
        cells = pc.replace_substring(pc.utf8_lower(cells), word, digit)
    return cells.cast(pa.float64()).to_numpy()


def _matching(cells: pa.Array, pattern: str) -> pa.Array:
    return cells.filter(pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True))


def _are_nearly_all(count: int, total: int) -> bool:
    return count > total / 2 and total - count <= max(_FEW_STRAYS, _STRAY_SHARE * total)


def _kind_of_cells(cells: pa.Array, name: str, is_wanted: bool, is_declared_category: bool) -> str:
    """Judge a column by its values, which have no gaps. One that `is_wanted` is never set aside."""
    if not (n_cells := len(cells)) or (not is_declared_category and _are_plain_numbers(cells, name)):
        return NUMBER
    values, numbers = cells.unique(), _matching(cells, _NUMBER)
    numbers = numbers.filter(pc.invert(pc.match_substring_regex(numbers, _DOTTED_DATE)))
    are_distinct = len(values) > 0.9 * n_cells
    are_numbers = _are_nearly_all(len(numbers), n_cells) and not is_declared_category
    if are_numbers and len(_matching(numbers, r"-?\d+(\.0+)?")) < len(numbers):
        return NUMBER
    if _ID_NAME.search(name) and not is_wanted and (are_distinct or name.lower() != "index"):
        return ASIDE if are_distinct else CATEGORY
    if are_numbers and not len(_matching(numbers, _PADDED)):
        return ROW_NUMBER if not is_wanted and _count_rows(_as_numbers(numbers)) else NUMBER
    dates = _matching(cells, r".*\d.*[-/. ].*[-/. ].*\d.*").to_pylist()
    if _are_nearly_all(sum(min(seconds_of(cell)) < np.inf for cell in dates), n_cells):
        return DATE
    amounts = _matching(cells, _AMOUNT)
    are_codes = len(_matching(values, _CODE)) > len(values) / 2
    are_serials = are_distinct and len(_matching(cells, r"\d{5,}[a-z]?")) > n_cells / 2
    are_amounts = len(amounts) > n_cells / 2 and len(amounts.unique()) > min(_FEW_KINDS, len(amounts) / 2)
    if are_amounts and not (are_numbers or are_serials or is_declared_category):
        odd = cells.filter(pc.invert(pc.is_in(cells, numbers)))[0].as_py()
        raise _UnclearKindError(
            f"looks like numbers, but has many cells such as {odd[:60]!r}. Make those plain numbers or leave them "
            f"empty, or pass {option('categories', name)}, {option('text', name)} or {option('exclude', name)}."
        )
    if are_codes or is_declared_category:
        return ASIDE if are_distinct and len(values) > _FEW_KINDS and not is_wanted else CATEGORY
    n_words = 1 + pc.mean(pc.count_substring_regex(values, r"\s+|[\p{Han}\p{Hiragana}\p{Thai}]{3}")).as_py()
    is_varied = len(values) > max(_FEW_KINDS, n_cells / 2) or (len(values) > _MANY_KINDS and n_words >= 2)
    return TEXT if is_varied or n_words >= 3 else CATEGORY


def _are_plain_numbers(cells: pa.Array, name: str) -> bool:
    """Settle most columns of a wide table quickly: those with a fraction, and integers that are no codes or ids."""
    try:
        values = cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return False
    if (values != values.round()).any():
        return True
    return not (_ID_NAME.search(name) or _count_rows(values) or len(_matching(cells, _PADDED)))


def _count_rows(values: np.ndarray) -> bool:
    """Say whether integers are all different, although they lie so close that measurements would repeat."""
    if values.min() >= 10 and len(values) < _MIN_SERIALS:
        return False
    return len(np.unique(values)) == len(values) and len(values) ** 2 / 2 > _MIN_REPEATS * (np.ptp(values) + 1)


def _totals_among(names: list[str], labels: np.ndarray, options: ReadOptions) -> list[str]:
    """List the labels that only a glob or a default name has caught, and that sum up the others."""
    totals = [name for name in names if _TOTAL_NAME.search(name)]
    totals = totals if len(totals) < len(names) / 2 else []
    if len(np.unique(labels, axis=0)) >= _MIN_SUMS and labels.any(axis=0).sum() > 2 and not are_label_sets(labels):
        totals += compress(names, np.isclose(2 * labels, labels.sum(axis=1, keepdims=True), rtol=1e-4).all(axis=0))
    return not_among(totals, list(options.spelt_out("labels")))
