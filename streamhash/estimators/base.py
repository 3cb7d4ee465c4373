"""What every estimator shares: a store that holds its parameters, its names and its learned arrays.

They all work alike. A fit cuts its input into `Rows`, learns from `Rows.reduce`, and ends in `_publish`. A query
takes one snapshot of the store, and gives `map_rows` a job.
"""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.readers import Reader
from streamhash.arrays.values import as_features
from streamhash.errors import ConflictError, whole_number
from streamhash.index.copying import copy_store
from streamhash.index.snapshot import Snapshot
from streamhash.index.store import Store
from streamhash.index.writing import write_rows
from streamhash.runtime.blocks import Column
from streamhash.runtime.rows import Rows
from streamhash.storage.generation import NewGeneration
from streamhash.storage.groups import read_group, write_group
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.manifest import Manifest


def _plain(value: Any) -> Any:
    """A parameter as JSON holds it. A random generator is of no use after the fit, and becomes None."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state)
    return np.random.default_rng(whole_number("random_state", random_state, 0))


class StoredEstimator(BaseEstimator):
    """Fitted state lives in the store's commit alone, so one look at it gives a hash and rows that agree."""

    _store: Store

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_store")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.required = tags.target_tags.multi_output = True
        tags.target_tags.single_output = False
        return tags

    @property
    def _opened(self) -> Store:
        if not hasattr(self, "_store"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit, or load a stored model.")
        return self._store

    @classmethod
    def _from_store(cls, store: Store) -> Self:
        model = cls()
        model._adopt(store.snapshot)
        model._store = store
        return model

    def _adopt(self, snapshot: Snapshot) -> None:
        """Take on a generation's parameters, and read its weights before vacuum can remove them."""
        if (kind := snapshot.manifest.kind) != self._stored_name():
            raise ConflictError(
                f"{snapshot.files.location} now holds a {kind}, not a {self._stored_name()}. Load it afresh."
            )
        self._learned(snapshot)
        self.set_params(**snapshot.manifest.description["params"])

    @classmethod
    def _stored_name(cls) -> str:
        """The package's own class, which a user's subclass is stored as."""
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith("streamhash."))

    def _check_params(self) -> Any:
        """Refuse bad parameters."""
        raise NotImplementedError

    def _rebuild(self, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
        """The function that was learned, from what was stored of it."""
        raise NotImplementedError

    def _learned(self, snapshot: Snapshot) -> Any:
        def rebuild() -> Any:
            assert snapshot.manifest.weights
            return self._rebuild(snapshot.manifest.description, read_group(snapshot.files, snapshot.manifest.weights))

        return snapshot.for_generation(rebuild)

    def _params(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in self.get_params().items()}

    def _publish(
        self, target: NewGeneration, rows: Rows, manifest: Manifest, learned: Any, chosen: dict[str, Any]
    ) -> Self:
        """End a fit: commit what was learned and chosen and, if the manifest has an index, the rows' codes."""
        features, labels = (rows.columns[name].reader for name in ("features", "labels"))
        description = {
            "class": self._stored_name(),
            "params": self._params(),
            "n_features": features.shape[1],
            "feature_names": features.names,
            "label_names": labels.names,
            "id_name": rows.columns["ids"].reader.name if "ids" in rows.columns else None,
            "chosen": chosen,
        }
        with target.writing() as stamp:
            if manifest.n_bits:
                manifest = manifest.appended(write_rows(rows, learned, target.files, stamp, manifest))
            weights = write_group(target.files, "weights", stamp, learned.arrays())
        self._use(Store(target.files, target.publish(replace(manifest, model=description, weights=weights))))
        return self

    def _use(self, store: Store) -> None:
        self._learned(store.snapshot)
        self._store = store

    def save(self, store: Location, *, overwrite: bool = False, storage_options: Options = None) -> Self:
        """Write a copy of the model to a path or URL. The model uses the copy from then on."""
        if store is None:
            raise TypeError("save needs a path or a URL.")
        description = self._description | {"params": self._params()}
        self._use(copy_store(self._opened, NewGeneration(open_files(store, storage_options), overwrite), description))
        return self

    @property
    def _description(self) -> dict[str, Any]:
        return self._opened.snapshot.manifest.description

    @property
    def n_features_in_(self) -> int:
        """The number of features that the model was fitted on."""
        return self._description["n_features"]

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The features' names. Present only if they had names."""
        if self._description["feature_names"] is None:
            raise AttributeError("The features that this model was fitted on had no names.")
        return np.array(self._description["feature_names"], object)

    @property
    def label_names_(self) -> list[str] | None:
        """The labels' names, or None if they had none."""
        return self._description["label_names"]


def require_features(snapshot: Snapshot, reader: Reader, name: str) -> None:
    expected = snapshot.manifest.description["n_features"]
    if reader.shape[1] != expected:
        model = "The model" if snapshot.files.in_memory else snapshot.files.location
        raise ValueError(f"{model} was fitted on {expected} features, but {name} have {reader.shape[1]}.")


def fitted_features(snapshot: Snapshot, array: Any, name: str) -> Column:
    """Rows for a fitted model. Where both sides have names, columns are matched by name."""
    reader = as_matrix(array, "features", snapshot.manifest.description["feature_names"])
    require_features(snapshot, reader, name)
    return Column(reader, as_features)
