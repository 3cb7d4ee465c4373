"""The commands that write to a store. Each returns its summary."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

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
from streamhash.index.ids import DEFAULT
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


def _parts(units: list[Unit], request: Request, ledger: Ledger) -> Iterator[tuple[Origin, Callable[[], Contents]]]:
    """Each file, and how to open it. An ingested data set stands for the files that it came from."""
    for unit in units:
        if unit[0].format != "store":
            origins = [ledger.origin_of(source) for source in unit]
            origin = origins[0]._replace(content="+".join(one.content for one in origins)) if unit[1:] else origins[0]
            yield (
                origin._replace(touched="-") if unit[1:] else origin,
                partial(opened, [unit], replace(request, faults=Faults(request.faults.skip))),
            )
            continue
        files = open_files(unit[0].location)
        for origin, contents in ingested.parts_of(files, log.require_latest(files)):
            yield origin, partial(contents.in_order, request.expected, origin.location)


def fit(data: list[str], store: str, learning: Learning, reading: Reading, overwrite: bool) -> str:
    target = NewGeneration(open_files(store), overwrite)  # before the files are parsed, so that it sees any add since
    request = request_for(reading)
    units = units_for(data, request)
    while True:  # the files noted as taken must be those that were read, though an ingest may be running
        origins = [origin for origin, _ in _parts(units, request, Ledger(()))]
        contents = opened(units, request)
        if origins == [origin for origin, _ in _parts(units, request, Ledger(origin.key for origin in origins))]:
            break
    model = estimator_for(learning, contents)
    if hasattr(model, "add"):
        keys = {origin.key: ["fit", 0] for origin in origins}
        model._fit(contents.features, contents.labels, contents.ids, target, keys)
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
    present = {origin.location for origin, _ in parts}
    moved: dict[str, list] = {}
    for origin, open_part in parts:
        status = ledger.status(origin, present)
        if status == NEW or (replacing and status != TAKEN):
            contents = open_part()
            require_shape(contents, model)
            # A file that has changed back to what it once was is a new change, and needs a new key.
            key = (origin if status == NEW else origin._replace(touched=f"commit-{manifest.number}")).key
            rows += model.add(
                contents.features, contents.labels, ids=None if numbered else contents.ids, key=key, replace=replacing
            )
            added += 1
        elif status == CHANGED:
            changed.append(origin.location)
        else:
            skipped += 1
            moved |= {origin.key: ["add", 0]} if status == MOVED else {}
    if moved:  # so that a later change at the new place is noticed
        model._opened.note(moved)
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
