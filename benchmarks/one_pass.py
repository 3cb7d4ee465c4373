"""Ridge hashing against BC-LDL where every pass has to read the data again."""

import tempfile
from pathlib import Path

import streamhash as sh
from benchmarks.common import duration, heading, in_new_process, row, times, write_learnable
from benchmarks.memory import fit

if __name__ == "__main__":
    heading("8M × 128 float32 from Zarr, budget 1GB", "Estimator", "Fit", "Against ridge hashing", "Peak resident")
    with tempfile.TemporaryDirectory() as folder:
        path, first = write_learnable(Path(folder, "data.zarr"), 8_000_000), None
        for model in (sh.RidgeHashLDL(), sh.BCLDL(n_bits=128)):
            taken, peak = in_new_process(fit, model, path, Path(folder, "model"))
            first = first or taken
            row(f"`{model}`", duration(taken), times(taken / first), f"{peak:.2f} GB")
