"""Sets of ids, and the matching of ids that need not fit in memory.

For that, they are dealt into buckets in a scratch file by their hash, and each bucket is matched on its own. So
the time grows with the rows, and not with their square.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import ArrayLike, BadRow
from streamhash.arrays.ids import ID_CHECKS, as_id_array, id_reader
from streamhash.arrays.offsets import ceil_div, in_groups
from streamhash.runtime.budget import current_budget
from streamhash.runtime.scratch import Place, ScratchFile
from streamhash.schema import DEFAULT, INT64, STRING
from streamhash.settings import option

logger = logging.getLogger(__name__)

_DESCRIPTIONS = {DEFAULT: "ids that count up from 0", INT64: "given integer ids", STRING: "string ids"}
_ID_BYTES = 200  # a generous size for an id in a set, with its copies
_FAN_OUT = 32  # the buckets that ids are dealt into at a time; a bucket that is still too large is dealt again


def require_kind(stored: str | None, given: str, location: str) -> None:
    """Refuse new rows whose ids are of another kind than the stored ones."""
    if stored is not None and stored != given:
        advice = "Leave ids out." if stored == DEFAULT else f"Pass ids of that kind with {option('ids')}."
        came = "none" if given == DEFAULT else _DESCRIPTIONS[given]
        raise ValueError(f"The rows of {location} have {_DESCRIPTIONS[stored]}, but the new rows have {came}. {advice}")


def known_ids(ids: ArrayLike, stored: str | None) -> np.ndarray:
    """Check ids that refer to stored rows, and return them in memory and in the shape that they came in."""
    array = ids if np.ma.is_masked(ids) else np.asarray(as_id_array(ids))
    if not array.size:
        return np.empty(array.shape, object if stored == STRING else np.int64)
    kind = id_reader(array.reshape(-1))[1]
    if stored and (kind == STRING) != (stored == STRING):
        raise TypeError(f"The stored rows have {_DESCRIPTIONS[stored]}, but got ids such as {array.flat[0]!r}.")
    try:
        return ID_CHECKS[kind](array.reshape(-1)).reshape(array.shape)
    except BadRow as fault:
        raise fault.placed(0) from None


class IdSet:
    """Integer or string ids, held for quick tests of membership."""

    def __init__(self, ids: np.ndarray) -> None:
        self._strings = set(ids.flat) if ids.dtype == object else None
        self._numbers = np.empty(0, np.int64) if ids.dtype == object else np.sort(ids, axis=None)

    def between(self, low: int, high: int) -> np.ndarray:
        """Return the integer ids from `low` to `high`, both included."""
        return self._numbers[np.searchsorted(self._numbers, low) : np.searchsorted(self._numbers, high, "right")]

    def contains(self, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the given ids that are in the set."""
        if self._strings is not None:
            return np.fromiter(map(self._strings.__contains__, ids), bool, len(ids))
        return np.isin(ids, self.between(ids.min(), ids.max()))


def allowed_ids(ids: ArrayLike, stored: str | None) -> IdSet | None:
    """Return the set of the ids that a user allows, or None if all are."""
    return None if ids is None else IdSet(known_ids(ids, stored))


class IdBlock(NamedTuple):
    """Some ids, and for each the number of its row, or a record that says more about that row."""

    ids: np.ndarray
    rows: np.ndarray

    @classmethod
    def counted(cls, ids: np.ndarray, first: int) -> "IdBlock":
        """Return a copy of the ids of consecutive rows, with their numbers from `first` on."""
        return cls(np.array(ids), np.arange(first, first + len(ids)))


class Bucket(NamedTuple):
    """Ids that can be gone through a block at a time, any number of times."""

    size: int
    blocks: Callable[[], Iterator[IdBlock]]

    def joined_blocks(self) -> Iterator[IdBlock]:
        """Join small blocks up to what fits the budget, so that each is worth a pass or a write."""
        copies = (IdBlock(ids.copy(), rows.copy()) for ids, rows in self.blocks())  # they hold no file's mapping open
        return map(join_id_blocks, in_groups(copies, lambda block: len(block.ids), max_ids() // 2))

    def dealt(self, count: int, level: int) -> list["Bucket"]:
        """Deal the ids into buckets by a hash that differs at each level. Equal ids stay together and in order."""
        from pandas.util import hash_array

        file, sizes = ScratchFile(), np.zeros(count, np.int64)
        places: list[list[Place]] = [[] for _ in range(count)]
        for ids, rows in self.joined_blocks():
            numbers = np.fromiter(map(hash, ids), np.int64, len(ids)) if ids.dtype == object else ids  # per process
            buckets = (hash_array(hash_array(numbers) + np.uint64(level)) >> np.uint64(1)).astype(np.int64) % count
            sizes += np.bincount(buckets, minlength=count)
            for bucket in np.unique(buckets):
                places[bucket].append(file.write(IdBlock(ids[buckets == bucket], rows[buckets == bucket])))
        return [Bucket(size, partial(map, file.read, own)) for size, own in zip(sizes.tolist(), places, strict=True)]


def max_ids() -> int:
    """Return how many ids are held at once."""
    return max(1, current_budget().search_state // _ID_BYTES)


def join_id_blocks(blocks: Sequence[IdBlock]) -> IdBlock:
    return IdBlock(*map(np.concatenate, zip(*blocks, strict=True)))


def small_buckets(bucket: Bucket, level: int = 0) -> Iterator[Bucket]:
    """Deal ids into buckets, until the distinct ids of each fit in memory."""
    if bucket.size <= max_ids():
        yield from [bucket] if bucket.size else []
        return
    count = min(_FAN_OUT, 2 * ceil_div(bucket.size, max_ids()))
    logger.info("Dealing %d ids into %d buckets on disk", bucket.size, count)
    for own in bucket.dealt(count, level):
        is_stuck = own.size == bucket.size and _has_one_id(own)  # no hash can split these
        yield from [own] if is_stuck else small_buckets(own, level + 1)


def _has_one_id(bucket: Bucket) -> bool:
    first = next(bucket.blocks()).ids[0]
    return all((block.ids == first).all() for block in bucket.blocks())
