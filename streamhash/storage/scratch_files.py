"""Nameless files in Dask's `temporary-directory`."""

import os
import tempfile
from typing import IO

import dask


def open_scratch() -> IO[bytes]:
    opener = tempfile.TemporaryFile if os.path.isdir("/proc/self/fd") else tempfile.NamedTemporaryFile
    return opener(dir=dask.config.get("temporary-directory", None))


def path_of(file: IO[bytes]) -> str:
    return file.name if isinstance(file.name, str) else f"/proc/{os.getpid()}/fd/{file.fileno()}"
