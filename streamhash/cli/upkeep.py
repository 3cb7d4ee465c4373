"""The commands that report on a store or look after it."""

import json
from typing import Any

from streamhash.cli.session import printable
from streamhash.datasets.ledger import origins_in
from streamhash.formats.names import join_names
from streamhash.index.store import Store
from streamhash.index.upkeep import Upkeep
from streamhash.storage.manifest import DATASET, Manifest


class _AnyStore(Upkeep):
    """A model, an index or a data set, opened only to be looked after."""

    def __init__(self, location: str) -> None:
        self._store = Store.open(location)

    @property
    def _opened(self) -> Store:
        return self._store

    @property
    def manifest(self) -> Manifest:
        return self._store.snapshot.manifest


def _report(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields, indent=2))
        return
    for name, value in fields.items():
        if isinstance(value, dict):
            value = [f"{key}={setting}" for key, setting in value.items()]
        if value is not None:
            print(printable(f"{name:14} {join_names(value) if isinstance(value, list) else value}"))


def info(location: str, as_json: bool) -> None:
    manifest = _AnyStore(location).manifest
    fields = {"kind": manifest.kind, "format": manifest.format, "commit": manifest.number}
    if manifest.n_bits or manifest.kind == DATASET:
        fields |= {"rows": manifest.size, "segments": len(manifest.segments)}
    if manifest.n_bits:
        fields |= {
            "deleted_rows": sum(one.size - one.live for one in manifest.segments),
            "n_bits": manifest.n_bits,
            "ids": manifest.id_kind,
        }
    fields |= {"n_labels": manifest.n_labels} if manifest.n_labels else {}
    fields |= {name: value for name, value in manifest.description.items() if name != "class" and value != {}}
    _report(fields | {"files": [origin.location for origin in origins_in(manifest.keys)] or None}, as_json)


def verify(location: str, as_json: bool) -> None:
    store = _AnyStore(location)
    store.verify()
    _report({"commit": store.manifest.number, "whole": True}, as_json)


def compact(location: str, as_json: bool) -> None:
    store = _AnyStore(location)
    before = len(store.manifest.segments)
    if store.manifest.n_bits:  # other stores have no index to tidy
        store.compact()
    _report({"segments_before": before, "segments": len(store.manifest.segments)}, as_json)


def vacuum(location: str, older_than: str, as_json: bool) -> None:
    _report({"bytes_freed": _AnyStore(location).vacuum(older_than)}, as_json)
