"""An ARFF file as a table. Its rows may be dense or sparse, and a relational attribute makes them bags."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import offsets_of
from streamhash.errors import warn
from streamhash.formats.arff_header import (
    Attribute,
    Lines,
    arff_lines,
    find_labels,
    read_header,
    split_cells,
    unquoted,
)
from streamhash.formats.bad_rows import CheckedBlock, Problems
from streamhash.formats.column_roles import choose_columns
from streamhash.formats.request import Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import Table, TableBlock
from streamhash.runtime.budget import current_budget
from streamhash.settings import option

_WEIGHT = re.compile(r"(?:,|(?<=\}))\s*\{\s*([-+.\deE]+)\s*\}$")
_BYTES_PER_VALUE = 64  # a parsed value waits for its block as a float in a dictionary
_POSITIVE_WORDS = {"yes", "y", "true", "t", "positive", "pos"}

Cells = dict[int, str]  # by the positions of their attributes


def arff_table(source: Source, request: Request) -> Table:
    """Read a file's header now, and its rows as the table's blocks are asked for."""
    lines = arff_lines(source, request.encoding)
    header = read_header(lines, source)
    parser = _Parser(source, header.attributes, replace(request, labels=find_labels(header, source, request.labels)))
    layout = parser.layout
    blocks = request.bad_rows.good_rows(parser.blocks(lines), str(source), "line")
    return Table(str(source), layout.features, layout.labels or None, parser.has_bags, blocks, layout.id_name)


class _Row(NamedTuple):
    """A parsed line. Each instance has its values by feature column. Only a relational row has several."""

    instances: list[dict[int, float]]
    labels: list[float]
    id: str | None
    bag: str | None


class _Splitter:
    """Splits the rows of a file, or the instances of a bag, into cells."""

    def __init__(self, attributes: list[Attribute], what: str) -> None:
        self._width = len(attributes)
        self._what = what  # how a problem starts
        # A sparse row leaves out zeros. For a nominal attribute, that stands for the first declared value.
        first_values = {position: one.values[0] for position, one in enumerate(attributes) if one.values}
        self._left_out = {position: value for position, value in first_values.items() if value != "0"}
        self.has_weights = False

    def split(self, line: str) -> Cells:
        if line.endswith("}") and (weight := _WEIGHT.search(line)):
            line = line[: weight.start()].rstrip()
            self.has_weights |= not re.fullmatch(r"1(\.0*)?", weight[1])
        return self._split_sparse(line) if line.startswith("{") else self._split_dense(line)

    def _split_dense(self, line: str) -> Cells:
        cells = split_cells(line)
        if len(cells) == self._width + 1 and not cells[-1].strip():
            cells.pop()
        if len(cells) != self._width:
            raise ValueError(f"{self._what} has {len(cells)} values, but there are {self._width} attributes.")
        return dict(enumerate(cells))

    def _split_sparse(self, line: str) -> Cells:
        line = line.removesuffix(",").rstrip()
        pairs = [cell.split(None, 1) for cell in split_cells(line[1:-1]) if cell.strip()]
        cells = {int(pair[0]): pair[1] for pair in pairs if len(pair) == 2 and pair[0].isdecimal()}
        if not line.endswith("}") or len(cells) < len(pairs) or max(cells, default=0) >= self._width:
            raise ValueError(
                f"{self._what} is not a sparse row, {{index value, …}}, with distinct indices below {self._width}."
            )
        return self._left_out | cells


class _Parser:
    """Turns the lines after @data into blocks of numbers."""

    def __init__(self, source: Source, attributes: list[Attribute], request: Request) -> None:
        self._source, self._attributes = source, attributes
        self._relational = next((at for at, one in enumerate(attributes) if one.inner is not None), None)
        outer = {one.name: position for position, one in enumerate(attributes) if one.inner is None}
        names = [one.name for one in attributes if one.inner is None]
        self._of_instance = attributes
        if self._relational is not None:
            self._of_instance = attributes[self._relational].inner or []
            names += [one.name for one in self._of_instance]
            # By custom, a lone attribute before the bag is its id.
            request = replace(request, bag=None, ids=request.ids or (names[0] if self._relational == 1 else None))
        self.layout = choose_columns(names, request, str(source))
        self.has_bags = self._relational is not None or bool(self.layout.bag)

        of_instance = {one.name: position for position, one in enumerate(self._of_instance)}
        if stray := [name for name in self.layout.features if name not in of_instance]:
            raise ValueError(
                f"{source}: {stray[0]!r} is outside the bag. Name it in {option('labels')}, or leave it out of "
                f"{option('features')}."
            )
        if stray := [name for name in self.layout.labels + self.layout.ids + self.layout.bag if name not in outer]:
            raise ValueError(
                f"{source}: {stray[0]!r} is inside the bag, so it can only be one of {option('features')}."
            )
        self._feature_columns = {of_instance[name]: column for column, name in enumerate(self.layout.features)}
        self._labels = [outer[name] for name in self.layout.labels]
        self._classes = {position: _two_classes(attributes[position], self.has_bags) for position in self._labels}
        self._id = outer[self.layout.ids[0]] if self.layout.ids else None
        self._bag = outer[self.layout.bag[0]] if self.layout.bag else None
        self._rows = _Splitter(attributes, "")
        self._instances = _Splitter(self._of_instance, ": an instance of the bag")

    def blocks(self, lines: Lines) -> Iterator[CheckedBlock]:
        """Yield the rows. The features are sparse if the first row is."""
        first = list(islice(lines, 1))
        is_sparse = any(line.startswith("{") for _, line in first)
        max_values = current_budget().block // _BYTES_PER_VALUE
        rows: list[_Row] = []
        problems: Problems = {}
        n_values = 0
        for number, line in chain(first, lines):
            try:
                rows.append(row := self._parse_row(number, line))
            except ValueError as problem:
                problems[number] = str(problem)
                n_values += len(line)
            else:
                n_stored = (
                    sum(map(len, row.instances)) if is_sparse else len(row.instances) * len(self._feature_columns)
                )
                n_values += 1 + n_stored + len(row.labels)
            if n_values > max_values:
                yield self._to_block(rows, problems, is_sparse)
                rows, problems, n_values = [], {}, 0
        yield self._to_block(rows, problems, is_sparse)
        if self._rows.has_weights or self._instances.has_weights:
            warn(f"{self._source} gives weights to its rows. They are not used: every row counts once.")

    def _parse_row(self, number: int, line: str) -> _Row:
        """Parse a line, or raise a `ValueError` that holds its problem."""
        cells = self._rows.split(line)
        if self._relational is None:
            instances = [cells]
            bag = None if self._bag is None else unquoted(cells.get(self._bag, "0"))
        else:
            text = unquoted(cells.get(self._relational, "")).strip()
            instances = [self._instances.split(instance.strip()) for instance in text.split("\n")]
            bag = f"{self._source} line {number}"  # each line is a bag of its own, even if its id repeats
        features = list(map(self._parse_features, instances))
        labels = [self._parse_label(position, cells.get(position, "0")) for position in self._labels]
        row_id = None if self._id is None else unquoted(cells.get(self._id, "0"))
        return _Row(features, labels, row_id, bag)

    def _parse_features(self, cells: Cells) -> dict[int, float]:
        values = {}
        for position, cell in cells.items():
            if cell != "0" and position in self._feature_columns:
                value = _number(cell)
                if value is None:
                    advice = f"Leave columns of text out of {option('features')}."
                    raise _not_a_number(self._of_instance[position], cell, "value", advice)
                values[self._feature_columns[position]] = value
        return values

    def _parse_label(self, position: int, cell: str) -> float:
        attribute, classes = self._attributes[position], self._classes[position]
        if classes:
            value = classes.get(unquoted(cell))
            advice = f"Nor is it one of the declared classes, {' and '.join(map(repr, classes))}."
        else:
            value = _number(cell)
            advice = "A label is a number or one of two classes, so give each further class an attribute of its own."
        if value is None:
            raise _not_a_number(attribute, cell, "label", advice)
        if self.has_bags and value not in (-1, 0, 1):
            raise ValueError(f", column {attribute.name!r}: {value:g} is not 0/1 or −1/+1.")
        return value

    def _to_block(self, rows: list[_Row], problems: Problems, is_sparse: bool) -> CheckedBlock:
        from scipy import sparse

        instances = [instance for row in rows for instance in row.instances]
        values = np.fromiter(chain.from_iterable(instance.values() for instance in instances), float)
        columns = np.fromiter(chain.from_iterable(instances), np.int32)
        shape = len(instances), len(self._feature_columns)
        features = sparse.csr_array((values, columns, offsets_of(list(map(len, instances)))), shape)
        sizes = np.array([len(row.instances) for row in rows], int)
        labels = np.array([row.labels for row in rows], float).reshape(len(rows), len(self._labels))
        block = TableBlock(
            features if is_sparse else features.toarray(),
            labels.repeat(sizes, axis=0) if self._labels else None,
            None if self._id is None else np.array([row.id for row in rows], object).repeat(sizes),
            np.array([row.bag for row in rows], object).repeat(sizes) if self.has_bags else None,
        )
        return CheckedBlock(block, problems)


def _two_classes(label: Attribute, of_bags: bool) -> dict[str, float] | None:
    """Return 0 and 1 for the two classes of a nominal label, or None if its values are to be read as numbers.

    The positive class is the second, as in Weka, unless the first is a word such as "yes".
    """
    if not label.values or len(set(label.values)) != 2 or len(label.values) != 2:
        return None
    numbers = set(map(_number, label.values))
    if numbers in ({0, 1}, {-1, 1}) or (None not in numbers and not of_bags):
        return None
    negative, positive = label.values
    if negative.lower() in _POSITIVE_WORDS:
        negative, positive = positive, negative
    return {negative: 0.0, positive: 1.0}


def _number(cell: str) -> float | None:
    """Return the finite number in a cell, or None."""
    try:
        value = float(cell.strip(" '\""))
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in cell else None


def _not_a_number(attribute: Attribute, cell: str, what: str, advice: str) -> ValueError:
    cell = cell.strip()
    if cell == "?":
        return ValueError(f", column {attribute.name!r}: '?' is a missing {what}.")
    return ValueError(f", column {attribute.name!r}: {cell[:60]!r} is not a number. {advice}")
