"""Labels from another table, against pandas."""

import os
import signal
import threading

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_samples import FORMS, matrix, saved

import streamhash as sh
from streamhash.data.vote_join import VoteJoin, open_database
from streamhash.tables.bad_rows import BadRowLog

ITEMS = pd.DataFrame({"item": [30, 10, 20], "x": [3.0, 1.0, 2.0]})
VOTES = pd.DataFrame({"rater": "r", "item": [10, 20, 10, 30, 10], "answer": ["NA", "007", "-1", "NA", "NA"]})
COUNTS = [[0, 0, 1], [1, 0, 2], [0, 1, 0]]
JOIN = {"ids": "item", "classes": "answer"}


def with_votes(*rows):
    return pd.concat([VOTES, pd.DataFrame(list(rows), columns=["item", "answer"])], ignore_index=True)


@pytest.mark.parametrize("form", FORMS)
def test_votes_are_counted_for_each_item(tmp_path, form):
    data = sh.read(saved(ITEMS, form, tmp_path), labels_from=saved(VOTES, form, tmp_path, "votes"), **JOIN)
    assert (data.label_names, matrix(data.labels).tolist()) == (["-1", "007", "NA"], COUNTS)
    assert (matrix(data.ids).tolist(), matrix(data.features).tolist()) == ([30, 10, 20], [[3], [1], [2]])


@settings(max_examples=8)
@given(st.integers(1, 9000), st.booleans(), st.booleans())
def test_sums_match_pandas(n_items, text_ids, as_classes):
    random = np.random.default_rng(n_items)
    ids = random.permutation(n_items).astype(str if text_ids else int)
    votes = pd.DataFrame({"id": random.permutation(np.append(ids, random.choice(ids, 3 * n_items)))})
    if as_classes:
        votes["c"], options = random.integers(-2, 11, len(votes)), {"classes": "c"}
        expected = pd.crosstab(votes.id, votes.c)
    else:
        votes[["label_a", "label_b"]], options = random.random((len(votes), 2)) * [1, 0], {}
        expected = votes.groupby("id").sum()
    with dask.config.set({"streamhash.memory": "2MB"}):
        data = sh.read(pd.DataFrame({"id": ids, "x": 1}), labels_from=votes, **options)
    assert data.label_names == list(map(str, expected.columns))
    np.testing.assert_allclose(matrix(data.labels), expected.loc[ids], rtol=1e-14)


@pytest.mark.slow
def test_real_votes_in_any_order_give_their_matrix(tmp_path, shared):
    counts = matrix(sh.read(shared / "ldl" / "sentiment_votes.h5").labels)
    items, answers = np.indices(counts.shape).reshape(2, -1).repeat(counts.ravel(), axis=1)
    votes = pd.DataFrame({"item": items, "answer": answers - 4}).sample(frac=1, random_state=0)
    frame = pd.DataFrame({"item": range(len(counts)), "x": 1})
    data = sh.ingest(
        saved(frame, "parquet", tmp_path), tmp_path / "data", labels_from=saved(votes, "csv", tmp_path), **JOIN
    )
    assert data.label_names == list(map(str, range(-4, 5)))
    np.testing.assert_array_equal(matrix(data.labels), counts)


@pytest.mark.parametrize(
    ("items", "votes", "message", "kept"),
    [
        (ITEMS, with_votes((8, "NA"), (7, "NA"), (8, "NA")), "3 votes in .* for 2 ids, such as 7, with no item", 3),
        (ITEMS, VOTES[VOTES.item == 10], "2 items in .*, such as 30, with no vote", 1),
        (ITEMS.iloc[[0, 1, 1, 2, 2]], VOTES, "more than one row for 2 ids, such as 10,", None),
        (ITEMS.astype({"item": str}), VOTES, "3 text ids, such as '10', .* 3 integer ids, such as 10,.*text_ids", None),
        (ITEMS, VOTES.astype({"item": str}), "3 integer ids, such as 10, .* 3 text ids, such as '10',", None),
        (ITEMS, with_votes(("n/a", "NA")).astype({"item": str}), "4 text ids, such as 'n/a',", None),
        (ITEMS, VOTES[:0], "no votes", None),
        (ITEMS.rename(columns={"item": "other"}), VOTES, "nothing named 'item'", None),
    ],
)
def test_sides_that_do_not_fit(tmp_path, items, votes, message, kept):
    options = {"labels_from": saved(votes, "parquet", tmp_path, "votes"), **JOIN}
    items = saved(items, "parquet", tmp_path)
    with pytest.raises(ValueError, match=message):
        sh.ingest(items, tmp_path / "data", **options, skip_bad_rows=kept is None)
    assert not list(tmp_path.glob("data/*/*"))
    if kept:
        with pytest.warns(sh.StreamhashWarning, match=f"Dropped {message}"):
            data = sh.ingest(items, tmp_path / "data", **options, skip_bad_rows=True)
        assert len(ids := matrix(data.ids)) == kept
        assert matrix(data.features)[:, 0].tolist() == (ids / 10).tolist()
        assert matrix(data.labels)[ids == 10].sum() == 3


def test_text_ids_settle_a_mismatch_and_no_scratch_is_left(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        data = sh.read(ITEMS.astype({"item": str}), labels_from=VOTES, text_ids=True, **JOIN)
    assert matrix(data.labels).tolist() == COUNTS
    assert not list(tmp_path.iterdir())


def test_arrays_and_bags_take_votes_too(tmp_path):
    np.savez(tmp_path / "items.npz", X=ITEMS[["x"]], item=ITEMS.item)
    np.savez(tmp_path / "votes.npz", answer=VOTES.answer.to_numpy(str), item=VOTES.item)
    assert matrix(sh.read(tmp_path / "items.npz", labels_from=tmp_path / "votes.npz", **JOIN).labels).tolist() == COUNTS
    instances = pd.DataFrame({"doc": [5, 10, 20, 10], "x": [5.0, 1, 2, 3]})
    labels = pd.DataFrame({"doc": [20, 10, 10], "label_a": [0, 1, 1], "label_b": [0, 0, 1]})
    with pytest.warns(sh.StreamhashWarning, match="1 item .* such as 5"):
        data = sh.read(instances, bag="doc", labels_from=labels, skip_bad_rows=True)
    assert [bag.tolist() for bag in data.features] == [[[1], [3]], [[2]]]
    assert matrix(data.labels).tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("into", ["data set", "model"])
def test_reruns_count_each_vote_once(tmp_path, into):
    items, votes = tmp_path / "items", tmp_path / "votes"
    saved(ITEMS, "parquet", items, "1"), saved(with_votes((40, "-1")), "csv", votes, "1")
    with pytest.warns(sh.StreamhashWarning, match="1 vote .* such as 40"):  # noqa: PT031
        if into == "model":
            model = sh.fit_files(sh.BCTable(), items, labels_from=votes, skip_bad_rows=True, **JOIN)
        else:
            sh.ingest(items, tmp_path / "data", labels_from=votes, skip_bad_rows=True, **JOIN)

    def run():
        if into == "model":
            return model.add_files(items, labels_from=votes)
        return sh.ingest(items, tmp_path / "data", labels_from=votes).added

    assert run() == sh.Added(rows=0, files=0, skipped=2)
    (votes / "2.csv").write_text("item,answer\n40,NA\n10,NA\n")
    message = r"2\.csv is new, but none of the items are" if into == "model" else "such as 40, with no item"
    with pytest.raises(ValueError, match=message):
        run()
    (items / "2.csv").write_text("item,x\n40,4\n")
    if into == "model":  # a data set would add the vote to its counts
        with pytest.raises(ValueError, match="such as 10, that the store has already"):
            run()
    (votes / "2.csv").write_text("item,answer\n40,maybe\n")
    with pytest.raises(ValueError, match="new class 'maybe'"):
        run()
    (votes / "2.csv").write_text("item,answer\n40,NA\n")
    assert run() == sh.Added(rows=1, files=2, skipped=2)
    assert run() == sh.Added(rows=0, files=0, skipped=4)
    (items / "3.csv").write_text("item,x\n10,4\n")
    with pytest.raises(ValueError, match="already has 1 id, such as 10"):
        run()
    (items / "3.csv").unlink()
    (votes / "2.csv").write_text("item,answer\n40,NA\n40,007\n40,007\n")
    with pytest.raises(ValueError, match="has changed"):
        run()
    if into == "model":
        assert model.get([40])[1].tolist() == [[0.5, 0, 0.5]]
        model.add_files(items, labels_from=votes, replace=True)
        assert (len(model.index_), model.get([40])[1].tolist()) == (4, [[0.25, 0.5, 0.25]])
    else:
        assert matrix(sh.read(tmp_path / "data").labels).tolist() == [*COUNTS, [1, 0, 1]]


def test_an_interrupted_query_is_a_keyboard_interrupt_and_leaves_no_scratch(tmp_path):
    def wait_for_a_long_query():
        with dask.config.set({"temporary-directory": str(tmp_path)}), open_database() as database:
            join = VoteJoin(database, np.dtype(np.int64), "the items", "the votes", BadRowLog())
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            join.found("range(600000000) AS numbers(id) WHERE hash(id) = 0")

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            wait_for_a_long_query()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not list(tmp_path.iterdir())


def test_votes_may_end_each_line_with_a_separator(tmp_path):
    (tmp_path / "votes.csv").write_text("item,answer,\nq,yes,\nr,no,\nq,no,\n")
    items = pd.DataFrame({"item": ["q", "r"], "f": [0.5, 1.5]})
    data = sh.read(items, ids="item", labels_from=tmp_path / "votes.csv", classes="answer")
    assert (data.label_names, data.labels.compute().tolist()) == (["no", "yes"], [[1, 1], [1, 0]])
