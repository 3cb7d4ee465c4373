"""Write the files of an ingestion as segments: one in this process, or many at once on threads or a cluster.

The tasks only work ahead. A file that a task has not finished, for whatever reason, is left to the calling process,
which then meets the same error, or finds that the worker merely could not reach the file or the store.
"""

import logging
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from itertools import chain, islice, starmap
from typing import NamedTuple

import numpy as np

from streamhash.arrays.labels import as_sparse_sets
from streamhash.data.ledger import fingerprint_of, rows_key
from streamhash.data.opening import open_stream
from streamhash.errors import warnings_held_back
from streamhash.formats import Unit
from streamhash.runtime import progress
from streamhash.runtime.budget import current_budget
from streamhash.runtime.executors import Executor, current_executor
from streamhash.runtime.threads import in_turn
from streamhash.schema import FEW_LABELS, Schema
from streamhash.storage.groups import GroupWriter
from streamhash.storage.log import discard
from streamhash.storage.manifest import Segment, StoredColumn
from streamhash.storage.segments import Columns, Segmenting, column_of, write_stream
from streamhash.storage.store import Store
from streamhash.tables.bad_rows import BadRowLog
from streamhash.tables.examples import ROLES, Batch, Stream
from streamhash.tables.options import ReadState

logger = logging.getLogger(__name__)

_WRITERS, _WRITERS_PER_TASK = 6, 2  # so that the disk works while the next rows are parsed
_BLOCKS_PER_TASK = 8  # the text, its cells, the block that is being made, and those that are being written
_FILES_AHEAD = 4  # for each slot. More would even out their sizes better, but a kill loses all that is not committed.


class WrittenFile(NamedTuple):
    """The segments of a file, the columns that a data set with it alone would have, and the key of its rows."""

    segments: list[Segment]
    schema: Schema
    columns: dict[str, StoredColumn]
    rows_key: str


def _columns_of(schema: Schema, batch: Batch) -> Columns:
    if schema.labels and schema.labels.are_sets and schema.labels.count > FEW_LABELS:
        batch = batch._replace(labels=as_sparse_sets(batch.labels > 0))
    return {role: block for role in (*ROLES, "votes") if (block := getattr(batch, role)) is not None}


def write_batches(
    batches: Iterable[Batch], schema: Schema, writer: GroupWriter, n_writers: int = _WRITERS
) -> list[Segment]:
    """Write rows as the segments of a data set."""
    return write_stream(map(partial(_columns_of, schema), batches), writer, Segmenting.of_data(schema), n_writers)


def write_file(
    stream: Stream, settled: Schema | None, writer: GroupWriter, n_writers: int = _WRITERS
) -> WrittenFile | None:
    """Write a file for a data set with the `settled` columns. One with no rows gives None."""
    batches = filter(lambda batch: batch.n_rows, stream.batches)
    if (first := next(batches, None)) is None:
        return None
    if settled:
        settled.require_alike(stream.schema, stream.where, writer.files.location)
    schema = stream.schema
    columns = {name: column_of(block) for name, block in _columns_of(schema, first._replace(votes=None)).items()}
    if schema.labels and first.votes is None:  # rows of another data set come without who voted for them
        schema = replace(schema, labels=replace(schema.labels, raters=None))
    fingerprint = np.zeros(2, np.uint64)

    def counted(batch: Batch) -> Batch:
        fingerprint[:] += fingerprint_of(batch)
        return batch

    all_batches = map(counted, chain(iter([first]), batches))
    del first  # so that it is freed once it has been written
    segments = write_batches(all_batches, stream.schema, writer, n_writers)
    return WrittenFile(segments, schema, columns, rows_key(fingerprint))


class Parsed(NamedTuple):
    """A file that a task has written, with what it has to say to the user."""

    written: WrittenFile
    bad_rows: BadRowLog
    warnings: list[str]


class _FileTask(NamedTuple):
    unit: Unit
    writer: GroupWriter
    states: list[tuple[int, int] | None]


_Outcomes = Generator[Parsed | None, None, None]


def _states(unit: Unit) -> list[tuple[int, int] | None]:
    """Return the size and time of each local file, which differ on a worker that has another file at that path."""
    found = [os.stat(source.location) if os.path.exists(source.location) else None for source in unit]
    return [(state.st_size, state.st_mtime_ns) if state else None for state in found]


def parse_ahead(units: Sequence[Unit], reading: ReadState, store: Store, witness: str) -> _Outcomes:
    """Yield the outcome for each unit in turn. Closing the generator removes whatever has not been yielded.

    `witness` is a group of the store, by which a worker tells that it sees the same one.
    """
    unclaimed: dict[int, GroupWriter] = {}

    def new_task(number: int, unit: Unit) -> _FileTask:
        unclaimed[number] = store.new_writer()
        return _FileTask(unit, unclaimed[number], _states(unit))

    with current_executor(False) as executor:
        run = _on_workers if executor.remote else _on_threads
        outcomes = run(executor, partial(_parse, reading, witness), starmap(new_task, enumerate(units)))
        try:
            for number, parsed in enumerate(outcomes):
                if parsed:
                    del unclaimed[number]
                yield parsed
        finally:
            outcomes.close()
            if unclaimed:
                discard(store.files, unclaimed.values())


def _on_workers(executor: Executor, parse: Callable[..., Parsed | None], tasks: Iterator[_FileTask]) -> _Outcomes:
    while some := list(islice(tasks, _FILES_AHEAD * executor.slots)):
        with progress.hidden():
            outcomes = executor.map("ingest", parse, some, _BLOCKS_PER_TASK * executor.budget.block)
        yield from outcomes


def _on_threads(executor: Executor, parse: Callable[..., Parsed | None], tasks: Iterator[_FileTask]) -> _Outcomes:
    """Unlike a graph, this gives each file as soon as those before it are done, and can stop in the middle of one."""
    budget, stop = current_budget(), threading.Event()
    n_threads = min(executor.slots, budget.tasks_at_once(_BLOCKS_PER_TASK * budget.block))
    with ThreadPoolExecutor(n_threads) as pool:
        try:
            futures = (pool.submit(copy_context().run, parse, task, stop) for task in tasks)
            yield from in_turn(futures, _FILES_AHEAD * n_threads - 1)
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def _parse(reading: ReadState, witness: str, task: _FileTask, stop: threading.Event | None = None) -> Parsed | None:
    where, reading = str(task.unit[0]), reading.with_new_log()

    def unless_stopped(batch: Batch) -> Batch:
        if stop and stop.is_set():
            raise InterruptedError("The ingestion has ended.")
        return batch

    try:
        if _states(task.unit) != task.states or not task.writer.files.names(witness):
            logger.info("This worker does not see %s or the store, so the client will parse it", where)
            return None
        with warnings_held_back() as warnings:
            table = open_stream(task.unit, reading)
            if table.of_instances or not table.schema.features:
                return None
            table = table._replace(batches=map(unless_stopped, table.batches))
            written = write_file(table, reading.schema, task.writer, _WRITERS_PER_TASK)
    except Exception as error:
        logger.info("A task failed on %s, so the client will parse it: %r", where, error)
        return None
    return Parsed(written, reading.bad_rows, warnings) if written else None
