import os
import signal
import time
from contextlib import suppress

import cloudpickle
import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from oracles import assert_same, make_bags, make_data

import streamhash as sh
from streamhash.arrays.blocks import as_features
from streamhash.arrays.inputs import as_matrix
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows

pytestmark = pytest.mark.slow

X, y = make_data(20_000)
SMALL = {"streamhash.memory": "8MB"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    group = zarr.open_group(folder / "data.zarr", mode="w")
    (folder / "arrays").mkdir()
    with h5py.File(folder / "data.h5", "w") as file:
        for name, array in {"features": X, "labels": y}.items():
            file[name] = array
            group.create_array(name, data=array, chunks=(1500, array.shape[1]))
            np.save(folder / "arrays" / name, array)
    return folder


@pytest.fixture(scope="module")
def expected():
    model = sh.BCLDL(n_bits=10).fit(X, y)
    model.add(X, y)
    return answers(model, X)


def answers(model, features):
    return dask.compute(model.transform(features), *model.kneighbors(features[:99], 50), model.predict(features[:99]))


def check(data, expected, **place):
    with dask.config.set(SMALL):
        model = sh.BCLDL(n_bits=10).fit(data.features, data.labels, **place)
        model.add(data.features, data.labels)
        found = answers(model, data.features)
    assert_same(found[:3], expected[:3])
    np.testing.assert_allclose(found[3], expected[3], atol=1e-12)
    return model


@pytest.mark.parametrize(
    ("source", "target"), [("data.zarr", "local"), ("data.h5", "memory"), ("arrays", "local"), ("s3", "s3")]
)
def test_a_cluster_gives_the_answers_of_threads(client, inputs, expected, s3, tmp_path, source, target):
    path = s3.upload(inputs / "data.zarr", "data.zarr") if source == "s3" else inputs / source
    store = {"local": tmp_path, "s3": f"{s3.url}/model", "memory": None}[target]
    model = check(sh.read(path, storage_options=s3.options), expected, store=store, storage_options=s3.options)
    model.compact()
    assert_same(answers(model, X)[:3], expected[:3])


@pytest.mark.parametrize("scheduler", ["threads", pytest.param("processes", marks=pytest.mark.thorough), "synchronous"])
def test_local_schedulers_agree(inputs, expected, s3, scheduler):
    with dask.config.set(scheduler=scheduler):
        check(sh.read(inputs / "data.h5"), expected, store=s3.url, storage_options=s3.options)


def test_other_files_can_be_read_from_an_object_store(inputs, service):
    for name in ("data.h5", "arrays"):
        np.testing.assert_array_equal(
            sh.read(service.upload(inputs / name, name), storage_options=service.options).labels, y
        )
    with pytest.raises(FileNotFoundError):
        sh.read(f"{service.url}/absent.zarr", storage_options=service.options)


def test_rows_pass_through_neither_the_graph_nor_the_client(client, inputs, tmp_path, monkeypatch):
    sizes, get, gather = [], client.get, client.gather

    def measured(value):
        sizes.append(len(cloudpickle.dumps(value)))
        return value

    monkeypatch.setattr(type(client), "get", lambda _, graph, *args, **kw: get(measured(graph), *args, **kw))
    monkeypatch.setattr(type(client), "gather", lambda _, *args, **kw: measured(gather(*args, **kw)))
    with h5py.File(inputs / "data.h5") as file, dask.config.set(scheduler=client):
        for features in (np.load(inputs / "arrays/features.npy", mmap_mode="r"), file["features"]):
            sh.BCLDL(n_bits=4).fit(features, file["labels"], store=tmp_path, overwrite=True).add(
                features, file["labels"]
            )
    assert len(sizes) > 20
    # The samples on which `add` judges the model have at most so many rows, and come with a little code.
    assert max(sizes) < X[:512].nbytes + 8000


def test_numpy_queries_stay_in_this_process(client, monkeypatch):
    model = sh.BCLDL().fit(X[:99], y[:99])
    monkeypatch.setattr(client, "_graph_to_futures", lambda *args, **options: pytest.fail("sent to the cluster"))
    assert isinstance(model.predict(X), np.ndarray)


def test_an_hdf5_file_that_is_open_for_writing(client, tmp_path):
    with h5py.File(tmp_path / "open.h5", "w") as file:
        file["X"] = X
        assert len(sh.BCTable().fit(file["X"], y).index_) == len(X)


def test_workers_keep_chunks_between_passes_and_show_progress(client, tmp_path, capsys):
    def count(block):
        with open(tmp_path / "reads", "a") as file:
            file.write("x")
        return block

    with dask.config.set({"streamhash.progress": True}):
        sh.BCLDL(n_bits=8).fit(da.from_array(X, (2000, -1)).map_blocks(count, meta=X[:0]), y)
    assert len((tmp_path / "reads").read_text()) == 10
    assert "100%" in capsys.readouterr().err
    for _ in range(100):
        if not any(client.has_what().values()):
            break
        time.sleep(0.1)
    assert not any(client.has_what().values())


def test_passes_over_kept_rows_need_a_graph_only_if_a_worker_fails(client, inputs, tmp_path, monkeypatch):
    def total(block):
        with suppress(FileNotFoundError):
            (tmp_path / "poison").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return block.sum(axis=0, dtype=float)

    def refuse(block):
        raise ArithmeticError("refused")

    def kept_rows():
        rows = Rows({"features": Column(as_matrix(zarr.open_array(inputs / "data.zarr/features"), "X"), as_features)})
        rows.keep("features")
        return rows

    with dask.config.set(SMALL, scheduler="threads"), kept_rows() as rows:
        on_threads = rows.reduce(total, ["features"])
    np.testing.assert_allclose(on_threads, X.sum(axis=0, dtype=float))
    graphs, get = [], client.get
    with dask.config.set(SMALL), kept_rows() as rows:
        monkeypatch.setattr(client, "get", lambda *args, **options: graphs.append(args) or get(*args, **options))
        for poisoned, needs_graph in [(False, True), (False, False), (True, True)]:
            graphs.clear()
            if poisoned:
                (tmp_path / "poison").touch()
            np.testing.assert_array_equal(rows.reduce(total, ["features"], result_bytes=X[0].nbytes), on_threads)
            assert bool(graphs) == needs_graph
        assert not (tmp_path / "poison").exists()
        with pytest.raises(ArithmeticError, match="refused"):
            rows.reduce(refuse, ["features"], result_bytes=1)
    client.wait_for_workers(2)


def test_a_bad_row_is_named_from_a_worker(client):
    spoiled = X.copy()
    spoiled[12345, 1] = np.nan
    with pytest.raises(ValueError, match="row 12345 has NaN"):
        sh.BCTable().fit(da.from_array(spoiled, 3000), y)


def test_killing_a_worker_changes_nothing(client, expected, tmp_path):
    def lethal(array, marker):
        """Labels whose 15th reading, or for `add` whose 5th, kills the worker that reads them."""

        def read(block):
            with open(marker, "a") as file:
                file.write("x")
            if (
                marker.stat().st_size >= (15 if marker.name == "fit" else 5)
                and not marker.with_suffix(".killed").exists()
            ):
                marker.with_suffix(".killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return block

        return da.from_array(array, (2000, -1)).map_blocks(read, meta=array[:0])

    features = da.from_array(X, (2000, -1))
    with dask.config.set(SMALL):
        model = sh.BCLDL(n_bits=10).fit(features, lethal(y, tmp_path / "fit"), store=tmp_path / "model")
        client.wait_for_workers(2)
        model.add(features, lethal(y, tmp_path / "add"))
    assert len(list(tmp_path.glob("*.killed"))) == 2
    assert len(model.index_) == 2 * len(X)
    assert_same(answers(sh.load(tmp_path / "model"), X)[:3], expected[:3])


@pytest.mark.parametrize(
    "model",
    [sh.RidgeHashLDL(), pytest.param(sh.RidgeHashLDL(kernel="rbf", n_landmarks=50), marks=pytest.mark.thorough)],
    ids=repr,
)
@pytest.mark.thorough
def test_ridge_hashing_on_a_cluster(client, inputs, model):
    client.wait_for_workers(2)
    data = sh.read(inputs / "data.zarr")
    found = answers(model.fit(data.features, data.labels), data.features)
    assert_same(found[:3], answers(model.fit(X, y), X)[:3])


@pytest.mark.thorough
def test_bags_and_cross_validation_on_a_cluster(client, inputs, tmp_path):
    bags, labels = make_bags(2500)
    instances = zarr.create_array(tmp_path / "instances", data=np.vstack(bags), chunks=(999, 10))
    stored, model = sh.Bags(instances, np.cumsum([0, *map(len, bags)])), sh.MIMLH(n_hashes=16, n_medoids=30)
    with dask.config.set(SMALL):
        found = model.fit(stored, labels, store=tmp_path / "model").decision_function(stored).compute()
        np.testing.assert_allclose(found, model.fit(bags, labels).decision_function(bags), atol=1e-8)
    data = sh.read(inputs / "data.h5")
    frames = [
        sh.evaluate(sh.BCTable(n_bits=2), *arrays, folds=2)["clark"]
        for arrays in ((data.features, data.labels), (X, y))
    ]
    np.testing.assert_allclose(*frames)


def test_parquet_on_s3_is_read_by_the_workers(client, expected, s3, tmp_path):
    (tmp_path / "parts").mkdir()
    for part, rows in enumerate(np.split(np.arange(len(X)), 2)):
        pd.DataFrame({"embedding": list(X[rows]), "labels": list(y[rows])}).to_parquet(
            tmp_path / f"parts/{part}.parquet", row_group_size=4000
        )
    data = sh.read(s3.upload(tmp_path / "parts", "parts") + "/*.parquet", storage_options=s3.options)
    check(data, expected, store=tmp_path / "model")
