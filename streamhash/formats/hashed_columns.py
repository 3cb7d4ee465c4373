"""Text and categories as hashed sparse features. Stored models rely on their values, which a test pins.

Each column's name seeds its hashes, so that one word in two columns is two features, whatever their order.
"""

import re
import unicodedata
from collections.abc import Mapping
from functools import reduce
from hashlib import blake2b
from operator import add

import numpy as np
import pyarrow as pa
from scipy import sparse

from streamhash.arrays.names import folded
from streamhash.arrays.offsets import offsets_of
from streamhash.formats.cells import distinct
from streamhash.kernels.jit import frozen
from streamhash.kernels.text import LETTER, SPACE, SYMBOL, hash_texts

_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*)[.,]0{1,2}")  # with three zeros, the mark might be for thousands


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")


def text_features(columns: Mapping[str, pa.Array], width: int) -> sparse.csr_array:
    """Return the words and the character n-grams of each row. Those of each column have length 1."""
    return reduce(add, (_of_texts(cells.to_pylist(), name, width) for name, cells in columns.items()))


def _of_texts(texts: list[str], name: str, width: int) -> sparse.csr_array:
    texts = [unicodedata.normalize("NFKC", text).lower() for text in texts]
    points = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
    offsets = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)))
    seed = np.uint64(_hash(folded(name)))
    values, columns, ends = hash_texts(frozen(points), _kinds(points), offsets, seed, width)
    index_type = sparse.get_index_dtype(maxval=ends[-1])
    return sparse.csr_array((values, columns, ends.astype(index_type)), shape=(len(texts), width))


def _kinds(points: np.ndarray) -> np.ndarray:
    """Return the kind of each character. Python's `\\w` leaves out the marks that many scripts write vowels with."""
    counts = np.bincount(points)
    kinds = np.full(len(counts), SYMBOL, np.uint8)
    for point in np.flatnonzero(counts).tolist():
        if chr(point).isspace():
            kinds[point] = SPACE
        elif unicodedata.category(chr(point))[0] in "LMN":
            kinds[point] = LETTER
    return kinds[points]


def category_features(columns: Mapping[str, pa.Array], width: int) -> sparse.csr_array:
    """Return one feature of ±1 for each column of each row. An empty cell is a category too."""
    return reduce(add, (_of_categories(cells, name, width) for name, cells in columns.items()))


def _of_categories(cells: pa.Array, name: str, width: int) -> sparse.csr_array:
    categories, places = distinct(cells)
    hashes = np.array([_hash(f"{folded(name)}={_usual_spelling(one)}") for one in categories], np.uint64)[places]
    signs = np.where(hashes >> np.uint64(63), np.float32(-1), np.float32(1))
    columns = (hashes % np.uint64(width)).astype(np.int32)
    return sparse.csr_array((signs, columns, np.arange(len(cells) + 1, dtype=np.int32)), shape=(len(cells), width))


def _usual_spelling(category: str) -> str:
    """Undo what programs do to a value as they save it: 7.0 is 7, and TRUE is true. But 007 stays as it is."""
    if whole := _WHOLE_NUMBER.fullmatch(category):
        return whole[1]
    if category.lower() in ("true", "false"):
        return category.lower()
    return unicodedata.normalize("NFC", category)
