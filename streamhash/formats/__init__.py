"""One parser for each file format. Files are sorted into units, each of which holds whole rows and has one parser."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import NamedTuple

from streamhash.arrays.blocks import ArrayLike
from streamhash.arrays.inputs import is_frame
from streamhash.formats.array_files import StoredArrays, open_arrays
from streamhash.formats.hierarchies import hdf5_arrays, zarr_arrays
from streamhash.formats.matlab import mat_arrays
from streamhash.formats.numpy_files import npy_arrays, npz_arrays
from streamhash.formats.sources import Paths, Source, find_sources
from streamhash.schema import folded
from streamhash.storage.paths import Options
from streamhash.tables.examples import Examples, Stream
from streamhash.tables.options import ReadOptions, ReadState
from streamhash.tables.roles import DEFAULT_NAMES, SINGULAR_NAMES

Unit = Sequence[Source]  # one source, or .npy files such as X.npy and y.npy that describe the same rows

# Each function lists a file's arrays, and puts what must stay open until they are opened on the stack.
_ARRAY_FORMATS = {"zarr": zarr_arrays, "hdf5": hdf5_arrays, "npy": npy_arrays, "npz": npz_arrays, "mat": mat_arrays}
_ROLE_OF_NAME = {name: role for role, names in DEFAULT_NAMES.items() for name in names}
_ROLE_OF_WORD = _ROLE_OF_NAME | {name: role for role, name in SINGULAR_NAMES.items()}


class Units(NamedTuple):
    """The units of some rows, and those of the votes for them."""

    rows: Sequence[Unit]
    votes: Sequence[Unit] = ()

    @property
    def are_long(self) -> bool:
        """Whether the rows are the votes, each with the columns of its item."""
        return self.rows is self.votes

    @property
    def first(self) -> Source:
        """The source by which messages call the rows."""
        return self.rows[0][0]


def find_units(
    data: Paths | ArrayLike, options: ReadOptions, storage_options: Options = None, without: str | None = None
) -> Units:
    """Find the files of the rows and those of `labels_from`. A frame is a unit too.

    `without` is the location of a store that is being written, which may lie among the files.
    """
    given = options.labels_from
    votes = [] if given is None else find_sources(given, storage_options, "the frame of labels")
    sources = [source for source in find_sources(data, storage_options, besides=votes) if source.location != without]
    sources = [source for source in sources if source not in votes] or sources  # one folder may hold both
    return Units(_units_of(sources, options), _units_of(votes, options) if votes else ())


def require_files(caller: str, *data: Paths | ArrayLike) -> None:
    """Refuse a frame where a rerun has to know what it has taken in."""
    if any(map(is_frame, data)):
        raise TypeError(f"{caller} takes files, so that a rerun can skip them, and not a frame. Save it as Parquet.")


def _units_of(sources: list[Source], options: ReadOptions) -> list[Unit]:
    """Keep files such as X.npy and y.npy together. Any other file is a unit of its own."""
    if all(source.format == "npy" for source in sources):
        if _belong_together(sources, options):
            return [sources]
        folders: dict[PurePosixPath, list[Source]] = {}
        for source in sources:
            folders.setdefault(PurePosixPath(source.location).parent, []).append(source)
        if all(_names_tell_roles(files) and _belong_together(files, options) for files in folders.values()):
            return list(folders.values())
    return [[source] for source in sources]


def _belong_together(sources: list[Source], options: ReadOptions) -> bool:
    stems = {folded(source.stem) for source in sources}
    if len(stems) < len(sources):
        return False
    return bool(options.features or options.labels or stems & _ROLE_OF_NAME.keys()) or _names_tell_roles(sources)


def _names_tell_roles(sources: list[Source]) -> bool:
    """Say whether names speak of different roles, as train_x and train_y do, where x_1 and x_2 do not."""
    roles = set()
    for source in sources:
        words = re.findall(r"[a-z]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", source.stem)))
        roles.add(frozenset(_ROLE_OF_WORD[word] for word in words if word in _ROLE_OF_WORD))
    return len(roles) > 1 and any("labels" in found for found in roles)


def parse_unit(unit: Unit, reading: ReadState, stream: bool) -> Examples | Stream:
    """Open a unit as readers, or as a raw stream if it must be parsed. `stream` asks for that where both would do."""
    source = unit[0]
    if source.format in _ARRAY_FORMATS:
        with ExitStack() as open_files:
            arrays: StoredArrays = {}
            for member in unit:
                listed = _ARRAY_FORMATS[source.format](member, open_files)
                arrays |= {name: array.blaming(member) for name, array in listed.items()}
            return open_arrays(arrays, reading, " and ".join(map(str, unit)))
    from streamhash.formats import arff, csv, json_lines, parquet  # Arrow is slow to import
    from streamhash.tables.frames import frame_stream

    if source.format == "parquet":
        return parquet.open_parquet(source, reading, stream)
    if source.format == "frame":
        return frame_stream(source.frame, reading, str(source))
    parsers = {"jsonl": json_lines.json_lines_stream, "arff": arff.arff_stream, "csv": csv.csv_stream}
    return parsers[source.format](source, reading)
