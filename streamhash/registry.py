"""The one registry of estimators, which `load` and the command share. It imports a class only when it is needed."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import streamhash

if TYPE_CHECKING:
    from streamhash.estimators.base import StoredEstimator

# The name that `--method` takes, and the class's name, which is also what a store calls it.
_class_names = {
    "ridge": "RidgeHashLDL",
    "bcldl": "BCLDL",
    "bctable": "BCTable",
    "mimlh": "MIMLH",
    "neural": "NeuralHashLDL",
    "classifier": "NeuralHashClassifier",
    "neural-bags": "NeuralHashMIML",
}
_added: "dict[str, type[StoredEstimator]]" = {}  # classes from outside the package


def register_estimator(method: str, cls: "type[StoredEstimator]") -> None:
    """Let `load` and the command find a class that the package does not have."""
    if method in _class_names or cls.__name__ in _class_names.values():
        raise ValueError(f"The method {method!r} or the class name {cls.__name__!r} is taken.")
    _class_names[method], _added[cls.__name__] = cls.__name__, cls


def find_estimator(class_name: str) -> "type[StoredEstimator] | None":
    """Return the registered class of this name. A name from a store is never imported."""
    if class_name not in _class_names.values():
        return None
    return _added.get(class_name) or getattr(streamhash, class_name)


def stored_class(cls: "type[StoredEstimator]") -> "type[StoredEstimator]":
    """Return the registered class that an estimator is stored as: its own, or the one that a user's derives from."""
    for base in cls.__mro__:
        if find_estimator(base.__name__) is base:
            return base
    raise TypeError(f"{cls.__name__} cannot be stored, as neither it nor a base class of it is registered.")


class _Methods(Mapping[str, "type[StoredEstimator]"]):
    def __getitem__(self, method: str) -> "type[StoredEstimator]":
        found = find_estimator(_class_names[method])
        assert found
        return found

    def __contains__(self, method: object) -> bool:
        return method in _class_names

    def __iter__(self) -> Iterator[str]:
        return iter(_class_names)

    def __len__(self) -> int:
        return len(_class_names)

    def __repr__(self) -> str:
        return repr(_class_names)


def methods() -> "Mapping[str, type[StoredEstimator]]":
    """Return the estimator classes by the names that `streamhash fit --method` takes.

    Returns
    -------
    mapping of str to class
        Each name with its class. The mapping is read-only.

    Examples
    --------
    >>> import streamhash as sh
    >>> sh.methods()["ridge"](n_bits=32)
    RidgeHashLDL(n_bits=32)
    """
    return _Methods()
