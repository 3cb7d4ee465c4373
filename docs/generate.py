"""Rewrite what the manual takes from the code: the list of commands, and the output under each example.

Run `python docs/generate.py [PAGE...]`. A test checks that the list is current.
"""

import contextlib
import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from typer.main import get_command

from streamhash.cli.app import app

DOCS = Path(__file__).resolve().parent
EXAMPLES, REFERENCE = DOCS.parent / "examples", DOCS / "reference.md"
MARK = "<!-- generated -->\n"
# A block of code, and the block of text that shows its output if it has one.
EXAMPLE = re.compile(r"(```(python|bash)\n(.*?)```\n)(\n```text\n.*?```\n)?", re.S)


def command_list() -> Iterator[str]:
    """Yield the lines that list the commands, and the options that are not arguments of `read`."""
    commands, users = get_command(app).commands, {}
    reading = {option.name for option in commands["ingest"].params} & {one.name for one in commands["score"].params}
    everywhere = {option.name for option in commands["warm-up"].params}
    yield "\n"
    for name, command in commands.items():
        arguments = [one.metavar for one in command.params if one.param_type_name == "argument"]
        yield f"- `{' '.join([name, *arguments])}`: {command.help}\n"
        for option in command.params:
            if option.param_type_name == "option" and option.name not in reading - everywhere:
                users.setdefault((option.opts[0], option.help), []).append(name)
    yield "\nThe options are:\n\n"
    for (flag, meaning), names in sorted(users.items()):
        yield f"- `{flag}` ({'all' if len(names) == len(commands) else ', '.join(names)}): {meaning}\n"


def current_reference() -> str:
    return REFERENCE.read_text(encoding="utf-8").split(MARK)[0] + MARK + "".join(command_list())


def with_fresh_outputs(text: str) -> str:
    """Run a page's examples in turn, and put what each prints into the block of text after it."""
    names: dict[str, object] = {}

    def rerun(found: re.Match) -> str:
        block, language, code, old_output = found.groups()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if language == "python":
                exec(code, names)
            else:
                command = ["bash", "-euo", "pipefail", "-c", f"exec 2>&1\n{code}"]
                print(subprocess.check_output(command, text=True), end="")
        shown = re.sub(r" +$", "", output.getvalue(), flags=re.M).replace(f"{Path.cwd()}/", "")
        return f"{block}\n```text\n{shown}```\n" if old_output else block

    return EXAMPLE.sub(rerun, text)


if __name__ == "__main__":
    os.environ["EXAMPLES"] = str(EXAMPLES)
    REFERENCE.write_text(current_reference(), encoding="utf-8")
    for page in [Path(name).resolve() for name in sys.argv[1:]] or [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            runpy.run_path(str(EXAMPLES / "make_films.py"))
            page.write_text(with_fresh_outputs(page.read_text(encoding="utf-8")), encoding="utf-8")
            for picture in Path().glob("neighbors.png"):
                shutil.copy(picture, DOCS / "figures")
