"""Parquet in an object store: requests, clients and memory."""

import io
import os
import signal
import tracemalloc

import dask
import numpy as np
import obstore.store
import pandas as pd
import pyarrow as pa
import pytest

import streamhash as sh
from streamhash.formats import parquet
from streamhash.formats.sources import Source
from streamhash.storage import remote

pytestmark = pytest.mark.slow


def frame(n_rows, n_columns):
    return pd.DataFrame(np.random.default_rng(0).random((n_rows, n_columns))).add_prefix("c")


@pytest.mark.parametrize("step", [1, 2])
def test_a_few_requests_for_each_row_group_and_one_client(s3, monkeypatch, step):
    table, made, from_url = frame(600, 200), [], obstore.store.from_url
    for day in range(2):
        s3.put(f"day={day}/part.parquet", table.to_parquet(row_group_size=200))
    remote._connect.cache_clear()
    monkeypatch.setattr(obstore.store, "from_url", lambda url, **options: made.append(url) or from_url(url, **options))
    requests, columns = s3.record(), list(table)[::step]
    data = sh.read(s3.url, features=columns, storage_options=s3.options)
    np.testing.assert_array_equal(data.features, np.tile(table[columns], (2, 1)))
    assert len([request for request in requests if not request["QUERY_STRING"]]) <= 5 * 6 + 6  # and to find the kinds
    assert made == ["s3://bucket/"]


def test_a_row_group_over_the_budget_is_not_held(monkeypatch):
    table = frame(400_000, 4)
    content = table.to_parquet(use_dictionary=False, data_page_size=1 << 16, compression=None)
    source = Source("s3://bucket/large.parquet", "parquet")
    expected, fetched = pa.RecordBatch.from_pandas(table), []

    def read_range(files, key, start, stop, etag):  # in place of a server, whose memory would be counted too
        fetched.append(stop - start)
        return np.frombuffer(content[start:stop], np.uint8)

    monkeypatch.setattr(remote.RemoteFiles, "describe", lambda files, key: {"size": len(content), "e_tag": "1"})
    monkeypatch.setattr(remote.RemoteFiles, "read_range", read_range)
    with dask.config.set({"streamhash.memory": "8MB"}), parquet.opened(source) as file:
        before, row, arrow_peak = pa.total_allocated_bytes(), 0, 0
        tracemalloc.start()
        for batch in file.iter_batches(5000, [0], expected.schema.names):
            assert batch.equals(expected.slice(row, len(batch)))
            row, arrow_peak = row + len(batch), max(arrow_peak, pa.total_allocated_bytes() - before)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert row == len(table)
        assert peak + arrow_peak < 3e6 < len(content) / 4
        assert sum(fetched) < 1.05 * len(content)
        assert len(fetched) < 30
        fetched.clear()
        assert sum(map(len, file.iter_batches(65536, columns=["c2"]))) == len(table)
        assert sum(fetched) < 0.3 * len(content)


def test_a_missing_scratch_folder_is_not_blamed_on_the_file(s3, tmp_path):
    url = s3.put("a.parquet", frame(100_000, 4).to_parquet())
    features = sh.read(url, storage_options=s3.options).features
    settings = {"streamhash.memory": "8MB", "temporary-directory": tmp_path / "absent"}
    with dask.config.set(settings), pytest.raises(OSError, match="Cannot write a scratch file"):
        features.compute()


def test_lists_and_dotted_names(service):
    values = frame(50, 3).to_numpy()
    url = service.put("a.parquet", pd.DataFrame({"x.y": list(values), "x": 1.0}).to_parquet(row_group_size=20))
    np.testing.assert_array_equal(sh.read(url, features="x.y", storage_options=service.options).features, values)


def test_damage_is_told_from_a_failed_request(s3):
    content = bytearray(frame(50, 3).to_parquet())
    content[4:40] = bytes([255] * 36)
    url = s3.put("a.parquet", io.BytesIO(content))
    with pytest.raises(ValueError, match=r"a\.parquet is not a whole Parquet file"):
        np.asarray(sh.read(url, storage_options=s3.options).features)
    s3.intercept = lambda environ, serve: environ["REQUEST_METHOD"] == "GET" and "400 Bad Request"
    with pytest.raises(OSError, match=r"a\.parquet failed"):
        sh.read(url, storage_options=s3.options)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_lock_of_paused_reads_survives_a_fork():
    with parquet._paused_lock:
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(0 if parquet._take_paused("key", 0, 1) is None else 1)
    assert os.waitpid(child, 0)[1] == 0
