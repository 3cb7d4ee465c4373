"""Bring raw features into the range that a network learns well from."""

import numpy as np

from streamhash.kernels.jit import kernel

BOUND = 6.0  # that a scaled value nears but never passes, so that no one row or column outweighs the others
UNKNOWN = -1  # the slot of a sparse column that has no row in the table. Numeric column j has the slot −2 − j.
_FAR = 1e12  # beyond this many scales a value is at the bound anyway, and its square must not overflow


@kernel
def scale_columns(numbers: np.ndarray, centres: np.ndarray, factors: np.ndarray, gain: float, out: np.ndarray) -> bool:
    """Fill the first columns of `out` with centred, scaled and bounded numbers, and with 0 for NaN.

    Returns whether all were finite.
    """
    finite, one, bend, factor = True, np.float32(1), np.float32(1 / (BOUND * BOUND)), np.float32(gain)
    for row in range(len(numbers)):
        for column in range(numbers.shape[1]):
            value = numbers[row, column]
            finite &= value - value == 0
            scaled = np.float32(min(max((value - centres[column]) * factors[column], -_FAR), _FAR))
            scaled = scaled if value == value else np.float32(0)
            out[row, column] = factor * scaled / np.sqrt(one + bend * scaled * scaled)
    return finite


@kernel
def fill_ramps(columns: np.ndarray, middles: np.ndarray, slopes: np.ndarray, out: np.ndarray) -> None:
    """Fill the last columns of `out` with ramps, each of which rises from −1 to 1 along one of the first columns."""
    first, one = out.shape[1] - len(columns), np.float32(1)
    for row in range(len(out)):
        for ramp in range(len(columns)):
            out[row, first + ramp] = min(max((out[row, columns[ramp]] - middles[ramp]) * slopes[ramp], -one), one)


@kernel
def split_rows(
    values: np.ndarray, columns: np.ndarray, starts: np.ndarray, slot_of: np.ndarray, numeric: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numeric columns of CSR rows as a dense array, and the slot of each entry.

    `slot_of` has a power of two of entries, and larger column numbers wrap around.
    """
    numbers, slots = np.zeros((len(starts) - 1, len(numeric))), np.empty(len(values), np.int32)
    for row in range(len(numbers)):
        for entry in range(starts[row], starts[row + 1]):
            slot = slot_of[columns[entry] & (len(slot_of) - 1)]
            if slot < UNKNOWN and numeric[-2 - slot] == columns[entry]:
                numbers[row, -2 - slot] = values[entry]
            else:
                slot = max(slot, UNKNOWN)
            slots[entry] = slot
    return numbers, slots


@kernel
def scale_entries(
    values: np.ndarray, slots: np.ndarray, starts: np.ndarray, gain: float, max_length: float
) -> np.ndarray:
    """Return the values of CSR rows times a gain, but in no row longer than `max_length`.

    Numeric columns and NaN get 0.
    """
    scaled = np.zeros(len(values), np.float32)
    for row in range(len(starts) - 1):
        squares = 0.0
        for entry in range(starts[row], starts[row + 1]):
            if slots[entry] >= UNKNOWN and values[entry] == values[entry]:
                scaled[entry] = min(max(values[entry] * gain, -_FAR), _FAR)
                squares += np.float64(scaled[entry]) ** 2
        if squares > max_length**2:
            scaled[starts[row] : starts[row + 1]] *= np.float32(max_length / np.sqrt(squares))
    return scaled


@kernel
def weigh_entries(values: np.ndarray, slots: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the values of CSR rows times their slots' weights, at length 1. The last weight is for no slot."""
    weighed = np.empty(len(values), np.float32)
    for row in range(len(starts) - 1):
        squares = 0.0
        for entry in range(starts[row], starts[row + 1]):
            weighed[entry] = values[entry] * weights[max(slots[entry], UNKNOWN)]
            squares += np.float64(weighed[entry]) ** 2
        for entry in range(starts[row], starts[row + 1]):
            weighed[entry] /= max(np.sqrt(squares), 1e-300)
    return weighed
