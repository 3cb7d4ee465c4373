"""From a command's options to data and estimators."""

import json
from dataclasses import asdict, replace
from typing import Any

import streamhash as sh
from streamhash.arrays.bags import BagReader
from streamhash.cli.options import Learning, Method, Reading
from streamhash.datasets.opening import open_all
from streamhash.formats.bad_rows import BadRowLog
from streamhash.formats.contents import Contents
from streamhash.formats.names import join_names
from streamhash.formats.request import Expected, Request
from streamhash.formats.sources import find_sources
from streamhash.formats.units import Unit, units_of
from streamhash.index.ids import STRING

_CLASSES = {Method.ridge: "RidgeHashLDL", Method.bcldl: "BCLDL", Method.bctable: "BCTable", Method.mimlh: "MIMLH"}


def request_for(reading: Reading, model: Any = None, without: tuple[str, ...] = ()) -> Request:
    """With a model, columns are matched to its names. The roles in `without` are not read."""
    options = asdict(reading)
    options["bad_rows"] = BadRowLog(options.pop("skip_bad_rows"))
    options["separator"] = "\t" if reading.separator in ("tab", r"\t") else reading.separator
    for role in ("features", "labels"):
        options[role] = options[role][0] if len(options[role] or ()) == 1 else options[role] or None
    request = Request(**options)
    request = replace(request, roles=tuple(role for role in request.roles if role not in without))
    if model is None:
        return request
    manifest = model._opened.snapshot.manifest
    return replace(request, expected=Expected.from_description(manifest.description, manifest.id_kind == STRING))


def units_for(data: list[str], request: Request) -> list[Unit]:
    return units_of(find_sources(data), request)


def opened(units: list[Unit], request: Request) -> Contents:
    contents = open_all(units, request)
    request.bad_rows.report()
    if "labels" in request.roles and contents.labels is None:
        holdings = f" Its columns are {join_names(contents.features.names)}." if contents.features.names else ""
        step = (
            "Ingest its files again with labels= and overwrite=True."
            if units[0][0].format == "store"
            else "Name them with labels=."
        )
        raise ValueError(f"Found no labels in {units[0][0]}. {step}{holdings}")
    return contents


def require_shape(contents: Contents, model: Any) -> None:
    bags, name = isinstance(contents.features, BagReader), type(model).__name__
    if bags != (name == "MIMLH"):
        raise ValueError(
            f"{name} takes single rows, but the data holds bags."
            if bags
            else f"{name} takes bags. Name their column with bag=."
        )


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower().replace("none", "null"))
    except ValueError:
        return text


def estimator_for(learning: Learning, contents: Contents) -> Any:
    method = learning.method or (Method.mimlh if isinstance(contents.features, BagReader) else Method.ridge)
    model = getattr(sh, _CLASSES[method])()
    require_shape(contents, model)
    settings = {name: _value(text) for name, _, text in (setting.partition("=") for setting in learning.set or ())}
    if learning.neighbors is not None:
        settings["n_neighbors"] = learning.neighbors
    if learning.bits is not None and method == Method.mimlh:
        settings["n_hashes"] = -(-learning.bits // settings.get("window", model.window))
    elif learning.bits is not None:
        settings["n_bits"] = learning.bits
    if unknown := set(settings) - set(model.get_params()):
        raise ValueError(f"{method} has no parameter {min(unknown)!r}. It has {join_names(list(model.get_params()))}.")
    return model.set_params(**settings)


def with_index(model: Any, store: str) -> Any:
    if not hasattr(model, "kneighbors"):
        raise ValueError(
            f"{store} is a model of bags, which keeps no rows to search, add to or delete. To take in new bags, fit it "
            "again with overwrite=True."
        )
    return model
