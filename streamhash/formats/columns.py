"""Decide which of a table's columns are the features, the labels, the ids and the bags."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.names import folded
from streamhash.formats.limits import MOST_COLUMNS
from streamhash.formats.names import USUAL, listed, match
from streamhash.formats.request import Request

_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")  # as pandas writes an unnamed one
_ID_LIKE = re.compile(r"(?i:[\W_]id)$|[a-z]I[Dd]$")
_LABEL = re.compile(r"labels?([\W_\d].*)?")


class Layout(NamedTuple):
    """The columns of each role. `ids` and `bag` have one or none."""

    features: list[str]
    labels: list[str]
    ids: list[str]
    bag: list[str]

    @property
    def id_name(self) -> str | None:
        return self.ids[0] if self.ids else None


def _has_usual_role(name: str, given: Mapping[str, Any]) -> bool:
    usual = {"ids": name in USUAL["ids"], "bag": name in USUAL["bag"], "labels": bool(_LABEL.fullmatch(name))}
    return any(found and given[role] is None for role, found in usual.items())


def choose_columns(
    columns: Sequence[str],
    request: Request,
    where: str,
    widths: Mapping[str, int] | None = None,
    index: Sequence[str] = (),
) -> Layout:
    """`widths` are those of the columns that hold lists. Those of an `index` are features only if named."""
    if len(columns) > MOST_COLUMNS:
        raise ValueError(f"{where} has {len(columns):,} columns, and the limit is {MOST_COLUMNS:,}.")
    widths, expected = widths or {}, request.expected
    names = [name for name in columns if not _INDEX.fullmatch(folded(name))]
    given = {role: getattr(request, role) for role in Layout._fields}
    chosen = {role: match(wanted, names, role, where) for role, wanted in given.items() if wanted is not None}
    # A glob such as "*" for the features leaves out what has another role.
    others = {name for role, found in chosen.items() if role != "features" for name in found}
    if "features" in chosen:
        spelt = {folded(name) for one in np.atleast_1d(given["features"]) for name in (one, *one.split(","))}
        others |= {name for name in names if folded(name) not in spelt and _has_usual_role(folded(name), given)}
        chosen["features"] = [name for name in chosen["features"] if name not in others]

    def free() -> list[str]:
        taken = {name for found in chosen.values() for name in found}
        return [name for name in names if name not in taken]

    def as_before(role: str, known: list[str]) -> list[str]:
        stems = [name if name in present else re.sub(r"\[\d+\]$", "", name) for name in known]
        return match(list(dict.fromkeys(stems)), names, role, where, globs=False)

    present = set(names)
    if expected and "features" not in chosen:
        fitting = [
            name for name in free() if widths.get(name) == expected.n_features and folded(name) not in USUAL["labels"]
        ]
        if len(fitting) == 1:
            chosen["features"] = fitting
        elif expected.feature_names:
            chosen["features"] = as_before("features", expected.feature_names)
    if expected and expected.label_names and "labels" not in chosen:
        if "labels" not in request.roles:
            known = set(map(folded, expected.label_names))
            chosen["labels"] = [name for name in free() if folded(name) in known]
        elif not any(folded(name) in USUAL["labels"] for name in widths):
            chosen["labels"] = as_before("labels", expected.label_names)
    if expected and expected.id_name and "ids" not in chosen:
        same = [name for name in free() if folded(name) == folded(expected.id_name)]
        chosen |= {"ids": same} if same else {}
    for role in ("bag", "ids"):
        chosen.setdefault(role, [name for name in free() if folded(name) in USUAL[role] and name not in widths])
        if len(chosen[role]) > 1:
            raise ValueError(
                f"{role} is one column, but could be any of {listed(chosen[role])} in {where}. Pass {role}=."
            )
    if given["ids"] is None and chosen["bag"]:
        chosen["instance ids"], chosen["ids"] = chosen["ids"], []
    usual = [name for name in free() if name in widths and folded(name) in USUAL["labels"]]
    chosen.setdefault("labels", usual or [name for name in free() if _LABEL.fullmatch(folded(name))])
    chosen["index"] = list(index)
    if "features" not in chosen and "features" in request.roles:
        lists = [name for name in free() if name in widths]
        chosen["features"] = [name for name in lists if folded(name) in USUAL["features"]] or free()
        if lists and len(chosen["features"]) > 1:
            raise ValueError(
                f"Cannot tell which columns of {where} are features: {listed(chosen['features'])}. Name them with "
                "features=, or name the others with labels= and ids=."
            )
        if not expected and (name := next(filter(_ID_LIKE.search, chosen["features"]), "")):
            warnings.warn(
                f"The column {name!r} of {where} is taken as a feature. If it holds ids, pass ids={name!r}. If not, "
                "name the features with features=.",
                stacklevel=2,
            )
    layout = Layout._make(chosen[role] if role in request.roles else [] for role in Layout._fields)
    if "features" in request.roles and not layout.features:
        raise ValueError(f"{where} has no column left for the features. It holds {listed(columns)}.")
    counts = Counter(columns)
    if repeated := [name for found in layout for name in found if counts[name] > 1]:
        raise ValueError(f"{where} has {counts[repeated[0]]} columns named {repeated[0]!r}. Rename all but one.")
    return layout
