"""A hash function, an index of the training rows, and predictions from Hamming neighbours."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from streamhash import metrics
from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.values import as_distributions, as_features
from streamhash.errors import whole_number
from streamhash.estimators.base import StoredEstimator, fitted_features
from streamhash.hashing.linear import HashFunction, linear_from_arrays
from streamhash.index import changes
from streamhash.index.hamming import FollowingIndex, HammingIndex
from streamhash.index.ids import known_ids, with_ids
from streamhash.index.queries import MeanLabels, Nearest
from streamhash.index.snapshot import Snapshot
from streamhash.index.upkeep import Upkeep
from streamhash.index.writing import rows_to_store
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.lazy import with_names
from streamhash.runtime.process import single_blas
from streamhash.runtime.results import Mapped, RowJob, map_rows
from streamhash.runtime.rows import Rows
from streamhash.storage.generation import NewGeneration
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.manifest import Manifest


class HashedLDL(StoredEstimator, Upkeep):
    n_bits: int

    def _check_params(self) -> int:
        """Refuse bad parameters. Returns about how many passes learning takes."""
        raise NotImplementedError

    def _learn(self, rows: Rows) -> tuple[HashFunction, dict[str, Any]]:
        """The hash function, and whatever settings were chosen from the data."""
        raise NotImplementedError

    def _neighbours(self, snapshot: Snapshot) -> int:
        raise NotImplementedError

    def _rebuild(self, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> HashFunction:
        return linear_from_arrays(arrays)

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        ids: Any = None,
        store: Location | None = None,
        overwrite: bool = False,
        storage_options: Options = None,
    ) -> Self:
        """Learn a hash function from features X and label distributions y, and index every row.

        Label rows may be shares, percentages or counts. `ids` are integers or strings, and by default count up
        from 0. `store` is a path or URL; without it the model lives in memory.
        """
        return self._fit(X, y, ids, NewGeneration(open_files(store, storage_options), overwrite))

    def _fit(self, X: Any, y: Any, ids: Any, target: NewGeneration, file_keys: Sequence[str] = ()) -> Self:
        passes = self._check_params()
        features, labels = as_matrix(X, "features"), as_matrix(y, "labels")
        columns = {"features": Column(features, as_features), "labels": Column(labels, as_distributions)}
        columns, id_kind = with_ids(columns, ids)
        # The files are noted so that `streamhash add` skips them.
        keys = {key: ["fit", 0] for key in file_keys or features.file_keys}
        manifest = Manifest(n_bits=int(self.n_bits), n_labels=labels.shape[1], id_kind=id_kind, keys=keys)
        with rows_to_store(columns, manifest) as rows, progress.progress("Fitting", passes + 1), single_blas():
            if not rows.n:
                raise ValueError("features have 0 rows, and a fit needs at least 1.")
            return self._publish(target, rows, manifest, *self._learn(rows))

    def add(self, X: Any, y: Any, *, ids: Any = None, key: str | None = None, replace: bool = False) -> int:
        """Index more rows with the hash function as it is, in one commit, and return how many.

        `replace` drops the older rows with those `ids`. A `key` names the change: repeating it does nothing
        and returns 0.
        """
        return self._add(X, y, ids, [] if key is None else [key], replace)

    def _add(self, X: Any, y: Any, ids: Any, keys: list[str], replace: bool) -> int:
        store = self._opened
        snapshot = store.snapshot
        features = fitted_features(snapshot, X, "the new rows")
        labels = as_matrix(y, "labels", self.label_names_)
        if labels.shape[1] != snapshot.manifest.n_labels:
            raise ValueError(
                f"The model has {snapshot.manifest.n_labels} labels, but the new rows have {labels.shape[1]}."
            )
        columns = {"features": features, "labels": Column(labels, as_distributions)}
        return changes.add(store, snapshot, columns, self._learned(snapshot), ids, keys, replace)

    def _predictor(self, snapshot: Snapshot) -> RowJob:
        return MeanLabels(snapshot, self._learned(snapshot), self._neighbours(snapshot))

    def predict(self, X: Any) -> Any:
        """One distribution for each row: a Dask array if X is lazy, else a NumPy array."""
        snapshot = self._opened.snapshot
        (predicted,) = map_rows(fitted_features(snapshot, X, "the queries"), self._predictor(snapshot), "Predicting")
        return with_names(predicted, snapshot.manifest.description["label_names"])

    def transform(self, X: Any) -> Any:
        """The rows' codes, as uint64 of shape (n, ⌈n_bits / 64⌉)."""
        snapshot = self._opened.snapshot
        job = Mapped(self._learned(snapshot), -(-snapshot.manifest.n_bits // 64), np.uint64)
        return map_rows(fitted_features(snapshot, X, "the queries"), job, "Encoding")[0]

    def kneighbors(self, X: Any, n_neighbors: int | None = None) -> tuple[Any, Any]:
        """The `(distances, ids)` of each row's nearest stored rows: nearest first, then in order of addition."""
        snapshot = self._opened.snapshot
        k = self._neighbours(snapshot) if n_neighbors is None else whole_number("n_neighbors", n_neighbors, 1)
        job = Nearest(snapshot, self._learned(snapshot), k)
        distances, ids = map_rows(fitted_features(snapshot, X, "the queries"), job, "Searching")
        return distances, ids

    def score(self, X: Any, y: Any) -> float:
        """The mean intersection of true and predicted distributions, from 0 to 1."""
        return metrics.intersection(as_matrix(y, "labels", self.label_names_), self.predict(X))

    def get(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """The `(codes, labels)` of stored rows, each with one more axis than `ids`.

        Labels are normalised. Where several rows share an id, this gives the newest.
        """
        snapshot = self._opened.snapshot
        return snapshot.get(known_ids(ids, snapshot.manifest.id_kind))

    def refresh(self) -> None:
        """Move to the newest commit, hash function and rows together. Queries under way are not disturbed."""
        store = self._opened
        newest = store.newest()
        if newest.manifest.generation != store.snapshot.manifest.generation:
            self._adopt(newest)
        store.move_to(newest)

    @property
    def index_(self) -> HammingIndex:
        """A read-only index of the stored rows, which follows the model."""
        check_is_fitted(self)
        return FollowingIndex(self)
