"""The syntax of ARFF's lines, the attributes that a header declares, and which of them are labels."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree

from streamhash.arrays.names import folded
from streamhash.formats.damage import parsing
from streamhash.formats.limits import MAX_COLUMNS
from streamhash.formats.names import Names
from streamhash.formats.sources import Source
from streamhash.formats.text import TextBlock, text_blocks

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.I)
_CELL = re.compile(rf"\s*((?:\d+\s+)?(?:{_QUOTED})|[^,]*)\s*(?:,|$)")  # in a sparse row, an index comes first
_BEFORE_COMMENT = re.compile(rf"(?:{_QUOTED}|[^%]|(?<![\s}}])%)*+")  # a value such as 50% starts none
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

Lines = Iterator[tuple[int, str]]  # each with its number


class Attribute(NamedTuple):
    """A declared column. A nominal one lists its `values`, and a relational one has `inner` attributes."""

    name: str
    values: list[str] | None = None
    inner: list["Attribute"] | None = None


class Header(NamedTuple):
    relation: str
    attributes: list[Attribute]


def arff_lines(source: Source, encoding: str) -> Lines:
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


def split_cells(line: str) -> list[str]:
    """Split a line at its commas, or at tabs if it has none. Cells keep their quotes."""
    if "'" in line or '"' in line:
        return _CELL.findall(line)[:-1]  # the pattern also matches the nothing at the line's end
    return line.split("\t" if "\t" in line and "," not in line else ",")


def unquoted(cell: str) -> str:
    """Return the text that a cell stands for."""
    cell = cell.strip()
    if len(cell) < 2 or cell[0] not in "'\"" or cell[-1] != cell[0]:
        return cell
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), cell[1:-1])


def read_header(lines: Lines, source: Source) -> Header:
    """Read the lines up to @data."""
    relation = ""
    attributes: list[Attribute] = []
    current = attributes  # or the inner ones of a relational attribute, until its @end
    n_declared = 0
    for number, line in lines:
        keyword = line.split()[0].lower()
        if keyword == "@data" and attributes:
            return Header(relation, attributes)
        if keyword == "@relation":
            relation = line
            continue
        if keyword == "@end":
            current = attributes
            continue
        declared = _ATTRIBUTE.match(line)
        if not declared:
            raise ValueError(f"{source} line {number} is not part of an ARFF header: {line[:60]!r}.")
        n_declared += 1
        if n_declared > MAX_COLUMNS:
            raise ValueError(f"{source} has more attributes than the limit of {MAX_COLUMNS:,}.")
        name, kind = unquoted(declared[1]), declared[2]
        if kind.lower().startswith("relational"):
            if any(attribute.inner is not None for attribute in attributes):
                raise ValueError(f"{source} line {number} has a second relational attribute, and the limit is one.")
            current = []
            attributes.append(Attribute(name, inner=current))
        elif kind.startswith("{"):
            current.append(Attribute(name, list(map(unquoted, split_cells(kind[1:].rsplit("}", 1)[0])))))
        else:
            current.append(Attribute(name))
    raise ValueError(f"{source} is not an ARFF file: it has no attributes followed by @data.")


def find_labels(header: Header, source: Source, given: Names) -> Names:
    """Return the labels: as given, else from Mulan's XML file, MEKA's -C, what follows the bag, or `class`."""
    if given is not None and not str(given).lower().endswith(".xml"):
        return given
    names = [attribute.name for attribute in header.attributes]
    if listed := _mulan_labels(source, given):
        known = set(listed)
        return [name for name in names if name in known] if known <= set(names) else listed
    meka_option = re.search(r"-C\s+(-?\d{1,9})", header.relation)
    if meka_option and (count := int(meka_option[1])):
        return names[:count] if count > 0 else names[count:]
    for position, attribute in enumerate(header.attributes):
        if attribute.inner is not None:
            return names[position + 1 :] or None
    return [name for name in names if folded(name) == "class"] or None


def _mulan_labels(source: Source, given: Names) -> list[str] | None:
    """Read the XML file that is given, or that lies beside the data. The splits of one data set share it."""
    base = re.sub(r"\.arff(\.\w+)?$", "", source.location, flags=re.I)
    beside = [f"{base}.xml", re.sub(r"[-_](train|test)\d*$", "", base) + ".xml"]
    for location in [str(given)] if given else beside:
        try:
            with replace(source, location=location).open() as file, parsing(location, "Mulan XML"):
                nodes = ElementTree.parse(file).iter()
                return [node.attrib["name"] for node in nodes if node.tag.split("}")[-1] == "label"]
        except FileNotFoundError:
            if given:
                raise
    return None
