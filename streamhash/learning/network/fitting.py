"""Learn an ensemble from shuffled rows: work out their scales, size the network, and choose its settings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from streamhash.learning.network.folds import Folds
from streamhash.learning.network.inputs import Inputs, learn_inputs
from streamhash.learning.network.losses import CROSS_ENTROPY, KL_DIVERGENCE
from streamhash.learning.network.network import Network, Shape
from streamhash.learning.network.pages import Page
from streamhash.learning.network.predictor import Predictor
from streamhash.learning.network.selection import Selected, max_networks, select
from streamhash.learning.network.shuffling import Shuffled
from streamhash.learning.network.training import Problem, training_bytes
from streamhash.runtime.budget import hold

_MAX_TABLE_VALUES = 1 << 25  # beyond this, the rarest sparse columns get no weights
_MAX_FIRST_LAYER = 1 << 22  # the weights that very many numeric columns get by default
_SOME_ROWS, _MANY_ROWS = 20_000, 200_000  # from each on, larger batches pay, and from the second on larger layers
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
    predictions
        For the rows of each of the first folds, those of a network that has not seen them.
    history
        Pairs of an epoch and the held-out loss.
    chosen
        The JSON of the settings that were chosen from the data.
    """

    problem: Problem
    first: Page
    slot_shares: np.ndarray
    predictor: Predictor
    predictions: list[np.ndarray]
    history: list[list[float]]
    chosen: dict[str, Any]

    def held_out(self) -> Iterator[tuple[Page, np.ndarray]]:
        """Yield the pages of those folds, each with its predictions."""
        for fold, predictions in enumerate(self.predictions):
            for page in self.problem.folds.held_out(fold).pages:
                yield page, predictions[: page.size]
                predictions = predictions[page.size :]


def fit_network(shuffled: Shuffled, hidden: tuple[int, ...] | None, epochs: int | None, seed: int) -> Fit:
    """Learn from shuffled rows. Labels that sum to 1 in every row get a softmax, and others get sigmoids."""
    pages, first, n_labels = shuffled.pages, shuffled.first, shuffled.first.labels.shape[1]
    inputs = learn_inputs(first.features, shuffled.column_counts, pages.n_rows, max_slots(hidden, n_labels))
    hidden = default_hidden(inputs.n_dense, inputs.n_slots, pages.n_rows) if hidden is None else hidden
    shape, folds = Shape(inputs.n_dense, inputs.n_slots, hidden, n_labels), Folds(pages, first, inputs, seed)
    loss = KL_DIVERGENCE if shuffled.has_one_label else CROSS_ENTROPY
    problem = Problem(folds, inputs, Network, shape, loss, *shuffled.means, rows_per_step(pages.n_rows), seed)
    best = solve(problem, epochs, shuffled.values_per_row)
    predictor, shares = Predictor(inputs, best.ensemble(problem)), slot_shares(inputs, shuffled)
    return Fit(problem, first, shares, predictor, best.predictions(problem), best.history(), best.chosen())


def solve(problem: Problem, epochs: int | None, values_per_row: float, instances_per_row: float = 1) -> Selected:
    """Learn a problem's networks if the budget has room for them. This moves the progress bar by one step."""
    shape = problem.shape
    n_kept = 2 * (max_networks(shape) - 1)  # of the best setting and of the one on trial, besides the one in training
    needs = {"the networks": n_kept * shape.nbytes + training_bytes(shape)}
    with hold(needs, "Use a smaller `hidden`, or fewer features"):
        return select(problem, epochs, values_per_row if shape.n_slots else 0, instances_per_row)


def max_slots(hidden: tuple[int, ...] | None, n_labels: int) -> int:
    """Return how many sparse columns can have weights."""
    return _MAX_TABLE_VALUES // (n_labels + (hidden or _SPARSE_HIDDEN)[0])


def default_hidden(n_dense: int, n_slots: int, n_rows: int) -> tuple[int, ...]:
    """Return the widths of the hidden layers that suit data of this size."""
    if n_slots:
        return _LARGE_SPARSE_HIDDEN if n_rows >= _MANY_ROWS else _SPARSE_HIDDEN
    first, second = _LARGE_DENSE_HIDDEN if n_rows >= _MANY_ROWS else _DENSE_HIDDEN
    return int(np.clip(_MAX_FIRST_LAYER // max(1, n_dense), 16, first)), second


def rows_per_step(n_rows: int) -> int:
    """Return how many of so many rows a step takes."""
    if n_rows < _SOME_ROWS:
        return 64
    return 128 if n_rows < _MANY_ROWS else 256


def slot_shares(inputs: Inputs, shuffled: Shuffled) -> np.ndarray:
    """Return for each slot the mean number of entries that a row has in its column."""
    shares, columns = np.zeros(inputs.n_slots), np.flatnonzero(inputs.slot_of >= 0)
    if shuffled.column_counts is not None:
        shares[inputs.slot_of[columns]] = shuffled.column_counts[columns] / shuffled.pages.n_rows
    return shares
