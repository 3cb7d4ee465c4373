"""The files of a store, on local disk or in memory. `remote` has those in an object store."""

import errno
import fcntl
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from streamhash.runtime.cache import Owner

Content = Sequence[bytes | bytearray | memoryview]  # buffers, to be written one after another
TEMPORARY = ".unfinished-"  # starts the name of a file that is no part of any store or result
_TRIAL = b"trial"
_LOST_AND_FOUND = "lost+found"  # formatting a volume leaves this folder at its root


def temporary_name() -> str:
    """Return a name that no other writer has, and that `Files.names` leaves out."""
    return TEMPORARY + uuid.uuid4().hex


class Files:
    """Files named by paths with forward slashes. What has been written is durable when a call returns."""

    location: str  # the path or URL of the folder that holds the files
    in_memory = False  # whether the files go with the process
    exclusive = False  # whether `create` has been seen to refuse a file that exists
    remote = False  # whether a small read mostly waits for its answer, so that many should be made at once
    max_gap = 0  # the most bytes that are worth reading for nothing, to make one read of two
    owner: Owner | None = None  # in an object store, it names what the cache keeps of these files

    def read(self, path: str) -> np.ndarray:
        """Return the file's bytes. Raises FileNotFoundError."""
        raise NotImplementedError

    def read_into(self, path: str, start: int, buffer: np.ndarray) -> int:
        """Fill a buffer of bytes from `start` on, and return how many the file had. Raises FileNotFoundError."""
        content = self.read(path)[start : start + len(buffer)]
        buffer[: len(content)] = content
        return len(content)

    def write(self, contents: Mapping[str, Content]) -> None:
        """Write new files that nothing refers to yet."""
        raise NotImplementedError

    def create(self, path: str, content: bytes) -> bool:
        """Make a file appear whole, unless it exists. Return whether this call made it. `MemoryFiles` lacks this."""
        raise NotImplementedError

    def require_writable(self) -> None:
        """Raise OSError now if a commit could not be written here later. Nothing is left behind."""

    def replace(self, path: str, content: bytes) -> None:
        """Change a file's content in one step."""
        self.write({path: [content]})

    def names(self, folder: str, after: str = "") -> list[str]:
        """Return the sorted names in a folder. With `after`, return only the files whose names sort after it."""
        raise NotImplementedError

    def delete(self, path: str) -> None:
        """Remove a file, if it is there."""
        raise NotImplementedError

    def remove(self, folder: str) -> int:
        """Remove a folder and all in it. Return the bytes freed."""
        raise NotImplementedError

    def remove_unfinished(self, folder: str, before: float) -> int:
        """Remove the temporary files that killed writers left in a folder before a time. Return the bytes freed."""
        return 0

    def address(self) -> tuple[str, dict[str, Any] | None]:
        """Return the location and the options, less any secret, that open these files again."""
        return self.location, None

    def name_of(self, path: str) -> str:
        """Return the full name of a file, for a message."""
        return f"{self.location}/{path}" if path else self.location


def not_exclusive(files: Files) -> OSError:
    """Return the error for a service on which `create` replaces a file that exists."""
    return OSError(
        f"The service behind {files.location} ignores create-if-absent (If-None-Match), so concurrent "
        "writers could lose rows. Use a service that supports conditional writes."
    )


class LocalFiles(Files):
    """The files in a folder on disk, which is made by the first write."""

    def __init__(self, root: str | os.PathLike) -> None:
        self._root = Path(root).expanduser().absolute()
        self.location = str(self._root)

    def read(self, path: str) -> np.ndarray:
        try:
            return np.fromfile(self.name_of(path), np.uint8)
        except (NotADirectoryError, IsADirectoryError):  # a folder is in the file's place, or a file in its way
            raise FileNotFoundError(self.name_of(path)) from None

    def read_into(self, path: str, start: int, buffer: np.ndarray) -> int:
        try:  # a query makes a thousand of these reads, and `open` would double their time
            descriptor, count = os.open(self.name_of(path), os.O_RDONLY), 0
            try:
                while count < len(buffer) and (more := os.preadv(descriptor, [buffer[count:].data], start + count)):
                    count += more
            finally:
                os.close(descriptor)
        except (NotADirectoryError, IsADirectoryError):
            raise FileNotFoundError(self.name_of(path)) from None
        return count

    def write(self, contents: Mapping[str, Content]) -> None:
        changed_folders: set[Path] = set()
        for path, content in contents.items():
            target = self._root / path
            changed_folders.update(_make_folder(target.parent), [target.parent])
            _write_synced(target, content)
        _sync_folders(changed_folders)

    def _publish(self, path: str, content: bytes, move: Callable[[Path, Path], None]) -> None:
        """Write a file under a temporary name, and then give it its own."""
        target = self._root / path
        temporary = target.with_name(temporary_name())
        changed_folders = _make_folder(target.parent)
        try:
            while True:
                _write_synced(temporary, [content])
                with suppress(FileNotFoundError):  # a vacuum has taken it for a killed writer's
                    move(temporary, target)
                    break
        finally:
            temporary.unlink(missing_ok=True)
        _sync_folders([target.parent, *changed_folders])

    def create(self, path: str, content: bytes) -> bool:
        try:
            self._publish(path, content, os.link)  # unlike a rename, a link fails if the name is taken
        except FileExistsError:
            return False
        return True

    def replace(self, path: str, content: bytes) -> None:
        self._publish(path, content, os.replace)

    def require_writable(self) -> None:
        # No folder is made for the trial, since removing it again could pull it from under another first fit.
        nearest = next(folder for folder in (self._root, *self._root.parents) if os.path.lexists(folder))
        inner = self._root / "commits", self._root / "segments"  # in a store that exists, they may be another user's
        for folder in [nearest, *filter(Path.is_dir, inner)]:
            self._try_linking_in(folder)

    def _try_linking_in(self, folder: Path) -> None:
        """Take the steps of `create` with temporary names."""
        first, second = folder / temporary_name(), folder / temporary_name()
        problem = f"no file can be written in {folder}"
        try:
            first.write_bytes(_TRIAL)
            problem = "its file system gives no hard links, which commits need"
            os.link(first, second)
        except OSError as error:
            message = f"Cannot write a store at {self.location}: {problem} ({error.strerror}). Use another path."
            raise OSError(error.errno, message) from None
        finally:
            for file in (first, second):
                with suppress(OSError):
                    file.unlink()

    def names(self, folder: str, after: str = "") -> list[str]:
        try:
            names = os.listdir(self._root / folder)
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            return [] if folder else [self._root.name]  # a file at the root must not look like a free place
        return sorted(one for one in names if one > after and one != _LOST_AND_FOUND and not one.startswith(TEMPORARY))

    def delete(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    def remove(self, folder: str) -> int:
        freed = 0
        for parent, _, names in os.walk(self._root / folder, topdown=False):
            for name in names:
                with suppress(FileNotFoundError):  # another vacuum was quicker
                    size = os.path.getsize(Path(parent, name))
                    os.unlink(Path(parent, name))
                    freed += size
            with suppress(OSError):  # an outlived writer is still filling it; the next vacuum takes it
                os.rmdir(parent)
        return freed

    def remove_unfinished(self, folder: str, before: float) -> int:
        freed = 0
        for file in (self._root / folder).glob(f"{TEMPORARY}*"):
            with suppress(FileNotFoundError):  # its writer has finished
                status = file.stat()
                if status.st_mtime < before and status.st_size > len(_TRIAL):  # a trial could not start again
                    file.unlink()
                    freed += status.st_size
        return freed


def _make_folder(folder: Path) -> list[Path]:
    """Make a folder and any missing above it. Return the folders that gained an entry, which need a sync."""
    if folder.is_dir():
        return []
    changed_folders = _make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    return [*changed_folders, folder.parent]


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Add the path to an error on an open file, such as a full disk, which does not say where it happened."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def _sync(descriptor: int) -> None:
    """Wait until what was written would survive a loss of power. On macOS, fsync leaves it in the drive's cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # some file systems lack it
                raise
    os.fsync(descriptor)


def _sync_folders(folders: Iterable[Path]) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with _naming(folder):
                _sync(descriptor)
        finally:
            os.close(descriptor)


def _write_synced(path: Path, content: Content) -> None:
    with _naming(path), open(path, "wb") as file:
        file.writelines(content)
        file.flush()
        _sync(file.fileno())


class MemoryFiles(Files):
    """Files in a dictionary. Each commit's readers get their own view, so dead files go when the last of those does."""

    location = "the in-memory store"
    in_memory = True

    def __init__(self, contents: dict[str, bytes] | None = None) -> None:
        self.contents = contents or {}

    def read(self, path: str) -> np.ndarray:
        if path not in self.contents:
            raise FileNotFoundError(self.name_of(path))
        return np.frombuffer(self.contents[path], np.uint8)

    def write(self, contents: Mapping[str, Content]) -> None:
        self.contents.update({path: b"".join(content) for path, content in contents.items()})

    def names(self, folder: str, after: str = "") -> list[str]:
        prefix = f"{folder}/" if folder else ""
        names = {path.removeprefix(prefix).split("/")[0] for path in list(self.contents) if path.startswith(prefix)}
        return sorted(name for name in names if name > after)

    def remove(self, folder: str) -> int:
        return sum(len(self.contents.pop(path, b"")) for path in self.only([folder]).contents)

    def only(self, groups: Iterable[str]) -> "MemoryFiles":
        """Return new files that have just these groups, each of which is two folders deep."""
        groups, contents = set(groups), self.contents.copy()
        return MemoryFiles({path: data for path, data in contents.items() if "/".join(path.split("/")[:2]) in groups})
