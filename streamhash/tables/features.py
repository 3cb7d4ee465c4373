"""Turn the batches of a raw table into features: numbers, dates, categories and text.

Stored models rely on the hashes of text and categories, which a test pins. Each column's name seeds its hashes, so
that one word in two columns is two features, whatever their order.
"""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache, partial, reduce
from hashlib import blake2b
from itertools import accumulate, groupby, pairwise
from operator import add
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.arrays.blocks import Matrix, canonical, csr_of, fill_gaps, stack
from streamhash.kernels.jit import frozen
from streamhash.kernels.text import LETTER, SPACE, SYMBOL, hash_texts
from streamhash.runtime.budget import current_budget
from streamhash.schema import FEW_LABELS, NUMBERS_PER_DATE, Features, Schema, folded
from streamhash.tables.arrow import distinct, spelled
from streamhash.tables.examples import Batch, Stream

_BYTES_PER_CHARACTER = 48  # it gives up to four features, each a float64 and a column number
_BYTES_PER_VALUE = 12
_FEW_CATEGORIES = 4
_UNKNOWN_KIND = 255
_KNOWN_KINDS = np.full(sys.maxunicode + 1, _UNKNOWN_KIND, np.uint8)
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]*)[.,]0{1,2}")  # with three zeros, the mark might be for thousands
_FRACTION = re.compile(r"[-+]?((0|[1-9]\d*)?\.\d+(e[-+]?\d{1,3})?|[1-9]e[-+]\d{1,3})", re.ASCII)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[ t]\d\d:.*", re.ASCII)
_INTERVAL = re.compile(r"([(\[])([^,]+),([^,]+)([)\]])")
_DAY = 86_400  # seconds
_nfkc = partial(unicodedata.normalize, "NFKC")


def treat(raw: Stream, reopen: Callable[[], Stream]) -> Stream:
    """Make the features of a raw table as its schema says.

    The table is opened again only if it has dates such as 01/02/2020, to look for one that shows their order.
    """
    schema, found = raw.schema, list[bool | None]()

    def day_first() -> bool | None:
        if not found:
            found.append(find_day_first(reopen().batches))
        return schema.features.day_first if found[0] is None and schema.features else found[0]

    def treated(batch: Batch) -> Batch:
        if not schema.features or schema.features.are_plain:
            return batch._replace(cells=None)
        if (width := batch.features.shape[1]) != (needed := schema.features.n_numbers):
            raise ValueError(f"{raw.where} has {width} numbers in each row, but {needed} are needed.")
        names = sorted(batch.cells.dates, key=folded) if batch.cells else []
        seconds = [_seconds(batch, name, raw.where, day_first) for name in names]
        return batch._replace(features=_features(batch, schema.features, seconds), cells=None)

    return raw._replace(batches=(treated(part) for batch in raw.batches for part in _split(batch, schema)))


def find_day_first(batches: Iterable[Batch]) -> bool | None:
    """Say whether the day comes first in the first date that can be read in only one of the two orders."""
    for batch in batches:
        is_wrong = np.isinf(np.stack(list(batch.cells.dates.values()), axis=1)).reshape(-1, 2)
        if len(telling := np.flatnonzero(is_wrong[:, 0] != is_wrong[:, 1])):
            return bool(is_wrong[telling[0], 1])
    return None


def _split(batch: Batch, schema: Schema) -> Iterator[Batch]:
    """Cut a batch so that each of its parts is about as large as a block once it has been treated."""
    if batch.n_rows < 2:
        yield batch
        return
    n_values = min(schema.n_labels, FEW_LABELS) if schema.labels and schema.labels.column else 0
    if schema.features and not schema.features.are_plain:
        n_values += 2 * (schema.features.n_numbers + NUMBERS_PER_DATE * len(schema.features.dates))
        n_values += len(schema.features.categories)
    sizes = np.full(batch.n_rows, _BYTES_PER_VALUE * (1 + n_values))
    for cells in batch.cells.of_role("text").values() if batch.cells else ():
        sizes += _BYTES_PER_CHARACTER * pc.binary_length(cells).to_numpy()
    numbers = np.cumsum(sizes) // current_budget().block
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), batch.n_rows]):
        yield batch.take(slice(start, stop))


def _seconds(batch: Batch, name: str, where: str, day_first: Callable[[], bool | None]) -> np.ndarray:
    """Return a column of dates as seconds since 1970, with the day and the month in the order of their file."""
    by_day, by_month = batch.cells.dates[name].T
    if not np.count_nonzero(differs := (by_day < by_month) | (by_day > by_month)):
        return by_day
    order = day_first()
    seconds = by_day if order else by_month
    if (is_unread := differs if order is None else np.isinf(seconds)).any():
        cell = batch.cells.of_role("dates")[name][int(is_unread.argmax())].as_py()
        problem = "has day and month in the other order than the dates before it"
        problem = "could have the day or the month first" if order is None else problem
        raise ValueError(f"{where}, column {name!r}: {cell!r} {problem}. Write the dates as 2020-12-31.")
    return seconds


def _date_numbers(seconds: list[np.ndarray]) -> np.ndarray:
    """Return for each date its days since 1970, its hour, its weekday from Monday on, and its day of the year."""
    numbers = np.empty((len(seconds[0]), len(seconds), NUMBERS_PER_DATE))
    for place, own in enumerate(seconds):
        days = np.floor(own / _DAY)
        dates = days.astype("M8[D]")
        numbers[:, place, 0], numbers[:, place, 1] = own / _DAY, (own - days * _DAY) / 3600
        numbers[:, place, 2] = (days + 3) % 7
        numbers[:, place, 3] = (dates - dates.astype("M8[Y]")) / np.timedelta64(1, "D") + 1
    return numbers.reshape(len(numbers), NUMBERS_PER_DATE * len(seconds))


def _features(batch: Batch, features: Features, seconds: list[np.ndarray]) -> Matrix:
    """Return the numbers, the dates, the categories and the text, in that order."""
    blocks = [batch.features, _date_numbers(seconds)] if seconds else [batch.features]
    numbers = stack(list(map(fill_gaps, blocks)) if features.fills else blocks, axis=1)
    if not features.hashes:
        return numbers
    parts = [_Entries.of(numbers)] if numbers.shape[1] else []
    if features.categories:
        parts.append(_category_features(batch.cells.of_role("categories"), features.category_width, features.spelling))
    if features.text:
        parts.append(_text_features(batch.cells.of_role("text"), features.text_width))
    return csr_of(*_side_by_side(parts))


class _Entries(NamedTuple):
    """The arrays of a CSR matrix. For a few rows, making one of SciPy's takes longer than hashing them."""

    values: np.ndarray
    columns: np.ndarray
    offsets: np.ndarray
    width: int

    @classmethod
    def of(cls, matrix: Matrix) -> "_Entries":
        if not isinstance(matrix, np.ndarray):
            return cls(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])
        rows, columns = matrix.nonzero()
        return cls(matrix[rows, columns], columns, rows.searchsorted(np.arange(len(matrix) + 1)), matrix.shape[1])


def _side_by_side(parts: list[_Entries]) -> _Entries:
    """Join the columns of several parts. The entries of each row keep their order, on which rounding depends."""
    if len(parts) == 1:
        return parts[0]
    *firsts, width = accumulate([part.width for part in parts], initial=0)
    if len(parts[0].offsets) == 2:  # a service asks for one row at a time, whose entries need no interleaving
        shifted = [part.columns + first if first else part.columns for part, first in zip(parts, firsts, strict=True)]
        values, columns = np.concatenate([part.values for part in parts]), np.concatenate(shifted, dtype=np.int32)
        return _Entries(values, columns, np.array([0, len(values)], np.int32), width)
    offsets = reduce(add, (part.offsets.astype(np.int64, copy=False) for part in parts))
    values = np.empty(offsets[-1], np.result_type(*(part.values for part in parts)))
    columns, starts = np.empty(offsets[-1], np.int32), offsets[:-1]
    for part, first in zip(parts, firsts, strict=True):
        sizes = part.offsets[1:] - part.offsets[:-1]
        places = (starts - part.offsets[:-1]).repeat(sizes) + np.arange(len(part.values))
        values[places], columns[places] = part.values, part.columns + first
        starts = starts + sizes
    return _Entries(values, columns, offsets, width)


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")


def _text_features(columns: Mapping[str, pa.Array], width: int) -> _Entries:
    """Return the words and the character n-grams of each row. Those of each column have length 1."""
    parts = [_of_texts(cells.to_pylist(), name, width) for name, cells in columns.items()]
    return parts[0] if len(parts) == 1 else _Entries.of(reduce(add, (csr_of(*part) for part in parts)))


def _of_texts(texts: list[str], name: str, width: int) -> _Entries:
    is_plain = all(map(str.isascii, texts)) or _assigned().take(_points_of(texts)).all()
    texts = [_lowered(text) if is_plain else _converted(text, _lowered) for text in texts]
    points = _points_of(texts)
    offsets = np.array([0, *accumulate(map(len, texts))], np.int64)
    values, columns, ends = hash_texts(frozen(points), _kinds(points), offsets, _seed(name), width)
    return _Entries(values, columns, ends, width)


def _points_of(texts: list[str]) -> np.ndarray:
    return np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)


def _lowered(text: str) -> str:
    return _nfkc(text).lower()


@cache
def _assigned() -> np.ndarray:
    """Return which code points Unicode 14 has assigned. The others are symbols, whatever a later Python knows of them.

    The file has the lengths of the runs of assigned and unassigned code points, in turn.
    """
    lengths = np.array(Path(__file__).with_name("unicode_14.txt").read_text().split(), int)
    return (np.arange(len(lengths)) % 2 == 0).repeat(lengths)


def _converted(text: str, convert: Callable[[str], str]) -> str:
    """Convert a text as Unicode 14 would, which leaves the characters of later versions as they are."""
    assigned = _assigned()
    runs = groupby(text, lambda character: assigned[ord(character)])
    return "".join(convert("".join(run)) if is_assigned else "".join(run) for is_assigned, run in runs)


@lru_cache
def _seed(name: str) -> np.uint64:
    return np.uint64(_hash(folded(name)))


def _kinds(points: np.ndarray) -> np.ndarray:
    """Return the kind of each character. Each is looked up once, when it is first met."""
    kinds = _KNOWN_KINDS.take(points)
    if _UNKNOWN_KIND not in kinds.tobytes():
        return kinds
    for point in np.unique(points[kinds == _UNKNOWN_KIND]).tolist():
        _KNOWN_KINDS[point] = _kind_of(chr(point))
    return _KNOWN_KINDS[points]


def _kind_of(character: str) -> int:
    """Python's `\\w` leaves out the marks that many scripts write vowels with."""
    if character.isspace():
        return SPACE
    return LETTER if _assigned()[ord(character)] and unicodedata.category(character)[0] in "LMN" else SYMBOL


def _category_features(columns: Mapping[str, pa.Array], width: int, spelling: int) -> _Entries:
    """Return one feature of ±1 for each column of each row. An empty cell is a category too."""
    parts = []
    for name, cells in columns.items():
        categories, which = distinct(cells)
        hashed = _remembered_categories if len(categories) <= _FEW_CATEGORIES else _hashed_categories
        signs, places = hashed(tuple(categories), name, width, spelling)
        parts.append((signs.take(which), places.take(which)))
    signs, places = parts[0] if len(parts) == 1 else (np.stack(some, 1).ravel() for some in zip(*parts, strict=True))
    entries = _Entries(signs, places, np.arange(0, len(signs) + 1, len(parts)), width)
    return entries if len(parts) == 1 else _Entries.of(canonical(csr_of(*entries)))


def _hashed_categories(categories: tuple[str, ...], name: str, width: int, spelling: int) -> tuple[np.ndarray, ...]:
    """Return the sign and the column of each category's feature."""
    start, spell = f"{folded(name)}=", usual_spelling if spelling > 1 else _first_spelling
    hashes = np.array([_hash(start + spell(category)) for category in categories], np.uint64)
    return np.where(hashes >> 63, np.float32(-1), np.float32(1)), (hashes % width).astype(np.int32)


_remembered_categories = lru_cache(maxsize=256)(_hashed_categories)  # a service sends the same ones again and again


def usual_spelling(cell: str) -> str:
    """Spell a category or a class so that one value is one string, whichever program or person wrote it.

    Letter case, the spaces around it and its Unicode form do not count. Nor does the way in which a number, a time or
    an interval is written. But 007 is not 7.
    """
    text = (cell.lower() if cell.isascii() else _converted(cell, lambda run: _nfkc(_nfkc(run).casefold()))).strip()
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    if _FRACTION.fullmatch(text):
        digits = format(Decimal(text), "f")
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    if interval := _INTERVAL.fullmatch(text):
        return f"{interval[1]}{usual_spelling(interval[2])}, {usual_spelling(interval[3])}{interval[4]}"
    if _ISO_TIME.fullmatch(text):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text.upper())
            return spelled(time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time)
    return text


def _first_spelling(category: str) -> str:
    """Spell a category as the stores with spelling 1 have it, where only 7.0, TRUE and accents are changed."""
    if whole := _WHOLE_NUMBER.fullmatch(category):
        return whole[1]
    if category.lower() in ("true", "false"):
        return category.lower()
    return category if category.isascii() else _converted(category, partial(unicodedata.normalize, "NFC"))
