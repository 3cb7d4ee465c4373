"""Measure a model that has been fitted, on rows whose labels are known."""

from streamhash.arrays.types import ArrayLike
from streamhash.estimators.base import StoredEstimator
from streamhash.estimators.columns import fitted_labels, require_labels
from streamhash.evaluation.tasks import task_class_of


def measure(model: StoredEstimator, X: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike = None) -> dict[str, float]:
    """Take all measures that suit a fitted model, in one pass over its predictions.

    Parameters
    ----------
    model : fitted estimator
        One of streamhash's.
    X : array of shape (n_rows, n_features), or bags
        Whatever the model's `predict` takes.
    y : array of shape (n_rows, n_labels) or (n_rows,)
        The true labels. If both they and the model's have names, they are matched by name.
    sample_weight : array of shape (n_rows,), optional
        How much each row counts.

    Returns
    -------
    dict
        The measures that `evaluate` shows, by their names in `metrics`. One that no row counts for is NaN.

    Examples
    --------
    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> model = sh.BCLDL(n_bits=8).fit(X, y)
    >>> measures = sh.measure(model, [[1, 0]], [[7, 3]])
    >>> round(measures["chebyshev"], 2), round(measures["intersection"], 2)
    (0.2, 0.8)
    """
    if not isinstance(model, StoredEstimator):
        raise TypeError(f"model must be a fitted streamhash estimator, not {type(model).__name__}.")
    snapshot, task = model._opened.snapshot, task_class_of(model)
    labels = model._head(snapshot).column(fitted_labels(snapshot, y), model.label_names_).reader
    require_labels(snapshot, labels, "the rows")
    return dict(zip(task.measures_for(labels.shape[1]), task.measure(model, X, labels, sample_weight), strict=True))
