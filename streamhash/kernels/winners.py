"""Winner-take-all symbols, and their two bit forms."""

import numpy as np

from streamhash.kernels.jit import kernel


@kernel
def winners(values: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """For each row and each window of columns, the place of the first largest value."""
    symbols = np.empty((len(values), len(windows)), np.uint16)
    for row in range(len(values)):
        for window in range(len(windows)):
            best, largest = 0, values[row, windows[window, 0]]
            for place in range(1, windows.shape[1]):
                value = values[row, windows[window, place]]
                best += (value > largest) * (place - best)
                largest = max(largest, value)
            symbols[row, window] = best
    return symbols


@kernel
def pack_symbols(symbols: np.ndarray, width: int, onehot: bool) -> np.ndarray:
    """Symbol j takes `width` bits from bit j × width: one of them set, or its number, lowest bit first."""
    codes = np.zeros((len(symbols), (symbols.shape[1] * width + 63) // 64), np.uint64)
    for row in range(len(symbols)):
        for window in range(symbols.shape[1]):
            symbol = np.int64(symbols[row, window])
            if onehot:
                bit = window * width + symbol
                codes[row, bit >> 6] |= np.uint64(1) << np.uint64(bit & 63)
                continue
            for digit in range(width):
                at = window * width + digit
                codes[row, at >> 6] |= np.uint64((symbol >> digit) & 1) << np.uint64(at & 63)
    return codes
