"""The layout of a page, which holds some of one cell's rows and is searched just as it is stored.

Rows with one code form a group. A page's groups go by falling radius, which is the distance from the cell's centre.
The page takes a whole number of tiles' space, and has four sections:

1. the groups' codes, as tiles;
2. a header of four uint32 for each of those tiles (see LOW to SUMS_BEFORE);
3. the number of rows in each group as a uint8, with 0 for the lanes that pad the last tile;
4. the rows' numbers as uint32, group by group and rising within each.

The sums of the groups' votes lie apart from the pages, in the same order. If a page has fewer sums than groups, they
are those of the groups with several rows.
"""

from typing import NamedTuple

import numpy as np

from streamhash.kernels.jit import inline_kernel, kernel
from streamhash.kernels.llvm import prefetch
from streamhash.kernels.tiles import LANES, transpose

MAX_GROUP_ROWS = 255
MAX_PAGE_GROUPS = 4096

# A tile's header has its least and its greatest radius, and the page's rows and larger groups that come before it.
LOW, HIGH, ROWS_BEFORE, SUMS_BEFORE = range(4)
HEADER = 4

# The table of pages has the same two radii for each, and then these.
CELL, N_GROUPS, N_SUMS, N_TILES, CHECKSUM = range(2, 7)
TABLE_COLUMNS = 7
# A visit is a row of a page, a query, and that query's distance from the page's centre.
PAGE, QUERY, DISTANCE = range(3)


class Pages(NamedTuple):
    """Pages in memory, as three views of the same bytes. `starts` has the first tile of each page that is there."""

    tiles: np.ndarray
    uint8: np.ndarray
    uint32: np.ndarray
    starts: np.ndarray

    @property
    def nbytes(self) -> int:
        """The memory that they take, in which the three views count once."""
        return self.tiles.nbytes + self.starts.nbytes


def views_of(tiles: np.ndarray, starts: np.ndarray) -> Pages:
    """Return the pages that lie in some tiles' space."""
    flat = tiles.reshape(-1)
    return Pages(tiles, flat, flat.view(np.uint32), starts)


def page_tiles(n_groups: np.ndarray, n_rows: np.ndarray, n_words: int) -> np.ndarray:
    """Return the space that pages take, counted in tiles."""
    code_tiles, tile_bytes = (n_groups + LANES - 1) // LANES, 8 * n_words * LANES
    return code_tiles + (code_tiles * (4 * HEADER + LANES) + 4 * n_rows + tile_bytes - 1) // tile_bytes


@inline_kernel
def sections(pages: Pages, page: int, n_groups: int) -> tuple[int, int, int, int]:
    """Return a page's number of tiles of codes, and where its headers, its sizes and its rows start in their views."""
    n_tiles = (n_groups + LANES - 1) // LANES
    headers = (pages.starts[page] + n_tiles) * pages.tiles.shape[1] * LANES // 4
    sizes = 4 * (headers + HEADER * n_tiles)
    return n_tiles, headers, sizes, (sizes + LANES * n_tiles) // 4


@inline_kernel
def prefetch_group(pages: Pages, page: int, n_groups: int, group: int) -> None:
    """Start to bring what `find_group` reads into the processor's cache."""
    _, headers, sizes, _ = sections(pages, page, n_groups)
    prefetch(pages.uint32, headers + HEADER * (group // LANES))
    for lane in (0, LANES - 1):  # a tile's sizes may lie across two cache lines
        prefetch(pages.uint8, sizes + group - group % LANES + lane)


@inline_kernel
def find_group(pages: Pages, page: int, n_groups: int, group: int) -> tuple[int, int, int]:
    """Return where a group's rows start and stop in `uint32`, and how many groups of several rows come before it."""
    _, headers, sizes, rows = sections(pages, page, n_groups)
    header = headers + HEADER * (group // LANES)
    own_sizes, n_rows, n_sums = pages.uint8[sizes + group - group % LANES :], np.int32(0), np.int32(0)
    for lane in range(LANES):  # with a fixed count, this runs on vectors and has no branch to mispredict
        size = np.int32(own_sizes[lane] * (np.int32(lane) < np.int32(group % LANES)))
        n_rows, n_sums = np.int32(n_rows + size), np.int32(n_sums + (size > 1))
    start = rows + pages.uint32[header + ROWS_BEFORE] + n_rows
    return start, start + pages.uint8[sizes + group], pages.uint32[header + SUMS_BEFORE] + n_sums


@kernel
def fill_pages(
    pages: Pages, firsts: np.ndarray, codes: np.ndarray, radii: np.ndarray, sizes: np.ndarray, rows: np.ndarray
) -> None:
    """Write sorted groups into zeroed pages. Page i takes the groups from `firsts[i]` to `firsts[i + 1]`."""
    row = 0
    for page in range(len(firsts) - 1):
        first, n_groups = firsts[page], firsts[page + 1] - firsts[page]
        n_tiles, headers, sizes_start, rows_start = sections(pages, page, n_groups)
        transpose(codes[first : first + n_groups], pages.tiles[pages.starts[page] : pages.starts[page] + n_tiles])
        n_rows = n_sums = 0
        for group in range(n_groups):
            header, size = headers + HEADER * (group // LANES), sizes[first + group]
            if group % LANES == 0:
                pages.uint32[header + HIGH] = radii[first + group]
                pages.uint32[header + ROWS_BEFORE], pages.uint32[header + SUMS_BEFORE] = n_rows, n_sums
            pages.uint32[header + LOW], pages.uint8[sizes_start + group] = radii[first + group], size
            n_rows, n_sums = n_rows + size, n_sums + (size > 1)
        for one in range(n_rows):
            pages.uint32[rows_start + one] = rows[row + one]
        row += n_rows
