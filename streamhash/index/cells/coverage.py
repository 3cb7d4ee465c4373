"""Which rows of the cells a commit still has, and where their segments keep them."""

from functools import partial

import numpy as np

from streamhash.arrays.offsets import ceil_div, offsets_of, split_among
from streamhash.index.cells.search import NONE_HIDDEN
from streamhash.index.ids import IdSet
from streamhash.index.lookup import locate
from streamhash.index.segments import read_live
from streamhash.index.snapshot import Snapshot
from streamhash.kernels.jit import frozen
from streamhash.runtime import cache
from streamhash.storage.manifest import Cells, Segment


class Coverage:
    """The covered segments of one commit.

    Attributes
    ----------
    segments
        Those that the cells name, with None for any that is gone.
    offsets
        The number in the cells of each one's first row, and last the number of rows in the cells.
    live
        How many of those rows the commit still has.
    holders
        The groups that have the votes, by their numbers: first those of the segments, and then the parts of the cells.
    uncovered
        A snapshot of the commit's other segments.
    """

    def __init__(self, snapshot: Snapshot, cells: Cells) -> None:
        present = {segment.group.path: segment for segment in snapshot.manifest.segments}
        self.segments: list[Segment | None] = [present.get(path) for path in cells.segments]
        self.offsets = offsets_of(list(cells.segments.values()))
        self.size, self.live = int(self.offsets[-1]), sum(segment.live for segment in self.segments if segment)
        self.uncovered = snapshot.with_segments(snapshot.manifest.uncovered())
        groups = [*(segment and segment.group for segment in self.segments), *cells.parts]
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

    @property
    def mask_bytes(self) -> int:
        """The size of a mask of hidden rows."""
        return ceil_div(self.size, 8)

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
                kept = read_live(snapshot.files, segment) if allowed is None else locate(snapshot, segment, allowed)
                hidden[kept] = False
            bits[start // 8 : ceil_div(stop, 8)] |= np.packbits(padded, bitorder="little")
        return frozen(bits)

    def serials(self, snapshot: Snapshot, rows: np.ndarray) -> np.ndarray:
        """Return the serial numbers of some live rows of the cells."""
        owners = self.offsets.searchsorted(rows, "right") - 1
        positions = rows - self.offsets[owners]
        if self._any_gaps and len(in_gapped := np.flatnonzero(self._has_gaps[owners])):
            in_gapped = in_gapped[np.argsort(rows[in_gapped])]
            wanted = [(self.holders[number], own) for number, own in split_among(rows[in_gapped], self.offsets)]
            positions[in_gapped] = snapshot.values_in("serials", wanted)
        return self._firsts[owners] + positions
