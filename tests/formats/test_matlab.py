import struct

import numpy as np
import pytest
import scipy.io
from format_samples import values, write_modern_mat
from oracles import make_data
from scipy import sparse

import streamhash as sh


def test_real_matlab_73_files(shared):
    path = shared / "formats" / "mat73_testfile1.mat"
    assert np.asarray(sh.read(path, features="data.arr_two_three").features).tolist() == [[1, 2], [3, 4], [5, 6]]
    matrix = sh.read(path, features="data.sparse_").features.compute()
    assert (matrix.shape, matrix.nnz) == ((10, 8), 2)
    assert sh.read(path, features="data.struct_.test").features.shape == (1, 4)
    assert sh.read(path.with_stem("mat73_testfile13")).features.compute().toarray().tolist() == [[0] * 3] * 2
    np.testing.assert_allclose(
        sh.read(path.with_stem("scipy_testhdf5_7.4_GLNX86")).features, [np.arange(9) * np.pi / 4]
    )


@pytest.mark.parametrize("write", [scipy.io.savemat, lambda path, arrays: write_modern_mat(path, **arrays)])
def test_axes_named_x_and_y_are_passed_over(tmp_path, write):
    X, y = make_data(20)
    write(tmp_path / "set.mat", {"features": X, "labels": y, "x": np.ones((1, 5)), "y": np.ones((1, 20))})
    data = sh.read(tmp_path / "set.mat")
    assert (values(data.features), values(data.labels)) == (X.tolist(), y.tolist())


def test_a_sparse_index_out_of_range(tmp_path):
    scipy.io.savemat(tmp_path / "set.mat", {"X": sparse.csc_array(([1.0], ([0x1234], [0])), (0x2000, 1))})
    content = (tmp_path / "set.mat").read_bytes()
    (tmp_path / "set.mat").write_bytes(content.replace(struct.pack("i", 0x1234), struct.pack("i", 2**30)))
    with pytest.raises(ValueError, match=r"set\.mat is not a whole MATLAB file"):
        sh.read(tmp_path / "set.mat")
