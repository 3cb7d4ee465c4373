"""Classes: their order, and one-hot labels for them."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streamhash.arrays.readers import Reader, View
from streamhash.errors import warn
from streamhash.formats.cells import as_cells, distinct, spelled
from streamhash.formats.contents import Contents
from streamhash.formats.ids import without_point
from streamhash.formats.limits import MAX_CLASSES
from streamhash.formats.names import join_names
from streamhash.formats.tables import Table
from streamhash.runtime.blocks import Column, cut
from streamhash.settings import option

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)", re.ASCII)


def sorted_classes(classes: Collection[str]) -> list[str]:
    """Sort classes by their values if all are numbers, and else as text. Two that look like one get a warning."""
    spellings: dict[str, str] = {}
    for name in sorted(classes):
        first = spellings.setdefault(unicodedata.normalize("NFKC", without_point(name)).casefold(), name)
        if first != name:
            warn(f"{first!r:.60} and {name!r:.60} are taken as two classes. If they are one, spell them alike.")
            break
    if all(map(_NUMBER.fullmatch, classes)):
        return sorted(classes, key=lambda name: (float(name), name))
    return sorted(classes)


def require_few(classes: Collection[str], where: str) -> None:
    """Refuse more classes than labels can hold, as a column of ids or of measurements would give."""
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"{where} has more than the limit of {MAX_CLASSES:,} classes. Check that {option('classes')} names the "
            "right column."
        )


def class_numbers(cells: pa.Array, classes: list[str], where: str) -> np.ndarray:
    """Return the place of each cell among the classes, or name one that is new."""
    found, places = distinct(cells)
    numbers = {name: number for number, name in enumerate(classes)}
    if new := [name for name in found if name not in numbers]:
        raise ValueError(
            f"{where} has the new class {new[0][:60]!r}. The classes were fixed by the first files: "
            f"{join_names(classes)}. Correct it, or start afresh with all files and {option('overwrite', True)}."
        )
    return np.array([numbers[name] for name in found], np.int32)[places]


def one_hot(cells: pa.Array, classes: list[str], where: str) -> np.ndarray:
    """Return a row for each cell, with a 1 for its class."""
    labels = np.zeros((len(cells), len(classes)), np.float32)
    labels[np.arange(len(cells)), class_numbers(cells, classes, where)] = 1
    return labels


def cells_of_array(values: np.ndarray) -> pa.Array:
    """Return some rows of an array of classes as strings."""
    values = values.reshape(-1)
    if values.dtype.kind in "biuf":
        return as_cells(pa.array(values.astype(values.dtype.newbyteorder("="))))
    return as_cells(list(map(spelled, values.tolist())))


def classes_in(opened: Contents | Table) -> Iterator[list[str]]:
    """Yield the distinct classes of each block of a source that has not been treated yet."""
    if isinstance(opened, Table):
        for block in opened.blocks:
            if block.cells and opened.class_name:
                yield distinct(block.cells.of_role("classes")[opened.class_name])[0]
    elif (labels := opened.labels) and len(labels.shape) == 1:
        for start, stop in pairwise(cut([Column(labels, np.asarray)])):
            yield distinct(cells_of_array(labels.read(start, stop)))[0]
    else:
        yield opened.label_names or []


class OneHot(View):
    """An array with a class for each row, as labels. A row with no class has no 1, which makes it a bad row."""

    def __init__(self, inner: Reader, classes: list[str], where: str) -> None:
        super().__init__(inner, (inner.shape[0], len(classes)))
        self._classes, self._where = classes, where
        self.names, self.class_name, self.dtype, self.mapped = classes, inner.class_name, np.dtype(np.float32), False

    @property
    def values_per_row(self) -> float:
        return self.shape[1]

    def read(self, start: int, stop: int) -> np.ndarray:
        cells = cells_of_array(self.inner.read(start, stop))
        return one_hot(cells, [*self._classes, ""], self._where)[:, :-1]
