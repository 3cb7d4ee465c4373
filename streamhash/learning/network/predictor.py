"""From raw rows to a network's predictions, and to what rows are compared by."""

from typing import Any, Self

import numpy as np

from streamhash.arrays.types import Arrays, Block
from streamhash.learning.network.ensemble import Ensemble
from streamhash.learning.network.inputs import Inputs, Prepared


class Predictor:
    """Prepares rows with `inputs`, and predicts with an `ensemble`."""

    def __init__(self, inputs: Inputs, ensemble: Ensemble) -> None:
        self.inputs, self.ensemble = inputs, ensemble

    def batches(self, block: Block, n_rows: int) -> list[slice]:
        """Cut a block into one or more batches that are as much work as this many rows."""
        return [slice(start, start + n_rows) for start in range(0, max(1, block.shape[0]), n_rows)]

    def content(self, block: Block) -> Prepared:
        """Return what rows are compared by. Its first dense columns stand for the numeric ones."""
        return self.inputs.prepare(block)

    def predict(self, block: Block) -> tuple[np.ndarray, Prepared]:
        """Return the rows' predictions, and their content."""
        rows = self.inputs.prepare(block)
        return self.ensemble.predict(rows), rows

    def arrays(self) -> Arrays:
        """Return all that has been learned."""
        return self.inputs.arrays() | self.ensemble.arrays()

    def spec(self) -> dict[str, Any]:
        """Return the JSON that is stored with the arrays."""
        return self.ensemble.spec()

    @classmethod
    def rebuild(cls, spec: dict[str, Any], arrays: Arrays) -> Self:
        """Make the predictor again from what was stored."""
        return cls(Inputs.rebuild(arrays), Ensemble.rebuild(spec, arrays))
