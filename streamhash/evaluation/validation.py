"""Cross-validate an estimator, or a grid of its settings, beside the baseline of predicting the mean."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from streamhash.arrays.blocks import ArrayLike, as_weights
from streamhash.arrays.inputs import require_same_rows
from streamhash.estimators.base import IndexedEstimator, StoredEstimator, check_params
from streamhash.estimators.distributions import RidgeHashLDL, share_regression
from streamhash.estimators.neural import NeuralEstimator
from streamhash.evaluation.overlap import Prints, report_learned
from streamhash.evaluation.splits import Division, Folds, given_folds, is_number, load_column, marked_fold, random_folds
from streamhash.evaluation.tasks import Estimator, ScoringTask, measure_names, task_for
from streamhash.learning.sampling import ExtremeRowError
from streamhash.model.model import weights_refused
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.scratch import scratch_folder
from streamhash.schema import SETS
from streamhash.storage.paths import Location

logger = logging.getLogger(__name__)

BASELINE = "mean"
_NEW_ROWS = "Test on new rows with ids of their own, or give a number of random folds, which keep such rows together."
_Setting = dict[str, Any]  # a value for each parameter of a grid


def evaluate(
    estimator: Estimator,
    X: ArrayLike,
    y: ArrayLike,
    *,
    folds: Folds = 10,
    random_state: int = 0,
    scratch: Location | None = None,
    sample_weight: ArrayLike = None,
    groups: ArrayLike = None,
    test: Sequence[ArrayLike] | None = None,
    ids: ArrayLike = None,
) -> pd.DataFrame:
    """Cross-validate an estimator, beside the baseline of predicting the mean.

    A test row that has the id of a training row, or is a copy of one, is left out of the measures. If that leaves none,
    this raises a `ValueError`.

    Parameters
    ----------
    estimator : estimator
        One of streamhash's, or any that follows scikit-learn, such as a pipeline.
    X : array of shape (n_rows, n_features), or bags
        The features.
    y : array of shape (n_rows, n_labels) or (n_rows,)
        The label distributions, the label sets of bags, or a classifier's classes or label sets.
    folds : int, splitter or list of (train, test), default=10
        A number of random folds, in which the rows with one id, and the copies of a row, are held out together. Or one
        of scikit-learn's splitters, such as `TimeSeriesSplit()`, or the row numbers of each fold's two sides.
    random_state : int, default=0
        Seeds the division into random folds.
    scratch : path, optional
        Where the folds' models are stored if the data is on disk. By default it is Dask's `temporary-directory`. On a
        cluster, it must be a folder that all machines share.
    sample_weight : array of shape (n_rows,), optional
        How much each row counts, in the fits and in the measures. An estimator that cannot use weights is refused.
    groups : array of shape (n_rows,), optional
        The rows of a group are held out together, as by `GroupKFold`. If `folds` is a splitter, it is given these.
    test : (X, y), (X, y, sample_weight) or (X, y, sample_weight, ids), optional
        A fixed test set, in place of folds. The estimator is fitted once on all rows, and the deviations are NaN.
    ids : array of integers or strings, optional
        Rows with one id are one example, such as an item with a row for each of its raters.

    Returns
    -------
    pandas.DataFrame
        A row for the estimator, and the row "mean" for the baseline. The columns are each measure's mean over the
        folds, `fit_time` and `predict_time` in seconds, and each measure's deviation, as `<measure>_std`.

    Examples
    --------
    >>> import numpy as np
    >>> import streamhash as sh
    >>> X = np.random.default_rng(0).normal(size=(200, 4))
    >>> y = np.exp(X[:, :3])
    >>> results = sh.evaluate(sh.BCLDL(n_bits=16), X, y, folds=2)
    >>> results["kl_divergence"].sort_values().index.tolist()
    ['BCLDL', 'mean']
    """
    options: Any = {"folds": folds, "random_state": random_state, "scratch": scratch, "groups": groups, "test": test}
    return sweep(estimator, X, y, {}, sample_weight=sample_weight, ids=ids, **options)


def sweep(
    estimator: Estimator,
    X: ArrayLike,
    y: ArrayLike,
    grid: Mapping[str, Sequence[Any]],
    *,
    folds: Folds = 10,
    random_state: int = 0,
    scratch: Location | None = None,
    sample_weight: ArrayLike = None,
    groups: ArrayLike = None,
    test: Sequence[ArrayLike] | None = None,
    ids: ArrayLike = None,
) -> pd.DataFrame:
    """Cross-validate each combination of some settings.

    Values of `n_neighbors` share one fit, except with a network, whose blend is chosen for that number. The code
    lengths of ridge hashing share one regression, whose time only the first of them counts.

    Parameters
    ----------
    estimator : estimator
        One of streamhash's, or any that follows scikit-learn, such as a pipeline.
    X : array of shape (n_rows, n_features), or bags
        The features.
    y : array of shape (n_rows, n_labels) or (n_rows,)
        The label distributions, the label sets of bags, or a classifier's classes or label sets.
    grid : dict
        The values to try for each parameter, such as `{"n_bits": [32, 64], "n_neighbors": [10, 30]}`.
    folds, random_state, scratch, sample_weight, groups, test, ids : optional
        They are as for `evaluate`.

    Returns
    -------
    pandas.DataFrame
        As from `evaluate`, with a row for each combination, and first a column for each parameter.

    Examples
    --------
    >>> import numpy as np
    >>> import streamhash as sh
    >>> X = np.random.default_rng(0).normal(size=(200, 4))
    >>> y = np.exp(X[:, :3])
    >>> results = sh.sweep(sh.BCLDL(), X, y, {"n_bits": [8, 16]}, folds=2)
    >>> results["n_bits"].tolist()
    [8, 16, None]
    """
    settings = list(ParameterGrid({name: list(values) for name, values in grid.items()}))
    for setting in settings:
        if isinstance(model := clone(estimator).set_params(**setting), StoredEstimator):
            check_params(model)
    require_same_rows(X=X, y=y, sample_weight=sample_weight, groups=groups)
    task = task_for(estimator, X, y)
    takes_weights = isinstance(estimator, NeuralEstimator) or not isinstance(estimator, StoredEstimator)
    if sample_weight is not None and not takes_weights:
        raise weights_refused(type(estimator).__name__)
    task = task.with_arrays(sample_weight, ids)
    if test is not None and (groups is not None or not is_number(folds)):
        raise ValueError("A test set takes the place of folds, so it goes with neither groups nor a splitter.")
    prints = task.checked_prints()
    divisions: Iterable[Division]
    if test is not None:
        n_folds, (tested, divisions) = 1, _test_side(task, prints, test)
    elif groups is None and is_number(folds):
        tested, (n_folds, divisions) = task, random_folds(prints, folds, random_state)
    else:
        shown = X if task.features.in_memory and task.kind != SETS else None
        tested, (n_folds, divisions) = task, given_folds(folds, shown, task.labels, groups, prints)

    results, n_learned, n_kept = [], 0, 0
    with progress.progress("Cross-validating", n_folds):
        for number, division in enumerate(divisions):
            n_learned, n_kept = n_learned + division.n_learned, n_kept + division.test.size
            if division.test.size:
                train, held_out = task.part(division.train), tested.part(division.test)
                try:
                    with progress.hidden():
                        results.append(_try_settings(estimator, settings, train, held_out, scratch))
                except ExtremeRowError as error:  # it counts the rows of the fold, and the user those of all data
                    kind, row, problem = error.args
                    raise ExtremeRowError(kind, int(division.train.rows(row, row + 1)[0]), problem) from None
            logger.info("Fold %d of %d is done", number + 1, n_folds)
            progress.advance(1)
    report_learned(n_learned, n_learned + n_kept, _NEW_ROWS)
    models = [type(estimator).__name__] * len(settings) + [BASELINE]
    frame = _summary(results, models, measure_names(task.kind, task.labels.shape[1]))
    for name in reversed(list(grid)):
        frame.insert(0, name, np.array([*(setting[name] for setting in settings), None], object))
    return frame


def _test_side(task: ScoringTask, prints: Prints, test: Sequence[ArrayLike]) -> tuple[ScoringTask, list[Division]]:
    """Return a test set and its one fold. It is checked now, since a fault would otherwise show only after the fit."""
    if not isinstance(test, tuple | list) or len(test) not in (2, 3, 4):
        raise TypeError(f"test must be (X, y), (X, y, sample_weight) or (X, y, sample_weight, ids), not {test!r:.80}.")
    X, y, sample_weight, ids = (*test, None, None)[:4]
    try:
        require_same_rows(X=X, y=y, sample_weight=sample_weight, ids=ids)
        tested = task.for_test_set(X, y).with_arrays(sample_weight, ids)
        learned = prints.learned_among(tested.checked_prints())
    except ValueError as error:
        raise ValueError(f"In the test set: {error}") from None
    all_rows = marked_fold(np.ones(task.labels.shape[0], bool))
    return tested, [Division(all_rows, marked_fold(~learned), int(learned.sum()))]


def _summary(results: list[list[list[float]]], models: list[str], measures: Sequence[str]) -> pd.DataFrame:
    """Average over the folds, leaving out those in which a measure is undefined, as ROC AUC is for one class."""
    by_fold = pd.concat(pd.DataFrame(fold, columns=[*measures, "fit_time", "predict_time"]) for fold in results)
    by_model = by_fold.groupby(level=0)
    frame = pd.concat([by_model.mean(), by_model[list(measures)].std().add_suffix("_std")], axis=1)
    return frame.set_axis(pd.Index(models, name="model"))


def _try_settings(
    estimator: Estimator, settings: list[_Setting], train: ScoringTask, test: ScoringTask, scratch: Location | None
) -> list[list[float]]:
    """Return the measures and then the two times of each setting on one fold, and last those of the baseline."""
    is_ours, names = isinstance(estimator, StoredEstimator), measure_names(train.kind, train.labels.shape[1])
    training = train.to_fit() if is_ours else train.loaded()
    options: dict[str, Any] = {}
    if weights := train.weights:
        options["sample_weight"] = weights if is_ours else load_column(np.asarray, weights=Column(weights, as_weights))
    needs_store = isinstance(estimator, IndexedEstimator) and not train.features.in_memory  # to keep rows on disk
    shares_fits = isinstance(estimator, IndexedEstimator) and not isinstance(estimator, NeuralEstimator)
    needs_no_fit = {"n_neighbors"} if shares_fits else set()
    results: dict[int, list[float]] = {}
    for same_regression in _grouped(settings, range(len(settings)), {"n_bits", "n_neighbors"}):
        regressions: list[Any] = []
        for same_fit in _grouped(settings, same_regression, needs_no_fit):
            model = clone(estimator).set_params(**settings[same_fit[0]])
            if isinstance(model, RidgeHashLDL):
                share_regression(model, regressions)
            with TemporaryDirectory(dir=scratch or scratch_folder()) if needs_store else nullcontext() as folder:
                start = time.perf_counter()
                model.fit(*training, **options, **({"store": folder} if folder else {}))
                fit_time = time.perf_counter() - start
                for index in same_fit:
                    start = time.perf_counter()
                    measures = test.measures(model.set_params(**settings[index]), names)
                    results[index] = [*measures, fit_time, time.perf_counter() - start]
    return [*(results[index] for index in range(len(settings))), train.baseline(test, names)]


def _grouped(settings: list[_Setting], indices: Sequence[int], free: set[str]) -> list[list[int]]:
    """Group the settings that differ only in the free parameters. A grid reuses the object of each value."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index in indices:
        fixed = tuple(id(value) for name, value in settings[index].items() if name not in free)
        groups.setdefault(fixed, []).append(index)
    return list(groups.values())
