"""Every store that a release wrote, and a pickle of each state of a model, answers and changes as it did then.

Neither they nor their answers are ever regenerated. Only the public interface is used here.
"""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from released import (
    PICKLES,
    STORES,
    answers_of,
    attributes_of,
    change,
    copied,
    info_of,
    opened,
    plain,
    rows_of,
    take_files,
    unpickled,
)

import streamhash as sh


def cases_in(folder):
    return json.loads((folder / "answers.json").read_text(encoding="utf-8"))


STORED = cases_in(STORES / "0.2.0") | cases_in(STORES / "0.3.0")
PICKLE_FOLDERS = ["0.2.0-states", "0.3.0"]
PICKLED = {f"{one}/{name}": case for one in PICKLE_FOLDERS for name, case in cases_in(PICKLES / one).items()}


def having(key):
    return [name for name, case in STORED.items() if key in case]


def assert_same(found, expected, where="result"):
    """Floats need only be close, since a network computes in float32, whose rounding differs between processors."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{number}]")
    elif isinstance(expected, float):
        assert abs(found - expected) <= 1e-5 or np.isnan([found, expected]).all(), where
    else:
        assert found == expected, where


def assert_as_recorded(thing, case):
    assert_same(answers_of(thing, case), case["answers"])
    if "attributes" in case:
        found, expected = attributes_of(thing), case["attributes"]
        found["params"] = {name: found["params"][name] for name in expected["params"]}  # a release may add others
        assert_same(found, expected)


def test_every_fixture_has_its_answers():
    assert {path.parent.relative_to(STORES).as_posix() for path in STORES.glob("*/*/commits")} == STORED.keys()
    assert {
        f"{one}/{path.stem}" for one in PICKLE_FOLDERS for path in (PICKLES / one).glob("*.pickle")
    } == PICKLED.keys()


@pytest.mark.parametrize("name", STORED)
def test_a_store_is_described_as_it_was(name):
    """0.1.0 stored no name of the ids, and an emptied data set used to count a segment with no rows."""
    found, expected = info_of(STORES / name), STORED[name]["info"]
    if "n_features" in expected:
        expected = {"id_name": None} | expected
    assert found == (expected | {"segments": 0} if expected.get("rows") == 0 else expected)


@pytest.mark.parametrize("name", STORED)
def test_a_store_answers_and_takes_changes(name, tmp_path):
    store, case = copied(name, tmp_path), STORED[name]
    sh.StoreHandle(store).verify()
    thing = opened(store)
    assert_as_recorded(thing, case)

    assert change(thing, case, store, tmp_path) == case["counts"]
    changed = answers_of(opened(store), case)
    assert_same({key: changed[key] for key in case["changed"]}, case["changed"])

    handle = sh.StoreHandle(store)
    handle.compact()
    handle.vacuum(older_than="0s")
    handle.verify()
    assert handle.info().get("deleted_rows", 0) == 0
    thing = opened(store)
    assert_same(answers_of(thing, case), changed)
    if "new_files" in case:
        assert take_files(thing, store, case["new_files"]) == 0


@pytest.mark.parametrize("name", having("old_files"))
def test_a_rerun_on_the_files_of_a_store_adds_nothing(name, tmp_path):
    store, case = copied(name, tmp_path), STORED[name]
    assert take_files(opened(store), store, case["old_files"]) == 0
    assert info_of(store)["rows"] == case["info"]["rows"]


@pytest.mark.parametrize("name", ["synced_after_add_files", "synced_after_own_files", "ahead_of_sync", "refitted"])
def test_a_follower_ends_with_the_rows_of_its_data_set(name, tmp_path):
    model, data = sh.load(copied(f"0.2.0/{name}", tmp_path)), sh.read(copied("0.2.0/data_dense", tmp_path))
    ids, labels = np.asarray(data.ids), np.asarray(data.labels)
    model.sync(data)
    for _ in range(2):
        assert model.sync(data) == sh.Synced(added=0, replaced=0, deleted=0)
        assert len(model.index_) == len(ids)
        np.testing.assert_allclose(model.get(ids)[1], labels / labels.sum(axis=1, keepdims=True), atol=1e-6)
        model.refit(data)


def test_a_follower_that_was_changed_alone_refuses_a_refit(tmp_path):
    store = copied("0.2.0/changed_alone", tmp_path)
    with pytest.raises(ValueError, match="alone"):
        sh.load(store).refit(copied("0.2.0/data_dense", tmp_path))
    assert info_of(store) == STORED["0.2.0/changed_alone"]["info"]


def test_a_follower_refuses_another_data_set(tmp_path):
    with pytest.raises(ValueError, match="another data set"):
        sh.load(copied("0.2.0/refitted", tmp_path)).sync(copied("0.2.0/data_compacted", tmp_path))


def test_a_model_that_keeps_no_rows_is_refitted_from_its_data_set(tmp_path):
    store, data = copied("0.2.0/mimlh_follower", tmp_path), sh.read(copied("0.2.0/data_long_bags", tmp_path))
    model = sh.load(store).refit(data)
    fresh = sh.MIMLH(**model.get_params()).fit(data.features, data.labels)
    assert_same(answers_of(sh.load(store), {}), answers_of(fresh, {}))


@pytest.mark.parametrize("name", having("groups"))
def test_a_column_of_a_data_set_gives_groups(name):
    assert plain(sh.read(STORES / name, groups="f4").groups) == STORED[name]["groups"]


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickle_answers_and_takes_changes(name, tmp_path):
    thing, case = unpickled(name, tmp_path), PICKLED[name]
    assert_as_recorded(thing, case)
    if "old_files" in case:
        assert take_files(thing, None, case["old_files"]) == 0
    assert change(thing, case, None, tmp_path) == case["counts"]
    assert_same(rows_of(pickle.loads(pickle.dumps(thing)), case), case["changed"])


def test_an_erased_id_stays_out_and_an_earlier_commit_can_be_restored(tmp_path):
    store = copied("0.3.0/data_table", tmp_path)
    again = pd.read_csv(STORES / "0.3.0" / "files" / "table-1.csv")[:5].assign(x=9.5)
    again.to_csv(tmp_path / "again.csv", index=False)
    added = sh.ingest(tmp_path / "again.csv", store, replace=True).added
    assert (added.replaced, added.erased) == (4, 1)
    data = sh.read(store)
    data.rollback(1, force=True)
    assert plain(sh.read(store).ids) == [f"row-{number}" for number in range(60)]
