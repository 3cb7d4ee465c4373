"""The arrays in a MATLAB file. Fields of structs go by dotted names."""

import math
from typing import Any

import numpy as np

from streamhash.chunks.readers import Reader, is_sparse
from streamhash.formats.hierarchies import Arrays, require_depth
from streamhash.formats.limits import require_fits
from streamhash.formats.sources import Source


def mat_arrays(source: Source) -> Arrays:
    from scipy.io import matlab

    with source.open() as file:
        try:
            listed = matlab.whosmat(file)
        except (matlab.MatReadError, ValueError, OSError, TypeError, IndexError) as error:
            raise ValueError(f"{source} is not a whole MATLAB file: {error}") from None
        require_fits(sum(8 * (sum if kind == "sparse" else math.prod)(shape) for _, shape, kind in listed), str(source))
        file.seek(0)
        try:
            variables = matlab.loadmat(file)
        except (matlab.MatReadError, ValueError, OSError, TypeError, IndexError) as error:
            raise ValueError(f"{source} is not a whole MATLAB file: {error}") from None
    return {key: reader for name, _, _ in listed for key, reader in _classic(variables.get(name), name, source).items()}


def _classic(value: Any, name: str, source: Source) -> Arrays:
    require_depth(name, source)
    if is_sparse(value):
        return {name: Reader(value.tocsr())}
    if not isinstance(value, np.ndarray):
        return {}
    if value.dtype.names:
        fields = value.dtype.names if value.size == 1 else ()
        return {
            key: reader
            for field in fields
            for key, reader in _classic(value.flat[0][field], f"{name}.{field}", source).items()
        }
    return {name: Reader(value)}
