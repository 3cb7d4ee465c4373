"""Bring raw features into the range that a network learns well from."""

import numpy as np

from streamhash.kernels.jit import kernel

BOUND = 6.0  # that a scaled value nears but never passes, so that no one row or column outweighs the others
UNKNOWN = -1  # the slot of a sparse column that has no row in the table. Numeric column j has the slot −2 − j.
_FAR = 1e12  # beyond this many scales a value is at the bound anyway, and its square must not overflow


@kernel
def scale_columns(numbers: np.ndarray, centres: np.ndarray, factors: np.ndarray, gain: float, out: np.ndarray) -> bool:
    """Fill the first columns of `out` with centred, scaled and bounded numbers. Returns whether all were finite."""
    finite, one, bend, factor = True, np.float32(1), np.float32(BOUND**-2), np.float32(gain)
    for row in range(len(numbers)):
        for column in range(numbers.shape[1]):
            value = numbers[row, column]
            finite &= value - value == 0
            scaled = np.float32(min(max((value - centres[column]) * factors[column], -_FAR), _FAR))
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
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Take the numeric columns out of CSR rows, and find the slots of the others.

    Returns the numeric columns as a dense array, and for each entry its slot and its value once the other columns
    have been scaled to length 1. That value is 0 in a numeric column. Last comes each row's length before scaling.
    `slot_of` has a power of two of entries, and larger column numbers wrap around.
    """
    n_rows, mask = len(starts) - 1, len(slot_of) - 1
    numbers, lengths = np.zeros((n_rows, len(numeric))), np.zeros(n_rows)
    slots, units = np.empty(len(values), np.int32), np.zeros(len(values), np.float32)
    for row in range(n_rows):
        entries, largest, squares = range(starts[row], starts[row + 1]), 0.0, 0.0
        for entry in entries:
            slot = slot_of[columns[entry] & mask]
            if slot < UNKNOWN and numeric[-2 - slot] == columns[entry]:
                numbers[row, -2 - slot] = values[entry]
                slots[entry] = slot
            else:
                slots[entry] = max(slot, UNKNOWN)
                largest = max(largest, abs(values[entry]))
        if largest == 0:
            continue
        for entry in entries:  # dividing by the largest value first keeps the squares finite
            if slots[entry] >= UNKNOWN:
                squares += (values[entry] / largest) ** 2
        for entry in entries:
            if slots[entry] >= UNKNOWN:
                units[entry] = values[entry] / largest / np.sqrt(squares)
        lengths[row] = min(largest * np.sqrt(squares), 1e300)
    return numbers, slots, units, lengths
