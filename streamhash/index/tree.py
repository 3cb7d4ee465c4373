"""The default search structure: equal codes held once, in a tree whose nodes keep the bits that their codes share."""

from collections.abc import Collection
from typing import ClassVar

import numpy as np

from streamhash.arrays.types import Arrays
from streamhash.index.structures import STRUCTURES, Read, SearchStructure, tiled, with_members
from streamhash.kernels import tree
from streamhash.kernels.collect import Shard
from streamhash.kernels.jit import frozen
from streamhash.storage.manifest import Segment

_MIN_ROWS = 4096  # fewer are scanned in about the time that it takes to start a search
COLLAPSE = 32  # with this many rows for each distinct code, a tree is smaller and quicker than cells
_TREE_ARRAYS = ["group_codes", "group_starts", "nodes", "shared_bits"]

# Codes cluster if, in a sample, one of a few probes has several neighbours within a fifth of the bits.
_SAMPLE_ROWS, _PROBES, _NEAR_NEIGHBOURS = 16384, 64, 4


class Tree(SearchStructure):
    """A segment gets a tree only where its codes cluster. In the stored arrays, a "group" is the rows with one code."""

    kind = "tree"
    _min_rows_per_code: ClassVar[int] = 1

    def build(self, codes: np.ndarray, labels: np.ndarray | None, n_bits: int) -> Arrays:
        if len(codes) < _MIN_ROWS or not _clustered(codes, n_bits):
            return {}
        groups, firsts = tree.find_groups(frozen(codes))
        if len(firsts) * self._min_rows_per_code > len(codes):
            return {}
        words = np.empty((codes.shape[1] + 1, len(firsts)), np.uint64)
        words[:-1], words[-1] = codes[firsts].T, np.arange(len(firsts))
        nodes, shared = tree.build_tree(words)
        ranks = np.empty(len(firsts), np.int32)
        ranks[words[-1]] = np.arange(len(firsts))
        groups = ranks[groups]
        starts = _running_total(np.bincount(groups))
        order = tree.list_members(groups, starts)
        arrays = {
            "group_codes": words[:-1].T,
            "group_starts": starts,
            "group_rows": order,
            "nodes": nodes,
            "shared_bits": shared,
        }
        if labels is not None and len(firsts) <= len(codes) // 2:
            arrays["group_label_sums"] = tree.sum_groups(frozen(labels), frozen(order), starts)
        return arrays

    def needs(self, names: Collection[str], votes: bool, all_rows: bool) -> list[str]:
        if "nodes" not in names:
            return super().needs(names, votes, all_rows)
        if votes and all_rows and "group_label_sums" in names:
            return [*_TREE_ARRAYS, "group_label_sums"]
        return [*_TREE_ARRAYS, "group_rows", *super().needs(names, votes, all_rows)[1:]]

    def load(self, read: Read, names: Collection[str], first: int, keep: np.ndarray | None, votes: bool) -> Shard:
        if "nodes" not in names:
            return super().load(read, names, first, keep, votes)
        codes, starts, nodes, shared = map(read, _TREE_ARRAYS)
        if "group_label_sums" in self.needs(names, votes, keep is None):
            sums = read("group_label_sums")
            return tiled(codes, first)._replace(nodes=nodes, shared=shared, starts=starts, label_sums=sums)
        rows = read("group_rows")
        if keep is not None:
            codes, starts, nodes, rows = _restrict(codes, starts, nodes, rows, keep)
        shard = tiled(codes, first)._replace(nodes=nodes, shared=shared, starts=starts)
        if votes:
            return shard._replace(label_sums=frozen(tree.sum_groups(read("labels"), rows, starts)))
        return with_members(shard, read, names, rows)

    def cost(self, segment: Segment) -> int:
        groups = segment.group.arrays.get("group_codes")
        return groups.shape[0] // 4 if groups else segment.size


STRUCTURES.register(Tree)


class CollapsingTree(Tree):
    """Builds a tree only where it would beat cells. It writes the segments that cells are about to cover."""

    _min_rows_per_code = COLLAPSE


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


def _running_total(counts: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=totals[1:])
    return frozen(totals)


def _restrict(
    codes: np.ndarray, starts: np.ndarray, nodes: np.ndarray, rows: np.ndarray, keep: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Drop rows, and the groups left empty. A node's shared bits still hold for the codes that stay."""
    kept = keep[rows]
    counts = np.diff(_running_total(kept)[starts])
    nodes, bounds = nodes.copy(), [tree.START, tree.STOP]
    nodes[:, bounds] = _running_total(counts > 0)[nodes[:, bounds]]
    return codes[counts > 0], _running_total(counts[counts > 0]), frozen(nodes), frozen(rows[kept])
