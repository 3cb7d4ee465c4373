"""What a fit has learned: some networks, whose mean scores are calibrated into a prediction."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from streamhash.arrays.types import Arrays
from streamhash.learning.network.calibration import Calibration
from streamhash.learning.network.losses import Loss, loss_named
from streamhash.learning.network.network import Network, Shape


class Ensemble:
    """Networks of one shape that predict together."""

    def __init__(
        self, networks: Sequence[Network], loss: Loss, calibration: Calibration, mean_labels: np.ndarray
    ) -> None:
        self.networks, self.loss, self.calibration, self.mean_labels = networks, loss, calibration, mean_labels
        self._scorers = [network.scorer() for network in networks]
        self._predictor = calibration.predictor(loss, mean_labels, len(networks))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Ensemble, (self.networks, self.loss, self.calibration, self.mean_labels)

    def predict(self, rows: Any) -> np.ndarray:
        """Return the prediction for each prepared row."""
        scores = np.zeros((rows.size, len(self.mean_labels)))
        for scorer in self._scorers:
            scorer.add_to(scores, rows)
        return self._predictor(scores)

    def arrays(self) -> Arrays:
        """Return the weights."""
        arrays = {"mean_labels": self.mean_labels}
        for number, network in enumerate(self.networks):
            arrays |= {f"parameters_{number}": network.parameters, f"table_{number}": network.table}
        return arrays

    def spec(self) -> dict[str, Any]:
        """Return the JSON that is stored with the weights."""
        shape = self.networks[0].shape
        return {
            "n_networks": len(self.networks),
            "n_dense": shape.n_dense,
            "hidden": list(shape.hidden),
            "n_further": shape.n_further,
            "loss": self.loss.name,
            "sharpness": self.calibration.sharpness,
            "shrinkage": self.calibration.shrinkage,
        }

    @classmethod
    def rebuild(cls, spec: dict[str, Any], arrays: Arrays, network_class: type[Network] = Network) -> Self:
        """Make the ensemble again from what was stored."""
        shape = Shape(
            spec["n_dense"],
            len(arrays["table_0"]),
            tuple(spec["hidden"]),
            len(arrays["mean_labels"]),
            spec["n_further"],
        )
        networks = [
            network_class(shape, arrays[f"parameters_{number}"], arrays[f"table_{number}"])
            for number in range(spec["n_networks"])
        ]
        calibration = Calibration(spec["sharpness"], spec["shrinkage"])
        return cls(networks, loss_named(spec["loss"]), calibration, arrays["mean_labels"])
