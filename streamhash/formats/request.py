"""What the caller asks of a data source, and what happens to the rows that are bad."""

import codecs
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamhash.errors import one_of

Names = str | Sequence[str] | None
_MOST_EXPLAINED, _MOST_PLACED = 5, 1000


class Expected(NamedTuple):
    """What earlier files, or a model, have settled."""

    n_features: int
    feature_names: list[str] | None
    label_names: list[str] | None
    text_ids: bool
    id_name: str | None = None

    @classmethod
    def from_description(cls, description: dict[str, Any], text_ids: bool) -> "Expected":
        """From that of a stored model or data set."""
        names = description["feature_names"], description["label_names"]
        return cls(description["n_features"], *names, text_ids, description.get("id_name"))


class Faults:
    """Stops at the first bad row, or counts them."""

    def __init__(self, skip: bool = False) -> None:
        self.skip, self.count = skip, 0
        self._explained: list[str] = []
        self._places: dict[str, list[int]] = {}

    def add(self, where: str, number: int, problem: str) -> None:
        """`where` is a file and the word "line" or "row"."""
        if not self.skip:
            raise ValueError(f"{where} {number}{problem} To drop such rows, pass skip_bad_rows=True.")
        self.count += 1
        if self.count <= _MOST_EXPLAINED:
            self._explained.append(f"{where} {number}{problem}")
        elif self.count <= _MOST_PLACED:
            self._places.setdefault(where, []).append(number)

    def report(self) -> None:
        if self.count:
            lines = [
                *self._explained,
                *(f"{where} {', '.join(map(str, numbers))}" for where, numbers in self._places.items()),
            ]
            lines += [f"and {self.count - _MOST_PLACED} more"] * (self.count > _MOST_PLACED)
            warnings.warn("\n  ".join([f"Dropped {self.count} bad row{'s' * (self.count > 1)}:", *lines]), stacklevel=4)


@dataclass(frozen=True)
class Request:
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
    faults: Faults = field(default_factory=Faults)
    expected: Expected | None = None
    roles: tuple[str, ...] = ("features", "labels", "ids", "bag")  # those that are read; the others are only set aside

    def __post_init__(self) -> None:
        one_of("decimal", self.decimal, None, ".", ",")
        one_of("header", self.header, None, True, False)
        one_of("thousands", self.thousands, None, ",", ".", " ", "'")
        if self.separator is not None and (
            len(self.separator) != 1 or not self.separator.isascii() or self.separator in '"\r\n'
        ):
            raise ValueError(f"separator must be one ASCII character, but is {self.separator!r}.")
        if self.thousands == self.point:
            raise ValueError(f"thousands and decimal cannot both be {self.point!r}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"{self.encoding!r} is not a known encoding. Try 'cp1252' or 'utf-16'.") from None

    @property
    def point(self) -> str:
        return self.decimal or ("," if self.thousands == "." else ".")

    @property
    def wants_text_ids(self) -> bool:
        return self.text_ids or bool(self.expected and self.expected.text_ids)
