import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from oracles import make_bags, make_data
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_score

import streamhash as sh
from streamhash.arrays.readers import ArrayReader
from streamhash.evaluation import folds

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
    monkeypatch.setattr(folds, "_SHUFFLED_ROWS", 250)
    rows = ArrayReader(np.arange(1003))
    for number in range(4):
        train, test = (folds.FoldReader(rows, folds.Fold(1003, 4, 77, number, side)) for side in (True, False))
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
    calls, regress, learn = [], sh.RidgeHashLDL._regress, sh.RidgeHashLDL._learn
    monkeypatch.setattr(sh.RidgeHashLDL, "_regress", lambda *args: calls.append("regress") or regress(*args))
    monkeypatch.setattr(sh.RidgeHashLDL, "_learn", lambda *args: calls.append("learn") or learn(*args))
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
