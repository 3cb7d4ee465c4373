"""Stream sources into a data set's store, each whole or not at all."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.arrays.values import size_of, stack
from streamhash.datasets import ingested
from streamhash.datasets.ledger import CHANGED, MOVED, NEW, Ledger, Origin, changed_error, origins_in
from streamhash.datasets.opening import as_table, open_all, open_unit
from streamhash.datasets.repeats import PROBED_IDS, probed_segments, warn_of_repeat
from streamhash.errors import ConflictError
from streamhash.formats.contents import Contents, outline, require_outline
from streamhash.formats.request import Expected, Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import EmptyFileError, Table, TableBlock
from streamhash.formats.units import Unit, units_of
from streamhash.runtime import progress
from streamhash.runtime.budget import current_budget
from streamhash.storage.files import Files
from streamhash.storage.groups import GroupWriter, read_array
from streamhash.storage.manifest import DATASET, Manifest, Segment
from streamhash.storage.transaction import Transaction

_WRITERS = 6  # so that the disk works while the next rows are parsed


def _filled(blocks: Iterable[TableBlock]) -> Iterator[TableBlock]:
    """Small blocks joined, so that segments are worth a read."""
    waiting: list[TableBlock] = []
    size = 0
    for block in chain(blocks, [None]):
        if block and block.features.shape[0]:
            waiting.append(block)
            size += size_of([getattr(block.features, "instances", block.features), block.labels])
        if waiting and (block is None or size > current_budget().block // 4):
            yield TableBlock._make(
                None if arrays[0] is None else stack(list(arrays)) for arrays in zip(*waiting, strict=True)
            )
            waiting, size = [], 0


class Ingestion:
    def __init__(self, files: Files, request: Request, overwrite: bool) -> None:
        self._files, self._request = files, request
        self._transaction = Transaction.replacing(files, overwrite=True, for_data=True)
        current = self._transaction.base
        self._manifest, self._all_at_once = Manifest(), bool(current and overwrite)
        if current and not overwrite:
            self._manifest, self._transaction = current, Transaction.updating(files, current)
        self._pending: list[tuple[list[Origin], tuple[Segment, ...]]] = []
        self._description, self._next_commit = self._manifest.model, 0.0
        self._probes: set[Any] = set()
        self.added_rows = self.added_files = self.skipped_files = 0

    def contents(self) -> Contents:
        if not self._manifest.segments:
            raise ValueError(f"The files have no rows, so nothing was written to {self._files.location}.")
        return ingested.contents_of(self._files, self._manifest)

    def run(self, sources: list[Source]) -> None:
        units = units_of([source for source in sources if source.location != self._files.location], self._request)
        ledger, changed, new = Ledger(self._manifest.keys), [], []
        found = [[ledger.origin_of(source) for source in unit] for unit in units]
        for unit, origins, status in zip(units, found, ledger.statuses(found), strict=True):
            if status == NEW:
                new.append((unit, origins))
            elif status == CHANGED:
                changed += [origin.location for origin in origins]
            else:
                self.skipped_files += len(origins)
                if status == MOVED:  # so that a later change at the new place is noticed
                    self._pending.append((origins, ()))
        earlier = self._manifest.segments
        try:
            with progress.progress("Ingesting", len(new)):
                self._add_all(new)
            self._all_at_once = False
        finally:
            if not self._all_at_once:  # when overwriting, the old rows stay unless all new ones are in
                self._commit()
            self._request.bad_rows.report()
        if (repeated := self._first_stored(self._probes, probed_segments(earlier))) is not None:
            advice = "If a file was rewritten under a new name, start afresh with overwrite=True."
            warn_of_repeat(repeated, self._files.location, advice)
        if changed:
            advice = "Put new rows in a new file, or start afresh with overwrite=True."
            raise changed_error(changed, self._files.location, advice)

    def _add_all(self, new: list[tuple[Unit, list[Origin]]]) -> None:
        for number, (unit, origins) in enumerate(new):
            request = self._expecting()
            try:
                opened = open_unit(unit, request, stream=True)
            except EmptyFileError:  # not recorded, so that it may still be filled
                continue
            covered = origins
            together = isinstance(opened, Table) and opened.has_bags  # a bag's rows may lie in any of the files
            if together:
                opened = open_all([later for later, _ in new[number:]], request)
                covered = [origin for _, later in new[number:] for origin in later]
                if unit[0].format != "arff":
                    self._require_new_bags(opened)
            self._add(as_table(opened, request, str(unit[0])), covered)
            progress.advance(len(covered))
            if together:
                return
            if not self._all_at_once and time.monotonic() >= self._next_commit:
                self._commit()

    def _expecting(self) -> Request:
        description = self._description
        if not description:
            return self._request
        expected = Expected.from_description(description, "text ids" in description["outline"])
        return replace(self._request, expected=expected)

    def _first_stored(self, ids: set[Any], segments: Iterable[Segment]) -> Any:
        for segment in segments if ids else ():
            stored = read_array(self._files, segment.group, "ids").tolist() if "ids" in segment.group.arrays else ()
            if both := ids.intersection(stored):
                return min(both)
        return None

    def _require_new_bags(self, contents: Contents) -> None:
        assert contents.ids
        ids = set(contents.ids.read(0, contents.ids.shape[0]).tolist())
        if (bag := self._first_stored(ids, self._manifest.segments)) is not None:
            raise ValueError(
                f"{self._files.location} already has the bag {bag!r}. Ingest all rows of a bag in one run."
            )

    def _described(self, block: TableBlock, table: Table) -> dict[str, Any]:
        found = outline(isinstance(block.features, BagBlock), *block[:3])
        if self._description:
            require_outline(found, table.where, self._description["outline"], self._files.location)
        names = {"feature_names": table.feature_names, "label_names": table.label_names, "id_name": table.id_name}
        return self._description or {
            "class": DATASET,
            "n_features": block.features.shape[1],
            "outline": found,
            **names,
        }

    def _add(self, table: Table, origins: list[Origin]) -> None:
        blocks = _filled(table.blocks)
        if (first := next(blocks, None)) is None:
            return
        description = self._described(first, table)
        if first.ids is not None and not isinstance(first.features, BagBlock):
            self._probes.update(first.ids[:PROBED_IDS].tolist())
        blocks, first = chain([first], blocks), None
        with self._transaction.writing() as writer:
            segments = self._write(blocks, writer)
        self._description = description
        self._pending.append((origins, segments))

    def _commit(self) -> None:
        """Publish the files that are written. A commit lists all files, so many small ones share one."""
        pending, self._pending, start = self._pending, [], time.monotonic()
        taken: list[tuple[list[Origin], tuple[Segment, ...]]] = []

        def change(base: Manifest) -> Manifest | None:
            known, keys = {origin.location for origin in origins_in(base.keys)}, dict(base.keys)
            taken.clear()
            for origins, segments in pending:
                if not (rivals := sum(origin.location in known for origin in origins)):
                    taken.append((origins, segments))
                    keys |= ingested.keys_for(origins, segments)
                elif rivals < len(origins):
                    raise ConflictError(f"Another run added some of these files to {self._files.location}. Run again.")
            segments = base.segments + tuple(segment for _, some in taken for segment in some)
            new = replace(base, model=self._description, segments=segments, keys=keys, changes=base.changes + 1)
            return new if taken else None

        if not pending:
            return
        self._manifest = self._transaction.commit(change).after
        self.added_files += sum(len(origins) for origins, segments in taken if segments)
        self.added_rows += sum(segment.size for _, segments in taken for segment in segments)
        self._next_commit = time.monotonic() + 20 * (time.monotonic() - start)

    def _write(self, blocks: Iterator[TableBlock], writer: GroupWriter) -> tuple[Segment, ...]:
        groups = []
        writes: deque[Future] = deque()
        with ThreadPoolExecutor(_WRITERS) as pool:
            for block in blocks:
                if len(writes) == _WRITERS:
                    groups.append(writes.popleft().result())
                arrays = {
                    name: np.asarray(array, array.dtype.newbyteorder("="))
                    for name, array in ingested.to_arrays(block).items()
                }
                writes.append(pool.submit(writer.write, "segments", arrays))
            groups += [write.result() for write in writes]
        return tuple(Segment(group, 0, None, None) for group in groups)
