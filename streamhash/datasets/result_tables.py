"""Write a result as a table: CSV or Parquet."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from streamhash.arrays.types import Arrays
from streamhash.datasets.results import ResultRows, Stream

if TYPE_CHECKING:
    import pyarrow as pa

_FORMULA = re.compile(r"[=+\-@\t\r]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


class BinaryFile(Protocol):
    """Anything that bytes can be written to."""

    def write(self, data: bytes, /) -> object: ...


def _header(result: ResultRows) -> list[str]:
    if result.is_neighbors:
        return ["id", "rank", "neighbor", "distance"]
    if result.is_one_array:
        return result.names
    leading = ["bag", "position"] if result.is_of_instances else ["id"]
    return [*(_unused(name, result.names) for name in leading), *result.names]


def _unused(name: str, taken: list[str]) -> str:
    while name in taken:
        name = f"row_{name}"
    return name


def _columns(start: int, block: Arrays) -> list[np.ndarray]:
    """Return a block as the columns under the header. Each neighbour takes a row."""
    if "result" in block:
        return [*(block[name] for name in ("ids", "bags", "positions") if name in block), *block["result"].T]
    ids = block.get("ids")
    n_rows, k = block["distances"].shape
    queries = np.arange(start, start + n_rows) if ids is None else ids
    ranks = np.tile(np.arange(1, k + 1), n_rows)
    return [queries.repeat(k), ranks, block["neighbors"].ravel(), block["distances"].ravel()]


def _arrow_table(names: list[str], columns: list[np.ndarray]) -> "pa.Table":
    import pyarrow as pa

    arrays = []
    for name, column in zip(names, columns, strict=True):
        try:
            array = pa.array(column, from_pandas=column.dtype == object)  # there, NaN marks missing text
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(f"The column {name!r} must be all text, or all numbers of one kind: {error}") from None
        arrays.append(array.cast(pa.string()) if pa.types.is_null(array.type) else array)
    return pa.Table.from_arrays(arrays, names)


def _as_cell(value: object) -> object:
    """Give text that a spreadsheet would run as a formula the apostrophe that marks it as text."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _csv_lines(names: list[str], stream: Stream) -> Iterator[bytes]:
    import pyarrow.csv

    header = io.StringIO()
    csv.writer(header).writerow(map(_as_cell, names))
    for number, (start, block) in enumerate(stream.blocks):
        if number == 0:  # only now, so that a result that fails at once leaves no output
            yield header.getvalue().removesuffix("\r\n").encode() + b"\n"
        columns = [
            np.array(list(map(_as_cell, column)), object) if column.dtype.kind in "OUT" else column
            for column in _columns(start, block)
        ]
        lines = io.BytesIO()
        pyarrow.csv.write_csv(_arrow_table(names, columns), lines, pyarrow.csv.WriteOptions(include_header=False))
        yield lines.getvalue()


def stream_csv(file: BinaryFile, result: ResultRows) -> None:
    """Write CSV to an open file, in whole lines of UTF-8."""
    with result.stream() as stream:
        for lines in _csv_lines(_header(result), stream):
            file.write(lines)


def write_csv(path: Path, result: ResultRows) -> None:
    """Write a CSV file."""
    with open(path, "wb") as file:
        stream_csv(file, result)


def write_parquet(path: Path, result: ResultRows) -> None:
    """Write a Parquet file with a row group for each block."""
    import pyarrow.parquet as pq

    names = _header(result)
    with result.stream() as stream:
        tables = (_arrow_table(names, _columns(start, block)) for start, block in stream.blocks)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
