import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import faiss
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same, hamming, make_codes, nearest, pack

import streamhash as sh
from streamhash.index import shards
from streamhash.runtime import cache

WIDTHS = [1, 8, 63, 64, 65, 256, 1024]


def index_of(codes, n_bits, store=None, **options):
    index = sh.HammingIndex.create(n_bits, store)
    index.add(codes, **options)
    return index


@pytest.mark.parametrize("n_bits", WIDTHS)
@pytest.mark.parametrize("kind", [{}, {"centres": 20}, {"centres": 3, "noise": 0}], ids=["uniform", "clusters", "ties"])
def test_search_equals_a_sorted_distance_matrix(n_bits, kind):
    codes = make_codes(9000, n_bits, **kind)
    queries = np.vstack([make_codes(30, n_bits, 1, **kind), make_codes(13, n_bits, 2)])
    index = index_of(codes, n_bits)
    for k in (1, 30, 9001):
        assert_same(index.search(queries, k), nearest(queries, codes, k))
    assert_same(index.search(queries[:1], 5), nearest(queries[:1], codes, 5))


@pytest.mark.parametrize("n_bits", [*WIDTHS, 255, 4096])
def test_zero_codes_and_their_opposites(n_bits, tmp_path):
    codes = pack(np.zeros((100, n_bits)))
    queries = pack(np.arange(9)[:, None] % 2 * np.ones(n_bits))
    index_of(codes, n_bits, tmp_path / "zeros")
    assert_same(sh.HammingIndex.open(tmp_path / "zeros").search(queries, 7), nearest(queries, codes, 7))


@given(
    n_bits=st.integers(1, 300),
    sizes=st.lists(st.sampled_from([1, 63, 64, 65, 700, 5000]), min_size=1, max_size=4),
    centres=st.sampled_from([None, 2, 50]),
    k=st.integers(1, 200),
    n_queries=st.integers(0, 70),
    threads=st.integers(1, 5),
    share=st.sampled_from([0, 0.01, 0.7]),
)
def test_every_query_across_segments_and_threads(n_bits, sizes, centres, k, n_queries, threads, share):
    codes, queries = make_codes(sum(sizes), n_bits, 0, centres), make_codes(n_queries, n_bits, 1, centres)
    index = sh.HammingIndex.create(n_bits)
    for batch in np.split(codes, np.cumsum(sizes)[:-1]):
        index.add(batch)
    allowed = np.flatnonzero(np.random.default_rng(0).random(len(codes)) < share)
    radius = n_bits // 3
    with dask.config.set(num_workers=threads):
        assert_same(index.search(queries, k), nearest(queries, codes, k))
        distances, places = nearest(queries, codes[allowed], k)
        assert_same(index.search(queries, k, allowed=[*allowed[::-1], -5]), (distances, allowed[places]))
        offsets, found, ids = index.range_search(queries, radius)
    distances, order = nearest(queries, codes, len(codes))
    assert_same((found, ids), (distances[distances <= radius], order[distances <= radius]))
    np.testing.assert_array_equal(np.diff(offsets), (distances <= radius).sum(axis=1))


@pytest.mark.parametrize("centres", [None, 100])
def test_threads_that_share_a_shard_agree_with_faiss(centres):
    codes, queries = make_codes(300_000, 64, 0, centres), make_codes(3, 64, 1, centres)
    peer = faiss.IndexBinaryFlat(64)
    peer.add(codes.view(np.uint8))
    with dask.config.set(num_workers=3):
        distances, ids = index_of(codes.view(np.uint8), 64).search(queries.view(np.uint8), 30)
    np.testing.assert_array_equal(distances, peer.search(queries.view(np.uint8), 30)[0])
    np.testing.assert_array_equal(ids, nearest(queries, codes, 30)[1])


def test_the_scan_takes_over_where_pruning_does_not_pay(monkeypatch):
    walked, search = [], shards.search
    monkeypatch.setattr(shards, "search", lambda *args: walked.append(search(*args)))
    index = index_of(np.vstack([make_codes(30_000, 64, 0, 30), make_codes(30_000, 64)]), 64)
    with dask.config.set(num_workers=1):
        index.search(make_codes(100, 64, 1, 30, noise=0), 3)
        index.search(make_codes(100, 64, 1), 3)
    assert walked[0] == 100
    assert walked[1] < 10


@pytest.mark.slow
def test_the_portable_kernels_give_the_same_answers(tmp_path):
    """Without AVX2, the kernels take the form that they have on aarch64."""
    script = (
        "from index.test_search import *\n"
        "for n_bits in (64, 256, 1024): test_search_equals_a_sorted_distance_matrix(n_bits, {})"
    )
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, cwd=Path(__file__).parents[1], check=True)


def test_an_index_larger_than_the_budget_streams(tmp_path):
    codes, queries = make_codes(150_000, 64), make_codes(9, 64, 1)
    with dask.config.set({"streamhash.memory": "1MB"}):
        index = index_of(codes, 64, tmp_path / "index")
        for _ in range(2):
            assert_same(index.search(queries, 10), nearest(queries, codes, 10))
            assert 0 < cache._held <= 500_000


def test_lazy_queries_are_pinned_to_their_commit():
    codes, queries = make_codes(500, 64), make_codes(40, 64, 1)
    index = index_of(codes[:400], 64)
    index.add(codes[400:])
    with dask.config.set(scheduler=lambda *args, **options: pytest.fail("computed too early")):
        results = [index.search(da.from_array(queries, chunks), 5) for chunks in (7, -1)]
    index.add(queries)
    index.delete(range(100))
    index.compact()
    for result in results:
        assert all(isinstance(array, da.Array) and array.shape == (40, 5) for array in result)
        assert_same(dask.compute(*result), nearest(queries, codes, 5))
    assert_same(index.range_search(da.from_array(queries, 7), 22), index.range_search(queries, 22))


def test_many_threads_may_query_at_once():
    codes, queries = make_codes(50_000, 64, 0, 50), make_codes(64, 64, 1, 50)
    index, expected = index_of(codes, 64), nearest(queries, codes, 4)
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(lambda _: index.search(queries, 4), range(32)):
            assert_same(found, expected)


def test_an_empty_index_gives_no_columns():
    index, queries = sh.HammingIndex.create(12), make_codes(3, 12)
    assert index.add(queries[:0]) == len(index) == 0
    assert [array.shape for array in index.search(queries, 4)] == [(3, 0), (3, 0)]
    assert index.range_search(queries, 12)[0].tolist() == [0, 0, 0, 0]


def test_packed_bytes_need_not_fill_a_word():
    codes = make_codes(50, 24)
    index = index_of(codes.view(np.uint8)[:, :3], 24)
    np.testing.assert_array_equal(index.search(codes, 50)[0], np.sort(hamming(codes, codes)))


def test_a_pickled_index_in_memory_is_a_copy():
    index = index_of(make_codes(10, 8), 8)
    copy = pickle.loads(pickle.dumps(index))
    copy.add(make_codes(5, 8))
    assert (len(index), len(copy)) == (10, 15)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda index: index.add(np.zeros((2, 2), np.uint64)), ValueError, r"\(n, 1\).*\(2, 2\)"),
        (lambda index: index.add(np.zeros((2, 1))), TypeError, "float64"),
        (lambda index: index.add(np.array([[1], [1024]], np.uint64)), ValueError, "row 1 .* 10 bits"),
        (lambda index: index.search(make_codes(1, 10), 0), ValueError, "k must be at least 1"),
        (lambda index: index.search(make_codes(1, 10), 2.0), TypeError, "k must be a whole"),
        (lambda index: index.search(make_codes(1, 10), 2, allowed=np.array([True])), TypeError, "bool"),
        (lambda index: index.search(make_codes(1, 10), 2, allowed=["a"]), TypeError, "'a'"),
        (lambda index: index.range_search(make_codes(1, 10), -1), ValueError, "radius"),
        (lambda index: index.create(4097), ValueError, "1 to 4096"),
    ],
)
def test_bad_arguments(call, error, message):
    index = index_of(make_codes(5, 10), 10)
    with pytest.raises(error, match=message):
        call(index)
    assert len(index) == 5
