"""What a commit file holds, byte for byte."""

from dataclasses import replace
from pathlib import Path

import pytest

import streamhash as sh
from streamhash.storage import codec
from streamhash.storage.groups import Array, Group
from streamhash.storage.manifest import Cells, Manifest, Segment

MANIFEST = Manifest(
    generation="g",
    n_bits=12,
    n_labels=3,
    id_kind="int64",
    model={"class": "BCLDL"},
    weights=Group("weights/w", {"centre": Array("float64", [5], 1, 2)}),
    segments=(
        Segment(
            Group("segments/s", {"codes": Array("uint64", [9, 1], 3, 4)}),
            first=7,
            id_range=[10, 30],
            deleted=Group("deletions/d", {"positions": Array("int32", [2], 5, 6)}),
        ),
    ),
    next_serial=16,
    keys={"night": ["add", 9]},
    changes=2,
    fence=100,
    number=4,
    time=200,
    uuid="u",
)
FIELDS = (
    '"generation":"g","n_bits":12,"n_labels":3,"id_kind":"int64","model":{"class":"BCLDL"},'
    '"weights":["weights/w",{"centre":["float64",[5],1,2]}],'
    '"segments":[[["segments/s",{"codes":["uint64",[9,1],3,4]}],7,[10,30],'
    '["deletions/d",{"positions":["int32",[2],5,6]}]]],'
    '"next_serial":16,"keys":{"night":["add",9]},"changes":2,"fence":100,"number":4,"time":200,"uuid":"u"'
)


def test_format_1_is_pinned():
    assert codec.encode(MANIFEST).decode() == '{"crc32c": "2d285bb0", "commit": {"format":1,' + FIELDS + "}}"
    assert codec.decode(codec.encode(MANIFEST), "commit") == MANIFEST
    assert codec.VACUUMED == b'{"crc32c": "fffef191", "commit": {"format":1,"vacuumed":true}}'


def test_format_2_lists_its_features(monkeypatch):
    manifest = replace(MANIFEST, features=("encoder:future",))
    content = codec.encode(manifest)
    assert (
        content.decode()
        == '{"crc32c": "47ae3379", "commit": {"format":2,' + FIELDS + ',"features":["encoder:future"]}}'
    )
    with pytest.raises(sh.StoreError, match="commit needs 'encoder:future'"):
        codec.decode(content, "commit")
    monkeypatch.setattr(codec, "KNOWN_FEATURES", {"encoder:future"})
    assert codec.decode(content, "commit") == manifest


def test_cells_are_pinned():
    cells = Cells(
        Group("cells/d", {}), (Group("cells/p", {"pages": Array("uint8", [2, 8, 64], 7, 8)}),), {"segments/s": 9}
    )
    content = codec.encode(MANIFEST.with_cells(cells))
    assert content.decode().endswith(
        '{"format":2,' + FIELDS + ',"features":["index:cells"],"cells":{"directory":["cells/d",{}],'
        '"parts":[["cells/p",{"pages":["uint8",[2,8,64],7,8]}]],"segments":[["segments/s",9]]}}}'
    )
    assert codec.decode(content, "commit").cells == cells
    assert codec.decode(content, "commit").with_cells(None) == MANIFEST


def test_the_commits_of_the_first_release_are_written_again_unchanged():
    paths = list((Path(__file__).parents[1] / "stores" / "format-1").glob("*/commits/*.json"))
    assert len(paths) > 10
    for path in paths:
        manifest = codec.decode(path.read_bytes(), str(path))
        assert (codec.encode(manifest) if manifest else codec.VACUUMED) == path.read_bytes()
