"""Whatever a user passes to an estimator, as examples. Parsers are imported only for a raw frame or a path."""

import os
from dataclasses import replace

import numpy as np

from streamhash.arrays.bags import as_instances
from streamhash.arrays.blocks import ArrayLike, as_features, is_instance
from streamhash.arrays.inputs import as_matrix, as_pandas, column_names, is_frame, lineage_of, require_same_rows
from streamhash.arrays.labels import (
    class_reader,
    classes_as_labels,
    distinct_labels,
    extended,
    require_within_limit,
    tag_reader,
    typed_classes,
)
from streamhash.arrays.readers import Reader, with_gaps_filled
from streamhash.data.bags import as_bag_reader, from_bags, schema_of_instances
from streamhash.display import join_names
from streamhash.runtime import progress
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows
from streamhash.schema import CLASSES, DISTRIBUTIONS, SETS, Class, Features, Labels, Schema, not_among
from streamhash.tables.examples import Examples, features_in, no_features


def examples_to_fit(
    X: ArrayLike, y: ArrayLike, ids: ArrayLike, weights: ArrayLike, kind: str, bags: bool, gaps: bool
) -> Examples:
    """Return the rows or the bags of a fit, for an estimator that learns this kind of labels. See `settled`."""
    if y is None:
        raise TypeError("labels must be an array, not NoneType.")
    require_same_rows(X=X, y=y, ids=ids, sample_weight=weights)
    reader, named_kind = tag_reader(y) if kind != DISTRIBUTIONS else None, SETS
    if reader is None and kind == CLASSES:
        reader, named_kind = class_reader(y), CLASSES
    classes = () if reader is None else _sorted_classes(reader)
    rows = rows_to_fit(X, y, bags, gaps)
    if reader is None:
        return settled(rows.with_arrays(y, ids, weights), kind)
    if not classes and named_kind == SETS:
        raise ValueError("No row of the labels has a tag.")
    rows = rows.with_arrays(classes_as_labels(reader, classes), ids, weights)
    labels = Labels(len(classes), tuple(map(str, classes)), named_kind, classes=classes, are_tags=named_kind == SETS)
    return rows.with_schema(labels=labels)


def rows_to_fit(X: ArrayLike, y: ArrayLike, bags: bool, gaps: bool) -> Examples:
    """Return the features for an estimator, which may take bags or gaps. An array that a user has made has no gaps.

    A frame of plain numbers is taken whole, and any other by the kinds of its columns.
    """
    if isinstance(X, Examples):
        return X
    if bags and not _is_named(X):
        return from_bags(X)
    if not bags:
        try:
            rows = Examples.from_arrays(X)
            return rows.with_gaps(gaps) if is_frame(X) or not gaps else rows
        except TypeError:
            if not _is_named(X):
                raise
    import pandas as pd

    from streamhash.data.opening import open_frame

    rows = open_frame(X, bags, gaps, column_names(y) or [getattr(y, "name", "")])
    if rows.ids:  # the bags come in the order of their first rows, which labels that name them must have too
        require_same_rows(bags=pd.Series(0, rows.ids.read(0, rows.n_rows)), y=y)
    return rows.only(["features"])


def settled(examples: Examples, kind: str) -> Examples:
    """Settle the kind of the labels. To a classifier, any but one class in each row are label sets."""
    labels = examples.schema.labels
    if not (labels and labels.column and labels.names) or kind == DISTRIBUTIONS:
        return examples.with_kind(SETS if kind == CLASSES else kind)
    classes = labels.names if labels.classes and isinstance(labels.classes[0], str) else typed_classes(labels.names)
    return examples.with_kind(SETS if labels.are_tags else kind, classes)


def _sorted_classes(reader: Reader) -> tuple[Class, ...]:
    with Rows({"labels": Column(reader)}) as rows, progress.hidden():
        found = _united(set(), rows.reduce(lambda block: set(distinct_labels(block)[0]), ["labels"], _united))
    texts, numbers = {one for one in found if isinstance(one, str)}, {one for one in found if not isinstance(one, str)}
    if texts and numbers:
        raise ValueError(
            f"The classes are partly text, such as {min(texts)!r}, and partly numbers, such as {min(numbers)!r}. "
            "Convert them to one kind."
        )
    return tuple(sorted(texts)) or tuple(sorted(numbers))


def _united(first: set[Class], second: set[Class]) -> set[Class]:
    first |= second
    require_within_limit(len(first), "the labels")
    return first


def new_examples(
    schema: Schema, X: ArrayLike, y: ArrayLike, ids: ArrayLike, weights: ArrayLike, owner: str
) -> Examples:
    """Return new rows with the columns of a fitted model, which errors call the `owner`."""
    assert schema.features and schema.labels  # noqa: PT018
    require_same_rows(X=X, y=y, ids=ids, sample_weight=weights)
    reader = features_for(schema, X, "the new rows", owner).reader
    features = features_in(reader) if schema.features.are_plain else schema.features
    labels, of_labels = labels_for(schema, y, "the new rows")
    rows = Examples(Schema(features, bag=schema.bag), reader).with_arrays(of_labels, ids, weights)
    return rows.with_schema(labels=labels)


def features_for(schema: Schema, X: ArrayLike, name: str, owner: str) -> Column:
    """Return the rows or the bags of a query. Where both sides have names, columns are matched by name."""
    own = schema.features
    assert own
    if schema.bag:
        bags = _parse(schema, X) if _is_paths(X) or is_frame(X) else as_bag_reader(X, own.names)
        made_as = schema_of_instances(X).features
        own.require_fit(bags.shape[1], "the bags", owner, None if made_as is None or made_as.are_plain else made_as)
        return Column(bags, as_instances)
    reader = _plain_rows(schema, own, X) if own.are_plain else _treated_rows(schema, own, X, name)
    own.require_fit(reader.shape[1], name, owner)
    return Column(reader, as_features)


def _plain_rows(schema: Schema, own: Features, X: ArrayLike) -> Reader:
    if not _is_paths(X):
        try:
            return as_matrix(X, "features", own.names)
        except (TypeError, ValueError) as error:
            from streamhash.tables.frames import has_vectors

            if not _is_named(X) or not (isinstance(error, TypeError) or has_vectors(X)):
                raise
    return _parse(schema, X)


def _treated_rows(schema: Schema, own: Features, X: ArrayLike, name: str) -> Reader:
    """Hash and fill a raw frame, a file or an array with gaps, as the model's own rows were."""
    if not own.are_numbers and is_instance(X, "pandas", "Series") and X.name in own.columns:
        X = X.to_frame()
    if _is_paths(X) or (is_frame(X) and (not own.are_numbers or _is_named(X))):
        try:
            return _parse(schema, X)
        except OSError as error:
            if not own.text or not isinstance(X, str | list | tuple):
                raise
            advice = f"Strings are taken as paths. Pass texts in a frame with the columns {join_names(own.columns)}."
            raise type(error)(f"{error} {advice}") from None
    reader = as_matrix(X, "features", list(own.numbers or ()) if own.are_numbers else None)
    made_as = lineage_of(X).schema.features
    if made_as and not made_as.are_plain:
        return Examples(Schema(made_as), reader).conform(schema, name).features
    return with_gaps_filled(reader) if own.are_numbers and reader.shape[1] == own.n_numbers else reader


def _is_paths(X: ArrayLike) -> bool:
    return isinstance(X[0] if isinstance(X, list | tuple) and X else X, str | os.PathLike)


def _is_named(X: ArrayLike) -> bool:
    """Say whether a value is a frame in memory whose columns have names."""
    if is_instance(X, "pandas", "DataFrame"):
        return column_names(X) is not None
    return is_frame(X) and hasattr(type(X), "__arrow_c_stream__")


def _parse(schema: Schema, X: ArrayLike) -> Reader:
    from streamhash.data.opening import open_queries

    return open_queries(X, schema)


def classes_for(schema: Schema, y: ArrayLike) -> Reader | None:
    """Return a class or a list of tags for each row, if the model's labels have names and y is no table of them.

    If the model was fitted on a column of classes, they are spelled as that was, and may lie in a raw frame.
    """
    labels = schema.labels
    if labels is None or not (labels.column or labels.classes):
        return None
    tags = tag_reader(y, labels.are_tags) if labels.kind == SETS else None
    if labels.column and (_is_named(y) or tags or (not is_frame(y) and np.ndim(y) == 1)):
        from streamhash.tables.frames import column_of_classes

        y = column_of_classes(y, labels)
        tags = tag_reader(y, labels.are_tags) if labels.kind == SETS else None
    return tags or class_reader(y)


def labels_for(schema: Schema, y: ArrayLike, name: str | None) -> tuple[Labels, Reader]:
    """Return a fitted model's labels with any new classes or tags after them, and a reader of y in that order.

    Given a `name` for the rows, the number of their labels is checked.
    """
    labels, carried = schema.labels, lineage_of(y).schema
    assert labels
    if classes := classes_for(schema, y):
        known = (labels.names if labels.column else labels.classes) or ()
        new = sorted(set(_sorted_classes(classes)).difference(known)) if labels.can_grow else []
        if new and isinstance(new[0], str) != isinstance(known[0], str):
            raise ValueError(
                f"The labels have the class {new[0]!r:.60}, but the model's classes are of another type, such as "
                f"{known[0]!r:.60}. Convert them."
            )
        return extended(labels, list(map(str, new)), "the labels"), classes_as_labels(classes, [*known, *new])
    if labels.can_grow and carried.labels and carried.labels.column:
        rows = Examples(carried, no_features(0), as_matrix(y, "labels")).with_labels_after(labels, "the labels")
        assert rows.labels
        return extended(labels, (rows.schema.label_names or [])[labels.count :], "the labels"), rows.labels
    reader = as_matrix(y, "labels", schema.label_names)
    if reader.sparse and labels.kind == SETS and not labels.names and reader.shape[1] > labels.count:
        require_within_limit(reader.shape[1], "the labels")
        labels = replace(labels, count=reader.shape[1])
    if name:
        labels.require_fit(reader.shape[1], name)
    if labels.names and reader.names:
        _refuse_new_labels(schema, y)
    return labels, reader


def _refuse_new_labels(schema: Schema, y: ArrayLike) -> None:
    """Refuse labels that the model lacks, since leaving one out changes the shares of the others.

    The features, the ids and columns of text do not count, as one frame may be given for both X and y.
    """
    known = [*(schema.label_names or ()), *(schema.features.columns if schema.features else ())]
    known += [(column and column.name) or "" for column in (schema.ids, schema.weights)]
    columns = column_names(y) or []
    if is_frame(y):
        columns = [str(name) for name, dtype in as_pandas(y, "labels").dtypes.items() if dtype.kind in "biuf"]
    if unknown := not_among(columns, known):
        raise ValueError(
            f"The labels have columns that the model lacks: {join_names(unknown)}. If they are labels, fit the model "
            "again. If not, pass only the columns in model.label_names_."
        )
