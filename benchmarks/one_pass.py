"""Ridge hashing against BC-LDL on data beyond the budget, with and without room to spill it to disk."""

import tempfile
from pathlib import Path

import streamhash as sh
from benchmarks.common import duration, heading, in_new_process, row, times, write_learnable
from benchmarks.memory import fit

if __name__ == "__main__":
    heading("8M × 128 float32 from Zarr, budget 1GB", "Estimator", "Fit", "Against ridge hashing", "Peak resident")
    with tempfile.TemporaryDirectory() as folder:
        path, first = write_learnable(Path(folder, "data.zarr"), 8_000_000), None
        for model, spill in ((sh.RidgeHashLDL(), None), (sh.BCLDL(n_bits=128), None), (sh.BCLDL(n_bits=128), 0)):
            taken, peak = in_new_process(fit, model, path, Path(folder, "model"), spill)
            title = f"`{model}`{', no spilling' * (spill == 0)}"
            first = first or taken
            row(title, duration(taken), times(taken / first), f"{peak:.2f} GB")
