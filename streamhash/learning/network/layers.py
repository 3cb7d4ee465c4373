"""A perceptron with ReLU layers and a linear path from its inputs to its scores, and the losses that judge it.

The linear path makes it as good as softmax or logistic regression on little data. It is the last columns of the
first layer, so that sparse rows fetch the weights of both paths at once.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from streamhash.kernels.descent import activate, pass_back
from streamhash.kernels.jit import frozen
from streamhash.kernels.layers import add_scores, add_table_rows, sigmoid, softmax, to_panels
from streamhash.learning.network.inputs import Prepared

_LEAST = 1e-12  # a probability counts as at least this, so that one row cannot make a loss infinite

_TABLE_DEVIATION = 0.01  # of a new table. A column that is seldom met then adds little noise.

Dropout = Callable[[int], np.ndarray]  # gives the factors for so many activations


class Shape(NamedTuple):
    """The sizes of a network: its dense inputs, the rows of its table, its hidden layers and its labels.

    A subclass of `Network` may have `n_further` parameters after the biases.
    """

    n_dense: int
    n_slots: int
    hidden: tuple[int, ...]
    n_labels: int
    n_further: int = 0

    @property
    def first_hidden(self) -> int:
        """The width of the first hidden layer, or 0 if there is none."""
        return self.hidden[0] if self.hidden else 0

    @property
    def layers(self) -> list[tuple[int, int]]:
        """The number of inputs and of outputs of each matrix."""
        return [(self.n_dense, self.first_hidden + self.n_labels), *pairwise((*self.hidden, self.n_labels))]

    @property
    def n_weights(self) -> int:
        """The number of entries in the matrices."""
        return sum(inputs * outputs for inputs, outputs in self.layers)

    @property
    def n_parameters(self) -> int:
        """The number of all parameters but those of the table."""
        return self.n_weights + sum(outputs for _, outputs in self.layers) + self.n_further

    @property
    def table(self) -> tuple[int, int]:
        return self.n_slots, self.first_hidden + self.n_labels

    @property
    def nbytes(self) -> int:
        """The size of the parameters and the table."""
        return 4 * (self.n_parameters + self.table[0] * self.table[1])


class Network:
    """The weights of a network: the flat `parameters` of its layers, and the `table` for sparse columns."""

    def __init__(self, shape: Shape, parameters: np.ndarray, table: np.ndarray) -> None:
        self.shape, self.parameters, self.table = shape, parameters, table
        layers = shape.layers  # the matrices come first, and then the biases
        sizes = [inputs * outputs for inputs, outputs in layers] + [outputs for _, outputs in layers]
        parts = np.split(parameters, np.cumsum(sizes))[:-1]
        self.matrices = [part.reshape(layer) for part, layer in zip(parts, layers, strict=False)]
        self.biases = parts[len(layers) :]

    @classmethod
    def initial(cls, shape: Shape, baseline: np.ndarray, random: np.random.Generator) -> Self:
        """Return a network with random hidden layers, which gives every row the `baseline` scores."""
        network = cls(shape, np.zeros(shape.n_parameters, np.float32), np.empty(shape.table, np.float32))
        random.standard_normal(dtype=np.float32, out=network.table)
        network.table *= _TABLE_DEVIATION
        for matrix in network.matrices[: len(shape.hidden)]:
            matrix[:] = random.standard_normal(matrix.shape, np.float32) / np.sqrt(max(1, len(matrix)))
        linear = slice(shape.first_hidden, None)
        network.matrices[0][:, linear], network.table[:, linear], network.biases[0][linear] = 0, 0, baseline
        return network

    def forward(self, rows: Prepared, dropout: Dropout) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the scores and each hidden layer's activations."""
        sums = rows.dense @ self.matrices[0]
        sums += self.biases[0]
        if self.shape.n_slots:
            add_table_rows(rows.values, rows.slots, rows.starts, frozen(self.table), sums)
        return self.forward_from(sums, dropout)

    def forward_from(self, sums: np.ndarray, dropout: Dropout) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the same from the first layer's sums."""
        scores, activations = sums[:, self.shape.first_hidden :].copy(), []
        for matrix, bias in zip(self.matrices[1:], self.biases[1:], strict=True):
            activations.append(activate(sums, len(matrix), dropout(len(sums) * len(matrix))))
            sums = activations[-1] @ matrix
            sums += bias
        if activations:
            scores += sums
        return scores, activations

    def backward(
        self, rows: Prepared, activations: list[np.ndarray], errors: np.ndarray, factor: float, out: "Network"
    ) -> np.ndarray:
        """Put the gradients of the parameters into `out`, and return those of the first layer's sums.

        `errors` are the gradients of the scores, and `factor` is the dropout factor of the units that were kept.
        """
        gradients = errors
        for layer in range(len(activations), 0, -1):
            np.matmul(activations[layer - 1].T, gradients, out=out.matrices[layer])
            np.add.reduce(gradients, out=out.biases[layer])
            gradients = gradients @ self.matrices[layer].T
            pass_back(gradients, activations[layer - 1], factor)
        if activations:
            gradients = np.concatenate([gradients, errors], axis=1)
        np.matmul(rows.dense.T, gradients, out=out.matrices[0])
        np.add.reduce(gradients, out=out.biases[0])
        return gradients

    @cached_property
    def _laid_out(self) -> tuple[np.ndarray, ...]:
        biases, widths = self.parameters[self.shape.n_weights :], [*self.shape.hidden, self.shape.n_labels]
        return frozen(self.table), to_panels(*self.matrices), frozen(biases), np.array(widths, np.int64)

    def add_scores(self, scores: np.ndarray, rows: Prepared) -> np.ndarray:
        """Add the rows' scores to a float64 array, and return that. They are the same whatever rows come along.

        This keeps a layout of the weights, so a network that is still learning must be asked through a `copy.copy`.
        """
        add_scores(rows.dense, rows.values, rows.slots, rows.starts, *self._laid_out, scores)
        return scores


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, _LEAST))


def _kl_divergence(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", labels, _log(labels) - _log(predictions))


def _cross_entropy(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    return -_log(np.where(labels > 0.5, predictions, 1 - predictions)).mean(axis=1)


def _count_divergence(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """The generalised KL divergence. It stays the same if labels that a row lacks are lumped together."""
    rows, columns = labels.nonzero()
    true = labels[rows, columns]
    of_true = true * (np.log(true) - _log(predictions[rows, columns]) - 1)
    return np.bincount(rows, of_true, len(labels)) + predictions.sum(axis=1)


def _log_odds(chances: np.ndarray) -> np.ndarray:
    return _log(chances) - _log(1 - chances)


class Loss(NamedTuple):
    """A loss, with its output layer. Its gradient with respect to the scores is the prediction less the labels."""

    name: str  # what a store calls it
    predict: Callable[[np.ndarray], np.ndarray]  # turns scores into predictions
    scores_of: Callable[[np.ndarray], np.ndarray]  # turns a prediction back into scores
    # Takes the labels and the predictions, and returns the loss of each row.
    per_row: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def __reduce__(self) -> tuple[Callable[[str], "Loss"], tuple[str]]:
        return loss_named, (self.name,)  # a pickled kernel would be compiled again

    def mean(self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> float:
        return float((self.per_row(labels, predictions) * weights).sum() / weights.sum())


KL_DIVERGENCE = Loss("kl_divergence", softmax, _log, _kl_divergence)  # for distributions and classes
CROSS_ENTROPY = Loss("cross_entropy", sigmoid, _log_odds, _cross_entropy)  # for label sets, as a mean over labels
COUNT_DIVERGENCE = Loss("count_divergence", np.exp, _log, _count_divergence)  # for many classes or tags


def loss_named(name: str) -> Loss:
    return {loss.name: loss for loss in (KL_DIVERGENCE, CROSS_ENTROPY, COUNT_DIVERGENCE)}[name]
