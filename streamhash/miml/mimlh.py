"""The estimator of Liu and Xu, "A Framework of Hashing for Multi-instance Multi-label Learning" (2015)."""

from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np

from streamhash import metrics
from streamhash.arrays.bags import as_bag_reader, as_instances
from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.values import as_label_sets
from streamhash.errors import one_of, whole_number
from streamhash.estimators.base import StoredEstimator, generator, require_features
from streamhash.index.codes import MAX_BITS
from streamhash.miml.stages import Stages
from streamhash.miml.training import MOST_MEDOIDS, Recipe, train
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.lazy import with_names
from streamhash.runtime.process import single_blas
from streamhash.runtime.results import Mapped, map_rows
from streamhash.runtime.rows import Rows
from streamhash.storage.generation import NewGeneration
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.manifest import Manifest

_AUTO_COST = 10.0  # gamma takes the data's scale out of the kernel, so one cost suits every scale


def _unless_auto(value: Any) -> Any:
    return None if isinstance(value, str) and value == "auto" else value


def _positive(name: str, value: Any) -> float | None:
    if isinstance(value, str) and value == "auto":
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a positive number or 'auto', but is {value!r}.")
    return float(value)


class MIMLH(StoredEstimator):
    """Describes a bag by its distances to medoid bags, and learns a score for each label from those.

    - `hashing`: "instance" measures distances between instances' codes, "bag" hashes the distances, and None
      does neither.
    - `learner`: "nn" is a linear layer with the ridge strength `alpha`. "svm" is a Gaussian-kernel SVM for
      each label, with `C` and `gamma`.
    - `hasher`: "wta" or "hyperplane". Either takes `n_hashes` × `window` bits, at most 4096.
    - `bag_distance`: "average" or "hausdorff".
    - `embed_labels` trains a second model on instances with their bag's labels appended.

    What is "auto" is chosen from the training data. The paper's method is `hasher="wta"`,
    `standardize=False` and `bag_distance="hausdorff"`.
    """

    def __init__(
        self,
        *,
        hashing: str | None = "instance",
        learner: str = "nn",
        hasher: str = "auto",
        standardize: bool | str = "auto",
        bag_distance: str = "average",
        embed_labels: bool = False,
        n_medoids: int | str = "auto",
        n_hashes: int = 256,
        window: int = 4,
        C: float | str = "auto",
        gamma: float | str = "auto",
        alpha: float | str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.hashing = hashing
        self.learner = learner
        self.hasher = hasher
        self.standardize = standardize
        self.bag_distance = bag_distance
        self.embed_labels = embed_labels
        self.n_medoids = n_medoids
        self.n_hashes = n_hashes
        self.window = window
        self.C = C
        self.gamma = gamma
        self.alpha = alpha
        self.random_state = random_state

    def _check_params(self) -> Recipe:
        n_hashes = whole_number("n_hashes", self.n_hashes, 1)
        window = whole_number("window", self.window, 2)
        whole_number("n_hashes × window", n_hashes * window, 1, MAX_BITS)
        return Recipe(
            hashing=one_of("hashing", self.hashing, "instance", "bag", None),
            learner=one_of("learner", self.learner, "nn", "svm"),
            hasher=_unless_auto(one_of("hasher", self.hasher, "auto", "wta", "hyperplane")),
            standardize=_unless_auto(one_of("standardize", self.standardize, "auto", True, False)),
            hausdorff=one_of("bag_distance", self.bag_distance, "average", "hausdorff") == "hausdorff",
            embed_labels=one_of("embed_labels", self.embed_labels, True, False),
            n_medoids=None if self.n_medoids == "auto" else whole_number("n_medoids", self.n_medoids, 1, MOST_MEDOIDS),
            n_hashes=n_hashes,
            window=window,
            cost=_positive("C", self.C) or _AUTO_COST,
            gamma=_positive("gamma", self.gamma),
            alpha=_positive("alpha", self.alpha),
            seed=int(generator(self.random_state).integers(2**32)),
        )

    def fit(
        self,
        bags: Any,
        y: Any,
        *,
        store: Location | None = None,
        overwrite: bool = False,
        storage_options: Options = None,
    ) -> Self:
        """Learn from `Bags` or a list of 2-D arrays, and one row of 0/1 or −1/+1 labels for each bag."""
        recipe, features, labels = self._check_params(), as_bag_reader(bags), as_matrix(y, "labels")
        if features.shape[0] != labels.shape[0] and not np.isnan(labels.shape[0]):
            raise ValueError(f"There are {features.shape[0]} bags, but labels have {labels.shape[0]} rows.")
        if not features.shape[0]:
            raise ValueError("There are 0 bags, and a fit needs at least 1.")
        target = NewGeneration(open_files(store, storage_options), overwrite)
        columns = {"features": Column(features, as_instances), "labels": Column(labels, as_label_sets)}
        with Rows(columns) as rows, progress.progress("Fitting", 2 + recipe.embed_labels), single_blas():
            stages, recipe = train(recipe, rows)
            hasher = recipe.hasher if recipe.hashing else None
            chosen = {"hasher": hasher, "standardize": recipe.standardize, "hausdorff": recipe.hausdorff}
            return self._publish(target, rows, Manifest(n_labels=labels.shape[1]), stages, chosen)

    def _rebuild(self, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Stages:
        return Stages.from_arrays(arrays, description["chosen"]["hausdorff"])

    def _map(self, bags: Any, method: Any, dtype: type) -> Any:
        snapshot = self._opened.snapshot
        reader = as_bag_reader(bags, self._description["feature_names"])
        stages = self._learned(snapshot)
        require_features(snapshot, reader, "the bags")
        job = Mapped(partial(method, stages), snapshot.manifest.n_labels, dtype, stages.bag_bytes)
        return with_names(map_rows(Column(reader, as_instances), job, "Predicting")[0], self.label_names_)

    def decision_function(self, bags: Any) -> Any:
        """A score for each bag and label: a Dask array if the instances are lazy, else a NumPy array."""
        return self._map(bags, Stages.scores, np.float64)

    def predict(self, bags: Any) -> Any:
        """1 for each label with a positive score, or for a bag's top label if it has none, and 0 elsewhere."""
        return self._map(bags, Stages.labels, np.int8)

    def score(self, bags: Any, y: Any) -> float:
        """The average precision of the labels' ranking, from 0 to 1."""
        return metrics.average_precision(as_matrix(y, "labels", self.label_names_), self.decision_function(bags))

    @property
    def hasher_(self) -> str | None:
        """The hash that was used, or None without hashing."""
        return self._description["chosen"]["hasher"]

    @property
    def standardize_(self) -> bool:
        """Whether the instances' columns were standardised."""
        return self._description["chosen"]["standardize"]
