"""Each vote counts once, whatever the exports, against pandas."""

import numpy as np
import pandas as pd
import pytest
from table_samples import matrix, saved

import streamhash as sh
from streamhash.data import ingest

JOIN = {"ids": "item", "classes": "answer"}
ITEMS = pd.DataFrame({"item": range(30), "x": np.arange(30) / 4})


def make_votes(n, seed=0):
    """The first 30 are one for each item, and some raters change their minds."""
    random = np.random.default_rng(seed)
    items = np.append(range(30), random.integers(30, size=n))[:n]
    raters = [f"rater-{number}" for number in random.integers(6, size=n)]
    return pd.DataFrame({"item": items, "who": raters, "answer": random.choice(list("abc"), n)})


VOTES = make_votes(200)
PAIRS = VOTES[["item", "answer"]]


def tally(votes):
    return dict(pd.crosstab(votes.item, votes.answer).apply(list, axis=1))


def newest(*votes):
    return tally(pd.concat(votes).drop_duplicates(["item", "who"], keep="last").reset_index())


def counts(data):
    return dict(zip(matrix(data.ids).tolist(), matrix(data.labels).tolist(), strict=True))


@pytest.fixture
def deliver(tmp_path):
    """Ingest a file of votes, which is gone afterwards."""
    items, names = saved(ITEMS, "csv", tmp_path), iter(range(99))

    def run(votes, form="csv", name=None, **options):
        path = saved(votes, form, tmp_path, name or f"votes-{next(names)}")
        try:
            return sh.ingest(items, tmp_path / "data", labels_from=path, **JOIN, **options)
        finally:
            path.unlink()

    return run


def test_the_newest_vote_of_a_rater_counts_across_ingestions(tmp_path, deliver):
    assert counts(deliver(VOTES[:60], name="export", raters="who")) == newest(VOTES[:60])
    data = deliver(VOTES[:120], name="export")
    assert counts(data) == newest(VOTES[:120])
    data.compact()
    assert counts(deliver(VOTES[100:], "parquet")) == newest(VOTES)
    assert deliver(VOTES, "jsonl").added.rows == 0
    changed = VOTES[-1:].assign(answer="a" if VOTES.answer.iloc[-1] != "a" else "b")
    data = deliver(changed)
    assert (counts(data), data.added.replaced) == (newest(VOTES, changed), 1)
    assert not [path for path in (tmp_path / "data").rglob("*") if path.is_file() and b"rater-" in path.read_bytes()]


def test_raters_are_not_taken_up_later_or_confused_with_the_ids(deliver):
    with pytest.raises(ValueError, match="a column of its own"):
        deliver(VOTES, raters="item")
    deliver(VOTES[:60])
    with pytest.raises(ValueError, match=r"not ingested with raters='who'.*overwrite=True"):
        deliver(VOTES, raters="who")
    assert counts(deliver(VOTES, raters="who", overwrite=True)) == newest(VOTES)


UNIQUE = VOTES.drop_duplicates(["item", "who"])
REPEATS = {
    "cumulative": (PAIRS[:60], PAIRS),
    "overlapping": (PAIRS[:60], PAIRS[50:]),
    "overlapping, newest first": (PAIRS[:60][::-1], PAIRS[50:][::-1]),
    "cumulative and sorted": (PAIRS[:60], PAIRS[:90].sort_values(["answer", "item"])),
    "converted": (PAIRS, PAIRS),
    "with a further column": (PAIRS[:60], VOTES),
    "one vote with its rater": (UNIQUE[:60], UNIQUE[59:]),
}


@pytest.mark.parametrize("kind", REPEATS)
def test_a_file_that_repeats_votes_is_refused(tmp_path, deliver, kind):
    first, second = REPEATS[kind]
    files = [saved(first, "csv", tmp_path, "first"), saved(second, "parquet", tmp_path, "second")]
    with pytest.raises(ValueError, match=r"second\.parquet repeats votes of .*first\.csv.*raters="):
        sh.read(ITEMS, labels_from=files, **JOIN)
    deliver(first)
    with pytest.raises(ValueError, match=r"repeats votes of an earlier file.*raters=.*overwrite=True"):
        deliver(second, "parquet")
    assert counts(sh.read(tmp_path / "data")) == tally(first)


def test_votes_with_ids_of_their_own_count_once(tmp_path, deliver):
    votes = PAIRS.assign(time=pd.date_range("2026-01-01", periods=200, freq="6h"))
    files = [saved(votes[:60], "csv", tmp_path, "first"), saved(votes[40:], "parquet", tmp_path, "second")]
    (tmp_path / "copy.csv").write_bytes(files[0].read_bytes())
    assert counts(sh.read(ITEMS, labels_from=[*files, tmp_path / "copy.csv"], **JOIN)) == tally(votes)
    deliver(votes[:60])
    assert counts(deliver(votes[:90])) == tally(votes[:90])
    assert counts(deliver(votes[80:].sample(frac=1, random_state=0), "parquet")) == tally(votes)


@pytest.mark.parametrize("more", [{}, {"x": ITEMS.x}, {"day": "monday"}], ids=["bare", "of the item", "constant"])
def test_files_that_merely_agree_are_new_votes(tmp_path, more):
    first = PAIRS[:30].assign(**more)
    second = first.assign(answer=np.where(first.item == 25, np.where(first.answer == "a", "b", "a"), first.answer))
    tables = [first, second, first[3:20:2], make_votes(900, 1)[["item", "answer"]]]
    files = [saved(table, "csv", tmp_path, f"votes-{number}") for number, table in enumerate(tables)]
    assert counts(sh.read(ITEMS, labels_from=files, **JOIN)) == tally(pd.concat(tables, ignore_index=True))


def test_a_column_that_votes_share_by_chance_makes_no_repeat(tmp_path):
    seconds = np.random.default_rng(0).integers(100, size=(2, 600))
    tables = [make_votes(600, seed)[["item", "answer"]].assign(seconds=seconds[seed]) for seed in range(2)]
    assert len(tables[0].merge(tables[1]))
    files = [saved(table, "csv", tmp_path, f"votes-{number}") for number, table in enumerate(tables)]
    assert counts(sh.read(ITEMS, labels_from=files, **JOIN)) == tally(pd.concat(tables, ignore_index=True))


def test_other_columns_of_any_type_are_no_obstacle(tmp_path):
    votes = PAIRS.assign(meta=[{"tool": 1}] * 200, tags=[["a"]] * 200)
    files = [saved(votes[:60], "jsonl", tmp_path), saved(votes[60:].assign(raw=b"\xff"), "parquet", tmp_path)]
    assert counts(sh.read(ITEMS, labels_from=files, **JOIN)) == tally(PAIRS)


def test_one_long_table_needs_no_second_file(tmp_path):
    table, store = VOTES.merge(ITEMS, how="left"), tmp_path / "data"
    data = sh.read(table, raters="who", **JOIN)
    assert (counts(data), data.feature_names, matrix(data.features).ravel().tolist()) == (
        newest(VOTES),
        ["x"],
        list(ITEMS.x),
    )
    sh.ingest(saved(table[:20], "csv", tmp_path), store, raters="who", **JOIN)
    assert counts(sh.ingest(saved(table, "csv", tmp_path), store)) == newest(VOTES)
    with pytest.raises(ValueError, match="differ in the column 'seconds'"):
        sh.read(table.assign(seconds=np.arange(200) / 8), raters="who", **JOIN)
    moved = saved(table[:1].assign(x=9.0, who="new"), "parquet", tmp_path)
    with pytest.raises(ValueError, match=r"such as 0, with other columns.*replace=True"):
        sh.ingest(moved, store)
    data = sh.ingest(moved, store, replace=True)
    assert (counts(data), matrix(data.features)[-1].tolist()) == (newest(VOTES, VOTES[:1].assign(who="new")), [9])


@pytest.mark.filterwarnings("ignore:The fit seems to have learned nothing")
def test_a_model_remembers_its_raters_and_loses_no_votes(tmp_path):
    table = VOTES.merge(ITEMS, how="left")
    first, second = saved(table[table.item < 20], "csv", tmp_path, "1"), saved(table[table.item >= 20], "csv", tmp_path)
    model = sh.fit_files(sh.BCTable(), first, raters="who", **JOIN)
    assert model.add_files([first, second]) == sh.Added(rows=10, files=1, skipped=1)
    late = table[:1].assign(who="new")
    third = saved(late, "csv", tmp_path, "3")
    with pytest.raises(ValueError, match="keeps no counts to add votes to"):
        model.add_files(third)
    with pytest.raises(ValueError, match=r"would lose their votes in .*1\.csv"):
        model.add_files(third, replace=True)
    model.add_files([first, second, third], replace=True, force=True)
    expected = np.array(list(newest(VOTES, late).values()))
    np.testing.assert_allclose(model.get(range(30))[1], expected / expected.sum(axis=1, keepdims=True), rtol=1e-6)
    assert (
        model.add_files(saved(pd.DataFrame([{"item": 50, "x": 1, "a": 1, "b": 2, "c": 0}]), "csv", tmp_path, "4")).rows
        == 1
    )


def test_a_rater_may_give_a_bag_several_labels(tmp_path):
    bags = saved(pd.DataFrame({"item": [1, 1, 2], "x": [1.0, 2, 3]}), "csv", tmp_path)
    votes = pd.DataFrame({"item": [1, 1, 2], "who": 7, "answer": ["a", "b", "c"]})
    options = {"bag": "item", "classes": "answer", "raters": "who"}
    sh.ingest(bags, tmp_path / "data", labels_from=saved(votes, "csv", tmp_path, "1"), **options)
    data = sh.ingest(bags, tmp_path / "data", labels_from=saved(votes.assign(item=[1, 2, 2]), "csv", tmp_path, "2"))
    assert counts(data) == {1: [1, 1, 0], 2: [0, 1, 1]}


@pytest.mark.parametrize("raters", [None, "who"])
def test_a_replaced_item_keeps_its_votes(tmp_path, deliver, raters):
    deliver(UNIQUE, raters=raters)
    vote = pd.DataFrame({"item": [3], "who": "new", "answer": "a"})
    fix, more = saved(ITEMS[3:5].assign(x=9), "csv", tmp_path, "fix"), saved(vote, "csv", tmp_path, "more")
    data = sh.ingest(fix, tmp_path / "data", labels_from=more, replace=True)
    assert (counts(data), matrix(data.features)[-2:].tolist()) == (newest(UNIQUE, vote), [[9], [9]])


def test_rows_that_came_without_votes_can_get_some(tmp_path):
    table = ITEMS.assign(answer=VOTES.answer[:30])
    sh.ingest(saved(table, "parquet", tmp_path), tmp_path / "data", **JOIN)
    options = {"labels_from": saved(PAIRS[30:35], "csv", tmp_path, "votes")}
    sh.ingest(tmp_path / "rows.parquet", tmp_path / "data", **options)
    data = sh.ingest(saved(table[:1], "csv", tmp_path, "fix"), tmp_path / "data", replace=True)
    data.compact()
    assert counts(data) == tally(PAIRS[:35]) | {0: [float(VOTES.answer[0] == name) for name in "abc"]}


def test_erased_items_and_their_votes_are_left_out_and_counted(tmp_path, deliver):
    deliver(VOTES[:60], raters="who").delete([3, 4])
    kept = VOTES[~VOTES.item.isin([3, 4])]
    data = deliver(VOTES)
    assert (counts(data), data.added.erased) == (newest(kept), 200 - len(kept))
    with pytest.raises(ValueError, match="was deleted"):
        deliver(VOTES[3:5])
    data = deliver(VOTES[VOTES.item != 3], raters="who", overwrite=True)
    assert (counts(data), data.added.erased) == (newest(kept), 2 + sum(VOTES.item == 4))


def test_votes_are_counted_again_if_another_run_came_first(deliver, monkeypatch):
    deliver(VOTES[:60], raters="who")
    commit, rivals = ingest.Publisher.commit, [VOTES[60:120]]

    def overtaken(publisher):
        if rivals:
            deliver(rivals.pop())
        commit(publisher)

    monkeypatch.setattr(ingest.Publisher, "commit", overtaken)
    assert (counts(deliver(VOTES[120:])), rivals) == (newest(VOTES), [])


def test_an_earlier_export_that_grows_does_not_overrule_a_later_one(tmp_path):
    long = VOTES.merge(ITEMS)
    first, second, more = long[:120], long[120:190], long[190:]
    paths = [saved(votes, "csv", tmp_path, f"week-{week}") for week, votes in enumerate([first, second])]
    sh.ingest(paths, tmp_path / "data", raters="who", **JOIN)
    saved(pd.concat([first, more]), "csv", tmp_path, "week-0")
    for given in (paths[0], paths):
        with pytest.raises(ValueError, match=r"week-0.csv has changed, .* overrule the later ones in .*week-1.csv"):
            sh.ingest(given, tmp_path / "data")
    assert counts(sh.read(tmp_path / "data")) == newest(first, second) != newest(second, first)
    saved(pd.concat([second, more[:5]]), "csv", tmp_path, "week-1")  # with both changed, they keep their order
    assert counts(sh.ingest(paths, tmp_path / "data")) == newest(first, more, second, more[:5])
    saved(pd.concat([first, more, more[:1]]), "csv", tmp_path, "week-0")
    with pytest.raises(ValueError, match="overrule"):
        sh.ingest(paths, tmp_path / "data")
    assert counts(sh.ingest(paths, tmp_path / "data", replace=True)) == newest(second, more[:5], first, more, more[:1])


def test_a_changed_file_of_items_is_named_before_the_votes_that_need_it(tmp_path):
    options = JOIN | {"raters": "who"}
    old, new = (saved(votes, "csv", tmp_path, f"votes-{len(votes)}") for votes in (VOTES[:20], VOTES[20:30]))
    sh.ingest(saved(ITEMS[:20], "csv", tmp_path), tmp_path / "data", labels_from=old, **options)
    items = saved(ITEMS, "csv", tmp_path)
    with pytest.raises(ValueError, match=r"has changed since .* replace=True"):
        sh.ingest(items, tmp_path / "data", labels_from=new)
    assert counts(sh.ingest(items, tmp_path / "data", labels_from=new, replace=True)) == newest(VOTES[:30])


@pytest.mark.parametrize("missing", ["auto", "fill"])
@pytest.mark.parametrize("column", ["x", "day", "shop", "note"])
def test_the_column_in_which_the_votes_of_an_item_differ_is_named(column, missing):
    values = {"x": [1, 2], "day": ["2026-01-01", "2026-01-02"], "shop": ["a", "b"], "note": ["so good", "so bad"]}
    table = pd.DataFrame({name: pair if name == column else pair[0] for name, pair in values.items()})
    kinds = {"features": "x", "dates": "day", "categories": "shop", "text": "note", "missing": missing}
    with pytest.raises(ValueError, match=f"differ in the column '{column}' in"):
        sh.read(table.assign(item=1, who=["a", "b"], answer=["a", "b"]), raters="who", **JOIN, **kinds)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_later_votes_need_not_repeat_the_columns_of_their_items(tmp_path, form):
    votes = VOTES.assign(time=range(200))
    sh.ingest(saved(votes[:120].merge(ITEMS), form, tmp_path), tmp_path / "data", raters="who", exclude="time", **JOIN)
    assert counts(sh.ingest(saved(votes[120:], form, tmp_path, "later"), tmp_path / "data")) == newest(VOTES)
