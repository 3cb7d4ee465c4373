"""Count how many of a query's true neighbours a search finds if it stops after some of the cells."""

import numpy as np

from streamhash.kernels.centres import rank_centres
from streamhash.kernels.hits import N_ROWS
from streamhash.kernels.jit import kernel
from streamhash.kernels.pages import CELL
from streamhash.kernels.visits import DISTANCE, PAGE, CellMap


@kernel
def count_found(
    cells: CellMap, query: np.ndarray, hits: np.ndarray, steps: np.ndarray, ks: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Add one query's counts to `sums[0]` and their squares to `sums[1]`, and return its limit for each k.

    The query is a stored row, which leaves itself out, and has the hits of an exact search. A search that stops at
    step s has visited the cells whose rank has `steps[rank] <= s`. Its count for each k is the number of rows that it
    has found within the true limit, up to k.
    """
    ranked, step_of = rank_centres(cells.centres, query, len(steps)), np.empty(len(steps), np.int64)
    for rank in range(len(steps)):
        step_of[ranked[0, rank, 0]] = steps[rank]
    farthest, own_step = 0, 0
    for hit in range(len(hits)):
        farthest = max(farthest, hits[hit, DISTANCE])
    counts = np.zeros((farthest + 1, sums.shape[2]), np.int64)
    for hit in range(len(hits)):
        step = step_of[cells.table[hits[hit, PAGE], CELL]]
        counts[hits[hit, DISTANCE], step] += hits[hit, N_ROWS]
        if hits[hit, DISTANCE] == 0:
            own_step = step  # all rows with one code are in one cell
    counts[0, own_step] -= 1

    limits, by_step, limit, inside = np.empty(len(ks), np.int64), np.zeros(sums.shape[2], np.int64), -1, 0
    for place in range(len(ks)):
        while inside < ks[place] and limit < farthest:
            limit += 1
            for step in range(len(by_step)):
                by_step[step] += counts[limit, step]
                inside += counts[limit, step]
        limits[place], found = limit, 0
        for step in range(len(by_step)):
            found = min(ks[place], found + by_step[step])
            sums[0, place, step] += found
            sums[1, place, step] += found * found
    return limits
