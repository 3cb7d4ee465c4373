"""Sort rows into cells: learn the centres, bring each cell's rows together out of core, and write them as pages.

The centres are learned by k-majority, which is k-means with a vote on each bit for a mean.

A bucket is a range of cells whose rows fit one task. Tasks first read ranges of segments, and deal their rows to the
buckets through temporary groups in the store, which all workers can reach. Then a task for each bucket sorts it. Where
tasks and buckets are so many that each pair would pass only a few rows, the dealing takes several rounds.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import ceil_div, offsets_of, pack, rows_in, sorted_by
from streamhash.index.rows import MAX_BITS, n_votes, read_votes
from streamhash.index.shards import running_total
from streamhash.kernels import pages as layout
from streamhash.kernels import tree
from streamhash.kernels.centres import nearest_centres, rank_centres, take_majorities
from streamhash.kernels.jit import frozen
from streamhash.kernels.tiles import LANES, empty_tiles, to_tiles
from streamhash.runtime import progress
from streamhash.runtime.executors import Executor
from streamhash.runtime.threads import in_threads, thread_count
from streamhash.storage.groups import Group, GroupWriter, checksum, read_checked
from streamhash.storage.log import CELLS
from streamhash.storage.segments import Segmenting
from streamhash.storage.snapshot import Snapshot

logger = logging.getLogger(__name__)

# More cells have fewer rows to compare, but take longer to rank and to build.
_CELLS_PER_ROOT = 4  # times the square root of the number of distinct codes
_ROUNDS = 5
_CODES_PER_CENTRE, _MIN_CODES_PER_CENTRE = 24, 8
_MAX_SAMPLE_BYTES = 16 << 20

# Multiples of the square root of the number of cells. Trying every centre would spare a search under 2% of its rows.
_HUBS_PER_ROOT, _SHORTLIST_PER_ROOT = 2, 8

_MAX_PARCELS = 1 << 18  # bounds the lists that the client holds, and the number of reads in a round
_MIN_FAN_OUT = 16
_OUTER_GROUPS = 512  # on 100 million codes, a query then reads a quarter of what whole cells would take
_SLACK = 1.25  # a bucket's size is estimated from a sample, so it may turn out this much larger before it is split

Part = tuple[Group, np.ndarray]  # a group of pages that has been written, with its rows of the table of pages


def _whole_tiles(count: float) -> int:
    return LANES * max(1, round(count / LANES))


def _n_cells(n_codes: float) -> int:
    return _whole_tiles(_CELLS_PER_ROOT * math.sqrt(n_codes))


def sample_size(n_rows: int, n_words: int) -> int:
    """Return how many codes the centres for this many rows are learned from."""
    return min(n_rows, _CODES_PER_CENTRE * _n_cells(n_rows), _MAX_SAMPLE_BYTES // (8 * n_words))


class Centres(NamedTuple):
    """The centres of the cells, and a quick way to a near one.

    A code finds the nearest of a few hubs, and then the nearest centre on that hub's shortlist. Now and then that is
    not the nearest of all, which can cost a search some time but no row. Searches rely on equal codes getting one cell.
    """

    codes: np.ndarray
    hubs: np.ndarray
    shortlists: np.ndarray

    @classmethod
    def around(cls, codes: np.ndarray, hubs: np.ndarray) -> "Centres":
        """Give each hub a shortlist of the centres nearest to it."""
        length = min(len(codes), _whole_tiles(_SHORTLIST_PER_ROOT * math.sqrt(len(codes))))
        ranked = rank_centres(frozen(to_tiles(codes)), frozen(hubs), length)
        return cls(codes, hubs, ranked[:, :, 0].copy())

    def cells_of(self, codes: np.ndarray) -> np.ndarray:
        order, starts = sorted_by(_nearest(self.hubs, codes), len(self.hubs))
        cells = np.empty(len(codes), np.int64)
        in_order = frozen(codes.take(order, axis=0))
        cells[order] = nearest_centres(in_order, starts, frozen(self.shortlists), frozen(self.codes))
        return cells

    def radii_of(self, codes: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the distance of each code from the centre of its cell."""
        differences = np.bitwise_count(codes ^ self.codes.take(cells, axis=0))
        return np.einsum("ij->i", differences, dtype=np.uint16)  # `sum` is slow along a short axis

    def mean_radius(self, codes: np.ndarray) -> float:
        """Return the mean of those distances, which tells how well the centres fit some codes."""
        return float(self.radii_of(codes, self.cells_of(codes)).mean())


def learn_centres(sample: np.ndarray, n_rows: int) -> Centres:
    """Learn the centres for `n_rows` rows from a shuffled sample of their codes."""
    distinct = sample[tree.find_groups(frozen(sample))[1]]
    # Where codes repeat, the store has far fewer of them than rows. The sample shows only some of those repeats.
    n_codes = n_rows * (len(distinct) / len(sample)) ** 2
    count = min(_n_cells(n_codes), _whole_tiles(len(distinct) / _MIN_CODES_PER_CENTRE))
    hubs = np.resize(distinct, (_whole_tiles(_HUBS_PER_ROOT * math.sqrt(count)), sample.shape[1]))
    for_hubs = distinct[: 2 * _CODES_PER_CENTRE * len(hubs)]
    for _ in range(_ROUNDS):
        _move(hubs, for_hubs, _nearest(hubs, for_hubs))
    centres = np.resize(distinct, (count, sample.shape[1]))
    step = ceil_div(len(distinct), thread_count())
    shares = [distinct[start : start + step] for start in range(0, len(distinct), step)]
    for _ in range(_ROUNDS):
        cells_of = Centres.around(centres, hubs).cells_of
        _move(centres, distinct, np.concatenate(in_threads(cells_of, shares)))
    # A query's cells then tend to lie side by side, and can be read together.
    return Centres.around(centres[sorted_by(_nearest(hubs, centres), len(hubs))[0]], hubs)


def _nearest(centres: np.ndarray, codes: np.ndarray) -> np.ndarray:
    every_centre = frozen(np.arange(len(centres), dtype=np.int32)[None])
    return nearest_centres(frozen(codes), np.array([0, len(codes)], np.int64), every_centre, frozen(centres))


def _move(centres: np.ndarray, codes: np.ndarray, owners: np.ndarray) -> None:
    take_majorities(frozen(codes), *sorted_by(owners, len(centres)), centres)


def min_summed(snapshot: Snapshot) -> int:
    """Return how many rows a group must have for the cells to keep the sums of its votes.

    In an object store they keep all, so that near rows share a request. Elsewhere that would only take room.
    """
    return 1 if snapshot.files.remote and n_votes(snapshot.manifest) else 2


class _Groups(NamedTuple):
    """Groups of rows with equal codes. `rows` has the rows of each in turn."""

    codes: np.ndarray
    sums: np.ndarray
    rows: np.ndarray
    cells: np.ndarray
    radii: np.ndarray
    sizes: np.ndarray

    @property
    def summed(self) -> np.ndarray:
        """Which groups have `sums`: all, or else those with several rows."""
        return self.sizes > (len(self.sums) < len(self.sizes))

    def reordered(self, order: np.ndarray) -> "_Groups":
        codes, cells, radii, sizes = (one.take(order, 0) for one in (self.codes, self.cells, self.radii, self.sizes))
        rows = order if len(self.rows) == len(codes) else rows_in(offsets_of(self.sizes)[order], sizes)
        summed = self.summed
        sums = self.sums.take(offsets_of(summed)[order[summed[order]]], axis=0) if len(self.sums) else self.sums
        return _Groups(codes, sums, self.rows[rows], cells, radii, sizes)


class _Sorting(NamedTuple):
    """What all tasks share. The snapshot's manifest lists no segments, as each task is given its own."""

    snapshot: Snapshot
    writer: GroupWriter
    centres: Centres
    buckets: np.ndarray  # the bucket of each cell


class _Range(NamedTuple):
    """Some rows of a segment. The cells number the segment's rows from `offset`."""

    group: Group
    offset: int
    start: int
    stop: int


class _Parcel(NamedTuple):
    """The groups that one task has dealt to one range of buckets: their bytes, array after array, in a file."""

    path: str
    start: int
    checksum: int
    n_groups: int
    n_sums: int
    n_rows: int


_Source = _Range | list[_Parcel]  # what one task takes up: rows in the first round, and then parcels


def _unpack(job: _Sorting, parcel: _Parcel) -> Iterator[np.ndarray]:
    kinds = [
        (np.uint64, (parcel.n_groups, job.centres.codes.shape[1])),
        (np.float64, (parcel.n_sums, n_votes(job.snapshot.manifest))),
        (np.uint32, (parcel.n_rows,)),
        (np.uint32, (parcel.n_groups,)),
        (np.uint16, (parcel.n_groups,)),
        (np.uint8, (parcel.n_groups,)),
    ]
    ends = [0, *accumulate(math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in kinds)]
    content = np.empty(ends[-1], np.uint8)
    read_checked(job.writer.files, parcel.path, parcel.start, content, 0, parcel.checksum)
    for (dtype, shape), (start, stop) in zip(kinds, pairwise(ends), strict=True):
        yield content[start:stop].view(dtype).reshape(shape)


def _read(job: _Sorting, source: _Source) -> _Groups:
    """Join some parcels, or else group some rows and find each group's cell."""
    if isinstance(source, list):
        return _Groups(*map(np.concatenate, zip(*(_unpack(job, parcel) for parcel in source), strict=True)))
    codes = frozen(job.snapshot.read_range(source.group, "codes", source.start, source.stop))
    owners, firsts = tree.find_groups(codes)
    counts = np.bincount(owners)
    positions = source.start + tree.list_members(owners, running_total(counts))
    distinct = codes.take(firsts, axis=0)
    cells = job.centres.cells_of(distinct)
    radii = job.centres.radii_of(distinct, cells)
    # A code with more rows than a group can have gets full groups, and then one with the rest.
    repeats = (counts + layout.MAX_GROUP_ROWS - 1) // layout.MAX_GROUP_ROWS
    sizes = np.full(repeats.sum(), layout.MAX_GROUP_ROWS, np.uint8)
    sizes[np.cumsum(repeats) - 1] = counts - layout.MAX_GROUP_ROWS * (repeats - 1)
    summed = sizes >= min_summed(job.snapshot)
    return _Groups(
        codes=np.repeat(distinct, repeats, axis=0),
        sums=_sums(job.snapshot, source.group, positions[np.repeat(summed, sizes)], sizes[summed]),
        rows=positions.astype(np.uint32) + np.uint32(source.offset),
        cells=np.repeat(cells.astype(np.uint32), repeats),
        radii=np.repeat(radii, repeats),
        sizes=sizes,
    )


def _sums(snapshot: Snapshot, group: Group, positions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    if not (n_votes(snapshot.manifest) and len(sizes)):
        return np.empty((len(sizes), n_votes(snapshot.manifest)))
    votes = read_votes(snapshot.manifest, partial(snapshot.read_rows, group, positions=positions))
    return tree.sum_groups(frozen(votes), frozen(np.arange(len(positions), dtype=np.int32)), running_total(sizes))


def write_pages(
    executor: Executor,
    segmenting: Segmenting,
    snapshot: Snapshot,
    writer: GroupWriter,
    centres: Centres,
    sample: np.ndarray,
    first_row: int,
) -> list[Part]:
    """Write the rows of a snapshot as pages, numbered from `first_row`. A sample of their codes tells the sizes."""
    segments, max_rows = snapshot.manifest.segments, segmenting.max_rows
    rows_before = offsets_of(np.bincount(centres.cells_of(sample), minlength=len(centres.codes)))[:-1]
    n_buckets = ceil_div(snapshot.size, min(max_rows, ceil_div(snapshot.size, executor.slots)))
    job = _Sorting(snapshot.with_segments(()), writer, centres, rows_before * n_buckets // (len(sample) + 1))
    sources: Sequence[_Source] = [
        _Range(segment.group, first_row + offset, start, min(start + max_rows, segment.size))
        for segment, offset in zip(segments, offsets_of([one.size for one in segments]).tolist(), strict=False)
        for start in range(0, segment.size, max_rows)
    ]
    task_bytes = segmenting.task_bytes(min(max_rows, snapshot.size))
    temporary: list[Group] = []
    with progress.progress("Building cells", 2):
        for stride in _strides(n_buckets, max(_MIN_FAN_OUT, _MAX_PARCELS // len(sources))):
            logger.info("Dealing the rows of %d tasks to %d buckets, %d to a range", len(sources), n_buckets, stride)
            dealt = executor.map("deal", partial(_deal, job, stride), sources, task_bytes)
            writer.discard(temporary)
            temporary = [group for group, _ in dealt]
            sources = _regrouped([parcels for _, parcels in dealt], int(_SLACK * max_rows))
        parts = executor.map("pages", partial(_write_part, job), sources, task_bytes)
    writer.discard(temporary)
    return parts


def _strides(n_buckets: int, fan_out: int) -> list[int]:
    """Return, for each round, how many consecutive buckets stay together."""
    strides = [1]
    while strides[0] * fan_out < n_buckets:
        strides.insert(0, strides[0] * fan_out)
    return strides


def _deal(job: _Sorting, stride: int, source: _Source) -> tuple[Group, dict[int, _Parcel]]:
    groups = _read(job, source)
    targets = job.buckets // stride
    order, firsts = sorted_by(targets[groups.cells], int(targets[-1]) + 1)
    groups = groups.reordered(order)
    first_sums, first_rows = offsets_of(groups.summed)[firsts], offsets_of(groups.sizes)[firsts]
    content, end, parcels = np.empty(sum(array.nbytes for array in groups), np.uint8), 0, {}
    for target in np.flatnonzero(np.diff(firsts)).tolist():
        start = end
        own, sums, rows = (slice(*ends[target : target + 2].tolist()) for ends in (firsts, first_sums, first_rows))
        for array, entries in zip(groups, (own, sums, rows, own, own, own), strict=True):
            data = array[entries].reshape(-1).view(np.uint8)
            content[end : end + len(data)] = data
            end += len(data)
        counts = (entries.stop - entries.start for entries in (own, sums, rows))
        parcels[target] = _Parcel("", start, checksum(content[start:end]), *counts)
    group = job.writer.checked().write(CELLS, {"parcels": content})
    path = group.chunk_path("parcels")
    return group, {target: parcel._replace(path=path) for target, parcel in parcels.items()}


def _regrouped(dealt: list[dict[int, _Parcel]], max_rows: int) -> list[list[_Parcel]]:
    by_target = defaultdict(list)
    for parcels in dealt:
        for target, parcel in parcels.items():
            by_target[target].append(parcel)
    in_order = (by_target[target] for target in sorted(by_target))
    return [own[some] for own in in_order for some in pack([parcel.n_rows for parcel in own], max_rows)]


def _page_starts(start: int, stop: int) -> Iterator[int]:
    """Cut a cell's groups into pages. Most visits need only the outermost groups, so the first page is small."""
    size = _OUTER_GROUPS
    while start < stop:
        yield start
        start, size = start + size, min(4 * size, layout.MAX_PAGE_GROUPS)


def _write_part(job: _Sorting, source: _Source) -> Part:
    groups = _read(job, source)
    keys = (groups.cells.astype(np.int64) * (MAX_BITS + 1) + (MAX_BITS - groups.radii)) << 32
    keys |= np.arange(len(keys))
    keys.sort()  # several times as fast as an argsort
    groups = groups.reordered(keys & 0xFFFFFFFF)
    del keys
    ends = pairwise([0, *(np.flatnonzero(np.diff(groups.cells)) + 1).tolist(), len(groups.cells)])
    starts = [first for start, stop in ends for first in _page_starts(start, stop)]
    firsts = np.array([*starts, len(groups.cells)], np.int64)

    table = np.empty((len(starts), layout.TABLE_COLUMNS), np.uint32)
    table[:, layout.HIGH], table[:, layout.LOW] = groups.radii[starts], groups.radii[firsts[1:] - 1]
    table[:, layout.CELL], table[:, layout.N_GROUPS] = groups.cells[starts], np.diff(firsts)
    table[:, layout.N_SUMS] = np.add.reduceat(groups.summed, starts, dtype=np.int64)
    n_rows, n_words = np.add.reduceat(groups.sizes, starts, dtype=np.int64), groups.codes.shape[1]
    table[:, layout.N_TILES] = layout.page_tiles(np.diff(firsts), n_rows, n_words)

    first_tiles = offsets_of(table[:, layout.N_TILES])
    tiles = empty_tiles(first_tiles[-1], n_words)
    tiles[:] = 0
    pages = layout.views_of(tiles, first_tiles)
    layout.fill_pages(pages, firsts, frozen(groups.codes), groups.radii, groups.sizes, groups.rows)
    running = 0
    for page, (start, stop) in enumerate(pairwise(first_tiles.tolist())):
        table[page, layout.CHECKSUM] = running = checksum(tiles[start:stop], running)
    arrays = {"pages": tiles, "label_sums": groups.sums} if groups.sums.size else {"pages": tiles}
    return job.writer.checked().write(CELLS, arrays, in_pieces=bool(groups.sums.size)), table
