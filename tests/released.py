"""Ask a released store or pickle for its answers, and change it, through the public interface alone.

Each release ran these same functions to record its `answers.json`, so what they return must keep its meaning.
"""

import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import streamhash as sh

STORES, PICKLES = Path(__file__).parent / "stores", Path(__file__).parent / "pickles"
FILES = STORES / "0.2.0" / "files"  # later releases name theirs relative to this folder too
ATTRIBUTES = [
    *("n_features_in_", "feature_names_in_", "label_names_", "classes_", "commit_", "checks_", "history_"),
    *("n_neighbors_", "standardize_", "hasher_", "n_bits_"),
]
METHODS = ["predict", "predict_proba", "decision_function", "instance_scores", "novelty", "transform", "symbols"]
TABLE = pd.DataFrame(
    {"body": ["fine day", "dull", ""], "forum": ["a", None, "b"], "x": [1.25, 0.5, -0.75], "age": [30, np.nan, 60]}
).assign(day=["2026-01-05", "2026-03-14", "2025-12-31"])


def plain(value):
    """Turn a result into the types of JSON. A sparse matrix becomes its entries."""
    if isinstance(value, sh.Bags):
        return {"instances": plain(value.instances), "offsets": plain(value.offsets)}
    if hasattr(value, "compute"):
        value = value.compute(scheduler="sync")
    if scipy.sparse.issparse(value):
        return {"shape": list(value.shape), "entries": plain(scipy.sparse.find(value))}
    if isinstance(value, pd.DataFrame):
        return {name: json.loads(column.to_json(orient="values", date_format="iso")) for name, column in value.items()}
    if isinstance(value, dict):
        return {name: plain(one) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [plain(one) for one in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def copied(name, folder):
    return shutil.copytree(STORES / name, folder / name)


def unpickled(name, folder):
    """Load a pickle. That of a stored model has protocol 0, so that it can be pointed at a copy of its store."""
    content = (PICKLES / f"{name}.pickle").read_bytes()
    if store := name.partition("/stored_")[2]:
        content = content.replace(b"/exports/stores", bytes(copied(f"{name[:5]}/{store}", folder).parent))
    return pickle.loads(content)


def info_of(store):
    info = sh.StoreHandle(store).info()
    return {name: value for name, value in info.items() if name not in ("format", "format_features", "columns")}


def opened(store):
    return {"Dataset": sh.read, "HammingIndex": sh.HammingIndex.open}.get(info_of(store)["kind"], sh.load)(store)


def inputs_for(thing, case, seed):
    """Return three rows, bags or codes. The legacy generator is used since its stream never changes."""
    random = np.random.RandomState(seed)
    if isinstance(thing, sh.HammingIndex):
        return random.randint(2 ** min(thing.n_bits, 30), size=(3, 1)).astype(np.uint64)
    if "columns" in case:
        return TABLE.assign(x=TABLE["x"] + seed)[case["columns"]]
    if isinstance(thing, sh.MIMLH | sh.NeuralHashMIML):
        return np.split(random.normal(size=(6, thing.n_features_in_)), [1, 3])
    rows = random.normal(size=(3, thing.n_features_in_))
    if hasattr(thing, "feature_names_in_"):
        return pd.DataFrame(rows, columns=thing.feature_names_in_)
    return rows


def attributes_of(model):
    found = {name: getattr(model, name) for name in ATTRIBUTES if hasattr(model, name)}
    return plain(found | {"class": type(model).__name__, "params": model.get_params()})


def rows_of(thing, case):
    """Return the rows of a data set, or what an index or a model finds among its own."""
    if isinstance(thing, sh.Dataset):
        names = ("features", "labels", "ids", "weights", "feature_names", "label_names", "column_options")
        return {name: plain(getattr(thing, name)) for name in names}
    index, queries = getattr(thing, "index_", thing), inputs_for(thing, case, 0)
    if not isinstance(index, sh.HammingIndex):
        return {}
    if not len(index):
        return {"rows": 0}
    if index is thing:
        return {"rows": len(index), "neighbours": plain(index.search(queries, min(3, len(index))))}
    distances, ids = thing.kneighbors(queries, min(3, len(index)))
    return plain({"rows": len(index), "neighbours": [distances, ids], "stored": thing.get(ids)})


def answers_of(thing, case):
    answers = rows_of(thing, case)
    if not isinstance(thing, sh.Dataset | sh.HammingIndex):
        methods = METHODS + case.get("methods", []) if answers.get("rows") != 0 else ["transform"]
        queries = inputs_for(thing, case, 0)
        answers |= {name: plain(getattr(thing, name)(queries)) for name in methods if hasattr(thing, name)}
    return answers


def take_files(thing, store, files, **options):
    """Ingest or add files, which are named as a case has them, and return the number of new rows."""
    paths = [FILES / name for name in files["paths"]]
    options |= files["options"]
    if "labels_from" in options:
        options["labels_from"] = [FILES / name for name in options["labels_from"]]
    return (
        sh.ingest(paths, store, **options).added if isinstance(thing, sh.Dataset) else thing.add_files(paths, **options)
    ).rows


def add_rows(thing, case):
    rows, ids = inputs_for(thing, case, 1), case.get("new_ids")
    if isinstance(thing, sh.HammingIndex):
        return thing.add(rows, ids=ids)
    return thing.add(rows, np.array(case["new_labels"]), ids=ids)


def change(thing, case, store, folder):
    """Make each change that fits a case, and return how many rows each one touched."""
    counts = {}
    if "follows" in case:
        data = copied(case["follows"], folder)
        with warnings.catch_warnings(record=True, action="always", category=sh.StreamhashWarning) as caught:
            synced = thing.sync(data)
        counts["synced"] = [synced.added, synced.replaced, synced.deleted]
        counts["warned"] = any(warning.category is sh.StreamhashWarning for warning in caught)
    if "new_files" in case:
        counts["from files"] = take_files(thing, store, case["new_files"])
    elif "new_ids" in case:
        counts["added"] = add_rows(thing, case)
    if "deleted_ids" in case:
        counts["deleted"] = (opened(store) if isinstance(thing, sh.Dataset) else thing).delete(case["deleted_ids"])
    return counts
