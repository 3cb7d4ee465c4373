"""The commands that report on a store or look after it."""

import json
from typing import Any

from streamhash.cli.session import printable
from streamhash.formats import ingested
from streamhash.formats.names import listed
from streamhash.formats.provenance import origins_in
from streamhash.index.store import Store
from streamhash.storage.manifest import FORMAT_VERSION


def _report(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields, indent=2))
        return
    for name, value in fields.items():
        if isinstance(value, dict):
            value = [f"{key}={setting}" for key, setting in value.items()]
        if value is not None:
            print(printable(f"{name:14} {listed(value) if isinstance(value, list) else value}"))


def info(location: str, as_json: bool) -> None:
    manifest = Store.open(location).snapshot.manifest
    description = manifest.model or {"class": "HammingIndex"}
    fields = {"kind": description["class"], "format": FORMAT_VERSION, "commit": manifest.number}
    if manifest.n_bits or description["class"] == ingested.CLASS:
        fields |= {"rows": manifest.size, "segments": len(manifest.segments)}
    if manifest.n_bits:
        fields |= {
            "deleted_rows": sum(one.size - one.live for one in manifest.segments),
            "n_bits": manifest.n_bits,
            "ids": manifest.id_kind,
        }
    fields |= {"n_labels": manifest.n_labels} if manifest.n_labels else {}
    fields |= {name: value for name, value in description.items() if name != "class" and value != {}}
    _report(fields | {"files": [origin.location for origin in origins_in(manifest.keys)] or None}, as_json)


def verify(location: str, as_json: bool) -> None:
    store = Store.open(location)
    store.verify()
    _report({"commit": store.snapshot.manifest.number, "whole": True}, as_json)


def compact(location: str, as_json: bool) -> None:
    store = Store.open(location)
    before = len(store.snapshot.manifest.segments)
    if store.snapshot.manifest.n_bits:  # other stores have no index to tidy
        store.compact()
    _report({"segments_before": before, "segments": len(store.snapshot.manifest.segments)}, as_json)


def vacuum(location: str, older_than: str, as_json: bool) -> None:
    _report({"bytes_freed": Store.open(location).vacuum(older_than)}, as_json)
