"""Digests of ids and fingerprints of rows. Stores rely on every constant and every step here.

An id's digest is the SipHash-2-4 of its UTF-8, under two keys. An integer is hashed as its decimal digits, so that it
stays the same id when a data set is read again with text ids.
"""

import numpy as np

from streamhash.kernels.jit import inline_kernel, kernel

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, whose multiples spread bits well

_State = tuple[np.uint64, np.uint64, np.uint64, np.uint64]


@inline_kernel
def _rotated(word: np.uint64, count: int) -> np.uint64:
    return (word << np.uint64(count)) | (word >> np.uint64(64 - count))


@inline_kernel
def _stirred(a: np.uint64, b: np.uint64, c: np.uint64, d: np.uint64, n_rounds: int) -> _State:
    for _ in range(n_rounds):
        a, c = a + b, c + d
        b, d = _rotated(b, 13) ^ a, _rotated(d, 16) ^ c
        a, c = _rotated(a, 32) + d, c + b
        b, d = _rotated(b, 17) ^ c, _rotated(d, 21) ^ a
        c = _rotated(c, 32)
    return a, b, c, d


@inline_kernel
def _word(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """Read up to eight bytes as a little-endian number."""
    word = np.uint64(0)
    for place in range(start, stop):
        word |= np.uint64(data[place]) << np.uint64(8 * (place - start))
    return word


@inline_kernel
def _siphash(data: np.ndarray, start: int, stop: int, first_key: np.uint64, second_key: np.uint64) -> np.uint64:
    a, b = first_key ^ np.uint64(0x736F6D6570736575), second_key ^ np.uint64(0x646F72616E646F6D)
    c, d = first_key ^ np.uint64(0x6C7967656E657261), second_key ^ np.uint64(0x7465646279746573)
    for place in range(start, stop + 1, 8):
        word = _word(data, place, min(place + 8, stop))
        if place + 8 > stop:
            word |= np.uint64(stop - start) << np.uint64(56)
        a, b, c, d = _stirred(a, b, c, d ^ word, 2)
        a ^= word
    a, b, c, d = _stirred(a, b, c ^ np.uint64(0xFF), d, 4)
    return a ^ b ^ c ^ d


@kernel
def digest_texts(encoded: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return two words for each text. `encoded` has their number, and then each one's length and bytes, as in Zarr."""
    digests, stop = np.empty((np.int64(_word(encoded, 0, 4)), 2), np.uint64), 4
    for row in range(len(digests)):
        start = stop + 4
        stop = start + int(np.int64(_word(encoded, stop, start)))
        for half in range(2):
            digests[row, half] = _siphash(encoded, start, stop, keys[2 * half], keys[2 * half + 1])
    return digests


@kernel
def digest_integers(ids: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return two words for each int64."""
    digests, digits = np.empty((len(ids), 2), np.uint64), np.empty(20, np.uint8)
    for row in range(len(ids)):
        start, rest = len(digits), np.uint64(abs(ids[row]))
        while rest or start == len(digits):
            start -= 1
            digits[start] = np.uint64(48) + rest % np.uint64(10)
            rest //= np.uint64(10)
        if ids[row] < 0:
            start -= 1
            digits[start] = 45  # a minus sign
        for half in range(2):
            digests[row, half] = _siphash(digits, start, len(digits), keys[2 * half], keys[2 * half + 1])
    return digests


@inline_kernel
def _mixed(word: np.uint64) -> np.uint64:
    for _ in range(2):
        word = (word ^ (word >> np.uint64(32))) * GOLDEN
    return word ^ (word >> np.uint64(32))


@kernel
def mixed_words(words: np.ndarray) -> np.ndarray:
    """Scramble words, so that sums of them collide only by chance. Zero stays zero."""
    result = np.empty_like(words)
    for place in range(len(words)):
        result[place] = _mixed(words[place])
    return result


@inline_kernel
def _of_value(value: float, column_factor: np.uint64) -> np.uint64:
    """It is 0 for a zero of either sign, so that it makes no difference whether that is stored."""
    return _mixed(_mixed(np.float64(np.float64(value) + 0.0).view(np.uint64)) * column_factor)


@inline_kernel
def _factor_of(column: int) -> np.uint64:
    return _mixed(np.uint64(column + 1)) | np.uint64(1)


@kernel
def dense_fingerprints(rows: np.ndarray) -> np.ndarray:
    """Return for each row the sum of a word for each value in its column."""
    factors, prints = np.empty(rows.shape[1], np.uint64), np.empty(len(rows), np.uint64)
    for column in range(len(factors)):
        factors[column] = _factor_of(column)
    for row in range(len(rows)):
        total = np.uint64(0)
        for column in range(len(factors)):
            total += _of_value(rows[row, column], factors[column])
        prints[row] = total
    return prints


@kernel
def sparse_fingerprints(values: np.ndarray, columns: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the same for CSR rows that have no column twice."""
    prints = np.zeros(len(starts) - 1, np.uint64)
    for row in range(len(prints)):
        for entry in range(starts[row], starts[row + 1]):
            prints[row] += _of_value(values[entry], _factor_of(columns[entry]))
    return prints
