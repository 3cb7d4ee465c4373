"""The measures and the baseline for distributions, classes, bags, and the raw input of another library."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing  # documented as public, despite its name

from streamhash.arrays import blocks
from streamhash.arrays.bags import as_instances
from streamhash.arrays.blocks import ArrayLike, Block, Sparse, as_features, as_weights, require_finite
from streamhash.arrays.ids import ID_CHECKS, id_reader
from streamhash.arrays.inputs import as_matrix, as_pandas, is_frame, require_same_rows, weight_reader
from streamhash.arrays.labels import as_distributions, as_label_sets, as_sparse_sets, best_labels
from streamhash.arrays.readers import ArrayReader, Converted, Ones, Reader
from streamhash.data.bags import Bags, as_bag_reader, holds_bags
from streamhash.data.inputs import examples_to_fit, features_for, labels_for, rows_to_fit
from streamhash.encoders.diagnostics import survey_picks
from streamhash.encoders.mimlh.stages import Stages, decide
from streamhash.estimators.base import StoredEstimator
from streamhash.estimators.neural import NeuralEstimator, NeuralHashClassifier
from streamhash.evaluation.overlap import Prints, prints_of, prints_of_codes, repeat_by_chance, report_learned
from streamhash.evaluation.splits import FoldReader, Members, marked_fold
from streamhash.learning.sampling import instances_of, joined, picked
from streamhash.metrics import DISTRIBUTION_MEASURES, TOP_MEASURES, means, of_hits, padded
from streamhash.model.heads import Head
from streamhash.model.model import Model, Voters
from streamhash.model.sample import answers_for, stored_sample
from streamhash.runtime.blocks import Column, as_lazy
from streamhash.runtime.budget import current_budget
from streamhash.runtime.passes import Rows
from streamhash.schema import CLASSES, DISTRIBUTIONS, FEW_LABELS, MAX_DENSE_LABELS, NO_COLUMNS, SETS, Labels, Schema
from streamhash.storage.ids import Bucket, IdBlock
from streamhash.storage.store import store_of
from streamhash.tables.examples import Examples

Estimator = Any  # ours, or any that follows scikit-learn

_LABEL_SET_MEASURES = ("hamming_loss", "one_error", "coverage", "ranking_loss", "average_precision")
_NEW_ROWS = "Measure it on new rows with ids of their own, or cross-validate with evaluate."
_N_BEST = 5  # the labels that the `TOP_MEASURES` look at


@dataclass(frozen=True)
class ScoringTask:
    """Labelled rows on which estimators are fitted or measured: all rows, one side of a fold, or a test set."""

    kind: str  # DISTRIBUTIONS, SETS for bags, or CLASSES for a classifier, whose labels may also be sets
    features: Reader
    labels: Reader
    weights: Reader | None = None
    schema: Schema = NO_COLUMNS  # for our own estimators, how the features were made, and a classifier's classes
    # The rows as another library's estimator takes them, such as a frame with text and gaps. The folds are then cut
    # from a stand-in for the `features`, which has each row's number and its fingerprint.
    raw: ArrayLike = None
    ids: Column | None = None  # those of all rows, also in one side of a fold

    def part(self, members: Members) -> "ScoringTask":
        """Return one side of a fold."""
        if members.size == self.labels.shape[0]:
            return self
        features, labels = FoldReader(self.features, members), FoldReader(self.labels, members)
        weights = self.weights and FoldReader(self.weights, members)
        return replace(self, features=features, labels=labels, weights=weights)

    def for_test_set(self, X: ArrayLike, y: ArrayLike) -> "ScoringTask":
        """Return the same task on other rows, whose columns are matched with these by name."""
        known = self.schema.labels
        y = labels_for(self.schema, y, None)[1] if known else as_matrix(y, "labels", self.labels.names)
        if self.schema.features and (not self.schema.features.are_plain or (self.schema.bag and is_frame(X))):
            X = features_for(self.schema, X, "the rows", "The model").reader
        other = replace(_new_task(self.kind, X, y, self.raw is not None, self.features.names), schema=self.schema)
        for role in ("features", "labels"):
            found, wanted = getattr(other, role).shape[1], getattr(self, role).shape[1]
            if found != wanted and not (role == "labels" and known and known.can_grow and found > wanted):
                raise ValueError(f"there are {found} {role}, but the training rows have {wanted}.")
        return other

    def with_arrays(self, sample_weight: ArrayLike, ids: ArrayLike) -> "ScoringTask":
        """Take any weights and ids. The weights are checked now, since a fold would not know the place of a bad one."""
        task = self
        if sample_weight is not None:
            column = Column(weight_reader(sample_weight), as_weights)
            with Rows({"labels": Column(self.labels, np.asarray), "sample_weight": column}) as rows:
                rows.reduce(len, ["sample_weight"])
            task = replace(task, weights=column.reader.with_sizes())
        if ids is not None:
            reader, kind = id_reader(ids)
            task = replace(task, ids=Column(reader, ID_CHECKS[kind]))
        return task

    def to_fit(self) -> tuple[Examples, Reader]:
        """Return the features, with how they were made, and the labels, for one of our estimators."""
        return Examples(replace(self.schema, labels=None), self.features), self.labels

    @property
    def _allows_gaps(self) -> bool:
        return bool(self.schema.features and self.schema.features.allows_gaps)

    def _label_column(self) -> Column:
        if self.kind != DISTRIBUTIONS and self.labels.shape[1] > FEW_LABELS:
            return Column(self.labels, as_sparse_sets)
        return Column.dense(self.labels, as_distributions if self.kind == DISTRIBUTIONS else as_label_sets)

    def _features(self) -> Column:
        prepare = as_instances if self.kind == SETS else as_features
        return Column(self.features, prepare if self.raw is None else np.asarray)

    def _rows(self, **others: Column) -> Rows:
        return Rows({"features": self._features(), "labels": self._label_column(), **others})

    def checked_prints(self) -> Prints:
        """Return the rows' fingerprints. The pass names a bad row by its place in the data, which no fold knows."""
        with self._rows(**{"ids": self.ids} if self.ids else {}) as rows:
            if not rows.n:
                raise ValueError("There are no rows.")
            picks, shares = survey_picks(rows), []

            def streamed() -> Iterator[np.ndarray]:
                of_block = partial(_fingerprints, self.raw is not None, self._allows_gaps, picks)
                for block, share in rows.stream(of_block, list(rows.columns), numbered=True):
                    shares.extend(share)
                    yield block

            prints = Prints.kept(streamed(), rows.n)
        sample = instances_of(joined(shares)[0])
        if self._allows_gaps:  # two gaps are equal, which NaN is not
            sample = blocks.fill_gaps(sample)
        if self.raw is not None:
            sample = _as_texts(_safe_indexing(self.raw, picks)).to_numpy(object)
        are_categories = repeat_by_chance(sample, rows.n, sample.shape[0] / len(picks))
        return Prints(prints.reader, are_categories, self.ids is not None)

    def learned_by(self, model: Model) -> np.ndarray:
        """Mark the rows that a model has learned: by their ids if both have ids of one kind, and else as copies."""
        stored, n_rows = model.snapshot, self.labels.shape[0]
        current_budget().require({"the mark of each row": 2 * n_rows}, "Use fewer rows")
        if n_rows and isinstance(model.encoder, Stages):
            return self._among_sample(model.encoder.seen, model.fitted.chosen.get("n_unseen", 0))
        if not (n_rows and stored.size):
            return np.zeros(n_rows, bool)
        if self.ids and stored.schema.ids and self.ids.prepare is ID_CHECKS[stored.schema.id_kind]:
            with self._rows(ids=self.ids) as rows:
                checked = partial(_checked_ids, self._allows_gaps)
                given = Bucket(rows.n, lambda: rows.stream(checked, list(rows.columns), numbered=True))
                return np.concatenate([stored.find(block.ids) >= 0 for block in given.joined_blocks()])
        codes = self._features().then(model.encoder.encode, model.encoder.row_bytes)
        tested = _prints_of_codes({"features": codes, "labels": self._label_column()})
        readers = stored.readers()
        own = _prints_of_codes({name: Column(readers[name], blocks.canonical) for name in ("codes", "labels")})
        return own.learned_by_code(tested)

    def _among_sample(self, seen: np.ndarray, n_unseen: int) -> np.ndarray:
        """Mark the bags that MIMLH has learned. It knows only a sample of them, so if there were more, it refuses."""
        tested = self.checked_prints()
        learned = Prints(ArrayReader(np.pad(seen, [(0, 0), (0, 1)])), tested.are_categories).learned_among(tested)
        if n_unseen and learned.any():
            raise ValueError(
                f"Bag {learned.argmax()} is one that the model has learned, and others may be. They would flatter it. "
                f"{_NEW_ROWS}"
            )
        return learned

    def measures(self, model: Estimator, names: Sequence[str]) -> list[float]:
        """Return a fitted model's measures on these rows. Ours predict rows on disk a block at a time."""
        labels: ArrayLike = self.labels
        is_small = self.features.in_memory and (self.kind == DISTRIBUTIONS or labels.shape[1] <= FEW_LABELS)
        X = self.features if is_small else as_lazy(self.features)
        if not isinstance(model, StoredEstimator):
            X, labels = self.loaded()
        if self.kind == DISTRIBUTIONS:
            predicted = model.predict(X)
            if not isinstance(model, StoredEstimator):  # a plain regression can leave the simplex
                predicted = np.maximum(np.asarray(predicted), 2.0**-52)
            return means(names, labels, predicted, weights=self.weights)
        if not isinstance(model, NeuralEstimator):
            scores = padded(model.decision_function(X), labels.shape[1], -1e300)
            return means(names, labels, scores, decide, self.weights)
        stored = Model(store_of(model))
        if names == TOP_MEASURES:
            return self._top_means(stored.best(X, Voters(model.n_neighbors, model.recall), _N_BEST)[0])
        return means(names, labels, padded(model.predict_proba(X), labels.shape[1], 0), stored.head.sets, self.weights)

    def _top_means(self, best: ArrayLike) -> list[float]:
        """Return the `TOP_MEASURES` from the numbers of each row's best labels."""
        totals, weight = self._add_up(_top_totals, best=Column(as_matrix(best, "labels"), np.asarray))
        return (totals / weight if weight else totals * np.nan).tolist()

    def _add_up(self, function: Callable[..., tuple[np.ndarray, float]], **first: Column) -> tuple[np.ndarray, float]:
        """Sum a function of the blocks of any `first` columns, of the labels and of the weights."""
        weights = Column(self.weights or Ones(self.labels), as_weights)
        with Rows({**first, "labels": self._label_column(), "weights": weights}) as rows:
            return rows.reduce(function, list(rows.columns))

    def loaded(self) -> tuple[ArrayLike, np.ndarray]:
        """Return the features and the labels in memory, for an estimator from another library."""
        with self._rows() as rows:
            features, labels = joined(rows.collect(lambda *both: list(both), ["features", "labels"]))
        if self.kind == SETS:
            return Bags(features.instances, features.offsets), blocks.as_dense(labels).astype(np.int8)
        if self.raw is not None:
            features = _safe_indexing(self.raw, features[:, 0].astype(np.intp))
        return features, labels

    def baseline(self, test: "ScoringTask", names: Sequence[str]) -> list[float]:
        """Return the measures on other rows of predicting these rows' mean, and then the times to fit and to predict.

        For label sets and classes, that mean says how common each label is.
        """
        start = time.perf_counter()
        sums, weight = self._add_up(lambda labels, weights: (weights @ labels, weights.sum()))
        fitted, mean = time.perf_counter(), np.pad(sums / weight, (0, test.labels.shape[1] - len(sums)))
        if names == TOP_MEASURES:
            found = test._top_means(_repeated(best_labels(mean[None], _N_BEST)[0], test.labels))
        else:
            scores = _repeated(2 * mean - 1 if self.kind == SETS else mean, test.labels)
            head = Head(Labels(len(mean)), always_labelled=mean.sum() > 1 - 1e-9)
            found = means(names, test.labels, scores, decide if self.kind == SETS else head.sets, test.weights)
        return [*found, fitted - start, time.perf_counter() - fitted]


def _fingerprints(
    is_raw: bool, allows_gaps: bool, picks: np.ndarray, features: Block, *others: Any
) -> tuple[np.ndarray, list[list[Block]]]:
    """Also return the block's share of a sample. The others are the labels, any ids, and the first row's number."""
    if not allows_gaps:
        require_finite(features)
    prints = prints_of(features[:, 1] if is_raw else blocks.fingerprints(features), *others[:-1])
    return prints, picked(picks, others[-1], features)


def _prints_of_codes(columns: dict[str, Column]) -> Prints:
    with Rows(columns) as rows:
        return Prints.kept(rows.stream(prints_of_codes, list(columns)), rows.n)


def _checked_ids(allows_gaps: bool, features: Block, labels: np.ndarray, ids: np.ndarray, first: int) -> IdBlock:
    if not allows_gaps:
        require_finite(features)  # once rows are left out, a bad one has another place
    return IdBlock.counted(ids, first)


def _top_totals(best: np.ndarray, labels: Sparse, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the weighted sum of each measure over the rows that have a label, and the sum of their weights."""
    n_true = np.diff(labels.indptr)
    hits, weights = labels[np.arange(len(best))[:, None], best].toarray()[n_true > 0], weights[n_true > 0]
    return np.array([weights @ of_hits(name, hits, n_true[n_true > 0]) for name in TOP_MEASURES]), weights.sum()


def _repeated(row: np.ndarray, like: Reader) -> Reader:
    """Return one row, as many times as `like` has rows."""
    return Converted(Ones(like), lambda ones: np.tile(row, (len(ones), 1)), len(row), row.dtype)


def task_for(estimator: Estimator, X: ArrayLike, y: ArrayLike) -> ScoringTask:
    """Return the kind of cross-validation that suits an estimator and its data."""
    is_ours = isinstance(estimator, StoredEstimator)
    kind = _kind_of(estimator, holds_bags(X) or (is_ours and estimator.takes_bags and is_frame(X)))
    if not is_ours:
        return _new_task(kind, X, y, kind == DISTRIBUTIONS and _stays_raw(estimator, X))
    rows = rows_to_fit(X, y, kind == SETS, estimator.takes_gaps)
    task = _new_task(kind, rows.features, y, False)
    return replace(task, schema=replace(rows.schema, labels=task.schema.labels))


def _kind_of(estimator: Estimator, of_bags: bool) -> str:
    return SETS if of_bags else CLASSES if isinstance(estimator, NeuralHashClassifier) else DISTRIBUTIONS


def _new_task(kind: str, X: ArrayLike, y: ArrayLike, is_raw: bool, names: list[str] | None = None) -> ScoringTask:
    """Take rows as a user passes them. If their features have names, those with these `names` are taken."""
    if is_raw:
        return ScoringTask(kind, _stand_in(X), as_matrix(y, "labels").with_sizes(), raw=X)
    features, schema = as_bag_reader(X, names) if kind == SETS else as_matrix(X, "features", names), NO_COLUMNS
    if kind != DISTRIBUTIONS:
        examples = examples_to_fit(Examples(NO_COLUMNS, features), y, None, None, kind, bags=False, gaps=False)
        y, schema = examples.labels, examples.schema
    return ScoringTask(kind, features.with_sizes(), as_matrix(y, "labels").with_sizes(), schema=schema)


def _as_table(X: ArrayLike) -> pd.DataFrame:
    return as_pandas(X, "features") if is_frame(X) else pd.DataFrame(pd.Series(list(X), dtype=object))


def _as_texts(X: ArrayLike) -> pd.DataFrame:
    return pd.DataFrame(np.asarray(X) if is_frame(X) else _as_table(X)).map(lambda cell: str(np.asarray(cell).tolist()))


def _stand_in(X: ArrayLike) -> Reader:
    """Return the number and the fingerprint of each raw row."""
    table = _as_table(X)
    try:
        prints = pd.util.hash_pandas_object(table, index=False)
    except (TypeError, ValueError, NotImplementedError):  # lists, arrays or Arrow types that pandas cannot hash
        prints = pd.util.hash_pandas_object(_as_texts(X), index=False)
    return ArrayReader(np.column_stack([np.arange(len(table), dtype=np.uint64), prints]))


def _stays_raw(estimator: Estimator, X: ArrayLike) -> bool:
    """Say whether X is in memory and is not all finite numbers, or is a frame whose names a pipeline may use."""
    is_table = is_frame(X) and not blocks.is_instance(X, "dask.dataframe", "DataFrame")
    if not (is_table or isinstance(X, list | np.ndarray | pd.Series)) or np.ma.isMaskedArray(X):
        return False
    if is_table and any(isinstance(part, Pipeline) for part in (estimator, *estimator.get_params().values())):
        columns = as_pandas(X, "features").columns
        if columns.is_unique and all(isinstance(column, str) for column in columns):  # as scikit-learn wants them
            return True
    try:
        numbers = as_matrix(X, "features")
        require_finite(numbers.read(0, numbers.shape[0]))
    except (TypeError, ValueError):
        return True
    return False


def measure_names(kind: str, n_labels: int) -> tuple[str, ...]:
    if kind == DISTRIBUTIONS:
        return DISTRIBUTION_MEASURES
    if n_labels == 1:
        return "accuracy", "roc_auc", *_LABEL_SET_MEASURES
    if n_labels > MAX_DENSE_LABELS:
        return TOP_MEASURES
    names = ("accuracy", *_LABEL_SET_MEASURES) if kind == CLASSES else _LABEL_SET_MEASURES
    return names + TOP_MEASURES if n_labels > FEW_LABELS else names


def measure(
    model: StoredEstimator, X: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike = None, ids: ArrayLike = None
) -> dict[str, float]:
    """Take all measures that suit a fitted model, in one pass over its predictions.

    Rows that the model has learned are left out, and if that leaves none, this raises a `ValueError`. Given all of its
    own rows, a network without ids is measured on those that its fit held out.

    Parameters
    ----------
    model : fitted estimator
        One of streamhash's.
    X : array of shape (n_rows, n_features), or bags
        Whatever the model's `predict` takes.
    y : array of shape (n_rows, n_labels) or (n_rows,)
        The true labels. If both they and the model's have names, they are matched by name.
    sample_weight : array of shape (n_rows,), optional
        How much each row counts.
    ids : array of integers or strings, optional
        If the model has ids too, they say which rows it has. Without them, those are told by their codes and labels.

    Returns
    -------
    dict
        The measures that `evaluate` shows, by their names in `metrics`. One that no row counts for is NaN.

    Examples
    --------
    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> model = sh.BCLDL(n_bits=8).fit(X, y)
    >>> measures = sh.measure(model, [[1, 0]], [[7, 3]])
    >>> round(measures["chebyshev"], 2), round(measures["intersection"], 2)
    (0.2, 0.8)
    """
    if not isinstance(model, StoredEstimator):
        raise TypeError(f"model must be a fitted streamhash estimator, not {type(model).__name__}.")
    require_same_rows(X=X, y=y, sample_weight=sample_weight, ids=ids)
    stored = Model(store_of(model))
    labels = labels_for(stored.schema, y, "the rows")[1].with_sizes()
    kind, features = _kind_of(model, model.takes_bags), stored.features(X).reader.with_sizes()
    task = ScoringTask(kind, features, labels, schema=stored.schema).with_arrays(sample_weight, ids)
    learned = task.learned_by(stored)
    names = measure_names(kind, stored.schema.n_labels)
    is_own = learned.all() and len(learned) == stored.snapshot.size and not stored.schema.ids
    if is_own and isinstance(model, NeuralEstimator) and not stored.manifest.has_sparse_labels:
        sample = stored_sample(stored.snapshot)  # the rows that it has not learned, each predicted from the others
        report_learned(len(learned) - sample.size, len(learned), _NEW_ROWS)
        answers = answers_for(stored.snapshot, stored.head, model.n_neighbors, sample, meeting_equals=False)
        found = means(names, sample.labels, answers, stored.head.sets, sample.weights * sample.shares)
    else:
        report_learned(int(learned.sum()), len(learned), _NEW_ROWS)
        found = task.part(marked_fold(~learned)).measures(model, names)
    return dict(zip(names, found, strict=True))
