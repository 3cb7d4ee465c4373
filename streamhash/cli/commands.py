"""The subcommands: those that write to a store, that give results, that judge, and that look after a store."""

import math
import re
import sys
from functools import partial
from json import dumps, loads
from typing import Annotated, Any

from typer import Argument, Option

import streamhash as sh
from streamhash.cli import text
from streamhash.cli.options import Learning, Reading, Recall, new_estimator
from streamhash.cli.text import join_names, print_report, printable, summarise, tell

_MAX_COLUMNS = 10_000  # sets of more labels are written as tags
_OVER_LIMIT = 3  # the exit status, which a script can tell from that of an error
_LABELLED = ["features", "labels", "ids?"]

Data = Annotated[list[str], Argument(metavar="DATA...", help="Files, folders, globs or URLs.")]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="Path or URL of a model.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Discard what --to already holds.")]
Force = Annotated[bool, Option("--force", help="Go ahead even if the model would be clearly worse.")]
Commit = Annotated[int | None, Option(metavar="N", help="Use this commit in place of the newest.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
WithIds = Annotated[str, Argument(metavar="STORE", help="Path or URL of a model or an ingested data set.")]
Target = Annotated[str, Option(metavar="DATA.zarr", help="The data set to add to.")]
NewModel = Annotated[str, Option(metavar="MODEL", help="Where to store the model.")]
Replace = Annotated[bool, Option("--replace", help="Let rows take the place of those with their ids.")]
Ingested = Annotated[str, Argument(metavar="DATA", help="Path or URL of an ingested data set.")]
OutputPath = Annotated[str | None, Option(metavar="FILE", help="A .csv, .parquet, .zarr or .npy file, or else stdout.")]
StorePath = Annotated[str, Argument(metavar="STORE", help="Path or URL of a model, an index or an ingested data set.")]
EarlierCommit = Annotated[int, Option(metavar="N", help="The commit to go back to.")]
BringBack = Annotated[bool, Option("--force", help="Go ahead even if deleted rows would come back.")]
OlderThan = Annotated[str, Option(help="Spare what was needed this recently.")]


def _load(location: str, commit: int | None = None, recall: float | None = None, needs_rows: bool = False) -> Any:
    """Open a stored model at its newest commit or at another, to search with its own recall or with another."""
    model: Any = sh.load(location, commit=commit)
    if not hasattr(model, "predict"):
        raise ValueError(f"Commit {commit} of {location} holds no model.")
    if needs_rows and not hasattr(model, "kneighbors"):
        raise ValueError(
            f"{location} is a model of bags that keeps none to search, add to or delete. To take in new bags, "
            "fit it again with --overwrite. With --method neural, a model keeps its bags."
        )
    if recall is not None and "recall" not in model.get_params():
        raise ValueError(f"A {type(model).__name__} has no neighbours to search, so --recall does not apply.")
    return model if recall is None else model.set_params(recall=recall)


def ingest(data: Data, to: Target, reading: Reading, overwrite: Overwrite = False, replace: Replace = False) -> None:
    """Copy files into one data set. A rerun adds only the new files."""
    dataset = sh.ingest(data, to, overwrite=overwrite, replace=replace, **reading.arguments())
    assert dataset.added
    unit = "bags" if isinstance(dataset.features, sh.Bags) else "rows"
    _report_kinds(to)
    _report_added(dataset.added, unit, f"{to} holds {text.described(dataset)}")


def _report_added(added: "sh.Added", unit: str, holding: str) -> None:
    """Say what was added, and what the store holds now. `unit` is "rows" or "bags"."""
    files = "file" if added.files == 1 else "files"
    summary = f"Added {added.rows} {unit} from {added.files} {files}, and skipped {added.skipped} already in."
    replaced = f" {added.replaced} of those {unit} replaced stored ones." if added.replaced else ""
    summarise(f"{summary}{_erased_in_words(added.erased)}{replaced} {holding}.")


def _erased_in_words(n_rows: int) -> str:
    """Return the sentence, after a space, that says how many rows were kept out, if any were."""
    return f" Left out {n_rows} whose ids were deleted." if n_rows > 0 else ""


def _report_kinds(store: str) -> None:
    for line in text.kinds_in_words(sh.StoreHandle(store).info().get("columns", {})):
        summarise(line)


def fit(data: Data, to: NewModel, learning: Learning, reading: Reading, overwrite: Overwrite = False) -> None:
    """Learn a model and store it."""
    description, n_rows = "", 0

    def choose(dataset: "sh.Dataset") -> Any:
        nonlocal description, n_rows
        description, n_rows = text.described(dataset), 0 if dataset.ids is None else dataset.ids.shape[0]
        return new_estimator(learning, reading, dataset)

    model: Any = sh.fit_files(choose, data, store=to, overwrite=overwrite, **reading.arguments(learning.method))
    n_erased = n_rows - len(model.index_) if hasattr(model, "index_") else 0
    _report_kinds(to)
    summarise(f"Fitted {type(model).__name__} on {description}.{_erased_in_words(n_erased)}")


def add(model: ModelPath, data: Data, reading: Reading, replace: Replace = False, force: Force = False) -> None:
    """Add rows with no refit. Files that the model has are skipped."""
    loaded = _load(model, needs_rows=True)
    before = loaded.commit_, loaded.label_names_
    added = loaded.add_files(data, replace=replace, force=force, **reading.arguments())
    _report_news(loaded, *before)
    _report_added(added, "rows", f"{model} holds {len(loaded.index_)} rows")


def _report_news(model: Any, commit: int, labels: list[str] | None) -> None:
    """Say how a model did on the rows that it has been given since a commit, and which labels it lacked then."""
    if model.commit_ > commit:
        for check in model.checks_.query(f"commit > {commit}").to_dict("records"):
            summarise(f"Before {text.check_in_words(check)}.")
    if labels and (new := model.label_names_[len(labels) :]):
        summarise(f"New labels: {join_names(new)}.")


def sync(model: ModelPath, data: Ingested, force: Force = False) -> None:
    """Take in whatever the model's data set has gained, corrected or lost."""
    loaded = _load(model, needs_rows=True)
    before = loaded.commit_, loaded.label_names_
    synced = loaded.sync(data, force=force)
    _report_news(loaded, *before)
    counts = f"Added {synced.added}, replaced {synced.replaced} and deleted {synced.deleted} rows."
    summarise(f"{counts} {model} holds {len(loaded.index_)} rows.")


def refit(model: ModelPath, data: Ingested, force: Force = False) -> None:
    """Learn again from the model's data set, with the same parameters and options."""
    loaded: Any = sh.load(model).refit(data, force=force)
    size = f" {model} holds {len(loaded.index_)} rows." if hasattr(loaded, "index_") else ""
    summarise(f"Fitted {type(loaded).__name__} again.{size}")


def _with_ids(store: str, data: list[str], reading: Reading) -> tuple[Any, Any]:
    """Open a model or a data set, and read the ids in some files."""
    target = sh.read(store) if sh.StoreHandle(store).info()["kind"] == "Dataset" else _load(store, needs_rows=True)
    ids = sh.read(data, like=target, only="ids", **reading.arguments()).ids
    return target, ids.compute(scheduler="synchronous")  # a cluster may not see the files


def delete(store: WithIds, data: Data, reading: Reading) -> None:
    """Delete the rows whose ids are in DATA, and keep them out."""
    target, ids = _with_ids(store, data, reading)
    summarise(f"Deleted {target.delete(ids)} rows. {store} holds {sh.StoreHandle(store).info()['rows']} rows.")


def restore(store: WithIds, data: Data, reading: Reading) -> None:
    """Allow the deleted ids in DATA to come in again."""
    target, ids = _with_ids(store, data, reading)
    summarise(f"Allowed {target.restore(ids)} deleted ids again. Later files may bring their rows.")


class _Terminal:
    """Standard output as a binary file that shows control characters as escapes."""

    def write(self, data: bytes) -> None:
        sys.stdout.write(printable(data.decode()))


def _is_npy(path: str | None) -> bool:
    """Say whether the output is a .npy file, which holds one array and no ids."""
    return path is not None and path.lower().endswith(".npy")


def _output(result: Any, names: list[str] | None, path: str | None, overwrite: bool, **of_rows: Any) -> None:
    """Write a result to its file, or else to standard output. `of_rows` say whose the rows are: `ids`, and `bags`."""
    if path is None:
        sh.write(_Terminal() if sys.stdout.isatty() else sys.stdout.buffer, result, names=names, **of_rows)
    else:
        sh.write(path, result, names=names, overwrite=overwrite, **({} if _is_npy(path) else of_rows))


def _label_names(model: Any, result: Any) -> list[str]:
    """Return a name for each column of a result, also if the model's labels had none."""
    return (model.label_names_ or [f"label_{label}" for label in range(result.shape[1])])[: result.shape[1]]


def _as_cells(names: list[str], sets: Any = None) -> Any:
    """Return a column with the tags of each row, as `read` takes them: joined by ";" unless that would be unclear."""
    import numpy as np

    sets = np.empty((0, 0)) if sets is None else sets
    rows: list[list[str]] = [[] for _ in range(sets.shape[0])]
    for row, label in zip(*sets.nonzero(), strict=True):
        rows[row].append(names[label])
    are_unclear = re.compile(r"[;|,[{]").search
    cells = [dumps(tags, ensure_ascii=False) if are_unclear("".join(tags)) else ";".join(tags) for tags in rows]
    return np.array(cells, object)[:, None]


def predict(
    model: ModelPath,
    data: Data,
    reading: Reading,
    recall: Recall = None,
    commit: Commit = None,
    to: OutputPath = None,
    overwrite: Overwrite = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Write a classifier's probabilities.")] = False,
    instances: Annotated[bool, Option("--instances", help="Write the scores of each instance of the bags.")] = False,
    coverage: Annotated[float | None, Option(metavar="P", help="Mark labels that cover the truth so often.")] = None,
    top: Annotated[int | None, Option(metavar="K", help="Write a row for each of the K best labels.")] = None,
) -> None:
    """Predict a distribution, a class or labels for each row, or labels for each bag."""
    loaded = _load(model, commit, recall)
    if probabilities + instances + (coverage is not None) + (top is not None) > 1:
        raise ValueError("Choose one of --probabilities, --instances, --coverage and --top.")
    if (coverage, top) != (None, None) and not hasattr(loaded, "predict_set"):
        raise ValueError(f"--coverage and --top are for the networks, but {model} is a {type(loaded).__name__}.")
    if probabilities and not hasattr(loaded, "predict_proba"):
        raise ValueError(f"--probabilities is for classifiers, but {model} is a {type(loaded).__name__}.")
    if instances and not loaded.takes_bags:
        raise ValueError(f"--instances is for models of bags, but {model} is a {type(loaded).__name__}.")
    queries = sh.read(data, like=loaded, **reading.arguments())
    output = partial(_output, path=to, overwrite=overwrite, ids=queries.ids)
    if instances:
        scores = loaded.instance_scores(queries.features)
        return output(scores, _label_names(loaded, scores), bags=queries.features)
    if top is not None:
        return output(loaded.predict_top(queries.features, top), None)
    if coverage is not None:
        predicted = loaded.predict_set(queries.features, coverage).astype("int8")
    else:
        predicted = (loaded.predict_proba if probabilities else loaded.predict)(queries.features)
    are_tags = "tag_name" in sh.StoreHandle(model).info() or predicted.shape[1:] > (_MAX_COLUMNS,)
    if are_tags and not probabilities and coverage is None:
        spell, chunks = partial(_as_cells, _label_names(loaded, predicted)), (predicted.chunks[0], (1,))
        return output(predicted.map_blocks(spell, chunks=chunks, meta=spell()), ["tags"])
    if predicted.ndim == 1:
        return output(predicted[:, None], ["class"])
    output(predicted, _label_names(loaded, predicted))


def search(
    model: ModelPath,
    data: Data,
    reading: Reading,
    neighbors: Annotated[int | None, Option(help="How many. By default, as many as a prediction uses.")] = None,
    recall: Recall = None,
    commit: Commit = None,
    to: OutputPath = None,
    overwrite: Overwrite = False,
) -> None:
    """List the nearest stored rows of each row."""
    loaded = _load(model, commit, recall, needs_rows=True)
    queries = sh.read(data, like=loaded, **reading.arguments())
    distances, ids = loaded.kneighbors(queries.features, neighbors)
    _output(ids if _is_npy(to) else (distances, ids), None, to, overwrite, ids=queries.ids)


def score(
    model: ModelPath,
    data: Data,
    reading: Reading,
    max_kl: Annotated[float | None, Option(metavar="X", help="Exit with 3 if the KL divergence exceeds this.")] = None,
    recall: Recall = None,
    commit: Commit = None,
    json: Json = False,
) -> None:
    """Measure a stored model on rows whose labels are known."""
    loaded = _load(model, commit, recall)
    if max_kl is not None and (loaded.takes_bags or hasattr(loaded, "predict_proba")):
        raise ValueError(f"A {type(loaded).__name__} predicts no distributions, so --max-kl does not apply.")
    if max_kl is not None and not max_kl >= 0:
        raise ValueError(f"--max-kl must be a number from 0 on, but is {max_kl}.")
    rows = sh.read(data, like=loaded, only=_LABELLED, **reading.arguments())
    found = sh.measure(loaded, rows.features, rows.labels, sample_weight=rows.weights, ids=rows.ids)
    defined = {name: value for name, value in found.items() if not math.isnan(value)}
    if not defined:
        raise ValueError("No row has a positive weight, so there is nothing to measure.")
    try:
        shown = {name: f"{value:.4f}" for name, value in defined.items()}
        print_report(dict.fromkeys(found) | defined if json else shown, json)
        sys.stdout.flush()
    finally:  # the verdict holds also if nobody reads the report
        if max_kl is not None and found["kl_divergence"] > max_kl:
            tell(f"The KL divergence is {found['kl_divergence']:.4g}, which exceeds {max_kl:g}.")
            sys.exit(_OVER_LIMIT)


def evaluate(
    data: Data,
    learning: Learning,
    reading: Reading,
    folds: Annotated[int, Option(help="Number of folds.")] = 10,
    groups: Annotated[str | None, Option(metavar="COLUMN", help="Hold out together rows that agree in it.")] = None,
    test: Annotated[list[str] | None, Option(metavar="DATA", help="A fixed test set, in place of folds.")] = None,
    plot: Annotated[str | None, Option(metavar="FILE", help="Draw the measures to a .png, .svg or .pdf file.")] = None,
    json: Json = False,
) -> None:
    """Cross-validate, beside the baseline of predicting the mean."""
    if test and groups:
        raise ValueError("--test takes the place of folds, so it does not go with --groups.")
    dataset = sh.read(data, only=_LABELLED, groups=groups, **reading.arguments(learning.method))
    own = _read_test_set(test, dataset, reading.arguments()) if test else None
    options: Any = {"folds": folds, "sample_weight": dataset.weights, "groups": dataset.groups, "ids": dataset.ids}
    options["test"] = own and (own.features, own.labels, own.weights, own.ids)
    results = sh.evaluate(new_estimator(learning, reading, dataset), dataset.features, dataset.labels, **options)
    if json:
        print_report(loads(results.to_json(orient="index")), as_json=True)
    else:
        print(results.loc[:, :"predict_time"].T.rename_axis(columns=None).to_string(float_format="{:.4f}".format))
    if plot:
        sh.plot(results, plot)


def _read_test_set(paths: list[str], like: "sh.Dataset", options: dict[str, Any]) -> "sh.Dataset":
    """A test set need not have the ids that --ids names."""
    try:
        return sh.read(paths, like=like, only=_LABELLED, **options)
    except ValueError:
        if options.get("ids") is None:
            raise
    return _read_test_set(paths, like, options | {"ids": None})


def info(store: StorePath, commit: Commit = None, json: Json = False) -> None:
    """Describe a store."""
    print_report(sh.StoreHandle(store, commit=commit).info(), json)


def history(store: StorePath, json: Json = False) -> None:
    """List the commits of a store."""
    commits = sh.StoreHandle(store).history()
    commits["time"] = commits["time"].dt.strftime("%Y-%m-%dT%H:%M:%SZ")
    print(commits.to_json(orient="records", indent=2) if json else printable(commits.to_string(index=False)))


def rollback(store: StorePath, to: EarlierCommit, force: BringBack = False) -> None:
    """Undo all changes since a commit."""
    handle = sh.StoreHandle(store)
    handle.rollback(to, force=force)
    summarise(f"Commit {handle.info()['commit']} of {store} equals commit {to}.")


def verify(store: StorePath, json: Json = False) -> None:
    """Check every file of the newest commit."""
    handle = sh.StoreHandle(store)
    handle.verify()
    print_report({"commit": handle.info()["commit"], "whole": True}, json)


def compact(store: StorePath, json: Json = False) -> None:
    """Merge small segments, drop deleted rows and build cells."""
    handle = sh.StoreHandle(store)
    before = handle.info().get("segments", 0)
    handle.compact()
    print_report({"segments_before": before, "segments": handle.info().get("segments", 0)}, json)


def vacuum(store: StorePath, older_than: OlderThan = "7d", json: Json = False) -> None:
    """Remove files that no recent commit needs."""
    print_report({"bytes_freed": sh.StoreHandle(store).vacuum(older_than)}, json)


def warm_up() -> None:
    """Compile every kernel now, as when building an image."""
    sh.warm_up()
