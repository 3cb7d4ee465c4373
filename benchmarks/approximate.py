"""Search to a recall against faiss's IVF and HNSW. It is a part of `search`.

Recall is the share of the k results that are no farther than the true k-th neighbour. HNSW takes minutes to build, and
STREAMHASH_HNSW=0 leaves it out.
"""

import hashlib
import os
import tempfile
from bisect import bisect_left
from functools import partial
from pathlib import Path

import faiss
import numpy as np

from benchmarks.common import duration, median_times, timed, times

K, N_QUERIES, N_LISTS, N_LINKS = 30, 10_000, 4096, 16
KS, RECALLS = (1, 2, 5, 10, 30, 100, 200), (0.8, 0.9, 0.95, 0.98, 0.99)
EFFORTS = np.unique(np.geomspace(1, 256, 80).round()).astype(int).tolist()


def ivf_of(codes):
    n_bits = 64 * codes.shape[1]
    index = faiss.IndexBinaryIVF(faiss.IndexBinaryFlat(n_bits), n_bits, N_LISTS)
    index.train(codes[: 40 * N_LISTS].view(np.uint8))  # the rows are shuffled, and faiss asks for 39 to a list
    index.add(codes.view(np.uint8))
    return index


def hnsw_of(codes):
    """It takes minutes to build, so it is kept in the temporary folder."""
    path = Path(tempfile.gettempdir(), f"streamhash-hnsw-{hashlib.sha256(codes).hexdigest()[:16]}")
    if not path.exists():
        index = faiss.IndexBinaryHNSW(64 * codes.shape[1], N_LINKS)
        index.add(codes.view(np.uint8))
        faiss.write_index_binary(index, str(path))
    return faiss.read_index_binary(str(path))


def search_ivf(index, queries, effort, by_list=False):
    """Its counting mode is left out, as it returns no rows in faiss 1.16."""
    index.nprobe, index.per_invlist_search = effort, by_list
    return index.search(queries.view(np.uint8), K)


def search_hnsw(index, queries, effort):
    index.hnsw.efSearch = effort
    return index.search(queries.view(np.uint8), K)


def recall_of(found, radii):
    distances, ids = found
    return ((distances <= radii) & (ids >= 0)).mean()


def least_effort(search, radii, recall):
    """The peers are tuned on the very queries that they are timed on. If no effort is enough, this is the greatest."""
    place = bisect_left(EFFORTS, True, hi=len(EFFORTS) - 1, key=lambda one: recall_of(search(one), radii) >= recall)
    return EFFORTS[place]


def against_peers(title, index, build, codes, queries, true, recall):
    """Return the rows of a table. `build` is our time to build, and `true` has the exact distances."""
    queries, radii = queries[:N_QUERIES], true[:N_QUERIES, K - 1 : K]
    ivf_build, ivf = timed(ivf_of, codes)
    n_probes = least_effort(partial(search_ivf, ivf, queries), radii, recall)
    runs = [(f"streamhash, `recall={recall}`", duration(build), partial(index.search, queries, K, recall=recall))]
    for by_list in (False, True):
        title_of_ivf = f"IVF, nprobe {n_probes}{', by list' * by_list}"
        runs.append((title_of_ivf, duration(ivf_build), partial(search_ivf, ivf, queries, n_probes, by_list)))
    if os.environ.get("STREAMHASH_HNSW") != "0":
        search = partial(search_hnsw, hnsw_of(codes), queries)
        ef = least_effort(search, radii, recall)
        runs.append((f"HNSW, efSearch {ef}", "minutes", partial(search, ef)))
    taken = median_times(*(run for _, _, run in runs), repeats=9)
    return [
        (title, name, f"{recall_of(run(), radii):.3f}", duration(seconds), times(seconds / taken[0]), built)
        for (name, built, run), seconds in zip(runs, taken, strict=True)
    ]


def recalls_reached(index, queries, true):
    """For each recall that is asked for, the least and the greatest that any of the ks reaches."""
    for recall in RECALLS:
        reached = [recall_of(index.search(queries, k, recall=recall), true[:, k - 1 : k]) for k in KS]
        yield f"{min(reached):.3f} to {max(reached):.3f}"
