import warnings

import dask.array as da
import h5py
import numpy as np
import pytest
import zarr

import streamhash as sh
from streamhash.arrays.disk import absent_from_zarr

X = np.arange(1.0, 41).reshape(10, 4)


def read_quietly(path):
    with warnings.catch_warnings(action="error"):
        return np.asarray(sh.read(path).features)


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, ["c/2/1", "c/2/0"]),
        ({"zarr_format": 2}, ["2.1", "2.0"]),
        ({"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}, ["2/1", "2/0"]),
        ({"shards": (4, 2)}, ["c/2/1", "c/2/0"]),
    ],
)
@pytest.mark.parametrize("is_listed", [False, True])
def test_rows_are_absent_once_their_last_chunk_is(tmp_path, options, keys, is_listed):
    store = {}
    array = zarr.create_array(store if is_listed else tmp_path, name="set/X", data=X, chunks=(4, 2), **options)
    for key in keys:
        assert absent_from_zarr(array, "X") is None
        store.pop(f"set/X/{key}") if is_listed else (tmp_path / "set/X" / key).unlink()
    assert absent_from_zarr(array, "X") == f"X has no chunk, such as {keys[1]}, for rows 8 to 9."


@pytest.mark.parametrize("location", ["start", "end"])
def test_rows_that_a_shard_lacks_are_absent(location):
    shards = {"shape": (8, 4), "index_location": location}
    array = zarr.create_array({}, shape=X.shape, dtype="f8", chunks=(2, 2), shards=shards)
    array[:6], array[8:] = X[:6], X[8:]
    assert absent_from_zarr(array, "X") == "X has no chunk, such as c/0/0, for rows 6 to 7."
    array[7, 3] = 1
    assert absent_from_zarr(array, "X") is None


def test_an_empty_shard_is_refused(tmp_path):
    zarr.create_array(tmp_path / "X.zarr", data=X, chunks=(2, 2), shards=(4, 4))
    (tmp_path / "X.zarr/c/1/0").write_bytes(b"")
    with pytest.raises(ValueError, match="such as c/1/0, for rows 4 to 5"):
        sh.read(tmp_path / "X.zarr")


def test_each_way_through_reads_rows_of_zeros_that_zarr_left_out(tmp_path):
    rows, path = np.where(X > 16, X, 0), tmp_path / "X.zarr"
    array = zarr.create_array(path, data=rows, chunks=(4, 4))
    with pytest.raises(ValueError, match=r"rows 0 to 3.*write_empty_chunks, or pass missing='fill'"):
        sh.read(path)
    filled = sh.read(path, missing="fill")
    np.testing.assert_array_equal(filled.features[:, :4], rows)
    with pytest.raises(ValueError, match="rows 0 to 3"):  # that gaps are filled does not excuse a lost chunk
        sh.read(path, like=filled)
    with pytest.raises(ValueError, match=r"rows 0 to 3.*dask\.array\.from_array"):
        sh.write(tmp_path / "out.npy", array)
    sh.write(tmp_path / "out.npy", da.from_array(array))
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), rows)
    zarr.create_array(path, data=rows, chunks=(4, 4), config={"write_empty_chunks": True}, overwrite=True)
    np.testing.assert_array_equal(read_quietly(path), rows)


def test_the_rows_of_transposed_labels_are_their_columns(tmp_path):
    group, labels = zarr.open_group(tmp_path / "set.zarr"), np.array([[1.0] * 10, [0] * 10])
    group.create_array("X", data=X)
    group.create_array("y", data=labels, chunks=(1, 5))  # the second label has no chunk
    np.testing.assert_array_equal(sh.read(tmp_path / "set.zarr").labels, labels.T)
    (tmp_path / "set.zarr/y/c/0/1").unlink()
    with pytest.raises(ValueError, match=r"y in .* for rows 5 to 9"):
        sh.read(tmp_path / "set.zarr")


def test_a_lost_chunk_of_a_sparse_matrix_is_refused(tmp_path):
    group = zarr.open_group(tmp_path / "X.zarr", attributes={"shape": [4, 3]})
    for name, values in {"data": [1.0, 2, 3, 4], "indices": [1, 2, 1, 2], "indptr": [0, 1, 2, 3, 4]}.items():
        group.create_array(name, data=np.array(values), chunks=(2,))
    (tmp_path / "X.zarr/data/c/1").unlink()
    with pytest.raises(ValueError, match=r"X/data in .* has no chunk"):
        sh.read(tmp_path / "X.zarr")


def test_every_chunk_of_a_huge_array_is_looked_for(tmp_path):
    array = zarr.create_array(tmp_path / "X.zarr", shape=(10**12, 4), dtype="f8", chunks=(1, 4))
    array[:70] = 1
    assert absent_from_zarr(array, "X") == "X has no chunk, such as c/70/0, for rows 70 to 70."


def test_hdf5_rows_that_were_never_written_are_refused(tmp_path):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.create_dataset("chunked", X.shape, "f8", chunks=(4, 4), compression="gzip")[:4] = X[:4]
        file.create_dataset("left", X.shape, "f8", chunks=(4, 2))[:, :2] = X[:, :2]
        file.create_dataset("flat", X.shape, "f8")
    with pytest.raises(ValueError, match=r"No chunk of chunked in .* was written for rows 4 to 7"):
        sh.read(tmp_path / "set.h5", features="chunked")
    with pytest.raises(ValueError, match=r"flat in .* were never written"):
        sh.read(tmp_path / "set.h5", features="flat")
    np.testing.assert_array_equal(sh.read(tmp_path / "set.h5", features="left").features, X * [1, 1, 0, 0])


def test_a_virtual_dataset_needs_only_the_rows_that_it_takes(tmp_path):
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file.create_dataset("rows", (6, 4), "f8", chunks=(1, 4))[:4] = X[:4]
    path = write_virtual(tmp_path / "set.h5", "source.h5", "source.h5")
    with pytest.raises(ValueError, match=r"source\.h5 was written for rows 4 to 4"):
        sh.read(path)
    with h5py.File(tmp_path / "source.h5", "a") as file:
        file["rows"][4] = X[4]
    np.testing.assert_array_equal(read_quietly(path), [*X[:5], *X[:5]])


def write_source(path, rows, name="rows"):
    with h5py.File(path, "w") as file:
        file[name] = rows


def write_virtual(path, *sources):
    """Write a virtual dataset that takes five rows from each source."""
    layout = h5py.VirtualLayout(X.shape, "f8")
    for number, source in enumerate(sources):
        layout[5 * number : 5 * number + 5] = h5py.VirtualSource(source, "rows", (6, 4))[:5]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("rows", layout)
    return path


def test_the_sources_of_a_virtual_dataset(tmp_path):
    write_source(tmp_path / "top.h5", X[:5])
    write_source(tmp_path / "bottom.h5", X[5:])
    path = write_virtual(tmp_path / "set.h5", "/moved/from/here/top.h5", "bottom.h5")
    np.testing.assert_array_equal(read_quietly(path), X)
    with pytest.raises(ValueError, match=r"20 values of .* have no source"):
        sh.read(write_virtual(tmp_path / "half.h5", "top.h5"))
    write_source(tmp_path / "bottom.h5", X[7:])
    with pytest.raises(ValueError, match=r"more values from rows in .*bottom\.h5"):
        sh.read(path)
    write_source(tmp_path / "bottom.h5", X[5:], name="renamed")
    with pytest.raises(ValueError, match=r"bottom\.h5, but that file has no such dataset"):
        sh.read(path)
    (tmp_path / "bottom.h5").unlink()
    with pytest.raises(ValueError, match=r"bottom\.h5, which is absent"):
        sh.read(path, missing="fill")
    for outer in (path, write_virtual(tmp_path / "outer.h5", "set.h5", "set.h5")):
        with pytest.raises(ValueError, match=r"set\.h5 takes its values from bottom\.h5, which is absent"):
            sh.read(outer)


def test_a_virtual_dataset_that_grows_with_its_source(tmp_path):
    write_source(tmp_path / "log.h5", X)
    layout, endless = h5py.VirtualLayout((1, 4), "f8", maxshape=(None, 4)), slice(0, h5py.h5s.UNLIMITED)
    layout[endless] = h5py.VirtualSource("log.h5", "rows", (1, 4), maxshape=(None, 4))[endless]
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.create_virtual_dataset("rows", layout)
    np.testing.assert_array_equal(read_quietly(tmp_path / "set.h5"), X)
    (tmp_path / "log.h5").unlink()
    with pytest.raises(ValueError, match=r"log\.h5, which is absent"):
        sh.read(tmp_path / "set.h5")


@pytest.mark.slow
def test_in_an_object_store(tmp_path, s3):
    zarr.open_group(tmp_path / "set.zarr").create_array("X", data=X, chunks=(2, 2), shards=(4, 4))
    (tmp_path / "set.zarr/X/c/1/0").unlink()
    write_source(tmp_path / "top.h5", X[:5])
    write_virtual(tmp_path / "set.h5", tmp_path / "top.h5", tmp_path / "top.h5")
    with pytest.raises(ValueError, match="such as c/1/0, for rows 4 to 5"):
        sh.read(s3.upload(tmp_path / "set.zarr", "set.zarr"), storage_options=s3.options)
    with pytest.raises(ValueError, match=r"top\.h5\. Copy the files to one local folder"):
        sh.read(s3.upload(tmp_path / "set.h5", "set.h5"), storage_options=s3.options)


def test_a_virtual_dataset_that_is_its_own_source(tmp_path):
    with pytest.raises(ValueError, match="from itself"):
        sh.read(write_virtual(tmp_path / "set.h5", ".", "."))


def test_external_storage(tmp_path):
    raw = tmp_path / "rows.bin"
    raw.write_bytes(X.tobytes())
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.create_dataset("X", X.shape, "f8", external=str(raw))
    np.testing.assert_array_equal(read_quietly(tmp_path / "set.h5"), X)
    raw.write_bytes(X[:9].tobytes())
    with pytest.raises(ValueError, match=r"rows\.bin, which is absent or cut short"):
        sh.read(tmp_path / "set.h5")
