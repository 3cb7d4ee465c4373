"""Ids as files and users give them. They are integers, however they were saved, or else text."""

import re
from collections.abc import Sequence

import numpy as np

from streamhash.arrays.blocks import ArrayLike, BadRow
from streamhash.arrays.inputs import as_reader
from streamhash.arrays.readers import Reader
from streamhash.schema import INT64, STRING

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")

# pandas and spreadsheets write 7.0 for 7 once a column has been float. Up to 15 digits, nothing was rounded.
WHOLE_FLOAT = r"^(0|-?[1-9][0-9]{0,14})\.0+$"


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


def id_kind_of(dtype: np.dtype, sample: object = None) -> str:
    """Return the kind of some ids. Python objects are strings, unless a `sample` of them is an integer."""
    if dtype.kind in "iu" or (dtype.kind == "O" and isinstance(sample, int | np.integer)):
        return INT64
    if dtype.kind in "OUT":
        return STRING
    raise TypeError(f"ids must be integers or strings, not {dtype}.")


def as_id_array(ids: ArrayLike) -> ArrayLike:
    """Keep NumPy from turning a list's numbers into text or floats."""
    if isinstance(ids, set | frozenset):
        ids = list(ids)
    return np.array(ids, object) if isinstance(ids, list | tuple | str | int) else ids


def id_reader(ids: ArrayLike) -> tuple[Reader, str]:
    """Return a reader of the ids that a user passes, and their kind."""
    reader = as_reader(as_id_array(ids), "ids")
    if len(reader.shape) != 1:
        raise ValueError(f"ids must be a 1-D array, but have shape {reader.shape}.")
    return reader, id_kind_of(reader.dtype, reader.read(0, 1)[0] if reader.in_memory and reader.shape[0] else None)


def _require_all(block: np.ndarray, good: ArrayLike, wanted: str) -> None:
    if not np.all(good):
        row = int(np.argmin(good))
        raise BadRow("ids", row, f"is {block[row : row + 1].tolist()[0]!r}, which is not {wanted}.")


def _as_int64(block: np.ndarray) -> np.ndarray:
    if np.ma.is_masked(block):  # the mask of a lazy array shows only once a block has been computed
        _require_all(block, ~np.ma.getmaskarray(block), "an integer")
    if block.dtype == object:
        whole = [isinstance(one, int | np.integer) and not isinstance(one, bool) for one in block]
        _require_all(block, whole, "an integer like the first id")
    if not np.can_cast(block.dtype, np.int64):
        _require_all(block, (block < 2**63) & (block >= -(2**63)), "within the range of int64")
    return block.astype(np.int64, copy=False)


def _as_strings(block: np.ndarray) -> np.ndarray:
    if np.ma.is_masked(block):
        _require_all(block, ~np.ma.getmaskarray(block), "a string")
    strings = np.asarray(block).astype(object)
    _require_all(strings, [isinstance(one, str) for one in strings], "a string: ids are all integers or all strings")
    return strings


# For each kind of ids, what converts a block of them or raises `BadRow`.
ID_CHECKS = {INT64: _as_int64, STRING: _as_strings}
