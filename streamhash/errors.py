"""The package's exceptions, and the check of arguments that every layer shares."""

from numbers import Integral
from typing import Any


class StoreError(Exception):
    """A store is damaged, or was written in a newer format."""


class ConflictError(Exception):
    """Another writer got in the way of a change. Nothing of the change was published."""


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` as an int, or say why it is not one from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    number = int(value)
    if number < low or (high is not None and number > high):
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, but is {number}.")
    return number


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
    return value
