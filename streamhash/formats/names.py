"""Match the names that users give against those that a file has."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from streamhash.arrays.names import folded
from streamhash.formats.request import Names

USUAL = {
    "features": ("features", "x", "bags", "instances"),
    "labels": ("labels", "y", "targets", "target"),
    "ids": ("ids", "id"),
    "bag": ("bag", "bag_id", "offsets"),
}


def listed(items: Sequence[str]) -> str:
    if len(items) > 30:
        items = [*items[:15], f"… {len(items) - 30} more …", *items[-15:]]
    return ", ".join(item[:80] for item in items) or "nothing"


def match(wanted: Names, names: Sequence[str], role: str, where: str, globs: bool = True) -> list[str]:
    """The names that a name, a glob or a list of them stands for. Case counts only to settle a tie."""
    patterns = [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(patterns, list | tuple) or not patterns or not all(isinstance(one, str) for one in patterns):
        raise TypeError(f"{role} must be a name, a glob or a list of them, but is {wanted!r}.")
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(folded(name), []).append(name)
    matches = []
    for pattern in patterns:
        found = spellings.get(folded(pattern), [])
        found = [pattern] if pattern in found else found
        if len(found) > 1:
            raise ValueError(f"{pattern!r} could be any of {listed(found)} in {where}. Give the exact name.")
        if not found and globs:
            found = [name for name in names if fnmatchcase(folded(name), folded(pattern))]
            if not found and "," in pattern:  # a list, as a shell gives it
                found = match(pattern.split(","), names, role, where)
        if not found:
            raise ValueError(f"{where} has nothing named {pattern!r} to take as {role}. It holds {listed(names)}.")
        matches += found
    return list(dict.fromkeys(matches))
