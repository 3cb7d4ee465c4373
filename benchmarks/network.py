"""The estimators with a network, beside their peers: `python -m benchmarks.network [PART...]`."""

import copy
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import dask
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
from matplotlib.figure import Figure
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from sklearn.preprocessing import normalize

import streamhash as sh
from benchmarks import peers, words
from benchmarks.common import (
    DATA,
    FIGURES,
    duration,
    heading,
    in_new_process,
    learnable,
    median_times,
    reference_set,
    row,
    timed,
    times,
)

kl = sh.metrics.kl_divergence
TEST = slice(-words.N_TEST, None)
DENSE_SETS = {"SBU_3DFE": 10, "Movie": 10, "sentiment_votes": 3, "emotion6": 10, "Yeast_heat": 10}  # and their folds


def alone(model, queries):
    """Return the predictions of a model's network."""
    k = model.n_neighbors
    predictions = model.set_params(n_neighbors=0).predict(queries)
    model.set_params(n_neighbors=k)
    return predictions


def write_words(path, X, y):
    with h5py.File(path, "w") as file:
        group = file.create_group("features")
        group["data"], group["indices"], group["indptr"], group.attrs["shape"] = X.data, X.indices, X.indptr, X.shape
        file["labels"] = y
    return path


def fit_from_disk(model, path, store):
    """The kernels are loaded first, by a fit on a few rows."""
    data = sh.read(path)
    with dask.config.set({"streamhash.memory": "1GB"}):
        model.fit(data.features[:2000].compute(), data.labels[:2000].compute())
        return timed(model.fit, data.features, data.labels, store=store, overwrite=True)[0]


def fitted_on_words(model, X, y, folder):
    """Return a model that a new process has fitted from disk, its time, and the process's peak resident size."""
    taken, peak = in_new_process(
        fit_from_disk, model, write_words(Path(folder, "words.h5"), X, y), Path(folder, "model")
    )
    return sh.load(Path(folder, "model")), taken, peak


def growth():
    heading("The words", "Rows", "Model", "KL", "Fit", "Peak resident")
    (texts, X, y), curves = words.load(), {}
    for n in (35_000, 350_000, len(y) - words.N_TEST):
        with tempfile.TemporaryDirectory() as folder:
            model, taken, peak = fitted_on_words(sh.NeuralHashLDL(), X[:n], y[:n], folder)
            results = {
                "NeuralHashLDL()": (model.predict(X[TEST]), taken),
                "its network alone": (alone(model, X[TEST]), None),
            }
        results["softmax regression"] = peers.sparse_softmax(X[:n], y[:n], X[TEST])
        results["fastText"] = peers.fasttext(texts[:n], y[:n], texts[TEST])
        for title, (predictions, taken) in results.items():
            curves.setdefault(title, []).append((n, loss := kl(y[TEST], predictions), taken))
            resident = f"{peak:.2f} GB" if title.startswith("Neural") else ""
            row(f"{n:,}", title, f"{loss:.4f}", duration(taken) if taken else "", resident)
    draw(curves)


def draw(curves):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    accuracy, time = figure.subplots(1, 2)
    for number, (title, points) in enumerate(curves.items()):
        sizes, losses, seconds = zip(*points, strict=True)
        accuracy.plot(sizes, losses, "o-", color=f"C{number}", label=title)
        if all(seconds):
            time.plot(sizes, seconds, "o-", color=f"C{number}")
    accuracy.set(xscale="log", xlabel="training rows", ylabel="KL divergence (lower is better)")
    time.set(xscale="log", yscale="log", xlabel="training rows", ylabel="seconds to fit")
    accuracy.legend(fontsize=8)
    figure.savefig(FIGURES / "growth.png", dpi=100)


def kernel():
    heading("All words, from disk", "Model", "KL", "Fit", "Peak resident")
    _, X, y = words.load()
    with tempfile.TemporaryDirectory() as folder:
        model, taken, peak = fitted_on_words(sh.RidgeHashLDL(kernel="rbf"), X[: TEST.start], y[: TEST.start], folder)
        row(
            '`RidgeHashLDL(kernel="rbf")`',
            f"{kl(y[TEST], model.predict(X[TEST])):.4f}",
            duration(taken),
            f"{peak:.2f} GB",
        )


def dense():
    others = {"softmax regression": peers.dense_softmax, "LightGBM": peers.lightgbm, "float kNN": peers.float_knn}
    heading("KL on the dense sets", "Set", "`NeuralHashLDL()`", "its network alone", *others, "the mean")
    for name, n_folds in DENSE_SETS.items():
        (X, y), losses = reference_set(name), []
        for train, test in islice(KFold(10, shuffle=True, random_state=0).split(X), n_folds):
            model, mean = sh.NeuralHashLDL().fit(X[train], y[train]), np.tile(y[train].mean(axis=0), (len(test), 1))
            theirs = [peer(X[train], y[train], X[test])[0] for peer in others.values()]
            losses.append([kl(y[test], one) for one in (model.predict(X[test]), alone(model, X[test]), *theirs, mean)])
        row(name, *(f"{loss:.4f}" for loss in np.mean(losses, axis=0)))


def share_of_nearest(model, X, queries):
    """Return the share of the ten nearest rows by cosine that are among the model's ten nearest."""
    rows, shares = normalize(X), []
    for start in range(0, queries.shape[0], 50):
        batch = queries[start : start + 50]
        cosines = rows @ (batch.toarray() if scipy.sparse.issparse(batch) else batch).T
        true, found = np.argpartition(-cosines.T, 10)[:, :10], model.kneighbors(batch, 10)[1]
        shares += [np.isin(one, other).mean() for one, other in zip(true, found, strict=True)]
    return np.mean(shares)


def neighbours():
    heading("Neighbours and additions", "Work", "Result")
    X, y = reference_set("sentiment_votes")
    train, test = next(KFold(10, shuffle=True, random_state=0).split(X))
    share = share_of_nearest(sh.NeuralHashLDL().fit(X[train], y[train]), X[train], X[test])
    row("Of the ten nearest by cosine, on sentiment_votes", f"{share:.1%}")

    _, X, y = words.load()
    X, y, queries, labels = X[:400_000], y[:400_000], X[TEST], y[TEST]
    refit = sh.NeuralHashLDL().fit(X, y)
    row("The same on 400,000 words", f"{share_of_nearest(refit, X, queries[:1000]):.1%}")
    left_out = [words.LANGUAGES.index(language) for language in ("fr", "pl")]
    is_new = np.isin(y.argmax(axis=1), left_out)
    model = sh.NeuralHashLDL().fit(X[~is_new], y[~is_new])
    area = roc_auc_score(np.isin(labels.argmax(axis=1), left_out), model.novelty(queries))
    row("AUC of `novelty` for French and Polish, when those are left out", f"{area:.3f}")
    before = kl(labels, model.predict(queries))
    model.add(X[is_new], y[is_new])
    after, best = kl(labels, model.predict(queries)), kl(labels, refit.predict(queries))
    row("KL then, once they are added, and after a refit", f"{before:.3f}, {after:.3f}, {best:.3f}")
    row("The share of the gap that `add` closes", f"{(before - after) / (before - best):.1%}")

    order = np.argsort(y.argmax(axis=1), kind="stable")
    with tempfile.TemporaryDirectory() as folder, dask.config.set({"streamhash.memory": "128MB"}):
        data = sh.read(write_words(Path(folder, "sorted.h5"), X[order], y[order]))
        model = sh.NeuralHashLDL().fit(data.features, data.labels, store=Path(folder, "model"))
        row("KL of those words sorted by language, budget 128MB", f"{kl(labels, model.predict(queries)):.3f}")


def label_sets():
    heading("GoEmotions, on hashed words and n-grams", "Model", "Average precision")
    train, test = (pd.read_parquet(DATA / "tables" / f"emotions_{part}.parquet") for part in ("train", "test"))
    hashers = [
        HashingVectorizer(ngram_range=(1, 2), n_features=2**18, dtype=np.float32),
        HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), n_features=2**18, dtype=np.float32),
    ]
    X, queries = (scipy.sparse.hstack([one.transform(part.text) for one in hashers], "csr") for part in (train, test))
    y, labels = (part.filter(like="label_").to_numpy() for part in (train, test))
    for title, scores in {
        "`NeuralHashClassifier()`": sh.NeuralHashClassifier().fit(X, y).predict_proba(queries),
        "one-against-rest logistic regression": peers.one_against_rest(X, y, queries)[0],
    }.items():
        row(title, f"{sh.metrics.average_precision(labels, scores):.4f}")


def predict_each(model, X):
    for one in X[:, None]:
        model.predict(one)


def one_row():
    heading("One row at a time, 50,000 stored", "Features", "`NeuralHashLDL()`", "`RidgeHashLDL()`", "Ratio")
    for n_features in (64, 384):
        X, y = learnable(51_000, n_features)
        models = [model.fit(X[:50_000], y[:50_000]) for model in (sh.NeuralHashLDL(), sh.RidgeHashLDL())]
        ours, theirs = median_times(*(partial(predict_each, model, X[50_000:]) for model in models))
        row(n_features, duration(ours / 1000), duration(theirs / 1000), times(ours / theirs))


def time_predictions(title, model, predict, labels, others):
    """Print the default beside the same model with other parameters."""
    heading(title, "Search", "KL", "Time", "Against the default")
    models = {"default": model} | {name: copy.copy(model).set_params(**params) for name, params in others.items()}
    taken = median_times(*(partial(predict, one) for one in models.values()), repeats=3)
    for (name, one), seconds in zip(models.items(), taken, strict=True):
        row(name, f"{kl(labels, predict(one)):.4f}", duration(seconds), times(seconds / taken[0]))


def predictions():
    others = {"exact": {"recall": 1.0}, "network alone": {"n_neighbors": 0}}
    train, test = (pd.read_parquet(DATA / "tables" / f"flights_{part}.parquet") for part in ("train", "test"))
    model = sh.fit_files(sh.NeuralHashClassifier(), train, classes="outcome")
    labels = pd.get_dummies(test.outcome).to_numpy(float)
    time_predictions(f"{len(test):,} flights", model, lambda one: one.predict_proba(test), labels, others)

    _, X, y = words.load()
    with tempfile.TemporaryDirectory() as folder:
        model, queries = fitted_on_words(sh.NeuralHashLDL(), X[: TEST.start], y[: TEST.start], folder)[0], X[TEST]
        time_predictions(f"{words.N_TEST:,} words", model, lambda one: one.predict(queries), y[TEST], others)


PARTS = {part.__name__: part for part in (growth, kernel, dense, neighbours, label_sets, one_row, predictions)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
