"""Compile the kernels ahead of their use, by running small jobs through the public interface.

Every estimator gets its jobs. A kernel that those do not reach needs a variant or a job here.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd
from scipy import sparse

import streamhash as sh
from streamhash.index.cells.build import MIN_ROWS
from streamhash.runtime import progress

_N_ROWS, _N_FEATURES = 120, 16
_TABLE_ROWS = 4200  # the network treats numeric columns more finely once it has a few thousand rows
_PARAMS = {"n_bits": 12, "epochs": 1, "n_hashes": 8}  # these make a job quick, in the estimators that have them

# Settings that lead to other kernels than the defaults do, for the estimators that have all of those parameters.
_VARIANTS: list[dict[str, Any]] = [{}, {"kernel": "rbf", "n_landmarks": 8}, {"hidden": (8,)}]
_VARIANTS += [{"hasher": "wta"}, {"hasher": "hyperplane"}, {"hashing": None}]


def warm_up() -> None:
    """Compile every kernel now, so that no later call has to.

    The machine code is kept on disk, for this version of the package on this kind of processor. So run this once,
    as when building an image. The first run takes a minute or two, and a later one only loads what it left.

    Examples
    --------
    >>> import streamhash as sh
    >>> sh.warm_up()  # doctest: +SKIP
    """
    jobs: list[Callable[[], None]] = [_search, _read_raw_table, _erase]
    for estimator in sh.methods().values():
        params = set(estimator().get_params())
        quick = {name: value for name, value in _PARAMS.items() if name in params}
        jobs += [partial(_use, partial(estimator, **quick, **one)) for one in _VARIANTS if params.issuperset(one)]
    own_settings = dask.config.set({"scheduler": "threads", "streamhash.memory": "1GB"})
    with own_settings, warnings.catch_warnings(), progress.progress("Compiling", len(jobs)):
        warnings.simplefilter("ignore")  # there is little to learn from these rows
        for job in jobs:
            with progress.hidden():
                job()
            progress.advance(1)


def _use(new_estimator: Callable[[], Any]) -> None:
    """Fit and query an estimator on each kind of features, since a kernel is compiled for each."""
    random = np.random.default_rng(0)
    features = random.normal(size=(_N_ROWS, _N_FEATURES))
    labels = (features[:, :3] > 0) | (np.arange(3) == features[:, :3].argmax(axis=1)[:, None])
    for X in (features, features.astype(np.float32)):
        long = sparse.csr_array(X)
        long.indices, long.indptr = long.indices.astype(np.int64), long.indptr.astype(np.int64)
        for rows in (X, sparse.csr_array(X), long):
            model, examples, y = new_estimator(), rows, labels
            if model.takes_bags:
                examples, y = sh.Bags(rows, np.arange(0, _N_ROWS + 1, 3)), labels[::3]
            model.fit(examples, y).predict(examples)
            if hasattr(model, "add"):
                model.add(examples, y)
                model.kneighbors(examples[:1])


def _read_raw_table() -> None:
    numbers = np.where(np.arange(_TABLE_ROWS) % 7, np.arange(_TABLE_ROWS), np.nan)
    table = pd.DataFrame({"number": numbers, "kind": ["a", "b"] * (_TABLE_ROWS // 2), "text": "some words"})
    for columns in ({"text": "text"}, {"features": ["number"]}):
        data = sh.read(table, classes="kind", missing="fill", **columns)
        sh.NeuralHashClassifier(n_bits=12, epochs=1).fit(data.features, data.labels).predict(table)


def _erase() -> None:
    X = np.random.default_rng(0).normal(size=(_N_ROWS, 2))
    for ids in (np.arange(_N_ROWS), np.arange(_N_ROWS).astype(str)):
        sh.BCLDL(n_bits=12).fit(X, np.exp(X), ids=ids).delete(ids[:1])


def _search() -> None:
    """Search a model that is large enough for cells, and whose later rows get a tree."""
    X = np.random.default_rng(0).normal(size=(MIN_ROWS, 8))
    model = sh.BCLDL(max_samples=1000).fit(X, np.exp(X))
    model.add(X[:100].repeat(50, axis=0), np.exp(X[:5000]))
    for _ in range(2):
        model.predict(X[:20])
        model.kneighbors(X[:20])
        model.index_.range_search(model.transform(X[:20]), 1)
        model.delete([0, MIN_ROWS])
    with dask.config.set({"streamhash.memory": "1MB"}):  # with so little room, a prediction takes two passes
        model.predict(X[:20])
