"""The scikit-learn face of a `Model`: parameters, checks of arguments and help, and then one call each."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, cast

import numpy as np

from streamhash.arrays.blocks import ArrayLike, Result
from streamhash.data.inputs import examples_to_fit, new_examples, settled
from streamhash.display import Facts, as_html, as_text, columns_in_words
from streamhash.errors import ConflictError, share, whole_number
from streamhash.estimators.sklearn_bases import BaseEstimator, TransformerMixin, derive_from_sklearn
from streamhash.index.hamming import FollowingIndex, HammingIndex
from streamhash.index.rows import MAX_BITS, n_words
from streamhash.index.upkeep import History, StoredRows, keys_of
from streamhash.model.model import Learn, Method, Model, Voters
from streamhash.model.sync import Synced, refit, sync
from streamhash.schema import Features
from streamhash.storage.change import Admission
from streamhash.storage.manifest import Check
from streamhash.storage.paths import Location, Options, open_files
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import Store, store_of
from streamhash.tables.options import ReadOptions

if TYPE_CHECKING:
    import pandas as pd
    from sklearn.utils import Tags

    from streamhash.data.dataset import Added, Dataset
    from streamhash.formats.sources import Paths

Seed = int | np.random.Generator | np.random.RandomState | None
Estimator = TypeVar("Estimator", bound="StoredEstimator")


def generator(random_state: Seed) -> np.random.Generator:
    """Return a generator for any `random_state` that scikit-learn would take."""
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state)
    return np.random.default_rng(whole_number("random_state", random_state, 0))


def number_or_auto(name: str, value: object) -> int | None:
    """Return a parameter as a positive int, or None if it is "auto"."""
    if isinstance(value, str) and value != "auto":
        raise ValueError(f"{name} must be a whole number or 'auto', but is {value!r}.")
    return None if isinstance(value, str) else whole_number(name, value, 1)


class StoredEstimator(History, BaseEstimator):
    """An estimator whose whole fitted state lies in a store.

    A subclass says which kind of labels it learns, and in `_learner` how it learns its encoder.
    """

    random_state: Seed
    takes_bags: ClassVar[bool] = False  # whether an example is a bag of instances, and not a single row
    takes_gaps: ClassVar[bool] = False  # whether it learns from the gaps of a table as they are
    _label_kind: ClassVar[str]
    _pinned: frozenset[str] | None = None  # the attributes that were set after the last fit, load or save

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_store":
            super().__setattr__("_pinned", frozenset())
        elif self._pinned is not None:
            super().__setattr__("_pinned", self._pinned | {name})

    def _learner(self) -> tuple[Learn, int]:
        """Refuse bad parameters. Return what learns the encoder from rows, and about how many passes that makes."""
        raise NotImplementedError

    def _method(self) -> Method:
        """Check the parameters, and say how they ask for a model to be fitted."""
        generator(self.random_state)
        return Method(self._stored_class().__name__, self._stored_params(), *self._learner())

    @classmethod
    def _stored_class(cls) -> "type[StoredEstimator]":
        """Return the class that `load` will make: this one, or the one that a user's derives from."""
        return next(base for base in cls.__mro__ if base.__module__ == "streamhash")

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: one.default for name, one in signature(cls._stored_class()).parameters.items()}

    def _stored_params(self) -> dict[str, Any]:
        return {name: _as_json(getattr(self, name)) for name in sorted(self._defaults()) if hasattr(self, name)}

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        derive_from_sklearn()
        return as_text(super().__repr__(N_CHAR_MAX), self._facts())

    def _repr_html_(self) -> str:
        from sklearn.utils import estimator_html_repr

        facts = self._facts()
        return as_html(super().__repr__(), facts) if facts else estimator_html_repr(self)

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        """scikit-learn's own, which a notebook prefers, would pass over `_repr_html_`."""
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _facts(self) -> Facts:
        """Describe the model from its commit alone, so that no file is read."""
        if not self.__sklearn_is_fitted__():
            return {}
        model, facts = self._model, {}
        manifest, schema, files = model.manifest, model.schema, model.store.files
        if manifest.n_bits:
            facts["bags" if schema.bag else "rows"] = f"{manifest.size:,}, as codes of {manifest.n_bits} bits"
        facts["features"] = self._features.in_words()
        facts["labels"] = columns_in_words(schema.n_labels, schema.label_names)
        facts["store"] = "none, so the model is in memory" if files.in_memory else files.location
        return facts | {"commit": str(manifest.number)}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_store")

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.required = tags.target_tags.multi_output = True
        tags.target_tags.single_output = False
        if self.takes_bags:
            tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    @property
    def _opened(self) -> Store:
        if not hasattr(self, "_store"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit, or load a stored model.")
        return self._store

    @property
    def _model(self) -> Model:
        return Model(self._opened)

    @property
    def _features(self) -> Features:
        return cast(Features, self._model.schema.features)

    def _fit(self, store: Store, X: ArrayLike, y: ArrayLike, ids: ArrayLike = None, weights: ArrayLike = None) -> Self:
        method = self._method()
        examples = examples_to_fit(X, y, ids, weights, self._label_kind, self.takes_bags, self.takes_gaps)
        self._store = Model.fit(store, examples, method).store
        return self

    def _adopt(self, store: Store, snapshot: Snapshot) -> None:
        """Take on the parameters of a generation, or their defaults, apart from those that the user has set since."""
        cls, kind = self._stored_class(), snapshot.manifest.kind
        if kind != cls.__name__:
            raise ConflictError(f"{store.files.location} now holds a {kind}, not a {cls.__name__}. Load it afresh.")
        stored = Model.open(store, snapshot).fitted.params
        for name, default in self._defaults().items():
            if name not in (self._pinned or ()):
                super().__setattr__(name, stored.get(name, default))

    def _moved_on(self, earlier: Snapshot) -> None:
        if self._store.snapshot.manifest.generation != earlier.manifest.generation:
            self._adopt(self._store, self._store.snapshot)

    def save(self, store: Location, *, overwrite: bool = False, storage_options: Options = None) -> Self:
        """Write a copy of the model, which it uses from then on.

        Parameters
        ----------
        store : path or URL
            Where to write the copy.
        overwrite : bool, default=False
            Whether to replace a store that is already there. If not, that is a `FileExistsError`.
        storage_options : dict, optional
            The settings of an object store, such as its `endpoint`. By default they come from the environment.

        Returns
        -------
        self
            The model, which now lives in the copy.
        """
        fitted = replace(self._model.fitted, params=self._stored_params())
        self._store = Model.open(self._opened.copy(store, overwrite, storage_options, fitted=fitted)).store
        return self

    def refit(self, data: "Dataset | Location", *, force: bool = False, storage_options: Options = None) -> Self:
        """Learn again from the model's data set, in one commit. The old model goes on serving until then.

        The parameters, the columns and their options, the ids, the keys and `checks_` stay. Rows whose ids were deleted
        from the model stay out. If rows were added or replaced in the model alone, this raises a `ValueError` that says
        how to make the data set agree.

        Parameters
        ----------
        data : Dataset, path or URL
            The data set. Its newest commit is used.
        force : bool, default=False
            Whether to go ahead even if the model would be clearly worse on the stored rows that stay as they are.
        storage_options : dict, optional
            The settings of the object store that has it.

        Returns
        -------
        self
            The model, which now uses what it has learned anew.
        """
        from streamhash.data.dataset import files_of  # Dask's arrays would slow the start of every query

        voters_of = self._voters if isinstance(self, IndexedEstimator) and not force else None
        self._store = refit(self._opened, files_of(data, storage_options), self._method(), voters_of).store
        return self

    @property
    def commit_(self) -> int:
        """The number of the commit that the model uses. It goes up with each change to the store."""
        return self._model.manifest.number

    @property
    def n_features_in_(self) -> int:
        """The number of features that the model was fitted on, after text and categories were hashed."""
        return self._features.width

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features. The attribute is present only if they had names."""
        if self._features.names is None:
            raise AttributeError("The features that this model was fitted on had no names.")
        return np.array(self._features.names, object)

    @property
    def label_names_(self) -> list[str] | None:
        """The names of the labels, in the order of a prediction's columns, or None if they had none."""
        return self._model.schema.label_names


class CodeNames:
    """A transformer whose output is codes."""

    def _code_length(self) -> int:
        raise NotImplementedError

    def get_feature_names_out(self, input_features: ArrayLike = None) -> np.ndarray:
        """Name the columns that `transform` gives, for scikit-learn's `set_output`.

        Parameters
        ----------
        input_features : list of str, optional
            If they are given, they must be the names of the features of the fit.

        Returns
        -------
        array of str
            A name for each 64-bit word of a code.
        """
        from sklearn.base import OneToOneFeatureMixin

        words = range(n_words(self._code_length()))
        OneToOneFeatureMixin.get_feature_names_out(self, input_features)  # which checks them
        return np.array([f"{type(self).__name__.lower()}{word}" for word in words], object)


class IndexedEstimator(TransformerMixin, StoredEstimator, StoredRows, CodeNames):
    """An estimator that keeps the code and the labels of every row, and predicts from Hamming neighbours.

    A subclass has the parameter `n_bits`, and says in `_voters` which rows a prediction uses.
    """

    n_bits: int
    recall: float | Literal["auto"] = 1.0  # also for a subclass or a pickle that lacks the parameter
    _max_bits: ClassVar[int] = MAX_BITS

    def _voters(self, model: Model) -> Voters:
        raise NotImplementedError

    def _recall(self) -> float | Literal["auto"]:
        return share("recall", self.recall)

    def _method(self) -> Method:
        n_bits = whole_number("n_bits", self.n_bits, 1, self._max_bits)
        self._recall()
        return super()._method()._replace(n_bits=n_bits)

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        ids: ArrayLike = None,
        store: Location | None = None,
        overwrite: bool = False,
        storage_options: Options = None,
    ) -> Self:
        """Learn how to turn rows into codes, and index every row.

        Parameters
        ----------
        X : array of shape (n_rows, n_features), or frame
            The features, dense or sparse, in memory or on disk. A frame may have text, categories and dates.
        y : array of shape (n_rows, n_labels)
            The label distributions, as shares, percentages or counts.
        ids : array of integers or strings, optional
            Each names one row. By default, ids count up from 0.
        store : path or URL, optional
            Where to keep the model. Without it, the model lives in memory.
        overwrite : bool, default=False
            Whether to replace a store that is already there. If not, that is a `FileExistsError`.
        storage_options : dict, optional
            The settings of an object store, such as its `endpoint`. By default they come from the environment.

        Returns
        -------
        self
            The fitted model.
        """
        return self._fit(Store.create(open_files(store, storage_options), overwrite), X, y, ids)

    def add(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike = None,
        ids: ArrayLike = None,
        key: str | None = None,
        replace: bool = False,
        force: bool = False,
    ) -> int:
        """Index more rows in one commit. The encoder stays as it is.

        An id names one row, so one that the model has is refused. One that was deleted is allowed again. In a model
        with a network, the rows may have new classes or tags.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            The features of the new rows.
        y : array of shape (n_rows, n_labels) or (n_rows,)
            Their labels.
        sample_weight : array of shape (n_rows,), optional
            For a network, how much each row counts, on the scale of the fit's weights. By default it is 1.
        ids : array of integers or strings, optional
            They are needed if the fit had ids.
        key : str, optional
            A name for the change. Repeating it does nothing and returns 0.
        replace : bool, default=False
            Whether to drop the older rows that have these ids.
        force : bool, default=False
            Whether to go ahead even if the model would be clearly worse on the stored rows that stay as they are.

        Returns
        -------
        int
            The number of rows that were added.

        Raises
        ------
        RejectedChangeError
            If the model would be clearly worse, and `force` is false. Nothing is changed.
        """
        model = self._model
        examples, voters = new_examples(model.schema, X, y, ids, sample_weight, model.name), self._voters(model)
        with model.change("add") as change:
            admission = Admission("the addition", replace, reviving=True)
            n_rows = model.append(change, examples, voters, admission, keys_of(key))
            return n_rows if model.commit(change, voters, force, sample_weight is not None) else 0

    def _delete(self, ids: ArrayLike, keys: list[str]) -> int:
        model = self._model
        return model.store.delete(ids, keys, partial(model.follow_rows, self._voters(model)))

    def add_files(
        self,
        paths: "Paths",
        *,
        replace: bool = False,
        force: bool = False,
        storage_options: Options = None,
        **options: Any,
    ) -> "Added":
        """Index the rows of the files that the model does not have yet, so that a rerun adds nothing twice.

        Each file is one commit, and is known by its content. One that has changed since it went in is a `ValueError`,
        raised after the others are in. Rows whose ids were deleted are left out. Columns go by their names in the fit.

        Parameters
        ----------
        paths : path, URL, glob or list of them
            Files, folders of files, or ingested data sets, which stand for the files that they came from.
        replace : bool, default=False
            Whether to drop the older rows that have the same ids, and to take files that have changed.
        force : bool, default=False
            Whether to go ahead even if the model would be clearly worse on the stored rows that stay as they are.
        storage_options : dict, optional
            The settings of the object store that has the files.
        **options
            How to parse the files, as for `read`: `labels`, `ids`, `separator` and so on.

        Returns
        -------
        Added
            The numbers of rows and files that were added, and of files that were skipped.
        """
        from streamhash.model.files import add_files  # the parsers would slow the start of every query

        read_options = ReadOptions.passed_to("add_files", options)
        return add_files(self._opened, paths, read_options, storage_options, self._voters(self._model), replace, force)

    def sync(self, data: "Dataset | Location", *, force: bool = False, storage_options: Options = None) -> Synced:
        """Take in whatever an ingested data set has gained, corrected or lost, in one commit. A rerun does nothing.

        The time follows the changes, and not the size of the model. A model that was not fitted on the data set itself
        is compared with it in full the first time, by id. Rows that were changed in the model alone stay so, with a
        warning. Another data set than the model's is a `ValueError`.

        Parameters
        ----------
        data : Dataset, path or URL
            The data set. Its newest commit is used.
        force : bool, default=False
            Whether to go ahead even if the model would be clearly worse on the stored rows that stay as they are.
        storage_options : dict, optional
            The settings of the object store that has it.

        Returns
        -------
        Synced
            The numbers of rows that were added, replaced and deleted.
        """
        from streamhash.data.dataset import files_of

        return sync(self._opened, files_of(data, storage_options), self._voters(self._model), force)

    def predict(self, X: ArrayLike) -> Result:
        """Predict the labels of each row from its nearest stored rows.

        Parameters
        ----------
        X : array of shape (n_rows, n_features), frame or path
            The rows to ask about, dense or sparse. Columns go by name if they have any, and are treated as in the fit.

        Returns
        -------
        array of shape (n_rows, n_labels)
            A Dask array if X is lazy, and else a NumPy array.
        """
        model = self._model
        return model.predict(X, self._voters(model))

    def transform(self, X: ArrayLike) -> Result:
        """Turn rows into codes.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            The features.

        Returns
        -------
        array of uint64, of shape (n_rows, ⌈n_bits / 64⌉)
            A Dask array if X is lazy, and else a NumPy array.
        """
        return self._model.encode(X)

    def _code_length(self) -> int:
        return self._model.manifest.n_bits

    def kneighbors(
        self, X: ArrayLike, n_neighbors: int | None = None, *, allowed: ArrayLike = None
    ) -> tuple[Result, Result]:
        """Find each row's nearest stored rows: nearest first, and then in order of addition.

        Parameters
        ----------
        X : array of shape (n_rows, n_features)
            The features.
        n_neighbors : int, optional
            How many to find. By default, as many as a prediction uses.
        allowed : array of ids, optional
            Only the rows with these ids count.

        Returns
        -------
        distances : array of shape (n_rows, n_neighbors)
            The number of bits in which each neighbour's code differs from the row's.
        ids : array of shape (n_rows, n_neighbors)
            The ids of the neighbours. Both are Dask arrays if X is lazy.
        """
        model = self._model
        k = self._voters(model).searched if n_neighbors is None else whole_number("n_neighbors", n_neighbors, 1)
        recall = self._recall()
        distances, ids = model.neighbors(X, k, allowed, 1.0 if recall == "auto" else recall)
        return distances, ids

    def get(self, ids: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Look up stored rows. Where several share an id, this gives the newest.

        Parameters
        ----------
        ids : array of any shape
            The ids, such as those from `kneighbors`.

        Returns
        -------
        codes, labels : NumPy arrays with one more axis than `ids`
            The labels are normalised.
        """
        codes, labels = self._model.get(ids, ["codes", "labels"])
        return codes, labels

    def refresh(self) -> None:
        """Move to the newest commit, with the encoder and the rows together. Queries under way are not disturbed.

        A refit brings its parameters along, apart from those that you have set since you loaded the model.
        """
        store = self._opened
        newest = store.newest()
        if newest.manifest.generation != store.snapshot.manifest.generation:
            self._adopt(store, newest)
        store.move_to(newest)

    @property
    def index_(self) -> HammingIndex:
        """A read-only index of the stored rows, which follows the model and is searched by codes from `transform`."""
        store_of(self)  # an estimator that is not fitted has no index
        return FollowingIndex(self)

    @property
    def checks_(self) -> "pd.DataFrame":
        """A frame of how the model did on a sample of each of the last 100 additions, the oldest first.

        The columns are the addition's `commit`, `time` and `rows`; how many were `sampled`; their mean `loss` and its
        `standard_error`; the `held_out_loss` of the fit, if it has one; the `usual_loss` that it was judged against;
        and whether it `fell` clearly. The loss is the KL divergence, or for label sets the cross-entropy of a label.
        """
        import pandas as pd

        frame = pd.DataFrame(list(self._model.manifest.checks), columns=list(Check._fields))
        frame["time"] = pd.to_datetime(frame["time"], utc=True)
        return frame.astype({"held_out_loss": float, "usual_loss": float, "fell": bool})


def fit_files(
    estimator: "Estimator | Callable[[Dataset], Estimator]",
    paths: "Paths | ArrayLike",
    *,
    store: Location | None = None,
    overwrite: bool = False,
    storage_options: Options = None,
    **options: Any,
) -> Estimator:
    """Fit an estimator on data files, and note them so that its `add_files` skips them.

    A store that cannot be written is refused before any file is parsed.

    Parameters
    ----------
    estimator : estimator or callable
        The estimator to fit, or a function that is given the `Dataset` and returns one.
    paths : path, URL, glob, list of them, or frame
        Files, folders of files, ingested data sets, or a frame, which cannot be noted.
    store : path or URL, optional
        Where to keep the model. Without it, the model lives in memory.
    overwrite : bool, default=False
        Whether to replace a store that is already there. If not, that is a `FileExistsError`.
    storage_options : dict, optional
        The settings of an object store, for the files and the store alike.
    **options
        How to parse the files, as for `read`: `labels`, `ids`, `text`, `labels_from` and so on.

    Returns
    -------
    estimator
        The same estimator, fitted.

    Examples
    --------
    >>> import tempfile
    >>> import pandas as pd
    >>> import streamhash as sh
    >>> folder = tempfile.mkdtemp()
    >>> table = pd.DataFrame({"id": range(40), "x": [0, 1] * 20, "label_a": [9, 2] * 20, "label_b": [1, 8] * 20})
    >>> table.to_csv(f"{folder}/monday.csv", index=False)
    >>> model = sh.fit_files(sh.BCLDL(n_bits=8), folder, labels="label_*", ids="id")
    >>> model.add_files(folder)
    Added(rows=0, files=0, skipped=1)
    """
    from streamhash.data.dataset import to_dataset
    from streamhash.model.files import open_to_fit

    if isinstance(estimator, type) or not (isinstance(estimator, StoredEstimator) or callable(estimator)):
        raise TypeError(f"estimator must be a streamhash estimator, such as RidgeHashLDL(), but is {estimator!r}.")
    read_options = ReadOptions.passed_to("fit_files", options)
    if isinstance(estimator, StoredEstimator) and not estimator.takes_gaps and read_options.missing == "auto":
        read_options = replace(read_options, missing="error")  # so that a gap is a bad row, which has a line
    created = Store.create(open_files(store, storage_options), overwrite)
    examples = open_to_fit(created, paths, read_options, storage_options)
    model: Any = estimator if isinstance(estimator, StoredEstimator) else estimator(to_dataset(examples))
    examples.schema.require_suitable(type(model).__name__, model.takes_bags)
    method = model._method()
    model._store = Model.fit(created, settled(examples, model._label_kind), method).store
    return model


def restore(cls: type[Estimator], store: Store) -> Estimator:
    """Return an estimator of a class, for the model in a store."""
    estimator = cls()
    estimator._adopt(store, store.snapshot)
    estimator._store = store
    return estimator


def check_params(estimator: StoredEstimator) -> None:
    """Refuse bad parameters without a fit."""
    estimator._method()


def _as_json(value: object) -> Any:
    """A random generator is of no use after the fit, so it becomes None."""
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
