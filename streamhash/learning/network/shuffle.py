"""Shuffle rows through scratch disk in one pass over the input, and divide them into folds.

Each row's position in the shuffled order follows from its number and the seed, and the rows with the first
positions are the sample. They are written as runs that are sorted by position, and the runs are then merged into
pages. The pages have a fixed size, so that the budget decides only where they lie. Folds keep held-out rows as new to
a network as a query will be.
"""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays import blocks
from streamhash.arrays.blocks import BagBlock, Block, as_dense, canonical, fingerprints, is_sparse, stack
from streamhash.arrays.labels import trust_in
from streamhash.arrays.offsets import ceil_div, offsets_of, rows_in
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.kernels import chance  # a closure that named the kernel itself would take a copy to the workers
from streamhash.kernels.digests import mixed_words
from streamhash.learning.copies import are_categories
from streamhash.learning.network.inputs import MANY_LABELS, Inputs, Prepare, TrainingRows
from streamhash.learning.sampling import instances_of
from streamhash.runtime.budget import current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.scratch import ScratchBlocks
from streamhash.schema import Features

logger = logging.getLogger(__name__)

_MAX_SLOTS = 1 << 22  # sparse columns beyond this many wrap around, and share the weights of earlier ones
_PAGE_VALUES, _MIN_PAGE_ROWS, _MAX_PAGE_ROWS = 1 << 19, 64, 1024
_MAX_PAGE_VALUES = 1 << 23  # very wide rows and large bags get fewer rows in a page than those
_FIRST_VALUES, _MAX_FIRST_PAGES, _MIN_FIRST_ROWS = 1 << 21, 8, 32
_MIN_RUN_BYTES = 4 << 20  # the merge reads from every run for each run's worth of rows, so runs must not be tiny

_MIN_FOLDS = 5
_MIN_DAY_FOLDS, _DAYS_PER_FOLD = 10, 30  # a fold of whole days needs enough of them to judge by
_HELD_OUT_ROWS = 5000  # enough to judge by, so a fold of large data is no larger
_HELD_OUT_VALUES, _MIN_HELD_OUT_ROWS = 1 << 18, 256  # with many labels, the scores of a fold bound its rows
_HELD_OUT_FOR_VECTORS = 1000  # which are never learned, and take long to predict
_EXTREME_SQUARE = 16  # the mean square of a row's scaled values, which is about 1 in a usual row
_MIN_ROWS = 20  # with fewer distinct rows, none can be spared

_MAX_OUTPUTS = 512  # more classes or tags get vectors, and no longer an output each
_MAX_INSTANCES = 4096  # of a bag that the networks learn from. Predictions use all.
_WORDS_PER_NUMBER = 10  # a row with more values than this for each numeric one counts as a text


class Page(NamedTuple):
    """Some rows, with what learning needs to know of each."""

    # As they were given. The labels are float32, and sparse if they are to get vectors.
    features: Block
    labels: Block
    weights: np.ndarray
    totals: np.ndarray  # the number of votes behind each row's labels, or 0 if those are no counts
    numbers: np.ndarray  # the number of each row in the input
    positions: np.ndarray  # where each row lies in the shuffled order
    prints: np.ndarray  # a fingerprint of each row's features

    @property
    def size(self) -> int:
        return len(self.weights)

    def take(self, rows: np.ndarray | slice) -> "Page":
        return Page(*(array[rows] for array in self))

    def readers(self) -> tuple[Reader, Reader]:
        """Return readers of the features and the labels. Bags are summed, and sparse rows lose their empty columns."""
        features = self.features.sums() if isinstance(self.features, BagBlock) else self.features
        if is_sparse(features):
            features = blocks.sparse_columns(features, np.union1d(features.indices, [0]))
            features.data = np.nan_to_num(features.data)
        else:
            features = np.nan_to_num(features)
        return ArrayReader(features), ArrayReader(self.labels.astype(np.float64))


def join_pages(pages: Sequence[Page]) -> Page:
    return Page(*map(stack, zip(*pages, strict=True)))


def cut_into_pages(pages: Iterable[Page], page_rows: int) -> Iterator[Page]:
    """Cut rows that come in any portions into pages of `page_rows`. Only the last page can have fewer."""
    waiting: list[Page] = []
    for page in pages:
        start = 0
        while start < page.size:
            missing = page_rows - sum(part.size for part in waiting)
            waiting.append(page.take(np.arange(start, min(start + missing, page.size))))
            start += missing
            if waiting[-1].size == missing:
                yield join_pages(waiting)
                waiting = []
    if waiting:
        yield join_pages(waiting)


class Shelf(ScratchBlocks):
    """A list of pages, which counts their rows."""

    n_rows = 0

    def append(self, page: Page) -> None:
        self.n_rows += page.size
        super().append(page)

    def __reduce__(self) -> tuple[Any, ...]:
        """Take the pages along, as another machine cannot reach their scratch file."""
        return Shelf, (None, list(self), np.inf)


class Shuffled(NamedTuple):
    """The sample in its shuffled order, less the rows of weight 0."""

    pages: Shelf  # the rows
    first: Page  # those of the first few pages, which scales and directions are worked out from
    means: tuple[np.ndarray, float]  # the weighted mean of the labels, and the mean weight
    n_instances: int  # the number of rows, or for bags of their instances
    # For sparse rows, and any with many labels, how many entries each column has. Its length is a power of two.
    column_counts: np.ndarray | None
    values_per_row: float  # the mean number of features that a row stores
    has_one_label: bool  # whether the labels of every row of the input sum to 1
    has_some_label: bool  # whether every row of the input has a label

    def training_rows(self, features: Features) -> TrainingRows:
        """Return what the inputs of a network are worked out from."""
        all_rows = (instances_of(page.features) for page in self.pages)
        first, n_labels = instances_of(self.first.features), self.first.labels.shape[1]
        return TrainingRows(features, first, all_rows, self.n_instances, self.column_counts, n_labels)

    def are_words(self, inputs: Inputs) -> bool:
        """Say whether nearly all of a row's values are sparse ones, as those of a text are."""
        return self.values_per_row > _WORDS_PER_NUMBER * (len(inputs.numeric) * self.n_instances / self.pages.n_rows)

    def slot_shares(self, inputs: Inputs) -> np.ndarray:
        """Return for each slot the mean number of entries that a row has in its column."""
        shares, columns = np.zeros(inputs.n_slots), np.flatnonzero(inputs.slot_of >= 0)
        if self.column_counts is not None:
            shares[inputs.slot_of[columns]] = self.column_counts[columns] / self.pages.n_rows
        return shares


def shuffle(rows: Rows, size: int, seed: int, allows_gaps: bool = False) -> Shuffled:
    """Check every row of the columns "features", "labels", "weights" and "totals", and shuffle `size` of them."""
    budget = current_budget()
    run_bytes = max(_MIN_RUN_BYTES, budget.segment // 2)  # a merge holds four copies of as much
    runs, waiting_bytes = Shelf(room=budget.part), 0
    waiting: list[Page] = []
    counts, n_values, n_instances, least_sum, greatest_sum = None, 0, 0, np.inf, 0.0
    n_rows = rows.n

    def pick(features: Block, labels: Block, weights: np.ndarray, totals: np.ndarray, first_row: int) -> tuple:
        """Return a block's share of the sample, and the least and the greatest sum of labels among all its rows."""
        blocks.require_finite(features, allows_gaps=allows_gaps)
        positions = chance.shuffled_positions(first_row, first_row + len(weights), n_rows, seed)
        own, sums = np.flatnonzero((positions < size) & (weights > 0)), labels.sum(axis=1)
        features, labels = _tidied(features[own]), labels[own].astype(np.float32)
        given = features, labels if labels.shape[1] > _MAX_OUTPUTS else as_dense(labels), weights[own], totals[own]
        return Page(*given, first_row + own, positions[own], fingerprints(features)), sums.min(), sums.max()

    for page, least, most in rows.stream(pick, list(rows.columns), numbered=True, result_bytes=rows.block_bytes / 2):
        instances = instances_of(page.features)
        least_sum, greatest_sum = min(least_sum, least), max(greatest_sum, most)
        if is_sparse(instances) or page.labels.shape[1] > MANY_LABELS:
            if counts is None:
                counts = np.zeros(min(_MAX_SLOTS, 1 << (instances.shape[1] - 1).bit_length()), np.int64)
            columns = instances.nonzero()[1] if isinstance(instances, np.ndarray) else instances.indices
            np.add.at(counts, columns & (len(counts) - 1), 1)
        n_values, n_instances = n_values + instances.size, n_instances + instances.shape[0]
        if waiting_bytes >= run_bytes:
            runs.append(_sorted(waiting))
            waiting_bytes = 0
        waiting.append(page)
        waiting_bytes += blocks.size_of(page)
    runs.append(_sorted(waiting))
    if not runs.n_rows:
        raise ValueError("sample_weight is zero for every row that the network would learn from.")

    values_per_row = n_values / runs.n_rows
    width = values_per_row + (1 if is_sparse(page.labels) else page.labels.shape[1])
    page_rows = int(np.clip(_PAGE_VALUES / width, _MIN_PAGE_ROWS, _MAX_PAGE_ROWS))
    page_rows = max(1, min(page_rows, int(_MAX_PAGE_VALUES / width)))
    logger.info("Shuffling %d rows from %d runs into pages of %d", runs.n_rows, len(runs), page_rows)
    pages = Shelf(blocks=cut_into_pages(_merge_runs(runs, size), page_rows), room=budget.part)
    n_first = int(np.clip(_FIRST_VALUES / (page_rows * width), 1, _MAX_FIRST_PAGES))
    first = join_pages(list(islice(pages, max(n_first, ceil_div(_MIN_FIRST_ROWS, page_rows)))))
    has_one_label, has_some = bool(np.allclose([least_sum, greatest_sum], 1)), bool(least_sum > 0)
    return Shuffled(pages, first, means_of(pages), n_instances, counts, values_per_row, has_one_label, has_some)


@np.errstate(over="ignore")
def means_of(pages: Shelf) -> tuple[np.ndarray, float]:
    """Return the weighted mean of the labels, and the mean weight."""
    label_sums, total = np.zeros(pages[0].labels.shape[1]), 0.0
    for page in pages:
        if is_sparse(page.labels):
            np.add.at(label_sums, page.labels.indices, page.weights.repeat(np.diff(page.labels.indptr)))
        else:
            label_sums += np.einsum("i,ij->j", page.weights, page.labels)
        total += page.weights.sum()
    if not np.isfinite(total):
        raise ValueError("The sum of sample_weight is not finite, and so the loss would not be. Use smaller weights.")
    return label_sums / total, total / pages.n_rows


def _tidied(block: Block) -> Block:
    """Bring rows into the one form that is learned from. A bag loses the order of its instances, and any surplus."""
    if not isinstance(block, BagBlock):
        return canonical(block)
    instances, sizes = canonical(block.instances), np.diff(block.offsets)
    order = np.lexsort((fingerprints(instances), np.repeat(np.arange(len(sizes)), sizes)))
    kept = np.minimum(sizes, _MAX_INSTANCES)
    return BagBlock(instances[order[rows_in(block.offsets[:-1], kept)]], offsets_of(kept))


def _sorted(pages: list[Page]) -> Page:
    """Join pages in the order of their positions. The list is emptied, so that its rows are freed."""
    page = join_pages(pages)
    pages.clear()
    return page.take(np.argsort(page.positions))


def _merge_runs(runs: Shelf, size: int) -> Iterator[Page]:
    """Yield all rows in the order of their positions, about as many at a time as a run has."""
    if len(runs) == 1:
        yield runs[0]
        return
    for number in range(len(runs)):
        edges = size * number // len(runs), size * (number + 1) // len(runs)
        yield _sorted([run.take(np.arange(*np.searchsorted(run.positions, edges))) for run in runs])


class HeldOut(NamedTuple):
    """The rows that a network is judged on, with their labels and weights as one array each."""

    pages: Shelf
    labels: np.ndarray
    weights: np.ndarray
    n_training: int  # how many rows the network learns from


class Folds:
    """A division of shuffled rows into folds.

    Rows with the same features share a fold, unless those are a few categories. Where `days_of` finds a date in
    them, so do all rows of a day. The `pages` have all rows, and `first` those of the first few.
    """

    def __init__(self, pages: Shelf, first: Page, prepare: Prepare, seed: int, days_of: Callable | None = None) -> None:
        self.pages, self.prepare, self._days_of, self._salt = pages, prepare, days_of, np.uint64(2 * seed + 1)
        self._max_rows = int(np.clip(_HELD_OUT_VALUES / first.labels.shape[1], _MIN_HELD_OUT_ROWS, _HELD_OUT_ROWS))
        if is_sparse(first.labels):
            self._max_rows = _HELD_OUT_FOR_VECTORS
        # The number of folds. A fold with a higher number has no rows, so its network learns from all.
        self.n_folds = max(_MIN_FOLDS * (1 + is_sparse(first.labels)), pages.n_rows // self._max_rows)
        self._by_features = not are_categories(first.readers()[0], first.prints)
        # Whether there are rows to spare. If not, one network learns from all rows and is judged on them too.
        self.holds_out = (len(np.unique(first.prints)) if self._by_features else first.size) >= _MIN_ROWS
        days = days_of(first.features) if days_of else None
        self.by_days = days is not None  # whether whole days are held out
        if days is not None:
            self.n_folds = min(self.n_folds, max(_MIN_DAY_FOLDS, len(np.unique(days)) // _DAYS_PER_FOLD))
        self._held_out: dict[int, HeldOut] = {}

    def _is_in(self, page: Page, fold: int) -> np.ndarray:
        if not self.holds_out:
            return np.full(page.size, fold == 0)
        lots = (page.prints * self._salt) >> np.uint64(32) if self._by_features else page.positions
        if self._days_of and (days := self._days_of(page.features)) is not None:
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

    def held_out(self, fold: int) -> HeldOut:
        """Return the rows of a fold, or the first of them if copies have made it very large."""
        size = 0

        def portions() -> Iterator[Page]:
            """Yield the rows up to a limit, and count them all."""
            nonlocal size
            for page in self.pages:
                rows = np.flatnonzero(self._is_in(page, fold))
                if size < 2 * self._max_rows and len(rows):
                    yield page.take(rows)
                size += len(rows)

        def usual(page: Page) -> Page:
            """An extreme row's loss would decide every choice."""
            dense = self.prepare(page.features).dense
            return page.take(np.flatnonzero(np.square(dense).sum(axis=1) <= _EXTREME_SQUARE * dense.shape[1]))

        if fold not in self._held_out:
            first = self.pages[0]
            kept = (some for page in cut_into_pages(portions(), first.size) if (some := usual(page)).size)
            pages = Shelf(blocks=kept, room=current_budget().batch)
            labels = stack([first.labels[:0], *(page.labels for page in pages)]).astype(np.float64)
            weights = np.concatenate([first.weights[:0], *(page.weights for page in pages)])
            self._held_out[fold] = HeldOut(pages, labels, weights, self.pages.n_rows - (size if self.holds_out else 0))
        return self._held_out[fold]
