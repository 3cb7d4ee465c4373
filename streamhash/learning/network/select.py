"""Size the networks, choose their epochs and dropout on held-out rows, and learn those whose scores are averaged.

The search climbs from a setting that suits the size of the data, for as long as an allowance of work lasts. Work is
worked out from sizes and never timed, so the same rows give the same model on any machine and at any load.
"""

import logging
from collections.abc import Callable
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.blocks import Block, is_sparse
from streamhash.arrays.labels import trust_in
from streamhash.learning.network import train
from streamhash.learning.network.ensemble import SHRINKAGES, Ensemble, Predictor, ScoreCalibration
from streamhash.learning.network.inputs import MANY_LABELS, learn_inputs
from streamhash.learning.network.layers import CROSS_ENTROPY, KL_DIVERGENCE, Network, Shape
from streamhash.learning.network.shuffle import Folds, Shuffled, means_of
from streamhash.learning.network.train import Fit, Problem, Settings, Trial, Wishes, training_bytes
from streamhash.runtime.cache import hold
from streamhash.runtime.executors import Executor
from streamhash.schema import Features

logger = logging.getLogger(__name__)

# The shares of hidden units and of inputs that are dropped, from the weakest regularisation to the strongest.
_DROPOUTS = [(0.0, 0.0), (0.1, 0.0), (0.25, 0.05), (0.4, 0.25)]
_MANY_ROWS = 100_000  # from here on, the search starts with less dropout
_DENSE_EPOCHS, _SPARSE_EPOCHS, _MAX_EPOCHS = 12, 2, 108
_TRIAL_FOLDS = 2  # on which each setting is tried
_WHOLE_NETWORKS = 2  # are learned from all rows at the end, beside those that were judged
_MAX_NETWORKS = _TRIAL_FOLDS + _WHOLE_NETWORKS
_FEW_ROWS = 30_000  # with more, those that were judged add too little to be worth their time in every prediction
_VERY_FEW_ROWS, _SMALL_SPARSE_HIDDEN = 10_000, (32,)  # with fewer, several narrow networks beat a wide one
_MANY_FOLDS = 25  # with this many, a fold is too few rows to learn a network again for
_MAX_SEARCH_EPOCHS = 280  # of all settings together, which keeps a fit on a few rows quick
_UNEVEN, _MIN_WEIGHT_POWER = 4, 0.25  # weights whose mean square is this many squared means may be tempered so far
_MIN_TABLE_RATE = 1 / 16
_DAY_DECAY, _MAX_DECAY = 5.0, 20.0  # the rows of a day are alike, so they hold less than their number suggests
_VOTE_STRENGTHS = 2.0 ** np.arange(-1, 11)
_SHARPNESSES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.2, 1.35, 1.5, 2.0)
_EVEN_TRUST = 1.1  # the mean square of weights, in squared means, below which they make no difference
_MIN_GAIN = 0.001  # the share of the loss that another setting must save

# Work is counted in multiplications of the matrix products. A core does about 25 billion in a second.
_ALLOWANCE = 2.5e11  # for the search on one fold
_STEP_WORK, _PARAMETER_WORK, _TABLE_WORK = 1.5e6, 20, 25  # of each step, parameter in it, and table entry in it
_MAX_BYTES = 40 << 20  # of all networks together, unless one alone is larger

_MAX_TABLE_VALUES = 1 << 25  # beyond this, the rarest sparse columns get no weights
_MAX_FIRST_LAYER = 1 << 22  # the weights that very many numeric columns get by default
_ROWS_FOR_WIDE = 200_000  # from here on, larger layers pay
_STEP_ROWS = (2_000_000, 1024), (_ROWS_FOR_WIDE, 256), (20_000, 128), (0, 64)  # from so many rows on, so many in a step
_SPARSE_HIDDEN, _DENSE_HIDDEN = (128,), (256, 128)
_LARGE_SPARSE_HIDDEN, _LARGE_DENSE_HIDDEN = (64, 256), (256, 256)


class Selected(NamedTuple):
    """What a setting has given."""

    problem: Problem  # what has been solved
    settings: Settings
    networks: list[Network]  # Those that are to predict. Some may have learned from all rows.
    trials: list[Trial]  # for each of the first folds, how the network did that had not seen it
    # What suits those held-out rows best, and their loss with it.
    calibration: ScoreCalibration
    loss: float

    def ensemble(self) -> Ensemble:
        return Ensemble(self.networks, self.problem.loss, self.calibration, self.problem.mean_labels)

    def predictions(self) -> list[np.ndarray]:
        """Return the calibrated predictions for the rows of each fold that was held out."""
        predict = self.calibration.predictor(self.problem.loss, self.problem.mean_labels)
        return [predict(trial.scores) for trial in self.trials]

    def history(self) -> list[list[float]]:
        """Return pairs of an epoch and the held-out loss, as a mean over the networks that had rows to judge by."""
        histories = [trial.history for trial in self.trials if len(trial.scores)]
        return np.mean(histories, axis=0).tolist() if histories else []

    def chosen(self) -> dict[str, Any]:
        return self.problem.chosen(self.settings, len(self.networks))


def fit_network(shuffled: Shuffled, features: Features, wishes: Wishes, executor: Executor) -> Fit:
    """Learn from shuffled rows. Labels that sum to 1 in every row get a softmax, and others get sigmoids."""
    pages, first, n_labels = shuffled.pages, shuffled.first, shuffled.first.labels.shape[1]
    hidden, epochs, seed = wishes
    inputs = learn_inputs(shuffled.training_rows(features), max_slots(hidden, first.labels))
    folds = Folds(pages, first, inputs.prepare, seed, inputs.days)
    if is_sparse(first.labels):
        return train.fit_vectors(shuffled, folds, inputs, inputs.n_dense, wishes, partial(Predictor, inputs))
    if hidden is None and n_labels > MANY_LABELS and pages.n_rows < _ROWS_FOR_WIDE and shuffled.are_words(inputs):
        hidden = ()  # each label has too few rows for more than its linear path
    if hidden is None and inputs.n_slots and pages.n_rows < _VERY_FEW_ROWS:
        hidden = _SMALL_SPARSE_HIDDEN
    hidden = default_hidden(inputs.n_dense, inputs.n_slots, pages.n_rows) if hidden is None else hidden
    shape = Shape(inputs.n_dense, inputs.n_slots, hidden, n_labels)
    loss = KL_DIVERGENCE if shuffled.has_one_label else CROSS_ENTROPY
    problem = Problem(folds, inputs.prepare, Network, shape, loss, *shuffled.means, rows_per_step(pages.n_rows), seed)
    best = solve(problem, executor, epochs, shuffled.values_per_row)
    predictor = Predictor(inputs, best.ensemble())
    return Fit(best.problem, shuffled, predictor, best.predictions(), best.history(), best.chosen())


def max_slots(hidden: tuple[int, ...] | None, labels: Block) -> int:
    """Return how many sparse columns can have weights, where rows have labels like these."""
    if is_sparse(labels):
        return _MAX_TABLE_VALUES // (train.vector_width(labels.shape[1]) + (hidden[0] if hidden else 0))
    return _MAX_TABLE_VALUES // (labels.shape[1] + (hidden or _SPARSE_HIDDEN)[0])


def default_hidden(n_dense: int, n_slots: int, n_rows: int) -> tuple[int, ...]:
    """Return the widths of the hidden layers that suit data of this size."""
    if n_slots:
        return _LARGE_SPARSE_HIDDEN if n_rows >= _ROWS_FOR_WIDE else _SPARSE_HIDDEN
    first, second = _LARGE_DENSE_HIDDEN if n_rows >= _ROWS_FOR_WIDE else _DENSE_HIDDEN
    return int(np.clip(_MAX_FIRST_LAYER // max(1, n_dense), 16, first)), second


def rows_per_step(n_rows: int) -> int:
    return next(rows for n_from, rows in _STEP_ROWS if n_rows >= n_from)


def solve(
    problem: Problem, executor: Executor, epochs: int | None, values_per_row: float, instances_per_row: float = 1
) -> Selected:
    """Search the settings, or only the dropout if `epochs` is given. This moves the progress bar by one step."""
    shape, folds = problem.shape, problem.folds
    table_work = _TABLE_WORK * values_per_row * shape.table[1] if shape.n_slots else 0
    row_work = 3 * shape.n_weights * instances_per_row + table_work
    row_work += (_STEP_WORK + _PARAMETER_WORK * shape.n_parameters) / problem.batch_rows + problem.preparing_work
    allowed = _ALLOWANCE / (folds.pages.n_rows * row_work)  # in epochs
    start = _first_settings(problem, int(folds.pages.n_rows * instances_per_row), epochs)
    max_networks = max(1, min(_MAX_NETWORKS, _MAX_BYTES // shape.nbytes))
    n_kept = 2 * (max_networks - 1)  # of the best setting and of the one on trial, besides the one in training
    needs = {"the networks": n_kept * shape.nbytes + training_bytes(shape)}
    with hold(needs, "Use a smaller `hidden`, or fewer features"):
        if start.epochs > allowed or not folds.holds_out:
            (only,) = _Trainer(executor, start.epochs).judge(problem, [start], 1)
            return only if folds.holds_out else only._replace(calibration=ScoreCalibration())

        n_networks = max_networks if folds.pages.n_rows < _FEW_ROWS else min(max_networks, _WHOLE_NETWORKS)
        n_folds, n_whole = min(n_networks, _TRIAL_FOLDS), min(n_networks, _WHOLE_NETWORKS)
        searched = min(allowed, max(_MAX_SEARCH_EPOCHS, 3 * start.epochs))
        trainer = _Trainer(executor, (n_folds + 1) * min(searched, 12 * start.epochs))
        uneven = folds.mean_of(lambda page: (page.weights / problem.mean_weight) ** 2) > _UNEVEN
        best = _weigh_votes(trainer, *trainer.judge(problem, [start], n_folds))
        factor = 1 if epochs is not None else 2 if shape.n_slots else 3  # by which the search changes the epochs
        best = _search(trainer, best, searched, factor, uneven)
        if n_networks == n_folds and folds.n_folds >= _MANY_FOLDS:
            return best
        best = best._replace(networks=best.networks[: n_networks - n_whole])
        wholes = trainer.learn(best.problem, [best.settings], range(folds.n_folds, folds.n_folds + n_whole))
        return best._replace(networks=[*(network for network, _ in wholes), *best.networks])


def _first_settings(problem: Problem, n_rows: int, epochs: int | None) -> Settings:
    if epochs is None:
        dense_epochs = int(np.clip(problem.rows_seen // n_rows, _SPARSE_EPOCHS, _DENSE_EPOCHS))
        epochs = _SPARSE_EPOCHS if problem.shape.n_slots else dense_epochs
    settings = Settings(epochs, *_DROPOUTS[1 if n_rows >= _MANY_ROWS else 2])
    return settings._replace(decay=_DAY_DECAY) if problem.folds.by_days else settings


class _Trainer:
    """Learns networks side by side, on threads or on workers. So many `epochs` in all move the bar by one step."""

    def __init__(self, executor: Executor, epochs: float) -> None:
        self.executor, self._report = executor, train.EpochReport(epochs)

    def learn(self, problem: Problem, settings: list[Settings], folds: range) -> list[tuple[Network, Trial]]:
        """For each setting, learn a network without each of these folds."""
        learn, jobs = partial(train.train, problem, self._report), list(product(settings, folds))
        return self.executor.spread(learn, jobs, problem.folds.pages.nbytes, training_bytes(problem.shape))

    def judge(self, problem: Problem, settings: list[Settings], n_folds: int) -> list[Selected]:
        """Try each setting on the first folds."""
        learned, judged = iter(self.learn(problem, settings, range(n_folds))), []
        for one in settings:
            networks, trials = map(list, zip(*islice(learned, n_folds), strict=True))
            judged.append(_calibrated(Selected(problem, one, networks, trials, ScoreCalibration(), np.inf), problem))
            logger.info("%s has a held-out loss of %.5f, with %s", one, judged[-1].loss, judged[-1].calibration)
        return judged


def _calibrated(selected: Selected, problem: Problem) -> Selected:
    """Calibrate networks on their held-out rows, with the weights that those have in a problem."""
    scores = np.concatenate([trial.scores for trial in selected.trials])
    if not len(scores):  # these folds happen to be empty
        return selected
    folds = [problem.folds.held_out(fold) for fold in range(len(selected.trials))]
    labels, weights = map(np.concatenate, zip(*((fold.labels, fold.weights) for fold in folds), strict=True))

    def loss_of(calibration: ScoreCalibration) -> float:
        return problem.loss.mean(labels, calibration.predictor(problem.loss, problem.mean_labels)(scores), weights)

    best = min((ScoreCalibration(sharpness) for sharpness in _SHARPNESSES), key=loss_of)
    best = min((best._replace(shrinkage=shrinkage) for shrinkage in SHRINKAGES), key=loss_of)
    return selected._replace(calibration=best, loss=loss_of(best))


def _weigh_votes(trainer: _Trainer, plain: Selected) -> Selected:
    """Let rows with few votes count for less, if that predicts the held-out rows better under their given weights.

    The strength that is tried is the one under which their counts are the likeliest.
    """
    from scipy.special import gammaln

    problem, folds = plain.problem, range(len(plain.trials))
    totals = np.concatenate([[], *(page.totals for fold in folds for page in problem.folds.held_out(fold).pages)])
    if not totals.any():
        return plain
    counts = totals[:, None] * np.concatenate([problem.folds.held_out(fold).labels for fold in folds])
    predictions = np.maximum(np.concatenate(plain.predictions()), 1e-9)

    def log_likelihood(strength: float) -> float:
        of_labels = gammaln(counts + strength * predictions) - gammaln(strength * predictions)
        return of_labels.sum() - (gammaln(totals + strength) - gammaln(strength)).sum()

    strength = float(max(_VOTE_STRENGTHS, key=log_likelihood))
    trust = trust_in(totals, strength)
    if np.mean(trust**2) < _EVEN_TRUST * trust.mean() ** 2:
        return plain
    trusting = problem.folds.trusting(strength)
    mean_labels, mean_weight = means_of(trusting.pages)
    weighed = problem._replace(folds=trusting, mean_labels=mean_labels, mean_weight=mean_weight, vote_strength=strength)
    (trial,) = trainer.judge(weighed, [plain.settings], len(folds))
    return trial if _calibrated(trial, problem).loss < plain.loss * (1 - _MIN_GAIN) else plain


def _search(trainer: _Trainer, best: Selected, allowed: float, factor: int, uneven: bool) -> Selected:
    """Try the settings that a climb asks for. Spare workers try its next ones too, which never changes its outcome."""
    known, n_folds = {best.settings: best}, len(best.trials)
    at_once = max(1, trainer.executor.n_places(best.problem.folds.pages.nbytes) // n_folds)
    while True:
        best, wanted = _climb(known, allowed, factor, uneven)
        if not wanted:
            return best
        for settings, one in known.items():
            if one is not best and one.loss >= best.loss * (1 - _MIN_GAIN):  # it can no longer win
                known[settings] = one._replace(networks=[])
        known |= {one.settings: one for one in trainer.judge(best.problem, wanted[:at_once], n_folds)}


def _climb(known: dict[Settings, Selected], limit: float, factor: int, uneven: bool) -> tuple[Selected, list[Settings]]:
    """From the first trial on, change one setting after another while that helps. The epochs change by a factor.

    Returns the best as far as the `known` trials go, and the settings that come next if none of those helps.
    """
    best = next(iter(known.values()))
    tried = [best.settings]
    wanted: list[Settings] = []

    def follow(move: Callable[[Settings], Settings]) -> bool:
        """Repeat a move for as long as it helps and the `limit` of epochs allows. Returns whether it helped at all."""
        nonlocal best
        origin = best.settings
        while (settings := move(best.settings)) not in tried:
            if sum(one.epochs for one in (*tried, settings)) > limit:
                break
            tried.append(settings)
            if settings not in known:
                wanted.append(settings)
            elif not wanted and known[settings].loss < best.loss * (1 - _MIN_GAIN):
                best = known[settings]
        return best.settings != origin

    if uneven:
        follow(lambda one: one._replace(weight_power=max(_MIN_WEIGHT_POWER, one.weight_power / 2)))
    if best.problem.shape.n_slots and best.calibration.sharpness < 1:  # the network is too sure of itself
        follow(lambda one: one._replace(table_rate=max(_MIN_TABLE_RATE, one.table_rate / 4)))
    if best.problem.folds.by_days:
        change = 3 if best.calibration.sharpness < 0.9 else 1 / 3
        follow(lambda one: one._replace(decay=round(min(_MAX_DECAY, change * one.decay), 2)))
    wants_more = follow(partial(_longer, factor))
    if not wants_more:
        follow(partial(_longer, 1 / factor))
    if best.problem.shape.n_slots and best.problem.folds.pages.n_rows < _VERY_FEW_ROWS:
        follow(partial(_damped, factor))
    first_guess = -1 if wants_more else 1  # a network that gains from more epochs is not overfitting
    if not follow(partial(_stronger, first_guess)):
        follow(partial(_stronger, -first_guess))
    if best.settings.dropout > tried[0].dropout:  # more dropout may need more epochs
        follow(partial(_longer, factor))
    return best, wanted


def _longer(factor: float, settings: Settings) -> Settings:
    epochs = int(np.clip(round(settings.epochs * factor), 1, _MAX_EPOCHS))
    return settings if factor == 1 else settings._replace(epochs=epochs)


def _stronger(steps: int, settings: Settings) -> Settings:
    strength = _DROPOUTS.index((settings.dropout, settings.input_dropout)) + steps
    dropout, input_dropout = _DROPOUTS[int(np.clip(strength, 0, len(_DROPOUTS) - 1))]
    return settings._replace(dropout=dropout, input_dropout=input_dropout)


def _damped(factor: int, settings: Settings) -> Settings:
    return settings if settings.is_damped else _longer(factor, settings._replace(is_damped=True, table_rate=1.0))
