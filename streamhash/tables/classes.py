"""Turn a column of classes, or of tags, into labels.

The tags of a cell are a list, a list that has been printed, or text that a `;`, a `|` or a `,` divides. Commas divide
only where the file has none of the others, and no known tag has one.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.arrays.blocks import Matrix, chained
from streamhash.arrays.labels import as_labels, dense_if_few, require_within_limit, sets_of
from streamhash.arrays.offsets import offsets_of, rows_in
from streamhash.arrays.readers import Reader
from streamhash.display import join_names
from streamhash.runtime.blocks import Column, cut
from streamhash.schema import MAX_LABELS, Labels
from streamhash.tables.arrow import as_cells, distinct, is_list, spelled
from streamhash.tables.examples import Batch, Examples, Stream
from streamhash.tables.features import usual_spelling

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)", re.ASCII)
_PRINTED = r"^(\[.*\]|\{.*\})$"  # a list as Python, NumPy, JSON or PostgreSQL prints it
_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
_ITEM = re.compile(rf"{_QUOTED}|(-?\d+(?=\s+-?\d|\s*$)|[^,\s][^,]*)")


def sorted_classes(cells: Iterable[str]) -> list[str]:
    """Name each class by the first of its shortest cells. Sort them by value if all are numbers, and else as text."""
    names: dict[str, str] = {}
    for cell in sorted(cells, key=len):
        names.setdefault(usual_spelling(cell), cell)
    classes = list(names.values())
    if all(map(_NUMBER.fullmatch, classes)):
        return sorted(classes, key=lambda name: (float(name), name))
    return sorted(classes)


class KnownClasses:
    """Finds classes or tags, in any spelling, among those that are known."""

    def __init__(self, names: Sequence[str], where: str) -> None:
        self._names, self._where = names, where
        self._numbers = {name: number for number, name in enumerate(names)}

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        return {usual_spelling(name): number for name, number in self._numbers.items()}

    def find(self, cell: str) -> int | None:
        """Return the number of a class, or None if it is new."""
        return self._numbers[cell] if cell in self._numbers else self._by_spelling.get(usual_spelling(cell))

    def respelled(self, cell: str) -> str:
        """Return the name of a known class, and any other cell as it is."""
        return cell if (number := self.find(cell)) is None else self._names[number]

    def number_of(self, cell: str) -> int:
        """Return the number of a class, or refuse one that is new."""
        if (number := self.find(cell)) is None:
            raise ValueError(
                f"{self._where} has the new class {cell[:60]!r}, for which the earlier rows have no degree. The "
                f"classes are {join_names(self._names)}. Correct it, or start afresh with all files."
            )
        return number

    def tags_of(self, cells: pa.Array) -> np.ndarray:
        """Return the list of each cell's tags, with those that are known under their own names."""
        flat, sizes = _split(cells)
        has_commas = any("," in one for one in self._names)
        is_whole = has_commas or is_list(cells.type) or _any_match(cells, f"[;|]|{_PRINTED}")
        pieces = [[piece] if is_whole else _by_commas(piece) for piece in flat.to_pylist()]
        rows = (pieces[start:stop] for start, stop in pairwise(offsets_of(sizes).tolist()))
        return np.fromiter(([self.respelled(tag) for own in row for tag in own if tag] for row in rows), object)

    def labels_of(self, are_tags: bool, cells: pa.Array) -> Matrix:
        """Return sparse rows with a 1 for each cell's class, or for each of its tags. An empty cell has none."""
        flat, sizes = _split(cells) if are_tags else (cells, np.ones(len(cells), np.int64))
        pieces, which = distinct(flat)
        names = [_by_commas(piece) if are_tags and self.find(piece) is None else [piece] for piece in pieces]
        numbers = [[self.number_of(name) for name in own if name] for own in names]
        counts = np.fromiter(map(len, numbers), np.int64, len(numbers))
        columns = np.array([number for own in numbers for number in own], np.int64)
        columns = columns[rows_in(offsets_of(counts)[which], counts[which])]
        return sets_of(columns, np.diff(offsets_of(counts[which])[offsets_of(sizes)]), len(self._names))


def _split(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the tags of all cells, which commas may divide further, and how many each cell has."""
    if not is_list(cells.type) and _any_match(cells, _PRINTED):
        cells = pa.array(list(map(_items_of, cells.to_pylist())), pa.list_(pa.large_string()))
    elif not is_list(cells.type):
        cells = pc.split_pattern_regex(cells, "[;|]")
    return as_cells(cells.flatten()), pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int64)


def _any_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _items_of(cell: str) -> list[str]:
    if not re.match(_PRINTED, cell):
        return re.split("[;|]", cell)
    return [_unescaped("".join(groups)) for groups in _ITEM.findall(cell[1:-1])]


def _unescaped(item: str) -> str:
    return item.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace") if "\\" in item else item


def _by_commas(piece: str) -> list[str]:
    return [part.strip() for part in piece.split(",")]


def with_labels(raw: Stream) -> Stream:
    """Give the batches of a raw table the labels that its column of classes or of tags names."""
    labels = raw.schema.labels
    assert labels
    known = KnownClasses(labels.names or (), raw.where)

    def labelled(batch: Batch) -> Batch:
        (cells,) = batch.cells.of_role("classes").values()
        shown = dense_if_few(known.labels_of(labels.are_tags, cells))
        return batch._replace(labels=shown.astype(np.float32) if isinstance(shown, np.ndarray) else shown)

    return raw._replace(batches=map(labelled, raw.batches))


def label_reader(reader: Reader, labels: Labels, where: str) -> Reader:
    """Show an array with a cell for each row as labels. A row with no class has no 1, which makes it a bad row."""
    known = KnownClasses(labels.names or (), where)
    return as_labels(reader, partial(chained, _cells_of_array, partial(known.labels_of, labels.are_tags)), labels.count)


def _cells_of_array(values: np.ndarray) -> pa.Array:
    values = values.reshape(-1)
    if values.dtype.kind in "biuf":
        return as_cells(pa.array(values.astype(values.dtype.newbyteorder("="))))
    return as_cells(list(map(spelled, values.tolist())))


def _cells_in(raw: Examples | Stream) -> Iterator[pa.Array]:
    if isinstance(raw, Stream):
        for batch in raw.batches:
            yield from batch.cells.of_role("classes").values() if batch.cells else ()
    elif (labels := raw.labels) and len(labels.shape) == 1:
        for start, stop in pairwise(cut([Column(labels, np.asarray)])):
            yield _cells_of_array(labels.read(start, stop))


def classes_in(raw: Examples | Stream, known: Collection[str], where: str) -> list[str]:
    """Return the distinct classes or tags of a source that has not been treated yet, beside some `known` ones."""
    if isinstance(raw, Examples) and raw.labels and len(raw.labels.shape) == 2:
        return raw.schema.label_names or []
    are_tags, marks = bool(raw.schema.labels and raw.schema.labels.are_tags), set[str]()
    found, by_commas = dict[str, None](), dict[str, None]()
    may_split = are_tags and not any("," in name for name in known)
    for cells in _cells_in(raw):
        if are_tags:
            are_lists = is_list(cells.type) or _any_match(cells, _PRINTED)
            marks |= {"lists"} if are_lists else {mark for mark in ";|" if _any_match(cells, f"[{mark}]")}
            cells = _split(cells)[0]
        pieces = distinct(cells)[0]
        if may_split and not marks:
            by_commas |= dict.fromkeys(name for piece in pieces for name in _by_commas(piece))
        if not may_split or marks or len(found) < MAX_LABELS:  # any more could not be tags if they stayed whole
            found |= dict.fromkeys(pieces)
        require_within_limit(len(by_commas if may_split and not marks else found), where)
    if marks >= {";", "|"}:
        raise ValueError(f"The tags in {where} have both ';' and '|', so it is unclear which divides them. Use lists.")
    return list(filter(None, by_commas if may_split and not marks else found))
