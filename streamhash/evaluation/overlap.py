"""Find the rows that are one example, and so the test rows that a model has learned.

Rows are one example if they have one id, or if they are copies. Rows are copies if they have the same features, and all
rows with those features have the same labels. But features can repeat by nature, as categories do, and new rows will
then repeat them too. So rows are no copies if they are many, or if the columns have so few values that rows agree by
chance.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from streamhash.arrays.bags import join_readers
from streamhash.arrays.blocks import Matrix, fingerprints, is_sparse
from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.errors import warn
from streamhash.learning.copies import MAX_CHANCE, MAX_COPIES
from streamhash.runtime.budget import batches, current_budget
from streamhash.runtime.scratch import ScratchFile, ScratchReader

_FEATURES, _LABELS, _IDS = range(3)  # the columns of fingerprints
_SORTING_BYTES = 80  # that a row takes while equal fingerprints are being found
_PAIRINGS = 4  # of a sample's rows, on which the chance of equal rows is estimated
_COMMON = 0.1  # if this share of all pairs is equal, the rows are a few categories whatever their columns
_NO_ACCIDENT = 1e-6  # the chance that new rows agree with stored ones so often


class EqualRows(NamedTuple):
    """Some sets of equal rows: the rows' numbers, the set that each is in, and the size of each set."""

    rows: np.ndarray
    sets: np.ndarray
    sizes: np.ndarray

    def where(self, wanted: np.ndarray) -> "EqualRows":
        """Keep the sets that a mask marks."""
        kept = wanted[self.sets]
        return EqualRows(self.rows[kept], (np.cumsum(wanted) - 1)[self.sets[kept]], self.sizes[wanted])

    def n_marked(self, marked: np.ndarray) -> np.ndarray:
        """Count the rows of each set that a mask of all rows marks."""
        return np.bincount(self.sets[marked[self.rows]], minlength=len(self.sizes))


class Prints(NamedTuple):
    """The fingerprints of each row's features, labels and id, and whether those features and ids say anything."""

    reader: Reader
    are_categories: bool = False
    has_ids: bool = False

    @classmethod
    def kept(cls, blocks: Iterable[np.ndarray], n_rows: int) -> "Prints":
        """Keep blocks of fingerprints, on disk if they are many."""
        if n_rows * _SORTING_BYTES <= current_budget().cache:
            return cls(ArrayReader(np.concatenate(list(blocks))))
        reader = ScratchReader(ScratchFile(), np.empty((0, 3), np.uint64))
        for block in blocks:
            reader.append(block)
        return cls(reader)

    def _before(self, tested: "Prints") -> tuple["Prints", np.ndarray]:
        """Join these to those of a test set. Also returns the mask of these rows among all."""
        sizes = [self.reader.shape[0], tested.reader.shape[0]]
        current_budget().require({"the side of each row": 4 * sum(sizes)}, "Use fewer rows")
        both = Prints(join_readers([self.reader, tested.reader]), self.are_categories, self.has_ids and tested.has_ids)
        return both, np.repeat([True, False], sizes)

    def copies(self, seed: int = 0, most: int = 0) -> Iterator[EqualRows]:
        """Yield the sets of copies. Those of up to `most` rows count even if they are many."""
        for equal in () if self.are_categories else self._equal_in(_FEATURES, _LABELS, seed):
            yield equal.where(equal.sizes <= max(most, MAX_COPIES))

    def with_one_id(self, seed: int = 0) -> Iterator[EqualRows]:
        return self._equal_in(_IDS, _IDS, seed) if self.has_ids else iter(())

    def learned(self, train: np.ndarray) -> np.ndarray:
        """Mark the rows that a mask marks, and all others that are one example with any of them."""
        learned = train.copy()
        for equal in chain(self.copies(), self.with_one_id()):
            learned[equal.where(equal.n_marked(train) > 0).rows] = True
        return learned

    def learned_among(self, tested: "Prints") -> np.ndarray:
        """Mark the rows of a test set that are one example with any of these."""
        both, is_own = self._before(tested)
        return both.learned(is_own)[~is_own]

    def learned_by_code(self, tested: "Prints") -> np.ndarray:
        """Mark the copies of stored rows among tested ones, where codes have to stand for the features.

        New rows too can have the code and the labels of a stored one. By Good and Turing's estimate, the odds that one
        meets a row that is stored once, rather than none, are those of the stored rows in pairs to the single ones.
        Only far more such meetings show copies.
        """
        from scipy.special import bdtrc

        (both, is_stored), n_single = self._before(tested), self.reader.shape[0]
        is_met, n_singles_met, n_pairs = np.zeros(len(is_stored), bool), 0, 0
        for equal in both._equal_in(_FEATURES, _LABELS, 0):
            counts = equal.n_marked(is_stored)
            is_met[equal.where(counts > 0).rows] = True
            n_singles_met, n_pairs = n_singles_met + np.sum(counts == 1), n_pairs + np.sum(counts == 2)
            n_single -= counts[counts > 1].sum()
        is_met = is_met[~is_stored]
        if not n_singles_met:
            return np.zeros_like(is_met)
        # To allow for luck, the pairs count twice, and there is one more unless no labels repeat.
        n_paired = 4 * (n_pairs + any(len(equal.rows) for equal in self._equal_in(_LABELS, _LABELS, 0)))
        by_chance = bdtrc(n_singles_met - 1, n_singles_met + np.sum(~is_met), n_paired / (n_paired + n_single))
        return is_met & (by_chance < _NO_ACCIDENT)

    def _equal_in(self, column: int, also: int, seed: int) -> Iterator[EqualRows]:
        """Yield the sets of rows that agree in a column, if they `also` agree in another.

        Their order follows from the seed. Each round takes what fits the budget.
        """
        n_rows, budget = self.reader.shape[0], current_budget()
        n_rounds = ceil_div(n_rows * _SORTING_BYTES, max(budget.work, budget.batch))
        shuffler = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
        for this_round in range(n_rounds):
            found = []
            for batch in batches(n_rows, 3):
                prints = self.reader.read(batch.start, batch.stop)
                keys = prints[:, column] * shuffler
                rows = np.flatnonzero((keys >> 32) * n_rounds >> 32 == this_round)  # equal ranges, in rising order
                found.append((rows + batch.start, keys[rows], prints[rows, also]))
            rows, keys, others = map(np.concatenate, zip(*found, strict=True))
            _, firsts, sets, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
            are_equal = sizes > 1
            are_equal[sets[others != others[firsts][sets]]] = False
            yield EqualRows(rows, sets, sizes).where(are_equal)


def prints_of(of_features: np.ndarray, labels: Matrix, ids: np.ndarray | None = None) -> np.ndarray:
    """Complete the fingerprints of a block. Shares and percentages have the same, and so have the ids 7 and "7"."""
    of_ids = 0 * of_features if ids is None else pd.util.hash_array(np.array(list(map(str, ids.tolist())), object))
    labels = labels.astype(float)
    return np.column_stack([of_features, fingerprints(labels if is_sparse(labels) else labels.round(6)), of_ids])


def prints_of_codes(codes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Do the same for rows that are known by their codes, with their labels beside them in place of features."""
    prints = prints_of(fingerprints(np.ascontiguousarray(codes).view(np.uint32).astype(float)), labels)
    prints[:, _FEATURES] = pd.util.hash_array(prints[:, _FEATURES]) + prints[:, _LABELS]
    return prints


def repeat_by_chance(sample: Matrix, n_rows: int, bag_size: float = 1) -> bool:
    """Say whether some of `n_rows` rows like the sample's, or bags of such rows, would be equal by chance."""
    order, agreeing, n_unequal = np.random.default_rng(0).permutation(sample.shape[0]), np.zeros(sample.shape[1]), 0
    shifts = range(1, min(1 + _PAIRINGS, len(order)))
    for shift in shifts:
        differs = sample[order] != sample[np.roll(order, shift)]
        n_found = int(np.count_nonzero(differs.sum(axis=1)))  # equal pairs may be copies, so only the others count
        agreeing, n_unequal = agreeing + n_found - differs.sum(axis=0), n_unequal + n_found
    equal = 1 - n_unequal / max(1, len(shifts) * len(order))
    chance = equal if equal >= _COMMON else np.prod(agreeing / n_unequal)
    return bool(len(shifts) and n_rows * chance**bag_size > MAX_CHANCE)


def report_learned(n_learned: int, n_tested: int, remedy: str) -> None:
    """Say how many of the test rows were left out of a score, or refuse if that leaves none."""
    finding = "the id of a row that the model has learned, or are copies of one"
    if n_learned and n_learned == n_tested:
        raise ValueError(f"All {n_tested:,} test rows have {finding}, so they would flatter it. {remedy}")
    if n_learned:
        warn(f"Of the {n_tested:,} test rows, {n_learned:,} have {finding}. They are left out of the measures.")
