"""Stores with cells give the answers of a sorted distance matrix, whatever has happened to them since."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracles import assert_same, make_codes, make_data, make_smooth_codes, mean_of_nearest, nearest

import streamhash as sh
from streamhash.index import votes
from streamhash.index.cells import search, sort
from streamhash.index.search import nearest_route
from streamhash.storage.ids import IdSet

pytestmark = pytest.mark.usefixtures("small_cells")
X, y = make_data(12_000, 8, 3)


def budget(size, **more):
    return dask.config.set({"streamhash.memory": size, **more})


def manifest_of(owner):
    return owner._opened.snapshot.manifest


def compacted(codes, n_bits, store=None, **options):
    index = sh.HammingIndex.create(n_bits, store)
    index.add(codes, **options)
    index.compact()
    assert manifest_of(index).cells
    return index


def check(index, codes, live, queries, k, radius):
    distances, places = nearest(queries, codes[live], len(live))
    assert_same(index.search(queries, k), (distances[:, :k], live[places[:, :k]]))
    offsets, *found = index.range_search(queries, radius)
    assert_same(found, (distances[distances <= radius], live[places][distances <= radius]))
    np.testing.assert_array_equal(np.diff(offsets), (distances <= radius).sum(axis=1))


@pytest.mark.parametrize("n_bits", [17, 64, 65, 256, 1024])
@pytest.mark.parametrize("kind", [{}, {"centres": 20}, {"centres": 3, "noise": 0}], ids=["uniform", "clusters", "ties"])
def test_search_equals_a_sorted_distance_matrix(n_bits, kind):
    codes = make_codes(5000, n_bits, **kind)
    queries = np.vstack([make_codes(30, n_bits, 1, **kind), make_codes(13, n_bits, 2)])
    index = compacted(codes, n_bits)
    for k, radius in ((1, 0), (30, n_bits // 4), (5001, 9999)):
        check(index, codes, np.arange(5000), queries, k, radius)
    check(index, codes, np.arange(5000), queries[:1], 5, 3)


@given(
    n_bits=st.integers(17, 300),
    sizes=st.lists(st.sampled_from([63, 64, 700, 3000]), min_size=1, max_size=3),
    later=st.sampled_from([0, 1, 500]),
    kind=st.sampled_from([{}, {"centres": 2, "noise": 0.002}, {"centres": 50}]),
    k=st.integers(1, 200),
    n_queries=st.integers(0, 70),
    threads=st.integers(1, 5),
    deleted=st.sampled_from([0, 0.01, 0.6]),
    share=st.sampled_from([0, 0.01, 0.7]),
    memory=st.sampled_from(["1MB", "1GB"]),
)
@settings(suppress_health_check=list(HealthCheck))
def test_every_query_after_changes(n_bits, sizes, later, kind, k, n_queries, threads, deleted, share, memory):
    n, random = sum(sizes), np.random.default_rng(0)
    codes, queries = make_codes(n + later, n_bits, 0, **kind), make_codes(n_queries, n_bits, 1, **kind)
    index = sh.HammingIndex.create(n_bits)
    with budget(memory, num_workers=threads):
        for batch in np.split(codes[:n], np.cumsum(sizes)[:-1]):
            index.add(batch)
        index.delete([1, 7])  # so that the covered rows have gaps
        index.compact()
        index.add(codes[n:])
        gone = np.flatnonzero(random.random(len(codes)) < deleted)
        index.delete(gone)
        live = np.setdiff1d(np.arange(len(codes)), [1, 7, *gone])
        check(index, codes, live, queries, k, n_bits // 3)
        allowed = np.flatnonzero(random.random(len(codes)) < share)
        both = np.intersect1d(allowed, live)
        distances, places = nearest(queries, codes[both], k)
        assert_same(index.search(queries, k, allowed=[*allowed[::-1], -5]), (distances, both[places]))


@pytest.mark.parametrize("n_bits", [20, 128])
@pytest.mark.parametrize("memory", ["1MB", "1GB"])
@pytest.mark.parametrize("two_passes", [False, True])
def test_predictions_equal_the_mean_of_the_nearest(tmp_path, monkeypatch, n_bits, memory, two_passes):
    monkeypatch.setattr(votes, "_MIN_BATCH", 10**9 if two_passes else 0)
    with budget(memory, num_workers=3):
        model = sh.BCLDL(n_bits=n_bits, max_samples=500).fit(X[:11_000], y[:11_000], store=tmp_path)
        codes, live = model.transform(X), np.arange(11_000)
        assert any("label_sums" in part.arrays for part in manifest_of(model).cells.parts)
        for step in range(3):
            expected = mean_of_nearest(codes[-50:], codes[live], y[live], 20)
            np.testing.assert_allclose(model.predict(X[-50:]), expected, atol=1e-12)
            np.testing.assert_allclose(model.predict(da.from_array(X[-50:], 20)), expected, atol=1e-12)
            np.testing.assert_allclose(model.predict(X[-1:]), expected[-1:], atol=1e-12)
            if step == 0:
                model.add(X[11_000:], y[11_000:])
                live = np.arange(12_000)
            else:
                model.delete(live[::3])
                live = np.setdiff1d(live, live[::3])
        distances, places = nearest(codes[:9], codes[live[::2]], 5)
        assert_same(model.kneighbors(X[:9], 5, allowed=live[::2]), (distances, live[::2][places]))


def test_weighted_votes_are_those_of_the_scan(tmp_path, monkeypatch):
    rows, weights = np.arange(3000) % 700, np.random.default_rng(0).exponential(size=3000)
    model = sh.NeuralHashLDL(n_bits=32, epochs=1).fit(X[rows], y[rows], sample_weight=weights, store=tmp_path)
    model.delete(range(0, 3000, 11))
    predicted = model.predict(X[:900])
    assert manifest_of(model).cells
    monkeypatch.setattr("streamhash.index.search._MAX_SHARE", -1)
    np.testing.assert_allclose(predicted, sh.load(tmp_path).predict(X[:900]), atol=1e-12)


def test_votes_are_read_in_pieces_until_all_are_worth_loading(tmp_path, bytes_read):
    rows, labels = make_data(100_000, 8, 20)
    sh.BCLDL(n_bits=32, n_neighbors=3, max_samples=500).fit(rows, labels, store=tmp_path)
    model = sh.load(tmp_path)
    bytes_read.clear()
    from_pieces = [model.predict(rows[[number]]) for number in range(3)]
    assert sum(bytes_read) < labels.size * 8 / 4
    model.predict(rows[:2000])
    bytes_read.clear()
    np.testing.assert_array_equal([model.predict(rows[[number]]) for number in range(3)], from_pieces)
    assert not bytes_read


def test_votes_that_were_loaded_without_a_segment_do_not_serve_a_commit_that_has_it():
    with budget("1MB"):
        model = sh.BCLDL(n_bits=32, max_samples=500).fit(X, y)
    codes, earlier, gone = model.transform(X), model.predict(da.from_array(X[:50])), manifest_of(model).segments[0].size
    model.delete(range(gone))
    assert len(manifest_of(model).segments) < len(manifest_of(model).cells.segments)
    np.testing.assert_allclose(model.predict(X[:50]), mean_of_nearest(codes[:50], codes[gone:], y[gone:], 20))
    np.testing.assert_allclose(earlier, mean_of_nearest(codes[:50], codes, y, 20))


def test_full_lists_are_handed_on_and_lose_nothing(monkeypatch):
    for name in ("_HITS", "_VISITS", "_LISTED"):
        monkeypatch.setattr(search, name, 1)
    model = sh.BCLDL(n_neighbors=3000, max_samples=500).fit(X, y)
    model.delete(range(0, 12_000, 5))
    codes, live = model.transform(X), np.flatnonzero(np.arange(12_000) % 5)
    for _ in range(2):  # in waves, and then from memory
        expected = mean_of_nearest(codes[:40], codes[live], y[live], 3000)
        np.testing.assert_allclose(model.predict(X[:40]), expected, atol=1e-12)
        check(model.index_, codes, live, codes[:40], 3000, 20)


def test_rows_are_dealt_in_several_rounds_and_a_heavy_cell_is_split(tmp_path, monkeypatch):
    monkeypatch.setattr(sort, "_MAX_PARCELS", 1)
    monkeypatch.setattr(sort, "_MIN_FAN_OUT", 3)
    codes = np.vstack([make_codes(30_000, 64, 0, 1, noise=0.002), make_smooth_codes(20_000, 64)])
    with budget("1MB"):
        index = compacted(codes, 64, tmp_path)
        check(index, codes, np.arange(50_000), codes[::2500], 300, 2)
    cells = manifest_of(index).cells
    assert max(part.arrays["pages"].nbytes for part in cells.parts) < 150_000
    assert len(list((tmp_path / "cells").glob("*-*"))) == len(cells.parts) + 1  # nothing temporary is left


def test_a_cell_with_more_groups_than_a_page_holds(monkeypatch):
    monkeypatch.setattr("streamhash.index.cells.build.sample_size", lambda *args: 1)
    codes = make_smooth_codes(20_000, 64)
    index = compacted(codes, 64)
    assert manifest_of(index).cells.directory.arrays["table"].shape[0] >= 5
    check(index, codes, np.arange(20_000), make_smooth_codes(20, 64, 1), 10, 6)


def test_the_rows_of_a_segment_that_is_gone_no_longer_count():
    codes = make_smooth_codes(9000, 64)
    with budget("1MB"):
        index = compacted(codes, 64)
    first, second, *_ = manifest_of(index).segments
    index.delete(range(second.first, second.first + second.size))
    live = np.setdiff1d(np.arange(9000), range(first.size, first.size + second.size))
    check(index, codes, live, codes[::200], 10, 5)


def test_additions_leave_the_covered_segments_alone():
    codes = make_smooth_codes(3000, 64)
    index = compacted(codes[:100], 64)
    for batch in np.split(codes[100:], 29):
        index.add(batch)
    assert sum(segment.size for segment in manifest_of(index).uncovered()) == 2900
    assert len(manifest_of(index).segments) < 12
    check(index, codes, np.arange(3000), codes[:20], 10, 5)


def test_cells_are_saved_pickled_and_sent_to_lazy_tasks(tmp_path):
    codes, ids = make_smooth_codes(3000, 64), np.arange(3000).astype(str)
    index = compacted(codes, 64, ids=ids)
    index.delete(ids[:10])
    distances, places = nearest(codes[:30], codes[10:], 7)
    copies = [pickle.loads(pickle.dumps(index))]
    index.save(tmp_path)
    for same in (*copies, index, sh.HammingIndex.open(tmp_path)):
        same.verify()
        assert not manifest_of(same).uncovered()
        assert_same(same.search(da.from_array(codes[:30], 7), 7), (distances, ids[10:][places]))


@pytest.mark.parametrize("whole_segment", [False, True])
def test_no_file_holds_a_row_after_delete_compact_and_vacuum(tmp_path, whole_segment):
    def holders(code):
        """Pages hold each byte of a code in a plane of its own, 64 bytes from the next."""
        found = []
        for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
            content = path.read_bytes()
            if any(code.tobytes() in one for one in [content, *(content[lane::64] for lane in range(64))]):
                found.append(path.relative_to(tmp_path).parts[0])
        return set(found)

    codes = make_codes(4000, 128)
    with budget("1MB"):
        index = compacted(codes, 128, tmp_path)
        assert holders(codes[5]) == {"segments", "cells"}
        index.delete(range(manifest_of(index).segments[0].size) if whole_segment else [5])
        index.compact()
    index.vacuum(older_than=0)
    assert manifest_of(index).cells
    assert not holders(codes[5])


def test_a_store_that_shrinks_loses_its_cells(tmp_path):
    index = compacted(make_smooth_codes(500, 64), 64, tmp_path)
    number = manifest_of(index).number
    index.compact()
    assert (manifest_of(index).number, bool(manifest_of(index).cells)) == (number, True)
    index.delete(range(490))
    index.compact()
    index.vacuum(older_than=0)
    assert not manifest_of(index).cells
    assert not list((tmp_path / "cells").glob("*-*"))


def test_a_few_allowed_rows_are_scanned():
    snapshot = compacted(make_smooth_codes(1000, 64), 64)._opened.snapshot
    assert nearest_route(snapshot, 3, 1.0, IdSet(np.arange(500)), 500).effort
    assert not nearest_route(snapshot, 3, 1.0, IdSet(np.arange(5)), 5).effort


@pytest.mark.slow
def test_cells_are_built_and_searched_on_a_cluster_and_in_an_object_store(client, s3):
    with budget("2MB"):
        model = sh.BCLDL(n_bits=32).fit(da.from_array(X, 3000), y, store=s3.url, storage_options=s3.options)
        model.delete([0])
        model.compact()
        codes = model.transform(X)
        predicted = model.predict(da.from_array(X[:40], 20)).compute()
    assert len(manifest_of(model).cells.parts) > 2
    np.testing.assert_allclose(predicted, mean_of_nearest(codes[:40], codes[1:], y[1:], 20), atol=1e-12)
    check(sh.HammingIndex.open(s3.url, storage_options=s3.options), codes, np.arange(1, 12_000), codes[:1], 5, 1)


def test_the_copies_of_a_code_are_all_found_though_the_search_ends_at_their_cell():
    codes = np.tile(make_smooth_codes(4000, 64), (3, 1))
    with budget("1MB"):  # different tasks choose the cells of a code's copies
        index = compacted(codes, 64)
    index.delete(range(100))
    for k in (1, 3):
        check(index, codes, np.arange(100, len(codes)), codes[:300], k, 0)


@pytest.mark.parametrize("in_memory", [False, True])
def test_compact_writes_only_the_pages_of_added_rows_until_those_are_many(tmp_path, monkeypatch, in_memory):
    def parts_after_compact(live):
        model.compact()
        assert not manifest_of(model).uncovered()
        assert sum(manifest_of(model).cells.segments.values()) == len(live)
        check(model.index_, codes, live, codes[::100], 1, 0)
        expected = mean_of_nearest(codes[::100], codes[live], y[live], 20)
        np.testing.assert_allclose(model.predict(X[::100]), expected, atol=1e-12)
        return {part.path for part in manifest_of(model).cells.parts}

    monkeypatch.setattr("streamhash.index.cells.build._MAX_MISFIT", 1)
    model = sh.BCLDL(n_bits=24, max_samples=500).fit(X[:9000], y[:9000], store=None if in_memory else tmp_path)
    codes, rows = model.transform(X), np.arange(12_000)
    base = parts_after_compact(rows[:9000])
    model.add(X[9000:9200], y[9000:9200])
    extended = parts_after_compact(rows[:9200])
    assert base < extended == parts_after_compact(rows[:9200])
    model.add(X[9200:9500], y[9200:9500])
    model.delete([9100])
    assert parts_after_compact(np.delete(rows[:9500], 9100)) & extended == base
    model.delete(range(9000, 9500))
    assert parts_after_compact(rows[:9000]) == base
    model.add(X[9500:], y[9500:])
    assert base.isdisjoint(parts_after_compact(np.r_[:9000, 9500:12_000]))


@pytest.mark.slow
def test_in_an_object_store_a_prediction_takes_its_votes_from_the_cells(s3):
    rows, labels = make_data(12_000, 8, 20)
    model = sh.BCLDL(n_bits=24, n_neighbors=5, max_samples=500).fit(rows, labels)
    codes = model.transform(rows)
    model.save(s3.url, storage_options=s3.options).compact()
    model, requests = sh.load(s3.url, storage_options=s3.options), s3.record()
    np.testing.assert_allclose(model.predict(rows[:1]), mean_of_nearest(codes[:1], codes, labels, 5), atol=1e-12)
    assert {request["PATH_INFO"].split("/")[-2] for request in requests} - {"piece_checksums"} == {
        "pages",
        "label_sums",
    }
    model.delete(range(0, 12_000, 2))
    for n in (3, 500):  # from pieces, and then from all votes
        expected = mean_of_nearest(codes[:n], codes[1::2], labels[1::2], 5)
        np.testing.assert_allclose(model.predict(rows[:n]), expected, atol=1e-12)
