"""Stream sources into a data set's store, each whole or not at all."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from streamhash.data.dataset import Added, Dataset, to_dataset
from streamhash.data.history import all_examples_in, require_stored_ids
from streamhash.data.ledger import (
    MOVED,
    FilePlan,
    FileVersion,
    Ledger,
    files_in,
    first_stored_bag,
    named_files,
    require_deletions_kept,
)
from streamhash.data.opening import as_stream, find_classes, find_kinds, gather, open_stream, spool_corrections
from streamhash.data.revisions import NewLabels, are_all_new, revise
from streamhash.data.workers import ParseJob, WrittenFile, parse_ahead, write_file
from streamhash.errors import ConflictError, warn, warnings_held_back
from streamhash.formats import Unit, Units, find_units, require_files
from streamhash.formats.sources import Paths
from streamhash.runtime import progress
from streamhash.runtime.executors import Executor
from streamhash.schema import folded
from streamhash.settings import option
from streamhash.storage.change import Change, OvertakenError
from streamhash.storage.compaction import merge_tail
from streamhash.storage.files import Files
from streamhash.storage.identity import with_salt
from streamhash.storage.log import discard
from streamhash.storage.manifest import DATASET, Note, Segment, StoredColumn
from streamhash.storage.paths import Location, Options, open_files
from streamhash.storage.segments import Segmenting
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import Store
from streamhash.tables.bad_rows import BadRowLog
from streamhash.tables.examples import EmptyFileError, Examples, Stream
from streamhash.tables.options import ReadOptions, ReadState

logger = logging.getLogger(__name__)

NewUnit = tuple[Unit, list[FileVersion]]

_WAIT_AFTER_COMMIT = 20  # in multiples of the time that it took, so commits take a twentieth of a run


class _StaleVotesError(ValueError):
    """Another run has changed the data set since the votes were counted, so they have to be counted again."""


class _Delivery(NamedTuple):
    """Files that came in together. Files that have only moved bring nothing."""

    files: list[FileVersion]
    # Their rows, and the key by which those are skipped if they have come before.
    segments: Sequence[Segment] = ()
    rows_key: str | None = None
    labels: NewLabels | None = None  # what they say of the labels of stored rows
    # Those of the files that hold votes, if the rows come from a join. They were counted on the run's first commit.
    votes: Sequence[FileVersion] | None = None


@dataclass
class _Delivered:
    """The keys that some deliveries are noted by, and how many of their rows and files were left out."""

    notes: dict[str, Note] = field(default_factory=dict)
    n_erased: int = 0
    n_copies: int = 0


class _Publisher:
    """Commits the files of one ingestion, beside those of other runs. A commit lists every file, so many share one."""

    def __init__(self, files: Files, overwrite: bool, replaces_rows: bool) -> None:
        # The data set. It is empty if it is new or is being replaced.
        self.store = Store.create(files, overwrite=True, for_data=True)
        if self.store.replaced and not overwrite:
            self.store = Store(files, self.store.replaced)
        self._start, manifest = self.store.snapshot, self.store.snapshot.manifest
        self.schema, self._columns = manifest.schema if manifest.number else None, manifest.columns  # once settled
        self.delivered: list[_Delivered] = []  # what each commit of this run has brought
        self.salt = with_salt(self._start).salt
        self.more_columns: dict[str, StoredColumn] = {}  # which the earlier rows lack
        self._replaces_rows, self._pending, self._next_commit = replaces_rows, list[_Delivery](), 0.0

    @property
    def witness(self) -> str | None:
        """A group that has been written, by which a worker can tell that it sees the same store."""
        segments = [*self.store.snapshot.manifest.segments, *(one for some in self._pending for one in some.segments)]
        return segments[0].group.path if segments else None

    def settle(self, written: WrittenFile) -> None:
        """Take the columns of the first file, and the names of the first that has any."""
        self.schema = self.schema.with_names_of(written.schema) if self.schema else written.schema
        self._columns = self._columns or written.columns

    def add(self, delivery: _Delivery) -> None:
        """Put files whose segments have been written into the next commit."""
        self._pending.append(delivery)
        if (delivery.segments or delivery.labels) and time.monotonic() >= self._next_commit:
            self.commit_unless_overwriting()

    def commit_unless_overwriting(self) -> None:
        """Commit, unless there are old rows, which must stay until all new ones are in."""
        if not self.store.replaced:
            self.commit()

    def commit(self) -> None:
        """Publish the pending files, but none that another run has added. If one is refused, those before it go in."""
        pending, self._pending, start = self._pending, [], time.monotonic()
        while pending:
            delivered, refusal = _Delivered(), None
            with suppress(OvertakenError), self.store.change("ingest") as change:
                change.supersede(segment.group for delivery in pending for segment in delivery.segments)
                deliveries = self._prepare(change, pending)
                try:
                    self._deliver(change, deliveries, delivered)
                except ValueError as error:
                    refusal = error
                if delivered.notes and not (refusal and self.store.replaced):
                    change.note(delivered.notes)
                    change.commit()
                    self.delivered.append(delivered)
                    logger.info("%s has %d rows", self.store.files.location, self.store.snapshot.size)
                else:
                    change.abandon()
                pending, self._next_commit = [], time.monotonic() + _WAIT_AFTER_COMMIT * (time.monotonic() - start)
            if refusal and not pending:
                raise refusal

    def _prepare(self, change: Change, pending: list[_Delivery]) -> list[_Delivery]:
        start, location = change.start, self.store.files.location
        schema, deliveries = self.schema or start.schema, self._not_in(start, pending)
        if schema.n_labels < start.schema.n_labels:  # another run has brought new ones
            schema = schema.with_names_of(start.schema)

        def require_as_planned(newest: Snapshot) -> None:
            """The files are sorted out again if the rows or the keys have changed, so that none comes twice."""
            if newest.manifest.number and newest.schema.with_names_of(schema) != schema:
                raise ConflictError(f"Another run gave {location} other columns than this one read. Run again.")
            if _state_of(newest) != _state_of(start):
                raise OvertakenError

        columns = self._columns | start.manifest.columns | self.more_columns
        change.require(require_as_planned)
        change.update(kind=DATASET, schema=schema, columns=columns, salt=start.manifest.salt or self.salt)
        if schema.labels and schema.labels.count > (columns["labels"].width or 0):
            change.widen(schema.labels)
        merge_tail(change, Executor(), Segmenting.of_data(schema))
        return deliveries

    def _deliver(self, change: Change, deliveries: list[_Delivery], delivered: _Delivered) -> None:
        """Check the ids of all files at once. Only where that finds something are they taken apart."""
        written = [segment for delivery in deliveries for segment in delivery.segments]
        are_new = not any(delivery.labels for delivery in deliveries) and are_all_new(change.draft, written)
        if not are_new and len(deliveries) > 1:
            for half in (deliveries[: len(deliveries) // 2], deliveries[len(deliveries) // 2 :]):
                self._deliver(change, half, delivered)
            return
        notes, known = delivered.notes, change.start.keys
        for files, segments, key, labels, votes in deliveries:
            if votes is not None and _state_of(change.start) != _state_of(self._start):
                raise _StaleVotesError
            if key in known or key in notes:
                note, delivered.n_copies = Note(MOVED), delivered.n_copies + len(files)
            elif are_new:
                change.append(segments)
                note = Note("ingest", sum(segment.size for segment in segments)) if segments else Note(MOVED)
            else:
                note, n_erased = revise(change, segments, files[0].location, self._replaces_rows, labels)
                delivered.n_erased += n_erased
            keys = [version.key for version in files if version.key not in known and version.key not in notes]
            notes |= dict.fromkeys(keys, Note(note.kind)) | dict.fromkeys(keys[:1], note)  # the first counts all rows
            notes |= {key: Note(MOVED)} if key else {}
            notes |= {version.votes_key: Note(MOVED) for version in votes or ()}
        change.index_ids()

    def _not_in(self, newest: Snapshot, pending: list[_Delivery]) -> list[_Delivery]:
        known, new = {version.location for version in files_in(newest.keys.keys() - self._start.keys.keys())}, []
        for delivery in pending:
            taken = [version.location in known for version in delivery.files]
            if not any(taken):
                new.append(delivery)
            elif not all(taken):
                raise ConflictError(f"Another run added some of these files to {self.store.files.location}. Run again.")
        return new


def _state_of(data: Snapshot) -> tuple[object, ...]:
    """Return what changes whenever the rows, the files or the salt of a data set do."""
    return data.manifest.changes, len(data.keys), data.manifest.salt


class _Ingestion:
    """One run of `ingest`. Making it refuses a place that cannot hold the data set, before any file is read."""

    def __init__(self, files: Files, reading: ReadState, overwrite: bool, replaces: bool) -> None:
        self._location, self._reading, self._replaces = files.location, reading, replaces
        self._publisher = _Publisher(files, overwrite, replaces)
        self._store, self._insisted = self._publisher.store, set[FileVersion]()
        if replaces and self._publisher.schema:
            require_stored_ids(self._store.snapshot, "correct")

    def run(self, paths: Paths, storage_options: Options) -> Dataset:
        """Add the sources that are new. If one fails, those before it stay in, unless they replace older rows."""
        publisher, location = self._publisher, self._location
        ledger = Ledger(self._store.snapshot.keys, location)
        units, vote_units = find_units(paths, self._reading.options, storage_options, without=location)
        reading = self._expecting()
        self._require_same_raters(reading)
        if are_long := bool(reading.raters) and not vote_units:
            units, vote_units = [], units
        files = ledger.plan(units, ledger.versions_of(units), self._replaces, named_files(paths))
        votes, self._insisted = ledger.plan_votes(vote_units, bool(reading.raters)), files.insisted
        for version in files.moved + votes.moved:
            publisher.add(_Delivery([version]))
        n_erased = 0
        try:
            with progress.progress("Ingesting", len(files.new)):
                if vote_units:
                    n_erased = self._add_with_votes(files.new, None if are_long else vote_units, votes)
                else:
                    self._add_all(files.new)
            publisher.commit()
        finally:
            publisher.commit_unless_overwriting()
            self._reading.bad_rows.report()
        files.require_unchanged(
            f"Put new rows in a file of their own, pass {option('replace', True)} to update rows by their ids, or "
            f"start afresh with {option('overwrite', True)}."
        )
        if not publisher.schema:
            raise ValueError(f"The files have no rows, so nothing was written to {location}.")
        notes = [note for delivered in publisher.delivered for note in delivered.notes.values()]
        added = Added(
            rows=sum(note.n_rows for note in notes),
            files=sum(note.kind != MOVED for note in notes),
            skipped=files.n_skipped + votes.n_skipped + sum(one.n_copies for one in publisher.delivered),
            replaced=sum(note.n_revised for note in notes),
            erased=n_erased + sum(one.n_erased for one in publisher.delivered),
        )
        return to_dataset(all_examples_in(self._store.snapshot), added, self._store)

    def _require_same_raters(self, reading: ReadState) -> None:
        if reading.schema and folded(reading.raters or "") != folded(reading.schema.raters or ""):
            raise ValueError(
                f"{self._location} was not ingested with {option('raters', reading.raters)}, so it cannot tell whose "
                f"its votes are. Leave that option out, or ingest all files again with {option('overwrite', True)}."
            )

    def _add_with_votes(self, new: list[NewUnit], vote_units: Sequence[Unit] | None, votes: FilePlan[Unit]) -> int:
        """Add all new files together, since any vote may be for an item in any of them. Returns the rows erased.

        With no `vote_units`, the files of votes are long tables.
        """
        if not new and not votes.new:
            return 0
        from streamhash.data.vote_join import VOTES_COLUMN  # DuckDB is slow to import
        from streamhash.data.votes import join_votes

        reading, data = replace(self._expecting(), corrects=False), self._store.snapshot
        if reading.schema:
            require_stored_ids(data, "give the votes to")
        unseen = [unit for unit, _ in votes.new]
        units = Units([unit for unit, _ in new], vote_units) if vote_units else Units(unseen, unseen)
        joined = join_votes(units, reading, data, unseen, self._replaces, self._publisher.salt)
        files = list(dict.fromkeys([*(version for _, versions in new for version in versions), *votes.new_files]))
        labels = self._new_labels(joined.late, joined.where) if joined.late else None
        delivery = _Delivery(files, labels=labels, votes=votes.new_files)
        self._publisher.more_columns["votes"] = VOTES_COLUMN
        if joined.items:
            self._add_together(joined.items, reading, delivery)
        else:
            self._publisher.add(delivery)
        return joined.n_erased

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
                self._add_in_parallel(waiting, ParseJob(self._expecting(), witness))
            else:
                self._add_next(waiting)

    def _add_in_parallel(self, waiting: deque[NewUnit], job: ParseJob) -> None:
        """Add files until none is left, or until those that have been parsed ahead no longer fit.

        That is when one brings names that those after it must be matched by, or takes others along.
        """
        with closing(parse_ahead([unit for unit, _ in waiting], job, self._store)) as outcomes:
            for parsed in outcomes:
                n_after = len(waiting) - 1
                if parsed is None:
                    self._add_next(waiting)
                else:
                    for message in parsed.warnings:
                        warn(message)
                    self._reading.bad_rows.take_over(parsed.bad_rows)
                    self._publish(parsed.written, _Delivery(waiting.popleft()[1]))
                if not waiting or len(waiting) != n_after or self._publisher.schema != job.reading.schema:
                    return

    def _add_next(self, waiting: deque[NewUnit]) -> None:
        """Add the next file in this process. If it is a table of bags, those after it go with it."""
        reading, (unit, files) = self._expecting(), waiting.popleft()
        try:
            stream = open_stream(unit, reading)
        except EmptyFileError:  # it is not noted, so that it may still be filled
            return
        if stream.schema.features is None:
            if rows := spool_corrections(stream):
                self._publisher.add(_Delivery(files, labels=self._new_labels(rows, stream.where)))
            progress.advance(len(files))
        elif stream.of_instances:
            together = [(unit, files)]
            while waiting and not _has_labels_alone(waiting[0][0], reading):
                together.append(waiting.popleft())
            self._add_bags(together, reading)
        else:
            self._add(stream, _Delivery(files))

    def _add_bags(self, new: list[NewUnit], reading: ReadState) -> None:
        """Add files together, since the rows of a bag may lie in any of them."""
        units = [unit for unit, _ in new]
        bags = gather(units, reading)
        if not self._replaces and (bag := first_stored_bag(self._store.snapshot, bags)) is not None:
            raise ValueError(f"{self._location} already has the bag {bag!r}. Ingest all rows of a bag in one run.")
        self._add_together(bags, reading, _Delivery([version for _, files in new for version in files]))

    def _add_together(self, examples: Examples, reading: ReadState, delivery: _Delivery) -> None:
        # Rows that were skipped have been counted already. Only arrays of bags can still have bad ones.
        checking = reading if examples.schema.bag else replace(reading, bad_rows=BadRowLog())
        self._add(as_stream(examples, checking, delivery.files[0].location), delivery)

    def _expecting(self) -> ReadState:
        """Return the reading of the next file, whose columns must be those of the data set."""
        schema = self._publisher.schema
        return replace(self._reading, schema=schema, corrects=self._replaces) if schema else self._reading

    def _add(self, stream: Stream, delivery: _Delivery) -> None:
        writer = self._store.new_writer()
        try:
            written = write_file(stream, self._publisher.schema, writer)
        except BaseException:
            discard(writer.files, [writer])
            raise
        if written:
            self._publish(written, delivery)

    def _publish(self, written: WrittenFile, delivery: _Delivery) -> None:
        files = delivery.files
        if self._replaces and not written.schema.ids:
            problem = f"{option('replace', True)} needs ids, but {files[0].location} has none."
            raise ValueError(f"{problem} Name them with {option('ids')}.")
        require_deletions_kept(self._store, files, bool(written.schema.ids))
        self._publisher.settle(written)
        key = None if delivery.votes is not None or not self._insisted.isdisjoint(files) else written.rows_key
        self._publisher.add(delivery._replace(segments=written.segments, rows_key=key))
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
    ones. A file that has changed since is a `ValueError`, raised after the others are in. So is a file that repeats an
    id, before any of its rows go in. Rows whose ids were deleted are left out. Many files are parsed at once, on
    threads or on the current Dask cluster.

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
        with suppress(_StaleVotesError):
            return _Ingestion(files, reading.with_new_log(), overwrite, replace).run(sources, storage_options)


def _has_labels_alone(unit: Unit, reading: ReadState) -> bool:
    if not reading.corrects:
        return False
    try:
        with warnings_held_back():  # they come again when the rows are read
            return open_stream(unit, reading).schema.features is None
    except EmptyFileError:
        return False
