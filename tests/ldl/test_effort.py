"""recall="auto": a large model searches no harder than is worthwhile. A cluster shares the trials of a fit."""

import pickle

import dask.array as da
import numpy as np
import pytest
from distributed import get_task_stream
from oracles import make_data, what_was_learned

import streamhash as sh
from streamhash.learning.network import shuffle
from streamhash.model import blend
from streamhash.model.heads import distances_by_margins
from streamhash.runtime.executors import Executor

kl = sh.metrics.kl_divergence


@pytest.fixture
def counts_as_large(monkeypatch, small_cells):
    monkeypatch.setattr(blend, "_ALWAYS_CHOSEN_ROWS", 1000)


def chosen_recall(model):
    return model._model.manifest.blend.recall


def having(model, **params):
    return pickle.loads(pickle.dumps(model)).set_params(**params)


def linear(n, seed):
    """A linear network learns all that there is to know."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 40))
    return X, (X[:, :3] + random.gumbel(size=(n, 3))).argmax(axis=1)


def clusters(n, seed):
    """Only neighbours know the labels of these many clusters."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    centres, labels, own = fixed.normal(size=(100, 8)), fixed.dirichlet(np.ones(4), 100), random.integers(100, size=n)
    return centres[own] + 0.2 * random.normal(size=(n, 8)), labels[own] + 0.1 * random.random((n, 4))


def test_neighbours_that_add_nothing_are_not_searched_for_but_a_correction_counts(counts_as_large, tmp_path):
    model = sh.NeuralHashClassifier(hidden=[], epochs=10).fit(*linear(4000, 1), store=tmp_path / "model")
    queries, classes = linear(2000, 2)
    assert chosen_recall(model) == 0
    answers = model.predict_proba(queries)
    np.testing.assert_array_equal(answers, having(model, n_neighbors=0).predict_proba(queries))
    exact = having(model, recall=1.0)
    assert not np.array_equal(answers, exact.predict_proba(queries))
    np.testing.assert_array_equal(model.kneighbors(queries[:20]), exact.kneighbors(queries[:20]))
    assert model.predict_set(queries, 0.9)[np.arange(2000), classes].mean() > 0.88

    other = (model.predict(queries[:1]) + 1) % 3
    model.add(queries[:1], other)
    model = sh.load(tmp_path / "model")
    assert (chosen_recall(model), model.predict(queries[:1])) == (0, other)
    entries = model.explain(queries[:2], 3)
    assert entries.source.value_counts().to_dict() == {"neighbor": 6, "network": 2, "correction": 1}
    parts = entries.iloc[:, 5:].mul(entries.weight, axis=0).groupby(entries.row).sum()
    np.testing.assert_allclose(parts, model.predict_proba(queries[:2]), atol=1e-6)


def test_a_new_class_brings_the_search_back(counts_as_large):
    model = sh.NeuralHashClassifier(hidden=[], epochs=10).fit(*linear(4000, 1))
    far = linear(60, 3)[0] / 4 + 3
    model.add(far[:30], [7] * 30)
    assert chosen_recall(model) >= 0.95
    assert (model.predict(far[30:]) == 7).all()


@pytest.mark.filterwarnings("ignore:The model did clearly worse")
def test_a_few_rows_of_a_new_kind_bring_the_search_back(counts_as_large, monkeypatch):
    monkeypatch.setattr(blend, "_MIN_NEW_SHARE", 0.5)
    model = sh.NeuralHashClassifier(hidden=[], epochs=10).fit(*linear(4000, 1))
    far = linear(200, 3)[0] / 4 + 3 * np.eye(40)[0] + 3 * (np.arange(40) > 20)
    assert (model.predict(far) == 0).all()
    model.add(far[:100], [1] * 100)
    assert (model.predict(far[100:]) == 1).mean() > 0.9


def test_neighbours_that_help_are_found_with_little_loss(counts_as_large):
    model = sh.NeuralHashLDL(hidden=[], epochs=3).fit(*clusters(6000, 1))
    queries, labels = clusters(3000, 2)
    assert 0 < chosen_recall(model) < 1
    answers = model.predict(queries)
    assert kl(labels, answers) < 1.02 * kl(labels, having(model, recall=1.0).predict(queries))
    assert kl(labels, answers) < 0.5 * kl(labels, having(model, n_neighbors=0).predict(queries))


def test_a_small_model_searches_exactly():
    assert chosen_recall(sh.NeuralHashClassifier(hidden=[], epochs=10).fit(*linear(1500, 1))) == 1


def test_only_a_network_chooses_its_recall():
    with pytest.raises(TypeError, match="recall must be a number"):
        sh.BCLDL(recall="auto").fit(*make_data(100))


@pytest.mark.parametrize("n_workers", [4, 16])
def test_settings_that_are_tried_ahead_do_not_change_the_model(monkeypatch, n_workers):
    X, y = make_data(300)
    expected, sizes, spread = sh.NeuralHashLDL(hidden=8).fit(X, y), [], Executor.spread
    monkeypatch.setattr(Executor, "n_places", lambda self, size: n_workers)
    monkeypatch.setattr(Executor, "spread", lambda *args: sizes.append(len(args[2])) or spread(*args))
    model = sh.NeuralHashLDL(hidden=8).fit(X, y)
    assert max(sizes) >= 4
    assert what_was_learned(model) == what_was_learned(expected)
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))


def test_pages_travel_without_their_scratch_file():
    page = shuffle.Page(*np.arange(70.0).reshape(7, 10))
    sent = pickle.dumps(shuffle.Shelf(blocks=[page, page]))
    arrived = pickle.loads(sent)
    assert arrived.n_rows == 20
    np.testing.assert_array_equal(arrived[1], page)


@pytest.mark.slow
def test_workers_share_the_trials_and_give_the_model_that_threads_give(request, tmp_path):
    X, y = make_data(1500)
    np.save(tmp_path / "features.npy", X)
    expected = sh.NeuralHashLDL(hidden=16, epochs=4).fit(X, y)
    with get_task_stream(request.getfixturevalue("client")) as tasks:
        on_disk = np.load(tmp_path / "features.npy", mmap_mode="r")
        model = sh.NeuralHashLDL(hidden=16, epochs=4).fit(on_disk, y, store=tmp_path / "model")
    leader, trying = (
        {one["worker"] for one in tasks.data if str(one["key"]).startswith(name)} for name in ("lead", "spread")
    )
    assert len(leader) == 1
    assert trying - leader
    assert what_was_learned(model) == what_was_learned(expected)
    np.testing.assert_allclose(model.predict(X[:50]), expected.predict(X[:50]), atol=1e-12)


def test_distances_by_margins_are_sums_over_the_bits_that_differ():
    X, y = make_data(300)
    network = sh.NeuralHashLDL(n_bits=100, hidden=[], epochs=1).fit(X, y)._model.network
    projections = network._projections(*network.predictor.predict(X[:20])) - network._thresholds
    sizes = np.abs(projections[:, 25:])
    costs = np.hstack([np.ones((20, 25)), np.clip(sizes / sizes.mean(axis=1, keepdims=True), 0.25, 3.75)])
    rows, others = network.encode_with_margins(X[:20]), network.encode(X[100:]).reshape(20, 10, 2)
    bits = np.unpackbits((others ^ rows.codes[:, None]).view(np.uint8), axis=2, bitorder="little")[:, :, :100]
    expected = np.einsum("qkb,qb->qk", bits, np.rint(4 * costs) / 4)
    np.testing.assert_allclose(distances_by_margins(rows.codes, rows.margins, others), expected, atol=0.26)
    np.testing.assert_array_equal(rows.codes, network.encode(X[:20]))


def test_margins_make_up_for_a_quick_search(counts_as_large, tmp_path):
    def wavy(n, seed):
        X = np.random.default_rng(seed).normal(size=(n, 6))
        return X, np.exp(2 * np.sin(2 * X[:, :4]))

    model = sh.NeuralHashLDL(n_bits=64, hidden=[], epochs=2).fit(*wavy(6000, 1), store=tmp_path / "model")
    queries, labels = wavy(2000, 2)
    assert model._model.manifest.blend.by_margins
    assert kl(labels, model.predict(queries)) < kl(labels, having(model, recall=chosen_recall(model)).predict(queries))

    model.add(*wavy(500, 3))
    model.add(queries[:1], [[1, 0, 0, 0]])
    model = sh.load(tmp_path / "model")
    assert model._model.manifest.blend.by_margins
    answers = model.predict(queries[:50])
    assert answers[0, 0] > 0.95
    np.testing.assert_allclose(model.predict(queries[7:8]), answers[7:8])
    np.testing.assert_allclose(model.predict(da.from_array(queries[:50], 20)).compute(), answers)
    assert model.predict(queries[:0]).shape == (0, 4)
    entries = model.explain(queries[:50], 3)
    parts = entries.iloc[:, 5:].mul(entries.weight, axis=0).groupby(entries.row).sum()
    np.testing.assert_allclose(parts, answers, atol=1e-6)
