"""Refuse a change that would make a model clearly worse on the stored rows that it does not touch.

Each row of a sample is predicted from the other stored rows, as the model is and as it would be. A high loss on the new
rows alone is no reason, since that is how rows of a new kind look.
"""

from typing import NamedTuple

import numpy as np

from streamhash.arrays.offsets import offsets_of, split_among
from streamhash.encoders.base import Encoded
from streamhash.encoders.neural import HeldOutSample, sample_of
from streamhash.errors import RejectedChangeError
from streamhash.learning.network.layers import COUNT_DIVERGENCE
from streamhash.learning.sampling import pick_rows
from streamhash.model.drift import mean_and_error
from streamhash.model.heads import Head
from streamhash.model.sample import answers_for, flat_predictions, stored_sample
from streamhash.settings import option
from streamhash.storage.segments import read_live, read_serials
from streamhash.storage.snapshot import Snapshot

_SAMPLE, _FEW_ROWS = 512, 10  # a standard error of fewer rows means little
_MIN_SHARE = 0.005  # a change to fewer of the votes than this cannot move the mean loss clearly
_SMOOTHING = 1e-3  # of an even answer, mixed in so that one label that no neighbour has cannot decide the mean
_CLEAR_ERRORS = 3
# A clear rise takes half of what the model gains over the mean labels, kept within these shares of its loss.
_LEAST_RISE, _GREATEST_RISE = 0.05, 0.2
_NEGLIGIBLE = 0.02  # of the loss of the mean labels; a model that is nearly perfect may lose this much
_LEAST_GAIN_KEPT = 0.25  # a refit that keeps less of the old model's gain over the mean labels has not learned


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
            return held_out.take(pick_rows(held_out.size, _SAMPLE, random))
        segments = [segment for segment in snapshot.manifest.segments if segment.first < before]
        offsets, serials = offsets_of([segment.live for segment in segments]), [np.empty(0, np.int64)]
        for number, places in split_among(pick_rows(int(offsets[-1]), _SAMPLE, random), offsets):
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
