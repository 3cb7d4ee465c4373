"""A linear hash of a row's similarities to landmarks."""

from typing import Self

import numpy as np

from streamhash.arrays.types import Arrays, Matrix
from streamhash.arrays.values import require_finite
from streamhash.hashing.encoder import ENCODERS, Encoder, Spec, rebuild_encoder
from streamhash.learning.landmarks import Landmarks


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


ENCODERS.register(KernelHash)
