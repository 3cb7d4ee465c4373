from collections import Counter
from typing import ClassVar

import dask
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import zarr
from oracles import make_bags, make_data
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import streamhash as sh
from streamhash.arrays.readers import ArrayReader
from streamhash.encoders import ridge
from streamhash.evaluation import splits

X, y = make_data(1003)
FOLDS = KFold(4, shuffle=True, random_state=3)


@pytest.mark.parametrize(
    "wrap", [np.asarray, lambda a: da.from_array(a, 90), lambda a: zarr.create_array({}, data=a, chunks=(90, 4))]
)
def test_evaluate_equals_scikit_learns_cross_validation(wrap):
    with dask.config.set({"streamhash.memory": "1MB"}):
        frame = sh.evaluate(sh.BCLDL(n_bits=8), wrap(X), wrap(y * 7), folds=4, random_state=3)
    scores = cross_val_score(sh.BCLDL(n_bits=8), X, y, cv=FOLDS)
    mean = np.mean([np.minimum(y[test], y[train].mean(axis=0)).sum(axis=1).mean() for train, test in FOLDS.split(X)])
    assert list(frame.index) == ["BCLDL", "mean"]
    np.testing.assert_allclose(frame["intersection"], [scores.mean(), mean])
    assert frame.loc["BCLDL", "intersection_std"] == pytest.approx(scores.std(ddof=1))
    assert (frame[["fit_time", "predict_time"]] > 0).all(axis=None)


def test_folds_of_many_runs_cover_every_row_once(monkeypatch):
    monkeypatch.setattr(splits, "_SHUFFLED_ROWS", 250)
    rows = ArrayReader(np.arange(1003))
    for number in range(4):
        train, test = (
            splits.FoldReader(rows, splits.seeded_fold(splits.Split(1003, 4, 77), number, side))
            for side in (True, False)
        )
        both = [
            side.read(start, min(start + 33, side.shape[0]))
            for side in (train, test)
            for start in range(0, side.shape[0], 33)
        ]
        assert sorted(np.concatenate(both)) == list(range(1003))
        assert test.shape[0] in range(248, 254)


def test_any_estimator_can_be_evaluated():
    frame = sh.evaluate(Ridge(), da.from_array(X, 100), y, folds=3)
    assert frame.loc["Ridge", "chebyshev"] < 0.6 * frame.loc["mean", "chebyshev"]


def test_bags_get_their_own_measures():
    bags, labels = make_bags(90)
    model = sh.MIMLH(hashing=None, standardize=False)
    frame = sh.evaluate(model, bags, labels, folds=4, random_state=3)
    assert frame.loc["MIMLH", "average_precision"] == pytest.approx(
        cross_val_score(model, bags, labels, cv=FOLDS).mean()
    )
    assert frame.loc["MIMLH", "hamming_loss"] < frame.loc["mean", "hamming_loss"]


def test_a_sweep_reuses_fits_and_equals_separate_runs(monkeypatch):
    calls, regress, learn = [], ridge._regress_linearly, ridge.tune
    monkeypatch.setattr(ridge, "_regress_linearly", lambda *args: calls.append("regress") or regress(*args))
    monkeypatch.setattr(ridge, "tune", lambda *args: calls.append("learn") or learn(*args))
    frame = sh.sweep(sh.RidgeHashLDL(), X, y, {"n_neighbors": [3, "auto", 30], "n_bits": np.array([8, 32])}, folds=2)
    assert (calls.count("regress"), calls.count("learn"), len(frame)) == (2, 4, 7)
    for _, row in frame.iloc[[1, 5]].iterrows():
        alone = sh.evaluate(sh.RidgeHashLDL(n_bits=row["n_bits"], n_neighbors=row["n_neighbors"]), X, y, folds=2)
        assert alone["clark"].iloc[0] == pytest.approx(row["clark"])
    (first, *_), (baseline,) = (lines := sh.plot(frame, measures="clark").axes[0].lines)[:-1], lines[-1:]
    np.testing.assert_allclose(first.get_ydata(), frame["clark"][frame["n_bits"] == 8])
    assert baseline.get_ydata()[0] == frame.loc["mean", "clark"]


def test_mistakes_are_refused_before_any_fit():
    spoiled = X.copy()
    spoiled[999, 0] = np.nan
    with pytest.raises(ValueError, match="row 999"):
        sh.evaluate(sh.BCLDL(), spoiled, y)
    with pytest.raises(ValueError, match="folds must be from 2 to 1003"):
        sh.evaluate(sh.BCLDL(), X, y, folds=1)
    with pytest.raises(ValueError, match="n_bits"):
        sh.sweep(sh.BCTable(), X, y, {"n_bits": [8, 32]})


def test_plots_keep_names_as_text(tmp_path):
    names = ["=1+1", "[red]", r"$\oops$", 'a "b"']
    model = sh.BCLDL().fit(X, pd.DataFrame(y, columns=names), ids=[f"${row}^$" for row in range(len(X))])
    figure = sh.plot_neighbors(model, X[0], tmp_path / "row.svg", n_neighbors=2)
    np.testing.assert_allclose([bar.get_height() for bar in figure.axes[0].patches], model.predict(X[:1])[0])
    np.testing.assert_allclose([bar.get_height() for bar in figure.axes[1].patches], y[0])
    assert [label.get_text().replace(r"\$", "$") for label in figure.axes[0].get_xticklabels()] == names
    sh.plot(sh.evaluate(sh.BCTable(), X, y, folds=2), tmp_path / "bars.png")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bars.png", "row.svg"]


class Memorizer(RegressorMixin, BaseEstimator):
    """Fails if it is asked about a row that it was fitted on, and counts the rows that it is asked about."""

    asked: ClassVar[list] = []

    def fit(self, X, y):
        self.seen_, self.mean_ = set(map(tuple, self.rows(X))), y.mean(axis=0)
        return self

    def predict(self, X):
        rows = list(map(tuple, self.rows(X)))
        assert not self.seen_.intersection(rows)
        self.asked.extend(rows)
        return np.tile(self.mean_, (len(rows), 1))

    @staticmethod
    def rows(X):
        return X.toarray() if sparse.issparse(X) else np.asarray(X)


@pytest.mark.parametrize(
    "wrap",
    [np.asarray, sparse.csr_array, lambda a: da.from_array(a, 3000), lambda a: pd.DataFrame(a).assign(note="text")],
)
@pytest.mark.parametrize("memory", ["1MB", "1GB"])
def test_copies_of_a_row_are_held_out_together(wrap, memory, monkeypatch):
    monkeypatch.setattr(splits, "_MARKED_ROWS", 1024)
    monkeypatch.setattr(Memorizer, "asked", [])
    features, labels = make_data(3000, 2)
    order = np.random.default_rng(0).permutation(np.arange(9000) % 3000)
    with dask.config.set({"streamhash.memory": memory}):
        sh.evaluate(Memorizer(), wrap(features[order]), labels[order], folds=3)
    assert sorted(Counter(Memorizer.asked).values()) == [3] * 3000


def test_copies_do_not_flatter_a_model_of_noise():
    random = np.random.default_rng(0)
    features, noise = random.normal(size=(400, 8)).repeat(3, axis=0), random.dirichlet([1] * 4, 400).repeat(3, axis=0)
    ours, mean = sh.evaluate(sh.BCLDL(n_bits=32, n_neighbors=1), da.from_array(features, 500), noise, folds=3)["clark"]
    assert ours > mean


def test_features_that_repeat_with_other_labels_keep_the_folds_of_scikit_learn():
    features = np.round(X[:, :2] / 9 + X[:, 2:4] / 9 > 0).astype(float)
    frame = sh.evaluate(sh.BCTable(n_bits=2), features, y, folds=4, random_state=3)
    expected = cross_val_score(sh.BCTable(n_bits=2), features, y, cv=FOLDS).mean()
    assert frame.loc["BCTable", "intersection"] == pytest.approx(expected)


def test_a_row_that_fills_a_fold_stays_spread_over_the_folds():
    features, labels = X.copy(), y.copy()
    features[:750], labels[:750] = 0, [1, 0, 0, 0]
    frame = sh.evaluate(sh.BCTable(), features, labels, folds=4, random_state=3)
    assert frame["intersection"].iloc[0] == pytest.approx(
        cross_val_score(sh.BCTable(), features, labels, cv=FOLDS).mean()
    )


@pytest.mark.parametrize("seed", range(5))
def test_few_distinct_rows_fill_every_fold_whatever_the_scale_of_their_labels(seed, monkeypatch):
    monkeypatch.setattr(Memorizer, "asked", [])
    labels = np.vstack([y[:25] * scale for scale in (1, 100, 7, 0.3)])
    sh.evaluate(Memorizer(), np.tile(X[:25], (4, 1)), labels, random_state=seed)
    assert sorted(Counter(Memorizer.asked).values()) == [4] * 25


def test_the_budget_does_not_change_the_folds_of_copies():
    features, labels = (np.tile(array, (2, 1)) for array in make_data(5000, 2))
    found = []
    for memory in ("1MB", "1GB"):
        with dask.config.set({"streamhash.memory": memory}):
            found.append(sh.evaluate(Ridge(), features, labels, folds=3)["clark_std"])
    np.testing.assert_allclose(*found)


def test_a_pipeline_takes_the_raw_frame():
    frame = pd.DataFrame({"x": np.where(np.arange(len(X)) % 9, X[:, 0], np.nan), "kind": y.argmax(axis=1).astype(str)})
    columns = make_column_transformer((SimpleImputer(), ["x"]), (OneHotEncoder(), ["kind"]))
    pipeline = make_pipeline(columns, sh.BCLDL(n_bits=8))
    for raw in (frame, frame.astype({"kind": int}).fillna(0), pl.from_pandas(frame)):
        found = sh.evaluate(pipeline, raw, y, folds=4, random_state=3).loc["Pipeline", "intersection"]
        assert found == pytest.approx(cross_val_score(pipeline, raw, y, cv=FOLDS).mean())
    twice = pd.DataFrame(X[:, :3], columns=["a", "a", 0])
    scaled = make_pipeline(StandardScaler(), Ridge())
    np.testing.assert_allclose(*(sh.evaluate(scaled, rows, y, folds=2)["clark"] for rows in (twice, X[:, :3])))
    tokens = [[f"class{best}", *"abcdefghijk"[: row % 11], str(row)] for row, best in enumerate(y.argmax(axis=1))]
    ours, mean = sh.evaluate(make_pipeline(CountVectorizer(analyzer=list, min_df=2), Ridge()), tokens, y, folds=2)[
        "chebyshev"
    ]
    assert ours < 0.7 * mean
    texts = [f"class{best} row{row}" for row, best in enumerate(y.argmax(axis=1))]
    ours, mean = sh.evaluate(make_pipeline(CountVectorizer(min_df=2), Ridge()), texts, y, folds=2)["chebyshev"]
    assert ours < 0.7 * mean


def test_one_label_is_measured_by_ranking_the_bags():
    bags, labels = make_bags(80)
    label, model = labels[:, :1], sh.MIMLH(hashing=None, standardize=False, n_medoids=3)
    frame = sh.evaluate(model, bags, label, folds=4, random_state=3)
    expected = []
    for train, test in FOLDS.split(bags):
        model.fit([bags[bag] for bag in train], label[train])
        scores = model.decision_function([bags[bag] for bag in test])
        expected.append([((scores > 0) == label[test]).mean(), roc_auc_score(label[test], scores)])
    np.testing.assert_allclose(frame.loc["MIMLH", ["accuracy", "roc_auc"]], np.mean(expected, axis=0))
    assert frame.loc["mean", "roc_auc"] == 0.5
    assert frame[["one_error", "coverage"]].isna().all(axis=None)
    assert len(sh.plot(frame).axes) == 5
    scores = model.decision_function(bags)
    for truth in (label, 1 - label):
        assert model.score(bags, truth) == pytest.approx(average_precision_score(truth, scores))
