"""Codes that hold both what a network predicts for a row and the row's content.

Neighbours by prediction alone have the same labels but not the same subject, and so explain nothing and correct
nothing. A quarter of the bits cut the square roots of the prediction, and the others cut the features.
"""

from collections.abc import Iterable
from typing import ClassVar, Self

import numpy as np

from streamhash.arrays.types import Arrays, Block
from streamhash.arrays.values import require_finite
from streamhash.hashing.content import ContentProjection, learn_projection, spread_for
from streamhash.hashing.cuts import cut_between, orthogonal_directions, spread_quantiles
from streamhash.hashing.encoder import ENCODERS, Encoder, Spec
from streamhash.kernels.jit import frozen
from streamhash.kernels.layers import multiply, pack_above, to_panels
from streamhash.learning.bags.predictor import BagPredictor
from streamhash.learning.network.fitting import Fit
from streamhash.learning.network.inputs import Prepared
from streamhash.learning.network.predictor import Predictor

_CUT_VALUES = 1 << 20  # the projections that the cuts are placed on
_LABEL_SHARE = 0.25  # of the bits
_BATCH_VALUES, _MIN_BATCH_ROWS = 1 << 18, 16  # in each temporary array, so that a batch stays in the processor's cache


class NeuralHash(Encoder):
    """Bit j is 1 where a row's j-th projection exceeds thresholds[j]. Those of the prediction come first."""

    kind = "neural"
    _predictor_class: ClassVar[type[Predictor]] = Predictor

    def __init__(
        self, predictor: Predictor, label_directions: np.ndarray, content: ContentProjection, thresholds: np.ndarray
    ) -> None:
        self.predictor, self.loss, self._content = predictor, predictor.ensemble.loss, content
        self._label_directions, self._thresholds = label_directions, frozen(thresholds)
        self._label_panels, self._mean_roots = to_panels(label_directions), np.sqrt(predictor.ensemble.mean_labels)
        width = predictor.inputs.n_dense + len(thresholds) + len(label_directions)
        self.batch_rows = max(_MIN_BATCH_ROWS, _BATCH_VALUES // width)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.predictor, self._label_directions, self._content, self._thresholds)

    def arrays(self) -> Arrays:
        own = {"label_directions": self._label_directions, "thresholds": self._thresholds}
        return own | self.predictor.arrays() | self._content.arrays()

    def spec(self) -> Spec:
        return super().spec() | self.predictor.spec()

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        predictor, content = cls._predictor_class.rebuild(spec, arrays), ContentProjection.rebuild(arrays)
        return cls(predictor, arrays["label_directions"], content, arrays["thresholds"])

    @classmethod
    def learn(cls, fit: Fit, n_bits: int) -> Self:
        """Choose the directions of the bits, and place their cuts on the first rows of a fit."""
        predictor, random = fit.predictor, np.random.default_rng(fit.problem.seed)
        n_labels, n_label_bits = fit.problem.shape.n_labels, max(1, round(_LABEL_SHARE * n_bits))
        label_directions = orthogonal_directions(n_labels, n_label_bits, random).astype(np.float32)
        projection, spread = learn_projection(fit, predictor.content(fit.first.features), n_bits - n_label_bits, random)
        label_quantiles = spread_quantiles(n_label_bits, spread_for(n_labels), random)
        quantiles = np.concatenate([label_quantiles, spread_quantiles(n_bits - n_label_bits, spread, random)])

        uncut = cls(predictor, label_directions, projection, np.zeros(n_bits))
        projections = uncut._projections(*predictor.predict(fit.first.features[: _CUT_VALUES // max(n_bits, n_labels)]))
        return cls(predictor, label_directions, projection, cut_between(projections, quantiles))

    @property
    def row_bytes(self) -> int:
        return 2 * 8 * len(self._label_directions)

    def encode(self, block: Block) -> np.ndarray:
        return np.concatenate([self._codes(*self.predictor.predict(batch)) for batch in self._batches(block)])

    def predict(self, block: Block) -> np.ndarray:
        return np.concatenate([self.predictor.predict(batch)[0] for batch in self._batches(block)])

    def encode_and_predict(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        if block.shape[0] == 1:  # a service asks for one row at a time, so spare it the cutting and joining
            return self._encode_and_predict(block)
        codes, predictions = zip(*map(self._encode_and_predict, self._batches(block)), strict=True)
        return np.concatenate(codes), np.concatenate(predictions)

    def encode_as_if(self, block: Block, predictions: np.ndarray) -> np.ndarray:
        """Return the codes that a few rows would have if these were their predictions."""
        return self._codes(predictions, self.predictor.content(block))

    def _batches(self, block: Block) -> Iterable[Block]:
        batches = self.predictor.batches(block, self.batch_rows)
        if len(batches) == 1:
            return [block]
        require_finite(block)  # a batch would place a bad row within itself
        return (block[batch] for batch in batches)

    def _encode_and_predict(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        predictions, content = self.predictor.predict(block)
        return self._codes(predictions, content), predictions

    def _projections(self, predictions: np.ndarray, content: Prepared) -> np.ndarray:
        roots = (np.sqrt(predictions) - self._mean_roots).astype(np.float32)
        of_labels = multiply(roots, len(self._mean_roots), self._label_panels, self._label_directions.shape[1])
        return np.concatenate([of_labels, self._content.project(content)], axis=1)

    def _codes(self, predictions: np.ndarray, content: Prepared) -> np.ndarray:
        return pack_above(self._projections(predictions, content), self._thresholds)


class NeuralBagHash(NeuralHash):
    """The same for bags, from their pooled prediction and their pooled content."""

    kind = "neural_bags"
    _predictor_class = BagPredictor


ENCODERS.register(NeuralHash)
ENCODERS.register(NeuralBagHash)
