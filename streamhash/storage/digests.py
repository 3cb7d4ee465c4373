"""Sorted tables of the digests of ids, in which looking up a few ids reads a few kilobytes for each.

An entry is two words: 88 bits of an id's salted digest, and then a number of 40 bits, such as the serial number of its
row. Among a billion ids, two share a digest with a chance of one in 600 million, so equal digests count as equal ids.

A table is a few runs of falling size. A run is cut into parts by the digests' first bits, and a part into blocks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from streamhash.arrays.offsets import ceil_div, in_groups, offsets_of, rows_in, sorted_by
from streamhash.kernels.digests import digest_integers, digest_texts
from streamhash.kernels.jit import frozen
from streamhash.runtime.budget import current_budget
from streamhash.runtime.scratch import Place, ScratchFile
from streamhash.runtime.threads import in_flight
from streamhash.storage.files import Files
from streamhash.storage.groups import Group, GroupWriter, encode_chunk, read_checked, running_checksums
from streamhash.storage.log import IDS, lay_out_folder
from streamhash.storage.manifest import DigestRun

Entries = np.ndarray  # of the shape (n, 2)
ReadArray = Callable[[Group, str], np.ndarray]

_NUMBER_MASK = np.uint64((1 << 40) - 1)
_ENTRY_BYTES, _BLOCK_ENTRIES = 16, 256
_MIN_PART_ENTRIES = 1 << 17
_REMOTE_GAP = 256  # blocks that are read unwanted in an object store, as that is quicker than another request
_GROWTH = 4  # each run is over this many times as large as all later ones together


def entries_of(ids: np.ndarray, numbers: np.ndarray | int, salt: str) -> Entries:
    """Return an entry for each id, with its number."""
    keys = frozen(np.frombuffer(bytes.fromhex(salt), "<u8").astype(np.uint64))
    if ids.dtype == object:
        return with_numbers(digest_texts(frozen(encode_chunk(ids)[1]), keys), numbers)
    return with_numbers(digest_integers(frozen(ids.astype(np.int64, copy=False)), keys), numbers)


def with_numbers(entries: Entries, numbers: np.ndarray | int) -> Entries:
    return np.column_stack([entries[:, 0], entries[:, 1] & ~_NUMBER_MASK | np.asarray(numbers).astype(np.uint64)])


def numbers_of(entries: Entries) -> np.ndarray:
    return (entries[:, 1] & _NUMBER_MASK).astype(np.int64)


def _same_ids(first: Entries, second: Entries) -> np.ndarray:
    return (first[:, 0] == second[:, 0]) & ((first[:, 1] ^ second[:, 1]) <= _NUMBER_MASK)


def last_of_id(entries: Entries) -> np.ndarray:
    """Return for each sorted entry the place of the last one with its id, which has the greatest number."""
    is_last = np.append(~_same_ids(entries[:-1], entries[1:]), True)[: len(entries)]
    return np.flatnonzero(is_last)[is_last.cumsum() - is_last]


def _by_part(entries: Entries, n_parts: int) -> list[tuple[int, np.ndarray]]:
    """Return the number of each part that any of the entries belong to, with the places of those."""
    parts = (entries[:, 0] >> np.uint64(32)) * np.uint64(n_parts) >> np.uint64(32)
    order, starts = sorted_by(parts.astype(np.int64), n_parts)
    return [(part, order[starts[part] : starts[part + 1]]) for part in np.flatnonzero(np.diff(starts)).tolist()]


def _sorted(blocks: Iterable[Entries]) -> Entries:
    entries = np.concatenate([np.empty((0, 2), np.uint64), *blocks])
    entries = entries.take(entries[:, 0].argsort(), axis=0)
    ties = np.flatnonzero(entries[1:, 0] == entries[:-1, 0])  # there are few, and sorting by both words is slow
    tied = np.union1d(ties, ties + 1)
    entries[tied] = entries[tied[np.lexsort(entries[tied].T[::-1])]]
    return entries


def sorted_parts(blocks: Iterable[Entries], n_entries: int) -> Iterator[Entries]:
    """Sort about so many entries, on disk if need be, and yield them in parts that fit the budget."""
    part_entries = max(_MIN_PART_ENTRIES, current_budget().block // _ENTRY_BYTES)
    n_parts = max(1, ceil_div(n_entries, part_entries))
    if n_parts == 1:
        yield _sorted(blocks)
        return
    file, sizes, places = ScratchFile(), np.zeros(n_parts, np.int64), [list[Place]() for _ in range(n_parts)]
    for block in map(np.concatenate, in_groups(blocks, len, part_entries)):
        for part, members in _by_part(block, n_parts):
            sizes[part] += len(members)
            places[part].append(file.write(block.take(members, axis=0)))
    current_budget().require({"the rows that share one id": 3 * _ENTRY_BYTES * sizes.max()}, "Give each its own")
    for own in places:
        yield _sorted(file.read(place).copy() for place in own)  # a copy holds no mapping of the file open


def write_run(writer: GroupWriter, blocks: Iterable[Entries], n_entries: int, start: int, stop: int) -> DigestRun:
    """Sort entries and write them. `blocks` has for each block its first word and the checksum up to its end."""
    parts = []
    lay_out_folder(writer.files, IDS)
    for entries in sorted_parts(blocks, n_entries):
        checksums = running_checksums(entries.reshape(-1).view(np.uint8), piece_bytes=_ENTRY_BYTES * _BLOCK_ENTRIES)
        table = np.column_stack([entries[::_BLOCK_ENTRIES, 0], np.array(checksums, np.uint64)])
        parts.append(writer.write(IDS, {"entries": entries, "blocks": table}))
    return DigestRun(start, stop, tuple(parts))


def n_runs_to_keep(runs: Sequence[DigestRun], n_entries: int) -> int:
    """Say how many runs stay as they are. The later ones are written again, together with so many new entries."""
    n_kept = len(runs)
    while n_kept and runs[n_kept - 1].size <= _GROWTH * n_entries:
        n_kept -= 1
        n_entries += runs[n_kept].size
    return n_kept


def look_up(files: Files, read: ReadArray, runs: Sequence[DigestRun], wanted: Entries) -> tuple[np.ndarray, np.ndarray]:
    """Find the stored entries of some ids. Returns the place of each among the wanted ones, and its number."""
    places, numbers = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for run in runs:
        for number, own in _by_part(wanted, len(run.parts)):
            part = run.parts[number]
            if not part.n_rows:
                continue
            stored = _blocks_with(files, part, read(part, "blocks"), wanted[own, 0])
            low, high = _equal_range(stored[:, 0], wanted[own, 0])
            candidates, own = stored[rows_in(low, high - low)], own.repeat(high - low)
            is_same = _same_ids(candidates, wanted[own])
            places.append(own[is_same])
            numbers.append(numbers_of(candidates[is_same]))
    return np.concatenate(places), np.concatenate(numbers)


def _equal_range(rising: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rising = np.ascontiguousarray(rising)
    return rising.searchsorted(words), rising.searchsorted(words, "right")


def _blocks_with(files: Files, part: Group, table: np.ndarray, words: np.ndarray) -> Entries:
    """Read the blocks in which entries may start with these words, and check them."""
    low, high = _equal_range(table[:, 0], words)
    low = np.maximum(low - 1, 0)
    blocks = np.unique(rows_in(low, np.maximum(high - low, 1)))
    breaks = np.diff(blocks) > (_REMOTE_GAP if files.remote else 1)
    firsts, stops = blocks[np.append(True, breaks)], blocks[np.append(breaks, True)] + 1
    starts, ends = firsts * _BLOCK_ENTRIES, np.minimum(stops * _BLOCK_ENTRIES, part.n_rows)
    offsets, checksums = _ENTRY_BYTES * offsets_of(ends - starts), np.append(0, table[:, 1].astype(np.int64))
    content, path = np.empty(offsets[-1], np.uint8), part.chunk_path("entries")

    def read(piece: list[int]) -> None:
        start, begin, end, before, after = piece
        read_checked(files, path, start, content[begin:end], before, after)

    pieces = np.column_stack([_ENTRY_BYTES * starts, offsets[:-1], offsets[1:], checksums[firsts], checksums[stops]])
    in_flight(read, pieces.tolist(), len(pieces) if files.remote else 1)
    return content.view(np.uint64).reshape(-1, 2)
