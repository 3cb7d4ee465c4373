"""Go between URLs and the keys of objects.

In the URL of a folder, `%20` stands for a space, and so on. Every other character, `#` included, stands for itself.
The URL of a file is that of its folder, a slash, and its name exactly as it is.
"""

import posixpath
import re
from urllib.parse import unquote


def is_url(location: str) -> bool:
    """Say whether a location is a URL, and not a path."""
    return "://" in location


def split_url(url: str) -> tuple[str, str]:
    """Return the URL of the bucket and the path after it, which is still escaped."""
    scheme, _, rest = url.partition("://")
    bucket, _, path = rest.partition("/")
    return f"{scheme}://{bucket}", path.rstrip("/")


def unescape(path: str) -> str:
    """Decode the escapes in a path."""
    return "/".join(map(_unescape_name, path.split("/")))


def _unescape_name(name: str) -> str:
    """Decode one name. If that gives no valid key, as for `url=http%3A%2F%2Fa`, the escapes are part of the name."""
    try:
        decoded = unquote(name, errors="strict")
    except UnicodeDecodeError:
        return name
    return name if "" in decoded.split("/") or re.search(r"[\x00-\x1f\x7f]", decoded) else decoded


def escape(path: str) -> str:
    """Escape only what would be misread in the URL of a folder, so that most paths stay as they are."""
    return re.sub(r"%(?=[0-9A-Fa-f]{2})", "%25", path).replace("?", "%3F")


def folder_key(url: str) -> str:
    """Return the key of the folder at a URL. It is empty for the bucket itself."""
    key = unescape(split_url(url)[1])
    if {".", ".."}.intersection(key.split("/")):
        return posixpath.normpath(f"/{key}").lstrip("/")
    return key


def file_key(url: str) -> str:
    """Return the key of the file at a URL."""
    folder, _, name = url.rpartition("/")
    return posixpath.join(folder_key(folder), name)
