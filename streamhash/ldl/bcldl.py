"""The two estimators of Wang and Geng, "Binary Coding based Label Distribution Learning" (IJCAI 2018)."""

from functools import partial
from typing import Any

import numpy as np

from streamhash.arrays.readers import Reader
from streamhash.arrays.values import as_features
from streamhash.errors import whole_number
from streamhash.estimators.base import generator
from streamhash.hashing import bcldl
from streamhash.hashing.linear import HashFunction
from streamhash.index.codes import MAX_BITS
from streamhash.index.snapshot import Snapshot
from streamhash.index.table import label_table
from streamhash.ldl.base import HashedLDL
from streamhash.learning.sampling import pick_rows, take_sample
from streamhash.runtime.blocks import Column
from streamhash.runtime.resources import memory_budget
from streamhash.runtime.results import Mapped, RowJob
from streamhash.runtime.rows import Rows


class _BinaryCoding(HashedLDL):
    max_samples: int | None
    random_state: Any
    _most_bits = MAX_BITS

    def _check_params(self) -> int:
        generator(self.random_state)
        if self.max_samples is not None:
            whole_number("max_samples", self.max_samples, 1)
        return bcldl.passes(whole_number("n_bits", self.n_bits, 1, self._most_bits))

    def _learn(self, rows: Rows) -> tuple[HashFunction, dict[str, Any]]:
        if self.max_samples is None or self.max_samples >= rows.n:
            rows.keep("features")
            return bcldl.learn(rows, int(self.n_bits)), {}
        size, column = int(self.max_samples), rows.columns["features"]
        needed = size * (column.row_bytes + rows.columns["labels"].row_bytes)
        if needed > memory_budget() / 2 and not column.reader.sparse:
            raise ValueError(
                f"A sample of {size} rows takes {needed / 1e6:.0f} MB, over half the budget of "
                f"{memory_budget() / 1e6:.0f} MB. Lower max_samples, or raise streamhash.memory."
            )
        features, labels = take_sample(rows, pick_rows(rows.n, size, generator(self.random_state)))
        with Rows(
            {"features": Column(Reader(features), as_features), "labels": Column(Reader(labels), np.asarray)}
        ) as few:
            return bcldl.learn(few, int(self.n_bits)), {}


class BCLDL(_BinaryCoding):
    """Learns bits that give similar distributions similar codes, and predicts the mean of Hamming neighbours.

    A fit makes about one pass over the rows for each of the `n_bits` (1 to 4096). With `max_samples`, the bits
    are learned from that many rows, drawn with `random_state` and held in memory, and the data is read twice.
    A prediction averages `n_neighbors` rows; rows tied at the last distance share the places left.
    """

    def __init__(
        self,
        *,
        n_bits: int = 64,
        n_neighbors: int = 20,
        max_samples: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_bits = n_bits
        self.n_neighbors = n_neighbors
        self.max_samples = max_samples
        self.random_state = random_state

    def _check_params(self) -> int:
        whole_number("n_neighbors", self.n_neighbors, 1)
        return super()._check_params()

    def _neighbours(self, snapshot: Snapshot) -> int:
        return whole_number("n_neighbors", self.n_neighbors, 1)


def _look_up(hasher: HashFunction, table: np.ndarray, features: Any) -> np.ndarray:
    return table.take(hasher(features)[:, 0].view(np.int64), axis=0)


class BCTable(_BinaryCoding):
    """BC-LDL with 1 to 16 bits and a table of each code's mean distribution, so a prediction is one look-up.

    A code that no row has takes the mean of the rows at the nearest distance. The table follows additions and
    deletions. `max_samples` and `random_state` are as for `BCLDL`.
    """

    _most_bits = 16

    def __init__(self, *, n_bits: int = 8, max_samples: int | None = None, random_state: Any = 0) -> None:
        self.n_bits = n_bits
        self.max_samples = max_samples
        self.random_state = random_state

    def _neighbours(self, snapshot: Snapshot) -> int:
        return 1

    def _predictor(self, snapshot: Snapshot) -> RowJob:
        table = snapshot.derive("table", label_table)
        return Mapped(partial(_look_up, self._learned(snapshot), table), table.shape[1], np.float64)
