"""Take rows through the layers of a network that has been learned.

Each sum runs over its inputs in order, in float32. So a row's prediction and code do not depend on the rows that come
with it, as they could with BLAS.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from streamhash.kernels.jit import frozen, inline_kernel, kernel, lean_kernel
from streamhash.kernels.llvm import (
    add_scaled,
    address,
    call_llvm,
    intrinsic,
    load_vector,
    prefetch,
    splat,
    unpack_arrays,
)

PANEL = 16  # the outputs that are summed together
_STEP = 4  # the rows, or for a single row the panels, whose sums fill half of AVX2's registers
_TILE = 32  # rows whose activations stay in the cache from one layer to the next
_AHEAD, _LINE = 16, 16  # a table's row is fetched this many entries early, and a line of the cache has so many floats
_I64 = ir.IntType(64)
_SUMS = ir.VectorType(ir.FloatType(), PANEL)


def to_panels(*matrices: np.ndarray) -> np.ndarray:
    """Lay matrices of (inputs, outputs) out one after another, each flat as (panels, inputs, 16).

    The result starts at a line of the cache, so that no panel's weights for one input lie on two.
    """
    parts = [_panels_of(matrix) for matrix in matrices]
    size = sum(map(len, parts))
    room = np.empty(size + PANEL, np.float32)
    start = -room.ctypes.data // room.itemsize % PANEL
    return frozen(np.concatenate(parts, out=room[start : start + size]))


def _panels_of(weights: np.ndarray) -> np.ndarray:
    padded = np.pad(weights.astype(np.float32), ((0, 0), (0, -weights.shape[1] % PANEL)))
    return padded.reshape(len(weights), padded.shape[1] // PANEL, PANEL).transpose(1, 0, 2).ravel()


def _product(n_rows: int, n_panels: int) -> Any:
    """Make an intrinsic that adds the products of the first rows with the first panels to those rows of `out`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, n_inputs, panels, out, first_output = unpack_arrays(context, builder, signature, args)
        row_width, out_width = builder.extract_value(rows.shape, 1), builder.extract_value(out.shape, 1)
        places = {
            (row, panel): address(builder, out.data, builder.mul(out_width, _I64(row)), first_output, PANEL * panel)
            for row in range(n_rows)
            for panel in range(n_panels)
        }
        sums = {key: cgutils.alloca_once_value(builder, load_vector(builder, at, _SUMS)) for key, at in places.items()}
        with cgutils.for_range(builder, n_inputs) as column:
            for (row, panel), total in sums.items():
                value = builder.load(address(builder, rows.data, builder.mul(row_width, _I64(row)), column.index))
                line = builder.add(builder.mul(n_inputs, _I64(panel)), column.index)
                weights = load_vector(builder, address(builder, panels.data, builder.mul(line, _I64(PANEL))), _SUMS)
                terms = splat(builder, value, PANEL), weights, builder.load(total)
                builder.store(call_llvm(builder, "llvm.fmuladd.v16f32", *terms), total)
        for key, place in places.items():
            builder.store(builder.load(sums[key]), builder.bitcast(place, _SUMS.as_pointer()), align=1)

    def typed(typing_context: Any, rows: Any, n_inputs: Any, panels: Any, out: Any, first_output: Any) -> Any:
        return types.none(rows, n_inputs, panels, out, first_output), emit

    return intrinsic(typed)


_add_rows_by_panel, _add_row_by_panels = _product(_STEP, 1), _product(1, _STEP)


@kernel
def _add_layer(tile: np.ndarray, count: int, n_inputs: int, panels: np.ndarray, n_outputs: int, out: np.ndarray) -> int:
    """Add the products of a tile's first `count` rows to `out`. Returns how many weights the panels had."""
    done = 0
    while done < n_outputs:
        if count == 1 and done + _STEP * PANEL <= n_outputs:  # the same sums, with no work on spare rows
            _add_row_by_panels(tile, n_inputs, panels[done * n_inputs :], out, done)
            done += _STEP * PANEL
        else:
            for row in range(0, count, _STEP):
                _add_rows_by_panel(tile[row:], n_inputs, panels[done * n_inputs :], out[row:], done)
            done += PANEL
    return done * n_inputs


@kernel
def _new_tile(n_rows: int, width: int) -> np.ndarray:
    """Return zeros with room for whole steps and whole panels."""
    return np.zeros((min(_TILE, n_rows + -n_rows % _STEP), width + -width % PANEL), np.float32)


@inline_kernel
def _copy(values: np.ndarray, out: np.ndarray, width: int) -> None:
    for column in range(width):
        out[column] = values[column]


@kernel
def _copy_rows(rows: np.ndarray, out: np.ndarray, width: int) -> None:
    for row in range(min(len(rows), len(out))):
        _copy(rows[row], out[row], width)


@kernel
def multiply(rows: np.ndarray, n_inputs: int, panels: np.ndarray, n_outputs: int) -> np.ndarray:
    """Return the products of the rows' first `n_inputs` columns with weights that `to_panels` has laid out."""
    n_rows = len(rows)
    products = np.empty((n_rows, n_outputs), np.float32)
    tile, sums = _new_tile(n_rows, n_inputs), _new_tile(n_rows, n_outputs)
    for start in range(0, n_rows, _TILE):
        _copy_rows(rows[start:], tile, n_inputs)
        sums[:] = 0
        _add_layer(tile, min(_TILE, n_rows - start), n_inputs, panels, n_outputs, sums)
        _copy_rows(sums, products[start:], n_outputs)
    return products


@inline_kernel
def prefetch_row(table: np.ndarray, slots: np.ndarray, entry: int) -> None:
    """Start to fetch the row of a table that an entry soon after this one has."""
    if entry + _AHEAD < len(slots) and slots[entry + _AHEAD] >= 0:
        coming = table[slots[entry + _AHEAD]]
        for column in range(0, len(coming) + _LINE - 1, _LINE):
            prefetch(coming, column)


@lean_kernel
def add_table_rows(
    values: np.ndarray, slots: np.ndarray, starts: np.ndarray, table: np.ndarray, out: np.ndarray
) -> None:
    """Add the products of CSR rows with a table. An entry whose slot is negative has no row in the table."""
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            prefetch_row(table, slots, entry)
            if slots[entry] >= 0:
                add_scaled(out[row], table[slots[entry]], values[entry])


@kernel
def add_scores(
    dense: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    starts: np.ndarray,
    table: np.ndarray,
    panels: np.ndarray,
    biases: np.ndarray,
    widths: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Add a network's score for each row and label to `scores`.

    `widths` has the size of each hidden layer and then the number of labels. The panels and the biases of the layers
    follow each other. The first layer has an output for each label too, after its own: the linear path.
    """
    n_rows, n_labels, widest = len(dense), widths[-1], max(widths) + widths[-1]
    inputs, first, second = _new_tile(n_rows, dense.shape[1]), _new_tile(n_rows, widest), _new_tile(n_rows, widest)
    for start in range(0, n_rows, _TILE):
        count, n_inputs = min(_TILE, n_rows - start), dense.shape[1]
        _copy_rows(dense[start:], inputs, n_inputs)
        tile, sums, spare, used_weights, used_biases = inputs, first, second, 0, 0
        for layer in range(len(widths)):
            is_last = layer == len(widths) - 1
            n_outputs = widths[layer] + n_labels if layer == 0 and not is_last else widths[layer]
            for row in range(count):
                _copy(biases[used_biases:], sums[row], n_outputs)
            used_biases += n_outputs
            used_weights += _add_layer(tile, count, n_inputs, panels[used_weights:], n_outputs, sums)
            if layer == 0:
                add_table_rows(values, slots, starts[start : start + count + 1], table, sums)
            for row in range(count):
                if layer == 0 or is_last:
                    for label in range(n_labels):
                        scores[start + row, label] += sums[row, n_outputs - n_labels + label]
                for column in range(widths[layer]):
                    sums[row, column] = max(sums[row, column], np.float32(0))
            tile, sums, spare, n_inputs = sums, spare, sums, widths[layer]


@kernel
def affine(rows: np.ndarray, factor: float, offsets: np.ndarray) -> np.ndarray:
    """Return the rows times a factor, plus an offset for each column. For one row, NumPy takes far longer."""
    result = np.empty_like(rows)
    for row in range(len(rows)):
        for column in range(len(offsets)):
            result[row, column] = rows[row, column] * factor + offsets[column]
    return result


@kernel
def softmax(scores: np.ndarray) -> np.ndarray:
    """Turn each row of scores into a distribution."""
    shares = np.empty_like(scores)
    for row in range(len(scores)):
        largest, total = max(scores[row]), 0.0
        for label in range(scores.shape[1]):
            shares[row, label] = np.exp(scores[row, label] - largest)
            total += shares[row, label]
        for label in range(scores.shape[1]):
            shares[row, label] /= total
    return shares


@kernel
def sigmoid(scores: np.ndarray) -> np.ndarray:
    """Turn each score into a probability."""
    chances = np.empty_like(scores)
    for row in range(len(scores)):
        for label in range(scores.shape[1]):
            chances[row, label] = 1 / (1 + np.exp(-scores[row, label]))
    return chances


@kernel
def pack_above(projections: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return codes whose bits say which projections lie above their thresholds."""
    n_rows, n_bits = projections.shape
    codes = np.zeros((n_rows, (n_bits + 63) // 64), np.uint64)
    for row in range(n_rows):
        for word in range(codes.shape[1]):
            values, limits, bits = projections[row, 64 * word :], thresholds[64 * word :], np.uint64(0)
            for bit in range(min(64, len(values))):
                bits |= np.uint64(values[bit] > limits[bit]) << np.uint64(bit)
            codes[row, word] = bits
    return codes
