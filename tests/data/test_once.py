"""A row counts once, under whatever name and in whatever form it is delivered."""

import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from changing import FEATURES, LABELS, make_rows

import streamhash as sh

pytestmark = pytest.mark.filterwarnings("ignore:.*(learned nothing|clearly worse)")
ROWS = make_rows(range(60)).round(3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")


def into_data(paths, **options):
    return sh.ingest(paths, "store", **options).added


def into_model(paths, **options):
    if os.path.exists("store"):
        return sh.load("store").add_files(paths, **options)
    return sh.fit_files(sh.BCTable(), paths, store="store") and None


def size():
    return sh.StoreHandle("store").info()["rows"]


COPIES = {
    "renamed": lambda rows: shutil.copy("in/a.csv", "in/b.csv"),
    "compressed": lambda rows: Path("in/b.csv.gz").write_bytes(gzip.compress(Path("in/a.csv").read_bytes())),
    "other separator": lambda rows: rows.to_csv("in/b.tsv", index=False, sep="\t", lineterminator="\r\n"),
    "converted and sorted": lambda rows: rows.sort_values("a").iloc[:, ::-1].to_parquet("in/b.parquet", index=False),
}


@pytest.mark.parametrize("take", [into_data, into_model])
@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("with_ids", [False, True])
def test_a_copy_adds_nothing(take, at_once, copy, with_ids):
    rows = ROWS if with_ids else ROWS.drop(columns="id")
    rows[:40].to_csv("in/a.csv", index=False)
    if not at_once:
        take("in")
    COPIES[copy](rows[:40])
    take("in")
    os.remove("in/a.csv")
    rows[40:].to_csv("in/c.csv", index=False)
    assert take("in") == sh.Added(rows=20, files=1, skipped=1)
    assert size() == 60


@pytest.mark.parametrize("take", [into_data, into_model])
def test_files_that_trade_names_add_only_the_new_one(take):
    ROWS[:30].to_csv("in/log-0.csv", index=False)
    take("in")
    for day in (1, 2):
        for number in range(day, 0, -1):
            os.rename(f"in/log-{number - 1}.csv", f"in/log-{number}.csv")
        assert take("in").rows == 0
        ROWS[20 + 10 * day : 30 + 10 * day].to_csv(f"in/new-{day}.csv", index=False)
        assert take("in").rows == 10
        os.rename(f"in/new-{day}.csv", "in/log-0.csv")
    assert (take("in").rows, size()) == (0, 50)


@pytest.mark.parametrize("take", [into_data, into_model])
def test_an_export_that_has_grown_is_refused_though_it_has_no_ids(take):
    ROWS[:40].drop(columns="id").to_csv("in/monday.csv", index=False)
    take("in")
    ROWS.drop(columns="id").to_csv("in/tuesday.csv", index=False)
    with pytest.raises(ValueError, match=r"tuesday\.csv starts with all lines of .*monday\.csv"):
        take("in")
    assert size() == 40


@pytest.mark.parametrize("take", [into_data, into_model])
def test_a_file_with_a_known_id_stays_out_and_those_before_it_go_in(take):
    ROWS[:20].to_csv("in/1.csv", index=False)
    take("in")
    for name, rows in {"2": ROWS[20:30], "3": ROWS[28:50], "4": ROWS[50:]}.items():
        rows.to_csv(f"in/{name}.csv", index=False)
    with pytest.raises(
        ValueError, match=r"3\.csv 2 row\(s\) with an id that the store has already, such as 28.*replace=True"
    ):
        take("in")
    assert size() == 30
    assert (take("in", replace=True).rows, size()) == (32, 60)


@pytest.mark.parametrize("ids", [[*range(59), 7], [*map(str, range(59)), "7"]])
def test_a_repeated_id_is_refused_before_a_fit_learns(ids, monkeypatch):
    monkeypatch.setattr("streamhash.encoders.bcldl.learn_bcldl", None)
    with pytest.raises(ValueError, match=r"1 row\(s\) with an id that comes again, such as '?7"):
        sh.BCLDL().fit(ROWS[FEATURES], ROWS[LABELS], ids=ids, store="store")
    assert not os.path.exists("store")


def test_an_index_still_takes_repeats_and_keeps_no_id_out():
    index, codes = sh.HammingIndex.create(8), np.ones((2, 1), np.uint8)
    assert (index.add(codes, ids=[1, 1]), index.delete([1]), index.add(codes, ids=[1, 2], replace=True)) == (2, 2, 2)
    assert len(index) == 2


def test_a_correction_that_has_come_before_counts_if_it_is_named():
    ROWS.to_csv("in/rows.csv", index=False)
    into_data("in")
    for day, count in enumerate([1, 9, 1, 9]):
        os.mkdir(f"day-{day}")
        ROWS[["id", *LABELS]][7:8].assign(label_x=count).to_csv(f"day-{day}/fix.csv", index=False)
        into_data(f"day-{day}/fix.csv" if day % 2 else f"day-{day}", replace=True)
        assert np.asarray(sh.read("store").labels)[-1, 0] == count
    assert into_data(shutil.move("day-0", "archive"), replace=True).rows == 0


def test_many_small_files_leave_few_segments_and_a_small_commit(small_id_tables):
    for number in range(60):
        ROWS[number : number + 1].to_csv(f"in/{number:02}.csv", index=False)
        into_data(f"in/{number:02}.csv")
    info = sh.StoreHandle("store").info()
    assert (len(info["files"]), info["segments"] <= 10) == (60, True)
    assert b"in/00.csv" not in max(Path("store/commits").glob("*.json")).read_bytes()
    assert into_data("in") == sh.Added(rows=0, files=0, skipped=60)
    np.testing.assert_array_equal(sh.read("store").ids, range(60))
