"""Turn `storage_options` and the environment into obstore's arguments, and keep their secrets in."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from streamhash.runtime.threads import ProcessLock

logger = logging.getLogger(__name__)

# The supported schemes, each with the start of the environment variables that configure it.
VARIABLE_PREFIXES = {"s3": "AWS_", "s3a": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "abfs": "AZURE_", "abfss": "AZURE_"}
INSTALL_BOTO3 = "AWS profiles are read through boto3: pip install 'streamhash[aws]'."

_FSSPEC_NAMES = {"key": "access_key_id", "secret": "secret_access_key"}
_FSSPEC_NAMES |= {"anon": "skip_signature", "profile_name": "profile"}
# The HTTP client's options that obstore also takes from the environment. None is a secret, but for a proxy's password.
_CLIENT_OPTION = re.compile(
    r"allow_(http|invalid_certificates)|(connect_|read_)?timeout|default_content_type|randomize_addresses|user_agent"
    r"|http[12]_only|http2_(keep_alive_(interval|timeout|while_idle)|max_frame_size)"
    r"|pool_(idle_timeout|max_idle_per_host)|proxy_(ca_certificate|excludes|url)"
)
# The endings of the options that a pickled model keeps. Any other may be a secret.
_PUBLIC_OPTION = re.compile(
    rf".*({_CLIENT_OPTION.pattern}|account_name|checksum_algorithm|conditional_put|disable_(bulk_delete|tagging)"
    r"|profile|region|request_payer|retry_config|root_certificate|s3_express|server_side_encryption|skip_signature"
    r"|sse_(bucket_key_enabled|kms_key_id)|unsigned_payload|use_emulator|virtual_hosted_style_request)"
)
_ENDPOINT_NAMES = ("endpoint", "endpoint_url", "endpoint_url_s3", "base_url")
_SERVICE_PREFIX = re.compile(r"^(aws|google|azure_storage|azure)_")
_CREDENTIALS = re.compile(
    r"(account_|master_|sas_|(secret_)?access_)key(_id)?|(sas_|bearer_|(fabric_)?session_)?token|client_secret"
    r"|(client|tenant|authority|object|msi_resource)_id|\w+_token_file|role_arn|container_credentials_\w+"
    r"|service_account\w*|application_credentials|credential_(provider|type)|use_azure_cli|skip_signature"
)
# Settings that answer one question. If the options have any of a group, the environment's are all left out.
_GROUPS = (_CREDENTIALS, re.compile("|".join([*_ENDPOINT_NAMES, "use_emulator"])), re.compile("(default_)?region"))
# Parts of credentials, each with those of which it needs one.
_COMPANIONS = {
    "access_key_id": ("secret_access_key",),
    "secret_access_key": ("access_key_id",),
    "session_token": ("access_key_id",),
    "role_arn": ("web_identity_token_file",),
    "web_identity_token_file": ("role_arn",),
    "client_secret": ("tenant_id", "authority_id"),
    "federated_token_file": ("tenant_id", "authority_id"),
    "tenant_id": ("client_secret", "federated_token_file", "use_azure_cli"),
}
_SECRET_WORDS = ("KEY", "SECRET", "TOKEN", "PASSWORD")
_USER_IN_URL = re.compile(r"^(\w+://)?[^/]*@")
_CREDENTIALS_LIFE = timedelta(minutes=9)  # boto3 renews temporary credentials at least ten minutes before they expire
_hiding = ProcessLock()


def _normalized(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options under obstore's names, with those in `config` beside the rest."""
    flat = {**(options.get("config") or {}), **options}
    flat.pop("config", None)
    return {_FSSPEC_NAMES.get(name, name).lower(): value for name, value in flat.items() if value is not None}


def without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are known to be no secret. URLs lose their user, password and query."""
    public: dict[str, Any] = {}
    for name, value in _normalized(options).items():
        if name == "client_options":
            public[name] = without_secrets(value or {})
        elif name.endswith(("proxy_url", *_ENDPOINT_NAMES)) and isinstance(value, str):
            public[name] = _USER_IN_URL.sub(r"\1", value).partition("?")[0]
        elif _PUBLIC_OPTION.fullmatch(name):
            public[name] = value
    return public


def _secrets_in(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if name == "default_headers":
            yield from (text.decode("latin-1") if isinstance(text, bytes) else text for text in value.values())
        elif isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and any(word in name.upper() for word in _SECRET_WORDS):
            yield value
        elif isinstance(value, str) and (user := _USER_IN_URL.match(value)):
            yield user[0].removesuffix("@").rpartition(":")[2].lstrip("/")


def redact(message: str, options: Mapping[str, Any]) -> str:
    """Cut the secrets of the options and of the environment out of a message. Services may echo a key."""
    for secret in sorted({*_secrets_in(options), *_secrets_in(os.environ)}, key=len, reverse=True):
        if len(secret) > 3:  # a shorter value is a switch, and would be found in any text
            message = message.replace(secret, "***")
    return re.sub(r"(?<=Credential=)\w{4,}|(?<=<AWSAccessKeyId>)\w+", "***", message)  # a profile's key


def environment_for(url: str) -> dict[str, str]:
    """Return the environment's settings for the service at a URL, under the names of the options."""
    prefix = VARIABLE_PREFIXES[urlsplit(url).scheme]
    own = ((name, os.environ.get(name)) for name in list(os.environ) if name.startswith(prefix))
    return {name.removeprefix(prefix).lower(): value for name, value in own if value}


def profile_files() -> list[Path]:
    """Return those of the two files of AWS profiles that exist."""
    defaults = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    paths = [os.path.expanduser(os.environ.get(variable, default)) for variable, default in defaults.items()]
    return [Path(path) for path in paths if os.path.isfile(path)]


def obstore_arguments(url: str, options: Mapping[str, Any], default_timeout: timedelta | None) -> dict[str, Any]:
    """Return the keyword arguments for `obstore.store.from_url`. Call that inside `overruling`."""
    arguments, environment = _normalized(options), environment_for(url)
    if url.lower().startswith("s3"):
        names = {"token": "session_token"} | dict.fromkeys(_ENDPOINT_NAMES, "endpoint")
        plain = sorted((name.removeprefix("aws_"), name) for name in arguments)  # so that S3's own endpoint is last
        arguments = {names.get(short, short): arguments[name] for short, name in plain}
        arguments |= _from_profile(arguments.pop("profile", None), arguments, environment)
        if "copy_if_not_exists" not in environment:
            arguments.setdefault("copy_if_not_exists", "multipart")
    given = _names_in(arguments)
    for name, companions in _COMPANIONS.items():
        if name in given and given.isdisjoint(companions):
            raise ValueError(
                f"storage_options has {name} but no {companions[0]}. Credentials come whole from one source, "
                "so put all of their parts there, or all in the environment."
            )

    # Given any client options, obstore drops those of the environment, so they are merged here.
    client_options: dict[str, Any] = {"timeout": default_timeout} if default_timeout else {}
    settings = {name: value for name, value in environment.items() if not _is_overruled(name, given)} | arguments
    if any(_plain(name) in _ENDPOINT_NAMES and str(value).startswith("http://") for name, value in settings.items()):
        client_options["allow_http"] = True
    client_options |= {name: environment[name] for name in filter(_CLIENT_OPTION.fullmatch, environment)}
    client_options |= {name: arguments.pop(name) for name in filter(_CLIENT_OPTION.fullmatch, list(arguments))}
    return arguments | {"client_options": client_options | dict(arguments.get("client_options") or {})}


def _plain(name: str) -> str:
    """Return the name of an option or a variable without that of its service."""
    return _SERVICE_PREFIX.sub("", name.lower()).removeprefix("storage_")


def _names_in(settings: Mapping[str, Any]) -> set[str]:
    """Return the plain names of the settings, but for those that are empty or switched off."""
    off = ("", "false", "0", "no", "n", "off")
    return {_plain(name) for name, value in settings.items() if str(value).lower() not in off}


def _is_overruled(name: str, given: set[str]) -> bool:
    return any(group.fullmatch(_plain(name)) and any(map(group.fullmatch, given)) for group in _GROUPS)


@contextmanager
def overruling(url: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Hide the variables that the arguments overrule, while obstore makes a client.

    obstore always reads the process's environment, and would mix the two. `os.environ` stays as it is.
    """
    prefixes, given = (VARIABLE_PREFIXES[urlsplit(url).scheme], "SERVICE_ACCOUNT"), _names_in(arguments)
    with _hiding:
        hidden = [name for name in list(os.environ) if name.startswith(prefixes) and _is_overruled(name, given)]
        try:
            for name in hidden:
                os.unsetenv(name)
            yield
        finally:
            for name in filter(os.environ.__contains__, hidden):
                os.putenv(name, os.environ[name])


def _from_profile(profile: str | None, arguments: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments that an AWS profile adds. As in boto3, keys in the environment win over `AWS_PROFILE`."""
    if any(map(_CREDENTIALS.fullmatch, _names_in(arguments))):
        return {}
    if not profile and _names_in(environment) & {"access_key_id", "skip_signature"}:
        return {}
    named = profile or environment.get("profile") or environment.get("default_profile")
    if not named and not profile_files():
        return {}
    if not find_spec("boto3"):
        if named:
            raise ImportError(f"Cannot use the profile {named!r}. {INSTALL_BOTO3}")
        return {}  # obstore may still find the role of a machine or a container

    import boto3
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(profile_name=profile)
        if (credentials := session.get_credentials()) is None:
            if named:
                raise PermissionError(f"The AWS profile {named!r} has no credentials.")
            return {}
        credentials.get_frozen_credentials()  # an expired sign-on fails here, with boto3's own advice
        endpoint = session.client("s3").meta.endpoint_url
    except (BotoCoreError, ClientError) as error:
        raise PermissionError(f"Cannot use the AWS profile {named or 'default'!r}: {error}") from None
    logger.debug("Taking credentials from boto3 (%s)", credentials.method)
    provider = Boto3CredentialProvider(session, ttl=_CREDENTIALS_LIFE)
    added: dict[str, Any] = {"credential_provider": provider}
    given = {*arguments, *environment}
    if "region" in given:
        provider.config = {}  # it would pass on the profile's region
    if given.isdisjoint(_ENDPOINT_NAMES) and not re.search(r"\.amazonaws\.com(\.cn)?$", endpoint):
        added["endpoint"] = endpoint
    return added
