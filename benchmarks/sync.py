"""How the time of a sync of 1000 changed rows grows with the size of the model."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import streamhash as sh
from benchmarks.common import duration, forget, heading, learnable, remember, row, timed, times

FILE_ROWS, ROUNDS = 500_000, 5
N_ADDED, N_CORRECTED, N_DELETED = 400, 300, 300
KINDS = {"integer": lambda numbers: numbers, "text": lambda numbers: "row-" + pd.Series(numbers).astype(str)}


def frame(numbers, id_of, seed):
    features, labels = learnable(len(numbers), n_features=16, seed=seed)
    columns = [pd.DataFrame(features).add_prefix("f"), pd.DataFrame(labels).add_prefix("label_")]
    return pd.concat(columns, axis=1).assign(id=id_of(numbers))


class Pair:
    """A data set and a model that was fitted on it."""

    def __init__(self, folder, n_rows, id_of):
        self.folder, self.n_rows, self.id_of = folder, n_rows, id_of
        self.data, self.model = folder / "data", folder / "model"
        self.victims = np.random.default_rng(0).choice(n_rows, (2 * ROUNDS + 1, N_CORRECTED + N_DELETED), replace=False)

    def make(self):
        self.folder.mkdir(parents=True)
        for start in range(0, self.n_rows, FILE_ROWS):
            self.ingest(frame(np.arange(start, min(self.n_rows, start + FILE_ROWS)), self.id_of, start), start)
        sh.fit_files(sh.RidgeHashLDL(), self.data, store=self.model)

    def ingest(self, rows, name, **options):
        path = self.folder / f"{name}.parquet"
        rows.to_parquet(path)
        sh.ingest(path, self.data, **options)
        path.unlink()

    def change(self, step):
        """The corrected and the deleted rows are spread over the whole data set."""
        corrected, deleted = np.split(self.victims[step], [N_CORRECTED])
        added = self.n_rows + step * N_ADDED + np.arange(N_ADDED)
        self.ingest(frame(np.concatenate([corrected, added]), self.id_of, step + 1), f"change-{step}", replace=True)
        sh.read(self.data).delete(self.id_of(deleted))

    def sync(self):
        """Opening the model is timed too, since a nightly job finds nothing in a cache."""
        synced = sh.load(self.model).sync(self.data)
        assert synced == sh.Synced(added=N_ADDED, replaced=N_CORRECTED, deleted=N_DELETED)

    def timings(self, step, prepare_cache):
        """Return the time of a change to the data set, and that of the sync which takes it in."""
        prepare_cache(self.data)
        changing, _ = timed(self.change, step)
        prepare_cache(self.folder)
        return changing, timed(self.sync)[0]


def pairs_in(folder, size):
    return {kind: [Pair(folder / f"{kind}-{n}", n, id_of) for n in (size // 10, size)] for kind, id_of in KINDS.items()}


def measure(pairs):
    sizes = [f"{pair.n_rows:,} rows" for pair in pairs["text"]]
    heading("Taking in 1000 changed rows", "Ids", "Work", "File cache", *sizes, "Ratio")
    for kind, both in pairs.items():
        for pair in both:
            pair.timings(0, remember)
        for cache, prepare, first in (("warm", remember, 1), ("cold", forget, 1 + ROUNDS)):
            rounds = [[pair.timings(step, prepare) for pair in both] for step in range(first, first + ROUNDS)]
            changing, syncing = np.median(rounds, axis=0).T
            for work, (small, large) in {"`sync`": syncing, "`ingest(replace=True)` and `delete`": changing}.items():
                row(kind, work, cache, duration(small), duration(large), times(large / small))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        made = pairs_in(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 10_000_000)
        for pair in (pair for both in made.values() for pair in both):
            pair.make()
        measure(made)
