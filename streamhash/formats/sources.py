"""Find the single files that a path, URL, folder, glob or list stands for, and open them."""

import errno
import glob
import io
import json
import logging
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

from streamhash.arrays.blocks import ArrayLike
from streamhash.arrays.inputs import is_frame
from streamhash.runtime.scratch import ScratchError, open_scratch
from streamhash.schema import folded
from streamhash.storage import log
from streamhash.storage.paths import Entry, Listings, Location, Options, folders_above, open_files
from streamhash.storage.remote import RemoteFiles, file_key, folder_key, is_url, split_url

logger = logging.getLogger(__name__)

FORMATS = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".h5ad"), "hdf5"),
    **{f".{name}": name for name in ("zarr", "npy", "npz", "mat", "parquet", "arff")},
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".pq": "parquet",
}
_TITLES = {"zarr": "Zarr", "hdf5": "HDF5", "npy": ".npy", "npz": ".npz", "mat": "MATLAB", "parquet": "Parquet"}
_COMPRESSED_TEXT = re.compile(r"(\.(csv|tsv|tab|txt|arff|jsonl|ndjson|json))\.(gz|bz2|xz|zst)$")
_ZARR_MARKS = {"zarr.json", ".zgroup", ".zarray"}
# Files that often lie beside data and hold no rows, or none yet. Any other file that is not read is refused.
_NO_DATA = re.compile(
    r"^(readme|licen[cs]e|notes?|changelog|citation|manifest|thumbs|makefile|requirements|\w+sums)(\.\w+)?$"
    r"|(^|[-_.])(meta(data)?|schema|config|settings|params|infos?|datapackage)\.(json|txt)$|_\$folder\$$|~$"
    r"|\.(md|rst|pdf|html?|ya?ml|toml|ini|log|crc|md5|sha\d*|png|jpe?g|svg|py|ipynb|sh|r|sql|xml|names|dvc"
    r"|docx?|lock|bak|tmp|part|crdownload)$",
    re.IGNORECASE,
)
_MAX_NAMES_SHOWN = 3
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
Paths = Location | Sequence[Location]


@dataclass(frozen=True)
class Source:
    """One file, one Zarr hierarchy, or a frame."""

    location: str  # an absolute path, or a URL as `storage.remote` spells it
    # A value of `FORMATS`, "store" for a store of ours, "frame", or "Mulan XML" for the labels of an ARFF file.
    format: str
    options: Options = field(default=None, hash=False)  # the `storage_options` that open it
    # The frame itself. Its `location` is only what messages call it.
    frame: ArrayLike = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self.location

    @property
    def stem(self) -> str:
        return PurePosixPath(self.location).stem

    @property
    def is_remote(self) -> bool:
        return is_url(self.location)

    @property
    def is_compressed(self) -> bool:
        return bool(_COMPRESSED_TEXT.search(self.location.lower()))

    @property
    def is_folder(self) -> bool:
        return self.format in ("zarr", "store")

    @property
    def is_file(self) -> bool:
        """Whether a ledger can note it. An ingested data set stands for its own files, and a frame for none."""
        return self.format not in ("store", "frame")

    def remote(self) -> tuple[RemoteFiles, str]:
        """Return the source's bucket and its key there. All sources in a bucket share one client."""
        key = folder_key(self.location) if self.is_folder else file_key(self.location)
        return RemoteFiles(split_url(self.location)[0], self.options), key

    def open(self) -> IO[bytes]:
        """Open the file, or for a remote one a copy in a scratch file."""
        return download(*self.remote()) if self.is_remote else open(self.location, "rb")


def find_sources(
    paths: Paths | ArrayLike, options: Options = None, title: str = "the frame", besides: Sequence[Source] = ()
) -> list[Source]:
    """Return the sources in the order given, each once. Those in a folder or a glob are in counting order.

    A frame is the one source, which messages call by its `title`. A file that may hold rows and is not read is
    refused, unless it is among the sources that are read `besides`.
    """
    if is_frame(paths):
        return [Source(title, "frame", frame=paths)]
    search = _SourceFinder(options)
    sources: dict[str | tuple[str, str], Source] = {}
    for path in paths if isinstance(paths, list | tuple) else [paths]:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"Expected a path, a URL or a list of them, not {type(path).__name__}.")
        for source in search.sources_at(os.fspath(path)):
            sources.setdefault(_identity(source), source)
    if not sources:
        raise ValueError("The list of files is empty.")
    taken = {source.location for source in (*sources.values(), *besides)}
    if missed := [file for file in search.passed_over if taken.isdisjoint([file, *folders_above(file)])]:
        raise ValueError(_passed_over_message(missed))
    return list(sources.values())


def _identity(source: Source) -> str | tuple[str, str]:
    """Return what is the same for a link and its target, and for two spellings of a URL."""
    if not source.is_remote:
        return os.path.realpath(source.location)
    bucket, key = source.remote()
    return bucket.location, key


def _is_our_own(source: Source) -> bool:
    """Say whether a source is a store, or a Zarr result as `write` leaves it."""
    if source.format != "zarr":
        return source.format == "store"
    files = open_files(source.location, source.options)
    names = files.names("")
    path = next((f"{name}/zarr.json" for name in ("result", "neighbors") if name in names), "zarr.json")
    try:
        array = json.loads(files.read(path).tobytes())
        dimensions = array["dimension_names"]
        return dimensions == ["row", "rank"] or (dimensions == ["row", "column"] and "names" in array["attributes"])
    except (FileNotFoundError, KeyError, TypeError, ValueError):  # any damage is told when it is opened
        return False


def _is_note(name: str) -> bool:
    return bool(_NO_DATA.search(name)) and not re.search(r"\.(jsonl|ndjson)$", name, re.IGNORECASE)


def _format_of(name: str) -> str | None:
    return FORMATS.get(PurePosixPath(_COMPRESSED_TEXT.sub(r"\1", name.lower())).suffix)


def _passed_over_message(files: list[str]) -> str:
    more = f" and {len(files) - _MAX_NAMES_SHOWN} more" if len(files) > _MAX_NAMES_SHOWN else ""
    shown = ", ".join(files[:_MAX_NAMES_SHOWN]) + more
    return (
        f"{shown} would be left out. If rows are there, give all files endings such as .parquet or .csv, and no "
        "underscore at the start. JSON Lines beside other formats, .txt and .json are read only if you list them. To "
        "choose the files yourself, pass a glob such as *.csv, or a list."
    )


class _SourceFinder:
    """The state of one call of `find_sources`. `passed_over` gathers what was left out though it may hold rows."""

    def __init__(self, options: Options) -> None:
        self._options, self._listings = options, Listings(options)
        self.passed_over: dict[str, None] = {}

    def sources_at(self, text: str) -> list[Source]:
        """Return the sources at one path, URL or glob. A name that exists is never taken for a glob."""
        if not text:
            raise ValueError("The path is empty.")
        entries = self._named(text)
        if entries and not entries[0].is_folder:
            return [self._named_file(entries[0], text)]
        if not entries and glob.has_magic(text):
            entries = self._listings.matches(text)
        missed_before = len(self.passed_over)
        sources = [source for entry in entries for source in self._walk(entry)]
        if len(sources) > 1:  # what we have made of some files often lies among them
            sources = [source for source in sources if not _is_our_own(source)] or sources
        if any(source.format != "jsonl" for source in sources):  # beside other data, these may be logs or originals
            lines = (source.location for source in sources if source.format == "jsonl")
            self.passed_over |= {file: None for file in lines if not _is_note(posixpath.basename(file))}
            sources = [source for source in sources if source.format != "jsonl"]
        if not sources:
            open_files(text, self._options)  # this refuses a URL with credentials, which the message would show
            missed = list(self.passed_over)[missed_before:]
            advice = f" {_passed_over_message(missed)}" if missed else ""
            raise FileNotFoundError(f"There is no data file at {text}.{advice}")
        _require_unmanaged((source.location for source in sources if source.format == "parquet"), self._listings)
        return sources

    def _named(self, text: str) -> list[Entry]:
        """List the file or folder of exactly this name, if there is one."""
        try:
            return self._listings.look_up(text, likely_file=_format_of(text) not in (None, "zarr"))[:1]
        except PermissionError:
            if glob.has_magic(text):  # S3 says this of an absent key where the right to list is limited
                return []
            raise

    def _named_file(self, file: Entry, text: str) -> Source:
        if not is_url(file.location) and not os.path.isfile(file.location):
            raise FileNotFoundError(f"There is no data file at {text}.")
        if not (format := _format_of(file.name)):
            raise ValueError(f"Cannot tell the format of {text} from its name. The endings are {', '.join(FORMATS)}.")
        return Source(file.location, format, self._options)

    def _walk(self, entry: Entry) -> Iterator[Source]:
        """Yield the sources in an entry that a folder or a glob has led to."""
        if entry.is_folder:
            yield from self._walk_folder(entry.location)
        elif not (format := _format_of(entry.name)):
            self._pass_over(entry)
        elif is_url(entry.location) or os.path.isfile(entry.location):
            yield Source(entry.location, format, self._options)
        else:
            raise FileNotFoundError(f"{entry.location} is a broken link or no ordinary file. Mend it or remove it.")

    def _walk_folder(self, folder: str) -> Iterator[Source]:
        children = self._listings.children(folder)
        names = {child.name for child in children}
        if names & _ZARR_MARKS:
            is_store = "segments" in names and log.is_store(open_files(folder, self._options))
            yield Source(folder, "store" if is_store else "zarr", self._options)
            return
        for child in children:
            if child.name.startswith("."):
                continue
            if child.name.startswith("_"):  # Spark's bookkeeping, unless it is named like data or like a partition
                if _format_of(child.name) not in (None, "jsonl") or "=" in child.name:
                    self._pass_over(child)
            elif child.name.lower().endswith((".txt", ".json")):  # in a folder, these are mostly notes or settings
                self._pass_over(child)
            else:
                yield from self._walk(child)

    def _pass_over(self, entry: Entry) -> None:
        is_bookkeeping = entry.name.startswith("_") and not entry.is_folder and not _format_of(entry.name)
        if not is_bookkeeping and not _is_note(entry.name):
            self.passed_over[entry.location] = None


# For the folder that holds a table's log: what the table is, and how to list its current files.
_TABLES = {
    "_delta_log": ("a Delta Lake table", "deltalake.DeltaTable(path).file_uris()"),
    "metadata": ("an Iceberg table", "[task.file.file_path for task in table.scan().plan_files()] with PyIceberg"),
    ".hoodie": ("a Hudi table", "spark.read.format('hudi').load(path).inputFiles()"),
}


def _require_unmanaged(files: Iterable[str], listings: Listings) -> None:
    """Refuse Parquet files that a folder or a glob has led to, if they lie in a table at any depth.

    The folder of a Delta Lake, Iceberg or Hudi table keeps the files of earlier versions, and only its log says which
    files count.
    """
    folders: dict[str, None] = {}
    for file in files:
        folders |= dict.fromkeys(folders_above(file if is_url(file) else os.path.normpath(file)))
        if not is_url(file):  # a link may lead into a table
            folders |= dict.fromkeys(folders_above(os.path.join(os.path.realpath(os.path.dirname(file)), "file")))
    for folder in folders:
        for log_name, (table, how_to_list) in _TABLES.items():
            if _has_log(folder, log_name, listings):
                raise ValueError(
                    f"{folder} is {table} with a log in {log_name}, so its files may hold rows that were deleted or "
                    f"replaced. Pass a list of its current files, such as {how_to_list}. If it has deletion vectors "
                    "or is merged on read, export it to plain Parquet first."
                )


def _has_log(folder: str, log_name: str, listings: Listings) -> bool:
    if listings.is_listed(folder) and all(child.name != log_name for child in listings.children(folder)):
        return False
    log = posixpath.join(folder, log_name)
    try:
        names = [child.name for child in listings.children(log)]
    except PermissionError:  # the right to list may be limited to the folder that was asked for
        logger.debug("Not allowed to look for a table's log at %s", log)
        return False
    if log_name == "metadata":  # any folder may have one of this name
        return any(name.endswith((".metadata.json", ".metadata.json.gz")) for name in names)
    return bool(names) or os.path.isdir(log)


def partition_columns(location: str, wanted: Collection[str], columns: Sequence[str]) -> dict[str, str]:
    """Return the value of each partition above a file, if its folded name is `wanted` and is none of the `columns`.

    A missing value is empty. Of two folders with one name, the nearer counts.
    """
    own, found = set(map(folded, columns)), {}
    for folder in (file_key(location) if is_url(location) else location).split("/")[:-1]:
        name, equals, value = map(unquote, folder.partition("="))
        if equals and folded(name) in wanted and folded(name) not in own:
            found[name] = "" if value == _NULL_PARTITION else value.strip()
    return found


class PositionedFile(io.RawIOBase):
    """A read-only file of known size that keeps its position itself. A subclass says how to read there."""

    def __init__(self, size: int) -> None:
        self.size, self.position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}[whence]
        if position < 0:
            raise OSError("Cannot seek before the start of the file.")
        self.position = position
        return position


class _ScratchCopy(PositionedFile):
    """A scratch file, opened for reading. The system's own position is shared with forked children, who move it."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        super().__init__(scratch.tell())

    def fileno(self) -> int:
        return self._scratch.fileno()

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self.fileno(), [buffer], self.position)
        self.position += count
        return count

    def close(self) -> None:
        self._scratch.close()
        super().close()


def download(files: RemoteFiles, path: str) -> IO[bytes]:
    """Return an open copy of a remote file. Its disk space is freed when it is closed and no longer mapped."""
    logger.info("Copying %s to a scratch file", files.name_of(path))
    scratch = open_scratch()
    try:
        scratch.writelines(files.stream(path))
        scratch.flush()
    except BaseException:
        scratch.close()
        raise
    return io.BufferedReader(_ScratchCopy(scratch))


# Libraries raise OSError for bad content too: with no number, or after a seek to an absurd place.
_CONTENT_ERRNOS = (None, errno.EINVAL, errno.EOVERFLOW)


@contextmanager
def parsing(source: Source) -> Iterator[None]:
    """Blame the file for any error inside, but for those of the system or the network."""
    try:
        yield
    except (ScratchError, Warning):  # the user may have made warnings errors
        raise
    except Exception as error:
        if isinstance(error, ValueError) and source.location in str(error):
            raise
        if isinstance(error, OSError) and (error.errno not in _CONTENT_ERRNOS or "://" in str(error)):
            raise  # a request that fails has no number, but names its URL
        title = _TITLES.get(source.format, source.format)
        reason = str(error)[:200] or type(error).__name__
        raise ValueError(f"{source} is not a whole {title} file: {reason}") from error
