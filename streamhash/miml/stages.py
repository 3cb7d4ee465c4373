"""A fitted MIML model: one stage that scores bags, or with label embedding a second that sees its answers."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.arrays.types import Arrays
from streamhash.hashing.encoder import ENCODERS, Encoder, Spec
from streamhash.miml.distances import BagDistances, distances_from_arrays, hash_from_arrays
from streamhash.miml.learners import Scorer, decide


class Describer(NamedTuple):
    """A bag's distances to the medoids or, with bag-level hashing, the bits of their code."""

    distances: BagDistances
    hasher: Encoder | None = None

    def __call__(self, bags: BagBlock) -> np.ndarray:
        return self.of_distances(self.distances(bags))

    def of_distances(self, distances: np.ndarray) -> np.ndarray:
        if self.hasher is None:
            return distances
        # Bags are often equally far from two medoids. Rounding must not decide which of them wins.
        codes = self.hasher.encode(distances.astype(np.float32))
        return np.unpackbits(codes.view(np.uint8), axis=1, bitorder="little").astype(np.float64)


class Stage(NamedTuple):
    describer: Describer
    scorer: Scorer


class Stages(Encoder):
    kind = "medoids"

    def __init__(self, stages: Iterable[Stage], hausdorff: bool) -> None:
        self._stages, self._hausdorff = list(stages), hausdorff

    def spec(self) -> Spec:
        return {"kind": self.kind, "hausdorff": self._hausdorff}

    def predict(self, bags: BagBlock) -> np.ndarray:
        scores = self._stages[0].scorer(self._stages[0].describer(bags))
        for describer, scorer in self._stages[1:]:
            scores = scorer(describer(bags.with_columns(decide(scores))))
        return scores

    def labels(self, bags: BagBlock) -> np.ndarray:
        return decide(self.predict(bags))

    @property
    def row_bytes(self) -> int:
        """The working memory that one bag takes."""
        return 16 * max(len(stage.describer.distances.offsets) + len(stage.scorer.weights) for stage in self._stages)

    def arrays(self) -> Arrays:
        return {
            f"stage{number}_{role}_{name}": array
            for number, (describer, scorer) in enumerate(self._stages)
            for role, part in {"medoids": describer.distances, "hash": describer.hasher, "scorer": scorer}.items()
            if part is not None
            for name, array in part.arrays().items()
        }

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        hausdorff = spec["hausdorff"]
        nested: dict[str, dict[str, Arrays]] = {}
        for key, array in sorted(arrays.items()):
            stage, role, name = key.split("_", 2)
            nested.setdefault(stage, {}).setdefault(role, {})[name] = array
        stages = (
            Stage(
                Describer(
                    distances_from_arrays(parts["medoids"], hausdorff),
                    hash_from_arrays(parts["hash"]) if "hash" in parts else None,
                ),
                Scorer.from_arrays(parts["scorer"]),
            )
            for parts in nested.values()
        )
        return cls(stages, hausdorff)


ENCODERS.register(Stages)
