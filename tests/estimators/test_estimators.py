"""Saving, loading, and behaving as scikit-learn expects."""

import copy
import pickle
import shutil

import dask
import numpy as np
import pytest
import zarr
from oracles import assert_same, make_data
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import streamhash as sh

X, y = make_data(5000)


@pytest.fixture(
    params=[
        sh.BCLDL(n_bits=70, n_neighbors=np.int64(5)),
        sh.BCTable(),
        sh.RidgeHashLDL(n_bits=20, kernel="rbf", n_landmarks=30),
    ],
    ids=repr,
)
def model(request):
    return clone(request.param)


def test_a_model_is_the_same_after_saving_moving_and_loading(model, tmp_path):
    model.fit(X, y).delete([3, 4], key="tidy")
    expected = model.predict(X[:50])
    model.save(tmp_path / "first")
    shutil.move(tmp_path / "first", tmp_path / "moved")
    loaded = sh.load(f"file://{tmp_path}/moved")
    assert (type(loaded), loaded.get_params(), loaded.n_features_in_) == (type(model), model.get_params(), 12)
    np.testing.assert_array_equal(loaded.predict(X[:50]), expected)
    assert loaded.delete([5, 6], key="tidy") == 0


def test_a_model_uses_its_copy_after_saving(model, tmp_path):
    index = model.fit(X, y, store=tmp_path / "first").index_
    model.save(tmp_path / "second")
    model.add(X[:5], y[:5])
    assert [len(sh.load(tmp_path / name).index_) for name in ("first", "second")] == [5000, 5005]
    assert len(index) == 5005


def test_plain_zarr_reads_the_store(model, tmp_path):
    ids = [f"row é {row}" for row in range(len(X))]
    model.fit(X, y, ids=ids, store=tmp_path / "model").delete(ids[:1])
    (segment,) = [group for _, group in zarr.open_group(tmp_path / "model", mode="r")["segments"].groups()]
    assert_same([segment["codes"][:], segment["ids"][:].tolist()], [model.transform(X), ids])
    np.testing.assert_allclose(segment["labels"][:], y)
    for chunk in (tmp_path / "model").rglob("c.0*"):
        assert zarr.open_array(chunk.parent, mode="r")[...].size


def test_existing_things_are_not_replaced(model, tmp_path):
    model.fit(X, y, store=tmp_path / "model")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.fit(X[:9], y[:9], store=tmp_path / "model")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.save(tmp_path / "model")
    (tmp_path / "notes.txt").write_text("mine")
    zarr.create_array(tmp_path / "array", data=X)
    for other in (tmp_path, tmp_path / "notes.txt", tmp_path / "array"):
        with pytest.raises(FileExistsError, match="not a store"):
            model.fit(X, y, store=other, overwrite=True)
        with pytest.raises(FileNotFoundError, match="no store"):
            sh.load(other)
    assert len(model.fit(X[:9], y[:9], store=tmp_path / "model", overwrite=True).index_) == 9


def test_a_models_index_is_read_only(model, tmp_path):
    model.fit(X, y, store=tmp_path / "model")
    for index in (model.index_, sh.HammingIndex.open(tmp_path / "model")):
        assert_same(index.search(model.transform(X[:9]), 3), model.kneighbors(X[:9], 3))
        with pytest.raises(ValueError, match="read-only"):
            index.add(model.transform(X))
        with pytest.raises(ValueError, match="read-only"):
            index.delete([0])
    sh.HammingIndex.create(8, tmp_path / "index")
    with pytest.raises(ValueError, match=r"HammingIndex\.open"):
        sh.load(tmp_path / "index")


def test_pickles_and_clones(model, tmp_path):
    expected = model.fit(X, y).predict(X[:9])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X[:9]), expected)
    assert copy.deepcopy(model).delete([0]) == model.delete([0]) == 1
    pickled = pickle.dumps(model.save(tmp_path / "model"))
    model.add(X, y)
    assert len(pickled) < 1000
    assert len(pickle.loads(pickled).index_) == 4999
    with pytest.raises(NotFittedError):
        clone(model).predict(X)


def test_pipelines_and_grid_search(model):
    name = f"{type(model).__name__.lower()}__n_bits"
    search = GridSearchCV(make_pipeline(StandardScaler(), model), {name: [1, 12]}, cv=2).fit(X[:900], y[:900])
    assert search.best_params_ == {name: 12}
    assert search.predict(X[:3]).shape == (3, 4)


def test_neighbours_can_change_after_the_fit():
    model = sh.BCLDL().fit(X, y).set_params(n_neighbors=3)
    np.testing.assert_array_equal(model.predict(X[:9]), sh.BCLDL(n_neighbors=3).fit(X, y).predict(X[:9]))


def test_progress_shows_only_when_asked_for_or_watched(capsys):
    sh.BCTable().fit(X, y)
    assert capsys.readouterr() == ("", "")
    with dask.config.set({"streamhash.progress": True}):
        sh.BCTable().fit(X, y)
    shown = capsys.readouterr()
    assert shown.out == ""
    assert "Fitting" in shown.err
    assert "100%" in shown.err


@pytest.mark.parametrize("setting", ["lots", "10kB", -1])
def test_a_bad_budget_is_named(setting):
    with dask.config.set({"streamhash.memory": setting}), pytest.raises(ValueError, match=r"streamhash\.memory"):
        sh.BCTable().fit(X, y)
