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
    cells, n_bits = snapshot.manifest.cells, snapshot.manifest.n_bits
    if cells is None or k == 0:
        return Route(None, snapshot)
    coverage = Coverage.of(snapshot, cells)
    visible = coverage.live / coverage.size * (1 if allowed is None else n_allowed / snapshot.size)
    if not _can_hide(coverage, visible, allowed):
        return Route(None, snapshot)
    calibration, effort = Calibration.of(snapshot, cells), Effort.exact(k, n_bits)
    share = max(calibration.exact_share(round(k / visible)), k / visible / coverage.size)
    # A query that stops early may have passed over k hidden rows, so its k-th row may be the 2k-th of the cells.
    if recall < 1 and (enough := calibration.enough_for(recall, k, k if visible == 1 else 2 * k)):
        n_probes, usual_limit = enough
        effort = Effort(k, n_bits, n_probes, min(usual_limit, n_bits - 1))
        share = min(share, n_probes / int(calibration.probes[-1]))
    return _route(snapshot, effort, allowed, share)


def range_route(snapshot: Snapshot, radius: int) -> Route:
    """Return the way to all rows within a radius, which is no more than the number of bits."""
    cells = snapshot.manifest.cells
    if cells is None:
        return Route(None, snapshot)
    coverage = Coverage.of(snapshot, cells)
    if not _can_hide(coverage, coverage.live / coverage.size, None):
        return Route(None, snapshot)
    return _route(snapshot, Effort(EVERY_ROW, radius, 0), None, Calibration.of(snapshot, cells).shares[radius])


def _can_hide(coverage: Coverage, visible: float, allowed: IdSet | None) -> bool:
    """Say whether enough of the cells' rows count, and whether a mask of the others fits the budget."""
    if visible == 1 and allowed is None:
        return True
    return visible * _FEW_VISIBLE >= 1 and coverage.mask_bytes <= current_budget().search_state


def _route(snapshot: Snapshot, effort: Effort, allowed: IdSet | None, share: float) -> Route:
    if share > _MAX_SHARE:
        return Route(None, snapshot)
    uncovered = snapshot.for_commit("uncovered", lambda: snapshot.with_segments(snapshot.manifest.uncovered()))
    return Route(CellSearch(snapshot, effort, allowed), uncovered)
