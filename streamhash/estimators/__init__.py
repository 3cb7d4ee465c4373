"""The estimators, and the table by which `load` and the command find them. A class is imported when it is needed."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import streamhash
from streamhash.errors import StoreError

if TYPE_CHECKING:
    from streamhash.estimators.bags import MIMLH, NeuralHashMIML
    from streamhash.estimators.base import StoredEstimator
    from streamhash.estimators.distributions import BCLDL, BCTable, RidgeHashLDL
    from streamhash.estimators.neural import NeuralHashClassifier, NeuralHashLDL
    from streamhash.storage.paths import Location, Options

    AnyEstimator = BCLDL | BCTable | RidgeHashLDL | NeuralHashLDL | NeuralHashClassifier | MIMLH | NeuralHashMIML

# The name that `--method` takes, and the class's name, which is also what a store calls it.
_CLASS_NAMES = {
    "ridge": "RidgeHashLDL",
    "bcldl": "BCLDL",
    "bctable": "BCTable",
    "mimlh": "MIMLH",
    "neural": "NeuralHashLDL",
    "classifier": "NeuralHashClassifier",
    "neural-bags": "NeuralHashMIML",
}


def _find_class(name: str) -> Any:
    modules = (import_module(f"{__name__}.{module}") for module in ("distributions", "neural", "bags"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __getattr__(name: str) -> Any:
    """Give the package an estimator's class, with scikit-learn's bases."""
    if name not in _CLASS_NAMES.values():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from streamhash.estimators.sklearn_bases import derive_from_sklearn

    derive_from_sklearn()
    return _find_class(name)


class _Methods(Mapping[str, "type[StoredEstimator]"]):
    def __getitem__(self, method: str) -> "type[StoredEstimator]":
        return getattr(streamhash, _CLASS_NAMES[method])

    # The names alone answer these, so they import no class.
    __contains__ = staticmethod(_CLASS_NAMES.__contains__)
    __iter__ = staticmethod(_CLASS_NAMES.__iter__)
    __len__ = staticmethod(_CLASS_NAMES.__len__)
    __repr__ = staticmethod(_CLASS_NAMES.__repr__)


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


def load(store: "Location", *, commit: int | None = None, storage_options: "Options" = None) -> "AnyEstimator":
    """Open a stored model. Its rows are read when a query first needs them.

    Parameters
    ----------
    store : path or URL
        Where `fit` or `save` wrote the model.
    commit : int, optional
        The number of a commit to open in place of the newest, as `history` shows it. It may be one of any store, so an
        index then gives a `HammingIndex`, and ingested data a `Dataset`.
    storage_options : dict, optional
        The settings of an object store, such as its `endpoint`. By default they come from the environment.

    Returns
    -------
    estimator
        A fitted model of the class that was stored. A user's subclass comes back as the class that it derives from.

    Raises
    ------
    FileNotFoundError
        If there is no store at that place.
    ValueError
        If the store holds an index or an ingested data set and no `commit` is given, or if there is no such commit.
    StoreError
        If the store is damaged, or needs a newer release.

    Examples
    --------
    >>> import tempfile
    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> store = f"{tempfile.mkdtemp()}/model.zarr"
    >>> model = sh.BCLDL(n_bits=8).fit(X, y, store=store)
    >>> loaded = sh.load(store)
    >>> loaded.predict([[1, 0]]).round(2).tolist()
    [[0.9, 0.1]]
    """
    from streamhash.estimators.base import restore  # these would slow the start of the command, which lists `methods`
    from streamhash.storage.manifest import DATASET, INDEX
    from streamhash.storage.store import Store

    opened = Store.open(store, storage_options, commit)
    kind, location = opened.snapshot.manifest.kind, opened.files.location
    if commit is not None and kind in (INDEX, DATASET):
        from streamhash.data.dataset import to_dataset
        from streamhash.data.history import all_examples_in

        if kind == DATASET:
            return cast(Any, to_dataset(all_examples_in(opened.snapshot), store=opened))
        return cast(Any, streamhash.HammingIndex.open(store, commit=commit, storage_options=storage_options))
    if kind == INDEX:
        raise ValueError(f"{location} holds an index, not a model. Open it with HammingIndex.open.")
    if kind == DATASET:
        raise ValueError(f"{location} holds ingested data, not a model. Open it with read.")
    if kind not in _CLASS_NAMES.values():  # a name from a store is never imported
        raise StoreError(f"{location} holds a {kind}, which this streamhash lacks. Upgrade it.")
    return restore(_find_class(kind), opened)
