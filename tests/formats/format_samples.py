"""A small table of films, and writers of each format, which the tests of the readers share."""

import h5py
import numpy as np
import zarr

import streamhash as sh

CLEAN = "film,length,year,stars_1,stars_2\n9007199254740993,1.5,1999,3,1\n7,-20,2004,0,2\n12,3e2,1970,5,5\n"


FEATURES, LABELS, IDS = [[1.5, 1999], [-20, 2004], [300, 1970]], [[3, 1], [0, 2], [5, 5]], [2**53 + 1, 7, 12]


NAMES = {"labels": "stars_*", "ids": "film"}


def read(tmp_path, content, name="table.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return sh.read(tmp_path / name, **options)


def assert_films(data):
    assert [np.asarray(array).tolist() for array in (data.features, data.labels, data.ids)] == [FEATURES, LABELS, IDS]
    assert [name.lower() for name in data.feature_names + data.label_names] == ["length", "year", "stars_1", "stars_2"]


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array


def write_zarr(path, version=3, **arrays):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    for name, array in arrays.items():
        group.create_array(name, data=array, chunks=(64, *array.shape[1:]))


def write_folder(path, **arrays):
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / name, array)


def write_modern_mat(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:

        def put(name, value):
            cell = isinstance(value, list)
            data = (
                np.array([[put(f"#refs#/{at}", item).ref for at, item in enumerate(value)]], h5py.ref_dtype)
                if cell
                else value.T
            )
            file.create_dataset(name, data=data).attrs["MATLAB_class"] = np.bytes_("cell" if cell else "double")
            return file[name]

        for name, value in arrays.items():
            put(name, value)


def values(array):
    return np.asarray(array).tolist()
