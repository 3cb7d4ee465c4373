"""Find the rows of a sample that are copies of others, with the same features and the same labels.

A held-out row whose copy stays behind is predicted too well. But rows also repeat by themselves where the features
are a few categories. Queries then meet their equals too, so those rows do not count as copies.
"""

import logging

import numpy as np

from streamhash.arrays.blocks import fingerprints
from streamhash.arrays.readers import Reader
from streamhash.runtime.blocks import read_batches
from streamhash.runtime.budget import batches

logger = logging.getLogger(__name__)

# Any of these marks the features as categories. They lean that way, since a category that is held out whole cannot be
# predicted at all, which misleads more than a copy does.
MAX_COPIES = 25  # the mean number of rows with the same features
_MAX_MIXED_SHARE = 0.1  # of the distinct features, those that come with several labels
MAX_CHANCE = 0.01  # that a row whose columns are drawn independently equals one of the sample
_PAIRS = 2000  # on which that chance is estimated


def row_hashes(rows: Reader) -> np.ndarray:
    return np.concatenate([fingerprints(batch) for batch in read_batches(rows)])


def find_originals(features: Reader, labels: Reader) -> np.ndarray:
    """Return for each row the number of the first row that it is a copy of, or else its own."""
    own = np.arange(labels.shape[0])
    first_label = np.concatenate([batch[:, 0].copy() for batch in read_batches(labels)])
    if len(np.unique(first_label)) == len(own):  # as is usual, and quick to see
        return own
    originals = originals_of(np.column_stack([row_hashes(features), row_hashes(labels)]))
    if (originals != own).any() and len(own) * _chance_of_equal_rows(features) > MAX_CHANCE:
        logger.info("The columns have so few values that rows repeat by chance, so none counts as a copy")
        return own
    return originals


def originals_of(hashes: np.ndarray) -> np.ndarray:
    """Do the same from a hash of each row's features and one of its labels."""
    n = len(hashes)
    _, firsts, which = np.unique(hashes, axis=0, return_index=True, return_inverse=True)
    _, labellings = np.unique(hashes[firsts, 0], return_counts=True)
    if n > MAX_COPIES * len(labellings) or np.mean(labellings > 1) > _MAX_MIXED_SHARE:
        logger.info("The sample's %d rows fall into %d categories, so none counts as a copy", n, len(labellings))
        return np.arange(n)
    logger.info("Of the sample's %d rows, %d are copies", n, n - len(firsts))
    return firsts[which.reshape(-1)]


def are_categories(features: Reader, hashes: np.ndarray) -> bool:
    """Say whether rows with these fingerprints repeat by their nature. If not, equal rows describe the same item."""
    n, n_distinct = len(hashes), len(np.unique(hashes))
    return n_distinct < n and (n > MAX_COPIES * n_distinct or n * _chance_of_equal_rows(features) > MAX_CHANCE)


def _chance_of_equal_rows(features: Reader) -> float:
    """Return the chance that two rows are equal, if their columns were independent."""
    first, second = np.random.default_rng(0).integers(features.shape[0], size=(2, _PAIRS))
    differing = np.zeros(features.shape[1])
    for batch in batches(_PAIRS, 2 * int(features.values_per_row)):
        differing += (features.read_rows(first[batch]) != features.read_rows(second[batch])).sum(axis=0)
    return float(np.prod(1 - differing / _PAIRS))


def distinct_rows(originals: np.ndarray) -> np.ndarray:
    """Return the numbers of the rows that are no copies."""
    return np.flatnonzero(originals == np.arange(len(originals)))


def count_distinct(originals: np.ndarray, n: int) -> float:
    """Estimate how many of all `n` rows are distinct, as if each had equally many copies."""
    size, found = len(originals), len(distinct_rows(originals))
    if found == size:
        return n
    if size == n:
        return found
    from scipy.optimize import brentq

    def surplus(distinct: float) -> float:
        return distinct * (1 - (1 - size / n) ** (n / distinct)) - found

    return float(brentq(surplus, found, n))
