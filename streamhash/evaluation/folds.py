"""The rows of a cross-validation fold, as a view that needs no list of all rows."""

import copy
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.offsets import offsets_of, overlaps
from streamhash.arrays.readers import Reader, View
from streamhash.arrays.types import Block

_SHUFFLED_ROWS = 1 << 22  # each stretch of this many rows is shuffled on its own
_MARKED_ROWS = 1 << 16  # a task is sent the marks of this many rows at the least


class Split(NamedTuple):
    """A seeded division of rows into folds. Up to one stretch of rows, it is that of a shuffled `KFold`."""

    n_rows: int
    n_folds: int
    seed: int

    def stretches(self) -> list[int]:
        """Return the length of each stretch."""
        return [min(_SHUFFLED_ROWS, self.n_rows - start) for start in range(0, self.n_rows, _SHUFFLED_ROWS)]

    def folds_in(self, stretch: int) -> np.ndarray:
        """Return the fold that holds out each row of a stretch."""
        order = np.random.RandomState((self.seed + stretch) % 2**32).permutation(self.stretches()[stretch])
        folds = np.empty(len(order), np.min_scalar_type(self.n_folds))
        for number, rows in enumerate(np.array_split(order, self.n_folds)):
            folds[rows] = number
        return folds


class Members:
    """Some of the rows, such as the training rows of a fold. They are known a stretch of rows at a time.

    Attributes
    ----------
    offsets
        Where the members from each stretch start among all members.
    """

    offsets: np.ndarray

    def _in_stretch(self, stretch: int) -> np.ndarray:
        """Return the row numbers of the members from one stretch."""
        raise NotImplementedError

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Return the row numbers of some consecutive members."""
        return np.concatenate(
            [self._in_stretch(one)[low:high] for one, low, high in overlaps(self.offsets, start, stop)]
        )

    def only(self, start: int, stop: int) -> "Members":
        """Return an object that knows at least these members, and is small enough to send with a task."""
        return self


class SeededFold(Members):
    """The training rows or the test rows of one fold of a split. A task works them out from the seed."""

    def __init__(self, split: Split, number: int, training: bool) -> None:
        self._fold, sizes = (split, number, training), []
        for length in split.stretches():
            held_out = len(range(number, length, split.n_folds))
            sizes.append(length - held_out if training else held_out)
        self.offsets = offsets_of(sizes)

    def _in_stretch(self, stretch: int) -> np.ndarray:
        return _seeded_rows(*self._fold, stretch)


@lru_cache(maxsize=2)
def _seeded_rows(split: Split, number: int, training: bool, stretch: int) -> np.ndarray:
    held_out = split.folds_in(stretch) == number
    return np.flatnonzero(held_out != training) + stretch * _SHUFFLED_ROWS


class MarkedFold(Members):
    """The training rows or the test rows of one fold, from the fold of each row. They are held as a bit for each.

    A mask of the members is such a list of folds, in which the fold True is the wanted one.
    """

    def __init__(self, folds: np.ndarray, number: int, training: bool) -> None:
        starts = range(0, len(folds), _MARKED_ROWS)
        marks = (np.packbits((folds[start : start + _MARKED_ROWS] == number) != training) for start in starts)
        self._marks = dict(enumerate(marks))
        self.offsets = offsets_of([int(np.bitwise_count(bits).sum()) for bits in self._marks.values()])
        self._first = 0

    def _in_stretch(self, stretch: int) -> np.ndarray:
        stretch += self._first
        return np.flatnonzero(np.unpackbits(self._marks[stretch])) + stretch * _MARKED_ROWS

    def only(self, start: int, stop: int) -> Members:
        needed = [stretch for stretch, _, _ in overlaps(self.offsets, start, stop)]
        some = copy.copy(self)
        some._first, some.offsets = self._first + needed[0], self.offsets[needed[0] : needed[-1] + 2]
        some._marks = {self._first + stretch: self._marks[self._first + stretch] for stretch in needed}
        return some


class FoldReader(View):
    """The rows that are members, or the members in `span`. The inner reader starts at the data's row `first_inner`."""

    def __init__(self, inner: Reader, members: Members, span: range | None = None, first_inner: int = 0) -> None:
        self._span = range(int(members.offsets[-1])) if span is None else span
        super().__init__(inner, (len(self._span), *inner.shape[1:]))
        self._members, self._first_inner, self.names, self.chunk_rows = members, first_inner, inner.names, 1

    def _inner_rows(self, start: int, stop: int) -> np.ndarray:
        span = self._span[start:stop]
        return self._members.rows(span.start, span.stop) - self._first_inner

    @property
    def offsets(self) -> np.ndarray:
        """Where each member's instances start. It is present only if the rows are bags."""
        return offsets_of(np.diff(cast(BagReader, self.inner).offsets)[self._inner_rows(0, self.shape[0])])

    def read(self, start: int, stop: int) -> Block:
        return self.inner.read_rows(self._inner_rows(start, stop))

    def slice(self, start: int, stop: int) -> Reader:
        """Consecutive slices take all inner rows between them, as the planner needs for a Dask array."""
        low = int(self._inner_rows(start, start + 1)[0]) if start else 0
        high = int(self._inner_rows(stop, stop + 1)[0]) if stop < self.shape[0] else self.inner.shape[0]
        span = self._span[start:stop]
        members = self._members.only(span.start, span.stop)
        return FoldReader(self.inner.slice(low, high), members, span, self._first_inner + low)

    def over(self, source: Reader) -> Reader:
        return FoldReader(self.inner.over(source), self._members, self._span, self._first_inner)
