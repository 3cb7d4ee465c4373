"""Turn the arguments of `read`, and of the functions that share them, into a request for the parsers."""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from streamhash.formats.bad_rows import BadRowLog
from streamhash.formats.request import ROLES, Expected, Request
from streamhash.index.ids import STRING
from streamhash.storage.manifest import Manifest

ReadOptions = Mapping[str, Any]  # the keyword arguments of `read` that say how files are parsed

_OPTIONS = {field.name for field in fields(Request)} - {"bad_rows", "expected", "roles"} | {"skip_bad_rows"}


def make_request(caller: str, options: ReadOptions) -> Request:
    """Return the request for the options that were passed to the function named `caller`."""
    if unknown := set(options) - _OPTIONS:
        raise TypeError(f"{caller}() got an unexpected keyword argument {min(unknown)!r}")
    parsing = dict(options)
    bad_rows = BadRowLog(parsing.pop("skip_bad_rows", False))
    return Request(**parsing, bad_rows=bad_rows)


def with_roles(request: Request, roles: Collection[str]) -> Request:
    """Ask for only some of the features, labels and ids. Bags are a way of holding features, and go with them."""
    wanted = {*roles, "bag"} if "features" in roles else set(roles)
    return replace(request, roles=tuple(role for role in ROLES if role in wanted))


def for_model(request: Request, manifest: Manifest) -> Request:
    """Ask for the columns that a model was fitted on, and for its kind of ids."""
    expected = Expected.from_description(manifest.description, manifest.id_kind == STRING)
    if "features" not in request.roles:
        expected = expected._replace(feature_names=None)
        if "labels" not in request.roles:
            expected = expected._replace(label_names=None)
    return replace(request, expected=expected)
