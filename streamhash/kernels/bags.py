"""Distances between bags, from the distances of each instance to all instances of the target bags."""

from typing import NamedTuple

import numpy as np

from streamhash.kernels.jit import inline_kernel, kernel, lean_kernel
from streamhash.kernels.tiles import LANES, within


class Pairing(NamedTuple):
    """Bags against targets. The running values let a bag of any size arrive a few instances at a time."""

    offsets: np.ndarray
    target_offsets: np.ndarray
    hausdorff: bool  # take the largest distance to a nearest instance, not the mean
    root: bool  # the instances' distances come squared
    out: np.ndarray  # (bags, targets), zeroed


@inline_kernel
def _count(pairing: Pairing, bag: int, target: int, distance: float) -> None:
    value = np.sqrt(distance) if pairing.root else distance
    total = pairing.out[bag, target]
    pairing.out[bag, target] = max(total, value) if pairing.hausdorff else total + value


@lean_kernel
def _absorb(pairing: Pairing, bag: int, instance: int, distances: np.ndarray, nearest: np.ndarray) -> int:
    """Take in one instance's distances. `nearest` is each target instance's least so far. Returns the next bag."""
    edges = pairing.target_offsets
    if instance == pairing.offsets[bag]:
        for other in range(len(nearest)):
            nearest[other] = distances[other]
    for other in range(len(nearest)):
        nearest[other] = min(nearest[other], distances[other])
    for target in range(len(edges) - 1):
        run = distances[edges[target] : edges[target + 1]]
        least = run[0]
        for other in range(1, len(run)):
            least = min(least, run[other])
        _count(pairing, bag, target, np.float64(least))
    if instance + 1 < pairing.offsets[bag + 1]:
        return bag
    for target in range(len(edges) - 1):
        for other in range(edges[target], edges[target + 1]):
            _count(pairing, bag, target, np.float64(nearest[other]))
        if not pairing.hausdorff:
            pairing.out[bag, target] /= instance + 1 - pairing.offsets[bag] + edges[target + 1] - edges[target]
    return bag + 1


@kernel
def pair_distances(pairing: Pairing, first: int, distances: np.ndarray, nearest: np.ndarray) -> None:
    """Go on with the instances from `first`, whose distances to the target instances are given."""
    bag = np.searchsorted(pairing.offsets, first, side="right") - 1
    for row in range(len(distances)):
        bag = _absorb(pairing, bag, first + row, distances[row], nearest)


@kernel
def pair_codes(pairing: Pairing, codes: np.ndarray, target_tiles: np.ndarray) -> None:
    distances = np.empty(len(target_tiles) * LANES, np.uint16)
    nearest = np.empty(pairing.target_offsets[-1], np.uint16)
    bag = np.int64(0)
    for instance in range(len(codes)):
        _measure(target_tiles, codes, instance, distances)
        bag = _absorb(pairing, bag, instance, distances, nearest)


@lean_kernel
def _measure(tiles: np.ndarray, codes: np.ndarray, instance: int, distances: np.ndarray) -> None:
    for tile in range(len(tiles)):
        within(tiles, tile, codes, instance, 0, distances[tile * LANES :])
