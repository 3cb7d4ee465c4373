"""From a command's options to its estimator."""

import json
import math
from typing import Any

import streamhash as sh
from streamhash.cli.options import Learning
from streamhash.cli.text import listed


def default_method(data: "sh.Dataset") -> str:
    """Return the method for data whose command names none. Raw columns need the network."""
    if data.column_options:
        return "neural"
    return "mimlh" if isinstance(data.features, sh.Bags) else "ridge"


def new_estimator(learning: Learning, data: "sh.Dataset") -> Any:
    """Return the unfitted estimator that the options ask for, or the default one for the data."""
    has_bags = isinstance(data.features, sh.Bags)
    method = learning.method or default_method(data)
    estimator = sh.methods()["neural-bags" if has_bags and method == "neural" else method]()
    if has_bags and not estimator.takes_bags:
        raise ValueError(f"{type(estimator).__name__} takes single rows, but the data holds bags.")
    if estimator.takes_bags and not has_bags:
        raise ValueError(f"{type(estimator).__name__} takes bags. Name their column with --bag.")
    defaults = estimator.get_params()
    given = given_params(learning, defaults)
    if unknown := set(given) - set(defaults):
        raise ValueError(f"{method} has no parameter {min(unknown)!r}. It has {listed(list(defaults))}.")
    return estimator.set_params(**given)


def given_params(learning: Learning, defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters that the options set."""
    given = {}
    for setting in learning.set or ():
        name, _, text = setting.partition("=")
        given[name] = parsed(text)
    if learning.neighbors is not None:
        given["n_neighbors"] = learning.neighbors
    if learning.recall is not None:
        given["recall"] = learning.recall
    if learning.bits is not None and "n_hashes" in defaults:  # such a code has `window` bits for each hash
        window = given.get("window", defaults["window"])
        if isinstance(window, int) and window > 0:  # the estimator refuses any other
            given["n_hashes"] = math.ceil(learning.bits / window)
    elif learning.bits is not None:
        given["n_bits"] = learning.bits
    return given


def parsed(text: str) -> object:
    """Return a number, True, False or None if the text spells one, and else the text."""
    try:
        return json.loads(text.lower().replace("none", "null"))
    except ValueError:
        return text


def load_indexed(location: str) -> Any:
    """Open a stored model that keeps its rows."""
    model = sh.load(location)
    if not hasattr(model, "kneighbors"):
        raise ValueError(
            f"{location} is a model of bags that keeps none to search, add to or delete. To take in new bags, "
            "fit it again with --overwrite. With --method neural, a model keeps its bags."
        )
    return model


def with_recall(model: Any, recall: float | None) -> Any:
    """Return a stored model, set to search with another recall than its own if one is given."""
    if recall is not None and "recall" not in model.get_params():
        raise ValueError(f"A {type(model).__name__} has no neighbours to search, so --recall does not apply.")
    return model if recall is None else model.set_params(recall=recall)
