"""Search structures. Each builds arrays when a segment is written, loads them as a shard, and searches that shard."""

from collections.abc import Callable, Collection
from typing import ClassVar

import numpy as np

from streamhash.arrays.types import Arrays
from streamhash.kernels.collect import Found, Shard
from streamhash.kernels.jit import frozen
from streamhash.kernels.search import search
from streamhash.kernels.tiles import to_tiles
from streamhash.storage.features import Registry
from streamhash.storage.manifest import Segment

Read = Callable[[str], np.ndarray]  # gives one of a segment's arrays by its name

# The kernels take an empty array for whatever a shard lacks.
_EMPTY_SHARD = Shard(
    tiles=np.empty((0, 0, 0), np.uint8),
    size=0,
    nodes=frozen(np.empty((0, 3), np.int32)),
    shared=frozen(np.empty((0, 2), np.uint64)),
    starts=frozen(np.empty(0, np.int32)),
    members=frozen(np.empty(0, np.int64)),
    first=0,
    label_sums=frozen(np.empty((0, 0))),
)


class SearchStructure:
    """A plain scan, which stores nothing of its own. Other structures derive from it, and can fall back on it."""

    kind: ClassVar[str] = "scan"

    def build(self, codes: np.ndarray, labels: np.ndarray | None, n_bits: int) -> Arrays:
        """Return the arrays to store beside a segment's rows."""
        return {}

    def needs(self, names: Collection[str], votes: bool, all_rows: bool) -> list[str]:
        """List the arrays that `load` reads, out of those that a segment has, so that their size can be known."""
        payload = "labels" if votes else "serials"
        return ["codes", payload] if payload in names else ["codes"]

    def load(self, read: Read, names: Collection[str], first: int, keep: np.ndarray | None, votes: bool) -> Shard:
        """Lay a segment out for search.

        Parameters
        ----------
        read, names
            The segment's arrays.
        first
            The serial number that its rows count from.
        keep
            A mask of the rows to take, or None for all.
        votes
            Whether the shard is to hold label sums, and not serial numbers.
        """
        rows = None if keep is None else np.flatnonzero(keep)
        shard = tiled(_some(read("codes"), rows), first)
        if votes:
            return shard._replace(label_sums=frozen(_some(read("labels"), rows)))
        return with_members(shard, read, names, rows)

    def search(self, shard: Shard, queries: np.ndarray, found: Found, start: int, stop: int) -> None:
        """Add to `found` what lies within each query's limit, among the shard's codes from `start` to `stop`."""
        search(tuple(shard), queries, tuple(found), start, stop)

    def cost(self, segment: Segment) -> int:
        """Guess how many of a segment's codes one query is compared with."""
        return segment.size


STRUCTURES: Registry[SearchStructure] = Registry("structure", in_format_1=["tree"])


def _some(array: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return array if rows is None else array[rows]


def tiled(codes: np.ndarray, first: int) -> Shard:
    """Return a shard of these codes with nothing else in it yet."""
    return _EMPTY_SHARD._replace(tiles=frozen(to_tiles(frozen(codes))), size=len(codes), first=first)


def with_members(shard: Shard, read: Read, names: Collection[str], rows: np.ndarray | None) -> Shard:
    """Give a shard the serial numbers of its rows. `rows` are their positions, or None for all in order."""
    if "serials" in names:
        return shard._replace(members=frozen(_some(read("serials"), rows)))
    return shard if rows is None else shard._replace(members=frozen(rows.astype(np.int64)))
