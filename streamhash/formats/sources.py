"""From a path, URL, folder, glob or list to the single files that it stands for."""

import glob
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from streamhash.storage import log
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.remote import RemoteFiles

FORMATS = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".h5ad"), "hdf5"),
    **{f".{name}": name for name in ("zarr", "npy", "npz", "mat", "parquet", "arff")},
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "csv"),
    ".pq": "parquet",
}
_ZARR_MARKS = {"zarr.json", ".zgroup", ".zarray"}
Paths = Location | Sequence[Location]


@dataclass(frozen=True)
class Source:
    """One file, or one Zarr hierarchy."""

    location: str
    format: str
    options: Options = None

    def __repr__(self) -> str:
        return self.location

    @property
    def stem(self) -> str:
        return PurePosixPath(self.location).stem

    @property
    def is_remote(self) -> bool:
        return "://" in self.location

    def remote(self) -> tuple[RemoteFiles, str]:
        folder, name = self.location.rsplit("/", 1)
        return RemoteFiles(folder, self.options), name

    def open(self) -> Any:
        """The file, or for a remote one a temporary copy."""
        if not self.is_remote:
            return open(self.location, "rb")
        files, name = self.remote()
        copy = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the arrays in it)
        with files.errors(name):
            copy.writelines(files.client.get(name).stream())
        copy.seek(0)
        return copy


def _format(name: str) -> str | None:
    plain = re.sub(r"(\.(csv|tsv|tab|txt|arff))\.(gz|bz2|xz|zst)$", r"\1", name.lower())
    return FORMATS.get(PurePosixPath(plain).suffix)


def _in_order(names: list[str]) -> list[str]:
    """Sorted as people count, so that part-2 comes before part-10."""
    return sorted(
        names,
        key=lambda name: [int(run) if index % 2 else run for index, run in enumerate(re.split(r"(\d+)", name))],
    )


def _walk(location: str, options: Options) -> list[Source]:
    """The sources at a location that has no wildcard. There are none if nothing is there."""
    files = open_files(location, options)
    location = files.location
    remote = isinstance(files, RemoteFiles)
    names = files.names("") if remote or os.path.isdir(location) else []
    if _ZARR_MARKS.intersection(names):
        return [Source(location, "store" if "segments" in names and log.is_store(files) else "zarr", options)]
    if names:
        # In a folder, .txt files are notes.
        inside = [name for name in names if not name.startswith((".", "_")) and not name.lower().endswith(".txt")]
        return [found for name in _in_order(inside) for found in _walk_inside(f"{location}/{name}", options)]
    source = Source(location, _format(location) or "", options)
    if remote and location.count("/") > 2:
        folder, name = source.remote()
        return [source] if folder.exists(name) else []
    return [source] if os.path.isfile(location) else []


def _walk_inside(location: str, options: Options) -> list[Source]:
    return [source for source in _walk(location, options) if source.format]


def _matches(pattern: str, options: Options) -> list[str]:
    if "://" not in pattern or pattern.startswith("file://"):
        return glob.glob(os.path.expanduser(pattern.removeprefix("file://")), recursive=True)
    scheme, _, bucket, *parts = pattern.split("/")
    found = [f"{scheme}//{bucket}"]
    for part in parts:
        if glob.has_magic(part):
            found = [
                f"{url}/{name}"
                for url in found
                for name in open_files(url, options).names("")
                if fnmatchcase(name, part)
            ]
        else:
            found = [f"{url}/{part}" for url in found]
    return found


def find_sources(paths: Paths, options: Options = None) -> list[Source]:
    """The sources in the order given, each once. Those in a folder or a glob are sorted by name."""
    sources: dict[str, Source] = {}
    for path in paths if isinstance(paths, list | tuple) else [paths]:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"Expected a path, a URL or a list of them, not {type(path).__name__}.")
        text = os.fspath(path)
        if glob.has_magic(text) and not os.path.exists(text):
            found = [source for match in _in_order(_matches(text, options)) for source in _walk_inside(match, options)]
        else:
            found = _walk(text, options)
        if not found:
            raise FileNotFoundError(f"There is no data file at {text}.")
        if not found[0].format:
            raise ValueError(
                f"Cannot tell the format of {text} from its name. The known endings are {', '.join(FORMATS)}."
            )
        for source in found:  # a link and its target are one file
            sources.setdefault(source.location if source.is_remote else os.path.realpath(source.location), source)
    if not sources:
        raise ValueError("The list of files is empty.")
    return list(sources.values())
