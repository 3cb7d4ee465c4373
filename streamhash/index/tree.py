"""A segment laid out for search, as a shard: plainly, or with the tree that it has if its codes cluster.

A tree holds equal codes once, as a "group", and its nodes keep the bits that the codes beneath them share.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from streamhash.arrays.blocks import Arrays
from streamhash.index.rows import Read, n_votes, read_votes
from streamhash.kernels import tree
from streamhash.kernels.jit import frozen
from streamhash.kernels.search import Found, Shard, search
from streamhash.kernels.tiles import to_tiles
from streamhash.storage.manifest import Manifest, Segment
from streamhash.storage.segments import Columns

_MIN_ROWS = 4096  # fewer are scanned in about the time that it takes to start a search
COLLAPSE = 32  # with this many rows for each distinct code, a tree is smaller and quicker than cells
_TREE_ARRAYS = ["group_codes", "group_starts", "nodes", "shared_bits"]

# Codes cluster if, in a sample, one of a few probes has several neighbours within a fifth of the bits.
_SAMPLE_ROWS, _PROBES, _NEAR_NEIGHBOURS = 16384, 64, 4

# The kernels take empty arrays for whatever a shard lacks: its nodes, shared bits and starts, or its members.
_NO_TREE = frozen(np.empty((0, 3), np.int32)), frozen(np.empty((0, 2), np.uint64)), frozen(np.empty(0, np.int32))
_NO_MEMBERS = frozen(np.empty(0, np.int64))


def tree_arrays(manifest: Manifest, min_rows_per_code: int, rows: Columns) -> Arrays:
    """Return the arrays of a tree to store beside a segment's rows, or none if a tree would not pay."""
    codes = rows["codes"]
    if len(codes) < _MIN_ROWS or not _clustered(codes, manifest.n_bits):
        return {}
    groups, firsts = tree.find_groups(frozen(codes))
    if len(firsts) * min_rows_per_code > len(codes):
        return {}
    words = np.empty((codes.shape[1] + 1, len(firsts)), np.uint64)
    words[:-1], words[-1] = codes[firsts].T, np.arange(len(firsts))
    nodes, shared = tree.build_tree(words)
    ranks = np.empty(len(firsts), np.int32)
    ranks[words[-1]] = np.arange(len(firsts))
    groups = ranks[groups]
    starts = running_total(np.bincount(groups))
    order = tree.list_members(groups, starts)
    arrays = dict(zip(_TREE_ARRAYS, (words[:-1].T, starts, nodes, shared), strict=True), group_rows=order)
    if n_votes(manifest) and len(firsts) <= len(codes) // 2:
        votes = read_votes(manifest, {"weights": np.ones(len(codes)), **rows}.__getitem__)
        arrays["group_label_sums"] = tree.sum_groups(frozen(votes), frozen(order), starts)
    return arrays


def arrays_to_load(names: Collection[str], votes: bool, all_rows: bool, with_tree: bool = True) -> list[str]:
    """List the arrays that `load_shard` reads, out of those that a segment has, so that their size can be known."""
    of_rows = [name for name in ["labels" if votes else "serials"] if name in names]
    if not with_tree or "nodes" not in names:
        return ["codes", *of_rows]
    if votes and all_rows and "group_label_sums" in names:
        return [*_TREE_ARRAYS, "group_label_sums"]
    return [*_TREE_ARRAYS, "group_rows", *of_rows]


def load_shard(
    manifest: Manifest, read: Read, segment: Segment, keep: np.ndarray | None, votes: bool, with_tree: bool = True
) -> Shard:
    """Lay out the rows of a segment that are to `keep`, with the sums of their `votes` or else their serial numbers."""
    needed = arrays_to_load(segment.group.arrays, votes, keep is None, with_tree)
    if "nodes" not in needed:
        rows = None if keep is None else np.flatnonzero(keep)
        shard = plain_shard(_some(read("codes"), rows), _some(read_votes(manifest, read), rows) if votes else None)
    else:
        codes, starts, nodes, shared = map(read, _TREE_ARRAYS)
        rows = read("group_rows") if "group_rows" in needed else None
        if rows is not None and keep is not None:
            codes, starts, nodes, rows = _restrict(codes, starts, nodes, rows, keep)
        sums = None
        if rows is None:
            sums = read("group_label_sums")
        elif votes:
            sums = tree.sum_groups(read_votes(manifest, read), rows, starts)
        shard = plain_shard(codes, sums)._replace(nodes=nodes, shared=shared, starts=starts)
    shard = shard._replace(first=segment.first)
    if "serials" in needed:
        return shard._replace(members=frozen(_some(read("serials"), rows)))
    return shard if votes or rows is None else shard._replace(members=frozen(rows.astype(np.int64)))


def plain_shard(codes: np.ndarray, votes: np.ndarray | None) -> Shard:
    """Return a shard of these codes that has no tree. Without votes, a vote only counts its rows."""
    label_sums = frozen(np.empty((len(codes), 0)) if votes is None else votes)
    return Shard(frozen(to_tiles(frozen(codes))), len(codes), *_NO_TREE, _NO_MEMBERS, 0, label_sums)


class Finder(NamedTuple):
    """Some queries, and what they have found in the shards so far."""

    codes: np.ndarray
    found: Found

    def collect(self, shard: Shard, start: int, stop: int) -> None:
        """Add what lies within each query's limit, among the shard's codes from `start` to `stop`."""
        search(tuple(shard), self.codes, tuple(self.found), start, stop)


def n_codes(segment: Segment) -> int:
    """Return how many codes a scan of a segment goes through, which with a tree are the distinct ones."""
    return segment.group.arrays.get("group_codes", segment.group.arrays["codes"]).shape[0]


def _clustered(codes: np.ndarray, n_bits: int) -> bool:
    """Say whether a tree could pay: some rows have neighbours that are far nearer than unrelated codes are."""
    picks = np.random.default_rng(0).choice(len(codes), min(len(codes), _SAMPLE_ROWS), replace=False)
    sample = np.ascontiguousarray(codes[picks].T)
    for probe in sample.T[:_PROBES]:
        distances = np.bitwise_count(sample ^ probe[:, None]).sum(axis=0, dtype=np.int32)
        if np.count_nonzero(distances <= n_bits // 5) > _NEAR_NEIGHBOURS:
            return True
    return False


def running_total(counts: np.ndarray) -> np.ndarray:
    """Return where each group of rows starts, and then where the last one stops, as the kernels take them."""
    totals = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=totals[1:])
    return frozen(totals)


def _restrict(
    codes: np.ndarray, starts: np.ndarray, nodes: np.ndarray, rows: np.ndarray, keep: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Drop rows, and the groups left empty. A node's shared bits still hold for the codes that stay."""
    kept = keep[rows]
    counts = np.diff(running_total(kept)[starts])
    nodes, bounds = nodes.copy(), [tree.START, tree.STOP]
    nodes[:, bounds] = running_total(counts > 0)[nodes[:, bounds]]
    return codes[counts > 0], running_total(counts[counts > 0]), frozen(nodes), frozen(rows[kept])


def _some(array: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    return array if rows is None else array[rows]
