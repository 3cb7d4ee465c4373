import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import make_data
from scipy import stats
from scipy.spatial import distance
from sklearn import metrics
from sklearn.metrics import accuracy_score, average_precision_score, roc_auc_score

import streamhash as sh
from streamhash.metrics import means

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


@given(st.integers(0, 999), st.integers(2, 9), st.sampled_from([2, 1000]))
def test_ranking_measures_equal_scikit_learns(seed, n_labels, levels):
    random = np.random.default_rng(seed)
    true, scores = random.random((30, n_labels)) < 0.4, random.integers(levels, size=(30, n_labels))
    true[:, 0], true[:, 1] = np.arange(30) % 2, 1 - np.arange(30) % 2
    signed = da.from_array(np.where(true, 1, -1), 7)
    assert sh.metrics.coverage(signed, scores) == pytest.approx(metrics.coverage_error(true, scores) - 1)
    assert sh.metrics.ranking_loss(true, scores) == pytest.approx(metrics.label_ranking_loss(true, scores))
    assert sh.metrics.average_precision(true, scores) == pytest.approx(
        metrics.label_ranking_average_precision_score(true, scores)
    )
    assert sh.metrics.hamming_loss(signed, scores % 2) == pytest.approx(metrics.hamming_loss(true, scores % 2))


def test_rows_that_cannot_be_ranked_are_left_out():
    true, scores = [[0, 1, 0], [0, 0, 0], [1, 1, 1]], [[5, 5, 1], [1, 2, 3], [1, 2, 3]]
    found = [
        getattr(sh.metrics, name)(true, scores)
        for name in ("one_error", "coverage", "ranking_loss", "average_precision")
    ]
    assert found == [0.5, 1.5, 0.5, 0.75]
    with pytest.raises(ValueError, match="a true label"):
        sh.metrics.coverage([[0, 0]], [[1, 2]])


def test_one_label_ranks_the_rows():
    random = np.random.default_rng(0)
    true = random.integers(2, size=(500, 1))
    scores = np.round(true + random.normal(size=true.shape), 1)
    lazy = da.from_array(scores, 70)
    assert sh.metrics.roc_auc(true, lazy) == pytest.approx(roc_auc_score(true, scores))
    assert sh.metrics.average_precision(true, lazy) == pytest.approx(average_precision_score(true, scores))
    assert sh.metrics.ranking_loss(true, lazy) == pytest.approx(
        (scores[true == 1][:, None] <= scores[true == 0]).mean()
    )
    assert sh.metrics.accuracy(true, scores > 0.5) == pytest.approx(accuracy_score(true, scores > 0.5))
    for measure in (sh.metrics.one_error, sh.metrics.coverage):
        with pytest.warns(sh.StreamhashWarning, match="0 whatever the scores"):
            assert measure(true, scores) == 0
    with pytest.raises(ValueError, match="a true label and a false one"):
        sh.metrics.roc_auc(np.ones_like(true), scores)
    with pytest.raises(ValueError, match="takes one label"):
        sh.metrics.roc_auc(np.tile(true, 2), np.tile(scores, 2))


def test_labels_that_partly_agree_in_name_are_not_matched_by_position():
    true = pd.DataFrame([[1, 2, 3]], columns=list("abc"))
    assert sh.metrics.chebyshev(true, true[list("cab")]) == 0
    assert sh.metrics.chebyshev(true, true.add_prefix("predicted_")) == 0
    with pytest.raises(ValueError, match="'d'"):
        sh.metrics.chebyshev(true, true.set_axis(list("bad"), axis=1))


@pytest.mark.parametrize("name", ORACLES)
def test_a_value_for_each_row(name):
    true, predicted, measure = make_data(seed=0)[1], make_data(seed=1)[1], getattr(sh.metrics, name)
    expected = list(map(ORACLES[name], true, predicted))
    with dask.config.set(scheduler=lambda *args, **options: pytest.fail("computed")):
        lazy = [
            measure(da.from_array(true * 100, 7), da.from_array(predicted, (50, 3)), per_row=True),
            measure(pd.DataFrame(true), da.from_array(predicted, 50), per_row=True),
        ]
    assert all(isinstance(values, da.Array) and values.shape == (len(true),) for values in lazy)
    for values in (*dask.compute(*lazy), measure(true, predicted, per_row=True).tolist()):
        np.testing.assert_allclose(values, expected)


@pytest.mark.parametrize("convert", [np.array, lambda rows: da.from_array(np.array(rows), 2)])
def test_values_for_each_row_of_label_sets(convert):
    true, scores = convert([[1, 0, 0], [0, 0, 0], [0, 1, 1]]), [[3, 2, 1], [1, 2, 3], [3, 2, 1]]
    for name, expected in {
        "one_error": [0, np.nan, 1],
        "coverage": [0, np.nan, 2],
        "ranking_loss": [0, np.nan, 1],
    }.items():
        np.testing.assert_array_equal(getattr(sh.metrics, name)(true, scores, per_row=True), expected)
    np.testing.assert_array_equal(sh.metrics.accuracy(true, [[1, 0, 0]] * 3, per_row=True), [1, 0, 0])
    for name in ("roc_auc", "average_precision", "coverage"):
        with pytest.raises(ValueError, match="ranks the rows against each other"):
            getattr(sh.metrics, name)(true[:, :1], [[1], [2], [3]], per_row=True)
    with pytest.raises(ValueError, match="have 2 rows, but y_true have 3"):
        sh.metrics.coverage(true, scores[:2], per_row=True)
    with pytest.raises(ValueError, match="y_true row 1"):
        np.asarray(sh.metrics.kl_divergence(true, scores, per_row=True))


def test_the_ranking_loss_of_one_label_counts_a_weight_as_so_many_copies():
    random = np.random.default_rng(0)
    true, scores, weights = (
        random.integers(2, size=(40, 1)),
        random.integers(9, size=(40, 1)),
        random.integers(4, size=40),
    )
    copies = np.repeat(true, weights), np.repeat(scores, weights)
    wrong = copies[1][copies[0] == 0] >= copies[1][copies[0] == 1][:, None]
    assert means(["ranking_loss"], true, scores, weights=weights)[0] == pytest.approx(wrong.mean())


def test_only_the_measures_are_listed():
    assert dir(sh.metrics) == sorted(sh.metrics.__all__)
