"""Open data files as one lazy data set, or copy them into one store."""

from typing import Any

from streamhash.datasets.dataset import Dataset, to_dataset
from streamhash.datasets.ingestion import Ingestion
from streamhash.datasets.opening import open_all
from streamhash.formats.bad_rows import BadRowLog
from streamhash.formats.names import Names
from streamhash.formats.request import Request
from streamhash.formats.sources import Paths, find_sources
from streamhash.formats.units import units_of
from streamhash.storage.locations import Location, Options, open_files


def read(
    path: Paths,
    *,
    features: Names = None,
    labels: Names = None,
    ids: Names = None,
    bag: Names = None,
    separator: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    text_ids: bool = False,
    skip_bad_rows: bool = False,
    storage_options: Options = None,
) -> Dataset:
    """Open a file, URL, folder, glob or list of files as one lazy data set.

    `features`, `labels`, `ids` and `bag` name arrays or columns, by a name, a glob or a list of them. They are
    needed only where a file does not use the usual names. `separator`, `decimal`, `thousands`, `encoding` and
    `header` settle what a text file leaves open. `text_ids` reads ids as strings even if they look like
    integers. `skip_bad_rows` drops bad rows with a warning, where by default the first is an error.
    """
    request = Request(
        features, labels, ids, bag, separator, decimal, thousands, encoding, header, text_ids, BadRowLog(skip_bad_rows)
    )
    contents = open_all(units_of(find_sources(path, storage_options), request), request)
    request.bad_rows.report()
    return to_dataset(contents)


def ingest(
    sources: Paths,
    store: Location,
    *,
    overwrite: bool = False,
    skip_bad_rows: bool = False,
    storage_options: Options = None,
    **options: Any,
) -> Dataset:
    """Stream files into one Zarr data set, and return all that it holds. It takes the arguments of `read`.

    Each file is added whole or not at all. A rerun skips the files that are in, and adds the new ones. A file
    that has changed since is a `ValueError`, raised after the others are in. `overwrite` starts afresh.
    """
    if store is None:
        raise TypeError("ingest needs the path or URL of a store.")
    if unknown := set(options) - set(read.__kwdefaults__ or ()):
        raise TypeError(f"ingest() got an unexpected keyword argument {min(unknown)!r}")
    ingestion = Ingestion(
        open_files(store, storage_options), Request(**options, bad_rows=BadRowLog(skip_bad_rows)), overwrite
    )
    ingestion.run(find_sources(sources, storage_options))
    return to_dataset(ingestion.contents())
