"""A store that is larger than the budget, or was written under a larger one, gives the same answers."""

import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from oracles import assert_same, make_codes, make_data, mean_of_nearest, nearest
from scipy import sparse

import streamhash as sh
from streamhash.arrays.blocks import size_of
from streamhash.index.shards import Shards
from streamhash.runtime.budget import current_budget

X, y = make_data(20_000, 8, 60)


def budget(size, **more):
    return dask.config.set({"streamhash.memory": size, **more})


@pytest.mark.parametrize("compacted", [False, True])
def test_a_segment_too_large_to_load_is_scanned_in_ranges(tmp_path, bytes_read, compacted):
    codes, queries, ids = make_codes(200_000, 128, 0, 40), make_codes(9, 128, 1, 40), np.arange(200_000) * 3
    index = sh.HammingIndex.create(128, tmp_path)
    index.add(codes, ids=ids)
    index.delete(ids[::5])
    if compacted:
        index.compact()
    live = np.flatnonzero(np.arange(200_000) % 5)
    distances, places = nearest(queries, codes[live], 20)
    in_range = index.range_search(queries, 6)
    with budget("2MB"):
        index = sh.HammingIndex.open(tmp_path)
        bytes_read.clear()
        assert_same(index.search(queries, 20), (distances, ids[live][places]))
        assert max(bytes_read) < codes.nbytes / 2
        assert_same(index.range_search(queries, 6), in_range)
        distances, places = nearest(queries, codes[live[::3]], 20)
        assert_same(index.search(queries, 20, allowed=ids[live[::3]]), (distances, ids[live[::3]][places]))


@pytest.mark.parametrize("written_under", ["8MB", "1GB"])
@pytest.mark.parametrize("wrap", [np.asarray, lambda rows: da.from_array(rows, 100)], ids=["eager", "lazy"])
def test_a_batch_reads_the_labels_once(tmp_path, bytes_read, written_under, wrap):
    with budget(written_under):
        sh.BCLDL(max_samples=500).fit(X, y, store=tmp_path).delete([3])
    model = sh.load(tmp_path)
    codes = model.transform(X)
    bytes_read.clear()
    with budget("8MB"):
        predicted = np.asarray(model.predict(wrap(X[:500])))
    assert y.nbytes < sum(bytes_read) < 1.4 * y.nbytes
    expected = mean_of_nearest(codes[:500:9], np.delete(codes, 3, axis=0), np.delete(y, 3, axis=0), 20)
    np.testing.assert_allclose(predicted[::9], expected, atol=1e-12)


def test_a_table_that_does_not_fit_gives_way_to_a_search():
    model = sh.BCTable(n_bits=14).fit(X[:500], y[:500])
    with budget("4MB"):
        predicted = model.predict(X[500:700])
    np.testing.assert_allclose(predicted, model.predict(X[500:700]), atol=1e-12)


@pytest.mark.filterwarnings("ignore:The fit seems to have learned nothing")
def test_weights_beyond_a_set_budget_are_refused_before_they_are_read(tmp_path, bytes_read):
    sh.BCLDL(n_bits=4096).fit(make_data(2, 1100)[0], [[1, 0], [1, 0]], store=tmp_path)
    bytes_read.clear()
    with budget("20MB"), pytest.raises(ValueError, match=r"needs 36 MB.*the weights of.*raise streamhash\.memory"):
        sh.load(tmp_path)
    assert sum(bytes_read) < 10_000


@pytest.mark.parametrize("method", ["predict", "kneighbors"])
def test_the_cache_gives_way_to_large_weights(tmp_path, bytes_read, method):
    wide = sparse.hstack([X, sparse.csr_array((len(X), 12_000))], format="csr")
    sh.BCLDL().fit(wide, y[:, :3], store=tmp_path)  # 6 MB of weights
    for size, is_cached in {"12MB": False, "24MB": True}.items():
        with budget(size):
            query = getattr(sh.load(tmp_path), method)
            query(wide[:5])
            bytes_read.clear()
            query(wide[:5])
        assert (not bytes_read) == is_cached


@pytest.mark.parametrize("as_id", [str, int])
@pytest.mark.parametrize("distinct", [1, 7, 9000])
def test_a_replacement_is_matched_in_buckets(monkeypatch, as_id, distinct):
    monkeypatch.setattr("streamhash.storage.digests._MIN_PART_ENTRIES", 1)
    old, new = np.arange(4000) * 3, np.random.default_rng(0).integers(distinct, size=12_000)
    codes, index = make_codes(16_000, 64), sh.HammingIndex.create(64)
    with budget("1MB"):
        index.add(codes[:4000], ids=list(map(as_id, old)))
        index.add(codes[4000:], ids=list(map(as_id, new)), replace=True)
    ids = np.concatenate([old, new])
    kept = sorted({one: row for row, one in enumerate(ids)}.values())
    distances, places = nearest(codes[:1], codes[kept], 16_000)
    assert_same(index.search(codes[:1], 16_000), (distances, ids[kept][places].astype(as_id)))


@pytest.mark.parametrize(
    ("codes", "error", "advice"),
    [
        (np.zeros((2, 3), np.int8), TypeError, r"Signed bytes.*view\(np.uint8\) \^ 128"),
        (np.zeros((2, 1), np.int64), TypeError, r"view\(np.uint64\)"),
        (np.ones((2, 20), bool), TypeError, "bitorder='little'"),
        (np.ones((2, 20), np.uint8), ValueError, "bitorder='little'"),
        (np.packbits(np.ones((2, 20), bool), axis=1), ValueError, "bitorder='little'"),
    ],
)
def test_codes_in_another_form_get_advice(codes, error, advice):
    with pytest.raises(error, match=advice):
        sh.HammingIndex.create(20).add(codes)


def test_a_large_lazy_batch_joins_codes_and_not_features(tmp_path):
    features, labels = make_data(3000, 400, 60)
    with budget("2MB"):
        model = sh.BCLDL(n_bits=8).fit(features, labels, store=tmp_path)
        queries = da.random.default_rng(0).random((8000, 400), chunks=(20, 400))
        model.predict(queries[:20]).compute()
        tracemalloc.start()
        model.predict(queries).sum().compute()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < queries.nbytes / 3


@pytest.mark.parametrize("deleted", [[], [5]])
@pytest.mark.parametrize("centres", [None, 50])
def test_the_size_of_the_shards_is_not_underestimated(deleted, centres):
    index = sh.HammingIndex.create(64)
    index.add(make_codes(20_000, 64, 0, centres))
    index.delete(deleted)
    snapshot = index._opened.snapshot
    shards = Shards.of(snapshot, False, current_budget())
    assert shards.nbytes / 2 < size_of(list(shards.waves(snapshot, slice(None)))) <= shards.nbytes


def test_ids_from_dask_are_checked():
    index, codes = sh.HammingIndex.create(8), make_codes(3, 8)
    index.add(codes, ids=dd.from_pandas(pd.Series([7, 8, 9], dtype="Int64"), npartitions=2))
    assert sorted(index.search(codes[:1], 3)[1][0]) == [7, 8, 9]
    with pytest.raises(ValueError, match="ids row 1"):
        index.add(codes, ids=da.ma.masked_equal(da.arange(3), 1))
    with pytest.raises(ValueError, match="ids row 1"):
        sh.HammingIndex.create(8).add(codes, ids=da.ma.masked_array(da.from_array(np.array(list("abc"))), [0, 1, 0]))


def test_the_ids_of_a_few_rows_are_found_in_a_few_pieces(tmp_path, bytes_read):
    codes, ids = make_codes(600_000, 64), np.arange(600_000) * 3
    index = sh.HammingIndex.create(64, tmp_path)
    index.add(codes, ids=ids)
    index.delete(ids[1::7])
    index.compact()  # which leaves gaps in the serial numbers
    with budget("8MB"):
        for row in (0, 8190, 300_001, 599_998):
            bytes_read.clear()
            assert sh.HammingIndex.open(tmp_path).range_search(codes[row : row + 1], 0)[2] == ids[row]
            assert sum(bytes_read) < ids.nbytes / 5
