"""Write segments where the work runs, so that on a cluster no row passes through the client."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.types import Arrays, Block
from streamhash.index import segments
from streamhash.index.schema import RowSchema
from streamhash.runtime.blocks import Column
from streamhash.runtime.budget import current_budget
from streamhash.runtime.executors import Executor
from streamhash.runtime.passes import Rows
from streamhash.storage.files import Files, MemoryFiles
from streamhash.storage.groups import GroupWriter
from streamhash.storage.manifest import Segment

Encode = Callable[[Block], np.ndarray]  # turns a block of rows into codes


class _Written(NamedTuple):
    """What a task sends back: its segments and, for a store in memory, their files."""

    segments: list[Segment]
    contents: dict[str, bytes]


def rows_to_store(columns: dict[str, Column], schema: RowSchema) -> Rows:
    """Cut rows for `write_rows`. The first column gives the codes, and the others are named as in the schema."""
    return Rows(columns, max_part_rows=schema.segment_rows(current_budget()))


def segment_rows(schema: RowSchema, executor: Executor) -> int:
    """Return the rows in a full segment that both this process and those of the executor can handle."""
    return min(schema.segment_rows(current_budget()), schema.segment_rows(executor.budget))


def write_rows(rows: Rows, encode: Encode, writer: GroupWriter, schema: RowSchema) -> list[Segment]:
    """Encode rows and write them as segments, which still need their serial numbers."""
    max_rows = segment_rows(schema, rows.executor)
    name_blocks = partial(_named_blocks, encode, list(rows.columns)[1:])
    write = partial(_write, _for_tasks(writer), schema, max_rows)
    return _received(writer, rows.gather(name_blocks, write, max_rows, schema.write_bytes(min(max_rows, rows.n))))


def write_merged(
    executor: Executor, source: Files, writer: GroupWriter, schema: RowSchema, merges: Sequence[Sequence[Segment]]
) -> list[Segment]:
    """Write each sequence of segments as one."""
    largest = max((sum(segment.size for segment in merged) for merged in merges), default=0)
    merge = partial(_merge, source, _for_tasks(writer), schema)
    return _received(writer, executor.map("merge", merge, merges, schema.write_bytes(largest)))


def _named_blocks(encode: Encode, names: Sequence[str], first: Block, *others: np.ndarray) -> Arrays:
    return {"codes": encode(first), **dict(zip(names, others, strict=True))}


def _for_tasks(writer: GroupWriter) -> GroupWriter:
    """Keep a store in memory from travelling with the tasks."""
    return writer._replace(files=MemoryFiles()) if writer.files.in_memory else writer


def _in_task(writer: GroupWriter) -> GroupWriter:
    """Return the writer that a task uses. For a store in memory, it writes to new files that the task sends back."""
    return writer._replace(files=MemoryFiles()) if writer.files.in_memory else shared(writer)


def shared(writer: GroupWriter) -> GroupWriter:
    """Return the writer, once it is clear that this worker sees the same files as the client."""
    if not writer.files.in_memory and "zarr.json" not in writer.files.names(""):
        raise OSError(
            f"A worker cannot see the store {writer.files.location}. Use a URL, or a folder that all machines share."
        )
    return writer


def _write(writer: GroupWriter, schema: RowSchema, max_rows: int, blocks: list[Arrays]) -> _Written:
    writer, rows = _in_task(writer), segments.join(blocks)
    written = [
        segments.write_segment(writer, schema, {name: array[start : start + max_rows] for name, array in rows.items()})
        for start in range(0, len(rows["codes"]), max_rows)
    ]
    return _Written(written, getattr(writer.files, "contents", {}))


def _merge(source: Files, writer: GroupWriter, schema: RowSchema, merged: Sequence[Segment]) -> _Written:
    writer = _in_task(writer)
    return _Written([segments.merge(source, writer, schema, merged)], getattr(writer.files, "contents", {}))


def _received(writer: GroupWriter, results: Iterable[_Written]) -> list[Segment]:
    written = []
    for result in results:
        written += result.segments
        writer.files.write({path: [content] for path, content in result.contents.items()})
    return written
