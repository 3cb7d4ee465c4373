"""What a fit of many passes keeps in memory, spills to disk, and reads again."""

import errno
import os
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from oracles import make_data
from scipy import sparse

import streamhash as sh

X, Y = make_data(40_000)
PASSES = 10  # of 8 bits


def fit(features=X, config=(), **settings):
    """The codes, and how many times the fit read the rows."""
    reads = []
    counted = da.from_array(features, (1000, -1), asarray=False).map_blocks(
        lambda block: reads.append(block.shape[0]) or block, meta=features[:0]
    )
    with dask.config.set({f"streamhash.{key}": value for key, value in ({"memory": "2MB"} | dict(config)).items()}):
        model = sh.BCLDL(n_bits=8, **settings).fit(counted, Y)
    return model.get(np.arange(len(Y)))[0], sum(reads) / len(Y)


@pytest.fixture(scope="module")
def expected():
    return sh.BCLDL(n_bits=8).fit(X, Y).transform(X)


@pytest.fixture
def mounted(monkeypatch, tmp_path):
    """Make the temporary folder seem to be a file system of some kind."""

    def mount(kind):
        mounts = [
            SimpleNamespace(mountpoint="/", fstype="ext4"),
            SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype=kind),
        ]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)

    with dask.config.set({"temporary-directory": str(tmp_path)}):
        yield mount


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("config", [{"memory": "1GB", "spill": 0}, {"spill": "1GB"}])
def test_rows_that_fit_in_memory_or_on_disk_are_read_once(expected, container, config):
    codes, reads = fit(container(X), config)
    assert reads == 1
    assert (codes == expected).all()


def test_the_rest_is_read_again(expected):
    (none, unspilled), (some, partly) = (fit(config={"spill": size}) for size in (0, "1MB"))
    assert 1 < partly < unspilled < PASSES
    assert (none == expected).all()
    assert (some == expected).all()


def test_a_sample_takes_two_reads():
    assert fit(max_samples=99)[1] == 2


def test_blocks_without_a_value_are_spilled():
    hollow = sparse.csr_array(X * (np.arange(len(X)) < 30_000)[:, None])
    assert (fit(hollow, {"spill": "1GB"})[0] == fit(hollow, {"spill": 0})[0]).all()


@pytest.mark.parametrize(("kind", "spills"), [("xfs", True), ("tmpfs", False)])
def test_by_default_rows_spill_only_to_a_real_disk(mounted, tmp_path, kind, spills):
    mounted(kind)
    assert (fit()[1] == 1) == spills
    assert not list(tmp_path.iterdir())
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


@pytest.mark.parametrize("allowed", [0, 7])
def test_a_full_disk_only_costs_time(monkeypatch, expected, allowed):
    write, calls = os.pwrite, iter(range(allowed))

    def filling(descriptor, data, offset):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[:20_000], offset)

    monkeypatch.setattr(os, "pwrite", filling)
    codes, reads = fit(config={"spill": "1GB"})
    assert reads > 1
    assert (codes == expected).all()


def test_a_missing_temporary_folder_only_costs_time(tmp_path, expected):
    with dask.config.set({"temporary-directory": str(tmp_path / "absent")}):
        assert (fit()[0] == expected).all()


def test_a_bad_setting_is_named():
    with pytest.raises(ValueError, match=r"streamhash\.spill must be a size such as '2GB', but is 'lots'"):
        fit(config={"spill": "lots"})
