"""JSON Lines as a stream of batches: an object on each line, whose keys are the columns.

A row may leave out any key, so a first pass finds the columns and what they hold. Arrow parses a block at a time, and
what it refuses is read line by line.
"""

import json
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from streamhash.display import join_names
from streamhash.formats.sources import Source, partition_columns
from streamhash.formats.text import TextBlock, parse_in_halves, text_blocks
from streamhash.schema import not_among
from streamhash.tables.arrow import ArrowRows, is_gap, is_list, parse_number, spelled, usual_length
from streamhash.tables.bad_rows import CheckedBatch, Problems
from streamhash.tables.examples import EmptyFileError, Stream
from streamhash.tables.options import VOTES, ReadOptions, ReadState
from streamhash.tables.roles import MAX_COLUMNS, Layout, choose_columns, has_default_role

_MAX_BRACKETS = 1000  # on a line that Arrow is given, since deep nesting overflows its stack
_MAX_EXACT = 2.0**53  # from here on, a float may be an integer that was rounded
_NESTED, _NUMBERS, _TAGS = pa.struct([]), pa.list_(pa.float64()), pa.list_(pa.string())
_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), list: _NUMBERS, dict: _NESTED}


def json_lines_stream(source: Source, reading: ReadState) -> Stream:
    """Find a file's columns now, and read its rows as the batches are asked for."""
    where, survey = str(source), _KeySurvey(source, reading.options.encoding)
    keys = list(survey.types)
    partitions = partition_columns(source.location, reading.spelt_out, keys)
    absent = _left_out(reading, [*keys, *partitions], where)
    if reading.side == VOTES:  # their other keys are read too, but objects cannot be
        keys = [key for key in keys if _NESTED not in survey.types[key]]
    layout = choose_columns([*keys, *partitions, *absent], reading, where, survey.widths)
    constants = partitions | dict.fromkeys(absent, "")
    types = {name: survey.type_for(name, layout) for name in layout.columns if name not in constants}
    rows = ArrowRows(where, layout, reading, types, constants)
    parser = _JSONParser(source, pa.schema(types), rows, reading.options)
    texts = text_blocks(source, reading.options.encoding, has_quoted_cells=False)
    checked = parse_in_halves(texts, parser.with_arrow, parser.by_line, has_quoted_cells=False)
    return reading.bad_rows.stream(checked, rows.schema, where, "line")


def _left_out(reading: ReadState, columns: list[str], where: str) -> list[str]:
    """Return the features that no row has, if gaps are allowed. Many programs write no key for a missing value.

    Beside a key that has no role, the feature is as likely to have been renamed.
    """
    features = reading.schema and reading.schema.features
    if not features or not reading.allows_gaps or "features" not in reading.roles:
        return []
    absent = [name for name in not_among(features.columns, columns) if not name.endswith("]")]
    if len(absent) == len(features.columns):  # this is another kind of file
        return []
    known = [*reading.spelt_out, *reading.left_out, *(name.partition("[")[0] for name in features.columns)]
    if absent and (unknown := [name for name in not_among(columns, known) if not has_default_role(name)]):
        raise ValueError(
            f"No row of {where} has {join_names(absent)}, but there are the other keys {join_names(unknown)}. Rename "
            f"the key, or if the value is missing in all rows, write {json.dumps(absent[0])}: null in one of them."
        )
    return absent


def _read_with_arrow(text: TextBlock, schema: pa.Schema | None) -> pa.Table | None:
    """Return a row for each line, if each holds one object and nothing is amiss."""
    data = np.frombuffer(text.data, np.uint8)
    line_ends = np.flatnonzero(data == ord("\n"))
    brackets = np.flatnonzero((data == ord("[")) | (data == ord("{")))
    if data[0] != ord("{") or (data[line_ends[:-1] + 1] != ord("{")).any():
        return None
    if np.bincount(np.searchsorted(line_ends, brackets)).max() > _MAX_BRACKETS:
        return None
    options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "ignore")
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        table = pyarrow.json.read_json(text.for_arrow(), whole, options)
        table.validate(full=True)  # the reader lets bytes pass that are not UTF-8
    except (pa.ArrowException, UnicodeError):
        return None
    return table if len(table) == text.n_lines else None


def _objects(text: TextBlock, source: Source) -> tuple[dict[int, dict[str, Any]], Problems]:
    """Return the object on each line that is not empty, and the problems of the lines that have none."""
    objects, problems = {}, {}
    for number, line in enumerate(text.decode(source).split("\n"), text.first_line):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            problems[number] = f" is not a whole JSON object ({getattr(error, 'msg', 'it is too large')})."
            continue
        if isinstance(value, dict):
            objects[number] = value
        else:
            problems[number] = " is not a JSON object."
    return objects, problems


class _KeySurvey:
    """The first pass over a file."""

    def __init__(self, source: Source, encoding: str) -> None:
        self._source, self._n_objects = source, 0
        # For each key, in the order of their first rows, the types of its values.
        self.types: dict[str, set[pa.DataType]] = {}
        self.widths: dict[str, int] = {}  # the usual length of each key's first lists
        self._large: set[str] = set()  # the keys with numbers that a float may round
        texts = text_blocks(source, encoding, has_quoted_cells=False)
        for n_objects in parse_in_halves(texts, self._with_arrow, self._by_line, has_quoted_cells=False):
            self._n_objects += n_objects
            if len(self.types) > MAX_COLUMNS:
                raise ValueError(f"{source} has more keys than the limit of {MAX_COLUMNS:,}.")
        if not self._n_objects:
            raise EmptyFileError(f"{source} has no rows.")

    def _with_arrow(self, text: TextBlock) -> int | None:
        table = _read_with_arrow(text, None)
        if table is None:
            return None
        for name, column in zip(table.column_names, table.columns, strict=True):
            types = self.types.setdefault(name, set())
            if is_list(column.type):
                types.add(_NUMBERS)
                self.widths.setdefault(name, usual_length(column.combine_chunks()) or 0)
            elif pa.types.is_struct(column.type):
                types.add(_NESTED)
            elif not pa.types.is_null(column.type):  # Arrow takes some strings for times
                types.add(pa.string() if pa.types.is_temporal(column.type) else column.type)
            is_number = column.type in (pa.int64(), pa.float64())
            if is_number and max(map(abs, pc.min_max(column).as_py().values())) >= _MAX_EXACT:
                self._large.add(name)
        return len(table)

    def _by_line(self, text: TextBlock) -> int:
        objects, problems = _objects(text, self._source)
        if problems and not self._n_objects and (len(problems) > len(objects) or text.data.lstrip().startswith(b"[")):
            raise ValueError(
                f"{self._source} line {min(problems)}{problems[min(problems)]} JSON Lines has an object on each line, "
                "as pandas writes with to_json(orient='records', lines=True)."
            )
        lengths: dict[str, Counter[int]] = {}
        for row in objects.values():
            for name, value in row.items():
                types = self.types.setdefault(name, set())
                if value is not None:
                    types.add(_TYPES[float if isinstance(value, int) and abs(value) >= 2**63 else type(value)])
                if isinstance(value, int) and abs(value) >= _MAX_EXACT:
                    self._large.add(name)
                if isinstance(value, list):
                    lengths.setdefault(name, Counter())[len(value)] += 1
        for name, counts in lengths.items():
            self.widths.setdefault(name, counts.most_common(1)[0][0])
        return len(objects)

    def type_for(self, name: str, layout: Layout) -> pa.DataType:
        """Return the type to read a column as. A value that does not fit it makes a bad row."""
        types = self.types[name]
        if name in self.widths:
            return _TAGS if name in layout.classes else _NUMBERS
        if types == {_NESTED}:
            return _NESTED
        if name in layout.numeric:
            return pa.bool_() if types == {pa.bool_()} else pa.float64()
        if name in layout.cells and name in self._large and pa.float64() in types:
            return pa.string()
        if len(types) == 1:
            return next(iter(types))
        return pa.float64() if types == {pa.int64(), pa.float64()} else pa.string()


class _JSONParser:
    """The second pass, which reads the columns that have a role."""

    def __init__(self, source: Source, schema: pa.Schema, rows: ArrowRows, options: ReadOptions) -> None:
        self._source, self._schema, self._rows = source, schema, rows
        self._marks = options.decimal_mark, options.thousands

    def with_arrow(self, text: TextBlock) -> CheckedBatch | None:
        table = _read_with_arrow(text, self._schema)
        return None if table is None else self._rows.to_batch(table, text.first_line + np.arange(text.n_lines))

    def by_line(self, text: TextBlock) -> CheckedBatch:
        objects, unparsed = _objects(text, self._source)
        rows = {}
        for line, row in objects.items():
            try:
                rows[line] = {field.name: self._value(row.get(field.name), field) for field in self._schema}
            except ValueError as problem:
                unparsed[line] = str(problem)
        table = pa.Table.from_pylist(list(rows.values()), self._schema)
        good, problems = self._rows.to_batch(table, np.array(list(rows), int))
        return good, problems | unparsed

    def _value(self, value: object, field: pa.Field) -> object:
        """Return a value as its column's type, or raise a `ValueError` that holds the row's problem."""
        try:
            if value is None or field.type in (pa.bool_(), pa.int64()):
                return value
            if is_list(field.type):
                if not isinstance(value, list):
                    raise ValueError("the value is not a list, as others in the column are.")
                if field.type == _TAGS:
                    return list(map(spelled, value))
                return [self._number(item, field.name) for item in value]
            if isinstance(value, dict):
                raise ValueError("the value is an object.")
            return spelled(value) if field.type == pa.string() else self._number(value, field.name)
        except ValueError as reason:
            raise ValueError(f", column {field.name!r}: {reason}") from None

    def _number(self, value: object, name: str) -> float | None:
        """Return a value as a number, or None for a gap. It may be in quotes, as some programs write numbers."""
        if isinstance(value, float):
            return value
        text = spelled(value).strip()
        return None if is_gap(text) else parse_number(text, *self._marks, name, self._rows.layout)
