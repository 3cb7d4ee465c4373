"""Find columns by their names, and follow those names through a lazy array."""

from collections.abc import Sequence
from typing import NamedTuple


class Lineage(NamedTuple):
    """What a lazy array knows of where it came from.

    Attributes
    ----------
    names
        The names of its columns, if they are still known.
    source_names
        The column names of the array that it was made from.
    file_keys
        The keys of the files that its rows came from, while it has all rows of an ingested data set.
    sliced
        Whether it has been indexed. A model refuses such an array if its columns are in another order.
    """

    names: list[str] | None = None
    source_names: list[str] | None = None
    file_keys: Sequence[str] = ()
    sliced: bool = False


def folded(name: str) -> str:
    """Return a name without its letter case and surrounding spaces."""
    return name.strip().casefold()


def positions(names: list[str], wanted: list[str], where: str) -> list[int]:
    """Find each wanted column among `names`. Letter case counts only to settle a tie."""
    places: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        places.setdefault(folded(name), []).append(position)
    found = []
    for name in wanted:
        alike = places.get(folded(name), [])
        exact = [position for position in alike if names[position] == name]
        matches = exact or alike
        if len(matches) != 1:
            raise ValueError(f"One column named {name!r} is needed, but there are {len(matches)} in {where}.")
        found.append(matches[0])
    return found
