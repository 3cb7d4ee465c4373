"""Every example and every code block in the docs runs, and the references are current."""

import http.client
import importlib
import inspect
import json
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import streamhash as sh
from streamhash.cli.app import app
from streamhash.learning.network import select

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
MANUAL = [*sorted((ROOT / "docs").glob("*.md")), ROOT / "CHANGELOG.md"]
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *MANUAL]


@pytest.fixture(autouse=True)
def films(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("EXAMPLES", str(EXAMPLES))
    runpy.run_path(EXAMPLES / "make_films.py")


def shell(script):
    """Run a script in Bash. Its calls of `streamhash` come back to this process, which spares seconds of imports."""
    ours, theirs = socket.socketpair()
    ask = f'printf "%s\\n" "${{*@Q}}" >&{theirs.fileno()}; read -r status <&{theirs.fileno()}'
    command = f'streamhash() {{ local status; {ask}; cat .output; return "$status"; }}; export -f streamhash\n{script}'
    with ours, subprocess.Popen(["bash", "-euo", "pipefail", "-c", command], pass_fds=[theirs.fileno()]) as bash:
        theirs.close()
        with ours.makefile(encoding="utf-8") as calls:
            for call in calls:
                result = CliRunner().invoke(app, shlex.split(call))
                print(call, result.stderr, result.exception or "")
                Path(".output").write_bytes(result.stdout_bytes)
                ours.sendall(b"%d\n" % result.exit_code)
    assert bash.returncode == 0


def test_a_command_that_fails_ends_its_script():
    with pytest.raises(AssertionError):
        shell("streamhash info absent.zarr; touch reached")
    assert not Path("reached").exists()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, monkeypatch):
    """The README's `sh` block installs and runs what these tests are, so it is left to .ci/run."""
    monkeypatch.setattr(select, "_ALLOWANCE", 0)  # a network takes its first settings, and tries no others
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"```(python|bash)\n(.*?)```", text, re.S):
        exec(code, names) if language == "python" else shell(code)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in re.sub("[,?]", "", path.read_text(encoding="utf-8").lower())


def test_the_manual_is_short_and_each_page_shows_an_example_with_its_output():
    texts = [page.read_text(encoding="utf-8") for page in MANUAL]
    assert len(texts) <= 14
    assert sum(len(text.split()) for text in texts) <= 15_000
    for text in texts[:-1]:
        assert re.search(r"```(python|bash)\n[^`]+```\n\n```text\n[^`]", text), text.splitlines()[0]


def test_the_list_of_commands_is_current():
    generator = runpy.run_path(ROOT / "docs" / "generate.py")
    assert generator["REFERENCE"].read_text(encoding="utf-8") == generator["current_reference"](), (
        "run docs/generate.py"
    )


def test_the_api_page_links_each_public_name_to_its_source():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    links = dict(re.findall(r"\[`sh\.(\w+)`\]\(\.\./(.*?)\)", text))
    assert links.keys() == set(sh.__all__)
    for name, path in links.items():
        module = importlib.import_module(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
        assert module is getattr(sh, name) or re.search(rf"^(class|def) {name}\b", inspect.getsource(module), re.M)


@pytest.mark.slow
def test_quickstart(capsys):
    runpy.run_path(EXAMPLES / "quickstart.py")
    ours, mean = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours < 0.85 * mean


def test_bags_example(capsys):
    runpy.run_path(EXAMPLES / "bags.py")
    output = capsys.readouterr().out
    assert float(re.search(r"sheets: (\S+)", output)[1]) > 0.9
    assert float(re.search(r"that digit: (\d+)%", output)[1]) > 85


def test_daily_additions_can_be_rerun(capsys):
    for added in (1000, 0):
        runpy.run_path(EXAMPLES / "daily_additions.py")
        assert capsys.readouterr().out == f"day-2.parquet: added {added} rows\nfilms.zarr holds 3000 rows\n"


@pytest.mark.slow
def test_doubtful_rows_are_found(capsys):
    runpy.run_path(EXAMPLES / "doubtful_rows.py")
    assert int(re.search(r"(\d+) of the top 20", capsys.readouterr().out)[1]) >= 18


@pytest.mark.slow
def test_the_nightly_script_corrects_erases_and_refits():
    shell('"$EXAMPLES/nightly.sh"')
    assert pd.read_parquet("nightly.parquet").shape == (100, 6)
    films = pd.read_csv("exports/day-1.csv")
    for folder in ("corrections", "erasures"):
        Path(folder).mkdir()
    films[:2].filter(regex="film|stars").assign(stars_1=10**9).to_csv("corrections/1.csv", index=False)
    films[1:3][["film"]].to_csv("erasures/1.csv", index=False)
    films[-50:].assign(film=[f"checked-{number}" for number in range(50)]).to_csv("checked.csv", index=False)
    for max_kl, is_refitted in ((1, False), (0, True)):
        curve = sh.load("nightly-model.zarr").history_
        shell(f'KEEP=0s MAX_KL={max_kl} "$EXAMPLES/nightly.sh"')
        model = sh.load("nightly-model.zarr")
        assert (len(model.index_), model.get(["film-0"])[1][0, 0].round(3)) == (2998, 1)
        assert model.history_.equals(curve) != is_refitted


@pytest.mark.slow
def test_the_service_of_a_classifier_answers_and_refuses_bad_rows():
    rows = pd.read_csv("new.csv")
    table = rows.filter(regex="^f[0-9]").assign(kind=rows.f3.gt(0).map({True: "up", False: "down"}))
    model = sh.fit_files(sh.NeuralHashClassifier(hidden=[], epochs=20), table, classes="kind", store="model.zarr")
    rows = rows[:3]
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "service.py", "model.zarr", "0"], stdout=subprocess.PIPE
    ) as server:
        try:
            port = int(server.stdout.readline().rpartition(b":")[2])

            def post(table):
                connection = http.client.HTTPConnection("127.0.0.1", port)
                connection.request("POST", "/", table.to_json(orient="records"))
                with connection.getresponse() as response:
                    return response.status, json.load(response)

            (status, answers), (refusal, message) = post(rows), post(rows.drop(columns="f3"))
        finally:
            server.kill()
    assert (status, refusal) == (200, 400)
    pd.testing.assert_frame_equal(
        pd.DataFrame(answers), pd.DataFrame(model.predict_proba(rows), columns=["down", "up"])
    )
    assert "f3" in message["error"]
