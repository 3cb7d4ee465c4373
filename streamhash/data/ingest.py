"""Stream sources into a data set's store, each whole or not at all."""

from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from streamhash.data.dataset import Added, Dataset, to_dataset
from streamhash.data.history import all_examples_in, require_deletions_kept, require_stored_ids
from streamhash.data.ledger import FilePlan, FileVersion, Ledger, named_files
from streamhash.data.opening import as_stream, find_classes, find_kinds, gather, open_stream, require_ids
from streamhash.data.publishing import Delivery, NewLabels, Publisher, StaleVotesError
from streamhash.data.spool import Spool, require_new_bags
from streamhash.data.workers import WrittenFile, parse_ahead, write_file
from streamhash.errors import warn, warnings_held_back
from streamhash.formats import Unit, Units, find_units, require_files
from streamhash.formats.sources import Paths
from streamhash.runtime import progress
from streamhash.schema import folded
from streamhash.settings import option
from streamhash.storage.files import Files
from streamhash.storage.log import discard
from streamhash.storage.paths import Location, Options, open_files
from streamhash.tables.bad_rows import BadRowLog
from streamhash.tables.examples import EmptyFileError, Examples, Stream
from streamhash.tables.options import ReadOptions, ReadState

NewUnit = tuple[Unit, list[FileVersion]]


class _Ingestion:
    """One run of `ingest`. Making it refuses a place that cannot hold the data set, before any file is read."""

    def __init__(self, files: Files, reading: ReadState, overwrite: bool, replaces: bool) -> None:
        self._location, self._reading, self._replaces = files.location, reading, replaces
        self._publisher = Publisher(files, overwrite, replaces)
        self._store, self._insisted = self._publisher.store, set[FileVersion]()
        if replaces and self._publisher.schema:
            require_stored_ids(self._store.snapshot, "correct")

    def run(self, paths: Paths, storage_options: Options) -> Dataset:
        """Add the sources that are new. If one fails, those before it stay in, unless they replace older rows."""
        publisher, location = self._publisher, self._location
        ledger = Ledger(self._store.snapshot.keys, location)
        units, vote_units = find_units(paths, self._reading.options, storage_options, without=location)
        reading = self._expecting()
        if reading.schema and folded(reading.raters or "") != folded(reading.schema.raters or ""):
            raise ValueError(
                f"{location} was not ingested with {option('raters', reading.raters)}, so it cannot tell whose its "
                f"votes are. Leave that option out, or ingest all files again with {option('overwrite', True)}."
            )
        if are_long := bool(reading.raters) and not vote_units:
            units, vote_units = [], units
        files = ledger.plan(units, ledger.versions_of(units), self._replaces, named_files(paths))
        votes, self._insisted = ledger.plan_votes(vote_units, bool(reading.raters)), files.insisted
        advice = (
            f"Put new rows in a file of their own, pass {option('replace', True)} to update rows by their ids, or "
            f"start afresh with {option('overwrite', True)}."
        )
        if vote_units:  # they may be for items that only the changed file has
            files.require_unchanged(advice)
        if not self._replaces:
            ledger.require_newest(votes.new_files)
        for version in files.moved + votes.moved:
            publisher.add(Delivery([version]))
        publisher.added["skipped"] = files.n_skipped + votes.n_skipped
        try:
            with progress.progress("Ingesting", len(files.new)):
                if vote_units:
                    self._add_with_votes(files.new, None if are_long else vote_units, votes)
                else:
                    self._add_all(files.new)
            publisher.commit()
        finally:
            publisher.commit_unless_overwriting()
            self._reading.bad_rows.report()
        files.require_unchanged(advice)
        if not publisher.schema:
            raise ValueError(f"The files have no rows, so nothing was written to {location}.")
        return to_dataset(all_examples_in(self._store.snapshot), Added(**publisher.added), self._store)

    def _add_with_votes(self, new: list[NewUnit], vote_units: Sequence[Unit] | None, votes: FilePlan[Unit]) -> None:
        """Add all new files together, as any vote may be for any item. With no `vote_units`, the tables are long."""
        if not new and not votes.new:
            return
        from streamhash.data.vote_join import VOTES_COLUMN  # DuckDB is slow to import
        from streamhash.data.votes import join_votes

        reading, data = replace(self._expecting(), corrects=False), self._store.snapshot
        if reading.schema:
            require_stored_ids(data, "give the votes to")
        unseen = [unit for unit, _ in votes.new]
        if vote_units is None and reading.schema and all(_has_labels_alone(unit, reading) for unit in unseen):
            vote_units = unseen  # these only bring further votes for stored items
        units = Units([unit for unit, _ in new], vote_units) if vote_units else Units(unseen, unseen)
        joined = join_votes(units, reading, data, unseen, self._replaces, self._publisher.salt)
        files = list(dict.fromkeys([*(version for _, versions in new for version in versions), *votes.new_files]))
        labels = self._new_labels(joined.late, joined.where) if joined.late else None
        delivery = Delivery(files, labels=labels, votes=votes.new_files)
        self._publisher.more_columns["votes"] = VOTES_COLUMN
        self._publisher.added["erased"] += joined.n_erased
        if joined.items:
            self._add_together(joined.items, reading, delivery)
        else:
            self._publisher.add(delivery)

    def _new_labels(self, rows: Examples, where: str) -> NewLabels:
        """Refuse labels for stored rows unless they, and their ids, are of the stored kind."""
        assert self._publisher.schema
        self._publisher.schema.require_alike(rows.schema, where, self._location)
        return NewLabels(rows, where, self._reading.bad_rows)

    def _add_all(self, new: list[NewUnit]) -> None:
        """Add files one by one while they still settle the columns, and then many at once."""
        if new:
            units = [unit for unit, _ in new]
            reading = find_classes(units, find_kinds(units, self._expecting()))
            self._reading, self._publisher.schema = replace(reading, schema=None), reading.schema
        waiting = deque(new)
        while waiting:
            if len(waiting) > 1 and (witness := self._publisher.witness):
                self._add_in_parallel(waiting, witness)
            else:
                self._add_next(waiting)

    def _add_in_parallel(self, waiting: deque[NewUnit], witness: str) -> None:
        """Add files until none is left, or until those that have been parsed ahead no longer fit.

        That is when one brings names that those after it must be matched by, or takes others along.
        """
        reading = self._expecting()
        with closing(parse_ahead([unit for unit, _ in waiting], reading, self._store, witness)) as outcomes:
            for parsed in outcomes:
                n_after = len(waiting) - 1
                if parsed is None:
                    self._add_next(waiting)
                else:
                    for message in parsed.warnings:
                        warn(message)
                    self._reading.bad_rows.take_over(parsed.bad_rows)
                    self._publish(parsed.written, Delivery(waiting.popleft()[1]))
                if not waiting or len(waiting) != n_after or self._publisher.schema != reading.schema:
                    return

    def _add_next(self, waiting: deque[NewUnit]) -> None:
        """Add the next file in this process. A table of bags takes the next along, since a bag may span them."""
        reading, (unit, files) = self._expecting(), waiting.popleft()
        try:
            stream = open_stream(unit, reading)
        except EmptyFileError:  # it is not noted, so that it may still be filled
            return
        if stream.schema.features is None:
            batches = filter(lambda batch: batch.n_rows, stream.batches)
            with suppress(EmptyFileError):
                rows = Spool().rows(stream._replace(schema=replace(stream.schema, bag=None), batches=batches))
                require_ids(rows, stream.where)
                self._publisher.add(Delivery(files, labels=self._new_labels(rows, stream.where)))
            progress.advance(len(files))
        elif stream.of_instances:
            together = [(unit, files)]
            while waiting and not (reading.corrects and _has_labels_alone(waiting[0][0], reading)):
                together.append(waiting.popleft())
            bags = gather([unit for unit, _ in together], reading)
            if not self._replaces:
                require_new_bags(bags, self._store.snapshot, "Ingest all rows of a bag in one run.")
            self._add_together(bags, reading, Delivery([version for _, own in together for version in own]))
        else:
            self._add(stream, Delivery(files))

    def _add_together(self, examples: Examples, reading: ReadState, delivery: Delivery) -> None:
        # Rows that were skipped have been counted already. Only arrays of bags can still have bad ones.
        checking = reading if examples.schema.bag else replace(reading, bad_rows=BadRowLog())
        self._add(as_stream(examples, checking, delivery.files[0].location), delivery)

    def _expecting(self) -> ReadState:
        """Return the reading of the next file, whose columns must be those of the data set."""
        schema = self._publisher.schema
        return replace(self._reading, schema=schema, corrects=self._replaces) if schema else self._reading

    def _add(self, stream: Stream, delivery: Delivery) -> None:
        writer = self._store.new_writer()
        try:
            written = write_file(stream, self._publisher.schema, writer)
        except BaseException:
            discard(writer.files, [writer])
            raise
        if written:
            self._publish(written, delivery)

    def _publish(self, written: WrittenFile, delivery: Delivery) -> None:
        publisher, files = self._publisher, delivery.files
        if self._replaces and not written.schema.ids:
            problem = f"{option('replace', True)} needs ids, but {files[0].location} has none."
            raise ValueError(f"{problem} Name them with {option('ids')}.")
        require_deletions_kept(self._store, files, bool(written.schema.ids))
        # The columns are those of the first file, and the names those of the first that has any.
        publisher.schema = publisher.schema.with_names_of(written.schema) if publisher.schema else written.schema
        publisher.columns = publisher.columns or written.columns
        key = None if delivery.votes is not None or not self._insisted.isdisjoint(files) else written.rows_key
        publisher.add(delivery._replace(segments=written.segments, rows_key=key))
        progress.advance(len(files))


def ingest(
    sources: Paths,
    store: Location,
    *,
    overwrite: bool = False,
    replace: bool = False,
    skip_bad_rows: bool = False,
    storage_options: Options = None,
    **options: Any,
) -> Dataset:
    """Stream data files into one Zarr data set.

    Each file is added whole or not at all. A rerun skips the files that are in, under whatever name, and adds the new
    ones. A file that has changed since is a `ValueError`, raised after the others are in, or at once with votes. So is
    a file that repeats an id, before any of its rows go in. Rows whose ids were deleted are left out. Many files are
    parsed at once, on threads or on the current Dask cluster.

    Parameters
    ----------
    sources : path, URL, glob or list of them
        Files, or folders of files.
    store : path or URL
        The data set to create or to add to.
    overwrite : bool, default=False
        Whether to start afresh. The old rows stay until all new ones are in, and deleted ids stay out.
    replace : bool, default=False
        Whether rows take the places of the stored ones with the same ids, and a file that has changed is taken again.
        A file with only ids and labels then corrects the labels of stored rows, and an id that none has is an error.
    skip_bad_rows : bool, default=False
        Whether to drop bad rows with a warning. By default, the first is an error.
    storage_options : dict, optional
        The settings of an object store, for the sources and the store alike.
    **options
        How to parse the files, as for `read`: `labels`, `ids`, `text`, `labels_from` and so on. A new
        file of votes may have some for stored rows, which are added to their counts.

    Returns
    -------
    Dataset
        All that the store now holds. Its `added` says what this call added and skipped.

    Examples
    --------
    >>> import tempfile
    >>> import pandas as pd
    >>> import streamhash as sh
    >>> folder = tempfile.mkdtemp()
    >>> table = pd.DataFrame({"id": range(40), "x": [0, 1] * 20, "label_a": [9, 2] * 20, "label_b": [1, 8] * 20})
    >>> table.to_csv(f"{folder}/monday.csv", index=False)
    >>> sh.ingest(f"{folder}/*.csv", f"{folder}/data.zarr", labels="label_*", ids="id").added
    Added(rows=40, files=1, skipped=0)
    >>> sh.ingest(f"{folder}/*.csv", f"{folder}/data.zarr").added
    Added(rows=0, files=0, skipped=1)
    """
    if store is None:
        raise TypeError("ingest needs the path or URL of a store.")
    reading = ReadState.start(ReadOptions.passed_to("ingest", options | {"skip_bad_rows": skip_bad_rows}))
    require_files("ingest", sources, reading.options.labels_from)
    files = open_files(store, storage_options)
    while True:
        with suppress(StaleVotesError):
            return _Ingestion(files, reading.with_new_log(), overwrite, replace).run(sources, storage_options)


def _has_labels_alone(unit: Unit, reading: ReadState) -> bool:
    with suppress(EmptyFileError), warnings_held_back():  # the warnings come again when the rows are read
        return open_stream(unit, replace(reading, corrects=True)).schema.features is None
    return False
