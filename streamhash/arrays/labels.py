"""The three kinds of labels, which are distributions, classes and sets, and the checks of each."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from streamhash.arrays import blocks
from streamhash.arrays.blocks import ArrayLike, BadRow, Block, Convert, Matrix, Sparse, as_dense, csr_of, is_sparse
from streamhash.arrays.ids import is_integer_id
from streamhash.arrays.inputs import as_reader
from streamhash.arrays.offsets import offsets_of
from streamhash.arrays.readers import ArrayReader, Converted, Reader
from streamhash.schema import CLASSES, DISTRIBUTIONS, FEW_LABELS, MAX_LABELS, SETS, Class, Labels

_LISTS = list, tuple, set, frozenset, np.ndarray
_NO_SET = "labels are all 0/1, or all −1/+1."


class TopLabels(NamedTuple):
    """The best labels of each row, and their scores."""

    labels: blocks.Result
    scores: blocks.Result


def as_distributions(block: Block, name: str = "labels") -> np.ndarray:
    """Turn shares, percentages or counts into float64 rows that sum to 1."""
    degrees = np.ascontiguousarray(as_dense(block), np.float64)
    sums = np.einsum("ij->i", degrees)
    if len(degrees) and not (degrees.min() >= 0 and sums.min() > 0 and sums.max() < np.inf):
        blocks.require_finite(degrees, name)
        row = int(((degrees < 0).any(axis=1) | (sums == 0) | (sums == np.inf)).argmax())
        column = int(degrees[row].argmin())
        if degrees[row, column] < 0:
            problem = f"has the negative degree {degrees[row, column]:g} in column {{column}}."
        else:
            problem = f"sums to {sums[row]:g}: every row needs a positive, finite sum."
        raise BadRow(name, row, f"{problem} Correct the row or drop it.", column)
    return degrees / sums[:, None]


def vote_totals(block: Block) -> np.ndarray:
    """Return the sum of each row of counts, and 0 for a row that has fractions."""
    degrees = np.asarray(as_dense(block), np.float64)
    return np.where((degrees == np.floor(degrees)).all(axis=1), degrees.sum(axis=1), 0)


def trust_in(totals: np.ndarray, strength: float) -> np.ndarray:
    """Return what a row with so many votes is worth, as a share of one with very many. A total of 0 is unknown.

    That is n / (n + s) if true distributions scatter about their predictions as a Dirichlet of the strength s does.
    """
    return np.divide(totals, totals + strength, out=np.ones(len(totals)), where=totals > 0)


def as_label_sets(block: Block, name: str = "labels") -> np.ndarray:
    """Turn 0/1 or −1/+1 into booleans. Labels with both 0 and −1 are refused: there, 0 often means unknown."""
    values = as_dense(block)
    present = values == 1
    absent = values == (-1 if (values == -1).any() else 0)
    if not (present | absent).all():
        row, column = np.argwhere(~(present | absent))[0].tolist()
        raise BadRow(name, row, f"has {values[row, column]} in column {{column}}: {_NO_SET}", column)
    return present


def are_label_sets(labels: Matrix) -> bool:
    """Say whether labels are 0/1 or −1/+1, and not just one 1 among zeros in each row, which is a distribution too."""
    values = labels.data if is_sparse(labels) else labels
    is_binary = np.isin(values, (0, 1)).all() or np.isin(values, (-1, 1)).all()
    return bool(is_binary and ((labels.sum(axis=1) != 1).any() or (np.asarray(values) < 0).any()))


def sets_of(numbers: np.ndarray, sizes: np.ndarray, n_labels: int) -> Sparse:
    """Return sparse rows of 0 and 1, from the numbers of their labels and how many of those belong to each row."""
    sets = blocks.canonical(csr_of(np.ones(len(numbers), np.bool_), np.array(numbers), offsets_of(sizes), n_labels))
    return csr_of(sets.data.view(np.int8), sets.indices, sets.indptr, n_labels)


def as_sparse_sets(block: Block, name: str = "labels") -> Sparse:
    """Do `as_label_sets`, as sparse rows. Those that are sparse already never become dense."""
    if is_sparse(block) and ((block := blocks.canonical(block.tocsr())).data == 1).all():
        return csr_of(np.ones(block.nnz, np.int8), block.indices, block.indptr, block.shape[1])
    if is_sparse(block) and (block.data != -1).all():
        entry = int(np.argmax(block.data != 1))
        row, column = int(block.indptr.searchsorted(entry, "right")) - 1, int(block.indices[entry])
        raise BadRow(name, row, f"has {block.data[entry]} in column {{column}}: {_NO_SET}", column)
    present = as_label_sets(block, name)
    return sets_of(present.nonzero()[1], present.sum(axis=1), present.shape[1])


def best_labels(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the numbers of each row's k best labels, the best first. Of equal ones, the earlier comes first."""
    least = np.partition(scores, -k, axis=1)[:, [-k]]
    rows, columns = np.nonzero(scores >= least)
    order = np.lexsort((-scores[rows, columns], rows))
    return columns[order][rows.searchsorted(np.arange(len(scores)))[:, None] + np.arange(k)]


def dense_if_few(labels: Block) -> Matrix:
    """Return labels as a data set shows them: sparse only if they are many classes or tags."""
    are_many = is_sparse(labels) and labels.shape[1] > FEW_LABELS and (labels.data == 1).all()
    return labels if are_many else as_dense(labels)


def as_float_sets(block: Block) -> np.ndarray:
    return as_label_sets(block).astype(np.float64)


def _as_sets_of_rows(block: Block) -> np.ndarray:
    """A lone column that is no label is likely to hold classes."""
    try:
        return as_float_sets(block)
    except BadRow as fault:
        if block.shape[1] > 1:
            raise
        raise BadRow(fault.array, fault.row, f"{fault.problem} Give classes as a 1-D array.", fault.column) from None


def _as_one_hot(block: Block, as_sets: Convert = as_float_sets) -> Matrix:
    labels = as_sets(block)
    counts = labels.sum(axis=1)
    if (counts != 1).any():
        row = int(np.argmax(counts != 1))
        raise BadRow("labels", row, f"has {counts[row]:g} classes, but each row of this model has one.")
    return labels


# For each kind of labels, what converts a block of them, to float64 or to sparse rows, or raises `BadRow`.
LABEL_CHECKS: dict[str, Convert] = {DISTRIBUTIONS: as_distributions, CLASSES: _as_one_hot, SETS: _as_sets_of_rows}
SPARSE_CHECKS: dict[str, Convert] = {CLASSES: partial(_as_one_hot, as_sets=as_sparse_sets), SETS: as_sparse_sets}


def tag_reader(y: ArrayLike, are_expected: bool = False) -> Reader | None:
    """Return a reader of labels that are a list of tags for each row, or None if they are anything else.

    Unless tags `are_expected`, lists of one length are a table if they have only −1, 0 and 1, or any fraction.
    """
    is_column = blocks.is_instance(y, "pandas", "Series") or (isinstance(y, np.ndarray) and y.ndim == 1)
    if not (isinstance(y, list | tuple) or (is_column and y.dtype.kind == "O")):
        return None
    if not len(y) or not all(isinstance(row, _LISTS) for row in y):
        return None
    if not are_expected and len(set(map(len, y))) == 1 and not any(isinstance(row, set | frozenset) for row in y):
        values = {value for row in y for value in row if not isinstance(value, _LISTS)}
        if values <= {-1, 0, 1} or not all(isinstance(value, str | Integral) for value in values):
            return None
    return ArrayReader(np.fromiter(y, object, len(y)))


def class_reader(y: ArrayLike) -> Reader | None:
    """Return a reader of labels that are one class for each row, or None if they are a table."""
    if len(getattr(y, "shape", ())) == 2 or (isinstance(y, list | tuple) and y and np.ndim(y[0])):
        return None
    reader = as_reader(np.array(y, object) if isinstance(y, list | tuple) else y, "labels")  # so 1 stays apart from "1"
    return reader if len(reader.shape) == 1 else None


def distinct_labels(block: Block) -> tuple[list[Class], np.ndarray, np.ndarray]:
    """Return the classes or the tags of a block, the number of each in turn, and how many belong to each row."""
    if block.dtype != object or not len(block) or not isinstance(block[0], _LISTS):
        return *distinct_classes(block), np.ones(len(block), np.int64)
    sizes = np.fromiter(map(len, block), np.int64, len(block))
    try:
        return *distinct_classes(np.fromiter((tag for row in block for tag in row), object, sizes.sum())), sizes
    except BadRow as fault:
        row = int(offsets_of(sizes).searchsorted(fault.row, "right")) - 1
        raise BadRow("labels", row, f"has a tag that {fault.problem}") from None


def distinct_classes(block: Block) -> tuple[list[Class], np.ndarray]:
    """Return the classes of a block, and for each row the number of its own. This may raise `BadRow`."""
    if np.ma.is_masked(block):
        raise BadRow("labels", int(block.mask.argmax()), "has no class. Give it one or drop the row.")
    values = np.asarray(block)
    if values.dtype.kind in "biuf":
        distinct, which = np.unique(values, return_inverse=True)
        found = distinct.tolist()
    else:
        numbers: dict[object, int] = {}
        which = np.array([numbers.setdefault(value, len(numbers)) for value in values.tolist()], np.intp)
        found = list(numbers)
    for number, value in enumerate(found):
        found[number] = value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, bytes):
            found[number] = value.decode()
        elif problem := _problem_with(value):
            raise BadRow("labels", int(np.argmax(which == number)), problem)
    return found, which


def _problem_with(value: object) -> str | None:
    if isinstance(value, str | int):
        return None
    if not isinstance(value, Real) or not np.isfinite(float(value)):
        shown = "NaN" if str(value) == "nan" else str(value)[:40]
        return f"is {shown}, which is no class. Give it one or drop the row."
    return f"is {value}, a continuous value and no class. Classes are integers or text." if value % 1 else None


def typed_classes(names: tuple[str, ...]) -> tuple[Class, ...]:
    """Return the integers, the truth values or the floats that the names of classes spell, or else the names."""
    if all(map(is_integer_id, names)):
        return tuple(map(int, names))
    if set(map(str.lower, names)) <= {"false", "true"}:
        return tuple(name.lower() == "true" for name in names)
    with suppress(ValueError):
        values = tuple(map(float, names))
        is_exact = all(repr(value) in (name, f"{name}.0") for name, value in zip(names, values, strict=True))
        if is_exact and np.isfinite(values).all() and len(set(values)) == len(names):
            return values
    return names


def require_within_limit(n_labels: int, where: str, limit: int = MAX_LABELS) -> None:
    """Refuse more classes or tags than labels can hold, as a column of ids or of measurements would give."""
    if n_labels > limit:
        raise ValueError(
            f"There are more than the limit of {limit:,} classes or tags in {where}. Check that they are not ids or "
            "amounts."
        )


def extended(labels: Labels, new: Sequence[str], where: str) -> Labels:
    """Return labels that can grow, with some more after them. Classes that are numbers or truth values stay so."""
    if not new:
        return labels
    names, classes = (*(labels.names or ()), *new), labels.classes
    require_within_limit(len(names), where)
    if classes and not isinstance(classes[0], str) and (classes := typed_classes(names)) is names:
        odd = next((name for name in new if isinstance(typed_classes((names[0], name))[0], str)), new[0])
        raise ValueError(f"The new class {odd[:60]!r} in {where} is not of the type of the others, such as {names[0]}.")
    are_text = classes and isinstance(classes[0], str)
    return replace(labels, count=len(names), names=names, classes=names if are_text else classes)


def as_labels(inner: Reader, convert: Convert, n_labels: int, names: list[str] | None = None) -> Reader:
    """Show the sparse rows that a function makes of each block, which are dense if the labels are few."""
    reader = Converted(inner, partial(blocks.chained, convert, dense_if_few), n_labels, np.int8, names, mapped=False)
    reader.sparse = n_labels > FEW_LABELS
    return reader


def classes_as_labels(reader: Reader, classes: Sequence[Class]) -> Reader:
    """Show a class, or a list of tags, for each row as a column of 0 and 1 for each of the known `classes`."""
    numbers = {known: number for number, known in enumerate(classes)}
    return as_labels(reader, partial(_encoded, numbers), len(classes), list(map(str, classes)))


def _encoded(numbers: dict[Class, int], block: Block) -> Sparse:
    found, which, sizes = distinct_labels(block)
    columns = np.array([numbers.get(value, -1) for value in found], np.intp)[which]
    if (columns < 0).any():
        entry = int(np.argmax(columns < 0))
        problem = f"has the class {found[which[entry]]!r}, which the model does not know. Fit it again with that class."
        raise BadRow("labels", int(offsets_of(sizes).searchsorted(entry, "right")) - 1, problem)
    return sets_of(columns, sizes, len(numbers))


def moved_labels(reader: Reader, places: np.ndarray, n_labels: int) -> Reader:
    """Show classes or tags among `n_labels`, with each column at its place."""
    if n_labels == reader.shape[1] and (places == np.arange(n_labels)).all():
        return reader
    return as_labels(reader, partial(_moved, places, n_labels), n_labels)


def _moved(places: np.ndarray, n_labels: int, block: Block) -> Sparse:
    sets = as_sparse_sets(block)
    return sets_of(places[sets.indices], np.diff(sets.indptr), n_labels)
