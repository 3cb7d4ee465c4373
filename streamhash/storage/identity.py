"""An id names one row, and an id that has been erased stays so. Both are settled here, by the digests of the ids.

The table of ids leads from an id to its row. It is written only once scanning the rows that it lacks would take long,
and integer ids that keep rising never need it. The table of erased ids says for each id what last happened to it.
"""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import offsets_of
from streamhash.settings import option
from streamhash.storage import digests
from streamhash.storage.digests import Entries, entries_of, last_of_id, numbers_of, sorted_parts, with_numbers
from streamhash.storage.groups import GroupWriter
from streamhash.storage.ids import Bucket, IdBlock, join_id_blocks, max_ids
from streamhash.storage.manifest import Manifest, Segment
from streamhash.storage.snapshot import Snapshot

NEVER_ERASED, RESTORED, ERASED = -1, 0, 1

_MAX_SCANNED_ROWS = 1 << 14  # scanning the ids of so many takes about as long as a commit
_MAX_OUT_OF_ORDER = 0.01  # among rising ids, a smaller share of others is not worth a table of all


def with_salt(draft: Snapshot) -> Manifest:
    """Give a store the key of its digests, if it has none yet."""
    return draft.manifest if draft.manifest.salt else replace(draft.manifest, salt=secrets.token_hex(32))


def _entries(blocks: Iterable[IdBlock], salt: str, first: int = 0) -> Iterator[Entries]:
    return (entries_of(ids, first + rows, salt) for ids, rows in blocks)


def _n_out_of_order(segments: Sequence[Segment]) -> int:
    """Count the rows of the segments whose ids do not simply go on rising from those before."""
    n_rows, greatest = 0, -np.inf
    for segment in segments:
        low, high = segment.id_range or (-np.inf, np.inf)
        n_rows += 0 if segment.rising and low > greatest else segment.live
        greatest = max(greatest, high)
    return n_rows


def are_rising(given: Bucket) -> bool:
    """Say whether some ids are integers that rise from row to row, so that none can be repeated."""
    greatest = -np.inf
    for ids, _ in given.blocks():
        if ids.dtype == object or int(ids[0]) <= greatest or (ids[1:] <= ids[:-1]).any():
            return False
        greatest = int(ids[-1])
    return True


def with_id_table(writer: GroupWriter, draft: Snapshot, afresh: bool = False) -> Manifest:
    """Bring the table of ids up to date if that is due. `afresh` also rids it of the rows that are gone."""
    manifest = draft.manifest
    if afresh and sum(run.size for run in manifest.id_runs) != manifest.size:
        manifest = replace(manifest, id_runs=())
    lacking = manifest.unindexed()
    n_lacking = sum(segment.live for segment in lacking)
    if not draft.schema.ids or _n_out_of_order(lacking) < max(_MAX_SCANNED_ROWS, _MAX_OUT_OF_ORDER * n_lacking):
        return manifest
    kept = manifest.id_runs[: digests.n_runs_to_keep(manifest.id_runs, n_lacking)]
    start, salt = kept[-1].stop if kept else 0, with_salt(draft).salt
    segments = manifest.segments_from(start)
    entries = _entries(draft.live_ids(segments), salt)
    run = digests.write_run(writer, entries, sum(segment.live for segment in segments), start, manifest.next_serial)
    return replace(manifest, salt=salt, id_runs=(*kept, run))


def states_of(store: Snapshot, entries: Entries) -> np.ndarray:
    """Return ERASED, RESTORED or NEVER_ERASED for each digest."""
    latest = np.full(len(entries), NEVER_ERASED)  # a number is twice that of its change, plus the state that it gave
    np.maximum.at(latest, *digests.look_up(store.files, store.array, store.manifest.erased, entries))
    return np.where(latest < 0, NEVER_ERASED, latest % 2)


def erasures(store: Snapshot, ids: np.ndarray) -> np.ndarray:
    """Return the same for each id."""
    if not store.manifest.erased:
        return np.full(len(ids), NEVER_ERASED)
    return states_of(store, entries_of(ids, 0, store.manifest.salt))


def with_erasures(writer: GroupWriter, draft: Snapshot, entries: Entries, state: int) -> Manifest:
    """Note that the ids with these digests have been ERASED or RESTORED."""
    runs = draft.manifest.erased
    if not len(entries):
        return draft.manifest
    number, n_kept = runs[-1].stop if runs else 0, digests.n_runs_to_keep(runs, len(entries))
    earlier = (draft.read_whole(part, "entries") for run in runs[n_kept:] for part in run.parts)
    blocks, size = chain(earlier, [with_numbers(entries, 2 * number + state)]), sum(run.size for run in runs[n_kept:])
    run = digests.write_run(writer, blocks, size + len(entries), runs[n_kept - 1].stop if n_kept else 0, number + 1)
    return replace(draft.manifest, erased=(*runs[:n_kept], run))


class Match(NamedTuple):
    """Some of what `match_ids` finds. Given rows go by their numbers, and stored ones by their serial numbers."""

    superseded: np.ndarray  # given rows whose id comes again in a later one
    # Pairs of the last given row with an id, and a stored row with the same.
    given: np.ndarray
    stored: np.ndarray
    erased: Entries  # the entries of the given rows whose ids have been erased


def match_ids(store: Snapshot, given: Bucket, reviving: bool = False) -> Iterator[Match]:
    """Find the ids that some given rows repeat, share with stored ones, or may not have. The store needs a salt.

    Unless the caller is `reviving` them, rows with erased ids count for nothing else.
    """
    manifest, first = store.manifest, store.manifest.next_serial
    if given.size <= max_ids():
        blocks = list(given.blocks())
        scanned = list(store.scanned_for(join_id_blocks(blocks).ids)) if blocks and manifest.unindexed() else []
        both, n_scanned = (iter(scanned), iter(blocks)), sum(len(block.ids) for block in scanned)
    else:
        both = store.live_ids(manifest.unindexed()), given.blocks()
        n_scanned = sum(segment.live for segment in manifest.unindexed())
    entries = chain(_entries(both[0], manifest.salt), _entries(both[1], manifest.salt, first))
    for part in sorted_parts(entries, n_scanned + given.size):
        rows = numbers_of(part) - first  # those of stored rows are negative
        is_erased = (rows >= 0) & (states_of(store, part) == ERASED)
        erased = with_numbers(part[is_erased], rows[is_erased])
        if not reviving:
            part, rows = part[~is_erased], rows[~is_erased]
        last = rows[last_of_id(part)]
        is_last, is_replaced = (rows >= 0) & (rows == last), (rows < 0) & (last >= 0)
        places, serials = store.indexed_with(part[is_last])
        stored, distinct = np.unique(np.append(rows[is_replaced] + first, serials), return_index=True)
        newer = np.append(last[is_replaced], rows[is_last][places])[distinct]
        yield Match(rows[(rows >= 0) & ~is_last], newer, stored, erased)


def ids_to_match(store: Snapshot, written: Sequence[Segment]) -> Bucket:
    """Return the ids of segments that are yet to be appended, or none if it is clear that all of them are new."""
    manifest, offsets = store.manifest, offsets_of([segment.size for segment in written]).tolist()
    keep_rising = _n_out_of_order([*manifest.segments, *written]) == _n_out_of_order(manifest.segments)
    if not store.schema.ids or (keep_rising and not manifest.erased):
        return Bucket(0, lambda: iter(()))
    read = partial(store.read_whole, name="ids")
    return Bucket(offsets[-1], lambda: map(IdBlock.counted, (read(one.group) for one in written), offsets))


class RepeatCount:
    """Counts the given rows whose ids are not theirs alone."""

    def __init__(self) -> None:
        self._n_stored = self._n_superseded = 0
        self._first: int | None = None

    def note(self, match: Match) -> None:
        """Take in some of the matches."""
        self._n_stored += len(np.unique(match.given))
        self._n_superseded += len(match.superseded)
        if len(rows := np.concatenate([match.given, match.superseded])):
            self._first = int(rows.min(initial=rows[0] if self._first is None else self._first))

    def require_none(self, given: Bucket, where: str, remedy: str) -> None:
        """Refuse the rows if any id is repeated. `remedy` is the call that takes `replace`, as in "add them"."""
        if self._first is None:
            return
        example = next(ids[rows == self._first].tolist()[0] for ids, rows in given.blocks() if self._first in rows)
        causes = {"that the store has already": self._n_stored, "that comes again": self._n_superseded}
        found = " and ".join(f"{count:,} row(s) with an id {cause}" for cause, count in causes.items() if count)
        votes = "" if self._n_stored else f" If the rows are votes, name who cast each with {option('raters')}."
        raise ValueError(
            f"Found in {where} {found}, such as {example!r:.80}. An id names one row, so none went in. "
            f"To keep the last row of each id, {remedy} with {option('replace', True)}.{votes}"
        )


def all_erased(where: str) -> ValueError:
    """Return the error for new rows of which none is left."""
    return ValueError(
        f"Every row of {where} has an id that was deleted from the store, so there is nothing to take in. Leave them "
        "out, or allow their ids again with restore."
    )
