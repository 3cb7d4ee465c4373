"""Fitting and encoding against the speed of memory, and against PyLDL."""

import signal

import numpy as np
from sklearn.model_selection import KFold

import streamhash as sh
from benchmarks.common import duration, heading, learnable, median_times, pyldl, reference_set, row, timed, times

CAP = 45  # seconds for a peer, since LDSVR takes minutes on Movie


def against_memory():
    heading("2M × 128 float32 in memory", "Work", "Time", "Yardstick", "Time", "Ratio")
    X, y = learnable(2_000_000, 128)
    weights = np.ones((128, 8), np.float32)
    vector = weights[:, 0].copy()
    ours, plain = median_times(lambda: sh.BCLDL(n_bits=64).fit(X, y), lambda: X @ vector)
    row("`BCLDL(n_bits=64).fit`", duration(ours), "64 × `X @ w`", duration(64 * plain), times(ours / plain / 64))
    table = sh.BCTable().fit(X, y)
    ours, plain = median_times(lambda: table.predict(X), lambda: X @ weights)
    row("`BCTable().predict`", duration(ours), "`X @ W`, 8 columns", duration(plain), times(ours / plain))


def capped(function):
    """The function's time, or CAP if it was stopped there."""

    def stop(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(CAP)
    try:
        return timed(function)[0]
    except TimeoutError:
        return CAP
    finally:
        signal.alarm(0)


def against_pyldl():
    peers = ["SA_BFGS", "LDSVR", "AA_KNN"]
    heading("Fit and predict on one fold", "Data", "Estimator", "Time", *(f"Speed-up on {peer}" for peer in peers))
    for name, settings in {"SBU_3DFE": {"n_bits": 32}, "Movie": {"n_bits": 128, "n_neighbors": 30}}.items():
        X, y = reference_set(name)
        train, test = next(KFold(10, shuffle=True, random_state=0).split(X))

        def job(make, features=X[train], labels=y[train], queries=X[test]):
            def run(rows=slice(None), columns=slice(None)):
                model = make()
                model.fit(features[rows, columns], labels[rows])
                return np.asarray(model.predict(queries[:, columns]))

            return run

        others = []
        for peer in peers:
            theirs = job(getattr(pyldl(), peer))
            theirs(slice(100), slice(20))
            others.append(capped(theirs))
        for make in (lambda settings=settings: sh.BCLDL(**settings), sh.BCTable):
            (ours,) = median_times(job(make))
            row(
                name,
                f"`{make()}`",
                duration(ours),
                *("over " * (other == CAP) + times(other / ours) for other in others),
            )


if __name__ == "__main__":
    against_memory()
    against_pyldl()
