"""The `streamhash` section of Dask's configuration, and how messages spell the options that it affects."""

from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

# A task runs under the settings of the process that planned it, wherever it lands.
of_task: ContextVar[Mapping[str, Any]] = ContextVar("streamhash_settings")


def current() -> Mapping[str, Any]:
    """Return all settings that apply here."""
    return {**(_dask_config().get("streamhash") or {}), **of_task.get({})}


@cache
def _dask_config() -> dict[str, Any]:
    """Dask is imported on first use, so that the command's help is quick."""
    import dask.config

    return dask.config.config


def size(name: str, minimum: str = "0") -> int | None:
    """Return a setting such as "2GB" in bytes, or None if it is not set."""
    own = of_task.get({})  # every query asks, so it is spared the merging that `current` does
    setting = own[name] if name in own else (_dask_config().get("streamhash") or {}).get(name)
    if setting is None:
        return None
    try:
        parsed = _parse_bytes(setting)
    except (ValueError, AttributeError, TypeError):
        wanted = "a size such as '2GB'"
    else:
        if parsed >= _parse_bytes(minimum):
            return parsed
        wanted = f"at least {minimum}"
    title = option(name) if name == "memory" else f"streamhash.{name}"
    raise ValueError(f"{title} must be {wanted}, but is {setting!r}.")


@lru_cache
def _parse_bytes(setting: str | float) -> int:
    from dask.utils import parse_bytes

    return parse_bytes(setting)


def option(name: str, value: str | bool | None = None) -> str:
    """Spell an argument for a message: `text_ids=True` in Python, and `--text-ids` in the command.

    The command sets `streamhash.messages` to "shell". The name "memory" stands for the budget.
    """
    if current().get("messages") != "shell":
        if name == "memory":
            return "streamhash.memory"
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = name.replace("_", "-")
    if value is False:
        return f"--no-{flag}"
    return f"--{flag} {value!r}" if isinstance(value, str) else f"--{flag}"
