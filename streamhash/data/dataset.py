"""What `read` and `ingest` return."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.blocks import ArrayLike
from streamhash.arrays.ids import id_kind_of
from streamhash.arrays.inputs import as_reader, lineage_of
from streamhash.data.bags import Bags, to_bags
from streamhash.data.history import all_examples_in, require_stored_ids
from streamhash.display import Facts, as_html, as_text, columns_in_words
from streamhash.index.upkeep import Upkeep
from streamhash.schema import CELL_KINDS, Field, Origin, Schema
from streamhash.storage.files import Files
from streamhash.storage.log import commit_numbers
from streamhash.storage.paths import Location, Options, open_files
from streamhash.storage.remote import is_url
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import Store, store_of
from streamhash.tables.examples import ROLES, Examples, features_in, labels_in

_Select = Callable[[Examples], Examples]


@dataclass(frozen=True, kw_only=True)
class Added:
    """What one call of `ingest` or `add_files` took in.

    Attributes
    ----------
    rows : int
        The number of rows, or of bags, that were added.
    files : int
        The number of files that they came from.
    skipped : int
        The number of files that were in already.
    replaced : int
        How many of the rows that `ingest` added took the place of stored ones, as a correction or with more votes.
    erased : int
        How many rows were left out, since their ids have been deleted.
    """

    __module__ = "streamhash"

    rows: int
    files: int
    skipped: int
    replaced: int = field(default=0, repr=False, compare=False)
    erased: int = field(default=0, repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Dataset(Upkeep):
    """Lazy arrays with one row for each example. Whatever the data lacks is None.

    The methods are for an ingested data set, as `ingest` returns it or as `read` opens it. The arrays show one commit,
    and move on with each change that is made through this object.

    Attributes
    ----------
    features : Dask array of shape (n_rows, n_features), or Bags
        Dense or sparse, as the files have them.
    labels : Dask array of shape (n_rows, n_labels)
        As the files have them, but sparse if they are more than 32 classes or tags. An estimator normalises them.
    ids : Dask array of shape (n_rows,)
        Integers or strings.
    feature_names, label_names : list of str
        The names of the columns. Features that were hashed or filled have none.
    weights : Dask array of shape (n_rows,)
        How much each row counts. Pass them to `fit` as `sample_weight`.
    groups : Dask array of shape (n_rows,)
        Which rows belong together. Pass them to `evaluate`.
    column_options : dict
        The `text`, `categories`, `dates`, `missing`, `classes`, `tags`, `raters` and `weights`, as given or found.
    added : Added
        What the call of `ingest` that returned this data set added and skipped.

    Examples
    --------
    >>> import pandas as pd
    >>> import streamhash as sh
    >>> table = pd.DataFrame({"id": range(40), "x": [0, 1] * 20, "label_a": [9, 2] * 20, "label_b": [1, 8] * 20})
    >>> data = sh.read(table, ids="id")
    >>> data.feature_names, data.label_names
    (['x'], ['label_a', 'label_b'])
    >>> data.labels[:2].compute().tolist()
    [[9.0, 1.0], [2.0, 8.0]]
    """

    __module__ = "streamhash"

    features: ArrayLike
    labels: ArrayLike = None
    ids: ArrayLike = None
    feature_names: list[str] | None = None
    label_names: list[str] | None = None
    weights: ArrayLike = field(default=None, kw_only=True)
    groups: ArrayLike = field(default=None, kw_only=True)
    column_options: dict[str, Any] | None = field(default=None, kw_only=True)
    added: Added | None = field(default=None, kw_only=True, repr=False, compare=False)

    def __repr__(self) -> str:
        return as_text("Dataset", _facts_of(self))

    def _repr_html_(self) -> str:
        return as_html("Dataset", _facts_of(self))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the arrays alone."""
        return {name: value for name, value in vars(self).items() if name not in ("_store", "_select")}

    @property
    def _opened(self) -> Store:
        if not hasattr(self, "_store"):
            raise ValueError(
                "This Dataset is not one ingested data set. Ingest its files, and use what ingest returns, or read "
                "the store by its path."
            )
        return self._store

    def _moved_on(self, earlier: Snapshot) -> None:
        vars(self).update(vars(to_dataset(vars(self)["_select"](all_examples_in(self._store.snapshot)), self.added)))

    def delete(self, ids: ArrayLike) -> int:
        """Delete every row that has one of the ids, in one commit. No file brings it back until `restore`.

        The row stays on disk until `compact` and then `vacuum`, and in a model until that model's `sync`.

        Parameters
        ----------
        ids : array of integers or strings
            Ids that no row has are ignored.

        Returns
        -------
        int
            The number of rows that were deleted.
        """
        store = self._opened
        require_stored_ids(store.snapshot, "delete")
        earlier, n_deleted = store.snapshot, store.delete(ids)
        self._moved_on(earlier)
        return n_deleted


def to_dataset(
    examples: Examples, added: Added | None = None, store: Store | None = None, select: _Select = lambda stored: stored
) -> Dataset:
    """Show examples to the user as lazy arrays.

    If they are what `select` picks from the `store` of an ingested data set, the result can change that data set.
    """
    from streamhash.runtime.lazy import to_dask  # dask.array is slow to import

    schema, reader, beside = examples.schema, examples.features, Origin(position=examples.origin.position)
    features: ArrayLike = None
    if isinstance(reader, BagReader):
        features = to_bags(reader, Schema(schema.features, bag=schema.bag), examples.origin)
    elif schema.features:
        features = to_dask(reader, Schema(schema.features), examples.origin)
    labels = examples.labels and to_dask(examples.labels, Schema(labels=schema.labels), beside)
    others: Any = {role: to_dask(one, origin=beside) for role in ROLES[2:] if (one := getattr(examples, role))}
    names: Any = {"feature_names": reader.names, "label_names": schema.label_names}
    dataset = Dataset(features, labels, **others, **names, column_options=_column_options(schema), added=added)
    if store:
        vars(dataset).update(_store=store, _select=select)
    return dataset


def store_behind(dataset: Dataset) -> Store | None:
    """Return the store that a `Dataset` shows, if it is one ingested data set."""
    return vars(dataset).get("_store")


def files_of(data: Dataset | Location, storage_options: Options) -> Files:
    """Return the files of an ingested data set, which is given as an object or by its place."""
    if isinstance(data, Dataset):
        return store_of(data).files
    if not isinstance(data, str | os.PathLike):
        raise TypeError(f"data must be an ingested Dataset, or its path or URL, not {type(data).__name__}.")
    files = open_files(data, storage_options)
    if (not is_url(files.location) and os.path.isfile(data)) or not commit_numbers(files):
        raise FileNotFoundError(f"There is no ingested data set at {files.location}. Ingest its files first.")
    return files


def schema_of(dataset: Dataset) -> Schema:
    """Return the columns that other files must have to go with a `Dataset`, which a user may have put together."""
    if store := store_behind(dataset):
        return store.snapshot.schema
    if dataset.features is None:
        raise ValueError("like must have features, but this Dataset was read without them.")
    rows = dataset.features.instances if isinstance(dataset.features, Bags) else dataset.features
    given = dataset.labels, dataset.ids, dataset.weights
    labels, ids, weights = (None if array is None else as_reader(array, "like") for array in given)
    return Schema(
        features_in(as_reader(rows, "features"), lineage_of(rows).schema),
        labels_in(labels, lineage_of(dataset.labels).schema) if labels else None,
        Field(ids.name, id_kind_of(ids.dtype)) if ids else None,
        Field(weights.name) if weights else None,
        lineage_of(rows).schema.bag,
    )


def _column_options(schema: Schema) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    if features := schema.features:
        options = {kind: list(getattr(features, kind)) for kind in CELL_KINDS}
        options["missing"] = "fill" if features.fills else None
    if labels := schema.labels:
        options["tags" if labels.are_tags else "classes"] = labels.column
    options |= {"weights": schema.weights and schema.weights.name, "raters": schema.raters}
    return {name: value for name, value in options.items() if value} or None


def _facts_of(data: Dataset) -> Facts:
    """Describe a data set from the shapes of its arrays, so that no row is read."""
    facts, features = {}, data.features
    if isinstance(features, Bags):
        facts["bags"] = f"{len(features):,}, with {features.offsets[-1]:,} instances"
        features = features.instances
    else:
        n_rows = _shape(data.ids if features is None else features)[0]
        facts["rows"] = "not yet counted" if np.isnan(n_rows) else f"{n_rows:,}"
    if features is not None:
        made_as = lineage_of(features).schema.features
        plain = columns_in_words(_shape(features)[-1], data.feature_names)
        facts["features"] = made_as.in_words() if made_as and not made_as.are_plain else plain
    if data.labels is not None:
        facts["labels"] = columns_in_words(_shape(data.labels)[-1], data.label_names)
    if others := [name for name in ("ids", "weights", "groups") if getattr(data, name) is not None]:
        facts["also"] = ", ".join(others)
    if store := store_behind(data):
        facts |= {"store": store.files.location, "commit": str(store.snapshot.manifest.number)}
    return facts


def _shape(array: ArrayLike) -> tuple[int, ...]:
    """Users may build a `Dataset` of their own, from lists too."""
    return array.shape if hasattr(array, "shape") else (len(array or ()),)
