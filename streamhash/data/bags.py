"""Bags of instances, as users hold them."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from streamhash.arrays.bags import BagReader, bags_from_list, checked_offsets
from streamhash.arrays.blocks import ArrayLike, BagBlock, Matrix
from streamhash.arrays.inputs import DaskReader, as_matrix, lineage_of
from streamhash.arrays.readers import Reader
from streamhash.schema import NO_COLUMNS, NO_ORIGIN, Field, Origin, Schema
from streamhash.tables.examples import Examples, features_in


class Bags:
    """Bags of instances, held as one array. Bag i is `instances[offsets[i]:offsets[i + 1]]`.

    An integer index gives a bag's instances in memory. A slice, a list of indices or a mask gives `Bags`.

    Parameters
    ----------
    instances : array of shape (n_instances, n_features)
        Any array that streamhash takes, on disk or not.
    offsets : array of shape (n_bags + 1,)
        Where each bag starts, and then where the last one stops. They are held in memory.

    Examples
    --------
    >>> import numpy as np
    >>> import streamhash as sh
    >>> bags = sh.Bags(np.arange(10).reshape(5, 2), [0, 2, 5])
    >>> bags
    <Bags: 2 bags of 5 instances with 2 features>
    >>> bags[0].tolist()
    [[0, 1], [2, 3]]
    """

    __module__ = "streamhash"

    _origin = NO_ORIGIN  # of all bags of a `Dataset`

    def __init__(self, instances: ArrayLike, offsets: ArrayLike) -> None:
        self.instances = instances
        self._reader = as_matrix(instances, "instances").with_sizes()
        self.offsets = checked_offsets(offsets, self._reader.shape[0])

    def __getstate__(self) -> dict[str, Any]:
        return {"instances": self.instances, "offsets": self.offsets, "names": self._reader.names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Bags.__init__(self, state["instances"], state["offsets"])
        self._reader.names = state["names"]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"<Bags: {len(self)} bags of {self.offsets[-1]} instances with {self._reader.shape[1]} features>"

    def __iter__(self) -> Iterator[Matrix]:
        return (self[bag] for bag in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Integral):
            bag = range(len(self))[int(index)]
            return self._reader.read(*self.offsets[bag : bag + 2].tolist())
        is_range = isinstance(index, slice) and index.step in (None, 1)
        some = self._consecutive(range(len(self))[index]) if is_range else self._picked(np.arange(len(self))[index])
        some._reader.names = self._reader.names
        return some

    def _consecutive(self, bags: range) -> "Bags":
        """Lazy instances stay lazy."""
        from streamhash.runtime.lazy import to_dask  # dask.array is slow to import

        offsets = self.offsets[bags.start : bags.start + len(bags) + 1]
        reader, start, stop = self._reader, int(offsets[0]), int(offsets[-1])
        if isinstance(reader, DaskReader):
            return Bags(reader.array[start:stop], offsets - start)
        return Bags(to_dask(reader.slice(start, stop)) if reader.lazy else reader.read(start, stop), offsets - start)

    def _picked(self, bags: np.ndarray) -> "Bags":
        """The instances come into memory."""
        if self._reader.in_memory or not len(bags):
            block = BagBlock(self._reader.read(0, self._reader.shape[0] if len(bags) else 0), self.offsets)[bags]
        else:
            block = bags_from_list(self[bag] for bag in bags).read(0, len(bags))
        return Bags(block.instances, block.offsets)


def holds_bags(value: object) -> bool:
    """Say whether a value is bags rather than single rows."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return len(value) > 0 and np.ndim(value[0]) == 2
    return isinstance(value, Bags | BagReader) or (isinstance(value, np.ndarray) and value.ndim == 3)


def as_bag_reader(bags: ArrayLike, wanted: list[str] | None = None) -> Reader:
    """Return a reader of `Bags` or of a list of 2-D arrays. If the columns have names, it gives those `wanted`."""
    if isinstance(bags, Reader):
        return bags
    if isinstance(bags, Bags):
        return BagReader(as_matrix(bags._reader, "instances", wanted), bags.offsets)
    if not isinstance(bags, list | tuple) and not holds_bags(bags):
        raise TypeError(f"bags must be Bags or a list of 2-D arrays, not {type(bags).__name__}.")
    return bags_from_list(bags, wanted)


def schema_of_instances(bags: ArrayLike) -> Schema:
    """Return what the lazy instances of `Bags` know of their columns. Other bags know nothing."""
    return lineage_of(bags.instances).schema if isinstance(bags, Bags) else NO_COLUMNS


def from_bags(bags: ArrayLike) -> Examples:
    """Take bags as a user passes them. Those of a `Dataset` bring their schema and their origin along."""
    reader, carried = as_bag_reader(bags), schema_of_instances(bags)
    schema = Schema(features_in(reader, carried), bag=carried.bag or Field())
    return Examples(schema, reader, origin=bags._origin if isinstance(bags, Bags) else NO_ORIGIN)


def to_bags(reader: BagReader, schema: Schema, origin: Origin) -> Bags:
    """Show a reader of bags to the user, with lazy instances."""
    from streamhash.runtime.lazy import to_dask  # dask.array is slow to import

    bags = Bags(to_dask(reader.inner, schema), reader.offsets)
    bags._origin = origin
    return bags
