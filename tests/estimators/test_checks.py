"""How a model did on new rows before they went in."""

import warnings

import numpy as np
import pytest
from changing import LABELS, Shop, make_rows

import streamhash as sh


def day(number, n_rows=150):
    """Star ratings, as shares of 30 votes."""
    random = np.random.default_rng(number)
    X = random.normal(size=(n_rows, 6))
    shares = np.exp(-((np.arange(5) - 2 - np.tanh(X[:, :3].sum(axis=1, keepdims=True))) ** 2) / 2)
    return X, random.multinomial(30, shares / shares.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    "estimator", [sh.RidgeHashLDL(), sh.BCLDL(n_bits=16), sh.NeuralHashLDL(hidden=8, epochs=20)], ids=repr
)
def test_reversed_labels_are_warned_of_and_ordinary_days_are_not(estimator):
    model = estimator.fit(*day(0, 1000))
    with warnings.catch_warnings(action="error"):
        for number in range(1, 31):
            assert model.add(*day(number)) == 150
    X, y = day(31)
    expected = sh.metrics.kl_divergence(y[:, ::-1], model.predict(X))
    with pytest.warns(sh.StreamhashWarning, match="clearly worse on the new rows"):
        assert model.add(X, y[:, ::-1], force=True) == 150
    checks = model.checks_
    assert checks["fell"].tolist() == [False] * 30 + [True]
    assert checks["commit"].tolist() == [*range(2, 33)]
    assert checks["loss"].iloc[-1] == pytest.approx(expected, rel=1e-3)
    if not isinstance(model, sh.BCLDL):
        assert checks["held_out_loss"][0] == pytest.approx(checks["loss"][:10].mean(), rel=0.3)


def test_a_model_with_no_figure_notices_on_the_first_day():
    X, y = day(1)
    with pytest.warns(sh.StreamhashWarning, match="clearly worse"):
        sh.BCLDL(n_bits=16).fit(*day(0, 1000)).add(X, y[:, ::-1], force=True)


def test_label_sets_are_judged_by_cross_entropy():
    (X, y), (new, new_y) = day(0, 600), day(1)
    model = sh.NeuralHashClassifier(hidden=8, epochs=20).fit(X, y > 6)
    with pytest.warns(sh.StreamhashWarning, match="its cross-entropy was"):
        model.add(new, new_y <= 6, force=True)


def test_the_last_hundred_are_kept():
    model = sh.BCTable(n_bits=3).fit(*day(0))
    assert model.checks_.empty
    for number in range(103):
        model.add(*day(number, 1))
    assert model.checks_["commit"].tolist() == [*range(5, 105)]


def test_a_sync_judges_only_new_rows_and_a_refit_keeps_the_history(tmp_path):
    shop = Shop(tmp_path)
    shop.ingest(make_rows(range(300)))
    model, new = shop.fit(sh.RidgeHashLDL()), make_rows(range(300, 360))
    shop.correct(make_rows(range(50), 1))
    shop.ingest(new.assign(**dict(zip(LABELS, 1 / new[LABELS].to_numpy().T, strict=True))))
    with pytest.warns(sh.StreamhashWarning, match="on 60 of them"):
        model.sync(shop.data, force=True)
    (check,) = sh.StoreHandle(shop.model).info()["checks"]
    assert (check["rows"], check["fell"]) == (60, True)
    assert model.refit(shop.data, force=True).checks_["loss"].tolist() == [check["loss"]]


def test_a_one_hot_table_is_judged_as_its_classes_are():
    random = np.random.default_rng(0)
    classes = random.integers(40, size=1300)
    X = random.normal(size=(40, 8))[classes] + 0.8 * random.normal(size=(1300, 8))
    shuffled, losses = random.permutation(classes[1000:]), []
    for form in (np.arange(40), np.eye(40)):
        model = sh.NeuralHashClassifier(hidden=[], epochs=20).fit(X[:1000], form[classes[:1000]])
        with pytest.warns(sh.StreamhashWarning, match="clearly worse.*KL divergence"):
            model.add(X[1000:], form[shuffled], force=True)
        losses.append(model.checks_["loss"][0])
    assert losses[0] == pytest.approx(losses[1], rel=0.05)


def test_a_network_alone_is_not_held_to_the_figure_of_its_blend():
    model = sh.NeuralHashLDL(hidden=[], epochs=5, n_neighbors=0).fit(*day(0, 1000))
    model.add(*day(1))
    assert model.checks_["held_out_loss"].isna().all()


def test_a_large_model_judges_the_whole_sample_only_after_a_bad_first_look(monkeypatch):
    monkeypatch.setattr("streamhash.model.checks._COMPARISONS", 1)
    model = sh.RidgeHashLDL().fit(*day(0, 1000))
    with warnings.catch_warnings(action="error"):
        for number in range(1, 21):
            model.add(*day(number, 300))
    X, y = day(21, 300)
    with pytest.warns(sh.StreamhashWarning, match="on 256 of them"):
        model.add(X, y[:, ::-1], force=True)
    sampled = model.checks_["sampled"]
    assert set(sampled) == {10, 256}
    assert sampled.median() == 10
