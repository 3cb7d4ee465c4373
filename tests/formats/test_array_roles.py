import pickle

import dask.array as da
import numpy as np
import pytest
import scipy.io
from format_samples import write_folder, write_hdf5, write_zarr
from oracles import make_data
from scipy import sparse

import streamhash as sh

X, y = make_data(200)


WRITERS = {
    "data.h5": write_hdf5,
    "DATA.HDF5": write_hdf5,
    "data.zarr": write_zarr,
    "old": lambda path, **arrays: write_zarr(path, 2, **arrays),
    "data.npz": np.savez,
    "small.npz": np.savez_compressed,
    "data.mat": lambda path, **arrays: scipy.io.savemat(path, arrays),
    "folder": write_folder,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("arrays", "names"),
    [
        ({"features": X, "labels": y}, {}),
        ({"X": X, "Y": y.T}, {}),
        ({"a": X, "b": y, "c": y}, {"features": "a", "labels": "B"}),
    ],
)
def test_each_format_gives_the_same_data(tmp_path, name, arrays, names):
    WRITERS[name](tmp_path / name, **arrays, ids=np.arange(200) * 3)
    data = sh.read(tmp_path / name, **names)
    np.testing.assert_array_equal(data.features, X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(data.labels))[5:9], y[5:9])
    model = sh.BCTable().fit(data.features, data.labels, ids=data.ids)
    assert isinstance(model.predict(data.features), da.Array)
    np.testing.assert_allclose(model.predict(data.features), sh.BCTable().fit(X, y).predict(X))
    np.testing.assert_allclose(model.get([6])[1], y[2:3])


def test_a_lone_array_is_the_features(tmp_path):
    np.save(tmp_path / "queries.npy", X)
    write_hdf5(tmp_path / "queries.h5", embeddings=X, weights=X[:, 0])
    for name in ("queries.npy", "queries.h5"):
        data = sh.read(tmp_path / name)
        np.testing.assert_array_equal(data.features, X)
        assert data.labels is data.ids is None


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_sparse_files_stay_sparse(tmp_path, layout):
    matrix = sparse.random_array((200, 30), density=0.1, rng=0, format=layout)
    sparse.save_npz(tmp_path / "rows.npz", matrix)
    scipy.io.savemat(tmp_path / "rows.mat", {"set": {"train": {"rows": matrix}}})
    for data in (sh.read(tmp_path / "rows.npz"), sh.read(tmp_path / "rows.mat", features="set.train.rows")):
        np.testing.assert_array_equal(data.features.compute().toarray(), matrix.toarray())


def test_parts_are_joined_in_counting_order(tmp_path):
    for part, rows in zip((1, 2, 10), (slice(0, 90), slice(90, 90), slice(90, None)), strict=True):
        np.savez(tmp_path / f"part-{part}.npz", X=X[rows], y=y[rows])
    (tmp_path / "_SUCCESS").touch()
    for path in (tmp_path, f"{tmp_path}/part-*", [tmp_path / f"part-{part}.npz" for part in (1, 2, 10)]):
        data = sh.read(path)
        np.testing.assert_array_equal(data.features, X)
        np.testing.assert_allclose(sh.BCTable().fit(data.features, data.labels).get(range(200))[1], y)
    np.savez(tmp_path / "part-11.npz", X=X[:, 1:], y=y)
    with pytest.raises(ValueError, match=r"part-11.npz has 11 features, but .*part-1.npz has 12"):
        sh.read(tmp_path)


def test_unclear_files_list_what_they_hold(tmp_path):
    write_hdf5(tmp_path / "data.h5", first=X, second=y, short=y[:9])
    with pytest.raises(ValueError, match=r"first \(200 × 12\), second \(200 × 4\).*features="):
        sh.read(tmp_path / "data.h5")
    with pytest.raises(ValueError, match=r"'third'.*first, second"):
        sh.read(tmp_path / "data.h5", features="third")
    with pytest.raises(ValueError, match=r"\(9, 4\), but first .* 200 rows"):
        sh.read(tmp_path / "data.h5", features="first", labels="short")
    with pytest.raises(FileNotFoundError, match="absent"):
        sh.read(tmp_path / "absent.h5")


@pytest.mark.parametrize("name", ["data.h5", "data.npz", "data.mat", "data.npy", "data.docx"])
@pytest.mark.parametrize("content", [b"", b"not what its name says" * 20])
def test_other_content_is_refused_by_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=name):
        sh.read(tmp_path / name)


def test_a_vector_named_label_is_left_alone(tmp_path):
    np.savez(tmp_path / "set.npz", features=X, label=y.argmax(axis=1))
    assert sh.read(tmp_path / "set.npz").labels is None


def test_labels_from_an_array_of_classes_pickle(tmp_path):
    np.savez(tmp_path / "set.npz", X=X, kind=np.arange(200) % 3)
    labels = pickle.loads(pickle.dumps(sh.read(tmp_path / "set.npz", classes="kind").labels))
    np.testing.assert_array_equal(labels, np.eye(3)[np.arange(200) % 3])
