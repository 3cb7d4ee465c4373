"""Codes that hold both what a network predicts for a row and the row's content.

Neighbours by prediction alone have the same labels but not the same subject, and so explain nothing and correct
nothing. A quarter of the bits cut the square roots of the prediction, and the others cut the features.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from streamhash.arrays.types import Arrays, Matrix
from streamhash.arrays.values import require_finite
from streamhash.hashing.content import ContentProjection, learn_projection, spread_for
from streamhash.hashing.cuts import cut_between, orthogonal_directions, spread_quantiles
from streamhash.hashing.encoder import ENCODERS, Encoder, Spec
from streamhash.kernels.jit import frozen
from streamhash.kernels.layers import multiply, pack_above, to_panels
from streamhash.learning.network.ensemble import Ensemble
from streamhash.learning.network.fitting import Fit
from streamhash.learning.network.inputs import Inputs, Prepared

T = TypeVar("T")

_CUT_VALUES = 1 << 20  # the projections that the cuts are placed on
_LABEL_SHARE = 0.25  # of the bits
_BATCH_VALUES, _MIN_BATCH_ROWS = 1 << 18, 16  # in each temporary array, so that a batch stays in the processor's cache


class NeuralHash(Encoder):
    """Bit j is 1 where a row's j-th projection exceeds thresholds[j]. Those of the prediction come first."""

    kind = "neural"

    def __init__(
        self,
        inputs: Inputs,
        ensemble: Ensemble,
        label_directions: np.ndarray,
        content: ContentProjection,
        thresholds: np.ndarray,
    ) -> None:
        self.inputs, self.ensemble, self._content = inputs, ensemble, content
        self._label_directions, self._thresholds = label_directions, frozen(thresholds)
        self._mean_roots = np.sqrt(ensemble.mean_labels)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return NeuralHash, (self.inputs, self.ensemble, self._label_directions, self._content, self._thresholds)

    def arrays(self) -> Arrays:
        own = {"label_directions": self._label_directions, "thresholds": self._thresholds}
        return own | self.inputs.arrays() | self.ensemble.arrays() | self._content.arrays()

    def spec(self) -> Spec:
        return super().spec() | self.ensemble.spec()

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        inputs = Inputs(*(arrays[field.name] for field in fields(Inputs)))
        ensemble, content = Ensemble.rebuild(spec, arrays), ContentProjection.rebuild(arrays)
        return cls(inputs, ensemble, arrays["label_directions"], content, arrays["thresholds"])

    @property
    def row_bytes(self) -> int:
        return 2 * 8 * len(self._label_directions)

    def encode(self, block: Matrix) -> np.ndarray:
        return np.concatenate(self._in_batches(block, lambda rows: self._encode_and_predict(rows)[0]))

    def predict(self, block: Matrix) -> np.ndarray:
        return np.concatenate(self._in_batches(block, lambda rows: self.ensemble.predict(self.inputs.prepare(rows))))

    def encode_and_predict(self, block: Matrix) -> tuple[np.ndarray, np.ndarray]:
        if block.shape[0] <= _MIN_BATCH_ROWS:
            return self._encode_and_predict(block)
        codes, predictions = zip(*self._in_batches(block, self._encode_and_predict), strict=True)
        return np.concatenate(codes), np.concatenate(predictions)

    def encode_as_if(self, block: Matrix, predictions: np.ndarray) -> np.ndarray:
        """Return the codes that a few rows would have if these were their predictions."""
        return self._codes(predictions, self.inputs.prepare(block))

    def _in_batches(self, block: Matrix, function: Callable[[Matrix], T]) -> list[T]:
        step = max(
            _MIN_BATCH_ROWS,
            _BATCH_VALUES // (self.inputs.n_dense + len(self._thresholds) + len(self._label_directions)),
        )
        if block.shape[0] <= step:
            return [function(block)]
        require_finite(block)  # a batch would place a bad row within itself
        return [function(block[start : start + step]) for start in range(0, block.shape[0], step)]

    def _encode_and_predict(self, block: Matrix) -> tuple[np.ndarray, np.ndarray]:
        rows = self.inputs.prepare(block)
        predictions = self.ensemble.predict(rows)
        return self._codes(predictions, rows), predictions

    @cached_property
    def _label_panels(self) -> np.ndarray:
        return to_panels(self._label_directions)

    def _projections(self, predictions: np.ndarray, rows: Prepared) -> np.ndarray:
        roots = (np.sqrt(predictions) - self._mean_roots).astype(np.float32)
        of_labels = multiply(roots, len(self._mean_roots), self._label_panels, self._label_directions.shape[1])
        return np.concatenate([of_labels, self._content.project(rows)], axis=1)

    def _codes(self, predictions: np.ndarray, rows: Prepared) -> np.ndarray:
        return pack_above(self._projections(predictions, rows), self._thresholds)


def learn_hash(fit: Fit, n_bits: int) -> NeuralHash:
    """Choose the directions of the bits, and place their cuts on the first rows of a fit."""
    inputs, ensemble, random = fit.problem.inputs, fit.ensemble, np.random.default_rng(fit.problem.seed)
    n_labels, n_label_bits = len(ensemble.mean_labels), max(1, round(_LABEL_SHARE * n_bits))
    label_directions = orthogonal_directions(n_labels, n_label_bits, random).astype(np.float32)
    rows = inputs.prepare(fit.first.features)
    projection, spread = learn_projection(fit, rows, n_bits - n_label_bits, random)
    label_quantiles = spread_quantiles(n_label_bits, spread_for(n_labels), random)
    quantiles = np.concatenate([label_quantiles, spread_quantiles(n_bits - n_label_bits, spread, random)])

    uncut = NeuralHash(inputs, ensemble, label_directions, projection, np.zeros(n_bits))
    rows = rows.rows(0, _CUT_VALUES // max(n_bits, n_labels))
    thresholds = cut_between(uncut._projections(ensemble.predict(rows), rows), quantiles)
    return NeuralHash(inputs, ensemble, label_directions, projection, thresholds)


ENCODERS.register(NeuralHash)
