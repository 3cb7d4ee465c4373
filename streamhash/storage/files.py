"""The files of a store, on local disk or in memory. `remote` has those in an object store."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

Content = Sequence[Any]  # buffers, to be written one after another
TEMPORARY = ".unfinished-"


class Files:
    """Files named by paths with forward slashes. What has been written is durable when a call returns."""

    location: str
    in_memory = False
    exclusive = False  # whether `create` has been seen to refuse a file that exists

    def read(self, path: str) -> np.ndarray:
        """The file's bytes. Raises FileNotFoundError."""
        raise NotImplementedError

    def read_range(self, path: str, start: int, stop: int) -> np.ndarray:
        """Return some of the file's bytes, or fewer if it ends early. Raises FileNotFoundError."""
        return self.read(path)[start:stop]

    def write(self, contents: Mapping[str, Content]) -> None:
        """Write new files that nothing refers to yet."""
        raise NotImplementedError

    def create(self, path: str, content: bytes) -> bool:
        """Make a file appear whole, unless it exists. Returns whether this call made it."""
        raise NotImplementedError

    def require_writable(self) -> None:
        """Raise OSError now if a commit could not be written here later. Nothing is left behind."""

    def replace(self, path: str, content: bytes) -> None:
        """Change a file's content in one step."""
        self.write({path: [content]})

    def names(self, folder: str, after: str = "") -> list[str]:
        """The sorted names in a folder. With `after`, only the files whose names sort after it."""
        raise NotImplementedError

    def remove(self, folder: str) -> int:
        """Remove a folder and all in it. Returns the bytes freed."""
        raise NotImplementedError

    def pin(self, live: Iterable[str], dead: Iterable[str]) -> "Files":
        """The files for readers of a new commit, which uses the folders `live` and has dropped `dead`."""
        return self

    def address(self) -> tuple[str, dict[str, Any] | None]:
        """The location and the options, less any secret, that open these files again."""
        return self.location, None

    def name_of(self, path: str) -> str:
        return f"{self.location}/{path}"


class LocalFiles(Files):
    def __init__(self, root: str | os.PathLike) -> None:
        self._root = Path(root).expanduser().absolute()
        self.location = str(self._root)

    def read(self, path: str) -> np.ndarray:
        try:
            return np.fromfile(self._root / path, np.uint8)
        except (NotADirectoryError, IsADirectoryError):
            raise FileNotFoundError(self.name_of(path)) from None

    def read_range(self, path: str, start: int, stop: int) -> np.ndarray:
        return np.fromfile(self._root / path, np.uint8, stop - start, offset=start)

    def write(self, contents: Mapping[str, Content]) -> None:
        changed: set[Path] = set()  # folders with a new entry
        for path, content in contents.items():
            target = self._root / path
            changed.update(self._make_folder(target.parent), [target.parent])
            _write_synced(target, content)
        for folder in changed:
            _sync(folder)

    def _make_folder(self, folder: Path) -> list[Path]:
        if folder.is_dir():
            return []
        changed = self._make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        return [*changed, folder.parent]

    def _publish(self, path: str, content: bytes, move: Any) -> None:
        target = self._root / path
        temporary = target.with_name(f"{TEMPORARY}{uuid.uuid4().hex}")
        changed = self._make_folder(target.parent)
        try:
            _write_synced(temporary, [content])
            move(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
        for folder in [target.parent, *changed]:
            _sync(folder)

    def create(self, path: str, content: bytes) -> bool:
        try:
            self._publish(path, content, os.link)
        except FileExistsError:
            return False
        return True

    def replace(self, path: str, content: bytes) -> None:
        self._publish(path, content, os.replace)

    def names(self, folder: str, after: str = "") -> list[str]:
        try:
            names = os.listdir(self._root / folder)
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            return [] if folder else [self._root.name]
        return sorted(name for name in names if name > after and not name.startswith(TEMPORARY))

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


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """An error on an open file, such as a full disk, does not say where it happened."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def _write_synced(path: Path, content: Content) -> None:
    with _naming(path), open(path, "wb") as file:
        file.writelines(content)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with _naming(folder):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class MemoryFiles(Files):
    """Each commit's readers get their own view, so dead files go as soon as the last of those does."""

    location, in_memory, exclusive = "the in-memory store", True, True

    def __init__(self, contents: dict[str, bytes] | None = None) -> None:
        self.contents = contents or {}

    def read(self, path: str) -> np.ndarray:
        if path not in self.contents:
            raise FileNotFoundError(self.name_of(path))
        return np.frombuffer(self.contents[path], np.uint8)

    def write(self, contents: Mapping[str, Content]) -> None:
        self.contents.update({path: b"".join(content) for path, content in contents.items()})

    def create(self, path: str, content: bytes) -> bool:
        return self.contents.setdefault(path, content) is content

    def names(self, folder: str, after: str = "") -> list[str]:
        prefix = f"{folder}/" if folder else ""
        names = {path[len(prefix) :].split("/")[0] for path in list(self.contents) if path.startswith(prefix)}
        return sorted(name for name in names if name > after)

    def _under(self, folders: Iterable[str]) -> dict[str, bytes]:
        folders = set(folders)
        return {path: data for path, data in self.contents.copy().items() if "/".join(path.split("/")[:2]) in folders}

    def remove(self, folder: str) -> int:
        return sum(len(self.contents.pop(path, b"")) for path in self._under([folder]))

    def pin(self, live: Iterable[str], dead: Iterable[str]) -> Files:
        view = MemoryFiles(self._under(live))
        for path in self._under(dead):
            self.contents.pop(path, None)
        return view
