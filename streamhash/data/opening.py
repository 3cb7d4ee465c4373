"""Open units of files by their formats, with their columns in order and treated, and gather them into one data set."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from streamhash.arrays.bags import BagReader
from streamhash.arrays.blocks import ArrayLike
from streamhash.arrays.inputs import column_names, in_order, is_frame
from streamhash.arrays.labels import are_label_sets, dense_if_few, extended, require_within_limit
from streamhash.arrays.readers import Flattened, ParsedRows, Reader
from streamhash.data.history import all_examples_in, open_data_set
from streamhash.data.spool import Spool
from streamhash.display import join_names
from streamhash.errors import warnings_held_back
from streamhash.formats import Unit, find_units, parse_unit
from streamhash.formats.sources import Paths
from streamhash.schema import CELL_KINDS, INT64, Field, Origin, Schema, folded, not_among
from streamhash.settings import option
from streamhash.storage.paths import open_files
from streamhash.tables.bad_rows import BadRowLog, checked_batches
from streamhash.tables.examples import Batch, EmptyFileError, Examples, Stream, features_in
from streamhash.tables.options import NO_OPTIONS, ONLY_FEATURES, ROLE_OF_OPTION, Names, ReadOptions, ReadState, Survey
from streamhash.tables.roles import match_names

# Gives the keys by which a store notes a unit, also from its rows if it has any of its own. None leaves the unit out.
KeysOf = Callable[[Unit, Examples | None], list[str] | None]

_SURVEYED_FORMATS = ("csv", "parquet", "jsonl", "frame")  # the others declare what they hold
_FIRST_LABELS = 1000  # so many rows of an array show whether its labels are sets


def open_raw(unit: Unit, reading: ReadState, stream: bool = False) -> Examples | Stream:
    """Open a unit with its columns in the settled order. `stream` asks for a stream where a format could be either."""
    source = unit[0]
    if source.format == "store":
        stored = all_examples_in(open_data_set(open_files(source.location, source.options)).snapshot)
        return select_stored(stored, reading, str(source))
    opened = parse_unit(unit, reading, stream)
    if isinstance(opened, Stream):
        return opened.conform(reading.schema) if reading.schema else opened
    return _conform(opened, reading, str(source))


def _conform(examples: Examples, reading: ReadState, where: str) -> Examples:
    """Give arrays the settled columns, or if there are none, fill their gaps if the options say so."""
    features = examples.schema.features
    if features and features.are_plain:
        reading.require_same_gaps()
        if reading.schema and reading.is_of_examples:
            reading.schema.refuse_new_features(features.numbers, where)
        if reading.fills and not reading.schema:
            return examples.made_as(replace(features, missing="fill"))
    if reading.schema:
        return examples.conform(reading.schema, where)
    return examples.with_gaps(reading.allows_gaps and not examples.schema.bag)


def open_unit(unit: Unit, reading: ReadState, stream: bool = False) -> Examples | Stream:
    """Open a unit as features and labels. If it has classes, the reading must know them: see `find_classes`."""
    opened = open_raw(unit, reading, stream)
    features, labels = opened.schema.features, opened.schema.labels
    # These need Arrow, which is slow to import.
    if isinstance(opened, Stream) and ((features and not features.are_plain) or (labels and labels.column)):
        from streamhash.tables.classes import with_labels
        from streamhash.tables.features import treat

        return treat(with_labels(opened) if labels and labels.column else opened, partial(_look_into, unit, reading))
    if isinstance(opened, Examples) and labels and opened.labels and len(opened.labels.shape) == 1:
        from streamhash.tables.classes import label_reader

        return replace(opened, labels=label_reader(opened.labels, labels, str(unit[0])))
    return opened


def open_stream(unit: Unit, reading: ReadState) -> Stream:
    """Open a unit as batches of good rows. A file of corrections is told by its schema, which has no features."""
    opened, where = open_unit(unit, reading, stream=True), str(unit[0])
    if reading.corrects and isinstance(opened, Examples) and not opened.schema.features:
        require_ids(opened, where)
        if len({reader.shape[0] for reader in opened.readers().values()}) > 1:
            raise ValueError(f"The ids and the labels in {where} differ in length.")
    return as_stream(opened, reading, where)


def as_stream(opened: Examples | Stream, reading: ReadState, where: str) -> Stream:
    """Return rows as a stream of batches that have been checked for bad rows."""
    if isinstance(opened, Stream):
        return opened
    schema = opened.schema
    if opened.labels and schema.labels and not (reading.schema or schema.labels.column or opened.votes):
        first = dense_if_few(opened.labels.read(0, min(opened.n_rows, _FIRST_LABELS)))
        are_sets = schema.labels.are_sets or are_label_sets(first)
        schema = replace(schema, labels=replace(schema.labels, are_sets=are_sets))
        reading = replace(reading, survey=Survey({}, are_sets=are_sets))
    rules = reading.row_rules(replace(schema, features=features_in(opened.features)))
    batches = reading.bad_rows.good_rows(checked_batches(opened, rules), where, "bag" if opened.schema.bag else "row")
    return Stream(schema, where, batches)


def require_ids(examples: Examples, where: str) -> None:
    if examples.ids is None:
        raise ValueError(f"Found no ids in {where}. Name them with {option('ids')}.")


def _look_into(unit: Unit, reading: ReadState) -> Stream:
    """Open a table for a look ahead. Its bad rows, its warnings and its errors are told when it is read in earnest."""

    def batches() -> Iterator[Batch]:
        with suppress(ValueError):
            with warnings_held_back():
                opened = parse_unit(unit, replace(reading, bad_rows=BadRowLog(skip=True)), True)
            yield from opened.batches if isinstance(opened, Stream) else ()

    return Stream(Schema(), str(unit[0]), batches())


def find_kinds(units: Sequence[Unit], reading: ReadState) -> ReadState:
    """Return a reading that knows the kind of each column. All columns whose kind is unclear make one error."""
    is_settled = reading.schema or reading.survey or "features" not in reading.roles
    if is_settled or units[0][0].format not in _SURVEYED_FORMATS:
        return reading
    from streamhash.tables.features import find_day_first
    from streamhash.tables.kinds import ColumnSample

    tables, sample = [unit for unit in units if unit[0].format in _SURVEYED_FORMATS], ColumnSample()
    for unit in tables:
        if not sample.is_full:
            sample.take(_look_into(unit, replace(reading, roles=(), is_surveying=True)).batches)
    survey, unclear = sample.judge(reading.options)
    if open_dates := sample.dates_in_either_order(survey):
        only_features = replace(reading, roles=("features",), survey=survey)
        batches = chain.from_iterable(_look_into(unit, only_features).batches for unit in tables)
        survey = survey._replace(day_first=find_day_first(batches))
        unclear |= open_dates if survey.day_first is None else {}
    if unclear:
        lines = [f"Cannot tell how to read {join_names(list(unclear))} in {units[0][0]}:"]
        raise ValueError("\n  ".join([*lines, *(f"{name!r} {problem}" for name, problem in unclear.items())]))
    return replace(reading, survey=survey)


def find_classes(units: Sequence[Unit], reading: ReadState) -> ReadState:
    """Return a reading that knows the classes or tags of all units, and whose schema has gained the new ones.

    That takes a pass, unless none are wanted or all are fixed.
    """
    known = reading.schema.labels if reading.schema and reading.class_names else None
    is_wanted = reading.options.names_for("classes") is not None or reading.known("classes")
    if not is_wanted or "labels" not in reading.roles or reading.found_classes:
        return reading
    if not known:
        require_unsettled(reading)
    elif not known.can_grow or reading.side:
        return reading
    from streamhash.tables.classes import KnownClasses, classes_in, sorted_classes

    search = reading.with_new_log()
    if not search.bad_rows.skip:  # else all columns are needed, to leave out the rows that will be dropped
        search = replace(search, roles=("labels",), corrects=False)
    classes = dict.fromkeys(reading.class_names or ())  # in the order of their first rows
    for unit in units:
        with suppress(EmptyFileError), warnings_held_back():  # they come again when the rows are read
            opened = _open_for_classes(unit, search, bool(known))
            classes |= dict.fromkeys(classes_in(opened, classes, str(unit[0])))
            require_within_limit(len(classes), str(unit[0]))
            if search.bad_rows.skip:
                search = search.after(opened.schema)
    if not (known and reading.schema):
        if not classes and reading.has_tags:
            raise ValueError(f"No row of {units[0][0]} has a tag.")
        return replace(reading, found_classes=sorted_classes(classes))
    where = str(units[0][0]) if len(units) == 1 else "the new files"
    find = KnownClasses(known.names or (), where).find
    labels = extended(known, sorted_classes(name for name in classes if find(name) is None), where)
    return replace(reading, schema=replace(reading.schema, labels=labels), found_classes=list(labels.names or ()))


def _open_for_classes(unit: Unit, search: ReadState, is_later: bool) -> Examples | Stream:
    """What is wrong with a later file is told when it is read in earnest, so that the files before it still go in."""
    if not is_later:
        return open_raw(unit, search, stream=True)
    opened: Examples | Stream = Stream(Schema(), str(unit[0]), iter(()))
    with suppress(ValueError):
        opened = open_raw(unit, search, stream=True)
    return opened._replace(batches=_until_fault(opened.batches)) if isinstance(opened, Stream) else opened


def _until_fault(batches: Iterator[Batch]) -> Iterator[Batch]:
    with suppress(ValueError):
        yield from batches


def require_unsettled(reading: ReadState) -> None:
    """Refuse to look for classes if the labels have been settled, but without names to match them by."""
    if reading.schema:
        raise ValueError(
            f"{reading.schema.settled_by} without named labels, so there is no telling which of them a class stands "
            f"for. Give a column for each label, and leave out {option('classes')}."
        )


def select_stored(stored: Examples, reading: ReadState, where: str) -> Examples:
    """Return what a reading asks for of ingested rows, whose roles were settled when they went in."""
    options = reading.options
    if options.groups is not None and "groups" in reading.roles:
        stored = _with_stored_groups(stored, options.groups, reading, where)
    stored = stored.only(reading.roles)
    _require_same_options(stored.schema, reading, where)
    features = _stored_names(stored.features.names, options.features, "features", where)
    labels = _stored_names(stored.schema.label_names, options.labels, "labels", where)
    return _conform(stored.select(features, labels, where), reading, where)


def _stored_names(names: list[str] | None, wanted: Names, role: str, where: str) -> list[str] | None:
    return match_names(wanted, names, role, f"the {role} of {where}") if wanted and names else None


def _with_stored_groups(stored: Examples, column: str, reading: ReadState, where: str) -> Examples:
    """An ingested data set has kept only its ids and its numbers as they were."""
    features, schema = stored.features, stored.schema
    numbers = [] if schema.bag or features.sparse else features.names or []
    id_names = [schema.ids.name or "ids"] if schema.ids else []
    name, *others = match_names(column, numbers + id_names, "groups", where)
    if others:
        raise ValueError(f"groups is one column, but {column!r} matches {1 + len(others)} of {where}.")
    if name in id_names:
        return replace(stored, schema=replace(schema, groups=Field(name, schema.id_kind)), groups=stored.ids)
    groups = Flattened(in_order(features, [name], where) if len(numbers) > 1 else features)
    stored = replace(stored, schema=replace(schema, groups=Field(name, INT64)), groups=groups)
    is_feature = reading.options.features is not None or name in reading.known("features")
    return stored if is_feature else stored.select(not_among(numbers, [name]), None, where)


def _require_same_options(stored: Schema, reading: ReadState, where: str) -> None:
    """The options that a data set was ingested with may be repeated, but its raw columns are gone."""
    ingested = ReadState.start(NO_OPTIONS, stored)
    named = [name for name in (*CELL_KINDS, "classes", "weights") if ROLE_OF_OPTION[name] in reading.roles]
    differing = [name for name in named if _matched(reading.options.names_for(name), ingested.known(name)) is None]
    if (treated := ingested.treated) and treated.numbers and reading.options.features is not None:
        found = _matched(reading.options.features, treated.columns)
        differing += ["features"] if found is None or not_among(treated.numbers, found) else []
    if stored.features and _matched(reading.options.exclude, [*ingested.left_out, *ingested.known("weights")]) is None:
        differing.append("exclude")
    if ingested.treated and reading.options.missing == "fill" and not ingested.fills:
        differing.append("missing")
    if folded(reading.options.raters or "") not in ("", folded(stored.raters or "")) and reading.side is None:
        differing.append("raters")
    if differing:
        raise ValueError(
            f"{where} was not ingested with this {option(differing[0])}, and its columns are settled. Leave that "
            f"option out, or ingest its files again with {option('overwrite', True)}."
        )


def _matched(wanted: Names, stored: list[str]) -> list[str] | None:
    """Return the stored names that an option stands for, or None if it asks for another."""
    try:
        return [] if wanted is None else match_names(wanted, stored, "an option", "the data set")
    except ValueError:
        return None


def gather(units: Sequence[Unit], reading: ReadState, keys_of: KeysOf | None = None) -> Examples:
    """Open units as one data set, and match the columns of later ones to those before them.

    The origin names the files behind any ingested data sets and, given `keys_of`, the other files too.
    """
    reading, spool = find_classes(units, find_kinds(units, reading)), Spool()
    parts: list[tuple[str, Examples]] = []
    instances: list[Stream] = []  # they wait to the end, as a bag may span several tables
    all_keys: list[str] = []
    for unit in units:
        # A unit with no rows is passed over, unless there is nothing else.
        where, is_only = str(unit[0]), unit is units[-1] and not parts and not instances
        try:
            opened = _open_to_keep(unit, reading, spool)
        except EmptyFileError:
            if is_only:
                raise
            continue
        keys = keys_of(unit, opened if isinstance(opened, Examples) else None) if keys_of else []
        if keys is None:
            continue
        if isinstance(opened, Stream):
            instances.append(opened)
            all_keys += keys
            reading = reading.after(opened.schema.without_kinds())  # those show once the bags are gathered
        elif opened.n_rows or is_only:
            _append_alike(parts, where, opened)
            all_keys += [*keys, *opened.origin.files]
            reading = reading.after(opened.schema)
        elif "features" not in reading.roles:
            require_ids(opened, where)  # with no ids, its rows could not even be counted
    if instances:
        _append_alike(parts, instances[0].where, spool.bags(instances, reading).only(reading.roles))
    joined = Examples.concat([examples for _, examples in parts])
    return replace(joined, origin=Origin(tuple(all_keys), joined.origin.position))


def _open_to_keep(unit: Unit, reading: ReadState, spool: Spool) -> Examples | Stream:
    """Return a unit's rows as readers, or as a stream if they are instances."""
    opened = open_unit(unit, reading)
    if isinstance(opened, Stream):
        return opened if opened.of_instances else spool.rows(opened)
    # Arrays stay where they are, unless bad rows have to be dropped from them.
    if reading.bad_rows.skip and not opened.schema.bag:
        return replace(spool.rows(as_stream(opened, reading, str(unit[0]))), origin=Origin(opened.origin.files))
    return opened


def _append_alike(parts: list[tuple[str, Examples]], where: str, examples: Examples) -> None:
    if parts:
        first_place, first = parts[0]
        first.schema.require_alike(examples.schema, where, first_place)
    parts.append((where, examples))


def open_frame(frame: ArrayLike, of_bags: bool, allows_gaps: bool, labels: Sequence[str]) -> Examples:
    """Open a frame as the features of a fit, without any columns that it has of the `labels`. Bags get their ids."""
    exclude = [name for name in column_names(frame) or () if name in labels]
    options = ReadOptions(exclude=exclude or None, missing="auto" if allows_gaps else "error")
    reading = ReadState.start(options, roles=("features", "bag", "ids") if of_bags else ("features",))
    try:
        examples = gather(find_units(frame, options).rows, replace(reading, side=None if of_bags else ONLY_FEATURES))
    except ValueError as error:
        error.add_note("To give options, pass the frame through streamhash.read, and fit on its features.")
        raise
    if of_bags and not examples.schema.bag:
        raise ValueError("A frame of instances needs a column 'bag' to name each row's bag.")
    _mark(examples.features, lazy=False, in_memory=True)
    return examples


def _mark(features: Reader, lazy: bool, in_memory: bool) -> Reader:
    """Say how results are to be worked out. The work on a frame stays in this process, even from a scratch file."""
    for reader in [features, features.inner] if isinstance(features, BagReader) else [features]:
        reader.lazy, reader.in_memory = lazy, in_memory
    return features


def open_queries(data: Paths | ArrayLike, schema: Schema) -> Reader:
    """Find and treat the columns that a model was fitted on. The results for a file are lazy, and for a frame not.

    For a model of bags, a table has a row for each instance, and a column that names its bag.
    """
    reading = ReadState.start(NO_OPTIONS, schema, ("features", "bag") if schema.bag else ("features",))
    is_in_memory = is_frame(data)
    if is_in_memory and not schema.bag:  # a service's few rows need no search for files and no scratch file
        from streamhash.tables.features import treat
        from streamhash.tables.frames import frame_stream

        reopen = partial(frame_stream, data, reading, "the frame")
        stream = treat(reopen().conform(schema), reopen)
        first, second = next(stream.batches), next(stream.batches, None)
        if second is None:
            return ParsedRows(first.features)
        features = Spool().rows(stream._replace(batches=chain([first, second], stream.batches))).features
        return _mark(features, lazy=False, in_memory=True)
    units = find_units(data, NO_OPTIONS)
    features = gather(units.rows, reading).features
    if isinstance(features, BagReader) and not schema.bag:
        raise ValueError(f"The model takes single rows, but {units.first} holds bags.")
    if schema.bag and not isinstance(features, BagReader):
        column = schema.bag.name or "bag"
        raise ValueError(f"The model takes bags, but {units.first} has no column {column!r} to name each row's bag.")
    return _mark(features, not is_in_memory, is_in_memory or (features.in_memory and not schema.bag))
