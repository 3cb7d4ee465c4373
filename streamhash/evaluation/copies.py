"""Keep the copies of a row in one fold, so that no model is tested on a row that it has learned.

Rows are copies if they have the same features, and all rows with those features have the same labels. Where the labels
differ, the features repeat by nature, as categories do, and new rows will repeat them too.
"""

import logging
from collections.abc import Iterator

import numpy as np

from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.readers import Reader
from streamhash.errors import warn
from streamhash.evaluation.folds import Split
from streamhash.runtime.budget import batches, current_budget

logger = logging.getLogger(__name__)

SORTING_BYTES = 80  # that a row takes while equal fingerprints are being found


def folds_with_copies_together(prints: Reader, split: Split) -> np.ndarray | None:
    """Return the fold of each row, where a copy takes that of its original, or None if the split can stay as it is.

    `prints` has a row for each of the data's, with the fingerprints of its features and of its labels.
    """
    folds, n_copies = None, 0
    for copies, originals in _copies(prints):
        if folds is None:
            current_budget().require({"the fold of each row": split.n_rows * 1.25}, "Drop the copies of rows")
            folds = np.concatenate([split.folds_in(stretch) for stretch in range(len(split.stretches()))])
        folds[copies] = folds[originals]
        n_copies += len(copies)
    if folds is None:
        return None
    used = np.unique(np.concatenate([np.unique(folds[batch]) for batch in batches(len(folds), 1)]))
    if len(used) < split.n_folds:
        warn(
            f"Only {split.n_rows - n_copies:,} of the {split.n_rows:,} rows are distinct, too few to keep copies in "
            f"one of {split.n_folds} folds. The model is tested on rows that it has learned, which flatters it."
        )
        return None
    logger.info("%d rows are copies of earlier ones, and are held out together with those", n_copies)
    return folds


def _copies(prints: Reader) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the numbers of some copies and of their first occurrences. A round takes the rows that fit the budget."""
    n_rows = prints.shape[0]
    n_rounds = ceil_div(n_rows * SORTING_BYTES, max(current_budget().work, current_budget().batch))
    for this_round in range(n_rounds):
        found = []
        for batch in batches(n_rows, 2):
            block = prints.read(batch.start, batch.stop)
            rows = np.flatnonzero(block[:, 0] % n_rounds == this_round)
            found.append((rows + batch.start, *block[rows].T))
        rows, features, labels = map(np.concatenate, zip(*found, strict=True))
        _, firsts, groups = np.unique(features, return_index=True, return_inverse=True)
        mixed = np.zeros(len(firsts), bool)
        mixed[groups[labels != labels[firsts][groups]]] = True
        is_copy = (firsts[groups] != np.arange(len(rows))) & ~mixed[groups]
        if is_copy.any():
            yield rows[is_copy], rows[firsts[groups[is_copy]]]
