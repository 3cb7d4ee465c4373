"""The one way to change a store, and how a change takes rows out of segments and a sample, and into a log."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from streamhash.arrays.offsets import ceil_div
from streamhash.errors import ConflictError
from streamhash.runtime.budget import current_budget
from streamhash.runtime.threads import in_threads
from streamhash.schema import Labels
from streamhash.storage import identity, log
from streamhash.storage.digests import entries_of, numbers_of
from streamhash.storage.files import Files
from streamhash.storage.groups import Group, GroupWriter, read_group
from streamhash.storage.manifest import DATASET, INDEX, Manifest, Note, Segment
from streamhash.storage.segments import Segmenting, has_column, read_deleted, read_live, read_serials, write_segment
from streamhash.storage.snapshot import NO_SUCCESSOR, Removed, Snapshot, split_serials

Step = Callable[[Snapshot], Manifest | None]  # makes the next state of a store, or None if it is to stay as it is

_MAX_KEY_LENGTH = 8192
_KEYS_IN_COMMIT = 64  # more go into a page, so that a commit stays small
_STRETCH = 1 << 16  # the serial numbers whose marks a `Removal` keeps together
_LOG_GROUP_ENTRIES = 1 << 16  # the last group of a data set's log is written again until it has this many
SYNCED = Note("sync")  # what is noted of a file whose rows came in from a data set, together with those of others


class OvertakenError(ConflictError):
    """Another writer has changed what a change was planned on, so it has to be planned again."""


class _RepeatError(Exception):
    """Another writer has just made a change with the same keys."""


class Outcome(NamedTuple):
    """The manifest that a change was applied to, and the one that the store has after it."""

    before: Manifest
    after: Manifest

    @property
    def committed(self) -> bool:
        """Whether the change had anything to do."""
        return self.after is not self.before


class Admission(NamedTuple):
    """The terms on which rows with ids go in."""

    where: str  # what messages call the rows
    # Whether the newest row of an id takes the place of the others. If not, a repeated id is refused.
    replacing: bool = False
    reviving: bool = False  # Whether erased ids are allowed again. If not, their rows are left out.


class Change:
    """Steps that become one commit. Use it in a `with` block, which removes its files if it fails.

    The rows' files are written once. If another writer commits first, the steps are replayed on that commit.
    """

    def __init__(
        self, operation: str, start: Snapshot, writer: GroupWriter, publish: Callable[["Change"], Outcome]
    ) -> None:
        self.start, self.writer, self._publish = start, writer, publish
        self.draft = start.followed_by(writer.files, start.manifest)  # the store as it is after the steps so far
        self._base, self._steps = start.manifest, list[Step]()
        self.spared: set[str] = set()  # groups of an earlier commit that the change takes up again
        self.n_erased = 0  # how many of the rows that were given to `admit` it has left out
        self._operation, self._may_be_published = operation, False
        self._superseded: list[Group] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: type | None, *error: object) -> None:
        if error_class and not self._may_be_published:
            log.discard(self.writer.files, [self.writer])

    def apply(self, step: Step) -> None:
        """Take a step that depends on the state of the store, or may refuse it. It is taken again after a lost race."""
        self._steps.append(step)
        self.draft = self._after(self.draft, step(self.draft))

    def _after(self, draft: Snapshot, manifest: Manifest | None) -> Snapshot:
        return draft if not manifest or manifest is draft.manifest else draft.followed_by(self.writer.files, manifest)

    def update(self, **fields: Any) -> None:
        self.apply(lambda draft: replace(draft.manifest, **fields))

    def note(self, notes: Mapping[str, Note]) -> None:
        """Record the keys that the store does not have yet."""
        self.apply(partial(_with_keys, self.writer, notes))

    def claim(self, keys: Sequence[str], note: Note) -> bool:
        """Record the keys that name this change, unless it has been made before. Returns whether it is new."""
        if _is_repeat(keys, note, self.draft):
            return False

        def claimed(draft: Snapshot) -> Manifest:
            if _is_repeat(keys, note, draft):
                raise _RepeatError
            return _with_keys(self.writer, dict.fromkeys(keys, note), draft)

        self.apply(claimed)
        return True

    def widen(self, labels: Labels) -> None:
        """Take on labels that follow the stored ones. The stored rows have zeros for those."""

        def widened(draft: Snapshot) -> Manifest:
            stored = draft.schema.labels
            if not stored or not (stored.are_first_of(labels) or labels.are_first_of(stored)):
                advice = "Refresh, and make it again."
                raise ConflictError(f"{draft.files.location} has other labels than this change builds on. {advice}")
            return draft.manifest.with_labels(labels if labels.count > stored.count else stored)

        self.apply(widened)

    def append(self, segments: Sequence[Segment]) -> None:
        """Add segments that have been written, whatever their ids."""
        self.apply(partial(_appended, segments))

    def admit(self, segments: Sequence[Segment], admission: Admission) -> None:
        """Add segments so that each id names one row, and erased ids stay out."""

        def admitted(before: Snapshot) -> Manifest:
            given, first = identity.ids_to_match(before, segments), before.manifest.next_serial
            if not given.size:
                return _appended(segments, before)
            before = self._after(before, identity.with_salt(before))
            repeats, replaced, erased = identity.RepeatCount(), Removal(self.writer), []
            for match in identity.match_ids(before, given, admission.reviving):
                repeats.note(match)
                replaced.mark(np.append(match.stored, first + match.superseded))
                erased.append(match.erased)
            if not admission.replacing:
                repeats.require_none(given, admission.where, "add them")
            draft = self._after(before, _appended(segments, before))
            draft = self._after(draft, replaced.applied_to(draft))
            if admission.reviving:
                return identity.with_erasures(self.writer, draft, np.concatenate(erased), identity.RESTORED)
            self.n_erased = sum(map(len, erased))
            return self._purged(draft, first + numbers_of(np.concatenate(erased)))

        self.apply(admitted)

    def leave_out(self, serials: np.ndarray) -> None:
        """Take back rows that this change has appended, so that no file has them. Their serial numbers stay used."""
        self.apply(lambda draft: self._purged(draft, serials))

    def _purged(self, draft: Snapshot, serials: np.ndarray) -> Manifest:
        if not len(serials):
            return draft.manifest
        serials = np.sort(serials)
        holders = {segment.group.path: segment.group for segment, _ in split_serials(draft.manifest.segments, serials)}
        self.supersede(holders.values())
        manifest = Removal(self.writer, serials).applied_to(draft)
        segments: list[Segment] = []
        for one in manifest.segments:
            segments += rewrite(draft, Segmenting(one.size), self.writer, [one]) if one.group.path in holders else [one]
        return replace(manifest, segments=tuple(segments))

    def supersede(self, groups: Iterable[Group]) -> None:
        """Have new groups removed after the commit if it does not need them, since they may hold erased rows."""
        self._superseded += groups

    def index_ids(self, afresh: bool = False) -> None:
        """Bring the table of ids up to date if that is due. After a lost race, that is left to the next change."""
        planned = self.draft
        self.apply(lambda draft: identity.with_id_table(self.writer, draft, afresh) if draft is planned else None)

    def remove(self, serials: np.ndarray, successors: np.ndarray | None = None) -> None:
        """Remove the rows with these serial numbers, of which some may be gone already.

        A data set logs them, with the serial numbers of any `successors` that take their places.
        """
        serials, places = np.unique(serials, return_index=True)
        replaced = None if successors is None else Removed(serials, successors[places])
        self.apply(partial(Removal(self.writer, serials).applied_to, replaced=replaced))

    def remove_from(self, serial: int) -> None:
        """Remove all rows from a serial number on."""
        removal = Removal(self.writer)

        def removed(draft: Snapshot) -> Manifest:
            for segment in draft.manifest.segments_from(serial):
                serials = read_serials(draft.files, segment)
                removal.mark(serials[serials >= serial])
            return removal.applied_to(draft)

        self.apply(removed)

    def erase(self, ids: np.ndarray) -> None:
        """Delete every row that has one of the ids. A model or a data set keeps those ids out from now on."""

        def erased(before: Snapshot) -> Manifest:
            found, serials = before.rows_with(np.unique(ids))
            manifest = Removal(self.writer, serials).applied_to(before)
            draft = self._after(before, replace(manifest, n_deleted=manifest.n_deleted + before.size - manifest.size))
            if manifest.kind == INDEX or not draft.schema.ids or not len(found):
                return draft.manifest
            draft = self._after(draft, identity.with_salt(draft))
            entries = entries_of(found, 0, draft.manifest.salt)
            return identity.with_erasures(self.writer, draft, entries, identity.ERASED)

        self.apply(erased)

    def commit(self) -> Outcome:
        """Publish the change, unless it leaves the store as it is. The store moves on to the result."""
        outcome = self._publish(self)
        self._discard_superseded(outcome.after)
        return outcome

    def abandon(self) -> None:
        """Give the change up, and remove its files."""
        log.discard(self.writer.files, [self.writer])
        self._discard_superseded(self.start.manifest)

    def _discard_superseded(self, kept: Manifest) -> None:
        needed = kept.paths() if self._superseded else set()
        self.writer.discard(group for group in self._superseded if group.path not in needed)

    def applied_to(self, newest: Snapshot) -> Manifest | None:
        """Return what the steps make of a commit, or None if they have nothing to do there. A store asks for this."""
        self._may_be_published, base = False, newest.manifest
        if base.rolled_back != self._base.rolled_back:
            raise ConflictError(f"{newest.files.location} was rolled back during this change. Make it again.")
        if base.uuid != self._base.uuid:
            self._base, self.draft = base, newest.followed_by(self.writer.files, base)
            try:
                for step in self._steps:
                    self.draft = self._after(self.draft, step(self.draft))
            except _RepeatError:
                return None
        new = self.draft.manifest
        if new == base:
            return None
        self._may_be_published = True
        before, after = ((one.tally, one.cursor, one.erased, one.rolled_back) for one in (base, new))
        return replace(new, operation=self._operation, changes=base.changes + (base.number > 0 and before != after))


def _appended(segments: Sequence[Segment], draft: Snapshot) -> Manifest:
    needed = [name for name, column in draft.manifest.columns.items() if column.default is None]
    if lacking := [name for name in needed for one in segments if not has_column(one.group, name)]:
        raise ValueError(f"The rows of {draft.files.location} have {lacking[0]}, but the new rows have none.")
    return draft.manifest.appended(segments)


def _with_keys(writer: GroupWriter, notes: Mapping[str, Note], draft: Snapshot) -> Manifest:
    """A new page takes in the earlier ones that are no larger, so that there are few."""
    new = {key: note for key, note in notes.items() if key not in draft.keys}
    if not new:
        return draft.manifest
    keys, pages = draft.manifest.keys | new, list(draft.manifest.key_pages)
    if len(keys) <= _KEYS_IN_COMMIT:
        return replace(draft.manifest, keys=keys)
    while pages and pages[-1].nbytes <= 2 * len(json.dumps(keys)):
        keys = draft.key_page(pages.pop()) | keys
    log.lay_out_folder(writer.files, log.KEYS)
    page = writer.write(log.KEYS, {"notes": np.frombuffer(json.dumps(keys).encode(), np.uint8)})
    return replace(draft.manifest, key_pages=(*pages, page), keys={})


def _is_repeat(keys: Sequence[str], note: Note, store: Snapshot) -> bool:
    """Say whether a change has been made. A key that another change has used is an error."""
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"key must be a string, not {type(key).__name__}.")
        if not 0 < len(key) <= _MAX_KEY_LENGTH:
            raise ValueError(f"key must have 1 to {_MAX_KEY_LENGTH} characters, but has {len(key)}.")
        if (earlier := store.keys.get(key)) and earlier not in (note, SYNCED):
            raise ValueError(
                f"The key {key!r} was used to {earlier.kind} {earlier.n_rows} rows, and is now given to {note.kind} "
                f"{note.n_rows}. Give each change its own key."
            )
    n_known = sum(key in store.keys for key in keys)
    if 0 < n_known < len(keys):
        raise ConflictError("Another writer has just added some of these files, so none was added. Run it again.")
    return n_known > 0


class Removal:
    """Removes the marked rows from whichever segments a commit has. After a lost race, it looks only at new ones.

    The marks are one bit for each serial number, in the stretches of those that have any. No id is read, so the time
    hardly depends on the size of the store.
    """

    def __init__(self, writer: GroupWriter, serials: np.ndarray | None = None) -> None:
        self._writer = writer
        self._bits: dict[int, np.ndarray] = {}
        self._seen: set[tuple[str, int]] = set()
        self._emptied: set[tuple[str, int]] = set()
        self._deletions: dict[tuple[str, int], Group] = {}
        if serials is not None:
            self.mark(serials)

    def mark(self, serials: np.ndarray) -> None:
        """Mark more rows, of which some may be gone already."""
        stretches, places = np.divmod(np.sort(serials), _STRETCH)
        numbers, starts = np.unique(stretches, return_index=True)
        for number, own in zip(numbers.tolist(), np.split(places, starts[1:]), strict=False):
            is_marked = np.zeros(_STRETCH, bool)
            is_marked[own] = True
            self._bits[number] = np.packbits(is_marked) | self._bits.get(number, 0)

    def left_of(self, snapshot: Snapshot, segments: Sequence[Segment]) -> tuple[Segment, ...]:
        """Return the segments less those rows."""
        candidates = []
        stops = [*(one.first for one in segments[1:]), snapshot.manifest.next_serial]
        for segment, stop in zip(segments, stops, strict=False):
            spanned = range(segment.first // _STRETCH, stop // _STRETCH + 1)
            if _state(segment) not in self._seen and (stretches := [one for one in spanned if one in self._bits]):
                candidates.append((segment, stretches, stop))
        largest = max((segment.group.nbytes for segment, _, _ in candidates), default=1)
        in_threads(lambda one: self._write(snapshot, *one), candidates, current_budget().tasks_at_once(largest))
        self._seen.update(map(_state, segments))
        left = (one for one in segments if _state(one) not in self._emptied)
        return tuple(one._replace(deleted=self._deletions.get(_state(one), one.deleted)) for one in left)

    def _write(self, snapshot: Snapshot, segment: Segment, stretches: list[int], stop: int) -> None:
        marked = [one * _STRETCH + np.flatnonzero(np.unpackbits(self._bits[one]).view(bool)) for one in stretches]
        serials = np.concatenate(marked)
        offsets = serials[(serials >= segment.first) & (serials < stop)] - segment.first
        positions = snapshot.positions_among(segment, offsets) if len(offsets) else offsets
        if not len(positions := positions[positions >= 0].astype(np.int32)):
            return
        positions = np.union1d(read_deleted(self._writer.files, segment), positions)
        if len(positions) == segment.size:
            self._emptied.add(_state(segment))
        elif len(positions) > segment.size - segment.live:
            self._deletions[_state(segment)] = self._writer.write("deletions", {"positions": positions})

    def applied_to(self, before: Snapshot, replaced: Removed | None = None) -> Manifest:
        """Return the manifest without those rows. `replaced` has the rising serials of rows with a successor."""
        writer, left = self._writer, self.left_of(before, before.manifest.segments)
        manifest = replace(before.manifest, segments=left)
        if manifest.size == before.size:
            return before.manifest
        if manifest.sample:
            manifest = replace(manifest, sample=_sample_left(before, manifest.sample, left, writer))
        if manifest.kind == DATASET:
            serials = lost_rows(writer.files, before.manifest.segments, left)
            successors = np.full(len(serials), NO_SUCCESSOR)
            if replaced:
                successors = replaced.successors[replaced.serials.searchsorted(serials)]
            manifest = replace(manifest, removals=_logged(manifest.removals, Removed(serials, successors), writer))
        return manifest


def _state(segment: Segment) -> tuple[str, int]:
    """Rows only ever leave a segment, so their number says which it has."""
    return segment.group.path, segment.live


def lost_rows(files: Files, before: Sequence[Segment], after: Sequence[Segment]) -> np.ndarray:
    """Return the rising serial numbers of the rows that some segments have lost, or that have gone with one."""
    left, lost = {segment.group.path: segment for segment in after}, [np.empty(0, np.int64)]
    for old in before:
        new = left.get(old.group.path)
        if new is None or new.live < old.live:
            is_lost = read_live(files, old) & ~read_live(files, new) if new else read_live(files, old)
            lost.append(read_serials(files, old)[is_lost])
    return np.concatenate(lost)


def _sample_left(before: Snapshot, sample: Group, left: Sequence[Segment], writer: GroupWriter) -> Group:
    segments, serials = before.manifest.segments, before.read_whole(sample, "serials")
    unchanged = set(map(_state, left))
    is_changed = np.array([_state(segment) not in unchanged for segment in segments], bool)
    in_doubt = is_changed[np.searchsorted([segment.first for segment in segments], serials, "right") - 1]
    live = np.ones(len(serials), bool)
    live[in_doubt] = before.with_segments(left).is_live(serials[in_doubt])
    if live.all():
        return sample
    return writer.write("weights", {name: array[live] for name, array in read_group(writer.files, sample).items()})


def _logged(log: tuple[Group, ...], removed: Removed, writer: GroupWriter) -> tuple[Group, ...]:
    entries = removed._asdict()
    if log and log[-1].n_rows < _LOG_GROUP_ENTRIES:
        earlier, log = read_group(writer.files, log[-1]), log[:-1]
        entries = {name: np.concatenate([earlier[name], values]) for name, values in entries.items()}
    return *log, writer.write("deletions", entries)


def rewrite(snapshot: Snapshot, segmenting: Segmenting, writer: GroupWriter, run: Sequence[Segment]) -> list[Segment]:
    """Write the live rows again. That gives one segment, unless they were written under a larger budget."""
    serials = np.concatenate([read_serials(snapshot.files, one)[read_live(snapshot.files, one)] for one in run])
    readers = snapshot.with_segments(run).readers()
    stored = {name: reader for name, reader in readers.items() if any(has_column(one.group, name) for one in run)}
    step = ceil_div(len(serials), ceil_div(sum(map(segmenting.fill, run)), segmenting.max_rows))
    ranges = pairwise([*range(0, len(serials), step), len(serials)])
    parts = (({name: one.read(*ends) for name, one in stored.items()}, serials[slice(*ends)]) for ends in ranges)
    return [write_segment(writer, segmenting, *part) for part in parts]
