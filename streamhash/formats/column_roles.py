"""Decide which of a table's columns are the features, the labels, the ids and so on."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from streamhash.arrays.names import folded, not_among
from streamhash.errors import warn
from streamhash.formats.limits import MAX_COLUMNS
from streamhash.formats.names import DEFAULT_NAMES, is_label_column, join_names, literal_names, match_names
from streamhash.formats.request import ROLE_OF_OPTION, Expected, LabelsAloneError, Request
from streamhash.settings import option

# The names under which pandas and Dask write an index that has none.
_UNNAMED_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
_ID_LIKE = re.compile(r"(?i:[\W_]id)$|[a-z]I[Dd]$")


class Layout(NamedTuple):
    """The columns of each role. `features` are the numbers. The last four have one column or none."""

    features: list[str]
    text: list[str]
    categories: list[str]
    labels: list[str]
    classes: list[str]
    ids: list[str]
    bag: list[str]
    weights: list[str]

    def name_of(self, role: str) -> str | None:
        """Return the column of a role that has one at most."""
        columns = getattr(self, role)
        return columns[0] if columns else None

    @property
    def numeric(self) -> list[str]:
        """The columns whose values are read as numbers."""
        return self.features + self.labels + self.weights

    @property
    def cells(self) -> list[str]:
        """The columns whose values are kept as strings."""
        return list(dict.fromkeys(self.text + self.categories + self.classes))

    @property
    def columns(self) -> list[str]:
        """All columns that are read."""
        return list(dict.fromkeys(name for names in self for name in names))


class _SettledLayout(Layout):
    """The layout of a file whose roles a model or earlier files have settled, so that no option can change them."""


def advice_for_text(name: str, layout: Layout) -> str:
    """Say which option would take a column that should hold numbers, and does not."""
    if name in layout.weights:
        return "Weights are numbers."
    if isinstance(layout, _SettledLayout):
        return "The column held numbers in the rows that the model or the data set was made from, so mend this one."
    taking = f"words, pass {option('text', name)}, and if it holds kinds, {option('categories', name)}"
    if name in layout.labels:
        taking = f"a class for each row, pass {option('classes', name)}"
    return (
        f"If the column holds {taking}. Otherwise name the columns to use with {option('features')}, "
        f"{option('labels')} and {option('ids')}."
    )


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
    if request.corrects and "features" in request.roles:
        _require_features(columns, request, where, widths or {}, index)
    chooser = _Chooser(columns, request, where, widths or {}, index)
    chooser.take_named()
    if request.expected:
        chooser.take_expected(request.expected)
    chooser.take_defaults()
    if request.expected:
        chooser.check_unused(request.expected)
    read = [name for name, role in ROLE_OF_OPTION.items() if role in request.roles]
    kind = _SettledLayout if request.expected else Layout
    layout = kind._make(chooser.chosen.get(name, []) if name in read else [] for name in Layout._fields)
    if "features" in request.roles and not (layout.features or layout.text or layout.categories):
        raise ValueError(f"{where} has no column left for the features. It holds {join_names(columns)}.")
    counts = Counter(columns)
    if repeated := [name for names in layout for name in names if counts[name] > 1]:
        raise ValueError(f"{where} has {counts[repeated[0]]} columns named {repeated[0]!r}. Rename all but one.")
    return layout


def _require_features(
    columns: Sequence[str], request: Request, where: str, widths: Mapping[str, int], index: Sequence[str]
) -> None:
    """Raise `LabelsAloneError` if a table has the labels, but none of the features and too few columns for them."""
    expected, of_labels = request.expected, request.for_labels_alone()
    assert expected and of_labels.expected  # noqa: PT018
    chooser = _Chooser(columns, of_labels, where, widths, index)
    try:
        chooser.take_named()
        chooser.take_expected(of_labels.expected)
        chooser.take_defaults()
    except ValueError:
        return
    others = chooser.free()
    known = expected.treatment.columns if expected.treatment else expected.feature_names
    may_be_features = not known or len(others) >= len(known) or len(not_among(others, known)) < len(others)
    if others and (may_be_features or any(name in widths for name in others)):
        return
    if others:
        warn(f"{where} has no features, so it corrects only labels. It leaves out {join_names(others)}.")
    raise LabelsAloneError(f"{where} has no features.")


class _Chooser:
    """Settles one role after another. Each step chooses among the columns that are still free."""

    def __init__(
        self, columns: Sequence[str], request: Request, where: str, widths: Mapping[str, int], index: Sequence[str]
    ) -> None:
        self._names = [name for name in columns if not _UNNAMED_INDEX.fullmatch(folded(name))]
        self._request = request
        self._where = where
        self._widths = widths
        self._not_features = set(index)
        self._set_aside: set[str] = set()
        self.chosen: dict[str, list[str]] = {}

    def free(self) -> list[str]:
        """Return the columns that have no role so far."""
        taken = self._set_aside.union(*self.chosen.values())
        return [name for name in self._names if name not in taken]

    def _label_lists(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._widths and folded(name) in DEFAULT_NAMES["labels"]]

    def take_named(self) -> None:
        """Settle the roles that the request names."""
        for role in ROLE_OF_OPTION:
            if (wanted := getattr(self._request, role)) is not None:
                self.chosen[role] = match_names(wanted, self._names, role, self._where)
        for role in ("text", "categories"):
            self._narrow(role, gives_way_to=("labels", "classes"))
        if self._request.groups is not None:
            self._not_features.update(match_names(self._request.groups, self._names, "groups", self._where))
            self._not_features.update(filter(self._is_displaced_id, self._names))
        self._narrow("features", gives_way_to=("labels", "classes", "ids", "bag", "text", "categories"))

    def _narrow(self, role: str, gives_way_to: Sequence[str]) -> None:
        """Take out of a role the columns that it gives way to.

        A glob such as "*" leaves out the columns that have another role, whether by name or by default.
        """
        if role not in self.chosen:
            return
        spelt_out = literal_names(getattr(self._request, role))
        kept = []
        for name in self.chosen[role]:
            others = {other for other, names in self.chosen.items() if other != role and name in names}
            if folded(name) in spelt_out:
                if others.isdisjoint(gives_way_to):
                    kept.append(name)
                elif role != "features":
                    raise ValueError(f"{name!r} cannot be both {option(role)} and the labels. Leave it out of one.")
            elif others <= {"features"} and not self._has_default_role(name):
                kept.append(name)
        self.chosen[role] = kept

    def _is_displaced_id(self, name: str) -> bool:
        """Say whether a column would hold the ids, were the groups not being read in their place."""
        groups = self._request.groups
        return groups is not None and groups == self._request.ids and folded(name) in DEFAULT_NAMES["ids"]

    def _has_default_role(self, name: str) -> bool:
        if folded(name) in literal_names(self._request.groups) or self._is_displaced_id(name):
            return True
        if is_label_column(name):
            return self._request.labels is None
        return any(folded(name) in DEFAULT_NAMES[role] and role not in self.chosen for role in ("ids", "bag"))

    def take_expected(self, expected: Expected) -> None:
        """Settle the roles whose columns earlier files or a model have named."""
        if "features" in self._request.roles:
            self._take_hashed(expected)
        self._take_same("weights", expected.weight_name)
        self._take_same("bag", expected.bag_name)
        if "labels" not in self.chosen:
            self._take_same("classes", expected.class_name)
        if "features" not in self.chosen:
            lists = [name for name in self.free() if self._widths.get(name) == expected.n_features]
            fitting = not_among(lists, DEFAULT_NAMES["labels"])
            if expected.treatment and not expected.n_features:
                self.chosen["features"] = []
            elif len(fitting) == 1:
                self.chosen["features"] = fitting
            elif expected.feature_names:
                self.chosen["features"] = self._match_known(expected.feature_names, "features")
        if expected.class_name and self._lacks_labels(expected):
            self.chosen["classes"] = self._match_known([expected.class_name], "classes")
        if expected.label_names and self.chosen.keys().isdisjoint(["labels", "classes"]):
            if "labels" not in self._request.roles:
                known = set(map(folded, expected.label_names))
                self.chosen["labels"] = [name for name in self.free() if folded(name) in known]
            elif not self._label_lists(self._names):
                self.chosen["labels"] = self._match_known(expected.label_names, "labels")
        self._take_same("ids", expected.id_name)

    def _take_hashed(self, expected: Expected) -> None:
        """Settle the text and the categories. The options may repeat what is expected, but not change it."""
        for role in ("text", "categories"):
            known = getattr(expected.treatment, role) if expected.treatment else []
            if role in self.chosen and set(map(folded, self.chosen[role])) != set(map(folded, known)):
                raise expected.other_treatment_error(option(role, ",".join(self.chosen[role])))
            self.chosen[role] = self._match_known(known, role) if known else []
        if "features" in self.chosen:
            self.chosen["features"] = not_among(
                self.chosen["features"], self.chosen["text"] + self.chosen["categories"]
            )

    def _take_same(self, role: str, known: str | None) -> None:
        """Settle a role of one column that a file may lack. That column may be a feature too."""
        hashed = [*self.chosen.get("text", ()), *self.chosen.get("categories", ())]
        candidates = self._names if role == "weights" else dict.fromkeys(self.free() + hashed)
        same = [name for name in candidates if known and folded(name) == folded(known)]
        if same and role not in self.chosen:
            self.chosen[role] = same

    def _lacks_labels(self, expected: Expected) -> bool:
        """Say whether labels are wanted, and there is neither a column of classes nor one for each class."""
        if "labels" not in self._request.roles or "labels" in self.chosen or "classes" in self.chosen:
            return False
        return bool(not_among(expected.label_names or [], self._names))

    def _match_known(self, known: list[str], role: str) -> list[str]:
        """Find the columns of known names, among which `name[3]` stands for an item of a column of lists."""
        present = set(self._names)
        columns = [name if name in present else re.sub(r"\[\d+\]$", "", name) for name in known]
        return match_names(list(dict.fromkeys(columns)), self._names, role, self._where, globs=False)

    def take_defaults(self) -> None:
        """Settle the remaining roles by the default names. The features are what is left."""
        for role in ("bag", "ids", "classes", "weights"):
            usual = DEFAULT_NAMES.get(role, ())
            found = [name for name in self.free() if folded(name) in usual and name not in self._widths]
            if len(self.chosen.setdefault(role, found)) > 1:
                raise ValueError(
                    f"{role} is one column, but could be any of {join_names(self.chosen[role])} in {self._where}. "
                    f"Name it with {option(role)}."
                )
        if self._request.corrects and "bag" not in self._request.roles:  # a correction has a row for each bag
            self.chosen["ids"] = self.chosen["ids"] or self.chosen.pop("bag")
        elif self.chosen["bag"] and self._request.ids is None:  # such ids are the instances', not the bags'
            self._set_aside.update(self.chosen["ids"])
            self.chosen["ids"] = []
        if "labels" not in self.chosen:
            self.chosen["labels"] = self._label_lists(self.free()) or list(filter(is_label_column, self.free()))
        if self.chosen["classes"]:  # such columns are likely to give the class away, so they are no features either
            self._set_aside.update(self.chosen.pop("labels"))
        self._set_aside |= self._not_features
        if "features" not in self.chosen and "features" in self._request.roles:
            self.chosen["features"] = self._default_features()

    def _default_features(self) -> list[str]:
        free = self.free()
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
        unused = self.free()
        if expected.label_names and self._request.labels is None and not self.chosen["classes"]:
            if all(map(is_label_column, expected.label_names)):
                expected.check_new_columns(None, list(filter(is_label_column, unused)), self._where)
            elif alike := _with_prefix_of(expected.label_names, unused):
                unused = not_among(unused, alike)
                warn(
                    f"{self._where} has columns that are named like the labels, and are left out: {join_names(alike)}. "
                    f"If they are no labels, listing the labels in {option('labels')} ends this warning."
                )
        if self._request.features is None and "features" in self._request.roles:
            expected.check_new_columns(unused, None, self._where)


def _with_prefix_of(known: list[str], names: list[str]) -> list[str]:
    """Return the names that start as all the known ones do, such as v_c beside v_a and v_b."""
    prefix = os.path.commonprefix(list(map(folded, known)))  # noqa: RUF071  (these are no paths)
    return [name for name in names if folded(name).startswith(prefix)] if prefix else []
