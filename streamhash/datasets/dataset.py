"""What `read` and `ingest` return."""

from dataclasses import dataclass, field
from typing import Any

from streamhash.arrays.bags import BagReader
from streamhash.arrays.types import ArrayLike
from streamhash.datasets.bags import Bags
from streamhash.formats.contents import Contents
from streamhash.formats.request import Expected
from streamhash.runtime.planner import to_dask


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
    """

    rows: int
    files: int
    skipped: int


@dataclass(frozen=True)
class Dataset:
    """Lazy arrays with one row for each example. Whatever the data lacks is None.

    Attributes
    ----------
    features : Dask array of shape (n_rows, n_features), or Bags
        Dense or sparse, as the files have them.
    labels : Dask array of shape (n_rows, n_labels)
        As the files have them. An estimator normalises them.
    ids : Dask array of shape (n_rows,)
        Integers or strings.
    feature_names, label_names : list of str
        The names of the columns. Features that were hashed or filled have none.
    weights : Dask array of shape (n_rows,)
        How much each row counts. Pass them to `fit` as `sample_weight`.
    column_options : dict
        Those of `text`, `categories`, `missing`, `classes` and `weights` that the columns were read with.
    added : Added
        What the call of `ingest` that returned this data set added and skipped.
    """

    features: ArrayLike
    labels: ArrayLike = None
    ids: ArrayLike = None
    feature_names: list[str] | None = None
    label_names: list[str] | None = None
    weights: ArrayLike = field(default=None, kw_only=True)
    column_options: dict[str, Any] | None = field(default=None, kw_only=True)
    added: Added | None = field(default=None, kw_only=True, repr=False, compare=False)


def to_dataset(contents: Contents, added: Added | None = None) -> Dataset:
    """Show readers to the user as lazy arrays. Features that were not asked for have no columns, and become None."""
    features: ArrayLike = None
    if isinstance(contents.features, BagReader):
        features = Bags(to_dask(contents.features.inner), contents.features.offsets)
    elif contents.features.shape[1]:
        features = to_dask(contents.features)
    labels, ids, weights = (to_dask(reader) if reader else None for reader in contents[1:])
    names, options = (contents.features.names, contents.label_names), _column_options(contents.expected())
    return Dataset(features, labels, ids, *names, weights=weights, column_options=options, added=added)


def _column_options(columns: Expected) -> dict[str, Any] | None:
    options: dict[str, Any] = {}
    if treatment := columns.treatment:
        options = {"text": list(treatment.text), "categories": list(treatment.categories)}
        options["missing"] = "fill" if treatment.fills else None
    options |= {"classes": columns.class_name, "weights": columns.weight_name}
    return {name: value for name, value in options.items() if value} or None
