"""Tell the ids that are integers, however they were saved, from those that are text."""

import re
from collections.abc import Sequence

import numpy as np

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")

# pandas and spreadsheets write 7.0 for 7 once a column has been float. Up to 15 digits, nothing was rounded.
WHOLE_FLOAT = r"^(0|-?[1-9][0-9]{0,14})\.0+$"


class MixedIdsError(ValueError):
    """The first ids of a text file were integers, and a later one is not."""


def is_integer_id(text: str) -> bool:
    """Say whether int64 holds the text without loss, which it would not for "007"."""
    return bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63


def without_point(text: str) -> str:
    """Return "7" for "7.0", and any other text as it is."""
    return re.sub(WHOLE_FLOAT, r"\1", text)


def integers_from(values: np.ndarray, rows: Sequence[int] | np.ndarray, where: str) -> np.ndarray:
    """Return numbers as int64, or raise if one is not whole or may have been rounded. `rows` places them."""
    if values.dtype.kind == "f":
        exact = (values == np.rint(values)) & (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1))
    else:
        exact = values < 2**63
    if not exact.all():
        row = int(exact.argmin())
        raise ValueError(
            f"Row {rows[row]} of {where} is {values[row]}, which is not exactly an int64. "
            "Save ids as integers or as text."
        )
    return values.astype(np.int64)
