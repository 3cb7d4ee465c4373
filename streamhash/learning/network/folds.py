"""Divide shuffled rows into folds, so that held-out rows are as new to a network as a query will be."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import is_sparse, stack
from streamhash.arrays.labels import trust_in
from streamhash.kernels.digests import mixed_words
from streamhash.learning.copies import are_categories
from streamhash.learning.network.inputs import Inputs, Preparing
from streamhash.learning.network.shuffle import Page, Shelf, cut_into_pages
from streamhash.runtime.budget import current_budget

_MIN_FOLDS = 5
_MIN_DAY_FOLDS, _DAYS_PER_FOLD = 10, 30  # a fold of whole days needs enough of them to judge by
_HELD_OUT_ROWS = 5000  # enough to judge by, so a fold of large data is no larger
_HELD_OUT_VALUES, _MIN_HELD_OUT_ROWS = 1 << 18, 256  # with many labels, the scores of a fold bound its rows
_HELD_OUT_FOR_VECTORS = 1000  # which are never learned, and take long to predict
_EXTREME_SQUARE = 16  # the mean square of a row's scaled values, which is about 1 in a usual row
_MIN_ROWS = 20  # with fewer distinct rows, none can be spared


class HeldOut(NamedTuple):
    """The rows that a network is judged on, with their labels and weights as one array each."""

    pages: Shelf
    labels: np.ndarray
    weights: np.ndarray


class Folds:
    """A division of shuffled rows into folds.

    Rows with the same features share a fold, unless those are a few categories. Where rows have a date, so do all
    rows of a day. The `pages` have all rows, and `first` those of the first few.
    """

    def __init__(self, pages: Shelf, first: Page, inputs: Preparing, seed: int) -> None:
        self.pages, self._inputs, self._salt = pages, inputs, np.uint64(2 * seed + 1)
        self._max_rows = int(np.clip(_HELD_OUT_VALUES / first.labels.shape[1], _MIN_HELD_OUT_ROWS, _HELD_OUT_ROWS))
        if is_sparse(first.labels):
            self._max_rows = _HELD_OUT_FOR_VECTORS
        # The number of folds. A fold with a higher number has no rows, so its network learns from all.
        self.n_folds = max(_MIN_FOLDS * (1 + is_sparse(first.labels)), pages.n_rows // self._max_rows)
        self._by_features = not are_categories(first.readers()[0], first.prints)
        # Whether there are rows to spare. If not, one network learns from all rows and is judged on them too.
        self.holds_out = (len(np.unique(first.prints)) if self._by_features else first.size) >= _MIN_ROWS
        days = self._days(first)
        self.by_days = days is not None  # whether whole days are held out
        if days is not None:
            self.n_folds = min(self.n_folds, max(_MIN_DAY_FOLDS, len(np.unique(days)) // _DAYS_PER_FOLD))
        self._held_out: dict[int, HeldOut] = {}
        self._sizes: dict[int, int] = {}

    def _days(self, page: Page) -> np.ndarray | None:
        return self._inputs.days(page.features) if isinstance(self._inputs, Inputs) else None

    def _is_in(self, page: Page, fold: int) -> np.ndarray:
        if not self.holds_out:
            return np.full(page.size, fold == 0)
        lots = (page.prints * self._salt) >> np.uint64(32) if self._by_features else page.positions
        if (days := self._days(page)) is not None:
            lots = np.where(np.isnan(days), lots, (mixed_words(days.view(np.uint64)) * self._salt) >> np.uint64(32))
        return lots % self.n_folds == fold

    def trusting(self, strength: float) -> "Folds":
        """Return the same folds, in which a row with few votes counts for less. See `trust_in`."""
        folds = copy.copy(self)
        pages = (page._replace(weights=page.weights * trust_in(page.totals, strength)) for page in self.pages)
        folds.pages, folds._held_out = Shelf(blocks=pages, room=current_budget().part), {}
        return folds

    def mean_of(self, values: Callable[[Page], np.ndarray]) -> float:
        """Return the mean over all rows of something that is worked out for each row of a page."""
        return sum(values(page).sum() for page in self.pages) / self.pages.n_rows

    def training_rows(self, page: Page, fold: int) -> np.ndarray:
        """Return the numbers of a page's rows that a fold's network learns from."""
        return np.flatnonzero(~self._is_in(page, fold)) if self.holds_out else np.arange(page.size)

    def n_training(self, fold: int) -> int:
        """Return how many rows a fold's network learns from."""
        self.held_out(fold)  # this also counts the fold's rows
        return self.pages.n_rows - self._sizes[fold] if self.holds_out else self.pages.n_rows

    def held_out(self, fold: int) -> HeldOut:
        """Return the rows of a fold, or the first of them if copies have made it very large."""
        if fold not in self._held_out:
            first = self.pages[0]
            pages = Shelf(blocks=cut_into_pages(self._portions(fold), first.size), room=current_budget().batch)
            labels = stack([first.labels[:0], *(page.labels for page in pages)]).astype(np.float64)
            weights = np.concatenate([first.weights[:0], *(page.weights for page in pages)])
            self._held_out[fold] = HeldOut(pages, labels, weights)
        return self._held_out[fold]

    def _portions(self, fold: int) -> Iterator[Page]:
        """Yield a fold's rows up to a limit, and count them all. An extreme row's loss would decide every choice."""
        size = 0
        for page in self.pages:
            rows = np.flatnonzero(self._is_in(page, fold))
            if size < 2 * self._max_rows:
                some = page.take(rows)
                dense = self._inputs.prepare(some.features).dense
                yield some.take(np.flatnonzero(np.square(dense).sum(axis=1) <= _EXTREME_SQUARE * dense.shape[1]))
            size += len(rows)
        self._sizes[fold] = size
