"""Fitted networks that predict together, calibrated to be as sure as their held-out rows bear out."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.blocks import Arrays, Block, as_dense
from streamhash.kernels.jit import frozen
from streamhash.kernels.layers import affine, multiply, to_panels
from streamhash.kernels.scaling import weigh_entries
from streamhash.learning.network.inputs import Inputs, Prepared
from streamhash.learning.network.layers import COUNT_DIVERGENCE, Loss, Network, Shape, loss_named
from streamhash.runtime.budget import batches

SHRINKAGES = (1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1)  # never 0, so that no label is ever ruled out
_SHARPNESSES = (0.4, 0.6, 0.8, 1.0, 1.2, 1.45, 1.75, 2.1, 2.6, 3.2)  # where labels have vectors
_CANDIDATES = 20  # of each held-out row, on which the odds of labels with vectors are fitted
_VECTOR_ARRAYS = ("label_vectors", "label_biases", "slot_rarities")


class ScoreCalibration(NamedTuple):
    """How scores become predictions."""

    # The factor on the scores' differences from those of the mean labels: one over the temperature.
    sharpness: float = 1.0
    shrinkage: float = SHRINKAGES[0]  # the share of the mean labels in the prediction

    def predictor(self, loss: Loss, mean_labels: np.ndarray, n_networks: int = 1) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function from the summed scores of some networks to predictions."""
        factor = self.sharpness / n_networks
        offsets, least = (1 - self.sharpness) * loss.scores_of(mean_labels), self.shrinkage * mean_labels
        return lambda scores: affine(loss.predict(affine(scores, factor, offsets)), 1 - self.shrinkage, least)


def fit_odds(scores: np.ndarray, are_true: np.ndarray, weights: np.ndarray | float = 1.0) -> list[float]:
    """Return the slope and the intercept of a logistic regression. A slope below 1 would inflate unlikely labels."""
    from scipy.optimize import minimize

    def loss(odds: np.ndarray) -> float:
        logits = odds[0] * scores + odds[1]
        cost = (weights * (np.logaddexp(0, logits) - are_true * logits)).sum()
        return float(cost + np.square(odds - [1, 0]).sum() / 8)

    return minimize(loss, [1.0, 0.0], bounds=[(1, 6), (-10, 10)]).x.round(3).tolist()


class Ensemble:
    """Networks of one shape that predict together."""

    def __init__(
        self, networks: Sequence[Network], loss: Loss, calibration: ScoreCalibration, mean_labels: np.ndarray
    ) -> None:
        self.networks, self.loss, self.calibration, self.mean_labels = networks, loss, calibration, mean_labels
        self._predictor = calibration.predictor(loss, mean_labels, len(networks))
        self._mean_roots = np.sqrt(mean_labels)

    def expand(self, predictions: np.ndarray) -> np.ndarray:
        """Return the probability of each label that some predictions stand for, which here they are already."""
        return predictions

    def describe(self, predictions: np.ndarray) -> np.ndarray:
        """Return the float32 numbers by which rows with like predictions lie near each other."""
        return (np.sqrt(predictions) - self._mean_roots).astype(np.float32)

    def predict(self, rows: Prepared) -> np.ndarray:
        scores = np.zeros((rows.size, len(self.mean_labels)))
        for network in self.networks:
            network.add_scores(scores, rows)
        return self._predictor(scores)

    def arrays(self) -> Arrays:
        arrays = {"mean_labels": self.mean_labels}
        for number, network in enumerate(self.networks):
            arrays |= {f"parameters_{number}": network.parameters, f"table_{number}": network.table}
        return arrays

    def spec(self) -> dict[str, Any]:
        """Return the JSON that is stored with the weights."""
        shape = self.networks[0].shape
        sizes = {"n_dense": shape.n_dense, "hidden": list(shape.hidden), "n_further": shape.n_further}
        return {"n_networks": len(self.networks), **sizes, "loss": self.loss.name, **self.calibration._asdict()}

    @staticmethod
    def rebuild(spec: dict[str, Any], arrays: Arrays, network_class: type[Network] = Network) -> "Ensemble":
        """Make an ensemble of either kind again from what was stored."""
        n_outputs = arrays.get("label_vectors", arrays["mean_labels"]).shape[-1]
        shape = Shape(spec["n_dense"], len(arrays["table_0"]), tuple(spec["hidden"]), n_outputs, spec["n_further"])
        numbers = range(spec["n_networks"])
        networks = [network_class(shape, arrays[f"parameters_{one}"], arrays[f"table_{one}"]) for one in numbers]
        calibration = ScoreCalibration(spec["sharpness"], spec["shrinkage"])
        if "label_vectors" in arrays:
            vectors = LabelVectors(*(arrays[name] for name in _VECTOR_ARRAYS))
            return VectorEnsemble(networks[0], vectors, arrays["mean_labels"], calibration, spec["odds"])
        return Ensemble(networks, loss_named(spec["loss"]), calibration, arrays["mean_labels"])


class LabelVectors(NamedTuple):
    """What a network for many labels has besides its layers."""

    # A label's score is its bias plus the product of its vector with the network's output, taken at length 1. The last
    # of them stand for having no label.
    vectors: np.ndarray
    biases: np.ndarray
    rarities: np.ndarray  # How much each slot of the table counts in a row. The last is for columns that have none.

    def weighed(self, rows: Prepared) -> Prepared:
        """Return rows whose sparse entries count by their rarity, and hardly by their size."""
        flattened = frozen(np.copysign(np.sqrt(np.sqrt(np.abs(rows.values))), rows.values))
        return rows._replace(values=frozen(weigh_entries(flattened, rows.slots, rows.starts, frozen(self.rarities))))


def unit_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return rows at length 1, and a column of the lengths that they had."""
    lengths = np.sqrt(np.square(rows).sum(axis=1, keepdims=True)) + np.float32(1e-9)
    return rows / lengths, lengths


class VectorEnsemble(Ensemble):
    """One network whose labels have vectors. Its prediction is a short output, which is expanded only when needed.

    A softmax gives each label's share. For label sets, `odds` has the slope and the intercept by which the logarithm
    of that share becomes the log-odds of the label.
    """

    def __init__(
        self, network: Network, labels: LabelVectors, mean_labels: np.ndarray, calibration: ScoreCalibration, odds: Any
    ) -> None:
        super().__init__([network], COUNT_DIVERGENCE, calibration, mean_labels)
        self.labels, self._odds = labels, odds

    @cached_property
    def _panels(self) -> np.ndarray:
        return to_panels(self.labels.vectors.T)

    def _scores(self, predictions: np.ndarray) -> np.ndarray:
        """Return the float32 score of each label, and then that of having none."""
        outputs = np.ascontiguousarray(predictions, np.float32)
        scores = multiply(outputs, outputs.shape[1], self._panels, len(self.labels.biases))
        scores += self.labels.biases
        return scores

    def expand(self, predictions: np.ndarray) -> np.ndarray:
        logs = _log_shares(self._scores(predictions), self.calibration.sharpness, self._odds is not None)
        if self._odds is None:
            shares = np.exp(logs, out=logs).astype(np.float64)
            return np.divide(shares, shares.sum(axis=1, keepdims=True), out=shares)
        slope, intercept = np.array(self._odds, np.float32)
        return 1 / (1 + np.exp(np.minimum(-slope * logs - intercept, 80)).astype(np.float64))

    def calibrate(self, predictions: np.ndarray, labels: Block, are_sets: bool) -> None:
        """Choose the sharpness under which held-out labels are the likeliest, and for sets the odds of a label."""
        slices, likelihoods = list(batches(len(predictions), labels.shape[1])), np.zeros(len(_SHARPNESSES))
        for batch in slices:
            scores, true = self._scores(predictions[batch]), labels[batch].nonzero()
            likelihoods += [_log_shares(scores, one, are_sets)[true].sum() for one in _SHARPNESSES]
        self.calibration = ScoreCalibration(_SHARPNESSES[likelihoods.argmax()] if labels.nnz else 1.0)
        if are_sets:
            logs, are_true = [], []
            for batch in slices:
                own = _log_shares(self._scores(predictions[batch]), self.calibration.sharpness, True)
                best = np.argpartition(own, -_CANDIDATES, axis=1)[:, -_CANDIDATES:]
                logs.append(np.take_along_axis(own, best, axis=1).ravel())
                are_true.append(np.take_along_axis(as_dense(labels[batch]), best, axis=1).ravel())
            self._odds = fit_odds(np.concatenate(logs, dtype=np.float64), np.concatenate(are_true))

    def describe(self, predictions: np.ndarray) -> np.ndarray:
        return np.array(predictions, np.float32)

    def predict(self, rows: Prepared) -> np.ndarray:
        outputs = np.zeros((rows.size, self.labels.vectors.shape[1]))
        return unit_rows(self.networks[0].add_scores(outputs, self.labels.weighed(rows)))[0].astype(np.float32)

    def arrays(self) -> Arrays:
        return super().arrays() | dict(zip(_VECTOR_ARRAYS, self.labels, strict=True))

    def spec(self) -> dict[str, Any]:
        return super().spec() | {"odds": self._odds}


def _log_shares(scores: np.ndarray, sharpness: float, may_have_none: bool) -> np.ndarray:
    """Return the logarithm of each label's share in a softmax of scores, of which the last is for having no label."""
    logs = np.float32(sharpness) * (scores if may_have_none else scores[:, :-1])
    logs -= logs.max(axis=1, keepdims=True)
    np.maximum(logs, -60, out=logs)  # smaller shares would be denormal numbers, which are very slow
    logs -= np.log(np.exp(logs).sum(axis=1, keepdims=True))
    return logs[:, : scores.shape[1] - 1]


class Predictor:
    """Prepares rows with `inputs`, and predicts with an `ensemble`."""

    def __init__(self, inputs: Inputs, ensemble: Ensemble) -> None:
        self.inputs, self.ensemble = inputs, ensemble

    def batches(self, block: Block, n_rows: int) -> list[slice]:
        """Cut a block into one or more batches that are as much work as this many rows."""
        return [slice(start, start + n_rows) for start in range(0, max(1, block.shape[0]), n_rows)]

    def content(self, block: Block) -> Prepared:
        """Return what rows are compared by. Its first dense columns stand for the numeric ones."""
        return self.inputs.prepare(block)

    def predict(self, block: Block) -> tuple[np.ndarray, Prepared]:
        """Return the rows' predictions, and their content."""
        rows = self.content(block)
        return self.ensemble.predict(rows), rows

    def arrays(self) -> Arrays:
        """Return all that has been learned."""
        return self.inputs.arrays() | self.ensemble.arrays()

    def spec(self) -> dict[str, Any]:
        """Return the JSON that is stored with the arrays."""
        return self.ensemble.spec()

    @classmethod
    def rebuild(cls, spec: dict[str, Any], arrays: Arrays) -> "Predictor":
        return cls(Inputs.rebuild(arrays), Ensemble.rebuild(spec, arrays))
