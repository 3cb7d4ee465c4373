"""Decide which of a file's arrays are the features, the labels and the ids."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from streamhash.chunks.readers import Reader
from streamhash.chunks.views import View, transposed
from streamhash.formats.dataset import Contents
from streamhash.formats.hierarchies import Arrays

Names = str | Sequence[str] | None
USUAL = {
    "features": ("features", "x", "bags"),
    "labels": ("labels", "y", "targets", "target"),
    "ids": ("ids", "id"),
}


class Choice(NamedTuple):
    """The arrays or columns that the user named."""

    features: Names = None
    labels: Names = None
    ids: Names = None


def listed(items: Sequence[str]) -> str:
    return ", ".join(items[:20]) + (f" and {len(items) - 20} more" if len(items) > 20 else "") or "nothing"


def _folded(name: str) -> str:
    return name.strip().casefold()


def match(wanted: Names, names: Sequence[str], role: str, where: str) -> list[str]:
    """The names that a name, a glob or a list of them stands for. Case counts only to settle a tie."""
    patterns = [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(patterns, list | tuple) or not patterns or not all(isinstance(one, str) for one in patterns):
        raise TypeError(f"{role} must be a name, a glob or a list of them, but is {wanted!r}.")
    exact, matches = set(names), []
    for pattern in patterns:
        found = [pattern] if pattern in exact else [name for name in names if _folded(name) == _folded(pattern)]
        if len(found) > 1:
            raise ValueError(f"{pattern!r} could be any of {listed(found)} in {where}. Give the exact name.")
        found = found or [name for name in names if fnmatchcase(_folded(name), _folded(pattern))]
        if not found:
            raise ValueError(f"{where} has nothing named {pattern!r} to take as {role}. It holds {listed(names)}.")
        matches += found
    return list(dict.fromkeys(matches))


def _is_matrix(reader: Reader) -> bool:
    return len(reader.shape) == 2 and reader.dtype.kind in "biuf"


def choose_arrays(arrays: Arrays, choice: Choice, where: str) -> Contents:
    holdings = listed([f"{name} ({' × '.join(map(str, reader.shape))})" for name, reader in arrays.items()])

    def unclear(role: str) -> ValueError:
        return ValueError(
            f"Cannot tell which array of {where} holds the {role}. It holds {holdings}. Name one with {role}=."
        )

    chosen: dict[str, str] = {}
    for role, wanted in choice._asdict().items():
        if wanted is not None:
            chosen[role], *others = match(
                wanted.strip("/") if isinstance(wanted, str) else wanted, list(arrays), role, where
            )
            if others:
                raise unclear(role)
    for role, usual in USUAL.items():
        free = [name for name in arrays if name not in chosen.values()]
        found = [name for name in free if _folded(name) in usual]
        if role not in chosen and found:
            chosen[role], *others = found
            if others:
                raise unclear(role)
    if "features" not in chosen:
        free = [name for name in arrays if name not in chosen.values()]
        matrices = free if len(arrays) == 1 else [name for name in free if _is_matrix(arrays[name])]
        if len(matrices) != 1:
            raise unclear("features")
        chosen["features"] = matrices[0]
    for name in chosen.values():
        if refusal := getattr(arrays[name], "refusal", None):
            raise ValueError(refusal)
    return _aligned({role: (f"{name} in {where}", arrays[name]) for role, name in chosen.items()})


def _aligned(chosen: dict[str, tuple[str, Reader]]) -> Contents:
    readers = {role: reader for role, (_, reader) in chosen.items()}
    for role, (name, reader) in chosen.items():
        if role != "ids" and not _is_matrix(reader):
            raise ValueError(
                f"{name} cannot be the {role}, which are rows of numbers: it is {reader.shape} of {reader.dtype}."
            )
    n = readers["features"].shape[0]
    for role, (name, reader) in chosen.items():
        if reader.shape[0] != n:
            if reader.shape[1:] != (n,):
                raise ValueError(f"{name} has shape {reader.shape}, but {chosen['features'][0]} has {n} rows.")
            readers[role] = transposed(reader)
    if "ids" in readers:
        readers["ids"] = _Ids(readers["ids"], chosen["ids"][0])
    return Contents(**readers)


class _Ids(View):
    """A row or column of numbers or text, as a 1-D array of integers or of strings."""

    def __init__(self, reader: Reader, name: str) -> None:
        if reader.shape[1:] not in ((), (1,)) or reader.dtype.kind not in "iufOSUT" or reader.sparse:
            raise ValueError(f"{name} cannot be the ids: it has shape {reader.shape} and dtype {reader.dtype}.")
        super().__init__(reader, reader.shape[:1])
        self._name = name
        if reader.dtype.kind not in "iu":
            self.dtype = np.dtype(np.int64 if reader.dtype.kind == "f" else object)

    def read(self, start: int, stop: int) -> Any:
        values = self.array.read(start, stop).reshape(-1)
        if values.dtype.kind == "f":
            exact = (values == np.rint(values)) & (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1))
            if not exact.all():
                row = int(exact.argmin())
                raise ValueError(
                    f"Row {start + row} of {self._name} is {values[row]}, which is not an exact whole number. "
                    "Save ids as integers or as text."
                )
        return (np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values).astype(self.dtype)
