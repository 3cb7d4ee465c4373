"""Describe a bag by its distances to some target bags, on floats or on codes."""

from functools import cached_property
from typing import Any, Protocol

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.arrays.types import Arrays
from streamhash.hashing.cuts import cut_between, orthogonal_directions, spread_quantiles, thinned
from streamhash.hashing.encoder import Encoder, rebuild_encoder, spec_of_first_release
from streamhash.hashing.linear import LinearHash
from streamhash.hashing.wta import WTAHash
from streamhash.kernels.bags import Pairing, pair_codes, pair_distances
from streamhash.kernels.jit import frozen
from streamhash.kernels.tiles import to_tiles
from streamhash.learning.landmarks import Landmarks
from streamhash.learning.regression import centred_product
from streamhash.runtime.budget import batches

_SPREAD = 0.7  # a cut far out in a tail tells few instances apart


def hyperplanes(
    rows: Any, centre: np.ndarray, scale: np.ndarray, n_bits: int, random: np.random.Generator
) -> LinearHash:
    directions = orthogonal_directions(rows.shape[1], n_bits, random) * scale[:, None]
    projections = centred_product(thinned(rows), centre, directions)
    return LinearHash(centre, directions, cut_between(projections, spread_quantiles(n_bits, _SPREAD, random)))


def hash_from_arrays(arrays: Arrays) -> Encoder:
    return rebuild_encoder(spec_of_first_release(arrays), arrays)


class BagDistances(Protocol):
    offsets: np.ndarray

    def __call__(self, bags: BagBlock) -> np.ndarray:
        """One row for each bag, and one column for each target."""

    def arrays(self) -> Arrays: ...


def _pairing(bags: BagBlock, targets: np.ndarray, hausdorff: bool, root: bool) -> Pairing:
    return Pairing(frozen(bags.offsets), frozen(targets), hausdorff, root, np.zeros((bags.shape[0], len(targets) - 1)))


class FloatDistances:
    def __init__(self, instances: Landmarks, offsets: np.ndarray, hausdorff: bool) -> None:
        self._instances, self.offsets, self._hausdorff = instances, offsets, hausdorff

    def arrays(self) -> Arrays:
        return self._instances.arrays() | {"offsets": self.offsets}

    def __call__(self, bags: BagBlock) -> np.ndarray:
        pairing = _pairing(bags, self.offsets, self._hausdorff, root=True)
        nearest = np.empty(len(self._instances))
        for run in batches(bags.instances.shape[0], len(nearest)):
            pair_distances(pairing, run.start, frozen(self._instances.squared_distances(bags.instances[run])), nearest)
        return pairing.out


class CodeDistances:
    """Instances are as far apart as their WTA symbols differ, or as the root of the hyperplanes between them."""

    def __init__(self, hasher: Encoder, codes: np.ndarray, offsets: np.ndarray, hausdorff: bool) -> None:
        self._hasher, self._codes, self.offsets, self._hausdorff = hasher, codes, offsets, hausdorff

    def __reduce__(self) -> tuple[Any, ...]:
        return CodeDistances, (self._hasher, self._codes, self.offsets, self._hausdorff)

    def arrays(self) -> Arrays:
        return self._hasher.arrays() | {"codes": self._codes, "offsets": self.offsets}

    @cached_property
    def _tiles(self) -> np.ndarray:
        return frozen(to_tiles(frozen(self._codes)))

    def __call__(self, bags: BagBlock) -> np.ndarray:
        return self.of_codes(BagBlock(self._hasher.encode(bags.instances), bags.offsets))

    def of_codes(self, bags: BagBlock) -> np.ndarray:
        onehot = isinstance(self._hasher, WTAHash)
        pairing = _pairing(bags, self.offsets, self._hausdorff, root=not onehot)
        pair_codes(pairing, frozen(bags.instances), self._tiles)
        return pairing.out / 2 if onehot else pairing.out


def distances_from_arrays(arrays: Arrays, hausdorff: bool) -> BagDistances:
    if "codes" in arrays:
        return CodeDistances(hash_from_arrays(arrays), arrays["codes"], arrays["offsets"], hausdorff)
    return FloatDistances(Landmarks.from_arrays(arrays), arrays["offsets"], hausdorff)
