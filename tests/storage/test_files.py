"""What every kind of `Files` promises, and the trial that comes before learning."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from conftest import SERVICES
from oracles import make_data

import streamhash as sh
from streamhash.storage.files import TEMPORARY
from streamhash.storage.paths import open_files

X, y = make_data(60)
slow = pytest.mark.slow


@pytest.fixture(params=["memory", "local", *SERVICES])
def files(request, tmp_path):
    if request.param in ("memory", "local"):
        return open_files(tmp_path / "a" / "b" if request.param == "local" else None)
    server = request.getfixturevalue("start_server")(request.param)
    return open_files(server.url, server.options)


def test_a_range_is_a_slice(files):
    for content in (b"0123456789", b""):
        files.write({"folder/file": [content]})
        assert files.read("folder/file").tobytes() == content
        for start, stop in [(0, 10), (2, 5), (4, 4), (7, 99), (10, 12), (50, 60)]:
            buffer = np.empty(stop - start, np.uint8)
            assert buffer[: files.read_into("folder/file", start, buffer)].tobytes() == content[start:stop]


@pytest.mark.parametrize("path", ["absent", "folder", "folder/file/below"])
def test_a_missing_file_has_no_range(files, path):
    files.write({"folder/file": [b"x"]})
    with pytest.raises(FileNotFoundError, match=path):
        files.read_into(path, 0, np.empty(1, np.uint8))


def test_names_can_start_after_one(files):
    files.write({f"folder/{name}": [b"x"] for name in "abc"})
    assert [files.names("folder", after) for after in ("", "a", "c")] == [["a", "b", "c"], ["b", "c"], []]


def test_what_is_absent_counts_as_deleted(files):
    if not files.in_memory:
        files.delete("absent")
    assert files.remove("absent") == 0


def fit_without_reading(**place):
    def fail(block):
        pytest.fail("learning began")

    sh.BCLDL().fit(da.from_array(X).map_blocks(fail, meta=X[:0]), y, **place)


def refuse(number):
    def call(*args, **options):
        raise OSError(number, os.strerror(number))

    return call


def test_no_hard_links_are_found_out_first(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    with pytest.raises(OSError, match=r"new/model: .*no hard links"):
        fit_without_reading(store=tmp_path / "new" / "model")
    assert not list(tmp_path.iterdir())


def test_a_file_in_the_way_is_found_out_first(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file/model"):
        fit_without_reading(store=tmp_path / "file" / "model")


@pytest.mark.parametrize("folder", ["", "commits"])
def test_a_read_only_folder_is_found_out_first(tmp_path, monkeypatch, folder):
    sh.BCTable().fit(X, y, store=tmp_path)
    write = type(tmp_path).write_bytes  # permissions would not stop root

    def write_elsewhere(path, content):
        return (refuse(errno.EROFS) if path.parent == tmp_path / folder else write)(path, content)

    monkeypatch.setattr(type(tmp_path), "write_bytes", write_elsewhere)
    with pytest.raises(OSError, match="Read-only"):
        fit_without_reading(store=tmp_path, overwrite=True)


def test_a_failed_fit_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="rows"):
        sh.BCLDL().fit(X, y[:5], store=tmp_path / "new" / "model")
    assert not list(tmp_path.iterdir())


def test_trials_at_once_do_not_meet(files):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: files.require_writable(), range(12)))
    assert files.names("") == []


@slow
@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("fault", ["403 Forbidden", "create-if-absent"])
def test_a_service_that_cannot_commit_is_found_out_first(s3, fault, exists):
    place = {"store": s3.url, "storage_options": s3.options}
    if exists:
        sh.BCTable().fit(X, y, **place)
    before = s3.names()

    def misbehave(environ, serve):
        environ.pop("HTTP_IF_NONE_MATCH", None)
        return fault if fault.startswith("403") and environ["REQUEST_METHOD"] == "PUT" else None

    s3.intercept = misbehave
    with pytest.raises(OSError, match=fault):
        fit_without_reading(overwrite=True, **place)
    assert s3.names() == before


@slow
def test_a_trial_that_cannot_be_removed_does_no_harm(s3):
    s3.intercept = lambda environ, serve: environ["REQUEST_METHOD"] in ("POST", "DELETE") and "403 Forbidden"
    open_files(s3.url, s3.options).require_writable()
    assert [name.startswith(TEMPORARY) for name in s3.names()] == [True]
    assert len(sh.BCTable().fit(X, y, store=s3.url, storage_options=s3.options).index_) == 60


def test_a_fresh_volume_and_a_killed_trial_count_as_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / f"{TEMPORARY}0").touch()
    sh.BCTable().fit(X, y, store=tmp_path)
    assert len(sh.load(tmp_path).index_) == 60


@pytest.mark.parametrize(("error", "fallbacks"), [(None, 0), (errno.ENOTSUP, 2), (errno.EIO, None)])
def test_macos_gets_a_full_sync(tmp_path, monkeypatch, error, fallbacks):
    full, plain = [], []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse(error) if error else lambda descriptor, command: full.append(command))
    monkeypatch.setattr(os, "fsync", plain.append)
    if fallbacks is None:
        with pytest.raises(OSError, match="Input/output"):
            open_files(tmp_path).write({"file": [b"x"]})
    else:
        open_files(tmp_path).write({"file": [b"x"]})
        assert (full, len(plain)) == ([51] * (2 - fallbacks), fallbacks)  # the file and its folder


def test_a_file_url_keeps_hashes_and_question_marks(tmp_path):
    for spelled, name in {"m#1": "m#1", "m?2": "m?2", "m%203": "m 3", "m%25204": "m%204", "m%ff": "m%ff"}.items():
        assert open_files(f"file://{tmp_path}/{spelled}").location == str(tmp_path / name)
