"""Every example and every code block in the docs runs, and the references are current."""

import doctest
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streamhash as sh

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def films(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("EXAMPLES", str(EXAMPLES))
    runpy.run_path(EXAMPLES / "make_films.py")


def shell(script):
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page):
    """The README's `sh` block installs and runs what these tests are, so it is left to .ci/run."""
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"```(python|bash)\n(.*?)```", text, re.S):
        exec(code, names) if language == "python" else shell(code)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / (target or page.name)
        assert path.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text(encoding="utf-8").lower().replace(
            ",", ""
        )


def test_the_references_are_current():
    for path, text in runpy.run_path(ROOT / "docs" / "generate.py")["pages"]():
        assert path.read_text(encoding="utf-8") == text, "run python docs/generate.py"


def test_the_examples_in_docstrings():
    examples = re.findall(r"```pycon\n(.*?)```", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.S)
    names = {"np": np, "sh": sh} | {name: getattr(sh, name) for name in sh.__all__}
    test = doctest.DocTestParser().get_doctest("\n".join(examples), names, "api.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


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
def test_the_nightly_script_can_be_rerun():
    shell('"$EXAMPLES/nightly.sh"')
    first = pd.read_parquet("nightly.parquet")
    shell('"$EXAMPLES/nightly.sh"')
    assert first.shape == (100, 6)
    pd.testing.assert_frame_equal(pd.read_parquet("nightly.parquet"), first)
