"""A segment's search layout: built when it is written, and loaded as a shard."""

from collections.abc import Callable, Collection

import numpy as np

from streamhash.kernels import tree
from streamhash.kernels.collect import Shard
from streamhash.kernels.jit import frozen
from streamhash.kernels.tiles import to_tiles

_LEAST_ROWS = 4096  # fewer are scanned in about the time that it takes to start a search
_PROBES, _PROBE_SAMPLE, _PROBE_RANK = 64, 16384, 4

_NO_NODES = frozen(np.empty((0, 3), np.int32))
_NO_SHARED = frozen(np.empty((0, 2), np.uint64))
_NO_STARTS = frozen(np.empty(0, np.int32))
_NO_MEMBERS = frozen(np.empty(0, np.int64))
_NO_SUMS = frozen(np.empty((0, 0)))


def _clustered(codes: np.ndarray, n_bits: int) -> bool:
    """Whether a tree could pay: in a sample, some rows have neighbours far nearer than unrelated codes are."""
    picks = np.random.default_rng(0).choice(len(codes), min(len(codes), _PROBE_SAMPLE), replace=False)
    sample = np.ascontiguousarray(codes[picks].T)
    for probe in sample.T[:_PROBES]:
        distances = np.bitwise_count(sample ^ probe[:, None]).sum(axis=0, dtype=np.int32)
        if np.count_nonzero(distances <= n_bits // 5) > _PROBE_RANK:
            return True
    return False


def build_layout(codes: np.ndarray, labels: np.ndarray | None, n_bits: int) -> dict[str, np.ndarray]:
    """The arrays to store beside the rows. There are none where a plain scan is best."""
    if len(codes) < _LEAST_ROWS or not _clustered(codes, n_bits):
        return {}
    groups, firsts = tree.find_groups(frozen(codes))
    words = np.empty((codes.shape[1] + 1, len(firsts)), np.uint64)
    words[:-1], words[-1] = codes[firsts].T, np.arange(len(firsts))
    nodes, shared = tree.build_tree(words)
    ranks = np.empty(len(firsts), np.int32)
    ranks[words[-1]] = np.arange(len(firsts))
    groups = ranks[groups]
    starts = _running_total(np.bincount(groups))
    order = tree.list_members(groups, starts)
    layout = {
        "group_codes": words[:-1].T,
        "group_starts": starts,
        "group_rows": order,
        "nodes": nodes,
        "shared_bits": shared,
    }
    if labels is not None and len(firsts) <= len(codes) // 2:
        layout["group_label_sums"] = tree.sum_groups(frozen(labels), frozen(order), starts)
    return layout


def _running_total(counts: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=totals[1:])
    return frozen(totals)


Read = Callable[[str], np.ndarray]


def load_shard(read: Read, names: Collection[str], first: int, keep: np.ndarray | None, votes: bool) -> Shard:
    """Lay out the rows marked in `keep`, or all of them: with label sums for `votes`, else with serials."""
    nodes = _NO_NODES
    shared = _NO_SHARED
    starts = _NO_STARTS
    members = _NO_MEMBERS
    sums = _NO_SUMS
    rows: np.ndarray | None = None  # in the shard's order
    if "nodes" in names:
        codes, starts, nodes, shared = map(read, ("group_codes", "group_starts", "nodes", "shared_bits"))
        if votes and keep is None and "group_label_sums" in names:
            sums = read("group_label_sums")
        else:
            rows = read("group_rows")
            if keep is not None:
                codes, starts, nodes, rows = _restrict(codes, starts, nodes, rows, keep)
            if votes:
                sums = tree.sum_groups(read("labels"), rows, starts)
    else:
        codes = read("codes")
        if keep is not None:
            rows = np.flatnonzero(keep)
            codes = codes[rows]
        if votes:
            sums = read("labels") if rows is None else read("labels")[rows]
    if not votes and "serials" in names:
        members = read("serials") if rows is None else read("serials")[rows]
    elif not votes and rows is not None:
        members = rows.astype(np.int64)
    tiles = frozen(to_tiles(frozen(codes)))
    return Shard(tiles, len(codes), nodes, shared, starts, frozen(members), first, frozen(sums))


def _restrict(
    codes: np.ndarray, starts: np.ndarray, nodes: np.ndarray, rows: np.ndarray, keep: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Drop rows, and the groups left empty. A node's shared bits still hold for the codes that stay."""
    kept = keep[rows]
    counts = np.diff(_running_total(kept)[starts])
    nodes, runs = nodes.copy(), [tree.START, tree.STOP]
    nodes[:, runs] = _running_total(counts > 0)[nodes[:, runs]]
    return codes[counts > 0], _running_total(counts[counts > 0]), frozen(nodes), frozen(rows[kept])
