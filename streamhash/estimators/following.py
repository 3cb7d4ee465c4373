"""A model's record of the data set that it follows: how far it has come, and which of its rows are which of those.

The record is a little JSON in the model's description, and has no entry for each row. So 0.1.0 can still read and
change such a model, and the record holds nothing of a row that has been erased.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamhash.arrays.readers import Ones
from streamhash.errors import warn
from streamhash.index.position import Position, positions_in
from streamhash.runtime.passes import Rows
from streamhash.storage.manifest import Manifest
from streamhash.storage.transaction import Transaction


class Span(NamedTuple):
    """A range of a data set's serial numbers, whose live rows a model has taken in order.

    Attributes
    ----------
    start, stop
        The range.
    first, n_rows
        The model's serial number for the first of those rows, and their number.
    log_start, log_stop
        The entries of the data set's log among which the range's other rows are.
    """

    start: int
    stop: int
    first: int
    n_rows: int
    log_start: int
    log_stop: int

    @property
    def has_gaps(self) -> bool:
        return self.n_rows < self.stop - self.start


class Record(NamedTuple):
    """What a model has taken from its data set.

    Attributes
    ----------
    position
        Where the data set was at the last fit or sync.
    spans
        In the order of their starts.
    agreed
        The model's `tally` when all of its rows were known to be the data set's, or None if some are not.
    """

    position: Position
    spans: Sequence[Span]
    agreed: list[int] | None

    @classmethod
    def of(cls, manifest: Manifest) -> "Record | None":
        """Return a model's record, if it has one."""
        if (stored := manifest.description.get("follows")) is None:
            return None
        return cls(Position(*stored["position"]), [Span(*span) for span in stored["spans"]], stored["agreed"])

    @classmethod
    def of_fit(cls, position: Position, manifest: Manifest) -> "Record":
        """Return the record of a model that has just been fitted on all live rows."""
        return cls(position, [Span(0, position.next_serial, 0, manifest.size, 0, position.n_removed)], tally(manifest))

    def stored_in(self, manifest: Manifest) -> Manifest:
        """Return a model's manifest with this record."""
        stored = {"position": list(self.position), "spans": list(map(list, self.spans)), "agreed": self.agreed}
        return replace(manifest, model=manifest.description | {"follows": stored})

    def with_rows(self, taken: Sequence[tuple[range, int]], first: int, n_removed: int) -> "Record":
        """Note ranges, each with its number of live rows, that the model has from its serial number `first` on."""
        spans = list(self.spans)
        for serials, n_rows in taken:
            log_start = self.position.n_removed if serials.start >= self.position.next_serial else 0
            span, last = Span(serials.start, serials.stop, first, n_rows, log_start, n_removed), spans[-1]
            if (last.stop, last.first + last.n_rows) == (span.start, first) and not span.has_gaps:
                spans[-1] = last._replace(stop=span.stop, n_rows=last.n_rows + n_rows)
            else:
                spans.append(span)
            first += n_rows
        return self._replace(spans=sorted(spans))

    def untaken(self, next_serial: int) -> list[range]:
        """Return the ranges of the data set's serial numbers that no span covers."""
        starts, stops = [0, *(span.stop for span in self.spans)], [*(span.start for span in self.spans), next_serial]
        return [serials for serials in map(range, starts, stops) if serials]

    def n_own(self, manifest: Manifest) -> int:
        """Count the rows that have ever been added to the model from elsewhere."""
        return manifest.next_serial - sum(span.n_rows for span in self.spans)


def tally(manifest: Manifest) -> list[int]:
    """Return how many rows a model has ever had, and how many it has. Every change of its rows changes one of these."""
    return [manifest.next_serial, manifest.size]


def within(ranges: Sequence[range], numbers: np.ndarray) -> np.ndarray:
    """Say for each number whether it is in one of some ranges, which do not overlap."""
    ends = np.array(sorted((one.start, one.stop) for one in ranges if one), np.int64).reshape(-1)
    return ends.searchsorted(numbers, "right") % 2 == 1


def with_first_record(manifest: Manifest, rows: Rows) -> Manifest:
    """Give a fit's manifest a record, if all that it was given is the whole of one data set, untouched."""
    readers = [column.reader for column in rows.columns.values() if not isinstance(column.reader, Ones)]
    found = {() if reader.on_dask else tuple(positions_in(reader.file_keys)) for reader in readers}
    if len(found) > 1 or len(positions := found.pop()) != 1:
        return manifest
    if manifest.n_bits and positions[0].has_ids != ("ids" in rows.columns):
        return manifest
    return Record.of_fit(positions[0], manifest).stored_in(manifest)


class Refitting(Transaction):
    """The transaction of `refit`, which has made sure that the new fit discards no change."""


def took_only_files(manifest: Manifest, file_keys: Collection[str]) -> bool:
    """Say whether additions of these files account for every change of a model's rows since its fit."""
    added = [key for key, (kind, *_) in manifest.keys.items() if kind == "add"]
    return set(added) <= set(file_keys) and len(added) >= manifest.changes


def warn_of_discarded(transaction: Transaction, file_keys: Sequence[str]) -> None:
    """Warn if a fit on these files is about to replace a model whose rows were changed in it alone."""
    old = transaction.base
    if old is None or not old.model or isinstance(transaction, Refitting):
        return
    if record := Record.of(old):
        has_changed = record.agreed != tally(old)
    else:
        has_changed = old.next_serial > old.size or not took_only_files(old, file_keys)
    if has_changed:
        warn(
            f"Rows have been added, deleted or replaced in the model at {transaction.files.location} alone. This fit "
            "keeps only what its own data has, so deleted rows may come back. Use refit, which checks that the data "
            "set has the same changes."
        )
