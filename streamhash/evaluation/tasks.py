"""What cross-validation does differently for distributions and for bags."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from streamhash.arrays.bags import as_instances
from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.readers import Reader
from streamhash.arrays.values import as_distributions, as_features, as_label_sets, require_finite
from streamhash.datasets.bags import Bags, as_bag_reader, holds_bags
from streamhash.estimators.base import StoredEstimator
from streamhash.learning.sampling import take_sample
from streamhash.measures import DISTRIBUTION_MEASURES, RANKING_MEASURES, means
from streamhash.miml.learners import decide
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows


class Task:
    """Rows with label distributions."""

    measures = DISTRIBUTION_MEASURES
    prepare_features: Callable[[Any], Any] = staticmethod(as_features)
    prepare_labels: Callable[[Any], Any] = staticmethod(as_distributions)

    def readers(self, X: Any, y: Any) -> tuple[Reader, Reader]:
        return as_matrix(X, "features"), as_matrix(y, "labels")

    def _rows(self, features: Reader, labels: Reader) -> Rows:
        return Rows(
            {"features": Column(features, self.prepare_features), "labels": Column(labels, self.prepare_labels)}
        )

    def check(self, features: Reader, labels: Reader) -> int:
        """Name any bad row by its place in the data, which a fold would not know. Returns the number of rows."""
        with self._rows(features, labels) as rows:
            if rows.n < 2:
                raise ValueError(f"Cross-validation needs at least 2 rows, but there are {rows.n}.")
            rows.reduce(_check, ["features", "labels"])
            return rows.n

    def loaded(self, features: Reader, labels: Reader) -> list[Any]:
        """The rows in memory, for an estimator from another library."""
        with self._rows(features, labels) as rows:
            return take_sample(rows, np.arange(rows.n))

    def measure(self, model: Any, features: Any, labels: Any) -> list[float]:
        predicted = model.predict(features)
        if not isinstance(model, StoredEstimator):  # a plain regression can leave the simplex
            predicted = np.maximum(np.asarray(predicted), 2.0**-52)
        return means(self.measures, labels, predicted)

    def _measure_constant(self, labels: Reader, mean: np.ndarray) -> list[float]:
        return means(self.measures, labels, _Repeated(mean, labels))

    def baseline(self, train: Reader, test: Reader) -> list[float]:
        start = time.perf_counter()
        with Rows({"labels": Column(train, self.prepare_labels)}) as rows:
            mean = rows.reduce(_column_sums, ["labels"]) / rows.n
        fitted = time.perf_counter()
        return [*self._measure_constant(test, mean), fitted - start, time.perf_counter() - fitted]


def _check(features: Any, labels: np.ndarray) -> int:
    require_finite(features)
    return 0


def _column_sums(labels: np.ndarray) -> np.ndarray:
    return labels.sum(axis=0)


class _Repeated(Reader):
    """One row, as many times as `like` has rows."""

    in_memory = False

    def __init__(self, row: np.ndarray, like: Reader) -> None:
        self.array, self.shape, self.dtype = row, like.shape, row.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.tile(self.array, (stop - start, 1))


class _BagTask(Task):
    """Bags with label sets. The baseline scores each label by how common it is."""

    measures = ("hamming_loss", *RANKING_MEASURES)
    prepare_features = staticmethod(as_instances)
    prepare_labels = staticmethod(as_label_sets)

    def readers(self, X: Any, y: Any) -> tuple[Reader, Reader]:
        return as_bag_reader(X), as_matrix(y, "labels")

    def loaded(self, features: Reader, labels: Reader) -> list[Any]:
        block, sets = super().loaded(features, labels)
        return [Bags(block.instances, block.offsets), sets.astype(np.int8)]

    def measure(self, model: Any, features: Any, labels: Any) -> list[float]:
        return means(self.measures, labels, model.decision_function(features), decide)

    def _measure_constant(self, labels: Reader, mean: np.ndarray) -> list[float]:
        return means(self.measures, labels, _Repeated(2 * mean - 1, labels), decide)


def task_for(X: Any) -> Task:
    return _BagTask() if holds_bags(X) else Task()
