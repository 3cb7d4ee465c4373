"""Decide which of a table's columns are the features, the labels, the ids and so on."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache, partial
from string import digits
from typing import NamedTuple

from streamhash.display import join_names
from streamhash.schema import CELL_KINDS, INT64, STRING, Features, Field, Labels, Schema, folded, not_among
from streamhash.settings import option
from streamhash.tables.options import ASIDE, NUMBER, ONLY_FEATURES, ROLE_OF_OPTION, ROW_NUMBER, VOTES, Names, ReadState

# What a file may declare before it is refused. The limits lie far beyond real data, and stop damaged files.
MAX_COLUMNS = 200_000  # of a table
MAX_ARRAY_COLUMNS = 1 << 28
MAX_ROWS = 1 << 37

# The arrays and columns that take each role when the user names none.
DEFAULT_NAMES = {
    "features": ("features", "x", "bags", "instances"),
    "labels": ("labels", "y", "targets", "target"),
    "ids": ("ids", "id"),
    "bag": ("bag", "bag_id", "offsets"),
}
# These count only where none of the above is found, and only for a matrix: `label` is often a vector of classes.
SINGULAR_NAMES = {"features": "feature", "labels": "label"}

_LABEL_COLUMN = re.compile(r"labels?([\W_\d].*)?")


def is_label_column(name: str) -> bool:
    """Say whether a column holds a label by default, as `label`, `label1` and `label_joy` do."""
    return bool(_LABEL_COLUMN.fullmatch(folded(name)))


def is_key_column(name: str) -> bool:
    """Say whether a column holds the ids or names the bags by default."""
    return folded(name) in DEFAULT_NAMES["ids"] + DEFAULT_NAMES["bag"]


def has_default_role(name: str) -> bool:
    """Say whether a column is by default something other than a feature."""
    return is_label_column(name) or is_key_column(name)


def match_names(wanted: Names, names: Sequence[str], role: str, where: str, globs: bool = True) -> list[str]:
    """Return the names that a name, a glob or a list of them stands for. Case counts only to settle a tie."""
    patterns = [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(patterns, list | tuple) or not patterns or not all(isinstance(one, str) for one in patterns):
        raise TypeError(f"{role} must be a name, a glob or a list of them, but is {wanted!r}.")
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(folded(name), []).append(name)
    matches = []
    for pattern in patterns:
        found = spellings.get(folded(pattern), [])
        if pattern in found:
            found = [pattern]
        if len(found) > 1:
            raise ValueError(f"{pattern!r} could be any of {join_names(found)} in {where}. Give the exact name.")
        if not found and globs:
            found = _match_glob(pattern, names, where)
        if not found and globs and "," in pattern:  # a list, as a shell gives it
            found = match_names(pattern.split(","), names, role, where)
        if not found:
            raise ValueError(f"{where} has nothing named {pattern!r} to take as {role}. It holds {join_names(names)}.")
        matches += found
    return list(dict.fromkeys(matches))


def _match_glob(pattern: str, names: Sequence[str], where: str) -> list[str]:
    found = [name for name in names if fnmatchcase(folded(name), folded(pattern))]
    other_case = [name for name in found if not fnmatchcase(name.strip(), pattern.strip())]
    if 0 < len(other_case) < len(found):
        raise ValueError(
            f"{pattern!r} matches {join_names(other_case)} in {where} only in another letter case, so it is unclear "
            "whether that is meant. List the names."
        )
    return found


# The names under which pandas and Dask write an index that has none.
_UNNAMED_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
_MIN_STEM = 4  # fewer letters start or end several names by chance


@dataclass(frozen=True, eq=False)
class Layout:
    """Which columns of one table are read for each role. `features` are the numbers.

    There is one column or none for each of `classes`, `ids`, `bag`, `weights` and `groups`.
    """

    features: list[str]
    text: list[str]
    categories: list[str]
    dates: list[str]
    labels: list[str]
    classes: list[str]
    ids: list[str]
    bag: list[str]
    weights: list[str]
    groups: list[str]
    left_out: list[str]  # the columns that have no role
    # Columns that are read as they are, each with the role that it would have: those that a survey is to judge, or
    # those with no role that may tell one vote from another.
    marks: dict[str, str]
    widths: Mapping[str, int]  # the length of each column of vectors
    is_settled: bool  # whether a model or earlier files have settled the roles, so that no option can change them

    @property
    def has_features(self) -> bool:
        return bool(self.features or self.text or self.categories or self.dates)

    @cached_property
    def numeric(self) -> list[str]:
        """The columns whose values are read as numbers."""
        return self.features + self.labels + self.weights

    @cached_property
    def cells(self) -> list[str]:
        """The columns whose values are not read as numbers or as keys."""
        return list(dict.fromkeys([*self.text, *self.categories, *self.classes, *self.dates, *self.marks]))

    @cached_property
    def columns(self) -> list[str]:
        """All columns that are read."""
        return list(dict.fromkeys(self.numeric + self.cells + self.ids + self.bag + self.groups))

    def width(self, role: str) -> int:
        """Return how many values a role has in each row."""
        return sum(self.widths.get(name, 1) for name in getattr(self, role))

    def _value_names(self, columns: list[str]) -> tuple[str, ...] | None:
        """Return a name for each value in some columns. The items of a lone column of vectors have none."""
        if not columns or (len(columns) == 1 and columns[0] in self.widths):
            return None
        names = []
        for name in columns:
            names += [f"{name}[{item}]" for item in range(self.widths[name])] if name in self.widths else [name]
        return tuple(names)

    def schema(self, reading: ReadState, integer_keys: Collection[str]) -> Schema:
        """Describe the table. `integer_keys` says which of "ids" and "groups" hold integers."""
        features = labels = None
        if self.has_features:
            reading.require_same_gaps()
            features = Features(
                self.width("features"),
                self._value_names(self.features),
                tuple(self.text),
                tuple(self.categories),
                "fill" if reading.fills else "error",
                left_out=tuple(self.left_out),
                dates=tuple(sorted(self.dates, key=folded)),
                day_first=reading.day_first,
                vectors=tuple(name for name in self.features if name in self.widths),
                allows_gaps=reading.allows_gaps and not self.bag,
            )
        if self.classes:
            labels = reading.classes_in_column(self.classes[0])
        elif self.labels:
            labels = Labels(self.width("labels"), self._value_names(self.labels), are_sets=reading.has_label_sets)
        kinds = {role: INT64 if role in integer_keys else STRING for role in ("ids", "groups")}
        roles = (*kinds, "bag", "weights")
        fields = {role: Field(name, kinds.get(role)) for role in roles for name in getattr(self, role)}
        return Schema(features, labels, **fields)


def advice_for_text(name: str, layout: Layout) -> str:
    """Say which option would take a column that should hold numbers, and does not."""
    if name in layout.weights:
        return "Weights are numbers."
    if layout.is_settled:
        return "The column held numbers in the rows that the model or the data set was made from, so mend this one."
    if name in layout.labels:
        return f"If it holds a class for each row, pass {option('classes', name)}, and if tags {option('tags')}."
    if name in layout.widths:
        return f"To set the column aside, pass {option('exclude', name)}."
    others = f"{option('text')}, {option('categories')} or {option('exclude')}"
    return f"If the column is not one of numbers, name it in {others}."


def choose_columns(
    columns: Sequence[str], reading: ReadState, where: str, widths: Mapping | None = None, index: Sequence[str] = ()
) -> Layout:
    """Give the columns their roles: as the options name them, else as the schema has them, else by the default names.

    `widths` has the length of each column of lists. The columns of a frame's `index` are features only if named. A
    table of corrections gets a layout with no features.
    """
    if len(columns) > MAX_COLUMNS:
        raise ValueError(f"{where} has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}.")
    table = _TableColumns(tuple(columns), tuple((widths or {}).items()), tuple(index), where)
    if reading.is_of_queries:
        return _layout_of_queries(table, reading.schema, reading.roles)
    if reading.corrects and "features" in reading.roles and _has_labels_alone(table, reading):
        reading = reading.for_corrections()
    return _layout_of(table, reading)


class _TableColumns(NamedTuple):
    """All that the roles of a table's columns depend on, apart from the reading."""

    names: tuple[str, ...]
    widths: tuple[tuple[str, int], ...]
    index_names: tuple[str, ...]
    where: str


@lru_cache(maxsize=16)
def _layout_of_queries(table: _TableColumns, schema: Schema, roles: tuple[str, ...]) -> Layout:
    """A service sends the same columns again and again."""
    return _layout_of(table, ReadState.start(schema=schema, roles=roles))


def _layout_of(table: _TableColumns, reading: ReadState) -> Layout:
    chooser = _Chooser(table, reading)
    if reading.schema and reading.is_of_examples:
        chooser.check_unused(reading.schema)
    chosen = chooser.chosen | {"groups": chooser.groups}
    read = {name: chosen.get(name, []) if role in reading.roles else [] for name, role in ROLE_OF_OPTION.items()}
    counts, widths, left_out = Counter(table.names), dict(table.widths), chooser.left_out()
    marks = dict.fromkeys(left_out if reading.side == VOTES and not chooser.groups else (), ASIDE)
    if reading.is_surveying:
        marks = {name: role for role in ("features", "dates", "labels") for name in chosen.get(role, ())}
        marks |= dict.fromkeys(chooser.open_weights, "weights")
    marks = {name: role for name, role in marks.items() if name not in widths and counts[name] == 1}
    layout = Layout(**read, left_out=left_out, marks=marks, widths=widths, is_settled=reading.schema is not None)
    if "features" in reading.roles and not layout.has_features:
        advice = f" To use one that was set aside, name it in {option('features')}." if left_out else ""
        problem = f"{table.where} has no column left for the features."
        raise ValueError(f"{problem} It holds {join_names(table.names)}.{advice}")
    if repeated := [name for name in layout.columns if counts[name] > 1]:
        raise ValueError(f"{table.where} has {counts[repeated[0]]} columns named {repeated[0]!r}. Rename all but one.")
    return layout


def _has_labels_alone(table: _TableColumns, reading: ReadState) -> bool:
    """Say whether a table has the labels, but none of the features and too few columns for them."""
    try:
        others = _Chooser(table, reading.for_corrections()).free()
    except ValueError:
        return False
    known = reading.treated.columns if reading.treated else reading.known("features")
    may_be_features = not known or len(others) >= len(known) or len(not_among(others, known)) < len(others)
    if others and (may_be_features or any(name in others for name, _ in table.widths)):
        return False
    if new := not_among(others, reading.left_out):
        raise ValueError(
            f"{table.where} has none of the features, so it can correct only labels, and has no use for "
            f"{join_names(new)}. Remove those columns, or give all features under their names: {join_names(known)}."
        )
    return True


class _Chooser:
    """Settles one role after another. Each step chooses among the columns that are still free."""

    def __init__(self, table: _TableColumns, reading: ReadState) -> None:
        self._names = [name for name in table.names if not _UNNAMED_INDEX.fullmatch(folded(name))]
        self._options, self._roles, self._reading = reading.options, reading.roles, reading
        self._where, self._widths, self._index = table.where, dict(table.widths), table.index_names
        self._set_aside = {name for name in self._names if folded(name) == folded(reading.raters or "")}
        self.chosen: dict[str, list[str]] = {}
        self.groups: list[str] = []  # apart from the others, since their column may have any role besides
        self.open_weights: list[str] = []  # their column, unless the options say whether it is a feature too
        self._excluded = self._named_in_exclude()
        self._take_named()
        if reading.schema:
            self._take_known(reading.schema.features or Features(0))
        self._take_defaults()
        if reading.survey and not reading.schema and "features" in self._roles:
            self._sort_features(reading.survey.kinds)

    def _named_in_exclude(self) -> set[str]:
        """Only the first table of features must have those columns."""
        wanted = self._options.exclude
        if wanted is not None and not self._reading.schema and "features" in self._roles:
            return set(match_names(wanted, self._names, "exclude", self._where))
        globs = self._options.spelt_out("exclude")
        return {name for name in self._names for one in globs if folded(name) == one or fnmatchcase(folded(name), one)}

    def left_out(self) -> list[str]:
        """Return the columns that have no role so far, with those that are to get none."""
        taken = self._set_aside.union(*self.chosen.values())
        return [name for name in self._names if name not in taken]

    def free(self) -> list[str]:
        """Return the columns that may still get a role."""
        return [name for name in self.left_out() if name not in self._excluded]

    def _label_lists(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._widths and folded(name) in DEFAULT_NAMES["labels"]]

    def _take_named(self) -> None:
        if self._reading.side == VOTES and self._reading.raters and not self._set_aside:
            raise ValueError(
                f"{self._where} has no column {self._reading.raters!r} to say who cast each vote. Add it, or if these "
                f"rows are items, pass a file of their votes, old or new, as {option('labels_from')}."
            )
        for role in ROLE_OF_OPTION:
            if (wanted := self._options.names_for(role)) is not None:
                found, spelt_out = match_names(wanted, self._names, role, self._where), self._options.spelt_out(role)
                self.chosen[role] = [name for name in found if name not in self._excluded or folded(name) in spelt_out]
        self.groups = self._one("groups", self.chosen.pop("groups", []))
        for role in CELL_KINDS:
            self._narrow(role, gives_way_to=("labels", "classes"))
        self._narrow("features", gives_way_to=("labels", "classes", "ids", "bag", *CELL_KINDS))

    def _one(self, role: str, columns: list[str]) -> list[str]:
        if len(columns) > 1:
            problem = f"{role} is one column, but could be any of {join_names(columns)} in {self._where}."
            raise ValueError(f"{problem} Name it with {option(role)}.")
        return columns

    def _narrow(self, role: str, gives_way_to: Sequence[str]) -> None:
        """Take out of a role the columns that it gives way to.

        A glob such as "*" leaves out the columns that have another role, whether by name or by default.
        """
        if role not in self.chosen:
            return
        spelt_out = self._options.spelt_out(role)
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

    def _has_default_role(self, name: str) -> bool:
        if name in self._set_aside or folded(name) in self._options.spelt_out("groups"):
            return True
        if is_label_column(name):
            return self._options.labels is None
        return any(folded(name) in DEFAULT_NAMES[role] and role not in self.chosen for role in ("ids", "bag"))

    def _take_known(self, features: Features) -> None:
        """Settle the roles whose columns earlier files or a model have named."""
        known = self._reading.known
        if "features" in self._roles:
            if needed := sorted(self._excluded.intersection(features.columns)):
                raise self._reading.conflict_with(option("exclude", needed[0]))
            self._take_cells()
        self._take_same("weights")
        self._take_same("bag")
        if "labels" not in self.chosen:
            self._take_same("classes")
        if "features" not in self.chosen:
            lists = [name for name in self.free() if self._widths.get(name) == features.n_numbers]
            fitting = not_among(lists, DEFAULT_NAMES["labels"])
            if not features.are_plain and not features.n_numbers:
                self.chosen["features"] = []
            elif len(fitting) == 1:
                self.chosen["features"] = fitting
            elif known("features"):
                self.chosen["features"] = self._match_known("features")
        if known("labels") and self.chosen.keys().isdisjoint(["labels", "classes"]):
            if "labels" not in self._roles:
                labels = set(map(folded, known("labels")))
                self.chosen["labels"] = [name for name in self.free() if folded(name) in labels]
            elif known("classes") and not_among(known("labels"), self._names):  # nor is there a column for each class
                self.chosen["classes"] = self._match_known("classes")
            elif not self._label_lists(self._names):
                self.chosen["labels"] = self._match_known("labels")
        self._take_same("ids")
        if features.columns:  # else the columns go by position
            self._excluded.update(set(self._names) - set(not_among(self._names, features.left_out)))

    def _cells(self) -> list[str]:
        return [name for role in CELL_KINDS for name in self.chosen.get(role, ())]

    def _take_cells(self) -> None:
        """Settle the text, the categories and the dates. The options may repeat the schema, but not change it."""
        for role in CELL_KINDS:
            known = self._reading.known(role)
            if not_among(self.chosen.get(role, ()), known):
                raise self._reading.conflict_with(option(role, ",".join(self.chosen[role])))
            self.chosen[role] = self._match_known(role) if known else []
        if "features" in self.chosen:
            self.chosen["features"] = not_among(self.chosen["features"], self._cells())

    def _take_same(self, role: str) -> None:
        """Settle a role of one column that a file may lack. That column may be a feature too."""
        candidates = self._names if role == "weights" else dict.fromkeys(self.free() + self._cells())
        known = set(map(folded, self._reading.known(role)))
        same = [name for name in candidates if folded(name) in known]
        if same and role not in self.chosen:
            self.chosen[role] = same

    def _match_known(self, role: str) -> list[str]:
        """Find the columns of known names, among which `name[3]` stands for an item of a column of lists."""
        present, known = set(self._names), self._reading.known(role)
        columns = [name if name in present else re.sub(r"\[\d+\]$", "", name) for name in known]
        return match_names(list(dict.fromkeys(columns)), self._names, role, self._where, globs=False)

    def _take_defaults(self) -> None:
        """Settle the remaining roles by the default names. The features are what is left."""
        has_roles = self._reading.side != ONLY_FEATURES
        for role in ("bag", "ids", "classes", "weights"):
            usual = DEFAULT_NAMES.get(role, ()) if has_roles else ()
            found = [name for name in self.free() if folded(name) in usual and name not in self._widths]
            self.chosen[role] = self._one(role, self.chosen.get(role, found))
        if self._reading.corrects and "bag" not in self._roles:  # a correction has a row for each bag
            self.chosen["ids"] = self.chosen["ids"] or self.chosen.pop("bag")
        elif self.chosen["bag"] and self._options.ids is None:  # such ids are the instances', not the bags'
            self._set_aside.update(self.chosen["ids"])
            self.chosen["ids"] = []
        if "labels" not in self.chosen and has_roles:
            self.chosen["labels"] = self._label_lists(self.free()) or list(filter(is_label_column, self.free()))
        if self.chosen["classes"]:  # such columns are likely to give the class away, so they are no features either
            self._set_aside.update(self.chosen.pop("labels"))
        self._set_aside.update(self._index, self.groups)
        if "features" not in self.chosen and ("features" in self._roles or self._reading.is_surveying):
            free = self.free()
            lists = [name for name in free if name in self._widths and folded(name) in DEFAULT_NAMES["features"]]
            self.chosen["features"] = lists or free
            self.open_weights = [name for name in self.chosen["weights"] if name not in self._excluded and not lists]

    def _sort_features(self, kinds: Mapping[str, str]) -> None:
        """Give each feature the role of its kind."""
        features = self.chosen.pop("features")
        if weights := [name for name in self.open_weights if kinds.get(name) == NUMBER]:
            features = [name for name in self._names if name in features or name in weights]
        for name in features:
            self.chosen.setdefault(kinds.get(name, NUMBER), []).append(name)
        self.chosen.pop(ASIDE, None)
        row_numbers = self.chosen.pop(ROW_NUMBER, [])
        self.chosen.setdefault("features", [] if self._cells() else row_numbers)

    def check_unused(self, schema: Schema) -> None:
        """Refuse the columns that would have had a role, had this been the first file."""
        earlier = [*self._reading.left_out, *(schema.features.columns if schema.features else ())]
        unused, known = not_among(self.free(), earlier), schema.label_names
        if known and "labels" in self._roles and self._options.labels is None and not self.chosen["classes"]:
            is_alike = is_label_column if all(map(is_label_column, known)) else partial(_is_named_like, known)
            schema.refuse_new_labels(list(filter(is_alike, unused)), self._where)
        if "features" in self._roles:
            named = [name for name in self.chosen["features"] if name not in self._widths]
            schema.refuse_new_features(unused if self._options.features is None else named, self._where)


def _is_named_like(known: list[str], name: str) -> bool:
    """Say whether a name starts or ends as all the known ones do, such as v_c beside v_a and v_b, or r3 beside r1."""
    for step in (1, -1):
        *others, own = (folded(one)[::step] for one in [*known, name])
        stem = os.path.commonprefix(others).rstrip(digits)  # noqa: RUF071  (these are no paths)
        is_telling = len(stem) >= _MIN_STEM or (stem and not stem.isalpha()) or own[len(stem) :].isdigit()
        if own.startswith(stem) and is_telling:
            return True
    return False
