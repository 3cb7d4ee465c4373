"""Turn whatever a library raises on a damaged file into a `ValueError` that names the file."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamhash.arrays.readers import Reader, View
from streamhash.arrays.types import Block

# Libraries raise OSError for bad content too: with no number, or after a seek to an absurd place.
_CONTENT_ERRNOS = (None, errno.EINVAL, errno.EOVERFLOW)


@contextmanager
def parsing(location: str, kind: str) -> Iterator[None]:
    """Blame the file for any error inside, but for those of the system or the network. `kind` names its format."""
    try:
        yield
    except Warning:  # the user has made warnings errors
        raise
    except Exception as error:
        if isinstance(error, ValueError) and location in str(error):
            raise
        if isinstance(error, OSError) and (error.errno not in _CONTENT_ERRNOS or "://" in str(error)):
            raise  # a request that fails has no number, but names its URL
        reason = str(error)[:200] or type(error).__name__
        raise ValueError(f"{location} is not a whole {kind} file: {reason}") from error


class Guarded(View):
    """A reader of a file in which damage may show only once the rows are read."""

    def __init__(self, reader: Reader, location: str, kind: str) -> None:
        super().__init__(reader, reader.shape)
        self._location, self._kind, self.names = location, kind, reader.names

    def read(self, start: int, stop: int) -> Block:
        with parsing(self._location, self._kind):
            return self.inner.read(start, stop)

    def take(self, index: Any) -> Block:
        with parsing(self._location, self._kind):
            return self.inner.take(index)
