import h5py
import numpy as np
import pytest
from format_samples import values, write_hdf5
from oracles import make_data

import streamhash as sh

X, y = make_data(200)


def test_absurd_sizes_and_nesting(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("X", (10**15, 9), "f4", chunks=(9, 9))
    with h5py.File(tmp_path / "loop.h5", "w") as file:
        file["a"] = file["b"] = file["/"]
    for name, message in {"huge.h5": "beyond the limits", "loop.h5": "more than 32 deep"}.items():
        with pytest.raises(ValueError, match=message):
            sh.read(tmp_path / name)


def test_an_external_link_is_followed_or_named(tmp_path):
    write_hdf5(tmp_path / "votes.h5", counts=y)
    write_hdf5(tmp_path / "set.h5", X=X, labels=h5py.ExternalLink("votes.h5", "counts"), old=h5py.SoftLink("/gone"))
    assert values(sh.read(tmp_path / "set.h5").labels) == y.tolist()
    (tmp_path / "votes.h5").unlink()
    with pytest.raises(ValueError, match=r"labels in .*set\.h5 links to counts in votes\.h5"):
        sh.read(tmp_path / "set.h5")


def test_the_file_is_closed_after_a_refusal(tmp_path):
    write_hdf5(tmp_path / "set.h5", first=X, second=X)
    with pytest.raises(ValueError, match="Cannot tell") as refusal:
        sh.read(tmp_path / "set.h5")
    write_hdf5(tmp_path / "set.h5", X=X)  # while the traceback is alive, as in a notebook
    assert refusal.traceback


def test_a_filter_that_is_not_installed(tmp_path):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        dataset = file.create_dataset("X", (2, 2), "f8", chunks=(2, 2), compression=300, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0, 0), b"compressed")
    with pytest.raises(ValueError, match=r"X in .*set\.h5 .* filter 300.*hdf5plugin"):
        sh.read(tmp_path / "set.h5")


def write_as_pandas(path, columns):
    names = np.array(columns, "S")
    write_hdf5(path, **{"df/axis0": names, "df/block0_items": names, "df/block0_values": X[:, : len(names)]})
    with h5py.File(path, "a") as file:
        file["df"].attrs.update(pandas_type=np.bytes_("frame"), nblocks=1)
    return path


def test_a_frame_of_pandas_is_read_only_if_it_is_all_features(tmp_path):
    data = sh.read(write_as_pandas(tmp_path / "plain.h5", ["size", "age"]))
    assert (data.feature_names, values(data.features)) == (["size", "age"], X[:, :2].tolist())
    path = write_as_pandas(tmp_path / "labelled.h5", ["size", "label_1", "label_2"])
    with pytest.raises(ValueError, match=r"labelled\.h5 is in pandas' own layout.*to_parquet"):
        sh.read(path)
    assert sh.read(path, features="df/block0_values").features.shape == (200, 3)
