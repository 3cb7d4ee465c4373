"""Output files that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamhash.storage.files import TEMPORARY
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.remote import RemoteFiles


def _exists(location: str) -> FileExistsError:
    return FileExistsError(f"{location} exists. Pass overwrite=True to replace it.")


def _require_free(path: Path, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    if path.is_dir() and (path.suffix != ".zarr" or not (path / "zarr.json").exists() or (path / "commits").exists()):
        raise FileExistsError(
            f"{path} is a folder that holds no earlier result, so it is left alone. Use another path."
        )
    if path.exists() and not overwrite:
        raise _exists(str(path))


@contextmanager
def whole_file(location: Location, overwrite: bool, options: Options = None) -> Iterator[Path]:
    """A path to write a file or a Zarr folder at. It moves to `location` if the block succeeds."""
    target = open_files(location, options)
    if isinstance(target, RemoteFiles):
        yield from _uploaded(target.location, overwrite, options)
        return
    path = Path(target.location)
    _require_free(path, overwrite)
    folder = Path(tempfile.mkdtemp(prefix=TEMPORARY, dir=path.parent))
    try:
        yield folder / path.name
        _require_free(path, overwrite)
        if path.is_dir():
            path.rename(folder / "replaced")
        os.replace(folder / path.name, path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _uploaded(url: str, overwrite: bool, options: Options) -> Iterator[Path]:
    if url.endswith(".zarr"):
        raise ValueError(f"A Zarr result cannot appear whole at a URL such as {url}. Write .parquet there.")
    parent, name = url.rsplit("/", 1)
    files = RemoteFiles(parent, options)
    if not overwrite and files.exists(name):
        raise _exists(url)
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, name)
        with files.errors(name):
            files.client.put(name, Path(folder, name))
