"""From a bag's description to a score for each label."""

from typing import NamedTuple

import numpy as np

from streamhash.arrays.types import Arrays
from streamhash.hashing.encoder import Spec
from streamhash.learning.landmarks import Landmarks
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_threads


class Scorer(NamedTuple):
    """A linear map of the description, or of its Gaussian-kernel similarity to support points."""

    weights: np.ndarray
    intercept: np.ndarray
    support: Landmarks | None = None

    def __call__(self, described: np.ndarray) -> np.ndarray:
        if self.support is None:
            return described @ self.weights + self.intercept
        scores = [self.support(described[batch]) @ self.weights for batch in self.support.batches(described)]
        return np.concatenate(scores) + self.intercept

    def arrays(self) -> Arrays:
        """Return the arrays that are stored."""
        arrays = {"weights": self.weights, "intercept": self.intercept}
        return arrays if self.support is None else arrays | self.support.arrays()

    def spec(self) -> Spec:
        """Return the JSON that is stored with them."""
        return {"kind": "linear" if self.support is None else "kernel"}

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> "Scorer":
        """Make a stored scorer again."""
        support = Landmarks.from_arrays(arrays) if spec["kind"] == "kernel" else None
        return cls(arrays["weights"], arrays["intercept"], support)


def gaussian_kernel(points: np.ndarray, gamma: float | None) -> Landmarks:
    """Return exp(−γd²) against the points. By default γ makes the mean squared distance count as 1."""
    if gamma is None:
        mean_square = 2 * points.var(axis=0).sum()
        gamma = 1 / mean_square if mean_square else 1.0
    return Landmarks(points, points.mean(axis=0), np.full(points.shape[1], np.sqrt(gamma)))


def exact_svms(described: np.ndarray, labels: np.ndarray, cost: float, gamma: float | None) -> Scorer:
    """Fit a scikit-learn SVM for each label, on one kernel matrix. A label that never varies scores −1 or +1."""
    from sklearn.svm import SVC

    kernel, matrix = gaussian_kernel(described, gamma), np.empty((len(described), len(described)))
    for batch in kernel.batches(described):
        matrix[batch] = kernel(described[batch])
    weights, intercept = np.zeros(labels.shape), np.where(labels[0], 1.0, -1.0)
    budget = current_budget()
    cache_bytes = max(budget.batch, min(matrix.nbytes // 2, budget.search_state))  # libsvm keeps rows as float32

    def fit(label: int) -> None:
        if labels[:, label].any() and not labels[:, label].all():
            svm = SVC(C=cost, kernel="precomputed", cache_size=cache_bytes / 2**20).fit(matrix, labels[:, label])
            weights[svm.support_, label], intercept[label] = svm.dual_coef_[0], svm.intercept_[0]

    in_threads(fit, range(labels.shape[1]), budget.tasks_at_once(cache_bytes))
    used = np.count_nonzero(weights, axis=1) > 0
    used[0] = True  # a kernel needs a point, even if no label varies
    return Scorer(weights[used], intercept, Landmarks(described[used], kernel.origin, kernel.scale))


def decide(scores: np.ndarray) -> np.ndarray:
    """Choose every label with a positive score, or the top one if there is none. A lone label is a yes or a no."""
    chosen = scores > 0
    if scores.shape[1] > 1:
        chosen[np.arange(len(scores)), scores.argmax(axis=1)] = True
    return chosen.astype(np.int8)
