"""What was released keeps working: the interface, and stores of each format. Neither is ever regenerated."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from public_names import options, public

import streamhash as sh

HERE = Path(__file__).parent
STORES = HERE / "stores" / "format-1"
CASES = json.loads((STORES / "answers.json").read_text(encoding="utf-8"))


def interface():
    for title, _, members in public():
        yield title
        yield from (f"{title.split('(')[0]}.{heading}" for heading, _ in members)
    for command, accepted in options().items():
        yield from (
            f"streamhash {command} {flag}" for option in accepted for flag in option.opts + option.secondary_opts
        )


def parameters(line):
    """The positional parameters of a listed signature, and the default of each keyword-only one."""
    arguments = ast.parse(f"def f({line.partition('(')[2] or ')'}: pass").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + list(map(ast.unparse, arguments.defaults))
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    named = {argument.arg: default and ast.unparse(default) for argument, default in keywords}
    if arguments.kwarg:
        named["**"] = "{}"
    return list(zip([argument.arg for argument in arguments.args], defaults, strict=True)), named


def still_accepts(released, current):
    """Whether every call of the released signature means the same under the current one."""
    (old_positional, old_named), (positional, named) = parameters(released), parameters(current)
    added = [default for _, default in positional[len(old_positional) :]]
    added += [default for name, default in named.items() if name not in old_named]
    kept = positional[: len(old_positional)] == old_positional and old_named.items() <= named.items()
    return kept and None not in added and ("(" in released) == ("(" in current)


def test_the_released_interface_still_stands():
    current = {line.split("(")[0]: line for line in interface()}
    for released in (HERE / "interface.txt").read_text(encoding="utf-8").splitlines():
        assert still_accepts(released, current[released.split("(")[0]]), released


@pytest.mark.parametrize(
    ("current", "accepted"),
    [
        ("f(a, b=1, *, c=2, d=None)", True),
        ("f(a, b=1, d=None, *, c=2)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, d=None, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1)", False),
        ("f", False),
    ],
)
def test_a_signature_may_only_gain_optional_keywords(current, accepted):
    assert still_accepts("f(a, b=1, *, c=2)", current) == accepted


@pytest.mark.parametrize("name", ["bcldl", "bctable", "ridge_linear", "ridge_rbf", "ridge_sparse"])
def test_a_stored_model_of_distributions(name, tmp_path):
    model, case = sh.load(shutil.copytree(STORES / name, tmp_path / name)), CASES[name]
    queries = np.array(CASES["queries"])
    model.verify()
    assert len(model.index_) == case["rows"]
    assert model.add(queries[:2], np.ones((2, 3)), ids=case["added_ids"], key="batch") == 0
    for _ in range(2):
        np.testing.assert_allclose(model.predict(queries), case["predicted"], atol=1e-12)
        assert model.transform(queries).tolist() == case["codes"]
        assert [found.tolist() for found in model.kneighbors(queries, 5)] == case["neighbours"]
        model.compact()


@pytest.mark.parametrize("name", ["mimlh_instance", "mimlh_bag", "mimlh_plain"])
def test_a_stored_model_of_bags(name):
    scores = sh.load(STORES / name).decision_function(np.split(np.array(CASES["queries"]), 2))
    np.testing.assert_allclose(scores, CASES[name]["scores"], atol=1e-8)


def test_a_stored_model_of_many_named_features():
    model, case = sh.load(STORES / "ridge_wide"), CASES["ridge_wide"]
    queries = pd.DataFrame(case["queries"], columns=case["columns"]).iloc[:, ::-1]
    assert model.transform(queries).tolist() == case["codes"]
    np.testing.assert_allclose(model.predict(queries), case["predicted"], atol=1e-12)


def test_a_stored_index():
    index = sh.HammingIndex.open(STORES / "index")
    index.verify()
    found = index.search(np.array(CASES["index"]["queries"], np.uint64), 5)
    assert [array.tolist() for array in found] == CASES["index"]["neighbours"]


def test_a_stored_data_set():
    data = sh.read(STORES / "data")
    assert [np.asarray(array).tolist() for array in (data.features, data.labels, data.ids)] == CASES["data"]
