"""Peak memory and time on data several times the budget."""

import shutil
import tempfile
from pathlib import Path

import dask

import streamhash as sh
from benchmarks.common import duration, heading, in_new_process, learnable, row, timed, times, write_learnable

BUDGET = {"streamhash.memory": "1GB"}


def fit(model, path, store):
    model.fit(*learnable(10_000, 128))  # loads the kernels
    with dask.config.set(BUDGET):
        data = sh.read(path)
        return timed(model.fit, data.features, data.labels, store=store, overwrite=True)[0]


def predict(path, store):
    with dask.config.set(BUDGET):
        return timed(lambda: sh.load(store).predict(sh.read(path).features).mean(axis=0).compute())[0]


def main(folder):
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

    heading("`BCLDL(n_bits=16).fit` from Zarr, budget 1GB", "Rows", "Time", "Against 1M rows", "Peak resident")
    first = None
    for millions in (1, 3, 10):
        path = write_learnable(folder / "data.zarr", millions * 10**6)
        taken, peak = in_new_process(fit, sh.BCLDL(n_bits=16), path, store)
        first = first or taken
        row(f"{millions}M", duration(taken), times(taken / first), f"{peak:.2f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
