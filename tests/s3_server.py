"""Moto's S3 on loopback, with a hook to make requests fail."""

import logging
import threading

import boto3
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server


class S3Server:
    intercept = None  # called with (environ, serve); returns a status to answer with, or None to serve as usual

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self._lock = create_backend_app("s3"), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.options = {"endpoint": endpoint, "access_key_id": "option-access", "secret_access_key": "option-secret"}
        self.boto = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
        self.boto.create_bucket(Bucket="bucket")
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

    def upload(self, path, name):
        """Copy a file or folder to `name` under the current URL, and return its URL."""
        url = f"{self.url}/{name}"
        for file in [path] if path.is_file() else filter(lambda one: one.is_file(), path.rglob("*")):
            key = url.removeprefix("s3://bucket/") + ("" if file == path else f"/{file.relative_to(path)}")
            self.boto.put_object(Bucket="bucket", Key=key, Body=file.read_bytes())
        return url
