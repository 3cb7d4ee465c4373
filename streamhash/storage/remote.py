"""The files of a store in S3, Google Cloud Storage or Azure, through obstore."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from streamhash.storage.files import Content, Files

SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss")
_FSSPEC_NAMES = {"key": "access_key_id", "secret": "secret_access_key", "anon": "skip_signature"}
_PUBLIC_OPTIONS = ("endpoint", "endpoint_url", "region", "allow_http", "skip_signature", "account_name")
_SECRET_WORDS = ("KEY", "SECRET", "TOKEN", "PASSWORD")


class RemoteFiles(Files):
    """It pickles as a URL and the caller's options, so a worker uses its own environment's credentials."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in SCHEMES:
            raise ValueError(f"Cannot use a {parts.scheme}:// URL. Give a path, or an s3://, gs:// or az:// URL.")
        if parts.password or parts.query:
            raise ValueError("A URL must not hold credentials. Put them in the environment or storage_options.")
        self.location, self._options = url.rstrip("/"), dict(options or {})
        self._connection: tuple[int, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFiles, (self.location, self._options)

    def address(self) -> tuple[str, dict[str, Any] | None]:
        public = {name: value for name, value in self._options.items() if name.lower().endswith(_PUBLIC_OPTIONS)}
        return self.location, public

    @property
    def client(self) -> Any:
        """The obstore store."""
        if self._connection is None or self._connection[0] != os.getpid():
            from obstore.store import from_url

            options = {_FSSPEC_NAMES.get(name, name).lower(): value for name, value in self._options.items()}
            client_options: Any = dict(options.pop("client_options", {}))
            endpoints = [str(value) for name, value in options.items() if "endpoint" in name]
            endpoints += [os.environ.get(name, "") for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT")]
            plain = any(endpoint.startswith("http://") for endpoint in endpoints)
            if options.pop("allow_http", options.pop("aws_allow_http", plain)) in (True, "true"):
                client_options.setdefault("allow_http", True)
            with self.errors("", ValueError):
                self._connection = (
                    os.getpid(),
                    from_url(self.location, client_options=client_options, **options),
                )
        return self._connection[1]

    @contextmanager
    def errors(self, path: str, kind: type[Exception] = OSError) -> Iterator[None]:
        """Give obstore's errors as built-in ones that name the file. Services may echo a key; it is cut out."""
        from obstore.exceptions import AlreadyExistsError, BaseError

        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(f"{self.name_of(path)} does not exist.") from None
        except AlreadyExistsError:
            raise FileExistsError(f"{self.name_of(path)} exists.") from None
        except (BaseError, OSError) as error:
            message = str(error).split("\n\nDebug source")[0]
            for name, value in [*self._options.items(), *os.environ.items()]:
                if isinstance(value, str) and len(value) > 3 and any(word in name.upper() for word in _SECRET_WORDS):
                    message = message.replace(value, "***")
            raise kind(f"A request for {self.name_of(path)} failed: {message}") from None

    def read(self, path: str) -> np.ndarray:
        client = self.client
        with self.errors(path):
            return np.frombuffer(client.get(path).bytes(), np.uint8)

    def read_range(self, path: str, start: int, stop: int) -> np.ndarray:
        client = self.client
        with self.errors(path):
            return np.frombuffer(client.get_range(path, start=start, end=stop), np.uint8)

    def exists(self, path: str) -> bool:
        client = self.client
        with suppress(FileNotFoundError), self.errors(path):
            return bool(client.head(path))
        return False

    def write(self, contents: Mapping[str, Content]) -> None:
        client = self.client
        for path, content in contents.items():
            with self.errors(path):
                client.put(path, b"".join(content), use_multipart=False)

    def create(self, path: str, content: bytes) -> bool:
        client = self.client
        try:
            with self.errors(path):
                client.put(path, content, mode="create")
        except FileExistsError:
            return False
        return True

    def names(self, folder: str, after: str = "") -> list[str]:
        client = self.client
        with self.errors(folder):
            if after:
                paths = [item["path"] for item in client.list(folder, offset=f"{folder}/{after}").collect()]
            else:
                listing = client.list_with_delimiter(folder or None)
                paths = [*listing["common_prefixes"], *(item["path"] for item in listing["objects"])]
        return sorted(filter(None, (path.rsplit("/", 1)[-1] for path in paths)))

    def remove(self, folder: str) -> int:
        client = self.client
        with self.errors(folder):
            items = client.list(folder).collect()
            if items:
                client.delete([item["path"] for item in items])
        return sum(item["size"] for item in items)
