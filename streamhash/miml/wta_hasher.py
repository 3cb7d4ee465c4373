"""Winner-take-all hashing as a transformer."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.values import as_features
from streamhash.errors import one_of, whole_number
from streamhash.estimators.base import generator
from streamhash.hashing.wta import MOST_WINDOW, WTAHash, draw_windows
from streamhash.runtime.blocks import Column
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import map_rows


class WTAHasher(TransformerMixin, BaseEstimator):
    """Each of `n_hashes` symbols is the place of the largest of `window` random features; the first wins a tie.

    With `encoding="onehot"`, the Hamming distance of two codes is twice the number of symbols that differ.
    `"compact"` codes are shorter, and for storage only. Given `permutations` of the features, one in each row,
    set the number of hashes.
    """

    def __init__(
        self,
        *,
        n_hashes: int = 256,
        window: int = 4,
        permutations: Any = None,
        encoding: str = "onehot",
        random_state: Any = 0,
    ) -> None:
        self.n_hashes = n_hashes
        self.window = window
        self.permutations = permutations
        self.encoding = encoding
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the permutations. Only the number of columns of X is used."""
        one_of("encoding", self.encoding, "onehot", "compact")
        window = whole_number("window", self.window, 2, MOST_WINDOW)
        n_features = as_matrix(X, "features").shape[1]
        n_hashes = whole_number("n_hashes", self.n_hashes, 1) if self.permutations is None else 0
        windows = draw_windows(n_features, n_hashes, window, generator(self.random_state))
        if self.permutations is not None:
            windows = _given_windows(np.asarray(self.permutations), window, n_features)
        self._hash = WTAHash(windows, np.zeros(n_features), np.ones(n_features))
        self._onehot = self.encoding == "onehot"
        self.n_features_in_, self.n_bits_ = n_features, len(windows) * self._hash.width(self._onehot)
        return self

    def _column(self, X: Any) -> Column:
        check_is_fitted(self)
        reader = as_matrix(X, "features")
        if reader.shape[1] != self.n_features_in_:
            raise ValueError(f"The hasher was fitted on {self.n_features_in_} features, but got {reader.shape[1]}.")
        return Column(reader, as_features)

    def transform(self, X: Any) -> Any:
        """The rows' codes, as uint64 of shape (n, ⌈n_bits_ / 64⌉)."""
        column = self._column(X)
        return map_rows(
            column,
            partial(self._hash.encode, onehot=self._onehot),
            Output(-(-self.n_bits_ // 64), np.uint64),
            "Encoding",
        )

    def symbols(self, X: Any) -> Any:
        """The rows' symbols, from 0 to window − 1, with one column for each hash."""
        column = self._column(X)
        return map_rows(column, self._hash.symbols, Output(len(self._hash.windows), np.uint16), "Encoding")


def _given_windows(permutations: np.ndarray, window: int, n_features: int) -> np.ndarray:
    if (
        permutations.ndim != 2
        or permutations.dtype.kind not in "iu"
        or not len(permutations)
        or permutations.shape[1] < window
    ):
        raise ValueError(
            f"permutations must be rows of at least {window} integers, but have shape {permutations.shape}."
        )
    for number, row in enumerate(permutations):
        if row.min() < 0 or row.max() >= n_features or len(set(row)) < len(row):
            raise ValueError(f"permutations row {number} must hold distinct features from 0 to {n_features - 1}.")
    return permutations[:, :window].astype(np.int64)
