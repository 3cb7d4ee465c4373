"""Classes and label sets from a network, corrected by near stored rows."""

from functools import partial

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from streamhash.arrays.classes import ClassesAsLabels, distinct_classes
from streamhash.arrays.inputs import as_reader
from streamhash.arrays.readers import Ones
from streamhash.arrays.types import ArrayLike, Block, Result
from streamhash.arrays.values import BadRow
from streamhash.errors import warn
from streamhash.estimators.base import Learned
from streamhash.estimators.columns import fitted_classes, require_labels
from streamhash.estimators.neural.base import NeuralEstimator
from streamhash.estimators.neural.classes import BlendedClasses, class_reader
from streamhash.index.schema import Weights
from streamhash.index.snapshot import Snapshot
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows
from streamhash.runtime.planner import Output


class NeuralHashClassifier(ClassifierMixin, NeuralEstimator):
    """Predicts a class or a set of labels with a small network, which the nearest stored rows overrule.

    It works as `NeuralHashLDL` does. The labels are either a 1-D array of up to 10,000 classes, as integers or text,
    or a 2-D array of 0 and 1 with a column for each label.

    Parameters
    ----------
    n_bits, n_neighbors, hidden, epochs, max_samples, recall, random_state
        As for `NeuralHashLDL`.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(500, 2))
    >>> model = NeuralHashClassifier().fit(X, np.where(X[:, 0] > 0, "east", "west"))
    >>> model.predict([[2, 0], [-2, 0]]).tolist()
    ['east', 'west']
    """

    _head_class = BlendedClasses

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.single_output = tags.classifier_tags.multi_label = True
        return tags

    def _learn(self, rows: Rows) -> Learned:
        labels = rows.columns["labels"].reader
        if labels.shape[1] == 1 and (isinstance(labels, ClassesAsLabels) or labels.class_name):
            warn("The labels have only one class, so every prediction will be that class.")
        return super()._learn(rows)

    @property
    def classes_(self) -> np.ndarray:
        """The classes, in the order of the columns of `predict_proba`. For label sets, the numbers of the labels."""
        snapshot = self._opened.snapshot
        classes = self._classes(snapshot)
        return np.arange(snapshot.manifest.n_labels) if classes is None else classes.copy()

    def _classes(self, snapshot: Snapshot) -> np.ndarray | None:
        classes = snapshot.manifest.description["head"].get("classes")
        if classes is None:
            return None
        return snapshot.for_generation(
            "classes", lambda: np.array(classes, object if isinstance(classes[0], str) else None)
        )

    def predict_proba(self, X: ArrayLike) -> Result:
        """Predict the probability of each class or label.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            If both its columns and the model's have names, they are matched by name.

        Returns
        -------
        array of shape (n_rows, n_labels)
            A Dask array if X is lazy, and else a NumPy array. For classes, each row sums to 1.
        """
        return super().predict(X)

    def predict(self, X: ArrayLike) -> Result:
        """Predict each row's most probable class, or its set of labels.

        A set has the labels whose probability is above a half. If every row of the fit had a label, it also has the
        most probable one.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            If both its columns and the model's have names, they are matched by name.

        Returns
        -------
        array of shape (n_rows,), or for label sets of 0 and 1 with the shape (n_rows, n_labels)
            A Dask array if X is lazy, and else a NumPy array.
        """
        snapshot = self._opened.snapshot
        classes = self._classes(snapshot)
        if classes is None:
            return self._predict_sets(snapshot, X)
        return self._from_predictions(snapshot, X, partial(_most_probable, classes), Output(1, classes.dtype))[:, 0]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> float:
        """Measure the share of rows whose class, or whose whole set of labels, is predicted.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            The features.
        y : array of shape (n_rows,) or (n_rows, n_labels)
            The true classes or label sets. A class that the model does not know counts as missed.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts.

        Returns
        -------
        float
            From 0 to 1. Higher is better.
        """
        snapshot = self._opened.snapshot
        y = fitted_classes(snapshot, y)
        classes, given = self._classes(snapshot), class_reader(y)
        if classes is not None and given is not None:
            true = Column(given, partial(_comparable_with, classes))
        else:
            true = self._head(snapshot).column(y, self.label_names_)
            require_labels(snapshot, true.reader, "the rows")
            true = true if classes is None else true.then(partial(_class_of, classes), 8)
        predicted = Column(as_reader(self.predict(X), "predictions"), np.asarray)
        weights = Weights().column(Ones(true.reader) if sample_weight is None else sample_weight)
        with (
            Rows({"predictions": predicted, "labels": true, "weights": weights}) as rows,
            progress.progress("Scoring", 1),
        ):
            right, total = rows.reduce(_weights_right, ["predictions", "labels", "weights"])
        if not total:
            raise ValueError("score needs a row with a positive weight.")
        return float(right / total)


def _class_of(classes: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return classes[probabilities.argmax(axis=1)]


def _most_probable(classes: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return _class_of(classes, probabilities)[:, None]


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


def _weights_right(predicted: np.ndarray, true: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    right = predicted == true
    return weights[right if right.ndim == 1 else right.all(axis=1)].sum(), weights.sum()
