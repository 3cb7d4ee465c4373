"""Hash the words and the character n-grams of texts.

Stored models rely on every constant and every step here. A change needs a new version of the treatment.
"""

import numpy as np

from streamhash.kernels.jit import inline_kernel, kernel

SPACE, SYMBOL, LETTER = 0, 1, 2  # the kinds of character; digits and combining marks count as letters
MAX_CHARACTERS = 4  # in an n-gram
# A text of n characters has at most this many times n + 1 features: "a,b" has 8 n-grams and 2 words for each letter.
FEATURES_PER_CHARACTER = 5

_BLANK = 32  # pads each run of characters, so that an n-gram shows where one starts or ends
_WORD_MARK = 1 << 21  # beyond Unicode, so that no word hashes as an n-gram does
_WORD_WEIGHT = 2.0


@inline_kernel
def _extended(state: np.uint64, point: int) -> np.uint64:
    """Take one more code point into a hash."""
    state = (state ^ np.uint64(point)) * np.uint64(0x9E3779B97F4A7C15)
    return state ^ (state >> np.uint64(32))


@inline_kernel
def _note(state: np.uint64, weight: float, seen: np.ndarray, columns: np.ndarray, values: np.ndarray, end: int) -> int:
    """Append the feature with this hash, unless the text has it already. Returns the new end of the entries."""
    state = _extended(state, 0)
    column = np.int64(state >> np.uint64(33)) & (len(seen) - 1)
    columns[end] = column
    values[end] = weight * (1 - 2 * np.int64(state >> np.uint64(63)))
    is_new = not seen[column]
    seen[column] = True
    return end + is_new


@inline_kernel
def _note_ngrams(
    run: np.ndarray, seed: np.uint64, seen: np.ndarray, columns: np.ndarray, values: np.ndarray, end: int
) -> int:
    """Append the n-grams of a run of characters that has no space."""
    for first in range(-1, len(run)):
        state = seed
        for place in range(first, min(first + MAX_CHARACTERS, len(run) + 1)):
            state = _extended(state, run[place] if 0 <= place < len(run) else _BLANK)
            if place >= 0:  # the padding alone says nothing
                end = _note(state, 1.0, seen, columns, values, end)
    return end


@inline_kernel
def _hash_of_word(state: np.uint64, word: np.ndarray) -> np.uint64:
    state = _extended(state, _WORD_MARK)
    for place in range(len(word)):
        state = _extended(state, word[place])
    return state


@kernel
def hash_texts(
    points: np.ndarray, kinds: np.ndarray, offsets: np.ndarray, seed: np.uint64, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the three arrays of a CSR matrix with a row of length 1 for each text that is not empty.

    `points` has the code points of all texts, `kinds` the kind of each, and `offsets` where the texts meet. A row marks
    which n-grams, words and pairs of words its text has, in no order. `width` is a power of two.
    """
    room = FEATURES_PER_CHARACTER * (len(points) + len(offsets))
    values, columns = np.empty(room, np.float32), np.empty(room, np.int32)
    ends, seen = np.zeros(len(offsets), np.int64), np.zeros(width, np.bool_)
    for text in range(len(offsets) - 1):
        start, stop, end = offsets[text], offsets[text + 1], ends[text]
        run_start = word_start = start
        previous_word, follows_word = seed, False
        for place in range(start, stop + 1):
            kind = kinds[place] if place < stop else SPACE
            if kind != LETTER:
                # A lone word is told by its n-grams. As a feature of its own it is mostly new, and only adds noise.
                if 0 < place - word_start < stop - start:
                    word = points[word_start:place]
                    if follows_word:
                        end = _note(_hash_of_word(previous_word, word), _WORD_WEIGHT, seen, columns, values, end)
                    previous_word, follows_word = _hash_of_word(seed, word), True
                    end = _note(previous_word, _WORD_WEIGHT, seen, columns, values, end)
                word_start = place + 1
            if kind == SPACE:
                if run_start < place:
                    end = _note_ngrams(points[run_start:place], seed, seen, columns, values, end)
                run_start = place + 1
        squares = 0.0
        for entry in range(ends[text], end):
            seen[columns[entry]] = False
            squares += values[entry] ** 2
        for entry in range(ends[text], end):
            values[entry] /= np.float32(np.sqrt(squares))
        ends[text + 1] = end
    return values[: ends[-1]], columns[: ends[-1]], ends
