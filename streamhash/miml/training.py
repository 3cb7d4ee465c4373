"""Fit a stage: medoids and hashes from a bounded sample of bags, then the learner from all of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.hashing.encoder import Encoder
from streamhash.hashing.wta import WTAHash, draw_windows
from streamhash.learning.landmarks import Landmarks, column_statistics
from streamhash.learning.regression import Moments, Ridge, inverse_deviations, moments
from streamhash.learning.ridge import kernel_ridge
from streamhash.learning.sampling import pick_rows, take_sample
from streamhash.miml.distances import BagDistances, CodeDistances, FloatDistances, hyperplanes
from streamhash.miml.learners import Scorer, exact_svms, gaussian_kernel
from streamhash.miml.medoids import k_medoids
from streamhash.miml.stages import Describer, Stage, Stages
from streamhash.runtime.budget import batches, current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.threads import in_threads

EXACT_SVM_BAGS = 4000
MOST_MEDOIDS = 4000
_MEDOID_SHARES, _MOST_AUTO_MEDOIDS = {"nn": 0.4, "svm": 0.2}, 512
_CLUSTERED_BAGS, _CLUSTERED_INSTANCES = 2000, 40_000
_TRIAL_BAGS, _TRIAL_INSTANCES = 1000, 12_000
_RANKING_SHRINKAGE = 0.4  # labels are ranked best with less than the strength that fits the targets best
_RUN_BAGS = 100  # that a thread takes at a time
_SUPPORT_POINTS = 1000  # of the approximate SVM


@dataclass(frozen=True)
class Recipe:
    """The estimator's parameters. None stands for "auto", except in `hashing`."""

    hashing: str | None
    learner: str
    hasher: str | None
    standardize: bool | None
    hausdorff: bool
    embed_labels: bool
    n_medoids: int | None
    n_hashes: int
    window: int
    cost: float
    gamma: float | None
    alpha: float | None
    seed: int

    def medoids_for(self, n_bags: int) -> int:
        auto = min(_MOST_AUTO_MEDOIDS, max(self.window, round(_MEDOID_SHARES[self.learner] * n_bags)))
        return min(n_bags, self.n_medoids or auto)

    def hash_of(
        self, rows: Any, centre: np.ndarray, scale: np.ndarray, random: np.random.Generator, columns: str
    ) -> Encoder:
        if self.hasher == "wta":
            return WTAHash(draw_windows(rows.shape[1], self.n_hashes, self.window, random, columns), centre, scale)
        return hyperplanes(rows, centre, scale, self.n_hashes * self.window, random)


def _leading(bags: BagBlock, most_bags: int, most_instances: int, least_bags: int) -> BagBlock:
    fitting = int(np.searchsorted(bags.offsets, most_instances, "right")) - 1
    return bags[: max(least_bags, min(most_bags, fitting))]


def _in_runs(function: Any, bags: BagBlock) -> np.ndarray:
    runs = [bags[start : start + _RUN_BAGS] for start in range(0, bags.shape[0], _RUN_BAGS)]
    return np.concatenate(in_threads(function, runs))


def _among(bags: BagBlock, distances_to: Callable[[BagBlock], BagDistances]) -> np.ndarray:
    """All distances in a sample that holds floats or codes. They are symmetric, so a run skips the bags before it."""
    distances = np.empty((bags.shape[0], bags.shape[0]))

    def fill(start: int) -> None:
        run, later = slice(start, start + _RUN_BAGS), distances_to(bags[start:])
        found = later.of_codes(bags[run]) if isinstance(later, CodeDistances) else later(bags[run])
        distances[start:, run] = found.T
        distances[run, start:] = found

    in_threads(fill, range(0, bags.shape[0], _RUN_BAGS))
    return distances


def _describer(recipe: Recipe, bags: BagBlock, n_medoids: int) -> tuple[Describer, np.ndarray]:
    """A describer whose medoids are among these bags, and their descriptions."""
    random = np.random.default_rng(recipe.seed)
    mean, variances = column_statistics(bags.instances)
    scale = inverse_deviations(variances) if recipe.standardize else np.ones(len(mean))
    hasher = None
    if recipe.hashing == "instance":  # shifting columns would change the winners
        centre = mean if recipe.standardize or recipe.hasher != "wta" else np.zeros(len(mean))
        hasher = recipe.hash_of(bags.instances, centre, scale, random, "features")
        bags = BagBlock(hasher.encode(bags.instances), bags.offsets)

    def distances_to(targets: BagBlock) -> BagDistances:
        if hasher:
            return CodeDistances(hasher, targets.instances, targets.offsets, recipe.hausdorff)
        return FloatDistances(Landmarks(targets.instances, mean, scale), targets.offsets, recipe.hausdorff)

    distances = _among(bags, distances_to)
    medoids = k_medoids(distances, n_medoids, random)
    distances, bag_hasher = np.ascontiguousarray(distances[:, medoids]), None
    if recipe.hashing == "bag":  # the distances are negated, so that the nearest medoid wins a window
        bag_hasher = recipe.hash_of(
            distances, np.zeros(len(medoids)), -np.ones(len(medoids)), random, "distinct medoids"
        )
    describer = Describer(distances_to(bags[medoids]), bag_hasher)
    return describer, describer.of_distances(distances)


def _targets(labels: np.ndarray) -> np.ndarray:
    return np.where(labels, 1.0, -1.0)


def _settled(recipe: Recipe, bags: BagBlock, labels: np.ndarray) -> Recipe:
    """Settle the hash and the scaling by the cross-validation error of a linear layer on some bags."""
    bags = _leading(bags, _TRIAL_BAGS, _TRIAL_INSTANCES, 50)
    n, n_medoids = bags.shape[0], replace(recipe, learner="nn").medoids_for(bags.shape[0])
    columns = bags.shape[1] if recipe.hashing == "instance" else min(n_medoids, recipe.medoids_for(n))
    hashers = [recipe.hasher]
    if recipe.hashing and not recipe.hasher:
        hashers = ["hyperplane", "wta"] if columns >= recipe.window else ["hyperplane"]
    scalings = [False, True] if recipe.standardize is None else [recipe.standardize]
    trials = [replace(recipe, hasher=hasher, standardize=scaled) for hasher in hashers for scaled in scalings]

    def error(trial: Recipe) -> float:
        try:
            described = _describer(trial, bags, n_medoids)[1]
        except ValueError:  # too few bags differ to fill a window
            return np.inf
        return np.float32(Ridge(moments(described, _targets(labels[:n])), labels.shape[1]).error).item()

    return trials[int(np.argmin(in_threads(error, trials)))] if len(trials) > 1 else trials[0]


def _block_moments(
    describer: Describer, kernel: Landmarks | None, embed: bool, bags: BagBlock, labels: np.ndarray
) -> Moments:
    def of_run(run: slice) -> Moments:
        described = describer(bags[run].with_columns(labels[run]) if embed else bags[run])
        return moments(kernel(described) if kernel else described, _targets(labels[run]))

    return reduce(
        Moments.merged, map(of_run, batches(len(labels), 2 * max(_SUPPORT_POINTS, len(describer.distances.offsets))))
    )


def _stage(recipe: Recipe, rows: Rows, bags: BagBlock, labels: np.ndarray, embed: bool) -> Stage:
    n_medoids = recipe.medoids_for(rows.n)
    bags = bags.with_columns(labels) if embed else bags
    clustered = _leading(bags, _CLUSTERED_BAGS, _CLUSTERED_INSTANCES, n_medoids)
    describer, described = _describer(recipe, clustered, n_medoids)
    if recipe.learner == "svm" and len(labels) == rows.n:
        if len(described) < rows.n:
            described = np.concatenate([described, _in_runs(describer, bags[len(described) :])])
        return Stage(describer, exact_svms(described, labels, recipe.cost, recipe.gamma))
    kernel = gaussian_kernel(described[:_SUPPORT_POINTS], recipe.gamma) if recipe.learner == "svm" else None
    if len(described) == rows.n:
        sums = moments(described, _targets(labels))
    else:
        work = partial(_block_moments, describer, kernel, embed)
        width = len(kernel) if kernel else described.shape[1]
        sums = rows.reduce(work, ["features", "labels"], Moments.merged, result_bytes=8 * width**2)
    ridge = kernel_ridge(sums, kernel) if kernel else Ridge(sums, labels.shape[1])
    weights = ridge.weights(ridge.strength if kernel else recipe.alpha or _RANKING_SHRINKAGE * ridge.strength)
    return Stage(describer, Scorer(weights, ridge.intercept - ridge.centre @ weights, kernel))


def train(recipe: Recipe, rows: Rows) -> tuple[Stages, Recipe]:
    """The stages, and the recipe with its hash and scaling settled."""
    random, column = np.random.default_rng([recipe.seed, 1]), rows.columns["features"]
    size = EXACT_SVM_BAGS if recipe.learner == "svm" else _CLUSTERED_BAGS
    if not column.reader.sparse:
        size = min(size, int(current_budget().total / 8 / column.row_bytes))
    bags, labels = take_sample(rows, pick_rows(rows.n, max(size, recipe.medoids_for(rows.n)), random))
    order = random.permutation(len(labels))
    bags, labels = bags[order], labels[order]
    recipe = _settled(recipe, bags, labels)
    embeddings = [False, True] if recipe.embed_labels else [False]
    return Stages((_stage(recipe, rows, bags, labels, embed) for embed in embeddings), recipe.hausdorff), recipe
