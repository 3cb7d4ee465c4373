"""Keep the copies of a row in one fold, so that no model is tested on a row that it has learned.

Rows are copies if they have the same features, and all rows with those features have the same labels. Where the labels
differ, the features repeat by nature, as categories do, and new rows will repeat them too.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.readers import Reader
from streamhash.errors import warn
from streamhash.evaluation.folds import Split
from streamhash.runtime.budget import batches, current_budget

logger = logging.getLogger(__name__)

SORTING_BYTES = 80  # that a row takes while equal fingerprints are being found


class _Copies(NamedTuple):
    """Some sets of equal rows: the rows' numbers, the set that each is in, and the size of each set."""

    rows: np.ndarray
    sets: np.ndarray
    sizes: np.ndarray

    def where(self, wanted: np.ndarray) -> "_Copies":
        """Keep the sets that a mask marks."""
        kept = wanted[self.sets]
        return _Copies(self.rows[kept], (np.cumsum(wanted) - 1)[self.sets[kept]], self.sizes[wanted])


def folds_with_copies_together(prints: Reader, split: Split) -> np.ndarray | None:
    """Return the fold of each row, or None if the split can stay as it is.

    `prints` has a row for each of the data's, with the fingerprints of its features and of its labels. All rows that
    have copies leave their folds, and whole sets of them then fill the gaps, so the folds keep about their sizes.
    """
    fold_size, largest = split.n_rows // split.n_folds, 0
    folds, gaps = None, np.zeros(split.n_folds, np.int64)
    for copies in _find_copies(prints, split.seed):
        largest = max(largest, copies.sizes.max(initial=0))
        leaving = copies.where(copies.sizes < fold_size).rows
        if len(leaving):
            folds = _all_folds(split) if folds is None else folds
            gaps += np.bincount(folds[leaving], minlength=split.n_folds)
    if largest >= fold_size:
        warn(
            f"One row occurs {largest:,} times, which would fill a fold. Its copies stay in several folds, so the "
            "model is tested on a row that it has learned. If new rows will not repeat it, drop the copies."
        )
    if folds is None:
        return None
    dealt = 0
    for copies in _find_copies(prints, split.seed):
        rows, sets, sizes = copies.where(copies.sizes < fold_size)
        middles = dealt + np.cumsum(sizes) - sizes / 2
        folds[rows] = np.searchsorted(np.cumsum(gaps), middles, "right")[sets]
        dealt += len(rows)
    logger.info("%d rows have copies, and are held out together with them", dealt)
    return folds


def _all_folds(split: Split) -> np.ndarray:
    current_budget().require({"the fold of each row": split.n_rows * 1.25}, "Drop the copies of rows")
    return np.concatenate([split.folds_in(stretch) for stretch in range(len(split.stretches()))])


def _find_copies(prints: Reader, seed: int) -> Iterator[_Copies]:
    """Yield all sets of copies, in an order that follows from the seed. Each round takes what fits the budget."""
    n_rows, budget = prints.shape[0], current_budget()
    n_rounds = ceil_div(n_rows * SORTING_BYTES, max(budget.work, budget.batch))
    shuffler = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    for this_round in range(n_rounds):
        found = []
        for batch in batches(n_rows, 2):
            features, labels = prints.read(batch.start, batch.stop).T
            features = features * shuffler
            rows = np.flatnonzero((features >> 32) * n_rounds >> 32 == this_round)  # equal ranges, in rising order
            found.append((rows + batch.start, features[rows], labels[rows]))
        rows, features, labels = map(np.concatenate, zip(*found, strict=True))
        _, firsts, sets, sizes = np.unique(features, return_index=True, return_inverse=True, return_counts=True)
        are_copies = sizes > 1
        are_copies[sets[labels != labels[firsts][sets]]] = False
        yield _Copies(rows, sets, sizes).where(are_copies)
