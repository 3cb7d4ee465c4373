"""Read the cells: their directory, the pages that it lists, which of their rows count, and the votes of those."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from streamhash.arrays.blocks import size_of
from streamhash.arrays.offsets import ceil_div, offsets_of, pack, rows_in, split_among
from streamhash.index.rows import n_votes, read_votes
from streamhash.kernels.jit import frozen
from streamhash.kernels.pages import CELL, CHECKSUM, HIGH, N_SUMS, N_TILES, Pages, views_of
from streamhash.kernels.rounds import CellMap
from streamhash.kernels.search import SERIAL_MASK
from streamhash.kernels.tiles import LANES, empty_tiles, to_tiles
from streamhash.runtime import cache
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import ProcessLock
from streamhash.storage.groups import Group, read_checked, read_group, read_packed
from streamhash.storage.ids import IdSet
from streamhash.storage.manifest import Cells, Segment
from streamhash.storage.segments import read_live
from streamhash.storage.snapshot import Snapshot, worth_reading_whole

NONE_HIDDEN = frozen(np.empty(0, np.uint8))
_MAX_READ = 4 << 20  # longer reads are no faster, and shorter ones share out better among threads
_MAX_FIRST_READS = 64  # so many requests still take one round trip
_WORTH_LOADING = 4  # once queries have asked for one part in this many, all pages are loaded if they fit the cache


class Directory:
    """The centres and the table of pages of one set of cells."""

    def __init__(self, snapshot: Snapshot, cells: Cells) -> None:
        # All that is stored in the directory, which is read at once.
        self.arrays = read_group(snapshot.files, cells.directory)
        centres, table = self.arrays["centres"], self.arrays["table"]
        owners = table[:, CELL].astype(np.int64)
        reaches = np.zeros(len(centres), np.uint16)
        np.maximum.at(reaches, owners, table[:, HIGH].astype(np.uint16))
        starts = offsets_of(np.bincount(owners, minlength=len(centres)))
        self.map = CellMap(frozen(to_tiles(centres)), reaches, starts, np.argsort(owners, kind="stable"), frozen(table))
        self.n_cells, self._n_words = centres.shape
        self._tile_bytes = 8 * self._n_words * LANES
        self._paths = [part.chunk_path("pages") for part in cells.parts]
        first_rows = offsets_of(list(cells.segments.values()))
        self._first_tiles = offsets_of(table[:, N_TILES])
        # The number of each page's first label sums. These numbers carry on from those of the rows.
        self.first_sums = first_rows[-1] + offsets_of(table[:, N_SUMS])
        part_tiles = offsets_of([part.arrays["pages"].shape[0] for part in cells.parts])
        self._part_pages = np.searchsorted(self._first_tiles, part_tiles)
        # The first number of each covered segment's rows, then of each part's label sums, and then the end.
        self.offsets = np.concatenate([first_rows[:-1], self.first_sums[self._part_pages]])
        self.pages_bytes = snapshot.stored_bytes("pages")
        self.nbytes = size_of([*self.map, self._first_tiles, self.first_sums]) + cells.directory.nbytes - table.nbytes
        self.pages_key = (snapshot.owner.name, cells.directory.path, "pages")  # of all pages, if the cache has them
        # What the directory and all pages take in the cache.
        self.loaded_bytes = self.nbytes + self.pages_bytes + self._first_tiles.nbytes + 2 * cache.ENTRY_OVERHEAD
        self._asked, self._loading = 0, ProcessLock()

    @classmethod
    def of(cls, snapshot: Snapshot, cells: Cells) -> "Directory":
        """Return the directory, through the cache."""
        return cache.fetch((snapshot.owner.name, cells.directory.path), partial(cls, snapshot, cells))

    def waves(self, snapshot: Snapshot, wanted: np.ndarray) -> Iterator[tuple[Pages, int]]:
        """Read some rising pages, as many at a time as the budget allows.

        Each wave comes with the number of the page after its last. It is overwritten by the next.
        """
        budget, files = current_budget(), snapshot.files
        self._asked += int(self.map.table[wanted, N_TILES].sum()) * self._tile_bytes
        if self._asked * _WORTH_LOADING >= self.pages_bytes and self.loaded_bytes <= budget.cache:
            with self._loading:  # tasks that start together would each load a copy
                pages = cache.fetch(self.pages_key, partial(self._load_all, snapshot))
            yield pages, len(self.map.table)
            return
        if files.max_gap and len(wanted):
            gaps = (self._first_tiles[wanted[1:]] - self._first_tiles[wanted[:-1] + 1]) * self._tile_bytes
            wanted = rows_in(wanted, np.append(np.where(gaps <= files.max_gap, np.diff(wanted), 1), 1))
        sizes = self.map.table[wanted, N_TILES].astype(np.int64)
        waves = pack(sizes.tolist(), (budget.block if files.remote else budget.wave) // self._tile_bytes)
        tiles = empty_tiles(max((sizes[wave].sum() for wave in waves), default=0), self._n_words)
        for wave in waves:
            yield self._read(snapshot, wanted[wave], tiles), int(wanted[wave.stop - 1]) + 1

    def _load_all(self, snapshot: Snapshot) -> Pages:
        cache.make_room(self.pages_bytes)
        self._asked = 0
        return self._read(snapshot, np.arange(len(self.map.table)), empty_tiles(self._first_tiles[-1], self._n_words))

    def _read(self, snapshot: Snapshot, wanted: np.ndarray, tiles: np.ndarray) -> Pages:
        """Read pages into the start of `tiles`. Consecutive pages are read and checked together."""
        table, parts = self.map.table, np.searchsorted(self._part_pages, wanted, "right") - 1
        places, first_pages = offsets_of(table[wanted, N_TILES]), self._part_pages[parts]
        offsets = (self._first_tiles[wanted] - self._first_tiles[first_pages]) * self._tile_bytes
        befores = np.where(wanted == first_pages, 0, table[wanted - 1, CHECKSUM])
        breaks = (np.diff(wanted) > 1) | (np.diff(parts) > 0) | (np.diff(offsets // _MAX_READ) > 0)
        firsts, lasts = np.flatnonzero(np.r_[True, breaks]), np.flatnonzero(np.r_[breaks, True])
        content, places_in_content = tiles.reshape(-1), places * self._tile_bytes

        def read(run: list[int]) -> None:
            part, offset, start, stop, before, after = run
            read_checked(snapshot.files, self._paths[part], offset, content[start:stop], before, after)

        starts, stops, afters = places_in_content[firsts], places_in_content[lasts + 1], table[wanted[lasts], CHECKSUM]
        runs = np.column_stack([parts[firsts], offsets[firsts], starts, stops, befores[firsts], afters]).tolist()
        snapshot.each_read(read, runs, int(stops[-1]) // len(runs))
        first_tiles = np.empty(len(table), np.int64)
        first_tiles[wanted] = places[:-1]
        return views_of(tiles, first_tiles)


def first_reads(snapshot: Snapshot) -> list[Callable[[], object]]:
    """Return calls that cache what any search of an object store begins with, to be made at once as it is opened."""
    files, manifest = snapshot.files, snapshot.manifest
    groups = [*(one.group for one in manifest.uncovered()), *(one.deleted for one in manifest.segments if one.deleted)]
    reads: list[Callable[[], object]] = [partial(read_packed, files, one) for one in groups if one.is_packed]
    if manifest.cells:
        reads.insert(0, partial(Directory.of, snapshot, manifest.cells))
    return reads[:_MAX_FIRST_READS] if files.remote else []


class Coverage:
    """The covered segments of one commit."""

    def __init__(self, snapshot: Snapshot, cells: Cells) -> None:
        present = {segment.group.path: segment for segment in snapshot.manifest.segments}
        # Those that the cells name, with None for any that is gone.
        self.segments: list[Segment | None] = [present.get(path) for path in cells.segments]
        # The number in the cells of each one's first row, and last the number of rows in the cells.
        self.offsets = offsets_of(list(cells.segments.values()))
        self.size, self.live = int(self.offsets[-1]), sum(segment.live for segment in self.segments if segment)
        self.mask_bytes = ceil_div(self.size, 8)  # the size of a mask of hidden rows
        # A snapshot of the commit's other segments.
        self.uncovered = snapshot.with_segments(snapshot.manifest.uncovered())
        groups = [*(segment and segment.group for segment in self.segments), *cells.parts]
        # The groups that have the votes, by their numbers: first the segments', and then the parts of the cells.
        self.holders = {number: group for number, group in enumerate(groups) if group}
        self._firsts = np.array([segment.first if segment else 0 for segment in self.segments])
        self._has_gaps = np.array([bool(one and "serials" in one.group.arrays) for one in self.segments])
        self._any_gaps = bool(self._has_gaps.any())
        # Within one set of cells, rows only ever go. So their number says which have gone.
        self._key = (snapshot.owner.name, cells.directory.path, "hidden", self.live)

    @classmethod
    def of(cls, snapshot: Snapshot, cells: Cells) -> "Coverage":
        """Return the coverage, which is worked out once for each commit."""
        return snapshot.for_commit("coverage", cls, snapshot, cells)

    def hidden(self, snapshot: Snapshot, allowed: IdSet | None) -> np.ndarray:
        """Return a bit for each row of the cells that is deleted or not allowed, or no bits if all rows count."""
        if allowed is not None:
            return self._mask(snapshot, allowed)
        return NONE_HIDDEN if self.live == self.size else cache.fetch(self._key, partial(self._mask, snapshot, None))

    def _mask(self, snapshot: Snapshot, allowed: IdSet | None) -> np.ndarray:
        bits = np.zeros(self.mask_bytes, np.uint8)
        for segment, start, stop in zip(self.segments, self.offsets, self.offsets[1:], strict=False):
            if segment and not segment.deleted and allowed is None:
                continue
            padded = np.zeros(start % 8 + stop - start, bool)
            hidden = padded[start % 8 :]
            hidden[:] = True
            if segment:
                kept = read_live(snapshot.files, segment) if allowed is None else snapshot.locate(segment, allowed)
                hidden[kept] = False
            bits[start // 8 : ceil_div(stop, 8)] |= np.packbits(padded, bitorder="little")
        return frozen(bits)

    def with_serials(self, snapshot: Snapshot, ranks: np.ndarray) -> np.ndarray:
        """Put serial numbers in the place of the cells' own in the ranks of live rows. Both rise as rows are added."""
        rows = ranks & SERIAL_MASK
        owners = self.offsets.searchsorted(rows, "right") - 1
        positions = rows - self.offsets[owners]
        if self._any_gaps and len(in_gapped := np.flatnonzero(self._has_gaps[owners])):
            in_gapped = in_gapped[np.argsort(rows[in_gapped])]
            wanted = [(self.holders[number], own) for number, own in split_among(rows[in_gapped], self.offsets)]
            positions[in_gapped] = snapshot.values_in("serials", wanted)
        return ranks - rows + (self._firsts[owners] + positions)


class JoinedVotes:
    """The votes of the covered rows and then the label sums of the groups, each at its number in the cells."""

    def __init__(self, snapshot: Snapshot, directory: Directory, coverage: Coverage) -> None:
        self._offsets, self._shape = directory.offsets, (int(directory.offsets[-1]), n_votes(snapshot.manifest))
        self._holders = [
            (number, group, "labels" if number < len(coverage.segments) else "label_sums")
            for number, group in coverage.holders.items()
            if self._offsets[number] < self._offsets[number + 1]
        ]
        arrays = [group.arrays[name] for _, group, name in self._holders]
        self._n_pieces, self._largest = sum(one.n_pieces for one in arrays), max(one.nbytes for one in arrays)
        self._nbytes = 8 * self._shape[0] * self._shape[1]
        self._with_cells = self._nbytes + cache.ENTRY_OVERHEAD + directory.loaded_bytes
        # Within one set of cells, segments only ever go. So their number says which are there.
        self._key = *directory.pages_key, "votes", len(self._holders), self._shape
        self._asked, self._loading = 0, ProcessLock()

    def if_worth_loading(self, snapshot: Snapshot, n_rows: int) -> np.ndarray | None:
        """Return the array to a query that wants about this many rows, or None if it had better read their pieces."""
        if (votes := cache.peek(self._key)) is not None:
            return votes
        budget = current_budget()
        fits = self._with_cells <= budget.cache and self._largest <= budget.shard
        if not fits or not worth_reading_whole(self._n_pieces, n_rows, self._asked):
            self._asked += n_rows
            return None
        with self._loading:  # tasks that start together would each load a copy
            return cache.fetch(self._key, partial(self._load, snapshot))

    def _load(self, snapshot: Snapshot) -> np.ndarray:
        cache.make_room(self._nbytes)
        manifest, votes, self._asked = snapshot.manifest, np.zeros(self._shape), 0

        def fill(holder: tuple[int, Group, str]) -> None:
            number, group, name = holder
            read = partial(snapshot.read_whole, group)
            own = read_votes(manifest, read) if name == "labels" else read(name)
            votes[self._offsets[number] : self._offsets[number + 1]] = own

        snapshot.each_read(fill, self._holders, self._largest)
        return frozen(votes)
