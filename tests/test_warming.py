"""After `warm_up`, ordinary work compiles and loads no further kernel."""

import subprocess
import sys

import pytest

SCRIPT = """
import importlib, pathlib, pkgutil, re
import numpy as np
from numba.core.dispatcher import Dispatcher
import streamhash as sh
import streamhash.kernels

names = [one.name for one in pkgutil.iter_modules(streamhash.kernels.__path__)]
modules = [importlib.import_module(f"streamhash.kernels.{name}") for name in names]
kernels = {name: one for module in modules for name, one in vars(module).items() if isinstance(one, Dispatcher)}
sh.warm_up()
warmed = {name: set(kernel.signatures) for name, kernel in kernels.items()}

callers = [path for path in pathlib.Path(sh.__file__).parent.rglob("*.py") if path.parent.name != "kernels"]
code = "".join(text for path in callers if "streamhash.kernels" in (text := path.read_text()))
imported = " ".join(re.findall(r"(?:from streamhash.kernels.* import |tree[.]|layout[.])([\\w, ]+)", code))
cold = [name for name in re.findall(r"\\w+", imported) if name in kernels and not warmed[name]]
assert not cold, f"warm_up does not reach {cold}"

X = np.random.default_rng(1).normal(size=(9000, 20)).astype(np.float32)
for model in (sh.RidgeHashLDL(), sh.BCLDL(n_bits=200), sh.BCTable(), sh.NeuralHashLDL(epochs=1)):
    model.fit(X, np.exp(X[:, :4]), ids=np.arange(9000).astype(str)).delete(["7"])
    model.predict(X[:1]), model.predict(X[:300].astype(float)), model.kneighbors(X[:9], allowed=["1", "2"])
    model.compact()
late = {name: new for name, kernel in kernels.items() if (new := set(kernel.signatures) - warmed[name])}
assert not late, f"warm_up left {late}"
"""


@pytest.mark.slow
def test_warm_up_reaches_every_kernel():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    assert not done.stdout + done.stderr
