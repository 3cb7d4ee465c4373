"""Estimators of bags. MIMLH is from Liu and Xu, "A Framework of Hashing for Multi-instance Multi-label Learning"."""

from collections.abc import Callable
from numbers import Real
from typing import Literal, Self

import numpy as np

from streamhash.arrays.blocks import ArrayLike, Result
from streamhash.arrays.inputs import require_same_rows
from streamhash.data.inputs import labels_for
from streamhash.encoders.mimlh.learn import MAX_MEDOIDS, Recipe, learn_mimlh
from streamhash.encoders.mimlh.stages import decide
from streamhash.errors import one_of, whole_number
from streamhash.estimators.base import Seed, StoredEstimator, generator
from streamhash.estimators.neural import NeuralEstimator
from streamhash.index.rows import MAX_BITS
from streamhash.learning.network.layers import CROSS_ENTROPY
from streamhash.metrics import mean_of, padded
from streamhash.model.model import Learn
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import map_rows
from streamhash.schema import SETS
from streamhash.storage.paths import Location, Options, open_files
from streamhash.storage.store import Store

Auto = Literal["auto"]

_AUTO_COST = 10.0  # gamma takes the data's scale out of the kernel, so one cost suits every scale


def _positive(name: str, value: object) -> float | None:
    """Return a positive number as a float, and "auto" as None."""
    if isinstance(value, str) and value == "auto":
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be a positive number or 'auto', but is {value!r}.")
    return float(value)


class BagEstimator(StoredEstimator):
    """An estimator that gives each label of a bag, and of each of its instances, a score."""

    takes_bags = True
    _label_kind = SETS

    def decision_function(self, bags: ArrayLike) -> Result:
        """Score each label of each bag.

        Parameters
        ----------
        bags : Bags, list of 2-D arrays, frame or path
            Each has a row for each instance. A table also needs the column of bags that the fit had.

        Returns
        -------
        array of shape (n_bags, n_labels)
            The scores. A positive one speaks for the label, and a network's is the logarithm of its odds. It is a Dask
            array if the instances are lazy, and otherwise a NumPy array.
        """
        raise NotImplementedError

    def predict(self, bags: ArrayLike) -> Result:
        """Give each bag its set of labels.

        `MIMLH` gives the labels with a positive score, or the top one if there is none and the model has several. A
        network gives those above a threshold from held-out bags, and the top one if every bag of the fit had a label.

        Parameters
        ----------
        bags : Bags, list of 2-D arrays, frame or path
            Each has a row for each instance. A table also needs the column of bags that the fit had.

        Returns
        -------
        array of shape (n_bags, n_labels)
            A 1 for each label that a bag gets, and else a 0. It is a Dask array if the instances are lazy.
        """
        raise NotImplementedError

    def instance_scores(self, bags: ArrayLike) -> Result:
        """Say how strongly each instance speaks for each label.

        Parameters
        ----------
        bags : Bags, list of 2-D arrays, frame or path
            Each has a row for each instance. A table also needs the column of bags that the fit had.

        Returns
        -------
        array of shape (n_instances, n_labels)
            The scores of the instances of all bags, in their order. Each is about the score of a bag of such instances
            alone. It is a Dask array if the instances are lazy, and otherwise a NumPy array.
        """
        return self._model.score_instances(bags)

    def score(self, bags: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> float:
        """Measure how well the scores rank each bag's labels or, if there is only one label, the bags.

        Parameters
        ----------
        bags : Bags, list of 2-D arrays, frame or path
            Each has a row for each instance. A table also needs the column of bags that the fit had.
        y : array of shape (n_bags, n_labels)
            Their true labels, as 0/1 or −1/+1.
        sample_weight : array of shape (n_bags,), optional
            How much each bag counts. By default, all bags count alike.

        Returns
        -------
        float
            The average precision. It runs from 0 to 1, and higher is better.
        """
        require_same_rows(bags=bags, y=y, sample_weight=sample_weight)
        known, labels = labels_for(self._model.schema, y, None)
        ranking = getattr(self, "predict_proba", self.decision_function)  # the logarithm of extreme odds is cut off
        return mean_of("average_precision", labels, padded(ranking(bags), known.count, 0), sample_weight)


class MIMLH(BagEstimator):
    """Describes a bag by its distances to medoid bags, and learns a score for each label from those.

    Whatever is "auto" is chosen from the training data. The paper's method is `hasher="wta"`, `standardize=False`
    and `bag_distance="hausdorff"`.

    Parameters
    ----------
    hashing : {"instance", "bag", None}, default="instance"
        "instance" measures distances between the instances' codes, "bag" hashes a bag's distances to the medoids,
        and None does neither.
    learner : {"nn", "svm"}, default="nn"
        "nn" is a linear layer. "svm" is a Gaussian-kernel SVM for each label, or beyond 4000 bags least squares
        on that kernel.
    hasher : {"auto", "wta", "hyperplane"}, default="auto"
        Winner-take-all codes keep only the order of the features. Hyperplanes keep their levels too.
    standardize : bool or "auto", default="auto"
        Whether to give every column of the instances the same variance.
    bag_distance : {"average", "hausdorff"}, default="average"
        The mean, or the largest, of the distances from each instance to the nearest one of the other bag.
    embed_labels : bool, default=False
        Whether to train a second model on instances with their bag's labels appended.
    n_medoids : int or "auto", default="auto"
        The number of medoids, which are typical bags of the fit. It is at most 4000. "auto" is 40% of the bags for "nn"
        and 20% for "svm", up to 512.
    n_hashes : int, default=256
        The number of hashes in a code. With either hasher, a code has `n_hashes` × `window` bits, at most 4096.
    window : int, default=4
        How many values compete in one winner-take-all hash.
    C : float or "auto", default="auto"
        The SVM's cost of a margin violation. "auto" is 10.
    gamma : float or "auto", default="auto"
        The SVM's kernel is exp(−gamma × d²). "auto" is one over the mean of d².
    alpha : float or "auto", default="auto"
        The ridge strength of the linear layer. "auto" goes by generalised cross-validation.
    random_state : int, Generator, RandomState or None, default=0
        The seed of the sample, the hashes and the clustering.

    Examples
    --------
    Each bag is a picture with two things in it. Its labels say whether it has a cat, and whether it has a dog.

    >>> import numpy as np
    >>> import streamhash as sh
    >>> cat, dog, grass = [1, 0, 0], [0, 1, 0], [0, 0, 1]
    >>> noise = np.random.default_rng(0).normal(0, 0.1, (60, 2, 3))
    >>> bags = list(noise + [[cat, grass], [dog, grass], [cat, dog]] * 20)
    >>> model = sh.MIMLH().fit(bags, [[1, 0], [0, 1], [1, 1]] * 20)
    >>> model.predict([[grass, dog], [dog, cat]]).tolist()
    [[0, 1], [1, 1]]
    """

    __module__ = "streamhash"

    def __init__(
        self,
        *,
        hashing: str | None = "instance",
        learner: str = "nn",
        hasher: str = "auto",
        standardize: bool | Auto = "auto",
        bag_distance: str = "average",
        embed_labels: bool = False,
        n_medoids: int | Auto = "auto",
        n_hashes: int = 256,
        window: int = 4,
        C: float | Auto = "auto",
        gamma: float | Auto = "auto",
        alpha: float | Auto = "auto",
        random_state: Seed = 0,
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

    def _learner(self) -> tuple[Learn, int]:
        n_hashes = whole_number("n_hashes", self.n_hashes, 1)
        window = whole_number("window", self.window, 2)
        whole_number("n_hashes × window", n_hashes * window, 1, MAX_BITS)
        hasher = one_of("hasher", self.hasher, "auto", "wta", "hyperplane")
        standardize = one_of("standardize", self.standardize, "auto", True, False)
        recipe = Recipe(
            hashing=one_of("hashing", self.hashing, "instance", "bag", None),
            learner=one_of("learner", self.learner, "nn", "svm"),
            hasher=None if hasher == "auto" else hasher,
            standardize=None if standardize == "auto" else bool(standardize),
            hausdorff=one_of("bag_distance", self.bag_distance, "average", "hausdorff") == "hausdorff",
            embed_labels=one_of("embed_labels", self.embed_labels, True, False),
            n_medoids=None if self.n_medoids == "auto" else whole_number("n_medoids", self.n_medoids, 1, MAX_MEDOIDS),
            n_hashes=n_hashes,
            window=window,
            cost=_positive("C", self.C) or _AUTO_COST,
            gamma=_positive("gamma", self.gamma),
            alpha=_positive("alpha", self.alpha),
        )
        return lambda rows, _: learn_mimlh(rows, recipe, generator(self.random_state)), 3 if self.embed_labels else 2

    def fit(
        self,
        bags: ArrayLike,
        y: ArrayLike,
        *,
        store: Location | None = None,
        overwrite: bool = False,
        storage_options: Options = None,
    ) -> Self:
        """Learn to score the labels of bags.

        Parameters
        ----------
        bags : Bags or list of 2-D arrays
            Each bag has the shape (n_instances, n_features), with at least one instance. The instances may be sparse,
            or on disk.
        y : array of shape (n_bags, n_labels)
            The labels, as 0/1 or −1/+1.
        store : path or URL, optional
            Where to keep the model. Without it, the model lives in memory.
        overwrite : bool, default=False
            Whether to replace a store that is already there. If not, that is a `FileExistsError`.
        storage_options : dict, optional
            The settings of an object store, such as its `endpoint`. By default they come from the environment.

        Returns
        -------
        MIMLH
            The estimator itself, fitted.
        """
        return self._fit(Store.create(open_files(store, storage_options), overwrite), bags, y)

    def _map(self, bags: ArrayLike, finish: Callable[..., np.ndarray], dtype: type) -> Result:
        model = self._model
        scores = model.features(bags).then(model.encoder.predict, model.encoder.row_bytes)
        return map_rows(scores, finish, Output(model.schema.n_labels, dtype), "Predicting", 0, model.schema.label_names)

    def decision_function(self, bags: ArrayLike) -> Result:
        return self._map(bags, np.asarray, np.float64)

    def predict(self, bags: ArrayLike) -> Result:
        return self._map(bags, decide, np.int8)

    @property
    def hasher_(self) -> str | None:
        """The hash that was used: "wta" or "hyperplane", or None without hashing."""
        return self._model.fitted.chosen["hasher"]

    @property
    def standardize_(self) -> bool:
        """Whether the instances' columns were standardised."""
        return self._model.fitted.chosen["standardize"]


class NeuralHashMIML(BagEstimator, NeuralEstimator):
    """Predicts the labels of bags, says which instances caused them, and finds the stored bags that are alike.

    One network scores each instance, and a bag's score is their soft maximum. Another looks at the bag as a whole.
    Held-out bags decide for each label how far each is trusted, and how far near stored bags are blended in.

    Wherever a method that it shares with `NeuralHashLDL` speaks of rows, it takes bags: `Bags`, or a list of 2-D
    arrays. The labels are a list of tags for each bag, or 0/1 or −1/+1 of the shape (n_bags, n_labels).

    Parameters
    ----------
    n_bits : int, default=256
        The length of a bag's code, from 1 to 4096.
    n_neighbors : int, default=64
        How many stored bags have a vote. With 0, the networks predict alone. `set_params` changes it with no refit.
    hidden : int, list of int or "auto", default="auto"
        The widths of the hidden layers. An empty list gives none. "auto" lets the fit choose them.
    epochs : int or "auto", default="auto"
        How often the networks go through their bags. "auto" lets the fit choose that.
    max_samples : int, "auto" or None, default="auto"
        The most bags that the networks learn from, drawn at random. Every bag is indexed all the same. "auto" and
        None mean all bags, which take their own size on scratch disk.
    recall : float or "auto", default="auto"
        At 1, the search for neighbours is exact. Below 1, a large model searches more quickly, and finds at least this
        share of the true neighbours on average. With "auto", predictions search no harder than held-out rows show to
        be worthwhile, and `kneighbors` is exact. `set_params` changes it with no refit.
    random_state : int, Generator, RandomState or None, default=0
        The seed of the shuffle, the networks and the directions of the bits.

    Examples
    --------
    Each bag is a picture with two things in it. Its labels say whether it has a cat, and whether it has a dog. The
    defaults suit real data, and these settings only keep the example quick.

    >>> import streamhash as sh
    >>> cat, dog, grass = [1, 0, 0], [0, 1, 0], [0, 0, 1]
    >>> bags, y = [[cat, grass], [dog, grass], [cat, dog]] * 20, [[1, 0], [0, 1], [1, 1]] * 20
    >>> model = sh.NeuralHashMIML(hidden=[], epochs=50).fit(bags, y)
    >>> model.predict([[grass, dog], [dog, cat]]).tolist()
    [[0, 1], [1, 1]]
    >>> model.instance_scores([[grass, dog, cat]]).argmax(axis=0).tolist()  # the top instance for each label
    [2, 1]
    """

    __module__ = "streamhash"

    def predict_proba(self, bags: ArrayLike) -> Result:
        """Predict the probability of each label of each bag.

        Parameters
        ----------
        bags : Bags, list of 2-D arrays, frame or path
            Each has a row for each instance. A table also needs the column of bags that the fit had.

        Returns
        -------
        array of shape (n_bags, n_labels)
            The probabilities, each from 0 to 1. It is a Dask array if the instances are lazy.
        """
        return self._model.predict(bags, self._voters())

    def decision_function(self, bags: ArrayLike) -> Result:
        model = self._model
        return model.predict(bags, self._voters(), (CROSS_ENTROPY.scores_of, Output(model.schema.n_labels, np.float64)))

    def predict(self, bags: ArrayLike) -> Result:
        return self._model.decide(bags, self._voters())
