"""Lists of the public interface: the names of the package with their members, and the options of the command."""

import inspect

from typer.main import get_command

import streamhash as sh
from streamhash.cli.app import app


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters if one.name != "self"]))


def members(kind):
    """The name and signature of each public member that the package defines, and the member."""
    for name in sorted(name for name in dir(kind) if not name.startswith("_")):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        member = inspect.unwrap(getattr(kind, name))
        if owner.__module__.startswith("streamhash"):
            if isinstance(member, property):
                yield name, member
            elif getattr(member, "__module__", "").startswith("streamhash"):
                yield name + signature(member), member


def public():
    """Each top-level name with its signature, the thing itself, and its members."""
    things = {name: getattr(sh, name) for name in sh.__all__ if name != "metrics"}
    for name, thing in (things | {f"metrics.{name}": getattr(sh.metrics, name) for name in sh.metrics.__all__}).items():
        is_error = isinstance(thing, type) and issubclass(thing, Exception)
        title = name if is_error or thing is sh.HammingIndex else name + signature(thing)
        yield title, thing, list(members(thing)) if isinstance(thing, type) else []


def options():
    return {
        name: [one for one in command.params if one.param_type_name == "option"]
        for name, command in get_command(app).commands.items()
    }
