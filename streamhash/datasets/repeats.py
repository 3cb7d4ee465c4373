"""A spot check for rows that come in a second time under another file name. Its cost is bounded."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from streamhash.storage.manifest import Segment

PROBED_IDS = 100  # from the top of each new file
_PROBED_ROWS = 2_000_000  # the newest of those stored


def probed_segments(segments: Sequence[Segment]) -> Iterator[Segment]:
    rows = 0
    for segment in reversed(segments):
        if rows < _PROBED_ROWS:
            yield segment
        rows += segment.size


def warn_of_repeat(repeated: Any, store: str, advice: str) -> None:
    warnings.warn(
        f"Some new rows have ids that {store} already had, such as {repeated!r}. It now holds both rows. {advice}",
        stacklevel=4,
    )
