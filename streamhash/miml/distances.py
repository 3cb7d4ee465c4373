"""Describe a bag by its distances to some target bags, on floats or on codes."""

from functools import cached_property
from typing import Protocol

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.arrays.readers import Reader
from streamhash.arrays.types import Arrays
from streamhash.hashing.cuts import orthogonal_directions, place_thresholds, spread_quantiles
from streamhash.hashing.encoder import Encoder, Spec, rebuild_encoder
from streamhash.hashing.linear import LinearHash
from streamhash.hashing.wta import WTAHash
from streamhash.kernels.bags import Pairing, pair_codes, pair_distances
from streamhash.kernels.jit import frozen
from streamhash.kernels.tiles import to_tiles
from streamhash.learning.landmarks import Landmarks

_SPREAD = 0.7  # a cut far out in a tail tells few instances apart


def hyperplanes(
    rows: Reader, centre: np.ndarray, scale: np.ndarray, n_bits: int, random: np.random.Generator
) -> LinearHash:
    """Return a hash that cuts the scaled rows along random directions."""
    directions = orthogonal_directions(rows.shape[1], n_bits, random) * scale[:, None]
    quantiles = spread_quantiles(n_bits, _SPREAD, random)
    return LinearHash(centre, directions, place_thresholds(rows, centre, directions, quantiles))


class BagDistances(Protocol):
    """Measures bags against target bags, whose instances start at `offsets`."""

    offsets: np.ndarray

    def __call__(self, bags: BagBlock) -> np.ndarray:
        """Return a row of distances for each bag, with a column for each target."""

    def arrays(self) -> Arrays:
        """Return the arrays that are stored."""

    def spec(self) -> Spec:
        """Return the JSON that is stored with them."""


def _pairing(bags: BagBlock, targets: np.ndarray, hausdorff: bool, root: bool) -> Pairing:
    return Pairing(frozen(bags.offsets), frozen(targets), hausdorff, root, np.zeros((bags.shape[0], len(targets) - 1)))


class FloatDistances:
    """Instances are as far apart as their scaled features."""

    kind = "floats"

    def __init__(self, instances: Landmarks, offsets: np.ndarray, hausdorff: bool) -> None:
        self._instances, self.offsets, self._hausdorff = instances, offsets, hausdorff

    def arrays(self) -> Arrays:
        return self._instances.arrays() | {"offsets": self.offsets}

    def spec(self) -> Spec:
        return {"kind": self.kind}

    def __call__(self, bags: BagBlock) -> np.ndarray:
        pairing = _pairing(bags, self.offsets, self._hausdorff, root=True)
        nearest = np.empty(len(self._instances))
        for batch in self._instances.batches(bags.instances):
            squares = self._instances.squared_distances(bags.instances[batch])
            pair_distances(pairing, batch.start, frozen(squares), nearest)
        return pairing.out


class CodeDistances:
    """Instances are as far apart as their WTA symbols differ, or as the root of the hyperplanes between them."""

    kind = "codes"

    def __init__(self, hasher: Encoder, codes: np.ndarray, offsets: np.ndarray, hausdorff: bool) -> None:
        self._hasher, self._codes, self.offsets, self._hausdorff = hasher, codes, offsets, hausdorff

    def __reduce__(self) -> tuple[type, tuple[Encoder, np.ndarray, np.ndarray, bool]]:
        return CodeDistances, (self._hasher, self._codes, self.offsets, self._hausdorff)

    def arrays(self) -> Arrays:
        return self._hasher.arrays() | {"codes": self._codes, "offsets": self.offsets}

    def spec(self) -> Spec:
        return {"kind": self.kind, "hash": self._hasher.spec()}

    @cached_property
    def _tiles(self) -> np.ndarray:
        return frozen(to_tiles(frozen(self._codes)))

    def __call__(self, bags: BagBlock) -> np.ndarray:
        return self.of_codes(BagBlock(self._hasher.encode(bags.instances), bags.offsets))

    def of_codes(self, bags: BagBlock) -> np.ndarray:
        """Return the distances of bags whose instances are codes already."""
        onehot = isinstance(self._hasher, WTAHash)  # two bits then differ for each symbol that does
        pairing = _pairing(bags, self.offsets, self._hausdorff, root=not onehot)
        pair_codes(pairing, frozen(bags.instances), self._tiles)
        return pairing.out / 2 if onehot else pairing.out


def rebuild_distances(spec: Spec, arrays: Arrays, hausdorff: bool) -> BagDistances:
    """Make stored distances again."""
    if spec["kind"] == CodeDistances.kind:
        return CodeDistances(rebuild_encoder(spec["hash"], arrays), arrays["codes"], arrays["offsets"], hausdorff)
    return FloatDistances(Landmarks.from_arrays(arrays), arrays["offsets"], hausdorff)
