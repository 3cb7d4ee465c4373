"""The estimators of rows whose encoder is a network, and what they share with the one for bags."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from streamhash.arrays.blocks import ArrayLike, BadRow, Block, Result, as_weights, is_sparse
from streamhash.arrays.inputs import as_reader, require_same_rows, weight_reader
from streamhash.arrays.labels import SPARSE_CHECKS, TopLabels, as_sparse_sets, distinct_classes
from streamhash.arrays.readers import Ones
from streamhash.data.inputs import classes_for, labels_for
from streamhash.encoders.base import Learned
from streamhash.encoders.neural import learn_network
from streamhash.errors import share, whole_number
from streamhash.estimators.base import IndexedEstimator, Seed, generator, number_or_auto
from streamhash.estimators.distributions import HashedLDL
from streamhash.estimators.sklearn_bases import ClassifierMixin
from streamhash.learning.network.train import Wishes
from streamhash.model.heads import Head
from streamhash.model.model import DEFAULT_NEIGHBOURS, Learn, Method, Model, Voters
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows
from streamhash.schema import CLASSES, SETS, Schema
from streamhash.storage.paths import Location, Options, open_files
from streamhash.storage.store import Store

if TYPE_CHECKING:
    import pandas as pd
    from sklearn.utils import Tags

_MAX_WIDTH, _MAX_LAYERS = 1 << 14, 16


class NeuralEstimator(IndexedEstimator):
    """The parameters and the methods that the estimators with a network share."""

    def __init__(
        self,
        n_bits: int = 256,
        n_neighbors: int = DEFAULT_NEIGHBOURS,
        hidden: int | Sequence[int] | Literal["auto"] = "auto",
        epochs: int | Literal["auto"] = "auto",
        max_samples: int | Literal["auto"] | None = "auto",
        recall: float | Literal["auto"] = "auto",
        random_state: Seed = 0,
    ) -> None:
        self.n_bits = n_bits
        self.n_neighbors = n_neighbors
        self.hidden = hidden
        self.epochs = epochs
        self.max_samples = max_samples
        self.recall = recall
        self.random_state = random_state

    def _voters(self, model: Model | None = None) -> Voters:
        return Voters(whole_number("n_neighbors", self.n_neighbors, 0), self._recall())

    def _recall(self) -> float | Literal["auto"]:
        return "auto" if self.recall == "auto" else super()._recall()

    def _method(self) -> Method:
        return super()._method()._replace(blend_neighbours=self._voters().searched)

    def _learner(self) -> tuple[Learn, int]:
        hidden, epochs = _layers(self.hidden), number_or_auto("epochs", self.epochs)
        max_samples = None if self.max_samples is None else number_or_auto("max_samples", self.max_samples)

        def learn(rows: Rows, schema: Schema) -> Learned:
            wishes = Wishes(hidden, epochs, int(generator(self.random_state).integers(2**31)))
            return learn_network(rows, schema, int(self.n_bits), min(rows.n, max_samples or rows.n), wishes)

        return learn, 3 if self.takes_bags else 2  # the shuffle, and each kind of network

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike = None,
        ids: ArrayLike = None,
        store: Location | None = None,
        overwrite: bool = False,
        storage_options: Options = None,
    ) -> Self:
        """Learn the network, index every row, and choose how far near rows are blended in.

        The rows may come in any order. They are read twice, however many epochs there are.

        Parameters
        ----------
        X : array of shape (n_rows, n_features), or frame
            The features, dense or sparse, in memory or on disk. They need no scaling. A frame may have text,
            categories, dates and gaps.
        y : array of shape (n_rows, n_labels) or (n_rows,)
            The labels, as the class describes them.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts, in learning and in the vote of neighbours. By default it is 1.
        ids : array of integers or strings, optional
            Each names one row. By default, ids count up from 0.
        store : path or URL, optional
            Where to keep the model. Without it, the model lives in memory.
        overwrite : bool, default=False
            Whether to replace a store that is already there. If not, that is a `FileExistsError`.
        storage_options : dict, optional
            The settings of an object store, such as its `endpoint`. By default they come from the environment.

        Returns
        -------
        self
            The fitted model.
        """
        return self._fit(Store.create(open_files(store, storage_options), overwrite), X, y, ids, sample_weight)

    def predict_top(self, X: ArrayLike, k: int = 5) -> TopLabels:
        """Predict the best few labels of each row. This takes little memory, however many labels there are.

        Parameters
        ----------
        X : array of shape (n_rows, n_features), frame or path
            The rows to ask about.
        k : int, default=5
            How many labels each row gets, if the model has so many.

        Returns
        -------
        labels : array of shape (n_rows, k)
            The classes, the tags or the names of the labels, the best first. Labels with no names are numbered from 0.
        scores : array of shape (n_rows, k)
            Their probabilities. Both are Dask arrays if `X` is lazy, and `write` takes the pair.
        """
        model = self._model
        numbers, scores = model.best(X, self._voters(model), whole_number("k", k, 1))
        return TopLabels(model.named(numbers), scores)

    def predict_set(self, X: ArrayLike, coverage: float = 0.9) -> Result:
        """Predict for each row the labels that cover the truth with a stated probability.

        The sets are small where the model is sure, and large where it is not. The first call for a commit predicts the
        held-out rows, to see how probable their true labels come out.

        Parameters
        ----------
        X : array of shape (n_rows, n_features), frame or path
            The rows to ask about.
        coverage : float, default=0.9
            The least share of rows, like the stored ones, whose set has their class, one more of their votes, or all
            labels of their set.

        Returns
        -------
        array of shape (n_rows, n_labels)
            True for each label that is in a row's set. It is a Dask array if `X` is lazy.
        """
        return self._model.cover(X, self._voters(), share("coverage", coverage))

    def novelty(self, X: ArrayLike) -> Result:
        """Say how unlike the stored rows each row is.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            The features.

        Returns
        -------
        array of shape (n_rows,)
            From 0 to 1: the share of the fit's held-out rows whose five nearest neighbours were nearer, on average,
            than the row's own. Rows like those of the fit spread evenly, and rows of a new kind gather near 1. It is
            a Dask array if X is lazy.
        """
        return self._model.novelty(X)

    def explain(self, X: ArrayLike, n_neighbors: int = 5) -> "pd.DataFrame":
        """Show what each prediction is made of: the network's own, and the labels of the nearest stored rows.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            The features. The result is in memory, so these should be few enough.
        n_neighbors : int, default=5
            How many neighbours to list for each row. The others that have a vote are summed up in one entry.

        Returns
        -------
        pandas.DataFrame
            The columns are `row`, which counts the rows of X from 0; `source`, which is "correction", "network",
            "neighbor" or "other neighbors"; the `id` and the Hamming `distance` of a stored row; `weight`; and one for
            each label. A row's weights sum to 1, and its weighted labels sum to its prediction. With more than 32
            labels, one column `labels` has a dict of the five strongest in their place.
        """
        return self._model.explain(X, self._voters(), whole_number("n_neighbors", n_neighbors, 0))

    @property
    def history_(self) -> "pd.DataFrame":
        """A frame of the network's `held_out_loss` after some `epoch`. At epoch 0 it is that of the mean labels.

        The loss is the KL divergence, or for label sets the mean cross-entropy of a label.
        """
        import pandas as pd

        return pd.DataFrame(list(self._model.fitted.history), columns=["epoch", "held_out_loss"])


def _layers(hidden: object) -> tuple[int, ...] | None:
    if isinstance(hidden, str) and hidden == "auto":
        return None
    widths = [hidden] if isinstance(hidden, Integral) else hidden
    if not isinstance(widths, list | tuple | np.ndarray) or len(widths) > _MAX_LAYERS:
        raise ValueError(
            f"hidden must be 'auto', a width, or up to {_MAX_LAYERS} widths such as [256, 128], but is {hidden!r}."
        )
    return tuple(whole_number("Each width in hidden", width, 1, _MAX_WIDTH) for width in widths)


class NeuralHashLDL(NeuralEstimator, HashedLDL):
    """Predicts label distributions with a small network, and finds the stored rows that are alike.

    The nearest stored rows are blended in only as far as that lowered the held-out loss, which on much data is not at
    all. An added row with a query's own features corrects that query.

    A row's code holds both the network's prediction and the row's content, so its neighbours are alike in both. The
    labels are shares, percentages or counts. The same rows and seed give the same model under any budget.

    Parameters
    ----------
    n_bits : int, default=256
        The length of a code, from 1 to 4096. A quarter of the bits describe the prediction.
    n_neighbors : int, default=64
        How many stored rows have a vote. With 0, the network predicts alone. `set_params` changes it with no refit.
    hidden : int, list of int or "auto", default="auto"
        The widths of the hidden layers. An empty list gives a linear model. "auto" chooses them on held-out rows.
    epochs : int or "auto", default="auto"
        How often the network goes through its rows. "auto" chooses that on held-out rows.
    max_samples : int, "auto" or None, default="auto"
        The most rows that the network learns from, drawn at random. Every row is indexed all the same. "auto" and
        None mean all rows, which take their own size on scratch disk.
    recall : float or "auto", default="auto"
        At 1, the search for neighbours is exact. Below 1, a large model searches more quickly, and finds at least this
        share of the true neighbours on average. With "auto", predictions search no harder than held-out rows show to
        be worthwhile, and `kneighbors` is exact. `set_params` changes it with no refit.
    random_state : int, Generator, RandomState or None, default=0
        The seed of the shuffle, the network and the directions of the bits.

    Examples
    --------
    Two kinds of rows have two features each, and votes for two labels. The defaults suit real data, and these settings
    only keep the example quick.

    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> model = sh.NeuralHashLDL(hidden=[], epochs=50).fit(X, y)
    >>> model.predict([[1, 0], [0, 1]]).round(1).tolist()
    [[0.9, 0.1], [0.2, 0.8]]
    >>> parts = model.explain([[0, 1]], n_neighbors=2)
    >>> parts["source"].tolist(), parts["id"].dropna().tolist()
    (['network', 'neighbor', 'neighbor', 'other neighbors'], [1, 3])
    """

    __module__ = "streamhash"
    takes_gaps = True

    def get_totals(self, ids: ArrayLike) -> np.ndarray:
        """Look up how many votes some stored rows have.

        Parameters
        ----------
        ids : array of any shape
            The ids, such as those from `kneighbors`.

        Returns
        -------
        array of the same shape
            The sum of each row's labels as they were given, or 0 where those were no counts.
        """
        return self._model.get(ids, ["totals"])[0]


class NeuralHashClassifier(ClassifierMixin, NeuralEstimator):
    """Predicts a class or a set of labels with a small network, and uses the stored rows as `NeuralHashLDL` does.

    The labels are a 1-D array of classes, as integers or text, a list of tags for each row, or a dense or sparse matrix
    of 0 and 1. There may be a million of them.

    Parameters
    ----------
    n_bits : int, default=256
        The length of a code, from 1 to 4096. A quarter of the bits describe the prediction.
    n_neighbors : int, default=64
        How many stored rows have a vote. With 0, the network predicts alone. `set_params` changes it with no refit.
    hidden : int, list of int or "auto", default="auto"
        The widths of the hidden layers. An empty list gives a linear model. "auto" chooses them on held-out rows.
    epochs : int or "auto", default="auto"
        How often the network goes through its rows. "auto" chooses that on held-out rows.
    max_samples : int, "auto" or None, default="auto"
        The most rows that the network learns from, drawn at random. Every row is indexed all the same. "auto" and
        None mean all rows, which take their own size on scratch disk.
    recall : float or "auto", default="auto"
        At 1, the search for neighbours is exact. Below 1, a large model searches more quickly, and finds at least this
        share of the true neighbours on average. With "auto", predictions search no harder than held-out rows show to
        be worthwhile, and `kneighbors` is exact. `set_params` changes it with no refit.
    random_state : int, Generator, RandomState or None, default=0
        The seed of the shuffle, the network and the directions of the bits.

    Examples
    --------
    The defaults suit real data, and these settings only keep the example quick.

    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, ["east", "north"] * 20
    >>> model = sh.NeuralHashClassifier(hidden=[], epochs=50).fit(X, y)
    >>> model.predict([[0, 1], [1, 0]]).tolist()
    ['north', 'east']
    >>> labels, scores = model.predict_top([[0, 1]], k=2)
    >>> labels.tolist(), scores.round().tolist()
    ([['north', 'east']], [[1.0, 0.0]])
    """

    __module__ = "streamhash"
    takes_gaps = True
    _label_kind = CLASSES

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.target_tags.single_output = tags.classifier_tags.multi_label = True
        return tags

    @property
    def classes_(self) -> np.ndarray:
        """The classes or tags in the order of `predict_proba`: those of the fit, and then those that have come since.

        For a matrix of label sets, they are the numbers of its columns.
        """
        head = self._model.head
        return head.names.copy() if head.labels.classes else np.arange(head.labels.count)

    def predict_proba(self, X: ArrayLike) -> Result:
        """Predict the probability of each class or label.

        With many labels, a result in memory that exceeds the budget is refused. `predict_top` gives the best ones.

        Parameters
        ----------
        X : array of shape (n_rows, n_features), frame or path
            The rows to ask about, dense or sparse. Columns go by name if they have any, and are treated as in the fit.

        Returns
        -------
        array of shape (n_rows, n_labels)
            The probabilities, in the order of `classes_`. A row of classes sums to 1. It is a Dask array if X is lazy.
        """
        return super().predict(X)

    def predict(self, X: ArrayLike) -> Result:
        """Predict each row's most probable class, or its set of labels.

        A set has the labels whose probability is above the threshold that gave the held-out rows the best micro-F1. If
        every row of the fit had a label, it also has the most probable one.

        Parameters
        ----------
        X : array of shape (n_rows, n_features), frame or path
            The rows to ask about, dense or sparse. Columns go by name if they have any, and are treated as in the fit.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_labels)
            The class of each row, or for label sets a 0 or a 1 for each label. With more than 10,000 labels, the sets
            are sparse, and have up to 100 each. It is a Dask array if `X` is lazy.
        """
        return self._model.decide(X, self._voters())

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> float:
        """Measure the share of rows whose class, or whose whole set of labels, is predicted.

        Parameters
        ----------
        X : array of shape (n_rows, n_features), frame or path
            The rows to ask about, dense or sparse. Columns go by name if they have any, and are treated as in the fit.
        y : array of shape (n_rows,) or (n_rows, n_labels)
            The true classes or label sets. A class that the model does not know counts as missed.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts. By default, all rows count alike.

        Returns
        -------
        float
            The accuracy. It runs from 0 to 1, and higher is better.
        """
        require_same_rows(X=X, y=y, sample_weight=sample_weight)
        true = _true_labels(self._model, y)
        columns = {"predictions": Column(as_reader(self.predict(X), "predictions")), "labels": true}
        weights = Ones(true.reader) if sample_weight is None else weight_reader(sample_weight)
        columns["weights"] = Column(weights, as_weights)
        with Rows(columns) as rows, progress.progress("Scoring", 1):
            right, total = rows.reduce(_weights_right, list(columns))
        if not total:
            raise ValueError("score needs a row with a positive weight.")
        return float(right / total)


def _true_labels(model: Model, y: ArrayLike) -> Column:
    """Return the class of each row, or its set as a sparse row."""
    head, has_classes = model.head, model.head.labels.kind == CLASSES
    if has_classes and (given := classes_for(model.schema, y)):
        if head.labels.column:
            return Column(given, partial(_named, dict(zip(head.labels.names or (), head.names, strict=True))))
        return Column(given, partial(_comparable_with, head.names))
    labels, reader = labels_for(model.schema, y, "the rows")
    true, names = Column(reader, SPARSE_CHECKS[CLASSES if has_classes else SETS]), Head(labels).names
    return true.then(lambda one_hot: names[one_hot.indices], 8) if has_classes else true


def _named(classes: dict[str, object], block: Block) -> np.ndarray:
    """Return the classes that some cells spell, and None for those that the model does not know."""
    found, which = distinct_classes(block)
    return np.array([classes.get(str(name)) for name in found], object)[which]


def _comparable_with(classes: np.ndarray, block: Block) -> np.ndarray:
    """Return true classes as objects. Refuse text for a model of numbers and the reverse, as none could match."""
    found, which = distinct_classes(block)
    (example,) = classes[:1].tolist()
    for number, value in enumerate(found):
        if isinstance(value, str) != isinstance(example, str):
            kind = "text" if isinstance(example, str) else "numbers"
            problem = f"is {value!r:.60}, but the model's classes are {kind}, such as {example!r:.60}. Convert them."
            raise BadRow("labels", int(np.argmax(which == number)), problem)
    return np.array(found, object)[which]


def _weights_right(predicted: Block, true: Block, weights: np.ndarray) -> tuple[float, float]:
    if is_sparse(true):  # which may have labels that the model lacks
        predicted = as_sparse_sets(predicted)
        n_shared = true[:, : predicted.shape[1]].multiply(predicted).sum(axis=1)
        return weights[(n_shared == true.sum(axis=1)) & (n_shared == predicted.sum(axis=1))].sum(), weights.sum()
    return weights[predicted == true].sum(), weights.sum()
