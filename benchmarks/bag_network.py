"""NeuralHashMIML beside MIMLH and a plain baseline: `python -m benchmarks.bag_network [PART...]`."""

import sys
from functools import cache

import h5py
import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import label_ranking_average_precision_score, roc_auc_score
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

import streamhash as sh
from benchmarks import peers
from benchmarks.bags import split
from benchmarks.common import DATA, heading, row

REPEATS, DIVISIONS = 20, 5
MODELS = ["`NeuralHashMIML()`", "`MIMLH()`", "pooled baseline"]


@cache
def load(path):
    data = sh.read(DATA / path)
    return sh.Bags(data.features.instances.compute(), data.features.offsets), np.asarray(data.labels) > 0


def pooled(bags, labels, queries):
    """Logistic regression on the TF-IDF of each bag's summed counts, or else on its standardised mean instance."""
    instances = scipy.sparse.csr_array(bags.instances)
    has_counts = (instances.data > 0).all() and not (instances.data % 1).any()

    def rows(some):
        sizes = np.diff(some.offsets)
        shares = np.repeat(np.ones(len(some)) if has_counts else 1 / sizes, sizes)
        summed = scipy.sparse.csr_matrix((shares, np.arange(len(shares)), some.offsets)) @ some.instances
        return scipy.sparse.csr_matrix(summed) if has_counts else summed

    scaler = (TfidfTransformer(sublinear_tf=True) if has_counts else StandardScaler()).fit(rows(bags))
    return peers.one_against_rest(scaler.transform(rows(bags)), labels, scaler.transform(rows(queries)))[0]


def all_scores(bags, labels, queries, seed=0):
    """Return the scores of each of the `MODELS` for the queries, and our two fitted models."""
    models = [estimator(random_state=seed).fit(bags, labels) for estimator in (sh.NeuralHashMIML, sh.MIMLH)]
    return [*(model.decision_function(queries) for model in models), pooled(bags, labels > 0, queries)], models


def precisions(truth, scores):
    """With one label, average precision ranks the bags. Otherwise it ranks the labels of each bag."""
    return [sh.metrics.average_precision(truth, one) for one in scores]


def print_row(title, values):
    row(title, *(f"{value:.3f}" for value in values))


def protocol():
    heading(f"Average precision with 800 training bags, over {REPEATS} repeats", "Set", *MODELS)
    for name in ("Scene", "Reuters"):
        results = []
        for repeat in range(REPEATS):
            bags, labels, queries, truth = split(name, 800, repeat)
            results.append(precisions(truth, all_scores(bags, labels, queries, repeat)[0]))
        print_row(name, np.mean(results, axis=0))


def held_out_scores(bags, labels, seed):
    scores = np.empty((len(MODELS), *labels.shape))
    for train, test in KFold(10, shuffle=True, random_state=seed).split(labels):
        scores[:, test] = all_scores(bags[train], labels[train], bags[test])[0]
    return scores


def folds():
    heading("Average precision of the held-out scores of ten folds", "Set", *MODELS)
    for name, path in {"Scene": "miml/scene.mat", "Reuters": "miml/reuters.arff"}.items():
        bags, labels = load(path)
        print_row(name, precisions(labels, held_out_scores(bags, labels, 0)))


def small_sets():
    """One division of so few bags is mostly luck, so these are means over several."""
    heading(f"Average precision over {DIVISIONS} divisions into ten folds", "Set", *MODELS)
    for name, path in {"Musk": "formats/weka_musk1.arff", "birds": "formats/miml_birds.csv"}.items():
        bags, labels = load(path)
        divisions = [held_out_scores(bags, labels, seed) for seed in range(DIVISIONS)]
        print_row(name, np.mean([precisions(labels, scores) for scores in divisions], axis=0))
        if labels.shape[1] == 1:
            areas = [[roc_auc_score(labels, one) for one in scores] for scores in divisions]
            print_row(f"{name}, area under the ROC curve", np.mean(areas, axis=0))


def share_of_right_instances(scores, bags, labels, instance_labels):
    """Return how often the top instance for a true label of a bag has that label."""
    return np.mean(
        [
            instance_labels[start + scores[start:stop, label].argmax()] == label
            for start, stop, own in zip(bags.offsets[:-1], bags.offsets[1:], labels, strict=True)
            for label in np.flatnonzero(own)
        ]
    )


def articles():
    heading("Average precision on the test articles", "Set", *MODELS)
    for name in ("newswire", "dbpedia"):
        (bags, labels), (queries, truth) = (load(f"miml/{name}_{part}.h5") for part in ("train", "test"))
        scores, models = all_scores(bags, labels, queries)
        print_row(name, precisions(truth, scores))
        if not truth.any(axis=1).all():
            lenient = [label_ranking_average_precision_score(truth, one) for one in scores]
            print_row(f"{name}, where an article with no label scores 1, as in scikit-learn", lenient)
    with h5py.File(DATA / "miml" / "dbpedia_test.h5") as file:
        instance_labels = file["instance_labels"][:]
    shares = [share_of_right_instances(one.instance_scores(queries), queries, truth, instance_labels) for one in models]
    print_row("dbpedia: the top instance for a true label has that label", shares)


PARTS = {part.__name__: part for part in (articles, protocol, folds, small_sets)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
