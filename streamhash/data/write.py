"""Write a result, a block at a time, as CSV, Parquet, .npy or Zarr, to a file that appears whole or not at all."""

import csv
import io
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, pairwise
from pathlib import Path, PurePosixPath
from typing import Protocol, cast

import numpy as np
import pyarrow as pa
import pyarrow.csv

from streamhash.arrays.bags import BagReader
from streamhash.arrays.blocks import ArrayLike, Arrays, Block, as_dense, is_instance
from streamhash.arrays.inputs import as_reader, in_order, is_frame, require_same_rows
from streamhash.arrays.labels import TopLabels
from streamhash.arrays.readers import FrameReader, Reader
from streamhash.data.bags import as_bag_reader
from streamhash.errors import one_of
from streamhash.formats.csv_dialect import as_text_cell
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows
from streamhash.runtime.scratch import open_scratch, path_of
from streamhash.schema import unused_name
from streamhash.settings import option
from streamhash.storage.files import TEMPORARY
from streamhash.storage.paths import Location, Options, open_files
from streamhash.storage.remote import RemoteFiles, split_url

logger = logging.getLogger(__name__)


class BinaryFile(Protocol):
    """Anything that bytes can be written to."""

    def write(self, data: bytes, /) -> object: ...


def write(
    path: Location | BinaryFile,
    result: ArrayLike,
    *,
    ids: ArrayLike = None,
    names: Sequence[str] | None = None,
    bags: ArrayLike = None,
    overwrite: bool = False,
    storage_options: Options = None,
) -> None:
    """Write a result, lazy or not, a block at a time. At a path or a URL, it appears whole or not at all.

    Parameters
    ----------
    path : path, URL or open binary file
        Its ending gives the format: .parquet, .csv, .zarr or .npy. An open file, such as `sys.stdout.buffer`, gets
        CSV and is left open.
    result : array of shape (n_rows, n_columns), or a pair of them
        Any array or frame, the distances and ids from `kneighbors` or `search`, or what `predict_top` returns.
    ids : array of shape (n_rows,), optional
        An id for each row.
    names : list of str, optional
        The names of the columns. A frame or a lazy prediction has its own. If these are the same in another order,
        the columns are put in that order.
    bags : Bags or list of 2-D arrays, optional
        For the result of `instance_scores`, the bags that were scored. Each row then starts with its `bag` and its
        `position` in that bag, from 0. `ids` are those of the bags, which are otherwise numbered from 0.
    overwrite : bool, default=False
        Whether to replace a file that is there.
    storage_options : dict, optional
        The settings of an object store, such as its `endpoint`. By default they come from the environment.

    Examples
    --------
    >>> import tempfile
    >>> import pandas as pd
    >>> import streamhash as sh
    >>> path = f"{tempfile.mkdtemp()}/predictions.csv"
    >>> sh.write(path, [[0.9, 0.1], [0.2, 0.8]], ids=["a", "b"], names=["good", "bad"])
    >>> pd.read_csv(path)
      id  good  bad
    0  a   0.9  0.1
    1  b   0.2  0.8
    """
    if isinstance(path, str | os.PathLike):
        ending = one_of("The file's ending", PurePosixPath(os.fspath(path).lower()).suffix, *_WRITERS)
        rows = ResultRows(result, ids, names, bags)
        with whole_file(path, overwrite, storage_options) as temporary:
            _WRITERS[ending](temporary, rows)
    elif hasattr(path, "write") and not isinstance(path, io.TextIOBase):
        _write_csv_lines(path, ResultRows(result, ids, names, bags))
    else:
        raise TypeError(f"path must be a path, a URL or a file opened with 'wb', not {type(path).__name__}.")


class ResultRows:
    """The arrays of a result by their names: "result" or the two of a pair, and then any "ids".

    A result with a row for each instance of some bags has "bags" and "positions" in place of "ids".
    """

    def __init__(self, result: ArrayLike, ids: ArrayLike, names: Sequence[str] | None, bags: ArrayLike) -> None:
        if is_pair := isinstance(result, tuple):
            if len(result) != 2:
                raise TypeError("result must be an array, or the pair (distances, ids).")
            pair = ("labels", "scores") if isinstance(result, TopLabels) else ("distances", "neighbors")
            first, second = map(_matrix, result, pair)
            if first.shape[1] != second.shape[1]:
                raise ValueError(f"result has {first.shape[1]} {pair[0]} in a row, but {second.shape[1]} {pair[1]}.")
            self.names = _column_names(None, first, names)
            self._readers = dict(zip(pair, (first, second), strict=True))
        else:
            reader = _matrix(result, "result")
            self.names = _column_names(result, reader, names)
            if reader.names and sorted(reader.names) == sorted(self.names):  # the same names, perhaps in another order
                reader = in_order(reader, self.names, "the result")
            self._readers = {"result": reader}
        self._owners = None if bags is None else _owners(bags, ids, self._readers.get("result"))
        if bags is None and ids is not None:
            require_same_rows(result=result[0] if is_pair else result, ids=ids)
            self._readers["ids"] = _id_reader(ids)
        self.is_one_array = len(self._readers) == 1 and bags is None

    @contextmanager
    def stream(self) -> Iterator[Iterator[tuple[int, Arrays]]]:
        """Give one or more dense blocks, each after its first row. This settles `n_rows` and `block_rows`."""
        columns = {name: Column.dense(reader, _as_plain) for name, reader in self._readers.items()}
        with Rows(columns) as rows, progress.progress("Writing", 1):
            self.n_rows = rows.n
            self.block_rows = max(stop - start for part in rows.parts for start, stop in pairwise(part))
            yield self._blocks(rows)

    def _blocks(self, rows: Rows) -> Iterator[tuple[int, Arrays]]:
        start = 0
        for arrays in rows.stream(lambda *blocks: blocks, list(self._readers)):
            block, stop = dict(zip(self._readers, arrays, strict=True)), start + len(arrays[0])
            yield start, block | self._owners(np.arange(start, stop)) if self._owners else block
            start = stop


def _owners(bags: ArrayLike, ids: ArrayLike, result: Reader | None) -> Callable[[np.ndarray], Arrays]:
    """Return what gives the bag of each of some instances, and its position there. The ids are held in memory."""
    offsets = cast(BagReader, as_bag_reader(bags)).offsets
    if result is None or result.with_sizes().shape[0] != offsets[-1]:
        raise ValueError(f"With bags, result must be an array with a row for each of their {offsets[-1]} instances.")
    if ids is not None:
        reader = _id_reader(ids).with_sizes()
        if reader.shape[0] != len(offsets) - 1:
            raise ValueError(f"There are {len(offsets) - 1} bags, but {reader.shape[0]} ids.")
        ids = _as_plain(reader.read(0, reader.shape[0]))

    def owners_of(instances: np.ndarray) -> Arrays:
        numbers = np.searchsorted(offsets, instances, "right") - 1
        return {"bags": numbers if ids is None else ids[numbers], "positions": instances - offsets[numbers]}

    return owners_of


def _as_plain(block: Block) -> np.ndarray:
    """Make a block dense, and of this machine's byte order, which is all that Arrow takes."""
    dense = as_dense(block)
    return dense if dense.dtype.isnative else dense.astype(dense.dtype.newbyteorder("="))


def _matrix(array: ArrayLike, name: str) -> Reader:
    reader = as_reader(array, name)
    if isinstance(reader, FrameReader) and (column := reader.rounded_column()) is not None:
        raise ValueError(
            f"{name} column {column!r} has integers that would be rounded beside the floats. If they are ids, pass "
            f"them as {option('ids')}."
        )
    if len(reader.shape) != 2:
        raise ValueError(f"result must be a 2-D array, but has shape {reader.shape}.")
    return reader


def _column_names(array: ArrayLike, reader: Reader, given: Sequence[str] | None) -> list[str]:
    """Return the given names, or else the array's own. Those of a frame may be numbers, such as stars from 1 to 5."""
    names: ArrayLike = reader.names if given is None else given
    if names is None and is_frame(array):
        names = getattr(array, "columns", None)
    names = list(map(str, range(reader.shape[1]) if names is None else names))
    if len(names) != reader.shape[1]:
        raise ValueError(f"result has {reader.shape[1]} columns, but there are {len(names)} names.")
    return names


def _id_reader(ids: ArrayLike) -> Reader:
    offers_arrow = any(hasattr(ids, name) for name in ("__arrow_c_stream__", "__arrow_c_array__", "__arrow_array__"))
    is_column = offers_arrow or is_instance(ids, "pandas", "Series") or is_instance(ids, "pandas", "Index")
    if isinstance(ids, list | tuple):  # NumPy would turn a mixture into text or floats
        ids = np.array(ids, object)
    elif is_column and not is_frame(ids) and np.asarray(ids).dtype.kind == "f":
        # NumPy makes floats of integers among which one is missing, and that rounds large ids.
        column = pa.array(ids)
        if pa.types.is_integer(column.type):
            ids = np.array(column.to_pylist(), object)
    reader = as_reader(ids, "ids")
    if len(reader.shape) != 1:
        raise ValueError(f"ids must be a 1-D array, but have shape {reader.shape}.")
    return reader


def _write_npy(path: Path, result: ResultRows) -> None:
    if not result.is_one_array:
        raise ValueError("A .npy file holds one array, with no ids. Write to .parquet, .csv or .zarr.")
    with open(path, "wb") as file, result.stream() as blocks:
        dtype = None
        for _, block in blocks:
            values = np.ascontiguousarray(block["result"])
            if values.dtype.hasobject:
                raise ValueError("A .npy file would hold text as a pickle. Write to .parquet, .csv or .zarr.")
            if dtype is None:
                dtype, header = values.dtype, np.lib.format.header_data_from_array_1_0(values)
                np.lib.format.write_array_header_1_0(file, header | {"shape": (result.n_rows, values.shape[1])})
            file.write(_like_first_block(values, dtype, "result").tobytes())


def _write_zarr(path: Path, result: ResultRows) -> None:
    """Write one array as the root of a Zarr hierarchy, and several as a group."""
    import zarr

    arrays: dict[str, zarr.Array] = {}
    with result.stream() as blocks:
        for start, block in blocks:
            for name, values in block.items():
                values = _without_objects(values, name, start)
                if name not in arrays:
                    arrays[name] = zarr.create_array(
                        path,
                        name=None if result.is_one_array else name,
                        shape=(result.n_rows, *values.shape[1:]),
                        chunks=tuple(max(1, size) for size in (result.block_rows, *values.shape[1:])),
                        dtype=str if _is_text(values.dtype) else values.dtype,
                        dimension_names=["row", "column" if name == "result" else "rank"][: values.ndim],
                        attributes={"names": list(result.names)} if name == "result" else None,
                        config={"write_empty_chunks": True},  # a chunk of zeros that is left out looks like a lost one
                    )
                arrays[name][start : start + len(values)] = _like_first_block(values, arrays[name].dtype, name)


def _is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "OUT"


def _without_objects(values: np.ndarray, name: str, start: int) -> np.ndarray:
    """Turn Python objects into numbers or text. Zarr has no way to mark one as missing."""
    if values.dtype != object or not values.size:
        return values
    import pandas as pd

    if (missing := np.argwhere(pd.isna(values))).size:
        raise ValueError(
            f"{name} row {start + missing[0][0]} is missing, which Zarr cannot hold. Fill it in, or write to "
            ".parquet or .csv."
        )
    return values if isinstance(values.flat[0], str) else np.array(values.tolist())


def _like_first_block(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Give a block the dtype that the first has settled, unless that would change its values."""
    if _is_text(dtype):
        return values
    if _is_text(values.dtype) or not np.can_cast(values.dtype, dtype):
        raise ValueError(f"The first rows of {name} are {dtype}, but later ones are {values.dtype}. Give it one dtype.")
    return values.astype(dtype, copy=False)


def _columns(names: list[str], start: int, block: Arrays) -> list[tuple[str, np.ndarray]]:
    """Return a block as the named columns of a table. Each neighbour or label of a pair takes a row."""
    if "result" in block:
        leading = [(name, block[f"{name}s"]) for name in ("id", "bag", "position") if f"{name}s" in block]
        own = zip(names, block["result"].T, strict=True)
        return [*((unused_name(name, names, "row_"), column) for name, column in leading), *own]
    pair = ("label", "score") if "labels" in block else ("neighbor", "distance")
    n_rows, k = block[f"{pair[0]}s"].shape
    queries, ranks = block.get("ids", np.arange(start, start + n_rows)), np.tile(np.arange(1, k + 1), n_rows)
    return [("id", queries.repeat(k)), ("rank", ranks), *((name, block[f"{name}s"].ravel()) for name in pair)]


def _arrow_table(columns: list[tuple[str, np.ndarray]]) -> pa.Table:
    arrays = []
    for name, column in columns:
        try:
            array = pa.array(column, from_pandas=column.dtype == object)  # there, NaN marks missing text
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(f"The column {name!r} must be all text, or all numbers of one kind: {error}") from None
        arrays.append(array.cast(pa.string()) if pa.types.is_null(array.type) else array)
    return pa.Table.from_arrays(arrays, [name for name, _ in columns])


def _as_cells(name: str, column: np.ndarray) -> np.ndarray:
    """Return a column as CSV has it, so that it is read back as it is and no spreadsheet runs it."""
    if column.dtype == bool:
        return column.astype(str)  # as classes are spelled
    if not _is_text(column.dtype):
        return column
    cells = [as_text_cell(value) if isinstance(value, str) else value for value in column]
    if padded := next((cell for cell in cells if isinstance(cell, str) and cell != cell.strip()), None):
        raise ValueError(
            f"The column {name!r} holds {padded!r:.60}, whose spaces would be lost when the CSV is read. Write to "
            ".parquet or .zarr."
        )
    return np.array(cells, object)


def _write_csv_lines(file: BinaryFile, result: ResultRows) -> None:
    """Write CSV to an open file, in whole lines of UTF-8."""
    with result.stream() as blocks:
        for number, (start, block) in enumerate(blocks):
            columns = _columns(result.names, start, block)
            if number == 0:  # only now, so that a result that fails at once leaves no output
                header = io.StringIO()
                csv.writer(header).writerow(as_text_cell(name) for name, _ in columns)
                file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
            table = _arrow_table([(name, _as_cells(name, column)) for name, column in columns])
            lines = io.BytesIO()
            pyarrow.csv.write_csv(table, lines, pyarrow.csv.WriteOptions(include_header=False))
            file.write(lines.getvalue())


def _write_parquet(path: Path, result: ResultRows) -> None:
    """Write a Parquet file with a row group for each block."""
    import pyarrow.parquet as pq

    with result.stream() as blocks:
        tables = (_arrow_table(_columns(result.names, start, block)) for start, block in blocks)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)


def _write_csv(path: Path, result: ResultRows) -> None:
    with open(path, "wb") as file:
        _write_csv_lines(file, result)


_WRITERS = {".csv": _write_csv, ".parquet": _write_parquet, ".npy": _write_npy, ".zarr": _write_zarr}


def whole_file(location: Location, overwrite: bool, options: Options = None) -> AbstractContextManager[Path]:
    """Give a path to write a file or a Zarr folder at. What is written moves to `location` if the block succeeds.

    The path need not have the ending of `location`. Without `overwrite`, whatever appears there meanwhile is kept.
    """
    target = open_files(location, options)
    if isinstance(target, RemoteFiles):
        return _uploaded(target.location, overwrite, options)
    return _moved(Path(target.location), overwrite)


def _exists_error(location: Location) -> FileExistsError:
    return FileExistsError(f"{location} exists. Pass {option('overwrite', True)} to replace it.")


def _require_free(path: Path, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist.")
    is_result = path.suffix == ".zarr" and (path / "zarr.json").exists() and not (path / "commits").exists()
    if path.is_dir() and not is_result:
        raise FileExistsError(f"{path} is a folder that holds no earlier result, so it is left alone. Use another.")
    if os.path.lexists(path) and not overwrite:
        raise _exists_error(path)


@contextmanager
def _moved(path: Path, overwrite: bool) -> Iterator[Path]:
    _require_free(path, overwrite)
    folder = Path(tempfile.mkdtemp(prefix=TEMPORARY, dir=path.parent))  # a move must stay on one file system
    written = folder / path.name
    try:
        yield written
        _require_free(path, overwrite)
        if overwrite:
            if path.is_dir():
                path.rename(folder / "replaced")
            os.replace(written, path)
        else:
            _move_to_free_name(written, path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _move_to_free_name(written: Path, path: Path) -> None:
    """Move a file or a folder, in a way that fails if another writer has just taken the name."""
    try:
        if written.is_dir():
            os.rename(written, path)  # this can replace nothing but an empty folder
        else:
            os.link(written, path)
    except OSError as error:
        if os.path.lexists(path):
            raise _exists_error(path) from None
        if written.is_dir():
            raise
        logger.debug("No hard link to %s (%s), so an empty file reserves the name", path, error.strerror)
        path.touch(exist_ok=False)
        os.replace(written, path)


@contextmanager
def _uploaded(url: str, overwrite: bool, options: Options) -> Iterator[Path]:
    if url.lower().endswith(".zarr"):
        raise ValueError(f"A Zarr result cannot appear whole at a URL such as {url}. Write .parquet there.")
    if not split_url(url)[1]:
        raise ValueError(f"{url} is a bucket. Add the name of a file.")
    folder, name = url.rsplit("/", 1)
    files = RemoteFiles(folder, options)
    if not overwrite and files.exists(name):
        raise _exists_error(url)
    with open_scratch() as file:
        yield Path(path_of(file))
        if overwrite:
            files.upload(name, file)
        # Looking again saves an upload, and covers most of the risk at a service that ignores the condition.
        elif files.exists(name) or not files.upload_new(name, file):
            raise _exists_error(url)
