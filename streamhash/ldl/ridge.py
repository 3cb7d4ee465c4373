"""Ridge hashing: regress the distributions, and cut the space of predictions into codes."""

from typing import Any

import numpy as np

from streamhash.errors import one_of, whole_number
from streamhash.estimators.base import Learned, generator
from streamhash.hashing.kernel import KernelHash
from streamhash.hashing.linear import composed
from streamhash.index.codes import MAX_BITS
from streamhash.index.snapshot import Snapshot
from streamhash.ldl.base import HashedLDL
from streamhash.ldl.tuning import place_cuts, tune
from streamhash.learning.regression import centred_product
from streamhash.learning.ridge import Regression, kernel_regression, linear_regression
from streamhash.runtime.passes import Rows


class RidgeHashLDL(HashedLDL):
    """Learns codes from a ridge regression in one pass, and predicts the mean of Hamming neighbours.

    `kernel` is "linear" or "rbf". The rbf kernel compares each row with `n_landmarks` sampled rows; it takes
    one more pass, and suits wide sparse features too. `standardize` is True, False or "auto". The ridge
    strength, the bandwidth and what is "auto" are chosen from the training data.
    """

    _regressions: list[Regression] | None = None  # a sweep sets this, so that its code lengths share one

    def __init__(
        self,
        *,
        n_bits: int = 128,
        n_neighbors: int | str = "auto",
        kernel: str = "linear",
        standardize: bool | str = "auto",
        n_landmarks: int = 1500,
        random_state: Any = 0,
    ) -> None:
        self.n_bits = n_bits
        self.n_neighbors = n_neighbors
        self.kernel = kernel
        self.standardize = standardize
        self.n_landmarks = n_landmarks
        self.random_state = random_state

    def _check_params(self) -> None:
        whole_number("n_bits", self.n_bits, 1, MAX_BITS)
        whole_number("n_landmarks", self.n_landmarks, 1)
        one_of("standardize", self.standardize, "auto", True, False)
        generator(self.random_state)
        self._given_neighbours()
        one_of("kernel", self.kernel, "linear", "rbf")

    def _passes(self) -> int:
        return 2 if self.kernel == "rbf" else 1

    def _given_neighbours(self) -> int | None:
        if isinstance(self.n_neighbors, str):
            if self.n_neighbors != "auto":
                raise ValueError(f"n_neighbors must be a whole number or 'auto', but is {self.n_neighbors!r}.")
            return None
        return whole_number("n_neighbors", self.n_neighbors, 1)

    def _neighbours(self, snapshot: Snapshot) -> int:
        return self._given_neighbours() or snapshot.manifest.description["chosen"]["n_neighbors"]

    def _regress(self, rows: Rows, random: np.random.Generator) -> Regression:
        scalings = [False, True] if self.standardize == "auto" else [bool(self.standardize)]
        if self.kernel == "linear":
            return linear_regression(rows, scalings, random)
        return kernel_regression(rows, scalings, int(self.n_landmarks), random)

    def _learn(self, rows: Rows) -> Learned:
        random, n_bits = generator(self.random_state), int(self.n_bits)
        seed = int(random.integers(2**32))
        regressions = [] if self._regressions is None else self._regressions
        if not regressions:
            regressions.append(self._regress(rows, random))
        ridge, inputs, labels, standardized, landmarks = regressions[0]
        strength, design, k = tune(ridge, inputs, labels, n_bits, seed)
        weights = ridge.weights(strength)
        cuts = place_cuts(centred_product(inputs, ridge.centre, weights), n_bits, design, seed)
        linear = composed(ridge.centre, weights, cuts)
        return Learned(
            KernelHash(landmarks, linear) if landmarks else linear, {"n_neighbors": k, "standardize": standardized}
        )

    @property
    def n_neighbors_(self) -> int:
        """The number of neighbours that predictions use."""
        return self._neighbours(self._opened.snapshot)

    @property
    def standardize_(self) -> bool:
        """Whether the columns were standardised."""
        return self._description["chosen"]["standardize"]
