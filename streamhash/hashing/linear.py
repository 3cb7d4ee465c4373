"""Codes whose bits say on which side of a hyperplane a row lies."""

from functools import cached_property
from typing import Any, Protocol

import numpy as np

from streamhash.arrays.types import is_sparse
from streamhash.arrays.values import csr_parts, require_finite
from streamhash.kernels.encode import encode_dense, encode_sparse, to_panels
from streamhash.kernels.jit import frozen
from streamhash.kernels.sums import project


class HashFunction(Protocol):
    def __call__(self, features: Any) -> np.ndarray:
        """The codes of a block of rows."""

    def arrays(self) -> dict[str, np.ndarray]:
        """All that is needed to store the function."""


def oriented(axes: np.ndarray) -> np.ndarray:
    """The columns, each with its first large entry positive. An eigensolver's signs are not reproducible."""
    first_large = np.argmax(np.abs(axes) > 0.7 * np.abs(axes).max(axis=0), axis=0)
    return axes * np.sign(axes[first_large, np.arange(axes.shape[1])])


class LinearHash:
    """Bit j is 1 where (x − centre) · directions[:, j] exceeds thresholds[j]."""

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

    def __call__(self, features: Any) -> np.ndarray:
        codes = np.zeros((features.shape[0], -(-len(self.thresholds) // 64)), np.uint64)
        if is_sparse(features):
            require_finite(features)
            encode_sparse(*csr_parts(features), self.directions, self._sparse_thresholds, codes.view(np.uint8))
        elif not encode_dense(frozen(features), self.centre, *self._dense_form, codes.view(np.uint8)):
            require_finite(features)
        return codes


class FactoredHash:
    """A linear hash of a row's products with a few axes, which is less work than one product for each bit."""

    def __init__(self, centre: np.ndarray, axes: np.ndarray, cuts: LinearHash) -> None:
        self._centre, self._axes, self._cuts = frozen(centre), frozen(axes), cuts

    def __reduce__(self) -> tuple[Any, ...]:
        return FactoredHash, (self._centre, self._axes, self._cuts)

    def arrays(self) -> dict[str, np.ndarray]:
        return self._cuts.arrays() | {"axes_centre": self._centre, "axes": self._axes}

    def __call__(self, features: Any) -> np.ndarray:
        if is_sparse(features):
            products = features @ self._axes.T - np.einsum("ij,j->i", self._axes, self._centre)
        else:
            products = project(frozen(features), self._centre, self._axes)
        if not np.isfinite(products).all():
            require_finite(features)
            products = np.nan_to_num(products)  # they have only overflowed
        return self._cuts(products)


def composed(centre: np.ndarray, weights: np.ndarray, cuts: LinearHash) -> HashFunction:
    """The hash `cuts((x − centre) @ weights)`, in whichever form is quicker."""
    (width, rank), n_bits = weights.shape, len(cuts.thresholds)
    if 2 * rank * (width + n_bits) < width * n_bits:
        return FactoredHash(centre, weights.T, cuts)
    return LinearHash(centre, weights @ cuts.directions, cuts.thresholds)


def linear_from_arrays(arrays: dict[str, np.ndarray]) -> HashFunction:
    linear = LinearHash(arrays["centre"], arrays["directions"], arrays["thresholds"])
    return FactoredHash(arrays["axes_centre"], arrays["axes"], linear) if "axes" in arrays else linear
