"""What the caller asks of a data source, and what earlier files or a model expect of it."""

import codecs
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamhash.arrays.names import not_among
from streamhash.errors import one_of, warn
from streamhash.formats.bad_rows import BadRowLog
from streamhash.formats.names import Names, join_names
from streamhash.settings import option
from streamhash.storage.manifest import DATASET

ROLES = ("features", "labels", "ids", "bag")


class Expected(NamedTuple):
    """The columns that earlier files, or a model, have settled."""

    n_features: int
    feature_names: list[str] | None
    label_names: list[str] | None
    text_ids: bool
    id_name: str | None = None
    by_model: bool = False

    @classmethod
    def from_description(cls, description: dict[str, Any], text_ids: bool) -> "Expected":
        """Take the columns from the description of a stored model or data set."""
        return cls(
            description["n_features"],
            description["feature_names"],
            description["label_names"],
            text_ids,
            description.get("id_name"),
            by_model=description.get("class") != DATASET,
        )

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
        if self.by_model or not feature_names or not self.feature_names:
            return
        if new := not_among(feature_names, self.feature_names):
            warn(
                f"{where} has columns that are not features of the earlier files, and are left out: "
                f"{join_names(new)}. Listing the features in {option('features')} ends this warning."
            )


@dataclass(frozen=True)
class Request:
    """The arguments of `read`, which documents them, and three more.

    Attributes
    ----------
    bad_rows
        Decides what happens to bad rows, and counts them.
    expected
        The columns that the source must match, if any are settled.
    roles
        The roles that are read. The columns of the others are only set aside.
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
    bad_rows: BadRowLog = field(default_factory=BadRowLog)
    expected: Expected | None = None
    roles: tuple[str, ...] = ROLES

    def __post_init__(self) -> None:
        one_of("decimal", self.decimal, None, ".", ",")
        one_of("header", self.header, None, True, False)
        one_of("thousands", self.thousands, None, ",", ".", " ", "'")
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
