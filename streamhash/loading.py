"""Open a stored model, whichever estimator wrote it."""

from typing import Any

from streamhash.errors import StoreError
from streamhash.estimators.base import StoredEstimator
from streamhash.index.store import Store
from streamhash.ldl.bcldl import BCLDL, BCTable
from streamhash.ldl.ridge import RidgeHashLDL
from streamhash.miml.mimlh import MIMLH
from streamhash.storage.locations import Location, Options
from streamhash.storage.manifest import DATASET, INDEX

_ESTIMATORS: dict[str, type[StoredEstimator]] = {kind.__name__: kind for kind in (BCLDL, BCTable, RidgeHashLDL, MIMLH)}


def load(store: Location, *, storage_options: Options = None) -> Any:
    """Open the newest commit of a stored model. Rows are read when a query first needs them."""
    opened = Store.open(store, storage_options)
    kind, location = opened.snapshot.manifest.kind, opened.files.location
    if kind == INDEX:
        raise ValueError(f"{location} holds an index, not a model. Open it with HammingIndex.open.")
    if kind == DATASET:
        raise ValueError(f"{location} holds ingested data, not a model.")
    if kind not in _ESTIMATORS:
        raise StoreError(f"{location} holds a {kind}, which this streamhash lacks. Upgrade it.")
    return _ESTIMATORS[kind]._from_store(opened)
