"""The attributes by which netCDF and xarray say what stored numbers mean, after the CF conventions."""

import base64
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamhash.arrays.readers import Reader, View
from streamhash.arrays.types import ArrayLike, is_instance


class Packing(NamedTuple):
    """A value is `stored * scale + offset`, or is missing if what is stored is among `missing`."""

    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()
    unsigned: bool = False  # netCDF 3 has only signed integers, and marks those that stand for unsigned ones

    def unpacked_dtype(self, stored: np.dtype) -> np.dtype:
        if (self.scale, self.offset) == (1, 0):
            return np.result_type(stored, np.float32)
        return np.dtype(np.float64)

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """Return the values as floats, with NaN for those that are missing."""
        numbers = stored.view(stored.dtype.str.replace("i", "u")) if self.unsigned else stored
        values = numbers.astype(self.unpacked_dtype(stored.dtype))
        values *= self.scale
        values += self.offset
        for marker in self.missing:
            values[stored == (stored.dtype.type(marker) if stored.dtype.kind == "f" else marker)] = np.nan
        return values


def packing_of(array: ArrayLike, where: str) -> Packing | None:
    """Return the packing of a Zarr array or an h5py dataset, or None if its numbers mean what they say."""
    if array.dtype.kind not in "iuf":
        return None
    attributes = array.attrs
    scale = _one_number(attributes, "scale_factor", 1.0, where)
    offset = _one_number(attributes, "add_offset", 0.0, where)
    markers = [marker for name in ("_FillValue", "missing_value") for marker in _numbers(attributes.get(name))]
    # In Zarr 2, xarray stores _FillValue as the array's fill value. A plain 0 there is only Zarr's default.
    by_xarray = is_instance(array, "zarr", "Array") and array.metadata.zarr_format == 2
    if by_xarray and "_ARRAY_DIMENSIONS" in attributes and (array.fill_value != 0 or (scale, offset) != (1, 0)):
        markers += _numbers(array.fill_value)
    missing = tuple(marker for marker in markers if not np.isnan(marker))
    unsigned = array.dtype.kind == "i" and _texts(attributes.get("_Unsigned")) == ["true"]
    packing = Packing(scale, offset, missing, unsigned)
    return None if packing == Packing() else packing


def _texts(attribute: Any) -> list[str]:
    return np.ravel(attribute).astype(str).tolist()


def _numbers(attribute: Any) -> list[float]:
    """Return the numbers in an attribute. JSON has no NaN, so xarray writes floats to Zarr 3 in base 64."""
    numbers = []
    for item in np.ravel(attribute).tolist():
        if isinstance(item, int | float):
            numbers.append(item)
        elif isinstance(item, str | bytes):
            try:
                is_base64 = len(item) == 12 and item[-1:] == "="
                numbers += struct.unpack("<d", base64.b64decode(item)) if is_base64 else [float(item)]
            except (ValueError, struct.error):  # a marker such as "NA" equals no stored number
                continue
    return numbers


def _one_number(attributes: Mapping[str, Any], name: str, default: float, where: str) -> float:
    if name not in attributes:
        return default
    numbers = _numbers(attributes[name])
    if len(numbers) != 1 or not np.isfinite(numbers[0]):
        raise ValueError(f"The {name} of {where} must be one finite number, but is {str(attributes[name])[:60]}.")
    return float(numbers[0])


class Unpacked(View):
    """The values that a packed array stands for."""

    def __init__(self, reader: Reader, packing: Packing) -> None:
        super().__init__(reader, reader.shape)
        self._packing = packing
        self.dtype, self.names, self.mapped = packing.unpacked_dtype(reader.dtype), reader.names, False

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.take(slice(start, stop))

    def take(self, index: Any) -> np.ndarray:
        return self._packing.unpack(self.inner.take(index))
