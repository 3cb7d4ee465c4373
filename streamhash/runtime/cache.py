"""One cache for the whole process, so that all open stores together stay within the budget's share for it.

The cache gives way to the memory that a job sets aside with `hold`.
"""

import logging
import os
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from streamhash.arrays.blocks import size_of
from streamhash.runtime.budget import current_budget, held_bytes

logger = logging.getLogger(__name__)
T = TypeVar("T")
Key = tuple[Hashable, ...]  # the first item names the owner

ENTRY_OVERHEAD = 1000  # counted for each entry, so that tiny ones cannot pile up for ever
_LEFTOVERS = 160_000_000
_SMALL_WEIGHTS = 4 << 20  # accounting for these would only slow down a query of one row

_lock = threading.Lock()
_entries: OrderedDict[Key, tuple[Any, int]] = OrderedDict()  # least recently used first
_closed_owners: list[Hashable] = []
_held = 0

# A fork waits until no thread is changing the cache, so the child gets whole entries and a free lock.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Owner:
    """Names the entries of one opened store, and frees them when it has gone. A pickled copy shares the name alone."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        weakref.finalize(self, release, self.name)


def peek(key: Key) -> Any:
    """Return a cached value, or None."""
    with _lock:
        if key not in _entries:
            return None
        _entries.move_to_end(key)
        return _entries[key][0]


def fetch(key: Key, load: Callable[[], T]) -> T:
    """Return a cached value, or load it and keep it if it fits."""
    value = peek(key)
    if value is None:
        value = load()
        put(key, value)
    return value


def put(key: Key, value: object) -> None:
    """Keep a value if it fits, in place of those that were used least recently."""
    global _held
    size = size_of(value) + ENTRY_OVERHEAD
    if size <= current_budget().cache:
        make_room(size)
        with _lock:
            if key not in _entries:
                _entries[key] = value, size
                _held += size


def make_room(size: int) -> None:
    """Drop the least recently used entries until `size` more bytes fit."""
    global _held
    limit = current_budget().cache - size
    with _lock:
        _drop_closed()
        while _entries and _held > limit:
            _, (_, dropped) = _entries.popitem(last=False)
            _held -= dropped


def release(owner: Hashable) -> None:
    """Drop an owner's entries, now or at the next chance. The garbage collector calls this, so it cannot wait."""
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
            _, dropped = _entries.pop(key)
            _held -= dropped


@contextmanager
def hold(needs: Mapping[str, float], advice: str) -> Iterator[None]:
    """Set memory aside for the length of a `with` block, or refuse at once. The other shares shrink meanwhile."""
    budget = current_budget()
    budget.require(needs, advice)
    token = held_bytes.set(budget.held + int(sum(needs.values())))
    try:
        logger.debug("Holding %s, which leaves %s", dict(needs), current_budget())
        make_room(0)
        yield
    finally:
        held_bytes.reset(token)


def hold_leftovers() -> AbstractContextManager[None]:
    """Let the searches that end a long job give way to what its earlier phases have left behind."""
    budget = current_budget()
    size = min(_LEFTOVERS, budget.cache + budget.work // 4)
    return hold({"the samples and the kernels": size}, "Use a smaller model")


def hold_weights(size: int) -> AbstractContextManager[None]:
    """Let the cache give way to a model's weights during a query. They are loaded already, so nothing is refused."""
    if size <= _SMALL_WEIGHTS:
        return nullcontext()
    return hold({"the weights": min(size, current_budget().cache)}, "Use a smaller model")
