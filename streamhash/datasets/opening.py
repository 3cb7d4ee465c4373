"""Open each source by its format, as arrays that are read in place or as a table that is streamed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from streamhash.arrays.bags import BagReader
from streamhash.arrays.names import folded, positions
from streamhash.arrays.readers import Reader
from streamhash.arrays.values import as_dense, as_features
from streamhash.datasets import ingested
from streamhash.datasets.spool import spool_bags, spool_rows
from streamhash.formats.choosing import choose_arrays
from streamhash.formats.contents import Contents, joined, require_outline
from streamhash.formats.hierarchies import Arrays, hdf5_arrays, zarr_arrays
from streamhash.formats.matlab import mat_arrays
from streamhash.formats.names import USUAL, match
from streamhash.formats.numpy_files import npy_arrays, npz_arrays
from streamhash.formats.request import Expected, Names, Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import EmptyFile, Piece, Table, problems, without
from streamhash.runtime.blocks import Column, cut
from streamhash.storage import log
from streamhash.storage.locations import open_files

_ARRAYS: dict[str, Callable[[Source], Arrays]] = {
    "zarr": zarr_arrays,
    "hdf5": hdf5_arrays,
    "npy": npy_arrays,
    "npz": npz_arrays,
    "mat": mat_arrays,
}
Unit = Sequence[Source]  # one source, or the .npy files that are the arrays of one data set


def units_of(sources: list[Source], request: Request) -> list[Unit]:
    """Files such as X.npy and y.npy belong together. Other files are parts, one after another."""
    stems = {folded(source.stem) for source in sources}
    named = (
        request.features or request.labels or not stems.isdisjoint(name for usual in USUAL.values() for name in usual)
    )
    together = named and len(stems) == len(sources) and all(source.format == "npy" for source in sources)
    return [sources] if together else [[source] for source in sources]


def open_unit(unit: Unit, request: Request, stream: bool = False) -> Contents | Table:
    """With the columns in the expected order. `stream` asks for a table where a format could be either."""
    opened = _open(unit, request, stream)
    if isinstance(opened, Contents):
        return opened.in_order(request.expected, str(unit[0]))
    return _in_order(opened, request.expected)


def _open(unit: Unit, request: Request, stream: bool) -> Contents | Table:
    source = unit[0]
    if source.format == "store":
        files = open_files(source.location, source.options)
        contents = ingested.contents_of(files, log.require_latest(files))
        features = _stored_names(contents.features, request.features, "features", source)
        labels = _stored_names(contents.labels, request.labels, "labels", source)
        contents = contents.in_order(Expected(0, features, labels, False), str(source))
        return contents if "labels" in request.roles else contents._replace(labels=None)
    if source.format in _ARRAYS:
        arrays = {name: reader for one in unit for name, reader in _ARRAYS[source.format](one).items()}
        return choose_arrays(arrays, request, " and ".join(map(str, unit)))
    if source.format == "parquet":
        from streamhash.formats.parquet import ParquetSource

        file = ParquetSource(source, request)
        in_place = file.layout.features and not (stream or file.layout.bag or request.faults.skip)
        return file.in_place() if in_place else file.table(request.faults)
    from streamhash.formats.arff import arff_table
    from streamhash.formats.csv_table import csv_table

    return (arff_table if source.format == "arff" else csv_table)(source, request)


def _stored_names(reader: Reader | None, wanted: Names, role: str, source: Source) -> list[str] | None:
    """The columns of an ingested data set that were asked for. Their roles were settled when they went in."""
    return match(wanted, reader.names, role, f"the {role} of {source}") if wanted and reader and reader.names else None


def _in_order(table: Table, expected: Expected | None) -> Table:
    for role, wanted in (("feature", expected.feature_names), ("label", expected.label_names)) if expected else ():
        names = getattr(table, f"{role}_names")
        if names and wanted and names != wanted:
            pieces = _selected(table.pieces, f"{role}s", positions(names, wanted, table.where))
            table = table._replace(pieces=pieces, **{f"{role}_names": wanted})  # type: ignore[arg-type]
    return table


def _selected(pieces: Iterator[Piece], role: str, columns: list[int]) -> Iterator[Piece]:
    return (piece._replace(**{role: getattr(piece, role)[:, columns]}) for piece in pieces)


def _pieces_of(contents: Contents, request: Request, where: str) -> Iterator[Piece]:
    """Arrays as checked pieces. Bags come as blocks of whole bags."""
    features, labels, _ = contents
    for start, stop in pairwise(cut([Column(reader, as_features) for reader in contents if reader])):
        piece = Piece(*(reader.read(start, stop) if reader else None for reader in contents))
        piece = piece._replace(labels=as_dense(piece.labels) if labels else None)
        if not isinstance(features, BagReader):
            bad = problems(piece, features.names, labels and labels.names, distributions=True)
        else:
            bags = piece.features
            wrong = problems(Piece(bags.instances), features.names, None, distributions=False)
            bad = {int(bags.offsets.searchsorted(row, "right")) - 1: problem for row, problem in wrong.items()}
        yield without(
            piece, bad, request.faults, f"{where} {'bag' if isinstance(features, BagReader) else 'row'}", start.__add__
        )


def as_table(opened: Contents | Table, request: Request, where: str) -> Table:
    if isinstance(opened, Table):
        return opened
    expected = opened.expected()
    pieces = _pieces_of(opened, request, where)
    return Table(where, expected.feature_names, expected.label_names, False, pieces, expected.id_name)


def _to_contents(opened: Contents | Table, request: Request, where: str) -> Contents:
    if isinstance(opened, Contents) and (not request.faults.skip or isinstance(opened.features, BagReader)):
        return opened
    return spool_rows(as_table(opened, request, where))


def open_all(units: Sequence[Unit], request: Request) -> Contents:
    """The units as one data set. Later ones are matched to the first."""
    parts: list[Contents] = []
    bag_tables: list[Table] = []
    for unit in units:
        try:
            opened = open_unit(unit, request)
        except EmptyFile:
            if parts or bag_tables or unit is not units[-1]:
                continue
            raise
        if isinstance(opened, Table) and opened.has_bags:
            bag_tables.append(opened)
            request = replace(
                request, expected=request.expected or Expected(0, opened.feature_names, opened.label_names, False)
            )
            continue
        part = _to_contents(opened, request, str(unit[0]))
        if not part.features.shape[0] and (parts or unit is not units[-1]):  # an empty file cannot show its kind of ids
            continue
        parts.append(part)
        require_outline(part.outline(), str(unit[0]), parts[0].outline(), str(units[0][0]))
        request = replace(request, expected=request.expected or parts[0].expected())
    if bag_tables:
        parts.append(spool_bags(bag_tables, request.wants_text_ids))
        require_outline(parts[-1].outline(), bag_tables[0].where, parts[0].outline(), "the data before it")
    return joined(parts)
