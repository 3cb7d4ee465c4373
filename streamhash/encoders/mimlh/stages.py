"""MIMLH's encoder: stages that describe a bag by its distances to medoid bags, and score its labels from that."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from streamhash.arrays.blocks import Arrays, BagBlock, Matrix, is_sparse
from streamhash.arrays.offsets import pack
from streamhash.encoders.base import Encoder, Spec, rebuild_encoder
from streamhash.encoders.wta import WTAHash
from streamhash.kernels.bags import Pairing, pair_codes, pair_distances
from streamhash.kernels.jit import frozen
from streamhash.kernels.tiles import to_tiles
from streamhash.learning.landmarks import Landmarks
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_threads

_MAX_CODE_WORDS = 64

_Stored = tuple[Spec, Arrays]  # of a part of a stage


def bag_batches(bags: BagBlock, bag_width: int, added_columns: int = 0) -> list[slice]:
    """Cut bags into batches that stay small with `bag_width` numbers for each, and their instances' codes.

    `added_columns` are appended to each instance. No bags give one empty batch.
    """
    instances = bags.instances
    values = 2 * instances.nnz // max(1, instances.shape[0]) if is_sparse(instances) else instances.shape[1]
    numbers = np.diff(bags.offsets) * (values + added_columns + _MAX_CODE_WORDS) + bag_width
    return pack(numbers.tolist(), current_budget().batch // 8) or [slice(0, 0)]


def _pairing(bags: BagBlock, targets: np.ndarray, hausdorff: bool, root: bool) -> Pairing:
    return Pairing(frozen(bags.offsets), frozen(targets), hausdorff, root, np.zeros((bags.shape[0], len(targets) - 1)))


class FloatDistances:
    """Instances are as far apart as their scaled features."""

    def __init__(self, instances: Landmarks, offsets: np.ndarray, hausdorff: bool) -> None:
        self._instances, self.offsets, self._hausdorff = instances, offsets, hausdorff

    def stored(self) -> _Stored:
        return {"kind": "floats"}, self._instances.arrays() | {"offsets": self.offsets}

    def __call__(self, bags: BagBlock) -> np.ndarray:
        pairing = _pairing(bags, self.offsets, self._hausdorff, root=True)
        nearest = np.empty(len(self._instances))
        for batch in self._instances.batches(bags.instances):
            squares = self._instances.squared_distances(bags.instances[batch])
            pair_distances(pairing, batch.start, frozen(squares), nearest)
        return pairing.out


class CodeDistances:
    """Instances are as far apart as their WTA symbols differ, or as the root of the hyperplanes between them."""

    def __init__(self, hasher: Encoder, codes: np.ndarray, offsets: np.ndarray, hausdorff: bool) -> None:
        self._hasher, self._codes, self.offsets, self._hausdorff = hasher, codes, offsets, hausdorff

    def __reduce__(self) -> tuple[type, tuple[Encoder, np.ndarray, np.ndarray, bool]]:
        return CodeDistances, (self._hasher, self._codes, self.offsets, self._hausdorff)

    def stored(self) -> _Stored:
        arrays = self._hasher.arrays() | {"codes": self._codes, "offsets": self.offsets}
        return {"kind": "codes", "hash": self._hasher.spec()}, arrays

    @cached_property
    def _tiles(self) -> np.ndarray:
        return frozen(to_tiles(frozen(self._codes)))

    def __call__(self, bags: BagBlock) -> np.ndarray:
        return self.of_codes(BagBlock(self._hasher.encode(bags.instances), bags.offsets))

    def of_codes(self, bags: BagBlock) -> np.ndarray:
        """Return the distances of bags whose instances are codes already."""
        onehot = isinstance(self._hasher, WTAHash)  # two bits then differ for each symbol that does
        pairing = _pairing(bags, self.offsets, self._hausdorff, root=not onehot)
        pair_codes(pairing, frozen(bags.instances), self._tiles)
        return pairing.out / 2 if onehot else pairing.out


# Measures bags against target bags, whose instances start at its `offsets`. It gives a row of distances for each bag,
# with a column for each target.
BagDistances = FloatDistances | CodeDistances


class Describer(NamedTuple):
    """Gives a bag's distances to the medoids or, with bag-level hashing, the bits of their code."""

    distances: BagDistances
    hasher: Encoder | None = None

    def __call__(self, bags: BagBlock) -> np.ndarray:
        return self.of_distances(self.distances(bags))

    def of_distances(self, distances: np.ndarray) -> np.ndarray:
        """Describe bags whose distances to the medoids are known."""
        if self.hasher is None:
            return distances
        # Bags are often equally far from two medoids. Rounding must not decide which of them wins.
        codes = self.hasher.encode(distances.astype(np.float32))
        return np.unpackbits(codes.view(np.uint8), axis=1, bitorder="little").astype(np.float64)


class LabelScorer(NamedTuple):
    """A linear map of the description, or of its Gaussian-kernel similarity to support points."""

    weights: np.ndarray
    intercept: np.ndarray
    support: Landmarks | None = None

    def __call__(self, described: np.ndarray) -> np.ndarray:
        if self.support is None:
            return described @ self.weights + self.intercept
        scores = [self.support(described[batch]) @ self.weights for batch in self.support.batches(described)]
        return np.concatenate(scores) + self.intercept

    def stored(self) -> _Stored:
        arrays = {"weights": self.weights, "intercept": self.intercept}
        if self.support is None:
            return {"kind": "linear"}, arrays
        return {"kind": "kernel"}, arrays | self.support.arrays()


def gaussian_kernel(points: np.ndarray, gamma: float | None) -> Landmarks:
    """Return exp(−γd²) against the points. By default γ makes the mean squared distance count as 1."""
    if gamma is None:
        mean_square = 2 * points.var(axis=0).sum()
        gamma = 1 / mean_square if mean_square else 1.0
    return Landmarks(points, points.mean(axis=0), np.full(points.shape[1], np.sqrt(gamma)))


def exact_svms(described: np.ndarray, labels: np.ndarray, cost: float, gamma: float | None) -> LabelScorer:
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
    return LabelScorer(weights[used], intercept, Landmarks(described[used], kernel.origin, kernel.scale))


def decide(scores: np.ndarray) -> np.ndarray:
    """Choose every label with a positive score, or the top one if there is none. A lone label is a yes or a no."""
    chosen = scores > 0
    if scores.shape[1] > 1:
        chosen[np.arange(len(scores)), scores.argmax(axis=1)] = True
    return chosen.astype(np.int8)


class Stage(NamedTuple):
    """Describes bags, and scores their labels from that."""

    describer: Describer
    scorer: LabelScorer

    def parts(self) -> dict[str, _Stored]:
        """Return what is stored, by the roles that the arrays' names and the spec give it."""
        (distances, hasher), scorer = self
        of_hash = {"hash": (hasher.spec(), hasher.arrays())} if hasher else {}
        return {"medoids": distances.stored(), **of_hash, "scorer": scorer.stored()}


class Stages(Encoder):
    """The encoder of MIMLH. It gives no codes, but a score for each bag and label."""

    kind = "medoids"

    def __init__(self, stages: list[Stage], hausdorff: bool, seen: np.ndarray) -> None:
        self._stages, self._hausdorff, self.seen = stages, hausdorff, seen
        self._width = max(  # about how many numbers a bag takes on its way through a stage
            len(distances.offsets) + len(weights if support is None else support.scale) + len(intercept)
            for (distances, _), (weights, intercept, support) in stages
        )

    def predict(self, bags: BagBlock) -> np.ndarray:
        added_columns = len(self._stages[0].scorer.intercept) if len(self._stages) > 1 else 0
        slices = bag_batches(bags, self._width, added_columns)
        return np.concatenate([self._scores(bags[batch] if len(slices) > 1 else bags) for batch in slices])

    def _scores(self, bags: BagBlock) -> np.ndarray:
        scores = self._stages[0].scorer(self._stages[0].describer(bags))
        for describer, scorer in self._stages[1:]:
            scores = scorer(describer(bags.with_columns(decide(scores))))
        return scores

    def instance_scores(self, instances: Matrix) -> np.ndarray:
        """Score each instance as a bag of its own."""
        return self.predict(BagBlock(instances, np.arange(instances.shape[0] + 1)))

    @property
    def row_bytes(self) -> int:
        return 16 * self._width

    def arrays(self) -> Arrays:
        return {"seen": self.seen} | {
            f"stage{number}_{role}_{name}": array
            for number, stage in enumerate(self._stages)
            for role, (_, arrays) in stage.parts().items()
            for name, array in arrays.items()
        }

    def spec(self) -> Spec:
        stages = [{role: spec for role, (spec, _) in stage.parts().items()} for stage in self._stages]
        return {"kind": self.kind, "hausdorff": self._hausdorff, "stages": stages}

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        def own(number: int, role: str) -> Arrays:
            prefix = f"stage{number}_{role}_"
            return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

        stages = []
        for number, parts in enumerate(spec["stages"]):
            distances: BagDistances
            medoids, maps = own(number, "medoids"), own(number, "scorer")
            if parts["medoids"]["kind"] == "codes":
                of_instances = rebuild_encoder(parts["medoids"]["hash"], medoids)
                distances = CodeDistances(of_instances, medoids["codes"], medoids["offsets"], spec["hausdorff"])
            else:
                distances = FloatDistances(Landmarks.from_arrays(medoids), medoids["offsets"], spec["hausdorff"])
            hasher = rebuild_encoder(parts["hash"], own(number, "hash")) if "hash" in parts else None
            support = Landmarks.from_arrays(maps) if parts["scorer"]["kind"] == "kernel" else None
            stages.append(Stage(Describer(distances, hasher), LabelScorer(maps["weights"], maps["intercept"], support)))
        return cls(stages, spec["hausdorff"], arrays.get("seen", np.empty((0, 2), np.uint64)))
