"""One cache for the whole process, so that all open stores together stay within the budget."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from streamhash.runtime.resources import memory_budget

T = TypeVar("T")
Key = tuple[Hashable, ...]  # the first item names the owner

_lock = threading.Lock()
_entries: OrderedDict[Key, tuple[Any, int]] = OrderedDict()  # least recently used first
_closed_owners: list[Hashable] = []
_held = 0


def capacity() -> int:
    """Half of the budget holds data between uses. The other half is for work in progress."""
    return memory_budget() // 2


def size_of(value: Any) -> int:
    """The bytes in an array, dense or CSR, or in a sequence of them."""
    if isinstance(value, tuple | list):
        return sum(map(size_of, value))
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(len, value.flat)) + 56 * value.size if value.dtype == object else 0)
    if hasattr(value, "indptr"):
        return size_of((value.data, value.indices, value.indptr))
    return getattr(value, "nbytes", 0)


def peek(key: Key) -> Any:
    with _lock:
        if key not in _entries:
            return None
        _entries.move_to_end(key)
        return _entries[key][0]


def fetch(key: Key, load: Callable[[], T]) -> T:
    global _held
    value = peek(key)
    if value is None:
        value = load()
        size = size_of(value) + 1000  # so that tiny entries cannot pile up for ever
        if size <= capacity():
            make_room(size)
            with _lock:
                if key not in _entries:
                    _entries[key] = value, size
                    _held += size
    return value


def make_room(size: int) -> None:
    """Drop entries until `size` more bytes fit."""
    global _held
    limit = capacity() - size
    with _lock:
        _drop_closed()
        while _entries and _held > limit:
            _held -= _entries.popitem(last=False)[1][1]


def release(owner: Hashable) -> None:
    """Drop an owner's entries, now or at the next chance. The garbage collector calls it, so it cannot wait."""
    _closed_owners.append(owner)
    if _lock.acquire(blocking=False):
        try:
            _drop_closed()
        finally:
            _lock.release()


def _drop_closed() -> None:
    global _held
    while _closed_owners:
        owner = _closed_owners.pop()
        for key in [key for key in _entries if key[0] == owner]:
            _held -= _entries.pop(key)[1]
