"""What the estimators of label distributions share."""

from typing import ClassVar

from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.types import ArrayLike
from streamhash.errors import warn
from streamhash.estimators.columns import fitted_labels, warn_of_new_labels
from streamhash.estimators.heads import Distributions, Head
from streamhash.estimators.indexed import IndexedEstimator
from streamhash.measures import mean_of
from streamhash.runtime.passes import Rows


def warn_of_class_column(rows: Rows) -> None:
    """Warn if the labels are a single column, in which every row's share is 1."""
    if rows.columns["labels"].reader.shape[1] == 1:
        warn(
            "The labels have one column, which is no distribution: every prediction will be 1. For classes, give a "
            "0/1 column for each, as pandas.get_dummies does. For a share p, give the columns p and 1 − p."
        )


class HashedLDL(IndexedEstimator):
    """Predicts the mean distribution of a row's Hamming neighbours."""

    _head_class: ClassVar[type[Head]] = Distributions

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> float:
        """Measure the predictions by their mean intersection with the true distributions.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            The features.
        y : array of shape (n_rows, n_labels)
            The true distributions.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts.

        Returns
        -------
        float
            From 0 to 1. Higher is better.
        """
        labels = as_matrix(fitted_labels(self._opened.snapshot, y), "labels", self.label_names_)
        warn_of_new_labels(self._opened.snapshot, labels)
        return mean_of("intersection", labels, self.predict(X), sample_weight)
