"""Choose the epochs and the dropout on held-out rows, and learn the networks whose scores are averaged.

The search climbs from a setting that suits the size of the data, for as long as an allowance of work lasts. Work is
worked out from sizes and never timed, so the same rows give the same model on any machine and at any load.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamhash.learning.network.calibration import Calibration, calibrate
from streamhash.learning.network.ensemble import Ensemble
from streamhash.learning.network.network import Network, Shape
from streamhash.learning.network.training import Problem, Settings, Trial, train, training_bytes
from streamhash.runtime import progress
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_threads

logger = logging.getLogger(__name__)

# The shares of hidden units and of inputs that are dropped, from the weakest regularisation to the strongest.
_DROPOUTS = [(0.0, 0.0), (0.1, 0.0), (0.25, 0.05), (0.4, 0.25)]
_MANY_ROWS = 100_000  # from here on, the search starts with less dropout
_DENSE_EPOCHS, _SPARSE_EPOCHS, _MAX_EPOCHS = 12, 2, 108
_TRIAL_FOLDS = 2  # on which each setting is tried
_WHOLE_NETWORKS = 2  # are learned from all rows at the end, beside those that were judged
_MAX_NETWORKS = _TRIAL_FOLDS + _WHOLE_NETWORKS
_FEW_ROWS = 30_000  # with more, those that were judged add too little to be worth their time in every prediction
_MANY_FOLDS = 25  # with this many, a fold is too few rows to learn a network again for
_MAX_SEARCH_EPOCHS = 280  # of all settings together, which keeps a fit on a few rows quick
_UNEVEN, _MIN_WEIGHT_POWER = 4, 0.25  # weights whose mean square is this many squared means may be tempered so far
_MIN_TABLE_RATE = 1 / 16
_MIN_GAIN = 0.001  # the share of the loss that another setting must save

# Work is counted in multiplications of the matrix products. A core does about 25 billion in a second.
_ALLOWANCE = 2.5e11  # for the search on one fold
_STEP_WORK, _PARAMETER_WORK, _TABLE_WORK = 1.5e6, 20, 25  # of each step, parameter in it, and table entry in it
_MAX_BYTES = 40 << 20  # of all networks together, unless one alone is larger


class Selected(NamedTuple):
    """What a setting has given.

    Attributes
    ----------
    networks
        Those that are to predict. Some may have learned from all rows.
    trials
        For each of the first folds, how the network did that had not seen it.
    calibration, loss
        What suits those held-out rows best, and their loss with it.
    """

    settings: Settings
    networks: list[Network]
    trials: list[Trial]
    calibration: Calibration
    loss: float

    def ensemble(self, problem: Problem) -> Ensemble:
        """Return the networks as they predict."""
        return Ensemble(self.networks, problem.loss, self.calibration, problem.mean_labels)

    def predictions(self, problem: Problem) -> list[np.ndarray]:
        """Return the calibrated predictions for the rows of each fold that was held out."""
        return [self.calibration.predictor(problem.loss, problem.mean_labels)(trial.scores) for trial in self.trials]

    def history(self) -> list[list[float]]:
        """Return pairs of an epoch and the held-out loss, as a mean over the networks that had rows to judge by."""
        histories = [trial.history for trial in self.trials if len(trial.scores)]
        return np.mean(histories, axis=0).tolist() if histories else []

    def chosen(self) -> dict[str, Any]:
        """Return the JSON of what has been chosen."""
        return {
            "hidden": list(self.networks[0].shape.hidden),
            **self.settings._asdict(),
            "networks": len(self.networks),
        }


def max_networks(shape: Shape) -> int:
    """Return how many networks of this shape a model may have."""
    return max(1, min(_MAX_NETWORKS, _MAX_BYTES // shape.nbytes))


def select(problem: Problem, epochs: int | None, entries_per_row: float, instances_per_row: float) -> Selected:
    """Search the settings, or only the dropout if `epochs` is given. This moves the progress bar by one step."""
    shape, folds = problem.shape, problem.folds
    step_work = _STEP_WORK + _PARAMETER_WORK * shape.n_parameters
    row_work = (
        3 * shape.n_weights * instances_per_row
        + _TABLE_WORK * entries_per_row * shape.table[1]
        + step_work / problem.batch_rows
        + problem.preparing_work
    )
    allowed = _ALLOWANCE / (folds.pages.n_rows * row_work)  # in epochs
    start = _first_settings(problem, int(folds.pages.n_rows * instances_per_row), epochs)
    if not folds.holds_out:
        return _Trainer(problem, start.epochs).judge(start, 1)._replace(calibration=Calibration())
    if start.epochs > allowed:
        return _Trainer(problem, start.epochs).judge(start, 1)

    n_networks = min(max_networks(shape), _MAX_NETWORKS if folds.pages.n_rows < _FEW_ROWS else _WHOLE_NETWORKS)
    n_folds = min(n_networks, _TRIAL_FOLDS)
    searched = min(allowed, max(_MAX_SEARCH_EPOCHS, 3 * start.epochs))
    trainer = _Trainer(problem, (n_folds + 1) * min(searched, 12 * start.epochs))
    uneven = folds.mean_of(lambda page: (page.weights / problem.mean_weight) ** 2) > _UNEVEN
    best = _climb(trainer, start, n_folds, searched, _epoch_factor(shape, epochs), uneven)
    if n_networks == n_folds and folds.n_folds >= _MANY_FOLDS:
        return best
    n_whole = min(n_networks, _WHOLE_NETWORKS)
    best = best._replace(networks=best.networks[: n_networks - n_whole])
    wholes = trainer.learn(best.settings, range(folds.n_folds, folds.n_folds + n_whole))
    return best._replace(networks=[*(network for network, _ in wholes), *best.networks])


def _first_settings(problem: Problem, n_rows: int, epochs: int | None) -> Settings:
    if epochs is None:
        dense_epochs = int(np.clip(problem.rows_seen // n_rows, _SPARSE_EPOCHS, _DENSE_EPOCHS))
        epochs = _SPARSE_EPOCHS if problem.shape.n_slots else dense_epochs
    return Settings(epochs, *_DROPOUTS[1 if n_rows >= _MANY_ROWS else 2])


def _epoch_factor(shape: Shape, epochs: int | None) -> int:
    """Return the factor by which the search changes the epochs. It is 1 if the user has given them."""
    if epochs is not None:
        return 1
    return 2 if shape.n_slots else 3


class _Trainer:
    """Learns networks on as many threads as the budget allows. So many `epochs` in all move the bar by one step."""

    def __init__(self, problem: Problem, epochs: float) -> None:
        self._problem, self._epochs, self._steps_left = problem, epochs, 1.0

    def learn(self, settings: Settings, folds: range) -> list[tuple[Network, Trial]]:
        """Learn a network without each of these folds."""
        learn = partial(train, self._problem, settings, report=partial(self._report, settings))
        return in_threads(learn, folds, current_budget().tasks_at_once(training_bytes(self._problem.shape)))

    def judge(self, settings: Settings, n_folds: int) -> Selected:
        """Try a setting on the first folds."""
        problem = self._problem
        networks, trials = map(list, zip(*self.learn(settings, range(n_folds)), strict=True))
        scores, folds = np.concatenate([trial.scores for trial in trials]), map(problem.folds.held_out, range(n_folds))
        if not len(scores):  # these folds happen to be empty
            return Selected(settings, networks, trials, Calibration(), np.inf)
        labels, weights = map(np.concatenate, zip(*((fold.labels, fold.weights) for fold in folds), strict=True))
        calibration, loss = calibrate(problem.loss, scores, labels, weights, problem.mean_labels)
        logger.info("%s has a held-out loss of %.5f on %d rows, with %s", settings, loss, len(scores), calibration)
        return Selected(settings, networks, trials, calibration, loss)

    def _report(self, settings: Settings, share: float, epoch: float, loss: float) -> None:
        steps = min(self._steps_left, settings.epochs * share / self._epochs)
        self._steps_left -= steps
        note = f"epoch {epoch:.3g} of {settings.epochs}"
        progress.advance(steps, note if np.isnan(loss) else f"{note}, held-out loss {loss:.4f}")


def _climb(trainer: _Trainer, start: Settings, n_folds: int, allowed: float, factor: int, uneven: bool) -> Selected:
    """Change one setting after another for as long as that helps. The epochs change by a factor."""
    best, tried = trainer.judge(start, n_folds), [start]

    def follow(move: Callable[[Settings], Settings]) -> bool:
        """Repeat a move for as long as it helps and the allowed epochs last. Returns whether it helped at all."""
        nonlocal best
        origin = best.settings
        while (settings := move(best.settings)) not in tried:
            if sum(one.epochs for one in (*tried, settings)) > allowed:
                break
            tried.append(settings)
            trial = trainer.judge(settings, n_folds)
            if trial.loss < best.loss * (1 - _MIN_GAIN):
                best = trial
            del trial  # so that its networks are freed before the next are made
        return best.settings != origin

    if uneven:
        follow(_evener)
    if best.networks[0].shape.n_slots and best.calibration.sharpness < 1:  # the network is too sure of itself
        follow(_slower_table)
    wants_more = follow(partial(_longer, factor))
    if not wants_more:
        follow(partial(_longer, 1 / factor))
    first_guess = -1 if wants_more else 1  # a network that gains from more epochs is not overfitting
    if not follow(partial(_stronger, first_guess)):
        follow(partial(_stronger, -first_guess))
    if best.settings.dropout > start.dropout:  # more dropout may need more epochs
        follow(partial(_longer, factor))
    return best


def _longer(factor: float, settings: Settings) -> Settings:
    if factor == 1:
        return settings
    return settings._replace(epochs=int(np.clip(round(settings.epochs * factor), 1, _MAX_EPOCHS)))


def _stronger(steps: int, settings: Settings) -> Settings:
    strength = _DROPOUTS.index((settings.dropout, settings.input_dropout)) + steps
    dropout, input_dropout = _DROPOUTS[int(np.clip(strength, 0, len(_DROPOUTS) - 1))]
    return settings._replace(dropout=dropout, input_dropout=input_dropout)


def _slower_table(settings: Settings) -> Settings:
    return settings._replace(table_rate=max(_MIN_TABLE_RATE, settings.table_rate / 4))


def _evener(settings: Settings) -> Settings:
    return settings._replace(weight_power=max(_MIN_WEIGHT_POWER, settings.weight_power / 2))
