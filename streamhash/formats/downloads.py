"""Copy a remote file to a scratch file, for formats that cannot be read in place."""

import io
import logging
import os
from typing import IO, Any

from streamhash.runtime.scratch import open_scratch
from streamhash.storage.remote import RemoteFiles

logger = logging.getLogger(__name__)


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


class _Copy(PositionedFile):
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
    return io.BufferedReader(_Copy(scratch))
