"""The commands that write to a store. Each returns its summary."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import streamhash as sh
from streamhash.arrays.bags import BagReader
from streamhash.cli.inputs import estimator_for, opened, request_for, require_shape, units_for, with_index
from streamhash.cli.options import Learning, Reading
from streamhash.datasets import ingested
from streamhash.datasets.ingestion import Ingestion
from streamhash.datasets.ledger import CHANGED, MOVED, NEW, TAKEN, Ledger, Origin, changed_error
from streamhash.datasets.repeats import PROBED_IDS, probed_segments, warn_of_repeat
from streamhash.formats.bad_rows import BadRowLog
from streamhash.formats.contents import Contents
from streamhash.formats.request import Request
from streamhash.formats.sources import find_sources
from streamhash.formats.units import Unit
from streamhash.index.changes import note
from streamhash.index.ids import DEFAULT, IdSet
from streamhash.index.lookup import locate, segment_ids
from streamhash.index.snapshot import Snapshot
from streamhash.ldl.base import HashedLDL
from streamhash.storage import log
from streamhash.storage.locations import open_files
from streamhash.storage.transaction import Transaction


def _added(rows: int, files: int, skipped: int, unit: str = "rows") -> str:
    return f"Added {rows} {unit} from {files} file{'s' * (files != 1)}, and skipped {skipped} already in."


def _described(contents: Contents) -> str:
    kind, features, labels, ids = contents.outline()
    return f"{contents.features.shape[0]} {kind.removeprefix('single ')} with {features}, {labels} and {ids}"


def ingest(data: list[str], store: str, reading: Reading, overwrite: bool) -> str:
    ingestion = Ingestion(open_files(store), request_for(reading), overwrite)
    ingestion.run(find_sources(data))
    contents = ingestion.contents()
    unit = "bags" if isinstance(contents.features, BagReader) else "rows"
    added = _added(ingestion.added_rows, ingestion.added_files, ingestion.skipped_files, unit)
    return f"{added} {store} holds {_described(contents)}."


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
            own = replace(request, bad_rows=BadRowLog(request.bad_rows.skip))
            yield _Part([ledger.origin_of(source) for source in unit], partial(opened, [unit], own))


def fit(data: list[str], store: str, learning: Learning, reading: Reading, overwrite: bool) -> str:
    target = Transaction.replacing(open_files(store), overwrite)  # before the files are parsed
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
        contents.features.file_keys = keys
        model._fit(contents.features, contents.labels, contents.ids, target)
    else:
        model.fit(contents.features, contents.labels, store=store, overwrite=overwrite)
    return f"Fitted {type(model).__name__} on {_described(contents)}."


def _first_stored(snapshot: Snapshot, ids: np.ndarray) -> Any:
    wanted = IdSet(ids)
    for segment in probed_segments(snapshot.manifest.segments):
        if len(found := locate(snapshot, segment, wanted)):
            return segment_ids(snapshot, segment)[found[:1]].tolist()[0]
    return None


def add(store: str, data: list[str], reading: Reading, replacing: bool) -> str:
    model = with_index(sh.load(store), store)
    before = model._opened.snapshot
    manifest = before.manifest
    numbered = manifest.id_kind == DEFAULT and reading.ids is None
    request = request_for(reading, model, without=("ids",) * numbered)
    ledger = Ledger(manifest.keys)
    rows = added = skipped = 0
    changed = []
    parts = list(_parts(units_for(data, request), request, ledger))
    moved: dict[str, list] = {}
    probes: list[np.ndarray] = []
    for part, status in zip(parts, ledger.statuses([part.origins for part in parts]), strict=True):
        if status == NEW or (replacing and status != TAKEN):
            contents = part.open()
            require_shape(contents, model)
            keys = [origin.key for origin in part.origins if origin.key not in manifest.keys]
            rows += model._add(contents.features, contents.labels, None if numbered else contents.ids, keys, replacing)
            added += len(part.origins)
            if contents.ids and not (numbered or replacing):
                probes.append(contents.ids.read(0, min(PROBED_IDS, contents.ids.shape[0])).copy())
        elif status == CHANGED:
            changed += [origin.location for origin in part.origins]
        else:
            skipped += len(part.origins)
            moved |= {origin.key: [MOVED, 0] for origin in part.origins if status == MOVED}
    if probes and (repeated := _first_stored(before, np.concatenate(probes))) is not None:
        warn_of_repeat(repeated, store, "To update rows by their ids, add with replace=True.")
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
    assert request.expected
    request = replace(request, expected=request.expected._replace(feature_names=None, label_names=None))
    ids = opened(units_for(data, request), request).ids
    if ids is None:
        raise ValueError(f"Found no ids in {data[0]}. Name them with ids=.")
    deleted = model.delete(np.asarray(ids.read(0, ids.shape[0])))
    return f"Deleted {deleted} rows. {store} holds {len(model.index_)} rows."
