"""A change that makes a model clearly worse on its other rows is refused, and others go in."""

import numpy as np
import pytest
from changing import LABELS, Shop, make_rows

import streamhash as sh

pytestmark = pytest.mark.filterwarnings("ignore:.*(learned nothing|clearly worse|no better)")
NETWORK = sh.NeuralHashLDL(hidden=16, epochs=20)


def day(number, n_rows):
    random = np.random.default_rng(number)
    X = random.normal(size=(n_rows, 4))
    shares = np.exp(1.5 * X[:, :3])
    return X, random.multinomial(60, shares / shares.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("estimator", [sh.RidgeHashLDL(), sh.BCLDL(n_bits=16), sh.BCTable(), NETWORK], ids=repr)
def test_the_verdict_is_that_of_new_rows(tmp_path, estimator):
    """The oracle forces each delivery into a copy, and measures that on rows which the model has never had."""
    model, test, (X, y) = estimator.fit(*day(0, 600), store=tmp_path / "model"), day(1, 2000), day(2, 600)
    before = sh.metrics.kl_divergence(test[1], model.predict(test[0]))
    deliveries = {
        "usual": (X, y),
        "few wrong": (X[:3], y[:3, ::-1]),
        "reversed": (X, y[:, ::-1]),
        "shifted": (X, np.roll(y, 1, 0)),
    }
    for name, delivery in deliveries.items():
        forced = sh.load(tmp_path / "model").save(tmp_path / name)
        forced.add(*delivery, force=True)
        ratio = sh.metrics.kl_divergence(test[1], forced.predict(test[0])) / before
        if ratio < 1.1:
            assert sh.load(tmp_path / "model").save(tmp_path / name, overwrite=True).add(*delivery) == len(delivery[0])
        elif ratio > 1.5:
            with pytest.raises(sh.RejectedChangeError, match=r"clearly worse.*force=True"):
                model.add(*delivery)
        assert ratio < 1.1 if name == "usual" else ratio > 1.5 or name != "reversed"
    assert sh.load(tmp_path / "model").commit_ == 1
    assert len(list(tmp_path.glob("model/segments/*-*"))) == 1


@pytest.mark.parametrize("estimator", [sh.RidgeHashLDL(), NETWORK], ids=repr)
def test_wrong_labels_reach_a_follower_by_no_way(tmp_path, estimator):
    shop, rows = Shop(tmp_path), make_rows(range(500))
    shop.ingest(rows)
    model = shop.fit(estimator)
    for wrong in (
        rows[:400].assign(**dict(zip(LABELS, rows[LABELS[::-1]][:400].to_numpy().T, strict=True))),
        rows.assign(**dict(zip(LABELS, np.roll(rows[LABELS], 1, 0).T, strict=True))),
    ):
        shop.correct(wrong)
        for follow in [model.sync, model.refit] if len(wrong) == 400 else [model.refit]:
            with pytest.raises(sh.RejectedChangeError, match="roll it back" if follow == model.sync else None):
                follow(shop.data)
    assert sh.load(shop.model).commit_ == 1
    sh.read(shop.data).rollback(1)
    shop.ingest(make_rows(range(500, 700)))
    assert len(model.refit(shop.data).index_) == 700


@pytest.mark.parametrize("compacted", [False, True])
def test_deleting_an_addition_brings_a_networks_answers_back(monkeypatch, compacted):
    monkeypatch.setattr("streamhash.encoders.neural._MAX_HELD_OUT", 200)  # so that additions thin the sample
    model, (queries, _), (X, y) = NETWORK.fit(*day(0, 600)), day(1, 100), day(2, 300)
    model.add(*day(3, 100))
    before = model.predict(queries)
    model.add(X, y[:, ::-1], force=True)
    assert abs(model.predict(queries) - before).max() > 0.05
    for ids in (range(700, 900), range(900, 1000)):
        model.delete(ids)
        if compacted:
            model.compact()
    np.testing.assert_allclose(model.predict(queries), before, atol=1e-9)
