"""The commands that print or write results."""

import json
import sys
from typing import Any

import streamhash as sh
from streamhash.cli.inputs import estimator_for, opened, request_for, require_shape, units_for, with_index
from streamhash.cli.options import Learning, Reading
from streamhash.cli.session import printable
from streamhash.datasets.dataset import Dataset, to_dataset
from streamhash.datasets.writing import Result, write_csv


class _Terminal:
    def write(self, data: Any) -> None:
        sys.stdout.write(printable(bytes(data).decode()))


def _queries(model: Any, data: list[str], reading: Reading) -> Dataset:
    request = request_for(reading, model, without=("labels",))
    contents = opened(units_for(data, request), request)
    require_shape(contents, model)
    return to_dataset(contents)


def _output(result: Any, ids: Any, names: list[str] | None, path: str | None, overwrite: bool) -> None:
    if path is None:
        file: Any = _Terminal() if sys.stdout.isatty() else sys.stdout.buffer
        write_csv(file, Result(result, ids, names))
    else:
        sh.write(path, result, ids=None if path.lower().endswith(".npy") else ids, names=names, overwrite=overwrite)


def predict(store: str, data: list[str], reading: Reading, path: str | None, overwrite: bool) -> None:
    model = sh.load(store)
    queries = _queries(model, data, reading)
    predicted = model.predict(queries.features)
    names = model.label_names_ or [f"label_{label}" for label in range(predicted.shape[1])]
    _output(predicted, queries.ids, names, path, overwrite)


def search(store: str, data: list[str], reading: Reading, k: int | None, path: str | None, overwrite: bool) -> None:
    model = with_index(sh.load(store), store)
    queries = _queries(model, data, reading)
    found = model.kneighbors(queries.features, k)
    _output(found[1] if path and path.lower().endswith(".npy") else found, queries.ids, None, path, overwrite)


def evaluate(
    data: list[str], learning: Learning, reading: Reading, folds: int, plot: str | None, as_json: bool
) -> None:
    request = request_for(reading, without=("ids",))
    contents = opened(units_for(data, request), request)
    dataset = to_dataset(contents)
    results = sh.evaluate(estimator_for(learning, contents), dataset.features, dataset.labels, folds=folds)
    if as_json:
        print(json.dumps(json.loads(results.to_json(orient="index")), indent=2))
    else:
        print(results.loc[:, :"predict_time"].T.rename_axis(columns=None).to_string(float_format="{:.4f}".format))
    if plot:
        sh.plot(results, plot)
