"""The commands that report on a store or look after it."""

from typing import Annotated

from typer import Argument, Option

import streamhash as sh
from streamhash.cli.options import Commit, Json
from streamhash.cli.session import summarise
from streamhash.cli.text import print_report, printable

StorePath = Annotated[str, Argument(metavar="STORE", help="Path or URL of a model, an index or an ingested data set.")]
OlderThan = Annotated[str, Option(help="Spare what was needed this recently.")]


def info(store: StorePath, commit: Commit = None, json: Json = False) -> None:
    """Describe a store."""
    print_report(sh.StoreHandle(store, commit=commit).info(), json)


def history(store: StorePath, json: Json = False) -> None:
    """List the commits of a store."""
    commits = sh.StoreHandle(store).history()
    commits["time"] = commits["time"].dt.strftime("%Y-%m-%dT%H:%M:%SZ")
    print(commits.to_json(orient="records", indent=2) if json else printable(commits.to_string(index=False)))


def rollback(
    store: StorePath,
    to: Annotated[int, Option(metavar="N", help="The commit to go back to.")],
    force: Annotated[bool, Option("--force", help="Go ahead even if deleted rows would come back.")] = False,
) -> None:
    """Undo all changes since a commit."""
    handle = sh.StoreHandle(store)
    handle.rollback(to, force=force)
    summarise(f"Commit {handle.info()['commit']} of {store} equals commit {to}.")


def verify(store: StorePath, json: Json = False) -> None:
    """Check every file of the newest commit."""
    handle = sh.StoreHandle(store)
    handle.verify()
    print_report({"commit": handle.info()["commit"], "whole": True}, json)


def compact(store: StorePath, json: Json = False) -> None:
    """Merge small segments, drop deleted rows and build cells."""
    handle = sh.StoreHandle(store)
    before = handle.info().get("segments", 0)
    handle.compact()
    print_report({"segments_before": before, "segments": handle.info().get("segments", 0)}, json)


def vacuum(store: StorePath, older_than: OlderThan = "7d", json: Json = False) -> None:
    """Remove files that no recent commit needs."""
    print_report({"bytes_freed": sh.StoreHandle(store).vacuum(older_than)}, json)


def warm_up() -> None:
    """Compile every kernel now, as when building an image."""
    sh.warm_up()
