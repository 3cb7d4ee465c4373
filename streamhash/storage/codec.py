"""The bytes of a commit file. Every field is spelt out here, so that renaming a class cannot change the format.

A commit is written in format 1 unless it lists features, which are things that 0.1.0 would misread or drop.
"""

import json
from typing import Any

from streamhash.errors import StoreError
from streamhash.storage.groups import Array, Group, checksum
from streamhash.storage.manifest import CELLS_FEATURE, SERIALS_FEATURE, Cells, Manifest, Segment

FORMAT_VERSION = 2

# The features that this process can read. The package's own belong in this set, and a registry adds the others.
KNOWN_FEATURES: set[str] = {
    CELLS_FEATURE,
    SERIALS_FEATURE,
    "encoder:neural",
    "encoder:neural_bags",
    "head:blended_classes",
    "head:blended_distributions",
    "head:blended_label_sets",
    "row_array:weights",
    "treatment:1",
}

# In every format, a commit file starts with the checksum of the rest.
_HEAD = b'{"crc32c": "%08x", "commit": '
_HEAD_SIZE = len(_HEAD % 0)


def seal(fields: dict[str, Any]) -> bytes:
    """Write the fields as JSON behind their checksum."""
    body = json.dumps(fields, separators=(",", ":")).encode() + b"}"
    return _HEAD % checksum(body) + body


VACUUMED = seal({"format": 1, "vacuumed": True})  # keeps the number of a commit whose files are gone


def encode(manifest: Manifest) -> bytes:
    """Return the content of the commit file for a manifest."""
    fields = {
        "format": manifest.format,
        "generation": manifest.generation,
        "n_bits": manifest.n_bits,
        "n_labels": manifest.n_labels,
        "id_kind": manifest.id_kind,
        "model": manifest.model,
        "weights": _encode_group(manifest.weights) if manifest.weights else None,
        "segments": [_encode_segment(segment) for segment in manifest.segments],
        "next_serial": manifest.next_serial,
        "keys": manifest.keys,
        "changes": manifest.changes,
        "fence": manifest.fence,
        "number": manifest.number,
        "time": manifest.time,
        "uuid": manifest.uuid,
    }
    if manifest.features:
        fields["features"] = list(manifest.features)
    if manifest.sample:
        fields["sample"] = _encode_group(manifest.sample)
    if manifest.cells:
        fields["cells"] = _encode_cells(manifest.cells)
    if manifest.removals:
        fields["removals"] = [_encode_group(group) for group in manifest.removals]
    return seal(fields)


def decode(content: bytes, name: str) -> Manifest | None:
    """Return the manifest in the commit file called `name`, or None if it has been vacuumed."""
    if content[:_HEAD_SIZE] != _HEAD % checksum(content[_HEAD_SIZE:]):
        raise StoreError(f"{name} is damaged: its checksum does not match. Restore the file from a backup.")
    fields = json.loads(content)["commit"]
    _require_readable(fields, name)
    if fields.get("vacuumed"):
        return None
    return Manifest(
        generation=fields["generation"],
        n_bits=fields["n_bits"],
        n_labels=fields["n_labels"],
        id_kind=fields["id_kind"],
        model=fields["model"],
        weights=_decode_group(fields["weights"]) if fields["weights"] else None,
        segments=tuple(_decode_segment(segment) for segment in fields["segments"]),
        next_serial=fields["next_serial"],
        keys=fields["keys"],
        changes=fields["changes"],
        fence=fields["fence"],
        number=fields["number"],
        time=fields["time"],
        uuid=fields["uuid"],
        features=tuple(fields.get("features", ())),
        sample=_decode_group(fields["sample"]) if "sample" in fields else None,
        cells=_decode_cells(fields["cells"]) if "cells" in fields else None,
        removals=tuple(_decode_group(group) for group in fields.get("removals", ())),
    )


def _require_readable(fields: dict[str, Any], name: str) -> None:
    if fields["format"] > FORMAT_VERSION:
        raise StoreError(
            f"{name} has format version {fields['format']}, but this streamhash reads up to version "
            f"{FORMAT_VERSION}. Upgrade streamhash."
        )
    unknown = [feature for feature in fields.get("features", ()) if feature not in KNOWN_FEATURES]
    if unknown:
        raise StoreError(f"{name} needs {', '.join(map(repr, unknown))}, which this streamhash lacks. Upgrade it.")


def _encode_group(group: Group) -> list[Any]:
    arrays = {
        name: [array.dtype, array.shape, array.checksum, array.metadata_checksum]
        for name, array in group.arrays.items()
    }
    return [group.path, arrays]


def _decode_group(fields: list[Any]) -> Group:
    path, listed = fields
    arrays = {
        name: Array(dtype=dtype, shape=shape, checksum=of_chunk, metadata_checksum=of_metadata)
        for name, (dtype, shape, of_chunk, of_metadata) in listed.items()
    }
    return Group(path=path, arrays=arrays)


def _encode_segment(segment: Segment) -> list[Any]:
    deleted = _encode_group(segment.deleted) if segment.deleted else None
    return [_encode_group(segment.group), segment.first, segment.id_range, deleted]


def _decode_segment(fields: list[Any]) -> Segment:
    group, first, id_range, deleted = fields
    return Segment(
        group=_decode_group(group), first=first, id_range=id_range, deleted=_decode_group(deleted) if deleted else None
    )


def _encode_cells(cells: Cells) -> dict[str, Any]:
    return {
        "directory": _encode_group(cells.directory),
        "parts": [_encode_group(part) for part in cells.parts],
        "segments": [[path, size] for path, size in cells.segments.items()],
    }


def _decode_cells(fields: dict[str, Any]) -> Cells:
    return Cells(
        directory=_decode_group(fields["directory"]),
        parts=tuple(_decode_group(part) for part in fields["parts"]),
        segments=dict(fields["segments"]),
    )
