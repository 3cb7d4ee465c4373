"""Codes as users pass them."""

from functools import partial
from typing import Any

import numpy as np

from streamhash.arrays.inputs import as_reader
from streamhash.arrays.values import BadRow
from streamhash.kernels.jit import frozen
from streamhash.runtime.blocks import Column

MAX_BITS = 4096


def code_column(codes: Any, n_bits: int) -> Column:
    reader = as_reader(codes, "codes")
    if reader.dtype.kind != "u" or reader.dtype.itemsize not in (1, 8) or reader.sparse:
        raise TypeError(f"codes must be a dense array of uint64, or of packed uint8, not {reader.dtype}.")
    width = -(-n_bits // (8 * reader.dtype.itemsize))
    if reader.shape[1:] != (width,):
        raise ValueError(
            f"{n_bits}-bit codes of {reader.dtype} have shape (n, {width}), but these have {reader.shape}."
        )
    return Column(reader, partial(_as_words, n_bits))


def _as_words(n_bits: int, block: np.ndarray) -> np.ndarray:
    if block.dtype == np.uint8:
        padded = np.pad(block, ((0, 0), (0, -block.shape[1] % 8))) if block.shape[1] % 8 else block
        block = np.ascontiguousarray(padded).view(np.uint64)
    words = np.require(block, np.uint64, ["C", "A"])
    if n_bits % 64 and (spare := words[:, -1] >> np.uint64(n_bits % 64)).any():
        raise BadRow("codes", int(spare.nonzero()[0][0]), f"has a bit set beyond the index's {n_bits} bits.")
    return frozen(words)
