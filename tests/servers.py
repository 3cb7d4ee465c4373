"""Object stores on loopback: moto's S3, and MinIO and Azurite if their programs are on the PATH."""

import base64
import hmac
import http.client
import logging
import os
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from email.utils import formatdate
from pathlib import Path

import boto3
import pytest
from moto.moto_server.werkzeug_app import create_backend_app
from obstore.store import AzureStore
from werkzeug.serving import make_server
from werkzeug.wrappers import Request

ACCESS_KEY, SECRET_KEY = "option-access", "option-secret"
ACCOUNT, ACCOUNT_KEY = "account", base64.b64encode(SECRET_KEY.encode()).decode()
RESET = "reset"  # an answer of `intercept`, which resets the connection with no reply


def serve(app, stack):
    """Run a WSGI application until the stack is closed, and return its URL."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    server.handle_error = lambda *_: None  # it would print a traceback for each connection that a test resets
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    stack.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}"


class _Service(ExitStack):
    """A bucket named "bucket". The fixtures set `url` to an empty folder in it.

    `options` lead straight to the service, and `watched` lead there through `intercept`. For moto, both do that.
    """

    intercept = None  # called with (environ, serve); returns a status to answer with, or None to serve as usual

    def key(self, name):
        return f"{self.url.removeprefix(f'{self.scheme}://bucket/')}/{name}"

    def put(self, name, content):
        """Write an object at exactly this name under the current URL, and return its URL with no escapes."""
        self._put(self.key(name), content)
        return f"{self.url}/{name}"

    def names(self):
        """Return the names of all objects under the current URL."""
        return sorted(key.removeprefix(self.key("")) for key in self._keys(self.key("")))

    def upload(self, path, name):
        """Copy a file or folder to `name` under the current URL, and return its URL."""
        if path.is_file():
            return self.put(name, path.read_bytes())
        for file in path.rglob("*"):
            if file.is_file():
                self.put(f"{name}/{file.relative_to(path)}", file.read_bytes())
        return f"{self.url}/{name}"

    def record(self):
        """Return a list that gains the WSGI environment of each request from now on."""
        requests = []
        self.intercept = lambda environ, serve: requests.append(dict(environ))
        return requests

    def _watch(self, app):
        """Serve an application behind `intercept`, and return its URL."""
        lock = threading.Lock()  # moto's check and write are two steps, where S3's are one

        def answer(environ, start_response):
            with lock:
                status = self.intercept and self.intercept(environ, lambda: list(app(environ, lambda *_: None)))
                if not status:
                    return list(app(environ, start_response))
            if status == RESET:
                with socket.socket(fileno=environ["werkzeug.socket"].detach()) as connection:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                raise ConnectionError
            start_response(status, [("Connection", "close")])
            return [f"<Error>refused {environ.get('HTTP_AUTHORIZATION')}</Error>".encode()]

        return serve(answer, self)

    def _start(self, program, arguments, ready, **variables):
        """Run a server until the tests end. Return its URL, and one that leads there through `intercept`."""
        if not shutil.which(program):
            pytest.skip(f"{program} is not on the PATH. Install conda-forge's minio-server or npm's azurite.")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        process = subprocess.Popen(
            [program, *arguments.format(port=self._port).split()],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "HOME": str(folder), **variables},
            stdout=self.enter_context((folder / "log").open("w")),
            stderr=subprocess.STDOUT,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            try:
                if self._request("GET", ready)[0].status < 500:
                    return f"http://127.0.0.1:{self._port}", self._watch(self._forward)
            except ConnectionError:
                pass
            time.sleep(0.1)
        pytest.fail(f"{program} did not start:\n{(folder / 'log').read_text()}")

    def _request(self, method, target, body=None, headers=()):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request(method, target, body, dict(headers))
            response = connection.getresponse()
            return response, response.read()

    def _forward(self, environ, start_response):
        request = Request(environ)
        response, body = self._request(request.method, environ["RAW_URI"], request.data or None, request.headers)
        headers = [header for header in response.getheaders() if header[0].lower() != "transfer-encoding"]
        start_response(f"{response.status} {response.reason}", headers)
        return [body]


class Moto(_Service):
    scheme = "s3"

    def start(self):
        self._connect(*[self._watch(create_backend_app("s3"))] * 2)

    def _connect(self, endpoint, watched):
        self.options = {"endpoint": endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        self.watched = self.options | {"endpoint": watched}
        self.boto = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client("s3", endpoint_url=endpoint)
        self.boto.create_bucket(Bucket="bucket")

    def _put(self, key, content):
        self.boto.put_object(Bucket="bucket", Key=key, Body=content)

    def get(self, name):
        return self.boto.get_object(Bucket="bucket", Key=self.key(name))["Body"].read()

    def _keys(self, prefix):
        return [item["Key"] for item in self.boto.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", [])]


class MinIO(Moto):
    def start(self):
        endpoints = self._start(
            "minio",
            "server data --address 127.0.0.1:{port} --quiet",
            "/minio/health/cluster",
            MINIO_ROOT_USER=ACCESS_KEY,
            MINIO_ROOT_PASSWORD=SECRET_KEY,
            MINIO_UPDATE="off",
            MINIO_CALLHOME_ENABLE="off",
            MINIO_BROWSER="off",
        )
        self._connect(*endpoints)


class Azurite(_Service):
    scheme = "az"

    def start(self):
        endpoints = self._start(
            "azurite-blob",
            "--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry --skipApiVersionCheck -s",
            "/",
            AZURITE_ACCOUNTS=f"{ACCOUNT}:{ACCOUNT_KEY}",
        )
        self.options, self.watched = (
            {"endpoint": f"{endpoint}/{ACCOUNT}", "account_name": ACCOUNT, "account_key": ACCOUNT_KEY}
            for endpoint in endpoints
        )
        # obstore cannot make a container, so this one request is signed by hand.
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        signed = [
            "PUT",
            *[""] * 11,
            *map(":".join, headers.items()),
            f"/{ACCOUNT}" * 2 + "/bucket",
            "restype:container",
        ]
        signature = base64.b64encode(hmac.digest(SECRET_KEY.encode(), "\n".join(signed).encode(), "sha256")).decode()
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
        response, body = self._request("PUT", f"/{ACCOUNT}/bucket?restype=container", None, headers)
        assert response.status == 201, body
        self._client = AzureStore("bucket", **self.options, client_options={"allow_http": True})

    def _put(self, key, content):
        self._client.put(key, content)

    def get(self, name):
        return bytes(self._client.get(self.key(name)).bytes())

    def _keys(self, prefix):
        return [item["path"] for item in self._client.list(prefix).collect()]
