"""Learn from data too big for memory by turning rows into short binary codes.

The names listed here are the public interface. The modules behind them are internal, and may change.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from streamhash.errors import ConflictError, StoreError

if TYPE_CHECKING:
    from streamhash import metrics
    from streamhash.formats.dataset import Dataset
    from streamhash.formats.reading import read
    from streamhash.index.hamming import HammingIndex
    from streamhash.ldl.bcldl import BCLDL, BCTable
    from streamhash.loading import load

__version__ = "0.1.0"
__all__ = [
    "BCLDL",
    "BCTable",
    "ConflictError",
    "Dataset",
    "HammingIndex",
    "StoreError",
    "load",
    "metrics",
    "read",
]

# Each name is imported on first use, so that a program pays only for the dependencies that it needs.
_HOMES = {
    "BCLDL": "ldl.bcldl",
    "BCTable": "ldl.bcldl",
    "Dataset": "formats.dataset",
    "HammingIndex": "index.hamming",
    "load": "loading",
    "read": "formats.reading",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'streamhash' has no attribute {name!r}")
    module = _import_module(f"streamhash.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
