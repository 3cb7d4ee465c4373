"""Timing, tables and data that the benchmarks share."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("STREAMHASH_DATA", ROOT.parent / "shared" / "data"))
FIGURES = ROOT / "docs" / "figures"


def timed(function, *args, **options):
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


def files_of(store):
    return [path for path in Path(store).rglob("*") if path.is_file()]


def forget(store):
    """Drop a store from the system's file cache."""
    for path in files_of(store):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remember(store):
    """Bring a store into the system's file cache."""
    for path in files_of(store):
        path.read_bytes()


def median_times(*functions, repeats=5):
    """The median time of each function after a warm-up. They take turns, so that drift hits all alike."""
    times = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, taken in zip(functions, times, strict=True):
            time.sleep(0.25)  # the idle threads of OpenMP and BLAS spin for a while
            taken.append(timed(function)[0])
    return [statistics.median(taken[1:]) for taken in times]


def _measure(function, args):
    result = function(*args)
    status = Path("/proc/self/status").read_text()
    return result, int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def in_new_process(function, *args):
    """The function's result, and the peak resident size in GB of the process that ran it. Needs Linux."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, function, args).result()


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |")


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            return f"{seconds / size:.0f} {unit}" if seconds / size >= 99.5 else f"{seconds / size:.3g} {unit}"


def times(ratio):
    return f"{ratio:.0f}×" if ratio >= 10 else f"{ratio:.2f}×"


def learnable(n, n_features=64, n_labels=6, seed=0):
    """Rows with 16 hidden causes. The seed changes the rows, and not how causes become features and labels."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed + 1)
    to_features = fixed.normal(0, 0.25, (16, n_features)).astype(np.float32)
    to_labels = fixed.normal(0, 0.25, (16, n_labels))
    causes = random.standard_normal((n, 16), np.float32)
    features = random.standard_normal((n, n_features), np.float32)
    features *= 0.5
    features += causes @ to_features
    labels = np.exp(1.5 * np.tanh(causes) @ to_labels + random.normal(0, 0.3, (n, n_labels)))
    return features, labels / labels.sum(axis=1, keepdims=True)


def write_learnable(path, n, n_features=128, n_labels=6):
    """Write such rows to Zarr or HDF5, each with its library's default compression, or to a folder of .npy."""
    import h5py
    import zarr

    step, shapes = 16_384, {"features": ((n, n_features), "f4"), "labels": ((n, n_labels), "f8")}
    if path.suffix == ".zarr":
        group = zarr.open_group(path, mode="w")
        arrays = [group.create_array(name, shape=s, dtype=t, chunks=(step, s[1])) for name, (s, t) in shapes.items()]
    elif path.suffix == ".h5":
        group = h5py.File(path, "w")
        arrays = [group.create_dataset(name, s, t) for name, (s, t) in shapes.items()]
    else:
        path.mkdir()
        arrays = [np.lib.format.open_memmap(path / f"{name}.npy", "w+", t, s) for name, (s, t) in shapes.items()]
    for start in range(0, n, 8 * step):
        for array, values in zip(arrays, learnable(min(8 * step, n - start), n_features, n_labels, start), strict=True):
            array[start : start + len(values)] = values
    if path.suffix == ".h5":
        group.close()
    os.sync()
    return path


def reference_set(name):
    import streamhash as sh

    (path,) = (DATA / "ldl").glob(f"{name}.*")
    data = sh.read(path)
    features, labels = np.ascontiguousarray(data.features), np.asarray(data.labels, float)
    return features.astype(np.promote_types(features.dtype, "f4")), labels / labels.sum(axis=1, keepdims=True)


def pyldl():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    import pyldl.algorithms

    return pyldl.algorithms
