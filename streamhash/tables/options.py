"""What a user asks of some files, and how far a reading of them has come."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

from streamhash.arrays.blocks import ArrayLike
from streamhash.errors import one_of
from streamhash.schema import CELL_KINDS, NO_COLUMNS, SETS, STRING, Features, Labels, Schema, folded
from streamhash.settings import option
from streamhash.tables.bad_rows import BadRowLog, RowRules
from streamhash.tables.examples import ROLES

Names = str | Sequence[str] | None  # a name, a glob or a list of them
Roles = tuple[str, ...]

ALL_ROLES = (*ROLES, "bag")  # that can be read
VOTES, ITEMS = "votes", "items"  # the sides of a join
ONLY_FEATURES = "only features"  # the side of a frame whose labels are passed apart, so that no name has a role
NUMBER, TEXT, CATEGORY, DATE, ASIDE = "features", *CELL_KINDS, "set aside"  # the kinds of columns
ROW_NUMBER = "row number"  # which is set aside too, unless the table has no other feature
# The options that name columns, each with the role that its columns are read for.
ROLE_OF_OPTION = {role: role for role in ("features", "labels", "ids", "bag", "weights")}
ROLE_OF_OPTION |= dict.fromkeys(CELL_KINDS, "features") | {"classes": "labels", "groups": "groups"}


def _literal_names(wanted: Names) -> set[str]:
    patterns = wanted if isinstance(wanted, list | tuple) else [wanted]
    texts = [pattern for pattern in patterns if isinstance(pattern, str)]
    return {folded(name) for pattern in texts for name in (pattern, *pattern.split(","))}


def with_companions(roles: Collection[str]) -> Roles:
    """Complete some of "features", "labels" and "ids". Bags go with the features, and weights with the labels."""
    companions = {"bag": "features", "weights": "labels"}
    return tuple(role for role in ALL_ROLES if role in (*roles, "groups") or companions.get(role) in roles)


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read` that say how files are parsed. It documents them."""

    features: Names = None
    labels: Names = None
    ids: Names = None
    bag: Names = None
    text: Names = None
    categories: Names = None
    dates: Names = None
    exclude: Names = None
    missing: str = "auto"
    classes: Names = None
    tags: Names = None
    labels_from: ArrayLike = None
    raters: str | None = None
    weights: Names = None
    groups: str | None = None
    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    text_ids: bool = False
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        one_of("decimal", self.decimal, None, ".", ",")
        one_of("missing", self.missing, "auto", "error", "fill")
        one_of("header", self.header, None, True, False)
        one_of("thousands", self.thousands, None, ",", ".", " ", "'")
        given = [option(name) for name in ("labels", "classes", "tags") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"Pass {given[0]} or {given[1]}, not both.")
        if self.tags is not None and (self.labels_from is not None or self.raters is not None):
            raise ValueError(f"{option('tags')} are no votes, so they have to be in the table of the features.")
        mark = self.separator
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n'):
            raise ValueError(f"separator must be one ASCII character, but is {self.separator!r}.")
        if self.thousands == self.decimal_mark:
            raise ValueError(f"thousands and decimal cannot both be {self.decimal_mark!r}.")
        for name, column in {"groups": self.groups, "raters": self.raters}.items():
            if column is not None and not isinstance(column, str):
                raise TypeError(f"{name} must be the name of a column, but is {column!r:.80}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"{self.encoding!r} is not a known encoding. Try 'cp1252' or 'utf-16'.") from None

    def names_for(self, name: str) -> Names:
        """Return one of the options in `ROLE_OF_OPTION`. A column of tags is read as one of classes is."""
        return self.tags if name == "classes" and self.tags is not None else getattr(self, name)

    def spelt_out(self, name: str) -> set[str]:
        """Return the folded names in an option, with any globs taken literally."""
        return _literal_names(self.names_for(name))

    @property
    def decimal_mark(self) -> str:
        return self.decimal or ("," if self.thousands == "." else ".")

    @classmethod
    def passed_to(cls, caller: str, options: Mapping[str, Any]) -> "ReadOptions":
        """Take the `**options` of the function named `caller`. Only `read` itself has `groups`."""
        if unknown := set(options) - ({field.name for field in fields(cls)} - {"groups"}):
            raise TypeError(f"{caller}() got an unexpected keyword argument {min(unknown)!r}")
        return cls(**options)


NO_OPTIONS = ReadOptions()


class Survey(NamedTuple):
    """What the first rows of some tables have shown: the kind of each column, and as `Features` and `Labels` say."""

    kinds: Mapping[str, str]
    day_first: bool | None = None
    are_sets: bool = False


@dataclass(frozen=True)
class ReadState:
    """What a parser is told: the user's options, and what has been settled before its file."""

    options: ReadOptions
    bad_rows: BadRowLog  # decides what happens to bad rows, and counts them
    schema: Schema | None = None  # the columns that a model or earlier files have settled, and that the file must match
    roles: Roles = ALL_ROLES  # The roles that are read. The columns of the others are only set aside.
    # Whether a file may lack the features, and then corrects the labels of a data set with that schema.
    corrects: bool = False
    found_classes: list[str] | None = None  # the sorted classes of all files, once a pass has looked for them
    # VOTES or ITEMS, if the file is read for a join. The `groups` of votes are their raters. Or ONLY_FEATURES.
    side: str | None = None
    # What settles the columns if there is no schema, and whether the file is only read to find that out.
    survey: Survey | None = None
    is_surveying: bool = False

    @classmethod
    def start(cls, options: ReadOptions = NO_OPTIONS, schema: Schema | None = None, roles: Roles = ALL_ROLES) -> Self:
        return cls(options, BadRowLog(options.skip_bad_rows), schema, roles)

    def with_options(self, **changes: Any) -> "ReadState":
        return replace(self, options=replace(self.options, **changes))

    def with_new_log(self) -> "ReadState":
        return replace(self, bad_rows=BadRowLog(self.bad_rows.skip))

    def after(self, found: Schema) -> "ReadState":
        """Return the reading of the files after one with these columns. Names come from the first that has any."""
        return replace(self, schema=self.schema.with_names_of(found) if self.schema else found)

    def for_corrections(self) -> "ReadState":
        """Return the reading of labels alone. They may leave out the weights, and name bags by their own column."""
        schema, options = self.schema, self.options
        assert schema
        ids = options.bag if schema.bag and options.ids is None and not self.known("ids") else options.ids
        weights = None if self.known("weights") else options.weights
        reading = self.without_features().with_options(ids=ids, weights=weights)
        return replace(reading, roles=("labels", "ids", "weights"))

    def without_features(self) -> "ReadState":
        """Return the same reading without the options that name features or bags."""
        return self.with_options(**dict.fromkeys(["features", "bag", *CELL_KINDS]))

    def known(self, name: str) -> list[str]:
        """Return the columns that the schema has for one of the options in `ROLE_OF_OPTION`."""
        schema = self.schema or NO_COLUMNS
        features = schema.features or Features(0)
        if name == "features":
            return list(features.numbers or ()) if "features" in self.roles else []
        if name in CELL_KINDS:
            return list(getattr(features, name))
        if name == "labels":
            return schema.label_names or [] if "features" in self.roles or "labels" in self.roles else []
        if name == "classes":
            return [schema.labels.column] if schema.labels and schema.labels.column else []
        column = getattr(schema, name)
        return [column.name] if column and column.name else []

    @property
    def left_out(self) -> tuple[str, ...]:
        """The columns that had no role in the first table."""
        return self.schema.features.left_out if self.schema and self.schema.features else ()

    @property
    def spelt_out(self) -> set[str]:
        """The folded names of the columns that the user, a model or an earlier file asks for. Globs match none."""
        wanted = (names for name in ROLE_OF_OPTION for names in (self.options.names_for(name), self.known(name)))
        return {name for names in wanted for name in _literal_names(names)}

    @property
    def treated(self) -> Features | None:
        """The features that have been settled, if they are hashed or filled."""
        features = self.schema.features if self.schema else None
        return None if features is None or features.are_plain else features

    @property
    def fills(self) -> bool:
        return self.treated.fills if self.treated else self.options.missing == "fill"

    @property
    def allows_gaps(self) -> bool:
        features = self.schema.features if self.schema else None
        return self.fills or (self.options.missing == "auto" and (features is None or features.allows_gaps))

    @property
    def day_first(self) -> bool | None:
        """Whether the day comes before the month in the first files, if they have shown that."""
        return self.treated.day_first if self.treated else self.survey and self.survey.day_first

    @property
    def has_label_sets(self) -> bool:
        """Whether the labels are sets, as a model or the first rows have settled it."""
        if labels := self.schema and self.schema.labels:
            return labels.kind == SETS if labels.kind else labels.are_sets
        return self.has_tags or bool(self.survey and self.survey.are_sets)

    @property
    def has_tags(self) -> bool:
        """Whether a cell in the column of classes holds any number of them."""
        if self.options.names_for("classes") is not None:
            return self.options.tags is not None
        return bool(self.schema and self.schema.labels and self.schema.labels.are_tags)

    @property
    def advice_for_gaps(self) -> str:
        """The sentence, after a space, that follows the news of a missing feature."""
        if self.schema:
            return f" {self.schema.settled_by} without {option('missing', 'fill')}, which allows gaps."
        return f" To learn from gaps, pass {option('missing', 'fill')}."

    @property
    def is_of_queries(self) -> bool:
        """Whether the schema alone decides what is read, so that it can be remembered."""
        return self.options is NO_OPTIONS and self.schema is not None and not self.is_of_examples

    @property
    def is_of_examples(self) -> bool:
        """Whether the rows get labels, so that no column may be left out unasked. Queries may have any others."""
        return "labels" in self.roles or self.side == ITEMS

    @property
    def raters(self) -> str | None:
        """The column that says who cast each vote, as the options or the schema have it."""
        return self.options.raters or (self.schema.raters if self.schema else None)

    @property
    def class_names(self) -> list[str] | None:
        """The classes in the order of the labels, if they are known."""
        return self.known("labels") or self.found_classes

    def classes_in_column(self, column: str) -> Labels:
        """Describe the labels that a column of classes or of tags will give."""
        classes, known = tuple(self.class_names or ()), self.schema and self.schema.labels
        if known and known.column and known.are_tags != self.has_tags and "labels" in self.roles:
            name = option("tags" if known.are_tags else "classes")
            raise ValueError(f"{self.schema and self.schema.settled_by} with {name}. Pass that option or neither.")
        return Labels(len(classes), classes or None, column=column, are_sets=self.has_tags, are_tags=self.has_tags)

    def wants_text(self, role: str) -> bool:
        """Say whether the ids, the groups or the names of bags are text even if they look like integers."""
        column = getattr(self.schema, "groups" if role == "groups" else "ids", None)
        are_raters = role == "groups" and self.side == VOTES
        return self.options.text_ids or are_raters or (column is not None and column.kind == STRING)

    def row_rules(self, schema: Schema) -> RowRules:
        """Return what the rows of a file with these columns must be like, while their features are only numbers."""
        labels_are = "votes" if self.side == VOTES else "sets" if self.has_label_sets else "distributions"
        if schema.bag or (self.corrects and self.schema and self.schema.bag):
            labels_are = "sets"
        allows_gaps = self.fills if schema.bag else self.allows_gaps  # no estimator of bags takes NaN
        return RowRules(schema, labels_are, allows_gaps, self.advice_for_gaps)

    def conflict_with(self, wanted: str) -> ValueError:
        """Return the error for an option, as messages spell it, that goes against the settled features."""
        assert self.schema
        settled = f"with {self.treated.as_options()}, not" if self.treated else "without"
        advice = "fit it again" if self.schema.is_fitted else "ingest all files again"
        return ValueError(f"{self.schema.settled_by} {settled} {wanted}. Leave that option out, or {advice}.")

    def require_same_gaps(self) -> None:
        """Refuse to fill gaps if the features have been settled without that."""
        if self.schema and self.options.missing == "fill" and not (self.treated and self.treated.fills):
            raise self.conflict_with(option("missing", "fill"))
