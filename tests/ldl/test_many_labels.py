"""Many classes or tags stay sparse, and new ones come in at any time."""

import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import metrics as sklearn_metrics
from sklearn.preprocessing import MultiLabelBinarizer
from typer.testing import CliRunner

import streamhash as sh
from streamhash.cli.app import app
from streamhash.storage.store import store_of

pytestmark = pytest.mark.filterwarnings("ignore:The model did clearly worse", "ignore:The fit seems")


def classifier(**params):
    return sh.NeuralHashClassifier(**{"epochs": 6} | params)


def tagged(n_rows, labels, seed=0, n_tags=2):
    """Each tag has two columns of its own, and a row has noise in two others."""
    random = np.random.default_rng(seed)
    tags = random.choice(labels, (n_rows, n_tags))
    columns = np.hstack([2 * tags, 2 * tags + 1, random.integers(30_000, 30_500, (n_rows, 2))])
    starts = np.arange(n_rows + 1) * columns.shape[1]
    X = sparse.csr_array((np.ones(columns.size, np.float32), columns.ravel(), starts), (n_rows, 30_500))
    return X, [sorted({f"t{tag}" for tag in own}) for own in tags.tolist()]


def table_of(n_rows, labels, seed=0, first=0):
    tags = np.random.default_rng(seed).choice(labels, (n_rows, 2)).tolist()
    texts = [" ".join(f"w{tag * 7919}x{tag}" for tag in own) + f" n{seed}{row}" for row, own in enumerate(tags)]
    lists = [sorted({f"t{tag}" for tag in own}) for own in tags]
    return pd.DataFrame({"id": np.arange(first, first + n_rows), "body": texts, "topics": lists})


def tags_in(data):
    labels = sparse.csr_array(data.labels.compute())
    return [sorted(data.label_names[label] for label in labels[[row]].indices) for row in range(labels.shape[0])]


def share_found(model, X, true):
    return np.mean([best[0] in own for best, own in zip(model.predict_top(X, 1).labels, true, strict=True)])


@pytest.fixture(scope="module", params=[60, 700])
def fitted(request):
    return classifier(epochs=8).fit(*tagged(8 * request.param + 1000, request.param)), request.param


def test_the_best_labels_are_true_and_are_those_of_the_probabilities(fitted):
    model, n_labels = fitted
    X, true = tagged(200, n_labels, 1)
    (labels, scores), chances = model.predict_top(X, 3), model.predict_proba(X)
    order = np.argsort(-chances, axis=1, kind="stable")[:, :3]
    np.testing.assert_array_equal(labels, model.classes_[order])
    np.testing.assert_array_equal(scores, np.take_along_axis(chances, order, axis=1))
    np.testing.assert_array_equal(model.predict_top(X[7:8], 3).scores, scores[7:8])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), chances)
    assert share_found(model, X, true) > 0.95
    sets = MultiLabelBinarizer(classes=model.classes_).fit_transform(true)
    assert sklearn_metrics.f1_score(sets, model.predict(X), average="micro") > 0.85
    assert model.score(X, true) == sklearn_metrics.accuracy_score(sets, model.predict(X))
    assert 0.85 < (model.predict_set(X) >= sets).all(axis=1).mean() <= 1


def test_the_vote_is_that_of_the_formula(fitted):
    (model, n_labels), blend = fitted, store_of(fitted[0]).snapshot.manifest.blend
    X, _ = tagged(20, n_labels, 1)
    alone = model.set_params(n_neighbors=0).predict_proba(X)
    distances, ids = model.set_params(n_neighbors=64).kneighbors(X)
    votes = np.exp(np.where(distances, blend.log_weight - blend.decay * distances, blend.equal_log_weight))
    expected = (alone + np.einsum("qk,qkl->ql", votes, model.get(ids)[1])) / (1 + votes.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-12)
    parts = model.explain(X, 3)
    np.testing.assert_allclose(parts.groupby("row").weight.sum(), 1)
    assert next(iter(parts.labels[0])) == model.classes_[alone[0].argmax()]


def test_the_measures_agree_with_scikit_learns(fitted):
    model, n_labels = fitted
    X, true = tagged(100, n_labels, 2, n_tags=4)
    sets, chances = MultiLabelBinarizer(classes=model.classes_).fit_transform(true), model.predict_proba(X)
    found = sh.measure(model, X, true)
    assert found["ndcg_at_5"] == pytest.approx(sklearn_metrics.ndcg_score(sets, chances, k=5))
    hits = np.take_along_axis(sets, np.argsort(-chances, axis=1), axis=1)
    assert found["precision_at_3"] == pytest.approx(hits[:, :3].mean()) == sh.metrics.precision_at_k(sets, chances, 3)
    unknown = sh.measure(model, X, [[*own, "unknown"] for own in true])
    assert unknown["precision_at_3"] == pytest.approx(found["precision_at_3"])
    assert unknown["ndcg_at_5"] < found["ndcg_at_5"]


def test_labels_take_few_bytes_and_a_dense_result_over_the_budget_is_refused(fitted, tmp_path):
    (model, n_labels), copy = fitted, pickle.loads(pickle.dumps(fitted[0])).save(tmp_path)
    stored = sum(path.stat().st_size for path in tmp_path.glob("segments/*/labels*/c*"))
    assert 0 < stored <= 12 * model.get(range(len(copy.index_)))[1].sum()
    X, _ = tagged(20_000_000 // n_labels, n_labels)
    with dask.config.set({"streamhash.memory": "100MB"}), pytest.raises(ValueError, match="predict_top"):
        model.predict_proba(X)


@pytest.mark.slow
def test_very_many_labels_are_sparse_throughout():
    X, y = tagged(9000, 11_000, n_tags=4)
    labels = MultiLabelBinarizer(classes=[f"t{tag}" for tag in range(11_000)], sparse_output=True).fit_transform(y)
    model = classifier(epochs=3).fit(X[:8800], labels[:8800])
    sets, (best, _) = model.predict(X[8800:]), model.predict_top(X[8800:])
    assert (sparse.issparse(sets), sets.shape) == (True, (200, 11_000))
    assert sets[np.arange(200), best[:, 0]].all()
    lazy = model.predict(dask.array.from_array(X[8800:], (50, -1), asarray=False))
    assert (lazy.compute() != sets).nnz == 0
    found = sh.measure(model, X[8800:], labels[8800:])
    assert found["precision_at_1"] == labels[8800:][np.arange(200), best[:, 0]].mean() > 0.5
    results = sh.evaluate(classifier(epochs=2), X[:3000], labels[:3000], folds=2)
    assert results.precision_at_1.iloc[0] > 10 * results.precision_at_1["mean"]


def blobs(classes, n_each, seed):
    centres, y = np.random.default_rng(0).normal(size=(50, 16)), np.repeat(classes, n_each)
    return centres[y] + 0.6 * np.random.default_rng(seed).normal(size=(len(y), 16)), y


def test_a_new_class_is_found_at_once_and_the_old_ones_stay(tmp_path):
    model = classifier(hidden=32).fit(*blobs(range(20), 100, 1), store=tmp_path)
    old, new = blobs(range(20), 50, 2), blobs([33], 200, 2)
    before, commit = model.score(*old), model.commit_
    assert model.add(*blobs([33], 100, 1)) == 100
    for one in (model, sh.load(tmp_path)):
        assert one.classes_.tolist() == [*range(20), 33]
        assert (one.score(*new) >= 0.9, one.score(*old) >= before - 0.01) == (True, True)
        np.testing.assert_allclose(one.predict_proba(new[0]).sum(axis=1), 1)
        one.compact()
    parts = model.explain(new[0][:5])
    mixed = parts.iloc[:, 5:].mul(parts.weight, axis=0).groupby(parts.row).sum()
    np.testing.assert_allclose(mixed, model.predict_proba(new[0][:5]), atol=1e-9)
    with pytest.raises(sh.RejectedChangeError):
        model.add(blobs(range(20), 100, 3)[0], np.full(2000, 44))
    model.rollback(commit)
    assert (model.classes_.tolist(), model.score(*old)) == (list(range(20)), before)


def test_writers_that_lack_each_others_classes_lose_none(tmp_path):
    first = classifier(hidden=[]).fit(*blobs(range(3), 50, 1), store=tmp_path)
    second = sh.load(tmp_path)
    first.add(*blobs([7], 20, 1))
    second.add(*blobs([5, 7], 20, 2))
    model = sh.load(tmp_path)
    assert model.classes_[model.get(range(150, 210))[1].argmax(axis=1)].tolist() == [7] * 20 + [5] * 20 + [7] * 20


SAVED = {
    "lists.parquet": lambda table, path: table.to_parquet(path),
    "lists.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "printed.csv": lambda table, path: table.to_csv(path, index=False),
    "numpy.csv": lambda table, path: table.assign(topics=table.topics.map(np.array)).to_csv(path, index=False),
    **{
        f"{name}.csv": lambda table, path, mark=mark: table.assign(topics=table.topics.map(mark.join)).to_csv(
            path, index=False
        )
        for name, mark in {"semicolons": ";", "bars": " | ", "commas": ", "}.items()
    },
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("n_labels", [5, 50])
def test_tags_are_the_same_however_they_are_saved(tmp_path, name, n_labels):
    table = table_of(200, n_labels)
    table["topics"] = [
        [] if row == 3 else [tag.replace("t", "tag ") for tag in own] for row, own in enumerate(table.topics)
    ]
    SAVED[name](table, tmp_path / name)
    for data in (sh.read(tmp_path / name, tags="topics"), sh.ingest(tmp_path / name, tmp_path / "data", tags="topics")):
        assert (tags_in(data), data.column_options["tags"]) == (table.topics.tolist(), "topics")
        assert sparse.issparse(data.labels.compute()) == (n_labels > 32)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Paris, France;Rome", "Paris, France"], [["Paris, France", "Rome"], ["Paris, France"]]),
        ([["a;b", "c,d"], None], [["a;b", "c,d"], []]),
        (["Good;good; 1.0", "1;"], [["1", "Good"], ["1"]]),
        (
            ["[1, 2]", "[3 10]", "{4,b c}", """["it's", 'a\\tb']"""],
            [["1", "2"], ["10", "3"], ["4", "b c"], ["a\tb", "it's"]],
        ),
    ],
)
def test_what_divides_tags(cells, expected):
    assert tags_in(sh.read(pd.DataFrame({"x": 0.5, "tags": cells}), tags="tags")) == expected


def test_unclear_tags_are_refused():
    with pytest.raises(ValueError, match="both ';' and"):
        sh.read(pd.DataFrame({"x": 0.5, "tags": ["a;b", "c|d"]}), tags="tags")
    with pytest.raises(ValueError, match="tags='t'"):
        sh.read(pd.DataFrame({"x": [0.5], "t": [["a", "b"]]}), classes="t")
    with pytest.raises(ValueError, match="labels row 1 has a tag that is None"):
        classifier().fit([[0], [1]], [["a"], ["b", None]])


@pytest.mark.parametrize("n_labels", [6, 40])
def test_new_tags_come_through_files_and_data_sets(tmp_path, n_labels):
    days = [table_of(500, n_labels), table_of(60, [n_labels, 99], 1, 500), table_of(60, [98, 0], 2, 600)]
    for number, day in enumerate(days):
        day.to_parquet(tmp_path / f"{number}.parquet")
    data = sh.ingest(tmp_path / "0.parquet", tmp_path / "data", tags="topics")
    synced, given = (
        sh.fit_files(classifier(hidden=[]), rows, **options)
        for rows, options in ((tmp_path / "data", {}), (tmp_path / "0.parquet", {"tags": "topics"}))
    )
    data = sh.ingest(tmp_path / "*.parquet", tmp_path / "data")
    assert tags_in(data) == pd.concat(days).topics.tolist()
    assert (synced.sync(data).added, given.add_files(tmp_path / "*.parquet").rows) == (120, 120)
    assert given.sync(data) == sh.Synced(added=0, replaced=0, deleted=0)
    asked = table_of(40, [99, 98], 3)
    asked = asked[asked.topics.map(len) == 1]
    for model in (synced, given):
        assert (
            np.mean(
                [own[0] in best for best, own in zip(model.predict_top(asked, 2).labels, asked.topics, strict=True)]
            )
            > 0.9
        )
    days[0][:2].assign(topics=[["t97"], []])[["id", "topics"]].to_parquet(tmp_path / "fix.pq")
    data = sh.ingest(tmp_path / "fix.pq", tmp_path / "data", replace=True)
    data.compact()
    assert (tags_in(data)[-2:], given.sync(data).replaced) == ([["t97"], []], 2)
    given.refit(data).set_params(n_neighbors=0)
    assert share_found(given, asked, asked.topics) > 0.9
    assert given.add(asked, asked.assign(topics="t96; t0"), ids=asked.id + 1000, force=True) == len(asked)
    assert given.classes_[-1] == "t96"


def test_a_distribution_takes_no_new_class(tmp_path):
    X, y = blobs(range(4), 30, 1)
    table = pd.DataFrame(X).add_prefix("x").assign(kind=y)
    table[:90].to_csv(tmp_path / "0.csv", index=False)
    table[90:].to_csv(tmp_path / "1.csv", index=False)
    sh.ingest(tmp_path / "0.csv", tmp_path / "data", classes="kind")
    model = sh.fit_files(sh.BCLDL(), tmp_path / "data")
    with pytest.raises(ValueError, match="new class '3'"):
        model.add_files(tmp_path / "1.csv")
    with pytest.raises(ValueError, match="labels that the model lacks"):
        model.sync(sh.ingest(tmp_path / "1.csv", tmp_path / "data"))


@pytest.mark.parametrize("n_labels", [50, 600])
def test_bags_have_tags_too(n_labels):
    table = table_of(5 * n_labels + 500, n_labels).rename(columns={"id": "bag"})
    instances = table.assign(body=table.body.str.split()).explode("body")
    model = sh.fit_files(sh.NeuralHashMIML(epochs=5), instances[:-150], tags="topics", text="body")
    assert share_found(model, instances[-150:], table.topics[-50:]) > 0.8
    assert model.instance_scores(instances[-3:]).shape == (3, len(model.label_names_))
    model.add(instances[-3:], [["new"]], ids=[10**6])
    assert model.predict_top(instances[-3:], 1).labels.tolist() == [["new"]]


def test_a_threshold_below_a_half_is_chosen_where_no_label_is_that_likely():
    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 4))
    y = random.random(X.shape) < np.where(X > 1, 0.4, 0.01)
    assert (
        sklearn_metrics.f1_score(y[2000:], classifier().fit(X[:2000], y[:2000]).predict(X[2000:]), average="micro")
        > 0.45
    )


def test_the_command_writes_tags_and_the_best_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table_of(600, 40).to_parquet("train.parquet")
    table_of(20, 40, 1, 600).to_parquet("new.parquet")
    for line in (
        "fit train.parquet --tags topics --to model --set epochs=20",
        "predict model new.parquet --to sets.csv",
        "predict model new.parquet --top 3 --to top.csv",
        "predict model new.parquet --top 3 --to top.zarr",
        "score model new.parquet",
    ):
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == 0, result.output
    assert "precision_at_1" in result.output
    model, top = sh.load("model"), pd.read_csv("top.csv")
    labels, scores = model.predict_top(pd.read_parquet("new.parquet"), 3)
    assert (list(top), top.label.tolist()) == (["id", "rank", "label", "score"], labels.ravel().tolist())
    np.testing.assert_allclose(top.score, scores.ravel())
    sets = model.predict(pd.read_parquet("new.parquet"))
    assert pd.read_csv("sets.csv").tags.tolist() == [";".join(model.classes_[row > 0]) for row in sets]


def test_the_command_names_new_tags_and_counts_only_the_rows_that_it_judged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sh.fit_files(sh.NeuralHashClassifier(epochs=2), table_of(300, 5), tags="topics", store="model")
    table_of(3, 5, 1, 300).assign(topics=["nuetral", sh.load("model").classes_[0], "nuetral"]).to_csv("new.csv")
    report = CliRunner().invoke(app, ["add", "model", "new.csv"]).output
    assert "on 1 of 3 new rows" in report
    assert "New labels: nuetral." in report
