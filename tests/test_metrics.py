import dask.array as da
import numpy as np
import pytest
from oracles import make_data
from scipy import stats
from scipy.spatial import distance

import streamhash as sh

ORACLES = {
    "chebyshev": distance.chebyshev,
    "clark": lambda d, p: distance.euclidean(d, p, 1 / (d + p) ** 2),
    "canberra": distance.canberra,
    "kl_divergence": stats.entropy,
    "cosine": lambda d, p: 1 - distance.cosine(d, p),
    "intersection": lambda d, p: 1 - distance.cityblock(d, p) / 2,
}


@pytest.mark.parametrize("name", ORACLES)
def test_measures_equal_scipys(name):
    true, predicted = make_data(seed=0)[1], make_data(seed=1)[1]
    expected = pytest.approx(np.mean(list(map(ORACLES[name], true, predicted))))
    assert getattr(sh.metrics, name)(true, predicted) == expected
    assert getattr(sh.metrics, name)(da.from_array(true * 100, 7), da.from_array(predicted, (50, 3))) == expected


def test_zeros_are_clipped():
    assert sh.metrics.kl_divergence([[1, 0, 0]], [[0, 1, 0]]) == pytest.approx(52 * np.log(2))
    assert sh.metrics.canberra([[1, 0, 0]], [[0, 1, 0]]) == pytest.approx(2)


def test_shapes_must_agree():
    with pytest.raises(ValueError, match="2 labels, but y_pred has 3"):
        sh.metrics.clark([[1, 1]], [[1, 1, 1]])
    with pytest.raises(ValueError, match="2 rows, but y_true have 1"):
        sh.metrics.clark([[1, 1]], [[1, 1], [1, 1]])
