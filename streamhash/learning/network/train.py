"""Learn one network by gradient descent on mini-batches, a page of shuffled rows at a time."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import pairwise
from operator import call
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.blocks import Block, as_dense, is_sparse
from streamhash.arrays.offsets import ceil_div, offsets_of
from streamhash.kernels.descent import adagrad, adamw
from streamhash.kernels.jit import frozen
from streamhash.kernels.layers import add_table_rows
from streamhash.kernels.scaling import UNKNOWN
from streamhash.learning.network.ensemble import LabelVectors, Predictor, ScoreCalibration, VectorEnsemble, unit_rows
from streamhash.learning.network.inputs import Inputs, Prepare, Prepared
from streamhash.learning.network.layers import COUNT_DIVERGENCE, Loss, Network, Shape
from streamhash.learning.network.shuffle import Folds, Page, Shuffled
from streamhash.runtime import progress
from streamhash.runtime.budget import batches
from streamhash.runtime.cache import hold
from streamhash.runtime.threads import in_threads, single_blas

# These were chosen on validation rows of the reference sets and of the words.
RATE = 2e-3  # of AdamW, for the layers
_USUAL_INPUTS, _MAX_SPEED = 128, 5  # a layer with fewer inputs needs larger weights, and so gets a higher rate
_HIDDEN_RATE = 0.2  # of Adagrad, for the table's hidden columns
_LINEAR_RATE, _MAX_LINEAR_RATE = 1.4, 0.5  # for its linear ones. The first is the length of a step over all labels.
_FIRST_SQUARES = (1e-6, 2e-3)  # where Adagrad's sums start, for the hidden and the linear columns
_DAMPED_SQUARES = (1e-3, 0.1)
_WARM_UP = 0.05  # the share of the steps over which the rates rise. They then fall to 0 in a straight line.

_CHECKS = 8  # how often the held-out loss is taken
_OVERLAPPING_ROWS = 1_000_000  # from here on a fit mostly learns one network, which leaves a thread to spare

Batch = tuple[Prepared, Block, np.ndarray]  # the rows of a step, their labels and their weights


class Settings(NamedTuple):
    """What is chosen on held-out rows."""

    epochs: int
    # The shares of hidden units and of inputs that are dropped. Where labels have vectors, only sparse inputs are.
    dropout: float
    input_dropout: float
    # A factor on the rates of the table. It is small where the sparse columns are mostly noise.
    table_rate: float = 1.0
    # The rows' weights count to this power in the steps. Below 1, a few heavy rows no longer drown all others.
    weight_power: float = 1.0
    decay: float = 0.3  # AdamW's weight decay
    # Whether Adagrad starts so slowly that a rare column no longer learns as quickly as a common one.
    is_damped: bool = False


class Wishes(NamedTuple):
    """What the user asks of a network. Where `hidden` or `epochs` is None, it is chosen from the data."""

    hidden: tuple[int, ...] | None
    epochs: int | None
    seed: int


class Problem(NamedTuple):
    """What all networks of one fit share."""

    folds: Folds
    prepare: Prepare
    network_class: type[Network]
    shape: Shape
    loss: Loss
    # The weighted mean of the labels, which a network predicts at first, and the mean of the weights.
    mean_labels: np.ndarray
    mean_weight: float
    batch_rows: int  # about how many rows a step takes
    seed: int
    # The strength by which the weights have been lowered for rows with few votes, or 0. See `trust_in`.
    vote_strength: float = 0.0
    # On large dense data, the search starts with as many epochs as show a network this many rows or instances.
    rows_seen: int = 5_000_000
    # What it costs to prepare a row in each epoch, counted in multiplications, where that is not negligible.
    preparing_work: float = 0.0

    def chosen(self, settings: Settings, n_networks: int = 1) -> dict[str, Any]:
        chosen = {"hidden": list(self.shape.hidden), **settings._asdict()}
        return chosen | {"networks": n_networks, "vote_strength": self.vote_strength}


class Trial(NamedTuple):
    """A network's scores for the rows that it has not seen, and pairs of an epoch and the loss on those rows."""

    scores: np.ndarray
    history: list[tuple[float, float]]


class Fit(NamedTuple):
    """What has been learned, and from which rows."""

    problem: Problem
    shuffled: Shuffled
    predictor: Predictor
    predictions: list[np.ndarray]  # for the rows of each of the first folds, those of a network that has not seen them
    history: list[list[float]]  # pairs of an epoch and the held-out loss
    chosen: dict[str, Any]  # the JSON of the settings that were chosen from the data

    def held_out(self) -> Iterator[tuple[Page, np.ndarray]]:
        """Yield the pages of those folds, each with its predictions."""
        for fold, predictions in enumerate(self.predictions):
            for page in self.problem.folds.held_out(fold).pages:
                yield page, predictions[: page.size]
                predictions = predictions[page.size :]

    def held_out_labels(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the dense labels, the probabilities and the weights of those rows, a few at a time."""
        for page, predictions in self.held_out():
            for rows in batches(page.size, page.labels.shape[1]):
                labels = as_dense(page.labels[rows]).astype(np.float64)
                yield labels, self.predictor.ensemble.expand(predictions[rows]), page.weights[rows]


class _Dropout:
    """Gives factors that are 0 for the dropped share. They are a window on one array, which is quicker than drawing."""

    def __init__(self, share: float, random: np.random.Generator) -> None:
        self._share, self._random, self._pool = share, random, np.empty(0, np.float32)
        self.factor = 1 / (1 - share)

    def __call__(self, size: int) -> np.ndarray:
        if len(self._pool) < 2 * size:
            kept = self._random.random(3 * size + 4096, np.float32) >= self._share
            self._pool = frozen(kept * np.float32(self.factor))
        start = int(self._random.random() * (len(self._pool) - size))
        return self._pool[start : start + size]


class Descent:
    """A network, and the state of its optimisers: AdamW for the layers and Adagrad for the table."""

    def __init__(self, problem: Problem, settings: Settings, network: Network, random: np.random.Generator) -> None:
        shape, self._loss, self.network = problem.shape, problem.loss, network
        self._gradients = Network(shape, np.zeros_like(network.parameters), network.table[:0])
        flat = [network.parameters, self._gradients.parameters, *np.zeros((2, shape.n_parameters), np.float32)]
        edges = offsets_of([inputs * outputs for inputs, outputs in shape.layers])
        speeds = [float(np.clip(np.sqrt(_USUAL_INPUTS / max(1, inputs)), 1, _MAX_SPEED)) for inputs, _ in shape.layers]
        self._parts = [  # each has its arrays, its rate and its weight decay
            (tuple(array[start:stop] for array in flat), speed * RATE, settings.decay / speed)
            for (start, stop), speed in zip(pairwise(edges), speeds, strict=True)
        ]
        self._parts.append((tuple(array[shape.n_weights :] for array in flat), RATE, 0.0))  # the biases
        first_squares = _DAMPED_SQUARES if settings.is_damped else _FIRST_SQUARES
        self._table_squares = np.tile(np.array(first_squares, np.float32), (shape.n_slots, 1))
        linear_rate = min(_MAX_LINEAR_RATE, _LINEAR_RATE / shape.n_labels**0.5)
        self._table_rates = settings.table_rate * _HIDDEN_RATE, settings.table_rate * linear_rate
        self._dropout, self._steps = _Dropout(settings.dropout, random), 0

    def _errors(self, scores: np.ndarray, labels: Block, weights: np.ndarray, pace: float) -> np.ndarray:
        """Return the gradients of the network's outputs."""
        errors = self._loss.predict(scores)
        errors -= labels
        errors *= weights
        return errors

    def steps(self, given: Iterator[Batch], total: int) -> Iterator[int]:
        """Take a step on each batch, of `total` rows in all, and yield how many rows have been done."""
        done = 0
        for rows, labels, weights in given:
            pace = _pace_at((done + len(weights) / 2) / total)
            first = self._move_layers(rows, self.network.forward(rows, self._dropout), labels, weights, pace)
            if self.network.shape.n_slots:
                self._move_table(rows, first, pace)
            done += len(weights)
            yield done

    def overlapping_steps(self, given: Iterator[Batch], total: int) -> Iterator[int]:
        """Do the same on two threads. The table learns a step late, whether or not there is a second thread."""
        network, done = self.network, 0

        def of_table(late: tuple[Prepared, np.ndarray, float] | None) -> tuple[Batch, np.ndarray] | None:
            """Take the table's part of the last step, and look up the rows of the next."""
            if late:
                self._move_table(*late)
            if (batch := next(given, None)) is None:
                return None
            rows, sums = batch[0], np.zeros((batch[0].size, network.shape.table[1]), np.float32)
            add_table_rows(rows.values, rows.slots, rows.starts, frozen(network.table), sums)
            return batch, sums

        def of_layers(batch: Batch, sums: np.ndarray) -> tuple[Prepared, np.ndarray, float]:
            (rows, labels, weights), pace = batch, _pace_at((done + len(sums) / 2) / total)
            sums += rows.dense @ network.matrices[0] + network.biases[0]
            return rows, self._move_layers(rows, network.forward_from(sums, self._dropout), labels, weights, pace), pace

        late, coming = None, of_table(None)
        while coming:
            halves: list[Callable[[], Any]] = [partial(of_layers, *coming), partial(of_table, late)]
            late, coming = in_threads(call, halves)
            done += late[0].size
            if not coming:
                self._move_table(*late)
            yield done

    def _move_layers(
        self, rows: Prepared, forward: tuple[np.ndarray, Any], labels: Block, weights: np.ndarray, pace: float
    ) -> np.ndarray:
        """Return the gradients of the first layer's sums."""
        (scores, activations), self._steps = forward, self._steps + 1
        errors = self._errors(scores, labels, weights, pace)
        first = self.network.backward(rows, activations, errors, self._dropout.factor, self._gradients)
        for arrays, rate, decay in self._parts:
            adamw(arrays, self._steps, pace * rate, decay)
        return first

    def _move_table(self, rows: Prepared, first: np.ndarray, pace: float) -> None:
        network, rates = self.network, (pace * self._table_rates[0], pace * self._table_rates[1])
        entries = rows.values, rows.slots, rows.starts
        adagrad(entries, first, network.table, self._table_squares, network.shape.first_hidden, rates)


def _pace_at(done: float) -> float:
    """Return the share of the full rates for a step that comes after this share of all steps."""
    return min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))


def training_bytes(shape: Shape) -> int:
    """Return the memory that `train` takes for a network: it, its gradients, its optimisers and its layout."""
    return shape.nbytes + 4 * 4 * shape.n_parameters + 8 * shape.n_slots


class EpochReport:
    """Moves the progress bar at each check of a network, by one step for so many epochs in all."""

    def __init__(self, epochs: float) -> None:
        self._epochs, self._steps_left = epochs, 1.0

    def __call__(self, settings: Settings, epoch: float, loss: float) -> None:
        steps = min(self._steps_left, settings.epochs / _CHECKS / self._epochs)
        self._steps_left -= steps
        note = f"epoch {epoch:.3g} of {settings.epochs}"
        progress.advance(steps, note if np.isnan(loss) else f"{note}, held-out loss {loss:.4f}")


@single_blas()
@np.errstate(over="ignore", invalid="ignore")  # each check looks for what these would warn of
def train(problem: Problem, report: EpochReport, job: tuple[Settings, int]) -> tuple[Network, Trial]:
    """Learn a network with some settings from the rows outside a fold."""
    settings, fold = job
    random, loss = np.random.default_rng([problem.seed, fold]), problem.loss
    network = problem.network_class.initial(problem.shape, loss.scores_of(problem.mean_labels), random)
    descent = Descent(problem, settings, network, random)
    pages, labels, weights, n_training = problem.folds.held_out(fold)
    history: list[tuple[float, float]] = []

    def check() -> np.ndarray:
        """Note the held-out loss, and return the scores."""
        now, n_labels = copy(network), problem.shape.n_labels
        parts = [now.add_scores(np.zeros((page.size, n_labels)), problem.prepare(page.features)) for page in pages]
        scores, epoch = np.concatenate([np.empty((0, n_labels)), *parts]), settings.epochs * len(history) / _CHECKS
        history.append((epoch, loss.mean(labels, loss.predict(scores), weights) if len(scores) else np.nan))
        return scores

    scores, total = check(), settings.epochs * n_training
    if problem.shape.n_slots and problem.network_class is Network and problem.folds.pages.n_rows >= _OVERLAPPING_ROWS:
        steps = descent.overlapping_steps(batches_of_epochs(problem, settings, fold, *random.spawn(1)), total)
    else:
        steps = descent.steps(batches_of_epochs(problem, settings, fold, random), total)
    for done in steps:
        while done * _CHECKS >= total * len(history):
            scores = check()
            if not (np.isfinite(scores).all() and np.isfinite(network.parameters).all()):
                raise ValueError(
                    f"The network's loss is not finite in epoch {ceil_div(settings.epochs * done, total)}, so nothing "
                    "was stored. Look for extreme values in the features or in sample_weight."
                )
            report(settings, *history[-1])
    return network, Trial(scores, history)


def batches_of_epochs(problem: Problem, settings: Settings, fold: int, random: np.random.Generator) -> Iterator[Batch]:
    """Yield the rows, labels and weights of each step. Each epoch shuffles the pages, and the rows of each page."""
    pages, dropout = problem.folds.pages, _Dropout(settings.input_dropout, random)
    power = settings.weight_power
    scale = 1.0 if power == 1 else problem.folds.mean_of(lambda page: (page.weights / problem.mean_weight) ** power)
    for _ in range(settings.epochs):
        for number in random.permutation(len(pages)):
            page = pages[number]
            page = page.take(random.permutation(problem.folds.training_rows(page, fold)))
            if not page.size:
                continue
            rows, weights = problem.prepare(page.features), page.weights / problem.mean_weight
            weights = (weights**power / scale).astype(np.float32)[:, None]
            n_batches = max(1, round(page.size / problem.batch_rows))
            if settings.input_dropout:
                values = frozen(rows.values * dropout(len(rows.values)))
                rows = rows._replace(values=values, slots=frozen(np.where(values, rows.slots, np.int32(UNKNOWN))))
            for start, stop in pairwise(page.size * batch // n_batches for batch in range(n_batches + 1)):
                batch = rows.rows(start, stop)
                if settings.input_dropout and not is_sparse(page.labels):
                    np.multiply(batch.dense, dropout(batch.dense.size).reshape(batch.dense.shape), out=batch.dense)
                yield batch, page.labels[start:stop], weights[start:stop]


# Where labels are many, each has a vector, and a step sees only a sample of them: the labels of the step's rows and
# some random ones. So its time does not depend on their number. These were chosen on validation rows of WordNet.
_STEP_ROWS, _RANDOM_LABELS = 128, 128
_SCALE = 5.0  # of the products with the vectors, while they learn
_TABLE_RATE, _VECTOR_RATE, _SAMPLED_SQUARE = 0.1, 0.08, 1e-4  # of Adagrad, whose sums start at the last
_TABLE_DEVIATION, _VECTOR_DEVIATION = 0.01, 0.05
_PRIOR = 0.2  # a label's bias is this share of the logarithm of its frequency
_RARITY_POWER = 0.75  # of the inverse document frequency
_DROPOUTS = 0.1, 0.5  # of hidden units, and of sparse entries

_MAX_WIDTH, _MAX_VECTOR_VALUES = 256, 1 << 26  # with very many labels, the vectors get shorter
_HIDDEN = (256,)


def vector_width(n_labels: int) -> int:
    return min(_MAX_WIDTH, _MAX_VECTOR_VALUES // n_labels)


class _SampledDescent(Descent):
    """Moves the vectors of the sampled labels along with the network.

    Each true label of a row competes in a softmax with the sample's wrong labels, and not with its other true ones.
    """

    def __init__(self, problem: Problem, settings: Settings, labels: LabelVectors, random: np.random.Generator) -> None:
        network = Network.initial(problem.shape, np.zeros(problem.shape.n_labels), random)
        random.standard_normal(dtype=np.float32, out=network.table)
        network.table *= _TABLE_DEVIATION
        for bias in network.biases:  # so that no output starts at the length 0
            bias[:] = _TABLE_DEVIATION * random.standard_normal(len(bias))
        super().__init__(problem, settings, network, random)
        self._table_rates, self._table_squares[:] = (_TABLE_RATE, _TABLE_RATE), _SAMPLED_SQUARE
        self._labels, self._random = labels, random
        self._squares = np.full(len(labels.biases), _SAMPLED_SQUARE, np.float32)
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
