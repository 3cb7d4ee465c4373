"""Group equal codes, and build the tree that lets a search skip most of the groups.

A node covers a run of groups. Its row in `nodes` is (start, stop, left): its children are `left` and
`left + 1`, or none if `left` is 0. Its row in `shared` holds, for each word, the values of the bits that all
its codes share and then the mask of those bits.
"""

import numpy as np

from streamhash.kernels.jit import kernel

START, STOP, LEFT = range(3)
MAX_DEPTH = 48
_LEAF_GROUPS = 256
_SAMPLE = 64  # the codes of a node that its split is chosen on


@kernel
def find_groups(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, and each group's first row."""
    bits = 1
    while (1 << bits) < 2 * len(codes):
        bits += 1
    slots = np.full(1 << bits, -1, np.int32)
    groups, firsts = np.empty(len(codes), np.int32), np.empty(len(codes), np.int32)
    n_groups = 0
    for row in range(len(codes)):
        mixed = np.uint64(0)
        for word in range(codes.shape[1]):
            mixed = (mixed ^ codes[row, word]) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(32)
        slot = np.int64((mixed * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))
        while slots[slot] >= 0:
            different = np.uint64(0)
            for word in range(codes.shape[1]):
                different |= codes[row, word] ^ codes[slots[slot], word]
            if not different:
                break
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot], groups[row], firsts[n_groups] = row, n_groups, row
            n_groups += 1
        else:
            groups[row] = groups[slots[slot]]
    return groups, firsts[:n_groups]


@kernel
def build_tree(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort distinct codes into a tree, in place, and return `nodes` and `shared`.

    `words` has one column for each code: its words, and last a tag that moves with it.
    """
    n_words, n = len(words) - 1, words.shape[1]
    nodes = np.zeros((n // 16 + 1, 3), np.int32)
    shared = np.empty((len(nodes), 2 * n_words), np.uint64)
    depths = np.zeros(len(nodes), np.int32)
    spare, sides = np.empty(n + 1, np.uint64), np.empty(n, np.uint8)
    nodes[0, STOP] = n
    node, n_nodes = 0, 1
    while node < n_nodes:
        start, stop = nodes[node, START], nodes[node, STOP]
        for word in range(n_words):
            shared[node, 2 * word], shared[node, 2 * word + 1] = _shared_bits(words[word, start:stop])
        if stop - start > _LEAF_GROUPS and depths[node] < MAX_DEPTH and n_nodes + 2 <= len(nodes):
            bit = _most_balanced_bit(words, start, stop, shared[node])
            column = words[bit // 64, start:stop]
            for code in range(len(column)):
                sides[code] = (column[code] >> np.uint64(bit % 64)) & np.uint64(1)
            middle = start
            for word in range(n_words + 1):
                middle = start + _partition(words[word, start:stop], sides, spare)
            nodes[node, LEFT] = n_nodes
            nodes[n_nodes, START], nodes[n_nodes, STOP] = start, middle
            nodes[n_nodes + 1, START], nodes[n_nodes + 1, STOP] = middle, stop
            depths[n_nodes] = depths[n_nodes + 1] = depths[node] + 1
            n_nodes += 2
        node += 1
    return nodes[:n_nodes].copy(), shared[:n_nodes].copy()


@kernel
def _shared_bits(column: np.ndarray) -> tuple[np.uint64, np.uint64]:
    varying = np.uint64(0)
    for code in range(len(column)):
        varying |= column[code] ^ column[0]
    return column[0] & ~varying, ~varying


@kernel
def _most_balanced_bit(words: np.ndarray, start: int, stop: int, shared: np.ndarray) -> int:
    best, least = 0, 2 * _SAMPLE
    sample = np.empty(_SAMPLE, np.uint64)
    for word in range(len(words) - 1):
        for pick in range(_SAMPLE):
            sample[pick] = words[word, start + pick * (stop - start) // _SAMPLE]
        for bit in range(64):
            if not (shared[2 * word + 1] >> np.uint64(bit)) & np.uint64(1):
                ones = np.int64(0)
                for pick in range(_SAMPLE):
                    ones += np.int64((sample[pick] >> np.uint64(bit)) & np.uint64(1))
                if abs(2 * ones - _SAMPLE) < least:
                    best, least = 64 * word + bit, int(abs(2 * ones - _SAMPLE))
    return best


@kernel
def _partition(values: np.ndarray, sides: np.ndarray, spare: np.ndarray) -> int:
    """Move the values of side 0 ahead of those of side 1, without a branch. Returns their number."""
    zeros = ones = np.int64(0)
    for index in range(len(values)):
        value, side = values[index], np.int64(sides[index])
        values[zeros] = spare[ones] = value
        zeros += 1 - side
        ones += side
    for index in range(ones):
        values[zeros + index] = spare[index]
    return int(zeros)


@kernel
def list_members(groups: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The rows in order of their groups, rising within each."""
    order, ends = np.empty(len(groups), np.int32), starts.copy()
    for row in range(len(groups)):
        order[ends[groups[row]]] = row
        ends[groups[row]] += 1
    return order


@kernel
def sum_groups(labels: np.ndarray, order: np.ndarray, starts: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(starts) - 1, labels.shape[1]))
    for group in range(len(sums)):
        for member in range(starts[group], starts[group + 1]):
            for label in range(labels.shape[1]):
                sums[group, label] += labels[order[member], label]
    return sums
