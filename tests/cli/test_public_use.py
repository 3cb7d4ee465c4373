"""The command uses the package as any other program could."""

import ast
from pathlib import Path

import pytest

import streamhash as sh

MODULES = sorted((Path(sh.__file__).parent / "cli").glob("*.py"))
STANDARD = {"__version__", "__name__", "__annotations__"}  # Python's own names, which are private to nobody
BY_NAME = {"getattr", "setattr", "import_module", "__import__", "eval", "exec"}


def trespasses(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            ours = [alias for alias in node.names if alias.name.startswith("streamhash")]
            found += [alias.name for alias in ours if (alias.name, alias.asname) != ("streamhash", "sh")]
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            if node.level or (module.startswith("streamhash") and module.split(".")[1:2] != ["cli"]):
                found.append(module)
            found += [alias.name for alias in node.names if alias.name.startswith("_")]
        elif isinstance(node, ast.Attribute) and node.attr not in STANDARD:
            of_package = isinstance(node.value, ast.Name) and node.value.id == "sh"
            if node.attr.startswith("_") or node.attr in BY_NAME or (of_package and node.attr not in sh.__all__):
                found.append(node.attr)
        elif isinstance(node, ast.Name) and node.id in BY_NAME:
            found.append(node.id)
    return found


def test_the_command_touches_nothing_private():
    assert "commands.py" in [path.name for path in MODULES]
    assert {path.name: found for path in MODULES if (found := trespasses(path.read_text(encoding="utf-8")))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import streamhash.registry",
        "from streamhash import registry",
        "from streamhash.index.store import Store",
        "from ..index import store",
        "sh.registry.find_estimator",
        "model._opened",
        "getattr(model, name)",
    ],
)
def test_the_check_notices(source):
    assert trespasses(source)
