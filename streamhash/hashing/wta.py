"""Winner-take-all hashing: codes that keep the order of a row's values and nothing else."""

from typing import Any, Self

import numpy as np

from streamhash.arrays.types import Arrays
from streamhash.arrays.values import as_dense, require_finite
from streamhash.hashing.encoder import ENCODERS, Encoder, Spec
from streamhash.kernels.jit import frozen
from streamhash.kernels.winners import pack_symbols, winners
from streamhash.runtime.budget import batches

MOST_WINDOW = 65536


def draw_windows(
    n_columns: int, n_hashes: int, window: int, random: np.random.Generator, columns: str = "features"
) -> np.ndarray:
    """The first `window` entries of `n_hashes` permutations."""
    if window > n_columns:
        raise ValueError(f"window is {window}, but there are only {n_columns} {columns}. Lower window.")
    return np.array([random.choice(n_columns, window, replace=False) for _ in range(n_hashes)])


class WTAHash(Encoder):
    """The winners among (x − centre) × scale."""

    kind = "wta"

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        return cls(arrays["windows"], arrays["centre"], arrays["scale"])

    def __init__(self, windows: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> None:
        self.windows, self._centre, self._scale = windows, centre, scale
        self._used, places = np.unique(windows, return_inverse=True)
        self._places = frozen(places.reshape(windows.shape))

    def arrays(self) -> dict[str, np.ndarray]:
        return {"windows": self.windows, "centre": self._centre, "scale": self._scale}

    def symbols(self, features: Any) -> np.ndarray:
        require_finite(features)
        return self._symbols(features)

    def _symbols(self, features: Any) -> np.ndarray:
        used, found = self._used, []
        for run in batches(features.shape[0], 8 * len(used)):
            values = (as_dense(features[run][:, used]) - self._centre[used]) * self._scale[used]
            found.append(winners(frozen(values), frozen(self._places)))
        return np.concatenate(found)

    def width(self, onehot: bool) -> int:
        """The bits of one symbol."""
        return self.windows.shape[1] if onehot else (self.windows.shape[1] - 1).bit_length()

    def encode(self, features: Any, onehot: bool = True) -> np.ndarray:
        runs = batches(features.shape[0], len(self.windows))
        require_finite(features)
        return np.concatenate([pack_symbols(self._symbols(features[run]), self.width(onehot), onehot) for run in runs])


ENCODERS.register(WTAHash)
