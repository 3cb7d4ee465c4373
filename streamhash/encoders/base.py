"""The encoder: what an estimator learns, and how it is stored with its kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import numpy as np

from streamhash.arrays.blocks import Arrays, Block
from streamhash.errors import StoreError

# JSON that says how to rebuild an encoder from its arrays: its "kind", and whatever else that kind needs.
Spec = dict[str, Any]

# The class of each kind. Its module is imported only when a store names it, so that a model starts quickly.
_KINDS = {
    "linear": "streamhash.encoders.linear:LinearHash",
    "factored": "streamhash.encoders.linear:FactoredHash",
    "kernel": "streamhash.encoders.linear:KernelHash",
    "wta": "streamhash.encoders.wta:WTAHash",
    "medoids": "streamhash.encoders.mimlh.stages:Stages",
    "neural": "streamhash.encoders.neural:NeuralHash",
    "neural_bags": "streamhash.encoders.neural:NeuralBagHash",
}


class Encoded:
    """A block of codes, with the encoder's own prediction for each row if it makes one, and perhaps their margins."""

    def __init__(self, codes: np.ndarray, prediction: np.ndarray | None, margins: np.ndarray | None = None) -> None:
        self.codes, self.prediction, self.margins, self.shape = codes, prediction, margins, codes.shape

    def __getitem__(self, rows: slice) -> "Encoded":
        others = (None if one is None else one[rows] for one in (self.prediction, self.margins))
        return Encoded(self.codes[rows], *others)

    @staticmethod
    def stacked(blocks: Sequence["Encoded"]) -> "Encoded":
        columns: Any = zip(*((block.prediction, block.margins) for block in blocks), strict=True)
        others = (None if column[0] is None else np.concatenate(column) for column in columns)
        return Encoded(np.concatenate([block.codes for block in blocks]), *others)


class Encoder:
    """A learned function of rows. It gives codes, a prediction of its own, or both.

    A subclass names its `kind`, defines `arrays` and `rebuild`, and has a line in the table of kinds.
    """

    kind: ClassVar[str]

    def __reduce__(self) -> tuple[Any, ...]:
        """An encoder travels to a task as it is stored, without the layouts that it has worked out since."""
        return rebuild_encoder, (self.spec(), self.arrays())

    def encode(self, block: Block) -> np.ndarray:
        """Return the codes of a block of rows, as uint64. This may raise `BadRow`."""
        raise NotImplementedError

    def predict(self, block: Block) -> np.ndarray | None:
        """Return a score for each row and label, or None if only the stored rows make predictions."""
        return None

    def encode_and_predict(self, block: Block) -> tuple[np.ndarray, np.ndarray | None]:
        """Return both at once. An encoder whose codes follow from its predictions does that with less work."""
        return self.encode(block), self.predict(block)

    def weigh(self, rows: Mapping[str, Block]) -> np.ndarray:
        """Return how much some rows count, from their "labels" and any "weights" and "totals"."""
        return rows.get("weights", np.ones(rows["labels"].shape[0]))

    def to_store(self, rows: Mapping[str, Block]) -> dict[str, Block]:
        """Return what an index keeps of some rows: their codes in the place of their "features", and the rest."""
        return {"codes": self.encode(rows["features"])} | {name: rows[name] for name in rows if name != "features"}

    @property
    def row_bytes(self) -> int:
        """The memory that those take for each row, beyond the row and temporaries of a fixed size."""
        return 0

    def arrays(self) -> Arrays:
        """Return all that has been learned."""
        raise NotImplementedError

    def spec(self) -> Spec:
        """Return the JSON that is stored with the arrays. An encoder that is made of others includes their specs."""
        return {"kind": self.kind}

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        """Make the encoder again from what was stored."""
        raise NotImplementedError


@dataclass(frozen=True)
class Learned:
    """What a fit has learned."""

    encoder: Encoder
    chosen: dict[str, Any]  # the JSON of the settings that it chose from the data
    history: list[list[float]] = field(default_factory=list)  # for a network, pairs of an epoch and the held-out loss
    # The arrays of some held-out rows, for a head that is chosen once the rows are indexed.
    sample: Arrays = field(default_factory=dict)


def rebuild_encoder(spec: Spec, arrays: Arrays) -> Encoder:
    """Make a stored encoder again. A store names kinds, and never code, so any other name is refused."""
    if spec["kind"] not in _KINDS:
        raise StoreError(f"This streamhash has no encoder of the kind {spec['kind']!r}. Upgrade it.")
    return resolve_name(_KINDS[spec["kind"]]).rebuild(spec, arrays)
