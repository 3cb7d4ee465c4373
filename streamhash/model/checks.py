"""Judge a change before it is committed, so that a bad delivery or a drift does not pass unseen.

A clearly higher loss on a sample of the new rows brings only a warning, since that is how rows of a new kind look.

A change is refused if it would make the model clearly worse on the stored rows that it does not touch. Each row of a
sample of those is predicted from the other stored rows, as the model is and as it would be.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from streamhash.arrays.bags import BagReader
from streamhash.arrays.blocks import BagBlock, Block, Result, as_dense
from streamhash.arrays.offsets import offsets_of, split_among
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.encoders.base import Encoded
from streamhash.encoders.neural import HeldOutSample, sample_of
from streamhash.errors import RejectedChangeError, warn
from streamhash.learning.network.layers import COUNT_DIVERGENCE, CROSS_ENTROPY, Loss
from streamhash.learning.sampling import joined, pick_rows, picked
from streamhash.model.heads import Head
from streamhash.model.sample import answers_for, flat_predictions, stored_sample
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.budget import batches
from streamhash.runtime.passes import Rows
from streamhash.settings import option
from streamhash.storage.change import Change
from streamhash.storage.manifest import Check, Manifest
from streamhash.storage.segments import read_live, read_serials
from streamhash.storage.snapshot import Snapshot

_KEPT_CHECKS = 100
# A search takes longer in a larger store. There the whole sample is judged only if a first look at part of it is bad.
_SAMPLE, _COMPARISONS = 256, 100_000_000
_FEW_ROWS = 10  # a standard error of fewer means little, so they never make a fall or a refusal
_READ_ONE_BY_ONE = 100_000  # from more new rows, the sample is picked out where a second pass would cost more
# A fall is clear if the loss is this many times the usual one, and more by this many standard errors.
_CLEAR_RATIO, _CLEAR_ERRORS = 1.25, 3

_STORED_SAMPLE = 512
_MIN_SHARE = 0.005  # a change to fewer of the votes than this cannot move the mean loss clearly
_SMOOTHING = 1e-3  # of an even answer, mixed in so that one label that no neighbour has cannot decide the mean
# A clear rise takes half of what the model gains over the mean labels, kept within these shares of its loss.
_LEAST_RISE, _GREATEST_RISE = 0.05, 0.2
_NEGLIGIBLE = 0.02  # of the loss of the mean labels; a model that is nearly perfect may lose this much
_LEAST_GAIN_KEPT = 0.25  # a refit that keeps less of the old model's gain over the mean labels has not learned


class Judge(NamedTuple):
    """Judges a model as it was before an addition."""

    snapshot: Snapshot
    predict: Callable[[Column], Result]
    weigh: Callable[[dict[str, Block]], np.ndarray]  # how much some rows count, by their columns
    loss: Loss
    held_out_loss: float | None  # on the fit's held-out rows, if it is known
    n_learned: int  # How many labels the fit had. A row with another is not judged.

    def check(self, change: Change, rows: Rows, ranges: Sequence[range]) -> None:
        """Note in an addition how the model does on those of its rows whose numbers are in the ranges."""
        offsets = offsets_of([len(one) for one in ranges])
        if not self.snapshot.size or not (n_rows := int(offsets[-1])):
            return
        if n_rows < _FEW_ROWS and self.snapshot.files.remote and self.snapshot.manifest.cells:
            return  # the search would take more requests than all the rest, and could show no fall
        random = np.random.default_rng(self.snapshot.manifest.next_serial)
        picks = pick_rows(n_rows, _SAMPLE, random)
        owners = offsets.searchsorted(picks, "right") - 1
        n_first, check = max(_FEW_ROWS, _COMPARISONS // self.snapshot.size), None
        with progress.hidden():
            blocks = _sample(rows, picks - offsets[owners] + [ranges[one].start for one in owners])
            is_known = blocks["labels"][:, self.n_learned :].sum(axis=1) == 0
            labels = blocks["labels"][:, : self.snapshot.schema.n_labels]
            sample = blocks["features"], labels, self.weigh(blocks) * is_known
            if n_first < len(picks):
                part = pick_rows(len(picks), n_first, random)
                check = self._judge(n_rows, random, *(block[part] for block in sample))
            if check is None or check.usual_loss is None or check.loss > _CLEAR_RATIO * check.usual_loss:
                check = self._judge(n_rows, random, *sample)
        if check:
            change.apply(partial(_with_check, check))

    def _judge(
        self, n_rows: int, random: np.random.Generator, features: Block, labels: Block, weights: np.ndarray
    ) -> Check | None:
        """Return the check of `n_rows` new rows that follows from a sample of them, if there is one."""
        if not weights.any():
            return None
        held_out, n_sampled, losses, of_others = self.held_out_loss, int(np.count_nonzero(weights)), [], []
        usual, usual_error = (held_out, 0.0) if held_out is not None else _earlier_loss(self.snapshot.manifest)
        for rows in batches(len(weights), labels.shape[1]):
            predicted = np.asarray(self.predict(Column(_reader_of(features[rows]))))
            losses.append(self.loss.per_row(as_dense(labels[rows]).astype(np.float64), predicted))
            if usual is None:  # any model does as well on its own rows as on random others
                of_others.append(self.loss.per_row(_stored_labels(self.snapshot, len(predicted), random), predicted))
        loss, error = mean_and_error(np.concatenate(losses), weights)
        if usual is None and n_sampled >= _FEW_ROWS:
            usual, usual_error = mean_and_error(np.concatenate(of_others), weights)
        margin = _CLEAR_ERRORS * float(np.hypot(error, usual_error))
        fell = usual is not None and n_sampled >= _FEW_ROWS and loss > _CLEAR_RATIO * usual + margin + 1e-6
        numbers = _short(loss), _short(error), held_out, None if usual is None else _short(usual)
        return Check(0, "", n_rows, n_sampled, *numbers, bool(fell))


def _with_check(check: Check, draft: Snapshot) -> Manifest:
    manifest = draft.manifest
    check = check._replace(commit=manifest.number + 1, time=datetime.now(UTC).isoformat(timespec="seconds"))
    return replace(manifest, checks=(*manifest.checks, check)[-_KEPT_CHECKS:], n_checks=manifest.n_checks + 1)


def warn_of_fall(manifest: Manifest, loss: Loss) -> None:
    """Warn if the model did clearly worse than usual on the rows that a commit has added."""
    for check in manifest.checks[-1:]:
        if check.fell and check.commit == manifest.number and manifest.n_checks:
            name = "cross-entropy" if loss is CROSS_ENTROPY else "KL divergence"
            warn(
                f"The model did clearly worse on the new rows than usual: on {check.sampled} of them its {name} was "
                f"{check.loss:.3g}, against {check.usual_loss:.3g}. They went in at commit {check.commit}. If their "
                f"labels or columns are wrong, roll back to commit {check.commit - 1}. If they are of a new kind, a "
                "refit will learn them."
            )


def mean_and_error(losses: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the weighted mean of some losses, and its standard error."""
    shares = weights / weights.sum()
    mean = float(shares @ losses)
    return mean, float(np.linalg.norm(shares * (losses - mean)))


def _short(number: float) -> float:
    return float(f"{number:.4g}")


def _reader_of(block: Block) -> Reader:
    return BagReader(ArrayReader(block.instances), block.offsets) if isinstance(block, BagBlock) else ArrayReader(block)


def _sample(rows: Rows, picks: np.ndarray) -> dict[str, Block]:
    """Return all prepared columns of some rising rows, but for their ids."""
    columns = {name: column for name, column in rows.columns.items() if name != "ids"}
    readers = [column.reader for column in columns.values()]
    if all(reader.in_memory for reader in readers):
        blocks = [column.prepare(column.reader.read_rows(picks)) for column in columns.values()]
    elif rows.n > _READ_ONE_BY_ONE and not any(reader.on_dask or reader.chunk_bytes for reader in readers):
        singly = ([one.prepare(one.reader.read(row, row + 1)) for one in columns.values()] for row in picks.tolist())
        blocks = joined(list(singly))
    else:
        blocks = joined(rows.reduce(lambda *parts: picked(picks, parts[-1], *parts[:-1]), list(columns), numbered=True))
    return dict(zip(columns, blocks, strict=True))


def _earlier_loss(manifest: Manifest) -> tuple[float | None, float]:
    """Return the mean loss of the checks since the fit that were no falls, with its standard error."""
    since_fit = manifest.checks[-manifest.n_checks :] if manifest.n_checks else ()
    checks = [check for check in since_fit if not check.fell and check.sampled >= _FEW_ROWS]
    if not checks:
        return None, 0.0
    shares = np.array([check.sampled for check in checks]) / sum(check.sampled for check in checks)
    errors = shares * [check.standard_error for check in checks]
    return float(shares @ [check.loss for check in checks]), float(np.linalg.norm(errors))


def _stored_labels(snapshot: Snapshot, n_rows: int, random: np.random.Generator) -> np.ndarray:
    """Return the labels of random rows of the largest segment."""
    segment = max(snapshot.manifest.segments, key=lambda segment: segment.size)
    positions = random.integers(segment.size, size=n_rows)
    if snapshot.manifest.has_sparse_labels:
        return snapshot.take("labels", read_serials(snapshot.files, segment)[positions])
    return snapshot.read_rows(segment.group, "labels", positions)


class Contender(NamedTuple):
    """A commit or a draft of a model, with its head and its number of neighbours."""

    snapshot: Snapshot
    head: Head
    k: int

    def sample(self, before: int | None = None) -> HeldOutSample:
        """Draw stored rows that the encoder cannot have learned by heart, from those before a serial number."""
        snapshot, random = self.snapshot, np.random.default_rng(self.snapshot.size)
        before = snapshot.manifest.next_serial if before is None else before
        if self.head.blend:
            held_out = stored_sample(snapshot)
            held_out = held_out.take((held_out.serials < before) & (held_out.weights > 0))
            return held_out.take(pick_rows(held_out.size, _STORED_SAMPLE, random))
        segments = [segment for segment in snapshot.manifest.segments if segment.first < before]
        offsets, serials = offsets_of([segment.live for segment in segments]), [np.empty(0, np.int64)]
        for number, places in split_among(pick_rows(int(offsets[-1]), _STORED_SAMPLE, random), offsets):
            live = read_live(snapshot.files, segments[number])
            serials.append(read_serials(snapshot.files, segments[number])[live][places])
        rows = np.concatenate(serials)
        labels = snapshot.take("labels", rows)
        return sample_of(rows, Encoded(snapshot.take("codes", rows), labels[:, :0]), labels, np.ones(len(rows)))

    def losses(self, sample: HeldOutSample) -> np.ndarray:
        """Return the loss of each stored row when it is predicted from the others."""
        return self._losses_of(sample, answers_for(self.snapshot, self.head, self.k, sample, meeting_equals=True))

    def losses_of_mean(self, sample: HeldOutSample) -> np.ndarray:
        """Return the same if the answer were always the mean of the labels."""
        if sample.is_lumped:
            return self._losses_of(sample, flat_predictions(sample, self.snapshot.schema.n_labels))
        mean = np.average(sample.labels, axis=0, weights=sample.importance)
        return self._losses_of(sample, np.tile(mean, (sample.size, 1)))

    def _losses_of(self, sample: HeldOutSample, answers: np.ndarray) -> np.ndarray:
        loss = COUNT_DIVERGENCE if sample.is_lumped else self.head.loss
        return loss.per_row(sample.labels, (1 - _SMOOTHING) * answers + _SMOOTHING / max(2, answers.shape[1]))


def require_harmless_rows(before: Contender, after: Contender, are_weighted: bool) -> None:
    """Judge a change of the rows. If the new ones `are_weighted`, each can outweigh all other neighbours."""
    old, new = before.snapshot.manifest, after.snapshot.manifest
    n_added = new.next_serial - old.next_serial
    n_votes = n_added * (after.k if are_weighted else 1) + old.size + n_added - new.size
    if n_votes >= _MIN_SHARE * old.size or (old.blend or ())[:3] != (new.blend or ())[:3]:
        sample = after.sample(before=old.next_serial)
        require_no_worse(before, sample, after, sample)


def require_no_worse(before: Contender, sample: HeldOutSample, after: Contender, same_rows: HeldOutSample) -> None:
    """Compare two models on some rows that both have, each with its own codes and predictions for them."""
    if sample.size < _FEW_ROWS:
        return
    weights, old_losses = sample.importance, before.losses(sample)
    rise, error = mean_and_error(after.losses(same_rows) - old_losses, weights)
    loss, of_mean = (np.average(losses, weights=weights) for losses in (old_losses, before.losses_of_mean(sample)))
    margin = max(np.clip((of_mean - loss) / 2, _LEAST_RISE * loss, _GREATEST_RISE * loss), _NEGLIGIBLE * of_mean)
    if rise > max(margin, _CLEAR_ERRORS * error, 1e-6):
        rows = f"{sample.size} stored rows that the change does not touch"
        raise _rejected(after, f"On {rows}, the loss would go from {loss:.3g} to {loss + rise:.3g}")


def require_learning(before: Contender, after: Contender) -> None:
    """Refuse a refit that has learned next to nothing from its rows, where the old model had learned from its own."""
    gains = []
    for model in (before, after):
        if (sample := model.sample()).size < _FEW_ROWS:
            return
        of_mean, weights = model.losses_of_mean(sample), sample.importance
        scale = max(float(np.average(of_mean, weights=weights)), 1e-9)
        gains.append(mean_and_error((of_mean - model.losses(sample)) / scale, weights))
    (old, old_error), (new, new_error) = gains
    is_clear = min(old, old - new) > max(_GREATEST_RISE, _CLEAR_ERRORS * np.hypot(old_error, new_error))
    if is_clear and new < _LEAST_GAIN_KEPT * old:
        raise _rejected(after, f"It has learned next to nothing, where the old one saves {old:.0%} of the mean's loss")


def _rejected(after: Contender, finding: str) -> RejectedChangeError:
    name = "the model" if after.snapshot.files.in_memory else after.snapshot.files.location
    return RejectedChangeError(
        f"This would make {name} clearly worse, so nothing was changed. "
        f"{finding}. Check the labels and the columns of the new rows. If they are right, pass {option('force', True)}."
    )
