"""Search against faiss and USearch, on stores reopened from disk. Every exact answer is checked."""

import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import dask.system
import faiss
import numpy as np
from matplotlib.figure import Figure
from usearch.index import MetricKind
from usearch.index import search as usearch

import streamhash as sh
from benchmarks import approximate, words
from benchmarks.common import FIGURES, duration, heading, learnable, median_times, row, timed, times

N, K, THREADS = 4_000_000, 30, dask.system.CPU_COUNT
faiss.omp_set_num_threads(THREADS)
COLUMNS = {
    "Exact search": ["Work", "streamhash", "faiss flat", "Speed-up", "With `add` alone", "Speed-up on USearch"],
    "Building": ["Codes", "`add`", "`compact`", "First query after opening", "faiss flat add, in memory"],
    "To a recall": ["Codes", "Index", "Recall", "10,000 queries", "Our speed-up", "Build"],
    "The recall that is reached": ["Codes", *approximate.RECALLS],
}
tables, ratios = defaultdict(list), {}


def flat_searches(codes):
    """Faiss's heap mode and its counting mode."""
    indexes = [faiss.IndexBinaryFlat(codes.shape[1] * 64) for _ in range(2)]
    for index, use_heap in zip(indexes, (True, False), strict=True):
        index.add(codes.view(np.uint8))
        index.use_heap = use_heap
    return [lambda queries, index=index: index.search(queries.view(np.uint8), K)[0] for index in indexes]


def exact_usearch(codes, queries):
    """It holds a queries × rows matrix, so it gets 8 queries at a time."""
    search = partial(usearch, codes.view(np.uint8), count=K, metric=MetricKind.Hamming, exact=True, threads=THREADS)
    batches = (queries[start : start + 8].view(np.uint8) for start in range(0, len(queries), 8))
    return np.vstack([search(batch).distances for batch in batches])


def compare(title, indexes, codes, queries, singly=False):
    """Time an index with cells and one without against the peers, and return faiss's time."""
    batches = np.split(queries, len(queries)) if singly else [queries]
    searches = [lambda batch, index=index: index.search(batch, K)[0] for index in indexes] + flat_searches(codes)
    answers = [None] * len(searches)

    def run(number):
        answers[number] = [searches[number](batch) for batch in batches]

    runs = [partial(run, number) for number in range(len(searches))]
    ours, plain, *flat = median_times(*runs, repeats=15 if singly else 3)  # short runs vary the most
    assert all(np.array_equal(answer, answers[0]) for answer in answers), "the distances differ from faiss's"
    few = [batch[:16] for batch in batches[:8]]  # it is slow, so its time is scaled up from a few queries
    taken, found = timed(lambda: np.vstack([exact_usearch(codes, batch) for batch in few]))
    assert (found == np.vstack(answers[0])[: len(found)]).all(), "the distances differ from USearch's"
    peer, other = min(flat), taken * len(queries) / len(found)
    ratios[title] = peer / ours
    durations = (duration(one / len(batches)) for one in (ours, peer))
    tables["Exact search"].append((title, *durations, times(peer / ours), times(peer / plain), times(other / ours)))
    return peer


def built(title, codes, folder):
    """Return an index after `compact` and one after `add` alone, both reopened, and the time to build the first."""
    n_bits, store = 64 * codes.shape[1], Path(tempfile.mkdtemp(dir=folder))
    adding, _ = timed(sh.HammingIndex.create(n_bits, store).add, codes)
    plain = sh.HammingIndex.open(store)
    compacting, _ = timed(sh.HammingIndex.open(store).compact)
    index = sh.HammingIndex.open(store)
    first, _ = timed(index.search, codes[:1], K)
    peer, _ = timed(faiss.IndexBinaryFlat(n_bits).add, codes.view(np.uint8))
    tables["Building"].append((title, *map(duration, (adding, compacting, first, peer))))
    return (index, plain), adding + compacting


def random_codes(folder):
    random = np.random.default_rng(0)
    for n_bits in (64, 256):
        codes, queries = (random.integers(0, 2**64, (n, n_bits // 64), np.uint64) for n in (N, 256))
        indexes, _ = built(f"4M random, {n_bits} bits", codes, folder)
        compare(f"4M random, {n_bits} bits, 256 queries", indexes, codes, queries)
        compare(f"4M random, {n_bits} bits, 1 query", indexes, codes, queries[:32], singly=True)


def small_index(folder):
    """We use one thread here, and so does faiss, which can take far longer to wake a second one than to search."""
    random = np.random.default_rng(0)
    codes, queries = (random.integers(0, 2**64, (n, 1), np.uint64) for n in (10_000, 1000))
    indexes, _ = built("10,000 random, 64 bits", codes, folder)
    faiss.omp_set_num_threads(1)
    compare("10,000 random, 64 bits, 1 query", indexes, codes, queries, singly=True)
    faiss.omp_set_num_threads(THREADS)


def learned_codes(folder, title, model, codes, rows, recall):
    """`model` was fitted on the rows that have these codes, and the other `rows` are the queries."""
    queries = model.transform(rows)
    (_, plain), build = built(title, codes, folder)
    peer = compare(f"{title}, 1000 queries", (model.index_, plain), codes, queries[:1000])
    (ours,) = median_times(partial(model.set_params(n_neighbors=K).predict, rows[:1000]))
    tables["Exact search"].append(("the same, `predict`", duration(ours), duration(peer), times(peer / ours), "", ""))
    true = model.index_.search(queries, max(approximate.KS))[0]
    tables["The recall that is reached"].append((title, *approximate.recalls_reached(model.index_, queries, true)))
    if recall:
        tables["To a recall"] += approximate.against_peers(title, model.index_, build, codes, queries, true, recall)


def near_copies():
    """The queries are new originals. Codes are random cuts through a normal cloud, as learned ones mostly are."""
    for n_copies, noise in ((12, 0), (12, 0.05), (50, 0.1), (50, 0.25), (200, 0.3)):
        random, index = np.random.default_rng(0), sh.HammingIndex.create(128)
        cuts, points = random.normal(size=(16, 128)), random.normal(size=(200_000 // n_copies, 16)).repeat(n_copies, 0)
        points = np.vstack([random.normal(size=(10_000, 16)), points + noise * random.normal(size=points.shape)])
        queries, codes = np.split(np.packbits(points @ cuts > 0, axis=1, bitorder="little").view(np.uint64), [10_000])
        index.add(codes)
        index.compact()
        reached = approximate.recalls_reached(index, queries, index.search(queries, max(approximate.KS))[0])
        tables["The recall that is reached"].append((f"200,000 in {n_copies} copies, noise {noise}", *reached))


def fitted(model, X, y, folder):
    """Return the store of a fitted model, and the codes of its rows."""
    store = tempfile.mkdtemp(dir=folder)
    return store, model.fit(X, y, store=store).transform(X)


def main(folder):
    random_codes(folder)
    small_index(folder)
    near_copies()
    for n_labels, n_bits, recall in ((6, 64, None), (20, 128, 0.98)):
        store, codes = fitted(sh.BCLDL(n_bits=n_bits), *learnable(N, n_labels=n_labels), folder)
        rows = learnable(10_000, n_labels=n_labels, seed=1)[0]
        learned_codes(folder, f"4M synthetic, {n_labels} labels, {n_bits} bits", sh.load(store), codes, rows, recall)
    (_, X, y), n = words.load(), words.N_TEST
    for model, recall in ((sh.BCLDL(), 0.98), (sh.NeuralHashLDL(recall=1.0), 0.9)):
        store, codes = fitted(model, X[:-n], y[:-n], folder)
        title = f"The words, `{type(model).__name__}()`"
        learned_codes(folder, title, sh.load(store), codes, X[-n:][:10_000], recall)


def show():
    for title, rows in tables.items():
        heading(title, *COLUMNS[title])
        for cells in rows:
            row(*cells)


def draw():
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    titles, colours = [title.replace("`", "") for title in ratios], ["C0" if r >= 1 else "C3" for r in ratios.values()]
    axes.bar_label(axes.barh(titles, list(ratios.values()), color=colours), map(times, ratios.values()), padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.1, 3 * max(ratios.values())), xlabel="exact search, relative to faiss flat")
    axes.invert_yaxis()
    figure.savefig(FIGURES / "search.png", dpi=100)


if __name__ == "__main__":
    sh.warm_up()
    with tempfile.TemporaryDirectory() as temporary:
        try:
            main(temporary)
        finally:  # it runs long, so what it has measured is printed even if it is interrupted
            show()
    draw()
