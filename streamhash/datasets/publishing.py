"""Commit the files that an ingestion has written, beside whatever other runs commit meanwhile."""

import logging
import time
from dataclasses import replace

from streamhash.arrays.treatment import format_features
from streamhash.datasets.ingested import Delivery
from streamhash.datasets.ledger import origins_in
from streamhash.errors import ConflictError
from streamhash.index.schema import ROW_ARRAYS, Weights
from streamhash.storage.files import Files
from streamhash.storage.manifest import Description, Manifest
from streamhash.storage.transaction import Transaction

logger = logging.getLogger(__name__)

_WAIT_AFTER_COMMIT = 20  # in multiples of the time that it took, so commits take a twentieth of a run


class Publisher:
    """The transaction of one ingestion. A commit lists every file, so many small files share one.

    Attributes
    ----------
    manifest
        The newest commit that the run builds on. It is empty for a store that is new or is being replaced.
    description
        The columns of the data set, once a file has settled them.
    replaces
        Whether there are old rows that the first commit will discard.
    published
        What this run has committed.
    """

    def __init__(self, files: Files, overwrite: bool) -> None:
        self.transaction = Transaction.replacing(files, overwrite=True, for_data=True)
        current = self.transaction.base
        self.manifest, self.replaces = Manifest(), overwrite and current is not None
        if current and not overwrite:
            self.manifest, self.transaction = current, Transaction.updating(files, current)
        self.description: Description | None = self.manifest.model
        self.published: list[Delivery] = []
        self._pending: list[Delivery] = []
        self._next_commit = 0.0

    def add(self, delivery: Delivery) -> None:
        """Put files whose segments have been written into the next commit."""
        self._pending.append(delivery)

    def commit_if_due(self) -> None:
        """Commit, unless the last commit was only just now or the old rows must stay until all new ones are in."""
        if not self.replaces and time.monotonic() >= self._next_commit:
            self.commit()

    def commit(self) -> None:
        """Publish the pending files, apart from those that another run has added meanwhile."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        start = time.monotonic()
        outcome = self.transaction.commit(lambda base: self._with(base, self._not_in(base, pending)))
        self.manifest = outcome.after
        self.published += self._not_in(outcome.before, pending)
        stop = time.monotonic()
        self._next_commit = stop + _WAIT_AFTER_COMMIT * (stop - start)
        logger.info("%s has %d rows at commit %d", self._location, self.manifest.size, self.manifest.number)

    @property
    def _location(self) -> str:
        return self.transaction.files.location

    def _not_in(self, base: Manifest, pending: list[Delivery]) -> list[Delivery]:
        known = {origin.location for origin in origins_in(base.keys)}
        new = []
        for delivery in pending:
            taken = [origin.location in known for origin in delivery.origins]
            if not any(taken):
                new.append(delivery)
            elif not all(taken):
                raise ConflictError(f"Another run added some of these files to {self._location}. Run again.")
        return new

    def _with(self, base: Manifest, deliveries: list[Delivery]) -> Manifest | None:
        if not deliveries:
            return None
        if base.model and base.model != self.manifest.model and _columns(base.model) != _columns(self.description):
            raise ConflictError(f"Another run gave {self._location} other columns than this one read. Run again.")
        keys, segments = dict(base.keys), list(base.segments)
        for delivery in deliveries:
            keys |= delivery.to_keys()
            segments += delivery.segments
        description = self.description or {}
        needed = [*base.features, *format_features(description)]
        if "weight_name" in description:
            needed += ROW_ARRAYS.features(Weights.kind)
        return replace(
            base,
            model=self.description,
            segments=tuple(segments),
            keys=keys,
            changes=base.changes + 1,
            features=tuple(dict.fromkeys(needed)),
        )


def _columns(description: Description | None) -> list[object]:
    return [
        (description or {}).get(key) for key in ("outline", "feature_names", "label_names", "treatment", "weight_name")
    ]
