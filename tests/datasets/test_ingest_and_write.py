import csv
import os
import shutil

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
import zarr
from oracles import make_data

import streamhash as sh

X, y = make_data(90)


def export(path, rows):
    path.parent.mkdir(exist_ok=True, parents=True)
    frame = pd.concat([pd.DataFrame(X).add_prefix("f"), pd.DataFrame(y).add_prefix("label_")], axis=1)
    frame.assign(id=frame.index)[rows].to_csv(path, index=False)


def ids(data):
    return np.asarray(data.ids).tolist()


@pytest.mark.parametrize("remote", [False, True])
def test_a_rerun_adds_only_what_is_new(tmp_path, s3, remote):
    folder, place = (
        tmp_path / "exports",
        {"store": s3.url if remote else tmp_path / "data.zarr", "storage_options": s3.options},
    )
    export(folder / "1.csv", slice(30))
    assert ids(sh.ingest(folder, **place)) == [*range(30)]
    os.utime(folder / "1.csv")
    export(folder / "2.csv", slice(30, 60))
    assert ids(sh.ingest(folder, **place)) == [*range(60)]
    assert ids(sh.ingest(shutil.copytree(folder, tmp_path / "moved"), **place)) == [*range(60)]
    export(folder / "1.csv", slice(1, 31))
    export(folder / "3.csv", slice(60, 90))
    with pytest.raises(ValueError, match=r"1\.csv has changed"):
        sh.ingest(folder, **place)
    data = sh.read(place["store"], storage_options=s3.options)
    np.testing.assert_array_equal(data.features, X)
    assert data.label_names == [f"label_{label}" for label in range(4)]
    assert ids(sh.ingest(folder / "1.csv", overwrite=True, **place)) == [*range(1, 31)]


@pytest.mark.filterwarnings("ignore:Some new rows have ids")
def test_twins_are_both_taken_and_a_moved_file_is_still_watched(tmp_path):
    for day in ("a", "b"):
        export(tmp_path / "in" / day / "part.csv", slice(30))
        assert len(ids(sh.ingest(tmp_path / "in", tmp_path / "data"))) == {"a": 30, "b": 60}[day]
    sh.ingest(shutil.move(tmp_path / "in", tmp_path / "out"), tmp_path / "data")
    export(tmp_path / "out" / "a" / "part.csv", slice(31))
    with pytest.raises(ValueError, match="has changed"):
        sh.ingest(tmp_path / "out", tmp_path / "data")
    np.testing.assert_array_equal(
        sh.read(tmp_path / "data", features=["f3", "f1"]).features, np.tile(X[:30, [3, 1]], (2, 1))
    )


@pytest.mark.filterwarnings("ignore:Some new rows have ids")
def test_a_file_goes_in_whole_or_not_at_all(tmp_path):
    store = tmp_path / "data.zarr"
    export(tmp_path / "1.csv", slice(30))
    header, row = (tmp_path / "1.csv").read_text().splitlines(keepends=True)[:2]
    (tmp_path / "2.csv").write_text(header + row * 20_000 + "oops" + row)
    for overwrite in (False, True):
        with dask.config.set({"streamhash.memory": "8MB"}), pytest.raises(ValueError, match=r"2\.csv line 20002"):
            sh.ingest([tmp_path / "2.csv", tmp_path / "1.csv"][:: 1 if overwrite else -1], store, overwrite=overwrite)
        assert ids(sh.read(store)) == [*range(30)]
        assert len(list(store.glob("segments/*/features"))) == 1
    with pytest.warns(UserWarning, match="Dropped 1"):
        assert len(ids(sh.ingest(tmp_path, store, skip_bad_rows=True))) == 20_030


def test_ingested_data_is_checked_and_kept_apart_from_models(tmp_path):
    np.savez(tmp_path / "rows.npz", X=X, y=y)
    data = sh.ingest(tmp_path / "rows.npz", tmp_path / "data")
    with pytest.raises(FileExistsError, match="ingested data"):
        sh.BCTable().fit(X, y, store=tmp_path / "data", overwrite=True)
    sh.BCTable().fit(data.features, data.labels, store=tmp_path / "model")
    with pytest.raises(FileExistsError, match="a model"):
        sh.ingest(tmp_path / "rows.npz", tmp_path / "model", overwrite=True)
    np.savez(tmp_path / "narrow.npz", X=X[:, 1:], y=y)
    with pytest.raises(ValueError, match="has 11 features, but"):
        sh.ingest(tmp_path / "narrow.npz", tmp_path / "data")
    (chunk,) = tmp_path.glob("data/segments/*/features/c.0.0")
    np.testing.assert_array_equal(zarr.open_array(chunk.parent, mode="r"), X)
    chunk.unlink()
    with pytest.raises(sh.StoreError, match="missing"):
        data.features.compute()


LOADERS = {
    "csv": lambda path: pyarrow.csv.read_csv(path).to_pandas(),
    "parquet": pd.read_parquet,
    "npy": np.load,
    "zarr": lambda path: zarr.open_array(path, mode="r")[:],
}


@pytest.mark.parametrize("ending", LOADERS)
def test_results_are_written_whole_or_not_at_all(tmp_path, ending):
    path, big = tmp_path / f"out.{ending}", make_data(9000)[1]
    with dask.config.set({"streamhash.memory": "1MB"}):
        sh.write(path, da.from_array(big, (700, 3)), names=list("abcd"))
        with pytest.raises(FileExistsError, match="overwrite=True"):
            sh.write(path, y)
        failing = da.from_array(big, (700, 4)).map_blocks(
            lambda block: block + 1 // (len(block) - 600) * 0, meta=big[:0]
        )
        with pytest.raises(ZeroDivisionError):
            sh.write(path, failing, overwrite=True)
    np.testing.assert_array_equal(LOADERS[ending](path), big)
    sh.write(path, y[:0], overwrite=True)
    assert LOADERS[ending](path).shape == (0, 4)
    assert list(tmp_path.iterdir()) == [path]


def test_neighbours_and_ids(tmp_path, s3):
    model = sh.BCLDL().fit(X, y, ids=[f"row {row}" for row in range(90)])
    distances, found = model.kneighbors(X[:5], 2)
    sh.write(tmp_path / "near.parquet", model.kneighbors(da.from_array(X[:5], 2), 2), ids=list("abcde"))
    expected = {
        "id": list("aabbccddee"),
        "rank": [1, 2] * 5,
        "neighbor": list(found.flat),
        "distance": list(distances.flat),
    }
    assert pd.read_parquet(tmp_path / "near.parquet").to_dict("list") == expected
    sh.write(tmp_path / "near.zarr", (distances, found), ids=[5, 6, 7, 8, 9])
    group = zarr.open_group(tmp_path / "near.zarr", mode="r")
    assert (group["neighbors"][:].tolist(), group["ids"][:].tolist()) == (found.tolist(), [5, 6, 7, 8, 9])
    sh.write(f"{s3.url}/out.csv", y, ids=np.arange(90), names=list("abcd"), storage_options=s3.options)
    np.testing.assert_array_equal(sh.read(f"{s3.url}/out.csv", storage_options=s3.options).features, y)
    with pytest.raises(ValueError, match="90 rows, but ids have 2"):
        sh.write(tmp_path / "short.csv", y, ids=[1, 2])


def test_text_stays_text_in_csv(tmp_path):
    sh.write(
        tmp_path / "out.csv", -np.ones((2, 4)), ids=["@sum", "a\r\nb"], names=["=1+1", "[red] $", 'a "b",\r', "-4"]
    )
    with open(tmp_path / "out.csv", newline="") as file:
        assert list(csv.reader(file)) == [
            ["id", "'=1+1", "[red] $", 'a "b",\r', "-4"],
            ["'@sum", *["-1"] * 4],
            ["a\r\nb", *["-1"] * 4],
        ]
