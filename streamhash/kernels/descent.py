"""The parts of a gradient step that are no matrix products, each fused into one sweep of memory."""

import numpy as np

from streamhash.kernels.jit import kernel, lean_kernel, summing_kernel
from streamhash.kernels.layers import prefetch_row
from streamhash.kernels.llvm import add_scaled

MOMENTUM, SQUARES_MOMENTUM = 0.9, 0.999  # Adam's usual β₁ and β₂
_TINY = 1e-24  # keeps the averages of an idle unit from becoming denormal numbers, which are very slow


@kernel
def activate(sums: np.ndarray, width: int, dropout: np.ndarray) -> np.ndarray:
    """Return the ReLU of the first `width` columns, each entry times the next of the flat `dropout` factors."""
    activations, zero = np.empty((len(sums), width), sums.dtype), sums.dtype.type(0)
    for row in range(len(sums)):
        factors = dropout[row * width :]
        for column in range(width):
            activations[row, column] = max(sums[row, column], zero) * factors[column]
    return activations


@kernel
def pass_back(gradients: np.ndarray, activations: np.ndarray, factor: float) -> None:
    """Turn the gradients of activations into those of their sums. `factor` is that of the units that were kept."""
    kept, dropped = gradients.dtype.type(factor), gradients.dtype.type(0)
    for row in range(len(gradients)):
        for column in range(gradients.shape[1]):
            gradients[row, column] *= kept if activations[row, column] > 0 else dropped


@kernel
def adamw(arrays: tuple[np.ndarray, ...], step: int, rate: float, decay: float) -> None:
    """Take the given step of AdamW, counted from 1, on flat float32 arrays."""
    weights, gradients, means, squares = arrays
    old_mean, new_mean = np.float32(MOMENTUM), np.float32(1 - MOMENTUM)
    old_square, new_square = np.float32(SQUARES_MOMENTUM), np.float32(1 - SQUARES_MOMENTUM)
    size = np.float32(rate * np.sqrt(1 - SQUARES_MOMENTUM**step) / (1 - MOMENTUM**step))
    kept, tiny, epsilon = np.float32(1 - rate * decay), np.float32(_TINY), np.float32(1e-8)
    for index in range(len(weights)):
        gradient = gradients[index]
        mean = old_mean * means[index] + new_mean * gradient + tiny
        square = old_square * squares[index] + new_square * gradient * gradient + tiny
        means[index], squares[index] = mean, square
        weights[index] = kept * weights[index] - size * mean / (np.sqrt(square) + epsilon)


@summing_kernel
def _mean_square(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return total / np.float32(max(1, len(values)))


@lean_kernel
def adagrad(
    csr: tuple, gradients: np.ndarray, table: np.ndarray, squares: np.ndarray, n_hidden: int, rates: tuple[float, float]
) -> None:
    """Move the rows of a table that some CSR rows use, an entry at a time. `gradients` are those of their products.

    The first `n_hidden` columns of the table have the first rate, and the first of each slot's two sums of squares.
    The other columns have the second of each.
    """
    values, slots, starts = csr
    hidden_rate, linear_rate = np.float32(rates[0]), np.float32(rates[1])
    for row in range(len(gradients)):
        hidden, linear = gradients[row, :n_hidden], gradients[row, n_hidden:]
        hidden_square, linear_square = _mean_square(hidden), _mean_square(linear)
        for entry in range(starts[row], starts[row + 1]):
            prefetch_row(table, slots, entry)
            slot, value = slots[entry], values[entry]
            if slot < 0:
                continue
            squares[slot, 0] += value * value * hidden_square
            squares[slot, 1] += value * value * linear_square
            add_scaled(table[slot], hidden, -hidden_rate * value / np.sqrt(squares[slot, 0]))
            add_scaled(table[slot, n_hidden:], linear, -linear_rate * value / np.sqrt(squares[slot, 1]))
