"""MkDocs hooks that give the site a page wherever the Markdown links to a file outside docs/.

In a repository browser, reference.md links each public name to its source, and other pages link to examples/.
On the site, those links lead to a page that is drawn from the name's docstrings, and to a page that shows the script.
The changelog and the benchmarks' full tables are copied in.
"""

import inspect
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from streamhash import metrics

DOCS = Path(__file__).parent
NAME_LINK = re.compile(r"\[`sh\.(\w+)`\]\(\.\./streamhash/[\w/]+\.py\)")
EXAMPLE_LINK = re.compile(r"\]\(\.\./(examples/[\w.]+)\)")
LANGUAGES = {".py": "python", ".sh": "bash"}


def listed_names() -> list[str]:
    """Return the public names in the order of reference.md."""
    return NAME_LINK.findall((DOCS / "reference.md").read_text(encoding="utf-8"))


def page_of_measures() -> str:
    """Show the help of each measure. A decorator completes it, which mkdocstrings cannot see in the source."""
    helps = (f"## {name}\n\n```text\n{inspect.getdoc(getattr(metrics, name))}\n```\n" for name in metrics.__all__)
    return "\n".join([f"# metrics\n\n{inspect.getdoc(metrics).splitlines()[0]}\n", *helps])


def on_config(config: MkDocsConfig) -> None:
    """Add the public names to the navigation."""
    (section,) = (entry for entry in config.nav if isinstance(entry, dict) and "Reference" in entry)
    section["Reference"] += [{name: f"api/{name}.md"} for name in listed_names()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the changelog, the full tables, and a page for each public name and for each example."""
    changelog = (DOCS.parent / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=changelog.replace("](docs/", "](")))
    tables = (DOCS.parent / "benchmarks" / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "benchmarks/tables.md", content=tables.replace("](../docs/", "](../")))
    for name in listed_names():
        page = page_of_measures() if name == "metrics" else f"::: streamhash.{name}\n"
        files.append(File.generated(config, f"api/{name}.md", content=page))
    for script in sorted((DOCS.parent / "examples").glob("*")):
        if script.suffix in LANGUAGES:
            code = script.read_text(encoding="utf-8")
            page = f"# examples/{script.name}\n\n````{LANGUAGES[script.suffix]}\n{code}````\n"
            files.append(File.generated(config, f"examples/{script.name}.md", content=page))


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point the links at those pages."""
    markdown = markdown.replace("](../CHANGELOG.md", "](changelog.md")
    markdown = markdown.replace("](../benchmarks/README.md", "](benchmarks/tables.md")
    return EXAMPLE_LINK.sub(r"](\1.md)", NAME_LINK.sub(r"[`sh.\1`](api/\1.md)", markdown))
