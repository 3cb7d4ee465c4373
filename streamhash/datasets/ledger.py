"""Which files a store has taken in, kept in the keys of its changes, so that a rerun takes none twice."""

import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import google_crc32c

from streamhash.formats.sources import Source
from streamhash.storage.remote import RemoteFiles

NEW, TAKEN, MOVED, CHANGED = "new", "taken", "moved", "changed"
_PREFIX = "file "


class Origin(NamedTuple):
    content: str  # the size and a checksum
    touched: str  # tells the time of the last change; while that stays, the content is not read again
    location: str

    @property
    def key(self) -> str:
        return _PREFIX + " ".join(self)

    @property
    def likeness(self) -> tuple[str, str]:
        """What a file keeps when it is moved."""
        return self.content, PurePosixPath(self.location).name


def origins_in(keys: Iterable[str]) -> list[Origin]:
    return [Origin(*key.split(" ", 3)[1:]) for key in keys if key.startswith(_PREFIX) and key.count(" ") >= 3]


def _checksum(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with open(path, "rb") as file:
            while data := file.read(1 << 20):
                total = google_crc32c.extend(total, data)
    return total


def _remote_origin(source: Source) -> Origin:
    files, name = (RemoteFiles(source.location, source.options), "") if source.format == "zarr" else source.remote()
    with files.errors(name):
        items = [files.client.head(name)] if name else files.client.list().collect()
    tags = google_crc32c.value("".join(sorted(str(item["e_tag"]) for item in items)).encode())
    content = f"{sum(item['size'] for item in items)}-{tags:08x}"
    return Origin(content, f"{max(item['last_modified'] for item in items).timestamp():.0f}", source.location)


class Ledger:
    def __init__(self, keys: Iterable[str]) -> None:
        self._by_location: dict[str, Origin] = {}
        self._copies: dict[tuple[str, str], set[str]] = {}
        self._versions: set[Origin] = set()
        for origin in origins_in(keys):
            self._versions.add(origin)
            self._by_location[origin.location] = origin
            self._copies.setdefault(origin.likeness, set()).add(origin.location)

    def origin_of(self, source: Source) -> Origin:
        if source.is_remote:
            return _remote_origin(source)
        root = Path(source.location).resolve()
        paths = sorted(path for path in root.rglob("*") if path.is_file()) if root.is_dir() else [root]
        states = [os.stat(path) for path in paths]
        size = sum(state.st_size for state in states)
        touched = f"{size}-{max(state.st_ctime_ns for state in states)}"
        known = self._by_location.get(str(root))
        return (
            known
            if known and known.touched == touched
            else Origin(f"{size}-{_checksum(paths):08x}", touched, str(root))
        )

    def statuses(self, units: Sequence[Sequence[Origin]]) -> list[str]:
        """One for each unit: a file, or several that hold the same rows, such as X.npy and y.npy."""
        present = {origin.location for unit in units for origin in unit}

        def of_unit(found: set[str]) -> str:
            if found <= {NEW, MOVED}:
                return NEW if NEW in found else MOVED
            return CHANGED if found & {NEW, CHANGED} else TAKEN

        return [of_unit({self._status(origin, present) for origin in unit}) for unit in units]

    def _status(self, origin: Origin, present: Collection[str]) -> str:
        """A file with the name and the content of one that was taken has moved, unless both are `present`."""
        if origin in self._versions:  # perhaps an older one, of which an ingested data set still has a copy
            return TAKEN
        if known := self._by_location.get(origin.location):
            return TAKEN if known.content == origin.content else CHANGED
        return MOVED if any(twin not in present for twin in self._copies.get(origin.likeness, ())) else NEW


def changed_error(locations: list[str], store: str, advice: str) -> ValueError:
    verb = "has" if len(locations) == 1 else "have"
    return ValueError(
        f"{', '.join(locations)} {verb} changed since {store} took it in, and was not added again. {advice}"
    )
