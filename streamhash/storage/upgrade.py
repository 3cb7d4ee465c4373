"""Bring the JSON of an old commit up to date as it is read. No other file knows formats 1 and 2.

Only commits differ between the formats, so no group is ever rewritten. The next change writes the newest format.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from streamhash.schema import CLASSES, DEFAULT, DISTRIBUTIONS, INT64, SETS, STRING

Json = dict[str, Any]

_REPLACED = ("model", "weights", "n_labels", "id_kind")  # the other fields are still as they were

_LABELS_OF_HEAD = {"distributions": DISTRIBUTIONS, "classes": CLASSES, "label_sets": SETS}
_IDS_OF_OUTLINE = {"no ids": DEFAULT, "integer ids": INT64, "text ids": STRING}

# Format 2 had to name each of these, which every reader of format 3 knows.
_FEATURES_OF_FORMAT_2 = {"dataset:serials", "encoder:neural", "encoder:neural_bags", "index:cells", "row_array:weights"}
_FEATURES_OF_FORMAT_2 |= {f"head:blended_{head}" for head in _LABELS_OF_HEAD}


def upgrade(commit: Json) -> tuple[Json, list[str]]:
    """Return a commit as format 3 has it, and the features that a reader must know beyond that format."""
    features = commit.get("features", [])
    if commit["format"] >= 3:
        return commit, features
    new = {name: value for name, value in commit.items() if name not in _REPLACED}
    if cells := commit.get("cells"):
        new["cells"] = [cells["directory"], cells["parts"], dict(cells["segments"])]
    description = commit["model"]
    if description is None:
        new |= {"schema": {"ids": _ids(commit["id_kind"], None)}, "columns": _index_columns(commit)}
    elif description["class"] == "Dataset":
        new |= _data_set(commit, description)
    else:
        new |= _model(commit, description)
    return new, [feature for feature in features if feature not in _FEATURES_OF_FORMAT_2]


def _ids(kind: str | None, name: str | None) -> Json | None:
    return {"name": name, "kind": kind} if kind in (INT64, STRING) else None


def _schema(description: Json, n_labels: int, id_kind: str | None, has_bags: bool) -> Json:
    plain = {"n_numbers": description["n_features"], "numbers": description["feature_names"]}
    labels = {"count": n_labels, "names": description["label_names"], "column": description.get("class_name")}
    return {
        "features": (description.get("treatment") or plain) | {"spelling": 1},
        "labels": labels if n_labels else None,
        "ids": _ids(id_kind, description.get("id_name")),
        "weights": {"name": description["weight_name"]} if "weight_name" in description else None,
        "bag": {"name": description.get("bag_name")} if has_bags else None,
    }


def _index_columns(commit: Json) -> Json:
    columns: Json = {"codes": ["uint64", -(-commit["n_bits"] // 64)]}
    if commit["n_labels"]:
        columns["labels"] = ["float64", commit["n_labels"]]
    if commit["id_kind"] in (INT64, STRING):
        columns["ids"] = [commit["id_kind"]]
    if "row_array:weights" in commit.get("features", ()):
        columns["weights"] = ["float64", None, False, False, 1.0]
    return columns


def _data_set(commit: Json, description: Json) -> Json:
    """A data set said what it has in an outline such as ["bags", "8 features", "no labels", "text ids"]."""
    rows, _, labels, ids = description["outline"]
    n_labels, has_bags = 0 if labels == "no labels" else int(labels.split()[0]), rows == "bags"
    segments, next_serial = commit["segments"], commit["next_serial"]
    dtypes = {name: array[0] for name, array in segments[0][0][1].items()} if segments else {"features": "float64"}
    is_sparse = "values" in dtypes
    columns = {
        "features": [dtypes["values" if is_sparse else "features"], description["n_features"], is_sparse, has_bags]
    }
    columns |= {name: [dtypes[name]] for name in ("labels", "ids", "weights") if name in dtypes}
    if n_labels:
        columns["labels"].append(n_labels)
    if "dataset:serials" not in commit.get("features", ()):  # its rows simply count up, and 0.1.0 left that unsaid
        next_serial = 0
        for segment in segments:
            segment[1], next_serial = next_serial, next_serial + _size(segment)
    return {
        "kind": "Dataset",
        "schema": _schema(description, n_labels, _IDS_OF_OUTLINE[ids], has_bags),
        "columns": columns,
        "segments": [segment for segment in segments if _size(segment)],  # one with no rows only kept the dtypes
        "next_serial": next_serial,
    }


def _size(segment: list[Any]) -> int:
    (_, arrays), *_ = segment
    return next(iter(arrays.values()))[1][0]


def _model(commit: Json, description: Json) -> Json:
    estimator, array_names = description["class"], commit["weights"][1]
    head = description.get("head") or {"kind": "label_sets" if estimator == "MIMLH" else "distributions"}
    schema = _schema(description, commit["n_labels"], commit["id_kind"], estimator in ("MIMLH", "NeuralHashMIML"))
    schema["labels"] |= {"kind": _LABELS_OF_HEAD[head["kind"].removeprefix("blended_")], "classes": head.get("classes")}
    columns = _index_columns(commit) if commit["n_bits"] else {}
    if estimator == "NeuralHashLDL":
        columns["totals"] = ["float64", None, False, False, 0.0]
    blend = None
    if "decay" in head:  # equal rows had no weight of their own, and no added row decided a query
        blend = [head["log_weight"], head["decay"], head["log_weight"], commit["next_serial"], 0, head["chosen_at"], 0]
    checks, follows = description.get("checks", {}), description.get("follows")
    return {
        "kind": estimator,
        "schema": schema,
        "columns": columns,
        "fitted": {
            "params": description["params"] | description.get("later_params", {}),
            "encoder": description.get("encoder") or _encoder_of_first_release(description, array_names),
            "weights": commit["weights"],
            "chosen": description["chosen"],
            "history": description.get("history", []),
            "novelty": description.get("novelty", []),
        },
        "blend": blend,
        "checks": checks.get("latest", []),
        "n_checks": checks.get("since_fit", 0),
        "cursor": follows and [follows["position"], follows["spans"], follows["agreed"]],
    }


def _encoder_of_first_release(description: Json, names: Collection[str]) -> Json:
    """Work out the spec of an encoder that 0.1.0 stored. It wrote none, so the names of the arrays have to tell."""
    if description["class"] != "MIMLH":
        return _hash_of(names)
    parts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for stage, role, name in sorted(full_name.split("_", 2) for full_name in names):  # as in "stage0_scorer_weights"
        parts[stage][role].append(name)
    stages = [{role: _part_of_stage(role, own) for role, own in stage.items()} for stage in parts.values()]
    return {"kind": "medoids", "hausdorff": description["chosen"]["hausdorff"], "stages": stages}


def _part_of_stage(role: str, names: Collection[str]) -> Json:
    if role == "scorer":
        return {"kind": "kernel" if "scale" in names else "linear"}
    if role == "hash":
        return _hash_of(names)
    return {"kind": "codes", "hash": _hash_of(names)} if "codes" in names else {"kind": "floats"}


def _hash_of(names: Collection[str]) -> Json:
    if "windows" in names:
        return {"kind": "wta"}
    linear = {"kind": "factored" if "axes" in names else "linear"}
    return {"kind": "kernel", "inner": linear} if "scale" in names else linear
