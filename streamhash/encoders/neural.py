"""Codes that hold both what a network predicts for a row and the row's content.

Neighbours by prediction alone have the same labels but not the same subject, and so explain nothing and correct
nothing. A quarter of the bits cut the square roots of the prediction, and the others cut the features. Where labels
have vectors, the network's output says more of a row's subject than its features do, and gets three quarters.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Self

import numpy as np

from streamhash.arrays.blocks import Arrays, Block, stack
from streamhash.arrays.labels import trust_in
from streamhash.arrays.readers import Ones
from streamhash.encoders.base import Encoded, Encoder, Learned, Spec
from streamhash.encoders.diagnostics import nothing_learned
from streamhash.encoders.linear import cut_between, orthogonal_directions, spread_quantiles
from streamhash.errors import warn
from streamhash.kernels.chance import add_random_projections
from streamhash.kernels.jit import frozen
from streamhash.kernels.layers import multiply, pack_above, to_panels
from streamhash.kernels.scaling import weigh_entries
from streamhash.learning.network.bags import BagPredictor, fit_bags
from streamhash.learning.network.ensemble import Predictor, VectorEnsemble
from streamhash.learning.network.inputs import Prepared
from streamhash.learning.network.layers import KL_DIVERGENCE
from streamhash.learning.network.select import fit_network
from streamhash.learning.network.shuffle import shuffle
from streamhash.learning.network.train import Fit, Wishes
from streamhash.runtime.blocks import Column
from streamhash.runtime.budget import release_freed_memory
from streamhash.runtime.executors import Executor
from streamhash.runtime.passes import Rows
from streamhash.runtime.threads import single_blas
from streamhash.schema import DISTRIBUTIONS, FEW_LABELS, Schema

_WINDOWS = 4096  # on the pool. A column has two, so few columns share both, and the pool fits the first cache.
_POWER_ROUNDS, _ROTATION_ROUNDS = 3, 10
_MAX_ROTATED_BITS = 512  # a rotation takes the cube of its bits, and gains little with more
_COLUMNS_LIKE_TEXT = 64  # this many numeric columns say as much of a row as all of its sparse ones

_CUT_VALUES = 1 << 20  # the projections that the cuts are placed on
_LABEL_SHARE, _OUTPUT_SHARE = 0.25, 0.75  # of the bits
_BATCH_VALUES, _MIN_BATCH_ROWS = 1 << 18, 16  # in each temporary array, so that a batch stays in the processor's cache

MARGIN_DIGITS, MEAN_MARGIN = 4, 4  # a margin is a whole number from 1 to 15, in quarters of its row's mean

_MAX_HELD_OUT, _MIN_HELD_OUT = 4000, 200  # rows. The most pins a blend down, and the least serves many labels.
_MAX_HELD_OUT_VALUES = 1 << 17  # rows × labels

_THRESHOLDS, _F1_TOLERANCE = np.arange(50, 1, -2) / 100, 0.003  # of those within that of the best, the highest is taken
_MIN_STANDARD_ERRORS = 2  # by which the held-out loss must be below that of the mean labels


def learn_network(rows: Rows, schema: Schema, n_bits: int, size: int, wishes: Wishes) -> Learned:
    """Learn from `size` rows or bags, with the columns "features", "labels", and any "weights" and "totals".

    The progress bar moves by two steps for rows, and by three for bags.
    """
    columns = {name: rows.columns[name] for name in ("features", "labels")}
    columns["weights"] = rows.columns.get("weights") or Column(Ones(columns["labels"].reader), np.asarray)
    columns["totals"] = rows.columns.get("totals") or Column(Ones(columns["labels"].reader), np.zeros_like)
    learned, warning = rows.executor.lead(partial(_learn, columns, schema, n_bits, size, wishes))
    release_freed_memory()
    if warning:
        warn(warning)
    return learned


def _learn(
    columns: dict[str, Column], schema: Schema, n_bits: int, size: int, wishes: Wishes, executor: Executor
) -> tuple[Learned, str | None]:
    """Do the part of a fit that takes in rows. On a cluster it runs on one worker, so it hands back any warning."""
    features, labels, of_bags = schema.features, schema.labels, bool(schema.bag)
    assert features and labels  # noqa: PT018
    n_columns = labels.count if labels.kind == DISTRIBUTIONS else min(labels.count, FEW_LABELS)
    with single_blas():
        with Rows(columns, executor=executor) as rows:
            shuffled = shuffle(rows, size, wishes.seed, features.allows_gaps)
        release_freed_memory()
        fit = (fit_bags if of_bags else fit_network)(shuffled, features, wishes, executor)
        encoder = (NeuralBagHash if of_bags else NeuralHash).learn(fit, n_bits)
        chosen = fit.chosen | {"samples": shuffled.pages.n_rows, "always_labelled": shuffled.has_some_label}
        if not shuffled.has_one_label:
            chosen["threshold"] = _threshold(fit, shuffled.has_some_label)
        sample = _sample_of_fit(fit, encoder, rows.n, max_rows(n_columns))
        return Learned(encoder, chosen, fit.history, sample._asdict()), _find_fault(fit)


def _threshold(fit: Fit, always_labelled: bool) -> float:
    """Return the probability from which a label is in a set: by the micro-F1 of the held-out rows."""
    right, predicted, true = np.zeros(len(_THRESHOLDS)), np.zeros(len(_THRESHOLDS)), 1e-9
    for labels, chances, weights in fit.held_out_labels() if fit.problem.folds.holds_out else ():
        is_forced = always_labelled & (chances == chances.max(axis=1, keepdims=True))
        rows, columns = np.nonzero((chances > _THRESHOLDS.min()) | is_forced)
        is_in = (chances[rows, columns] > _THRESHOLDS[:, None]) | is_forced[rows, columns]
        right, predicted = right + is_in @ (weights[rows] * labels[rows, columns]), predicted + is_in @ weights[rows]
        true += weights @ labels.sum(axis=1)
    scores = 2 * right / (predicted + true)
    return float(_THRESHOLDS[np.argmax(scores >= scores.max() - _F1_TOLERANCE)])


def _find_fault(fit: Fit) -> str | None:
    """Compare the held-out rows' losses with those of the mean labels, as a paired test. Returns any warning."""
    problem, gains = fit.problem, [np.empty(0)]
    has_one_answer = problem.shape.n_labels == 1 and problem.loss is KL_DIVERGENCE  # which has its own warning
    if has_one_answer or not problem.folds.holds_out:
        return None
    for labels, predictions, weights in fit.held_out_labels():
        of_mean = problem.loss.per_row(labels, np.broadcast_to(problem.mean_labels, labels.shape))
        gains.append((of_mean - problem.loss.per_row(labels, predictions)) * (weights / problem.mean_weight))
    weighted = np.concatenate(gains)
    if weighted.sum() > _MIN_STANDARD_ERRORS * np.sqrt(np.square(weighted).sum()) + 1e-6 * len(weighted):
        return None
    finding = "its network predicts held-out rows no better than the mean does"
    return nothing_learned(finding, *fit.shuffled.first.readers(), problem.folds.pages.n_rows)


class _Projection(NamedTuple):
    """The float32 arrays that project a row's prediction, its numeric columns and its sparse columns."""

    label_directions: np.ndarray
    content_directions: np.ndarray
    content_pool: np.ndarray  # the Gaussian numbers that sparse columns draw on. It is empty if there are none.
    rarities: np.ndarray  # How much each slot's column counts. The last is for columns that have none.


def _spread_for(n_dimensions: int) -> float:
    """Return the share of the quantiles that cuts should cover. In many dimensions, the median tells the most."""
    return min(0.9, 4 / np.sqrt(max(1, n_dimensions)))


def _learn_content(fit: Fit, n_bits: int, random: np.random.Generator) -> tuple[list[np.ndarray], float]:
    """Return the last three arrays of a `_Projection`, and the share of the quantiles for their cuts to cover."""
    n_columns = len(fit.predictor.inputs.numeric)
    numbers = fit.predictor.content(fit.shuffled.first.features).dense[:, :n_columns]
    directions, spread = np.zeros((n_columns, n_bits)), 0.0
    if n_columns and n_bits:
        if n_bits <= min(*numbers.shape, _MAX_ROTATED_BITS):
            directions = _rotated_components(numbers - numbers.mean(axis=0), n_bits, random)
        else:
            directions, spread = orthogonal_directions(n_columns, n_bits, random), _spread_for(n_columns)
    if not len(fit.predictor.inputs.slot_of):
        return [directions, np.empty(0), np.empty(0)], spread

    # The pool gives the projections of the sparse columns a variance of 1, and those of the others get their share.
    pool = random.standard_normal(_WINDOWS + n_bits, np.float32) / np.float32(np.sqrt(2))
    if directions.size and (deviation := np.sqrt((numbers @ directions.astype(np.float32)).var(axis=0).mean())):
        directions *= np.sqrt(min(1, n_columns / _COLUMNS_LIKE_TEXT)) / deviation
    # The root of the inverse document frequency finds neighbours that predict better, and are still near by cosine.
    shares = np.append(fit.shuffled.slot_shares(fit.predictor.inputs), 1 / fit.shuffled.pages.n_rows)
    return [directions, pool, np.sqrt(1 - np.log(np.minimum(shares, 1)))], 0.0


def _rotated_components(rows: np.ndarray, n_bits: int, random: np.random.Generator) -> np.ndarray:
    """Return the leading principal axes of centred rows, turned so that their signs lose the least.

    This is iterative quantisation (Gong and Lazebnik, 2011). The axes come from a few rounds of subspace iteration.
    """
    axes = random.standard_normal((rows.shape[1], n_bits), np.float32)
    for _ in range(_POWER_ROUNDS):
        axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
    scores, rotation = rows @ axes, orthogonal_directions(n_bits, n_bits, random).astype(np.float32)
    for _ in range(_ROTATION_ROUNDS):
        left, _, right = np.linalg.svd(scores.T @ np.sign(scores @ rotation))
        rotation = left @ right
    return axes @ rotation


class NeuralHash(Encoder):
    """Bit j is 1 where a row's j-th projection exceeds thresholds[j]. Those of the prediction come first."""

    kind = "neural"
    _predictor_class: ClassVar[type[Predictor]] = Predictor

    def __init__(
        self, predictor: Predictor, projection: Iterable[np.ndarray], thresholds: np.ndarray, vote_strength: float = 0.0
    ) -> None:
        self.predictor, self.loss, self._vote_strength = predictor, predictor.ensemble.loss, vote_strength
        self._projection = _Projection(*(frozen(np.asarray(array, np.float32)) for array in projection))
        self._label_directions, self._thresholds = self._projection.label_directions, frozen(thresholds)
        self._label_panels, self.n_labels = to_panels(self._label_directions), len(predictor.ensemble.mean_labels)
        width = predictor.inputs.n_dense + len(thresholds) + len(self._label_directions)
        self.batch_rows = max(_MIN_BATCH_ROWS, _BATCH_VALUES // width)

    def arrays(self) -> Arrays:
        return self._projection._asdict() | {"thresholds": self._thresholds} | self.predictor.arrays()

    def spec(self) -> Spec:
        return super().spec() | self.predictor.spec() | {"vote_strength": self._vote_strength}

    @classmethod
    def rebuild(cls, spec: Spec, arrays: Arrays) -> Self:
        predictor = cls._predictor_class.rebuild(spec, arrays)
        projection = [arrays[name] for name in _Projection._fields]
        return cls(predictor, projection, arrays["thresholds"], spec.get("vote_strength", 0.0))

    @classmethod
    def learn(cls, fit: Fit, n_bits: int) -> Self:
        """Choose the directions of the bits, and place their cuts on the first rows of a fit."""
        predictor, first, random = fit.predictor, fit.shuffled.first.features, np.random.default_rng(fit.problem.seed)
        share = _OUTPUT_SHARE if isinstance(predictor.ensemble, VectorEnsemble) else _LABEL_SHARE
        n_labels, n_label_bits = fit.problem.shape.n_labels, max(1, round(share * n_bits))
        label_directions = orthogonal_directions(n_labels, n_label_bits, random)
        content, spread = _learn_content(fit, n_bits - n_label_bits, random)
        label_quantiles = spread_quantiles(n_label_bits, _spread_for(n_labels), random)
        quantiles = np.concatenate([label_quantiles, spread_quantiles(n_bits - n_label_bits, spread, random)])

        uncut = cls(predictor, [label_directions, *content], np.zeros(n_bits))
        projections = uncut._projections(*predictor.predict(first[: _CUT_VALUES // max(n_bits, n_labels)]))
        return cls(predictor, uncut._projection, cut_between(projections, quantiles), fit.problem.vote_strength)

    @property
    def row_bytes(self) -> int:
        return 2 * 8 * len(self._label_directions)

    @property
    def has_days(self) -> bool:
        """Whether whole days were held out, so that an index keeps the day of each row."""
        return self._predictor_class is Predictor and self.predictor.inputs.timing is not None

    def weigh(self, rows: Mapping[str, Block]) -> np.ndarray:
        weights = super().weigh(rows)
        return weights * trust_in(rows["totals"], self._vote_strength) if "totals" in rows else weights

    def to_store(self, rows: Mapping[str, Block]) -> dict[str, Block]:
        stored = super().to_store(rows)
        if self._vote_strength:
            stored["weights"] = self.weigh(rows)
        if self.has_days:
            stored["days"] = np.asarray(self.predictor.inputs.days(rows["features"]), np.float32)
        return stored

    def encode(self, block: Block) -> np.ndarray:
        return np.concatenate([self._encode_and_predict(batch)[0] for batch in self._batches(block)])

    def predict(self, block: Block) -> np.ndarray:
        return np.concatenate([self.predictor.predict(batch)[0] for batch in self._batches(block)])

    def encode_and_predict(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        if block.shape[0] == 1:  # a service asks for one row at a time, so spare it the cutting and joining
            return self._encode_and_predict(block)
        codes, predictions = zip(*map(self._encode_and_predict, self._batches(block)), strict=True)
        return np.concatenate(codes), np.concatenate(predictions)

    def probabilities(self, predictions: np.ndarray, n_labels: int) -> np.ndarray:
        """Return the probability of each label that a few predictions stand for. It is 0 for those that are new."""
        chances = self.predictor.ensemble.expand(predictions)
        return chances if n_labels == self.n_labels else np.pad(chances, ((0, 0), (0, n_labels - self.n_labels)))

    def encode_with_margins(self, block: Block) -> Encoded:
        """Also say how far each bit is from its cut. See `model/heads.py`."""
        return Encoded.stacked([self.encode_as_if(*self.predictor.predict(batch)) for batch in self._batches(block)])

    def encode_as_if(self, predictions: np.ndarray, content: Prepared) -> Encoded:
        """Return the codes and the margins of a few rows with these predictions and this content.

        The bits of the prediction all get the mean margin, which gives better neighbours than their own.
        """
        projections, n_label_bits = self._projections(predictions, content), self._label_directions.shape[1]
        codes, sizes = pack_above(projections, self._thresholds), np.abs(projections - self._thresholds)
        sizes = np.nan_to_num(sizes[:, n_label_bits:], posinf=0)  # a bit that never changes has its cut at infinity
        means = sizes.sum(axis=1, keepdims=True) / max(1, sizes.shape[1])
        margins = np.full((len(codes), 64 * codes.shape[1]), MEAN_MARGIN, np.uint8)
        margins[:, n_label_bits : projections.shape[1]] = np.rint(sizes * (MEAN_MARGIN / (means + 1e-30))).clip(1, 15)
        digits = [np.packbits(margins & (1 << digit), axis=1, bitorder="little") for digit in range(MARGIN_DIGITS)]
        return Encoded(codes, predictions, np.hstack(digits).view(np.uint64))

    def _batches(self, block: Block) -> Iterable[Block]:
        batches = self.predictor.batches(block, self.batch_rows)
        if len(batches) == 1:
            return [block]
        self.predictor.inputs.require_valid(block)  # a batch would place a bad row within itself
        return (block[batch] for batch in batches)

    def _encode_and_predict(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        predictions, content = self.predictor.predict(block)
        return pack_above(self._projections(predictions, content), self._thresholds), predictions

    @cached_property
    def _content_panels(self) -> np.ndarray:
        return to_panels(self._projection.content_directions)

    def _projections(self, predictions: np.ndarray, rows: Prepared) -> np.ndarray:
        """Return a float32 for each row and bit."""
        (n_numbers, n_bits), (_, directions, pool, rarities) = self._label_directions.shape, self._projection
        of_labels = multiply(self.predictor.ensemble.describe(predictions), n_numbers, self._label_panels, n_bits)
        of_content = multiply(rows.dense, len(directions), self._content_panels, directions.shape[1])
        if len(pool):
            values = frozen(weigh_entries(rows.values, rows.slots, rows.starts, rarities))
            add_random_projections(values, rows.columns, rows.starts, pool, of_content)
        return np.concatenate([of_labels, of_content], axis=1)


class NeuralBagHash(NeuralHash):
    """The same for bags, from their pooled prediction and their pooled content."""

    kind = "neural_bags"
    _predictor_class = BagPredictor


class HeldOutSample(NamedTuple):
    """Stored rows that the network has not seen, on which a blend is chosen. Each array has an entry for every row."""

    serials: np.ndarray  # the rows' serial numbers
    # What the rows get from a network that has not seen them.
    codes: np.ndarray
    predictions: np.ndarray
    own_distances: np.ndarray  # the distance from each of those codes to the row's stored one
    # As they are stored.
    labels: Block
    weights: np.ndarray
    shares: np.ndarray  # how many stored rows each stands for
    # Where labels are sparse, the numbers of each row's own, padded with −1. Its labels and its predictions then have a
    # column for each of those, and a last one for all others together. Otherwise this has no columns.
    columns: np.ndarray
    # Those of the codes. Only a large store with dense labels keeps them, and otherwise this has no columns.
    margins: np.ndarray

    @property
    def size(self) -> int:
        return len(self.serials)

    @property
    def is_lumped(self) -> bool:
        """Whether each row has columns of its own."""
        return bool(self.columns.shape[1])

    @property
    def importance(self) -> np.ndarray:
        """How much each row counts in a mean over the stored rows. Some row must have a positive weight."""
        return self.weights / self.weights.max() * self.shares

    def take(self, rows: np.ndarray | slice) -> "HeldOutSample":
        return HeldOutSample(*(array[rows] for array in self))


def sample_of(
    serials: np.ndarray, rows: Encoded, labels: Block, weights: np.ndarray, own_distances: np.ndarray | int = 0
) -> HeldOutSample:
    """Return a sample of rows that each stand for themselves."""
    assert rows.prediction is not None
    distances, shares = np.full(len(serials), own_distances), np.ones(len(serials))
    columns = np.empty((len(serials), 0), np.int32)
    margins = rows.codes[:, :0] if rows.margins is None else rows.margins
    return HeldOutSample(serials, rows.codes, rows.prediction, distances, labels, weights, shares, columns, margins)


def join_samples(samples: Sequence[HeldOutSample]) -> HeldOutSample:
    return HeldOutSample(*map(stack, zip(*samples, strict=True)))


def max_rows(n_columns: int) -> int:
    """Return how many rows a sample with labels of this width aims at."""
    return int(np.clip(_MAX_HELD_OUT_VALUES // n_columns, _MIN_HELD_OUT, _MAX_HELD_OUT))


def _sample_of_fit(fit: Fit, encoder: NeuralHash, n_rows: int, room: int) -> HeldOutSample:
    """Return up to `room` of the held-out rows of a fit, which stand for all of its `n_rows`."""
    parts = []
    no_rows = fit.shuffled.first.take(slice(0)), np.empty((0, fit.problem.shape.n_labels))
    for page, predictions in [no_rows, *fit.held_out()]:
        page, predictions = page.take(slice(room)), predictions[:room]
        rows = encoder.encode_as_if(predictions, fit.predictor.content(page.features))
        distances = np.bitwise_count(rows.codes ^ encoder.encode(page.features)).sum(axis=1, dtype=np.int64)
        parts.append(sample_of(page.numbers, rows, page.labels.astype(np.float64), page.weights, distances))
        room -= page.size
        if not room:
            break
    sample = join_samples(parts)
    return sample._replace(shares=sample.shares * n_rows / max(1, sample.size))
