"""Decide which of a file's arrays are the features, the labels, the ids and the bags."""

from typing import Any

import numpy as np

from streamhash.arrays.bags import BagReader, Bags
from streamhash.arrays.names import folded
from streamhash.arrays.readers import ArrayReader, Reader
from streamhash.arrays.values import BadRow, as_label_sets
from streamhash.arrays.views import View, transposed
from streamhash.formats.contents import Contents
from streamhash.formats.hierarchies import NamedReaders
from streamhash.formats.limits import MAX_ARRAY_COLUMNS, MAX_ROWS
from streamhash.formats.names import DEFAULT_NAMES, SINGULAR_NAMES, join_names, match_names
from streamhash.formats.request import Request

_NAME_ARRAYS = {"features": ("feature_names",), "labels": ("label_names", "class_name", "class_names")}


def _is_matrix(reader: Reader) -> bool:
    return len(reader.shape) == 2 and reader.dtype.kind in "biuf"


def _choose(arrays: NamedReaders, request: Request, where: str) -> dict[str, str]:
    def unclear(role: str) -> ValueError:
        holdings = join_names([f"{name} ({' × '.join(map(str, reader.shape))})" for name, reader in arrays.items()])
        return ValueError(
            f"Cannot tell which array of {where} is the {role}. It holds {holdings}. Name one with {role}=."
        )

    chosen: dict[str, str] = {}

    def settle(role: str, found: list[str]) -> None:
        if len(found) != 1:
            raise unclear(role)
        chosen[role] = found[0]

    def free() -> list[str]:
        return [name for name in arrays if name not in chosen.values()]

    for role in DEFAULT_NAMES:
        if (wanted := getattr(request, role)) is not None:
            settle(
                role, match_names(wanted.strip("/") if isinstance(wanted, str) else wanted, list(arrays), role, where)
            )
    for role, usual in DEFAULT_NAMES.items():
        found = [name for name in free() if folded(name) in usual]
        if not found:
            found = [name for name in free() if folded(name) == SINGULAR_NAMES.get(role) and _is_matrix(arrays[name])]
            found = found if len(free()) > 1 or "features" in chosen else []
        if role not in chosen and found:
            settle(role, found)
    if "features" not in chosen and "features" in request.roles:
        settle("features", [name for name in free() if len(arrays) == 1 or _is_matrix(arrays[name])])
    return {role: name for role, name in chosen.items() if role in request.roles}


def choose_arrays(arrays: NamedReaders, request: Request, where: str) -> Contents:
    chosen = _choose(arrays, request, where)
    readers = {role: arrays[name] for role, name in chosen.items()}
    titles = {role: f"{name} in {where}" for role, name in chosen.items()}
    if "features" not in readers:  # only ids are wanted
        ids = readers.get("ids")
        return Contents(
            ArrayReader(np.empty((0, 0))),
            None,
            ids and _Ids(transposed(ids) if ids.shape[0] == 1 else ids, titles["ids"], request),
        )
    for role, reader in readers.items():
        if refusal := getattr(reader, "refusal", None):
            raise ValueError(refusal)
        most_columns = MAX_ARRAY_COLUMNS if role == "features" else MAX_ROWS  # the others may be turned
        if reader.shape[0] > MAX_ROWS or max(reader.shape[1:], default=0) > most_columns:
            raise ValueError(
                f"{titles[role]} declares the shape {reader.shape}, "
                f"beyond the limits of {MAX_ROWS:,} rows and {MAX_ARRAY_COLUMNS:,} columns."
            )
        if role in ("features", "labels") and not _is_matrix(reader):
            raise ValueError(
                f"{titles[role]} cannot be {role}, which are rows of numbers: it is {reader.shape} of {reader.dtype}."
            )
    readers["features"].names = _names(arrays, "features", readers["features"])
    if offsets := readers.pop("bag", None):
        try:
            readers["features"] = BagReader(
                readers["features"], Bags(readers["features"], offsets.read(0, offsets.shape[0])).offsets
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{titles['bag']} does not give the offsets of bags: {error}") from None
    n = readers["features"].shape[0]
    for role, reader in readers.items():
        if reader.shape[0] != n:
            if reader.shape[1:] != (n,):
                raise ValueError(f"{titles[role]} has shape {reader.shape}, but {titles['features']} has {n} rows.")
            readers[role] = transposed(reader)
    if "labels" in readers:
        if isinstance(readers["features"], BagReader):
            readers["labels"] = _LabelSets(readers["labels"], titles["labels"])
        readers["labels"].names = _names(arrays, "labels", readers["labels"])
    if "ids" in readers:
        readers["ids"] = _Ids(readers["ids"], titles["ids"], request)
    return Contents(**readers)


def _as_text(values: np.ndarray) -> np.ndarray:
    return (np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values).astype(object)


def _names(arrays: NamedReaders, role: str, reader: Reader) -> list[str] | None:
    for name, names in arrays.items():
        fits = names.shape == reader.shape[1:] and names.dtype.kind in "OSUT" and not hasattr(names, "refusal")
        if folded(name) in _NAME_ARRAYS[role] and fits:
            return list(map(str, _as_text(names.read(0, names.shape[0]))))
    return None


class _LabelSets(View):
    """The labels of bags as 0/1, however they were stored."""

    def __init__(self, reader: Reader, name: str) -> None:
        super().__init__(reader, reader.shape)
        self._name, self.dtype, self.sparse = name, np.dtype(np.int8), False

    def read(self, start: int, stop: int) -> Any:
        try:
            return as_label_sets(self.array.read(start, stop), self._name).astype(np.int8)
        except BadRow as fault:
            raise fault.placed(start) from None


class _Ids(View):
    """A column of numbers or text, as a 1-D array of integers or of strings."""

    def __init__(self, reader: Reader, name: str, request: Request) -> None:
        if reader.shape[1:] not in ((), (1,)) or reader.dtype.kind not in "iufOSUT" or reader.sparse:
            raise ValueError(f"{name} cannot be the ids: it has shape {reader.shape} and dtype {reader.dtype}.")
        super().__init__(reader, reader.shape[:1])
        numbers = reader.dtype.kind in "iuf" and not request.wants_text_ids
        self._name, self.dtype = name, np.dtype(np.int64 if numbers else object)

    def read(self, start: int, stop: int) -> Any:
        values = self.array.read(start, stop).reshape(-1)
        if values.dtype.kind not in "iuf":
            return _as_text(values)
        exact = (
            values < 2**63
            if values.dtype.kind != "f"
            else (values == np.rint(values)) & (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1))
        )
        if not exact.all():
            row = int(exact.argmin())
            raise ValueError(
                f"Row {start + row} of {self._name} is {values[row]}, which is not exactly an int64. "
                "Save ids as integers or as text."
            )
        return values.astype(np.int64).astype(str).astype(object) if self.dtype == object else values.astype(np.int64)
