"""S3 on loopback: moto's, with a hook to make requests fail, or a server that is already running."""

import ipaddress
import logging
import threading
from urllib.parse import urlsplit

import boto3
import pytest
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

ACCESS_KEY, SECRET_KEY = "option-access", "option-secret"


class _Bucket:
    """A bucket named "bucket". The `s3` fixture sets `url` to an empty folder in it."""

    def _connect(self, endpoint):
        self.options = {"endpoint": endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1")
        self.boto = session.client("s3", endpoint_url=endpoint)
        if "bucket" not in [bucket["Name"] for bucket in self.boto.list_buckets()["Buckets"]]:
            self.boto.create_bucket(Bucket="bucket")

    def key(self, name):
        return f"{self.url.removeprefix('s3://bucket/')}/{name}"

    def put(self, name, content):
        """Write an object at exactly this name under the current URL, and return its URL with no escapes."""
        self.boto.put_object(Bucket="bucket", Key=self.key(name), Body=content)
        return f"{self.url}/{name}"

    def get(self, name):
        return self.boto.get_object(Bucket="bucket", Key=self.key(name))["Body"].read()

    def names(self):
        """Return the names of all objects under the current URL."""
        found = self.boto.list_objects_v2(Bucket="bucket", Prefix=self.key("")).get("Contents", [])
        return sorted(item["Key"].removeprefix(self.key("")) for item in found)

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


class S3Server(_Bucket):
    intercept = None  # called with (environ, serve); returns a status to answer with, or None to serve as usual

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self._lock = create_backend_app("s3"), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self._connect(f"http://127.0.0.1:{self._server.server_port}")
        return self

    def __exit__(self, *error):
        self._server.shutdown()

    def _answer(self, environ, start_response):
        with self._lock:  # moto's check and write are two steps, where S3's are one
            status = self.intercept and self.intercept(environ, lambda: list(self._app(environ, lambda *_: None)))
            if not status:
                return list(self._app(environ, start_response))
        start_response(status, [("Connection", "close")])
        return [f"<Error>refused {environ.get('HTTP_AUTHORIZATION')}</Error>".encode()]


class ExternalS3(_Bucket):
    """A server that accepts the keys above. Tests write to it freely, so it must be on this machine."""

    def __init__(self, endpoint):
        try:
            is_loopback = ipaddress.ip_address(urlsplit(endpoint).hostname).is_loopback
        except ValueError:  # a name could resolve to anything
            is_loopback = False
        if not is_loopback:
            raise ValueError(f"STREAMHASH_S3_ENDPOINT must be like http://127.0.0.1:8333, but is {endpoint}.")
        self._endpoint = endpoint

    def __enter__(self):
        self._connect(self._endpoint)
        return self

    def __exit__(self, *error):
        pass

    @property
    def intercept(self):
        return None

    @intercept.setter
    def intercept(self, hook):
        if hook:
            pytest.skip("requests to the server at STREAMHASH_S3_ENDPOINT cannot be intercepted")
