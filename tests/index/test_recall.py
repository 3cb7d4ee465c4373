"""Stores of a size at which they get cells by themselves: the recall that is reached, and how little is read."""

import shutil

import dask
import faiss
import numpy as np
import pytest
from oracles import assert_same, make_codes, make_data, make_smooth_codes, pack
from typer.testing import CliRunner

import streamhash as sh
from streamhash.cli.app import app
from streamhash.index.cells.build import _n_own_cells
from streamhash.index.cells.sort import learn_centres
from streamhash.index.search import nearest_route, range_route

N = 150_000
CODES, QUERIES = make_smooth_codes(N, 128, 0, 12), make_smooth_codes(1500, 128, 1, 12)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    index = sh.HammingIndex.create(128, folder)
    index.add(CODES)
    index.compact()
    return folder


def true_distances(codes, queries, k):
    return faiss.knn_hamming(queries.view(np.uint8), codes.view(np.uint8), k)[0]


def recall_of(found, true):
    return (found <= true[:, found.shape[1] - 1, None]).mean()


def test_the_recall_that_is_asked_for_is_reached_and_not_by_an_exact_search(store):
    index, true = sh.HammingIndex.open(store), true_distances(CODES, QUERIES, 200)
    np.testing.assert_array_equal(index.search(QUERIES, 200)[0], true)
    for k in (1, 5, 30, 200):
        for recall in (0.8, 0.9, 0.99):
            distances, ids = index.search(QUERIES, k, recall=recall)
            assert recall - 0.005 <= recall_of(distances, true) < min(1.0001, recall + 0.12)
            np.testing.assert_array_equal(distances, np.bitwise_count(CODES[ids] ^ QUERIES[:, None]).sum(axis=2))
            assert (np.diff((distances.astype(np.int64) << 32) + ids) > 0).all()


def test_the_recall_holds_where_rows_are_hidden_and_for_queries_of_another_kind(store, tmp_path):
    index = sh.HammingIndex.open(shutil.copytree(store, tmp_path / "copy"))
    strange = make_codes(300, 128)
    assert recall_of(index.search(strange, 10, recall=0.9)[0], true_distances(CODES, strange, 10)) >= 0.9
    kept = np.flatnonzero(CODES[:, 0] & np.uint64(1))  # half of the space is left empty
    true = true_distances(CODES[kept], QUERIES, 10)
    assert recall_of(index.search(QUERIES, 10, allowed=kept, recall=0.9)[0], true) >= 0.9
    index.delete(np.setdiff1d(np.arange(N), kept))
    assert recall_of(index.search(QUERIES, 10, recall=0.9)[0], true) >= 0.9


def test_an_approximate_answer_depends_on_neither_the_batch_nor_the_threads_nor_the_budget(store):
    expected = sh.HammingIndex.open(store).search(QUERIES[:100], 10, recall=0.8)
    with dask.config.set({"streamhash.memory": "4MB", "num_workers": 3}):
        index = sh.HammingIndex.create(128)
        index.add(CODES)
        index.compact()
        assert_same(index.search(QUERIES[:100], 10, recall=0.8), expected)
        assert_same(index.search(QUERIES[7:8], 10, recall=0.8), [array[7:8] for array in expected])


def test_one_query_reads_little(store, bytes_read):
    index = sh.HammingIndex.open(store)
    assert index.search(CODES[:1], 1)[1] == 0
    index.range_search(CODES[1:2], 4)
    assert sum(bytes_read) < CODES.nbytes / 10


def test_the_scan_takes_over_where_cells_do_not_pay(store):
    random = sh.HammingIndex.create(128)
    random.add(make_codes(100_000, 128))
    random.compact()
    smooth, random = (index._opened.snapshot for index in (sh.HammingIndex.open(store), random))
    assert all(route.effort for route in (nearest_route(smooth, 30, 1.0), range_route(smooth, 5)))
    assert not any(route.effort for route in (nearest_route(random, 30, 1.0), range_route(smooth, 60)))
    assert nearest_route(random, 30, 0.3).effort


def test_info_says_what_the_cells_do_not_cover(store, tmp_path):
    def state():
        info = sh.StoreHandle(tmp_path / "copy").info()
        return info["format"], info["cells"] > 0, info["uncovered_rows"], bool(info["advice"])

    index = sh.HammingIndex.open(shutil.copytree(store, tmp_path / "copy"))
    index.add(QUERIES)
    assert state() == (3, True, 1500, False)
    index.add(CODES[:9000])
    assert state() == (3, True, 10_500, True)
    index = sh.HammingIndex.create(128, tmp_path / "copy", overwrite=True)
    index.add(CODES[:90_000])
    index.compact()
    assert state() == (3, False, 90_000, False)
    index.add(CODES[90_000:])
    assert state() == (3, False, N, True)


def test_codes_that_mostly_repeat_keep_their_trees():
    index = sh.HammingIndex.create(64)
    index.add(pack(np.random.default_rng(0).random((N, 1)) < np.linspace(0, 1, 64)))
    index.compact()
    assert not index._opened.snapshot.manifest.cells


def test_an_estimator_has_a_recall_that_needs_no_refit(tmp_path, bytes_read, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *args: None)
    X, y = make_data(101_000, 16, 12)
    model = sh.BCLDL(max_samples=2000, recall=0.8).fit(X[1000:], y[1000:], store=tmp_path)
    assert "nodes" not in model._opened.snapshot.manifest.segments[0].group.arrays
    model = sh.load(tmp_path)
    assert model.recall == sh.StoreHandle(tmp_path).info()["params"]["recall"] == 0.8
    (distances, _), predicted = model.kneighbors(X[:1000]), model.predict(X[:1000])
    model.set_params(recall=1.0)
    assert 0.795 <= recall_of(distances, model.kneighbors(X[:1000])[0]) < 0.95
    assert 0 < np.abs(predicted - model.predict(X[:1000])).mean() < 0.005
    np.testing.assert_allclose(predicted.sum(axis=1), 1)
    np.save(tmp_path / "new.npy", X[:1000])
    for options, expected in (([], predicted), (["--recall", "1"], model.predict(X[:1000]))):
        words = ["predict", tmp_path, tmp_path / "new.npy", "--to", tmp_path / "out.npy", "--overwrite", *options]
        assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0
        np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected)
    model.set_params(n_neighbors=3).save(tmp_path / "exact")
    bytes_read.clear()
    sh.load(tmp_path / "exact").predict(X[:1])
    assert sum(bytes_read) < y.nbytes / 8


@pytest.mark.parametrize(
    ("recall", "error"),
    [(0, ValueError), (98, ValueError), (np.nan, ValueError), ("0.9", TypeError), (True, TypeError)],
)
def test_a_bad_recall_is_refused(recall, error):
    with pytest.raises(error, match="recall must be"):
        sh.HammingIndex.create(128).search(QUERIES, 1, recall=recall)
    with pytest.raises(error, match="recall must be"):
        sh.BCLDL(recall=recall).fit(*make_data())


@pytest.mark.parametrize(("memory", "is_cached"), [("10MB", True), ("9MB", False)])
def test_the_pages_stay_in_the_cache_if_they_fit(store, bytes_read, memory, is_cached):
    with dask.config.set({"streamhash.memory": memory}):
        index = sh.HammingIndex.open(store)
        index.search(QUERIES[:300], 30)
        bytes_read.clear()
        index.search(QUERIES[:300], 30)
    assert (not bytes_read) == is_cached


@pytest.mark.parametrize(("n_copies", "noise"), [(12, 0), (12, 0.01), (50, 0.04)])
def test_new_queries_reach_the_recall_where_rows_have_copies_or_near_copies(n_copies, noise):
    codes = CODES[: N // n_copies].repeat(n_copies, axis=0) ^ pack(np.random.default_rng(0).random((N, 128)) < noise)
    index, true = sh.HammingIndex.create(128), true_distances(codes, QUERIES, 30)
    index.add(codes)
    index.compact()
    for k in (1, 10, 30):
        assert 0.895 <= recall_of(index.search(QUERIES, k, recall=0.9)[0], true) < 0.999


@pytest.mark.parametrize(("n_copies", "noise"), [(50, 0.25), (200, 0.3)])
def test_new_queries_reach_the_recall_where_near_copies_have_drawn_centres_to_themselves(n_copies, noise):
    random = np.random.default_rng(0)
    cuts, originals = random.standard_normal((16, 128)), random.standard_normal((N // n_copies, 16))
    points = originals.repeat(n_copies, axis=0)
    codes = pack((points + noise * random.standard_normal(points.shape)) @ cuts > 0)
    queries, index = pack(random.standard_normal((1000, 16)) @ cuts > 0), sh.HammingIndex.create(128)
    index.add(codes)
    index.compact()
    true = true_distances(codes, queries, 10)
    for k in (1, 10):
        assert 0.9 <= recall_of(index.search(queries, k, recall=0.9)[0], true) < 1


@pytest.mark.parametrize("dimensions", [4, 12, 64])
def test_rows_without_near_copies_lose_no_cell_in_calibration(dimensions):
    queries, sample = np.split(make_smooth_codes(30_000, 128, dimensions=dimensions), [2048])
    assert _n_own_cells(learn_centres(sample, 100_000), queries) == 0


def test_compact_keeps_the_centres_for_rows_that_fit_them_and_for_no_others(store, tmp_path):
    def parts_after_adding(codes):
        index.add(codes)
        index.compact()
        assert not index._opened.snapshot.manifest.uncovered()
        return {part.path for part in index._opened.snapshot.manifest.cells.parts}

    index, added = sh.HammingIndex.open(shutil.copytree(store, tmp_path / "copy")), make_smooth_codes(3000, 128, 2, 12)
    first = parts_after_adding(added[:0])
    assert first < parts_after_adding(added)
    true = true_distances(np.vstack([CODES, added]), QUERIES, 10)
    assert 0.895 <= recall_of(index.search(QUERIES, 10, recall=0.9)[0], true) < 1
    assert first.isdisjoint(parts_after_adding(make_codes(3000, 128)))
