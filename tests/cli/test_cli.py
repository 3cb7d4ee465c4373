import io
import json
import os
import pty
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from oracles import make_bags, make_data
from typer.testing import CliRunner

import streamhash as sh
from streamhash.cli.app import app
from streamhash.data import opening
from streamhash.model import files

X, y = make_data(300)
LABELS = ["=stars", "[red]", "$5", 'the "rest"']
FILMS = (
    pd.DataFrame(X)
    .add_prefix("f")
    .assign(film=[f"film {row}" for row in range(300)], **dict(zip(LABELS, y.T, strict=True)))
)
COLUMNS = ["--ids", "film", *(word for label in LABELS for word in ("--labels", label))]
COMMAND = [sys.executable, "-m", "streamhash"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    (tmp_path / "exports").mkdir()
    FILMS[:200].to_csv("exports/1.csv", index=False)


def run(*words, status=0):
    result = CliRunner().invoke(app, [*words[0].split(), *words[1:]], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def rows():
    return json.loads(run("info model --json").stdout)["rows"]


@pytest.mark.parametrize("method", ["ridge", "bcldl", "bctable"])
def test_from_exports_to_predictions(method):
    run("ingest exports --to data", *COLUMNS)
    assert run(f"fit data --to model --method {method} --bits 12 --memory 100MB --quiet").output == ""
    FILMS[200:].iloc[:, ::-1].assign(note="text").to_parquet("new.parquet")
    table = pd.read_csv(io.StringIO(run("predict model new.parquet --ids film").stdout), index_col="id")
    assert (list(table), list(table.index)) == (["'=stars", *LABELS[1:]], list(FILMS["film"][200:]))
    model = sh.load("model")
    np.testing.assert_allclose(table, model.predict(X[200:]))
    run("predict model new.parquet --to out.npy")
    np.testing.assert_allclose(np.load("out.npy"), table)
    near = pd.read_csv(io.StringIO(run("search model new.parquet --neighbors 3").stdout))
    assert near["neighbor"].tolist() == model.kneighbors(X[200:], 3)[1].ravel().tolist()


def test_a_nightly_job_can_be_rerun():
    run("ingest exports --to data", *COLUMNS)
    run("fit data --to model --method bctable")
    FILMS[200:250].to_parquet("exports/2.parquet")
    for _ in range(2):
        run("ingest exports --to data", *COLUMNS)
        run("add model data")
        run("add model exports --ids film")
        assert rows() == 250
    FILMS[240:].to_parquet("exports/2.parquet")
    assert "2.parquet has changed" in run("add model exports --ids film", status=1).stderr
    run("add model exports --ids film --replace")
    assert rows() == 300
    FILMS[["film"]][:7].to_csv("gone.csv", index=False)
    assert "Deleted 7 rows" in run("delete model gone.csv --ids film").stderr
    assert json.loads(run("compact model --json").stdout)["segments"] == 1
    assert json.loads(run("vacuum model --older-than 0s --json").stdout)["bytes_freed"] > 0
    assert json.loads(run("verify model --json").stdout)["whole"]
    assert rows() == 293
    assert "[red], $5" in run("info data").stdout


def save_pair(folder, some, labels=y):
    os.makedirs(folder, exist_ok=True)
    np.save(f"{folder}/X.npy", X[some])
    np.save(f"{folder}/y.npy", labels[some])


@pytest.mark.parametrize(("first", "second"), [("day1", "data"), ("data", "day1")])
def test_files_that_belong_together_are_known_by_either_route(first, second):
    save_pair("day1", slice(100))
    run("ingest day1 --to data")
    run(f"fit {first} --to model --method bctable")
    assert "Added 0 rows from 0 files, and skipped 2" in run(f"add model {second}").stderr
    save_pair("day2", slice(100, 150))
    run("add model day2")
    os.rename("day1", "archive")
    for source in ("archive", "day2"):
        run(f"ingest {source} --to data")
        run(f"add model {source}")
    run("add model data")
    assert rows() == 150
    save_pair("day2", slice(100, 150), y[::-1])
    assert "y.npy" in run("add model day2", status=1).stderr


def test_new_features_beside_the_same_labels_are_new_rows():
    save_pair("day1", slice(100))
    save_pair("day2", slice(100, 200), np.roll(y, 100, axis=0))
    run("fit day1 --to model --method bctable")
    assert "clearly worse" in run("add model day2", status=3).stderr
    run("add model day2 --force")
    for day in ("day1", "day2"):
        run(f"ingest {day} --to data")
    assert rows() == len(sh.read("data").labels) == 200


@pytest.mark.parametrize("source", ["exports", "first.parquet", "data"])
def test_the_column_of_ids_is_remembered(source):
    FILMS[:200].to_parquet("first.parquet")
    run("ingest exports --to data", *COLUMNS)
    run(f"fit {source} --to model --method bctable", *COLUMNS)
    FILMS[200:].to_csv("new.csv", index=False)
    assert pd.read_csv(io.StringIO(run("predict model new.csv").stdout))["id"].tolist() == FILMS["film"][200:].tolist()
    for command in ("add model new.csv", "ingest new.csv --to data"):
        assert "Warning" not in run(command).stderr
    assert sh.read("data").ids[-1].compute() == "film 299"
    FILMS[["film"]][290:].to_csv("gone.csv", index=False)
    assert "Deleted 10 rows" in run("delete model gone.csv").stderr


def test_a_fit_in_python_notes_the_files_of_an_ingested_set():
    data = sh.ingest("exports", "data", ids="film", labels=LABELS)
    sh.BCTable().fit(data.features, data.labels, ids=data.ids, store="model")
    sh.BCTable().fit(data.features[:50], data.labels[:50], store="part")
    FILMS[200:].to_parquet("exports/2.parquet")
    run("ingest exports --to data")
    assert "Added 100 rows from 1 file, and skipped 1" in run("add model data").stderr
    assert "skipped 0" in run("add part data").stderr


def test_rows_that_come_again_under_a_new_name_are_refused():
    run("ingest exports --to data", *COLUMNS)
    run("fit data --to model --method bctable")
    FILMS[150:].to_parquet("exports/rewritten.parquet")
    for command in ("ingest exports --to data", "add model exports"):
        message = run(command, status=1).stderr
        assert "50 row(s) with an id that the store has already, such as 'film 150'" in message
        assert "--replace" in message


def test_an_old_copy_of_a_corrected_file_is_not_taken_again():
    run("ingest exports --to data", *COLUMNS)
    run("fit data --to model --method bctable")
    for shares in ([1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0]):
        FILMS[:200].assign(**dict(zip(LABELS, shares, strict=True))).to_csv("exports/1.csv", index=False)
        run("add model exports --replace")
        assert "Added 0 rows" in run("add model data --replace").stderr
        assert sh.load("model").get("film 0")[1].tolist() == shares


def test_a_correction_can_be_taken_back():
    run("fit exports --to model --method bctable", *COLUMNS)
    for day, shares in enumerate([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0]]):
        os.mkdir(f"day{day}")
        FILMS[:1].assign(**dict(zip(LABELS, shares, strict=True))).to_csv(f"day{day}/fix.csv")
        run(f"add model day{day} --ids film --replace")
        assert sh.load("model").get("film 0")[1].tolist() == shares


def test_a_refit_notices_an_add_while_it_parses(monkeypatch):
    run("fit exports --to model --method bctable", *COLUMNS)
    opened = files.open_units
    monkeypatch.setattr(
        files,
        "open_units",
        lambda *args, **more: sh.load("model").add(X[:1], y[:1], ids=["new"]) and opened(*args, **more),
    )
    assert "Rows were added" in run("fit exports --to model --method bctable --overwrite", *COLUMNS, status=1).stderr
    assert rows() == 201


@pytest.mark.slow
def test_evaluate(tmp_path):
    report = json.loads(
        run("evaluate exports --folds 3 --method bcldl --set n_bits=8 --json --plot p.png", *COLUMNS).stdout
    )
    assert report["BCLDL"]["cosine"] == pytest.approx(
        sh.evaluate(sh.BCLDL(n_bits=8), X[:200], y[:200], folds=3)["cosine"].iloc[0]
    )
    assert report["mean"]["cosine"] < report["BCLDL"]["cosine"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_bags():
    bags, labels = make_bags(60)
    sizes = [len(bag) for bag in bags]
    frame = pd.DataFrame(np.vstack(bags)).add_prefix("f").assign(image=np.repeat(np.arange(60), sizes))
    frame.assign(**dict(zip(["sea", "sky", "sun"], labels.repeat(sizes, axis=0).T, strict=True))).to_csv("bags.csv")
    run("fit bags.csv --bag image --labels sea,sky,sun --to model --method mimlh --bits 128")
    table = pd.read_csv(io.StringIO(run("predict model bags.csv --bag image").stdout), index_col="id")
    assert list(table) == ["sea", "sky", "sun"]
    np.testing.assert_array_equal(table, sh.MIMLH(n_hashes=32).fit(bags, labels).predict(bags))
    assert "average_precision" in run("evaluate bags.csv --bag image --labels s?? --method mimlh --folds 2").stdout
    assert "model of bags" in run("add model bags.csv", status=1).stderr
    assert run("predict model bags.csv").stdout == run("predict model bags.csv --bag image").stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv --to new", "no data file at absent.csv"),
        ("fit exports --to model", "--overwrite"),
        ("fit exports --to new --ids film", "--labels"),
        ("ingest exports --to new --labels film", "line 2, column 'film': 'film 0' is not a number"),
        ("fit exports --to new --ids film --labels $5 --set colour=red", "no parameter 'colour'"),
        ("fit exports --to new --ids film --labels $5 --method bctable --bits 99", "from 1 to 16"),
        ("predict model short.csv", "nothing named 'f3'"),
        ("predict model exports --to out.xlsx", "'.parquet'"),
        ("predict model exports --to short.csv", "--overwrite"),
        ("predict model exports --memory lots", "--memory must be a size"),
        ("predict exports short.csv", "no store"),
        ("delete model short.csv --ids name", "nothing named 'name'"),
    ],
)
def test_a_mistake_gets_one_message(command, message):
    run("fit exports --to model --method bctable", *COLUMNS)
    FILMS.drop(columns="f3").to_csv("short.csv")
    result = run(command, status=1)
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert message in result.stderr


@pytest.mark.slow
def test_help_has_examples_and_imports_no_numeric_library():
    for command in app.registered_commands:
        name = command.callback.__name__.replace("_", "-")
        assert run(f"{name} --help").stdout.split("Example:")[1].split()[:2] == ["streamhash", name]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "fit", "--help"], capture_output=True, text=True, check=True
    )
    assert "typer" in done.stderr
    assert not any(name in done.stderr for name in ("numpy", "dask", "pandas", "pyarrow"))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_closed_pipe_and_ctrl_c_end_cleanly(tmp_path):
    run("fit exports --to model --method bcldl --bits 64", *COLUMNS)
    np.save("many.npy", np.tile(X, (4000, 1)).astype("f4"))
    with subprocess.Popen(
        [*COMMAND, "predict", "model", "many.npy", "--memory", "99MB"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.readline().startswith(b"'=stars")
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (0, b"")
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "predict", "model", "many.npy", "--to", "out.csv", "--memory", "9MB"],
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        os.close(theirs)
        shown = b""
        while b"Writing" not in shown:
            shown += os.read(ours, 999)
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        while b"Interrupted" not in shown:
            shown += os.read(ours, 999)
        assert process.wait() == 130
    assert b"Traceback" not in shown
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exports", "many.npy", "model"]


@pytest.mark.slow
def test_a_scheduler_does_the_work(cluster):
    run("ingest exports --to data", *COLUMNS)
    before = cluster.scheduler.n_tasks
    run(f"fit data --to model --method bctable --scheduler {cluster.scheduler_address}")
    assert cluster.scheduler.n_tasks > before + 8
    assert rows() == 200


def test_an_unknown_method_is_refused():
    assert "'tiny' is not one of 'ridge', " in run("fit exports --to model --method tiny", status=2).stderr


def test_a_fit_parses_its_input_once(monkeypatch):
    parsed, parse = [], opening.parse_unit
    monkeypatch.setattr(opening, "parse_unit", lambda *args: parsed.append(args[1].is_surveying) or parse(*args))
    assert "Fitted RidgeHashLDL" in run("fit exports --to model --method ridge", *COLUMNS).stderr
    assert parsed == [True, False]  # the first only looks at the start


def test_a_users_text_is_never_taken_for_an_argument():
    os.mkdir("a ids=b")
    assert "no data file at a ids=b." in run("ingest --to data", "a ids=b", status=1).stderr


def test_ids_are_deleted_from_every_file_of_arrays():
    np.savez("rows.npz", X=X, y=y)
    run("fit rows.npz --to model --method bctable")
    for number in range(3):
        np.savez(f"gone{number}.npz", ids=[number, 10 + number])
    assert run("delete model gone*.npz").stderr == "Deleted 6 rows. model holds 294 rows.\n"


def test_a_deletion_lasts_and_a_change_is_undone():
    run("fit exports --to model --method bctable", *COLUMNS)
    before = run("predict model exports").stdout
    FILMS[200:].to_csv("new.csv", index=False)
    run("add model new.csv")
    assert run("predict model exports --commit 1").stdout == before != run("predict model exports").stdout
    FILMS[["film"]][:7].to_csv("gone.csv", index=False)
    run("delete model gone.csv")
    assert "7 row(s) that have been deleted" in run("rollback model --to 1", status=3).stderr
    assert "Left out 7" in run("fit exports --to model --method bctable --overwrite", *COLUMNS).stderr
    assert "Allowed 7" in run("restore model gone.csv").stderr
    run("rollback model --to 1")
    assert run("predict model exports").stdout == before
    commits = json.loads(run("history model --json").stdout)
    assert [one["operation"] for one in commits] == ["fit", "add", "delete", "fit", "restore", "rollback"]
    assert [one["rows"] for one in commits] == [200, 300, 293, 193, 193, 200]
