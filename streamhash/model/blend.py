"""Choose how far near rows are blended with a network, and how hard they are looked for.

The choice is made on the sample of stored rows that the network has not seen: at the end of a fit, and again when its
rows change.
"""

import logging
from bisect import bisect_left
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from streamhash.encoders.neural import HeldOutSample, NeuralHash
from streamhash.kernels.jit import frozen
from streamhash.kernels.votes import blended, share_places
from streamhash.learning.network.ensemble import fit_odds
from streamhash.learning.network.layers import COUNT_DIVERGENCE, Loss
from streamhash.model.checks import mean_and_error
from streamhash.model.corrections import n_deciding
from streamhash.model.sample import Equals, flat_predictions, search_for, shares_of_new, stored_sample, votes_by_margins
from streamhash.storage.change import Change
from streamhash.storage.manifest import Blend, Manifest
from streamhash.storage.snapshot import Snapshot

logger = logging.getLogger(__name__)

NOVELTY_NEIGHBOURS = 5  # a row's novelty follows from its mean distance to this many

# The decays that are tried, as the fall of the logarithm of a weight over the whole length of a code.
_DECAYS = np.array([0, 5, 10, 14, 19, 25, 32, 40, 50, 64, 80, 100, 128])
_MAX_LOG_WEIGHT = 10.0  # a stored row with a query's very code outweighs the network at most about 20,000 times
_CAUTION = 0.5  # each unit of that logarithm has to save the loss of this many rows, as a large one is a risk
_MIN_VOTE = 0.005  # the least mean weight of all neighbours together that is tried
_FEW_ROWS = 10  # of the sample. If fewer have equals or new labels, those are too few to choose anything by.
_USUAL_ALONE = _MAX_LOG_WEIGHT, 32.0  # the weight and the decay of neighbours alone, if there is no sample
_NOVELTY_QUANTILES = 200

# Choosing a blend searches the whole store for the sample. In a store of more than this many rows, that waits until
# changes come to a share of them that could move it.
_ALWAYS_CHOSEN_ROWS, _MIN_NEW_SHARE = 100_000, 0.01
_KEPT_BLENDS = 32

_RECALLS = (0.6, 0.8, 0.86, 0.9, 0.93, 0.95, 0.98)  # that are tried in a large store
_RECALL_TOLERANCE = 0.003  # the share by which the loss may then clearly exceed that of an exact search
_RECALL_FOR_NEW_LABELS = 0.95  # the least, as only neighbours know those, and the sample may have none of their rows


def choose_first_blend(change: Change, sample: HeldOutSample, loss: Loss, k: int) -> None:
    """Give a fit its sample, its blend, and the distances by which novelty is measured."""
    manifest = change.draft.manifest
    n_rows, n_lost = manifest.next_serial, manifest.next_serial - manifest.size
    if manifest.size <= _ALWAYS_CHOSEN_ROWS or sample.is_lumped:
        sample = sample._replace(margins=sample.margins[:, :0])
    blend = Blend(0.0, 0.5, 0.0, n_rows, 0, n_rows, n_lost)
    change.update(sample=change.writer.write("weights", sample._asdict()), blend=blend)
    if not sample.size:
        return
    found = _search(change.draft, sample, k)
    best, blended_loss = _choose(sample, found, loss, change.draft.manifest)
    best = _with_least_effort(change.draft, sample, k, loss, best, found)
    distances = found.distances[~np.isnan(found.distances)]
    quantiles = (np.arange(_NOVELTY_QUANTILES) + 0.5) / _NOVELTY_QUANTILES
    novelty = np.quantile(distances, quantiles, method="inverted_cdf").round(6).tolist() if len(distances) else []
    assert manifest.fitted
    chosen = manifest.fitted.chosen | {"held_out_loss": float(f"{blended_loss:.6g}")}
    logger.info("Chose %s", best)
    change.update(blend=best, fitted=replace(manifest.fitted, novelty=novelty, chosen=chosen))


def choose_blend_again(change: Change, network: NeuralHash, k: int) -> None:
    """Fit the blend to rows that have changed. If they are those of an earlier blend again, that one comes back."""
    chosen: Blend | None = None  # a lost race keeps it, or a long search could lose every race

    def with_blend(draft: Snapshot) -> Manifest:
        nonlocal chosen
        manifest, n_lost = draft.manifest, draft.manifest.next_serial - draft.size
        assert manifest.blend
        blends = (*manifest.earlier_blends, manifest.blend)
        for number, blend in reversed(list(enumerate(blends))):
            since = range(blend.chosen_at, manifest.next_serial)
            if n_lost - blend.n_lost == len(since) and not draft.n_live(since):
                return replace(manifest, blend=blend, earlier_blends=blends[:number])
        n_changed = manifest.next_serial - manifest.blend.chosen_at + n_lost - manifest.blend.n_lost
        has_new_labels = draft.schema.n_labels > network.n_labels
        is_due = n_changed >= _MIN_NEW_SHARE * draft.size or (has_new_labels and not manifest.blend.alone)
        is_due |= not manifest.blend.recall and any(check.fell for check in manifest.checks[-1:])  # rows of a new kind
        if draft.size > _ALWAYS_CHOSEN_ROWS and not is_due:
            return manifest
        chosen = chosen or _chosen_again(draft, network, k)
        blend = chosen._replace(chosen_at=manifest.next_serial, n_lost=n_lost)
        return replace(manifest, blend=blend, earlier_blends=blends[-_KEPT_BLENDS:])

    change.apply(with_blend)


def _chosen_again(draft: Snapshot, network: NeuralHash, k: int) -> Blend:
    """Rows with labels that the network lacks have no say in its blend."""
    sample, manifest, blend = stored_sample(draft), draft.manifest, draft.manifest.blend
    assert blend
    has_new_labels, (log_weight, decay), odds = draft.schema.n_labels > network.n_labels, _USUAL_ALONE, [1.0, 0.0]
    decay /= manifest.n_bits
    if sample.weights.any():
        found, loss = _search(draft, sample, k), loss_for(manifest, network)
        is_new = np.asarray((sample.columns >= network.n_labels).any(axis=1))
        if sample.weights[~is_new].any():
            known = sample._replace(shares=sample.shares * ~is_new)
            blend = _with_least_effort(draft, known, k, loss, _choose(known, found, loss, manifest)[0], found)
        if has_new_labels:
            flat = sample._replace(predictions=flat_predictions(sample, draft.schema.n_labels))
            alone, _ = _choose(flat, found, loss, manifest)
            log_weight, decay = alone.log_weight, alone.decay
            if min(is_new.sum(), (~is_new).sum()) >= _FEW_ROWS:
                shares = shares_of_new(draft, sample, k, alone, network.n_labels).clip(1e-3, 1 - 1e-3)
                odds = fit_odds(np.log(shares / (1 - shares)), is_new, sample.shares / sample.shares.mean())
    if not has_new_labels:
        return blend._replace(alone=None)
    recall = max(blend.recall, _RECALL_FOR_NEW_LABELS)
    return blend._replace(alone=(log_weight, decay, *odds), recall=recall, by_margins=None)


def _with_least_effort(
    draft: Snapshot, sample: HeldOutSample, k: int, loss: Loss, blend: Blend, exact: "_Neighbourhoods"
) -> Blend:
    """Give a blend the lowest recall that costs next to nothing. A small store is quick to search exactly."""
    blend, n_bits = blend._replace(recall=1.0, by_margins=None), draft.manifest.n_bits
    if draft.size <= _ALWAYS_CHOSEN_ROWS:
        return blend
    importance = sample.importance / sample.importance.sum()

    def losses_with(found: _Neighbourhoods, chosen: Blend) -> np.ndarray:
        votes = found.votes[np.abs(_DECAYS - chosen.decay * n_bits).argmin()] * np.exp(chosen.log_weight)
        votes = votes + found.equal_votes * np.exp(chosen.equal_log_weight)
        return loss.per_row(sample.labels, blended(frozen(sample.predictions), frozen(votes)))

    def will_do(losses: np.ndarray) -> bool:
        """A few rows whose best neighbour was missed make most of the excess, so its standard error is allowed too."""
        excess, error = mean_and_error(losses - least, importance)
        return excess - error <= _RECALL_TOLERANCE * (importance @ least)

    @cache
    def tried(recall: float) -> Blend | None:
        if sample.margins.size and not sample.is_lumped:
            votes = votes_by_margins(draft, sample, k, recall, _DECAYS / n_bits)
            found = exact._replace(votes=votes[:-1], equal_votes=votes[-1])
            chosen, _ = _choose(sample, found, loss, draft.manifest)
            if will_do(losses_with(found, chosen)):
                return blend._replace(recall=recall, by_margins=chosen[:3])
        return blend._replace(recall=recall) if will_do(losses_with(_search(draft, sample, k, recall), blend)) else None

    least, recalls = losses_with(exact, blend), _RECALLS if draft.manifest.cells else ()
    if will_do(loss.per_row(sample.labels, sample.predictions)):
        return blend._replace(recall=0.0)
    place = bisect_left(recalls, True, key=lambda recall: tried(recall) is not None)
    return (tried(recalls[place]) if place < len(recalls) else None) or blend


def loss_for(manifest: Manifest, network: NeuralHash) -> Loss:
    """Return what a model's answers are judged by."""
    return COUNT_DIVERGENCE if manifest.has_sparse_labels else network.loss


class _Neighbourhoods(NamedTuple):
    """What the rows of a sample have around them."""

    # For each decay and row, the sums that `blended` takes, at a `log_weight` of 0 and without the row's equals.
    votes: np.ndarray
    equal_votes: np.ndarray  # the same sums of those equals
    n_disagreeing: np.ndarray  # about how many of them have other labels
    distances: np.ndarray  # each row's mean distance to its `NOVELTY_NEIGHBOURS` nearest, or NaN if it has no neighbour


def _search(draft: Snapshot, sample: HeldOutSample, k: int, recall: float = 1.0) -> _Neighbourhoods:
    width = sample.labels.shape[1] + 1
    n_numbers = (len(_DECAYS) + 1) * width + 2
    found = search_for(draft, sample, max(k, NOVELTY_NEIGHBOURS), partial(_summarise, k), n_numbers, recall)
    votes = found[:, :-2].reshape(sample.size, -1, width).swapaxes(0, 1)
    return _Neighbourhoods(votes[:-1], votes[-1], found[:, -2], found[:, -1])


def _summarise(k: int, sample: HeldOutSample, totals: np.ndarray) -> np.ndarray:
    equals, distances = Equals(sample, totals), np.arange(totals.shape[1])
    curves = np.exp(-np.outer(_DECAYS, distances / distances[-1]))
    votes = (k * share_places(frozen(totals[:, :, 0]), k)[:, None, :] * curves) @ totals[:, :, 1:]
    n_equal = equals.totals[:, :1]
    equal_votes = k * share_places(frozen(n_equal), k) * equals.totals[:, 1:]
    equals.put_back(totals)
    places = share_places(frozen(totals[:, :, 0]), NOVELTY_NEIGHBOURS) * totals[:, :, 0]
    with np.errstate(invalid="ignore"):
        nearness = (places * distances).sum(axis=1) / places.sum(axis=1)
    return np.column_stack([votes.reshape(len(totals), -1), equal_votes, n_equal[:, 0] * equals.disagreement, nearness])


def _choose(sample: HeldOutSample, found: _Neighbourhoods, loss: Loss, manifest: Manifest) -> tuple[Blend, float]:
    """Return the blend with the least loss on a sample that has a row of positive weight, and that loss.

    The numbers come from a grid, so the rounding of sums over other segments or threads does not change them.
    """
    importance = sample.importance
    log_scale = float(np.log(np.average(sample.weights, weights=sample.shares)))

    def loss_of(votes: np.ndarray) -> float:
        answers = blended(frozen(sample.predictions), frozen(votes / np.exp(log_scale)))
        return float(f"{loss.mean(sample.labels, answers, importance):.9g}")

    def best_weight(votes: np.ndarray, others: np.ndarray | float = 0.0) -> tuple[float, float]:
        """Return the least cost of some votes beside others, and the logarithm of their weight for that."""

        def cost_of(log_weight: float) -> float:
            return loss_of(others + votes * np.exp(log_weight)) * (1 + _CAUTION * max(0, log_weight) / sample.size)

        mean_vote = votes[:, -1].mean() / np.exp(log_scale)
        least = min(_MAX_LOG_WEIGHT, np.floor(np.log(_MIN_VOTE / max(mean_vote, 1e-300))))
        coarse = min(np.arange(least, _MAX_LOG_WEIGHT + 0.5), key=cost_of)
        fine = np.clip(coarse + np.array([-0.5, -0.25, 0, 0.25, 0.5]), least, _MAX_LOG_WEIGHT)
        return min((cost_of(log_weight), float(log_weight)) for log_weight in fine)

    log_weight, decay = 0.0, len(_DECAYS) - 1  # if the rows have only their equals around them
    if found.votes[0, :, -1].any():
        _, log_weight, decay = min((*best_weight(votes), decay) for decay, votes in enumerate(found.votes))
    votes, equal_log_weight = found.votes[decay] * np.exp(log_weight), log_weight
    if np.count_nonzero(found.equal_votes[:, -1]) >= _FEW_ROWS:
        equal_log_weight = best_weight(found.equal_votes, votes)[1]
    assert manifest.blend
    blend = manifest.blend._replace(
        log_weight=round(log_weight - log_scale, 9),
        decay=float(_DECAYS[decay] / manifest.n_bits),
        equal_log_weight=round(equal_log_weight - log_scale, 9),
        n_deciding=n_deciding(round(np.average(found.n_disagreeing, weights=sample.shares), 6), manifest.size),
    )
    best_loss = loss_of(votes + found.equal_votes * np.exp(equal_log_weight))
    logger.info("Found %s on %d rows, with a loss of %.5f", blend[:3], sample.size, best_loss)
    return blend, best_loss


def novelty_of(usual: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return for each row the share of the `usual` distances that are below its mean distance to its neighbours.

    If no held-out row had a neighbour but its copies, a row is new unless it is such a copy.
    """
    if not len(usual):
        return (distances[:, :1] > 0).astype(np.float64)
    return np.searchsorted(usual, distances.mean(axis=1, keepdims=True).round(6)) / len(usual)
