"""This checkout against the first release, which is taken from the repository's history.

Each version runs in a process of its own, on stores that it has written itself, and the two take turns. The speed of
a shared machine drifts, so a ratio is the median of the ratios within the turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import dask
import numpy as np

from benchmarks.common import ROOT, duration, heading, learnable, row, timed, times, write_learnable

FIRST_RELEASE = "3e8e659"
K = 30


def workloads(shared, own):
    """For each title: a function that prepares the work, how often one timing repeats it, and the number of timings."""
    import streamhash as sh

    def random_search(n, n_bits, n_queries):
        codes = np.random.default_rng(0).integers(2**64, size=(n + n_queries, n_bits // 64), dtype=np.uint64)
        sh.HammingIndex.create(n_bits, own / "index", overwrite=True).add(codes[:n])
        return partial(sh.HammingIndex.open(own / "index").search, codes[n:], K)

    @cache
    def learned(n_labels, n_bits):
        model = sh.BCLDL(n_bits=n_bits, n_neighbors=K, max_samples=200_000)
        model.fit(*learnable(2_000_000, 64, n_labels), store=own / f"learned{n_labels}")
        return sh.load(own / f"learned{n_labels}")

    def query(method, n_labels, n_bits, n_queries):
        """Successive calls ask for different rows, since some take much longer than others."""
        batches = cycle(np.split(learnable(1000, 64, n_labels, seed=1)[0], 1000 // n_queries))
        ask = getattr(learned(n_labels, n_bits), method)
        return lambda: ask(next(batches))

    def fit(model, *shape):
        return partial(model.fit, *learnable(*shape))

    def table_predictions():
        X, y = learnable(2_000_000, 128)
        return partial(sh.BCTable(max_samples=50_000).fit(X, y).predict, X)

    def from_zarr(model):
        def run():
            with dask.config.set({"streamhash.memory": "400MB"}):
                data = sh.read(shared / "rows.zarr")
                model.fit(data.features, data.labels, store=own / "from_zarr", overwrite=True)

        return run

    def lazy_predictions():
        model = sh.BCLDL(n_bits=32).fit(*learnable(20_000, 128))
        return lambda: model.predict(sh.read(shared / "rows.zarr").features).compute()

    def bags():
        X, y = learnable(18_000, 30)
        return partial(sh.MIMLH().fit, X.reshape(3000, 6, 30), y.reshape(3000, 6, 6).max(axis=1) > 0.4)

    def start_up():
        learned(6, 64)
        job = f"import streamhash as sh; sh.load({str(own / 'learned6')!r}).predict([[0.0] * 64])"
        return partial(subprocess.run, [sys.executable, "-c", job], check=True)

    return {
        "Search: 4M random, 64 bits, 256 queries": (partial(random_search, 4_000_000, 64, 256), 1, 61),
        "Search: 4M random, 256 bits, 1 query": (partial(random_search, 4_000_000, 256, 1), 10, 31),
        "Search: 10,000 random, 64 bits, 1 query": (partial(random_search, 10_000, 64, 1), 1000, 11),
        "Search: 2M learned, 6 labels, 1000 queries": (partial(query, "kneighbors", 6, 64, 1000), 5, 61),
        "Search: the same, `predict`": (partial(query, "predict", 6, 64, 1000), 5, 61),
        "Search: the same, `predict` for 1 query": (partial(query, "predict", 6, 64, 1), 1000, 61),
        "Search: 2M learned, 20 labels, `predict` for 1000": (partial(query, "predict", 20, 128, 1000), 1, 7),
        "Search: 20,000 learned, lazy `predict` for 1M from Zarr": (lazy_predictions, 1, 3),
        "`BCTable().predict`, 2M × 128": (table_predictions, 1, 11),
        "Training: `BCLDL()`, 1M × 128": (partial(fit, sh.BCLDL(), 1_000_000, 128), 1, 5),
        "Training: `BCLDL()`, 2500 × 243": (partial(fit, sh.BCLDL(), 2500, 243), 2, 11),
        "Training: `BCTable()`, 2500 × 243": (partial(fit, sh.BCTable(), 2500, 243), 4, 31),
        "Training: `BCLDL()`, 1M × 128 from Zarr, 400MB": (partial(from_zarr, sh.BCLDL()), 1, 3),
        "Training: `RidgeHashLDL()`, the same": (partial(from_zarr, sh.RidgeHashLDL()), 1, 3),
        "Training: `RidgeHashLDL()`, 2500 × 243": (partial(fit, sh.RidgeHashLDL(), 2500, 243), 1, 7),
        'Training: `RidgeHashLDL(kernel="rbf")`, 20,000 × 64': (
            partial(fit, sh.RidgeHashLDL(kernel="rbf"), 20_000),
            1,
            3,
        ),
        "Training: `MIMLH()`, 3000 bags": (bags, 1, 3),
        "Start-up: import, load and predict": (start_up, 1, 7),
    }


def serve(shared, own):
    """Time the workload that each line of input names. The first timing of each also prepares it."""
    work = workloads(Path(shared), Path(own))
    prepared = cache(lambda title: work[title][0]())
    previous = None
    for line in sys.stdin:
        title = line.strip()
        if title != previous:
            prepared.cache_clear()
        run, repeats, previous = prepared(title), work[title][1], title
        print(sum(timed(run)[0] for _ in range(repeats)) / repeats, flush=True)


def compare(folder, wanted):
    old = folder / "release"
    old.mkdir()
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "streamhash"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
    write_learnable(folder / "rows.zarr", 1_000_000)
    servers = []
    for source in (ROOT, old):
        own = tempfile.mkdtemp(dir=folder)
        command = [sys.executable, "-c", f"from benchmarks.release import serve; serve({str(folder)!r}, {own!r})"]
        environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{ROOT}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        servers.append(subprocess.Popen(command, cwd=own, env=environment, **pipes))

    def ask(server, title):
        time.sleep(0.1)  # the idle threads of BLAS spin for a while
        print(title, file=server.stdin, flush=True)
        return float(server.stdout.readline())

    heading("Against 0.1.0", "Work", "This checkout", "0.1.0", "Ratio")
    for title, (_, _, timings) in workloads(folder, folder).items():
        if any(word in title for word in wanted):
            pairs = [[ask(server, title) for server in servers] for _ in range(timings + 1)][1:]
            now, then = (statistics.median(taken) for taken in zip(*pairs, strict=True))
            row(title, duration(now), duration(then), times(statistics.median(new / old for new, old in pairs)))
    for server in servers:
        server.communicate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        compare(Path(temporary), sys.argv[1:] or [""])
