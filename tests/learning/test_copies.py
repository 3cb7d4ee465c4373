import numpy as np
import pytest
from oracles import make_bags, make_data
from scipy import sparse

import streamhash as sh
from streamhash.arrays.readers import ArrayReader
from streamhash.learning.copies import count_distinct, find_originals
from streamhash.learning.regression import Ridge, moments

pytestmark = pytest.mark.filterwarnings("ignore:The fit seems to have learned nothing")


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_a_copy_has_the_same_features_and_labels(container):
    X, y = make_data(100)
    X[[40, 70]], y[40] = X[3], y[3]
    y[90] = y[5]
    expected = np.where(np.arange(100) == 40, 3, np.arange(100))
    np.testing.assert_array_equal(find_originals(ArrayReader(container(X)), ArrayReader(y)), expected)


def test_the_distinct_rows_of_all_are_estimated_from_a_sample():
    rows = np.random.default_rng(0).choice(40_000, 10_000, replace=False) // 4
    _, firsts, which = np.unique(rows, return_index=True, return_inverse=True)
    assert count_distinct(firsts[which], 40_000) == pytest.approx(10_000, rel=0.05)


def test_cross_validation_leaves_out_a_row_with_its_copies():
    X, y = make_data(80, 40)
    once, often = Ridge(moments(X, y), 4), Ridge(moments(X.repeat(4, 0), y.repeat(4, 0)), 4, n_distinct=80)
    np.testing.assert_allclose(often.weights(often.strength), once.weights(once.strength), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"kernel": "rbf", "n_landmarks": 300}], ids=str)
def test_copies_of_noise_are_not_taken_for_a_pattern(settings):
    random = np.random.default_rng(1)
    X, y = random.normal(size=(1400, 7)), random.dirichlet(np.ones(5), 1400)
    repeated = random.permutation(np.arange(400).repeat(4))
    predicted = sh.RidgeHashLDL(**settings).fit(X[repeated], y[repeated]).predict(X[400:])
    mean = np.broadcast_to(y[:400].mean(axis=0), predicted.shape)
    assert sh.metrics.kl_divergence(y[400:], predicted) < 1.03 * sh.metrics.kl_divergence(y[400:], mean)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("coding", "n_categories", "noisy"),
    [("one-hot", 150, False), ("one-hot", 10, True), ("embedded", 10, False), ("embedded", 60, True)],
)
def test_categories_are_not_copies(coding, n_categories, noisy):
    random = np.random.default_rng(2)
    features = np.eye(n_categories) if coding == "one-hot" else random.normal(size=(n_categories, 70))
    shares, categories = random.dirichlet([0.3] * 4, n_categories), random.integers(n_categories, size=1200)
    y = random.multinomial(1, shares[categories]) if noisy else shares[categories]
    predicted = sh.RidgeHashLDL().fit(features[categories], y).predict(features)
    assert np.abs(predicted - shares).mean() < 0.4 * np.abs(shares.mean(axis=0) - shares).mean()


@pytest.mark.slow
def test_copies_of_bags_do_not_weaken_the_ridge():
    (bags, _), (queries, _) = make_bags(100), make_bags(100, seed=1)
    noise = np.random.default_rng(0).random((100, 3)) < 0.5
    model = sh.MIMLH(n_hashes=32, n_medoids=100)
    once, often = (model.fit(bags * n, np.tile(noise, (n, 1))).decision_function(queries).std() for n in (1, 3))
    assert often < 1.3 * once
