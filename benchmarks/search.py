"""Search against faiss and USearch, on indexes reopened from disk. Every exact answer is checked."""

import tempfile
from functools import partial
from pathlib import Path

import dask.system
import faiss
import numpy as np
from matplotlib.figure import Figure
from usearch.index import MetricKind
from usearch.index import search as usearch

import streamhash as sh
from benchmarks.common import (
    DATA,
    FIGURES,
    duration,
    heading,
    learnable,
    median_times,
    reference_set,
    row,
    timed,
    times,
)

N, K, THREADS = 4_000_000, 30, dask.system.CPU_COUNT
faiss.omp_set_num_threads(THREADS)
ratios = {}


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


def compare(title, index, codes, queries, singly=False):
    batches = np.split(queries, len(queries)) if singly else [queries]
    searches = [lambda batch: index.search(batch, K)[0], *flat_searches(codes)]
    runs = [lambda search=search: np.vstack([search(batch) for batch in batches]) for search in searches]
    answers = [run() for run in runs]
    assert all((answer == answers[0]).all() for answer in answers), "the distances differ from a peer's"
    ours, heap, counting = median_times(*runs, repeats=3)
    few = [batch[:32] for batch in batches[:8]]  # it is slow, so its time is scaled up from a few queries
    taken, found = timed(lambda: np.vstack([exact_usearch(codes, batch) for batch in few]))
    assert (found == answers[0][: len(found)]).all(), "the distances differ from USearch's"
    other = times(taken * len(queries) / len(found) / ours)
    ratios[title] = min(heap, counting) / ours
    row(title, duration(ours / len(batches)), duration(min(heap, counting) / len(batches)), times(ratios[title]), other)
    return min(heap, counting)


def approximate_peers(title, index, codes, queries):
    """Recall is the share of the k results that are no farther than the true k-th neighbour."""
    n_bits, radius = codes.shape[1] * 64, index.search(queries, K)[0][:, -1:]
    (ours,) = median_times(lambda: index.search(queries, K))
    peers = {
        "MultiHash": faiss.IndexBinaryMultiHash(n_bits, n_bits // 32, 32),
        "HNSW": faiss.IndexBinaryHNSW(n_bits, 16),
    }
    for name, peer in peers.items():
        build, _ = timed(peer.add, codes.view(np.uint8))
        for effort in (0, 1) if name == "MultiHash" else (32, 256):
            setattr(*((peer, "nflip") if name == "MultiHash" else (peer.hnsw, "efSearch")), effort)
            search = partial(peer.search, queries.view(np.uint8), K)
            (distances, ids), (taken, _) = search(), timed(search)
            recall = ((distances <= radius) & (ids >= 0)).mean()
            setting = f"{name}, {'nflip' if name == 'MultiHash' else 'efSearch'} {effort}"
            yield title, setting, duration(build), duration(taken), f"{recall:.1%}", times(taken / ours)


def main(folder):
    random, builds, others = np.random.default_rng(0), [], []
    heading("Exact search", "Work", "streamhash", "faiss flat", "Speed-up", "Speed-up on USearch")

    def reopened(title, codes, n_bits):
        store = folder / f"index{len(builds)}"
        build, _ = timed(sh.HammingIndex.create(n_bits, store).add, codes)
        index = sh.HammingIndex.open(store)
        first, _ = timed(index.search, codes[:1], K)
        peer, _ = timed(faiss.IndexBinaryFlat(n_bits).add, codes.view(np.uint8))
        builds.append((title, duration(build), duration(first), duration(peer)))
        return index

    warm = sh.BCLDL().fit(*learnable(10_000))
    warm.kneighbors(learnable(9)[0])
    for n_bits in (64, 128, 256):
        codes, queries = (random.integers(0, 2**64, (n, n_bits // 64), np.uint64) for n in (N, 256))
        index = reopened(f"4M random, {n_bits} bits", codes, n_bits)
        compare(f"4M random, {n_bits} bits, 256 queries", index, codes, queries)
        compare(f"4M random, {n_bits} bits, 1 query", index, codes, queries[:32], singly=True)
    codes, queries = (random.integers(0, 2**64, (n, 1), np.uint64) for n in (10_000, 256))
    compare("10,000 random, 64 bits, 1 query", reopened("10,000 random, 64 bits", codes, 64), codes, queries, True)

    def learned(title, X, y, rows, n_bits):
        store = folder / f"model{len(builds)}"
        sh.BCLDL(n_bits=n_bits, n_neighbors=K).fit(X, y, store=store)
        model = sh.load(store)
        codes, queries = model.transform(X), model.transform(rows)
        reopened(title, codes, n_bits)
        peer = compare(f"{title}, 1000 queries", model.index_, codes, queries)
        (ours,) = median_times(lambda: model.predict(rows))
        ratios[f"{title}, predict"] = peer / ours
        row("the same, `predict`", duration(ours), duration(peer), times(peer / ours), "")
        others.extend(approximate_peers(title, model.index_, codes, queries))

    for n_labels, n_bits in ((6, 64), (20, 128)):
        rows = learnable(1000, n_labels=n_labels, seed=1)[0]
        learned(f"4M learned, {n_labels} labels, {n_bits} bits", *learnable(N, n_labels=n_labels), rows, n_bits)
    if DATA.is_dir():
        X, y = reference_set("sentiment_votes")
        order = random.permutation(len(X))
        learned("sentiment_votes, 64 bits", X[order[1000:]], y[order[1000:]], X[order[:1000]], 64)

    heading("Building", "Codes", "Add to a store on disk", "First query after opening", "faiss flat add, in memory")
    for cells in builds:
        row(*cells)
    heading("Approximate indexes of faiss", "Codes", "Index", "Build", "1000 queries", "Recall", "Our speed-up")
    for cells in others:
        row(*cells)


def draw():
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), color=["C0" if r >= 1 else "C3" for r in ratios.values()])
    axes.bar_label(bars, map(times, ratios.values()), padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(0.1, 3 * max(ratios.values())), xlabel="speed relative to faiss IndexBinaryFlat")
    axes.invert_yaxis()
    figure.savefig(FIGURES / "search.png", dpi=100)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
    draw()
