"""Codes whose bits say on which side of a hyperplane a row lies, and the placing of those hyperplanes."""

from functools import cached_property
from typing import Self

import numpy as np

from streamhash.arrays.blocks import Arrays, Matrix, csr_parts, is_sparse, require_finite
from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.readers import Reader
from streamhash.encoders.base import Encoder, Spec, rebuild_encoder
from streamhash.kernels.encode import encode_dense, encode_sparse, to_panels
from streamhash.kernels.jit import frozen
from streamhash.kernels.sums import project
from streamhash.learning.landmarks import Landmarks
from streamhash.learning.regression import centred_product
from streamhash.learning.sampling import rows_at
from streamhash.runtime.blocks import read_batches
from streamhash.runtime.budget import batches, current_budget

_CUT_ROWS = 3000  # enough to place a quantile
COPIES_OF_DIRECTIONS = 6  # the random matrix, and what NumPy's QR decomposition makes of it


class LinearHash(Encoder):
    """Bit j is 1 where (x − centre) · directions[:, j] exceeds thresholds[j]."""

    kind = "linear"

    def __init__(self, centre: np.ndarray, directions: np.ndarray, thresholds: np.ndarray) -> None:
        self.centre, self.directions, self.thresholds = frozen(centre), frozen(directions), frozen(thresholds)
        self._padded_thresholds = np.pad(self.thresholds, (0, -len(thresholds) % 8))
        self._kept_panels: np.ndarray | None = None

    def arrays(self) -> Arrays:
        return {"centre": self.centre, "directions": self.directions, "thresholds": self.thresholds}

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        return cls(arrays["centre"], arrays["directions"], arrays["thresholds"])

    def encode(self, block: Matrix) -> np.ndarray:
        codes = np.zeros((block.shape[0], ceil_div(len(self.thresholds), 64)), np.uint64)
        if is_sparse(block):
            require_finite(block)
            encode_sparse(csr_parts(block), self.directions, self._sparse_thresholds, codes.view(np.uint8))
        elif not self._encode_dense(frozen(block), codes.view(np.uint8)):
            require_finite(block)
        return codes

    def _encode_dense(self, block: np.ndarray, out: np.ndarray) -> bool:
        """Fill the bytes of the codes, and return whether every feature was finite.

        The kernel wants the directions in another layout. Where the budget has no room to keep that copy, it is made
        for one byte at a time.
        """
        thresholds = self._padded_thresholds
        if self._kept_panels is None and self.directions.nbytes <= current_budget().part:
            self._kept_panels = to_panels(self.directions)
        if self._kept_panels is not None:
            return encode_dense(block, self.centre, self._kept_panels, thresholds, out)
        finite, one_byte = True, np.empty((len(block), 1), np.uint8)
        for byte in range(len(thresholds) // 8):
            bits = slice(8 * byte, 8 * byte + 8)
            finite = encode_dense(block, self.centre, to_panels(self.directions[:, bits]), thresholds[bits], one_byte)
            out[:, byte] = one_byte[:, 0]
        return finite

    @cached_property
    def _sparse_thresholds(self) -> np.ndarray:
        """Sparse rows are not centred, so the centre's projections move into the thresholds."""
        return self.thresholds + np.einsum("i,ij->j", self.centre, self.directions)


class FactoredHash(Encoder):
    """A linear hash of a row's products with a few axes, which is less work than one product for each bit."""

    kind = "factored"

    def __init__(self, centre: np.ndarray, axes: np.ndarray, cuts: LinearHash) -> None:
        self._centre, self._axes, self._cuts = frozen(centre), frozen(axes), cuts

    def arrays(self) -> Arrays:
        return self._cuts.arrays() | {"axes_centre": self._centre, "axes": self._axes}

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        return cls(arrays["axes_centre"], arrays["axes"], LinearHash.rebuild(spec, arrays))

    @property
    def row_bytes(self) -> int:
        return 8 * len(self._axes)

    @cached_property
    def _sparse_form(self) -> tuple[np.ndarray, np.ndarray]:
        """The axes as SciPy multiplies by them, and the centre's products with them."""
        return np.ascontiguousarray(self._axes.T), np.einsum("ij,j->i", self._axes, self._centre)

    def encode(self, block: Matrix) -> np.ndarray:
        if is_sparse(block):
            columns, offsets = self._sparse_form
            products = block @ columns
            products -= offsets
        else:
            products = project(frozen(block), self._centre, self._axes)
        if not np.isfinite(products).all():
            require_finite(block)
            products = np.nan_to_num(products)  # they have only overflowed
        return self._cuts.encode(products)


class KernelHash(Encoder):
    """Describes a row by its similarity to each landmark, and hashes that with an inner encoder."""

    kind = "kernel"

    def __init__(self, landmarks: Landmarks, inner: Encoder) -> None:
        self._landmarks, self._inner = landmarks, inner

    def encode(self, block: Matrix) -> np.ndarray:
        require_finite(block)
        slices = self._landmarks.batches(block)
        return np.concatenate([self._inner.encode(self._landmarks(block[batch])) for batch in slices])

    def arrays(self) -> Arrays:
        return self._landmarks.arrays() | self._inner.arrays()

    def spec(self) -> Spec:
        return {"kind": self.kind, "inner": self._inner.spec()}

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        return cls(Landmarks.from_arrays(arrays), rebuild_encoder(spec["inner"], arrays))


def composed(centre: np.ndarray, weights: np.ndarray, cuts: LinearHash) -> Encoder:
    """Return the hash `cuts((x − centre) @ weights)`, in whichever form is quicker."""
    (width, rank), n_bits = weights.shape, len(cuts.thresholds)
    if 2 * rank * (width + n_bits) < width * n_bits:
        return FactoredHash(centre, weights.T, cuts)
    return LinearHash(centre, weights @ cuts.directions, cuts.thresholds)


def orientation(axes: np.ndarray) -> np.ndarray:
    """Return the sign of each column's first large entry. An eigensolver's own signs are not reproducible."""
    first_large = np.argmax(np.abs(axes) > 0.7 * np.abs(axes).max(axis=0), axis=0)
    return np.sign(axes[first_large, np.arange(axes.shape[1])])


def orthogonal_directions(size: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Return `count` random unit columns. They come in orthogonal sets, so that no two in a set ask the same."""
    sets = np.linalg.qr(random.standard_normal((ceil_div(count, size), size, min(size, count))))[0]
    return sets[0] if len(sets) == 1 else np.hstack(list(sets))[:, :count]


def spread_quantiles(count: int, spread: float, random: np.random.Generator) -> np.ndarray:
    """Return evenly spaced quantiles that cover `spread` around the median, in random order."""
    return 0.5 + spread * ((random.permutation(count) + 0.5) / count - 0.5)


def cut_between(projections: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return a threshold near each column's quantile. It lies between two rows, so that rounding decides no bit."""
    thresholds = np.full(len(quantiles), np.inf)
    for bit, quantile in enumerate(quantiles):
        values = np.sort(projections[:, bit])
        gaps = np.flatnonzero(values[1:] - values[:-1] > 1e-9 * (values[-1] - values[0]))
        if len(gaps):
            gap = gaps[np.abs(gaps + 1 - quantile * len(values)).argmin()]
            thresholds[bit] = (values[gap] + values[gap + 1]) / 2
    return thresholds


def cut_along(
    rows: Reader, centre: np.ndarray, directions: np.ndarray, spread: float, random: np.random.Generator
) -> LinearHash:
    """Return a hash whose cuts cover `spread` of the centred rows' quantiles. A few thousand rows are used."""
    rows = rows_at(rows, np.arange(0, rows.shape[0], 1 + rows.shape[0] // _CUT_ROWS))
    quantiles, thresholds = spread_quantiles(directions.shape[1], spread, random), []
    for bits in batches(len(quantiles), rows.shape[0]):
        some = np.ascontiguousarray(directions[:, bits])
        projections = [centred_product(batch, centre, some) for batch in read_batches(rows)]
        thresholds.append(cut_between(np.concatenate(projections), quantiles[bits]))
    return LinearHash(centre, directions, np.concatenate(thresholds))
