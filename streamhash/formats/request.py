"""What the caller asks of a data source, and what earlier files or a model expect of it."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from streamhash.arrays.names import not_among
from streamhash.arrays.treatment import Treatment
from streamhash.arrays.types import ArrayLike
from streamhash.errors import one_of, warn
from streamhash.formats.bad_rows import BadRowLog
from streamhash.formats.names import Names, join_names, literal_names
from streamhash.settings import option
from streamhash.storage.manifest import DATASET

if TYPE_CHECKING:
    from streamhash.formats.units import Unit

ROLES = ("features", "labels", "ids", "bag", "weights")
# The options that name columns, each with the role that its columns are read for.
ROLE_OF_OPTION = {role: role for role in ROLES} | {"text": "features", "categories": "features", "classes": "labels"}


class LabelsAloneError(ValueError):
    """A file has no features, and the request allows that. It is then read with `Request.for_labels_alone`."""


class Expected(NamedTuple):
    """The columns that earlier files, or a model, have settled. Under a treatment, the features are its numbers."""

    n_features: int
    feature_names: list[str] | None
    label_names: list[str] | None
    text_ids: bool
    id_name: str | None = None
    by_model: bool = False
    treatment: Treatment | None = None
    class_name: str | None = None
    weight_name: str | None = None
    bag_name: str | None = None

    @classmethod
    def from_description(cls, description: dict[str, Any], text_ids: bool) -> "Expected":
        """Take the columns from the description of a stored model or data set."""
        treatment = Treatment.stored_in(description)
        return cls(
            treatment.n_numbers if treatment else description["n_features"],
            treatment.numbers if treatment else description["feature_names"],
            description["label_names"],
            text_ids,
            description.get("id_name"),
            by_model=description.get("class") != DATASET,
            treatment=treatment,
            class_name=description.get("class_name"),
            weight_name=description.get("weight_name"),
            bag_name=description.get("bag_name"),
        )

    def with_names_of(self, later: "Expected") -> "Expected":
        """Take from a later file the names that are still open."""
        return self._replace(
            feature_names=self.feature_names or later.feature_names,
            label_names=self.label_names or later.label_names,
            id_name=self.id_name or later.id_name,
            bag_name=self.bag_name or later.bag_name,
        )

    @property
    def origin(self) -> str:
        """The start of a sentence that says with which options the columns were settled."""
        return "The model was fitted" if self.by_model else "The earlier rows were read"

    def other_treatment_error(self, wanted: str) -> ValueError:
        """Return the error for an option, as messages spell it, that goes against the settled treatment."""
        settled = f"with {self.treatment.in_words()}, not" if self.treatment else "without"
        advice = "fit it again" if self.by_model else "ingest all files again"
        return ValueError(f"{self.origin} {settled} {wanted}. Leave that option out, or {advice}.")

    def check_new_columns(self, feature_names: list[str] | None, label_names: list[str] | None, where: str) -> None:
        """Refuse a label that is new, since leaving it out would change each row's distribution.

        A new feature is left out. That gets a warning in a data set, and none in rows for a model.
        """
        if label_names and self.label_names and (new := not_among(label_names, self.label_names)):
            earlier = "the model lacks" if self.by_model else "the earlier files lack"
            raise ValueError(
                f"{where} has labels that {earlier}: {join_names(new)}. Give all files the same labels, or list "
                f"those to use in {option('labels')}."
            )
        if self.by_model or not feature_names or (self.n_features and not self.feature_names):
            return
        if new := not_among(feature_names, self.feature_names or ()):
            warn(
                f"{where} has columns that are not features of the earlier files, and are left out: "
                f"{join_names(new)}. Listing the features in {option('features')} ends this warning."
            )


@dataclass(frozen=True)
class Request:
    """The arguments of `read`, which documents them, and what has been settled since.

    Attributes
    ----------
    bad_rows
        Decides what happens to bad rows, and counts them.
    expected
        The columns that the source must match, if any are settled.
    roles
        The roles that are read. The columns of the others are only set aside.
    found_classes
        The sorted classes of all files, once a pass has looked for them.
    vote_units
        The files of `labels_from`, once they have been found.
    corrects
        "rows" or "bags" if a file may lack the features, and then corrects the labels of such in a data set.
    """

    features: Names = None
    labels: Names = None
    ids: Names = None
    bag: Names = None
    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    text_ids: bool = False
    text: Names = None
    categories: Names = None
    missing: str = "error"
    classes: Names = None
    labels_from: ArrayLike = None
    weights: Names = None
    groups: Names = None
    bad_rows: BadRowLog = field(default_factory=BadRowLog)
    expected: Expected | None = None
    roles: tuple[str, ...] = ROLES
    found_classes: list[str] | None = None
    vote_units: "Sequence[Unit]" = ()
    corrects: str | None = None

    def __post_init__(self) -> None:
        one_of("decimal", self.decimal, None, ".", ",")
        one_of("missing", self.missing, "error", "fill")
        one_of("header", self.header, None, True, False)
        one_of("thousands", self.thousands, None, ",", ".", " ", "'")
        if self.labels is not None and self.classes is not None:
            raise ValueError(f"Pass {option('labels')} or {option('classes')}, not both.")
        if self.separator is not None and (
            len(self.separator) != 1 or not self.separator.isascii() or self.separator in '"\r\n'
        ):
            raise ValueError(f"separator must be one ASCII character, but is {self.separator!r}.")
        if self.thousands == self.decimal_mark:
            raise ValueError(f"thousands and decimal cannot both be {self.decimal_mark!r}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"{self.encoding!r} is not a known encoding. Try 'cp1252' or 'utf-16'.") from None

    @property
    def decimal_mark(self) -> str:
        if self.decimal:
            return self.decimal
        return "," if self.thousands == "." else "."

    @property
    def wants_text_ids(self) -> bool:
        return self.text_ids or (self.expected is not None and self.expected.text_ids)

    @property
    def treatment(self) -> Treatment | None:
        """The treatment that earlier files or a model have settled."""
        return self.expected.treatment if self.expected else None

    @property
    def fills(self) -> bool:
        """Whether a missing feature is a value."""
        return self.treatment.fills if self.treatment else self.missing == "fill"

    @property
    def advice_for_gaps(self) -> str:
        """The sentence, after a space, that follows the news of a missing feature."""
        if self.expected:
            return f" {self.expected.origin} without {option('missing', 'fill')}, which allows gaps."
        return f" To learn from gaps, pass {option('missing', 'fill')}."

    @property
    def labels_are(self) -> str:
        """What the labels of single rows are, as `RowRules` has it."""
        if self.corrects == "bags":
            return "sets"
        return "votes" if self.vote_units else "distributions"

    @property
    def class_names(self) -> list[str] | None:
        """The classes in the order of the labels, if they are known."""
        return (self.expected.label_names if self.expected else None) or self.found_classes

    @property
    def spelt_out(self) -> set[str]:
        """The folded names of the columns that the user, a model or an earlier file asks for. Globs match none."""
        wanted = [getattr(self, name) for name in (*ROLE_OF_OPTION, "groups")]
        if expected := self.expected:
            wanted += [expected.feature_names, expected.label_names, expected.id_name, expected.class_name]
            wanted += [expected.bag_name, expected.weight_name]
            if expected.treatment:
                wanted.append(expected.treatment.columns)
        return {name for names in wanted for name in literal_names(names)}

    def for_labels_alone(self) -> "Request":
        """Return the request for a correction. It may leave out the weights, and name bags by their own column."""
        assert self.expected
        ids = self.ids
        if self.corrects == "bags" and ids is None and not self.expected.id_name:
            ids = self.bag
        return replace(
            self,
            features=None,
            text=None,
            categories=None,
            bag=None,
            ids=ids,
            weights=None if self.expected.weight_name else self.weights,
            roles=("labels", "ids", "weights"),
            expected=self.expected._replace(feature_names=None),
        )

    def without_votes(self) -> "Request":
        """Return the request for the items alone, whose labels come from other files."""
        return replace(self, labels=None, classes=None, labels_from=None, vote_units=())

    def after(self, found: Expected) -> "Request":
        """Return the request for the files after one with these columns. Names come from the first that has any."""
        return replace(self, expected=(self.expected or found).with_names_of(found))

    def new_treatment(
        self, n_numbers: int, numbers: list[str] | None, text: list[str], categories: list[str]
    ) -> Treatment | None:
        """Return the treatment of a source that has these columns, or None if its features are used as they are."""
        if "features" not in self.roles:
            return None
        if self.expected:
            if self.missing == "fill" and not (self.treatment and self.treatment.fills):
                raise self.expected.other_treatment_error(option("missing", "fill"))
            return self.treatment
        if text or categories or self.fills:
            return Treatment(n_numbers, numbers, text, categories, self.missing)
        return None
