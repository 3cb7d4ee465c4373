"""From a path or URL to its files."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from streamhash.storage.files import Files, LocalFiles, MemoryFiles
from streamhash.storage.remote import RemoteFiles

Location = str | os.PathLike
Options = Mapping[str, Any] | None


def open_files(location: Location | None, options: Options = None) -> Files:
    """The files at a location, or new ones in memory for None."""
    if location is None:
        return MemoryFiles()
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"Expected a path or a URL, not {type(location).__name__}.")
    text = os.fspath(location)
    if not text:
        raise ValueError("The path is empty.")
    if text.startswith("file://"):
        return LocalFiles(unquote(urlsplit(text).path))
    return RemoteFiles(text, options) if "://" in text else LocalFiles(text)
