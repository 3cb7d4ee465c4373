"""The commands that say how good a model or a method is."""

import math
import sys
from json import loads
from typing import Annotated, Any

from typer import Option

import streamhash as sh
from streamhash.cli.options import (
    Commit,
    Data,
    Json,
    Learning,
    ModelPath,
    Reading,
    Recall,
    load_model,
    new_estimator,
    with_recall,
)
from streamhash.cli.session import tell
from streamhash.cli.text import print_report

_OVER_LIMIT = 3  # the exit status, which a script can tell from that of an error
_LABELLED = ["features", "labels", "ids?"]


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
    loaded: Any = with_recall(load_model(model, commit), recall)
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
        means = results.loc[:, :"predict_time"].T.rename_axis(columns=None)
        print(means.to_string(float_format="{:.4f}".format))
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
