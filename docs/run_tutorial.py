"""Run the tutorial, and write its outputs and its picture into the docs."""

import contextlib
import io
import re
import shutil
import tempfile
from pathlib import Path

PAGE = Path(__file__).resolve().with_name("tutorial.md")
CODE_AND_OUTPUT = re.compile(r"(```python\n(.*?)```\n\n```text\n).*?```", re.S)


def with_fresh_outputs(text: str) -> str:
    """Run each block of Python, and put what it prints into the block of text after it."""
    names: dict[str, object] = {}

    def rerun(found: re.Match) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(found[2], names)
        return f"{found[1]}{re.sub(r' +$', '', output.getvalue(), flags=re.M)}```"

    return CODE_AND_OUTPUT.sub(rerun, text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        PAGE.write_text(with_fresh_outputs(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
        shutil.copy("neighbors.png", PAGE.parent / "figures")
