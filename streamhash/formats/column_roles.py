"""Decide which of a table's columns are the features, the labels, the ids and the bags."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from streamhash.arrays.names import folded, not_among
from streamhash.errors import warn
from streamhash.formats.limits import MAX_COLUMNS
from streamhash.formats.names import DEFAULT_NAMES, is_label_column, join_names, match_names
from streamhash.formats.request import ROLES, Expected, Request
from streamhash.settings import option

# The names under which pandas and Dask write an index that has none.
_UNNAMED_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
_ID_LIKE = re.compile(r"(?i:[\W_]id)$|[a-z]I[Dd]$")


class Layout(NamedTuple):
    """The columns of each role. `ids` and `bag` have one column or none."""

    features: list[str]
    labels: list[str]
    ids: list[str]
    bag: list[str]

    @property
    def id_name(self) -> str | None:
        return self.ids[0] if self.ids else None


def choose_columns(
    columns: Sequence[str],
    request: Request,
    where: str,
    widths: Mapping[str, int] | None = None,
    index: Sequence[str] = (),
) -> Layout:
    """Give the columns their roles: as the request names them, else as before, else by the default names.

    `widths` has the length of each column of lists. The columns of a frame's `index` are features only if named.
    """
    if len(columns) > MAX_COLUMNS:
        raise ValueError(f"{where} has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}.")
    chooser = _Chooser(columns, request, where, widths or {}, index)
    chooser.take_named()
    if request.expected:
        chooser.take_expected(request.expected)
    chooser.take_defaults()
    if request.expected:
        chooser.check_unused(request.expected)
    layout = Layout._make(chooser.chosen[role] if role in request.roles else [] for role in ROLES)
    if "features" in request.roles and not layout.features:
        raise ValueError(f"{where} has no column left for the features. It holds {join_names(columns)}.")
    counts = Counter(columns)
    if repeated := [name for names in layout for name in names if counts[name] > 1]:
        raise ValueError(f"{where} has {counts[repeated[0]]} columns named {repeated[0]!r}. Rename all but one.")
    return layout


class _Chooser:
    """Settles one role after another. Each step chooses among the columns that are still free."""

    def __init__(
        self, columns: Sequence[str], request: Request, where: str, widths: Mapping[str, int], index: Sequence[str]
    ) -> None:
        self._names = [name for name in columns if not _UNNAMED_INDEX.fullmatch(folded(name))]
        self._request = request
        self._where = where
        self._widths = widths
        self._index = set(index)
        self._set_aside: set[str] = set()
        self.chosen: dict[str, list[str]] = {}

    def _free(self) -> list[str]:
        taken = self._set_aside.union(*self.chosen.values())
        return [name for name in self._names if name not in taken]

    def _label_lists(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._widths and folded(name) in DEFAULT_NAMES["labels"]]

    def take_named(self) -> None:
        """Settle the roles that the request names."""
        for role in ROLES:
            if (wanted := getattr(self._request, role)) is not None:
                self.chosen[role] = match_names(wanted, self._names, role, self._where)
        if (features := self._request.features) is None:
            return
        # A glob such as "*" leaves out the columns that have another role, whether by name or by default.
        patterns = [features] if isinstance(features, str) else features
        spelt_out = {folded(name) for pattern in patterns for name in (pattern, *pattern.split(","))}
        others = {name for role, names in self.chosen.items() if role != "features" for name in names}
        self.chosen["features"] = [
            name
            for name in self.chosen["features"]
            if name not in others and (folded(name) in spelt_out or not self._has_default_role(name))
        ]

    def _has_default_role(self, name: str) -> bool:
        if is_label_column(name):
            return self._request.labels is None
        return any(folded(name) in DEFAULT_NAMES[role] and role not in self.chosen for role in ("ids", "bag"))

    def take_expected(self, expected: Expected) -> None:
        """Settle the roles whose columns earlier files or a model have named."""
        if "features" not in self.chosen:
            lists = [name for name in self._free() if self._widths.get(name) == expected.n_features]
            fitting = not_among(lists, DEFAULT_NAMES["labels"])
            if len(fitting) == 1:
                self.chosen["features"] = fitting
            elif expected.feature_names:
                self.chosen["features"] = self._match_known(expected.feature_names, "features")
        if expected.label_names and "labels" not in self.chosen:
            if "labels" not in self._request.roles:
                known = set(map(folded, expected.label_names))
                self.chosen["labels"] = [name for name in self._free() if folded(name) in known]
            elif not self._label_lists(self._names):
                self.chosen["labels"] = self._match_known(expected.label_names, "labels")
        if expected.id_name and "ids" not in self.chosen:
            same = [name for name in self._free() if folded(name) == folded(expected.id_name)]
            if same:
                self.chosen["ids"] = same

    def _match_known(self, known: list[str], role: str) -> list[str]:
        """Find the columns of known names, among which `name[3]` stands for an item of a column of lists."""
        present = set(self._names)
        columns = [name if name in present else re.sub(r"\[\d+\]$", "", name) for name in known]
        return match_names(list(dict.fromkeys(columns)), self._names, role, self._where, globs=False)

    def take_defaults(self) -> None:
        """Settle the remaining roles by the default names. The features are what is left."""
        for role in ("bag", "ids"):
            found = [name for name in self._free() if folded(name) in DEFAULT_NAMES[role] and name not in self._widths]
            if len(self.chosen.setdefault(role, found)) > 1:
                raise ValueError(
                    f"{role} is one column, but could be any of {join_names(self.chosen[role])} in {self._where}. "
                    f"Name it with {option(role)}."
                )
        if self.chosen["bag"] and self._request.ids is None:  # such ids are the instances', not the bags'
            self._set_aside.update(self.chosen["ids"])
            self.chosen["ids"] = []
        if "labels" not in self.chosen:
            self.chosen["labels"] = self._label_lists(self._free()) or list(filter(is_label_column, self._free()))
        self._set_aside |= self._index
        if "features" not in self.chosen and "features" in self._request.roles:
            self.chosen["features"] = self._default_features()

    def _default_features(self) -> list[str]:
        free = self._free()
        lists = [name for name in free if name in self._widths]
        features = [name for name in lists if folded(name) in DEFAULT_NAMES["features"]] or free
        if lists and len(features) > 1:
            raise ValueError(
                f"Cannot tell which columns of {self._where} are features: {join_names(features)}. Name them with "
                f"{option('features')}, or name the others with {option('labels')} and {option('ids')}."
            )
        id_like = list(filter(_ID_LIKE.search, features))
        if id_like and not self._request.expected:
            warn(
                f"The column {id_like[0]!r} of {self._where} is taken as a feature. If it holds ids, pass "
                f"{option('ids', id_like[0])}. If not, name the features with {option('features')}."
            )
        return features

    def check_unused(self, expected: Expected) -> None:
        """Speak up about the columns that would have had a role, had this been the first file."""
        if "labels" not in self._request.roles:  # queries may have any other columns
            return
        unused = self._free()
        if expected.label_names and self._request.labels is None:
            if all(map(is_label_column, expected.label_names)):
                expected.check_new_columns(None, list(filter(is_label_column, unused)), self._where)
            elif alike := _with_prefix_of(expected.label_names, unused):
                unused = not_among(unused, alike)
                warn(
                    f"{self._where} has columns that are named like the labels, and are left out: {join_names(alike)}. "
                    f"If they are no labels, listing the labels in {option('labels')} ends this warning."
                )
        if self._request.features is None:
            expected.check_new_columns(unused, None, self._where)


def _with_prefix_of(known: list[str], names: list[str]) -> list[str]:
    """Return the names that start as all the known ones do, such as v_c beside v_a and v_b."""
    prefix = os.path.commonprefix(list(map(folded, known)))  # noqa: RUF071  (these are no paths)
    return [name for name in names if folded(name).startswith(prefix)] if prefix else []
