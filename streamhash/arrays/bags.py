"""Bags of instances, as one array of instances and the offsets at which the bags start."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from streamhash.arrays.blocks import ArrayLike, BadRow, BagBlock, Block, as_features, is_sparse, require_finite, stack
from streamhash.arrays.inputs import as_matrix, has_lineage, is_frame
from streamhash.arrays.offsets import offsets_of, rows_in
from streamhash.arrays.readers import ArrayReader, Concatenation, Reader, View, WithoutRows


def as_instances(block: BagBlock) -> BagBlock:
    """Bring the instances into the form that the kernels take, and check that they are finite."""
    instances = as_features(block.instances)
    try:
        require_finite(instances)
    except BadRow as fault:
        bag = int(np.searchsorted(block.offsets, fault.row, "right")) - 1
        raise BadRow("bag", bag, f"(instance {fault.row - block.offsets[bag]}) {fault.problem}", fault.column) from None
    return BagBlock(instances, block.offsets)


class BagReader(View):
    """A reader whose rows are whole bags. `offsets` count the rows of the inner reader, from 0 to its end."""

    def __init__(self, instances: Reader, offsets: np.ndarray) -> None:
        super().__init__(instances, (len(offsets) - 1, instances.shape[1]))
        self.offsets, self.names, self.chunk_rows = offsets, instances.names, 1

    def __getstate__(self) -> dict[str, Any]:
        """Send the bags' sizes, which mostly take a byte each where offsets take eight."""
        sizes = np.diff(self.offsets)
        return self.__dict__ | {"offsets": sizes.astype(np.min_scalar_type(sizes.max(initial=0)))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, offsets=offsets_of(state["offsets"]))

    def even_boundaries(self, step: int) -> list[int]:
        """Make blocks of about `step` bags, and of fewer where the bags are large."""
        n_bags = self.shape[0]
        loads = self.offsets / max(1, self.offsets[-1]) * n_bags + np.arange(n_bags + 1)  # an average bag counts 2
        inner = np.unique(np.searchsorted(loads, np.arange(2 * step, loads[-1], 2 * step))).tolist()
        return [0, *(boundary for boundary in inner if boundary < n_bags), n_bags]

    def read(self, start: int, stop: int) -> BagBlock:
        offsets = self.offsets[start : stop + 1]
        return BagBlock(self.inner.read(int(offsets[0]), int(offsets[-1])), offsets - offsets[0])

    def slice(self, start: int, stop: int) -> "BagReader":
        offsets = self.offsets[start : stop + 1]
        return BagReader(self.inner.slice(int(offsets[0]), int(offsets[-1])), offsets - offsets[0])

    def over(self, source: Reader) -> "BagReader":
        return BagReader(self.inner.over(source), self.offsets)


def checked_offsets(offsets: ArrayLike, n_instances: int) -> np.ndarray:
    """Return the offsets as int64, or say why they do not divide the instances into bags."""
    offsets = np.asarray(offsets)
    if offsets.dtype.kind not in "iu" or offsets.ndim != 1 or not len(offsets):
        raise TypeError(f"offsets must be a 1-D array of integers, but is {offsets.shape} of {offsets.dtype}.")
    offsets = offsets.astype(np.int64)
    if (offsets[0], offsets[-1]) != (0, n_instances):
        raise ValueError(
            f"offsets must run from 0 to the {n_instances} instances, but run from {offsets[0]} to {offsets[-1]}."
        )
    empty = np.flatnonzero(np.diff(offsets) <= 0)
    if len(empty):
        start, stop = offsets[empty[0] : empty[0] + 2]
        raise ValueError(f"bag {empty[0]} is empty: its offsets are {start} and {stop}. Every bag needs an instance.")
    return offsets


def bags_from_list(bags: Iterable[ArrayLike], wanted: list[str] | None = None) -> BagReader:
    """Join 2-D arrays. Those with column names are matched by name: to `wanted`, or else to the first of them."""
    blocks: list[Block] = []
    names = None
    for number, bag in enumerate(bags):
        if is_frame(bag) or has_lineage(bag):
            reader = as_matrix(bag, f"instances of bag {number}", wanted or names).with_sizes()
            bag, names = reader.read(0, reader.shape[0]), names or reader.names
        blocks.append(bag if is_sparse(bag) else np.asanyarray(bag))
    if not blocks:
        raise ValueError("The list of bags is empty.")
    for number, bag in enumerate(blocks):
        if not bag.shape or not bag.shape[0]:
            raise ValueError(f"bag {number} is empty. Every bag needs an instance.")
        if bag.ndim != 2:
            raise ValueError(f"bag {number} must be a 2-D array of instances, but has shape {bag.shape}.")
        if bag.shape[1] != blocks[0].shape[1]:
            raise ValueError(f"bag {number} has {bag.shape[1]} features, but bag 0 has {blocks[0].shape[1]}.")
    instances = as_matrix(stack(blocks), "instances")
    joined = ArrayReader(instances.read(0, instances.shape[0]), names)
    return BagReader(joined, offsets_of([bag.shape[0] for bag in blocks]))


def join_readers(readers: Sequence[Reader]) -> Reader:
    """Return the rows, or the bags, of one or more readers, one reader after another."""
    if len(readers) == 1:
        return readers[0]
    bags = [reader for reader in readers if isinstance(reader, BagReader)]
    if not bags:
        return Concatenation(readers)
    sizes = np.concatenate([np.diff(some.offsets) for some in bags])
    return BagReader(Concatenation([some.inner for some in bags]), offsets_of(sizes))


def without_rows(reader: Reader, gone: np.ndarray) -> Reader:
    """Return all rows, or all bags, but those at some rising positions."""
    if not len(gone):
        return reader
    if not isinstance(reader, BagReader):
        return WithoutRows(reader, gone)
    sizes = np.diff(reader.offsets)
    instances = WithoutRows(reader.inner, rows_in(reader.offsets[gone], sizes[gone]))
    return BagReader(instances, offsets_of(np.delete(sizes, gone)))
