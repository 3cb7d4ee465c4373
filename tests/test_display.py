"""Models and data sets show what they hold, and users' text stays text."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

import streamhash as sh

pytestmark = pytest.mark.filterwarnings("ignore:The fit seems to have learned nothing")
ODD = "<b>\x1b[2J&"
TABLE = pd.DataFrame(np.random.default_rng(0).random((1200, 10)), columns=[*"abcdefgh", "label_1", f"label_{ODD}"])


def facts_in(html):
    return {row.find("th").text: row.find("td/code").text for row in ElementTree.fromstring(html).iter("tr")}


def test_a_data_set_and_its_model(tmp_path):
    TABLE.assign(id=range(1200)).to_parquet(tmp_path / "rows.parquet")
    data = sh.ingest(tmp_path / "rows.parquet", tmp_path / "<data>")
    model = sh.fit_files(sh.BCTable(n_bits=4), tmp_path / "<data>", store=tmp_path / "model")
    model.delete([0])
    shared = {"features": "8: a, b, c, d, …, h", "labels": r"2: label_1, label_<b>\x1b[2J&"}
    of_data = {"rows": "1,200", **shared, "also": "ids", "store": str(tmp_path / "<data>"), "commit": "1"}
    of_model = {"rows": "1,199, as codes of 4 bits", **shared, "store": str(tmp_path / "model"), "commit": "2"}
    for thing, title, facts in ((data, "Dataset", of_data), (model, "BCTable(n_bits=4)", of_model)):
        assert repr(thing).split("\n") == [title, *(f"  {name:8}  {fact}" for name, fact in facts.items())]
        assert facts_in(thing._repr_html_()) == facts
    assert model._repr_mimebundle_()["text/html"] == model._repr_html_()


def test_raw_columns_and_bags():
    table = TABLE.assign(bag=np.arange(1200) // 3, title="some words", label_1=1)[["bag", "a", "title", "label_1"]]
    data = sh.read(table, text="title", missing="fill")
    assert facts_in(data._repr_html_()) == {
        "bags": "400, with 1,200 instances",
        "features": "text 1: title; numbers 1: a; gaps filled",
        "labels": "1: label_1",
        "also": "ids",
    }


def test_what_has_no_store():
    assert repr(sh.BCLDL(n_bits=8)) == "BCLDL(n_bits=8)"
    assert "BCLDL" in sh.BCLDL()._repr_html_()
    pipeline = make_pipeline(sh.BCTable()).fit(TABLE.to_numpy(), TABLE.to_numpy()[:, :2])
    assert repr(pipeline) == "Pipeline(steps=[('bctable', BCTable())])"
    assert "  features  10\n  labels    2\n  store     none, so the model is in memory" in repr(pipeline[0])
    assert repr(sh.Dataset(np.ones((3, 2)))) == "Dataset\n  rows      3\n  features  2"
