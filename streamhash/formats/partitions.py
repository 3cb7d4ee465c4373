"""Folders such as `day=3`, in which Hive and its like keep a column that is the same for all rows of a file."""

from collections.abc import Collection, Sequence
from urllib.parse import unquote

from streamhash.arrays.names import folded
from streamhash.storage.urls import file_key, is_url

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_columns(location: str, wanted: Collection[str], columns: Sequence[str]) -> dict[str, str]:
    """Return the value of each partition above a file, if its folded name is `wanted` and is none of the `columns`.

    A missing value is empty. Of two folders with one name, the nearer counts.
    """
    own, found = set(map(folded, columns)), {}
    for folder in (file_key(location) if is_url(location) else location).split("/")[:-1]:
        name, equals, value = map(unquote, folder.partition("="))
        if equals and folded(name) in wanted and folded(name) not in own:
            found[name] = "" if value == _NULL else value.strip()
    return found
