"""Write a stream of parsed blocks as the segments of a data set."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.values import size_of, stack
from streamhash.datasets.ingested import to_arrays
from streamhash.formats.tables import TableBlock
from streamhash.runtime.budget import current_budget
from streamhash.storage.groups import Group, GroupWriter
from streamhash.storage.manifest import Segment

_WRITERS = 6  # so that the disk works while the next rows are parsed
_MAX_TEXT_IDS = 1 << 17  # a segment's text ids are decoded whole, and so many take the 10 MB that any budget allows


def segment_blocks(blocks: Iterable[TableBlock]) -> Iterator[TableBlock]:
    """Join small blocks and split those with many text ids, so that each makes a good segment. None is empty."""
    for block in _joined(blocks):
        count = 1
        if block.ids is not None and block.ids.dtype == object:
            count = ceil_div(block.n_rows, _MAX_TEXT_IDS)
        if count == 1:
            yield block
            continue
        step = ceil_div(block.n_rows, count)
        for start in range(0, block.n_rows, step):
            yield block.take(slice(start, start + step))


def _joined(blocks: Iterable[TableBlock]) -> Iterator[TableBlock]:
    # Parsers yield blocks somewhat under the budget's size. A quarter lets those through with no copy.
    min_size = current_budget().block // 4
    waiting: list[TableBlock] = []
    size = 0
    for block in blocks:
        if block.n_rows:
            waiting.append(block)
            size += size_of([block.features, block.labels])
        if size > min_size:
            yield _stacked(waiting)
            waiting, size = [], 0
    if waiting:
        yield _stacked(waiting)


def _stacked(blocks: list[TableBlock]) -> TableBlock:
    return TableBlock._make(None if arrays[0] is None else stack(arrays) for arrays in zip(*blocks, strict=True))


def write_segments(blocks: Iterable[TableBlock], writer: GroupWriter) -> list[Segment]:
    """Write each block as a segment, while the next ones are being parsed."""
    groups = []
    writes: deque[Future[Group]] = deque()
    with ThreadPoolExecutor(_WRITERS) as pool:
        for block in blocks:
            if len(writes) == _WRITERS:
                groups.append(writes.popleft().result())
            writes.append(pool.submit(writer.write, "segments", to_arrays(block), in_pieces=True))
        groups += [write.result() for write in writes]
    return [Segment(group, 0, None, None) for group in groups]
