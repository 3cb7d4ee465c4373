import dask
import numpy as np
import pytest
import scipy.io
from hypothesis import assume, given
from hypothesis import strategies as st
from oracles import assert_same, hamming, make_data, mean_of_nearest, nearest, pack, textbook_bcldl
from sklearn.model_selection import KFold

import streamhash as sh

MEASURES = ["chebyshev", "clark", "canberra", "kl_divergence", "cosine", "intersection"]


@pytest.mark.filterwarnings("ignore:The fit seems to have learned nothing")
@pytest.mark.slow
@given(
    n=st.integers(30, 200),
    m=st.integers(2, 40),
    c=st.integers(2, 7),
    n_bits=st.integers(1, 70),
    seed=st.integers(0, 99),
)
def test_distances_equal_the_textbook_version(n, m, c, n_bits, seed):
    X, y = make_data(n, m, c, seed)
    expected = textbook_bcldl(X, y, n_bits)
    assume(expected.size)
    codes = sh.BCLDL(n_bits=n_bits).fit(X, y).transform(X)
    bits = np.unpackbits(codes.view(np.uint8), axis=1, bitorder="little")
    assert not bits[:, n_bits:].any()
    found = pack(bits[:, : expected.shape[1]])
    np.testing.assert_array_equal(hamming(found, found), hamming(pack(expected), pack(expected)))


@pytest.mark.parametrize("n", [5, 300, 20_000])
@pytest.mark.parametrize(("n_bits", "k"), [(3, 20), (16, 1), (70, 30)])
def test_predictions_share_ties(n, n_bits, k):
    X, y = make_data(n + 40)
    model = sh.BCLDL(n_bits=n_bits, n_neighbors=k).fit(X[:n], y[:n])
    codes, queries = model.transform(X[:n]), model.transform(X[n:])
    np.testing.assert_allclose(model.predict(X[n:]), mean_of_nearest(queries, codes, y[:n], k), atol=1e-12)
    assert_same(model.kneighbors(X[n:]), nearest(queries, codes, k))
    np.testing.assert_array_equal(model.get(np.arange(n))[0], codes)


@pytest.mark.parametrize(("n", "n_bits"), [(50, 8), (6000, 1), (6000, 16)])
def test_the_table_is_bcldl_with_one_neighbour(n, n_bits):
    X, y = make_data(n)
    queries = np.random.default_rng(1).normal(size=(300, X.shape[1])) * 2
    table = sh.BCTable(n_bits=n_bits).fit(X, y)
    expected = mean_of_nearest(table.transform(queries), table.transform(X), y, 1)
    np.testing.assert_allclose(table.predict(queries), expected, atol=1e-12)
    assert table.kneighbors(queries)[1].shape == (300, 1)


def test_row_order_threads_and_budget_change_nothing():
    X, y = make_data(30_000)
    expected = sh.BCLDL(n_bits=16).fit(X, y).predict(X[:50])
    order = np.random.default_rng(0).permutation(len(X))
    for settings in ({"num_workers": 1}, {"num_workers": 5, "streamhash.memory": "4MB"}):
        with dask.config.set(settings):
            np.testing.assert_allclose(
                sh.BCLDL(n_bits=16).fit(X[order], y[order]).predict(X[:50]), expected, atol=1e-12
            )


def test_float32_gives_the_same_bits_every_time():
    X, y = make_data(40_000, 40)
    X = X.astype(np.float32)
    assert_same(*([sh.BCLDL(n_bits=16).fit(X, y).transform(X)] for _ in range(2)))


def test_a_sample_is_uniform_and_every_row_is_indexed():
    X, y = make_data(4000)
    order = np.argsort(y[:, 0])
    model = sh.BCLDL(max_samples=400).fit(X[order], y[order])
    assert len(model.index_) == 4000
    assert model.score(X, y) > sh.BCLDL().fit(X, y).score(X, y) - 0.01
    assert (model.transform(X) != sh.BCLDL(max_samples=400, random_state=1).fit(X[order], y[order]).transform(X)).any()
    with dask.config.set({"streamhash.memory": "2MB"}):
        assert_same([model.transform(X)], [sh.BCLDL(max_samples=400).fit(X[order], y[order]).transform(X)])


def test_a_sample_beyond_the_budget_is_refused():
    with dask.config.set({"streamhash.memory": "1MB"}), pytest.raises(ValueError, match="Lower max_samples"):
        sh.BCLDL(max_samples=5000).fit(*make_data(6000))


@pytest.mark.filterwarnings("error::streamhash.StreamhashWarning")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "prototype"),
    [
        ("SBU_3DFE", sh.BCLDL(n_bits=32), [0.1028, 0.3237, 0.6693, 0.0543, 0.9451, 0.8781]),
        ("SBU_3DFE", sh.BCTable(), [0.1169, 0.3645, 0.7633, 0.0664, 0.9340, 0.8613]),
        ("Movie", sh.BCTable(), [0.1173, 0.5301, 1.0133, 0.1029, 0.9321, 0.8323]),
    ],
)
def test_accuracy_on_the_papers_data(shared, name, model, prototype):
    data = scipy.io.loadmat(shared / "ldl" / f"{name}.mat")
    X, y, scores = np.ascontiguousarray(data["features"]), data["labels"], []
    for train, test in KFold(10, shuffle=True, random_state=0).split(X):
        predicted = model.fit(X[train], y[train]).predict(X[test])
        scores.append([getattr(sh.metrics, measure)(y[test], predicted) for measure in MEASURES])
    np.testing.assert_allclose(np.mean(scores, axis=0), prototype, rtol=0.02)
