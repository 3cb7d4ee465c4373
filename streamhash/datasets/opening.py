"""Open each unit of files by its format, and join several as one data set."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.arrays.values import as_dense, as_features
from streamhash.datasets import ingested
from streamhash.datasets.ledger import Ledger
from streamhash.datasets.spool import Spool
from streamhash.formats.bad_rows import CheckedBlock, find_problems, split_off
from streamhash.formats.contents import Contents, join_contents, require_outline
from streamhash.formats.names import Names, join_names, match_names
from streamhash.formats.request import Expected, Request
from streamhash.formats.sources import Source
from streamhash.formats.tables import EmptyFileError, Table, TableBlock
from streamhash.formats.units import Unit, parse_unit
from streamhash.runtime.blocks import Column, cut
from streamhash.settings import option
from streamhash.storage import log
from streamhash.storage.locations import open_files

if TYPE_CHECKING:
    from streamhash.estimators.base import StoredEstimator


def open_unit(unit: Unit, request: Request, stream: bool = False) -> Contents | Table:
    """Open a unit with its columns in the expected order. `stream` asks for a table where a format could be either."""
    source = unit[0]
    if source.format == "store":
        files = open_files(source.location, source.options)
        return select_stored(ingested.contents_of(files, log.require_latest(files)), request, str(source))
    opened = parse_unit(unit, request, stream)
    if isinstance(opened, Table):
        return opened.in_order(request.expected)
    return _with_roles(opened, request).in_order(request.expected, str(source))


def select_stored(contents: Contents, request: Request, where: str) -> Contents:
    """Return what a request asks for of ingested rows, whose roles were settled when they went in."""
    contents = _with_roles(contents, request)
    features = _stored_names(contents.features, request.features, "features", where)
    labels = _stored_names(contents.labels, request.labels, "labels", where)
    return contents.select(features, labels, where).in_order(request.expected, where)


def _stored_names(reader: Reader | None, wanted: Names, role: str, where: str) -> list[str] | None:
    if not wanted or reader is None or not reader.names:
        return None
    return match_names(wanted, reader.names, role, f"the {role} of {where}")


def _with_roles(contents: Contents, request: Request) -> Contents:
    """Drop what was not asked for. The features then keep their number of rows, but have no columns."""
    features, labels, ids = contents
    if "features" not in request.roles:
        features = ArrayReader(np.empty((ids.shape[0] if ids else 0, 0)))
    return Contents(features, labels if "labels" in request.roles else None, ids if "ids" in request.roles else None)


def as_table(opened: Contents | Table, request: Request, where: str) -> Table:
    """Return rows as a stream of blocks that have been checked for bad rows."""
    if isinstance(opened, Table):
        return opened
    expected = opened.expected()
    numbered_by = "bag" if isinstance(opened.features, BagReader) else "row"
    blocks = request.bad_rows.good_rows(_checked_blocks(opened), where, numbered_by)
    return Table(where, expected.feature_names, expected.label_names, False, blocks, expected.id_name)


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


def open_all(units: Sequence[Unit], request: Request, ledger: Ledger | None = None) -> Contents:
    """Open units as one data set, and match the columns of later ones to those before them.

    The features' `file_keys` name the files behind any ingested data sets and, given a ledger, the other files too.
    """
    joiner = _Joiner(request)
    for unit in units:
        joiner.add(unit, ledger, is_last=unit is units[-1])
    return joiner.joined()


class _Joiner:
    """Gathers the rows of one unit after another. Tables of bags wait to the end, as a bag may span several."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._spool = Spool()
        self._opened: list[tuple[str, Contents]] = []
        self._bag_tables: list[Table] = []
        self._file_keys: list[str] = []

    def add(self, unit: Unit, ledger: Ledger | None, is_last: bool) -> None:
        """Take in a unit. One with no rows is passed over, unless there is nothing else."""
        where = str(unit[0])
        is_only = is_last and not self._opened and not self._bag_tables
        # A file is noted before it is read, so a change in between shows as a change and loses no row unseen.
        keys = [ledger.origin_of(source).key for source in unit if source.format != "store"] if ledger else []
        try:
            opened = open_unit(unit, self._request)
        except EmptyFileError:
            if is_only:
                raise
            return
        if isinstance(opened, Table) and opened.has_bags:
            self._bag_tables.append(opened)
            self._expect(Expected(0, opened.feature_names, opened.label_names, False))
            return
        if isinstance(opened, Contents):
            keys += opened.features.file_keys
        contents = self._readable(opened, where)
        if contents.features.shape[0] or is_only:
            self._append(where, contents)
            self._expect(contents.expected())
            self._file_keys += keys
        elif "features" not in self._request.roles:
            require_ids(contents, where)  # with no ids, its rows could not even be counted

    def _readable(self, opened: Contents | Table, where: str) -> Contents:
        """Arrays stay where they are, unless bad rows have to be dropped from them."""
        if isinstance(opened, Contents) and (not self._request.bad_rows.skip or isinstance(opened.features, BagReader)):
            return opened
        return self._spool.rows(as_table(opened, self._request, where))

    def _append(self, where: str, contents: Contents) -> None:
        if self._opened:
            first_place, first = self._opened[0]
            require_outline(contents.outline(), where, first.outline(), first_place)
        self._opened.append((where, contents))

    def _expect(self, found: Expected) -> None:
        """Settle the columns. Their names come from the first file that has any."""
        settled = self._request.expected or found
        expected = settled._replace(
            feature_names=settled.feature_names or found.feature_names,
            label_names=settled.label_names or found.label_names,
            id_name=settled.id_name or found.id_name,
        )
        self._request = replace(self._request, expected=expected)

    def joined(self) -> Contents:
        """Return all rows that were taken in."""
        if self._bag_tables:
            bags = self._spool.bags(self._bag_tables, self._request.wants_text_ids)
            self._append(self._bag_tables[0].where, _with_roles(bags, self._request))
        parts = [contents for _, contents in self._opened]
        joined = join_contents(parts)
        for reader, readers in zip(joined, zip(*parts, strict=True), strict=True):
            if reader:
                reader.names = next((one.names for one in readers if one.names), None)
        if isinstance(joined.features, BagReader):
            joined.features.inner.names = joined.features.names
        joined.features.file_keys = self._file_keys
        return joined


def require_labels(contents: Contents, source: Source) -> None:
    """Refuse data that has no labels."""
    if contents.labels is not None:
        return
    if source.format == "store":
        advice = f"Ingest its files again with {option('labels')} and {option('overwrite', True)}."
    else:
        advice = f"Name them with {option('labels')}."
    columns = f" Its columns are {join_names(contents.features.names)}." if contents.features.names else ""
    raise ValueError(f"Found no labels in {source}. {advice}{columns}")


def require_ids(contents: Contents, where: str) -> None:
    """Refuse data that has no ids."""
    if contents.ids is None:
        raise ValueError(f"Found no ids in {where}. Name them with {option('ids')}.")


def require_suitable(contents: Contents, estimator: "StoredEstimator") -> None:
    """Refuse bags for an estimator of single rows, and the reverse."""
    name, has_bags = type(estimator).__name__, isinstance(contents.features, BagReader)
    if has_bags and not estimator.takes_bags:
        raise ValueError(f"{name} takes single rows, but the data holds bags.")
    if estimator.takes_bags and not has_bags:
        raise ValueError(f"{name} takes bags. Name their column with {option('bag')}.")
