"""Ingesting CSV and Parquet, against pyarrow only reading them. Needs 8 GB of temporary space."""

import gzip
import os
import tempfile
from pathlib import Path

import dask.array
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq

import streamhash as sh
from benchmarks.common import duration, heading, in_new_process, learnable, row, timed, times

NAMES = [*(f"f{column}" for column in range(64)), *(f"label_{column}" for column in range(6))]


def write(path, size):
    """Repeat 200,000 rows of 64 float32 features and 6 labels up to about `size` bytes."""
    features, labels = learnable(200_000)
    table, buffer = pa.table([*features.T, *labels.T.astype("f4")], NAMES), pa.BufferOutputStream()
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(table[:50_000], buffer, pyarrow.csv.WriteOptions(include_header=False))
        rows = buffer.getvalue()
        with open(path, "wb") as file:
            file.writelines([",".join(NAMES).encode(), b"\n", *[rows] * round(size / len(rows))])
    else:
        pq.write_table(table, buffer, use_dictionary=False)
        part = buffer.getvalue()
        path.mkdir()
        for number in range(round(size / len(part))):
            (path / f"{number}.parquet").write_bytes(part)
    os.sync()
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def read_whole(path):
    return timed(pyarrow.csv.read_csv if path.suffix == ".csv" else pq.read_table, path)[0]


def read_streaming(path):
    return timed(lambda: sum(map(len, pyarrow.dataset.dataset(path, format=path.suffix[1:]).to_batches())))[0]


def ingest(path, store, threads=None):
    run = sh.ingest  # imports are not timed, on either side

    with dask.config.set({"streamhash.memory": "512MB", "num_workers": threads}):
        return timed(run, path, store)[0]


def many_files():
    heading("Budget 512MB", "Input", "One file at a time", "In parallel", "Speed-up", "Peak resident")
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "rows.csv"), 4e7)
        content = gzip.compress(path.read_bytes(), 1)
        for number in range(16):
            Path(folder, f"{number}.csv.gz").write_bytes(content)
        alone, _ = in_new_process(ingest, f"{folder}/*.gz", Path(folder, "1.zarr"), 1)
        taken, peak = in_new_process(ingest, f"{folder}/*.gz", Path(folder, "2.zarr"))
        title = f"16 files of {len(content) / 1e6:.0f} MB, csv.gz"
        row(title, duration(alone), duration(taken), times(alone / taken), f"{peak:.2f} GB")


if __name__ == "__main__":
    many_files()
    heading(
        "Budget 512MB",
        "Input",
        "`ingest`",
        "pyarrow, whole",
        "pyarrow, in batches",
        "Ratios",
        "Peak resident",
    )
    for name in ("rows.csv", "rows.parquet"):
        for size in (2e8, 2e9):
            with tempfile.TemporaryDirectory() as folder:
                written = write(path := Path(folder, name), size)
                peers = [in_new_process(read, path)[0] for read in (read_whole, read_streaming)]
                taken, peak = in_new_process(ingest, path, Path(folder, "data.zarr"))
                title = f"{written / 1e9:.2f} GB {path.suffix[1:]}"
                row(
                    title,
                    duration(taken),
                    *map(duration, peers),
                    " and ".join(times(taken / peer) for peer in peers),
                    f"{peak:.2f} GB",
                )
