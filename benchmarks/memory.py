"""Peak memory and time on data several times the budget: `python -m benchmarks.memory [PART...]`."""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import dask

import streamhash as sh
from benchmarks.common import duration, heading, in_new_process, learnable, row, timed, times, write_learnable

BUDGET = {"streamhash.memory": "1GB"}


def fit(model, path, store, spill=None):
    model.fit(*learnable(10_000, 128))  # loads the kernels
    with dask.config.set(BUDGET | {"streamhash.spill": spill}):
        data = sh.read(path)
        return timed(model.fit, data.features, data.labels, store=store, overwrite=True)[0]


def predict(path, store):
    with dask.config.set(BUDGET):
        return timed(lambda: sh.load(store).predict(sh.read(path).features).mean(axis=0).compute())[0]


def formats(folder):
    heading("8M × 128 float32 (4 GB), budget 1GB", "Input", "Work", "Time", "Peak resident")
    store = folder / "model"
    for name in ("data.zarr", "data.h5", "npy"):
        path = write_learnable(folder / name, 8_000_000)
        for model in (sh.BCLDL(), sh.BCTable()):
            taken, peak = in_new_process(fit, model, path, store)
            row(name, f"`{model}.fit`", duration(taken), f"{peak:.2f} GB")
        taken, peak = in_new_process(predict, path, store)
        row(name, "`BCTable().predict`", duration(taken), f"{peak:.2f} GB")
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def scaling(folder):
    """The sizes take turns, three times over. A fit has the same number of passes at each."""
    heading("`BCLDL().fit` from Zarr, budget 1GB", "Rows", "Time", "Range", "Against 1M rows", "Peak resident")
    paths = {millions: write_learnable(folder / f"{millions}.zarr", millions * 10**6) for millions in (1, 10)}
    rounds = [[in_new_process(fit, sh.BCLDL(), path, folder / "model") for path in paths.values()] for _ in range(3)]
    first = None
    for millions, runs in zip(paths, zip(*rounds, strict=True), strict=True):
        taken, peaks = zip(*runs, strict=True)
        median, spread = statistics.median(taken), f"{duration(min(taken))} to {duration(max(taken))}"
        first = first or median
        row(f"{millions}M", duration(median), spread, times(median / first), f"{max(peaks):.2f} GB")


def fit_in_little_memory(path, store):
    with dask.config.set({"streamhash.memory": "256MB"}):
        data = sh.read(path)
        return timed(sh.NeuralHashLDL().fit, data.features, data.labels, store=store)[0]


def network(folder):
    heading("`NeuralHashLDL().fit` from Zarr, budget 256MB", "Rows", "Time", "Peak resident")
    path = write_learnable(folder / "data.zarr", 2_000_000)
    taken, peak = in_new_process(fit_in_little_memory, path, folder / "model")
    row("2M × 128", duration(taken), f"{peak:.2f} GB")


PARTS = {part.__name__: part for part in (formats, scaling, network)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[name](Path(temporary))
