"""The arguments and options that several commands share, and the estimator that they ask for."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import BadParameter, Option
from typer.models import OptionInfo

import streamhash as sh
from streamhash.cli.text import join_names

Several = list[str] | None  # of an option that can be repeated
_METHODS = f"<{'|'.join(sh.methods())}>"
_METHOD_HELP = "Estimator. By default the network that suits the labels: neural, classifier or neural-bags."
Recall = Annotated[float | None, Option(help="Least mean share of the true neighbours to find. 1 is exact.")]


def _name(help: str) -> OptionInfo:
    return Option(metavar="NAME", help=help)


def _names(help: str) -> OptionInfo:
    return Option(metavar="NAMES", help=help)


def _known_method(method: str | None) -> str | None:
    if method is not None and method not in sh.methods():
        raise BadParameter(f"{method!r} is not one of {', '.join(map(repr, sh.methods()))}.")
    return method


@dataclass
class Reading:
    """How to parse the files. The fields are named as the arguments of `sh.read`."""

    features: Annotated[Several, _names("Array or columns of the features: names or globs, joined by commas.")] = None
    labels: Annotated[Several, _names("Array or columns of the labels: names or globs, joined by commas.")] = None
    ids: Annotated[str | None, _name("Array or column of the ids.")] = None
    bag: Annotated[str | None, _name("Column that groups rows into bags, or array of offsets.")] = None
    text: Annotated[Several, _names("Columns of text, to hash as words and character n-grams.")] = None
    categories: Annotated[Several, _names("Columns of categories, to hash.")] = None
    dates: Annotated[Several, _names("Columns of dates, or of dates with times.")] = None
    exclude: Annotated[Several, _names("Columns to set aside.")] = None
    missing: Annotated[str, Option(metavar="<auto|error|fill>", help="Keep gaps, refuse them or fill them.")] = "auto"
    classes: Annotated[str | None, _name("Column with one class, or one vote, in each row.")] = None
    tags: Annotated[str | None, _name("Column with any number of labels in each row, as a list or as text.")] = None
    labels_from: Annotated[Several, Option(metavar="PATH", help="Table of labels or votes, joined by the ids.")] = None
    raters: Annotated[str | None, _name("Column that names the rater, whose last vote in the files counts.")] = None
    weights: Annotated[str | None, _name("Column that says how much each row counts.")] = None
    separator: Annotated[str | None, Option(help="Character between cells, or 'tab'. Found unaided by default.")] = None
    decimal: Annotated[str | None, Option(help="Decimal mark: '.' or ','.")] = None
    thousands: Annotated[str | None, Option(help="Mark between thousands, such as ','.")] = None
    encoding: Annotated[str, Option(help="Encoding of text files.")] = "utf-8"
    header: Annotated[bool | None, Option("--header/--no-header", help="Whether the first row holds names.")] = None
    text_ids: Annotated[bool, Option("--text-ids", help="Read ids as text even if they look like integers.")] = False
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Drop bad rows, and report them.")] = False

    def arguments(self, method: str | None = None) -> dict[str, Any]:
        """Return the keyword arguments for `sh.read` and its like, which may be to read for a named method."""
        arguments = asdict(self)
        if method and self.missing == "auto" and not sh.methods()[method].takes_gaps:
            arguments["missing"] = "error"
        if self.separator in ("tab", r"\t"):
            arguments["separator"] = "\t"
        for role in ("features", "labels", "text", "categories", "dates", "exclude", "labels_from"):  # can be repeated
            given = arguments[role] or [None]
            arguments[role] = given[0] if len(given) == 1 else given
        return arguments


@dataclass
class Learning:
    """Which estimator to fit, and its parameters."""

    method: Annotated[str | None, Option(metavar=_METHODS, callback=_known_method, help=_METHOD_HELP)] = None
    bits: Annotated[int | None, Option(help="Length of the codes.")] = None
    neighbors: Annotated[int | None, Option(help="Neighbours that a prediction averages.")] = None
    recall: Recall = None
    set: Annotated[Several, Option(metavar="NAME=VALUE", help="Any other parameter, such as epochs=20.")] = None


def _default_method(data: "sh.Dataset", are_votes: bool) -> str:
    """Return the classifier for one class in each row and for label sets, and else the network for shares or bags."""
    options = data.column_options or {}
    if isinstance(data.features, sh.Bags) or are_votes or "raters" in options or data.labels is None:
        return "neural"
    if "tags" in options:
        return "classifier"
    has_one_each = True
    for block in data.labels.blocks:
        labels = block.compute(scheduler="synchronous")  # a cluster may not see the files
        values = labels.data if hasattr(labels, "toarray") else labels
        if ((values != 0) & (abs(values) != 1)).any():
            return "neural"
        has_one_each &= bool((abs(labels).sum(axis=1) == 1).all())
    # Several of a column's classes in a row are votes, and columns with a single 1 in each row are shares.
    return "classifier" if has_one_each == ("classes" in options) else "neural"


def new_estimator(learning: Learning, reading: Reading, data: "sh.Dataset") -> Any:
    """Return the unfitted estimator that the options ask for, or the default one for the data."""
    has_bags = isinstance(data.features, sh.Bags)
    method = learning.method or _default_method(data, bool(reading.labels_from and reading.classes))
    estimator = sh.methods()["neural-bags" if has_bags and method == "neural" else method]()
    if has_bags != estimator.takes_bags:
        takes = "single rows, but the data holds bags" if has_bags else "bags. Name their column with --bag"
        raise ValueError(f"{type(estimator).__name__} takes {takes}.")
    defaults = estimator.get_params()
    given = _given_params(learning, defaults)
    if unknown := set(given) - set(defaults):
        raise ValueError(f"{method} has no parameter {min(unknown)!r}. It has {join_names(list(defaults))}.")
    return estimator.set_params(**given)


def _parsed(text: str) -> object:
    """Return a number, True, False or None if the text spells one, and else the text."""
    try:
        return json.loads(text.lower().replace("none", "null"))
    except ValueError:
        return text


def _given_params(learning: Learning, defaults: dict[str, Any]) -> dict[str, Any]:
    given = {name: _parsed(text) for name, _, text in (setting.partition("=") for setting in learning.set or ())}
    named = {"n_neighbors": learning.neighbors, "recall": learning.recall}
    given |= {name: value for name, value in named.items() if value is not None}
    if learning.bits is not None and "n_hashes" in defaults:  # such a code has `window` bits for each hash
        window = given.get("window", defaults["window"])
        if isinstance(window, int) and window > 0:  # the estimator refuses any other
            given["n_hashes"] = math.ceil(learning.bits / window)
    elif learning.bits is not None:
        given["n_bits"] = learning.bits
    return given
