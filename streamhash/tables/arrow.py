"""Arrow tables as checked batches. Parquet, JSON Lines and frames all come this way.

A single value becomes a number, or a string of a table's text, its categories or its classes. Whatever type a file
gives a column of strings, it is spelled here as a CSV file would have it.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.arrays.blocks import stack
from streamhash.arrays.ids import integers_from, is_integer_id
from streamhash.schema import advise_text_ids
from streamhash.settings import option
from streamhash.tables.bad_rows import CheckedBatch, Problems, RowRules, find_problems, split_off
from streamhash.tables.examples import Batch, with_text_classes
from streamhash.tables.options import ReadState
from streamhash.tables.roles import MAX_ARRAY_COLUMNS, Layout, advice_for_text

ArrowColumn: TypeAlias = pa.Array | pa.ChunkedArray
_STRING = pa.large_string()
_TEXT_TYPES = _STRING, pa.string(), pa.string_view()
_NUMBER_TESTS = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null
_PLAIN_TYPES = {pa.string_view().id: _STRING, pa.binary_view().id: pa.large_binary()}
_FEW_CELLS = 32  # Python is through with so many before one of Arrow's functions has started

TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_MARKED_NUMBER = re.compile(r"[-+]?[\d.,][\d.,' \xa0\u202f]*([eE][-+]?\d+)?")
_SPACED_NUMBERS = re.compile(r"[-+.\d][-+.\deE]*+( ++[-+.\d][-+.\deE]*+)++")
_PLAIN_SIGNS = str.maketrans("−\uff0e\u2019\xa0\u2009\u202f", "-.'   ")
CURRENCY = "[$€£¥₹₩₽]"
GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n")  # in any letter case


def is_gap(cell: str) -> bool:
    """Say whether a cell in a column of numbers stands for a missing value."""
    return cell.lower() in GAPS


def to_number(cell: str, decimal_mark: str, thousands: str | None) -> float | None:
    """Return the number that a cell shows, or None. Any of the characters in `thousands` may group its digits."""
    if (number := _to_float(cell, decimal_mark)) is not None:
        return number
    # Undo a spreadsheet's formats: an accountant's minus, a currency sign, groups of digits and a percent sign.
    cell = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell.translate(_PLAIN_SIGNS))
    cell = re.sub(rf"^([-+]?){CURRENCY} ?| ?{CURRENCY}$", r"\1", cell, count=1)
    grouped = thousands and re.match(rf"[-+]?[1-9]\d?\d?([{thousands}])(\d\d\d?\1)*\d\d\d(?!\d|\1)", cell)
    if grouped:
        cell = grouped[0].replace(grouped[1], "") + cell[grouped.end() :]
    return _to_float(re.sub(" ?%$", "e-2", cell), decimal_mark)


def _to_float(cell: str, decimal_mark: str) -> float | None:
    # Python would read 1_0 as 10, and 1.200 as 1.2 even where the comma is the decimal mark.
    if "_" in cell or (decimal_mark == "," and "." in cell):
        return None
    try:
        return float(cell.replace(decimal_mark, "."))
    except ValueError:
        return TRUTH_VALUES.get(cell.lower())


def parse_number(cell: str, decimal_mark: str, thousands: str | None, name: str, layout: Layout) -> float:
    """Return the number in a cell of the named column, or raise a `ValueError` that says which option might read it."""
    if (number := to_number(cell, decimal_mark, thousands)) is not None:
        return number
    if is_gap(cell):
        raise ValueError(f"{cell!r} marks a missing value." if cell else "the cell is empty.")
    if re.match(r"\[\s*[-+.\d]", cell):
        advice = "Save columns of lists as Parquet, or give each item a column of its own."
    elif _SPACED_NUMBERS.fullmatch(cell):
        advice = f"Pass {option('separator', ' ')} if spaces separate cells, or {option('thousands', ' ')} if digits."
    elif _MARKED_NUMBER.fullmatch(cell) and re.search(r"\d", cell):
        advice = f"The decimal mark is taken to be {decimal_mark!r}. Mend the cell, or pass {option('decimal')}."
    else:
        advice = advice_for_text(name, layout)
    raise ValueError(f"{cell[:60]!r} is not a number. {advice}")


def spelled(value: object) -> str:
    """Return a value as text. A whole number has no point, and a missing value is empty."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # half of a surrogate pair, as in a text that was cut short
    if isinstance(value, bytes):
        return value.decode()
    if value is None or value != value:
        return ""
    if isinstance(value, float | np.floating | Decimal) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, np.floating):  # where `str` turns to an exponent depends on NumPy's version and settings
        is_small = abs(float(value)) < 1e-4
        return np.format_float_scientific(value, trim="-") if is_small else np.format_float_positional(value)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def without_views(table: pa.Table) -> pa.Table:
    """Return a table with plain strings for views, in which Polars has its text. Few of Arrow's functions take them."""
    for place, field in enumerate(table.schema):
        is_encoded = pa.types.is_dictionary(field.type)
        values = field.type.value_type if is_encoded else field.type
        plain = _PLAIN_TYPES.get(values.id, values)
        if is_encoded or plain != values:  # the dictionaries of several files together may need wider indices
            kind = pa.dictionary(pa.int32(), plain) if is_encoded else plain
            table = table.set_column(place, field.name, table[place].cast(kind))
    return table


def _as_array(values: ArrowColumn | Sequence[str]) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return values if isinstance(values, pa.Array) else pa.array(values, _STRING)


def as_cells(values: ArrowColumn | Sequence[str]) -> pa.Array:
    """Return a column of single values as strings, with no nulls and no spaces around them."""
    column = _as_array(values)
    if len(column) <= _FEW_CELLS and (kind := column.type) in _TEXT_TYPES:
        with suppress(UnicodeDecodeError):
            if all(string is not None and string == string.strip() for string in column.to_pylist()):
                return column if kind == _STRING else pa.array(column.to_pylist(), _STRING)
    if pa.types.is_dictionary(column.type):
        return as_cells(column.dictionary).take(column.indices).fill_null("")
    if column.type in _TEXT_TYPES or pa.types.is_integer(column.type) or pa.types.is_null(column.type):
        cells = pc.utf8_trim_whitespace(column if column.type == _STRING else column.cast(_STRING))
        return cells.fill_null("") if cells.null_count else cells
    if getattr(column.type, "extension_name", None) == "pandas.interval":
        return as_cells(list(map(spelled, column.to_pandas())))
    # NumPy prints a float32 with the digits that it has, and Python with those of a float64.
    values = column.to_numpy(zero_copy_only=False) if pa.types.is_floating(column.type) else column.to_pylist()
    return as_cells(list(map(spelled, values)))


def as_marks(values: pa.Array) -> pa.Array:
    """Return values of any type as strings."""
    try:
        return as_cells(values.cast(_STRING))
    except pa.ArrowException:
        return as_cells([repr(value.as_py()) for value in values])


def distinct(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """Return the distinct strings, and the place of each cell among them."""
    if len(cells) <= _FEW_CELLS:
        places: dict[str, int] = {}
        which = [places.setdefault(cell, len(places)) for cell in cells.to_pylist()]
        return list(places), np.array(which, np.int32)
    encoded = cells.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MONTHS = "january february march april may june july august september october november december"
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(\d{1,4}|[a-z]{3,9})([-/. ]) ?(\d\d?|[a-z]{3,9})(?:\2|[.,] )(\d{1,4})"
    r"(?:,? (\d\d?)(:\d\d[\d:.]*)\s?([ap]m)?\s?(?:utc|gmt|z)?([-+][\d:]+)?)?"
)


def is_date_type(kind: pa.DataType) -> bool:
    """Say whether a type holds dates, with or without a time of day."""
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def seconds_of(cell: str) -> tuple[float, float]:
    """Return a date as seconds since 1970: if the day comes first, and if the month does. Most can only be one thing.

    A gap gives NaN, and what is no date gives infinity. A time that has a zone counts in UTC.
    """
    if is_gap(cell) or cell == "NaT":
        return np.nan, np.nan
    if (seconds := _iso_seconds(cell)) < np.inf or not (found := _DATE.fullmatch(cell.lower())):
        return seconds, seconds
    first, mark, second, year, hour, minutes, half, zone = found.groups("")
    if len(first) == 4 and first.isdigit():
        year, readings = first, [(year, second)]
    elif first.isalpha() or second.isalpha():
        readings = [(second, first) if first.isalpha() else (first, second)]
    elif len(year) == 4 or mark == "/":  # 1.2.10 is more likely a version
        readings = [(first, second)] if mark == "." else [(first, second), (second, first)]
    else:
        return seconds, seconds
    if len(year) == 2:
        year = f"{19 if year >= '69' else 20}{year}"
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour or 0)
    times = [_iso_seconds(f"{year}-{_month(month):0>2}-{day:0>2} {hours:02}{minutes}{zone}") for day, month in readings]
    return times[0], times[-1]


def _month(name: str) -> str:
    return next((str(number) for number, month in enumerate(_MONTHS.split(), 1) if month.startswith(name)), name)


def _iso_seconds(text: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return np.inf
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH).total_seconds()


def _as_seconds(column: pa.Array) -> np.ndarray:
    """Return `seconds_of` each value of a column."""
    if len(column) > _FEW_CELLS and column.type in _TEXT_TYPES:
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.timestamp("us"))
    if is_date_type(column.type):
        since = column.to_numpy(zero_copy_only=False).astype("M8[us]") - np.datetime64(0, "us")
        return (since / np.timedelta64(1, "s"))[:, None].repeat(2, axis=1)
    cells, which = distinct(as_cells(column))
    return np.array(list(map(seconds_of, cells))).reshape(-1, 2)[which]


class RawCells:
    """The values of some rows that are no numbers, by the names of their columns. It is sliced as an array is."""

    def __init__(self, layout: Layout, columns: dict[str, pa.Array], dates: dict[str, np.ndarray]) -> None:
        self.layout, self._columns = layout, columns
        self.dates = dates  # for each column of dates, the two `seconds_of` each row

    @classmethod
    def of(cls, layout: Layout, columns: Sequence[ArrowColumn | Sequence[str]]) -> "RawCells | None":
        """Take the values of the columns in `layout.cells`, or return None if there are no such columns."""
        cells = dict(zip(layout.cells, map(_as_array, columns), strict=True))
        dates = {name: _as_seconds(cells[name]) for name in layout.dates}
        names = layout.text + layout.categories + layout.classes
        cells |= {name: as_cells(cells[name]) for name in names if not is_list(cells[name].type)}
        return cls(layout, cells, dates) if cells else None

    def __getitem__(self, rows: slice | np.ndarray) -> "RawCells":
        cells = {name: one[rows] if isinstance(rows, slice) else one.take(rows) for name, one in self._columns.items()}
        return RawCells(self.layout, cells, {name: seconds[rows] for name, seconds in self.dates.items()})

    def of_role(self, role: str) -> dict[str, pa.Array]:
        """Return the strings of "text", "categories" or "classes", or the "dates" or "marks" as the file has them."""
        return {name: self._columns[name] for name in getattr(self.layout, role)}

    def problems(self, rules: RowRules) -> Problems:
        """Find the rows that lack a class or a category, or that have something else in a column of dates."""
        problems: Problems = {}
        are_tags = rules.schema.labels and rules.schema.labels.are_tags
        if_empty = dict.fromkeys([] if are_tags else self.layout.classes, "the class is missing.")  # by column
        if not rules.allows_gaps:
            if_empty |= dict.fromkeys(self.layout.categories, f"the category is missing.{rules.advice_for_gaps}")
        for name, problem in if_empty.items():
            for row in np.flatnonzero(pc.binary_length(self._columns[name]).to_numpy() == 0).tolist():
                problems[row] = f", column {name!r}: {problem}"
        for name, seconds in self.dates.items():
            earliest = np.minimum(seconds[:, 0], seconds[:, 1])
            for row in (np.isinf(earliest) if rules.allows_gaps else ~np.isfinite(earliest)).nonzero()[0].tolist():
                wrong = f"{self._columns[name][row].as_py()!r:.60} is not a date such as 2020-12-31 23:59."
                missing = f"the date is missing.{rules.advice_for_gaps}"
                problems[row] = f", column {name!r}: {wrong if np.isinf(earliest[row]) else missing}"
        return problems


_VALUES_IN_CACHE = 1 << 16  # a batch of so many stays in the processor's cache while it is transposed
_MIN_BATCH_ROWS = 256
_SPARK_FIELDS = ["type", "size", "indices", "values"]  # of a vector of Spark ML; its type is 0 if sparse, 1 if dense


def is_list(kind: pa.DataType) -> bool:
    """Say whether a type is one of Arrow's own lists."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_FIELDS


def is_vector(kind: pa.DataType) -> bool:
    """Say whether each value of a type is several features: a list, a tensor or a vector of Spark's."""
    return is_list(kind) or isinstance(kind, pa.FixedShapeTensorType) or _is_spark_vector(kind)


def item_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of a vector's items or of a dictionary's values, and any other type as it is."""
    if _is_spark_vector(kind):
        return item_type(kind.field("values").type)
    return kind.value_type if is_vector(kind) or pa.types.is_dictionary(kind) else kind


def vector_lengths(column: pa.Array) -> pa.Array:
    """Return the length of each vector, or null where there is none."""
    if isinstance(column.type, pa.FixedShapeTensorType):
        column = column.storage
    if not _is_spark_vector(column.type):
        return pc.list_value_length(column)
    kinds, sizes, _, values = column.flatten()
    return pc.if_else(pc.equal(kinds, 0), sizes, pc.list_value_length(values))


def _spark_rows(column: pa.StructArray, target: pa.DataType) -> np.ndarray:
    """Return vectors of one length as dense rows."""
    kinds, _, indices, values = column.flatten()
    rows = np.zeros((len(column), vector_lengths(column)[0].as_py()), target.to_pandas_dtype())
    is_sparse = pc.equal(kinds, 0).to_numpy(zero_copy_only=False)
    if not is_sparse.all():
        rows[~is_sparse] = _as_rows(values.filter(~is_sparse), target)
    indices, values = indices.filter(is_sparse), values.filter(is_sparse)
    counts = pc.list_value_length(indices).fill_null(0)
    columns = indices.flatten().fill_null(-1).to_numpy()
    in_range = ((columns >= 0) & (columns < rows.shape[1])).all()
    if not in_range or not counts.equals(pc.list_value_length(values).fill_null(0)):
        raise ValueError("a sparse vector has indices that do not fit its size or its values")
    rows[np.flatnonzero(is_sparse).repeat(counts.to_numpy()), columns] = _to_numpy(values.flatten(), target)
    return rows


def _to_numpy(values: pa.Array, target: pa.DataType) -> np.ndarray:
    return values.cast(target, safe=False).to_numpy(zero_copy_only=False)


def _as_rows(column: pa.Array, target: pa.DataType) -> np.ndarray:
    if _is_spark_vector(column.type):
        return _spark_rows(column, target)
    if isinstance(column.type, pa.FixedShapeTensorType):
        column = column.storage
    values = column.flatten() if is_list(column.type) else column
    return _to_numpy(values, target).reshape(len(column), len(values) // len(column))


def to_matrix(table: pa.Table, dtype: np.dtype) -> np.ndarray:
    """Return a table as floats, with NaN for nulls. A column of vectors, all of one length, gives several columns."""
    if not table.num_columns or not table.num_rows:
        return np.empty(table.shape, dtype)
    target = pa.from_numpy_dtype(dtype)
    if all(kind == target for kind in table.schema.types):
        if table.num_rows * table.num_columns <= _FEW_CELLS:
            return np.array(list(zip(*(column.to_pylist() for column in table.columns), strict=True)), dtype)
        matrix, start = np.empty(table.shape, dtype), 0
        for batch in table.to_batches(max(_MIN_BATCH_ROWS, _VALUES_IN_CACHE // table.num_columns)):
            matrix[start : start + len(batch)] = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
            start += len(batch)
        return matrix
    batches = filter(len, table.to_batches())
    return stack([stack([_as_rows(column, target) for column in batch.columns], axis=1) for batch in batches])


SAMPLED_VECTORS = 101  # an odd number, so that two lengths cannot tie
_NUMBER_ROLES, _KEY_ROLES = ("features", "labels", "weights"), ("ids", "bag", "groups")
# Of a row's problems the last is told, so a missing group is told only if nothing else is missing.
CONVERTED_ROLES = ("groups", "features", "labels", "ids", "bag", "weights")


def usual_length(vectors: pa.Array) -> int | None:
    """Return the commonest length among the first vectors of a column, or None if it has only nulls."""
    lengths = vector_lengths(vectors).drop_null()[:SAMPLED_VECTORS]
    return pc.mode(lengths)[0]["mode"].as_py() if len(lengths) else None


def _partition_values(partitions: Mapping[str, str], layout: Layout, where: str) -> dict[str, pa.Scalar]:
    """Give the values of partition folders the types that their roles need."""
    values = {}
    for name, text in partitions.items():
        if text and name in layout.numeric:
            try:
                values[name] = pa.scalar(parse_number(text, ".", None, name, layout))
            except ValueError as reason:
                raise ValueError(f"{where}, folder {name!r}: {reason}") from None
        else:
            values[name] = pa.scalar(int(text) if name in layout.ids and is_integer_id(text) else text or None)
    return values


class ArrowRows:
    """Checks that the columns' `types` suit their roles, and then converts tables that have those columns.

    The `partitions` are columns that the tables lack, each with the text of its one value for all rows.
    """

    def __init__(
        self, where: str, layout: Layout, reading: ReadState, types: dict[str, pa.DataType], partitions: dict[str, str]
    ) -> None:
        self._where, self.layout, self._widths = where, layout, layout.widths
        self.constants = _partition_values(partitions, layout, where)
        self._types = types | {name: value.type for name, value in self.constants.items()}
        singles = [name for name in layout.features if name not in layout.widths]
        self._spelled = [name for name in singles if item_type(self._types[name]) in _TEXT_TYPES]
        self._types |= dict.fromkeys(self._spelled, pa.float64())
        # The dtype of each role of numbers or ids that has columns.
        self.dtypes = {role: self._number_dtype(role) for role in _NUMBER_ROLES if getattr(self.layout, role)}
        for role in (role for role in _KEY_ROLES if getattr(layout, role)):
            self.dtypes[role] = self._key_dtype(role, reading.wants_text(role) or role == "bag")
        for name in (name for name in layout.cells if name not in layout.marks):
            kind, is_of_labels = self._types[name], name in layout.classes
            if is_of_labels and reading.has_tags and is_list(kind):
                kind = kind.value_type
            if pa.types.is_nested(kind) or is_vector(kind):
                advice = f" For a list of labels, pass {option('tags', name)}." if is_of_labels else ""
                raise ValueError(f"{where} column {name!r} holds {kind}, not one value for each row.{advice}")
        self.schema = layout.schema(reading, [role for role, dtype in self.dtypes.items() if dtype.kind == "i"])
        if layout.classes and item_type(self._types[layout.classes[0]]) in _TEXT_TYPES and not reading.has_tags:
            self.schema = replace(self.schema, labels=with_text_classes(self.schema.labels))
        self._rules = reading.row_rules(self.schema)

    def _key_dtype(self, role: str, as_text: bool) -> np.dtype:
        (name,) = getattr(self.layout, role)
        kind = item_type(self._types[name])
        are_texts, are_decimals = kind in (*_TEXT_TYPES, pa.uuid()), pa.types.is_decimal(kind) and kind.scale == 0
        # pandas makes floats of integers that once had a gap. Their values are checked when they are read.
        are_whole = pa.types.is_integer(kind) or pa.types.is_floating(kind) or are_decimals
        if is_vector(self._types[name]) or not (are_whole or are_texts):
            advice = f"Save {role} as integers or text."
            raise ValueError(f"{self._where} column {name!r} holds {self._types[name]}. {advice}")
        return np.dtype(object if as_text or are_texts else np.int64)

    def _number_dtype(self, role: str) -> np.dtype:
        """Return float32 if that holds every value exactly, and otherwise float64."""
        kinds = {name: item_type(self._types[name]) for name in getattr(self.layout, role)}
        for name, kind in kinds.items():
            if not any(test(kind) for test in _NUMBER_TESTS):
                advice = advice_for_text(name, self.layout)
                raise ValueError(f"{self._where} column {name!r} holds {kind}, not numbers. {advice}")
            if not 0 <= (width := self._widths.get(name, 1)) <= MAX_ARRAY_COLUMNS:
                raise ValueError(f"{self._where} column {name!r} declares vectors of {width:,} values.")
            if role == "weights" and name in self._widths:
                raise ValueError(f"{self._where} column {name!r} holds lists, not one weight for each row.")
        is_small = all(kind in (pa.float32(), pa.null()) or kind.bit_width <= 16 for kind in kinds.values())
        return np.dtype(np.float32 if is_small and role != "weights" else np.float64)

    def to_batch(self, table: pa.Table, numbers: np.ndarray, roles: Collection[str] = CONVERTED_ROLES) -> CheckedBatch:
        """Convert the columns of some roles. `numbers` has each row's line or row in the file."""
        for name, value in self.constants.items():
            table = table.append_column(name, pa.repeat(value, len(numbers)))
        roles = [role for role in roles if getattr(self.layout, role)]
        table, words = self._with_numbers(table) if self._spelled and "features" in roles else (table, {})
        incomplete = self._incomplete_rows(table, roles) | words
        unparsed = {int(numbers[row]): problem for row, problem in incomplete.items()}
        if incomplete:
            rows = np.delete(np.arange(len(table)), list(incomplete))
            table, numbers = table.take(rows), numbers[rows]
        arrays = {role: self._to_array(table, role, numbers) for role in roles}
        arrays.setdefault("features", np.empty((len(table), 0)))
        batch = Batch(**arrays, cells=RawCells.of(self.layout, [table[name] for name in self.layout.cells]))
        return split_off(batch, find_problems(batch, self._rules), numbers, unparsed)

    def _with_numbers(self, table: pa.Table) -> tuple[pa.Table, Problems]:
        """Parse the numbers that a table has as text, as one stray word makes pandas do."""
        problems: Problems = {}
        for name in self._spelled:
            cells, which = distinct(as_cells(table[name]))
            values = np.full(len(cells), np.nan)
            for place, cell in enumerate(cells):
                try:
                    values[place] = np.nan if is_gap(cell) else parse_number(cell, ".", None, name, self.layout)
                except ValueError as reason:
                    problems |= dict.fromkeys(np.flatnonzero(which == place).tolist(), f", column {name!r}: {reason}")
            table = table.set_column(table.column_names.index(name), name, pa.array(values[which]))
        return table, problems

    def _incomplete_rows(self, table: pa.Table, roles: list[str]) -> Problems:
        problems = {}
        for role in roles:
            may_be_null = role == "features" and self._rules.allows_gaps
            advice = self._rules.advice_for_gaps if role == "features" else ""
            for name in getattr(self.layout, role):
                if name in self._widths and len(table):
                    column, width = table[name], self._widths[name]
                    lengths = vector_lengths(column.combine_chunks()).fill_null(width if may_be_null else 0).to_numpy()
                    for row in np.flatnonzero(lengths != width).tolist():
                        problem = f", column {name!r}: the list has {lengths[row]} values, not {width}."
                        problems[row] = problem if column[row].is_valid else problem + advice
                elif not may_be_null and table[name].null_count:
                    for row in np.flatnonzero(table[name].is_null()).tolist():
                        problems[row] = f", column {name!r}: the value is null.{advice}"
        return problems

    def _to_array(self, table: pa.Table, role: str, numbers: np.ndarray) -> np.ndarray:
        names = getattr(self.layout, role)
        if role in _KEY_ROLES:
            return self._to_keys(table[names[0]], role, numbers)
        if self._widths and any(name in self._widths and table[name].null_count for name in names):
            return np.hstack([self._with_gaps(table, name, self.dtypes[role]) for name in names])
        matrix = to_matrix(table.select(names), self.dtypes[role]).reshape(len(table), self.layout.width(role))
        return matrix[:, 0] if role == "weights" else matrix

    def _with_gaps(self, table: pa.Table, name: str, dtype: np.dtype) -> np.ndarray:
        """Return one column, in which a vector that is null is all NaN."""
        matrix = np.full((len(table), self._widths.get(name, 1)), np.nan, dtype)
        is_valid = table[name].is_valid().to_numpy()
        if is_valid.any():
            matrix[is_valid] = to_matrix(table.select([name]).filter(is_valid), dtype)
        return matrix

    def _to_keys(self, keys: pa.ChunkedArray, role: str, numbers: np.ndarray) -> np.ndarray:
        if keys.type == pa.uuid():
            return np.array(list(map(str, keys.to_pylist())), object)
        if pa.types.is_floating(item_type(keys.type)):
            where = f"{self._where} column {getattr(self.layout, role)[0]!r}"
            keys = pa.chunked_array([integers_from(keys.to_numpy(), numbers, where)])
        if self.dtypes[role].kind == "O":
            return keys.cast(pa.large_string()).to_numpy()
        try:
            return keys.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid as error:
            raise ValueError(f"{self._where} has ids beyond int64 ({error}). {advise_text_ids()}") from None
