"""Learn a network for many labels, each of which has a vector. A step sees only a sample of them.

Each true label of a row competes in a softmax with the wrong labels of the sample, and not with the row's other true
ones. The sample is the labels of the step's rows and some random ones. So its time does not depend on their number.
"""

from collections.abc import Callable

import numpy as np

from streamhash.arrays.blocks import Block
from streamhash.learning.network.ensemble import LabelVectors, Predictor, ScoreCalibration, VectorEnsemble, unit_rows
from streamhash.learning.network.inputs import Inputs, Prepared
from streamhash.learning.network.layers import COUNT_DIVERGENCE, Network, Shape
from streamhash.learning.network.shuffle import Folds, Shuffled
from streamhash.learning.network.train import Descent, Fit, Problem, Settings, Wishes, batches_of_epochs, training_bytes
from streamhash.runtime import progress
from streamhash.runtime.cache import hold

# These were chosen on validation rows of WordNet.
_STEP_ROWS, _RANDOM_LABELS = 128, 128
_SCALE = 5.0  # of the products with the vectors, while they learn
_TABLE_RATE, _VECTOR_RATE, _FIRST_SQUARE = 0.1, 0.08, 1e-4  # of Adagrad
_TABLE_DEVIATION, _VECTOR_DEVIATION = 0.01, 0.05
_PRIOR = 0.2  # a label's bias is this share of the logarithm of its frequency
_RARITY_POWER = 0.75  # of the inverse document frequency
_DROPOUTS = 0.1, 0.5  # of hidden units, and of sparse entries

_MAX_WIDTH, _MAX_VECTOR_VALUES = 256, 1 << 26  # with very many labels, the vectors get shorter
_HIDDEN = (256,)


def vector_width(n_labels: int) -> int:
    """Return the length of each label's vector."""
    return min(_MAX_WIDTH, _MAX_VECTOR_VALUES // n_labels)


class _SampledDescent(Descent):
    """Moves the vectors of the sampled labels along with the network."""

    def __init__(self, problem: Problem, settings: Settings, labels: LabelVectors, random: np.random.Generator) -> None:
        network = Network.initial(problem.shape, np.zeros(problem.shape.n_labels), random)
        random.standard_normal(dtype=np.float32, out=network.table)
        network.table *= _TABLE_DEVIATION
        for bias in network.biases:  # so that no output starts at the length 0
            bias[:] = _TABLE_DEVIATION * random.standard_normal(len(bias))
        super().__init__(problem, settings, network, random)
        self._table_rates, self._table_squares[:] = (_TABLE_RATE, _TABLE_RATE), _FIRST_SQUARE
        self._labels, self._random = labels, random
        self._squares = np.full(len(labels.biases), _FIRST_SQUARE, np.float32)
        shares = np.append(problem.mean_labels, max(0, 1 - problem.mean_labels.sum())).clip(max=0.999)
        is_missed = (1 - shares) ** _STEP_ROWS * (1 - 1 / len(shares)) ** _RANDOM_LABELS
        self._log_chances = np.log1p(-is_missed).astype(np.float32)  # of each label to be in a step's sample

    def _errors(self, scores: np.ndarray, labels: Block, weights: np.ndarray, pace: float) -> np.ndarray:
        (outputs, lengths), n_vectors = unit_rows(scores), len(self._squares)
        sizes = np.diff(labels.indptr)
        unlabelled = np.flatnonzero(sizes == 0)
        rows = np.append(np.arange(len(sizes)).repeat(sizes), unlabelled)
        true = np.append(labels.indices, np.full(len(unlabelled), n_vectors - 1))
        sample = np.union1d(true, self._random.integers(n_vectors, size=_RANDOM_LABELS))
        vectors, columns = self._labels.vectors[sample], sample.searchsorted(true)

        # A wrong label stands for those like it that are not in the sample.
        errors = np.float32(_SCALE) * outputs @ vectors.T + self._labels.biases[sample]
        errors -= self._log_chances[sample]
        errors[rows, columns] += self._log_chances[true]
        np.exp(np.maximum(errors - errors.max(axis=1, keepdims=True), -40), out=errors)
        of_true, errors[rows, columns] = errors[rows, columns], 0
        of_wrong = errors.sum(axis=1)[rows]
        factors = np.float32(_SCALE) * weights[rows, 0] / (of_true + of_wrong)
        errors *= np.bincount(rows, factors, len(errors)).astype(np.float32)[:, None]
        errors[rows, columns] = -of_wrong * factors

        of_outputs, of_vectors = errors @ vectors, errors.T @ outputs
        self._squares[sample] += np.square(of_vectors).mean(axis=1)
        of_vectors *= (np.float32(pace * _VECTOR_RATE) / np.sqrt(self._squares[sample]))[:, None]
        self._labels.vectors[sample] = vectors - of_vectors
        of_outputs -= outputs * (of_outputs * outputs).sum(axis=1, keepdims=True)
        return of_outputs / lengths


def fit_vectors(
    shuffled: Shuffled, folds: Folds, inputs: Inputs, n_dense: int, wishes: Wishes, predictor: Callable[..., Predictor]
) -> Fit:
    """Learn from all folds but the first, and move the bar by one step. `predictor` makes one of an ensemble."""
    (mean_labels, _), n_rows, (hidden, epochs, seed) = shuffled.means, shuffled.pages.n_rows, wishes
    if hidden is None:
        hidden = () if shuffled.are_words(inputs) else _HIDDEN
    n_vectors, width, random = len(mean_labels) + 1, vector_width(len(mean_labels)), np.random.default_rng(seed)
    shape = Shape(n_dense, inputs.n_slots, hidden, width)
    settings = Settings(epochs or int(np.clip(round(100 / n_rows**0.25), 3, 20)), *_DROPOUTS)
    needs = {"the network": training_bytes(shape), "the vectors of the labels": 2 * 4 * n_vectors * width}
    with hold(needs, "Use fewer labels"):
        counts = n_rows * np.append(mean_labels, max(0, 1 - mean_labels.sum()))
        labels = LabelVectors(
            random.standard_normal((n_vectors, width), np.float32),
            (_PRIOR * np.log(counts + 0.1)).astype(np.float32),
            np.append(np.maximum(-np.log(shuffled.slot_shares(inputs)), 0.01) ** _RARITY_POWER, 0).astype(np.float32),
        )
        labels.vectors[:] *= _VECTOR_DEVIATION

        def prepare(block: Block) -> Prepared:
            return labels.weighed(folds.prepare(block))

        problem = Problem(folds, prepare, Network, shape, COUNT_DIVERGENCE, *shuffled.means, _STEP_ROWS, seed)
        descent = _SampledDescent(problem, settings, labels, random)
        total, before = settings.epochs * folds.held_out(0).n_training, 0
        for done in descent.steps(batches_of_epochs(problem, settings, 0, random), total):
            progress.advance((done - before) / total)
            before = done
        labels.vectors[:] *= _SCALE
        if not np.isfinite(labels.vectors).all():
            raise ValueError("The network's loss is not finite. Look for extreme values in the features or weights.")
        ensemble = VectorEnsemble(descent.network, labels, mean_labels, ScoreCalibration(), None)
        held_out = folds.held_out(0)
        outputs = [ensemble.predict(folds.prepare(page.features)) for page in held_out.pages]
        predictions = np.concatenate([np.empty((0, width), np.float32), *outputs])
        ensemble.calibrate(predictions, held_out.labels, not shuffled.has_one_label)
    return Fit(problem, shuffled, predictor(ensemble), [predictions], [], problem.chosen(settings))
