"""Measure the peak resident memory of one estimator's calls. `test_peaks.py` runs this in a fresh process.

Each call is first made on a few rows, so that imports, kernels and the threads' own buffers are not counted.
"""

import ctypes
import gc
import json
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
from scipy import sparse

import streamhash as sh


class Case(NamedTuple):
    shape: str
    megabytes: int
    n_rows: int
    params: dict
    runs: bool = True


RBF = {"kernel": "rbf", "n_landmarks": 200}
ONE_EPOCH = {"epochs": 1, "hidden": 32}
CASES = {
    "BCLDL": [
        Case("many labels", 64, 12_000, {"n_bits": 16}),
        Case("wide and sparse", 160, 1000, {"n_bits": 10}),
        Case("wide and sparse", 50, 1000, {}, runs=False),
        Case("one chunk", 32, 18_000, {"n_bits": 16, "max_samples": 4500}),
        Case("large store", 64, 300_000, {"max_samples": 1000}),
    ],
    "BCTable": [
        Case("many labels", 64, 12_000, {"n_bits": 12}),
        Case("wide and sparse", 130, 1000, {}),
        Case("one chunk", 32, 18_000, {}),
    ],
    "RidgeHashLDL": [
        Case("many labels", 64, 500, {"n_bits": 32}),
        Case("many labels", 32, 1000, {}, runs=False),
        Case("wide and sparse", 1000, 1000, {}, runs=False),
        Case("one chunk", 32, 9000, {"n_bits": 64}),
        Case("wide and sparse", 70, 1000, RBF),
        Case("one chunk", 32, 9000, RBF | {"n_bits": 64, "standardize": False}),
    ],
    "NeuralHashLDL": [
        Case("many labels", 256, 2000, ONE_EPOCH),
        Case("wide and sparse", 160, 3000, ONE_EPOCH),
        Case("one chunk", 256, 60_000, ONE_EPOCH),
        Case("one chunk", 32, 1000, {"hidden": [4096, 4096]}, runs=False),
    ],
    "NeuralHashMIML": [
        Case("wide and sparse", 160, 1000, ONE_EPOCH),
        Case("one chunk", 128, 5000, ONE_EPOCH),
    ],
    "MIMLH": [
        Case("many labels", 64, 400, {"embed_labels": True, "hasher": "wta"}),
        Case("wide and sparse", 48, 400, {"hasher": "wta"}),
        Case("wide and sparse", 1000, 400, {}, runs=False),
        Case("one chunk", 48, 5000, {"n_hashes": 64}),
        Case("one chunk", 64, 1200, {"hashing": None, "learner": "svm", "standardize": False}),
        Case("one chunk", 32, 2200, {"learner": "svm"}, runs=False),
    ],
}
SHAPES = {  # the numbers of features, labels and queries
    "many labels": (30, 1000, 1000),
    "wide and sparse": (500_000, 4, 5000),
    "one chunk": (400, 8, 10_000),
    "large store": (16, 40, 500),
}
BAG_SIZE = 3


def make_rows(n, n_features, n_labels):
    random = np.random.default_rng(0)
    if n_features > 10_000:
        X = sparse.random_array((n, n_features), density=30 / n_features, format="csr", rng=0)
        return X, random.random((n, n_labels))
    X = random.normal(size=(n, n_features))
    return X, np.exp(X[:, :16] @ random.normal(size=(16, n_labels)) / 4)


def make_examples(name, n, n_features, n_labels, lazy=False):
    size = BAG_SIZE if "MIML" in name else 1
    X, y = make_rows(size * n, n_features, n_labels)
    if lazy:
        X = da.from_array(X, chunks=-1, name=False)
    if "MIML" in name:
        return sh.Bags(X, np.arange(0, size * n + 1, size)), y[::size] > np.median(y)
    return X, y


def status(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def peak_of(call):
    """Return how far a call raises the resident memory, less its results. Free memory cannot hide any of that."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    results = call()
    return status("VmHWM") - before - sum(result.nbytes for result in results)


def fit(model, X, y, store):
    model.fit(X, y, store=store)
    return []


def query(store, method, X):
    results = getattr(sh.load(store), method)(X)
    results = results if isinstance(results, tuple) else [results]
    return dask.compute(*(result.sum() if isinstance(result, da.Array) else result for result in results))


def measure(name, case, folder):
    """Return the peak of each call in MB, or None if the fit is refused."""
    n_features, n_labels, n_queries = SHAPES[case.shape]
    model, budget = getattr(sh, name)(**case.params), {"streamhash.memory": case.megabytes * 10**6}
    X, y = make_examples(name, case.n_rows, n_features, n_labels)
    queries, _ = make_examples(name, n_queries, n_features, 1, lazy=case.shape == "one chunk")
    methods = ["predict", "kneighbors"] if case.shape == "large store" else ["predict"]
    with dask.config.set(budget):
        if not case.runs:
            try:
                fit(model, X, y, folder / "model")
            except ValueError as error:
                return None if "the budget is" in str(error) else {"error": str(error)}
        fit(model, X[:100], y[:100, :30], folder / "few")
        for method in methods:
            query(folder / "few", method, queries[:100])
        calls = {"fit": partial(fit, model, X, y, folder / "model")}
        if case.shape == "large store":
            with dask.config.set({"streamhash.memory": "4GB"}):
                calls.pop("fit")()
        calls |= {method: partial(query, folder / "model", method, queries) for method in methods}
        return {call: round(peak_of(function) / 1e6, 1) for call, function in calls.items()}


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    warnings.simplefilter("ignore", sh.StreamhashWarning)
    with dask.config.set(num_workers=2):
        for number, case in enumerate(CASES[name]):
            print(json.dumps(measure(name, case, folder / str(number))), flush=True)
