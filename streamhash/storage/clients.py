"""Share obstore's clients within a process, and keep a forked child away from them.

obstore runs on threads that a fork does not copy, so a request in the child would wait for ever. The child also shares
the parent's sockets and event queue, and by merely freeing a client it can crash the parent.
"""

import ctypes
import logging
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import quote
from weakref import WeakValueDictionary

from streamhash.storage.options import environment_for, obstore_arguments, profile_files
from streamhash.storage.urls import folder_key, split_url

if TYPE_CHECKING:
    from obstore.store import ObjectStore

logger = logging.getLogger(__name__)

_MAX_SHARED_CLIENTS = 32  # a job uses a few: one for each store, Zarr folder and bucket of input files
_live_clients: "WeakValueDictionary[int, ObjectStore]" = WeakValueDictionary()
_first_user: int | None = None  # the process that started obstore's threads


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


def client_for(url: str, options: Mapping[str, Any], default_timeout: timedelta | None = None) -> "ObjectStore":
    """Return a client whose paths start at the folder `url`. It is shared for as long as no setting changes."""
    profiles = tuple((path, path.stat().st_mtime_ns) for path in profile_files())
    fingerprint = _hashable(options), _hashable(environment_for(url)), profiles
    return _connect(_Connection(url, default_timeout, fingerprint, options))


@lru_cache(_MAX_SHARED_CLIENTS)
def _connect(connection: _Connection) -> "ObjectStore":
    global _first_user
    from obstore.store import from_url

    url = connection.url
    logger.debug("Opening a client for %s", url)
    arguments = obstore_arguments(url, connection.options, connection.default_timeout)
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
