"""Learn an ensemble from the rows of a fit: shuffle them, size the network, and choose its settings."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamhash.learning.network.ensemble import Ensemble
from streamhash.learning.network.folds import Folds
from streamhash.learning.network.inputs import Inputs, learn_inputs
from streamhash.learning.network.losses import CROSS_ENTROPY, KL_DIVERGENCE
from streamhash.learning.network.network import Shape
from streamhash.learning.network.pages import Page, Shelf, joined
from streamhash.learning.network.selection import Selected, max_networks, select
from streamhash.learning.network.shuffling import Shuffled
from streamhash.learning.network.training import Problem, training_bytes
from streamhash.runtime.budget import hold

_FIRST_VALUES, _MAX_FIRST_PAGES = 1 << 21, 8  # the rows that scales and directions are worked out from
_MAX_TABLE_VALUES = 1 << 25  # beyond this, the rarest sparse columns get no weights
_MAX_FIRST_LAYER = 1 << 22  # the weights that very many numeric columns get by default
_MANY_ROWS = 200_000  # from here on, wider layers pay
_SPARSE_HIDDEN, _DENSE_HIDDEN = (128,), (256, 128)
_LARGE_SPARSE_HIDDEN, _LARGE_DENSE_HIDDEN = (64, 256), (256, 256)


class Fit(NamedTuple):
    """What has been learned, and from which rows.

    Attributes
    ----------
    first
        The first few thousand shuffled rows.
    slot_shares
        For each slot of the table, the share of all rows that have its column.
    """

    problem: Problem
    selected: Selected
    first: Page
    slot_shares: np.ndarray

    @property
    def ensemble(self) -> Ensemble:
        """The networks that predict."""
        return Ensemble(self.selected.networks, self.problem.loss, self.selected.calibration, self.problem.mean_labels)

    def held_out(self) -> Iterator[tuple[Page, np.ndarray]]:
        """Yield pages of rows, each with the predictions of a network that has not seen them."""
        problem = self.problem
        for fold, trial in enumerate(self.selected.trials):
            predictions = self.selected.calibration.predictor(problem.loss, problem.mean_labels)(trial.scores)
            for page in problem.folds.held_out(fold).pages:
                yield page, predictions[: page.size]
                predictions = predictions[page.size :]

    def history(self) -> list[list[float]]:
        """Return pairs of an epoch and the held-out loss, as a mean over the networks that had rows to judge by."""
        histories = [trial.history for trial in self.selected.trials if len(trial.scores)]
        return np.mean(histories, axis=0).tolist() if histories else []


def fit_network(shuffled: Shuffled, hidden: tuple[int, ...] | None, epochs: int | None, seed: int) -> Fit:
    """Learn from shuffled rows. Labels that sum to 1 in every row get a softmax, and others get sigmoids."""
    pages = shuffled.pages
    n_pages = int(np.clip(_FIRST_VALUES / (pages[0].size * max(1, shuffled.values_per_row)), 1, _MAX_FIRST_PAGES))
    first = joined([pages[number] for number in range(min(n_pages, len(pages)))])
    n_labels = first.labels.shape[1]
    max_slots = _MAX_TABLE_VALUES // (n_labels + (hidden or _SPARSE_HIDDEN)[0])
    inputs = learn_inputs(first.features, shuffled.column_counts, pages.n_rows, max_slots)
    shape = Shape(inputs.n_dense, inputs.n_slots, _hidden(inputs, pages.n_rows) if hidden is None else hidden, n_labels)
    needs = {"the networks": (2 * max_networks(shape) - 2) * shape.nbytes + training_bytes(shape)}
    with hold(needs, "Use a smaller `hidden`, or fewer features"):
        loss = KL_DIVERGENCE if shuffled.has_one_label else CROSS_ENTROPY
        batch_rows = 64 if pages.n_rows < 20_000 else 128 if pages.n_rows < _MANY_ROWS else 256
        problem = Problem(Folds(pages, first, inputs, seed), inputs, shape, loss, *_means(pages), batch_rows, seed)
        entries_per_row = shuffled.values_per_row if shape.n_slots else 0
        return Fit(problem, select(problem, epochs, entries_per_row), first, _slot_shares(inputs, shuffled))


def _slot_shares(inputs: Inputs, shuffled: Shuffled) -> np.ndarray:
    shares, columns = np.zeros(inputs.n_slots), np.flatnonzero(inputs.slot_of >= 0)
    if shuffled.column_counts is not None:
        shares[inputs.slot_of[columns]] = shuffled.column_counts[columns] / shuffled.pages.n_rows
    return shares


def _hidden(inputs: Inputs, n_rows: int) -> tuple[int, ...]:
    if inputs.n_slots:
        return _LARGE_SPARSE_HIDDEN if n_rows >= _MANY_ROWS else _SPARSE_HIDDEN
    first, second = _LARGE_DENSE_HIDDEN if n_rows >= _MANY_ROWS else _DENSE_HIDDEN
    return int(np.clip(_MAX_FIRST_LAYER // max(1, inputs.n_dense), 16, first)), second


@np.errstate(over="ignore")
def _means(pages: Shelf) -> tuple[np.ndarray, float]:
    """Return the weighted mean of the labels, and the mean weight."""
    label_sums, total = np.zeros(pages[0].labels.shape[1]), 0.0
    for page in pages:
        label_sums += np.einsum("i,ij->j", page.weights, page.labels)
        total += page.weights.sum()
    if not np.isfinite(total):
        raise ValueError("The sum of sample_weight is not finite, and so the loss would not be. Use smaller weights.")
    return label_sums / total, total / pages.n_rows
