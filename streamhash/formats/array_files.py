"""What all files of arrays share: listing their arrays before any is read, and opening those that get a role.

The roles are the features, the labels, the ids and so on. Each array is guarded against damage.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil

from streamhash.arrays.bags import BagReader, checked_offsets
from streamhash.arrays.blocks import BadRow, Block
from streamhash.arrays.disk import Packing, Unpacked, refuse_absent
from streamhash.arrays.ids import id_kind_of, integers_from
from streamhash.arrays.labels import as_label_sets
from streamhash.arrays.readers import CSRReader, Flattened, Reader, View, transposed
from streamhash.display import join_names
from streamhash.formats.sources import Source, parsing
from streamhash.schema import CELL_KINDS, Features, Field, Labels, Schema, folded
from streamhash.settings import option
from streamhash.tables.examples import ROLES, Examples, no_features, with_text_classes
from streamhash.tables.options import ROLE_OF_OPTION, ReadState
from streamhash.tables.roles import DEFAULT_NAMES, MAX_ARRAY_COLUMNS, MAX_ROWS, SINGULAR_NAMES, match_names

# The arrays that may hold the names of each role's columns.
_NAME_ARRAYS = {"features": ("feature_names",), "labels": ("label_names", "class_name", "class_names")}
_TEXT_KINDS = "OSUT"


class StoredArray(NamedTuple):
    """An array in a file that is open. Only those that get a role are opened, so the others may be unreadable."""

    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], Reader]  # returns a reader, which outlives the open file
    packing: Callable[[], Packing | None] = lambda: None  # returns what the stored numbers mean, if the file says
    caveat: str | None = None  # why the array is not taken unless the user names it
    # Describes the first rows, along a given axis, that were never stored.
    absent: Callable[[int], str | None] = lambda axis: None

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2 and self.dtype.kind in "biuf"

    def blaming(self, source: Source) -> "StoredArray":
        """Return the same array, with any error in opening it told as damage to its file."""
        blamed = parsing(source)
        return self._replace(open=blamed(self.open), packing=blamed(self.packing), absent=blamed(self.absent))


StoredArrays = dict[str, StoredArray]


def unreadable(shape: tuple[int, ...], reason: str) -> StoredArray:
    """List an array that is an error to open."""

    def refuse() -> Reader:
        raise ValueError(reason)

    return StoredArray(shape, np.dtype(np.void), refuse, caveat=reason)


def require_fits(n_bytes: float, where: str) -> None:
    """Refuse an array that can only be read whole, if the machine could never hold it."""
    memory = psutil.virtual_memory().total
    if n_bytes > memory:
        raise ValueError(
            f"{where} must be read whole, and declares {n_bytes / 1e9:,.1f} GB, more than the machine's "
            f"{memory / 1e9:.1f} GB. It is damaged, or needs a format that is read in place, such as Zarr."
        )


class Guarded(View):
    """A reader of a file in which damage may show only once the rows are read."""

    def __init__(self, reader: Reader, source: Source) -> None:
        super().__init__(reader, reader.shape)
        self.names = reader.names
        self._file = Source(source.location, source.format)  # the options may hold secrets, and readers are pickled

    def read(self, start: int, stop: int) -> Block:
        with parsing(self._file):
            return self.inner.read(start, stop)

    def take(self, index: Any) -> Block:
        with parsing(self._file):
            return self.inner.take(index)


def open_csr(data: Reader, indices: Reader, indptr: Reader, shape: tuple[int, ...], source: Source) -> Reader:
    """Read a sparse matrix in place from three arrays, which must agree with each other."""
    if len(shape) != 2 or min(shape) < 0 or indptr.shape != (shape[0] + 1,):
        raise ValueError(f"its sparse matrix has the shape {shape}, but an indptr of shape {indptr.shape}")
    if len(data.shape) != 1 or indices.shape != data.shape or {indices.dtype.kind, indptr.dtype.kind} - set("iu"):
        raise ValueError("its sparse matrix does not have an integer index for each value")
    if indptr.read(0, 1)[0] != 0 or indptr.read(shape[0], shape[0] + 1)[0] > data.shape[0]:
        raise ValueError(f"the row offsets of its sparse matrix do not run from 0 to its {data.shape[0]} values")
    return Guarded(CSRReader(data, indices, indptr, shape), source)


def _choose_arrays(arrays: StoredArrays, reading: ReadState, where: str) -> dict[str, str]:
    """Return the name of each role's array: as the options have it, else by default, else the only matrix left."""
    options, chosen = reading.options, dict[str, str]()

    def settle(role: str, candidates: list[str]) -> None:
        if len(candidates) != 1:
            shapes = [f"{name} ({' × '.join(map(str, array.shape))})" for name, array in arrays.items()]
            caveat = next((f" {array.caveat}" for array in arrays.values() if array.caveat), "")
            advice = f"It holds {join_names(shapes)}. Name one with {option(role)}.{caveat}"
            raise ValueError(f"Cannot tell which array of {where} is the {role}. {advice}")
        chosen[role] = candidates[0]

    def settle_if_named(role: str) -> None:
        """Follow a role's option, or else take the array that earlier files or a model had classes or weights in."""
        wanted = options.names_for(role)
        if wanted is None and (role == "weights" or (role == "classes" and options.labels is None)):
            wanted = next((name for name in reading.known(role) if name in arrays), None)
        if wanted is not None:
            settle(role, match_names(wanted.strip("/") if isinstance(wanted, str) else wanted, [*arrays], role, where))

    def free() -> StoredArrays:
        return {name: array for name, array in arrays.items() if name not in chosen.values()}

    has_cells = any(getattr(options, kind) or reading.known(kind) for kind in CELL_KINDS)
    if has_cells and "features" in reading.roles:
        raise ValueError(f"{where} holds arrays, but text, categories and dates are read only from tables and frames.")
    if options.exclude and "features" in reading.roles and not reading.schema:
        raise ValueError(f"{where} holds arrays, so it has no columns to exclude. Pass {option('features')}.")
    for role in ("features", "labels", "ids", "bag", "classes", "weights"):
        settle_if_named(role)
    settled = {*chosen, "labels"} if "classes" in chosen else set(chosen)
    for role in DEFAULT_NAMES:
        if role not in settled and (found := _with_default_name(role, free())):
            settle(role, found)
    for role, singular in SINGULAR_NAMES.items():
        found = [name for name, array in free().items() if folded(name) == singular and array.is_matrix]
        if len(arrays) > 1 and role not in settled and role not in chosen and found:
            settle(role, found)
    if "features" not in chosen and "features" in reading.roles:
        if reading.corrects and not any(array.is_matrix for array in free().values()):
            if others := [name for name in free() if not folded(name).endswith("names")]:
                raise ValueError(
                    f"{where} corrects only labels, and has no use for {join_names(others)}. Remove those."
                )
            return _choose_arrays(arrays, reading.for_corrections(), where)
        settle("features", [name for name, array in free().items() if array.is_matrix or len(arrays) == 1])
        if caveat := arrays[chosen["features"]].caveat:
            raise ValueError(caveat)
    settle_if_named("groups")  # last, since their array may have any role besides
    return {role: name for role, name in chosen.items() if ROLE_OF_OPTION[role] in reading.roles}


def _with_default_name(role: str, arrays: StoredArrays) -> list[str]:
    """Return the arrays that are named for a role. `x` and `y` are often axes, so they give way to whole words."""
    found = [name for name in arrays if folded(name) in DEFAULT_NAMES[role]]
    words = [name for name in found if folded(name) not in ("x", "y")]
    return words if any(arrays[name].is_matrix for name in words) else found


def open_arrays(arrays: StoredArrays, reading: ReadState, where: str) -> Examples:
    """Give the arrays of a file their roles, and open them. An array of classes stays 1-D."""
    chosen = _choose_arrays(arrays, reading, where)
    titles = {role: f"{name} in {where}" for role, name in chosen.items()}
    readers = {role: _open(arrays[name], role, titles[role]) for role, name in chosen.items()}
    described: dict[str, Any] = {}

    if features := readers.get("features"):
        names = features.names or _column_names(arrays, "features", features, where)
        described["features"] = Features(features.shape[1], tuple(names) if names else None)
        if "bag" in readers:
            features = _as_bags(features, readers["bag"], titles["bag"])
        if isinstance(features, BagReader):
            described["bag"] = Field()
        for role in readers.keys() - {"features", "bag"}:
            readers[role] = _with_rows(readers[role], features.shape[0], titles[role], titles["features"])
    elif "ids" in readers and readers["ids"].shape[0] == 1:  # only ids are wanted, and they are a row vector
        readers["ids"] = transposed(readers["ids"])

    for role, name in chosen.items():
        is_transposed = len(arrays[name].shape) == 2 and readers[role].shape[0] != arrays[name].shape[0]
        absent = arrays[name].absent(int(is_transposed))  # which raises if a file that should hold the rows is missing
        if reading.options.missing != "fill":  # that a model fills gaps says nothing of a lost chunk
            advice = f", or pass {option('missing', 'fill')}" if reading.fills or not reading.schema else ""
            refuse_absent(absent, advice)

    if labels := readers.get("labels"):
        names = labels.names or _column_names(arrays, "labels", labels, where)
        described["labels"] = Labels(labels.shape[1], tuple(names) if names else None)
        readers["labels"] = _BagLabels(labels, titles["labels"]) if "bag" in described else labels
    for role in filter(readers.__contains__, ("ids", "groups")):
        readers[role] = _IdVector(readers[role], arrays[chosen[role]].packing(), titles[role], reading.wants_text(role))
        described[role] = Field(kind=id_kind_of(readers[role].dtype))
    if "classes" in readers:  # they become one-hot once the classes of all files are known
        readers["labels"] = _Vector(readers["classes"], titles["classes"], "classes", "biuf" + _TEXT_KINDS)
        described["labels"] = reading.classes_in_column(chosen["classes"])
        if readers["labels"].dtype.kind in _TEXT_KINDS:
            described["labels"] = with_text_classes(described["labels"])
    if "weights" in readers:
        readers["weights"] = _Vector(readers["weights"], titles["weights"], "weights", "biuf")
        described["weights"] = Field(chosen["weights"])
    features = features or no_features(readers["ids"].shape[0] if "ids" in readers else 0)
    return Examples(Schema(**described), features, *map(readers.get, ROLES[1:]))


def _open(array: StoredArray, role: str, title: str) -> Reader:
    max_columns = MAX_ARRAY_COLUMNS if role == "features" else MAX_ROWS  # the others may be transposed
    if max(array.shape[:1], default=0) > MAX_ROWS or max(array.shape[1:], default=0) > max_columns:
        limits = f"the limits of {MAX_ROWS:,} rows and {MAX_ARRAY_COLUMNS:,} columns"
        raise ValueError(f"{title} declares the shape {array.shape}, beyond {limits}.")
    reader = array.open()
    if not array.shape:
        raise ValueError(f"{title} cannot be {role}: it is a single value.")
    if role in ("ids", "bag", "groups"):
        return reader
    is_unfit = not array.is_matrix or (role == "labels" and isinstance(reader, BagReader))
    if is_unfit and role not in ("classes", "weights"):
        holding = "a cell array" if isinstance(reader, BagReader) else f"{array.shape} of {array.dtype}"
        advice = f" For a class in each row, pass it as {option('classes')}." if role == "labels" else ""
        raise ValueError(f"{title} cannot be {role}, which are rows of numbers: it is {holding}.{advice}")
    packing = array.packing()
    return Unpacked(reader, packing) if packing else reader


def _as_bags(instances: Reader, offsets: Reader, title: str) -> BagReader:
    require_fits(8 * offsets.shape[0], title)
    values = offsets.read(0, offsets.shape[0])
    try:
        return BagReader(instances, checked_offsets(values, instances.shape[0]))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{title} does not give the offsets of bags: {error}") from None


def _with_rows(reader: Reader, n_rows: int, title: str, features_title: str) -> Reader:
    """Return an array with a row for each row of the features, which may take transposing it."""
    if reader.shape[0] == n_rows:
        return reader
    if reader.shape[1:] == (n_rows,):
        return transposed(reader)
    raise ValueError(f"{title} has shape {reader.shape}, but {features_title} has {n_rows} rows.")


def _as_text(values: np.ndarray, title: str) -> np.ndarray:
    try:
        return (np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values).astype(object)
    except UnicodeDecodeError:
        raise ValueError(f"{title} is not UTF-8 text.") from None


def _column_names(arrays: StoredArrays, role: str, reader: Reader, where: str) -> list[str] | None:
    for name, array in arrays.items():
        if folded(name) in _NAME_ARRAYS[role] and array.shape == reader.shape[1:] and array.dtype.kind in _TEXT_KINDS:
            names = array.open().read(0, array.shape[0])
            return list(map(str, _as_text(names, f"{name} in {where}")))
    return None


class _BagLabels(View):
    """The labels of bags as 0/1, however they were stored."""

    def __init__(self, reader: Reader, title: str) -> None:
        super().__init__(reader, reader.shape)
        self._title, self.dtype, self.sparse = title, np.dtype(np.int8), False

    def read(self, start: int, stop: int) -> np.ndarray:
        try:
            return as_label_sets(self.inner.read(start, stop), self._title).astype(np.int8)
        except BadRow as bad_row:
            raise bad_row.placed(start) from None


class _Vector(Flattened):
    """An array with one value for each row, which may be stored as a column. `kinds` are the dtypes allowed."""

    def __init__(self, reader: Reader, title: str, role: str, kinds: str) -> None:
        is_column = reader.shape[1:] in ((), (1,)) and not reader.sparse and not isinstance(reader, BagReader)
        if not is_column or reader.dtype.kind not in kinds:
            raise ValueError(f"{title} cannot be the {role}: it has shape {reader.shape} and dtype {reader.dtype}.")
        super().__init__(reader)


class _IdVector(_Vector):
    """A column of numbers or text, as a 1-D array of integers or of strings."""

    def __init__(self, reader: Reader, packing: Packing | None, title: str, as_text: bool) -> None:
        super().__init__(reader, title, "ids", "iuf" + _TEXT_KINDS)
        self._packing, self._title = packing, title
        self.dtype = np.dtype(object if as_text or reader.dtype.kind in _TEXT_KINDS else np.int64)

    def read(self, start: int, stop: int) -> np.ndarray:
        values = super().read(start, stop)
        if values.dtype.kind in _TEXT_KINDS:
            return _as_text(values, self._title)
        # Unpacking gives floats, which would round large ids, so it is done only where it changes something.
        if self._packing and not np.array_equal(unpacked := self._packing.unpack(values), values):
            values = unpacked
        ids = integers_from(values, range(start, stop), self._title)
        return ids.astype(str).astype(object) if self.dtype == object else ids
