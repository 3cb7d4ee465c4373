"""Files in S3, Google Cloud Storage or Azure, through obstore, and their URLs.

In the URL of a folder, `%20` stands for a space, and so on. Every other character, `#` included, stands for itself.
The URL of a file is that of its folder, a slash, and its name exactly as it is.

obstore's timeout covers a whole request. So large files are read in ranges and written in parts, and their size has no
time limit.

obstore's clients are shared within a process, and a forked child is kept away from them. obstore runs on threads that
a fork does not copy, so a request in the child would wait for ever. The child also shares the parent's sockets and
event queue, and by merely freeing a client it can crash the parent.
"""

import ctypes
import io
import logging
import math
import os
import posixpath
import random
import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from importlib.util import find_spec
from itertools import count
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit
from weakref import WeakValueDictionary

import numpy as np

from streamhash.runtime.cache import Owner
from streamhash.runtime.threads import in_flight
from streamhash.storage import options
from streamhash.storage.files import TEMPORARY, Content, Files, not_exclusive, temporary_name

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ObjectStore

logger = logging.getLogger(__name__)

MAX_RANGE = 8 << 20  # the size of a download's requests, as in the AWS command line
_MAX_RANGES_IN_FLIGHT = 16
_MIN_PROGRESS = 256 << 10  # a download goes on after an error if the request brought this much
MIN_UPLOAD_PART = 5 << 20  # S3's smallest
MAX_UPLOAD_PARTS = 10_000  # S3's limit
_MAX_BYTES_IN_FLIGHT = 4 * MIN_UPLOAD_PART  # of one upload, unless a single part is larger
_MIN_UPLOAD_RATE = 50_000  # bytes a second; unless the user sets a timeout, a slower part counts as stalled
MAX_S3_COPY = 5 << 30  # the most that S3 copies in one request
_MIN_COPY_RATE = 100_000  # bytes a second; a copy within Azure that is slower counts as failed
_MAX_RETRIES = 10  # as in obstore, unless `retry_config` says otherwise
_FIRST_PAUSE, _MAX_PAUSE = 0.02, 5.0  # seconds between two tries
# What obstore says of an object that the service decompresses on the way.
_TRANSCODED = re.compile("non-partial response|(Content-Length|ETag) Header missing")
_ENCODED = (
    "it has Content-Encoding: gzip. Upload it again without that encoding. A compressed table can be named like "
    "data.csv.gz instead."
)
_MAX_SHARED_CLIENTS = 32  # a job uses a few: one for each store, Zarr folder and bucket of input files

_live_clients: "WeakValueDictionary[int, ObjectStore]" = WeakValueDictionary()
_first_user: int | None = None  # the process that started obstore's threads


def is_url(location: str) -> bool:
    return "://" in location


def split_url(url: str) -> tuple[str, str]:
    """Return the URL of the bucket and the path after it, which is still escaped."""
    scheme, _, rest = url.partition("://")
    bucket, _, path = rest.partition("/")
    return f"{scheme}://{bucket}", path.rstrip("/")


def unescape(path: str) -> str:
    return "/".join(map(_unescape_name, path.split("/")))


def _unescape_name(name: str) -> str:
    """Decode one name. If that gives no valid key, as for `url=http%3A%2F%2Fa`, the escapes are part of the name."""
    try:
        decoded = unquote(name, errors="strict")
    except UnicodeDecodeError:
        return name
    return name if "" in decoded.split("/") or re.search(r"[\x00-\x1f\x7f]", decoded) else decoded


def escape(path: str) -> str:
    """Escape only what would be misread in the URL of a folder, so that most paths stay as they are."""
    return re.sub(r"%(?=[0-9A-Fa-f]{2})", "%25", path).replace("?", "%3F")


def folder_key(url: str) -> str:
    """Return the key of the folder at a URL. It is empty for the bucket itself."""
    key = unescape(split_url(url)[1])
    if {".", ".."}.intersection(key.split("/")):
        return posixpath.normpath(f"/{key}").lstrip("/")
    return key


def file_key(url: str) -> str:
    folder, _, name = url.rpartition("/")
    return posixpath.join(folder_key(folder), name)


@dataclass(frozen=True)
class _Connection:
    """All that a client is made from. The options need not be hashable, so `fingerprint` is compared for them."""

    url: str
    default_timeout: timedelta | None
    fingerprint: Hashable
    options: Mapping[str, Any] = field(compare=False, repr=False)


def _hashable(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    return value if isinstance(value, str | bytes | int | float | timedelta) else id(value)


def client_for(url: str, settings: Mapping[str, Any], default_timeout: timedelta | None = None) -> "ObjectStore":
    """Return a client whose paths start at the folder `url`. It is shared for as long as no setting changes."""
    profiles = tuple((path, path.stat().st_mtime_ns) for path in options.profile_files())
    fingerprint = _hashable(settings), _hashable(options.environment_for(url)), profiles
    return _connect(_Connection(url, default_timeout, fingerprint, settings))


@lru_cache(_MAX_SHARED_CLIENTS)
def _connect(connection: _Connection) -> "ObjectStore":
    global _first_user
    from obstore.store import from_url

    url = connection.url
    logger.debug("Opening a client for %s", url)
    arguments = options.obstore_arguments(url, connection.options, connection.default_timeout)
    with options.overruling(url, arguments):
        client = from_url(f"{split_url(url)[0]}/{quote(folder_key(url))}", **arguments)
    _live_clients[id(client)] = client
    _first_user = os.getpid()
    return client


def require_unforked(location: str) -> None:
    """Refuse a request that would hang because this process is a fork of one that had used obstore."""
    if _first_user not in (None, os.getpid()):
        raise ConnectionError(
            f"Cannot reach {location}: this process was forked after its parent had used an object store, and obstore "
            "does not survive a fork. Load the model after the fork (in Gunicorn, without --preload), copy the store "
            "to a local disk, or start processes with 'spawn'."
        )


def _never_free_clients() -> None:
    for client in list(_live_clients.values()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))  # a global would still be freed when the child exits


os.register_at_fork(after_in_child=_never_free_clients)


def upload_part_size(size: int) -> int:
    return max(MIN_UPLOAD_PART, math.ceil(size / MAX_UPLOAD_PARTS))


class RemoteFiles(Files):
    """The objects under a URL. Paths are taken as they are, with no escapes.

    It pickles as the URL and the caller's options, so a worker uses its own environment's credentials.
    """

    remote = True
    max_gap = 256 << 10

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in options.VARIABLE_PREFIXES:
            raise ValueError(f"Cannot use a {parts.scheme}:// URL. Give a path, or an s3://, gs:// or az:// URL.")
        if parts.password or re.search(r"\?[^/]*=", url):
            raise ValueError(
                "A URL must not hold credentials. Put them in the environment or storage_options. "
                "Write a question mark in a folder's name as %3F."
            )
        self.location, self._options = url.rstrip("/"), dict(storage_options or {})
        self._client: ObjectStore | None = None
        self.owner = Owner()

    def __reduce__(self) -> tuple[type, tuple[str, dict[str, Any]]]:
        return RemoteFiles, (self.location, self._options)

    def address(self) -> tuple[str, dict[str, Any] | None]:
        return self.location, options.without_secrets(self._options)

    @property  # before Python 3.12, cached_property holds a lock that a fork could leave taken
    def client(self) -> "ObjectStore":
        """The obstore store. Make every request inside `errors`."""
        require_unforked(self.location)
        if self._client is None:
            with self.errors("", ValueError):
                self._client = client_for(self.location, self._options)
        return self._client

    @contextmanager
    def errors(self, path: str, kind: type[Exception] = OSError) -> Iterator[None]:
        """Guard some requests, and give obstore's errors as built-in ones that name the file and hold no secret."""
        require_unforked(self.name_of(path))
        from obstore import exceptions

        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(f"{self.name_of(path)} does not exist.") from None
        except exceptions.PreconditionError:
            raise OSError(f"{self.name_of(path)} was replaced while it was being read. Try again.") from None
        except (exceptions.BaseError, OSError) as error:
            if isinstance(error, PermissionError) or str(error).startswith("A request for"):  # one of ours
                raise
            detail = options.redact(str(error).split("\n\nDebug source")[0], self._options)
            if "403 Forbidden" in detail or "401 Unauthorized" in detail:  # a listing's error has no class of its own
                kind = PermissionError
            if _TRANSCODED.search(detail):
                detail += f", as happens if {_ENCODED}"
            if self.location.startswith("s3") and options.profile_files() and not find_spec("boto3"):
                detail += f" {options.INSTALL_BOTO3}"
            raise kind(f"A request for {self.name_of(path)} failed: {detail}") from None

    def _send(self, path: str, request: Callable[[], object]) -> bool:
        """Make a conditional write or a deletion. Return False if the object exists, perhaps by an earlier try.

        obstore repeats neither after a broken connection. It also takes every 409 to mean that the object exists,
        though S3 says so of a rival's write that may yet fail.
        """
        from obstore.exceptions import AlreadyExistsError, GenericError

        retries = (self._options.get("retry_config") or {}).get("max_retries", _MAX_RETRIES)
        with self.errors(path):
            for attempt in count():
                try:
                    request()
                    break
                except (AlreadyExistsError, GenericError) as error:
                    is_refused, text = isinstance(error, AlreadyExistsError), str(error)
                    if is_refused and ("412 Precondition" in text or "BlobAlreadyExists" in text or self.exists(path)):
                        return False
                    is_broken = "HTTP error" in text and "kind: Connect," not in text
                    if attempt >= retries or not (is_refused or is_broken):
                        raise
                logger.info("A request for %s did not get through. Trying again.", self.name_of(path))
                _pause(attempt)
        return True

    def describe(self, path: str) -> "ObjectMeta":
        """Return an object's size, ETag and time of change. Raises FileNotFoundError."""
        with self.errors(path):
            return self.client.head(path)

    def exists(self, path: str) -> bool:
        try:
            self.describe(path)
        except FileNotFoundError:
            return False
        return True

    def read(self, path: str) -> np.ndarray:
        return self.read_range(path, 0, math.inf)

    def read_range(self, path: str, start: int, stop: float, etag: str | None = None) -> np.ndarray:
        """Return some of an object's bytes, or fewer if it ends early."""
        content = bytearray()
        for data in self.stream(path, start, stop, etag):
            content += data
        return np.frombuffer(content, np.uint8)

    def read_into(self, path: str, start: int, buffer: np.ndarray) -> int:
        def fill(first: int) -> int:
            end = first
            for data in self.stream(path, start + first, start + min(first + MAX_RANGE, len(buffer))):
                buffer[end : end + len(data)] = data
                end += len(data)
            return end - first

        return sum(in_flight(fill, range(0, len(buffer), MAX_RANGE), _MAX_RANGES_IN_FLIGHT))

    def stream(
        self, path: str, start: int = 0, stop: float = math.inf, etag: str | None = None
    ) -> Iterator[memoryview]:
        """Yield an object's bytes as they arrive. All come from one version: that with `etag`, if it is given."""
        from obstore.exceptions import GenericError

        client, position = self.client, start
        while position < stop:
            first = position
            request: GetOptions = {"range": (first, int(min(stop, first + MAX_RANGE)))}
            if etag and not etag.startswith("W/"):  # a weak ETag matches nothing
                request["if_match"] = etag
            with self.errors(path):
                try:
                    response = client.get(path, options=request)
                    if response.attributes.get("Content-Encoding") == "gzip" and not path.lower().endswith(".gz"):
                        raise OSError(_ENCODED)
                    stop, etag = min(stop, response.meta["size"]), response.meta["e_tag"]
                    for data in response.stream(_MIN_PROGRESS):
                        position += len(data)
                        yield memoryview(data)
                    if position == first and position < stop:
                        raise OSError("the service sent no data")
                except GenericError as error:
                    if position > first:
                        logger.info("Resuming %s at byte %d, as its download broke off", self.name_of(path), position)
                    elif "range" in str(error).lower() and client.head(path)["size"] <= position:
                        return  # services refuse a range that starts at or after the end
                    else:
                        raise
        logger.debug("Read %d bytes of %s", position - start, self.name_of(path))

    def write(self, contents: Mapping[str, Content]) -> None:
        for path, content in contents.items():
            self.upload(path, io.BytesIO(b"".join(content)))

    def upload(self, path: str, file: IO[bytes], before_joining: Callable[[], None] | None = None) -> None:
        """Copy a whole file to `path`, replacing any object there. `before_joining` follows a large one's last part."""
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        part_size = upload_part_size(size)

        def parts() -> Iterator[bytes]:
            while part := file.read(part_size):
                yield part
            if before_joining:
                before_joining()

        with self.errors(path):
            if size <= MIN_UPLOAD_PART:
                self.client.put(path, file.read(), use_multipart=False)
            else:
                at_once = max(1, _MAX_BYTES_IN_FLIGHT // part_size)
                self._patient_client(part_size).put(path, parts(), chunk_size=part_size, max_concurrency=at_once)
        logger.debug("Wrote %d bytes to %s", size, self.name_of(path))

    def _patient_client(self, size: int) -> "ObjectStore":
        """Return a client for requests that each move this many bytes."""
        return client_for(self.location, self._options, timedelta(seconds=math.ceil(size / _MIN_UPLOAD_RATE)))

    def upload_new(self, path: str, file: IO[bytes]) -> bool:
        """Copy a whole file to `path`, unless an object is there. Return whether the object is now this file."""
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        if size <= MIN_UPLOAD_PART:
            # A request that was retried can collide with its own success.
            return self.create(path, file.read()) or self._holds(path, file)
        if size > MAX_S3_COPY and self.location.startswith("s3"):
            return self._upload_and_reserve(path, file)
        # obstore cannot put a condition on an upload in parts, but it can on a copy.
        staged = posixpath.join(posixpath.dirname(path), temporary_name())
        try:
            self.upload(staged, file)
            is_ours = self._send(path, lambda: self._patient_client(size).copy(staged, path, overwrite=False))
            if options.VARIABLE_PREFIXES[urlsplit(self.location).scheme] == "AZURE_":
                self._wait_for_copy(path, size, is_ours)
        finally:
            self._discard(staged)
        return is_ours or self._holds(path, file)

    def _wait_for_copy(self, path: str, size: int, is_ours: bool) -> None:
        """Wait for a copy within Azure, whose target is empty until it is done. Ours is removed if it stays so."""
        deadline, attempts, is_done = time.monotonic() + size / _MIN_COPY_RATE, count(), False
        try:
            while not (is_done := self.describe(path)["size"] > 0) and time.monotonic() < deadline:
                _pause(next(attempts))
        finally:
            if is_ours and not is_done:
                self._discard(path)
        if is_ours and not is_done:
            raise OSError(f"Azure did not finish its copy to {self.name_of(path)}. Write the result again.")

    def _holds(self, path: str, file: IO[bytes]) -> bool:
        """Say whether an object has exactly the content of a file."""
        file.seek(0)
        return all(file.read(len(data)) == data for data in self.stream(path)) and not file.read(1)

    def _upload_and_reserve(self, path: str, file: IO[bytes]) -> bool:
        """Upload a file that is too large to copy. A small object takes its name just before the parts are joined."""
        is_reserved, marker = None, io.BytesIO(temporary_name().encode())

        def reserve() -> None:
            nonlocal is_reserved
            with ThreadPoolExecutor(1) as pool:  # obstore calls this from inside a request, where none can start
                is_reserved = pool.submit(self.upload_new, path, marker).result()
            if not is_reserved:
                raise FileExistsError(f"{self.name_of(path)} exists.")

        try:
            self.upload(path, file, reserve)
        except BaseException:
            if is_reserved is False:
                return False
            if is_reserved and self._holds(path, marker):
                self._discard(path)
            raise
        return True

    def create(self, path: str, content: bytes) -> bool:
        # A conditional write is a single request, however large.
        client = self._patient_client(len(content)) if len(content) > MIN_UPLOAD_PART else self.client
        return self._send(path, lambda: client.put(path, content, mode="create"))

    def require_writable(self) -> None:
        try:
            # In a store that exists, the trial is to create a file again, which leaves nothing to remove.
            refused = not self.create("zarr.json", self.read("zarr.json").tobytes())
        except FileNotFoundError:
            trial = temporary_name()
            self.create(trial, b"trial")
            try:
                refused = not self.create(trial, b"trial")
            finally:
                self._discard(trial)
        if not refused:
            raise not_exclusive(self)
        self.exclusive = True

    def delete(self, path: str) -> None:
        client = self.client
        with suppress(FileNotFoundError):
            self._send(path, lambda: client.delete(path))

    def _discard(self, path: str) -> None:
        """Remove a temporary object. A writer need not have the right to delete, so a failure is only logged."""
        try:
            self.delete(path)
        except OSError as error:
            logger.warning("A temporary object was left behind. %s", error)

    def listing(self, folder: str) -> tuple[list[str], dict[str, int]]:
        """Return the names of the folders in a folder, and the names of its files with their sizes."""
        with self.errors(folder):
            found = self.client.list_with_delimiter(folder or None)
        objects = [item for item in found["objects"] if item["path"] != folder]  # consoles mark a folder by an object
        sizes = {posixpath.basename(item["path"]): item["size"] for item in objects}
        return [posixpath.basename(path) for path in found["common_prefixes"]], sizes

    def objects_under(self, folder: str, after: str = "") -> list["ObjectMeta"]:
        """Describe the objects in a folder at any depth. With `after`, only those whose names sort after it."""
        client = self.client
        with self.errors(folder):
            return list(client.list(folder or None, offset=posixpath.join(folder, after) if after else None).collect())

    def names(self, folder: str, after: str = "") -> list[str]:
        if after:
            listed = (posixpath.basename(item["path"]) for item in self.objects_under(folder, after))
            names = [name for name in listed if name > after]  # not every service heeds the offset
        else:
            folders, files = self.listing(folder)
            names = [*folders, *files]
        return sorted({name for name in names if not name.startswith(TEMPORARY)})

    def remove(self, folder: str) -> int:
        objects = self.objects_under(folder)
        client, paths = self.client, [item["path"] for item in objects]
        try:
            if paths:
                self._send(folder, lambda: client.delete(paths))
        except FileNotFoundError:  # Azure stops at an object that another vacuum has just deleted
            for path in paths:
                self.delete(path)
        return sum(item["size"] for item in objects)


def _pause(attempt: int) -> None:
    time.sleep(random.uniform(0.5, 1) * min(_MAX_PAUSE, _FIRST_PAUSE * 2 ** min(attempt, _MAX_RETRIES)))
