"""The two estimators of Wang and Geng, "Binary Coding based Label Distribution Learning" (IJCAI 2018)."""

from functools import partial
from typing import Any

import numpy as np

from streamhash.arrays.readers import ArrayReader
from streamhash.arrays.types import Result
from streamhash.arrays.values import as_features
from streamhash.errors import whole_number
from streamhash.estimators.base import Learned, generator
from streamhash.hashing import bcldl
from streamhash.hashing.encoder import Encoder
from streamhash.index.codes import MAX_BITS
from streamhash.index.snapshot import Snapshot
from streamhash.index.table import label_table
from streamhash.ldl.base import HashedLDL
from streamhash.learning.sampling import pick_rows, take_sample
from streamhash.runtime import queries
from streamhash.runtime.blocks import Column
from streamhash.runtime.budget import current_budget
from streamhash.runtime.passes import Rows
from streamhash.runtime.planner import Output


class _BinaryCoding(HashedLDL):
    max_samples: int | None
    random_state: Any
    _most_bits = MAX_BITS

    def _check_params(self) -> None:
        generator(self.random_state)
        if self.max_samples is not None:
            whole_number("max_samples", self.max_samples, 1)
        whole_number("n_bits", self.n_bits, 1, self._most_bits)

    def _passes(self) -> int:
        return bcldl.passes(int(self.n_bits))

    def _learn(self, rows: Rows) -> Learned:
        if self.max_samples is None or self.max_samples >= rows.n:
            rows.keep("features")
            return Learned(bcldl.learn(rows, int(self.n_bits)), {})
        size, column = int(self.max_samples), rows.columns["features"]
        needed = size * (column.row_bytes + rows.columns["labels"].row_bytes)
        if needed > current_budget().total / 2 and not column.reader.sparse:
            raise ValueError(
                f"A sample of {size} rows takes {needed / 1e6:.0f} MB, over half the budget of "
                f"{current_budget().total / 1e6:.0f} MB. Lower max_samples, or raise streamhash.memory."
            )
        features, labels = take_sample(rows, pick_rows(rows.n, size, generator(self.random_state)))
        with Rows(
            {"features": Column(ArrayReader(features), as_features), "labels": Column(ArrayReader(labels), np.asarray)}
        ) as few:
            return Learned(bcldl.learn(few, int(self.n_bits)), {})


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

    def _check_params(self) -> None:
        whole_number("n_neighbors", self.n_neighbors, 1)
        super()._check_params()

    def _neighbours(self, snapshot: Snapshot) -> int:
        return whole_number("n_neighbors", self.n_neighbors, 1)


def _look_up(hasher: Encoder, table: np.ndarray, features: Any) -> np.ndarray:
    return table.take(hasher.encode(features)[:, 0].view(np.int64), axis=0)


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

    def _predict(self, snapshot: Snapshot, features: Column) -> Result:
        table = label_table(snapshot)
        if table is None:  # it does not fit the budget, and a search for one neighbour gives the same answers
            return super()._predict(snapshot, features)
        look_up, output = partial(_look_up, self._encoder(snapshot), table), Output(table.shape[1], np.float64)
        return queries.map_rows(
            features, look_up, output, "Predicting", names=snapshot.manifest.description["label_names"]
        )
