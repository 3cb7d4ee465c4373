"""One handle for the upkeep of any store, which needs neither the store's estimator nor its weights."""

from copy import deepcopy
from typing import Any

from streamhash.data.ledger import files_in
from streamhash.index.cells.build import needs_compacting
from streamhash.index.upkeep import Upkeep
from streamhash.schema import Schema
from streamhash.storage.manifest import DATASET, INDEX, Manifest
from streamhash.storage.paths import Location, Options
from streamhash.storage.store import Store

_ADVICE = "Run compact, which would make searches quicker."
_TREATMENT = ("n_numbers", "numbers", "text", "categories", "missing", "text_width", "category_width")


class StoreHandle(Upkeep):
    """A commit of a model, an index or an ingested data set, opened to be described or looked after.

    Parameters
    ----------
    store : path or URL
        Where the store is.
    commit : int, optional
        The number of an earlier commit to open, as `history` shows it. By default it is the newest.
    storage_options : dict, optional
        The settings of an object store, such as its `endpoint`. By default they come from the environment.

    Examples
    --------
    >>> import tempfile
    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> store = f"{tempfile.mkdtemp()}/model.zarr"
    >>> model = sh.BCLDL(n_bits=8).fit(X, y, store=store)
    >>> sh.StoreHandle(store).info()["kind"]
    'BCLDL'
    """

    __module__ = "streamhash"

    _opens_any_kind = True

    def __init__(self, store: Location, *, commit: int | None = None, storage_options: Options = None) -> None:
        self._store = Store.open(store, storage_options, commit)

    def __repr__(self) -> str:
        return f"<StoreHandle: {self._store.snapshot.manifest.kind} at {self._store.files.location}>"

    def info(self) -> dict[str, Any]:
        """Describe the store, as `streamhash info --json` does.

        Returns
        -------
        dict
            It always has `kind`, `format`, `commit` and `files`. A store with rows has `rows` and `segments`, a model
            its `params` and what was `chosen`, and a store whose features are hashed or filled its `format_features`.
            A store with an index has its number of `cells`, the `uncovered_rows` that every search has to scan, and
            the `advice` to compact it if that would pay. A model that rows were added to has the `checks` of those.
            If the features have names, `columns` lists those of each kind.
        """
        manifest = self._store.snapshot.manifest
        fields: dict[str, Any] = {"kind": manifest.kind, "format": manifest.format}
        if manifest.features:
            fields["format_features"] = list(manifest.features)
        fields["commit"] = manifest.number
        if manifest.n_bits or manifest.kind == DATASET:
            fields |= {"rows": manifest.size, "segments": len(manifest.segments)}
            fields["deleted_rows"] = sum(segment.size - segment.live for segment in manifest.segments)
        if manifest.n_bits:
            fields |= {"n_bits": manifest.n_bits, "ids": manifest.id_kind}
            fields["cells"] = manifest.cells.directory.arrays["centres"].shape[0] if manifest.cells else 0
            fields["uncovered_rows"] = sum(segment.live for segment in manifest.uncovered())
            fields["advice"] = _ADVICE if needs_compacting(manifest) else None
        if manifest.kind != INDEX:
            fields |= _describe_model(manifest) if manifest.fitted else {"outline": manifest.schema.outline()[:4]}
            fields |= _describe_columns(manifest.schema)
        if manifest.checks:
            fields["checks"] = [check._asdict() for check in manifest.checks]
        fields["files"] = [version.location for version in files_in(self._store.snapshot.keys)] or None
        return fields


def _describe_model(manifest: Manifest) -> dict[str, Any]:
    assert manifest.fitted
    params, chosen = deepcopy(manifest.fitted.params), deepcopy(manifest.fitted.chosen)
    # A fit tunes the number of neighbours in any case, but one that the user has given is the one in use.
    if params.get("n_neighbors", "auto") != "auto" and "n_neighbors" in chosen:
        chosen["n_neighbors"] = params["n_neighbors"]
    fields = {"n_labels": manifest.schema.n_labels, "params": params}
    return fields | {"chosen": chosen} if chosen else fields


def _describe_columns(schema: Schema) -> dict[str, Any]:
    features, labels = schema.features, schema.labels
    assert features
    fields: dict[str, Any] = {"n_features": features.width, "feature_names": features.names}
    fields |= {"label_names": schema.label_names, "id_name": schema.ids and schema.ids.name}
    raw: dict[str, Any] = {"columns": features.kinds()}  # an array of plain numbers has none of these
    raw["tag_name" if labels and labels.are_tags else "class_name"] = labels and labels.column
    raw |= {"weight_name": schema.weights and schema.weights.name, "bag_name": schema.bag and schema.bag.name}
    if not features.are_plain:
        treatment = [(name, getattr(features, name)) for name in _TREATMENT]
        raw["treatment"] = {name: list(value) if isinstance(value, tuple) else value for name, value in treatment}
        if features.allows_gaps and not features.fills:
            raw["treatment"]["missing"] = "auto"
    return fields | {name: value for name, value in raw.items() if value}
