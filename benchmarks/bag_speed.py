"""MIMLH against a textbook MIMLNN, and both estimators on a million bags. Arguments choose among the `PARTS`."""

import sys
import tempfile
from pathlib import Path

import dask
import numpy as np
import zarr
from scipy.spatial.distance import cdist

import streamhash as sh
from benchmarks.bags import PAPER, split
from benchmarks.common import duration, heading, in_new_process, median_times, row, timed, times

N_QUERIES = 20_000


def pair_by_pair(bags, targets):
    pairs = ((cdist(bag, target) for target in targets) for bag in bags)
    return np.array([[max(one.min(axis=0).max(), one.min(axis=1).max()) for one in line] for line in pairs])


def all_at_once(bags, targets):
    distances = cdist(np.vstack(bags), np.vstack(targets))
    down, across = (np.cumsum([0, *map(len, side[:-1])]) for side in (bags, targets))
    outward = np.maximum.reduceat(np.minimum.reduceat(distances, across, axis=1), down)
    return np.maximum(outward, np.maximum.reduceat(np.minimum.reduceat(distances, down), across, axis=1))


def textbook(hausdorff, bags, labels, queries):
    distances = hausdorff(bags, bags)
    medoids = np.random.default_rng(0).choice(len(bags), int(0.4 * len(bags)), replace=False)
    for _ in range(5):
        clusters = distances[medoids].argmin(axis=0)
        for cluster in np.unique(clusters):
            members = np.flatnonzero(clusters == cluster)
            medoids[cluster] = members[distances[np.ix_(members, members)].sum(axis=1).argmin()]
    z = np.column_stack([distances[:, medoids], np.ones(len(bags))])
    weights = np.linalg.solve(z.T @ z + 0.5 * np.eye(z.shape[1]), z.T @ (2 * labels - 1))
    return hausdorff(queries, [bags[medoid] for medoid in medoids]) @ weights[:-1] + weights[-1]


def on_reuters():
    heading("Reuters: fit on 800 bags and predict 1000", "Method", "Time", "Against the first", "Avg. precision")
    bags, labels, queries, truth = split("Reuters", 800, 0)
    runs = {
        title: lambda settings=settings: sh.MIMLH(**settings).fit(bags, labels).decision_function(queries)
        for title, settings in {
            "instance-level, the paper's method": PAPER,
            "the same, unhashed": PAPER | {"hashing": None},
            "`MIMLH()`, which tries four settings": {},
        }.items()
    }
    results = {title: (*median_times(run), run()) for title, run in runs.items()}
    for title, hausdorff in (("a `cdist` for each pair of bags", pair_by_pair), ("one `cdist`", all_at_once)):
        results[f"textbook, {title}"] = timed(textbook, hausdorff, list(bags), labels, list(queries))
    for title, (taken, scores) in results.items():
        row(
            title,
            duration(taken),
            times(taken / next(iter(results.values()))[0]),
            f"{sh.metrics.average_precision(truth, scores):.3f}",
        )


def write_bags(path, n):
    """Bags of 9 × 64 in which instance i lies near label i's centre if the bag has that label."""
    group, random, step = zarr.open_group(path, mode="w"), np.random.default_rng(0), 20_000
    instances = group.create_array("instances", shape=(9 * n, 64), chunks=(18_000, 64), dtype="f4")
    centres, labels = random.normal(0, 0.5, (5, 64)), random.random((n, 5)) < 0.3
    for start in range(0, n, step):
        bags = random.standard_normal((step, 9, 64), np.float32)
        bags[:, :5] += labels[start : start + step, :, None] * centres
        instances[9 * start : 9 * (start + step)] = bags.reshape(-1, 64)
    group["labels"], group["offsets"] = labels, 9 * np.arange(n + 1)
    return path


def fit_and_score(model, path, store):
    """Fit on all bags but the last, and predict those. The kernels are loaded first, by a fit on a few bags."""
    with dask.config.set({"streamhash.memory": "1GB"}):
        data = sh.read(path)
        bags, labels = data.features, data.labels
        model.fit(bags[:300], labels[:300]).score(bags[:10], labels[:10])
        fitting, _ = timed(model.fit, bags[:-N_QUERIES], labels[:-N_QUERIES], store=store, overwrite=True)
        return fitting, *timed(model.score, bags[-N_QUERIES:], labels[-N_QUERIES:])


def from_disk():
    columns = "Bags", "Model", "Fit", "Against 100,000", f"Predict {N_QUERIES:,}", "Peak resident", "Avg. precision"
    heading("Bags of 9 × 64 float32 from Zarr, budget 1GB", *columns)
    with tempfile.TemporaryDirectory() as folder:
        first = {}
        for n in (100_000, 1_000_000):
            path = write_bags(Path(folder, "bags.zarr"), n + N_QUERIES)
            for model in (sh.NeuralHashMIML(), sh.MIMLH()):
                (fitting, predicting, score), peak = in_new_process(fit_and_score, model, path, Path(folder, "model"))
                ratio = times(fitting / first.setdefault(type(model), fitting))
                row(
                    f"{n:,}",
                    f"`{model}`",
                    duration(fitting),
                    ratio,
                    duration(predicting),
                    f"{peak:.2f} GB",
                    f"{score:.3f}",
                )


PARTS = {part.__name__: part for part in (on_reuters, from_disk)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
