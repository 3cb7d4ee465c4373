"""The ways in which object stores differ from each other and from a disk."""

import gzip
import io
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import zarr
from oracles import make_codes, make_data
from servers import RESET, serve
from werkzeug.wrappers import Request, Response

import streamhash as sh
from streamhash.storage import log, remote
from streamhash.storage.files import TEMPORARY, LocalFiles
from streamhash.storage.remote import RemoteFiles

pytestmark = pytest.mark.slow
X, y = make_data(60)
CSV = b"a,b\n1,2\n3,4\n"
HEADERS = {"ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"}


@pytest.fixture
def mock():
    """Starts a server that answers with a function of the request, and gives its URL."""
    with ExitStack() as stack:
        yield lambda answer: serve(Request.application(answer), stack)


@pytest.mark.thorough
def test_saving_again_and_again_leaves_nothing_unfinished(service):
    model = sh.BCTable().fit(X, y)
    for turn in range(40):
        model.save(f"{service.url}/{turn // 2}", overwrite=True, storage_options=service.options)
    assert not [name for name in service.names() if TEMPORARY in name]


def test_a_rollback_outlasts_a_vacuum(store_place):
    model = sh.BCLDL().fit(X[:30], y[:30], **store_place)
    first, expected = model.history()["number"].max(), model.predict(X)
    model.add(X[30:], y[30:], force=True)
    model.compact()
    assert not np.array_equal(model.predict(X), expected)
    model.rollback(first)
    assert model.vacuum(older_than=0) > 0
    again = sh.load(**store_place)
    again.verify()
    np.testing.assert_array_equal(again.predict(X), expected)
    with pytest.raises(ValueError, match="vacuum"):
        again.rollback(first + 1)


@pytest.mark.thorough
def test_vacuums_may_overlap(service, monkeypatch):
    place = {"store": service.url, "storage_options": service.options}
    index = sh.HammingIndex.create(8, **place)
    for _ in range(2):
        index.add(make_codes(3, 8))
    index.compact()
    objects_under, rivals = RemoteFiles.objects_under, [sh.HammingIndex.open(**place)]

    def then_a_rival(files, folder, after=""):
        objects = objects_under(files, folder, after)
        if rivals and not after:
            rivals.pop().vacuum(older_than=0)
        return objects

    monkeypatch.setattr(RemoteFiles, "objects_under", then_a_rival)
    index.vacuum(older_than=0)
    assert not rivals
    assert len({name.split("/")[1] for name in service.names() if name.startswith("segments/")} - {"zarr.json"}) == 1
    index.verify()


def test_a_removal_goes_on_after_an_absent_object(s3):
    for name in "abc":
        s3.put(f"folder/{name}", b"x")
    answers = ["404 Not Found"]
    s3.intercept = lambda environ, serve: environ["REQUEST_METHOD"] != "GET" and answers and answers.pop()
    assert (RemoteFiles(s3.url, s3.options).remove("folder"), answers, s3.names()) == (3, [], [])


@pytest.mark.parametrize("arrives", [False, True])
def test_writes_and_deletions_outlast_a_broken_connection(service, arrives):
    broken = []

    def break_every_other(environ, serve):
        if "HTTP_IF_NONE_MATCH" in environ or environ["REQUEST_METHOD"] in ("POST", "DELETE"):
            broken.append(not (broken and broken[-1]))
            if broken[-1]:
                serve() if arrives else Request(environ).get_data()
                return RESET
        return None

    service.intercept = break_every_other
    index = sh.HammingIndex.create(8, service.url, storage_options=service.watched)
    assert index.add(make_codes(3, 8)) == 3
    assert len(sh.HammingIndex.open(service.url, storage_options=service.options)) == 3
    assert any(broken)
    assert not [name for name in service.names() if TEMPORARY in name]


@pytest.mark.parametrize("n_conflicts", [2, 99])
@pytest.mark.parametrize("where", ["/commits/", "/zarr.json", "/out.csv"])
def test_a_conflict_is_tried_again_but_not_for_ever(s3, where, n_conflicts):
    options, conflicts = s3.options | {"retry_config": {"max_retries": 2}}, []

    def conflict(environ, serve):
        if "HTTP_IF_NONE_MATCH" in environ and where in environ["PATH_INFO"] and len(conflicts) < n_conflicts:
            conflicts.append(Request(environ).get_data())
            return "409 Conflict"
        return None

    def write():
        sh.HammingIndex.create(8, f"{s3.url}/index", storage_options=options)
        sh.write(f"{s3.url}/out.csv", y, storage_options=options)

    s3.intercept = conflict
    if n_conflicts == 2:
        write()
        assert {"index/commits/000000000001.json", "index/zarr.json", "out.csv"} <= set(s3.names())
    else:
        with pytest.raises(OSError, match=f"{where}.*409"):
            write()
    assert len(conflicts) == min(n_conflicts, 3)


def test_a_commit_that_no_listing_shows_ends_the_change(tmp_path, monkeypatch):
    sh.HammingIndex.create(8, tmp_path).add(make_codes(3, 8))
    files, listings = LocalFiles(tmp_path), iter(range(9))
    monkeypatch.setattr(log, "commit_numbers", lambda files, start: [1][start > 1 :] if next(listings) >= 0 else [])
    with pytest.raises(sh.StoreError, match=r"2\.json is missing"):
        log.commit(files, 0, lambda base: base)


@pytest.mark.parametrize("outcome", ["done", "reply lost", "failed"])
def test_a_copy_in_azure_is_whole_when_the_call_returns(mock, monkeypatch, outcome):
    content, blobs, looks = bytes(6 << 20), {}, []
    if outcome == "failed":
        monkeypatch.setattr(remote, "_MIN_COPY_RATE", 1e9)

    def azure(request):
        name, body = request.path.rpartition("/")[2], request.get_data()
        if request.method in ("DELETE", "POST"):
            for doomed in [one for one in blobs if one == name or one.encode() in body]:
                del blobs[doomed]
            return Response(status=403)  # which spares this mock the format of a batch's answer
        if "x-ms-copy-source" in request.headers:
            blobs[name] = b""
            return Response("BlobAlreadyExists", 409) if outcome == "reply lost" else Response(status=202)
        if request.method == "PUT":
            blobs[name] = blobs.get(name, b"") + (body if request.args["comp"] == "block" else b"")
            return Response(status=201, headers=HEADERS)
        looks.append(name)
        if len(looks) == 3 and outcome != "failed":
            blobs[name] = next((data for one, data in blobs.items() if one.startswith(TEMPORARY)), b"")
        return Response(blobs[name], headers=HEADERS).make_conditional(request, True, len(blobs[name]))

    files = RemoteFiles("az://bucket", {"endpoint": mock(azure), "account_name": "account", "sas_token": "sig=dummy"})
    if outcome == "failed":
        with pytest.raises(OSError, match="did not finish"):
            files.upload_new("out.npy", io.BytesIO(content))
        assert not blobs
    else:
        assert files.upload_new("out.npy", io.BytesIO(content))
        assert blobs == {"out.npy": content}


@pytest.mark.parametrize("fails", [False, True])
def test_a_result_too_large_to_copy_holds_its_name_while_the_parts_are_joined(s3, monkeypatch, fails):
    monkeypatch.setattr(remote, "MAX_S3_COPY", 1 << 20)
    files, methods = RemoteFiles(s3.url, s3.options), []

    def watch(environ, serve):
        is_joining = environ["REQUEST_METHOD"] == "POST" and "uploadId" in environ["QUERY_STRING"]
        methods.extend(["join"] * is_joining + ["reserve"] * ("HTTP_IF_NONE_MATCH" in environ))
        return fails and is_joining and "400 Bad Request"

    s3.intercept = watch
    with pytest.raises(OSError, match="400") if fails else ExitStack():
        files.upload_new("out.npy", io.BytesIO(bytes(6 << 20)))
    assert (methods, s3.names()) == (["reserve", "join"], [] if fails else ["out.npy"])


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
@pytest.mark.parametrize("chunked", [False, True])
def test_an_object_that_google_decompresses_is_refused_with_that_cause(mock, name, chunked):
    content = CSV if name.endswith("csv") else pd.DataFrame(X).rename(columns=str).to_parquet()

    def google(request):  # it ignores any range
        if "list-type" in request.args:
            return Response("<ListBucketResult></ListBucketResult>")
        return Response(iter([content]) if chunked else content, headers=HEADERS)

    with pytest.raises(OSError, match=f"{name}.*Content-Encoding: gzip"):
        sh.read(f"gs://bucket/{name}", storage_options={"base_url": mock(google), "skip_signature": True})


def test_an_encoded_object_that_comes_as_stored_needs_a_name_that_says_so(s3):
    for name in ("a.csv", "b.csv.gz"):
        s3.boto.put_object(Bucket="bucket", Key=s3.key(name), Body=gzip.compress(CSV), ContentEncoding="gzip")
    assert sh.read(f"{s3.url}/b.csv.gz", storage_options=s3.options).features.shape == (2, 2)
    with pytest.raises(OSError, match=r"a\.csv.*Content-Encoding: gzip"):
        sh.read(f"{s3.url}/a.csv", storage_options=s3.options)


@pytest.mark.parametrize(("zarr_format", "slash"), [(2, "/"), (3, "/"), (3, "")])
def test_a_zarr_input_may_have_markers_of_folders(s3, tmp_path, zarr_format, slash):
    group = zarr.open_group(tmp_path / "set.zarr", zarr_format=zarr_format).create_group("train")
    group["features"], group["labels"] = X, y
    url = s3.upload(tmp_path / "set.zarr", "set.zarr")
    for folder in filter(lambda path: path.is_dir(), tmp_path.rglob("*")):
        s3.put(f"{folder.relative_to(tmp_path)}{slash}", b"")
    data = sh.read(url, features="train/features", labels="train/labels", storage_options=s3.options)
    np.testing.assert_array_equal(data.features, X)
    np.testing.assert_array_equal(data.labels, y)


def test_a_file_uploaded_again_under_a_new_etag_is_skipped(service):
    def ingest():
        return sh.ingest(f"{service.url}/in", f"{service.url}/data", storage_options=service.options).added

    files = RemoteFiles(service.url, service.options)
    service.put("in/a.csv", CSV)
    etag = files.describe("in/a.csv")["e_tag"]
    assert ingest() == sh.Added(rows=2, files=1, skipped=0)
    files.client.put("in/a.csv", CSV, use_multipart=True)  # on S3, only an upload in parts changes the ETag
    assert files.describe("in/a.csv")["e_tag"] != etag
    assert ingest() == sh.Added(rows=0, files=0, skipped=1)
    service.put("in/a.csv", CSV.replace(b"4", b"5"))
    with pytest.raises(ValueError, match="has changed"):
        ingest()
