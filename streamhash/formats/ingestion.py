"""Stream sources into a data set's store, with one commit for each."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from streamhash.chunks import cache, progress
from streamhash.chunks.bags import BagBlock
from streamhash.chunks.blocks import block_bytes
from streamhash.chunks.dask_reader import stack
from streamhash.errors import ConflictError
from streamhash.formats import ingested
from streamhash.formats.dataset import Contents, outline, require_outline
from streamhash.formats.opening import Unit, open_all, open_unit, pieces_of, units_of
from streamhash.formats.provenance import CHANGED, NEW, Ledger, Origin, changed_error
from streamhash.formats.request import Expected, Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import Piece, Table
from streamhash.storage import log
from streamhash.storage.files import Files
from streamhash.storage.generation import NewGeneration
from streamhash.storage.groups import read_array, write_group
from streamhash.storage.manifest import Manifest, Segment

_WRITERS = 3  # so that the disk works while the next rows are parsed


def _filled(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Small pieces joined, so that segments are worth a read."""
    waiting: list[Piece] = []
    size = 0
    for piece in chain(pieces, [None]):
        if piece and piece.features.shape[0]:
            waiting.append(piece)
            size += cache.size_of([getattr(piece.features, "instances", piece.features), piece.labels])
        if waiting and (piece is None or size > block_bytes() // 4):
            yield Piece._make(
                None if arrays[0] is None else stack(list(arrays)) for arrays in zip(*waiting, strict=True)
            )
            waiting, size = [], 0


class Ingestion:
    def __init__(self, files: Files, request: Request, overwrite: bool) -> None:
        self._files, self._request = files, request
        self._fresh: NewGeneration | None = NewGeneration(files, overwrite=True, for_data=True)
        current = self._fresh.replaced
        self._manifest, self._all_at_once = Manifest(), bool(current and overwrite)
        if current and not overwrite:
            self._manifest, self._fresh = current, None
        self.added: dict[str, int] = {}
        self.skipped: list[str] = []

    def contents(self) -> Contents:
        return ingested.contents_of(self._files, self._manifest)

    def run(self, sources: list[Source]) -> None:
        sources = [source for source in sources if source.location != self._files.location]
        ledger, changed, new = Ledger(self._manifest.keys), [], []
        for unit in units_of(sources, self._request):
            origins = [ledger.origin_of(source) for source in unit]
            statuses = set(map(ledger.status, origins))
            if statuses == {NEW}:
                new.append((unit, origins))
            elif statuses & {NEW, CHANGED}:
                changed += [origin.location for origin in origins]
            else:
                self.skipped += [origin.location for origin in origins]
        try:
            with progress.progress("Ingesting", len(new)):
                self._add_all(new)
        finally:
            self._request.faults.report()
        if changed:
            raise changed_error(
                changed, self._files.location, "Put new rows in a new file, or start afresh with overwrite=True."
            )

    def _add_all(self, new: list[tuple[Unit, list[Origin]]]) -> None:
        while new:
            (unit, origins), *new = new
            request = self._expecting()
            opened, from_table = open_unit(unit, request, stream=True), False
            if isinstance(opened, Table) and opened.has_bags:  # a bag's rows may lie in any of the files
                units, from_table = [unit, *(later for later, _ in new)], unit[0].format != "arff"
                origins, new = origins + [origin for _, later in new for origin in later], []
                opened = open_all(units, request)
                if from_table:
                    self._require_new_bags(opened)
            where = str(unit[0])
            if isinstance(opened, Contents):
                expected = opened.expected()
                opened = Table(
                    where, expected.feature_names, expected.label_names, False, pieces_of(opened, request, where)
                )
            self._add(opened, origins)
            progress.advance(len(origins))
        if self._all_at_once and self._fresh and self._manifest.segments:  # the old rows stay until all new ones are in
            self._manifest = self._fresh.publish(self._manifest)

    def _expecting(self) -> Request:
        description = self._manifest.model
        if not description:
            return self._request
        names = description["feature_names"], description["label_names"]
        return replace(
            self._request, expected=Expected(description["n_features"], *names, "text ids" in description["outline"])
        )

    def _require_new_bags(self, contents: Contents) -> None:
        assert contents.ids
        ids = set(contents.ids.read(0, contents.ids.shape[0]).tolist())
        for segment in self._manifest.segments:
            if "ids" in segment.group.arrays and (
                both := ids.intersection(read_array(self._files, segment.group, "ids").tolist())
            ):
                raise ValueError(
                    f"{self._files.location} already has the bag {min(both)!r}. Ingest all rows of a bag in one run."
                )

    def _described(self, piece: Piece, table: Table) -> dict[str, Any]:
        found = outline(isinstance(piece.features, BagBlock), *piece[:3])
        if self._manifest.model:
            require_outline(found, table.where, self._manifest.model["outline"], self._files.location)
        names = {"feature_names": table.feature_names, "label_names": table.label_names}
        return self._manifest.model or {
            "class": ingested.CLASS,
            "n_features": piece.features.shape[1],
            "outline": found,
            **names,
        }

    def _add(self, table: Table, origins: Sequence[Origin]) -> None:
        pieces = _filled(table.pieces)
        if (first := next(pieces, None)) is None:  # not recorded, so that the file may still be filled
            self.added[origins[0].location] = 0
            return
        description = self._described(first, table)
        pieces, first = chain([first], pieces), None
        if not self._fresh:
            log.require_exclusive_create(self._files)
        with self._fresh.writing() if self._fresh else log.writing(self._files, log.latest(self._files)) as stamp:
            segments = self._write(pieces, stamp)
        rows = sum(segment.size for segment in segments)
        keys = {origin.key: ["ingest", rows * (origin is origins[0])] for origin in origins}

        def change(base: Manifest | None) -> Manifest | None:
            if base is None or base.generation != self._manifest.generation:
                raise ConflictError(
                    f"{self._files.location} was replaced while {table.where} was being read. Run again."
                )
            if Ledger(base.keys).status(origins[0]) != NEW and base is not self._manifest:  # another run was quicker
                return None
            return replace(
                base,
                model=description,
                segments=base.segments + segments,
                keys=base.keys | keys,
                changes=base.changes + 1,
            )

        if not self._fresh:
            base, new = log.commit(self._files, self._manifest, change)
            self._manifest = new or base or self._manifest
        else:
            self._manifest = change(self._manifest) or self._manifest
            if not self._all_at_once:
                self._manifest, self._fresh = self._fresh.publish(self._manifest), None
        self.added[origins[0].location] = rows

    def _write(self, pieces: Iterator[Piece], stamp: str) -> tuple[Segment, ...]:
        groups = []
        writes: deque[Future] = deque()
        with ThreadPoolExecutor(_WRITERS) as pool:
            for piece in pieces:
                if len(writes) == _WRITERS:
                    groups.append(writes.popleft().result())
                arrays = {
                    name: np.asarray(array, array.dtype.newbyteorder("="))
                    for name, array in ingested.to_arrays(piece).items()
                }
                writes.append(pool.submit(write_group, self._files, "segments", stamp, arrays))
            groups += [write.result() for write in writes]
        return tuple(Segment(group, 0, None, None) for group in groups)
