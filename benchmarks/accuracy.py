"""The comparison of the BC-LDL paper, on its two data sets and three more.

Folds are KFold(10, shuffle=True, random_state=0); sentiment_votes uses the first 3. Each of PyLDL's methods gets
STREAMHASH_PEER_SECONDS (300 by default; 0 leaves them out) for a data set, and reports the folds that it finished.
CPNN needs TensorFlow installed, and KERAS_BACKEND=tensorflow.
"""

import multiprocessing
import os
import sys
from itertools import islice

import numpy as np
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold

import streamhash as sh
from benchmarks.common import FIGURES, duration, heading, learnable, pyldl, reference_set, row, timed

MEASURES = ["chebyshev", "clark", "canberra", "kl_divergence", "cosine", "intersection"]
PEERS = ["AA_KNN", "SA_BFGS", "LDSVR", "CPNN", "SA_IIS"]
PEER_SECONDS = float(os.environ.get("STREAMHASH_PEER_SECONDS", "300"))
SETS = {  # BC-LDL's settings, and the number of folds
    "SBU_3DFE": ({"n_bits": 32}, 10),
    "Movie": ({"n_bits": 128, "n_neighbors": 30}, 10),
    "sentiment_votes": ({"n_neighbors": 30}, 3),
    "emotion6": ({}, 10),
    "Yeast_heat": ({}, 10),
}


def fold_results(make, name):
    X, y = reference_set(name)
    for train, test in islice(KFold(10, shuffle=True, random_state=0).split(X), SETS[name][1]):
        model = make()
        fitting, _ = timed(model.fit, X[train], y[train])
        testing, predicted = timed(model.predict, X[test])
        predicted = np.maximum(np.asarray(predicted, float), 2.0**-52)
        yield [*(getattr(sh.metrics, measure)(y[test], predicted) for measure in MEASURES), fitting, testing]


def report(title, results):
    if not results:
        row(title, 0, *[""] * 6, "fails" if results is None else f"over {PEER_SECONDS:.0f} s", "")
        return
    times = np.median(results, axis=0)[6:]
    row(title, len(results), *(f"{value:.4f}" for value in np.mean(results, axis=0)[:6]), *map(duration, times))


def run_peer(peer, name, pipe):
    make, sys.stdout = getattr(pyldl(), peer), sys.stderr
    pipe.send("imported")
    for result in fold_results(make, name):
        pipe.send(result)


def peer_results(peer, name):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=run_peer, args=(peer, name, theirs))
    process.start()
    ours.recv()
    process.join(PEER_SECONDS)
    if process.exitcode:
        return None
    process.kill()
    return [ours.recv() for _ in range(10) if ours.poll()]


def compare(name):
    heading(name, "Method", "Folds", "Cheb. ↓", "Clark ↓", "Canb. ↓", "KL ↓", "Cos. ↑", "Inter. ↑", "Fit", "Predict")
    report("mean distribution", list(fold_results(DummyRegressor, name)))
    report("ridge regression", list(fold_results(lambda: RidgeCV(np.logspace(-4, 5, 19)), name)))
    for model in (sh.BCTable(), sh.BCLDL(**SETS[name][0]), sh.RidgeHashLDL(), sh.RidgeHashLDL(kernel="rbf")):
        report(f"`{model}`", list(fold_results(lambda model=model: model, name)))
    for peer in PEERS if PEER_SECONDS and name != "Yeast_heat" else ():
        report(f"PyLDL {peer}", peer_results(peer, name))


def many_labels():
    heading("100,000 synthetic rows", "Labels", "Bits", "BC-LDL: Cheb.", "KL", "Ridge hashing: Cheb.", "KL")
    for n_labels in (20, 60):
        train, (X, y) = learnable(100_000, n_labels=n_labels), learnable(5000, n_labels=n_labels, seed=1)
        for n_bits in (32, 64, 128):
            models = sh.BCLDL(n_bits=n_bits, n_neighbors=30), sh.RidgeHashLDL(n_bits=n_bits)
            predictions = [model.fit(*train).predict(X) for model in models]
            measures = sh.metrics.chebyshev, sh.metrics.kl_divergence
            row(n_labels, n_bits, *(f"{measure(y, one):.4f}" for one in predictions for measure in measures))


def code_lengths():
    import pandas as pd

    for name in ("SBU_3DFE", "Movie"):
        grid, models = {"n_bits": [16, 32, 64, 128, 256]}, (sh.BCLDL(**SETS[name][0]), sh.RidgeHashLDL())
        frames = [sh.sweep(model, *reference_set(name), grid, folds=3) for model in models]
        sh.plot(pd.concat(frames), FIGURES / f"bits_{name}.png", measures=["kl_divergence", "intersection"])


if __name__ == "__main__":
    for name in SETS:
        compare(name)
    many_labels()
    code_lengths()
