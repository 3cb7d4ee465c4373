import h5py
import numpy as np
import pytest
import zarr

import streamhash as sh


def write_hdf5(path, name, stored, attributes):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=stored).attrs.update(attributes)


def write_zarr(path, name, stored, attributes):
    zarr.open_group(path).create_array(name, data=stored, attributes=attributes)


@pytest.fixture(params=[("set.h5", write_hdf5), ("set.zarr", write_zarr)], ids=["HDF5", "Zarr"])
def read(request, tmp_path):
    """A function that saves arrays, each with its attributes, and reads them."""
    name, write = request.param

    def save_and_read(**arrays):
        for key, (stored, attributes) in arrays.items():
            write(tmp_path / name, key, np.asarray(stored), attributes)
        return sh.read(tmp_path / name)

    return save_and_read


@pytest.mark.parametrize(
    ("stored", "attributes", "meant"),
    [
        (np.int16([4, -1, 10]), {"scale_factor": 0.5, "add_offset": 100, "_FillValue": -1}, [102, np.nan, 105]),
        (np.int32([4, -1, -2]), {"missing_value": [-1, -2]}, [4, np.nan, np.nan]),
        (np.float32([4, 1e20, 0]), {"_FillValue": 1e20}, [4, np.nan, 0]),
        (np.int8([4, -2, -1]), {"_Unsigned": "true", "_FillValue": -1}, [4, 254, np.nan]),
        (np.uint8([4, 255, 0]), {"_FillValue": -1, "missing_value": "NA"}, [4, 255, 0]),
    ],
)
def test_attributes_say_what_numbers_mean(read, stored, attributes, meant):
    data = read(X=(stored[None], attributes), y=(stored[:, None], attributes))
    np.testing.assert_array_equal(data.features, [meant])
    np.testing.assert_array_equal(data.labels, [meant])


def test_a_missing_value_stops_a_fit(read):
    data = read(X=([[1, 2], [-1, 4]], {"_FillValue": -1}), y=(np.eye(2), {}))
    with pytest.raises(ValueError, match="row 1 has NaN"):
        sh.BCTable().fit(data.features, data.labels)


def test_ids_stay_exact(read):
    ids = read(X=(np.eye(2), {}), ids=([2**60 + 1, -1], {"_FillValue": -9})).ids
    assert np.asarray(ids).tolist() == [2**60 + 1, -1]


def test_a_missing_id_is_refused(read):
    with pytest.raises(ValueError, match=r"Row 1 of ids in .* is nan"):
        read(X=(np.eye(2), {}), ids=([5, -9], {"_FillValue": -9})).ids.compute()


@pytest.mark.parametrize("scale", ["half", [1, 2]])
def test_a_scale_that_is_not_one_number_is_refused(read, scale):
    with pytest.raises(ValueError, match=r"scale_factor of X in .*set\."):
        read(X=(np.eye(2), {"scale_factor": scale}))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"_FillValue": -999.0},
        {"dtype": "float32", "_FillValue": 9.96921e36},
        {"dtype": "int16", "scale_factor": 0.25, "add_offset": 3.0, "_FillValue": -32768},
        {"dtype": "uint8", "scale_factor": 0.25, "add_offset": -5.0, "_FillValue": 0},
    ],
)
def test_what_xarray_writes_is_read_as_xarray_reads_it(tmp_path, version, encoding):
    xarray = pytest.importorskip("xarray")
    rows = np.array([[1.5, 0], [np.nan, -2.25]])
    frame = xarray.Dataset({"features": (("row", "column"), rows)})
    frame.to_zarr(tmp_path / "set.zarr", zarr_format=version, encoding={"features": encoding}, consolidated=False)
    np.testing.assert_array_equal(sh.read(tmp_path / "set.zarr").features, rows)


def test_the_default_fill_value_of_zarr_2_is_not_missing(tmp_path):
    zarr.create_array(tmp_path / "X.zarr", data=np.eye(2), zarr_format=2, attributes={"_ARRAY_DIMENSIONS": ["a", "b"]})
    np.testing.assert_array_equal(sh.read(tmp_path / "X.zarr").features, np.eye(2))


def test_a_missing_class_is_no_class(tmp_path):
    write_hdf5(tmp_path / "set.h5", "X", np.eye(3), {})
    write_hdf5(tmp_path / "set.h5", "kind", np.int16([7, -1, 12]), {"_FillValue": -1})
    with pytest.warns(sh.StreamhashWarning, match="1 bad row"):
        data = sh.read(tmp_path / "set.h5", classes="kind", skip_bad_rows=True)
    assert (data.label_names, data.labels.compute().tolist()) == (["7", "12"], [[1, 0], [0, 1]])
