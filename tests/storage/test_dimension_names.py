"""xarray opens every group of a store."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from oracles import make_bags, make_data
from scipy import sparse

import streamhash as sh

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Object at commits is not recognized")]
X, y = make_data(5000)


def opened_tree(store):
    tree = xr.open_datatree(store, engine="zarr", consolidated=False, chunks={})
    groups = {node.path: node.to_dataset() for node in tree.leaves if node.data_vars}
    assert len(groups) == len(list(store.glob("*/*/zarr.json")))
    return groups


def test_a_model(tmp_path):
    ids = np.arange(len(X)).astype(str)
    model = sh.BCLDL(n_bits=12).fit(X, y, ids=ids, store=tmp_path)
    model.delete(["3"])
    (path,) = [path for path in opened_tree(tmp_path) if path.startswith("/segments")]
    rows = xr.open_zarr(tmp_path, group=path, consolidated=False)
    assert "nodes" in rows
    assert isinstance(rows["codes"].data, da.Array)
    row = rows.isel(row=7)
    assert (row["ids"].values.tolist(), row["codes"].values.tolist()) == ("7", model.transform(X[7:8])[0].tolist())


def test_a_model_of_bags(tmp_path):
    sh.MIMLH().fit(*make_bags(40), store=tmp_path)
    (weights,) = opened_tree(tmp_path).values()
    assert "row" not in weights.load().dims


def test_ingested_rows(tmp_path):
    np.savez(tmp_path / "rows.npz", X=X, y=y)
    sh.ingest(tmp_path / "rows.npz", tmp_path / "data")
    (rows,) = opened_tree(tmp_path / "data").values()
    assert rows["features"].dims[0] == rows["labels"].dims[0] == "row"
    np.testing.assert_array_equal(rows["features"], X)


def test_ingested_sparse_rows_and_bags(tmp_path):
    sparse.save_npz(tmp_path / "sparse.npz", sparse.csr_array(X[:9]))
    np.savez(tmp_path / "bags.npz", X=X[:9], offsets=[0, 2, 9])
    for name, sizes, expected in [("sparse", "row_sizes", [12] * 9), ("bags", "bag_sizes", [2, 7])]:
        sh.ingest(tmp_path / f"{name}.npz", tmp_path / name)
        (rows,) = opened_tree(tmp_path / name).values()
        assert (rows[sizes].dims, rows[sizes].values.tolist()) == (("row",), expected)
