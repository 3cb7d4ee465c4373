"""A network that scores each instance. A bag's score is their soft maximum, whose sharpness each label learns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.kernels.pooling import soft_maxima, unpool
from streamhash.learning.network.inputs import Inputs, Prepared
from streamhash.learning.network.network import Network, Scorer

_FIRST_SHARPNESS = 0.5
_SPEED = 4.0  # a parameter counts this many times in the logarithm of a sharpness, so that short fits can move it
_MAX_LOG_FACTOR = 3.0  # by which a sharpness can differ from the first


class PreparedBags(NamedTuple):
    """The fields of `Prepared` for the instances of some bags, and the `offsets` at which the bags start."""

    dense: np.ndarray
    values: np.ndarray
    slots: np.ndarray
    starts: np.ndarray
    columns: np.ndarray
    offsets: np.ndarray

    @property
    def size(self) -> int:
        """The number of bags."""
        return len(self.offsets) - 1

    def rows(self, start: int, stop: int) -> "PreparedBags":
        """Return some consecutive bags, with no copy of their instances."""
        offsets = self.offsets[start : stop + 1]
        return PreparedBags(*Prepared(*self[:-1]).rows(offsets[0], offsets[-1]), offsets - offsets[0])


class InstanceInputs(NamedTuple):
    """Prepares each instance as a row."""

    of_rows: Inputs

    def prepare(self, bags: BagBlock) -> PreparedBags:
        """Return bags as a `PoolingNetwork` takes them."""
        return PreparedBags(*self.of_rows.prepare(bags.instances), np.array(bags.offsets))


class PoolingNetwork(Network):
    """A network that pools its instances' scores. After its biases, a parameter for each label sets the sharpness."""

    @property
    def sharpness(self) -> np.ndarray:
        """The sharpness for each label."""
        logarithms = _SPEED * self.parameters[-self.shape.n_labels :].astype(np.float64)
        return _FIRST_SHARPNESS * np.exp(np.clip(logarithms, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))

    def forward(self, rows: PreparedBags, dropout: Callable[[int], np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        scores, activations = super().forward(rows, dropout)
        pooled = soft_maxima(scores, rows.offsets, self.sharpness)
        return pooled, [*activations, scores, pooled]

    def backward(
        self, rows: PreparedBags, activations: list[np.ndarray], errors: np.ndarray, factor: float, out: Network
    ) -> np.ndarray:
        *activations, scores, pooled = activations
        of_scores, of_sharpness = unpool(errors, scores, pooled, rows.offsets, self.sharpness)
        out.parameters[-self.shape.n_labels :] = _SPEED * of_sharpness
        return super().backward(rows, activations, of_scores, factor, out)

    def scorer(self) -> Scorer:
        return _PoolingScorer(self)


class _PoolingScorer(Scorer):
    def __init__(self, network: PoolingNetwork) -> None:
        super().__init__(network)
        self._sharpness = network.sharpness

    def add_to(self, scores: np.ndarray, rows: PreparedBags) -> np.ndarray:
        of_instances = super().add_to(np.zeros((len(rows.dense), len(self._sharpness))), rows)
        scores += soft_maxima(of_instances, rows.offsets, self._sharpness)
        return scores
