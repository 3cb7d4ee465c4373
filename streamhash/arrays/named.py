"""A Dask array that keeps the names of its columns.

Importing `dask.array` takes a while, so other modules recognise these arrays by their `lineage`.
"""

from collections.abc import Callable
from typing import Any, cast

import dask.array as da
import numpy as np

from streamhash.arrays.names import Lineage
from streamhash.arrays.readers import Reader

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge")

# After these methods, each row and each column is still where it was.
_KEEP_PLACES = (
    *("persist", "rechunk", "astype", "copy", "optimize", "clip", "round", "__neg__", "__abs__"),
    *(f"__{name}__" for name in _ARITHMETIC + _COMPARISONS),
    *(f"__r{name}__" for name in _ARITHMETIC),
)


class NamedArray(da.Array):
    """What `read` and lazy queries return. It is a Dask array in every way.

    Attributes
    ----------
    lineage
        The names of the columns, and where they came from.
    """

    __slots__ = ()
    lineage = Lineage()
    _direct: tuple[str, Reader] | None = None

    @property
    def direct_reader(self) -> Reader | None:
        """The reader behind this very array, which a pass can use with no graph, until the array is assigned to."""
        if self._direct is not None and self._direct[0] == self.name:
            return self._direct[1]
        return None

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if result is self:
            return self
        rows, *columns = index if isinstance(index, tuple) and index else (index,)
        names = self.lineage.names if result.ndim == self.ndim else None
        if names and self.ndim == 2 and columns:
            names = _selected(names, rows, columns)
        return named(result, Lineage(names, self.lineage.source_names, sliced=True))

    def map_blocks(self, *args: Any, **options: Any) -> Any:
        """As for any Dask array. The function may move columns, so the result has no names of its own."""
        return named(super().map_blocks(*args, **options), Lineage(None, self.lineage.source_names))

    def __array_ufunc__(self, numpy_ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        result = super().__array_ufunc__(numpy_ufunc, method, *inputs, **options)
        elementwise = method == "__call__" and numpy_ufunc.signature is None and "out" not in options
        return self._passed_on(result, inputs) if elementwise else result

    def _passed_on(self, result: Any, operands: tuple[Any, ...]) -> Any:
        """Give the lineage to a result of the same columns, unless another operand names them differently."""
        if result is self or not isinstance(result, da.Array) or result.shape[1:] != self.shape[1:]:
            return result
        others = [operand.lineage.names for operand in operands if isinstance(operand, NamedArray)]
        agreed = all(names in (None, self.lineage.names) for names in others)
        return named(result, self.lineage if agreed else self.lineage._replace(names=None))

    def __dask_postpersist__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        rebuild, args = super().__dask_postpersist__()
        return _rebuild_persisted, (rebuild, args, self.lineage)

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, args, *state = cast(tuple[Any, ...], super().__reduce__())
        if state:  # Dask's array of expressions pickles as any object does, with its class and attributes
            return rebuild, args, *state
        return _rebuild_pickled, (rebuild, args, self.lineage, self.direct_reader)


def _keeping_places(name: str) -> Callable[..., Any]:
    inherited = getattr(da.Array, name)

    def method(self: NamedArray, *args: Any, **options: Any) -> Any:
        return self._passed_on(inherited(self, *args, **options), args)

    method.__name__, method.__doc__ = name, inherited.__doc__
    return method


for _name in _KEEP_PLACES:
    if hasattr(da.Array, _name):  # Dask's two array classes differ
        setattr(NamedArray, _name, _keeping_places(_name))


def named(array: da.Array, lineage: Lineage, reader: Reader | None = None) -> NamedArray:
    """Turn a Dask array that has just been made into a `NamedArray`, whichever array class Dask is set to use."""
    array.__class__ = NamedArray
    result = cast(NamedArray, array)
    result.lineage = lineage
    result._direct = None if reader is None else (array.name, reader)
    return result


def _selected(names: list[str], rows: Any, columns: list[Any]) -> list[str] | None:
    """Return the names that `array[rows, *columns]` keeps, or None if that cannot be told."""
    if rows is None or len(columns) > 1 or isinstance(columns[0], da.Array):
        return None
    picked = np.array(names, object)[columns[0]]
    return picked.tolist() if np.ndim(picked) == 1 else None


def _rebuild_persisted(
    graph: Any, rebuild: Callable[..., da.Array], args: tuple[Any, ...], lineage: Lineage, **options: Any
) -> NamedArray:
    return named(rebuild(graph, *args, **options), lineage)


def _rebuild_pickled(
    rebuild: Callable[..., da.Array], args: tuple[Any, ...], lineage: Lineage, reader: Reader | None
) -> NamedArray:
    return named(rebuild(*args), lineage, reader)
