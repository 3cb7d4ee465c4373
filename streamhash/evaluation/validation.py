"""Cross-validate an estimator, or a grid of its settings, beside the baseline of predicting the mean."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from streamhash.arrays.readers import Reader
from streamhash.errors import whole_number
from streamhash.estimators.base import StoredEstimator
from streamhash.evaluation.folds import Fold, FoldReader
from streamhash.evaluation.tasks import Task, task_for
from streamhash.ldl.base import HashedLDL
from streamhash.ldl.ridge import RidgeHashLDL
from streamhash.runtime import progress
from streamhash.storage.locations import Location

BASELINE = "mean"


def evaluate(
    estimator: Any, X: Any, y: Any, *, folds: int = 10, random_state: int = 0, scratch: Location | None = None
) -> pd.DataFrame:
    """Cross-validate an estimator. Returns a frame with its row, and the row "mean" for the baseline.

    The columns are each measure's mean over the folds, `fit_time` and `predict_time` in seconds, and each
    measure's deviation over the folds (`<measure>_std`). For data on disk, the folds' models are stored under
    `scratch`: by default the temporary folder, and on a cluster a folder that all machines share.
    """
    return sweep(estimator, X, y, {}, folds=folds, random_state=random_state, scratch=scratch)


def sweep(
    estimator: Any,
    X: Any,
    y: Any,
    grid: Mapping[str, Sequence[Any]],
    *,
    folds: int = 10,
    random_state: int = 0,
    scratch: Location | None = None,
) -> pd.DataFrame:
    """`evaluate` for each combination in `grid`, such as `{"n_bits": [32, 64], "n_neighbors": [10, 30]}`.

    The frame starts with a column for each parameter. Values of `n_neighbors` share one fit, and the code
    lengths of ridge hashing share one regression, whose time only the first of them counts.
    """
    settings = list(ParameterGrid({name: list(values) for name, values in grid.items()}))
    for setting in settings:
        if isinstance(model := clone(estimator).set_params(**setting), StoredEstimator):
            model._check_params()
    task = task_for(X)
    features, labels = (reader.with_sizes() for reader in task.readers(X, y))
    n = task.check(features, labels)
    folds, seed = whole_number("folds", folds, 2, n), whole_number("random_state", random_state, 0)
    results = []
    with progress.progress("Cross-validating", folds):
        for number in range(folds):
            train, test = (
                [FoldReader(reader, Fold(n, folds, seed, number, training)) for reader in (features, labels)]
                for training in (True, False)
            )
            with progress.hidden():
                results.append(
                    [*_try_settings(estimator, settings, task, train, test, scratch), task.baseline(train[1], test[1])]
                )
            progress.advance(1)
    columns, values = [*task.measures, "fit_time", "predict_time"], np.array(results)
    frame = pd.DataFrame(
        values.mean(axis=0), pd.Index([type(estimator).__name__] * len(settings) + [BASELINE], name="model"), columns
    )
    frame[[f"{name}_std" for name in task.measures]] = values.std(axis=0, ddof=1)[:, :-2]
    for name in reversed(list(grid)):
        frame.insert(0, name, np.array([*(setting[name] for setting in settings), None], object))
    return frame


@contextmanager
def _place(estimator: Any, features: Reader, scratch: Location | None) -> Iterator[dict[str, Any]]:
    """The arguments of `fit` that keep an index of rows on disk out of memory."""
    if isinstance(estimator, HashedLDL) and not features.in_memory:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            yield {"store": folder}
    else:
        yield {}


def _try_settings(
    estimator: Any,
    settings: list[dict[str, Any]],
    task: Task,
    train: list[Any],
    test: list[Any],
    scratch: Location | None,
) -> list[list[float]]:
    """The measures and times of each setting on one fold."""
    if not isinstance(estimator, StoredEstimator):
        train, test = task.loaded(*train), task.loaded(*test)
    elif not test[0].in_memory:
        test[0].lazy = True  # so that predictions are measured a block at a time
    regroup = partial(_grouped, settings)
    results: dict[int, list[float]] = {}
    for related in regroup(range(len(settings)), {"n_bits", "n_neighbors"}):
        regressions: list[Any] = []
        for same_fit in regroup(related, {"n_neighbors"} if isinstance(estimator, HashedLDL) else set()):
            model = clone(estimator).set_params(**settings[same_fit[0]])
            if isinstance(model, RidgeHashLDL):
                model._regressions = regressions
            with _place(model, train[0], scratch) as place:
                start = time.perf_counter()
                model.fit(*train, **place)
                fit_time = time.perf_counter() - start
                for index in same_fit:
                    start = time.perf_counter()
                    measures = task.measure(model.set_params(**settings[index]), *test)
                    results[index] = [*measures, fit_time, time.perf_counter() - start]
    return [results[index] for index in range(len(settings))]


def _grouped(settings: list[dict[str, Any]], indices: Sequence[int], free: set[str]) -> list[list[int]]:
    """Groups of settings that differ only in the free parameters. A grid reuses each value's object."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index in indices:
        fixed = tuple(id(value) for name, value in settings[index].items() if name not in free)
        groups.setdefault(fixed, []).append(index)
    return list(groups.values())
