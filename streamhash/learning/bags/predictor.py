"""What a fit on bags has learned: networks for the instances, networks for whole bags, and how their scores mix."""

from typing import Any, Self

import numpy as np

from streamhash.arrays.bags import BagBlock
from streamhash.arrays.offsets import pack
from streamhash.arrays.types import Arrays, Matrix
from streamhash.learning.bags.instances import InstanceInputs, PoolingNetwork
from streamhash.learning.bags.mixing import mixed
from streamhash.learning.bags.summaries import Summaries
from streamhash.learning.network.ensemble import Ensemble
from streamhash.learning.network.inputs import Inputs, Prepared
from streamhash.learning.network.network import Scorer
from streamhash.learning.network.predictor import Predictor

_INSTANCES = "instances_"  # starts the names of the arrays of the instances' networks


class BagPredictor(Predictor):
    """Predicts the labels of bags. Its `ensemble` is that of whole bags, and its `inputs` those of single instances."""

    def __init__(self, summaries: Summaries, of_bags: Ensemble, of_instances: Ensemble, factors: np.ndarray) -> None:
        super().__init__(summaries.instances.of_rows, of_bags)
        self._summaries, self._of_instances, self.factors = summaries, of_instances, factors
        self._baseline = of_bags.loss.scores_of(of_bags.mean_labels)

    def batches(self, block: BagBlock, n_rows: int) -> list[slice]:
        return pack(np.diff(block.offsets).tolist(), n_rows) if block.shape[0] else [slice(0)]

    def content(self, block: BagBlock) -> Prepared:
        return self._summaries.prepare(block)

    def predict(self, block: BagBlock) -> tuple[np.ndarray, Prepared]:
        bags = self._summaries.instances.prepare(block)
        rows = self._summaries.of(bags)
        return self.mix(self._of_instances.predict(bags), self.ensemble.predict(rows)), rows

    def mix(self, of_instances: np.ndarray, of_bags: np.ndarray) -> np.ndarray:
        """Return the probabilities that follow from those of the two kinds of network."""
        return mixed(
            self.ensemble.loss.scores_of(np.stack([of_instances, of_bags], axis=2)), self._baseline, self.factors
        )

    def instance_scores(self, instances: Matrix) -> np.ndarray:
        """Return each instance's scores, as a mean over the networks."""
        rows, networks = self.inputs.prepare(instances), self._of_instances.networks
        scores = np.zeros((rows.size, len(self._baseline)))
        for network in networks:
            Scorer(network).add_to(scores, rows)
        return scores / len(networks)

    def arrays(self) -> Arrays:
        own = {"summary_centres": self._summaries.centres, "summary_factors": self._summaries.factors}
        of_instances = {_INSTANCES + name: array for name, array in self._of_instances.arrays().items()}
        return super().arrays() | own | of_instances | {"mix_factors": self.factors}

    def spec(self) -> dict[str, Any]:
        return super().spec() | {"instances": self._of_instances.spec()}

    @classmethod
    def rebuild(cls, spec: dict[str, Any], arrays: Arrays) -> Self:
        summaries = Summaries(
            InstanceInputs(Inputs.rebuild(arrays)), arrays["summary_centres"], arrays["summary_factors"]
        )
        own = {name.removeprefix(_INSTANCES): array for name, array in arrays.items() if name.startswith(_INSTANCES)}
        of_instances = Ensemble.rebuild(spec["instances"], own, PoolingNetwork)
        return cls(summaries, Ensemble.rebuild(spec, arrays), of_instances, arrays["mix_factors"])
