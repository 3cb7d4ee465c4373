"""A billion random 64-bit codes on disk, with a budget of 2GB. Takes 8 GB of temporary space."""

import tempfile

import dask
import dask.array as da
import faiss
import numpy as np

import streamhash as sh
from benchmarks.common import duration, heading, in_new_process, row, timed

BLOCKS, BLOCK, K = 1000, 1_000_000, 30
BUDGET = {"streamhash.memory": "2GB"}


def random_codes(seed, n=BLOCK):
    return np.random.default_rng(seed).integers(0, 2**64, (n, 1), np.uint64)


def build(store):
    chunks = ((BLOCK,) * BLOCKS, (1,))
    codes = da.map_blocks(lambda block_id: random_codes(block_id[0]), chunks=chunks, meta=random_codes(0, 0))
    with dask.config.set(BUDGET):
        return timed(sh.HammingIndex.create(64, store).add, codes)[0]


def search(store, queries):
    with dask.config.set(BUDGET):
        return timed(sh.HammingIndex.open(store).search, queries, K)


def by_faiss(queries):
    found = [faiss.knn_hamming(queries.view("u1"), random_codes(block).view("u1"), K)[0] for block in range(BLOCKS)]
    return np.sort(np.hstack(found))[:, :K]


if __name__ == "__main__":
    heading("1 billion 64-bit codes, budget 2GB", "Work", "Time", "Peak resident")
    with tempfile.TemporaryDirectory() as folder:
        taken, peak = in_new_process(build, folder)
        row("generate and add", duration(taken), f"{peak:.2f} GB")
        queries = random_codes(BLOCKS, 256)
        expected = by_faiss(queries[:4])
        for count in (1, 256):
            (taken, (distances, _)), peak = in_new_process(search, folder, queries[:count])
            assert (distances[:4] == expected[:count]).all(), "the distances differ from faiss's"
            row(f"open and search for {count}", duration(taken), f"{peak:.2f} GB")
