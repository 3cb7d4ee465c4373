"""One commit of a store, for reading. It never changes, so threads and workers can share it."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter, call
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamhash.arrays.bags import join_readers
from streamhash.arrays.blocks import Sparse, stack
from streamhash.arrays.labels import sets_of
from streamhash.arrays.offsets import offsets_of, rows_in, split_among
from streamhash.arrays.readers import Reader
from streamhash.runtime import cache
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_flight, in_threads
from streamhash.schema import STRING
from streamhash.storage.digests import Entries, entries_of, look_up
from streamhash.storage.files import Files
from streamhash.storage.groups import PIECE_BYTES, Group, PieceReader, read_array
from streamhash.storage.ids import IdBlock, IdSet, join_id_blocks
from streamhash.storage.manifest import Manifest, Note, Segment
from streamhash.storage.segments import SegmentReaders, default_rows, no_rows, read_live, read_serials, widened

T = TypeVar("T")
Item = TypeVar("Item")
Wanted = tuple[Group, np.ndarray]  # a group, and the positions of some of its rows

NO_SUCCESSOR = -1
_THREADED_READ = 256 << 10  # smaller reads from a disk are quicker on one thread
_WORTH_CACHING = 4  # an array is read whole once earlier queries have wanted a row for one in this many of its pieces


def worth_reading_whole(n_pieces: int, n_rows: int, n_earlier: int) -> bool:
    """Say whether to read all pieces of an array for a query that wants `n_rows`, after others wanted `n_earlier`."""
    return max(n_rows, n_earlier * _WORTH_CACHING) >= n_pieces


def split_serials(segments: Sequence[Segment], serials: np.ndarray) -> list[tuple[Segment, np.ndarray]]:
    """Return each segment that may have any of some rising serial numbers, with those less its first."""
    starts = np.array([*(segment.first for segment in segments), np.iinfo(np.int64).max])
    return [(segments[number], offsets) for number, offsets in split_among(serials, starts)]


class Removed(NamedTuple):
    """Entries of a data set's log: the serial numbers of rows, and of those that took their places or NO_SUCCESSOR."""

    serials: np.ndarray
    successors: np.ndarray


class Snapshot:
    """A manifest, the files that it refers to, and whatever has been worked out from them so far.

    Whatever it reads of a column is as the manifest describes that column, also from a segment that was written before
    the column was added or widened.
    """

    def __init__(self, files: Files, manifest: Manifest, owner: cache.Owner) -> None:
        self.files, self.manifest, self.owner = files, manifest, owner
        self.schema = manifest.schema
        self.id_dtype = np.dtype(object if self.schema.id_kind == STRING else np.int64)
        self._widths = {name: column.width for name, column in manifest.columns.items() if not column.sparse}
        self._of_commit: dict[Hashable, Any] = {}
        self._of_generation: dict[Hashable, Any] = {}
        self._asked: Counter[tuple[str, str]] = Counter()  # the rows that queries have wanted of each array

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.files, self.manifest, self.owner)

    @cached_property
    def size(self) -> int:
        """The number of live rows."""
        return self.manifest.size

    @cached_property
    def keys(self) -> dict[str, Note]:
        """The keys that changes have used in this generation, in order."""
        keys: dict[str, Note] = {}
        for page in self.manifest.key_pages:
            keys |= self.key_page(page)
        return keys | self.manifest.keys

    def key_page(self, page: Group) -> dict[str, Note]:
        if (keys := self._of_generation.get(page.path)) is None:
            notes = json.loads(self.read_whole(page, "notes").tobytes())
            keys = self._of_generation[page.path] = dict(zip(notes, map(Note._make, notes.values()), strict=True))
        return keys

    def followed_by(self, files: Files, manifest: Manifest) -> "Snapshot":
        """Return the snapshot of a later state of the same store."""
        is_continued = manifest.rolled_back == self.manifest.rolled_back  # the cache counts on rows only ever going
        later = Snapshot(files, manifest, self.owner if is_continued else cache.Owner())
        if manifest.generation == self.manifest.generation:
            later._of_generation = self._of_generation
            for page in self.manifest.key_pages:
                if page not in manifest.key_pages:
                    self._of_generation.pop(page.path, None)
        return later

    def apart(self) -> "Snapshot":
        """Return a copy that shares nothing in the cache, as a draft must: a lost race renumbers its rows."""
        return Snapshot(self.files, self.manifest, cache.Owner())

    def with_segments(self, segments: Sequence[Segment]) -> "Snapshot":
        """Return a snapshot of just these segments, with no cells."""
        manifest = replace(self.manifest, segments=tuple(segments), cells=None, keys={}, id_runs=())
        return Snapshot(self.files, manifest, self.owner)

    def for_commit(self, name: Hashable, compute: Callable[..., T], *args: Any) -> T:
        """Return something small that follows from this commit. It is computed from the arguments on first use."""
        if name not in self._of_commit:
            self._of_commit.setdefault(name, compute(*args))
        return self._of_commit[name]

    def for_generation(self, name: Hashable, compute: Callable[[], T]) -> T:
        """Return something that all commits of a generation share, such as its encoder."""
        if (known := self._of_generation.get(name)) is None:
            known = self._of_generation[name] = compute()
        return known

    # Rows, by their serial numbers and their ids

    def readers(self, ranges: Sequence[range] | None = None) -> dict[str, Reader]:
        """Return a reader for each column, of all live rows or of those with serial numbers in some rising ranges."""
        columns, source = self.manifest.columns, SegmentReaders(self.files, cache.Owner())
        if ranges is None:
            runs = [(segment, range(segment.size)) for segment in self.manifest.segments]
        else:
            runs = [run for serials in ranges for run in self._runs(serials)]
        parts = [source.live_rows(segment, positions, columns) for segment, positions in runs]
        parts = [part for part in parts if next(iter(part.values())).shape[0]]
        return {name: join_readers([part[name] for part in parts] or [no_rows(columns[name])]) for name in columns}

    def _runs(self, serials: range) -> Iterator[tuple[Segment, range]]:
        """Yield the segments that may have these serial numbers, each with the positions of those rows."""
        segments, first_of = self.manifest.segments, attrgetter("first")
        first = max(0, bisect_right(segments, serials.start, key=first_of) - 1)
        for segment in segments[first : bisect_left(segments, serials.stop, key=first_of)]:
            ends = np.array([serials.start, serials.stop]) - segment.first
            if "serials" in segment.group.arrays:
                ends = self.read_whole(segment.group, "serials").searchsorted(ends)
            if positions := range(*ends.clip(0, segment.size).tolist()):
                yield segment, positions

    def n_live(self, serials: range) -> int:
        """Count the live rows with serial numbers in a range."""
        return sum(int(read_live(self.files, one)[rows.start : rows.stop].sum()) for one, rows in self._runs(serials))

    def is_live(self, serials: np.ndarray) -> np.ndarray:
        """Say for each serial number whether the store has that row."""
        live = [np.empty(0, np.int64)]
        for segment, offsets in split_serials(self.manifest.segments, np.unique(serials)):
            positions = self.positions_among(segment, offsets)
            live.append(segment.first + offsets[(positions >= 0) & read_live(self.files, segment)[positions]])
        return np.isin(serials, np.concatenate(live))

    def positions_among(self, segment: Segment, offsets: np.ndarray) -> np.ndarray:
        """Return where a segment has the rows with these serial numbers less its first, or −1 for one that it lacks."""
        positions = np.minimum(self._positions_of(segment, offsets), segment.size - 1)
        return np.where(self._serials_at(segment, positions) == segment.first + offsets, positions, -1)

    def _serials_at(self, segment: Segment, positions: np.ndarray) -> np.ndarray:
        if "serials" in segment.group.arrays and len(positions):
            return segment.first + self.values_in("serials", [(segment.group, positions)])
        return segment.first + positions

    def _positions_of(self, segment: Segment, offsets: np.ndarray) -> np.ndarray:
        """Do the same for rows that the segment is known to have, and read as little as pays."""
        group = segment.group
        if "serials" not in group.arrays:
            return offsets
        whole, n_pieces = cache.peek(self._key(group, "serials")), group.arrays["serials"].n_pieces
        n_reads = len(offsets) * n_pieces.bit_length()
        if whole is None and n_reads < n_pieces and not self._worth_caching("serials", group, n_reads):
            self._asked[group.path, "serials"] += n_reads
            return np.array([self._pieces(group, "serials").find(offset) for offset in offsets])
        return (self.array(group, "serials") if whole is None else whole).searchsorted(offsets)

    def take(self, name: str, serials: np.ndarray) -> np.ndarray:
        """Return a column's values, dense, for live rows with serial numbers whose shape gives the first axes."""
        if name == "labels" and self.manifest.has_sparse_labels:
            return self.take_sets(serials).astype(np.float64).toarray().reshape(*serials.shape, self.schema.n_labels)
        order = np.argsort(serials, axis=None)
        found = split_serials(self.manifest.segments, serials.reshape(-1)[order])
        wanted = [(segment.group, self._positions_of(segment, offsets)) for segment, offsets in found]
        rising = self.values_in(name, wanted) if wanted else default_rows(self.manifest.columns[name], 0)
        values = np.empty_like(rising)
        values[order] = rising
        return values.reshape(serials.shape + values.shape[1:])

    def take_sets(self, serials: np.ndarray) -> Sparse:
        """Return the classes or the label sets of live rows as sparse rows, in the flat order of their numbers."""
        rising, places = np.unique(serials, return_inverse=True)
        found = split_serials(self.manifest.segments, rising)
        wanted = [(segment.group, self._positions_of(segment, offsets)) for segment, offsets in found]
        parts = self.each_read(lambda one: self._sets_in(*one), wanted, PIECE_BYTES)
        numbers, sizes = map(np.concatenate, zip((rising[:0], rising[:0]), *parts, strict=True))
        return sets_of(numbers, sizes, self.schema.n_labels)[places.reshape(-1)]

    def _sets_in(self, group: Group, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of some rows' labels, and how many of them each row has."""
        if "labels" in group.arrays:
            rows = self.values_in("labels", [(group, positions)])
            return rows.nonzero()[1], np.count_nonzero(rows, axis=1)
        key = self._key(group, "labels_starts")
        starts = cache.fetch(key, lambda: offsets_of(self.read_whole(group, "labels_row_sizes")))
        sizes = starts[positions + 1] - starts[positions]
        entries = rows_in(starts[positions], sizes)
        return self.values_in("labels_columns", [(group, entries)]) if len(entries) else entries, sizes

    def ids_of(self, serials: np.ndarray) -> np.ndarray:
        """Return the ids of the rows with these serial numbers, in the same shape."""
        return self.take("ids", serials) if self.schema.ids else serials

    def ids_in(self, segment: Segment) -> np.ndarray:
        """Return the id of each of a segment's rows, the deleted ones too."""
        return self.array(segment.group, "ids") if self.schema.ids else read_serials(self.files, segment)

    def live_ids(self, segments: Sequence[Segment] | None = None) -> Iterator[IdBlock]:
        """Yield the ids and the serial numbers of the live rows of some segments or of all. They must have ids."""
        for segment in self.manifest.segments if segments is None else segments:
            live = read_live(self.files, segment)
            yield IdBlock(self.read_whole(segment.group, "ids")[live], read_serials(self.files, segment)[live])

    def require_room_for_ids(self) -> None:
        """Refuse to look ids up if those of one segment, which may have to be read whole, exceed the budget."""
        if size := self.for_commit("largest ids", self._largest_ids):
            current_budget().require({"the ids of one segment": size}, "Write the store again under this budget")

    def _largest_ids(self) -> int:
        stored = (segment.group.arrays.get("ids") for segment in self.manifest.segments)
        return max((array.nbytes for array in stored if array), default=0)

    def locate(self, segment: Segment, wanted: IdSet) -> np.ndarray:
        """Return the rising positions of the segment's live rows whose ids are wanted."""
        if not self.schema.ids and "serials" not in segment.group.arrays:
            positions = np.unique(wanted.between(segment.first, segment.first + segment.size - 1)) - segment.first
        elif segment.id_range and not len(wanted.between(*segment.id_range)):
            positions = np.empty(0, np.int64)
        else:
            positions = np.flatnonzero(wanted.contains(self.ids_in(segment)))
        return positions[read_live(self.files, segment)[positions]] if segment.deleted and len(positions) else positions

    def scanned_for(self, ids: np.ndarray) -> Iterator[IdBlock]:
        """Yield the ids and the serial numbers of the live rows that have these ids, and that no table of ids has."""
        wanted, segments = IdSet(ids), self.manifest.unindexed()
        self.require_room_for_ids()
        located = self.each_read(partial(self.locate, wanted=wanted), segments, self._largest_ids())
        for segment, positions in zip(segments, located, strict=True):
            if len(positions):
                serials = self._serials_at(segment, positions)
                yield IdBlock(self.ids_in(segment)[positions] if self.schema.ids else serials, serials)

    def indexed_with(self, wanted: Entries) -> tuple[np.ndarray, np.ndarray]:
        """Find live rows in the table of ids. Returns the place of each among the wanted, and its serial number."""
        places, serials = look_up(self.files, self.array, self.manifest.id_runs, wanted)
        is_live = self.is_live(serials)
        return places[is_live], serials[is_live]

    def rows_with(self, ids: np.ndarray) -> IdBlock:
        """Return the ids and the serial numbers of all live rows that have any of some distinct ids."""
        blocks = [IdBlock(ids[:0], np.empty(0, np.int64)), *self.scanned_for(ids)]
        if self.manifest.id_runs:
            places, serials = self.indexed_with(entries_of(ids, 0, self.manifest.salt))
            blocks.append(IdBlock(ids[places], serials))
        return join_id_blocks(blocks)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the serial number of the newest live row with each id, or −1 if there is none, in the same shape."""
        distinct, inverse = np.unique(ids, return_inverse=True)
        newest, (held, serials) = np.full(len(distinct), -1), self.rows_with(distinct)
        np.maximum.at(newest, distinct.searchsorted(held), serials)
        return newest[inverse.reshape(ids.shape)]

    def log_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Removed]:
        """Yield the entries of the log of removals from `start` to `stop`, a group at a time."""
        first = 0
        for group in self.manifest.removals:
            low, high = max(0, start - first), group.n_rows if stop is None else min(group.n_rows, stop - first)
            if low < high:
                yield Removed(*(self.read_whole(group, name)[low:high] for name in Removed._fields))
            first += group.n_rows

    def removed_since(self, start: int) -> Removed:
        """Return the log's entries from `start` on."""
        none = Removed(np.empty(0, np.int64), np.empty(0, np.int64))
        return Removed(*map(np.concatenate, zip(none, *self.log_blocks(start), strict=True)))

    # The arrays of groups, by the positions of their rows

    def read_whole(self, group: Group, name: str) -> np.ndarray:
        """Read one of a group's arrays, past the cache."""
        if name not in group.arrays:
            return default_rows(self.manifest.columns[name], group.n_rows)
        return widened(read_array(self.files, group, name), self._widths.get(name))

    def array(self, group: Group, name: str) -> np.ndarray:
        """Return the same through the cache."""
        return cache.fetch(self._key(group, name), partial(self.read_whole, group, name))

    def _key(self, group: Group, name: str) -> cache.Key:
        return self.owner.name, group.path, name, self._widths.get(name)

    def _pieces(self, group: Group, name: str) -> PieceReader:
        return self.for_commit((group.path, name), PieceReader, self.files, group, name)

    def read_range(self, group: Group, name: str, start: int, stop: int) -> np.ndarray:
        if name not in group.arrays:
            return default_rows(self.manifest.columns[name], stop - start)
        if not group.arrays[name].n_pieces:  # it is small, so all ranges can share one read
            return self.array(group, name)[start:stop]
        return widened(self._pieces(group, name).read(start, stop), self._widths.get(name))

    def read_rows(self, group: Group, name: str, positions: np.ndarray) -> np.ndarray:
        """Read some of an array's rows from their pieces, past the cache."""
        if name not in group.arrays:
            return default_rows(self.manifest.columns[name], len(positions))
        array, reader, order = group.arrays[name], self._pieces(group, name), np.argsort(positions)
        values, rising = np.empty((len(positions), *array.shape[1:]), array.dtype), positions[order]

        def read(run: slice) -> None:
            first, last = int(rising[run][0]), int(rising[run][-1])
            values[order[run]] = reader.read(first, last + 1).take(rising[run] - first, axis=0)

        runs = reader.runs(rising, current_budget().wave)
        reads = [reader.checksums] * self.files.remote + [partial(read, run) for run in runs]
        self.each_read(call, reads, min(array.nbytes, len(positions) * PIECE_BYTES) // len(runs))
        return widened(values, self._widths.get(name))

    def values_in(self, name: str, wanted: Sequence[Wanted]) -> np.ndarray:
        """Return some rows of one array from each of some groups, one group after another.

        Only their pieces are read, until queries have asked for so much of an array that it is worth caching whole.
        """
        wholes = [cache.peek(self._key(group, name)) for group, _ in wanted]
        unread = [one for one, whole in zip(wanted, wholes, strict=True) if whole is None]
        read: Iterator[np.ndarray] = iter(())
        if unread:
            largest = max(self._read_bytes(name, *one) for one in unread)
            read = iter(self.each_read(lambda one: self._uncached(name, *one), unread, largest))
        pairs = zip(wanted, wholes, strict=True)
        return stack([next(read) if whole is None else whole.take(rows, 0) for (_, rows), whole in pairs])

    def _uncached(self, name: str, group: Group, positions: np.ndarray) -> np.ndarray:
        if self._worth_caching(name, group, len(positions)):
            self._asked[group.path, name] = 0
            return self.array(group, name).take(positions, axis=0)
        self._asked[group.path, name] += len(positions)
        return self.read_rows(group, name, positions)

    def _read_bytes(self, name: str, group: Group, positions: np.ndarray) -> int:
        size = group.arrays[name].nbytes if name in group.arrays else 0
        return size if self._worth_caching(name, group, len(positions)) else min(size, PIECE_BYTES)

    def _worth_caching(self, name: str, group: Group, n_rows: int) -> bool:
        array, budget = group.arrays.get(name), current_budget()
        if array is None or not array.n_pieces:
            return array is not None
        fits = array.nbytes <= budget.shard and self.stored_bytes(name) <= budget.cache
        return fits and worth_reading_whole(array.n_pieces, n_rows, self._asked[group.path, name])

    def stored_bytes(self, name: str) -> int:
        """Return the size of all arrays with this name."""
        if (key := ("stored bytes", name)) not in self._of_commit:
            self._of_commit[key] = sum(one.arrays[name].nbytes for one in self.manifest.groups() if name in one.arrays)
        return self._of_commit[key]

    def each_read(self, read: Callable[[Item], T], items: Sequence[Item], read_bytes: int) -> list[T]:
        """Call a function that reads about this many bytes for each item, as many at once as pays."""
        at_once = current_budget().tasks_at_once(4 * read_bytes)
        if self.files.remote:
            return in_flight(read, items, at_once)
        return in_threads(read, items, at_once if read_bytes >= _THREADED_READ else 1)
