"""Rewrite the generated parts of api.md and commands.md. A test checks that they are current."""

import inspect
import re
from pathlib import Path

from typer.main import get_command

import streamhash as sh
from streamhash.cli.app import app

MARK = "<!-- generated -->\n"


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


def markdown(thing):
    """Turn a numpydoc docstring into paragraphs, with a list or a piece of code for each section."""
    summary, *sections = re.split(r"\n\n(\w+)\n-{3,}\n", inspect.getdoc(thing))
    text = summary + "\n"
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            text += f"\n```pycon\n{body}\n```\n"
            continue
        text += f"\n*{title}*\n\n"
        for entry in re.split(r"\n(?=\S)", body):
            heading, _, meaning = entry.partition("\n")
            name, _, kind = heading.partition(" : ")
            label = f"`{name}` ({kind})" if kind else name.replace("*", r"\*")
            text += f"- {label}: {' '.join(meaning.split())}\n" if meaning else f"- {label}\n"
    return text


def api():
    """Explain each name, and each member where it first occurs."""
    explained = {}
    for title, thing, inner in public():
        name = title.split("(")[0]
        yield f"\n## {name}\n\n`{title}`\n\n{markdown(thing)}"
        shared, own = {}, []
        for heading, member in inner:
            member_name = heading.split("(")[0]
            first = explained.setdefault(getattr(member, "__func__", member), name)
            if first == name:
                own.append(f"\n### {name}.{member_name}\n\n`{heading}`\n\n{markdown(member)}")
            else:
                shared.setdefault(first, []).append(f"`{member_name}`")
        for first, names in shared.items():
            yield f"\nAs for [{first}](#{first.lower()}): {', '.join(names)}.\n"
        yield from own


def options():
    return {
        name: [one for one in command.params if one.param_type_name == "option"]
        for name, command in get_command(app).commands.items()
    }


def commands():
    users = {}
    yield "\n| Command | What it does | Example |\n|---|---|---|\n"
    for name, command in get_command(app).commands.items():
        arguments = " ".join(one.metavar for one in command.params if one.param_type_name == "argument")
        yield f"| `{name} {arguments}` | {command.help} | `{command.epilog.splitlines()[-1].strip()}` |\n"
        for option in options()[name]:
            users.setdefault((" / ".join(option.opts + option.secondary_opts), option.help), []).append(name)
    yield "\n| Option | Meaning | Commands |\n|---|---|---|\n"
    for (flags, meaning), names in sorted(users.items()):
        yield f"| `{flags}` | {meaning} | {'all' if len(names) == len(options()) else ', '.join(names)} |\n"


def pages():
    for name, lines in {"api.md": api(), "commands.md": commands()}.items():
        path = Path(__file__).with_name(name)
        yield path, path.read_text(encoding="utf-8").split(MARK)[0] + MARK + "".join(lines)


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
