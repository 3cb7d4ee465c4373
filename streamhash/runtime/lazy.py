"""Readers as Dask arrays that keep the names of their columns, their schema and their origin.

Importing `dask.array` takes a while, so other modules recognise these arrays by their `lineage`.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import dask.array as da
import numpy as np

from streamhash.arrays.blocks import Block, as_sparse
from streamhash.arrays.inputs import ColumnMark, Lineage
from streamhash.arrays.readers import Reader
from streamhash.runtime.blocks import Column, as_lazy, cut
from streamhash.runtime.planner import AS_THEY_ARE, Box, one_per_chunk
from streamhash.runtime.threads import TaskContext
from streamhash.schema import NO_COLUMNS, NO_ORIGIN, Origin, Schema

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge")

_KEEP_VALUES = ("persist", "rechunk", "astype", "copy", "optimize")
_CHANGE_VALUES = (
    *("clip", "round", "__neg__", "__abs__"),
    *(f"__{name}__" for name in _ARITHMETIC + _COMPARISONS),
    *(f"__r{name}__" for name in _ARITHMETIC),
)


class NamedArray(da.Array):
    """What `read` and lazy queries return. It is a Dask array in every way."""

    __slots__ = ()
    _lineage = Lineage()
    _reader: Reader | None = None
    _made_as = ""  # the array's name in Dask, which changes if it is assigned to

    @property
    def lineage(self) -> Lineage:
        """The names of the columns, and where they came from."""
        return self._lineage if self._made_as == self.name else self._lineage.with_new_values()

    @property
    def direct_reader(self) -> Reader | None:
        """The reader behind this very array, which a pass can use with no graph."""
        return self._reader if self._made_as == self.name else None

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if result is self:
            return self
        rows, *columns = index if isinstance(index, tuple) and index else (index,)
        names, source_names = self.lineage.names, self.lineage.source_names
        if result.ndim != self.ndim:
            names = None
        elif names and self.ndim == 2 and columns:
            names = _picked(names, rows, columns)
            if names and names != source_names:
                result, source_names = marked(result, ColumnMark(names, picked_from=source_names)), names
        lineage = Lineage(names, source_names, changed=True)
        if result.shape[1:] == self.shape[1:] and all(isinstance(one, slice) and one == slice(None) for one in columns):
            lineage = lineage._replace(schema=self.lineage.schema)
        return named(result, lineage)

    def map_blocks(self, *args: Any, **options: Any) -> Any:
        """Map a function as Dask does. It may move columns, so the result has no names of its own."""
        return named(super().map_blocks(*args, **options), Lineage(None, self.lineage.source_names))

    def __array_ufunc__(self, numpy_ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        result = super().__array_ufunc__(numpy_ufunc, method, *inputs, **options)
        elementwise = method == "__call__" and numpy_ufunc.signature is None and "out" not in options
        return self._passed_on(result, inputs, changed=True) if elementwise else result

    def _passed_on(self, result: Any, operands: tuple[Any, ...], changed: bool) -> Any:
        """Give the lineage to a result of the same columns, unless another operand names them differently."""
        if result is self or not isinstance(result, da.Array) or result.shape[1:] != self.shape[1:]:
            return result
        lineage = self.lineage
        others = [operand.lineage.names for operand in operands if isinstance(operand, NamedArray)]
        if any(names not in (None, lineage.names) for names in others):
            return result
        return named(result, lineage.with_new_values() if changed else lineage)

    def __dask_postpersist__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        rebuild, args = super().__dask_postpersist__()
        lineage = self.lineage
        return lambda graph, **options: named(rebuild(graph, *args, **options), lineage), ()

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, args, *state = cast(tuple[Any, ...], super().__reduce__())
        if state:  # Dask's array of expressions pickles as any object does, with its class and attributes
            return rebuild, args, *state
        return _rebuild_pickled, (rebuild, args, self.lineage, self.direct_reader)


def _passing_names_on(name: str) -> Callable[..., Any]:
    """Wrap one of Dask's methods after which each row and each column is still where it was."""
    inherited = getattr(da.Array, name)

    def method(self: NamedArray, *args: Any, **options: Any) -> Any:
        return self._passed_on(inherited(self, *args, **options), args, changed=name in _CHANGE_VALUES)

    method.__name__, method.__doc__ = name, inherited.__doc__
    return method


for _name in _KEEP_VALUES + _CHANGE_VALUES:
    if hasattr(da.Array, _name):  # Dask's two array classes differ
        setattr(NamedArray, _name, _passing_names_on(_name))


def named(array: da.Array, lineage: Lineage, reader: Reader | None = None) -> NamedArray:
    """Turn a Dask array that has just been made into a `NamedArray`, whichever array class Dask is set to use."""
    array.__class__ = NamedArray
    result = cast(NamedArray, array)
    result._lineage, result._reader, result._made_as = lineage, reader, array.name
    return result


def _picked(names: list[str], rows: Any, columns: list[Any]) -> list[str] | None:
    """Return the names that `array[rows, *columns]` keeps, or None if that cannot be told."""
    if rows is None or len(columns) > 1 or isinstance(columns[0], da.Array):
        return None
    try:
        picked = np.array(names, object)[columns[0]]
    except (IndexError, TypeError):  # Dask also takes floats as indices
        return None
    return picked.tolist() if np.ndim(picked) == 1 else None


def _rebuild_pickled(
    rebuild: Callable[..., da.Array], args: tuple[Any, ...], lineage: Lineage, reader: Reader | None
) -> NamedArray:
    return named(rebuild(*args), lineage, reader)


def to_dask(reader: Reader, schema: Schema = NO_COLUMNS, origin: Origin = NO_ORIGIN) -> da.Array:
    """Show a reader to users as a Dask array that knows its columns, and where its rows came from."""
    reader = as_lazy(reader)
    boundaries = cut([Column(reader)])
    slices = [reader.slice(start, stop) for start, stop in pairwise(boundaries)]
    context = TaskContext.here()
    lineage = Lineage(reader.names, reader.names if len(reader.shape) == 2 else None, schema, origin)
    numbers = list(schema.features.numbers or ()) if schema.features else None  # hashed rows have no other names
    empty = np.empty((0,) * len(reader.shape), reader.dtype)
    array = da.blockwise(
        _read_slice,
        "ij"[: len(reader.shape)],
        *(one_per_chunk([Box((one, context)) for one in slices], "slices"), "i"),
        *(one_per_chunk([ColumnMark(lineage.source_names or numbers)], "columns"), "c"),
        new_axes=dict(zip("j", reader.shape[1:], strict=False)),
        adjust_chunks={"i": tuple(np.diff(boundaries).tolist())},
        concatenate=False,
        meta=as_sparse(empty) if reader.sparse else empty,
        token="read",
    )
    return named(array, lineage, reader)


def _read_slice(boxed: np.ndarray, mark: object) -> Block:
    reader, context = boxed[0].value
    return context.run(reader.read, 0, reader.shape[0]).astype(reader.dtype, copy=False)


def marked(array: da.Array, mark: ColumnMark) -> da.Array:
    """Return the same matrix with a mark in its graph, where `source_names` finds it."""
    marks = one_per_chunk([mark], "columns")
    return da.blockwise(_unmarked, "ij", array, "ij", marks, "c", meta=array._meta, token="named", **AS_THEY_ARE)


def _unmarked(chunk: Block, mark: object) -> Block:
    return chunk
