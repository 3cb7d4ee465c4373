"""A new process's first prediction, against importing the dependencies that it uses."""

import subprocess
import sys
import tempfile

import streamhash as sh
from benchmarks.common import duration, heading, learnable, median_times, row, times

DEPENDENCIES = (
    "import numpy, numba, sklearn.base, dask.base, dask.multiprocessing, google_crc32c, psutil, threadpoolctl"
)

if __name__ == "__main__":
    heading("Start-up", "Import, load and predict", "Import the dependencies", "Ratio")
    with tempfile.TemporaryDirectory() as store:
        sh.BCLDL().fit(*learnable(100_000), store=store)
        job = f"import streamhash as sh; sh.load({store!r}).predict([[0.0] * 64])"
        runs = (
            lambda code=code: subprocess.run([sys.executable, "-c", code], check=True) for code in (job, DEPENDENCIES)
        )
        ours, theirs = median_times(*runs)
        row(duration(ours), duration(theirs), times(ours / theirs))
