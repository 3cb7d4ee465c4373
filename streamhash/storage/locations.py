"""Open the files at a path or a URL."""

import os
from collections.abc import Mapping
from typing import Any

from streamhash.storage.files import Files, LocalFiles, MemoryFiles
from streamhash.storage.remote import RemoteFiles
from streamhash.storage.urls import is_url, split_url, unescape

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
