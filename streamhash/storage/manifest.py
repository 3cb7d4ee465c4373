"""What a commit says about a store, and the JSON that it is written as."""

import json
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import lru_cache
from operator import attrgetter, call
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin

from streamhash.errors import StoreError
from streamhash.schema import FEW_LABELS, Labels, Position, Schema
from streamhash.storage.groups import Group, checksum
from streamhash.storage.upgrade import upgrade

FORMAT = 3
INDEX, DATASET = "HammingIndex", "Dataset"  # the two kinds of store that hold no model

# What a store lists if its features are hashed or filled. The number goes up if the value of any feature changes.
_TREATMENT = "treatment:1"

# In every format, a commit file starts with the checksum of the rest.
_HEAD = b'{"crc32c": "%08x", "commit": '
_HEAD_SIZE = len(_HEAD % 0)


class StoredColumn(NamedTuple):
    """Something that a store keeps for each row."""

    dtype: str  # this and `sparse` are as the first rows had them; a later segment of a data set may differ
    # The number of values in a row, or None for a single one. A narrower segment is read with zeros at the end.
    width: int | None = None
    sparse: bool = False
    ragged: bool = False  # whether each row is a bag, with such values for each of its instances
    # The value of the rows whose segment lacks the column. If it is None, every segment must have the column.
    default: float | None = None


class Segment(NamedTuple):
    """Consecutive rows that are stored together, as one group of arrays.

    A row's serial number is its place in the order of addition. It is also the row's id if none was given.
    """

    group: Group  # The rows' arrays. The first of them has one entry for each row.
    first: int  # the serial number that the rows count from
    # The least and the greatest id, if the ids are integers that do not simply count up from `first`.
    id_range: list[int] | None
    deleted: Group | None  # a group with the `positions` of the deleted rows, if there are any
    rising: bool = False  # whether the ids are known to be integers that rise from row to row
    # How many serial numbers are missing between its first row and its last, if that is known.
    n_gaps: int | None = None

    @property
    def size(self) -> int:
        """The number of rows, deleted ones included."""
        return self.group.n_rows

    @property
    def live(self) -> int:
        """The number of rows that have not been deleted."""
        return self.size - self.deleted.n_rows if self.deleted else self.size


class Cells(NamedTuple):
    """A second copy of some segments' codes, sorted by their nearest centre. See `index/cells`."""

    directory: Group  # the centres, the table of pages, and what calibration found
    parts: tuple[Group, ...]  # the groups that hold the pages, in the table's order
    # The path and the size of each segment that was covered, in order. The cells number their rows straight through.
    # Some of these segments may be gone by now, or have had rows deleted.
    segments: dict[str, int]


class DigestRun(NamedTuple):
    """Sorted digests of ids. See `storage/digests.py`."""

    # The serial numbers of the rows that it has taken in or, for erased ids, the numbers of the changes.
    start: int
    stop: int
    parts: tuple[Group, ...]  # the groups that hold the entries, in their order

    @property
    def size(self) -> int:
        return sum(part.n_rows for part in self.parts)


class Note(NamedTuple):
    """What a key was used for: the kind of change, its number of rows, and how many of those replaced others."""

    kind: str
    n_rows: int = 0
    n_revised: int = 0


@dataclass(frozen=True)
class Fitted:
    """What a model's fit was given and what it found."""

    params: dict[str, Any]  # the estimator's parameters
    # The JSON that says how to rebuild the encoder, and the arrays that it is rebuilt from.
    encoder: dict[str, Any]
    weights: Group
    chosen: dict[str, Any]  # the settings that the fit chose from the data
    history: Sequence[Sequence[float]] = ()  # pairs of an epoch and a network's loss on held-out rows
    novelty: Sequence[float] = ()  # quantiles of the distances from those rows to their neighbours


class Blend(NamedTuple):
    """How much a neighbour counts beside a network. See `model/heads.py`."""

    # The logarithm of a row's weight is the first, less the second for each bit of its distance.
    log_weight: float
    decay: float
    equal_log_weight: float  # the logarithm of the weight of a row that has the query's very code
    # The serial number of the first row that came after the fit, and how many of the newest of those decide a query
    # that has their code. See `model/corrections.py`.
    first_added: int
    n_deciding: int
    # How many rows had ever been added when these were chosen, and how many of those were gone.
    chosen_at: int
    n_lost: int
    # Once there are new labels: the first two numbers for neighbours that have no network beside them, and the slope
    # and the intercept that calibrate the log-odds of a new label. See `model/heads.py`.
    alone: tuple[float, ...] | None = None
    # The least effort of a search that predicts about as well as an exact one. At 0, no search is needed.
    recall: float = 1.0
    # If that takes weighing the neighbours by margins, the first three numbers for it. See `model/heads.py`.
    by_margins: tuple[float, ...] | None = None


class Check(NamedTuple):
    """How a model did on one addition. An estimator's `checks_` describes the fields."""

    commit: int
    time: str
    rows: int
    sampled: int
    loss: float
    standard_error: float
    held_out_loss: float | None
    usual_loss: float | None
    fell: bool


class Span(NamedTuple):
    """A range of a data set's serial numbers, whose live rows a model has taken in order."""

    # The range.
    start: int
    stop: int
    # The model's serial number for the first of those rows, and their number.
    first: int
    n_rows: int
    # The entries of the data set's log among which the range's other rows are.
    log_start: int
    log_stop: int


class Cursor(NamedTuple):
    """What a model has taken from its data set. It has no entry for each row, so it holds nothing of an erased one."""

    position: Position  # where the data set was at the last fit or sync
    spans: tuple[Span, ...]  # in the order of their starts
    # The model's `tally` when all of its rows were known to be the data set's, or None if some are not.
    agreed: tuple[int, int] | None


@dataclass(frozen=True)
class Manifest:
    """The whole state of a store at one commit."""

    # The format that the commit was written in, and what a reader must know beyond that.
    format: int = FORMAT
    features: tuple[str, ...] = ()
    # The commit's place in the log, its time in microseconds since 1970, and a random name.
    number: int = 0
    time: int = 0
    uuid: str = ""
    operation: str = "unknown"  # what made the commit, such as "add"
    generation: str = ""  # a random name that changes whenever the store is replaced, as by a new fit
    changes: int = 0  # how many commits of this generation have changed its rows
    # The number of the latest commit that was a rollback, after which serial numbers are given out again.
    rolled_back: int = 0
    fence: int = 0  # vacuum may have removed the files of changes that began before this time
    kind: str = INDEX  # INDEX, DATASET, or the name of an estimator
    # What the rows are, and what is kept of each.
    schema: Schema = field(default_factory=Schema)
    columns: dict[str, StoredColumn] = field(default_factory=dict)
    # The rows in order of addition, and the serial number of the next one.
    segments: tuple[Segment, ...] = ()
    next_serial: int = 0
    # The keys that changes have used in this generation: the earlier ones in groups, and the latest few here.
    key_pages: tuple[Group, ...] = ()
    keys: dict[str, Note] = field(default_factory=dict)
    # The key of the digests of ids, the table of the rows' ids, and that of the ids that have been deleted.
    salt: str = ""
    id_runs: tuple[DigestRun, ...] = ()
    erased: tuple[DigestRun, ...] = ()
    # How many rows have ever been deleted, and not replaced. Like `erased`, it outlasts a generation.
    n_deleted: int = 0
    removals: tuple[Group, ...] = ()  # a data set's log of the rows that it has lost
    # The length of the codes, or 0 if the store has no index, and any cells.
    n_bits: int = 0
    cells: Cells | None = None
    # What a model has learned, and the blends that it had before, the oldest first.
    fitted: Fitted | None = None
    blend: Blend | None = None
    earlier_blends: tuple[Blend, ...] = ()
    # Some of a model's stored rows, on which it chooses its blend. The group has their `serials`, and a row leaves it
    # in the commit that deletes that row.
    sample: Group | None = None
    # A model's latest checks, the oldest first, and how many there have been since its fit.
    checks: tuple[Check, ...] = ()
    n_checks: int = 0
    cursor: Cursor | None = None  # its place in the data set that it follows

    @property
    def size(self) -> int:
        """The number of rows that have not been deleted."""
        return sum(segment.live for segment in self.segments)

    @property
    def tally(self) -> tuple[int, int]:
        """How many rows the store has ever had, and how many it has. Every change of its rows changes one of these."""
        return self.next_serial, self.size

    @property
    def id_kind(self) -> str | None:
        """The kind of the rows' ids, which the first row settles."""
        return self.schema.id_kind if self.next_serial else None

    @property
    def n_removed(self) -> int:
        """The length of the log of removals."""
        return sum(group.n_rows for group in self.removals)

    @property
    def has_sparse_labels(self) -> bool:
        """Whether the labels are read as sparse rows, whatever form each segment has them in."""
        return "labels" in self.columns and self.columns["labels"].sparse

    def with_labels(self, labels: Labels) -> "Manifest":
        """Return this manifest with more labels. They become sparse in a model, or if they are many."""
        column, own = self.columns["labels"]._replace(width=labels.count), self.schema.labels
        assert own
        if self.n_bits or labels.count > FEW_LABELS:
            column = column._replace(dtype="int8", sparse=True)
        labels = replace(own, count=labels.count, names=labels.names, classes=labels.classes)
        return replace(self, schema=replace(self.schema, labels=labels), columns=self.columns | {"labels": column})

    def appended(self, new: Sequence[Segment]) -> "Manifest":
        """Return this manifest with more segments, which get their serial numbers here."""
        segments, serial = list(self.segments), self.next_serial
        for segment in new:
            segments.append(segment._replace(first=serial))
            serial += segment.size
        return replace(self, segments=tuple(segments), next_serial=serial)

    def unindexed(self) -> tuple[Segment, ...]:
        """Return the segments that have rows which the table of ids lacks."""
        return self.segments_from(self.id_runs[-1].stop if self.id_runs else 0)

    def segments_from(self, serial: int) -> tuple[Segment, ...]:
        """Return the segments that may have rows from a serial number on."""
        n_before = bisect_right(self.segments, serial, key=attrgetter("first"))
        for last in self.segments[n_before - 1 : n_before]:
            has_unknown_gaps = last.n_gaps is None and "serials" in last.group.arrays
            n_before -= has_unknown_gaps or last.first + last.size + (last.n_gaps or 0) > serial
        return self.segments[n_before:] if serial < self.next_serial else ()

    def uncovered(self) -> tuple[Segment, ...]:
        """Return the segments that the cells do not cover."""
        return tuple(one for one in self.segments if not (self.cells and one.group.path in self.cells.segments))

    def groups(self) -> list[Group]:
        """List every group that this commit needs."""
        groups = [self.fitted.weights if self.fitted else None, self.sample, *self.removals, *self.key_pages]
        groups += [part for run in self.id_runs + self.erased for part in run.parts]
        for segment in self.segments:
            groups += [segment.group, segment.deleted]
        if self.cells:
            groups += [self.cells.directory, *self.cells.parts]
        return [group for group in groups if group]

    def paths(self) -> set[str]:
        """Return the folders of all groups that this commit needs."""
        return {group.path for group in self.groups()}

    def with_copies(self, copies: dict[str, Group]) -> "Manifest":
        """Return this manifest with a copy in the place of each group. `copies` has them by the groups' paths."""

        def copied(value: Any) -> Any:
            if isinstance(value, Group):
                return copies[value.path]
            if isinstance(value, Manifest | Fitted):
                return replace(value, **{name: copied(one) for name, one in _as_object(value).items()})
            return getattr(value, "_make", tuple)(map(copied, value)) if isinstance(value, tuple) else value

        manifest = copied(self)
        if cells := manifest.cells:
            covered = {copies[path].path if path in copies else path: size for path, size in cells.segments.items()}
            return replace(manifest, cells=cells._replace(segments=covered))
        return manifest

    def in_newest_format(self) -> "Manifest":
        """Return this manifest as it is to be written."""
        is_treated = self.schema.features is not None and not self.schema.features.are_plain
        return replace(self, format=FORMAT, features=(_TREATMENT,) if is_treated else ())


def seal(commit: dict[str, Any] | Manifest) -> bytes:
    """Return the content of a commit file. A data class is written as an object, and a named tuple as a list."""
    body = json.dumps(commit, separators=(",", ":"), default=_as_object).encode() + b"}"
    return _HEAD % checksum(body) + body


def _as_object(value: Any) -> dict[str, Any]:
    return {one.name: getattr(value, one.name) for one in fields(value)}


VACUUMED = seal({"format": 1, "vacuumed": True})  # keeps the number of a commit whose files are gone


@lru_cache(maxsize=1)  # a change reads the newest commit as it begins and again as it ends
def unseal(content: bytes, name: str) -> Manifest | None:
    """Return the manifest in the commit file called `name`, or None if it has been vacuumed."""
    if content[:_HEAD_SIZE] != _HEAD % checksum(content[_HEAD_SIZE:]):
        raise StoreError(f"{name} is damaged: its checksum does not match. Restore the file from a backup.")
    commit = json.loads(content)["commit"]
    if commit["format"] > FORMAT:
        version = f"format version {commit['format']}, but this streamhash reads up to version {FORMAT}"
        raise StoreError(f"{name} has {version}. Upgrade streamhash.")
    if commit.get("vacuumed"):
        return None
    commit, needed = upgrade(commit)
    if unknown := [feature for feature in needed if feature != _TREATMENT]:
        raise StoreError(f"{name} needs {', '.join(map(repr, unknown))}, which this streamhash lacks. Upgrade it.")
    return _reader(Manifest)(commit)


@lru_cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Return the function that turns JSON back into a value of some type, by that type's annotations."""
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part not in (NoneType, ...)]
    if NoneType in get_args(kind):
        return lambda value: None if value is None else _reader(parts[0])(value)
    if origin is tuple:
        return lambda values: tuple(map(_reader(parts[0]), values))
    if origin is dict:
        return lambda entries: dict(zip(entries, map(_reader(parts[1]), entries.values()), strict=True))
    if not is_dataclass(kind) and not hasattr(kind, "_fields"):
        return lambda value: value
    readers = {name: _reader(part) for name, part in kind.__annotations__.items()}
    if hasattr(kind, "_fields"):
        return lambda values: kind(
            *map(call, readers.values(), values), *values[len(readers) :]
        )  # refuses unknown ones
    return lambda entries: kind(**{name: readers[name](value) for name, value in entries.items()})
