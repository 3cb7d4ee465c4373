"""A model: a store with its schema, its encoder and its head. It knows no scikit-learn and no file format."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np

from streamhash.arrays.bags import BagReader, without_rows
from streamhash.arrays.blocks import ArrayLike, Block, Matrix, Result, as_features, require_finite, stack
from streamhash.arrays.labels import require_within_limit, vote_totals
from streamhash.data.inputs import features_for
from streamhash.encoders.base import Encoded, Encoder, Learned, rebuild_encoder
from streamhash.encoders.mimlh.stages import Stages
from streamhash.encoders.neural import MARGIN_DIGITS, HeldOutSample, NeuralHash
from streamhash.errors import warn
from streamhash.index.cells.pages import first_reads
from streamhash.index.rows import index_columns, n_words
from streamhash.index.search import nearest_query, serials_query
from streamhash.index.votes import label_table, require_rows, votes_query
from streamhash.index.writing import append_rows, index_first_rows, rows_to_index
from streamhash.learning.network.bags import BagPredictor
from streamhash.learning.network.layers import Loss
from streamhash.model import blend
from streamhash.model.checks import Contender, Judge, require_harmless_rows, warn_of_fall
from streamhash.model.corrections import corrected, first_deciding
from streamhash.model.cursor import first_cursor
from streamhash.model.heads import Head, listed_vote
from streamhash.model.sample import extend_sample, lumped, threshold_for
from streamhash.runtime import progress, queries
from streamhash.runtime.blocks import Column, for_batches
from streamhash.runtime.budget import batches, configured_total, current_budget
from streamhash.runtime.cache import hold, hold_leftovers, hold_weights
from streamhash.runtime.passes import Rows
from streamhash.runtime.planner import Output
from streamhash.runtime.queries import Query
from streamhash.runtime.threads import single_blas
from streamhash.schema import CLASSES, DISTRIBUTIONS, FEW_LABELS, MAX_DENSE_LABELS, MAX_LABELS, SETS, Schema
from streamhash.settings import option
from streamhash.storage.change import Admission, Change
from streamhash.storage.digests import numbers_of
from streamhash.storage.groups import read_group
from streamhash.storage.identity import RepeatCount, all_erased, are_rising, match_ids, with_salt
from streamhash.storage.ids import Bucket, IdBlock, allowed_ids, known_ids
from streamhash.storage.manifest import Fitted, Manifest, Note, StoredColumn
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import Store
from streamhash.tables.examples import Examples

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

DEFAULT_NEIGHBOURS = 64  # of a network
_LISTED_NUMBERS = 32  # that a listed neighbour takes, with a usual few labels
_LARGEST_SET = 100  # that is predicted as a sparse row

Learn = Callable[[Rows, Schema], Learned]
Finish = tuple[Callable[[np.ndarray], np.ndarray], Output]  # a function of some answers, and what it gives


class Voters(NamedTuple):
    """Which stored rows have a say in a prediction."""

    k: int  # How many of the nearest. At 0, a network predicts alone.
    recall: float | Literal["auto"] = 1.0  # what the search for them is to reach, which a blend knows if it is "auto"
    from_table: bool = False  # whether the answer for each possible code is worked out beforehand

    @property
    def searched(self) -> int:
        """How many rows searches and the blend use. If a network predicts alone, it is the default."""
        return self.k or DEFAULT_NEIGHBOURS


class Method(NamedTuple):
    """How a model is fitted."""

    estimator: str  # the name that the store gives it
    params: dict[str, Any]
    learn: Learn  # learns the encoder from rows and their schema
    n_passes: int  # about how many that makes
    n_bits: int = 0  # the length of the codes, or 0 if no rows are kept
    blend_neighbours: int | None = None  # for a network, the number of neighbours that its blend is chosen for


class Model:
    """One commit of a model, so that its encoder and its rows always agree. Making one costs next to nothing.

    A change that is made through it moves the store on, and leaves this object as it is.
    """

    def __init__(self, store: Store, snapshot: Snapshot | None = None) -> None:
        self.store, self.snapshot = store, snapshot or store.snapshot
        self.manifest, self.schema = self.snapshot.manifest, self.snapshot.schema

    @classmethod
    def open(cls, store: Store, snapshot: Snapshot | None = None) -> "Model":
        """Open a commit, and read its weights before vacuum can remove them."""
        model = cls(store, snapshot)
        if configured_total():  # a default budget is no reason not to open a store
            needs = {f"the weights of {store.files.location}": model._weight_bytes}
            current_budget().require(needs, "Use a smaller model")
        model.snapshot.each_read(call, [lambda: model.encoder, *first_reads(model.snapshot)], 0)
        return model

    @classmethod
    def fit(
        cls,
        store: Store,
        examples: Examples,
        method: Method,
        previous: Manifest | None = None,
        judge: Callable[["Model"], None] | None = None,
    ) -> "Model":
        """Learn, index the rows if the method keeps them, and commit it all to a store that has just been created.

        The kind of the labels must be settled. A refit carries on the keys and the checks of the `previous` model, and
        its `judge` may refuse the new one.
        """
        is_network, position = method.blend_neighbours is not None, examples.origin.position
        if examples.weights and not is_network:
            raise weights_refused(method.estimator)
        with progress.hidden():
            erased = _erased_among(examples, store.snapshot)
        if not method.n_bits:
            examples = examples.only(["features", "labels"])
        elif position and position.has_ids != bool(examples.ids):
            position = None
        if not is_network or examples.schema.bag:
            examples = examples.with_gaps(False)
        schema = examples.schema
        if schema.weights and not schema.weights.name:  # later rows need weights only if these came from a column
            schema = replace(schema, weights=None)
        layout: dict[str, Any] = {"kind": method.estimator, "schema": schema, "n_bits": method.n_bits}
        if method.n_bits:
            layout["columns"] = index_columns(method.n_bits, schema, is_network)
        manifest = Manifest(**layout)
        if manifest.has_sparse_labels:
            require_within_limit(schema.n_labels, "the labels")
        elif schema.labels and schema.labels.column and schema.n_labels > MAX_DENSE_LABELS:
            raise ValueError(
                f"{method.estimator} takes up to {MAX_DENSE_LABELS:,} classes or tags, but there are "
                f"{schema.n_labels:,}. Use the classifier, which takes {MAX_LABELS:,}."
            )
        with _rows_for(examples, manifest) as rows:
            if not rows.n:
                raise ValueError("features have 0 rows, and a fit needs at least 1.")
            _check_one_label(schema)
            with progress.progress("Fitting", method.n_passes + bool(method.n_bits)), single_blas():
                learned = _learn(method, rows, schema, erased)
                with store.change("refit" if previous else "fit") as change:
                    change.update(**layout)
                    _store_fit(change, rows, learned, method, erased)
                    if previous:
                        change.update(key_pages=previous.key_pages, keys=previous.keys, checks=previous.checks)
                    change.note(dict.fromkeys(examples.origin.files, Note("fit")))
                    change.update(cursor=position and first_cursor(position, change.draft.manifest))
                    if judge:
                        judge(cls(store, change.draft))
                    change.commit()
        return cls.open(store)

    @property
    def fitted(self) -> Fitted:
        """What the fit was given and what it found."""
        assert self.manifest.fitted
        return self.manifest.fitted

    @property
    def encoder(self) -> Encoder:
        """What turns rows into codes or scores."""
        return self.snapshot.for_generation("encoder", self._read_encoder)

    def _read_encoder(self) -> Encoder:
        return rebuild_encoder(self.fitted.encoder, read_group(self.snapshot.files, self.fitted.weights))

    @property
    def network(self) -> NeuralHash:
        """The encoder of a model that has a blend."""
        return cast(NeuralHash, self.encoder)

    @property
    def head(self) -> Head:
        """What turns the votes of neighbours into answers."""
        return self.snapshot.for_commit("head", self._make_head)

    def _make_head(self) -> Head:
        assert self.schema.labels
        if self.manifest.blend is None:
            return Head(self.schema.labels)
        chosen, network = self.fitted.chosen, self.network
        loss, sets = blend.loss_for(self.manifest, network), (chosen["always_labelled"], chosen.get("threshold", 0.5))
        return Head(self.schema.labels, self.manifest.blend, loss, *sets, network.n_labels)

    @property
    def _loss_of_fit(self) -> Loss:
        """What the fit's held-out rows were judged by, whatever labels have come since."""
        return self.network.loss if self.manifest.blend and self.head.n_learned <= FEW_LABELS else self.head.loss

    @property
    def _weight_bytes(self) -> int:
        return self.snapshot.for_generation("weight bytes", lambda: self.fitted.weights.nbytes)

    @property
    def name(self) -> str:
        """What messages call the model."""
        return "The model" if self.store.files.in_memory else self.store.files.location

    def _effort(self, voters: Voters) -> tuple[float, bool]:
        """Return the recall of the search, which at 0 is left out, and whether neighbours are weighed by margins."""
        if voters.recall != "auto":
            return voters.recall, False
        return (self.head.blend.recall, bool(self.head.blend.by_margins)) if self.head.blend else (1.0, False)

    def features(self, X: ArrayLike) -> Column:
        """Return the column of some queries, as the fit had its features."""
        return features_for(self.schema, X, "the queries", self.name)

    def predict(self, X: ArrayLike, voters: Voters, then: Finish | None = None) -> Result:
        """Return the head's answers, or what a function makes of each batch of them."""
        features, width = self.features(X), then[1].width if then else self.schema.n_labels
        if self.manifest.has_sparse_labels and width == self.schema.n_labels and not features.reader.lazy:
            size = features.reader.shape[0] * width * np.dtype(then[1].dtype if then else float).itemsize
            advice = "Use predict_top for the best labels, ask for fewer rows at a time"
            current_budget().require({f"{width:,} columns in each row of the result": size}, advice)
        with hold_weights(self._weight_bytes):
            return self._predict(features, voters, then)

    def best(self, X: ArrayLike, voters: Voters, k: int) -> tuple[Result, Result]:
        """Return the numbers and the scores of each row's k best labels, or of all if there are fewer."""
        k = min(k, self.schema.n_labels)
        both = self.predict(X, voters, (partial(self.head.best, k), Output(2 * k, np.float64)))
        return both[:, :k].astype(np.int64), both[:, k:]

    def named(self, numbers: Result) -> Result:
        """Return the labels that have these numbers."""
        names = self.head.names
        return names[numbers] if isinstance(numbers, np.ndarray) else numbers.map_blocks(names.take, dtype=names.dtype)

    def decide(self, X: ArrayLike, voters: Voters) -> Result:
        """Return each row's most probable class, or its set of labels. Sets of very many labels are sparse."""
        head, n_labels = self.head, self.schema.n_labels
        if head.labels.kind == CLASSES:
            most_probable: Any = partial(np.argmax, axis=1, keepdims=True), Output(1, np.int64)
            return self.named(self.predict(X, voters, most_probable)[:, 0])
        if n_labels <= MAX_DENSE_LABELS:
            return self.predict(X, voters, (head.sets, Output(n_labels, np.int64)))
        best = self.predict(X, voters, (partial(head.best, _LARGEST_SET), Output(2 * _LARGEST_SET, np.float64)))
        if isinstance(best, np.ndarray):
            return head.sparse_sets(best)
        meta = head.sparse_sets(np.empty((0, 2)))[:, :0]
        return best.map_blocks(head.sparse_sets, chunks=(best.chunks[0], (n_labels,)), meta=meta)

    def cover(self, X: ArrayLike, voters: Voters, coverage: float) -> Result:
        """Return for each row the labels that cover its true ones with this probability."""
        (recall, _), head = self._effort(voters), self.head
        asked = voters.k, recall, coverage
        threshold = self.snapshot.for_commit(("threshold", *asked), threshold_for, self.snapshot, head, *asked)
        needs_label = head.labels.kind != SETS or head.always_labelled
        covering = replace(head, threshold=np.nextafter(threshold, -1), always_labelled=needs_label)
        voters = voters._replace(recall=recall)  # so without margins, as the sample was predicted
        return self.predict(X, voters, (lambda answers: covering.sets(answers) > 0, Output(self.schema.n_labels, bool)))

    def _predict(
        self, features: Column, voters: Voters, then: Finish | None = None, is_corrected: bool = True
    ) -> Result:
        snapshot, encoder, head, n_labels = self.snapshot, self.encoder, self.head, self.schema.n_labels
        (recall, by_margins), answers = self._effort(voters), Output(n_labels, np.float64)
        k = min(voters.k, snapshot.size) if recall else 0
        deciding = snapshot if is_corrected and voters.k and first_deciding(snapshot) is not None else None
        column, query = features.then(partial(_encoded, encoder), self._code_bytes), Query([answers])
        if voters.from_table and (table := label_table(snapshot)) is not None:  # or else a search gives the same
            column = features.then(lambda rows: table.take(encoder.encode(rows)[:, 0].view(np.int64), axis=0), 0)
        elif self.manifest.has_sparse_labels or (by_margins and k):
            (finish, output), then = then or (np.asarray, answers), None
            row_bytes = 8 * (_LISTED_NUMBERS * k + output.width) + encoder.row_bytes
            if by_margins:
                row_bytes = 8 * k * (2 * n_labels + 2 * n_words(self.manifest.n_bits) + 12)
                column = features.then(self.network.encode_with_margins, (1 + MARGIN_DIGITS) * self._code_bytes)
            answer = partial(_listed_answers, snapshot, head, self.network, deciding, finish)
            query = serials_query(snapshot, k, recall=recall).of_codes(answer, output, row_bytes)
        elif deciding and not k:
            column = column.then(lambda rows: corrected(deciding, rows.codes, np.array(rows.prediction)), 0)
        elif head.blend and not k:
            column = features.then(self.network.predict, self._code_bytes)
        else:
            query = votes_query(snapshot, head.weights, voters.k, features.reader.shape[0], recall).of_codes(
                lambda rows, sums: corrected(deciding, rows.codes, head.answer(sums, rows.prediction)), answers
            )
        query = query.then(*then) if then else query
        names = self.schema.label_names if query.outputs[0].width == n_labels else None
        return queries.run(column, query, "Predicting", names)[0]

    @property
    def _code_bytes(self) -> int:
        return 8 * n_words(self.manifest.n_bits) + self.encoder.row_bytes

    def encode(self, X: ArrayLike) -> Result:
        output = Output(n_words(self.manifest.n_bits), np.uint64)
        return queries.map_rows(self.features(X), self.encoder.encode, output, "Encoding", self.encoder.row_bytes)

    def neighbors(self, X: ArrayLike, k: int, allowed: ArrayLike, recall: float) -> list[Result]:
        """Return the distances and the ids of each row's k nearest stored rows."""
        column = self.features(X).then(self.encoder.encode, self._code_bytes)
        with hold_weights(self._weight_bytes):
            query = nearest_query(self.snapshot, k, allowed_ids(allowed, self.manifest.id_kind), recall)
            return queries.run(column, query, "Searching")

    def novelty(self, X: ArrayLike) -> Result:
        """Say how unlike the stored rows each row is, from 0 to 1."""
        require_rows(self.snapshot)
        column = self.features(X).then(self.encoder.encode, self.encoder.row_bytes)
        novelty = partial(blend.novelty_of, np.array(self.fitted.novelty))
        query = nearest_query(self.snapshot, blend.NOVELTY_NEIGHBOURS).then(novelty, Output(1, np.float64))
        with hold_weights(self._weight_bytes):
            return queries.run(column, query, "Searching")[0][:, 0]

    def explain(self, X: ArrayLike, voters: Voters, n_listed: int) -> "pd.DataFrame":
        """Take each prediction apart, and list the nearest `n_listed` of its voters."""
        from streamhash.model.explain import explain  # pandas would slow the start of every query

        features, head, (recall, by_margins) = self.features(X), self.head, self._effort(voters)
        if head.blend and not recall:  # the nearest rows are listed all the same, with no weight
            head = replace(head, blend=head.blend._replace(log_weight=-np.inf, equal_log_weight=-np.inf))
        with hold_weights(self._weight_bytes):
            encode = self.network.encode_with_margins if by_margins else partial(_encoded, self.encoder)
            rows = Encoded.stacked(queries.each_block(features, encode, "Encoding"))
            return explain(self.snapshot, head, self.network, voters.k, recall or 1.0, n_listed, rows)

    def score_instances(self, bags: ArrayLike) -> Result:
        if self.manifest.blend:
            predictor = cast(BagPredictor, self.network.predictor)
            score, row_bytes = predictor.instance_scores, 4 * predictor.inputs.n_dense
        else:
            score, row_bytes = cast(Stages, self.encoder).instance_scores, self.encoder.row_bytes
        instances = Column(cast(BagReader, self.features(bags).reader).inner, as_features)
        n_labels = self.head.n_learned or self.schema.n_labels  # neighbours say nothing of single instances
        output, names = Output(n_labels, np.float64), (self.schema.label_names or [])[:n_labels] or None
        return queries.map_rows(instances, partial(_score_checked, score), output, "Scoring", row_bytes, names)

    def get(self, ids: ArrayLike, names: Sequence[str]) -> list[np.ndarray]:
        """Return some columns of the newest row with each id."""
        wanted = known_ids(ids, self.manifest.id_kind)
        serials = self.snapshot.find(wanted)
        if (serials < 0).any():
            raise ValueError(f"No row of {self.store.files.location} has the id {min(wanted[serials < 0].tolist())!r}.")
        return [self.snapshot.take(name, serials) for name in names]

    def conform(self, examples: Examples, where: str) -> Examples:
        """Return the rows of a data set with the columns that the fit had, and no others."""
        examples.schema.require_suitable(self.manifest.kind, bool(self.schema.bag))
        if not self.schema.weights:
            examples = examples.only(["features", "labels", "ids"])
        if not (examples.schema.labels and examples.schema.labels.column):  # else a new class is taken or refused
            examples = examples.select(None, self.schema.label_names, where)
        return examples.conform(self.schema, where, self.name)

    def change(self, operation: str) -> Change:
        """Begin a change, unless the store has been fitted again since this commit."""
        return self.store.change(operation, self.snapshot)

    def contender(self, voters: Voters) -> Contender:
        """Return what is judged of this commit."""
        return Contender(self.snapshot, self.head, voters.searched)

    def append(
        self,
        change: Change,
        examples: Examples,
        voters: Voters,
        admission: Admission,
        keys: Sequence[str] = (),
        checked: Sequence[range] | None = None,
        without: np.ndarray | None = None,
    ) -> int:
        """Append rows that conform to the schema, unless the keys have been used. Returns how many there were.

        The model is judged on the rows whose numbers are `checked`, or on all, and a network's blend learns from them.
        Those that get the serial numbers in `without` are left out.
        """
        if examples.weights and "weights" not in self.manifest.columns:
            raise weights_refused(self.manifest.kind)
        before = Model(self.store, change.start)
        examples, manifest = examples.with_labels_after(before.schema.labels, admission.where), before.manifest
        labels = examples.schema.labels
        if labels and labels.count > before.schema.n_labels:
            manifest = manifest.with_labels(labels)
        with _rows_for(examples, manifest) as rows:
            if not rows.n or not change.claim(keys, Note("add", rows.n)):
                return 0
            if labels and manifest is not before.manifest:
                change.widen(labels)
            append_rows(change, rows, self.encoder.to_store, examples.schema.id_kind, admission)
            if without is not None:
                change.leave_out(without)
            if self.manifest.blend:
                extend_sample(change, rows, self.network)
            held_out = self.fitted.chosen.get("held_out_loss") if voters.k else None  # it is that of a vote
            predict = partial(before._predict, voters=voters, is_corrected=False)
            n_learned = self.head.n_learned or self.schema.n_labels
            judge = Judge(change.start, predict, self.encoder.weigh, self._loss_of_fit, held_out, n_learned)
            judge.check(change, rows, [range(rows.n)] if checked is None else checked)
            return rows.n

    def commit(self, change: Change, voters: Voters, force: bool, are_weighted: bool = False) -> bool:
        """Commit a change of the rows, unless it does harm and is not forced. Returns whether it had anything to do."""
        if change.draft.manifest.tally != change.start.manifest.tally:
            self.follow_rows(voters, change)
            if not force:
                before, after = (Model(self.store, one).contender(voters) for one in (change.start, change.draft))
                require_harmless_rows(before, after, are_weighted)
        outcome = change.commit()
        if outcome.committed:
            warn_of_fall(outcome.after, self._loss_of_fit)
        return outcome.committed

    def follow_rows(self, voters: Voters, change: Change) -> None:
        """Fit any blend to the rows that a change leaves."""
        if self.manifest.blend and change.draft.manifest.tally != change.start.manifest.tally:
            blend.choose_blend_again(change, self.network, voters.searched)


def weights_refused(estimator: str) -> ValueError:
    """Return the error for weights that an estimator would ignore."""
    advice = f"Use the method 'neural' or 'classifier', or read the data without {option('weights')}."
    return ValueError(f"{estimator} cannot use weights. {advice}")


def _rows_for(examples: Examples, manifest: Manifest) -> Rows:
    """Cut rows for a store, with the totals of their votes if it keeps those."""
    columns = examples.columns(manifest.has_sparse_labels)
    if "totals" in manifest.columns:
        columns["totals"] = Column.dense(columns["labels"].reader, vote_totals)
    return rows_to_index(columns, manifest) if manifest.n_bits else Rows(columns)


def _check_one_label(schema: Schema) -> None:
    labels = schema.labels
    if not labels or labels.count > 1:
        return
    if labels.kind == CLASSES or labels.column:
        warn("The labels have only one class, so every prediction will be that class.")
    elif labels.kind == DISTRIBUTIONS:
        raise ValueError(
            "The labels have one column, which is no distribution: every prediction would be 1. If it holds classes, "
            f"read it with {option('classes', labels.names[0] if labels.names else None)}, or give a 0/1 column for "
            "each, as pandas.get_dummies does. For a share p, give the columns p and 1 − p."
        )


def _erased_among(examples: Examples, store: Snapshot) -> np.ndarray:
    """Refuse repeated ids before the learning starts, and return the rising numbers of the rows with erased ones."""
    if not examples.ids:
        return np.empty(0, np.int64)
    with Rows({"ids": examples.columns()["ids"]}) as rows:
        given = Bucket(rows.n, lambda: rows.stream(IdBlock.counted, ["ids"], numbered=True))
        if not rows.n or (not store.manifest.erased and are_rising(given)):
            return np.empty(0, np.int64)
        repeats, erased = RepeatCount(), []
        for match in match_ids(Snapshot(store.files, with_salt(store), store.owner), given):
            repeats.note(match)
            erased.append(numbers_of(match.erased))
        repeats.require_none(given, "the fit", "ingest their files")
    if sum(map(len, erased)) == rows.n:
        raise all_erased("the fit")
    return np.sort(np.concatenate(erased))


def _learn(method: Method, rows: Rows, schema: Schema, erased: np.ndarray) -> Learned:
    if not len(erased):
        return method.learn(rows, schema)
    logger.info("Leaving out %d rows whose ids have been deleted", len(erased))
    columns = {name: replace(one, reader=without_rows(one.reader, erased)) for name, one in rows.columns.items()}
    with Rows(columns, executor=rows.executor) as kept:
        return method.learn(kept, schema)


def _store_fit(change: Change, rows: Rows, learned: Learned, method: Method, erased: np.ndarray) -> None:
    encoder, arrays = learned.encoder, learned.encoder.arrays()
    with hold({"the weights": sum(array.nbytes for array in arrays.values())}, "Use fewer bits or features"):
        if isinstance(encoder, NeuralHash) and encoder.has_days:
            change.update(columns=change.draft.manifest.columns | {"days": StoredColumn("float32")})
        if method.n_bits:
            index_first_rows(change, rows, encoder.to_store, erased)
        weights = change.writer.write("weights", arrays)
    change.update(fitted=Fitted(method.params, encoder.spec(), weights, learned.chosen, learned.history))
    if method.blend_neighbours:
        network, manifest = cast(NeuralHash, encoder), change.draft.manifest
        sample, n_before = HeldOutSample(**learned.sample), erased - np.arange(len(erased))
        sample = sample._replace(serials=sample.serials + n_before.searchsorted(sample.serials, "right"))
        sample = lumped(sample, network) if manifest.has_sparse_labels else sample
        with hold_leftovers():
            blend.choose_first_blend(change, sample, blend.loss_for(manifest, network), method.blend_neighbours)


def _encoded(encoder: Encoder, block: Block) -> Encoded:
    return Encoded(*encoder.encode_and_predict(block))


def _listed_answers(
    snapshot: Snapshot, head: Head, network: NeuralHash, deciding: Snapshot | None, finish: Callable, *found: Any
) -> np.ndarray:
    """Answer for some encoded rows and their neighbours. Only a few at a time have an answer for every label."""
    listing, shares = listed_vote(snapshot, head, *found)
    rows, of_network, sums = found[0], 1 - shares.sum(axis=1, keepdims=True), listing.sums(shares)

    def finished(batch: slice) -> np.ndarray:
        answers = network.probabilities(rows.prediction[batch], sums.shape[1]) * of_network[batch]
        return finish(corrected(deciding, rows.codes[batch], answers + sums[batch]))

    return stack(for_batches(finished, list(batches(len(shares), sums.shape[1]))))


def _score_checked(score: Callable[[Matrix], np.ndarray], instances: Matrix) -> np.ndarray:
    require_finite(instances, "instances")
    return score(instances)
