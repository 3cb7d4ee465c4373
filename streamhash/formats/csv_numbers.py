"""A cell as a number, or the reason why it is none."""

import re

from streamhash.formats.column_roles import Layout, advice_for_text
from streamhash.settings import option

TRUTH_VALUES = {"true": 1.0, "false": 0.0}

_MARKED_NUMBER = re.compile(r"[-+]?[\d.,][\d.,' \xa0\u202f]*([eE][-+]?\d+)?")
_SPACED_NUMBERS = re.compile(r"[-+.\d][-+.\deE]*+( ++[-+.\d][-+.\deE]*+)++")
_SPACED_THOUSANDS = re.compile(r"[-+]?\d{1,3}( \d{3})+(\.\d*)?")
GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")  # in any letter case


def is_gap(cell: str) -> bool:
    """Say whether a cell in a column of numbers stands for a missing value."""
    return cell.lower() in GAPS


def parse_number(cell: str, decimal_mark: str, thousands: str | None, name: str, layout: Layout) -> float:
    """Return the number in a cell of the named column, or raise a `ValueError` that says which option might read it."""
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
    raise ValueError(_explain(cell, name, layout))


def _explain(cell: str, name: str, layout: Layout) -> str:
    if not cell:
        return "the cell is empty."
    if is_gap(cell):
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
        advice = advice_for_text(name, layout)
    return f"{cell[:60]!r} is not a number. {advice}"
