"""Open a stored model, whichever estimator wrote it."""

from typing import Any

from streamhash.errors import StoreError
from streamhash.estimator import StoredEstimator
from streamhash.index.store import Store
from streamhash.ldl.bcldl import BCLDL, BCTable
from streamhash.ldl.ridge import RidgeHashLDL
from streamhash.miml.mimlh import MIMLH
from streamhash.storage.locations import Location, Options

_ESTIMATORS: dict[str, type[StoredEstimator]] = {kind.__name__: kind for kind in (BCLDL, BCTable, RidgeHashLDL, MIMLH)}


def load(store: Location, *, storage_options: Options = None) -> Any:
    """Open the newest commit of a stored model. Rows are read when a query first needs them."""
    opened = Store.open(store, storage_options)
    description = opened.snapshot.manifest.model
    if description is None:
        raise ValueError(f"{opened.files.location} holds an index, not a model. Open it with HammingIndex.open.")
    if description["class"] == "Dataset":
        raise ValueError(f"{opened.files.location} holds ingested data, not a model.")
    if description["class"] not in _ESTIMATORS:
        raise StoreError(
            f"{opened.files.location} holds a {description['class']}, which this streamhash lacks. Upgrade it."
        )
    return _ESTIMATORS[description["class"]]._from_store(opened)
