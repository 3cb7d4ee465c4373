"""Write new segments where the work runs, so that on a cluster no row passes through the client."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dask.task_spec import DataNode, List, Task, TaskRef

from streamhash.arrays.runs import pack
from streamhash.index import segments
from streamhash.index.queries import Encode
from streamhash.index.segments import Batch
from streamhash.runtime.blocks import Column
from streamhash.runtime.resources import as_task, configured_memory, memory_budget
from streamhash.runtime.rows import Rows, unique_name
from streamhash.runtime.scheduler import Threads
from streamhash.storage.files import Files, MemoryFiles
from streamhash.storage.manifest import Manifest, Segment

Written = tuple[list[Segment], dict[str, bytes]]  # with the files themselves, if the store is in memory


def rows_to_store(columns: dict[str, Column], manifest: Manifest) -> Rows:
    """Rows cut for `write_rows`. The first column holds features or codes; `labels` and `ids` may follow."""
    return Rows(columns, max_part_rows=segments.most_rows(manifest, memory_budget()))


def _to_batch(encode: Encode | None, names: Sequence[str], first: Any, *others: Any) -> list[Batch]:
    return [Batch(encode(first) if encode else first, **dict(zip(names, others, strict=True)))]


def _target(files: Files | None) -> Files:
    """Where a task writes. For a store in memory, that is new files that it sends back."""
    if files is None or files.in_memory:
        return MemoryFiles()
    if "zarr.json" not in files.names(""):
        raise OSError(
            f"A worker cannot see the store {files.location}. Use a URL, or a folder that all machines share."
        )
    return files


def _write(files: Files | None, stamp: str, n_bits: int, most: int, parts: list[list[Batch]]) -> Written:
    target = _target(files)
    batch = segments.join([batch for part in parts for batch in part])
    written = []
    for start in range(0, len(batch.codes), most):
        piece = Batch._make(None if array is None else array[start : start + most] for array in batch)
        written.append(segments.write_segment(target, stamp, n_bits, piece))
    return written, getattr(target, "contents", {})


def _run(scheduler: Threads, graph: dict, keys: list[Any], files: Files, task_bytes: int) -> list[Segment]:
    written = []
    for some, contents in scheduler.run(graph, keys, task_bytes):
        written += some
        files.write({path: [content] for path, content in contents.items()})
    return written


def write_rows(rows: Rows, encode: Encode | None, files: Files, stamp: str, manifest: Manifest) -> list[Segment]:
    """Encode the rows and write them as segments, which still need their serial numbers."""
    names = list(rows.columns)
    graph, keys = rows.fold_parts(partial(_to_batch, encode, names[1:]), names)
    most = segments.most_rows(manifest, min(memory_budget(), rows.scheduler.memory))
    write: Callable[..., Written] = partial(_write, None if files.in_memory else files, stamp, manifest.n_bits, most)
    prefix, outputs = unique_name("write"), []
    for run in pack([part[-1] - part[0] for part in rows.parts], most):
        outputs.append((prefix, run.start))
        graph[outputs[-1]] = Task(outputs[-1], as_task, configured_memory(), write, List(*map(TaskRef, keys[run])))
    task_bytes = 3 * max(rows.block_bytes, min(most, rows.n) * segments.row_bytes(manifest))
    return _run(rows.scheduler, graph, outputs, files, task_bytes)


def _merge(files: Files, stamp: str, n_bits: int, run: Sequence[Segment]) -> Written:
    target = _target(files)
    return [segments.merge(files, target, stamp, n_bits, run)], getattr(target, "contents", {})


def write_merged(
    scheduler: Threads,
    source: Files,
    files: Files,
    stamp: str,
    manifest: Manifest,
    runs: Sequence[Sequence[Segment]],
) -> list[Segment]:
    """Write each run of segments as one."""
    if not runs:
        return []
    prefix, merge = unique_name("merge"), partial(_merge, source, stamp, manifest.n_bits)
    graph = {(prefix, index): Task((prefix, index), merge, DataNode(None, run)) for index, run in enumerate(runs)}
    largest = max(sum(segment.size for segment in run) for run in runs)
    return _run(scheduler, graph, list(graph), files, 3 * largest * segments.row_bytes(manifest))
