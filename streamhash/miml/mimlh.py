"""The estimator of Liu and Xu, "A Framework of Hashing for Multi-instance Multi-label Learning" (2015)."""

from collections.abc import Collection
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from streamhash.arrays.bags import as_instances
from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.types import ArrayLike
from streamhash.datasets.bags import as_bag_reader
from streamhash.errors import one_of, whole_number
from streamhash.estimators.base import Learned, StoredEstimator, generator, require_features
from streamhash.estimators.heads import LabelSets
from streamhash.hashing.encoder import Spec
from streamhash.index.codes import MAX_BITS
from streamhash.measures import mean_of
from streamhash.miml.stages import Stages
from streamhash.miml.training import MOST_MEDOIDS, Recipe, train
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import map_rows
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.manifest import Description, Manifest
from streamhash.storage.transaction import Transaction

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

    takes_bags = True
    _head_class = LabelSets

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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _check_params(self) -> None:
        generator(self.random_state)
        self._recipe(0)

    def _passes(self) -> int:
        return 3 if self.embed_labels else 2

    def _recipe(self, seed: int) -> Recipe:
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
            seed=seed,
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
        return self._fit(bags, y, None, Transaction.replacing(open_files(store, storage_options), overwrite))

    def _fit(self, X: Any, y: Any, ids: Any, transaction: Transaction) -> Self:
        """A model of bags keeps no rows, so it has no use for their ids or files."""
        self._check_params()
        head, features = self._head_class(), as_bag_reader(X)
        columns = {"features": Column(features, as_instances), "labels": head.column(y)}
        labels = columns["labels"].reader
        if features.shape[0] != labels.shape[0] and not np.isnan(labels.shape[0]):
            raise ValueError(f"There are {features.shape[0]} bags, but labels have {labels.shape[0]} rows.")
        if not features.shape[0]:
            raise ValueError("There are 0 bags, and a fit needs at least 1.")
        with Rows(columns) as rows:
            return self._learn_and_commit(rows, head, Manifest(n_labels=labels.shape[1]), transaction)

    def _learn(self, rows: Rows) -> Learned:
        stages, recipe = train(self._recipe(int(generator(self.random_state).integers(2**32))), rows)
        hasher = recipe.hasher if recipe.hashing else None
        return Learned(stages, {"hasher": hasher, "standardize": recipe.standardize, "hausdorff": recipe.hausdorff})

    def _spec_of_first_release(self, description: Description, names: Collection[str]) -> Spec:
        return {"kind": Stages.kind, "hausdorff": description["chosen"]["hausdorff"]}

    def _map(self, bags: Any, method: Any, dtype: type) -> Any:
        snapshot = self._opened.snapshot
        reader = as_bag_reader(bags, self._description["feature_names"])
        stages, output = self._encoder(snapshot), Output(snapshot.manifest.n_labels, dtype)
        require_features(snapshot, reader, "the bags")
        column = Column(reader, as_instances)
        return map_rows(column, partial(method, stages), output, "Predicting", stages.row_bytes, self.label_names_)

    def decision_function(self, bags: Any) -> Any:
        """A score for each bag and label: a Dask array if the instances are lazy, else a NumPy array."""
        return self._map(bags, Stages.predict, np.float64)

    def predict(self, bags: Any) -> Any:
        """1 for each label with a positive score, or for a bag's top label if it has none, and 0 elsewhere."""
        return self._map(bags, Stages.labels, np.int8)

    def score(self, bags: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> float:
        """Measure how well the scores rank each bag's labels or, if there is only one label, the bags.

        Parameters
        ----------
        bags : Bags or list of 2-D arrays
            The bags.
        y : array of shape (n_bags, n_labels)
            Their true labels, as 0/1 or −1/+1.
        sample_weight : array of shape (n_bags,), optional
            How much each bag counts.

        Returns
        -------
        float
            The average precision, from 0 to 1.
        """
        labels = as_matrix(y, "labels", self.label_names_)
        return mean_of("average_precision", labels, self.decision_function(bags), sample_weight)

    @property
    def hasher_(self) -> str | None:
        """The hash that was used, or None without hashing."""
        return self._description["chosen"]["hasher"]

    @property
    def standardize_(self) -> bool:
        """Whether the instances' columns were standardised."""
        return self._description["chosen"]["standardize"]
