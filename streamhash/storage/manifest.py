"""What a commit says about a store. `codec` turns it into JSON and back.

Pickles made by 0.1.0 name `Manifest` and `Segment`, so both stay in this module, and new fields need defaults.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from streamhash.storage.groups import Group

# The two kinds of store that do not hold an estimator.
INDEX = "HammingIndex"
DATASET = "Dataset"

Description = dict[str, Any]  # JSON that says what a model or a data set is
Keys = dict[str, list[Any]]  # for each key, the kind of change that used it and its number of rows

CELLS_FEATURE = "index:cells"
SERIALS_FEATURE = "dataset:serials"  # rows of a data set have been removed, or its segments merged


class Segment(NamedTuple):
    """Consecutive rows that are stored together, as one group of arrays.

    A row's serial number is its place in the order of addition. It is also the row's id if none was given.

    Attributes
    ----------
    group
        The rows' arrays. The first of them has one entry for each row.
    first
        The serial number that the rows count from.
    id_range
        The least and the greatest id, if the ids are integers that do not simply count up from `first`.
    deleted
        A group with the `positions` of the deleted rows, if there are any.
    """

    group: Group
    first: int
    id_range: list[int] | None
    deleted: Group | None

    @property
    def size(self) -> int:
        """The number of rows, deleted ones included."""
        return next(iter(self.group.arrays.values())).shape[0]

    @property
    def live(self) -> int:
        """The number of rows that have not been deleted."""
        if self.deleted is None:
            return self.size
        return self.size - self.deleted.arrays["positions"].shape[0]


class Cells(NamedTuple):
    """A second copy of some segments' codes, sorted by their nearest centre. See `index/cells`.

    Attributes
    ----------
    directory
        The centres, the table of pages, and what calibration found.
    parts
        The groups that hold the pages, in the table's order.
    segments
        The path and the size of each segment that was covered, in order. The cells number their rows straight through.
        Some of these segments may be gone by now, or have had rows deleted.
    """

    directory: Group
    parts: tuple[Group, ...]
    segments: dict[str, int]


@dataclass(frozen=True)
class Manifest:
    """The whole state of a store at one commit.

    Attributes
    ----------
    generation
        A random name that changes whenever the store is replaced, as by a new fit.
    n_bits
        The length of the codes, or 0 if the store has no index.
    n_labels
        The number of labels that each row has.
    id_kind
        "default", "int64" or "string", once there has been a row.
    model
        The class, parameters and column names of a model or a data set. A bare index has none.
    weights
        The arrays that a model has learned.
    segments
        The rows, in order of addition.
    next_serial
        The serial number of the next row to be added.
    keys
        The keys that changes have used in this generation.
    changes
        How many commits of this generation have added or deleted rows.
    fence
        Vacuum may have removed the files of changes that began before this time.
    number, time, uuid
        The commit's place in the log, its time in microseconds since 1970, and a random name.
    features
        What a reader must know beyond format 1, each as "category:kind".
    sample
        A model's sample of its stored rows. See `index/sample.py`.
    cells
        The cells, if the store has any. Set them through `with_cells`.
    removals
        A data set's log of the rows that it has lost. See `datasets/history.py`.
    """

    generation: str = ""
    n_bits: int = 0
    n_labels: int = 0
    id_kind: str | None = None
    model: Description | None = None
    weights: Group | None = None
    segments: tuple[Segment, ...] = ()
    next_serial: int = 0
    keys: Keys = field(default_factory=dict)
    changes: int = 0
    fence: int = 0
    number: int = 0
    time: int = 0
    uuid: str = ""
    features: tuple[str, ...] = ()
    sample: Group | None = None
    cells: Cells | None = None
    removals: tuple[Group, ...] = ()

    @property
    def format(self) -> int:
        """The oldest format that can hold this commit, which is the one that it is written in."""
        return 2 if self.features else 1

    @property
    def description(self) -> Description:
        """What the store holds, for a bare index too."""
        return self.model or {"class": INDEX}

    @property
    def params(self) -> dict[str, Any]:
        """A model's parameters. Those that 0.1.0 would refuse are stored apart from the others."""
        return self.description.get("params", {}) | self.description.get("later_params", {})

    @property
    def kind(self) -> str:
        """INDEX, DATASET, or the name of an estimator."""
        return self.description["class"]

    @property
    def size(self) -> int:
        """The number of rows that have not been deleted."""
        return sum(segment.live for segment in self.segments)

    def kinds(self, category: str) -> list[str]:
        """List the kinds of one category, such as "row_array", among the features."""
        prefix = f"{category}:"
        return [feature.removeprefix(prefix) for feature in self.features if feature.startswith(prefix)]

    def appended(self, new: Sequence[Segment]) -> "Manifest":
        """Return this manifest with more segments, which get their serial numbers here."""
        segments, serial = list(self.segments), self.next_serial
        for segment in new:
            segments.append(segment._replace(first=serial))
            serial += segment.size
        return replace(self, segments=tuple(segments), next_serial=serial)

    def with_cells(self, cells: Cells | None) -> "Manifest":
        """Return this manifest with other cells, or with none."""
        others = tuple(feature for feature in self.features if feature != CELLS_FEATURE)
        return replace(self, cells=cells, features=(*others, CELLS_FEATURE) if cells else others)

    def uncovered(self) -> tuple[Segment, ...]:
        """Return the segments that the cells do not cover."""
        return tuple(one for one in self.segments if not (self.cells and one.group.path in self.cells.segments))

    def groups(self) -> list[Group]:
        """List every group that this commit needs."""
        groups = [self.weights, self.sample, *self.removals]
        for segment in self.segments:
            groups += [segment.group, segment.deleted]
        if self.cells:
            groups += [self.cells.directory, *self.cells.parts]
        return [group for group in groups if group]

    def paths(self) -> set[str]:
        """Return the folders of all groups that this commit needs."""
        return {group.path for group in self.groups()}
