"""Stream sources into a data set's store, each whole or not at all."""

from dataclasses import replace
from itertools import chain

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.datasets import ingested
from streamhash.datasets.dataset import Added
from streamhash.datasets.ingested import Delivery
from streamhash.datasets.ledger import Ledger, Origin
from streamhash.datasets.opening import as_table, open_all, open_unit
from streamhash.datasets.publishing import Publisher
from streamhash.datasets.reruns import PROBED_IDS, SortedFiles, first_stored, warn_of_repeats
from streamhash.datasets.segment_writing import segment_blocks, write_segments
from streamhash.formats.contents import Contents, outline, require_outline
from streamhash.formats.request import Expected, Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import EmptyFileError, Table, TableBlock
from streamhash.formats.units import Unit, units_of
from streamhash.runtime import progress
from streamhash.settings import option
from streamhash.storage.files import Files
from streamhash.storage.manifest import DATASET, Description

NewUnits = list[tuple[Unit, list[Origin]]]


class Ingestion:
    """One run of `ingest`. Making it refuses a place that cannot hold the data set, before any file is read."""

    def __init__(self, files: Files, request: Request, overwrite: bool) -> None:
        self._files, self._request = files, request
        self._publisher = Publisher(files, overwrite)
        self._probes: list[np.ndarray] = []

    def run(self, sources: list[Source]) -> Added:
        """Add the sources that are new. If one fails, those before it stay in, unless they replace older rows."""
        publisher, location = self._publisher, self._files.location
        earlier = publisher.manifest
        ledger = Ledger(earlier.keys)
        units = units_of([source for source in sources if source.location != location], self._request)
        files = SortedFiles(ledger, units, lambda unit: [ledger.origin_of(source) for source in unit])
        for origins in files.moved:
            publisher.add(Delivery(origins, ()))

        finished = False
        try:
            with progress.progress("Ingesting", len(files.new)):
                self._add_all(files.new)
            finished = True
        finally:
            if finished or not publisher.replaces:
                publisher.commit()
            self._request.bad_rows.report()

        afresh = f"start afresh with {option('overwrite', True)}."
        advice = f"If a file was rewritten under a new name, {afresh}"
        warn_of_repeats(self._files, earlier.segments, self._probes, advice)
        files.require_unchanged(location, f"Put new rows in a new file, or {afresh}")
        return Added(
            rows=sum(delivery.n_rows for delivery in publisher.published),
            files=sum(len(delivery.origins) for delivery in publisher.published if delivery.segments),
            skipped=files.n_skipped,
        )

    def contents(self) -> Contents:
        """Return all rows that the store has after the run."""
        if not self._publisher.manifest.segments:
            raise ValueError(f"The files have no rows, so nothing was written to {self._files.location}.")
        return ingested.contents_of(self._files, self._publisher.manifest)

    def _add_all(self, new: NewUnits) -> None:
        for number, (unit, origins) in enumerate(new):
            request = self._expecting()
            try:
                opened = open_unit(unit, request, stream=True)
            except EmptyFileError:  # it is not noted, so that it may still be filled
                continue
            if isinstance(opened, Table) and opened.has_bags:
                self._add_bags(new[number:], request)
                return
            self._add(as_table(opened, request, str(unit[0])), origins)
            self._publisher.commit_if_due()

    def _add_bags(self, new: NewUnits, request: Request) -> None:
        """Add all remaining files together, since the rows of a bag may lie in any of them."""
        units = [unit for unit, _ in new]
        first, contents = units[0][0], open_all(units, request)
        if first.format != "arff":  # there, each line is a whole bag
            assert contents.ids
            ids = contents.ids.read(0, contents.ids.shape[0])
            if (bag := first_stored(self._files, self._publisher.manifest.segments, ids)) is not None:
                raise ValueError(
                    f"{self._files.location} already has the bag {bag!r}. Ingest all rows of a bag in one run."
                )
        self._add(as_table(contents, request, str(first)), [origin for _, origins in new for origin in origins])

    def _expecting(self) -> Request:
        """Return the request for the next file, whose columns must be those of the data set."""
        description = self._publisher.description
        if not description:
            return self._request
        expected = Expected.from_description(description, "text ids" in description["outline"])
        return replace(self._request, expected=expected)

    def _add(self, table: Table, origins: list[Origin]) -> None:
        blocks = segment_blocks(table.blocks)
        first = next(blocks, None)
        if first is None:
            return
        description = self._described(first, table)
        if first.ids is not None and not isinstance(first.features, BagBlock):
            self._probes.append(first.ids[:PROBED_IDS].copy())
        all_blocks = chain(iter([first]), blocks)
        del first  # so that it is freed once it has been written
        with self._publisher.transaction.writing() as writer:
            segments = write_segments(all_blocks, writer)
        self._publisher.description = description
        self._publisher.add(Delivery(origins, segments))
        progress.advance(len(origins))

    def _described(self, block: TableBlock, table: Table) -> Description:
        """Return the data set's description with this table in it. Names come from the first file that has any."""
        found = outline(isinstance(block.features, BagBlock), block.features, block.labels, block.ids)
        settled = self._publisher.description or {
            "class": DATASET,
            "n_features": block.features.shape[1],
            "outline": found,
        }
        require_outline(found, table.where, settled["outline"], self._files.location)
        names = {"feature_names": table.feature_names, "label_names": table.label_names, "id_name": table.id_name}
        return settled | {key: settled.get(key) or value for key, value in names.items()}
