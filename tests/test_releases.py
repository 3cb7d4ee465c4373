"""What was released keeps working: the interface, and stores of each format. Neither is ever regenerated."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streamhash as sh

HERE = Path(__file__).parent
STORES = HERE / "stores" / "format-1"
CASES = json.loads((STORES / "answers.json").read_text(encoding="utf-8"))


def interface():
    docs = runpy.run_path(HERE.parent / "docs" / "generate.py")
    for title, _, members in docs["public"]():
        yield title
        yield from (f"{title.split('(')[0]}.{heading}" for heading, _ in members)
    for command, options in docs["options"]().items():
        yield from (
            f"streamhash {command} {flag}" for option in options for flag in option.opts + option.secondary_opts
        )


def test_the_interface_is_as_listed():
    assert list(interface()) == (HERE / "interface.txt").read_text(encoding="utf-8").splitlines()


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
