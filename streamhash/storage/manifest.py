"""What a commit says, and its form on disk."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from streamhash.errors import StoreError
from streamhash.storage.groups import Group, checksum

FORMAT_VERSION = 1
INDEX, DATASET = "HammingIndex", "Dataset"  # the kinds of store that are not an estimator's
_HEAD = b'{"crc32c": "%08x", "commit": '
_HEAD_SIZE = len(_HEAD % 0)


class Segment(NamedTuple):
    """A run of rows. A row's serial number is its place in the order of addition, and its default id."""

    group: Group
    first: int  # the serial number that the segment's rows count from
    id_range: list[Any] | None  # the least and the greatest of its given ids
    deleted: Group | None  # `positions` of its deleted rows

    @property
    def size(self) -> int:
        return next(iter(self.group.arrays.values())).shape[0]  # the first array has an entry for each row

    @property
    def live(self) -> int:
        return self.size - (self.deleted.arrays["positions"].shape[0] if self.deleted else 0)


@dataclass(frozen=True)
class Manifest:
    generation: str = ""  # a new one starts with each fit
    n_bits: int = 0  # 0 if the store has no index
    n_labels: int = 0
    id_kind: str | None = None  # "default", "int64" or "string", once there has been a row
    model: dict[str, Any] | None = None  # the estimator's class, parameters and names
    weights: Group | None = None  # its arrays
    segments: tuple[Segment, ...] = ()
    next_serial: int = 0
    keys: dict[str, list[Any]] = field(default_factory=dict)  # for each: the kind of change, and its size
    changes: int = 0  # how many commits of this generation added or deleted rows
    fence: int = 0  # vacuum may have removed the files of changes begun before this time
    number: int = 0
    time: int = 0
    uuid: str = ""

    @property
    def description(self) -> dict[str, Any]:
        return self.model or {"class": INDEX}

    @property
    def kind(self) -> str:
        """INDEX, DATASET, or the name of an estimator."""
        return self.description["class"]

    @property
    def size(self) -> int:
        return sum(segment.live for segment in self.segments)

    def appended(self, new: Sequence[Segment]) -> "Manifest":
        """With new segments, which get their serial numbers here."""
        segments, serial = list(self.segments), self.next_serial
        for segment in new:
            segments.append(segment._replace(first=serial))
            serial += segment.size
        return replace(self, segments=tuple(segments), next_serial=serial)

    def groups(self) -> list[Group]:
        groups = [
            self.weights,
            *(group for segment in self.segments for group in (segment.group, segment.deleted)),
        ]
        return [group for group in groups if group]

    def paths(self) -> set[str]:
        return {group.path for group in self.groups()}


def seal(fields: dict[str, Any]) -> bytes:
    """JSON that starts with the checksum of the rest, in every format version."""
    body = json.dumps({"format": FORMAT_VERSION, **fields}, separators=(",", ":")).encode() + b"}"
    return _HEAD % checksum(body) + body


VACUUMED = seal({"vacuumed": True})  # holds the number of a commit whose files are gone


def decode(content: bytes, name: str) -> Manifest | None:
    """The manifest in a commit file, or None if it has been vacuumed."""
    if content[:_HEAD_SIZE] != _HEAD % checksum(content[_HEAD_SIZE:]):
        raise StoreError(f"{name} is damaged: its checksum does not match. Restore the file from a backup.")
    fields = json.loads(content)["commit"]
    version = fields.pop("format")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{name} has format version {version}, but this streamhash reads up to version {FORMAT_VERSION}. "
            "Upgrade streamhash."
        )
    if fields.get("vacuumed"):
        return None
    fields["weights"] = fields["weights"] and Group.from_json(*fields["weights"])
    fields["segments"] = tuple(
        Segment(Group.from_json(*group), first, id_range, deleted and Group.from_json(*deleted))
        for group, first, id_range, deleted in fields["segments"]
    )
    return Manifest(**fields)
