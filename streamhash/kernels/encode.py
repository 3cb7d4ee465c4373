"""Turn rows into codes: by the signs of their projections, or by winner-take-all symbols in their two bit forms.

Projecting writes nothing but the codes to memory. Each projection is summed in float64, feature by feature. So a row's
code does not depend on the rows that come with it, as it could with BLAS.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from streamhash.kernels.jit import kernel
from streamhash.kernels.llvm import address, call_llvm, intrinsic, load_vector, splat, unpack_arrays

_ROWS = 4  # rows × 8 projections fill half of AVX2's registers
_I64 = ir.IntType(64)
_EIGHT = ir.VectorType(ir.DoubleType(), 8)


def to_panels(weights: np.ndarray) -> np.ndarray:
    """Lay (features, bits) weights out as (bytes, features, 8). Spare bits get zero weights."""
    padded = np.pad(weights, ((0, 0), (0, -weights.shape[1] % 8)))
    return np.ascontiguousarray(padded.reshape(len(weights), -1, 8).transpose(1, 0, 2))


@intrinsic
def _sign_bytes(typing_context: Any, rows: Any, panel: Any, thresholds: Any) -> Any:
    """Byte i of the result says which of row i's 8 projections lie above their thresholds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, panel, thresholds = unpack_arrays(context, builder, signature, args)
        width = builder.extract_value(rows.shape, 1)
        sums = [cgutils.alloca_once_value(builder, _EIGHT(0.0)) for _ in range(_ROWS)]
        with cgutils.for_range(builder, width) as feature:
            weights = load_vector(builder, address(builder, panel.data, builder.mul(feature.index, _I64(8))), _EIGHT)
            for row, total in enumerate(sums):
                value = builder.load(address(builder, rows.data, builder.mul(width, _I64(row)), feature.index))
                terms = splat(builder, value, 8), weights, builder.load(total)
                builder.store(call_llvm(builder, "llvm.fmuladd.v8f64", *terms), total)
        signs = _I64(0)
        for row, total in enumerate(sums):
            above = builder.fcmp_ordered(">", builder.load(total), load_vector(builder, thresholds.data, _EIGHT))
            byte = builder.zext(builder.bitcast(above, ir.IntType(8)), _I64)
            signs = builder.or_(signs, builder.shl(byte, _I64(8 * row)))
        return signs

    return types.int64(rows, panel, thresholds), emit


@kernel
def encode_dense(
    features: np.ndarray, centre: np.ndarray, panels: np.ndarray, thresholds: np.ndarray, out: np.ndarray
) -> bool:
    """Fill the code bytes `out`. Returns whether every feature was finite."""
    rows = np.zeros((_ROWS, features.shape[1]))
    finite = True
    for start in range(0, len(features), _ROWS):
        count = min(_ROWS, len(features) - start)
        for row in range(count):
            for column in range(features.shape[1]):
                value = features[start + row, column]
                finite &= value - value == 0
                rows[row, column] = value - centre[column]
        for byte in range(len(panels)):
            signs = _sign_bytes(rows, panels[byte], thresholds[8 * byte :])
            for row in range(count):
                out[start + row, byte] = signs >> (8 * row)
    return finite


@kernel
def encode_sparse(csr: tuple[np.ndarray, ...], weights: np.ndarray, thresholds: np.ndarray, out: np.ndarray) -> None:
    """Fill the zeroed code bytes `out` from CSR rows. The centre's projection is part of the thresholds."""
    (values, columns, starts), projections = csr, np.empty(weights.shape[1])
    for row in range(len(out)):
        projections[:] = 0.0
        for entry in range(starts[row], starts[row + 1]):
            value, weight = values[entry], weights[columns[entry]]
            for bit in range(len(projections)):
                projections[bit] += value * weight[bit]
        for bit in range(len(projections)):
            out[row, bit >> 3] |= (projections[bit] > thresholds[bit]) << (bit & 7)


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
