"""The code of 0.1.0, taken from this repository's history, still works with what today's code writes."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import dask
import numpy as np
import pytest
from changing import Shop, assert_holds, make_rows
from oracles import make_bags, make_data

import streamhash as sh
from streamhash.storage import codec
from streamhash.storage.manifest import Manifest

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
FIRST_RELEASE = "3e8e659"

SCRIPT = """
import sys
import numpy as np, pytest
import streamhash as sh

assert sh.__file__.startswith(sys.argv[1])
given = np.load("given.npz")
for name in ("old", "ridge", "kernel", "large"):
    model = sh.load(name)
    model.verify()
    np.testing.assert_allclose(model.predict(given[name + "_queries"]), given[name], atol=1e-12)
np.testing.assert_allclose(sh.load("bags").decision_function(given["bags_queries"]), given["bags"], atol=1e-9)
np.testing.assert_array_equal(sh.read("data").features, given["data"])
with pytest.raises(sh.StoreError, match="format version 2"):
    sh.HammingIndex.open("newer")

with pytest.raises(sh.StoreError, match="format version 2"):
    sh.read("changing/data")
synced = sh.load("changing/model")
assert sorted(synced.kneighbors(np.zeros((1, 4)), 99)[1][0]) == [*range(1, 41)]
synced.delete([5])
synced.compact()
rows = sh.read("changing/file-0.parquet")
sh.BCLDL(n_bits=20).fit(rows.features, rows.labels, ids=rows.ids, store="changing/first")

model.save("copied")
model.delete([5])
model.compact()

class Warm(sh.BCTable):
    def __init__(self, *, n_bits=3, max_samples=None, random_state=0, temperature=1.0):
        super().__init__(n_bits=n_bits)
        self.temperature = temperature

Warm().fit(given["data"], np.abs(given["data"]), store="subclass")
"""


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    command = ["git", "archive", FIRST_RELEASE, "streamhash"]
    archive = subprocess.run(command, cwd=HERE.parent, capture_output=True).stdout if shutil.which("git") else b""
    if not archive:
        pytest.skip("the history of the repository is absent")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(tar.extractfile(member).read())
    return folder


def test_both_releases_share_stores(first_release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = make_data(60_000)
    old = sh.load(shutil.copytree(HERE / "stores" / "format-1" / "bctable", "old"))
    narrow, rows = X[:, : old.n_features_in_], len(old.index_)
    first_id = old.kneighbors(narrow[:1])[1][0]
    ids = (
        None
        if old._opened.snapshot.manifest.id_kind == "default"
        else np.arange(9**9, 9**9 + 500).astype(first_id.dtype)
    )
    assert old.add(narrow[:500], y[:500, :3], ids=ids, key="by the new code") - old.delete(first_id) == 499
    assert len(old.index_) == rows + 499
    models = {
        "old": old,
        "ridge": sh.RidgeHashLDL(recall=0.9).fit(X[:300], y[:300], store="ridge"),
        "kernel": sh.RidgeHashLDL(kernel="rbf", n_landmarks=20).fit(X[:300], y[:300], store="kernel"),
        "large": sh.BCLDL(n_bits=8).fit(X, y, store="large"),  # its labels have a table of pieces
    }
    given = {"data": X[:50], "bags_queries": X[:6, :10].reshape(3, 2, 10)}
    for name, model in models.items():
        given[f"{name}_queries"] = X[:9, : model.n_features_in_]
        given[name] = model.predict(given[f"{name}_queries"])
    bags = sh.MIMLH(n_hashes=8, embed_labels=True).fit(*make_bags(40), store="bags")
    np.savez("rows.npz", X=X[:50], y=y[:50])
    sh.ingest("rows.npz", "data")
    np.savez("given.npz", bags=bags.decision_function(given["bags_queries"]), **given)
    sh.HammingIndex.create(8, "newer")
    newer = Manifest(n_bits=8, number=2, features=("structure:later",))
    Path("newer/commits/000000000002.json").write_bytes(codec.encode(newer))
    shop = Shop(tmp_path / "changing")
    shop.folder.mkdir()
    shop.ingest(make_rows(range(40)))
    shop.fit()
    shop.ingest(make_rows([1, 40], 1), replace=True).delete([0])
    sh.load(shop.model).sync(shop.data)

    environment = os.environ | {"PYTHONPATH": str(first_release)}
    subprocess.run([sys.executable, "-c", SCRIPT, str(first_release)], env=environment, check=True)

    assert (sh.load("old").recall, sh.load("ridge").recall) == (1.0, 0.9)
    with pytest.raises(ValueError, match=r"deleted: 1 row\(s\), such as 5"):
        sh.load(shop.model).refit(shop.data)
    assert sh.load("changing/first").sync(shop.data) == sh.Synced(added=1, replaced=1, deleted=1)
    assert_holds(sh.load("changing/first"), shop.stored())
    assert type(sh.load("subclass")) is sh.BCTable
    for name, first in (("copied", 0), ("large", 6)):
        with dask.config.set({"streamhash.memory": "1MB"}):  # so that both are read in pieces
            np.testing.assert_allclose(sh.load(name).get(range(first, 60_000, 7))[1], y[first::7])
