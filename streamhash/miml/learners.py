"""From a bag's description to a score for each label."""

from typing import NamedTuple

import numpy as np

from streamhash.learning.landmarks import Landmarks
from streamhash.runtime.budget import batches
from streamhash.runtime.threads import in_threads


class Scorer(NamedTuple):
    """A linear map of the description, or of its Gaussian-kernel similarity to support points."""

    weights: np.ndarray
    intercept: np.ndarray
    support: Landmarks | None = None

    def __call__(self, described: np.ndarray) -> np.ndarray:
        runs = (described[run] for run in batches(len(described), len(self.weights)))
        return (
            np.concatenate([(self.support(run) if self.support else run) @ self.weights for run in runs])
            + self.intercept
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "intercept": self.intercept} | (self.support.arrays() if self.support else {})

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Scorer":
        return cls(arrays["weights"], arrays["intercept"], Landmarks.from_arrays(arrays) if "scale" in arrays else None)


def gaussian_kernel(points: np.ndarray, gamma: float | None) -> Landmarks:
    """exp(−γd²) against the points. By default γ makes the mean squared distance count as 1."""
    gamma = gamma or 1 / (2 * points.var(axis=0).sum() or 1)
    return Landmarks(points, points.mean(axis=0), np.full(points.shape[1], np.sqrt(gamma)))


def exact_svms(described: np.ndarray, labels: np.ndarray, cost: float, gamma: float | None) -> Scorer:
    """One scikit-learn SVM for each label, on one kernel matrix. A label that never varies scores −1 or +1."""
    from sklearn.svm import SVC

    kernel = gaussian_kernel(described, gamma)
    matrix = kernel(described)
    weights = np.zeros(labels.shape)
    intercept = np.where(labels[0], 1.0, -1.0)

    def fit(label: int) -> None:
        if labels[:, label].any() and not labels[:, label].all():
            svm = SVC(C=cost, kernel="precomputed").fit(matrix, labels[:, label])
            weights[svm.support_, label], intercept[label] = svm.dual_coef_[0], svm.intercept_[0]

    in_threads(fit, range(labels.shape[1]))
    used = np.count_nonzero(weights, axis=1) > 0
    used[0] = True
    return Scorer(weights[used], intercept, Landmarks(described[used], kernel.origin, kernel.scale))


def decide(scores: np.ndarray) -> np.ndarray:
    """Every label with a positive score, or the top one if there is none. A lone label is a yes or a no."""
    chosen = scores > 0
    if scores.shape[1] > 1:
        chosen[np.arange(len(scores)), scores.argmax(axis=1)] = True
    return chosen.astype(np.int8)
