"""The commands that write to a store. Each returns its summary."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

import streamhash as sh
from streamhash.cli.inputs import estimator_for, opened, request_for, require_shape, units_for, with_index
from streamhash.cli.options import Learning, Reading
from streamhash.formats import ingested
from streamhash.formats.dataset import Contents
from streamhash.formats.ingestion import Ingestion
from streamhash.formats.opening import Unit
from streamhash.formats.provenance import CHANGED, MOVED, NEW, TAKEN, Ledger, Origin, changed_error
from streamhash.formats.request import Faults, Request
from streamhash.formats.sources import find_sources
from streamhash.index.changes import note
from streamhash.index.ids import DEFAULT
from streamhash.ldl.base import HashedLDL
from streamhash.storage import log
from streamhash.storage.generation import NewGeneration
from streamhash.storage.locations import open_files


def _added(rows: int, files: int, skipped: int) -> str:
    return f"Added {rows} rows from {files} file{'s' * (files != 1)}, and skipped {skipped} already in."


def _described(contents: Contents) -> str:
    kind, features, labels, ids = contents.outline()
    return f"{contents.features.shape[0]} {kind.removeprefix('single ')} with {features}, {labels} and {ids}"


def ingest(data: list[str], store: str, reading: Reading, overwrite: bool) -> str:
    ingestion = Ingestion(open_files(store), request_for(reading), overwrite)
    ingestion.run(find_sources(data))
    added = _added(ingestion.added_rows, ingestion.added_files, ingestion.skipped_files)
    return f"{added} {store} holds {_described(ingestion.contents())}."


class _Part(NamedTuple):
    origins: list[Origin]
    open: Callable[[], Contents]


def _parts(units: list[Unit], request: Request, ledger: Ledger) -> Iterator[_Part]:
    """An ingested data set stands for the files that it came from."""
    for unit in units:
        if unit[0].format == "store":
            files = open_files(unit[0].location)
            for origins, contents in ingested.parts_of(files, log.require_latest(files)):
                yield _Part(origins, partial(contents.in_order, request.expected, origins[0].location))
        else:
            own = replace(request, faults=Faults(request.faults.skip))
            yield _Part([ledger.origin_of(source) for source in unit], partial(opened, [unit], own))


def fit(data: list[str], store: str, learning: Learning, reading: Reading, overwrite: bool) -> str:
    target = NewGeneration(open_files(store), overwrite)  # before the files are parsed, so that it sees any add since
    request = request_for(reading)
    units = units_for(data, request)

    def keys_now(known: list[str]) -> list[str]:
        return [origin.key for part in _parts(units, request, Ledger(known)) for origin in part.origins]

    keys, before = keys_now([]), None
    while keys != before:  # the files noted as taken must be those that were read, though an ingest may be running
        contents = opened(units, request)
        keys, before = keys_now(keys), keys
    model = estimator_for(learning, contents)
    if isinstance(model, HashedLDL):
        model._fit(contents.features, contents.labels, contents.ids, target, {key: ["fit", 0] for key in keys})
    else:
        model.fit(contents.features, contents.labels, store=store, overwrite=overwrite)
    return f"Fitted {type(model).__name__} on {_described(contents)}."


def add(store: str, data: list[str], reading: Reading, replacing: bool) -> str:
    model = with_index(sh.load(store), store)
    manifest = model._opened.snapshot.manifest
    numbered = manifest.id_kind == DEFAULT and reading.ids is None
    request = request_for(reading, model, without=("ids",) * numbered)
    ledger, rows, added, skipped, changed = Ledger(manifest.keys), 0, 0, 0, []
    parts = list(_parts(units_for(data, request), request, ledger))
    moved: dict[str, list] = {}
    for part, status in zip(parts, ledger.statuses([part.origins for part in parts]), strict=True):
        if status == NEW or (replacing and status != TAKEN):
            contents = part.open()
            require_shape(contents, model)
            # A file that has changed back to what it once was is a new change, and needs a new key.
            again = {} if status == NEW else {"touched": f"commit-{manifest.number}"}
            keys = [origin._replace(**again).key for origin in part.origins]
            rows += model._add(contents.features, contents.labels, None if numbered else contents.ids, keys, replacing)
            added += len(keys)
        elif status == CHANGED:
            changed += [origin.location for origin in part.origins]
        else:
            skipped += len(part.origins)
            moved |= {origin.key: [MOVED, 0] for origin in part.origins if status == MOVED}
    if moved:  # so that a later change at the new place is noticed
        note(model._opened, moved)
    if changed:
        raise changed_error(
            changed, store, "Put new rows in a new file, or pass replace=True to update rows by their ids."
        )
    return f"{_added(rows, added, skipped)} {store} holds {len(model.index_)} rows."


def delete(store: str, data: list[str], reading: Reading) -> str:
    model = with_index(sh.load(store), store)
    request = request_for(reading, model, without=("features", "labels", "bag"))
    request = replace(request, text_ids=request.wants_text_ids, expected=None)
    ids = opened(units_for(data, request), request).ids
    if ids is None:
        raise ValueError(f"Found no ids in {data[0]}. Name them with ids=.")
    return (
        f"Deleted {model.delete(np.asarray(ids.read(0, ids.shape[0])))} rows. {store} holds {len(model.index_)} rows."
    )
