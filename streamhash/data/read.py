"""Open data files, or a frame, as one lazy data set."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial

from streamhash.arrays.blocks import ArrayLike
from streamhash.data.dataset import Dataset, schema_of, store_behind, to_dataset
from streamhash.data.history import all_examples_in, open_data_set, require_stored_ids
from streamhash.data.opening import KeysOf, gather, open_raw, require_ids, select_stored
from streamhash.display import join_names
from streamhash.errors import one_of
from streamhash.formats import Unit, Units, find_units
from streamhash.formats.sources import Paths, Source
from streamhash.schema import Origin, Schema
from streamhash.settings import option
from streamhash.storage.paths import Options, open_files
from streamhash.storage.snapshot import Snapshot
from streamhash.storage.store import HasStore, store_of
from streamhash.tables.examples import Examples
from streamhash.tables.options import VOTES, Names, ReadOptions, ReadState, with_companions

_LISTED_ROLES = ("features", "labels", "ids")


def read(
    path: Paths | ArrayLike,
    *,
    features: Names = None,
    labels: Names = None,
    ids: Names = None,
    bag: Names = None,
    text: Names = None,
    categories: Names = None,
    dates: Names = None,
    exclude: Names = None,
    missing: str = "auto",
    classes: str | None = None,
    tags: str | None = None,
    labels_from: Paths | ArrayLike = None,
    raters: str | None = None,
    weights: str | None = None,
    groups: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    text_ids: bool = False,
    skip_bad_rows: bool = False,
    storage_options: Options = None,
    like: HasStore | Dataset | None = None,
    only: str | Sequence[str] | None = None,
) -> Dataset:
    """Open data files, or a frame, as one lazy data set.

    Arrays and Parquet files of numbers are read in place. All else is parsed now, into one scratch file.

    Parameters
    ----------
    path : path, URL, glob, list of them, or frame
        Files, folders of files, ingested data sets, or a frame of pandas, Polars or Arrow.
    features, labels, ids, bag : name, glob or list of them, optional
        The array or the columns of each role. They are needed only where a file does not use the usual names.
    text, categories, dates : name, glob or list of them, optional
        Columns of these kinds, where the kind that the first rows suggest is not the one meant. A model that is fitted
        on the result remembers the kinds, and takes the raw frame or file.
    exclude : name, glob or list of them, optional
        Columns to set aside. Those that only name or count the rows are set aside anyway, unless `features` has them.
    missing : {"auto", "error", "fill"}, default="auto"
        With "auto", a missing feature is NaN, which the networks for single rows learn from and the other estimators
        refuse. With "error" it makes a bad row. With "fill" it is 0 and has a mark, which any estimator takes.
        That also lets through the rows of a Zarr or HDF5 array that were never stored, as the array's fill value.
    classes : name, optional
        A column with one class in each row. It becomes one-hot labels, named by the sorted classes.
    tags : name, optional
        A column with any number of labels in each row: a list, or text that ";", "|" or "," divides. More than 32
        classes or tags give sparse labels, and there may be a million.
    labels_from : path, URL, glob, list of them, or frame, optional
        Another table that has the labels or the classes. It is joined by `ids`, and its rows with one id are summed.
    raters : name, optional
        The column that says who cast each vote. Only the newest vote of a rater on an item counts. Without
        `labels_from`, each row of `path` is a vote, and repeats the columns of its item.
    weights : name, optional
        The column that says how much each row counts. A count of votes stays a feature too.
    groups : name, optional
        A column of integers or text that says which rows belong together, for `evaluate`. It is no feature unless it
        is named as one.
    separator, decimal, thousands : str, optional
        The marks of a text file, where the file leaves them open.
    encoding : str, default="utf-8"
        The encoding of text files that have no byte order mark.
    header : bool, optional
        Whether the first row of a text file holds names.
    text_ids : bool, default=False
        Whether to read ids as strings even if they look like integers.
    skip_bad_rows : bool, default=False
        Whether to drop bad rows with a warning. By default, the first is an error.
    storage_options : dict, optional
        The settings of an object store, such as its `endpoint`. By default they come from the environment.
    like : fitted estimator or Dataset, optional
        Find the columns by the names that this model was fitted on, or that this data set has, and leave the others
        out. Its labels are not needed, and are read only if `only` lists them.
    only : str or list of str, optional
        What to read: "ids" alone, or "features" with any of "labels" and "ids". One that is absent is an error.
        "ids?" reads the ids if there are any.

    Returns
    -------
    Dataset
        The features, labels and ids as lazy arrays, with the names of their columns.

    Examples
    --------
    >>> import tempfile
    >>> import pandas as pd
    >>> import streamhash as sh
    >>> folder = tempfile.mkdtemp()
    >>> table = pd.DataFrame({"id": range(40), "x": [0, 1] * 20, "label_a": [9, 2] * 20, "label_b": [1, 8] * 20})
    >>> table.to_csv(f"{folder}/monday.csv", index=False)
    >>> data = sh.read(f"{folder}/monday.csv", labels="label_*", ids="id")
    >>> model = sh.BCLDL(n_bits=8).fit(data.features, data.labels, ids=data.ids)
    >>> new = sh.read(pd.DataFrame({"id": [40], "x": [1]}), like=model)
    >>> model.predict(new.features).compute().round(1).tolist()
    [[0.2, 0.8]]
    """
    arguments = dict(locals())
    required = _listed_roles(only)
    options = ReadOptions(**{field.name: arguments[field.name] for field in fields(ReadOptions)})
    usual = _LISTED_ROLES if like is None else ("features", "ids")
    roles = with_companions([role.rstrip("?") for role in required] or usual)
    schema = None if like is None else _schema_like(like, required)
    reading = ReadState.start(options, schema, roles)
    if "labels" in roles:
        units = with_own_votes(find_units(path, options, storage_options), reading)
    else:
        units = find_units(path, replace(options, labels_from=None), storage_options)
    source, store = units.first, None
    select = partial(select_stored, reading=reading, where=str(source))
    if len(units.rows) == 1 and source.format == "store" and not units.votes and groups is None:
        store = open_data_set(open_files(source.location, source.options))
    examples = select(all_examples_in(store.snapshot)) if store and not skip_bad_rows else open_units(units, reading)
    if "labels" in required:
        require_labels(examples, source)
    if "ids" in required:
        require_ids(examples, str(source))
    if like is not None and not isinstance(like, Dataset) and "features" in roles:
        examples.schema.require_suitable(type(like).__name__, bool(schema and schema.bag))
    return to_dataset(examples, store=store, select=select)


def _schema_like(like: HasStore | Dataset, required: list[str]) -> Schema:
    if isinstance(like, Dataset):
        if required == ["ids"] and (store := store_behind(like)):
            require_stored_ids(store.snapshot, "look for")
        return schema_of(like)
    if not hasattr(like, "takes_bags"):
        raise TypeError(f"like must be a fitted streamhash estimator, not {type(like).__name__}.")
    return store_of(like).snapshot.schema


def _listed_roles(only: str | Sequence[str] | None) -> list[str]:
    if only is None:
        return []
    roles = [one_of("only", role, *_LISTED_ROLES, "ids?") for role in ([only] if isinstance(only, str) else only)]
    if "features" not in roles and set(roles) != {"ids"}:
        raise ValueError(f"only must include 'features', or be 'ids' alone, but is {only!r}.")
    return roles


def with_own_votes(units: Units, reading: ReadState) -> Units:
    """Take long tables, which have a row for each vote with its rater and its item's columns, for both sides."""
    if units.votes or not reading.raters or any(unit[0].format == "store" for unit in units.rows):
        return units
    is_long = reading.options.raters or any(_has_raters(unit, reading) for unit in units.rows)
    return Units(units.rows, units.rows) if is_long else units


def _has_raters(unit: Unit, reading: ReadState) -> bool:
    """A model that has learned from raters also takes tables of plain labels."""
    try:
        open_raw(unit, replace(reading.with_options(groups=reading.raters), roles=("groups",), side=VOTES), stream=True)
    except ValueError:
        return False
    return True


def open_units(
    units: Units, reading: ReadState, keys_of: KeysOf | None = None, store: Snapshot | None = None
) -> Examples:
    """Open units, and report their bad rows. See `gather`. A join leaves out the erased ids of the empty `store`."""
    if units.votes:
        from streamhash.data.votes import join_votes  # DuckDB is slow to import

        vote_keys = [key for unit in units.votes for key in keys_of(unit, None) or ()] if keys_of else []
        items = join_votes(units, reading, store, units.votes, keys_of=keys_of).only_items()
        examples = replace(items, origin=Origin(tuple(dict.fromkeys([*items.origin.files, *vote_keys]))))
    else:
        examples = gather(units.rows, reading, keys_of)
    reading.bad_rows.report()
    # Asking for groups must not change which rows there are, so none may be dropped just for lacking one.
    schema = examples.schema
    name = schema.groups.name if schema.groups else None
    needed_anyway = [*(schema.features.columns if schema.features else ()), schema.ids and schema.ids.name]
    if name and name not in needed_anyway and (n_without := reading.bad_rows.n_dropped_for(name)):
        raise ValueError(
            f"The {examples.n_rows + n_without:,} rows that were read are not the {examples.n_rows:,} that have a "
            f"value of {name!r}. Give each row one, and mend or remove the rows that "
            f"{option('skip_bad_rows', True)} drops."
        )
    return examples


def require_labels(examples: Examples, source: Source) -> None:
    if examples.labels is not None:
        return
    if source.format == "store":
        advice = f"Ingest its files again with {option('labels')} and {option('overwrite', True)}."
    else:
        advice = f"Name them with {option('labels')}, {option('classes')}, {option('tags')} or {option('labels_from')}."
    columns = f" Its columns are {join_names(examples.features.names)}." if examples.features.names else ""
    raise ValueError(f"Found no labels in {source}. {advice}{columns}")
