"""The estimators of label distributions that have no network."""

from typing import Literal

from streamhash.arrays.blocks import ArrayLike
from streamhash.arrays.inputs import require_same_rows
from streamhash.data.inputs import labels_for
from streamhash.encoders import bcldl
from streamhash.encoders.ridge import Regression, learn_ridge
from streamhash.errors import one_of, whole_number
from streamhash.estimators.base import IndexedEstimator, Seed, generator, number_or_auto
from streamhash.metrics import mean_of
from streamhash.model.model import Learn, Model, Voters
from streamhash.schema import DISTRIBUTIONS


class HashedLDL(IndexedEstimator):
    """Predicts the mean distribution of a row's Hamming neighbours."""

    _label_kind = DISTRIBUTIONS

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> float:
        """Measure the predictions by their mean intersection with the true distributions.

        Parameters
        ----------
        X : array of shape (n_rows, n_features), frame or path
            The rows to ask about, dense or sparse. Columns go by name if they have any, and are treated as in the fit.
        y : array of shape (n_rows, n_labels)
            The true distributions, as shares, percentages or counts.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts. By default, all rows count alike.

        Returns
        -------
        float
            The mean over the rows of Σ min(true, predicted). It runs from 0 to 1, and higher is better.
        """
        require_same_rows(X=X, y=y, sample_weight=sample_weight)
        _, labels = labels_for(self._model.schema, y, "the rows")
        return mean_of("intersection", labels, self.predict(X), sample_weight)


class _BinaryCoding(HashedLDL):
    """Learns the bits of Wang and Geng, "Binary Coding based Label Distribution Learning" (IJCAI 2018)."""

    max_samples: int | None

    def _learner(self) -> tuple[Learn, int]:
        n_bits = int(self.n_bits)
        max_samples = None if self.max_samples is None else whole_number("max_samples", self.max_samples, 1)
        return lambda rows, _: bcldl.learn_bcldl(rows, n_bits, max_samples, generator(self.random_state)), n_bits + 1


class BCLDL(_BinaryCoding):
    """Learns bits that give similar distributions similar codes, and predicts the mean of Hamming neighbours.

    Parameters
    ----------
    n_bits : int, default=64
        The length of a code, from 1 to 4096. A fit makes about one pass over the rows for each bit.
    n_neighbors : int, default=20
        How many stored rows a prediction averages. Rows tied at the last distance share the places left.
        `set_params` changes it with no refit.
    max_samples : int, optional
        Learn the bits from this many rows, and so read the data only twice. Every row is still indexed. A dense
        sample must fit half of the budget.
    recall : float, default=1.0
        At 1, the search for neighbours is exact. Below 1, a large model searches more quickly, and finds at least this
        share of the true neighbours on average. `set_params` changes it with no refit.
    random_state : int, Generator, RandomState or None, default=0
        The seed of that sample. Nothing else is random.

    Examples
    --------
    Two kinds of rows have two features each, and votes for two labels.

    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> model = sh.BCLDL(n_bits=8).fit(X, y)
    >>> model.predict([[1, 0], [0, 1]]).round(2).tolist()
    [[0.9, 0.1], [0.2, 0.8]]
    >>> distances, ids = model.kneighbors([[0, 1]], 3)
    >>> distances.tolist(), ids.tolist()
    ([[0, 0, 0]], [[1, 3, 5]])
    >>> model.add([[1, 0]], [[8, 2]], key="monday"), model.add([[1, 0]], [[8, 2]], key="monday")
    (1, 0)
    >>> model.delete([0, 1, 999]), len(model.index_)
    (2, 39)
    """

    __module__ = "streamhash"

    def __init__(
        self,
        *,
        n_bits: int = 64,
        n_neighbors: int = 20,
        max_samples: int | None = None,
        recall: float = 1.0,
        random_state: Seed = 0,
    ) -> None:
        self.n_bits = n_bits
        self.n_neighbors = n_neighbors
        self.max_samples = max_samples
        self.recall = recall
        self.random_state = random_state

    def _learner(self) -> tuple[Learn, int]:
        self._voters()
        return super()._learner()

    def _voters(self, model: Model | None = None) -> Voters:
        return Voters(whole_number("n_neighbors", self.n_neighbors, 1), self._recall())


class BCTable(_BinaryCoding):
    """BC-LDL with short codes and a table of each code's mean distribution, so that a prediction is one look-up.

    A code that no row has takes the mean of the rows at the nearest distance. The table follows additions and
    deletions.

    Parameters
    ----------
    n_bits : int, default=8
        The length of a code, from 1 to 16. A fit makes about one pass over the rows for each bit.
    max_samples : int, optional
        Learn the bits from this many rows, and so read the data only twice. Every row still counts in the table.
        A dense sample must fit half of the budget.
    recall : float, default=1.0
        The least share of the true neighbours that a search finds. Codes this short are always searched exactly, so it
        changes nothing.
    random_state : int, Generator, RandomState or None, default=0
        The seed of that sample. Nothing else is random.

    Examples
    --------
    Two kinds of rows have two features each, and votes for two labels.

    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> model = sh.BCTable().fit(X, y)
    >>> model.predict([[1, 0], [0, 1]]).round(2).tolist()
    [[0.9, 0.1], [0.2, 0.8]]
    """

    __module__ = "streamhash"
    _max_bits = 16

    def __init__(
        self, *, n_bits: int = 8, max_samples: int | None = None, recall: float = 1.0, random_state: Seed = 0
    ) -> None:
        self.n_bits = n_bits
        self.max_samples = max_samples
        self.recall = recall
        self.random_state = random_state

    def _voters(self, model: Model) -> Voters:
        return Voters(1, self._recall(), from_table=True)


class RidgeHashLDL(HashedLDL):
    """Learns codes from a ridge regression in one pass, and predicts the mean of Hamming neighbours.

    The ridge strength, the bandwidth and whatever is "auto" are chosen from the training data.

    Parameters
    ----------
    n_bits : int, default=128
        The length of a code, from 1 to 4096.
    n_neighbors : int or "auto", default="auto"
        How many stored rows a prediction averages. Rows tied at the last distance share the places left.
        `set_params` changes it with no refit.
    kernel : {"linear", "rbf"}, default="linear"
        The linear kernel needs about 64 m² bytes of the budget for m features. The rbf kernel compares each row
        with landmarks. It takes one more pass, and suits wide sparse features too.
    standardize : bool or "auto", default="auto"
        Whether to give every column the same variance.
    n_landmarks : int, default=1500
        The number of landmarks of the rbf kernel. It needs about 64 × n_landmarks² bytes of the budget.
    recall : float, default=1.0
        At 1, the search for neighbours is exact. Below 1, a large model searches more quickly, and finds at least this
        share of the true neighbours on average. `set_params` changes it with no refit.
    random_state : int, Generator, RandomState or None, default=0
        The seed of the sample, the folds of tuning and the directions of the bits.

    Examples
    --------
    Two kinds of rows have two features each, and votes for two labels.

    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> model = sh.RidgeHashLDL(n_bits=16, n_neighbors=5).fit(X, y)
    >>> model.predict([[1, 0], [0, 1]]).round(2).tolist()
    [[0.9, 0.1], [0.2, 0.8]]
    """

    __module__ = "streamhash"
    _regressions: list[Regression] | None = None  # a sweep sets this, so that its code lengths share one

    def __init__(
        self,
        *,
        n_bits: int = 128,
        n_neighbors: int | Literal["auto"] = "auto",
        kernel: Literal["linear", "rbf"] = "linear",
        standardize: bool | Literal["auto"] = "auto",
        n_landmarks: int = 1500,
        recall: float = 1.0,
        random_state: Seed = 0,
    ) -> None:
        self.n_bits = n_bits
        self.n_neighbors = n_neighbors
        self.kernel = kernel
        self.standardize = standardize
        self.n_landmarks = n_landmarks
        self.recall = recall
        self.random_state = random_state

    def _learner(self) -> tuple[Learn, int]:
        n_landmarks = whole_number("n_landmarks", self.n_landmarks, 1)
        one_of("standardize", self.standardize, "auto", True, False)
        has_neighbours = number_or_auto("n_neighbors", self.n_neighbors) is not None
        n_passes = 2 if one_of("kernel", self.kernel, "linear", "rbf") == "rbf" else 1
        settings = int(self.n_bits), self.kernel, self.standardize, n_landmarks, has_neighbours
        return lambda rows, _: learn_ridge(rows, *settings, generator(self.random_state), self._regressions), n_passes

    def _voters(self, model: Model) -> Voters:
        k = number_or_auto("n_neighbors", self.n_neighbors) or model.fitted.chosen["n_neighbors"]
        return Voters(k, self._recall())

    @property
    def n_neighbors_(self) -> int:
        """The number of neighbours that predictions use: `n_neighbors`, or what the fit chose for "auto"."""
        return self._voters(self._model).k

    @property
    def standardize_(self) -> bool:
        """Whether the columns were standardised."""
        return self._model.fitted.chosen["standardize"]


def share_regression(estimator: RidgeHashLDL, regressions: list[Regression] | None) -> None:
    """Let fits that differ only in `n_bits` use one regression, which the first leaves in the list. None ends that."""
    estimator._regressions = regressions
