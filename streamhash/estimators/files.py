"""Fit on files, and add the files that a model does not have yet."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from streamhash.datasets import ingested
from streamhash.datasets.dataset import Added, Dataset, to_dataset
from streamhash.datasets.ledger import MOVED, Ledger, Origin
from streamhash.datasets.opening import open_all, require_labels, require_suitable, select_stored
from streamhash.datasets.requests import ReadOptions, for_model, make_request, with_roles
from streamhash.datasets.reruns import PROBED_IDS, SortedFiles, warn_of_repeats
from streamhash.estimators.base import StoredEstimator
from streamhash.formats.bad_rows import BadRowLog
from streamhash.formats.contents import Contents
from streamhash.formats.request import Request
from streamhash.formats.sources import Paths, Source, find_sources
from streamhash.formats.tables import EmptyFileError
from streamhash.formats.units import Unit, units_of
from streamhash.index.changes import note
from streamhash.index.ids import DEFAULT
from streamhash.settings import option
from streamhash.storage import log
from streamhash.storage.files import Files
from streamhash.storage.locations import Location, Options, open_files
from streamhash.storage.manifest import Manifest
from streamhash.storage.transaction import Transaction, require_generation

if TYPE_CHECKING:
    from streamhash.estimators.indexed import IndexedEstimator

logger = logging.getLogger(__name__)
Model = TypeVar("Model", bound=StoredEstimator)


def fit_files(
    estimator: Model | Callable[[Dataset], Model],
    paths: Paths,
    *,
    store: Location | None = None,
    overwrite: bool = False,
    storage_options: Options = None,
    **options: Any,
) -> Model:
    """Fit an estimator on data files, and note them so that its `add_files` skips them.

    A store that cannot be written is refused before any file is parsed.

    Parameters
    ----------
    estimator : estimator or callable
        The estimator to fit, or a function that is given the `Dataset` and returns one.
    paths : path, URL, glob or list of them
        Files, folders of files, or ingested data sets.
    store : path or URL, optional
        Where to keep the model. Without it, the model lives in memory.
    overwrite : bool, default=False
        Whether to replace a store that is there.
    storage_options : dict, optional
        The configuration of an object store, for the files and the store alike.
    **options
        How to parse the files, as for `read`: `labels`, `ids`, `separator` and so on.

    Returns
    -------
    estimator
        The same estimator, fitted.

    Examples
    --------
    >>> model = sh.fit_files(sh.RidgeHashLDL(), "exports", labels="stars_*", ids="film")
    >>> model.add_files("exports")
    Added(rows=0, files=0, skipped=2)
    """
    if isinstance(estimator, type) or not (isinstance(estimator, StoredEstimator) or callable(estimator)):
        raise TypeError(f"estimator must be a streamhash estimator, such as RidgeHashLDL(), but is {estimator!r}.")
    request = make_request("fit_files", options)
    transaction = Transaction.replacing(open_files(store, storage_options), overwrite)
    units = units_of(find_sources(paths, storage_options), request)
    contents = open_all(units, request, Ledger([]))
    request.bad_rows.report()
    require_labels(contents, units[0][0])
    model: Any = estimator if isinstance(estimator, StoredEstimator) else estimator(to_dataset(contents))
    require_suitable(contents, model)
    return model._fit(contents.features, contents.labels, contents.ids, transaction)


class _Addition(NamedTuple):
    """Files that go into a model in one commit. `source` is one of them, or the data set that has their rows."""

    source: Source
    origins: list[Origin]
    open: Callable[[], Contents]


def add_files(
    model: "IndexedEstimator", paths: Paths, replacing: bool, storage_options: Options, options: ReadOptions
) -> Added:
    """Do the work of `IndexedEstimator.add_files`."""
    store = model._opened
    before = store.newest()  # another process may have added some of the files
    manifest = require_generation(store.files, before.manifest, store.snapshot.manifest)
    store.move_to(before)

    request = make_request("add_files", options)
    if manifest.id_kind == DEFAULT and request.ids is None:  # the model numbers its rows itself
        request = with_roles(request, ["features", "labels"])
    request = for_model(request, manifest)
    ledger = Ledger(manifest.keys)
    additions = list(_additions(units_of(find_sources(paths, storage_options), request), request, ledger))
    files = SortedFiles(ledger, additions, lambda addition: addition.origins, retake=replacing)

    n_rows = n_files = 0
    probes = []
    for addition, origins in files.new:
        try:
            contents = addition.open()
        except EmptyFileError:  # it is not noted, so that it may still be filled
            if len(additions) == 1:
                raise
            continue
        require_labels(contents, addition.source)
        require_suitable(contents, model)
        keys = [origin.key for origin in origins if origin.key not in manifest.keys]
        added = model._add(contents.features, contents.labels, contents.ids, keys, replacing)
        logger.info("Added %d rows from %s", added, origins[0].location)
        if added:
            n_rows, n_files = n_rows + added, n_files + len(origins)
            if contents.ids and not replacing:
                probes.append(contents.ids.read(0, min(PROBED_IDS, added)).copy())

    if files.moved:
        note(store, {origin.key: [MOVED, 0] for origins in files.moved for origin in origins})
    flag = option("replace", True)
    warn_of_repeats(before.files, manifest.segments, probes, f"To update rows by their ids, add with {flag}.")
    advice = f"Put new rows in a new file, or pass {flag} to update rows by their ids."
    files.require_unchanged(store.files.location, advice)
    return Added(rows=n_rows, files=n_files, skipped=files.n_skipped)


def _additions(units: Sequence[Unit], request: Request, ledger: Ledger) -> Iterator[_Addition]:
    """List what could be added. An ingested data set stands for the files that it came from."""
    for unit in units:
        source = unit[0]
        if source.format != "store":
            yield _Addition(source, [ledger.origin_of(one) for one in unit], partial(_open_unit, unit, request))
            continue
        files = open_files(source.location, source.options)
        manifest = log.require_latest(files)
        for delivery in ingested.deliveries_in(files, manifest):
            yield _Addition(source, delivery.origins, partial(_open_delivery, files, manifest, delivery, request))


def _open_unit(unit: Unit, request: Request) -> Contents:
    """Each unit is a commit of its own, and so reports its own bad rows."""
    request = replace(request, bad_rows=BadRowLog(request.bad_rows.skip))
    contents = open_all([unit], request)
    request.bad_rows.report()
    return contents


def _open_delivery(files: Files, manifest: Manifest, delivery: ingested.Delivery, request: Request) -> Contents:
    contents = ingested.contents_of_segments(files, manifest, delivery.segments)
    return select_stored(contents, request, files.location)
