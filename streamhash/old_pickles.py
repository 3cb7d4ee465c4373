"""Stand-ins for the modules that pickles of 0.1.0 name, and that have moved since.

Models and indexes need none, as their classes stay where they were. `Bags` and a `Dataset` of plain arrays do. A lazy
array from `read` was a Dask graph of private functions, and cannot be loaded.
"""

import sys
from types import ModuleType

import streamhash

_MOVED = (
    "chunks",
    "chunks.bags",
    "chunks.lazy",
    "chunks.readers",
    "chunks.views",
    "chunks.dask_reader",
    "formats.dataset",
)


class _OldReader:
    """Takes the state of the reader that was pickled with `Bags`, of which only the names are still wanted."""

    names: list[str] | None = None


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name in ("Bags", "Dataset"):
            return getattr(streamhash, name)
        if name.endswith("Reader") or name == "Selection":
            return _OldReader
        if name == "_read":
            raise ValueError("This pickle holds a lazy array of 0.1.0, which is a task graph. Read its files again.")
        raise AttributeError(name)


def install() -> None:
    """Let `pickle` import the old names."""
    for name in _MOVED:
        module = sys.modules[f"streamhash.{name}"] = _MovedModule(f"streamhash.{name}")
        module.__path__ = []
