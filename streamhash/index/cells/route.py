"""Divide a query between the cells and the scan."""

from typing import NamedTuple

from streamhash.index.cells.answers import CellSearch
from streamhash.index.cells.calibration import Calibration
from streamhash.index.cells.coverage import Coverage
from streamhash.index.cells.directory import pages_bytes
from streamhash.index.cells.search import Effort
from streamhash.index.ids import IdSet
from streamhash.index.shards import Shards
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.collect import EVERY_ROW
from streamhash.runtime.budget import Budget, current_budget
from streamhash.storage.manifest import Cells

_MAX_SHARE = 0.35  # a search of the cells that compares more of the rows than this is slower than the scan
_FEW_VISIBLE = 32  # if fewer than one row in this many counts, it is quicker to scan those than to pass over the others
_BEST_BATCH = 8192  # queries share the cost of bringing a page into the processor's cache, up to about this many


class Route(NamedTuple):
    """A search of the cells, if they pay, and a snapshot of the segments that are to be scanned besides."""

    cells: CellSearch | None
    scanned: Snapshot

    @property
    def row_bytes(self) -> int:
        """The memory that the search of the cells takes for one query."""
        return self.cells.row_bytes if self.cells else 0

    @property
    def max_shares(self) -> int:
        """How many tasks can share the work on one batch. With cells, tasks share the queries instead."""
        return 1 if self.cells else len(self.scanned.manifest.segments)

    @property
    def best_batch(self) -> int:
        """The number of queries up to which a larger batch is quicker, even from memory."""
        return _BEST_BATCH if self.cells else 0

    def reads_store(self, votes: bool, budget: Budget) -> bool:
        """Say whether what the query reads exceeds the cache."""
        size = Shards.of(self.scanned, votes, budget).nbytes
        if self.cells:
            size += _bytes_behind_cells(self.cells.snapshot, votes)
        return size > budget.cache


def _bytes_behind_cells(snapshot: Snapshot, votes: bool) -> int:
    def size() -> int:
        assert snapshot.manifest.cells
        labels = snapshot.stored_bytes("labels") + snapshot.stored_bytes("label_sums") if votes else 0
        return pages_bytes(snapshot.manifest.cells) + labels

    return snapshot.for_commit(("bytes behind cells", votes), size)


def nearest_route(snapshot: Snapshot, k: int, recall: float, allowed: IdSet | None = None, n_allowed: int = 0) -> Route:
    """Return the way to each query's k nearest rows, out of the `n_allowed` rows that have allowed ids."""
    cells = snapshot.manifest.cells
    if cells is None or k == 0:
        return Route(None, snapshot)
    if allowed is None:
        effort = snapshot.for_commit(("effort", k, recall), _effort, snapshot, cells, k, recall, 1)
    else:
        effort = _effort(snapshot, cells, k, recall, n_allowed / snapshot.size)
    return _route(snapshot, cells, effort, allowed)


def _effort(snapshot: Snapshot, cells: Cells, k: int, recall: float, allowed_share: float) -> Effort | None:
    """Return how far a search of the cells has to go, or None if the scan is quicker."""
    coverage, n_bits = Coverage.of(snapshot, cells), snapshot.manifest.n_bits
    visible = allowed_share * coverage.live / coverage.size
    if visible * _FEW_VISIBLE < 1:
        return None
    calibration, effort = Calibration.of(snapshot, cells), Effort.exact(k, n_bits)
    share = max(calibration.exact_share(round(k / visible)), k / visible / coverage.size)
    # A query that stops early may have passed over k hidden rows, so its k-th row may be the 2k-th of the cells.
    if recall < 1 and (enough := calibration.enough_for(recall, k, k if visible == 1 else 2 * k)):
        n_probes, usual_limit = enough
        effort = Effort(k, n_bits, n_probes, min(usual_limit, n_bits - 1))
        share = min(share, n_probes / int(calibration.probes[-1]))
    return effort if share <= _MAX_SHARE else None


def range_route(snapshot: Snapshot, radius: int) -> Route:
    """Return the way to all rows within a radius, which is no more than the number of bits."""
    cells = snapshot.manifest.cells
    if cells is None or Calibration.of(snapshot, cells).shares[radius] > _MAX_SHARE:
        return Route(None, snapshot)
    return _route(snapshot, cells, Effort(EVERY_ROW, radius, 0), None)


def _route(snapshot: Snapshot, cells: Cells, effort: Effort | None, allowed: IdSet | None) -> Route:
    coverage = Coverage.of(snapshot, cells)
    needs_mask = allowed is not None or coverage.live < coverage.size
    if effort is None or (needs_mask and coverage.mask_bytes > current_budget().search_state):
        return Route(None, snapshot)
    return Route(CellSearch(snapshot, effort, allowed), coverage.uncovered)
