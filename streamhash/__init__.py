"""Learn from data too big for memory by turning rows into short binary codes.

The names in `__init__.pyi` are the public interface. The modules behind them are internal, and may change.
"""

import lazy_loader as _lazy_loader

from streamhash import old_pickles as _old_pickles

__version__ = "0.3.0"

# Each name is imported on first use, so that a program pays only for the dependencies that it needs.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_old_pickles.install()
