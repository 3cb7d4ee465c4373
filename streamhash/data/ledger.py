"""Record which files a store has taken in, in the keys of its changes, so that none goes in twice.

A file is its content. Its bytes are known by their checksums, whatever its name, its place and its compression. Its
rows are known by their fingerprints too, which catches the same table in another format.
"""

import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import google_crc32c
import numpy as np

from streamhash.arrays.blocks import fingerprints
from streamhash.formats import Unit
from streamhash.formats.sources import Paths, Source
from streamhash.kernels.digests import mixed_words
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.executors import current_executor
from streamhash.runtime.passes import Rows
from streamhash.settings import option
from streamhash.storage.digests import entries_of
from streamhash.storage.remote import is_url
from streamhash.tables.examples import Batch, Examples

if TYPE_CHECKING:
    from obstore import ObjectMeta

T = TypeVar("T")

NEW, TAKEN, MOVED, CHANGED = "new", "taken", "moved", "changed"

_FILE, _ROWS, _VOTES = "file ", "rows ", "votes "  # what the kinds of keys start with
_READ_SIZE = 1 << 20
_TEXT_FORMATS = ("csv", "jsonl", "arff")
_RECENT_FILES = 32  # a new text file is checked for starting with all of one of so many files before it
_MIN_LINES = 5  # fewer may start two files by chance


class FileVersion(NamedTuple):
    """One version of a file or a Zarr folder."""

    # The size and two checksums, joined by hyphens. Stores of format 1 and 2 have only the first checksum, which they
    # took before decompressing, or of the ETags of a remote file.
    content: str
    # Marks of the last change of its bytes and, after a hyphen, of its state. While they stay the same, the file is not
    # read again.
    touched: str
    location: str  # the path or URL

    @property
    def key(self) -> str:
        return _FILE + " ".join(self)

    @property
    def votes_key(self) -> str:
        """The further key by which a store notes that the file held votes."""
        return f"{_VOTES}{self.content} {self.location}"

    @property
    def writing(self) -> tuple[str, str]:
        """What tells one writing of these bytes from another, and stays the same if the file is moved."""
        return self.content, self.touched.partition("-")[0]

    @property
    def size(self) -> int:
        return int(self.content.partition("-")[0])


def files_in(keys: Iterable[str]) -> list[FileVersion]:
    """Return the files that some keys record. Users' own keys are left out."""
    return [FileVersion(*key.split(" ", 3)[1:]) for key in keys if key.startswith(_FILE) and key.count(" ") >= 3]


def row_prints(batch: Batch) -> np.ndarray:
    """Return a fingerprint of the features, the labels, the weight and the id of each row."""
    prints = fingerprints(batch.features)
    for block in (batch.labels, None if batch.weights is None else batch.weights[:, None]):
        prints = mixed_words(prints) if block is None else mixed_words(prints) + fingerprints(block)
    return mixed_words(prints if batch.ids is None else prints + entries_of(batch.ids, 0, "0" * 64)[:, 0])


def fingerprint_of(batch: Batch) -> np.ndarray:
    """Return the number of rows, and the sum of their fingerprints. Those of several batches add up."""
    return np.array([batch.n_rows, row_prints(batch).sum()], np.uint64)


def rows_key(fingerprint: np.ndarray) -> str:
    """Return the key by which a store notes the rows of a file, in whatever order they are."""
    return f"{_ROWS}{fingerprint[0]}-{fingerprint[1]:016x}"


def rows_key_of(examples: Examples) -> str:
    """Read all rows of a file for their key."""
    columns = {role: Column(reader) for role, reader in examples.readers().items()}
    with Rows(columns) as rows, progress.hidden():
        roles = list(columns)
        return rows_key(rows.reduce(lambda *own: fingerprint_of(Batch(**dict(zip(roles, own, strict=True)))), roles))


class _Contents(NamedTuple):
    """What reading a file has shown: its content, the contents of some of its beginnings, and its older forms."""

    whole: str
    beginnings: list[str]
    older: list[str]


def _checksums(buffers: Iterable[bytes], sizes: Sequence[int] = ()) -> list[str]:
    """Return the contents of the first bytes, for those of the rising sizes that make a few lines, and then of all."""
    size, n_lines, first, second, contents, sizes = 0, 0, 0, 0, [], list(sizes)
    for data in buffers:
        while data:
            piece, data = (data[: sizes[0] - size], data[sizes[0] - size :]) if sizes else (data, b"")
            size, first, second = size + len(piece), google_crc32c.extend(first, piece), zlib.crc32(piece, second)
            n_lines += piece.count(b"\n") if n_lines < _MIN_LINES and sizes else 0
            if sizes and size == sizes[0] and sizes.pop(0) and n_lines >= _MIN_LINES:
                contents.append(f"{size}-{first:08x}-{second:08x}")
    return [*contents, f"{size}-{first:08x}-{second:08x}"]


def _local_files(source: Source) -> list[Path]:
    root = Path(source.location).resolve()
    return sorted(path for path in root.rglob("*") if path.is_file()) if root.is_dir() else [root]


def _objects_of(source: Source) -> list["ObjectMeta"]:
    """Describe a remote file, or the files of a Zarr folder in the order that they have on disk."""
    files, key = source.remote()
    if source.is_folder:
        return sorted(files.objects_under(key), key=lambda item: item["path"].split("/"))
    return [files.describe(key)]


def _stored_bytes(source: Source) -> Iterator[bytes]:
    if source.is_remote:
        files, _ = source.remote()
        yield from (bytes(data) for item in _objects_of(source) if item["size"] for data in files.stream(item["path"]))
        return
    for path in _local_files(source):
        with open(path, "rb") as file:
            yield from iter(partial(file.read, _READ_SIZE), b"")


def _text_bytes(source: Source) -> Iterator[bytes]:
    from streamhash.formats.text import decompressed  # Arrow is slow to import

    try:
        with decompressed(source) as file:
            yield from iter(partial(file.read, _READ_SIZE), b"")
    except ValueError:  # the parser will tell of the damage, once the files before this one are in
        yield b"damaged"


def _read_contents(has_older_forms: bool, job: tuple[Source, list[int]]) -> _Contents:
    source, sizes = job
    buffers = _text_bytes(source) if source.is_compressed else _stored_bytes(source)
    *beginnings, whole = _checksums(buffers, sizes if source.format in _TEXT_FORMATS else ())
    forms = [whole] if has_older_forms else []
    if forms and source.is_compressed:
        forms += _checksums(_stored_bytes(source))
    older = [content.rpartition("-")[0] for content in forms]
    if older and source.is_remote:
        objects = _objects_of(source)
        etags = b"".join(sorted(str(item["e_tag"]).encode() for item in objects))
        older.append(f"{sum(item['size'] for item in objects)}-{google_crc32c.value(etags):08x}")
    return _Contents(whole, [content for content in beginnings if content != whole], older)


def _look_at(source: Source) -> FileVersion:
    """Return the version of a file as far as it shows without reading: with its size on disk for a content."""
    if source.is_remote:
        objects = _objects_of(source)
        size = sum(item["size"] for item in objects)
        marks = [(item["e_tag"], item["last_modified"].timestamp()) for item in objects]
        return FileVersion(str(size), _checksums([repr(marks).encode()])[0], source.location)
    states = [path.stat() for path in _local_files(source)]
    touched = f"{max(state.st_mtime_ns for state in states)}-{max(state.st_ctime_ns for state in states)}"
    return FileVersion(str(sum(state.st_size for state in states)), touched, str(Path(source.location).resolve()))


@dataclass
class FilePlan(Generic[T]):
    """Units of files, sorted by what a store has taken in before."""

    new: list[tuple[T, list[FileVersion]]] = field(default_factory=list)  # the units to take in, each with its files
    # The files that are known from another place. Noting the new place makes a later change show.
    moved: list[FileVersion] = field(default_factory=list)
    # The new files that count even if their rows have come before, since they are to replace later ones.
    insisted: set[FileVersion] = field(default_factory=set)
    # What is wrong with the files that are neither new nor as they were.
    refusals: list[str] = field(default_factory=list)
    n_skipped: int = 0  # how many files are in already, the moved ones included

    @property
    def new_files(self) -> list[FileVersion]:
        return [version for _, versions in self.new for version in versions]

    def require_unchanged(self, advice: str) -> None:
        """Raise if a file has changed, or has another one's lines and more."""
        if self.refusals:
            raise ValueError(" ".join([*self.refusals, advice]))


class Ledger:
    """The files that a store has taken in, from its keys. Messages call the store by its `location`."""

    def __init__(self, keys: Collection[str], location: str = "the store") -> None:
        versions, self._location = files_in(keys), location
        self._versions, self._latest = set(versions), {version.location: version for version in versions}
        self._places = {version.content: version.location for version in versions}
        self._recent_sizes = [version.size for version in versions[-_RECENT_FILES:]]
        self._folders = set(map(os.path.dirname, self._latest))
        self._writings = {version.writing for version in versions}
        self._read: dict[FileVersion, _Contents] = {}
        self._votes = [key.split(" ", 2)[1:] for key in keys if key.startswith(_VOTES) and key.count(" ") >= 2]

    def versions_of(self, units: Sequence[Unit]) -> list[list[FileVersion]]:
        """Return the versions of the files that are there now. Those that may have changed are read.

        That happens on a cluster if there is one and all are remote. Frames and stores have no versions.
        """
        sources = [source for unit in units for source in unit if source.is_file]
        versions = dict(zip(sources, map(_look_at, sources), strict=True))
        unread, sizes = [], list(self._recent_sizes)
        for source, seen in versions.items():
            if (known := self._latest.get(seen.location)) and known.touched == seen.touched:
                versions[source] = known
            else:
                unread.append((source, sorted(set(sizes[-_RECENT_FILES:]) - {0})))
                sizes.append(seen.size)
        if unread:
            read = partial(_read_contents, any(content.count("-") == 1 for content in self._places))
            with current_executor(not all(source.is_remote for source, _ in unread)) as executor, progress.hidden():
                found = executor.map("checksums", read, unread, 4 * _READ_SIZE) if len(unread) > 1 else [read(*unread)]
            for (source, _), contents in zip(unread, found, strict=True):
                versions[source] = versions[source]._replace(content=contents.whole)
                self._read[versions[source]] = contents
        return [[versions[source] for source in unit if source.is_file] for unit in units]

    def status_of(self, unit: Sequence[FileVersion]) -> str:
        """Return the status of a file, or of several that hold the same rows, such as X.npy and y.npy."""
        statuses = {self._status(version) for version in unit}
        if statuses <= {NEW, MOVED}:
            return NEW if NEW in statuses else MOVED
        return CHANGED if statuses & {NEW, CHANGED} else TAKEN

    def _status(self, version: FileVersion) -> str:
        known = self._latest.get(version.location)
        if version in self._versions or (known and known.content in self._forms(version)):
            return TAKEN
        return CHANGED if known else MOVED if self._places.keys() & self._forms(version) else NEW

    def _forms(self, version: FileVersion) -> list[str]:
        return [version.content, *(self._read[version].older if version in self._read else ())]

    def _is_named(self, version: FileVersion, named: Collection[str]) -> bool:
        """A folder that has never been seen names its files too, unless they have merely been moved there."""
        folder = os.path.dirname(version.location)
        is_delivered = folder in named and folder not in self._folders
        return version.location in named or (is_delivered and version.writing not in self._writings)

    def plan(
        self, units: Sequence[T], versions: list[list[FileVersion]], replacing: bool = False, named: Collection = ()
    ) -> FilePlan[T]:
        """Sort units, each with the versions of its files, for `ingest` and `add_files` alike.

        With `replacing`, a file that has changed counts as new, and so does a copy at one of the `named` locations.
        """
        plan, planned = FilePlan[T](), set[tuple[str, ...]]()
        places = {version.content: version.location for own in versions for version in own} | self._places
        for unit, own in zip(units, versions, strict=True):
            status, contents = self.status_of(own), tuple(version.content for version in own)
            beginnings = [one for version in own if version in self._read for one in self._read[version].beginnings]
            if status == CHANGED and len(own) == 1 and self._places.keys() & self._forms(own[0]) and not replacing:
                status = MOVED  # files have traded names, as logs do
            is_named = replacing and status != TAKEN and any(self._is_named(one, named) for one in own)
            if is_named or (replacing and status == CHANGED):
                plan.new.append((unit, own))
                plan.insisted.update(own)
            elif status == CHANGED:
                files = f"{', '.join(version.location for version in own)} {'has' if len(own) == 1 else 'have'}"
                plan.refusals.append(f"{files} changed since {self._location} took it in, and was not added again.")
            elif status != NEW or contents in planned:
                plan.n_skipped += len(own)
                plan.moved += own if status == MOVED else []
            elif not replacing and (repeated := [places[one] for one in beginnings if one in places]):
                plan.refusals.append(f"{own[0].location} starts with all lines of {repeated[-1]}, and was left out.")
            else:
                plan.new.append((unit, own))
                planned.add(contents)
        return plan

    def plan_votes(self, units: Sequence[Unit], has_raters: bool, replacing: bool = False) -> FilePlan[Unit]:
        """Sort files of votes. One that has changed is new if it names its raters, and else refused at once.

        The join sees which votes are repeated, except for those of files that a store of format 1 or 2 has counted.
        """
        if stores := [unit[0] for unit in units if not unit[0].is_file]:
            raise ValueError(f"{stores[0]} is a store, but a rerun can keep track only of files of votes.")
        versions, unseen = self.versions_of(units), self._places.keys() - {content for content, _ in self._votes}
        for version in filter(self._read.__contains__, chain.from_iterable(versions)):
            self._read[version].beginnings[:] = filter(unseen.__contains__, self._read[version].beginnings)
        plan = self.plan(units, versions, replacing or has_raters)
        plan.require_unchanged(
            f"Put later votes in a file of their own, or start afresh with all files and {option('raters')}, which "
            "counts only the newest vote of each rater."
        )
        for unit, own in [] if replacing else list(plan.new):
            if all(self._places.get(one.content, one.location) != one.location for one in own):  # names were traded
                plan.new.remove((unit, own))
                plan.moved, plan.n_skipped = plan.moved + own, plan.n_skipped + len(own)
        return plan

    def require_newest(self, files: Sequence[FileVersion]) -> None:
        """Refuse a file of votes that has changed, if its old votes would overrule those of a file that came later."""
        noted = list(dict.fromkeys(place for _, place in reversed(self._votes)))  # the newest first
        changed = [one.location for one in reversed(files) if one.location in noted]
        for place, later in zip(changed, noted, strict=False):
            if place != later:
                raise ValueError(
                    f"{place} has changed, and its old votes would overrule the later ones in {later}. Put the new "
                    f"votes in a file of their own, or pass {option('replace', True)} to count all its votes as new."
                )

    def require_all_votes(self, units: Sequence[Unit]) -> None:
        """Refuse to count votes afresh without one of the files that they have come from."""
        given = {part for own in self.versions_of(units) for one in own for part in (one.content, one.location)}
        for location, content in {location: content for content, location in self._votes}.items():
            if given.isdisjoint([location, content]):
                raise ValueError(
                    f"{self._location} keeps no counts, so replacing its rows would lose their votes in {location}. "
                    "Pass that file too, or ingest the votes into a data set and sync the model with that."
                )


def named_files(paths: Paths) -> set[str]:
    """Return the locations that the user has spelled out, as against those that a folder or a glob stands for."""
    given = [os.fspath(one) for one in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    return {one if is_url(one) else str(Path(one).expanduser().resolve()) for one in given}
