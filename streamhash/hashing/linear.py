"""Codes whose bits say on which side of a hyperplane a row lies."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from streamhash.arrays.types import Arrays, is_sparse
from streamhash.arrays.values import csr_parts, require_finite
from streamhash.hashing.encoder import ENCODERS, Encoder, Spec
from streamhash.kernels.encode import encode_dense, encode_sparse, to_panels
from streamhash.kernels.jit import frozen
from streamhash.kernels.sums import project


def oriented(axes: np.ndarray) -> np.ndarray:
    """The columns, each with its first large entry positive. An eigensolver's signs are not reproducible."""
    first_large = np.argmax(np.abs(axes) > 0.7 * np.abs(axes).max(axis=0), axis=0)
    return axes * np.sign(axes[first_large, np.arange(axes.shape[1])])


class LinearHash(Encoder):
    """Bit j is 1 where (x − centre) · directions[:, j] exceeds thresholds[j]."""

    kind = "linear"

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        return cls(arrays["centre"], arrays["directions"], arrays["thresholds"])

    def __init__(self, centre: np.ndarray, directions: np.ndarray, thresholds: np.ndarray) -> None:
        self.centre = frozen(centre)
        self.directions = frozen(directions)
        self.thresholds = frozen(thresholds)

    def arrays(self) -> dict[str, np.ndarray]:
        return {"centre": self.centre, "directions": self.directions, "thresholds": self.thresholds}

    def __reduce__(self) -> tuple[Any, ...]:
        return LinearHash, tuple(self.arrays().values())

    @cached_property
    def _dense_form(self) -> tuple[np.ndarray, np.ndarray]:
        return to_panels(self.directions), np.pad(self.thresholds, (0, -len(self.thresholds) % 8))

    @cached_property
    def _sparse_thresholds(self) -> np.ndarray:
        return self.thresholds + np.einsum("i,ij->j", self.centre, self.directions)

    def encode(self, features: Any) -> np.ndarray:
        codes = np.zeros((features.shape[0], -(-len(self.thresholds) // 64)), np.uint64)
        if is_sparse(features):
            require_finite(features)
            encode_sparse(*csr_parts(features), self.directions, self._sparse_thresholds, codes.view(np.uint8))
        elif not encode_dense(frozen(features), self.centre, *self._dense_form, codes.view(np.uint8)):
            require_finite(features)
        return codes


class FactoredHash(Encoder):
    """A linear hash of a row's products with a few axes, which is less work than one product for each bit."""

    kind = "factored"

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        return cls(arrays["axes_centre"], arrays["axes"], LinearHash.rebuild(spec, arrays))

    def __init__(self, centre: np.ndarray, axes: np.ndarray, cuts: LinearHash) -> None:
        self._centre, self._axes, self._cuts = frozen(centre), frozen(axes), cuts

    def __reduce__(self) -> tuple[Any, ...]:
        return FactoredHash, (self._centre, self._axes, self._cuts)

    def arrays(self) -> dict[str, np.ndarray]:
        return self._cuts.arrays() | {"axes_centre": self._centre, "axes": self._axes}

    def encode(self, features: Any) -> np.ndarray:
        if is_sparse(features):
            products = features @ self._axes.T - np.einsum("ij,j->i", self._axes, self._centre)
        else:
            products = project(frozen(features), self._centre, self._axes)
        if not np.isfinite(products).all():
            require_finite(features)
            products = np.nan_to_num(products)  # they have only overflowed
        return self._cuts.encode(products)


def composed(centre: np.ndarray, weights: np.ndarray, cuts: LinearHash) -> Encoder:
    """The hash `cuts((x − centre) @ weights)`, in whichever form is quicker."""
    (width, rank), n_bits = weights.shape, len(cuts.thresholds)
    if 2 * rank * (width + n_bits) < width * n_bits:
        return FactoredHash(centre, weights.T, cuts)
    return LinearHash(centre, weights @ cuts.directions, cuts.thresholds)


ENCODERS.register(LinearHash)
ENCODERS.register(FactoredHash)
