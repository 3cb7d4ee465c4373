"""Open the files at a path or a URL, and find what a path, a URL or a glob names."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from streamhash.storage.files import Files, LocalFiles, MemoryFiles
from streamhash.storage.remote import RemoteFiles, escape, file_key, folder_key, is_url, split_url, unescape

Location = str | os.PathLike
Options = Mapping[str, Any] | None


def open_files(location: Location | None, options: Options = None) -> Files:
    """Return the files in the folder at a location, or new ones in memory for None."""
    if location is None:
        return MemoryFiles()
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"Expected a path or a URL, not {type(location).__name__}.")
    text = os.fspath(location)
    if not text:
        raise ValueError("The path is empty.")
    if text.startswith("file://"):
        return LocalFiles("/" + unescape(split_url(text)[1]))
    return RemoteFiles(text, options) if is_url(text) else LocalFiles(text)


class Entry(NamedTuple):
    """A file or a folder, at an absolute path or at a URL as `storage.remote` spells it."""

    location: str
    is_folder: bool

    @property
    def name(self) -> str:
        name = posixpath.basename(self.location)
        return unescape(name) if self.is_folder and is_url(self.location) else name


def folders_above(location: str) -> Iterator[str]:
    """Yield the folders that hold a file, from the nearest to the root or the bucket."""
    root = split_url(location)[0] if is_url(location) else "/"
    while len(location) > len(root) and location != (parent := posixpath.dirname(location)):
        location = parent
        yield location


def _counting_key(entry: Entry) -> list[int | str]:
    """Sort as people count, so that part-2 comes before part-10."""
    path = entry.location
    if is_url(path):
        path = folder_key(path) if entry.is_folder else file_key(path)
    return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"(\d+)", path))]


def _local_entry(path: str) -> Entry:
    location = LocalFiles(path).location
    return Entry(location, os.path.isdir(location))


class Listings:
    """Finds entries with one set of storage options, and lists no folder twice."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._children: dict[str, list[Entry]] = {}

    def is_listed(self, folder: str) -> bool:
        return folder in self._children

    def children(self, folder: str) -> list[Entry]:
        """Return the entries of a folder in counting order. There are none if it does not exist."""
        if folder in self._children:
            return self._children[folder]
        if is_url(folder):
            folders, sizes = RemoteFiles(split_url(folder)[0], self.options).listing(folder_key(folder))
            markers = {name for name in folders if sizes.get(name) == 0}  # Hadoop marks a folder with an empty object
            entries = [Entry(f"{folder}/{escape(name)}", True) for name in folders]
            entries += [Entry(f"{folder}/{name}", False) for name in sizes if name not in markers]
        else:
            names = LocalFiles(folder).names("") if os.path.isdir(folder) else []
            entries = [_local_entry(os.path.join(folder, name)) for name in names]
        return self._children.setdefault(folder, sorted(entries, key=_counting_key))

    def look_up(self, text: str, likely_file: bool) -> list[Entry]:
        """Return what a path or URL without wildcards names, which is one entry or none."""
        if not is_url(text) or text.startswith("file://"):
            entries = [_local_entry(path) for path in _local_meanings(text)]
            return _only_meaning(text, [[entry] for entry in entries if os.path.lexists(entry.location)])
        found, refusals = [], []
        for file, folder in _remote_meanings(text.rstrip("/"), likely_file):
            try:
                if entry := self._file_or_folder(file, folder, likely_file):
                    found.append([entry])
            except PermissionError as error:  # without the right to list, S3 says this of an absent key too
                refusals.append(error)
        if refusals and not found:
            raise refusals[0]
        return _only_meaning(text, found)

    def _file_or_folder(self, file: str, folder: str, likely_file: bool) -> Entry | None:
        """Find what one key is. A file with content is found without a listing, which may not be allowed."""
        if not folder_key(folder):
            return Entry(folder, True) if self.children(folder) else None
        if not likely_file and self.children(folder):
            return Entry(folder, True)
        try:
            size = RemoteFiles(split_url(file)[0], self.options).describe(file_key(file))["size"]
        except (FileNotFoundError, PermissionError) as error:
            if isinstance(error, PermissionError) and not self.children(folder):
                raise
            size = None
        if not size and self.children(folder):
            return Entry(folder, True)
        return None if size is None else Entry(file, False)

    def matches(self, pattern: str) -> list[Entry]:
        """Return the entries that a glob matches, in counting order. `**` stands for any number of folders."""
        if not is_url(pattern) or pattern.startswith("file://"):
            found = [glob.glob(os.path.expanduser(meaning), recursive=True) for meaning in _local_meanings(pattern)]
            return _only_meaning(pattern, [list(map(_local_entry, paths)) for paths in found])
        bucket, path = split_url(pattern)
        parts = path.split("/")
        fixed = next((index for index, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        start = "/".join([bucket, *parts[:fixed]])
        folders = [Entry(folder, True) for _, folder in _remote_meanings(start, likely_file=False)]
        return _only_meaning(pattern, [list(self._matches_under(folder, parts[fixed:])) for folder in folders])

    def _matches_under(self, entry: Entry, parts: list[str]) -> Iterator[Entry]:
        if not parts:
            yield entry
        if not parts or not entry.is_folder:
            return
        part, *rest = parts
        if part == "**":
            yield from self._matches_under(entry, rest)
        for child in self.children(entry.location):
            if child.name.startswith(".") and not part.startswith("."):
                continue
            if part == "**":
                yield from self._matches_under(child, parts if child.is_folder else rest)
            elif fnmatchcase(child.name, part) or child.name == unescape(part):
                yield from self._matches_under(child, rest)


def _only_meaning(text: str, meanings: list[list[Entry]]) -> list[Entry]:
    """Return the entries of the one reading of a URL that finds any, in counting order."""
    found = {tuple(sorted(entries, key=_counting_key)) for entries in meanings if entries}
    if len(found) > 1:
        raise ValueError(
            f"{text} could mean more than one place, as names exist both with its escapes and with them decoded. "
            "Write the character itself in place of its escape, or write a percent sign that is part of a name as %25."
        )
    return list(found.pop()) if found else []


def _local_meanings(text: str) -> list[str]:
    """Return the paths that a path or a file:// URL can mean: with its escapes decoded, and then as it is."""
    if not text.startswith("file://"):
        return [text]
    path = "/" + split_url(text)[1]
    return list(dict.fromkeys([unescape(path), path]))


def _remote_meanings(url: str, likely_file: bool) -> list[tuple[str, str]]:
    """Return the keys that a URL can mean, the usual one first. Each is spelled as a file and as a folder.

    A URL may have been escaped by a library, or pasted from a listing in which `%20` is part of a name.
    """
    bucket, path = split_url(url)
    if not path:
        return [(bucket, bucket)]
    parent, name = url.rsplit("/", 1)
    literal_parent = bucket + escape(parent.removeprefix(bucket))
    spellings = [(parent, name, escape(name)), (parent, unescape(name), name)]
    if not likely_file:
        spellings.reverse()
    spellings.append((literal_parent, name, escape(name)))
    meanings: dict[str, tuple[str, str]] = {}
    for above, file_name, folder_name in spellings:
        above, folder_name = above.replace("?", "%3F"), folder_name.replace("?", "%3F")
        file = f"{above}/{file_name}"
        meanings.setdefault(file_key(file), (file, f"{above}/{folder_name}"))
    return list(meanings.values())
