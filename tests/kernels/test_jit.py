"""Numba's cache, tried on a package of two tiny kernels beside a copy of jit.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

JIT = Path(__file__).parents[2] / "streamhash" / "kernels" / "jit.py"
INNER = "from toy.jit import kernel\n@kernel\ndef inner(x):\n    return x + {}\n"
OUTER = "from toy.jit import kernel\nfrom toy.inner import inner\n@kernel\ndef outer(x):\n    return 2 * inner(x)\n"
CALL = "from toy.outer import outer; print(outer(1), len(outer.stats.cache_hits))"

# Permissions do not stop root, so this refuses whatever a read-only file system would.
READ_ONLY = """
import errno, os, sys
def refuse(event, args):
    if event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
        raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse)
"""
DISK_FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "toy"
    folder.mkdir()
    shutil.copy(JIT, folder)
    (folder / "inner.py").write_text(INNER.format(1))
    (folder / "outer.py").write_text(OUTER)
    return folder


def run(package, prelude="", **variables):
    """Return the outer kernel's answer in a new process, and whether it came from the cache."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | variables
    output = subprocess.check_output([sys.executable, "-B", "-c", prelude + CALL], cwd=package.parent, env=environment)
    answer, hits = map(int, output.split())
    return answer, hits > 0


def test_a_change_in_a_called_kernel_is_noticed(package):
    assert run(package) == (4, False)
    assert run(package) == (4, True)
    (package / "inner.py").write_text(INNER.format(2))
    assert run(package) == (6, False)


def test_unlike_processors_share_no_file(package):
    def cached():
        return {path: path.read_bytes() for path in (package / "__pycache__").iterdir()}

    run(package)
    native = cached()
    assert run(package, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == (4, False)
    assert native.items() < cached().items()
    assert run(package) == (4, True)


def test_kernels_run_where_no_folder_is_writable(package):
    blocked = package / "__pycache__"
    blocked.touch()  # a file in the way stops root too
    assert run(package, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == (4, False)
    assert not list(package.parent.rglob("*.nbi"))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_read_only_cache_is_used(package, tmp_path, elsewhere):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} if elsewhere else {}
    assert run(package, **variables) == (4, False)
    assert (package / "__pycache__").exists() != elsewhere
    assert run(package, READ_ONLY, **variables) == (4, True)


def test_a_full_disk_or_a_damaged_file_costs_only_time(package, tmp_path):
    assert run(package, DISK_FULL, XDG_CACHE_HOME=str(tmp_path)) == (4, False)
    assert not list(tmp_path.rglob("*.nbc*"))
    assert run(package) == (4, False)
    for path in (package / "__pycache__").iterdir():
        path.write_bytes(path.read_bytes()[:20])
    assert run(package) == (4, False)
    assert run(package) == (4, True)


def test_a_step_gets_no_machine_code_of_its_own_and_numba_is_left_as_it_was(package):
    (package / "inner.py").write_text(INNER.format("min(x, 1)"))
    script = """
import gc, numba
from toy.inner import inner
from toy.outer import outer
assert outer(1) == 4 and gc.isenabled()
(step,) = inner.get_overload.__self__.overloads.values()
assert step.fndesc.mangled_name + ":" not in step.library.get_asm_str()
own = numba.cfunc("int64(int64)", error_model="numpy")(lambda x: min(x, 1))
assert own.ctypes(5) == 1 and inner(3) == 4
"""
    assert run(package, script) == (4, False)
