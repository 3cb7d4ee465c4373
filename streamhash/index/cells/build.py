"""Decide whether a store gets cells, build them, and measure how far a search of them must go.

For that calibration, some stored rows are queries. An exact search finds in which cells their nearest rows lie. That
tells the recall of a search that stops after any number of cells, for every k at once. A new query has no copies or
near copies, which are easy to find. So the recall is measured without the rows within each of a few distances, and the
least counts. Many near copies also draw centres to themselves, and then those cells are left out too.

Cells keep their centres and their calibration while few rows have been added, and those fit the centres. Only the pages
of the added rows are then written, all of them anew each time, so that a cell lies in two places at most.
"""

import logging
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import offsets_of, sorted_by, split_among
from streamhash.errors import StoreError
from streamhash.index.cells.pages import Directory
from streamhash.index.cells.search import CellSearch, Effort, Walk
from streamhash.index.cells.sort import Centres, learn_centres, min_summed, sample_size, write_pages
from streamhash.index.rows import n_votes, n_words
from streamhash.index.shards import COLLAPSE, n_codes
from streamhash.kernels.centres import rank_centres
from streamhash.kernels.hits import N_ROWS
from streamhash.kernels.jit import frozen
from streamhash.kernels.pages import DISTANCE, PAGE, QUERY, Pages
from streamhash.kernels.rounds import count_found
from streamhash.kernels.tiles import to_tiles
from streamhash.runtime import cache, progress
from streamhash.runtime.budget import current_budget, release_freed_memory
from streamhash.runtime.executors import Executor
from streamhash.storage import log
from streamhash.storage.change import Change
from streamhash.storage.groups import GroupWriter
from streamhash.storage.manifest import Cells, Manifest
from streamhash.storage.segments import Segmenting
from streamhash.storage.snapshot import Snapshot, Wanted

logger = logging.getLogger(__name__)

MIN_ROWS = 100_000  # fewer are scanned in about the time that it takes to plan a search of cells
MAX_ROWS = (1 << 32) - 1  # cells number their rows in 32 bits
_MAX_TABLE_BITS = 16  # with codes this short, a tree holds every one that occurs in a megabyte
_MAX_UNCOVERED = 0.02  # scanning this share of the rows takes about as long as an exact search of good cells
_MAX_DELETED = 0.2  # beyond this share, passing over deleted rows slows a search of cells by half
_MAX_ADDED = 0.125  # cells are built afresh once the added rows exceed this share of the others,
_MAX_MISFIT = 0.0025  # or have raised the mean distance of all rows from their centres by this share

N_QUERIES = 2048
_KS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512])
_DEPTH = 640  # the rows that a query looks for, so that enough are mostly left without its copies
_CUTS = np.array([-1, 0, 0.2, 0.35, 0.5])  # shares of the distance of the last of those; the first leaves out no row
_RANKS = 2 ** np.arange(6)  # of the centres around a row, between which the gaps are compared
_STANDING_OUT = 1.05  # how much wider than a later gap one may be by chance
_PROBES_STEP = 1.04  # each number of cells that is tried is this many times the one before
_MARGIN = 3  # standard errors, which are taken off a measured recall
_N_PAIRED = 512  # the queries that are paired with each other to estimate what an exact search compares
_HIT_BYTES = 200  # for each neighbour, a query holds several hits in a few copies
_MIN_BATCH = 16
_MAX_TASKS = 8  # on a cluster, each task reads most of the pages


class Calibration(NamedTuple):
    """What was measured. A store keeps each field as an array."""

    # The numbers of neighbours and of cells that were tried.
    ks: np.ndarray
    probes: np.ndarray
    recalls: np.ndarray  # for each of both, a lower bound on the mean recall
    # For each k, the median and the greatest distance of a query's k-th neighbour.
    median_limits: np.ndarray
    max_limits: np.ndarray
    shares: np.ndarray  # for each limit, the share of the rows that an exact search compares

    @classmethod
    def of(cls, snapshot: Snapshot, cells: Cells) -> "Calibration":
        """Take the calibration from the directory, once for each commit."""
        fields = itemgetter(*cls._fields)
        return snapshot.for_commit("calibration", lambda: cls(*fields(Directory.of(snapshot, cells).arrays)))

    def exact_share(self, k: int) -> float:
        """Return the share of the rows that an exact search for k compares. Beyond the ks, it is that of the last."""
        return float(self.shares[self.median_limits[np.searchsorted(self.ks[:-1], k)]])

    def enough_for(self, recall: float, least_k: int, greatest_k: int) -> tuple[int, int] | None:
        """Return the number of cells that give a recall for a range of k, and the usual limit, if that is known."""
        first, last = np.searchsorted(self.ks, least_k, "right") - 1, np.searchsorted(self.ks, greatest_k)
        enough = (self.recalls[first : last + 1] >= recall).all(axis=0)
        if last == len(self.ks) or not enough.any():
            return None
        return int(self.probes[enough.argmax()]), int(self.max_limits[last])


def calibrate(executor: Executor, snapshot: Snapshot, centres: Centres, queries: np.ndarray) -> Calibration:
    """Calibrate the cells of a snapshot on the codes of some of its rows, which the centres were not learned from."""
    n_cells = len(centres.codes)
    probes = np.unique(np.geomspace(1, n_cells, int(np.log(n_cells) / np.log(_PROBES_STEP))).round().astype(np.int64))
    measure = partial(_measure, snapshot, probes, _n_own_cells(centres, queries))
    if executor.remote:
        measured = executor.map("calibrate", measure, np.array_split(queries, min(executor.slots, _MAX_TASKS)), 0)
    else:
        measured = [measure(queries)]
    limits = np.concatenate([limits for limits, _ in measured])
    counts = np.maximum((limits >= 0).sum(axis=0), 1)[:, :, None]  # the queries that had k rows left after each cut
    means, mean_squares = np.sum([sums for _, sums in measured], axis=0) / counts
    errors = np.sqrt(np.maximum(mean_squares - means**2, 0) / counts)
    # Where no query missed a row the error is 0, but one more query could have.
    recalls = (means - _MARGIN * np.maximum(errors, 1 / counts)).min(axis=0)
    maxima = np.maximum.accumulate(limits.max(axis=(0, 1)))
    medians = np.median(np.maximum.accumulate(limits[:, 0], axis=1), axis=0).astype(np.int64)
    shares = _compared_shares(centres, queries[:_N_PAIRED], snapshot.manifest.n_bits)
    return Calibration(_KS, probes, recalls, medians, maxima, shares)


def _n_own_cells(centres: Centres, codes: np.ndarray) -> int:
    """Return how many of the centres nearest to a stored row are there because of its near copies.

    Around a new query, the gap after the i-th nearest centre is about 1 / i of a unit that does not fall as i rises.
    """
    distances = rank_centres(frozen(to_tiles(centres.codes)), frozen(codes), _RANKS[-1])[:, _RANKS - 1, 1].mean(axis=0)
    units = np.diff(distances) / [np.sum(1 / np.arange(*ranks)) for ranks in pairwise(_RANKS)]
    stand_out = units > _STANDING_OUT * np.minimum.accumulate(units[::-1])[::-1]
    return int(_RANKS[1:][stand_out].max(initial=1)) - 1


class _Recalls(Walk):
    """Keeps the hits, and then counts in which cells they lie."""

    def __init__(self, search: CellSearch, codes: np.ndarray, first: int, probes: np.ndarray, n_own: int) -> None:
        super().__init__(search, codes, first)
        self._steps, self._n_own = probes.searchsorted(np.arange(self.directory.n_cells), "right"), n_own
        self._taken: list[np.ndarray] = []
        self.limits: list[np.ndarray] = []
        self.sums = np.zeros((2, len(_CUTS), len(_KS), len(probes)), np.int64)

    def take(self, pages: Pages, hits: np.ndarray) -> None:
        # A code that very many rows share is hit many times in one page. Those hits become one.
        differs = [hits[1:, column] != hits[:-1, column] for column in (PAGE, QUERY, DISTANCE)]
        firsts = np.flatnonzero(np.r_[True, np.logical_or.reduce(differs)])
        joined = hits.take(firsts, axis=0)
        joined[:, N_ROWS] = np.add.reduceat(hits[:, N_ROWS], firsts)
        self._taken.append(joined)

    def finish(self) -> None:
        queries, hits = self.state.queries, np.concatenate(self._taken)
        hits = hits.compress(hits[:, DISTANCE] <= self.state.limits[hits[:, QUERY]], axis=0)
        order, starts = sorted_by(hits[:, QUERY], len(queries))
        for number, (start, stop) in enumerate(pairwise(starts)):
            query, own = queries[number : number + 1], hits.take(order[start:stop], axis=0)
            limits = count_found(self.directory.map, query, own, self._steps, _CUTS, self._n_own, _KS, self.sums)
            self.limits.append(limits)


def _measure(snapshot: Snapshot, probes: np.ndarray, n_own: int, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's limit for each cut and k, and the sums of their recalls and of the squares of those."""
    n_bits = snapshot.manifest.n_bits
    search = CellSearch(snapshot, Effort.exact(_DEPTH, n_bits), None, every_row=True)
    row_bytes = search.effort.row_bytes(n_bits, listed=False) + _HIT_BYTES * _DEPTH
    step = max(_MIN_BATCH, current_budget().search_state // row_bytes)
    limits, sums = [], np.zeros((2, len(_CUTS), len(_KS), len(probes)), np.int64)
    for batch in np.split(queries, range(step, len(queries), step)):
        for walk in search.run(_Recalls, batch, probes, n_own):
            limits += walk.limits
            sums += walk.sums
    return np.array(limits), sums / np.array([_KS, _KS**2])[:, None, :, None]


def _compared_shares(centres: Centres, codes: np.ndarray, n_bits: int) -> np.ndarray:
    """A query is compared with a row if their distances from the row's centre differ by no more than the limit."""
    cells = centres.cells_of(codes)
    radii, pairs = centres.radii_of(codes, cells).astype(np.int64), np.zeros(n_bits + 1, np.int64)
    for shift in range(1, len(codes)):
        gaps = np.abs(centres.radii_of(np.roll(codes, shift, axis=0), cells) - radii)
        pairs += np.bincount(gaps, minlength=n_bits + 1)
    return pairs.cumsum() / pairs.sum()


class Base(NamedTuple):
    """What the last full build made: the first segments, parts and pages of the cells, and which sums it kept."""

    n_segments: int
    n_parts: int
    n_pages: int
    n_votes: int
    min_summed: int


def lasting_base(snapshot: Snapshot) -> Base | None:
    """Return the base, if new cells can keep its pages. No deleted row may stay in those, or in a centre."""
    manifest, cells = snapshot.manifest, snapshot.manifest.cells
    if cells is None or "base" not in cells.directory.arrays:
        return None
    base = Base(*Directory.of(snapshot, cells).arrays["base"].tolist())
    whole = {one.group.path: one.size for one in manifest.segments[: base.n_segments] if not one.deleted}
    lasts = (
        list(whole) == list(cells.segments)[: base.n_segments]
        and manifest.size <= (1 + _MAX_ADDED) * sum(whole.values())
        and (base.n_votes, base.min_summed) == (n_votes(manifest), min_summed(snapshot))
    )
    return base if lasts else None


def may_have_cells(n_bits: int, n_rows: int) -> bool:
    return n_rows >= MIN_ROWS and n_bits > _MAX_TABLE_BITS


def _deserves_cells(manifest: Manifest) -> bool:
    """Say whether a store is large enough for cells, and has more distinct codes than its trees are best for."""
    n_distinct = sum(map(n_codes, manifest.segments))
    return may_have_cells(manifest.n_bits, manifest.size) and COLLAPSE * n_distinct > manifest.size


def _segments_to_cover(manifest: Manifest) -> dict[str, int]:
    """Return the paths and the sizes of the segments that new cells would cover."""
    ends = np.cumsum([segment.size for segment in manifest.segments])
    return {one.group.path: one.size for one, end in zip(manifest.segments, ends, strict=True) if end <= MAX_ROWS}


def needs_compacting(manifest: Manifest) -> bool:
    """Say whether searches would gain much from new cells, as many rows have been added or deleted since the last."""
    if not _deserves_cells(manifest):
        return False
    if manifest.cells is None:
        return True
    covered, in_cells = _rank(manifest, manifest.cells)[0], sum(manifest.cells.segments.values())
    return manifest.size - covered > _MAX_UNCOVERED * manifest.size or covered < (1 - _MAX_DELETED) * in_cells


def _rank(manifest: Manifest, cells: Cells) -> tuple[int, int]:
    """Rank cells by the rows that they cover, and then by how few others they hold."""
    covered = sum(segment.live for segment in manifest.segments if segment.group.path in cells.segments)
    return covered, -sum(cells.segments.values())


def cover_with_cells(change: Change, executor: Executor, segmenting: Segmenting) -> None:
    """Give a store the cells that it deserves. Its segments have no deleted rows."""
    manifest = change.draft.manifest
    cells, base = manifest.cells, lasting_base(change.draft)
    if _deserves_cells(manifest) and not (cells and base and cells.segments == _segments_to_cover(manifest)):
        cells = _write_cells(executor, segmenting, change, base)

    def with_best_cells(draft: Snapshot) -> Manifest:
        """Another compaction may have come first, and its cells may be the more recent."""
        rivals = [one for one in (cells, draft.manifest.cells) if one and _deserves_cells(draft.manifest)]
        return replace(draft.manifest, cells=max(rivals, key=partial(_rank, draft.manifest), default=None))

    change.apply(with_best_cells)


def _write_cells(executor: Executor, segmenting: Segmenting, change: Change, base: Base | None) -> Cells:
    writer, files = change.writer, change.writer.files
    draft = change.draft.apart()
    executor = Executor() if files.in_memory else executor
    log.lay_out_folder(files, log.CELLS)
    try:
        cells = base and _extend(executor, segmenting, draft, writer, base)
        return cells or _build(executor, segmenting, draft, writer)
    except StoreError:
        newest = log.latest(files)
        if newest and newest.fence > writer.began:
            raise log.outlived(files) from None
        raise


def _extend(
    executor: Executor, segmenting: Segmenting, draft: Snapshot, writer: GroupWriter, base: Base
) -> Cells | None:
    """Give the rows that came after the base their pages, or return None if they do not fit its centres."""
    cells, covered = draft.manifest.cells, _segments_to_cover(draft.manifest)
    assert cells
    arrays, parts = Directory.of(draft, cells).arrays, []
    added = draft.with_segments(draft.manifest.segments[base.n_segments : len(covered)])
    if added.size:
        centres, n_before = Centres.around(arrays["centres"], arrays["hubs"]), sum(covered.values()) - added.size
        sample = _sample(executor, added, sample_size(added.size, centres.codes.shape[1]))
        (radius,) = arrays["mean_radius"]
        if (centres.mean_radius(sample) - radius) * added.size > _MAX_MISFIT * radius * n_before:
            return None
        parts = write_pages(executor, segmenting, added, writer, centres, sample, n_before)
    table = np.concatenate([arrays["table"][: base.n_pages], *(rows for _, rows in parts)])
    groups = (*cells.parts[: base.n_parts], *(group for group, _ in parts))
    return Cells(writer.write(log.CELLS, arrays | {"table": table}), groups, covered)


def _build(executor: Executor, segmenting: Segmenting, whole: Snapshot, writer: GroupWriter) -> Cells:
    release_freed_memory()
    covered = _segments_to_cover(whole.manifest)
    snapshot = whole.with_segments(whole.manifest.segments[: len(covered)])
    n_queries = min(N_QUERIES, snapshot.size // 2)
    size = n_queries + sample_size(snapshot.size - n_queries, n_words(snapshot.manifest.n_bits))
    queries, sample = np.split(_sample(executor, snapshot, size), [n_queries])
    centres = learn_centres(sample, snapshot.size)
    logger.info("Learned %d centres for %d rows from %d", len(centres.codes), snapshot.size, len(sample))
    release_freed_memory()
    parts = write_pages(executor, segmenting, snapshot, writer, centres, sample, 0)
    release_freed_memory()
    arrays = {"centres": centres.codes, "table": np.concatenate([rows for _, rows in parts])}
    # Calibration searches the cells, so they first get a directory without it.
    draft = Cells(writer.write(log.CELLS, arrays), tuple(group for group, _ in parts), covered)
    searched = Snapshot(writer.files, replace(snapshot.manifest, segments=(), cells=draft), cache.Owner())
    with progress.hidden(), cache.hold_leftovers():
        calibration = calibrate(executor, searched, centres, queries)
    writer.discard([draft.directory])
    base = Base(len(covered), len(parts), len(arrays["table"]), n_votes(snapshot.manifest), min_summed(snapshot))
    arrays |= {"hubs": centres.hubs, "mean_radius": np.array([centres.mean_radius(queries)]), "base": np.array(base)}
    return draft._replace(directory=writer.write(log.CELLS, arrays | calibration._asdict()))


def _sample(executor: Executor, snapshot: Snapshot, size: int) -> np.ndarray:
    """Return the shuffled codes of one row from each of `size` equal stretches. They depend on the rows alone."""
    random, segments = np.random.default_rng(0), snapshot.manifest.segments
    edges, offsets = np.arange(size + 1) * snapshot.size // size, offsets_of([one.size for one in segments])
    picks = random.integers(edges[:-1], edges[1:])
    wanted = [(segments[number].group, positions) for number, positions in split_among(picks, offsets)]
    read = partial(_read_codes, snapshot.with_segments(()))
    with progress.hidden():
        codes = executor.map("sample", read, wanted, 2 * current_budget().block)
    return np.concatenate(codes).take(random.permutation(size), axis=0)


def _read_codes(snapshot: Snapshot, wanted: Wanted) -> np.ndarray:
    return snapshot.read_rows(wanted[0], "codes", wanted[1])
