"""What the estimators of label distributions share."""

from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.types import ArrayLike
from streamhash.estimators.heads import Distributions
from streamhash.estimators.indexed import IndexedEstimator
from streamhash.measures import mean_of


class HashedLDL(IndexedEstimator):
    """Predicts the mean distribution of a row's Hamming neighbours."""

    _head_class = Distributions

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
        return mean_of("intersection", as_matrix(y, "labels", self.label_names_), self.predict(X), sample_weight)
