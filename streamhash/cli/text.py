"""Put data sets and reports into words, and print them."""

import json
import math
import re
import sys
from typing import Any

import streamhash as sh

_MAX_NAMES, _MAX_VALUE_LENGTH = 30, 80
_MAX_CHECKS = 10  # the latest; JSON has them all


def printable(text: str) -> str:
    """Show control characters as escapes, so that a name cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def join_names(names: list[str]) -> str:
    """List names, leaving out the middle of a long list."""
    if len(names) > _MAX_NAMES:
        names = [*names[: _MAX_NAMES // 2], f"… {len(names) - _MAX_NAMES} more …", *names[-_MAX_NAMES // 2 :]]
    return ", ".join(str(name)[:_MAX_VALUE_LENGTH] for name in names) or "nothing"


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def summarise(summary: str) -> None:
    """Print what a command has done, unless it is to be quiet."""
    import dask

    if not dask.config.get("streamhash.quiet", False):
        tell(summary)


def described(data: "sh.Dataset") -> str:
    """Return a phrase such as "200 rows with 12 features, 4 labels and text ids"."""
    if isinstance(data.features, sh.Bags):
        size, n_features = f"{len(data.features)} bags", data.features.instances.shape[1]
    else:
        size, n_features = f"{data.features.shape[0]} rows", data.features.shape[1]
    n_labels = "no" if data.labels is None else data.labels.shape[1]
    id_kind = "no" if data.ids is None else "text" if data.ids.dtype == object else "integer"
    return f"{size} with {n_features} features, {n_labels} labels and {id_kind} ids"


def kinds_in_words(columns: dict[str, list[str]]) -> list[str]:
    """Return a line such as "categories: carrier, origin" for each kind of column."""
    return [f"{kind}: {join_names(names)}" for kind, names in columns.items()]


def check_in_words(check: dict[str, Any]) -> str:
    """Return a line such as "commit 4: loss 0.21 ± 0.01 on 256 of 1000 new rows, against 0.2 held out in the fit"."""
    line = "commit {commit}: loss {loss:.3g} ± {standard_error:.2g} on {sampled} of {rows} new rows".format_map(check)
    if check["held_out_loss"] is not None and math.isfinite(check["held_out_loss"]):
        line += f", against {check['held_out_loss']:.3g} held out in the fit"
    return f"{line}, a clear fall" if check["fell"] else line


def _settings_in_words(settings: dict[str, Any]) -> str:
    """Return a phrase such as "hidden=[128], instances=(epochs=4)". Long lists lose their middle."""

    def shown(value: object) -> str:
        if isinstance(value, dict):
            return f"({_settings_in_words(value)})"
        return f"[{join_names(value) if value else ''}]" if isinstance(value, list) else str(value)[:_MAX_VALUE_LENGTH]

    return ", ".join(f"{name}={shown(value)}" for name, value in settings.items())


def print_report(fields: dict[str, Any], as_json: bool) -> None:
    """Print fields as JSON, or as a line for each that has a value."""
    if as_json:
        print(json.dumps(fields, indent=2))
        return
    width = max(14, *map(len, fields))
    for name, value in fields.items():
        if name == "checks":
            value = f"\n{'':{width}} ".join(map(check_in_words, value[-_MAX_CHECKS:]))
        if name == "columns":
            value = f"\n{'':{width}} ".join(kinds_in_words(value))
        if isinstance(value, dict):
            value = _settings_in_words(value) or "nothing"
        if value is not None:
            print(printable(f"{name:{width}} {join_names(value) if isinstance(value, list) else value}"))
