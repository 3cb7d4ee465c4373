"""A cell as a number, or the reason why it is none."""

import re

TRUTHS = {"true": 1.0, "false": 0.0}


def parse_number(cell: str, point: str, thousands: str | None) -> float:
    plain = cell.replace("−", "-")
    if thousands:
        plain = re.sub("[\xa0\u202f]", " ", plain)
        if re.fullmatch(rf"[-+]?\d{{1,3}}({re.escape(thousands)}\d{{3}})+({re.escape(point)}\d*)?", plain):
            plain = plain.replace(thousands, "")
    try:
        if "_" not in plain and (point == "." or "." not in plain):
            return float(plain.replace(point, "."))
    except ValueError:
        if plain.lower() in TRUTHS:
            return TRUTHS[plain.lower()]
    raise ValueError(_explain(cell))


def _explain(cell: str) -> str:
    if not cell:
        return "the cell is empty."
    if re.fullmatch(r"[-+]?[\d.,][\d.,' \xa0\u202f]*([eE][-+]?\d+)?", cell) and re.search(r"\d", cell):
        advice = "Pass decimal=',' for decimal commas, or a mark such as thousands=',' for thousands separators."
    else:
        advice = "If the column holds text, name the columns to use with features=, labels= and ids=."
    return f"{cell[:60]!r} is not a number. {advice}"
