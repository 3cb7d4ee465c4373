"""A fit on a local cluster against threads, and the size of one pass over a simulated terabyte."""

import gc
import os
import pickle
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import dask
import numpy as np
import psutil
import zarr
from distributed import Client, LocalCluster

import streamhash as sh
from benchmarks.common import duration, heading, row, timed, times, write_learnable
from streamhash.arrays.blocks import as_features
from streamhash.arrays.disk import ChunkedReader
from streamhash.encoders.bcldl import _signed_sum
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows

# What docs/running.md advises in place of Dask's own setting.
REUSING_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(64 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


def local_cluster(workers):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=workers, threads_per_worker=1, silence_logs=40, **loopback)


def cpu_time():
    """That of this process, which has the scheduler, and of the workers."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [own, *own.children(recursive=True)])


def scaling(folder, rounds=3):
    """They take turns, each after a small fit that loads the kernels."""
    heading("`BCLDL().fit` on 4M × 128 float32 from Zarr", "Where", "Time", "Against 2 workers", "CPU", "Likewise")
    sets = [sh.read(write_learnable(folder / f"{n}.zarr", n)) for n in (100_000, 4_000_000)]

    def fit(workers, allocator):
        with ExitStack() as stack:
            environment = dask.config.get("distributed.nanny.pre-spawn-environ") | allocator
            stack.enter_context(patch.dict(os.environ))  # a nanny sets those in this process too
            stack.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ": environment}))
            if workers:
                stack.enter_context(Client(stack.enter_context(local_cluster(workers))))
            else:
                stack.enter_context(dask.config.set(num_workers=2))
            run = partial(sh.BCLDL().fit, store=folder / "model", overwrite=True)
            for data in sets:
                before = cpu_time()
                taken, _ = timed(run, data.features, data.labels)
            return taken, cpu_time() - before

    places = {
        "2 single-thread workers": (2, REUSING_MEMORY),
        "1 single-thread worker": (1, REUSING_MEMORY),
        "2 workers with Dask's allocator setting": (2, {}),
        "2 local threads": (0, {}),
    }
    medians = np.median([[fit(*place) for place in places.values()] for _ in range(rounds)], axis=0)
    for where, (taken, cpu) in zip(places, medians, strict=True):
        row(where, duration(taken), times(taken / medians[0, 0]), duration(cpu), times(cpu / medians[0, 1]))


def terabyte(folder):
    """Builds a pass's graph over an array whose chunks are never written, and does not run it."""
    heading(
        "One pass over 1 TB (2 billion × 128 float32)", "Tasks", "Pickled graph", "Time to build", "Result of a task"
    )
    array = zarr.create_array(folder / "huge.zarr", shape=(2 * 10**9, 128), chunks=(16_384, 128), dtype="f4")
    with (
        local_cluster(2) as cluster,
        Client(cluster),
        Rows({"features": Column(ChunkedReader(array), as_features)}, 2**21) as rows,
    ):
        rows.executor.run = lambda graph, keys, *_, **__: [graph.needed_for(keys)]
        work = partial(_signed_sum, np.zeros(128), np.ones(129))
        gc.collect()  # or the garbage of the fits before might be collected within this short time
        taken, graph = timed(rows.reduce, work, ["features"])
        row(len(graph), f"{len(pickle.dumps(graph)) / 1e6:.1f} MB", duration(taken), f"{work(array[:9]).nbytes} bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        scaling(Path(temporary))
        terabyte(Path(temporary))
