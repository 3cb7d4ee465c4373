"""Show a model or a data set as a title over a few facts, in a terminal or in a notebook."""

from collections.abc import Sequence
from html import escape

_MAX_NAMES, _MAX_NAME_LENGTH = 6, 30  # so that a fact fits on a line
_MAX_LISTED, _MAX_LISTED_LENGTH = 30, 80  # in a message

Facts = dict[str, str]


def columns_in_words(count: int, names: Sequence[str] | None) -> str:
    """Return a phrase such as "16: f0, f1, f2, …, f15", or just the number if the columns have no names."""
    if not names:
        return f"{count:,}"
    shown = [*names[: _MAX_NAMES - 2], "…", names[-1]] if len(names) > _MAX_NAMES else names
    return f"{count:,}: " + ", ".join(shortened(str(name)) for name in shown)


def as_text(title: str, facts: Facts) -> str:
    """Return a line for each fact, under the title."""
    width = max(map(len, facts), default=0)
    return "\n".join([title, *(f"  {name:{width}}  {_printable(fact)}" for name, fact in facts.items())])


def as_html(title: str, facts: Facts) -> str:
    """Return the same as a table. Jupyter leaves dollar signs alone inside `code`."""
    rows = "".join(
        f'<tr><th style="text-align:left">{name}</th>'
        f'<td style="text-align:left"><code>{escape(_printable(fact))}</code></td></tr>'
        for name, fact in facts.items()
    )
    return f'<table><caption style="text-align:left"><code>{escape(title)}</code></caption>{rows}</table>'


def shortened(name: str, length: int = _MAX_NAME_LENGTH) -> str:
    """Cut a name that is too long, and mark the cut."""
    return name if len(name) <= length else name[: length - 1] + "…"


def _printable(text: str) -> str:
    """Show control characters as escapes, so that a name cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def join_names(names: Sequence[str]) -> str:
    """List names for a message, leaving out the middle of a long list."""
    if len(names) > _MAX_LISTED:
        half = _MAX_LISTED // 2
        names = [*names[:half], f"… {len(names) - _MAX_LISTED} more …", *names[-half:]]
    return ", ".join(str(name)[:_MAX_LISTED_LENGTH] for name in names) or "nothing"
