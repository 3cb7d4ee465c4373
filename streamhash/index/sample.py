"""A bounded sample of a store's rows, on which a model makes its choices again as rows are added.

It is one group of arrays, each with an entry for every row of the sample. One of them has their serial numbers, and
the others are the model's business. A row leaves the sample in the commit that deletes it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamhash.arrays.types import Arrays
from streamhash.index.removal import find_serials
from streamhash.index.segments import read_live
from streamhash.storage.files import Files
from streamhash.storage.groups import GroupWriter, read_array, read_group
from streamhash.storage.manifest import Manifest, Segment

SERIALS = "serials"


def with_sample(manifest: Manifest, writer: GroupWriter, sample: Arrays) -> Manifest:
    """Write a sample, and return the manifest that has it."""
    return replace(manifest, sample=writer.write("weights", sample))


def without_deleted(before: Manifest, after: Manifest, writer: GroupWriter) -> Manifest:
    """Return the later manifest, with a sample that lacks the rows that have been deleted since the earlier one."""
    if after.sample is None:
        return after
    serials = read_array(writer.files, after.sample, SERIALS)
    unchanged = {(segment.group.path, segment.live) for segment in after.segments}
    is_changed = np.array([(segment.group.path, segment.live) not in unchanged for segment in before.segments], bool)
    in_doubt = is_changed[_segment_numbers(before.segments, serials)]
    live = np.ones(len(serials), bool)
    live[in_doubt] = are_live(writer.files, after.segments, serials[in_doubt])
    if live.all():
        return after
    sample = read_group(writer.files, after.sample)
    return with_sample(after, writer, {name: array[live] for name, array in sample.items()})


def are_live(files: Files, segments: Sequence[Segment], serials: np.ndarray) -> np.ndarray:
    """Say for each serial number whether the segments hold that row, and it has not been deleted."""
    live, numbers = np.zeros(len(serials), bool), _segment_numbers(segments, serials)
    for number in np.unique(numbers[numbers >= 0]):
        segment, own = segments[number], numbers == number
        positions = find_serials(files, segment, serials[own] - segment.first)
        live[own] = (positions >= 0) & read_live(files, segment)[positions]
    return live


def _segment_numbers(segments: Sequence[Segment], serials: np.ndarray) -> np.ndarray:
    """Return the number of the only segment that can hold each row, or −1."""
    return np.searchsorted([segment.first for segment in segments], serials, "right") - 1
