"""Winner-take-all hashing as a transformer."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from streamhash.arrays.blocks import ArrayLike, Result, as_features
from streamhash.arrays.inputs import as_matrix
from streamhash.encoders.wta import MAX_WINDOW, WTAHash, draw_windows
from streamhash.errors import one_of, whole_number
from streamhash.estimators.base import CodeNames, Seed, generator
from streamhash.index.rows import n_words
from streamhash.runtime.blocks import Column
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import map_rows


class WTAHasher(CodeNames, TransformerMixin, BaseEstimator):
    """Winner-take-all hashing: codes that keep the order of a row's features and nothing else.

    Each symbol is the place of the largest of a few random features. The first wins a tie.

    Parameters
    ----------
    n_hashes : int, default=256
        The number of symbols.
    window : int, default=4
        The number of features that each symbol compares.
    permutations : array of shape (n_hashes, at least window), optional
        The features of each symbol, in place of random ones. They set the number of symbols.
    encoding : {"onehot", "compact"}, default="onehot"
        With "onehot", the Hamming distance of two codes is twice the number of symbols that differ. "compact" codes
        are shorter, and are for storage only.
    random_state : int, Generator, RandomState or None, default=0
        The seed of the choice of features.

    Attributes
    ----------
    n_bits_ : int
        The length of the codes.
    n_features_in_ : int
        The number of features in the fit.
    feature_names_in_ : array of str
        Their names, if they had any. Later columns are then matched by name.

    Examples
    --------
    The first two rows have their features in the same order, so they get the same code.

    >>> import streamhash as sh
    >>> X = [[1, 2, 3, 4], [10, 25, 30, 99], [4, 3, 2, 1]]
    >>> codes = sh.WTAHasher(n_hashes=16).fit_transform(X)
    >>> (codes[:, 0] == codes[0, 0]).tolist()
    [True, True, False]
    >>> sh.WTAHasher(window=2, permutations=[[0, 1], [2, 3]]).fit(X).symbols([[5, 1, 2, 7]]).tolist()
    [[0, 1]]
    """

    __module__ = "streamhash"

    def __init__(
        self,
        *,
        n_hashes: int = 256,
        window: int = 4,
        permutations: ArrayLike = None,
        encoding: str = "onehot",
        random_state: Seed = 0,
    ) -> None:
        self.n_hashes = n_hashes
        self.window = window
        self.permutations = permutations
        self.encoding = encoding
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the windows, and not the private class that applies them."""
        return vars(self) | ({"_hash": self._hash.windows} if "_hash" in vars(self) else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_hash" in state:
            self._use(getattr(state["_hash"], "windows", state["_hash"]))  # 0.1.0 pickled the hash itself

    def _use(self, windows: np.ndarray) -> None:
        self._hash = WTAHash(windows, np.zeros(self.n_features_in_), np.ones(self.n_features_in_))

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Draw the features of each symbol.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            Only the number and the names of its columns are used.
        y : None, optional
            It is ignored, and is there for scikit-learn's pipelines.

        Returns
        -------
        WTAHasher
            The hasher itself, fitted.
        """
        one_of("encoding", self.encoding, "onehot", "compact")
        window = whole_number("window", self.window, 2, MAX_WINDOW)
        features = as_matrix(X, "features")
        n_features = features.shape[1]
        n_hashes = whole_number("n_hashes", self.n_hashes, 1) if self.permutations is None else 0
        windows = draw_windows(n_features, n_hashes, window, generator(self.random_state))
        if self.permutations is not None:
            windows = _given_windows(np.asarray(self.permutations), window, n_features)
        self.n_features_in_, self._onehot = n_features, self.encoding == "onehot"
        self.__dict__.pop("feature_names_in_", None)
        if features.names:
            self.feature_names_in_ = np.array(features.names, object)
        self._use(windows)
        self.n_bits_ = len(windows) * self._hash.width(self._onehot)
        return self

    def _column(self, X: ArrayLike) -> Column:
        check_is_fitted(self)
        reader = as_matrix(X, "features", list(getattr(self, "feature_names_in_", [])))
        if reader.shape[1] != self.n_features_in_:
            raise ValueError(f"The hasher was fitted on {self.n_features_in_} features, but got {reader.shape[1]}.")
        return Column(reader, as_features)

    def transform(self, X: ArrayLike) -> Result:
        """Turn rows into codes.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            The features, dense or sparse. Columns go by name if they have any.

        Returns
        -------
        array of shape (n_rows, n_words)
            The codes, as ⌈n_bits_ / 64⌉ words of uint64. It is a Dask array if `X` is lazy.
        """
        column, output = self._column(X), Output(n_words(self.n_bits_), np.uint64)
        return map_rows(column, partial(self._hash.encode, onehot=self._onehot), output, "Encoding")

    def symbols(self, X: ArrayLike) -> Result:
        """Turn rows into symbols, from 0 to window − 1.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            The features, dense or sparse. Columns go by name if they have any.

        Returns
        -------
        array of shape (n_rows, n_hashes)
            The place of the largest feature in each window, as uint16. It is a Dask array if `X` is lazy.
        """
        column = self._column(X)
        return map_rows(column, self._hash.symbols, Output(len(self._hash.windows), np.uint16), "Encoding")

    def _code_length(self) -> int:
        check_is_fitted(self)
        return self.n_bits_


def _given_windows(permutations: np.ndarray, window: int, n_features: int) -> np.ndarray:
    is_table = permutations.ndim == 2 and permutations.dtype.kind in "iu"
    if not is_table or not len(permutations) or permutations.shape[1] < window:
        raise ValueError(f"permutations must be rows of {window} or more integers, not of shape {permutations.shape}.")
    for number, row in enumerate(permutations):
        if row.min() < 0 or row.max() >= n_features or len(set(row)) < len(row):
            raise ValueError(f"permutations row {number} must hold distinct features from 0 to {n_features - 1}.")
    return permutations[:, :window].astype(np.int64)
