"""Shuffled rows, kept in pages of a fixed size so that the budget decides only where they lie."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.arrays.types import Block, is_sparse
from streamhash.arrays.values import size_of, sparse_columns, stack
from streamhash.runtime.scratch import Place, ScratchFile


class Page(NamedTuple):
    """Some rows, with what learning needs to know of each.

    Attributes
    ----------
    features, labels, weights
        As they were given. The labels are float32.
    numbers
        The number of each row in the input.
    positions
        Where each row lies in the shuffled order.
    prints
        A fingerprint of each row's features.
    """

    features: Block
    labels: np.ndarray
    weights: np.ndarray
    numbers: np.ndarray
    positions: np.ndarray
    prints: np.ndarray

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.weights)

    def take(self, rows: np.ndarray | slice) -> "Page":
        """Return some of the rows."""
        return Page(*(array[rows] for array in self))

    def readers(self) -> tuple[Reader, Reader]:
        """Return readers of the features and the labels. Bags are summed, and sparse rows lose their empty columns."""
        features = self.features.sums() if isinstance(self.features, BagBlock) else self.features
        if is_sparse(features):
            features = sparse_columns(features, np.union1d(features.indices, [0]))
        return ArrayReader(features), ArrayReader(self.labels.astype(np.float64))


def joined(pages: Sequence[Page]) -> Page:
    """Join one or more pages."""
    return Page(*map(stack, zip(*pages, strict=True)))


def in_pages(pages: Iterable[Page], page_rows: int) -> Iterator[Page]:
    """Cut rows that come in any portions into pages of `page_rows`. Only the last page can have fewer."""
    waiting: list[Page] = []
    for page in pages:
        start = 0
        while start < page.size:
            missing = page_rows - sum(part.size for part in waiting)
            waiting.append(page.take(np.arange(start, min(start + missing, page.size))))
            start += missing
            if waiting[-1].size == missing:
                yield joined(waiting)
                waiting = []
    if waiting:
        yield joined(waiting)


class Shelf:
    """A list of pages. They stay in memory until they fill `room` bytes, and the others go to a scratch file."""

    def __init__(self, room: int, pages: Iterable[Page] = ()) -> None:
        self._room = room
        self._file: ScratchFile | None = None
        self._pages: list[Page | Place] = []
        self.n_rows = 0
        for page in pages:
            self.append(page)

    def append(self, page: Page) -> None:
        """Add a page at the end."""
        self.n_rows += page.size
        self._room -= size_of(page)
        if self._room >= 0:
            self._pages.append(page)
            return
        self._file = self._file or ScratchFile()
        self._pages.append(self._file.write(page))

    def __len__(self) -> int:
        return len(self._pages)

    def __getitem__(self, number: int) -> Page:
        page = self._pages[number]
        if isinstance(page, Page):
            return page
        assert self._file
        return self._file.read(page)

    def __iter__(self) -> Iterator[Page]:
        return (self[number] for number in range(len(self)))
