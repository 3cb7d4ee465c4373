"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Annotated, Any

from typer import Option


class Method(StrEnum):
    ridge = "ridge"
    bcldl = "bcldl"
    bctable = "bctable"
    mimlh = "mimlh"


def _columns(role: str) -> Any:
    return Option(metavar="NAMES", help=f"Array or columns of the {role}: names or globs, joined by commas.")


@dataclass
class Reading:
    features: Annotated[list[str] | None, _columns("features")] = None
    labels: Annotated[list[str] | None, _columns("labels")] = None
    ids: Annotated[str | None, Option(metavar="NAME", help="Array or column of the ids.")] = None
    bag: Annotated[
        str | None, Option(metavar="NAME", help="Column that groups rows into bags, or array of offsets.")
    ] = None
    separator: Annotated[str | None, Option(help="Character between cells, or 'tab'. Found unaided by default.")] = None
    decimal: Annotated[str | None, Option(help="Decimal mark: '.' or ','.")] = None
    thousands: Annotated[str | None, Option(help="Mark between thousands, such as ','.")] = None
    encoding: Annotated[str, Option(help="Encoding of text files.")] = "utf-8"
    header: Annotated[bool | None, Option("--header/--no-header", help="Whether the first row holds names.")] = None
    text_ids: Annotated[bool, Option("--text-ids", help="Read ids as text even if they look like integers.")] = False
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Drop bad rows, and report them.")] = False


@dataclass
class Learning:
    method: Annotated[Method | None, Option(help="Estimator. By default ridge, or mimlh for bags.")] = None
    bits: Annotated[int | None, Option(help="Length of the codes.")] = None
    neighbors: Annotated[int | None, Option(help="Neighbours that a prediction averages.")] = None
    set: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Any other parameter, such as kernel=rbf.")] = (
        None
    )


@dataclass
class Running:
    memory: Annotated[str | None, Option(metavar="SIZE", help="Memory budget of each process, such as 2GB.")] = None
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Dask scheduler: tcp://HOST:PORT.")] = None
    quiet: Annotated[bool, Option("--quiet", help="Show no progress and no summary.")] = False


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is one of the groups above into its options, and gather them again."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: one.annotation for name, one in parameters.items() if one.annotation in (Reading, Learning, Running)
    }

    @functools.wraps(command)
    def spread(**options: Any) -> None:
        gathered = {
            name: group(**{field.name: options.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**options, **gathered)

    own = [one for name, one in parameters.items() if name not in groups]
    shared = [one for group in groups.values() for one in inspect.signature(group).parameters.values()]
    flat = [one.replace(kind=inspect.Parameter.KEYWORD_ONLY) for one in own + shared]
    vars(spread)["__signature__"] = inspect.Signature(flat)
    spread.__annotations__ = {one.name: one.annotation for one in flat}
    return spread
