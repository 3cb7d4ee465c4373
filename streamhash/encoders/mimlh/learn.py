"""Fit MIMLH's stages: medoids and hashes from a bounded sample of bags, and then the learner from all of them."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.blocks import BagBlock, Matrix, as_features, bag_fingerprints, stack
from streamhash.arrays.offsets import offsets_of, pack, rows_in
from streamhash.arrays.readers import ArrayReader, Reader, View
from streamhash.encoders.base import Encoder, Learned
from streamhash.encoders.diagnostics import nothing_learned
from streamhash.encoders.linear import COPIES_OF_DIRECTIONS, cut_along, orthogonal_directions
from streamhash.encoders.mimlh import stages
from streamhash.encoders.mimlh.stages import BagDistances, CodeDistances, Describer, FloatDistances, Stage, Stages
from streamhash.encoders.wta import WTAHash, draw_windows
from streamhash.errors import warn
from streamhash.learning import regression
from streamhash.learning.copies import count_distinct, distinct_rows, originals_of, row_hashes
from streamhash.learning.landmarks import COPIES_OF_POINTS, Landmarks, column_statistics
from streamhash.learning.regression import Moments, Ridge, inverse_deviations, moments, regression_bytes
from streamhash.learning.sampling import draw_sample, pick_rows, rows_at
from streamhash.runtime.blocks import read_batches
from streamhash.runtime.budget import COPIES_OF_BLOCK, batches, current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.scratch import ScratchBlocks, ScratchFile, Workspace
from streamhash.runtime.threads import in_threads

logger = logging.getLogger(__name__)

MAX_MEDOIDS = 4000
_MEDOID_SHARES = {"nn": 0.4, "svm": 0.2}  # the paper's
_MAX_AUTO_MEDOIDS = 512

# These limits shape the model, so they must not follow the budget.
EXACT_SVM_BAGS = 4000
_CLUSTERED_BAGS, _CLUSTERED_INSTANCES = 2000, 40_000
_TRIAL_BAGS, _TRIAL_INSTANCES, _MIN_TRIAL_BAGS = 1000, 12_000, 50
_SUPPORT_POINTS = 1000  # of the approximate SVM

_SPREAD = 0.7  # a cut far out in a tail tells few instances apart
_MAX_ROUNDS = 20  # of k-medoids
_STEPS = 1e6  # distances are rounded to this many steps of the largest, so that their last digits break no tie
_MAX_BATCH_BAGS = 100  # so that even a few hundred bags keep several threads busy
_RANKING_SHRINKAGE = 0.4  # labels are ranked best with less than the strength that fits the targets best
_CHECKED_COLUMNS, _CHECKED_POINTS = 32, 400  # of the regressions that tell whether an exact SVM can have learned
_COLUMN_VECTORS = 8  # means, variances, scales and the like, each with a number for every feature


class Recipe(NamedTuple):
    """MIMLH's parameters once they have been checked. None stands for "auto", except in `hashing`."""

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
    seed: int = 0  # the fit draws it

    @property
    def n_bits(self) -> int:
        return self.n_hashes * self.window

    def medoids_for(self, n_bags: int) -> int:
        """Return the number of medoids for this many bags."""
        auto = min(_MAX_AUTO_MEDOIDS, max(self.window, round(_MEDOID_SHARES[self.learner] * n_bags)))
        return min(n_bags, self.n_medoids or auto)


class _TooFewMedoids(ValueError):
    """Too few bags differ to fill a window of bag-level hashing."""


class _BagPlan(NamedTuple):
    """Which bags a fit looks at. That follows from their sizes, so it is known before any is read."""

    # The bags that are kept, in random order, and their numbers of instances.
    numbers: np.ndarray
    sizes: np.ndarray
    # How many of the first are clustered, and how many settle what is "auto".
    n_clustered: int
    n_tried: int
    # Whether the learner is an SVM, and the bags are few enough for an exact one. They are then all kept.
    exact_svm: bool


class _BagSample(NamedTuple):
    """Bag i has `sizes[i]` of the `rows`, from `starts[i]` on. Choosing some of the bags reads nothing."""

    rows: Reader
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def consecutive(cls, rows: Reader, sizes: np.ndarray) -> "_BagSample":
        return cls(rows, offsets_of(sizes)[:-1], sizes)

    @property
    def n(self) -> int:
        return len(self.sizes)

    def select(self, bags: slice | np.ndarray) -> "_BagSample":
        return _BagSample(self.rows, self.starts[bags], self.sizes[bags])

    def instances(self) -> Reader:
        """Return a reader of the bags' instances, in the bags' order."""
        return rows_at(self.rows, rows_in(self.starts, self.sizes))

    def load(self) -> BagBlock:
        instances = self.instances()
        return BagBlock(instances.read(0, instances.shape[0]), offsets_of(self.sizes))

    def with_columns(self, values: np.ndarray) -> "_BagSample":
        """Append row i of `values` to each instance of bag i, as it is read. No bag of the rows may be left out."""
        order = np.argsort(self.starts)
        return _BagSample(_WithColumns(self.rows, np.repeat(order, self.sizes[order]), values), self.starts, self.sizes)


class _WithColumns(View):
    """Each row, followed by the values of its owner."""

    def __init__(self, inner: Reader, owners: np.ndarray, values: np.ndarray) -> None:
        super().__init__(inner, (inner.shape[0], inner.shape[1] + values.shape[1]))
        self._owners, self._values = owners, values

    @property
    def values_per_row(self) -> float:
        return self.inner.values_per_row + self._values.shape[1]

    def read_rows(self, rows: np.ndarray) -> Matrix:
        block = self.inner.read_rows(rows)
        return as_features(stack([block, self._values[self._owners[rows]].astype(block.dtype)], axis=1))


def learn_mimlh(rows: Rows, recipe: Recipe, random: np.random.Generator) -> Learned:
    """Settle the hash and the scaling where the recipe leaves them open, and learn the stages."""
    recipe = recipe._replace(seed=int(random.integers(2**32)))
    source = cast(BagReader, rows.columns["features"].reader)
    plan = _plan(recipe, source.offsets)
    with Workspace() as workspace:
        workspace.require(*_needs(recipe, plan, rows))
        picks = np.sort(plan.numbers)
        sample = draw_sample(rows, picks, workspace)
        if (recipe.hashing, recipe.hasher, recipe.standardize) != ("instance", "wta", False):  # that sees only orders
            sample.refuse_extreme_row(picks, source, recipe.standardize is not False)
        order = np.searchsorted(picks, plan.numbers)
        bags = _BagSample.consecutive(sample.features, plan.sizes[np.argsort(order)]).select(order)
        labels = sample.labels.read_rows(order)
        hashes = bag_fingerprints(row_hashes(bags.instances()), offsets_of(bags.sizes))  # whatever the instances' order
        seen = np.column_stack([hashes, row_hashes(ArrayReader(labels.astype(float)))])
        originals = originals_of(seen)

        tried = distinct_rows(originals[: plan.n_tried])
        recipe = _settle(recipe, bags.select(tried), labels[tried])
        learn_stage = partial(_learn_stage, recipe, plan, rows, bags, labels, count_distinct(originals, rows.n))
        stage, beats_mean = learn_stage(embed=False)
        if not beats_mean:
            finding = "it predicts the labels of held-out bags no better than their frequencies do"
            warn(nothing_learned(finding, sample.features, ArrayReader(labels.view(np.int8)), rows.n))
        learned = [stage, learn_stage(embed=True)[0]] if recipe.embed_labels else [stage]
    hasher = recipe.hasher if recipe.hashing else None
    chosen = {"hasher": hasher, "standardize": recipe.standardize, "hausdorff": recipe.hausdorff}
    return Learned(Stages(learned, recipe.hausdorff, seen), chosen | {"n_unseen": rows.n - len(seen)})


def _plan(recipe: Recipe, offsets: np.ndarray) -> _BagPlan:
    random, n_bags = np.random.default_rng([recipe.seed, 1]), len(offsets) - 1
    n_medoids = recipe.medoids_for(n_bags)
    picks = pick_rows(n_bags, max(EXACT_SVM_BAGS if recipe.learner == "svm" else _CLUSTERED_BAGS, n_medoids), random)
    numbers = picks[random.permutation(len(picks))]
    sizes = offsets[numbers + 1] - offsets[numbers]

    def leading(max_bags: int, max_instances: int, min_bags: int) -> int:
        fitting = int(np.searchsorted(np.cumsum(sizes), max_instances, "right"))
        return min(len(sizes), max(min_bags, min(max_bags, fitting)))

    n_clustered = leading(_CLUSTERED_BAGS, _CLUSTERED_INSTANCES, n_medoids)
    n_tried = leading(_TRIAL_BAGS, _TRIAL_INSTANCES, _MIN_TRIAL_BAGS)
    exact_svm = recipe.learner == "svm" and len(numbers) == n_bags
    kept = n_bags if exact_svm else max(n_clustered, n_tried)
    return _BagPlan(numbers[:kept], sizes[:kept], n_clustered, n_tried, exact_svm)


def _settle(recipe: Recipe, bags: _BagSample, labels: np.ndarray) -> Recipe:
    """Settle the hash and the scaling by the cross-validation error of a linear layer on some distinct bags."""
    n_features, n_medoids = bags.rows.shape[1], recipe._replace(learner="nn").medoids_for(bags.n)
    hashers = [recipe.hasher]
    if recipe.hashing and not recipe.hasher:
        n_columns = n_features if recipe.hashing == "instance" else min(n_medoids, recipe.medoids_for(bags.n))
        hashers = ["hyperplane", "wta"] if n_columns >= recipe.window else ["hyperplane"]
    scalings = [False, True] if recipe.standardize is None else [recipe.standardize]
    trials = [recipe._replace(hasher=hasher, standardize=scaled) for hasher in hashers for scaled in scalings]
    if len(trials) == 1:
        return trials[0]

    def error(trial: Recipe) -> float:
        try:
            described = _learn_describer(trial, bags, n_medoids)[1]
        except _TooFewMedoids:
            return np.inf
        found = Ridge(moments(described, _targets(labels)), labels.shape[1]).error
        logger.info("With hasher=%r and standardize=%s, the error is %g", trial.hasher, trial.standardize, found)
        return np.float32(found).item()  # so that the last digits break no tie

    trial_bytes = sum(_trial_needs(recipe, bags.sizes, n_features, labels.shape[1]).values())
    trial_bytes += 8 * (_COLUMN_VECTORS * n_features + len(labels) * (n_medoids + labels.shape[1]))
    if recipe.hashing != "instance":
        trial_bytes += COPIES_OF_POINTS * 8 * n_medoids * bags.sizes.mean() * bags.rows.values_per_row
    return trials[int(np.argmin(in_threads(error, trials, current_budget().tasks_at_once(2 * trial_bytes))))]


def _learn_stage(
    recipe: Recipe, plan: _BagPlan, rows: Rows, bags: _BagSample, labels: np.ndarray, n_distinct: float, embed: bool
) -> tuple[Stage, bool]:
    """Fit a stage, and say whether it clearly beats the labels' means. With `embed`, instances carry their labels."""
    bags = bags.with_columns(labels) if embed else bags
    describer, described = _learn_describer(recipe, bags.select(slice(plan.n_clustered)), recipe.medoids_for(rows.n))
    if plan.exact_svm:
        if plan.n_clustered < rows.n:
            rest = bags.select(slice(plan.n_clustered, None))
            parts = in_threads(lambda batch: describer(rest.select(batch).load()), _batches(rest), _threads())
            described = np.concatenate([described, *parts])
            del parts
        beats_mean = embed or _can_be_learned(described, labels, n_distinct, recipe.gamma)
        return Stage(describer, stages.exact_svms(described, labels, recipe.cost, recipe.gamma)), beats_mean

    kernel = stages.gaussian_kernel(described[:_SUPPORT_POINTS], recipe.gamma) if recipe.learner == "svm" else None
    if len(described) == rows.n:
        sums = moments(described, _targets(labels))
    else:
        width = described.shape[1] if kernel is None else len(kernel)
        work = partial(_block_moments, describer, kernel, width, embed)
        del described
        sums = rows.reduce(work, ["features", "labels"], result_bytes=8 * (width + labels.shape[1]) ** 2)
    if kernel is None:
        ridge = Ridge(sums, labels.shape[1], n_distinct=n_distinct)
        weights = ridge.weights(recipe.alpha or _RANKING_SHRINKAGE * ridge.strength)
    else:
        ridge = kernel.ridge(sums, n_distinct)
        weights = ridge.weights(ridge.strength)
    scorer = stages.LabelScorer(weights, ridge.intercept - ridge.centre @ weights, kernel)
    return Stage(describer, scorer), ridge.beats_mean


def _learn_describer(recipe: Recipe, bags: _BagSample, n_medoids: int) -> tuple[Describer, np.ndarray]:
    """Return a describer whose medoids are among these bags, and its descriptions of them."""
    random, instances = np.random.default_rng(recipe.seed), bags.instances()
    mean, variances = column_statistics(instances)
    scale = inverse_deviations(variances) if recipe.standardize else np.ones(len(mean))
    hasher = None
    if recipe.hashing == "instance":
        keeps_order = recipe.hasher == "wta" and not recipe.standardize  # shifting columns would change the winners
        hasher = _draw_hash(recipe, instances, np.zeros(len(mean)) if keeps_order else mean, scale, random)
        codes = np.concatenate([hasher.encode(batch) for batch in read_batches(instances)])
        bags = _BagSample.consecutive(ArrayReader(codes), bags.sizes)

    def distances_to(targets: BagBlock) -> BagDistances:
        if hasher:
            return CodeDistances(hasher, targets.instances, targets.offsets, recipe.hausdorff)
        return FloatDistances(Landmarks(targets.instances, mean, scale), targets.offsets, recipe.hausdorff)

    medoids, distances = _cluster(bags, distances_to, n_medoids, random)
    bag_hasher = None
    if recipe.hashing == "bag":
        if recipe.hasher == "wta" and len(medoids) < recipe.window:
            problem = f"window is {recipe.window}, but there are only {len(medoids)} distinct medoids."
            raise _TooFewMedoids(f"{problem} Lower window.")
        # The distances are negated, so that the nearest medoid wins a window.
        bag_hasher = _draw_hash(recipe, ArrayReader(distances), np.zeros(len(medoids)), -np.ones(len(medoids)), random)
    describer = Describer(distances_to(bags.select(medoids).load()), bag_hasher)
    return describer, describer.of_distances(distances)


def _batches(bags: _BagSample) -> list[slice]:
    """Cut a sample into batches that have neither many bags nor many values."""
    limit = current_budget().batch // 8
    values = np.maximum(bags.sizes * int(bags.rows.values_per_row), limit // _MAX_BATCH_BAGS)
    return pack(values.tolist(), limit)


def _threads() -> int:
    budget = current_budget()
    return budget.tasks_at_once(2 * COPIES_OF_BLOCK * budget.batch)  # a task has targets as well as bags


def _cluster(
    bags: _BagSample, distances_to: Callable[[BagBlock], BagDistances], n_medoids: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the medoids of a sample of floats or codes, and each bag's distances to them."""
    slices = _batches(bags)

    def fill(number: int) -> None:
        to_targets = distances_to(bags.select(slices[number]).load())
        measure = to_targets.of_codes if isinstance(to_targets, CodeDistances) else to_targets
        for batch in slices[: number + 1]:  # distances are symmetric, so each pair of batches meets once
            tiles.append((batch, slices[number], measure(bags.select(batch).load())))

    with Workspace() as workspace:
        in_memory = workspace.reserve("the distances among the bags", 5 * bags.n**2)
        tiles = ScratchBlocks(room=np.inf) if in_memory else ScratchBlocks(ScratchFile())
        in_threads(fill, range(len(slices))[::-1], _threads())
        medoids = _find_medoids(_rounded(tiles, bags.n), n_medoids, random)
        distances = np.empty((bags.n, len(medoids)))
        for rows, columns, tile in _mirrored(tiles):
            inside = (columns.start <= medoids) & (medoids < columns.stop)
            distances[rows, inside] = tile[:, medoids[inside] - columns.start]
        return medoids, distances


def _mirrored(tiles: ScratchBlocks) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield the rows, the columns and the values of each tile of a symmetric matrix, of which one half is kept."""
    for rows, columns, tile in tiles:
        yield rows, columns, tile
        if rows != columns:
            yield columns, rows, tile.T


def _rounded(tiles: ScratchBlocks, n: int) -> np.ndarray:
    """Return the whole matrix as whole numbers of steps, which take half the memory."""
    largest, steps = max(tile.max() for _, _, tile in tiles) or 1, np.empty((n, n), np.int32)
    for rows, columns, tile in _mirrored(tiles):
        steps[rows, columns] = np.rint(tile / largest * _STEPS)
    return steps


def _find_medoids(steps: np.ndarray, k: int, random: np.random.Generator) -> np.ndarray:
    """Return the medoids' numbers, from a k-means++ start and alternating updates. Copies of a bag share one."""
    medoids, slices = _spread_out(steps, k, random), list(batches(*steps.shape))
    for _ in range(_MAX_ROUNDS):
        clusters = np.concatenate([steps[medoids, batch].argmin(axis=0) for batch in slices])
        clusters[medoids] = np.arange(len(medoids))
        costs = [steps[batch].sum(axis=1, dtype=np.int64, where=clusters[batch, None] == clusters) for batch in slices]
        order = np.lexsort((np.concatenate(costs), clusters))
        updated = order[np.searchsorted(clusters[order], np.arange(len(medoids)))]
        if (updated == medoids).all():
            break
        medoids = updated
    return medoids


def _spread_out(steps: np.ndarray, k: int, random: np.random.Generator) -> np.ndarray:
    """Draw each medoid with a chance that grows as the squared distance from the nearest one so far."""
    chosen = [int(random.integers(len(steps)))]
    nearest = (steps[chosen[0]] / _STEPS) ** 2
    while len(chosen) < k and nearest.any():
        totals = np.cumsum(nearest)
        chosen.append(int(np.searchsorted(totals, random.random() * totals[-1], "right")))
        nearest = np.minimum(nearest, (steps[chosen[-1]] / _STEPS) ** 2)
        nearest[chosen[-1]] = 0
    return np.array(chosen)


def _draw_hash(
    recipe: Recipe, rows: Reader, centre: np.ndarray, scale: np.ndarray, random: np.random.Generator
) -> Encoder:
    if recipe.hasher == "wta":
        return WTAHash(draw_windows(rows.shape[1], recipe.n_hashes, recipe.window, random), centre, scale)
    directions = orthogonal_directions(rows.shape[1], recipe.n_bits, random) * scale[:, None]
    return cut_along(rows, centre, directions, _SPREAD, random)


def _targets(labels: np.ndarray) -> np.ndarray:
    return np.where(labels, 1.0, -1.0)


def _block_moments(
    describer: Describer, kernel: Landmarks | None, width: int, embed: bool, bags: BagBlock, labels: np.ndarray
) -> Moments:
    def columns(batch: slice) -> tuple[np.ndarray, np.ndarray]:
        described = describer(bags[batch].with_columns(labels[batch]) if embed else bags[batch])
        return described if kernel is None else kernel(described), _targets(labels[batch])

    bag_width = len(describer.distances.offsets) + width + labels.shape[1]
    slices = stages.bag_batches(bags, bag_width, labels.shape[1] if embed else 0)
    return regression.moments_of_batches(map(columns, slices))


def _can_be_learned(described: np.ndarray, labels: np.ndarray, n_distinct: float, gamma: float | None) -> bool:
    """An exact SVM estimates no error of its own, so ask a small regression, and if need be one with its kernel."""
    commonest = np.argsort(-labels.sum(axis=0), kind="stable")[:_CHECKED_POINTS]
    targets = _targets(labels[:, commonest])
    if Ridge(moments(described[:, :_CHECKED_COLUMNS], targets), len(commonest), n_distinct=n_distinct).beats_mean:
        return True
    kernel = stages.gaussian_kernel(described[:_CHECKED_POINTS], gamma)
    return kernel.ridge(kernel.moments(described, targets), n_distinct).beats_mean


def _needs(recipe: Recipe, plan: _BagPlan, rows: Rows) -> tuple[dict[str, float], str]:
    """Return the memory that lasts through the fit, with that of the step that takes most, and what would save it."""
    source, n_labels = rows.columns["features"].reader, rows.columns["labels"].reader.shape[1]
    n_stages, added_columns = (2, n_labels) if recipe.embed_labels else (1, 0)
    n_features, n_medoids = source.shape[1] + added_columns, recipe.medoids_for(rows.n)
    width = recipe.n_bits if recipe.hashing == "bag" else n_medoids
    lasting: dict[str, float] = {"column statistics": _COLUMN_VECTORS * 8 * n_features}
    if recipe.hashing != "instance" and not (source.sparse and source.on_dask):  # whose size is unknown
        values = source.values_per_row + (0 if source.sparse else added_columns * plan.sizes.mean())
        lasting["the medoids"] = (COPIES_OF_POINTS + 2 * (n_stages - 1)) * 8 * n_medoids * values

    learning: dict[str, float] = {"the bags' descriptions": 8 * len(plan.numbers) * (width + n_labels)}
    if recipe.hashing == "instance" and recipe.hasher != "wta":
        learning["the hyperplanes"] = n_stages * 8 * n_features * recipe.n_bits
    if plan.exact_svm:
        learning[f"the kernel matrix of {rows.n} bags"] = 8 * rows.n * (rows.n + 4 * width + n_labels)
    else:
        penalised = recipe.learner == "svm"
        n_inputs = _SUPPORT_POINTS if penalised else width
        learning["the regression's matrices"] = regression_bytes(n_inputs, n_labels, penalised)
        if plan.n_clustered < rows.n:
            learning["the sums of the pass"] = 2 * 8 * (n_inputs + n_labels) ** 2
    steps = [learning, _describer_needs(recipe, plan.sizes[: plan.n_clustered], n_features, n_medoids)]
    if recipe.standardize is None or (recipe.hashing and not recipe.hasher):
        steps.append(_trial_needs(recipe, plan.sizes[: plan.n_tried], source.shape[1], n_labels))
    needs = lasting | max(steps, key=lambda step: sum(step.values()))
    too_wide = max(needs, key=needs.__getitem__) == "the hyperplanes"
    return needs, 'Use hasher="wta", or fewer bits' if too_wide else "Use fewer bags, labels or medoids"


def _trial_needs(recipe: Recipe, sizes: np.ndarray, n_features: int, n_labels: int) -> dict[str, float]:
    n_medoids = recipe._replace(learner="nn").medoids_for(len(sizes))
    width = recipe.n_bits if recipe.hashing == "bag" else n_medoids
    solving: dict[str, float] = {"the regression's matrices": regression_bytes(width, n_labels)}
    return max(solving, _describer_needs(recipe, sizes, n_features, n_medoids), key=lambda step: sum(step.values()))


def _describer_needs(recipe: Recipe, sizes: np.ndarray, n_features: int, n_medoids: int) -> dict[str, float]:
    """Return the memory that `_learn_describer` takes for bags of these sizes, in the step that takes most."""
    n_bags, n_columns = len(sizes), n_features if recipe.hashing == "instance" else n_medoids
    direction_bytes = 8 * n_columns * recipe.n_bits if recipe.hashing and recipe.hasher != "wta" else 0
    code_bytes = int(sizes.sum()) * recipe.n_bits // 8 if recipe.hashing == "instance" else 0
    hashing: dict[str, float] = {"the hyperplanes": COPIES_OF_DIRECTIONS * direction_bytes}
    clustering: dict[str, float] = {
        f"the distances among {n_bags} bags": max(4 * n_bags**2, 8 * n_bags * n_medoids),
        "the instances' codes": 2 * code_bytes,
        "the hyperplanes": direction_bytes,
    }
    return max(hashing, clustering, key=lambda needs: sum(needs.values()))
