"""Bags of instances, as one array of instances and the offsets where bags start."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task

from streamhash.arrays.dask_reader import DaskReader
from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.readers import Reader
from streamhash.arrays.runs import offsets_of
from streamhash.arrays.types import is_instance, is_sparse
from streamhash.arrays.values import BadRow, as_features, require_finite, stack
from streamhash.arrays.views import Run, View
from streamhash.runtime.lazy import to_dask


class Bags:
    """Bag i is `instances[offsets[i]:offsets[i + 1]]`.

    `instances` is any array that streamhash takes, on disk or not. The n + 1 `offsets` are held in memory. An
    integer index gives a bag's instances in memory; a slice, a list of indices or a mask gives `Bags`.
    """

    def __init__(self, instances: Any, offsets: Any) -> None:
        self.instances, self.offsets = instances, np.asarray(offsets)
        self._reader = as_matrix(instances, "instances").with_sizes()
        if self.offsets.dtype.kind not in "iu" or self.offsets.ndim != 1 or not len(self.offsets):
            raise TypeError(
                f"offsets must be a 1-D array of integers, but is {self.offsets.shape} of {self.offsets.dtype}."
            )
        self.offsets = self.offsets.astype(np.int64)
        if (self.offsets[0], self.offsets[-1]) != (0, self._reader.shape[0]):
            raise ValueError(
                f"offsets must run from 0 to the {self._reader.shape[0]} instances, but run from "
                f"{self.offsets[0]} to {self.offsets[-1]}."
            )
        if len(bad := np.flatnonzero(np.diff(self.offsets) <= 0)):
            start, stop = self.offsets[bad[0] : bad[0] + 2]
            raise ValueError(f"bag {bad[0]} is empty: its offsets are {start} and {stop}. Every bag needs an instance.")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"<Bags: {len(self)} bags of {self.offsets[-1]} instances with {self._reader.shape[1]} features>"

    def __iter__(self) -> Iterator[Any]:
        return (self[bag] for bag in range(len(self)))

    def _read(self, start: int, stop: int) -> Any:
        reader = self._reader
        return reader.array[start:stop].compute() if isinstance(reader, DaskReader) else reader.read(start, stop)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Integral):
            bag = range(len(self))[int(index)]
            return self._read(*self.offsets[bag : bag + 2].tolist())
        some = self._some(index)
        some._reader.names = self._reader.names
        return some

    def _some(self, index: Any) -> "Bags":
        reader = self._reader
        if isinstance(index, slice) and index.step in (None, 1):
            bags = range(len(self))[index]
            offsets = self.offsets[bags.start : bags.start + len(bags) + 1]
            start, stop = int(offsets[0]), int(offsets[-1])
            if isinstance(reader, DaskReader):
                return Bags(reader.array[start:stop], offsets - start)
            run = to_dask(Run(reader, start, stop - start)) if reader.lazy else reader.read(start, stop)
            return Bags(run, offsets - start)
        bags = np.arange(len(self))[index]
        if reader.in_memory or not len(bags):
            block = BagBlock(self._read(0, reader.shape[0] if len(bags) else 0), self.offsets)[bags]
            return Bags(block.instances, block.offsets)
        return _from_list([self[bag] for bag in bags])


class BagBlock:
    """Some bags in memory. It has as much of an array's interface as blocks of rows need."""

    def __init__(self, instances: Any, offsets: np.ndarray) -> None:
        self.instances = instances
        self.offsets = offsets
        self.shape = (len(offsets) - 1, instances.shape[1])

    def __getitem__(self, bags: Any) -> "BagBlock":
        starts = self.offsets[:-1][bags]
        sizes = self.offsets[1:][bags] - starts
        offsets = offsets_of(sizes)
        return BagBlock(self.instances[np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])], offsets)

    @staticmethod
    def stacked(blocks: list["BagBlock"]) -> "BagBlock":
        sizes = np.concatenate([np.diff(block.offsets) for block in blocks])
        return BagBlock(stack([block.instances for block in blocks]), offsets_of(sizes))

    def with_columns(self, values: np.ndarray) -> "BagBlock":
        """The bags with row i of `values` appended to each instance of bag i."""
        repeated = np.repeat(values, np.diff(self.offsets), axis=0).astype(self.instances.dtype)
        return BagBlock(as_features(stack([self.instances, repeated], axis=1)), self.offsets)


def as_instances(block: BagBlock) -> BagBlock:
    instances = as_features(block.instances)
    try:
        require_finite(instances)
    except BadRow as fault:
        _, row, problem = fault.args
        bag = int(np.searchsorted(block.offsets, row, "right")) - 1
        raise BadRow("bag", bag, f"(instance {row - block.offsets[bag]}) {problem}") from None
    return BagBlock(instances, block.offsets)


class BagReader(View):
    """Its rows are whole bags. `offsets` count the rows of `instances`."""

    def __init__(self, instances: Reader, offsets: np.ndarray) -> None:
        super().__init__(instances, (len(offsets) - 1, instances.shape[1]))
        self.offsets, self.names, self.chunk_rows = offsets, instances.names, 1

    def even_edges(self, step: int) -> list[int]:
        """Blocks of about `step` bags, and of fewer where bags are large."""
        loads = self.offsets / max(1, self.offsets[-1]) * self.shape[0] + np.arange(len(self.offsets))
        inner = np.unique(np.searchsorted(loads, np.arange(2 * step, loads[-1], 2 * step))).tolist()
        return [0, *(edge for edge in inner if edge < self.shape[0]), self.shape[0]]

    def read(self, start: int, stop: int) -> BagBlock:
        offsets = self.offsets[start : stop + 1]
        return BagBlock(self.array.read(int(offsets[0]), int(offsets[-1])), offsets - offsets[0])

    def window(self, start: int, stop: int, graph: dict, remote: bool) -> Any:
        offsets = self.offsets[start : stop + 1]
        inner = self.array.window(int(offsets[0]), int(offsets[-1]), graph, remote)
        sizes = np.diff(offsets)
        return Task(None, _reopen, inner, DataNode(None, sizes.astype(np.min_scalar_type(sizes.max(initial=0)))))

    def to_bags(self) -> Bags:
        return Bags(to_dask(self.array), self.offsets)


def _reopen(window: tuple[Reader, int], sizes: np.ndarray) -> tuple[Reader, int]:
    return BagReader(window[0], window[1] + offsets_of(sizes)), 0


def _from_list(bags: Any, wanted: list[str] | None = None) -> Bags:
    """Frames are matched by their columns' names: to those `wanted`, or else to the first frame's."""
    arrays, names = [], None
    for number, bag in enumerate(bags):
        if is_instance(bag, "pandas", "DataFrame"):
            reader = as_matrix(bag, f"instances of bag {number}", wanted or names)
            bag, names = reader.read(0, reader.shape[0]), names or reader.names
        arrays.append(bag if is_sparse(bag) else np.asarray(bag))
    if not arrays:
        raise ValueError("The list of bags is empty.")
    for number, bag in enumerate(arrays):
        if not bag.shape or not bag.shape[0]:
            raise ValueError(f"bag {number} is empty. Every bag needs an instance.")
        if bag.ndim != 2:
            raise ValueError(f"bag {number} must be a 2-D array of instances, but has shape {bag.shape}.")
        if bag.shape[1] != arrays[0].shape[1]:
            raise ValueError(f"bag {number} has {bag.shape[1]} features, but bag 0 has {arrays[0].shape[1]}.")
    joined = Bags(stack(arrays), offsets_of([bag.shape[0] for bag in arrays]))
    joined._reader.names = names
    return joined


def holds_bags(value: Any) -> bool:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return len(value) > 0 and np.ndim(value[0]) == 2
    return isinstance(value, Bags) or (isinstance(value, np.ndarray) and value.ndim == 3)


def as_bag_reader(bags: Any, wanted: list[str] | None = None) -> Reader:
    """From `Bags` or a list of 2-D arrays. If the columns have names, it gives those `wanted`."""
    if isinstance(bags, Reader):
        return bags
    if not isinstance(bags, Bags):
        if not isinstance(bags, list | tuple) and not holds_bags(bags):
            raise TypeError(f"bags must be Bags or a list of 2-D arrays, not {type(bags).__name__}.")
        bags = _from_list(bags, wanted)
    return BagReader(as_matrix(bags._reader, "instances", wanted), bags.offsets)
