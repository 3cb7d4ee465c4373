"""A point in the history of an ingested data set. Its readers carry one, and a model notes the last that it saw."""

from collections.abc import Iterable
from typing import NamedTuple

_KEY_PREFIX = "dataset "


class Position(NamedTuple):
    """How far a data set has come. Compaction and vacuum do not move it.

    Attributes
    ----------
    generation
        The data set's random name.
    next_serial, n_removed, n_keys
        How many rows it has ever taken in, how many of those it has lost, and how many files it has noted.
    digest
        A checksum of those files and of the latest removals. It tells two copies apart that have gone separate ways.
    has_ids
        1 if its rows have ids, and else 0.
    """

    generation: str
    next_serial: int
    n_removed: int
    n_keys: int
    digest: int
    has_ids: int

    @property
    def key(self) -> str:
        """The position as one of a reader's `file_keys`."""
        return _KEY_PREFIX + " ".join(map(str, self))


def positions_in(keys: Iterable[str]) -> list[Position]:
    """Return the positions among a reader's `file_keys`."""
    found = (key.split(" ")[1:] for key in keys if key.startswith(_KEY_PREFIX))
    return [Position(generation, *map(int, numbers)) for generation, *numbers in found]


def only_files(keys: Iterable[str]) -> list[str]:
    """Return a reader's `file_keys` without the positions."""
    return [key for key in keys if not key.startswith(_KEY_PREFIX)]
