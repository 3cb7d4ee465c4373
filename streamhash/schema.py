"""What the columns of some rows are, and where those rows came from, as plain data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from streamhash.display import columns_in_words, join_names
from streamhash.settings import option

DISTRIBUTIONS, CLASSES, SETS = "distributions", "classes", "sets"  # the kinds of labels
DEFAULT, INT64, STRING = "default", "int64", "string"  # the kinds of ids
CELL_KINDS = ("text", "categories", "dates")  # the features that are no numbers, as options and fields name them
KINDS_IN_WORDS = {DEFAULT: "no", INT64: "integer", STRING: "text"}

NUMBERS_PER_DATE = 4  # the days since 1970, the hour of the day, the weekday and the day of the year

MAX_LABELS = 1_000_000  # classes or tags
MAX_DENSE_LABELS = 10_000  # the most that anything keeps a column for in every row, as a distribution does
FEW_LABELS = 32  # more classes or tags than these are kept as sparse rows

Class = str | int | float | bool
Order = list[int] | None  # where some columns are among others, or None if they stay as they are


def folded(name: str) -> str:
    """Return a name without its letter case and surrounding spaces."""
    return name.strip().casefold()


def advise_text_ids() -> str:
    return f"Pass {option('text_ids', True)} to read all ids as text."


def positions(names: Sequence[str], wanted: Sequence[str], where: str) -> list[int]:
    """Find each wanted column among `names`. Letter case counts only to settle a tie."""
    places: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        places.setdefault(folded(name), []).append(position)
    found = []
    for name in wanted:
        alike = places.get(folded(name), [])
        matches = [position for position in alike if names[position] == name] or alike
        if len(matches) != 1:
            raise ValueError(f"One column named {name!r} is needed, but there are {len(matches)} in {where}.")
        found.append(matches[0])
    if len(set(found)) < len(set(wanted)):
        name = next(name for name, position in zip(wanted, found, strict=True) if names[position] != name)
        raise ValueError(
            f"One column named {name!r} is needed, but {where} have it only in another letter case, "
            "which stands for another column."
        )
    return found


def not_among(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """List the names that the others lack, in any letter case."""
    known = set(map(folded, others))
    return [name for name in names if folded(name) not in known]


def unused_name(name: str, taken: Collection[str], prefix: str) -> str:
    """Put a prefix before a name until it is none of those that are taken."""
    return unused_name(prefix + name, taken, prefix) if name in taken else name


def order_of(names: Sequence[str] | None, wanted: Sequence[str] | None, where: str) -> Order:
    """Return the `positions`, or None if the columns are in order already or can only go by position."""
    return positions(names, wanted, where) if names and wanted and tuple(names) != tuple(wanted) else None


@dataclass(frozen=True)
class Features:
    """The columns that a row is described by: its numbers, its dates, its categories and its text, in that order."""

    n_numbers: int  # how many numbers a row has
    numbers: tuple[str, ...] | None = None  # their names, if they have any
    # The names of the columns that are hashed.
    text: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    # "fill" if a gap becomes 0, and the numbers and the dates are each followed by marks of their gaps. Else "error".
    missing: str = "error"
    # How many features all columns of text share, and all columns of categories.
    text_width: int = 1 << 18  # the usual size; wider gains little, and a network keeps weights for each
    category_width: int = 1 << 16
    # The version of the rules by which categories are spelled. See `tables/features.py`.
    spelling: int = field(default=2, compare=False)
    # The columns of the first table that were set aside. Later tables may have those too, but no others.
    left_out: tuple[str, ...] = field(default=(), compare=False)
    # The names of the columns of dates, and whether 01/02/2020 was in February, if the first files showed that.
    dates: tuple[str, ...] = ()
    day_first: bool | None = field(default=None, compare=False)
    # The names of the columns of lists, whose items are among the numbers.
    vectors: tuple[str, ...] = field(default=(), compare=False)
    # Whether a gap that is not filled stays, as NaN. Among models, only a network for single rows allows that.
    allows_gaps: bool = field(default=False, compare=False)

    @cached_property
    def fills(self) -> bool:
        return self.missing == "fill"

    @cached_property
    def hashes(self) -> bool:
        """Whether any column is text or a category."""
        return bool(self.text or self.categories)

    @cached_property
    def are_numbers(self) -> bool:
        """Whether all raw columns hold numbers."""
        return not self.hashes and not self.dates

    @cached_property
    def are_plain(self) -> bool:
        """Whether the features are the numbers just as they are."""
        return self.are_numbers and not self.fills

    @cached_property
    def width(self) -> int:
        """The number of features once gaps have been marked, and categories and text hashed."""
        width = (self.n_numbers + NUMBERS_PER_DATE * len(self.dates)) * (2 if self.fills else 1)
        return width + self.category_width * bool(self.categories) + self.text_width * bool(self.text)

    @property
    def time_columns(self) -> list[int]:
        """The place among those features of each date's days since 1970."""
        first = self.n_numbers * (2 if self.fills else 1)
        return [first + NUMBERS_PER_DATE * number for number in range(len(self.dates))]

    @property
    def names(self) -> list[str] | None:
        """The names of those features. Only plain numbers can have any."""
        return list(self.numbers) if self.numbers and self.are_plain else None

    @property
    def columns(self) -> list[str]:
        """The names of all raw columns that have one."""
        return list(dict.fromkeys([*(self.numbers or ()), *self.dates, *self.categories, *self.text]))

    def columns_behind(self, feature: int) -> Sequence[str]:
        """Return the names of the raw columns of which one has given a feature."""
        first_text = self.width - self.text_width * bool(self.text)
        if feature >= first_text - self.category_width * bool(self.categories):
            return self.text if feature >= first_text else self.categories
        if self.dates and feature >= self.time_columns[0]:
            return self.dates
        return [self.numbers[feature % self.n_numbers]] if self.numbers else []

    def kinds(self) -> dict[str, list[str]]:
        """Return the names of the raw columns of each kind that there is."""
        numbers = [name for name in self.numbers or () if name.rpartition("[")[0] not in self.vectors]
        kinds = {"numbers": numbers, "vectors": self.vectors, "dates": self.dates, "categories": self.categories}
        kinds |= {"text": self.text, "set aside": self.left_out}
        return {kind: list(names) for kind, names in kinds.items() if names}

    def in_words(self) -> str:
        """Describe the features for display: by their names, or by the raw columns that they are made from."""
        if self.are_plain:
            return columns_in_words(self.n_numbers, self.numbers)
        parts = [f"{kind} {columns_in_words(len(own), own)}" for kind in CELL_KINDS if (own := getattr(self, kind))]
        if self.n_numbers:
            parts.append(f"numbers {columns_in_words(self.n_numbers, self.numbers)}")
        return "; ".join([*parts, "gaps filled"] if self.fills else parts)

    def as_options(self) -> str:
        """Spell, for a message, the options that ask for these kinds and this filling."""
        options = [option(name, ",".join(names)) for name in CELL_KINDS if (names := getattr(self, name))]
        return " and ".join([*options, option("missing", "fill")] if self.fills else options)

    def require_fit(self, width: int, name: str, owner: str, made_as: "Features | None" = None) -> None:
        """Refuse rows that a model of these features cannot take. Unless `made_as` says more, their width decides."""
        if not self.are_plain and (width != self.width or made_as not in (None, self)):
            raise ValueError(
                f"The model was fitted on {_in_full(self)}, and {name} were not read in that way. Pass the raw frame "
                "or file, or read it with like=model."
            )
        if width != self.width:
            raise ValueError(f"{owner} was fitted on {self.width} features, but {name} have {width}.")


def _in_full(features: Features) -> str:
    names = f" ({', '.join(features.numbers)[:200]})" if features.numbers else ""
    return f"{features.n_numbers} numbers{names} with {features.as_options()}"


def _without_order(features: Features) -> Features:
    kinds: Any = {kind: tuple(sorted(map(folded, getattr(features, kind) or ()))) for kind in ("numbers", *CELL_KINDS)}
    return replace(features, **kinds)


@dataclass(frozen=True)
class Labels:
    """What is known of each row."""

    # How many labels there are, and their names if they have any.
    count: int
    names: tuple[str, ...] | None = None
    kind: str | None = None  # DISTRIBUTIONS, CLASSES or SETS. Data leave it open, as None, and a fit settles it.
    # The name of the column of classes or of tags that the labels were made from, if they were.
    column: str | None = None
    classes: tuple[Class, ...] | None = None  # a classifier's classes or tags, each with its own type
    # The name of the column that says who cast each vote, if the labels count the newest vote of each rater.
    raters: str | None = None
    # Whether the first rows of a table were label sets, so that a row may have no label.
    are_sets: bool = field(default=False, compare=False)
    are_tags: bool = False  # whether each row names its own labels, and may have any number of them

    @property
    def can_grow(self) -> bool:
        """Whether later rows may name new labels. A distribution would have no degree for those in the earlier rows."""
        return bool(self.column or self.classes) and self.kind != DISTRIBUTIONS and not self.raters

    def are_first_of(self, later: "Labels") -> bool:
        """Say whether other labels are these, followed by any that have been gained since."""
        return later.count >= self.count and (later.names or ())[: self.count] == (self.names or ())

    def require_fit(self, count: int, name: str) -> None:
        """Refuse rows that have another number of labels than a model of these."""
        if count != self.count:
            raise ValueError(f"The model has {self.count} labels, but {name} have {count}.")


@dataclass(frozen=True)
class Field:
    """A single column beside the features and the labels. It may have no name, and only ids and groups have a kind."""

    name: str | None = None
    kind: str | None = None


@dataclass(frozen=True)
class Schema:
    """The columns of a file, a data set, a model or an index. Whatever the rows lack is None.

    If there is a `bag`, each row is a bag of instances, and the features are those of an instance. Only rows that
    are read for a cross-validation have `groups`, so no store does.
    """

    features: Features | None = None
    labels: Labels | None = None
    ids: Field | None = None
    weights: Field | None = None
    bag: Field | None = None
    groups: Field | None = None

    @property
    def id_kind(self) -> str:
        """INT64 or STRING, or DEFAULT if the rows have no ids but their numbers."""
        return self.ids.kind or DEFAULT if self.ids else DEFAULT

    @property
    def n_labels(self) -> int:
        return self.labels.count if self.labels else 0

    @property
    def label_names(self) -> list[str] | None:
        return list(self.labels.names) if self.labels and self.labels.names else None

    @property
    def raters(self) -> str | None:
        """The column that says who cast each vote, if there is one."""
        return self.labels.raters if self.labels else None

    @property
    def is_fitted(self) -> bool:
        """Whether this is a model's schema, since only a fit settles the kind of the labels."""
        return self.labels is not None and self.labels.kind is not None

    @property
    def settled_by(self) -> str:
        """The start of a sentence that says with which options the columns were settled."""
        return "The model was fitted" if self.is_fitted else "The earlier rows were read"

    def with_names_of(self, later: "Schema") -> "Schema":
        """Take from later rows the names that are still open, and the labels that they have gained."""
        features, labels = self.features, self.labels or later.labels
        if features and later.features and not features.numbers:
            features = replace(features, numbers=later.features.numbers)
        if labels and later.labels and not labels.names:
            labels = replace(labels, names=later.labels.names)
        if labels and later.labels and labels.count < later.labels.count and labels.are_first_of(later.labels):
            labels = later.labels
        ids, bag = _with_name_of(self.ids, later.ids), _with_name_of(self.bag, later.bag)
        return replace(self, features=features, labels=labels, ids=ids, bag=bag)

    def without_kinds(self) -> "Schema":
        """Leave it open whether the ids and the groups are integers or text."""
        ids, groups = (column and Field(column.name) for column in (self.ids, self.groups))
        return replace(self, ids=ids, groups=groups)

    def match(self, found: "Schema", where: str, owner: str | None = None) -> tuple[Order, Order]:
        """Find these numbers and these labels among the columns of other rows, or say how the two differ.

        Columns go by name where both sides have names, and else by position. Messages call the rows' file or store
        `where`. If the rows are to go in, give the `owner` of this schema, and their widths are checked too.
        """
        self.refuse_new_labels(found.label_names, where)
        numbers = self._match_features(found.features, where) if found.features else None
        labels = order_of(found.label_names, self.label_names, where)
        if owner is None:
            return numbers, labels
        if found.features and self.features and (numbers or not self.features.are_plain):
            found = replace(found, features=self.features)
        if labels:
            found = replace(found, labels=self.labels)
        if not self.is_fitted:
            self.require_alike(found, where, owner)
            return numbers, labels
        if self.weights and self.weights.name and found.labels and not found.weights:  # 1 would be on another scale
            raise ValueError(f"{where} has no weights, but the model has. Name them with {option('weights')}.")
        if self.features and found.features:
            self.features.require_fit(found.features.width, "the new rows", owner)
        if self.labels and found.labels:
            self.labels.require_fit(found.labels.count, "the new rows")
        return numbers, labels

    def refuse_new_labels(self, names: Sequence[str] | None, where: str) -> None:
        """Refuse a label that is new, since leaving it out would change each row's distribution."""
        if names and self.label_names and names != self.label_names and (new := not_among(names, self.label_names)):
            earlier = "the model lacks" if self.is_fitted else "the earlier files lack"
            raise ValueError(
                f"{where} has labels that {earlier}: {join_names(new)}. Give all files the same labels, or list "
                f"those to use in {option('labels')}."
            )

    def refuse_new_features(self, names: Sequence[str] | None, where: str) -> None:
        """Refuse columns that a data set has no place for. Rows for a model may have any other columns."""
        own = self.features
        if self.is_fitted or not names or own is None or (own.n_numbers and not own.numbers):
            return
        if new := not_among(names, [*(own.numbers or ()), *own.left_out]):
            raise ValueError(
                f"{where} has columns that the earlier files lack: {join_names(new)}. Remove them, or to have them "
                f"left out of a table, list the earlier features in {option('features')}."
            )

    def _match_features(self, found: Features, where: str) -> Order:
        """Plain numbers can still be filled. Features that have been hashed or filled can only be reordered."""
        own = self.features
        if own is None or found == own:
            return None
        if found.are_plain:
            order = order_of(found.numbers, own.numbers, where)
            if not own.are_numbers:
                raise ValueError(f"{where} has only numbers, but columns are needed as for {own.as_options()}.")
            if own.fills and not order and found.n_numbers != own.n_numbers:
                raise ValueError(f"{where} has {found.n_numbers} numbers in each row, but {own.n_numbers} are needed.")
            return order
        if own.are_plain:
            raise ValueError(f"{where} was ingested with {found.as_options()}. {self.settled_by} without.")
        if _without_order(found) != _without_order(own):
            raise ValueError(
                f"The columns of {where} were read as {_in_full(found)}, but are needed as {_in_full(own)}. "
                "Read the files again in that way."
            )
        order = positions(found.numbers or (), own.numbers or (), where)
        return None if order == sorted(order) else order  # hashed columns give the same features in any order

    def require_suitable(self, estimator: str, takes_bags: bool) -> None:
        """Refuse bags for an estimator of single rows, and the reverse. `estimator` is the name of its class."""
        if self.bag and not takes_bags:
            raise ValueError(f"{estimator} takes single rows, but the data holds bags.")
        if takes_bags and not self.bag:
            raise ValueError(f"{estimator} takes bags. Name their column with {option('bag')}.")

    def outline(self, with_features: bool = True) -> list[str]:
        """Describe, in a phrase each, what all files of a data set must agree on."""
        rows = ["bags" if self.bag else "single rows", f"{self.features.width if self.features else 0} features"]
        ids, groups = (KINDS_IN_WORDS[(one and one.kind) or DEFAULT] for one in (self.ids, self.groups))
        others = [f"{self.n_labels if self.labels else 'no'} labels", f"{ids} ids", f"{groups} groups"]
        return rows + others if with_features else others

    def require_alike(self, found: "Schema", where: str, other: str) -> None:
        """Refuse rows that cannot lie in one data set with these. A correction need not have features or weights."""
        with_features = found.features is not None
        for phrase, wanted in zip(found.outline(with_features), self.outline(with_features), strict=True):
            if phrase != wanted:
                is_of_kind = {phrase.split()[0], wanted.split()[0]} == {"text", "integer"}
                advice = f" {advise_text_ids()}" if is_of_kind else ""
                raise ValueError(f"{where} has {phrase}, but {other} has {wanted}.{advice}")
        if self.weights and with_features and not found.weights:
            raise ValueError(f"{where} has no weights, but {other} has. Name them with {option('weights')}.")
        if found.weights and not self.weights:
            raise ValueError(f"{where} has weights, but {other} has none. Read it without {option('weights')}.")


def _with_name_of(own: Field | None, later: Field | None) -> Field | None:
    if later is None or not later.name or (own and own.name):
        return own
    return replace(own or Field(), name=later.name)


class Position(NamedTuple):
    """How far an ingested data set has come. Compaction and vacuum do not move it."""

    generation: str  # the data set's random name
    # How many rows it has ever taken in, how many of those it has lost, and how many files it has noted.
    next_serial: int
    n_removed: int
    n_keys: int
    # A checksum of those files and of the latest removals. It tells two copies apart that have gone separate ways.
    digest: int
    has_ids: int  # 1 if its rows have ids, and else 0


class Origin(NamedTuple):
    """Where some rows came from."""

    files: tuple[str, ...] = ()  # the keys by which a store notes their files
    position: Position | None = None  # if they are the untouched whole of one ingested data set, how far that had come


NO_COLUMNS, NO_ORIGIN = Schema(), Origin()
