"""Real peaks of resident memory against the budget. `peaks.py` lists the cases, and says which are refused."""

import json
import platform
import subprocess
import sys

import peaks
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.libc_ver()[0] != "glibc", reason="peaks are read from Linux, after trimming glibc's heap"
    ),
]


@pytest.mark.parametrize(
    "name", [name if name == "BCLDL" else pytest.param(name, marks=pytest.mark.thorough) for name in peaks.CASES]
)
def test_fits_and_queries_keep_to_the_budget_or_are_refused(name, tmp_path):
    process = subprocess.run([sys.executable, peaks.__file__, name, tmp_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for case, line in zip(peaks.CASES[name], process.stdout.splitlines(), strict=True):
        megabytes = json.loads(line)
        assert (megabytes is not None) == case.runs, (case, megabytes)
        if case.runs:
            assert max(megabytes.values()) <= case.megabytes, (case, megabytes)
