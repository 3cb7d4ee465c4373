"""Open each source by its format, as arrays that are read in place or as a table that is streamed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from streamhash.arrays.bags import BagReader
from streamhash.arrays.readers import Reader
from streamhash.arrays.values import as_dense, as_features
from streamhash.datasets import ingested
from streamhash.datasets.spool import spool_bags, spool_rows
from streamhash.formats.bad_rows import CheckedBlock, find_problems, split_off
from streamhash.formats.contents import Contents, join_contents, require_outline
from streamhash.formats.names import Names, match_names
from streamhash.formats.request import Expected, Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import EmptyFileError, Table, TableBlock
from streamhash.formats.units import Unit, parse_unit
from streamhash.runtime.blocks import Column, cut
from streamhash.storage import log
from streamhash.storage.locations import open_files


def open_unit(unit: Unit, request: Request, stream: bool = False) -> Contents | Table:
    """With the columns in the expected order. `stream` asks for a table where a format could be either."""
    opened = _open_store(unit[0], request) if unit[0].format == "store" else parse_unit(unit, request, stream)
    if isinstance(opened, Contents):
        return opened.in_order(request.expected, str(unit[0]))
    return opened.in_order(request.expected)


def _open_store(source: Source, request: Request) -> Contents:
    files = open_files(source.location, source.options)
    contents = ingested.contents_of(files, log.require_latest(files))
    features = _stored_names(contents.features, request.features, "features", source)
    labels = _stored_names(contents.labels, request.labels, "labels", source)
    contents = contents.select(features, labels, str(source))
    return contents if "labels" in request.roles else contents._replace(labels=None)


def _stored_names(reader: Reader | None, wanted: Names, role: str, source: Source) -> list[str] | None:
    """The columns of an ingested data set that were asked for. Their roles were settled when they went in."""
    return (
        match_names(wanted, reader.names, role, f"the {role} of {source}")
        if wanted and reader and reader.names
        else None
    )


def _checked_blocks(contents: Contents) -> Iterator[CheckedBlock]:
    """Read and check arrays a block at a time. Bags come as blocks of whole bags."""
    features, labels, ids = contents
    for start, stop in pairwise(cut([Column(reader, as_features) for reader in contents if reader])):
        block = TableBlock(
            features.read(start, stop),
            as_dense(labels.read(start, stop)) if labels else None,
            ids.read(start, stop) if ids else None,
        )
        if isinstance(features, BagReader):
            bags = block.features
            wrong = find_problems(TableBlock(bags.instances), features.names, None, distributions=False)
            problems = {int(bags.offsets.searchsorted(row, "right")) - 1: problem for row, problem in wrong.items()}
        else:
            problems = find_problems(block, features.names, contents.label_names, distributions=True)
        yield split_off(block, problems, range(start, stop))


def as_table(opened: Contents | Table, request: Request, where: str) -> Table:
    if isinstance(opened, Table):
        return opened
    expected = opened.expected()
    unit = "bag" if isinstance(opened.features, BagReader) else "row"
    blocks = request.bad_rows.good_rows(_checked_blocks(opened), where, unit)
    return Table(where, expected.feature_names, expected.label_names, False, blocks, expected.id_name)


def _to_contents(opened: Contents | Table, request: Request, where: str) -> Contents:
    if isinstance(opened, Contents) and (not request.bad_rows.skip or isinstance(opened.features, BagReader)):
        return opened
    return spool_rows(as_table(opened, request, where))


def open_all(units: Sequence[Unit], request: Request) -> Contents:
    """The units as one data set. Later ones are matched to the first."""
    parts: list[Contents] = []
    bag_tables: list[Table] = []
    for unit in units:
        try:
            opened = open_unit(unit, request)
        except EmptyFileError:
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
    return join_contents(parts)
