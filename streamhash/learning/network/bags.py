"""Two kinds of network for bags, and the mix of their scores.

One scores each instance, and a bag's score is their soft maximum, whose sharpness each label learns. The other sees
a summary of the whole bag as one row. Held-out bags decide for each label how far each kind is trusted. Where labels
are so many that they have vectors, there is only the second kind.
"""

from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from streamhash.arrays.blocks import Arrays, BagBlock, Matrix, is_sparse
from streamhash.arrays.offsets import pack
from streamhash.kernels.jit import frozen
from streamhash.kernels.layers import sigmoid
from streamhash.kernels.pooling import add_up_entries, soft_maxima, summarise, unpool
from streamhash.kernels.scaling import scale_columns
from streamhash.learning.network.ensemble import Ensemble, Predictor
from streamhash.learning.network.inputs import Inputs, Prepared, learn_inputs
from streamhash.learning.network.layers import CROSS_ENTROPY, Dropout, Network, Shape
from streamhash.learning.network.select import default_hidden, max_slots, rows_per_step, solve
from streamhash.learning.network.shuffle import Folds, Shuffled
from streamhash.learning.network.train import Fit, Problem, Wishes, fit_vectors
from streamhash.runtime.executors import Executor
from streamhash.schema import Features

_FIRST_SHARPNESS = 0.5
_SPEED = 4.0  # a parameter counts this many times in the logarithm of a sharpness, so that short fits can move it
_MAX_LOG_FACTOR = 3.0  # by which a sharpness can differ from the first

_EVEN = np.array([0.5, 0.5])
_SHARED_PRECISION, _OWN_PRECISION = 25.0, 25.0  # of the priors: that all labels differ from even, and one from all
_NEWTON_STEPS = 8

_INSTANCES = "instances_"  # starts the names of the arrays of the instances' networks

_INSTANCE_HIDDEN = (128,)
_MAX_RAMPS = 128  # fewer than a row gets, since a bag pays for them once for each instance
_BAGS_SEEN = 1_000_000  # fewer than rows are seen, since each sight of a bag summarises all of its instances
_SUMMARY_WORK = 200  # for each value of a bag. That many multiplications take about as long.
_BATCH_INSTANCES = 2048  # if bags are large, a step takes only as many of them as have this many instances


class _PoolingNetwork(Network):
    """A network that pools its instances' scores. After its biases, a parameter for each label sets the sharpness."""

    @property
    def sharpness(self) -> np.ndarray:
        logarithms = _SPEED * self.parameters[-self.shape.n_labels :].astype(np.float64)
        return _FIRST_SHARPNESS * np.exp(np.clip(logarithms, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))

    def forward(self, rows: Prepared, dropout: Dropout) -> tuple[np.ndarray, list[np.ndarray]]:
        scores, activations = super().forward(rows, dropout)
        pooled = soft_maxima(scores, rows.offsets, self.sharpness)
        return pooled, [*activations, scores, pooled]

    def backward(
        self, rows: Prepared, activations: list[np.ndarray], errors: np.ndarray, factor: float, out: Network
    ) -> np.ndarray:
        *activations, scores, pooled = activations
        of_scores, of_sharpness = unpool(errors, scores, pooled, rows.offsets, self.sharpness)
        out.parameters[-self.shape.n_labels :] = _SPEED * of_sharpness
        return super().backward(rows, activations, of_scores, factor, out)

    def add_scores(self, scores: np.ndarray, rows: Prepared) -> np.ndarray:
        of_instances = super().add_scores(np.zeros((len(rows.dense), self.shape.n_labels)), rows)
        scores += soft_maxima(of_instances, rows.offsets, self.sharpness)
        return scores


class _Summaries(NamedTuple):
    """Prepares each bag as a row. `centres` and `factors` standardise the dense part, whose first columns are means."""

    inputs: Inputs  # of the instances
    centres: np.ndarray
    factors: np.ndarray

    def prepare(self, bags: BagBlock) -> Prepared:
        return self.of(self.inputs.prepare_bags(bags))

    def of(self, bags: Prepared) -> Prepared:
        """Prepare bags whose instances have been prepared."""
        summaries = summarise(bags.dense, len(self.inputs.numeric), bags.offsets)
        dense = np.empty_like(summaries)
        scale_columns(frozen(summaries), frozen(self.centres), frozen(self.factors), 1.0, dense)
        starts = bags.starts[bags.offsets]
        order = _order_in_rows(bags.columns, starts)
        values, kept, starts = add_up_entries(bags.values[order], bags.columns[order], starts - starts[0])
        kept = order[kept]
        return Prepared(dense, frozen(values), frozen(bags.slots[kept]), starts, frozen(bags.columns[kept]))


def _order_in_rows(columns: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the positions of the entries of CSR rows, with each row's sorted by their columns."""
    from scipy import sparse

    entries = np.arange(starts[0], starts[-1])
    if not len(entries):
        return entries
    rows = sparse.csr_array((entries, columns[entries], starts - starts[0]), (len(starts) - 1, int(columns.max()) + 1))
    rows.sort_indices()
    return rows.data


def _learn_summaries(inputs: Inputs, bags: BagBlock) -> _Summaries:
    """Work out the scales from some bags. A column that varies little is not blown up."""
    prepared = inputs.prepare_bags(bags)
    summaries = summarise(prepared.dense, len(inputs.numeric), prepared.offsets).astype(np.float64)
    deviations = summaries.std(axis=0)
    deviations = np.maximum(deviations, np.sqrt(np.mean(deviations**2)))
    return _Summaries(inputs, summaries.mean(axis=0), 1 / np.where(deviations > 0, deviations, np.inf))


class BagPredictor(Predictor):
    """Predicts the labels of bags. Its `ensemble` is that of whole bags, and its `inputs` those of single instances.

    Unless the labels have vectors, the `factors` mix in the networks `of_instances`, which score each instance.
    """

    def __init__(
        self, summaries: _Summaries, of_bags: Ensemble, of_instances: Ensemble | None = None, factors: Any = None
    ) -> None:
        super().__init__(summaries.inputs, of_bags)
        self._summaries, self._of_instances, self._factors = summaries, of_instances, factors
        self._baseline = of_bags.loss.scores_of(of_bags.mean_labels)

    def batches(self, block: BagBlock, n_rows: int) -> list[slice]:
        return pack(np.diff(block.offsets).tolist(), n_rows) if block.shape[0] else [slice(0)]

    def content(self, block: BagBlock) -> Prepared:
        return self._summaries.prepare(block)

    def predict(self, block: BagBlock) -> tuple[np.ndarray, Prepared]:
        if self._of_instances is None:
            return super().predict(block)
        bags = self.inputs.prepare_bags(block)
        rows = self._summaries.of(bags)
        return self.mix(self._of_instances.predict(bags), self.ensemble.predict(rows)), rows

    def mix(self, of_instances: np.ndarray, of_bags: np.ndarray) -> np.ndarray:
        """Return the probabilities that follow from those of the two kinds of network."""
        differences = self.ensemble.loss.scores_of(np.stack([of_instances, of_bags], axis=2)) - self._baseline[:, None]
        parts = differences * self._factors
        return sigmoid(self._baseline + parts[..., 0] + parts[..., 1])

    def instance_scores(self, instances: Matrix) -> np.ndarray:
        """Return each instance's scores: the mean of the networks for instances, or else those of a bag of it alone."""
        if self._of_instances is None:
            predictions, _ = self.predict(BagBlock(instances, np.arange(instances.shape[0] + 1)))
            return CROSS_ENTROPY.scores_of(self.ensemble.expand(predictions))
        rows, networks = self.inputs.prepare(instances), self._of_instances.networks
        scores = np.zeros((rows.size, len(self._baseline)))
        for network in networks:
            Network.add_scores(network, scores, rows)  # with no pooling
        return scores / len(networks)

    def arrays(self) -> Arrays:
        _, centres, factors = self._summaries
        arrays = super().arrays() | {"summary_centres": centres, "summary_factors": factors}
        if self._of_instances:
            arrays |= {_INSTANCES + name: array for name, array in self._of_instances.arrays().items()}
            arrays["mix_factors"] = self._factors
        return arrays

    def spec(self) -> dict[str, Any]:
        return super().spec() | ({"instances": self._of_instances.spec()} if self._of_instances else {})

    @classmethod
    def rebuild(cls, spec: dict[str, Any], arrays: Arrays) -> "BagPredictor":
        summaries = _Summaries(Inputs.rebuild(arrays), arrays["summary_centres"], arrays["summary_factors"])
        if "instances" not in spec:
            return cls(summaries, Ensemble.rebuild(spec, arrays))
        own = {name.removeprefix(_INSTANCES): array for name, array in arrays.items() if name.startswith(_INSTANCES)}
        of_instances = Ensemble.rebuild(spec["instances"], own, _PoolingNetwork)
        return cls(summaries, Ensemble.rebuild(spec, arrays), of_instances, arrays["mix_factors"])


def fit_bags(shuffled: Shuffled, features: Features, wishes: Wishes, executor: Executor) -> Fit:
    """Learn from shuffled bags, with a sigmoid for each label."""
    pages, first, n_labels = shuffled.pages, shuffled.first, shuffled.first.labels.shape[1]
    hidden, epochs, seed = wishes
    inputs = learn_inputs(shuffled.training_rows(features), max_slots(hidden, first.labels), _MAX_RAMPS)
    summaries, bag_size = _learn_summaries(inputs, first.features), shuffled.n_instances / pages.n_rows
    n_summaries, folds = len(summaries.centres), Folds(pages, first, summaries.prepare, seed)
    if is_sparse(first.labels):
        return fit_vectors(shuffled, folds, inputs, n_summaries, wishes, partial(BagPredictor, summaries))

    layers = default_hidden(n_summaries, inputs.n_slots, pages.n_rows) if hidden is None else hidden
    shape, step = Shape(n_summaries, inputs.n_slots, layers, n_labels), rows_per_step(pages.n_rows)
    whole = Problem(folds, summaries.prepare, Network, shape, CROSS_ENTROPY, *shuffled.means, step // 2, seed)
    shape = Shape(inputs.n_dense, inputs.n_slots, _INSTANCE_HIDDEN if hidden is None else hidden, n_labels, n_labels)
    n_bags = int(np.clip(_BATCH_INSTANCES / bag_size, 1, step // 4))
    pooled = Problem(folds, inputs.prepare_bags, _PoolingNetwork, shape, CROSS_ENTROPY, *shuffled.means, n_bags, seed)
    of_instances = solve(pooled, executor, epochs, shuffled.values_per_row, bag_size)
    whole = whole._replace(rows_seen=_BAGS_SEEN, preparing_work=_SUMMARY_WORK * shuffled.values_per_row)
    of_bags = solve(whole, executor, epochs, shuffled.values_per_row)

    held_out = list(zip(of_instances.predictions(), of_bags.predictions(), strict=False))
    factors = _learn_mix(whole, held_out)
    predictor = BagPredictor(summaries, of_bags.ensemble(), of_instances.ensemble(), factors)
    sharpness = np.mean([cast(_PoolingNetwork, network).sharpness for network in of_instances.networks], axis=0)
    shares = factors[:, 0] / np.maximum(factors.sum(axis=1), 1e-9)  # of the instances, in each label's score
    pooling = {"sharpness": sharpness.round(2).tolist(), "share": shares.round(2).tolist()}
    chosen = of_bags.chosen() | {"instances": of_instances.chosen() | pooling}
    return Fit(whole, shuffled, predictor, [predictor.mix(*pair) for pair in held_out], of_instances.history(), chosen)


def _learn_mix(problem: Problem, held_out: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return two factors for each label, from the predictions of the two kinds of network for each held-out fold.

    The mixed score is that of the mean labels plus each network's difference from it, times its factor. That is a
    logistic regression. It is fitted to all labels together, and then to each with those factors as its prior.
    """
    folds = [problem.folds.held_out(fold) for fold in range(len(held_out))]
    labels, weights = np.concatenate([fold.labels for fold in folds]), np.concatenate([fold.weights for fold in folds])
    scores = problem.loss.scores_of(np.concatenate([np.stack(pair, axis=2) for pair in held_out]))
    baseline, n_labels = problem.loss.scores_of(problem.mean_labels), problem.shape.n_labels
    if not (problem.folds.holds_out and len(weights)):  # scores for bags that the networks have learned say nothing
        return np.tile(_EVEN, (n_labels, 1))
    differences, weights = scores - baseline[:, None], weights / weights.mean()

    def step(factors: np.ndarray, prior: np.ndarray, precision: float) -> np.ndarray:
        """Take a short step of Newton's method. No factor becomes negative, so a higher score never lowers a bag's."""
        chances = sigmoid(baseline + np.einsum("blk,lk->bl", differences, factors * np.ones((n_labels, 1))))
        slopes = np.einsum("b,bl,blk->lk", weights, chances - labels, differences)
        curvatures = np.einsum("b,bl,blj,blk->ljk", weights, chances * (1 - chances), differences, differences)
        if factors.ndim == 1:  # all labels share them
            slopes, curvatures = slopes.sum(axis=0), curvatures.sum(axis=0)
        gradients = slopes + precision * (factors - prior)
        steps = np.linalg.solve(curvatures + precision * np.eye(2), gradients[..., None])[..., 0]
        return np.maximum(factors - np.clip(steps, -0.25, 0.25), 0)

    shared = _EVEN
    for _ in range(_NEWTON_STEPS):
        shared = step(shared, _EVEN, _SHARED_PRECISION)
    factors = np.tile(shared, (n_labels, 1))
    for _ in range(_NEWTON_STEPS):
        factors = step(factors, shared, _OWN_PRECISION)
    return factors
