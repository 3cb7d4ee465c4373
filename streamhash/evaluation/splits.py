"""Divide rows into folds, at random or as the user gives them, and read each side of a fold.

Random folds keep together the rows that are one example. In any other fold, a test row that is one example with a
training row is left out.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from streamhash.arrays.bags import BagReader
from streamhash.arrays.blocks import ArrayLike, Block
from streamhash.arrays.inputs import as_reader
from streamhash.arrays.labels import dense_if_few
from streamhash.arrays.offsets import offsets_of, overlaps
from streamhash.arrays.readers import Reader, View
from streamhash.errors import whole_number
from streamhash.evaluation.overlap import EqualRows, Prints
from streamhash.runtime.blocks import Column
from streamhash.runtime.budget import current_budget
from streamhash.runtime.passes import Rows

logger = logging.getLogger(__name__)

_SHUFFLED_ROWS = 1 << 22  # each stretch of this many rows is shuffled on its own
_MARKED_ROWS = 1 << 16  # a task is sent the marks of this many rows at the least
_SPLITTER_BYTES = 64  # that scikit-learn's splitters take for each row, in row numbers, labels, groups and masks

Folds = Any  # a number, an object with scikit-learn's `split`, or pairs of training rows and test rows


class Split(NamedTuple):
    """A seeded division of rows into folds. Up to one stretch of rows, it is that of a shuffled `KFold`."""

    n_rows: int
    n_folds: int
    seed: int

    def stretches(self) -> list[int]:
        return [min(_SHUFFLED_ROWS, self.n_rows - start) for start in range(0, self.n_rows, _SHUFFLED_ROWS)]

    def folds_in(self, stretch: int) -> np.ndarray:
        """Return the fold that holds out each row of a stretch."""
        order = np.random.RandomState((self.seed + stretch) % 2**32).permutation(self.stretches()[stretch])
        folds = np.empty(len(order), np.min_scalar_type(self.n_folds))
        for number, rows in enumerate(np.array_split(order, self.n_folds)):
            folds[rows] = number
        return folds


class Members(NamedTuple):
    """Some of the rows, such as the training rows of a fold. They are known a stretch of rows at a time."""

    stretches: Sequence[Callable[[], np.ndarray]]  # each gives the row numbers of the members from one stretch
    offsets: np.ndarray  # where those start among all members

    @property
    def size(self) -> int:
        return int(self.offsets[-1])

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Return the row numbers of some consecutive members."""
        parts = overlaps(self.offsets, start, stop)
        return np.concatenate([self.stretches[one]()[low:high] for one, low, high in parts])

    def only(self, start: int, stop: int) -> "Members":
        """Return the stretches that have these members, which are small enough to send with a task."""
        needed = [stretch for stretch, _, _ in overlaps(self.offsets, start, stop)]
        return Members(self.stretches[needed[0] : needed[-1] + 1], self.offsets[needed[0] : needed[-1] + 2])


def seeded_fold(split: Split, number: int, training: bool) -> Members:
    """Return the training rows or the test rows of one fold of a split. A task works them out from the seed."""
    held_out = [len(range(number, length, split.n_folds)) for length in split.stretches()]
    stretches = [partial(_seeded_rows, split, number, training, stretch) for stretch in range(len(held_out))]
    return Members(stretches, offsets_of(np.subtract(split.stretches(), held_out) if training else held_out))


@lru_cache(maxsize=2)
def _seeded_rows(split: Split, number: int, training: bool, stretch: int) -> np.ndarray:
    held_out = split.folds_in(stretch) == number
    return np.flatnonzero(held_out != training) + stretch * _SHUFFLED_ROWS


def marked_fold(folds: np.ndarray, number: int = True, training: bool = False) -> Members:
    """Return one side of a fold, from the fold of each row. Its members are held as a bit for each row.

    A mask of the members is such a list of folds, in which the fold True is the wanted one.
    """
    starts = range(0, len(folds), _MARKED_ROWS)
    marks = {start: np.packbits((folds[start : start + _MARKED_ROWS] == number) != training) for start in starts}
    sizes = [int(np.bitwise_count(bits).sum()) for bits in marks.values()]
    return Members([partial(_marked_rows, start, bits) for start, bits in marks.items()], offsets_of(sizes))


def _marked_rows(start: int, bits: np.ndarray) -> np.ndarray:
    return start + np.flatnonzero(np.unpackbits(bits))


class FoldReader(View):
    """The rows that are members, or the members in `span`. The inner reader starts at the data's row `first_inner`."""

    def __init__(self, inner: Reader, members: Members, span: range | None = None, first_inner: int = 0) -> None:
        self._span = range(members.size) if span is None else span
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


class Division(NamedTuple):
    """The members of one fold's two sides, and how many test rows are left out because the model learns them."""

    train: Members
    test: Members
    n_learned: int = 0

    @classmethod
    def of(cls, prints: Prints, train: np.ndarray, test: np.ndarray) -> "Division":
        """Take a mask of each side."""
        learned = test & prints.learned(train)
        return cls(marked_fold(train), marked_fold(test & ~learned), int(learned.sum()))


def random_folds(prints: Prints, n_folds: int, seed: int) -> tuple[int, Iterator[Division]]:
    """Return the number of shuffled folds, and the folds. They are fewer if large examples leave some empty."""
    n_rows = prints.reader.shape[0]
    if n_rows < 2:
        raise ValueError(f"Cross-validation needs at least 2 rows, but there are {n_rows}.")
    split = Split(n_rows, whole_number("folds", n_folds, 2, n_rows), whole_number("random_state", seed, 0))
    of_copies = _keep_together(partial(prints.copies, split.seed, n_rows // split.n_folds - 1), split)
    of_ids = _keep_together(partial(prints.with_one_id, split.seed), split, of_copies)
    folds = of_copies if of_ids is None else of_ids
    numbers = list(range(split.n_folds)) if folds is None else np.sort(pd.unique(folds)).tolist()
    if len(numbers) < 2:
        raise ValueError("Nearly all rows have one id, so they cannot be divided into folds. Check the column of ids.")

    def division(number: int) -> Division:
        if folds is None:
            return Division(seeded_fold(split, number, True), seeded_fold(split, number, False))
        if of_copies is None or of_ids is None:
            return Division(marked_fold(folds, number, True), marked_fold(folds, number, False))
        return Division.of(prints, folds != number, folds == number)  # copies with several ids may have been parted

    return len(numbers), map(division, numbers)


def is_number(folds: Folds) -> bool:
    """Say whether the folds are neither a splitter nor a list, and so have to be a number."""
    return isinstance(folds, str) or not (hasattr(folds, "split") or isinstance(folds, Iterable))


def given_folds(
    folds: Folds, X: ArrayLike, labels: Reader, groups: ArrayLike, prints: Prints
) -> tuple[int, Iterator[Division]]:
    """Return the number of folds that a splitter, a list, or a number and groups stand for, and the folds.

    A splitter is given each row's top label as `y`. It is given X if that is not None, and else rows with no columns.
    """
    n_rows = labels.shape[0]
    current_budget().require({"the splitter's row numbers": n_rows * _SPLITTER_BYTES}, "Use random folds or a test set")
    of_labels = Column(labels, dense_if_few)
    if groups is not None:
        groups = _loaded_groups(groups, of_labels)
    if is_number(folds):
        n_folds, n_groups = whole_number("folds", folds, 2), len(pd.unique(groups))
        if n_folds > n_groups:
            raise ValueError(f"There are {n_groups} group(s), which is too few for {n_folds} folds.")
        folds = GroupKFold(n_folds)
    if hasattr(folds, "split"):
        arguments = np.empty((n_rows, 0)) if X is None else X, load_column(_top_label, labels=of_labels), groups
        n_folds, pairs = folds.get_n_splits(*arguments), folds.split(*arguments)
    elif groups is not None:
        raise ValueError("groups has no use beside a list of folds. Leave it out, or give a number or a splitter.")
    else:
        pairs = list(folds)
        n_folds = len(pairs)
    if not n_folds:
        raise ValueError("folds has no fold.")

    def division(number: int, pair: ArrayLike) -> Division:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"Fold {number} must be a pair of training rows and test rows, but is {pair!r:.80}.")
        train = _mask(pair[0], f"The training rows of fold {number}", n_rows)
        return Division.of(prints, train, _mask(pair[1], f"The test rows of fold {number}", n_rows))

    return n_folds, (division(number, pair) for number, pair in enumerate(pairs))


def _mask(rows: ArrayLike, name: str, n_rows: int) -> np.ndarray:
    rows, mask = np.asarray(rows), np.zeros(n_rows, bool)
    if rows.dtype == bool and rows.shape == mask.shape:
        rows = np.flatnonzero(rows)
    if not rows.size:
        raise ValueError(f"{name} are none, but each side needs at least 1.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n_rows:
        raise ValueError(f"{name} must be numbers from 0 to {n_rows - 1}, or a mask of all rows.")
    mask[rows] = True
    if np.count_nonzero(mask) < len(rows):
        raise ValueError(f"{name} have a row more than once. To make a row count for more, use sample_weight.")
    return mask


def _loaded_groups(groups: ArrayLike, labels: Column) -> np.ndarray:
    reader = as_reader(groups, "groups")
    if len(reader.shape) != 1:
        raise ValueError(f"groups must be a 1-D array, but has shape {reader.shape}.")
    values = load_column(np.array, labels=labels, groups=Column(reader, np.asarray))
    if (missing := pd.isna(values)).any():
        raise ValueError(f"groups row {missing.argmax()} is missing. Give every row a group.")
    return values


def load_column(convert: Callable[[Block], np.ndarray], **columns: Column) -> np.ndarray:
    """Convert the last column a block at a time, and join the results. Any others must have as many rows."""
    with Rows(columns) as rows:
        return np.concatenate(list(rows.stream(convert, list(columns)[-1:])))


def _top_label(labels: Block) -> np.ndarray:
    return labels.argmax(axis=1) if labels.shape[1] > 1 else (labels[:, 0] > 0).astype(np.intp)


def _keep_together(
    find: Callable[[], Iterator[EqualRows]], split: Split, folds: np.ndarray | None = None
) -> np.ndarray | None:
    """Return the fold of each row, or None if no set of equal rows is found. Any `folds` so far are changed in place.

    All rows of the sets leave their folds, and whole sets then fill the gaps, so the folds keep about their sizes.
    """
    gaps, dealt = np.zeros(split.n_folds, np.int64), 0
    for rows, _, _ in find():
        if len(rows):
            if folds is None:
                current_budget().require({"the fold of each row": split.n_rows * 1.25}, "Use a test set")
                folds = np.concatenate([split.folds_in(stretch) for stretch in range(len(split.stretches()))])
            gaps += np.bincount(folds[rows], minlength=split.n_folds)
    if folds is None or not gaps.any():
        return None
    for rows, sets, sizes in find():
        middles = dealt + np.cumsum(sizes) - sizes / 2
        folds[rows] = np.searchsorted(np.cumsum(gaps), middles, "right")[sets]
        dealt += len(rows)
    logger.info("%d rows are one example with others, and are held out together with them", dealt)
    return folds
