"""Write a result as arrays: .npy or Zarr."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from streamhash.datasets.results import ResultRows, Stream

if TYPE_CHECKING:
    import zarr

_DIMENSIONS = {"result": ["row", "column"], "distances": ["row", "rank"], "neighbors": ["row", "rank"]}


def write_npy(path: Path, result: ResultRows) -> None:
    """Write a .npy file."""
    if not result.is_one_array:
        raise ValueError("A .npy file holds one array, with no ids. Write to .parquet, .csv or .zarr.")
    with open(path, "wb") as file, result.stream() as stream:
        dtype = None
        for _, block in stream.blocks:
            values = np.ascontiguousarray(block["result"])
            if values.dtype.hasobject:
                raise ValueError("A .npy file would hold text as a pickle. Write to .parquet, .csv or .zarr.")
            if dtype is None:
                dtype, header = values.dtype, np.lib.format.header_data_from_array_1_0(values)
                np.lib.format.write_array_header_1_0(file, header | {"shape": (stream.n_rows, values.shape[1])})
            file.write(_like_first_block(values, dtype, "result").tobytes())


def write_zarr(path: Path, result: ResultRows) -> None:
    """Write one array as the root of a Zarr hierarchy, and several as a group."""
    arrays: dict[str, zarr.Array] = {}
    with result.stream() as stream:
        for start, block in stream.blocks:
            for name, values in block.items():
                values = _without_objects(values, name, start)
                if name not in arrays:
                    arrays[name] = _create_array(path, name, values, result, stream)
                arrays[name][start : start + len(values)] = _like_first_block(values, arrays[name].dtype, name)


def _create_array(path: Path, name: str, first: np.ndarray, result: ResultRows, stream: Stream) -> "zarr.Array":
    import zarr

    return zarr.create_array(
        path,
        name=None if result.is_one_array else name,
        shape=(stream.n_rows, *first.shape[1:]),
        chunks=tuple(max(1, size) for size in (stream.max_block_rows, *first.shape[1:])),
        dtype=str if _is_text(first.dtype) else first.dtype,
        dimension_names=_DIMENSIONS.get(name, ["row"]),
        attributes={"names": list(result.names)} if name == "result" else None,
        config={"write_empty_chunks": True},  # a chunk of zeros that is left out looks like one that was lost
    )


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
