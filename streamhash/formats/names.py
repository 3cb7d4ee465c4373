"""Match the names that users give against those that a file has."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from streamhash.arrays.names import folded
from streamhash.errors import warn

Names = str | Sequence[str] | None  # a name, a glob or a list of them

# The arrays and columns that take each role when the user names none.
DEFAULT_NAMES = {
    "features": ("features", "x", "bags", "instances"),
    "labels": ("labels", "y", "targets", "target"),
    "ids": ("ids", "id"),
    "bag": ("bag", "bag_id", "offsets"),
}
# These count only where none of the above is found, and only for a matrix: `label` is often a vector of classes.
SINGULAR_NAMES = {"features": "feature", "labels": "label"}

_LABEL_COLUMN = re.compile(r"labels?([\W_\d].*)?")
_MAX_LISTED, _MAX_NAME_LENGTH = 30, 80


def is_label_column(name: str) -> bool:
    """Say whether a column holds a label by default, as `label`, `label1` and `label_joy` do."""
    return bool(_LABEL_COLUMN.fullmatch(folded(name)))


def is_key_column(name: str) -> bool:
    """Say whether a column holds the ids or names the bags by default."""
    return folded(name) in DEFAULT_NAMES["ids"] + DEFAULT_NAMES["bag"]


def has_default_role(name: str) -> bool:
    """Say whether a column is by default something other than a feature."""
    return is_label_column(name) or is_key_column(name)


def literal_names(wanted: Names) -> set[str]:
    """Return the folded names in an argument, with any globs taken literally."""
    patterns = wanted if isinstance(wanted, list | tuple) else [wanted]
    texts = [pattern for pattern in patterns if isinstance(pattern, str)]
    return {folded(name) for pattern in texts for name in (pattern, *pattern.split(","))}


def join_names(names: Sequence[str]) -> str:
    """List names for a message, leaving out the middle of a long list."""
    if len(names) > _MAX_LISTED:
        half = _MAX_LISTED // 2
        names = [*names[:half], f"… {len(names) - _MAX_LISTED} more …", *names[-half:]]
    return ", ".join(name[:_MAX_NAME_LENGTH] for name in names) or "nothing"


def match_names(wanted: Names, names: Sequence[str], role: str, where: str, globs: bool = True) -> list[str]:
    """Return the names that a name, a glob or a list of them stands for. Case counts only to settle a tie."""
    patterns = [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(patterns, list | tuple) or not patterns or not all(isinstance(one, str) for one in patterns):
        raise TypeError(f"{role} must be a name, a glob or a list of them, but is {wanted!r}.")
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(folded(name), []).append(name)
    matches = []
    for pattern in patterns:
        found = spellings.get(folded(pattern), [])
        if pattern in found:
            found = [pattern]
        if len(found) > 1:
            raise ValueError(f"{pattern!r} could be any of {join_names(found)} in {where}. Give the exact name.")
        if not found and globs:
            found = _match_glob(pattern, names, where)
        if not found and globs and "," in pattern:  # a list, as a shell gives it
            found = match_names(pattern.split(","), names, role, where)
        if not found:
            raise ValueError(f"{where} has nothing named {pattern!r} to take as {role}. It holds {join_names(names)}.")
        matches += found
    return list(dict.fromkeys(matches))


def _match_glob(pattern: str, names: Sequence[str], where: str) -> list[str]:
    found = [name for name in names if fnmatchcase(folded(name), folded(pattern))]
    other_case = [name for name in found if not fnmatchcase(name.strip(), pattern.strip())]
    if 0 < len(other_case) < len(found):
        warn(
            f"{pattern!r} also matches {join_names(other_case)} in {where}, since letter case does not count. "
            "If that is not meant, list the names."
        )
    return found
