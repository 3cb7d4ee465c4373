"""A model's place in the data set that it follows: how far it has come, and which of its rows are which of those."""

from collections.abc import Sequence

import numpy as np

from streamhash.data.history import is_followed
from streamhash.schema import Position
from streamhash.settings import option
from streamhash.storage.manifest import Cursor, Manifest, Span
from streamhash.storage.snapshot import Removed, Snapshot


def first_cursor(position: Position, model: Manifest) -> Cursor:
    """Return the cursor of a model that has just been fitted on all live rows of a data set."""
    return Cursor(position, (Span(0, position.next_serial, 0, model.next_serial, 0, position.n_removed),), model.tally)


def advance(cursor: Cursor, taken: Sequence[tuple[range, int]], first: int, n_removed: int) -> Cursor:
    """Note ranges, each with its number of live rows, that the model has from its serial number `first` on."""
    spans = list(cursor.spans)
    for serials, n_rows in taken:
        log_start = cursor.position.n_removed if serials.start >= cursor.position.next_serial else 0
        span, last = Span(serials.start, serials.stop, first, n_rows, log_start, n_removed), spans[-1]
        if (last.stop, last.first + last.n_rows) == (span.start, first) and not _has_gaps(span):
            spans[-1] = last._replace(stop=span.stop, n_rows=last.n_rows + n_rows)
        else:
            spans.append(span)
        first += n_rows
    return cursor._replace(spans=tuple(sorted(spans)))


def _has_gaps(span: Span) -> bool:
    return span.n_rows < span.stop - span.start


def untaken(cursor: Cursor, data: Snapshot) -> list[range]:
    """Return the ranges of the data set's serial numbers that no span covers."""
    starts = [0, *(span.stop for span in cursor.spans)]
    stops = [*(span.start for span in cursor.spans), data.manifest.next_serial]
    return [serials for serials in map(range, starts, stops) if serials]


def within(ranges: Sequence[range], numbers: np.ndarray) -> np.ndarray:
    """Say for each number whether it is in one of some ranges, which do not overlap."""
    ends = np.array(sorted((one.start, one.stop) for one in ranges if one), np.int64).reshape(-1)
    return ends.searchsorted(numbers, "right") % 2 == 1


def model_serials(cursor: Cursor, data: Snapshot, serials: np.ndarray) -> np.ndarray:
    """Return the model's serial number for each of the data set's, or −1 for a row that it never took."""
    order = np.argsort(serials)
    rising, found = serials[order], np.full(len(serials), -1)
    for span in cursor.spans:
        low, high = rising.searchsorted([span.start, span.stop])
        own = rising[low:high]
        ranks, was_gone = own - span.start, np.zeros(len(own), bool)
        if len(own) and _has_gaps(span):
            for block in data.log_blocks(span.log_start, span.log_stop):
                gone = np.sort(block.serials[block.serials >= span.start])
                before = gone.searchsorted(own)
                ranks -= before
                was_gone |= gone.searchsorted(own, "right") > before
        found[order[low:high]] = np.where(was_gone, -1, span.first + ranks)
    return found


def heirs(removed: Removed) -> np.ndarray:
    """Follow each of the log's last entries to the live row that now stands for it, or to `NO_SUCCESSOR`."""
    order = np.argsort(removed.serials)
    serials, found = removed.serials[order], removed.successors.copy()
    while len(found):
        places = np.minimum(serials.searchsorted(found), len(serials) - 1)
        is_removed = serials[places] == found
        if not is_removed.any():
            break
        found[is_removed] = found[order[places[is_removed]]]
    return found


def is_ahead_of_rollback(model: Manifest, data: Snapshot) -> bool:
    """Say whether a model has nothing but rows of a data set, which has since undone changes that the model took."""
    if not (cursor := model.cursor) or cursor.position.generation != data.manifest.generation:
        return False
    return bool(data.manifest.rolled_back) and cursor.agreed == model.tally and not is_followed(cursor, data)


def advise_afresh() -> str:
    return f"To start afresh from this data set, fit with {option('overwrite', True)}."
