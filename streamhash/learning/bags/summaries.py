"""A bag as one row: the mean, the largest and the least of each numeric column, its size, and its summed words."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from streamhash.arrays.bags import BagBlock
from streamhash.kernels.jit import frozen
from streamhash.kernels.pooling import add_up_entries, summarise
from streamhash.kernels.scaling import scale_columns
from streamhash.learning.bags.instances import InstanceInputs, PreparedBags
from streamhash.learning.network.inputs import Prepared


class Summaries(NamedTuple):
    """Prepares each bag as a row. `centres` and `factors` standardise the dense part, whose first columns are means."""

    instances: InstanceInputs
    centres: np.ndarray
    factors: np.ndarray

    def prepare(self, bags: BagBlock) -> Prepared:
        """Return bags as a network of rows takes them."""
        return self.of(self.instances.prepare(bags))

    def of(self, bags: PreparedBags) -> Prepared:
        """Return the same for bags whose instances have been prepared."""
        summaries = summarise(bags.dense, len(self.instances.of_rows.numeric), bags.offsets)
        dense = np.empty_like(summaries)
        scale_columns(frozen(summaries), frozen(self.centres), frozen(self.factors), 1.0, dense)
        starts = bags.starts[bags.offsets]
        order = _order_in_rows(bags.columns, starts)
        values, kept, starts = add_up_entries(bags.values[order], bags.columns[order], starts - starts[0])
        return Prepared(
            dense, frozen(values), frozen(bags.slots[order[kept]]), starts, frozen(bags.columns[order[kept]])
        )


def _order_in_rows(columns: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the positions of the entries of CSR rows, with each row's sorted by their columns."""
    entries = np.arange(starts[0], starts[-1])
    if not len(entries):
        return entries
    rows = sparse.csr_array((entries, columns[entries], starts - starts[0]), (len(starts) - 1, int(columns.max()) + 1))
    rows.sort_indices()
    return rows.data


def learn_summaries(instances: InstanceInputs, bags: BagBlock) -> Summaries:
    """Work out the scales from some bags. A column that varies little is not blown up."""
    prepared = instances.prepare(bags)
    summaries = summarise(prepared.dense, len(instances.of_rows.numeric), prepared.offsets).astype(np.float64)
    deviations = summaries.std(axis=0)
    deviations = np.maximum(deviations, np.sqrt(np.mean(deviations**2)))
    factors = np.divide(1, deviations, out=np.zeros(len(deviations)), where=deviations > 0)
    return Summaries(instances, summaries.mean(axis=0), factors)
