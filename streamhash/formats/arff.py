"""ARFF, streamed: dense, sparse and relational, with labels from Mulan's XML or MEKA's -C option."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from streamhash.arrays.names import folded
from streamhash.arrays.runs import offsets_of
from streamhash.formats import text
from streamhash.formats.bad_rows import CheckedBlock
from streamhash.formats.column_roles import choose_columns
from streamhash.formats.limits import MAX_COLUMNS
from streamhash.formats.request import Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import Table, TableBlock

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.I)
_CELL = re.compile(rf"\s*((?:\d+\s+)?(?:{_QUOTED})|[^,]*)\s*(?:,|$)")
_PIECE_VALUES = 1 << 18
Lines = Iterator[tuple[int, str]]


class _Attribute(NamedTuple):
    name: str
    default: str  # what a sparse row means by leaving it out
    inner: list[str] | None  # the attributes of a relational one


def _unquoted(cell: str) -> str:
    if len(cell) < 2 or cell[0] not in "'\"" or cell[-1] != cell[0]:
        return cell
    return re.sub(r"\\(.)", lambda escape: {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1]), cell[1:-1])


def _cells(line: str) -> list[str]:
    if "'" not in line and '"' not in line:
        return line.split("," if "," in line or "\t" not in line else "\t")
    return _CELL.findall(line)[:-1]


def _lines(source: Source, encoding: str) -> Lines:
    for first, _, data in text.blocks(source, encoding, 1 << 22):
        for number, line in enumerate(data.split(b"\n"), first):
            if (line := line.strip()) and not line.startswith(b"%"):
                yield number, text.decoded(line, source, number)


def _header(lines: Lines, source: Source) -> tuple[str, list[_Attribute]]:
    relation, attributes, inner = "", [], None  # type: ignore[var-annotated]
    for number, line in lines:
        keyword = line.split()[0].lower()
        if keyword == "@data" and attributes:
            return relation, attributes
        if keyword == "@relation":
            relation = line
        elif keyword == "@end":
            inner = None
        elif not (declared := _ATTRIBUTE.match(line)):
            raise ValueError(f"{source} line {number} is not part of an ARFF header: {line[:60]!r}.")
        elif len(attributes) + len(inner or ()) >= MAX_COLUMNS:
            raise ValueError(f"{source} has more attributes than the limit of {MAX_COLUMNS:,}.")
        else:
            name, kind = _unquoted(declared[1]), declared[2]
            relational = kind.lower().startswith("relational")
            if relational and any(attribute.inner is not None for attribute in attributes):
                raise ValueError(f"{source} line {number} has a second relational attribute, and the limit is one.")
            if inner is not None:
                inner.append(name)
                continue
            inner = [] if relational else None
            default = _cells(kind[1:].rsplit("}", 1)[0])[0].strip() if kind.startswith("{") else "0"
            attributes.append(_Attribute(name, default, inner))
    raise ValueError(f"{source} is not an ARFF file: it has no attributes followed by @data.")


def _mulan_labels(source: Source, given: Any) -> list[str] | None:
    """From the XML file that is named, or that lies beside the data. Splits of one set share it."""
    base = re.sub(r"\.arff(\.\w+)?$", "", source.location, flags=re.I)
    named = isinstance(given, str) and given.lower().endswith(".xml")
    for location in [given] if named else [f"{base}.xml", re.sub(r"[-_](train|test)\d*$", "", base) + ".xml"]:
        try:
            with replace(source, location=location).open() as file:
                nodes = ElementTree.parse(file).iter()
                return [node.attrib["name"] for node in nodes if node.tag.split("}")[-1] == "label"]
        except FileNotFoundError:
            if named:
                raise
        except (ElementTree.ParseError, KeyError) as error:
            raise ValueError(f"{location} is not a Mulan list of labels: {error}") from None
    return None


def _labels(source: Source, relation: str, attributes: list[_Attribute], given: Any) -> Any:
    if given is not None and not str(given).lower().endswith(".xml"):
        return given
    names = [attribute.name for attribute in attributes]
    if listed := _mulan_labels(source, given):
        return [name for name in names if name in set(listed)] if set(listed) <= set(names) else listed
    if (option := re.search(r"-C\s+(-?\d+)", relation)) and (count := int(option[1])):
        return names[:count] if count > 0 else names[count:]
    after = [place + 1 for place, attribute in enumerate(attributes) if attribute.inner is not None]
    return (names[after[0] :] if after else [name for name in names if folded(name) == "class"]) or None


def arff_table(source: Source, request: Request) -> Table:
    lines = _lines(source, request.encoding)
    relation, attributes = _header(lines, source)
    request = replace(request, labels=_labels(source, relation, attributes, request.labels))
    parser = _Parser(source, attributes, request)
    layout, pieces = parser.layout, request.bad_rows.good_rows(parser.pieces(lines), str(source), "line")
    return Table(str(source), layout.features, layout.labels or None, parser.has_bags, pieces, layout.id_name)


class _Parser:
    def __init__(self, source: Source, attributes: list[_Attribute], request: Request) -> None:
        self._where, self._attributes, self._request = f"{source} line", attributes, request
        self._bag = next((place for place, attribute in enumerate(attributes) if attribute.inner is not None), None)
        self._inner, outer = [], [attribute.name for attribute in attributes if attribute.inner is None]
        if self._bag is not None:
            self._inner = attributes[self._bag].inner or []
            request = replace(request, bag=None, ids=request.ids or (outer[0] if self._bag == 1 else None))
        self.layout = choose_columns(outer + self._inner, request, str(source))
        self.has_bags = self._bag is not None or bool(self.layout.bag)
        places = {attribute.name: place for place, attribute in enumerate(attributes)}
        if self._bag is not None and (stray := set(self.layout.features) - set(self._inner)):
            raise ValueError(
                f"{source}: {min(stray)!r} is outside the bag. Name it in labels=, or leave it out of features=."
            )
        features = {name: place for place, name in enumerate(self._inner)} or places
        self._features = {features[name]: column for column, name in enumerate(self.layout.features)}
        self._labels, self._ids, self._keys = ([places[name] for name in role] for role in self.layout[1:])
        self._defaults = {
            place: attribute.default for place, attribute in enumerate(attributes) if attribute.default != "0"
        }

    def _values(self, line: str) -> dict[int, str]:
        if not line.startswith("{"):
            cells = _cells(line)
            if len(cells) != len(self._attributes):
                raise ValueError(f" has {len(cells)} values, but there are {len(self._attributes)} attributes.")
            return dict(enumerate(cells))
        pairs = [cell.split(None, 1) for cell in _cells(line[1:-1]) if cell.strip()]
        if not line.endswith("}") or not all(
            len(pair) == 2 and pair[0].isdecimal() and int(pair[0]) < len(self._attributes) for pair in pairs
        ):
            raise ValueError(f" is not a sparse row, {{index value, …}}, with indices below {len(self._attributes)}.")
        return self._defaults | {int(place): value for place, value in pairs}

    def _row(self, number: int, line: str) -> tuple[Any, ...]:
        """The columns and values of each instance, then the labels, the id and the bag."""
        values = self._values(line)
        instances = [values]
        names = [attribute.name for attribute in self._attributes] if self._bag is None else self._inner
        if self._bag is not None:
            rows = [_cells(row) for row in _unquoted(values.get(self._bag, "").strip()).strip().split("\n")]
            if wrong := [len(row) for row in rows if len(row) != len(self._inner)]:
                raise ValueError(
                    f" has an instance of {wrong[0]} values, but the bag has {len(self._inner)} attributes."
                )
            instances = [dict(enumerate(row)) for row in rows]
        features = [
            {
                self._features[place]: _number(cell, names[place])
                for place, cell in instance.items()
                if place in self._features and cell != "0"
            }
            for instance in instances
        ]
        labels = [_number(values.get(place, "0"), self._attributes[place].name) for place in self._labels]
        ids, key = (_unquoted(values.get(role[0], "0").strip()) if role else None for role in (self._ids, self._keys))
        return features, labels, ids, f"{self._where} {number}" if self._bag is not None else key

    def pieces(self, lines: Lines) -> Iterator[CheckedBlock]:
        first = list(islice(lines, 1))
        sparse = any(line.startswith("{") for _, line in first)
        rows, size, bad = [], 0, {}
        for number, line in chain(first, lines):
            try:
                rows.append(self._row(number, line))
            except ValueError as fault:
                bad[number] = str(fault)
            if (size := size + len(line) // 2) > _PIECE_VALUES:
                yield CheckedBlock(self._piece(rows, sparse), bad)
                rows, size, bad = [], 0, {}
        yield CheckedBlock(self._piece(rows, sparse), bad)

    def _piece(self, rows: list[tuple[Any, ...]], keep_sparse: bool) -> TableBlock:
        from scipy import sparse

        instances = [instance for row in rows for instance in row[0]]
        sizes = np.array([len(row[0]) for row in rows], int)
        values = np.fromiter(chain(*map(dict.values, instances)), float)
        columns = np.fromiter(chain(*instances), np.int32)
        features = sparse.csr_array(
            (values, columns, offsets_of(list(map(len, instances)))), (len(instances), len(self._features))
        )
        labels = np.array([row[1] for row in rows], float).reshape(len(rows), len(self._labels))
        ids, bags = (np.array([row[part] for row in rows], object).repeat(sizes) for part in (2, 3))
        return TableBlock(
            features if keep_sparse else features.toarray(),
            labels.repeat(sizes, axis=0) if self._labels else None,
            ids if self._ids else None,
            bags if self.has_bags else None,
        )


def _number(cell: str, name: str) -> float:
    try:
        if "_" not in cell and abs(value := float(cell.strip(" '\""))) < np.inf:
            return value
    except ValueError:
        pass
    raise ValueError(
        f", column {name!r}: {cell.strip()[:60]!r} is not a number. Leave columns of text out of features=."
    )
