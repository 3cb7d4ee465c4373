"""What a commit file holds, and what becomes of those that earlier releases wrote."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import streamhash as sh
from streamhash.schema import Features, Field, Labels, Position, Schema
from streamhash.storage.groups import Array, Group
from streamhash.storage.manifest import (
    VACUUMED,
    Blend,
    Cells,
    Cursor,
    DigestRun,
    Fitted,
    Manifest,
    Note,
    Segment,
    Span,
    StoredColumn,
    seal,
    unseal,
)

MANIFEST = Manifest(
    number=4,
    time=200,
    uuid="u",
    generation="g",
    changes=2,
    operation="add",
    salt="ab",
    erased=(DigestRun(0, 1, (Group("ids/e", {}),)),),
    fence=100,
    kind="BCLDL",
    schema=Schema(Features(2, ("a", "b")), Labels(3, kind="distributions"), Field("film", "int64")),
    columns={"codes": StoredColumn("uint64", 1), "weights": StoredColumn("float64", default=1.0)},
    segments=(
        Segment(
            Group("segments/s", {"codes": Array("uint64", [9, 1], 3, 4)}),
            first=7,
            id_range=[10, 30],
            n_gaps=0,
            deleted=Group("deletions/d", {"positions": Array("int32", [2], 5, 6)}),
        ),
    ),
    next_serial=16,
    keys={"night": Note("add", 9)},
    n_bits=12,
    cells=Cells(Group("cells/d", {}), (Group("cells/p", {}),), {"segments/s": 9}),
    fitted=Fitted({"n_bits": 12}, {"kind": "linear"}, Group("weights/w", {}), {}, [], []),
    blend=Blend(1.5, 0.25, 2.0, 7, 100, 16, 0),
    cursor=Cursor(Position("d", 16, 0, 1, 77, 1), (Span(0, 16, 0, 16, 0, 0),), (16, 7)),
)
PINNED = """{
    "format": 3, "features": [], "number": 4, "time": 200, "uuid": "u", "generation": "g", "changes": 2, "fence": 100,
    "kind": "BCLDL",
    "schema": {
        "features": {
            "n_numbers": 2, "numbers": ["a", "b"], "text": [], "categories": [], "missing": "error",
            "text_width": 262144, "category_width": 65536, "spelling": 2, "left_out": [], "dates": [],
            "day_first": null, "vectors": [], "allows_gaps": false
        },
        "labels": {
            "count": 3, "names": null, "kind": "distributions", "column": null, "classes": null, "raters": null,
            "are_sets": false, "are_tags": false
        },
        "ids": {"name": "film", "kind": "int64"}, "weights": null, "bag": null, "groups": null
    },
    "columns": {"codes": ["uint64", 1, false, false, null], "weights": ["float64", null, false, false, 1.0]},
    "segments": [[
        ["segments/s", {"codes": ["uint64", [9, 1], 3, 4]}], 7, [10, 30],
        ["deletions/d", {"positions": ["int32", [2], 5, 6]}], false, 0
    ]],
    "operation": "add", "rolled_back": 0, "n_deleted": 0, "key_pages": [], "earlier_blends": [],
    "salt": "ab", "id_runs": [], "erased": [[0, 1, [["ids/e", {}]]]],
    "next_serial": 16, "keys": {"night": ["add", 9, 0]}, "removals": [],
    "n_bits": 12, "cells": [["cells/d", {}], [["cells/p", {}]], {"segments/s": 9}],
    "fitted": {
        "params": {"n_bits": 12}, "encoder": {"kind": "linear"}, "weights": ["weights/w", {}],
        "chosen": {}, "history": [], "novelty": []
    },
    "blend": [1.5, 0.25, 2.0, 7, 100, 16, 0, null, 1.0, null], "sample": null, "checks": [], "n_checks": 0,
    "cursor": [["d", 16, 0, 1, 77, 1], [[0, 16, 0, 16, 0, 0]], [16, 7]]
}"""
RELEASED = sorted((Path(__file__).parents[1] / "stores").glob("*/*/commits/*.json"))


def test_the_format_is_pinned():
    assert json.loads(seal(MANIFEST))["commit"] == json.loads(PINNED)
    assert unseal(seal(json.loads(PINNED)), "commit") == MANIFEST
    assert VACUUMED == b'{"crc32c": "fffef191", "commit": {"format":1,"vacuumed":true}}'


def test_a_feature_that_is_not_known_is_refused_by_name():
    with pytest.raises(sh.StoreError, match="commit needs 'treatment:2'"):
        unseal(seal(replace(MANIFEST, features=("treatment:2",))), "commit")


def test_every_released_commit_is_the_same_once_written_in_the_newest_format():
    manifests = [manifest for path in RELEASED if (manifest := unseal(path.read_bytes(), str(path)))]
    assert {manifest.format for manifest in manifests} == {1, 2, 3}
    for manifest in manifests:
        newest = manifest.in_newest_format()
        assert seal(unseal(seal(newest), "commit")) == seal(newest)
