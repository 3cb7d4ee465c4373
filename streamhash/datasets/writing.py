"""Stream a result to CSV, Parquet, Zarr or .npy."""

import csv
import io
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from streamhash.arrays.inputs import as_reader
from streamhash.errors import one_of
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows
from streamhash.storage.locations import Location, Options
from streamhash.storage.outputs import whole_file

_FORMULA = re.compile(r"[=+\-@\t\r]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
Block = dict[str, np.ndarray]


def _together(*blocks: np.ndarray) -> tuple[np.ndarray, ...]:
    return blocks


class Result:
    """An array, or the distances and ids of neighbours, with an id for each row if there are any."""

    def __init__(self, result: Any, ids: Any, names: Sequence[str] | None) -> None:
        self.neighbours = isinstance(result, tuple)
        if self.neighbours and len(result) != 2:
            raise TypeError("result must be an array, or the pair (distances, ids).")
        arrays = dict(zip(("distances", "neighbors"), result, strict=True)) if self.neighbours else {"result": result}
        self._readers = {name: as_reader(array, name) for name, array in arrays.items()}
        first = next(iter(self._readers.values()))
        shape, names = first.shape, first.names if names is None else names
        if len(shape) != 2:
            raise ValueError(f"result must be a 2-D array, but has shape {shape}.")
        self.names = list(map(str, range(shape[1]) if names is None else names))
        if len(self.names) != shape[1]:
            raise ValueError(f"result has {shape[1]} columns, but there are {len(self.names)} names.")
        if ids is not None:
            self._readers["ids"] = as_reader(np.array(ids, object) if isinstance(ids, list) else ids, "ids")
            if len(self._readers["ids"].shape) != 1:
                raise ValueError(f"ids must be a 1-D array, but have shape {self._readers['ids'].shape}.")
        self.is_one_array = len(self._readers) == 1

    def blocks(self) -> Iterator[tuple[int, int, Block]]:
        """Each block, after the number of all rows and the number of its first."""
        with (
            Rows({name: Column(reader, np.asarray) for name, reader in self._readers.items()}) as rows,
            progress.progress("Writing", 1),
        ):
            start = 0
            for arrays in rows.stream(_together, list(self._readers)):
                yield rows.n, start, dict(zip(self._readers, arrays, strict=True))
                start += len(arrays[0])

    def tables(self) -> Iterator[tuple[list[str], list[np.ndarray]]]:
        """Blocks as named columns. Neighbours take one row each."""
        for _, start, block in self.blocks():
            ids = block.get("ids")
            if not self.neighbours:
                id_name = "row_id" if "id" in self.names else "id"
                yield [id_name] * (ids is not None) + self.names, [*([] if ids is None else [ids]), *block["result"].T]
                continue
            n, k = block["distances"].shape
            queries = np.arange(start, start + n) if ids is None else ids
            columns = [
                queries.repeat(k),
                np.tile(np.arange(1, k + 1), n),
                block["neighbors"].ravel(),
                block["distances"].ravel(),
            ]
            yield ["id", "rank", "neighbor", "distance"], columns


def as_cell(text: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text."""
    return f"'{text}" if isinstance(text, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _arrow_table(names: list[str], columns: list[Any]) -> Any:
    import pyarrow as pa

    return pa.Table.from_arrays(
        [pa.array(column, None if len(column) or column.dtype != object else pa.string()) for column in columns], names
    )


def write_csv(file: IO[bytes], result: Result) -> None:
    import pyarrow.csv

    for number, (names, columns) in enumerate(result.tables()):
        if not number:
            header = io.StringIO()
            csv.writer(header).writerow(map(as_cell, names))
            file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
        columns = [
            np.array(list(map(as_cell, column)), object) if column.dtype.kind in "OUT" else column for column in columns
        ]
        buffer = io.BytesIO()
        pyarrow.csv.write_csv(_arrow_table(names, columns), buffer, pyarrow.csv.WriteOptions(include_header=False))
        file.write(buffer.getbuffer())


def _csv(path: Path, result: Result) -> None:
    with open(path, "wb") as file:
        write_csv(file, result)


def _parquet(path: Path, result: Result) -> None:
    import pyarrow.parquet as pq

    tables = (_arrow_table(*table) for table in result.tables())
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _npy(path: Path, result: Result) -> None:
    if not result.is_one_array:
        raise ValueError("A .npy file holds one array, with no ids. Write to .parquet, .csv or .zarr.")
    with open(path, "wb") as file:
        for n, start, block in result.blocks():
            values = np.ascontiguousarray(block["result"])
            if values.dtype.hasobject:
                raise ValueError("A .npy file would hold text as a pickle. Write to .parquet, .csv or .zarr.")
            if not start:
                header = np.lib.format.header_data_from_array_1_0(values) | {"shape": (n, values.shape[1])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(values.tobytes())


def _zarr(path: Path, result: Result) -> None:
    import zarr

    arrays: dict[str, Any] = {}
    for n, start, block in result.blocks():
        for name, values in block.items():
            values = (
                np.array(values.tolist())
                if values.dtype == object and values.size and not isinstance(values.flat[0], str)
                else values
            )
            if name not in arrays:
                arrays[name] = zarr.create_array(
                    path,
                    name=None if result.is_one_array else name,
                    shape=(n, *values.shape[1:]),
                    chunks=tuple(max(1, size) for size in values.shape),
                    dtype=str if values.dtype.kind in "OUT" else values.dtype,
                    attributes={"names": list(result.names)} if name == "result" else None,
                )
            arrays[name][start : start + len(values)] = values


_WRITERS = {".csv": _csv, ".parquet": _parquet, ".npy": _npy, ".zarr": _zarr}


def write(
    path: Location,
    result: Any,
    *,
    ids: Any = None,
    names: Sequence[str] | None = None,
    overwrite: bool = False,
    storage_options: Options = None,
) -> None:
    """Write a result, lazy or not, in the format that the path ends in: .parquet, .csv, .zarr or .npy.

    `result` is an array, or the pair from `kneighbors` or `search`. `ids` label its rows and `names` its
    columns; a lazy prediction knows its own. The file appears whole or not at all.
    """
    suffix = one_of("The file's ending", PurePosixPath(os.fspath(path).lower()).suffix, *_WRITERS)
    prepared = Result(result, ids, names)
    with whole_file(path, overwrite, storage_options) as temporary:
        _WRITERS[suffix](temporary, prepared)
