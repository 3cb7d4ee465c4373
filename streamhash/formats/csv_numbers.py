"""A cell as a number, or the reason why it is none."""

import re

from streamhash.settings import option

TRUTH_VALUES = {"true": 1.0, "false": 0.0}

_MARKED_NUMBER = re.compile(r"[-+]?[\d.,][\d.,' \xa0\u202f]*([eE][-+]?\d+)?")
_SPACED_NUMBERS = re.compile(r"[-+.\d][-+.\deE]*+( ++[-+.\d][-+.\deE]*+)++")
_SPACED_THOUSANDS = re.compile(r"[-+]?\d{1,3}( \d{3})+(\.\d*)?")
_MISSING = ("na", "n/a", "#n/a", "null", "none", "?", "-")


def parse_number(cell: str, decimal_mark: str, thousands: str | None) -> float:
    """Return the number in a cell, or raise a `ValueError` that says which option might read it."""
    plain = cell.replace("−", "-")
    if thousands:
        plain = re.sub("[\xa0\u202f]", " ", plain)
        if re.fullmatch(rf"[-+]?\d{{1,3}}({re.escape(thousands)}\d{{3}})+({re.escape(decimal_mark)}\d*)?", plain):
            plain = plain.replace(thousands, "")
    # Python would read 1_0 as 10, and 1.200 as 1.2 even where the comma is the decimal mark.
    if "_" not in plain and (decimal_mark == "." or "." not in plain):
        try:
            return float(plain.replace(decimal_mark, "."))
        except ValueError:
            if plain.lower() in TRUTH_VALUES:
                return TRUTH_VALUES[plain.lower()]
    raise ValueError(_explain(cell))


def _explain(cell: str) -> str:
    if not cell:
        return "the cell is empty."
    if cell.lower() in _MISSING:
        return f"{cell!r} marks a missing value."
    if re.match(r"\[\s*[-+.\d]", cell):
        advice = "Save columns of lists as Parquet, or give each item a column of its own."
    elif _SPACED_THOUSANDS.fullmatch(cell):
        advice = f"Pass {option('thousands', ' ')} if spaces mark thousands, or {option('separator', ' ')} if cells."
    elif _SPACED_NUMBERS.fullmatch(cell):
        advice = f"If spaces separate the cells, pass {option('separator', ' ')}."
    elif _MARKED_NUMBER.fullmatch(cell) and re.search(r"\d", cell):
        advice = (
            f"Pass {option('decimal', ',')} for decimal commas, or a mark such as {option('thousands', ',')} for "
            "thousands separators."
        )
    else:
        advice = (
            f"If the column holds text, name the columns to use with {option('features')}, {option('labels')} and "
            f"{option('ids')}."
        )
    return f"{cell[:60]!r} is not a number. {advice}"
