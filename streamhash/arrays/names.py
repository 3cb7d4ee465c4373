"""Find columns by their names, and follow those names through a lazy array."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from streamhash.arrays.treatment import Treatment


class Lineage(NamedTuple):
    """What a lazy array knows of where it came from.

    Attributes
    ----------
    names
        The names of its columns, if they are still known.
    source_names
        The last names that its columns are known to have had.
    file_keys
        The keys of the files that its rows came from, while it has all rows of an ingested data set.
    changed
        Whether it has been sliced, assigned to or computed with. Such a change may have gone by position.
    treatment, class_name
        As for a reader, while each column still has the values that it was read with.
    """

    names: list[str] | None = None
    source_names: list[str] | None = None
    file_keys: Sequence[str] = ()
    changed: bool = False
    treatment: "Treatment | None" = None
    class_name: str | None = None

    def with_new_values(self) -> "Lineage":
        """Return the lineage of the same columns after they have been assigned to or computed with."""
        return Lineage(self.names, self.source_names, self.file_keys, changed=True)


class ColumnMark(NamedTuple):
    """Column names that lie in a lazy array's graph, where they outlast any operation but `persist`.

    Attributes
    ----------
    names
        The names of the columns at that point of the graph.
    picked_from
        The names of an earlier mark, if these columns were picked out of those.
    """

    names: list[str] | None
    picked_from: list[str] | None = None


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
    if len(set(found)) < len(set(wanted)):
        name = next(name for name, position in zip(wanted, found, strict=True) if names[position] != name)
        raise ValueError(
            f"One column named {name!r} is needed, but {where} have it only in another letter case, "
            "which stands for another column."
        )
    return found


def not_among(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """List the names that the others lack, in any letter case."""
    known = set(map(folded, others))
    return [name for name in names if folded(name) not in known]
