"""Rewrite the tables of commands and options in commands.md. A test checks that they are current."""

from collections.abc import Iterator
from pathlib import Path

from typer.main import get_command

from streamhash.cli.app import app

PAGE = Path(__file__).with_name("commands.md")
MARK = "<!-- generated -->\n"


def tables() -> Iterator[str]:
    commands, users = get_command(app).commands, {}
    yield "\n| Command | What it does | Example |\n|---|---|---|\n"
    for name, command in commands.items():
        arguments = " ".join(one.metavar for one in command.params if one.param_type_name == "argument")
        yield f"| `{name} {arguments}` | {command.help} | `{command.epilog.splitlines()[-1].strip()}` |\n"
        for option in command.params:
            if option.param_type_name == "option":
                users.setdefault((" / ".join(option.opts + option.secondary_opts), option.help), []).append(name)
    yield "\n| Option | Meaning | Commands |\n|---|---|---|\n"
    for (flags, meaning), names in sorted(users.items()):
        yield f"| `{flags}` | {meaning} | {'all' if len(names) == len(commands) else ', '.join(names)} |\n"


def current_text() -> str:
    return PAGE.read_text(encoding="utf-8").split(MARK)[0] + MARK + "".join(tables())


if __name__ == "__main__":
    PAGE.write_text(current_text(), encoding="utf-8")
