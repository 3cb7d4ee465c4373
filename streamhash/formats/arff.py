"""ARFF, dense, sparse and relational, as a stream of batches."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from streamhash.arrays.offsets import offsets_of
from streamhash.formats.sources import Source, parsing
from streamhash.formats.text import TextBlock, text_blocks
from streamhash.runtime.budget import current_budget
from streamhash.schema import Field, folded
from streamhash.settings import option
from streamhash.tables.arrow import RawCells
from streamhash.tables.bad_rows import CheckedBatch, Problems
from streamhash.tables.examples import Batch, Stream
from streamhash.tables.options import Names, ReadState
from streamhash.tables.roles import MAX_COLUMNS, Layout, advice_for_text, choose_columns

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.I)
_CELL = re.compile(rf"\s*((?:\d+\s+)?(?:{_QUOTED})|[^,]*)\s*(?:,|$)")  # in a sparse row, an index comes first
_BEFORE_COMMENT = re.compile(rf"(?:{_QUOTED}|[^%]|(?<![\s}}])%)*+")  # a value such as 50% starts none
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_WEIGHT = re.compile(r"(?:,|(?<=\}))\s*\{\s*([-+.\deE]+)\s*\}$")
_BYTES_PER_VALUE = 64  # a parsed value waits for its block as a float in a dictionary
_POSITIVE_WORDS = {"yes", "y", "true", "t", "positive", "pos"}

Lines = Iterator[tuple[int, str]]  # each with its number
Values = dict[int, str]  # by the positions of their attributes


class Attribute(NamedTuple):
    """A declared column. A nominal one lists its `values`, and a relational one has `inner` attributes."""

    name: str
    values: list[str] | None = None
    inner: list["Attribute"] | None = None


def _arff_lines(source: Source, encoding: str) -> Lines:
    """Yield the lines that are not empty, without their comments, which may be in any encoding."""
    for block in text_blocks(source, encoding):
        for number, data in enumerate(block.data.split(b"\n"), block.first_line):
            data = data.strip()
            if not data or data.startswith(b"%"):
                continue
            line = TextBlock(number, 1, data).decode(source)
            if "%" in line and (before := _BEFORE_COMMENT.match(line)):
                line = before[0]
            if line := line.strip():
                yield number, line


def _split_cells(line: str) -> list[str]:
    """Split a line at its commas, or at tabs if it has none. The cells keep their quotes."""
    if "'" in line or '"' in line:
        return _CELL.findall(line)[:-1]  # the pattern also matches the nothing at the line's end
    return line.split("\t" if "\t" in line and "," not in line else ",")


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) < 2 or cell[0] not in "'\"" or cell[-1] != cell[0]:
        return cell
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), cell[1:-1])


def _read_header(lines: Lines, source: Source) -> tuple[str, list[Attribute]]:
    """Read the lines up to @data, and return that of the relation and the attributes."""
    relation = ""
    attributes: list[Attribute] = []
    current = attributes  # or the inner ones of a relational attribute, until its @end
    n_declared = 0
    for number, line in lines:
        keyword = line.split()[0].lower()
        if keyword == "@data" and attributes:
            return relation, attributes
        if keyword == "@relation":
            relation = line
            continue
        if keyword == "@end":
            current = attributes
            continue
        if not (declared := _ATTRIBUTE.match(line)):
            raise ValueError(f"{source} line {number} is not part of an ARFF header: {line[:60]!r}.")
        n_declared += 1
        if n_declared > MAX_COLUMNS:
            raise ValueError(f"{source} has more attributes than the limit of {MAX_COLUMNS:,}.")
        name, kind = _unquoted(declared[1]), declared[2]
        if kind.lower().startswith("relational"):
            if any(attribute.inner is not None for attribute in attributes):
                raise ValueError(f"{source} line {number} has a second relational attribute, and the limit is one.")
            current = []
            attributes.append(Attribute(name, inner=current))
        elif kind.startswith("{"):
            current.append(Attribute(name, list(map(_unquoted, _split_cells(kind[1:].rsplit("}", 1)[0])))))
        else:
            current.append(Attribute(name))
    raise ValueError(f"{source} is not an ARFF file: it has no attributes followed by @data.")


def _find_labels(relation: str, attributes: list[Attribute], source: Source, given: Names) -> Names:
    """Return the labels: as given, else from Mulan's XML file, MEKA's -C, what follows the bag, or `class`."""
    if given is not None and not str(given).lower().endswith(".xml"):
        return given
    names = [attribute.name for attribute in attributes]
    if listed := _mulan_labels(source, given):
        known = set(listed)
        return [name for name in names if name in known] if known <= set(names) else listed
    meka_option = re.search(r"-C\s+(-?\d{1,9})", relation)
    if meka_option and (count := int(meka_option[1])):
        return names[:count] if count > 0 else names[count:]
    for position, attribute in enumerate(attributes):
        if attribute.inner is not None:
            return names[position + 1 :] or None
    return [name for name in names if folded(name) == "class"] or None


def _mulan_labels(source: Source, given: Names) -> list[str] | None:
    """Read the XML file that is given, or that lies beside the data. The splits of one data set share it."""
    base = re.sub(r"\.arff(\.\w+)?$", "", source.location, flags=re.I)
    beside = [f"{base}.xml", re.sub(r"[-_](train|test)\d*$", "", base) + ".xml"]
    for location in [str(given)] if given else beside:
        xml = Source(location, "Mulan XML", source.options)
        try:
            with xml.open() as file, parsing(xml):
                nodes = ElementTree.parse(file).iter()
                return [node.attrib["name"] for node in nodes if node.tag.split("}")[-1] == "label"]
        except FileNotFoundError:
            if given:
                raise
    return None


def arff_stream(source: Source, reading: ReadState) -> Stream:
    """Read a file's header now, and its rows as the batches are asked for."""
    lines = _arff_lines(source, reading.options.encoding)
    relation, attributes = _read_header(lines, source)
    if reading.options.names_for("classes") is None and not reading.known("classes"):
        reading = reading.with_options(labels=_find_labels(relation, attributes, source, reading.options.labels))
    parser = _ARFFParser(source, attributes, reading)
    schema = parser.layout.schema(reading, integer_keys=())
    if parser.has_bags and not schema.bag:
        schema = replace(schema, bag=Field())
    return reading.bad_rows.stream(parser.batches(lines), schema, str(source), "line")


class _ARFFRow(NamedTuple):
    """A parsed line. Each instance has its values by feature column. Only a relational row has several."""

    instances: list[dict[int, float]]
    cells: list[list[str]]  # for each instance
    weight: float
    labels: list[float]
    keys: dict[str, str]  # the id, the bag and the group, by their roles


class _LineSplitter:
    """Splits the rows of a file, or the instances of a bag, into cells."""

    def __init__(self, attributes: list[Attribute], what: str) -> None:
        self._width = len(attributes)
        self._what = what  # how a problem starts
        # A sparse row leaves out zeros. For a nominal attribute, that stands for the first declared value.
        self._left_out = {at: one.values[0] for at, one in enumerate(attributes) if one.values and one.values[0] != "0"}
        self.has_weights = False

    def split(self, line: str) -> Values:
        if line.endswith("}") and (weight := _WEIGHT.search(line)):
            line = line[: weight.start()].rstrip()
            self.has_weights |= not re.fullmatch(r"1(\.0*)?", weight[1])
        if line.startswith("{"):
            return self._split_sparse(line)
        cells = _split_cells(line)
        if len(cells) == self._width + 1 and not cells[-1].strip():
            cells.pop()
        if len(cells) != self._width:
            raise ValueError(f"{self._what} has {len(cells)} values, but there are {self._width} attributes.")
        return dict(enumerate(cells))

    def _split_sparse(self, line: str) -> Values:
        line = line.removesuffix(",").rstrip()
        pairs = [cell.split(None, 1) for cell in _split_cells(line[1:-1]) if cell.strip()]
        cells = {int(pair[0]): pair[1] for pair in pairs if len(pair) == 2 and pair[0].isdecimal()}
        if not line.endswith("}") or len(cells) < len(pairs) or max(cells, default=0) >= self._width:
            problem = f"is not a sparse row, {{index value, …}}, with distinct indices below {self._width}."
            raise ValueError(f"{self._what} {problem}")
        return self._left_out | cells


class _ARFFParser:
    """Turns the lines after @data into batches."""

    def __init__(self, source: Source, attributes: list[Attribute], reading: ReadState) -> None:
        self._source, self._attributes, self._reading = source, attributes, reading
        self._relational = next((at for at, one in enumerate(attributes) if one.inner is not None), None)
        outer = {one.name: position for position, one in enumerate(attributes) if one.inner is None}
        names = [one.name for one in attributes if one.inner is None]
        self._of_instance = attributes
        if self._relational is not None:
            self._of_instance = attributes[self._relational].inner or []
            names += [one.name for one in self._of_instance]
            # By custom, a lone attribute before the bag is its id.
            ids = reading.options.ids or (names[0] if self._relational == 1 else None)
            reading = reading.with_options(bag=None, ids=ids)
        self._rows = _LineSplitter(attributes, "")
        self._instances = _LineSplitter(self._of_instance, ": an instance of the bag")
        layout = choose_columns(names, reading, str(source))
        self.layout = layout = layout if reading.schema else self._with_nominal_categories(layout)
        self.has_bags = self._relational is not None or bool(layout.bag)

        of_instance = {one.name: position for position, one in enumerate(self._of_instance)}
        features = layout.features + layout.text + layout.categories + layout.dates
        if stray := [name for name in features if name not in of_instance]:
            advice = f"Name it in {option('labels')}, or leave it out of {option('features')}."
            raise ValueError(f"{source}: {stray[0]!r} is outside the bag. {advice}")
        keys = {role: name for role in ("ids", "bag", "groups") for name in getattr(layout, role)}
        others = [*layout.labels, *layout.classes, *keys.values(), *layout.weights]
        if stray := [name for name in others if name not in outer]:
            raise ValueError(f"{source}: {stray[0]!r} is inside the bag, so it can only be in {option('features')}.")
        self._feature_columns = {of_instance[name]: column for column, name in enumerate(layout.features)}
        self._labels = {outer[name]: _two_classes(attributes[outer[name]], self.has_bags) for name in layout.labels}
        self._keys = {role: outer[name] for role, name in keys.items()}
        self._weight = outer[layout.weights[0]] if layout.weights else None
        self._cells = {name: (outer if name in layout.classes else of_instance)[name] for name in layout.cells}

    def _with_nominal_categories(self, layout: Layout) -> Layout:
        """Make categories of the nominal features that have other values than numbers."""
        features = set(layout.features)
        declared = {one.name: set(map(_number, one.values or ())) for one in self._of_instance if one.name in features}
        nominal = {name for name, numbers in declared.items() if numbers == {None}}
        if doubtful := {name for name, numbers in declared.items() if None in numbers} - nominal:
            nominal |= self._using_words(doubtful)
        categories = layout.categories + [name for name in layout.features if name in nominal]
        return replace(layout, features=[one for one in layout.features if one not in nominal], categories=categories)

    def _using_words(self, doubtful: set[str]) -> set[str]:
        """Read the rows to see which of some attributes, such as {0, 1, unknown}, ever hold what is not a number."""
        found: set[str] = set()
        names = {position: one.name for position, one in enumerate(self._of_instance) if one.name in doubtful}
        lines = _arff_lines(self._source, self._reading.options.encoding)
        _read_header(lines, self._source)
        for _, line in lines:
            with suppress(ValueError):  # a bad row is reported when it is parsed
                for cells in self._split(line)[1]:
                    values = {name: cells.get(position, "0").strip() for position, name in names.items()}
                    found.update(name for name, cell in values.items() if cell != "?" and _number(cell) is None)
            if found == doubtful:
                break
        return found

    def batches(self, lines: Lines) -> Iterator[CheckedBatch]:
        """Yield the rows. The features are sparse if the first row is."""
        first = list(islice(lines, 1))
        is_sparse = any(line.startswith("{") for _, line in first)
        max_values = current_budget().block // _BYTES_PER_VALUE
        rows: list[_ARFFRow] = []
        problems: Problems = {}
        n_values = 0
        self._rows.has_weights = self._instances.has_weights = False  # an earlier pass may have met some
        for number, line in chain(first, lines):
            try:
                rows.append(self._parse_row(number, line))
                n_values += self._n_values(rows[-1], is_sparse)
            except ValueError as problem:
                problems[number] = str(problem)
                n_values += len(line)
            # Only queries have no use for a weight at the end of a line.
            if (self._rows.has_weights or self._instances.has_weights) and "weights" in self._reading.roles:
                raise ValueError(
                    f"{self._source} line {number} has a weight in braces, which would be lost. Make the weights an "
                    f"attribute and name it with {option('weights')}, or remove them."
                )
            if n_values > max_values:
                yield self._to_batch(rows, problems, is_sparse)
                rows, problems, n_values = [], {}, 0
        yield self._to_batch(rows, problems, is_sparse)

    def _n_values(self, row: _ARFFRow, is_sparse: bool) -> int:
        """Return the memory that a parsed row takes, counted in values. A long text counts as several."""
        n_numbers = sum(map(len, row.instances)) if is_sparse else len(row.instances) * len(self._feature_columns)
        n_texts = sum(1 + len(cell) // _BYTES_PER_VALUE for cell in chain(*row.cells))
        return 1 + n_numbers + n_texts + len(row.labels)

    def _split(self, line: str) -> tuple[Values, list[Values]]:
        """Return the cells of a line, and those of each of its instances."""
        cells = self._rows.split(line)
        if self._relational is None:
            return cells, [cells]
        text = _unquoted(cells.get(self._relational, "")).strip()
        return cells, [self._instances.split(instance.strip()) for instance in text.split("\n")]

    def _parse_row(self, number: int, line: str) -> _ARFFRow:
        """Parse a line, or raise a `ValueError` that holds its problem."""
        cells, instances = self._split(line)
        keys = {role: _unquoted(cells.get(position, "0")) for role, position in self._keys.items()}
        if self._relational is not None:
            keys["bag"] = f"{self._source} line {number}"  # each line is a bag of its own, even if its id repeats
        features = list(map(self._parse_features, instances))
        strings = [[self._parse_cell(name, instance, cells) for name in self._cells] for instance in instances]
        labels = [self._parse_label(position, cells.get(position, "0")) for position in self._labels]
        return _ARFFRow(features, strings, self._parse_weight(cells), labels, keys)

    def _parse_features(self, cells: Values) -> dict[int, float]:
        wanted = ((at, cell) for at, cell in cells.items() if cell != "0" and at in self._feature_columns)
        return {self._feature_columns[at]: self._parse_feature(self._of_instance[at].name, cell) for at, cell in wanted}

    def _parse_feature(self, name: str, cell: str) -> float:
        if (value := _number(cell)) is not None:
            return value
        if (cell := cell.strip()) != "?":
            raise ValueError(f", column {name!r}: {cell[:60]!r} is not a number. {advice_for_text(name, self.layout)}")
        if not self._reading.allows_gaps:
            raise ValueError(f", column {name!r}: '?' is a missing value.{self._reading.advice_for_gaps}")
        return math.nan

    def _parse_cell(self, name: str, instance: Values, row: Values) -> str:
        is_class, is_text = name in self.layout.classes, name in self.layout.text
        cell = (row if is_class else instance).get(self._cells[name], "" if is_text else "0")
        if cell.strip() != "?" and _unquoted(cell).strip():
            return _unquoted(cell)
        if is_class:
            raise ValueError(f", column {name!r}: the class is missing.")
        if name in self.layout.categories and not self._reading.allows_gaps:
            raise ValueError(f", column {name!r}: the category is missing.{self._reading.advice_for_gaps}")
        return ""

    def _parse_weight(self, cells: Values) -> float:
        if self._weight is None:
            return 1.0
        weight = _number(cell := cells.get(self._weight, "0"))
        if weight is None or weight < 0:
            raise ValueError(f", column {self.layout.weights[0]!r}: the weight {cell.strip()[:60]} is not 0 or more.")
        return weight

    def _parse_label(self, position: int, cell: str) -> float:
        attribute, classes = self._attributes[position], self._labels[position]
        if classes:
            value = classes.get(_unquoted(cell))
            advice = f"Nor is it one of the declared classes, {' and '.join(map(repr, classes))}."
        else:
            value = _number(cell)
            advice = f"A label is a number or one of two classes. For more, pass {option('classes', attribute.name)}."
        if value is None:
            problem = "is a missing label." if cell.strip() == "?" else f"is not a number. {advice}"
            raise ValueError(f", column {attribute.name!r}: {cell.strip()[:60]!r} {problem}")
        if self.has_bags and value not in (-1, 0, 1):
            raise ValueError(f", column {attribute.name!r}: {value:g} is not 0/1 or −1/+1.")
        return value

    def _to_batch(self, rows: list[_ARFFRow], problems: Problems, is_sparse: bool) -> CheckedBatch:
        from scipy import sparse

        instances = [instance for row in rows for instance in row.instances]
        values = np.fromiter(chain.from_iterable(instance.values() for instance in instances), float)
        columns = np.fromiter(chain.from_iterable(instances), np.int32)
        shape = len(instances), len(self._feature_columns)
        features = sparse.csr_array((values, columns, offsets_of(list(map(len, instances)))), shape)
        sizes = np.array([len(row.instances) for row in rows], int)
        labels = np.array([row.labels for row in rows], float).reshape(len(rows), len(self._labels))
        key_roles = {*self._keys, "bag"} if self.has_bags else self._keys
        cells = [[cells[at] for row in rows for cells in row.cells] for at in range(len(self._cells))]
        batch = Batch(
            features if is_sparse else features.toarray(),
            labels.repeat(sizes, axis=0) if self._labels else None,
            weights=None if self._weight is None else np.array([row.weight for row in rows], float).repeat(sizes),
            cells=RawCells.of(self.layout, cells),
            **{role: np.array([row.keys[role] for row in rows], object).repeat(sizes) for role in key_roles},
        )
        return batch, problems


def _two_classes(label: Attribute, of_bags: bool) -> dict[str, float] | None:
    """Return 0 and 1 for the two classes of a nominal label, or None if its values are to be read as numbers.

    The positive class is the second, as in Weka, unless the first is a word such as "yes".
    """
    if not label.values or len(set(label.values)) != 2 or len(label.values) != 2:
        return None
    numbers = set(map(_number, label.values))
    if numbers in ({0, 1}, {-1, 1}) or (None not in numbers and not of_bags):
        return None
    negative, positive = label.values[::-1] if label.values[0].lower() in _POSITIVE_WORDS else label.values
    return {negative: 0.0, positive: 1.0}


def _number(cell: str) -> float | None:
    """Return the finite number in a cell, or None."""
    try:
        value = float(cell.strip(" '\""))
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in cell else None
