"""Passes behave as Dask's own collections do, wherever they are started."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
from dask.callbacks import Callback
from distributed import Client, LocalCluster, get_worker
from numba.core.compiler_lock import global_compiler_lock
from oracles import assert_same, make_codes, make_data, nearest

import streamhash as sh
from streamhash.runtime import cache
from streamhash.runtime.executors import current_executor

X, y = make_data(3000)
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}


def codes_of_a_lazy_fit():
    return sh.BCLDL(n_bits=4).fit(da.from_array(X, 500), y).transform(X)


@pytest.fixture(scope="module")
def expected():
    return sh.BCLDL(n_bits=4).fit(X, y).transform(X)


class AtOnce(Executor):
    """An executor with nothing but the public interface."""

    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


@pytest.mark.parametrize(
    "pool",
    [
        lambda: ThreadPoolExecutor(2),
        AtOnce,
        pytest.param(lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")), marks=pytest.mark.slow),
    ],
)
def test_an_executor_as_the_scheduler(pool, expected, tmp_path):
    with pool() as executor, dask.config.set(scheduler=executor):
        submitted, submit = [], executor.submit
        executor.submit = lambda *args: submitted.append(1) or submit(*args)
        assert_same([codes_of_a_lazy_fit()], [expected])
        model = sh.NeuralHashLDL(hidden=[], epochs=1).fit(X[:500], y[:500], store=tmp_path)
        lazy = model.predict(da.from_array(X[:9]))
        np.testing.assert_allclose(pickle.loads(pickle.dumps(lazy)).compute(), model.predict(X[:9]))
    assert submitted


def test_the_users_callbacks_run_beside_the_progress_bar(capsys):
    counts = []
    for shown in (False, True):
        finished = []
        callback = Callback(posttask=lambda key, *_, seen=finished: seen.append(key))
        with callback, dask.config.set({"streamhash.progress": shown}):
            codes_of_a_lazy_fit()
        counts.append(len(finished))
    assert counts[0] == counts[1] > 0
    assert "100%" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fit_inside_every_workers_only_thread(client, expected):
    def fit():
        with dask.config.set({"streamhash.progress": False}):
            return sh.BCLDL(n_bits=4).fit(da.from_array(features, 500), labels).transform(features)

    features, labels = X, y
    for future in [client.submit(fit, workers=[worker], pure=False) for worker in client.nthreads()]:
        assert_same([future.result(timeout=120)], [expected])


@pytest.mark.slow
def test_annotations_reach_the_cluster(client, tmp_path):
    def note(block):
        (tmp_path / str(get_worker().name)).touch()
        return block

    for address, worker in client.scheduler_info()["workers"].items():
        with dask.annotate(workers=[address], allow_other_workers=False):
            features = da.from_array(X, 100).map_blocks(note, meta=X[:0])
        sh.BCTable(n_bits=1).fit(features, y)
        (ran,) = tmp_path.iterdir()
        assert ran.name == str(worker["name"])
        ran.unlink()


@pytest.mark.slow
def test_a_dask_array_over_an_h5py_dataset(client, tmp_path, expected):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["X"] = X
    with h5py.File(tmp_path / "rows.h5") as file:
        features = da.from_array(file["X"], 700)
        assert_same([sh.BCLDL(n_bits=4).fit(features, y).transform(features)], [expected])
        model = sh.NeuralHashClassifier(hidden=[], epochs=1).fit(features, y.argmax(axis=1))
        assert model.add(features, y.argmax(axis=1)) == len(X)


@pytest.mark.slow
def test_workers_share_the_segments_of_a_few_lazy_queries(client, tmp_path):
    model = sh.BCLDL(n_bits=8).fit(X[:2000], y[:2000], store=tmp_path)
    model.add(X[2000:], y[2000:])
    queries = da.from_array(X[:9])
    predicted = model.predict(queries)
    assert sum(str(key[0]).startswith("answer") for key in predicted.__dask_graph__()) == 2
    np.testing.assert_allclose(predicted, model.predict(X[:9]), atol=1e-12)
    assert_same(dask.compute(*model.kneighbors(queries)), model.kneighbors(X[:9]))


@pytest.mark.slow
def test_a_cluster_that_has_no_workers_yet(expected):
    with LocalCluster(n_workers=0, threads_per_worker=1, silence_logs=50, **LOOPBACK) as cluster, Client(cluster):
        assert current_executor().slots > 1
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        assert_same([codes_of_a_lazy_fit()], [expected])


def search_and_exit(index, queries, expected):
    assert_same(index.search(queries, 3), expected)
    index.refresh()
    with global_compiler_lock:  # as the first call of any other kernel takes it
        pass
    assert len(sh.BCTable().fit(X, y).index_) == len(X)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_other_threads_hold_the_locks(tmp_path):
    index, codes = sh.HammingIndex.create(64, tmp_path), make_codes(50_000, 64)
    index.add(codes)
    expected, stop = nearest(codes[:40], codes, 3), threading.Event()
    search_and_exit(index, codes[:40], expected)

    def hold_locks():
        while not stop.is_set():
            for lock in (cache._lock, index._store._moving, global_compiler_lock):
                with lock:
                    stop.wait(0.01)
            index.search(codes[:40], 3)

    with ThreadPoolExecutor(2) as pool:
        holders = [pool.submit(hold_locks) for _ in range(2)]
        try:
            for _ in range(10):
                child = multiprocessing.get_context("fork").Process(
                    target=search_and_exit, args=(index, codes[:40], expected)
                )
                child.start()
                child.join(30)
                status = child.exitcode
                child.kill()
                assert status == 0
        finally:
            stop.set()
    assert [holder.result() for holder in holders] == [None, None]


PAGE_FAULTS = """
import resource
import numpy as np
from streamhash.runtime.threads import TaskContext

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(50):
        np.ones(1 << 17)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print(faults(), TaskContext.here().run(faults))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only glibc reads the settings")
def test_the_allocator_is_as_the_operator_has_set_it():
    def faults(**settings):
        output = subprocess.check_output([sys.executable, "-c", PAGE_FAULTS], env=os.environ | settings)
        return list(map(int, output.split()))

    outside, inside = faults(MALLOC_TRIM_THRESHOLD_="65536")  # as Dask starts its workers
    assert inside > outside / 2
    _, reusing = faults(MALLOC_TRIM_THRESHOLD_="67108864", MALLOC_MMAP_THRESHOLD_="33554432")  # as the docs advise
    assert 5 * reusing < inside
