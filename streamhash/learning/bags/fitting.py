"""Learn from bags. Both kinds of network hold out the same bags, on which their scores are then mixed."""

from typing import cast

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.arrays.fingerprints import batched_fingerprints
from streamhash.arrays.offsets import offsets_of, rows_in
from streamhash.arrays.values import canonical
from streamhash.learning.bags.instances import InstanceInputs, PoolingNetwork
from streamhash.learning.bags.mixing import learn_mix
from streamhash.learning.bags.predictor import BagPredictor
from streamhash.learning.bags.summaries import learn_summaries
from streamhash.learning.network.fitting import Fit, default_hidden, max_slots, rows_per_step, slot_shares, solve
from streamhash.learning.network.folds import Folds
from streamhash.learning.network.inputs import learn_inputs
from streamhash.learning.network.losses import CROSS_ENTROPY
from streamhash.learning.network.network import Network, Shape
from streamhash.learning.network.selection import Selected
from streamhash.learning.network.shuffling import Shuffled
from streamhash.learning.network.training import Problem

MAX_INSTANCES = 4096  # of a bag that the networks learn from. Predictions use all.
_INSTANCE_HIDDEN = (128,)
_MAX_RAMPS = 128  # fewer than a row gets, since a bag pays for them once for each instance
_BAGS_SEEN = 1_000_000  # fewer than rows are seen, since each sight of a bag summarises all of its instances
_SUMMARY_WORK = 200  # for each value of a bag. That many multiplications take about as long.
_BATCH_INSTANCES = 2048  # if bags are large, a step takes only as many of them as have this many instances


def canonical_bags(bags: BagBlock) -> BagBlock:
    """Sort each bag's instances by their fingerprints, so that their order is lost, and keep up to `MAX_INSTANCES`."""
    instances, sizes = canonical(bags.instances), np.diff(bags.offsets)
    order = np.lexsort((batched_fingerprints(instances), np.repeat(np.arange(len(sizes)), sizes)))
    kept = np.minimum(sizes, MAX_INSTANCES)
    return BagBlock(instances[order[rows_in(bags.offsets[:-1], kept)]], offsets_of(kept))


def fit_bags(shuffled: Shuffled, hidden: tuple[int, ...] | None, epochs: int | None, seed: int) -> Fit:
    """Learn from shuffled bags, with a sigmoid for each label."""
    pages, first, n_labels = shuffled.pages, shuffled.first, shuffled.first.labels.shape[1]
    inputs = learn_inputs(
        first.features.instances, shuffled.column_counts, shuffled.n_instances, max_slots(hidden, n_labels), _MAX_RAMPS
    )
    instances = InstanceInputs(inputs)
    summaries, bag_size = learn_summaries(instances, first.features), shuffled.n_instances / pages.n_rows
    folds, n_summaries = Folds(pages, first, summaries, seed), len(summaries.centres)

    layers = default_hidden(n_summaries, inputs.n_slots, pages.n_rows) if hidden is None else hidden
    shape = Shape(n_summaries, inputs.n_slots, layers, n_labels)
    whole = Problem(
        folds, summaries, Network, shape, CROSS_ENTROPY, *shuffled.means, rows_per_step(pages.n_rows) // 2, seed
    )
    shape = Shape(inputs.n_dense, inputs.n_slots, _INSTANCE_HIDDEN if hidden is None else hidden, n_labels, n_labels)
    batch_bags = int(np.clip(_BATCH_INSTANCES / bag_size, 1, rows_per_step(pages.n_rows) // 4))
    by_instance = whole._replace(inputs=instances, network_class=PoolingNetwork, shape=shape, batch_rows=batch_bags)
    of_instances = solve(by_instance, epochs, shuffled.values_per_row, bag_size)
    whole = whole._replace(rows_seen=_BAGS_SEEN, preparing_work=_SUMMARY_WORK * shuffled.values_per_row)
    of_bags = solve(whole, epochs, shuffled.values_per_row)

    held_out = list(zip(of_instances.predictions(by_instance), of_bags.predictions(whole), strict=False))
    factors = _factors(whole, held_out)
    predictor = BagPredictor(summaries, of_bags.ensemble(whole), of_instances.ensemble(by_instance), factors)
    chosen = of_bags.chosen() | {"instances": of_instances.chosen() | _pooling(of_instances, factors)}
    predictions, shares = [predictor.mix(*pair) for pair in held_out], slot_shares(inputs, shuffled)
    return Fit(whole, first, shares, predictor, predictions, of_instances.history(), chosen)


def _factors(problem: Problem, held_out: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Learn the factors that mix the two kinds of network, from their predictions for the held-out bags."""
    folds = [problem.folds.held_out(fold) for fold in range(len(held_out))]
    scores = problem.loss.scores_of(np.concatenate([np.stack(pair, axis=2) for pair in held_out]))
    labels, weights = np.concatenate([fold.labels for fold in folds]), np.concatenate([fold.weights for fold in folds])
    if not problem.folds.holds_out:  # the networks were judged on the bags that they had learned, which says nothing
        scores, labels, weights = scores[:0], labels[:0], weights[:0]
    return learn_mix(scores, problem.loss.scores_of(problem.mean_labels), labels, weights)


def _pooling(of_instances: Selected, factors: np.ndarray) -> dict[str, list[float]]:
    """Return for each label the sharpness of its pooling, and the instances' share in its score."""
    sharpness = np.mean([cast(PoolingNetwork, network).sharpness for network in of_instances.networks], axis=0)
    shares = factors[:, 0] / np.maximum(factors.sum(axis=1), 1e-9)
    return {"sharpness": sharpness.round(2).tolist(), "share": shares.round(2).tolist()}
