"""Score single instances, for the estimators of bags."""

from collections.abc import Callable
from functools import partial

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.types import Matrix, Result
from streamhash.arrays.values import as_features, require_finite
from streamhash.index.snapshot import Snapshot
from streamhash.runtime.blocks import Column
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import map_rows


def score_instances(
    snapshot: Snapshot, bags: BagReader, score: Callable[[Matrix], np.ndarray], row_bytes: int
) -> Result:
    """Apply a function to blocks of the bags' instances, for each of which it takes `row_bytes`."""
    output, names = Output(snapshot.manifest.n_labels, np.float64), snapshot.manifest.description["label_names"]
    return map_rows(Column(bags.inner, as_features), partial(_checked, score), output, "Scoring", row_bytes, names)


def _checked(score: Callable[[Matrix], np.ndarray], instances: Matrix) -> np.ndarray:
    require_finite(instances, "instances")
    return score(instances)
